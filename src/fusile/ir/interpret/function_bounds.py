"""Applies elementwise functions to intervals. The fields `accuracy` and `curve` of each `Function` say how."""

import itertools
from collections.abc import Callable, Sequence

import torch

from fusile.ir.functions import COPY, FUNCTIONS, ONLY_IF, WHERE, Accuracy, Curve, Function, TypeRule
from fusile.ir.interpret.interval import Bounds, any_of, hull
from fusile.ir.ops import Elementwise, Tensor

# A function and its reference may be this far apart, in units of their type's epsilon.
ULPS = {Accuracy.LIBRARY: 32, Accuracy.QUICK: 256, Accuracy.SERIES: 2048, Accuracy.ROUGH: 8192}


def apply(
    op: Elementwise, operands: Sequence[Bounds], run: Callable[[dict[Tensor, torch.Tensor]], torch.Tensor]
) -> Bounds:
    """Bound a function by sampling it at the ends of its operands' intervals, and at each *pivot* inside them.

    A pivot is where a function may turn: zero, or for a test of equality the other operand. The square of [-1, 2] is
    sampled at -1, 2 and 0, which gives [0, 4]. `run` evaluates the op at one sample.
    """
    function, known = op.function, dict(zip(op.operands, operands, strict=True))
    is_bitwise = function.rule in (TypeRule.BITS, TypeRule.INTEGER) and op.out.dtype != torch.bool
    is_jumpy = is_bitwise or function.curve is Curve.JUMPY
    pivots = [b.low for b in operands] if function.curve is Curve.EQUALITY else [operands[0].low.new_zeros(())]

    def points(t: Tensor) -> list[torch.Tensor]:
        b = known[t]
        # On the CPU, dividing by zero would raise.
        if function.divides and t is op.operands[1] and not t.dtype.is_floating_point:
            return [x.masked_fill(x == 0, 1).to(t.dtype) for x in (b.low, b.high)]
        if is_jumpy or b.low is b.high or not b.is_open.any():
            return [b.low.to(t.dtype)]
        passed = (p.to(b.low.dtype).clamp(b.low, b.high) for p in pivots if ((b.low < p) & (p < b.high)).any())
        return [x.to(t.dtype) for x in (b.low, b.high, *passed)]

    samples = (run(dict(zip(op.inputs, at, strict=True))) for at in itertools.product(*map(points, op.inputs)))
    result = hull(samples, any_of(_doubts(op, operands, is_jumpy)))
    is_exact = function.rule is not TypeRule.FLOAT or function.accuracy is Accuracy.EXACT
    return result if is_exact or not result.low.is_floating_point() else _approximated(function, operands, result)


def _doubts(op: Elementwise, operands: Sequence[Bounds], is_jumpy: bool) -> list[torch.Tensor]:
    """Return masks of the results that cannot be known."""
    function, first, dtype = op.function, operands[0], op.out.dtype
    doubts = [b.is_open if is_jumpy else b.unknown for b in operands]
    if function is ONLY_IF:
        return [*doubts, operands[1].low == 0, first.low.isnan()]
    if function is WHERE:
        return [doubts[0], doubts[1] & (first.high != 0), doubts[2] & (first.low == 0)]
    if function.rule is TypeRule.BITS or function.reads_sign:  # Kernels do not preserve the bits of a NaN.
        return [*doubts, *(b.low.isnan() for b in operands)]
    if function.divides and not dtype.is_floating_point:
        return [*doubts, (operands[1].low <= 0) & (operands[1].high >= 0)]
    if function is COPY and first.low.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        return [*doubts, ~((first.low > limits.min - 1.0) & (first.high < limits.max + 1.0))]
    return doubts


def _approximated(function: Function, operands: Sequence[Bounds], result: Bounds) -> Bounds:
    """Widen the sampled result by the function's own error, and by what it could do between the samples."""
    about, ulps = torch.finfo(result.low.dtype), ULPS[function.accuracy]
    slack = ulps * (about.eps * result.size + about.tiny)
    if function is FUNCTIONS["fma"]:  # Its reference may round twice.
        return result.widened(slack + ulps * about.eps * operands[2].size)
    if function.curve not in (Curve.WAVY, Curve.GRADIENT):
        return result.widened(slack)
    scale = operands[0].size if function.curve is Curve.GRADIENT else 1
    turning = operands[-1].width ** 2  # An extremum between the ends cannot add more than this.
    return result.unless(result.width > scale).widened(slack + (ulps * about.eps + turning) * scale)
