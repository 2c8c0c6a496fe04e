"""The simplifier is held to plain evaluation."""

import functools
import itertools
import operator
import random

import pytest

from fusile.ir import expr as E
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, index, less, symbol

N, M = symbol("n", 2), symbol("m", 1)
EXTENTS = {"a": E.const(2), "b": E.const(4), "c": E.const(6), "d": E.const(40), "e": N, "f": M, "g": N * M}
VARIABLES = [index(name, extent) for name, extent in EXTENTS.items()]
FACTORS = [1, 2, 3, 4, 6, 8, 12, 24, N, M, N * M, N * 4, N - 1, N + M]


def plain(factor, values):
    return factor if isinstance(factor, int) else factor.evaluate(values)


def random_expression(rng, depth):
    """An expression, and a function that computes it with Python's own integers."""
    if depth == 0:
        leaf = rng.choice([*VARIABLES, *VARIABLES, N, M, rng.randint(-9, 30)])
        return E.expr(leaf), lambda values: plain(leaf, values)
    x, f = random_expression(rng, depth - 1)
    c, d = rng.choice(FACTORS), rng.choice(FACTORS)
    kind = rng.choice(["add", "add", "digit", "digit", "sub", "mul", "floordiv", "mod", "less", "max", "min", "split"])
    if kind in ("mul", "floordiv", "mod"):
        op = getattr(operator, kind)
        return op(x, c), lambda v: op(f(v), plain(c, v))
    if kind == "split":
        return x // c % d * c + x % c, lambda v: f(v) % (plain(c, v) * plain(d, v))
    y, g = random_expression(rng, rng.randrange(depth))
    return {
        "add": lambda: (x + y, lambda v: f(v) + g(v)),
        "sub": lambda: (x - y, lambda v: f(v) - g(v)),
        "digit": lambda: (x * c + y, lambda v: f(v) * plain(c, v) + g(v)),
        "less": lambda: (less(x, y), lambda v: int(f(v) < g(v))),
        "max": lambda: (E.maximum(x, y), lambda v: max(f(v), g(v))),
        "min": lambda: (E.minimum(x, y), lambda v: min(f(v), g(v))),
    }[kind]()


def random_values(rng):
    values = {N: rng.choice([2, 3, 8, 13]), M: rng.choice([1, 2, 5, 16])}
    for var in VARIABLES:
        last = var.extent.evaluate(values) - 1
        values[var] = rng.choice([0, last, rng.randint(0, last)])
    return values


@pytest.mark.parametrize("seed", range(8))
def test_simplified_expressions_keep_their_value_and_range(seed):
    rng = random.Random(seed)
    for _ in range(150):
        e, truth = random_expression(rng, rng.randint(1, 5))
        for _ in range(12):
            values = random_values(rng)
            want = truth(values)
            assert e.evaluate(values) == want, (e, values)
            assert eval(str(e), {v.text: n for v, n in values.items()}) == want
            assert e.lo <= want <= e.hi
            assert abs(want) <= E.magnitude(e, {N: values[N], M: values[M]})
            assert want >= 0 or not E.nonnegative(e)


@pytest.mark.parametrize("seed", range(4))
def test_substitution_is_evaluation_at_the_substituted_values(seed):
    rng = random.Random(seed)
    for _ in range(100):
        e, truth = random_expression(rng, rng.randint(1, 4))
        var = rng.choice(VARIABLES)
        inner = random_expression(rng, 2)[0] % var.extent
        result = e.substitute({var: inner})
        for _ in range(8):
            values = random_values(rng)
            assert result.evaluate(values) == truth(values | {var: inner.evaluate(values)})


