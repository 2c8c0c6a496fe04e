"""What eager refuses, Fusile refuses too: values and indices in its kernels, and other arguments before them."""

import pytest
import torch
import torch.nn.functional as F
from cases.reference_backend import Reference
from support import DEVICE, ON_GPU, Compilation, normal

from fusile.aten.argument_checks import REFUSED
from fusile.errors import LaunchError

no_gpu = pytest.mark.skipif(ON_GPU, reason="a GPU is unusable after a device-side assertion")


def with_last(value, dtype=torch.float32):
    """A ragged length, with the element in question at the very end."""
    x = torch.zeros(37, dtype=dtype, device=DEVICE)
    x[-1] = value
    return x


PROBABILITIES = {
    "bce input": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "bce target": lambda p: F.binary_cross_entropy(torch.full_like(p, 0.25), p, reduction="none"),
    "bernoulli": torch.bernoulli,
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_probabilities_are_checked_in_the_kernel_that_uses_them(name):
    fn = PROBABILITIES[name]
    compiled = Compilation(lambda p: fn(p))
    torch.testing.assert_close(compiled(with_last(1)), fn(with_last(1)))
    assert compiled.launches == 1 and compiled.calls <= {"aten.randint"}
    if not ON_GPU:
        for wrong in 1.001, -0.001, torch.nan:
            with pytest.raises(LaunchError, match="not between 0 and 1"):
                compiled(with_last(wrong))


def test_the_check_of_probabilities_saves_nothing_for_the_gradient():
    reference = Reference()
    loss = reference.compile(lambda z, y: F.binary_cross_entropy(z.sigmoid(), y))
    loss(torch.randn(8, 4, requires_grad=True), torch.rand(8, 4))
    assert [t.dtype for t in reference.saved] == [torch.float32] * 2


@no_gpu
def test_the_check_of_probabilities_also_works_as_a_call():
    with pytest.raises(RuntimeError, match="not between 0 and 1"):
        torch.ops.fusile.check_probabilities(torch.tensor([True, False]))


# Each takes the positions 0 to 2. In the first four, no address depends on them.
INDEXINGS = {
    "an expanded table": lambda x, i: F.embedding(i, x[0].expand(3, 4)) * 2,
    "a constant table": lambda x, i: torch.ones_like(x).index_select(0, i),
    "a broadcast inside the table": lambda x, i: (x[:1].expand(3, 4) + 1).gather(0, i[:, None].expand(-1, 4)).sum(),
    "one row with no stride": lambda x, i: x[0].expand(1, 4).index_select(0, i // 3),
    "one_hot": lambda x, i: F.one_hot(i, 3) * x[:, 0],
    "embedding": lambda x, i: F.embedding(i, x),
    "index_add": lambda x, i: x.index_add(0, i, x[:1].expand(37, 4)),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_every_index_is_checked(name):
    fn, x = INDEXINGS[name], torch.arange(12.0, device=DEVICE).view(3, 4)
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(x, with_last(2, torch.int64)), fn(x, with_last(2, torch.int64)))
    assert not compiled.calls and (compiled.launches == 1 or name == "index_add")
    if not ON_GPU:
        for wrong in 3, -1:
            with pytest.raises(LaunchError, match="index out of range"):
                compiled(x, with_last(wrong, torch.int64))


# Each takes floats of shape [5, 7], and five positions.
WRONG = {
    "masked_fill": lambda x, i: x.half().masked_fill(x > 0, -1e9),
    "masked_fill in bf16": lambda x, i: x.bfloat16().masked_fill(x > 0, torch.finfo(torch.float32).min),
    "masked_fill by a tensor": lambda x, i: x.half().masked_fill(x > 0, torch.tensor(-1e9)),
    "bounds of uniform_": lambda x, i: x.half().uniform_(0, 1e9),
    "fill_": lambda x, i: x.half().fill_(70000),
    "full_like": lambda x, i: torch.full_like(x, 1e60),
    "index_fill": lambda x, i: x.half().index_fill(0, i, 1e9),
    "scatter of a value": lambda x, i: x.half().scatter(0, i[:, None], 1e9),
    "value of a pad": lambda x, i: F.pad(x.half(), (1, 1), value=1e9),
    "clamp": lambda x, i: x.clamp(min=1e60),
    "alpha": lambda x, i: x.add(x, alpha=1e60),
    "an integer": lambda x, i: i.to(torch.int8).masked_fill(i > 0, 300),
    "index_add of a narrow source": lambda x, i: x.index_add(0, i, x[:, :1]),
    "index_copy of another type": lambda x, i: x.index_copy(0, i, x.double()),
    "index_put of another type": lambda x, i: x.index_put((i,), x.double()),
    "index_select by a matrix": lambda x, i: x.index_select(0, i[None]),
    "select_scatter of a narrow source": lambda x, i: x.select_scatter(x[0, :1], 0, 1),
    "diagonal_scatter of a short source": lambda x, i: x.diagonal_scatter(x[0, :1]),
    "a pad that cuts too much": lambda x, i: F.pad(x, (-8, 9)),
    "as_strided past the end": lambda x, i: x.as_strided((5, 8), (7, 1)) + 1,
    "subtraction of a mask": lambda x, i: x - (x > 0),
    "argmax of a mask": lambda x, i: (x > 0).argmax(),
    "bce of two types": lambda x, i: F.binary_cross_entropy(x.sigmoid(), x.sigmoid().double()),
    "a product of two types": lambda x, i: x[:, :1] @ x[:1].double(),
    "layer norm of two types": lambda x, i: F.layer_norm(x, (7,), x[0].double()),
    "group norm with one weight": lambda x, i: F.group_norm(x, 1, x[0, :1]),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_arguments_raise_the_error_of_eager(name):
    fn, args = WRONG[name], (torch.randn(5, 7), torch.arange(5))
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(*args)
    with pytest.raises((RuntimeError, IndexError)) as ours:
        Reference().compile(fn)(*args)
    if not isinstance(ours.value, torch._dynamo.exc.TorchDynamoException):  # or else the meta function refused it
        assert str(ours.value) == str(eager.value)
    assert "internal error" not in str(ours.value)


def test_the_dry_run_raises_no_false_alarm():
    def fn(table, rows):
        steps = torch.arange(256, dtype=torch.uint8)
        loss = F.nll_loss(table[rows], rows, ignore_index=90)
        return F.embedding(rows, table, padding_idx=99), 100 // (rows + 1), steps + 1, loss

    reference, args = Reference(), (torch.randn(100, 70), torch.arange(9))
    torch.testing.assert_close(reference.compile(fn)(*args), fn(*args))
    assert reference.calls == {}


def test_large_scalars_that_eager_takes():
    def fn(x):
        fills = [x.masked_fill(x > 0, value) for value in (-torch.inf, torch.nan, torch.finfo(x.dtype).min)]
        return *fills, x * 1e-3 * 1e5, x.nan_to_num(posinf=1e9)

    reference, x = Reference(), torch.tensor([-1, 2, torch.inf]).half()
    torch.testing.assert_close(reference.compile(fn)(x), fn(x), equal_nan=True)
    assert list(reference.calls) == ["aten.nan_to_num"]


@pytest.mark.parametrize(("dtype", "too_large"), [(torch.int8, 128), (torch.float16, 70000)])
def test_a_dynamic_fill_value_that_stops_fitting(dtype, too_large):
    reference, x = Reference(), torch.zeros(3, dtype=dtype)
    compiled = reference.compile(lambda x, n: x.masked_fill(x == 0, n), dynamic=True)
    for n in 5, 127:
        assert compiled(x, n).tolist() == [n] * 3
    assert (reference.count, reference.calls) == (1, {})
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, too_large)
    assert reference.calls == {"aten.masked_fill": REFUSED}


FILLS = {
    "masked_fill": lambda x, value: x.masked_fill(x == 0, value),
    "index_fill": lambda x, value: x.index_fill(0, torch.arange(2, device=DEVICE), value),
}


@pytest.mark.parametrize(
    ("name", "dtype", "fitting", "overflowing"),
    [
        ("masked_fill", torch.float16, [-65504.0, -torch.inf, torch.nan], [65505.0, -1e9]),
        ("masked_fill", torch.float16, [65504], [-70000]),
        ("masked_fill", torch.uint8, [255, -255], [256, -256]),
        ("index_fill", torch.int8, [-128.0, 2.5], [128.0, torch.inf, torch.nan]),
    ],
)
def test_a_fill_value_in_a_tensor_is_checked(name, dtype, fitting, overflowing):
    fn, x = FILLS[name], torch.zeros(3, dtype=dtype, device=DEVICE)
    compiled = Compilation(fn)
    for value in (torch.tensor(number, device=DEVICE) for number in fitting):
        torch.testing.assert_close(compiled(x, value), fn(x, value), rtol=0, atol=0, equal_nan=True)
    assert compiled.launches and not compiled.calls
    if not ON_GPU:
        for value in map(torch.tensor, overflowing):
            with pytest.raises(RuntimeError, match="without overflow"):
                fn(x, value)
            with pytest.raises(LaunchError, match="without overflow"):
                compiled(x, value)


ARITHMETIC = {
    "a square": (lambda x, n: x + n * n % 7, [2**31 + 3, 2**32 + 1, 2**70]),
    "a minimum": (lambda x, n: x + min(n, 2**62 + 1), [2**62 + 5, 2**64]),
    "a hash": (lambda x, n: x + (n * 6364136223846793005 + 1) % 2**64 // 2**33, [2**40, -7]),
    "a position": (lambda x, n: x.roll(n**3 % 5), [2**21 + 1, 2**30 + 2]),
    "a power": (lambda x, n: x + 3**n % 11, [41, 100]),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_dynamic_integers_is_exact(name):
    fn, large = ARITHMETIC[name]
    compiled, x = Compilation(fn, dynamic=True), torch.arange(6, device=DEVICE)
    for n in 3, 4, *large, 5:
        assert torch.equal(compiled(x, n), fn(x, n)), n
    assert compiled.graphs[0].runners


def iterated(n, m):
    for _ in range(16):
        n = (n * n + m) % 1009
    return n


@pytest.mark.parametrize("formula", [iterated, lambda n, m: (n - m + 1) ** 40 % 1009])
def test_a_formula_that_outgrows_its_graph_is_computed_on_the_host(formula):
    def fn(x):
        return (x + formula(*x.shape)) * 2

    compiled = Compilation(fn, dynamic=True)
    for shape in (6, 7), (12, 4):
        assert torch.equal(compiled(x := torch.ones(shape, device=DEVICE)), fn(x))
    assert len(compiled.graphs) == 1 and compiled.launches and "aten.add" in compiled.calls


def test_arithmetic_on_sizes_is_exact_in_both_passes():
    def fn(x):
        return x * (x.shape[0] ** 9 % 1009)

    compiled = Compilation(fn, dynamic=True)
    for length in 5, 200:
        x = torch.ones(length, device=DEVICE, requires_grad=True)
        (y := compiled(x)).sum().backward()
        assert y.tolist() == x.grad.tolist() == [length**9 % 1009] * length


def test_ordinary_integers_share_one_graph_with_no_call():
    compiled, x = Compilation(lambda x, n: x * (n + 1) + n * n % 7, dynamic=True), normal(6)
    for n in 3, 1000, 2**20:
        torch.testing.assert_close(compiled(x, n), x * (n + 1) + n * n % 7)
    assert (len(compiled.graphs), compiled.calls) == (1, set())
