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
    magnitude,
    maximum,
    minimum,
    nonnegative,
    product,
)

POSITION_TYPES = torch.bool, torch.int32, torch.int64
LONGEST = 64  # An expression of more atoms than this is left as tensor ops.
MOST_COMPARISONS = 8  # Each `abs` in a sum doubles the comparisons that it splits into.
# A dynamic size has no useful upper bound of its own. For arithmetic in each type, it is taken to be at most this.
LARGEST_SIZES = {torch.int32: 1 << 26, torch.int64: 1 << 31}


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
    return found if _fits(found, dtype) else None


def _fits(e: Expr, dtype: torch.dtype) -> bool:
    """Return whether `e` stays within `dtype`. Where it might not, eager wraps around, and an expression does not."""
    dtype = torch.int64 if dtype == torch.bool else dtype
    sizes = {size: min(size.hi, LARGEST_SIZES[dtype]) for size in e.sizes}
    return magnitude(e, sizes) <= torch.iinfo(dtype).max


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
        case "where" if _wraps_index(*values):
            return b % (values[1] - b)
        case "checked_index" if nonnegative(a) and nonnegative(values[1] - a - 1):
            return a
    return None


def _wraps_index(condition: Expr, wrapped: Expr, i: Expr) -> bool:
    """Recognize `where(i < 0, i + n, i)` for an i in [-n, n), as `table[query - key]` has. It is i % n."""
    n = wrapped - i
    return condition is less(i, 0) and n.is_size and n.lo > 0 and nonnegative(i + n) and nonnegative(n - i - 1)


def _condition(name: str, values: Sequence[Expr], are_conditions: bool) -> Expr | None:
    """Apply a function that gives a bool, if its result is a product of comparisons. `a | b` is not."""
    a, b = values[0], values[-1]
    if are_conditions and name in ("eq", "ne") and b.value is not None:
        keeps_truth = b is (TRUE if name == "eq" else FALSE)  # Both `a == True` and `a != False` are just a.
        return a if keeps_truth else negation(a)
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
    """Return the condition `e < 0`, split into linear comparisons where it can be.

    A maximum is below a bound if each of its operands is, so `max(a, b) - c < 0` becomes `(a < c) * (b < c)`.
    """
    maxima = [
        (atom, k)
        for monomial, k in e.terms.items()
        if len(monomial) == 1 and isinstance(atom := monomial[0], Extremum) and k * atom.sign > 0
    ]
    if not maxima or math.prod(len(atom.operands) for atom, _ in maxima) > MOST_COMPARISONS:
        return less(e, 0)
    atom, k = maxima[0]
    return product(_below_zero(e + (operand - atom) * k) for operand in atom.operands)
