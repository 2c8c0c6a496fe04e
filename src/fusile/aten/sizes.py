"""Converts PyTorch's symbolic sizes to the IR's integer expressions. Nothing here adds a guard."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fusile.ir.expr import (
    LARGEST_SIZE,
    ONE,
    Expr,
    Var,
    ceil_div,
    const,
    maximum,
    minimum,
    nonnegative,
    product,
    symbol,
    total,
)
from fusile.torch_api import tracing

Size = int | torch.SymInt

_STAND_IN = 1024  # the example value of a size that depends on data
_LONGEST_FORMULA = 512  # symbols and numbers, when it is written out
_QUOTIENTS, _REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")  # These are the names of SymPy functions.


def is_too_large(value: object) -> bool:
    """Return whether this symbolic integer is left to Python, because its value or its formula is too large.

    integer_guards.py makes sure that the others stay small.
    """
    if not isinstance(value, torch.SymInt):
        return False
    return is_too_long(tracing.formula(value)) or abs(tracing.example_value(value) or 0) > LARGEST_SIZE


def is_too_long(formula: Any) -> bool:
    """Return whether a SymPy expression is too long for a guard or a kernel, which both write it out as a tree.

    A graph shares subexpressions, so each `n = (n * n + m) % 1009` adds three nodes to it, but doubles that tree.
    """
    return _written_length(formula) > _LONGEST_FORMULA


@functools.lru_cache(1 << 14)
def _written_length(formula: Any) -> int:
    if type(formula).__name__ in ("Pow", "PowByNatural") and formula.args[1].is_Integer:
        base, exponent = formula.args[0], min(abs(int(formula.args[1])), _LONGEST_FORMULA + 1)
        terms = len(base.args) if base.is_Add else 1
        return math.comb(exponent + terms - 1, terms - 1) * exponent * _written_length(base) // terms  # multiplied out
    return sum(map(_written_length, formula.args)) or 1


class Sizes:
    """`Sizes` holds the size symbols of one graph, with an example value for each in `hints`."""

    def __init__(self) -> None:
        self.hints: dict[Var, int] = {}
        self.data_dependent: set[Var] = set()
        self._known: dict[Any, Expr] = {}  # by SymPy expression

    def find(self, size: Size) -> Expr | None:
        """Return `size` in terms of the symbols bound so far, or None if that cannot be done."""
        return const(size) if isinstance(size, int) else self._convert(tracing.formula(size))

    def find_all(self, sizes: Iterable[Size]) -> tuple[Expr, ...] | None:
        found = [self.find(size) for size in sizes]
        return None if any(e is None for e in found) else tuple(e for e in found if e is not None)

    def is_dense(self, shape: Sequence[Expr], strides: Sequence[Expr]) -> bool:
        """Return whether a traced layout is dense.

        In strides, PyTorch counts a size that may be zero as at least one.
        """
        step = clamped_step = ONE
        for stride, n in sorted(zip(strides, shape, strict=True), key=lambda axis: [*map(self.example, axis)]):
            if n is not ONE and stride is not step and stride is not clamped_step:
                return False
            step, clamped_step = step * n, clamped_step * maximum(ONE, n)
        return True

    def bind_missing(self, sizes: list[Size], least: list[int]) -> dict[int, Var]:
        """Create the symbols that are needed to express all of `sizes`, and return them by their positions in it.

        The caller must give them their values at run time. Plain symbols are bound first: for the sizes [2 * s0, s0],
        only s0 gets a symbol, and the other is computed from it.
        """
        symbolic = [(i, size) for i, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
        symbolic.sort(key=lambda entry: not tracing.formula(entry[1]).is_Symbol)
        return {i: self._bind(size, least[i]) for i, size in symbolic if self.find(size) is None}

    def example(self, e: Expr) -> int:
        return int(e.evaluate(self.hints))

    def _bind(self, size: torch.SymInt, least: int) -> Var:
        hint = tracing.example_value(size)
        # The range of a data-dependent size holds only after its assertions, which it must not fold away.
        bound = None if hint is None else tracing.least_value(size)
        least = max(least, -LARGEST_SIZE if bound is None else bound)
        factor = _guarded_factor(size) if hint and least > 0 else 1
        new = symbol(f"s{len(self.hints)}", ceil_div(least, factor) * factor)
        self.hints[new] = _STAND_IN if hint is None else hint
        if hint is None:
            self.data_dependent.add(new)
        self._known[tracing.formula(size)] = new // factor * factor
        return new

    def _convert(self, formula: Any) -> Expr | None:
        if formula.is_Integer:
            return const(int(formula)) if -(2**63) <= formula < 2**63 else None
        if formula not in self._known:
            if is_too_long(formula):
                return None
            found = [self._convert(part) for part in formula.args]
            parts = [e for e in found if e is not None]
            if len(parts) < len(found) or (result := _combine(type(formula).__name__, parts)) is None:
                return None
            if abs(self.example(result)) > LARGEST_SIZE:  # a kernel's arithmetic would wrap
                return None
            self._known[formula] = result
        return self._known[formula]


def _guarded_factor(size: torch.SymInt) -> int:
    """Return a number of which the guards make this size a multiple.

    PyTorch traces 32 groups of s channels as the shape [32, s // 32], and notes only in a guard that nothing is left
    over. Written as `s // 32 * 32`, the size itself says so. The reshape then needs no division, and its result has
    the very shape that its source has when it is flattened again.
    """
    formula, factor = tracing.formula(size), 1
    if not formula.is_Symbol:
        return 1
    for equation in tracing.guarded_equations(size):
        if is_too_long(equation):
            continue
        for divisor in _divisors(equation, formula):
            for step in sorted({divisor // math.gcd(divisor, factor), divisor} - {1}):
                if _rules_out_remainders(equation, size, factor, step):
                    factor *= step
                    break
    return factor


def _divisors(formula: Any, dividend: Any) -> Iterator[int]:
    """Yield the constants by which a SymPy expression divides something that has the symbol `dividend`."""
    for part in formula.args:
        yield from _divisors(part, dividend)
    if type(formula).__name__ in (*_QUOTIENTS, *_REMAINDERS):
        divided, divisor = formula.args
        if dividend in divided.free_symbols and divisor.is_Integer and divisor > 1:
            yield int(divisor)


def _rules_out_remainders(equation: Any, size: torch.SymInt, factor: int, step: int) -> bool:
    """Prove that a size, which is a multiple of `factor`, meets the equation only as a multiple of `factor * step`.

    The size is written as `factor * (step * q + r)` with 0 < r < step. For `b * s == b * 64 * (s // 64)` and a step of
    64, the two sides then differ by `b * r`, which is positive.
    """
    trial = Sizes()
    for other in equation.free_symbols:
        least = tracing.least_value(size, other)
        trial._known[other] = new = symbol(other.name, -LARGEST_SIZE if least is None else least)
        trial.hints[new] = max(new.lo, 1)
    quotient, rest = symbol("quotient", 0), symbol("rest", 0, max(step - 2, 1))
    trial.hints.update({quotient: 1, rest: 0})
    remainder = ONE if step == 2 else rest + 1
    trial._known[tracing.formula(size)] = (quotient * step + remainder) * factor
    left, right = map(trial._convert, equation.args)
    if left is None or right is None:
        return False
    return nonnegative(left - right - 1) or nonnegative(right - left - 1)


def _combine(operation: str, parts: list[Expr]) -> Expr | None:
    match operation, parts:
        case "Add", _:
            return total(parts)
        case "Mul", _:
            return product(parts)
        case "Max" | "Min", _:
            return functools.reduce(maximum if operation == "Max" else minimum, parts)
        case "Pow" | "PowByNatural", [base, exponent] if exponent.value is not None and exponent.value >= 0:
            return product([base] * exponent.value)
        case _, [a, b] if operation in _QUOTIENTS and b.lo > 0:
            return a // b
        case _, [a, b] if operation in _REMAINDERS and b.lo > 0:
            return a % b
    return None
