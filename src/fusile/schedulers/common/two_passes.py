"""Replaces Welford and online softmax by two simple reductions, which is faster where the data stays in registers."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import MAX, MAX_SUM, SUM, WELFORD, Combiner
from fusile.ir.expr import ONE, product
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Constant, Elementwise, IndexMap, Op, Reduce, Tensor

EQUAL_WITHIN = 256  # A row's mean is taken for its maximum if they are this many rounding steps apart, or fewer.
OVERFLOW_ROOM = 2.0**24  # It is a power of two, so scaling is exact, and over twice the length of any row that is held.


def has_two_passes(op: Op, axes: tuple[int, ...]) -> bool:
    """Return whether `op` reduces plain elements, and not partial results, with a combiner that can be taken apart."""
    if not isinstance(op, Reduce) or op.axes != axes or op.combiner not in (MAX_SUM, WELFORD):
        return False
    x, *rest = op.operands
    return isinstance(x, Tensor) and x.shape == op.extents and all(isinstance(c, Constant) for c in rest)


def in_two_passes(fusion: Fusion, axes: tuple[int, ...]) -> Fusion:
    """Rewrite each reduction over `axes` that has a form in two passes."""
    ops: list[Op] = []
    results: dict[Tensor, Tensor] = {}
    for op in fusion.ops:
        if isinstance(op, Reduce) and has_two_passes(op, axes):
            b = Builder(op.out.device, prefix=f"{op.out.name}p")
            results.update(zip(op.outputs, _two_passes(b, op), strict=True))
            ops += b.ops
        # It only puts the reduced axes back, which the new results already have.
        elif isinstance(op, IndexMap) and op.source in results:
            ops.append(Elementwise(outputs=op.outputs, function=COPY, operands=(results[op.source],)))
        else:
            ops.append(op)
    return replace(fusion, ops=tuple(ops)).pruned()


def _two_passes(b: Builder, op: Reduce) -> list[Tensor]:
    x = op.inputs[0]

    def reduced(combiner: Combiner, t: Tensor) -> Tensor:
        return b.unsqueeze(b.reduce(combiner, [t], op.axes)[0], op.axes)

    if op.combiner is MAX_SUM:
        largest = reduced(MAX, x)
        return [largest, reduced(SUM, b.apply("shrink", b.apply("sub", x, largest)))]
    return _mean_and_squares(b, x, op, reduced)


def _mean_and_squares(b: Builder, x: Tensor, op: Reduce, reduced: Callable[[Combiner, Tensor], Tensor]) -> list[Tensor]:
    """Compute Welford's state from a pivot near the mean, and then from the deviations from that pivot.

    The pivot is usually the plain mean. Two kinds of row take their maximum instead. In a row of equal values, it
    makes every deviation exactly zero, where one rounding step near 1e38 would overflow when squared. And if the
    plain sum overflows, as for a row of `finfo.min`, the deviations are also scaled down, so that their sum does not.
    """

    def number(value: float) -> Constant:
        return constant(value, x.dtype)

    count = b.iota((ONE,) * len(x.shape), lambda *_: product(op.extents[axis] for axis in op.axes), x.dtype)
    share = b.apply("div", number(1), count)
    rough, largest = b.apply("mul", reduced(SUM, x), share), reduced(MAX, x)
    is_finite = b.apply("lt", b.apply("abs", rough), number(math.inf))
    rounding = b.apply("mul", b.apply("abs", largest), number(EQUAL_WITHIN * torch.finfo(x.dtype).eps))
    is_spread = b.apply("bitwise_and", is_finite, b.apply("gt", b.apply("sub", largest, rough), rounding))
    scale = b.apply("where", is_finite, number(1), number(1 / OVERFLOW_ROOM))
    unscale = b.apply("where", is_finite, number(1), number(OVERFLOW_ROOM))
    pivot = b.apply("mul", b.apply("where", is_spread, rough, largest), scale)

    deviation = b.apply("fma", x, scale, b.apply("neg", pivot))
    # The deviations' own sum corrects for the distance between the pivot and the true mean.
    excess, squares = reduced(SUM, deviation), reduced(SUM, b.apply("mul", deviation, deviation))
    correction = b.apply("mul", excess, share)
    # Infinite squares must stay infinite, so what is taken from them is capped. NaN passes through.
    surplus = b.apply("minimum", b.apply("mul", correction, excess), number(torch.finfo(x.dtype).max))
    squares = b.apply("maximum", b.apply("sub", squares, surplus), number(0))
    squares = b.apply("mul", b.apply("mul", squares, unscale), unscale)
    mean = b.apply("mul", b.apply("add", pivot, correction), unscale)

    # With an infinity among the values, the variance is NaN and the mean is the plain one.
    has_only_numbers = b.apply("lt", b.apply("abs", excess), number(math.inf))
    return [
        b.apply("where", has_only_numbers, mean, rough),
        b.apply("where", has_only_numbers, squares, number(math.nan)),
        count,
    ]
