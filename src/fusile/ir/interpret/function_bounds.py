"""Elementwise functions on intervals."""

import itertools
from collections.abc import Callable, Sequence

import torch

from fusile.ir.functions import COPY, QUICK, WHERE, Function, TypeRule
from fusile.ir.interpret.interval import Bounds, any_of, hull
from fusile.ir.ops import Elementwise, Tensor

# How far a function and its reference may be apart, in units of their type's epsilon.
ULPS, QUICK_ULPS, SERIES_ULPS = 32, 256, 2048


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Any other function of floats counts as approximate, and as monotonic on each side of zero.
_EXACT = _names("""div copysign fmax fmin first_max floor ceil trunc round mantissa exponent ldexp
    nextafter nextafter_float16 nextafter_bfloat16""")
_QUICK = _names("quick_div shrink") | {function.name for function in QUICK.values()}
_SERIES = _names("lgamma digamma trigamma zeta erfcx ndtri i0 i1 i0e i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1")
_GRADIENTS = _names("silu_backward gelu_backward gelu_tanh_backward")  # the first operand times a wavy function
_WAVY = _names("sin cos tan silu gelu gelu_tanh") | _GRADIENTS | _SERIES  # these cross zero or turn back
_JUMPY = _names("remainder fmod mantissa")  # the ends of an interval say nothing of its inside


def apply(
    op: Elementwise, operands: Sequence[Bounds], run: Callable[[dict[Tensor, torch.Tensor]], torch.Tensor]
) -> Bounds:
    """The hull of the function at its operands' ends, and where one of them passes zero or its equal."""
    function, known = op.function, dict(zip(op.operands, operands, strict=True))
    is_bitwise = function.rule in (TypeRule.BITS, TypeRule.INTEGER) and op.out.dtype != torch.bool
    is_jumpy = is_bitwise or function.name in _JUMPY
    pivots = [b.low for b in operands] if function.name in ("eq", "ne") else [operands[0].low.new_zeros(())]

    def points(t: Tensor) -> list[torch.Tensor]:
        b = known[t]
        if function.divides and t is op.operands[1] and not t.dtype.is_floating_point:  # on the CPU, zero would raise
            return [x.masked_fill(x == 0, 1).to(t.dtype) for x in (b.low, b.high)]
        if is_jumpy or b.low is b.high or not b.is_open.any():
            return [b.low.to(t.dtype)]
        passed = (p.to(b.low.dtype).clamp(b.low, b.high) for p in pivots if ((b.low < p) & (p < b.high)).any())
        return [x.to(t.dtype) for x in (b.low, b.high, *passed)]

    samples = (run(dict(zip(op.inputs, at, strict=True))) for at in itertools.product(*map(points, op.inputs)))
    result = hull(samples, any_of(_doubts(op, operands, is_jumpy)))
    is_exact = function.rule is not TypeRule.FLOAT or function.name in _EXACT or not result.low.is_floating_point()
    return result if is_exact else _approximated(function, operands, result)


def _doubts(op: Elementwise, operands: Sequence[Bounds], is_jumpy: bool) -> list[torch.Tensor]:
    """Masks of the results that cannot be known."""
    function, first, dtype = op.function, operands[0], op.out.dtype
    doubts = [b.is_open if is_jumpy else b.unknown for b in operands]
    if function is WHERE:
        return [doubts[0], doubts[1] & (first.high != 0), doubts[2] & (first.low == 0)]
    if function.rule is TypeRule.BITS or function.name in ("signbit", "copysign"):  # a NaN's bits are not kept
        return [*doubts, *(b.low.isnan() for b in operands)]
    if function.divides and not dtype.is_floating_point:
        return [*doubts, (operands[1].low <= 0) & (operands[1].high >= 0)]
    if function is COPY and first.low.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        return [*doubts, ~((first.low > limits.min - 1.0) & (first.high < limits.max + 1.0))]
    return doubts


def _approximated(function: Function, operands: Sequence[Bounds], result: Bounds) -> Bounds:
    about, name = torch.finfo(result.low.dtype), function.name.removeprefix("quick_")
    ulps = QUICK_ULPS if function.name in _QUICK else SERIES_ULPS if name in _SERIES else ULPS
    slack = ulps * (about.eps * result.size + about.tiny)
    if name == "fma":  # its reference may round twice
        return result.widened(slack + ulps * about.eps * operands[2].size)
    if name not in _WAVY:
        return result.widened(slack)
    scale = operands[0].size if name in _GRADIENTS else 1
    turning = operands[-1].width ** 2  # more than an extremum between the ends can add
    return result.unless(result.width > scale).widened(slack + (ulps * about.eps + turning) * scale)