@pytest.mark.parametrize("width", [E.const(96), N, N * 8, N - 1])
def test_a_flat_index_comes_apart_and_together(width):
    row, column = index("row", M + 3), index("column", width)
    flat = row * width + column
    assert (flat // width, flat % width) == (row, column)
    whole = index("whole", (M + 3) * width)
    assert whole // width * width + whole % width is whole


def test_three_digits_come_together_in_any_order():
    x = index("x", 360)
    for digits in itertools.permutations([x // 30 * 30, x // 5 % 6 * 5, x % 5]):
        assert E.total(digits) is x


def test_a_remainder_that_was_simplified_alone_still_joins_its_quotient():
    x = index("x", 1000) % 12 + index("y", 8)
    assert x // 3 * 3 + x % 3 is x


def test_the_digits_of_a_number_leave_its_remainder():
    x = index("x", 10**6)
    assert (x // (577 * 5) * 577 * 5 + x // 577 % 5 * 577 + x % 577) % 4 is x % 4
    assert (x // 577 + x % 577) % 4 is x % 4
    assert (x // 577 * 2 + x % 577) % 4 is not x % 4


def test_counting_down_divides_no_negative_number():
    position = (999 - index("block", 1000)) * 256 + index("thread", 256)
    for e in position // 15, position % 15, position // 15 % 15:
        assert [atom.operands[0].lo >= 0 for atom in e.atoms() if atom.operands] in ([True], [True, True])


def test_a_vector_lane_drops_out_of_quotients_and_conditions():
    vector, lane = index("vector", 1000), index("lane", 8)
    position = vector * 8 + lane
    assert position // 128 is vector // 16
    assert E.coefficient(position % 128, lane) is ONE
    assert less(position, 4096) is less(vector, 512)
    assert lane not in less(position, N * 8).vars
    assert lane in less(position, 4097).vars


def test_conditions_are_decided_by_ranges_and_extents():
    i = index("i", N)
    assert less(i, N) is TRUE
    assert less(i, 0) is FALSE
    assert less(i, 5) & less(i, 5) is less(i, 5)
    assert index("only", 1) is ZERO


def test_a_bound_visits_each_shared_subexpression_once(monkeypatch):
    n = symbol("n")
    e = index("x", n)
    for divisor in (3, 5, 7, 11, 13, 17, 19, 23):
        e = e // divisor * 2 + e % divisor * n
    visits, term_range = [], E.queries.term_range
    monkeypatch.setattr(E.queries, "term_range", lambda *args: visits.append(None) or term_range(*args))
    assert E.magnitude(e, {n: 1000}) >= max(e.evaluate({n: 1000, index("x", n): x}) for x in range(0, 1000, 97))
    assert len(visits) < 200


def test_a_maximum_of_many_sizes_names_each_once():
    sizes = [symbol(f"n{k}", 2) for k in range(20)]
    longest = functools.reduce(E.maximum, sizes)
    assert longest.length == 21
    assert longest is functools.reduce(E.maximum, reversed(sizes))
    assert all(E.nonnegative(longest - n) and not E.nonnegative(n - longest) for n in sizes)


def test_a_clamped_index_is_proven_to_be_in_range():
    clamped = E.minimum(E.maximum(index("i", N + 5) - 2, ZERO), N - 1)
    assert E.within(clamped, N) is TRUE
    assert E.within(clamped, N - 1) is not TRUE


def test_proofs_about_many_sizes_multiply_nothing_out(monkeypatch):
    sizes = [symbol(f"n{k}", 2) for k in range(30)]
    whole, part = E.product(sizes), E.product(sizes[1:])
    monkeypatch.setattr(E.simplify, "substitute", None)
    assert E.nonnegative(whole - 2 * part)
    assert not E.nonnegative(whole - 3 * part)
    assert not E.nonnegative(whole - 2 * part - 1)


def test_a_product_of_many_sums_stays_factored():
    sizes = [symbol(f"n{k}") for k in range(30)]
    padded = E.product(n + 2 for n in sizes)
    assert padded.length < 1000
    assert padded.evaluate(dict.fromkeys(sizes, 3)) == eval(padded.text, {n.text: 3 for n in sizes}) == 5**30


def test_dividing_by_zero_is_refused():
    with pytest.raises(ValueError, match="divisor must be positive"):
        N // 0
