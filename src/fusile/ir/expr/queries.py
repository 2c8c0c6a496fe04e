"""Conditions and extrema, and the questions that passes ask of an index: its strides, its divisors and its size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from fusile.ir.expr.nodes import (
    FALSE,
    MEMO,
    ZERO,
    Atom,
    Expr,
    Maximum,
    Minimum,
    Range,
    Remainder,
    Var,
    expr,
    polynomial,
    term_range,
    without,
)
from fusile.ir.expr.simplify import extremum, negative


def maximum(a: Expr, b: Expr) -> Expr:
    return extremum(Maximum, (a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    return extremum(Minimum, (a, b))


def less(a: Expr | int, b: Expr | int) -> Expr:
    return negative(expr(a) - b)


def within(position: Expr, extent: Expr) -> Expr:
    """Return the condition that `position` lies in [0, extent)."""
    return less(-1, position) & less(position, extent)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """Split a condition into the comparisons that must all hold."""
    return (FALSE,) if condition is FALSE else next(iter(condition.terms))


@lru_cache(MEMO)
def coefficient(e: Expr, var: Var) -> Expr | None:
    """Return the stride of `e` along `var`, or None if `e` is not linear in it.

    In `i * n + j // 2`, the coefficient of `i` is `n`, and `j` has none.
    """
    step = polynomial({rest: k for m, k in e.terms.items() if (rest := without(m, (var,))) is not None})
    return step if step.is_size and var not in (e - step * var).vars else None


def steps_along(e: Expr, variables: Sequence[Expr], sizes: Mapping[Var, int]) -> dict[int, int]:
    """Measure how far `e` moves when each variable goes from 0 to 1, at the given sizes.

    The result maps a variable's position in `variables` to that distance, and omits those that do not move `e`. Unlike
    `coefficient`, this also gives an answer where `e` is not linear. The first step of a roll, such as
    `(i + 99) % 100`, jumps across the whole axis. So a step in the interior counts instead, if that is shorter.
    """
    steps = _first_steps(e, tuple((v, sizes.get(v, 0)) for v in e.vars | e.sizes))
    return {k: steps[v] for k, v in enumerate(variables) if steps.get(v)}


@lru_cache(MEMO)
def _first_steps(e: Expr, start: tuple[tuple[Var, int], ...]) -> dict[Expr, int]:
    origin = dict(start)
    extents = {v: v.extent for v in origin if v.extent is not None}

    def steps_from(at: dict[Var, int]) -> dict[Expr, int]:
        value = e.evaluate(at)
        return {v: abs(e.evaluate(at | {v: at[v] + 1}) - value) for v in extents}

    first = steps_from(origin)
    if not any(isinstance(atom, Remainder) for atom in e.atoms()):
        return first
    inner = steps_from(origin | {v: n.evaluate(origin) // 3 for v, n in extents.items()})
    return {v: min(step, inner[v] or step) for v, step in first.items()}


def divides(divisor: Expr | int, e: Expr) -> bool:
    """Return whether `e` can be proven to be a multiple of `divisor`."""
    return e % divisor is ZERO


def magnitude(e: Expr, sizes: Mapping[Var, int]) -> int:
    """Bound the absolute value of every intermediate result of `e` at the given sizes, to choose the index width."""
    largest = 0

    def atom_range(atom: Atom) -> Range:
        if isinstance(atom, Var):
            return (sizes[atom], sizes[atom]) if atom.extent is None else (0, sum_range(atom.extent)[1])
        return atom.range(*map(sum_range, atom.operands))

    @cache  # Subexpressions are shared, often many times over.
    def sum_range(e: Expr) -> Range:
        nonlocal largest
        ranges = [term_range(m, k, atom_range) for m, k in e.terms.items()]
        largest = max(largest, sum(max(-lo, hi) for lo, hi in ranges))
        return sum(lo for lo, _ in ranges), sum(hi for _, hi in ranges)

    sum_range(e)
    return largest
