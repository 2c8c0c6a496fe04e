"""Translates a small `histc` into one reduction, in which each bin counts the elements that belong to it.

A mixture of experts counts the tokens of each expert so. The library needs one launch to clear the bins, and another to
add to them atomically.
"""

import torch

from fusile.aten.registry import Scalar, Site, Unsupported, rule
from fusile.aten.support import LIBRARY_BECAUSE
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import SUM
from fusile.ir.expr import ONE, Expr, product
from fusile.ir.ops import Tensor

# Within these limits, all the comparisons take fewer instructions than the GPU runs in the time of one launch.
MOST_ELEMENTS = 4096
MOST_BINS = 512

_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_LARGEST_BOUND = 2**24  # Up to here, no arithmetic on the bounds overflows, and fp32 holds every integer.


@rule("histc")
def _histc(s: Site, x: Tensor, bins: int | Expr = 100, min: Scalar = 0, max: Scalar = 0) -> Tensor:
    b, count = s.b, product(x.shape)
    if x.dtype not in _TYPES:
        raise Unsupported("for types of fewer than 32 bits, and unsigned ones")
    if count.value is None or isinstance(bins, Expr) or isinstance(min, Expr) or isinstance(max, Expr):
        raise Unsupported("the number of elements, the bins or the range is dynamic", LIBRARY_BECAUSE)
    if count.value > MOST_ELEMENTS or bins > MOST_BINS:
        raise Unsupported(
            f"over {MOST_ELEMENTS} elements or {MOST_BINS} bins would not be clearly faster", LIBRARY_BECAUSE
        )
    if not -_LARGEST_BOUND <= min < max <= _LARGEST_BOUND or min % 1 or max % 1:
        raise Unsupported("for a range that comes from the data, or whose ends are not small whole numbers")

    elements = b.reshape(x, (ONE, count))
    find = _floats_in_bins if x.dtype.is_floating_point else _integers_in_bins
    ones = b.cast(find(b, elements, s.shape[0], int(min), int(max)), torch.int32)
    return b.reshape(ones, s.shape) if count is ONE else b.reduce(SUM, [ones], [1])[0]


def _integers_in_bins(b: Builder, elements: Tensor, bins: Expr, low: int, high: int) -> Tensor:
    """Return whether each element is in each bin.

    Eager puts x into the bin `(x - low) * bins // (high - low)`, and `high` into the last one. Solving that for x gives
    the least integer of each bin, so no element needs a division.
    """

    def least(number: Expr) -> Expr:
        return (number * (high - low) + bins - 1) // bins + low

    starts = b.iota((bins, ONE), lambda number, _: least(number), elements.dtype)
    ends = b.iota((bins, ONE), lambda number, _: least(number + 1) + (number + 1) // bins, elements.dtype)
    return b.apply("bitwise_and", b.apply("ge", elements, starts), b.apply("lt", elements, ends))


def _floats_in_bins(b: Builder, elements: Tensor, bins: Expr, low: int, high: int) -> Tensor:
    """Return whether each element is in each bin. The steps are eager's, so that they round alike at a bin's edge."""
    assert bins.value is not None
    dtype = elements.dtype
    scaled = b.apply("mul", b.apply("sub", elements, constant(low, dtype)), constant(bins.value, dtype))
    number = b.apply("floor", b.apply("div", scaled, constant(high - low, dtype)))
    number = b.apply("minimum", number, constant(bins.value - 1, dtype))
    is_inside = b.apply(
        "bitwise_and", b.apply("ge", elements, constant(low, dtype)), b.apply("le", elements, constant(high, dtype))
    )
    number = b.apply("where", is_inside, number, constant(-1, dtype))
    return b.apply("eq", number, b.cast(b.iota((bins, ONE), lambda number, _: number), dtype))
