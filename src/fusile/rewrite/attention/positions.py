"""Turns arithmetic on tensors of positions into integer expressions, whose ranges the compiler knows.

`(arange(n)[:, None] - arange(n)).abs() < 64` becomes `(i < j + 64) * (j < i + 64)`. A kernel computes that in 32 bits,
and can solve it for the keys that a tile of queries sees.
"""

import math
from collections.abc import Sequence

import torch

from fusile.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Extremum,
    Negative,
    conjuncts,
    less,
    maximum,
    minimum,
    nonnegative,
    product,
)

POSITION_TYPES = torch.bool, torch.int32, torch.int64
LONGEST = 64  # An expression of more atoms than this is left as tensor ops.


def comparisons(condition: Expr) -> list[Expr]:
    """Split a condition into those that must all hold."""
    is_product = list(condition.terms.values()) == [1]
    return list(conjuncts(condition)) if is_product else [condition]


def negation(condition: Expr) -> Expr | None:
    """Return the opposite condition, if it is a constant or a single comparison."""
    if condition.value is not None:
        return 1 - condition
    return _below_zero(-condition.operands[0] - 1) if isinstance(condition, Negative) else None


def folded(name: str, operands: Sequence[tuple[Expr, torch.dtype]], dtype: torch.dtype) -> Expr | None:
    """Apply the function `name`, or return None if no expression is sure to give the same value in `dtype`."""
    values = [value for value, _ in operands]
    if dtype == torch.bool:
        found = _condition(name, values, all(kind == torch.bool for _, kind in operands))
    else:
        found = _integer(name, values)
    if found is None or found.length > LONGEST:
        return None
    # A dynamic size has no useful upper bound. Sums of sizes and positions are taken to fit, and products are not.
    limits = torch.iinfo(torch.int64 if dtype == torch.bool else dtype)
    is_small = all(len(monomial) <= 1 and abs(k) <= 1 << (4 if monomial else 24) for monomial, k in found.terms.items())
    return found if limits.min <= found.lo <= found.hi <= limits.max or (found.sizes and is_small) else None


def _integer(name: str, values: Sequence[Expr]) -> Expr | None:
    a, b = values[0], values[-1]
    match name:
        case "copy":
            return a
        case "add" | "sub":
            return a + b if name == "add" else a - b
        case "mul":
            return a * b
        case "neg":
            return -a
        case "abs":
            return maximum(a, -a)
        case "maximum" | "minimum":
            return maximum(a, b) if name == "maximum" else minimum(a, b)
        case "floor_div" | "remainder" if b.is_size and b.lo > 0:
            return a // b if name == "floor_div" else a % b
        case "trunc_div" if b.is_size and b.lo > 0 and nonnegative(a):
            return a // b
        case "bitwise_right_shift" if b.value is not None and 0 <= b.value < 31:
            return a // (1 << b.value)
        case "bitwise_and" if b.value is not None and b.value > 0 and math.log2(b.value + 1).is_integer():
            return a % (b.value + 1)
        case "checked_index" if nonnegative(a) and nonnegative(values[1] - a - 1):
            return a
    return None


def _condition(name: str, values: Sequence[Expr], are_conditions: bool) -> Expr | None:
    a, b = values[0], values[-1]
    if are_conditions and name in ("eq", "ne") and b.value is not None:
        return a if b is (TRUE if name == "eq" else FALSE) else negation(a)
    match name:
        case "lt" | "le":
            return _below_zero(a - b - int(name == "le"))
        case "gt" | "ge":
            return _below_zero(b - a - int(name == "ge"))
        case "eq":
            return _below_zero(a - b - 1) & _below_zero(b - a - 1)
        case "bitwise_and" | "mul" if are_conditions:
            return a & b
    return None


def _below_zero(e: Expr) -> Expr:
    """A maximum is below a bound if each of its operands is."""
    for monomial, k in e.terms.items():
        if len(monomial) == 1 and isinstance(atom := monomial[0], Extremum) and k * atom.sign > 0:
            return product(_below_zero(e + (operand - atom) * k) for operand in atom.operands)
    return less(e, 0)
