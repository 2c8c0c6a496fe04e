"""Translates pooling and its gradients, along any number of axes. windows.py explains windows and taps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

from fusile.aten.registry import Site, rule
from fusile.aten.windows import (
    Slide,
    Tap,
    Window,
    adaptive,
    like_result,
    require_floats,
    share,
    slides,
    taps,
    value_over,
    window_sum,
)
from fusile.ir.combiners import ARG_MAX
from fusile.ir.expr import ZERO, Expr, const, less, maximum, minimum, product, total
from fusile.ir.ops import Operand, Shape, Tensor, coordinates, flat

Ints = Sequence[int]
Label = Callable[[Tap], Expr]  # A label identifies an element within a window. Labels must increase in row-major order.

# Up to this many taps are unrolled. More would not fit in one kernel with the work that precedes them.
_MOST_COMPARED = 12


def _over(x: Tensor, axes: Sequence[Slide]) -> list[Window]:
    return [slide.over(n) for slide, n in zip(axes, x.shape[-len(axes) :], strict=True)]


def _covering(grad: Tensor, axes: Sequence[Slide]) -> list[Window]:
    return [slide.covering(n) for slide, n in zip(axes, grad.shape[-len(axes) :], strict=True)]


def _adaptive(rank: int, s: Site, x: Tensor) -> list[Window]:
    return list(map(adaptive, s.shape[-rank:], x.shape[-rank:]))


# Maxima. The first of equal values wins, but the last of several NaNs.


def _maxima(s: Site, x: Tensor, windows: Sequence[Window], label: Label, dtype: torch.dtype) -> Iterator[Operand]:
    """Yield each window's maximum, and then the label of the element that holds it."""
    require_floats(s)
    b, window = s.b, taps(s, windows, _MOST_COMPARED)
    values = [tap.masked(tap.read(x), -math.inf) for tap in window]
    if window[0].shape != s.shape:
        yield from _reduced_maxima(s, window[0], b.cast(values[0], s.wide), label(window[0]))
        return
    yield (best := reduce(partial(b.apply, "first_max", dtype=s.wide), values))
    # Each step of these chains has only one use, so the segmenter never stores one in memory.
    dtype = torch.promote_types(dtype, torch.int32)
    found = window[-1].value(label(window[-1]), dtype)
    for tap, value in reversed(list(zip(window, values, strict=True))[:-1]):
        own = tap.value(label(_past_padding(tap) if tap is window[0] else tap), dtype)
        found = b.apply("where", b.apply("eq", value, best), own, found)
    for tap, value in zip(window, values, strict=True):
        found = b.apply("where", b.apply("ne", value, value), tap.value(label(tap), dtype), found)
    yield found


def _past_padding(tap: Tap) -> Tap:
    """Return the first tap inside the input. Padding equals the maximum only if all values are minus infinity."""
    before = (
        [less(w.position(i, const(t)), 0) for t in range(w.taps.hi)] for w, i in zip(tap.windows, tap.at, strict=True)
    )
    return replace(tap, numbers=tuple(map(total, before)))


def _reduced_maxima(s: Site, tap: Tap, values: Tensor, labels: Expr) -> Iterator[Tensor]:
    """Yield the maximum and its label for a window that is too large to unroll.

    Among equal values, the combiner takes the least label. The last NaN must win, so the labels of NaNs are reversed.
    """
    b, dtype = s.b, torch.int32 if labels.hi < 2**31 else torch.int64
    top = s.constant(torch.iinfo(dtype).max, dtype)

    def reversed_for_nan(labels: Tensor, values: Tensor) -> Tensor:
        return b.apply("where", b.apply("ne", values, values), b.apply("sub", top, labels), labels)

    ranks = reversed_for_nan(b.iota(tap.shape, lambda *_: (labels + 1) * tap.exists - 1, dtype), values)
    found = b.reduce(ARG_MAX, [values, ranks], range(len(s.shape), len(tap.shape)))
    best, rank = (like_result(s, t) for t in found)
    yield best
    yield reversed_for_nan(rank, best)


def _route(s: Site, grad: Tensor, labels: Tensor, windows: Sequence[Window], label: Label) -> Tensor:
    """Give each element the gradients of the windows that chose it. A missing tap gets the unused label -1."""

    def term(tap: Tap) -> Tensor:
        own = tap.value((label(tap) + 1) * tap.exists - 1, labels.dtype)
        hit = s.b.apply("eq", tap.read(labels), own)
        return s.b.apply("where", hit, s.b.cast(tap.read(grad), s.wide), s.constant(0, s.wide))

    require_floats(s)
    return window_sum(s, windows, term, _MOST_COMPARED)


def _indexed_maxima(s: Site, x: Tensor, windows: Sequence[Window]) -> Iterator[Operand]:
    return _maxima(s, x, windows, lambda tap: flat(tap.positions, x.shape[-len(windows) :]), torch.int64)


def _route_by_index(s: Site, grad: Tensor, indices: Tensor, windows: Sequence[Window]) -> Tensor:
    return _route(s, grad, indices, windows, lambda tap: flat(tap.at, s.shape[-len(windows) :]))


def _max_pool(
    rank: int,
    s: Site,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    pad: Ints = (0,),
    dilation: Ints = (1,),
    _: bool = False,
) -> Iterator[Operand]:
    return _indexed_maxima(s, x, _over(x, slides(rank, size, stride, pad, dilation)))


def _max_pool_backward(
    rank: int, s: Site, grad: Tensor, _: Tensor, size: Ints, stride: Ints, pad: Ints, dilation: Ints, *rest: Tensor
) -> Tensor:
    return _route_by_index(s, grad, rest[-1], _covering(grad, slides(rank, size, stride, pad, dilation)))


def _adaptive_max_pool(rank: int, s: Site, x: Tensor, _: object) -> Iterator[Operand]:
    return _indexed_maxima(s, x, _adaptive(rank, s, x))


def _adaptive_max_pool_backward(rank: int, s: Site, grad: Tensor, _: Tensor, indices: Tensor) -> Tensor:
    return _route_by_index(s, grad, indices, _adaptive(rank, s, grad))


@rule("fusile.max_pool.default")
def _max_pool_with_taps(
    s: Site, x: Tensor, size: Ints, stride: Ints, pad: Ints, dilation: Ints, _: bool
) -> Iterator[Operand]:
    windows = _over(x, slides(len(size), size, stride, pad, dilation))
    return _maxima(s, x, windows, lambda tap: flat(tap.numbers, list(map(const, size))), torch.uint8)


@rule("fusile.max_pool_backward.default")
def _route_by_tap(
    s: Site, grad: Tensor, _: Tensor, size: Ints, stride: Ints, pad: Ints, dilation: Ints, __: bool, chosen: Tensor
) -> Tensor:
    axes = slides(len(size), size, stride, pad, dilation)

    def label(tap: Tap) -> Expr:
        return flat(list(map(Slide.tap, axes, tap.positions, tap.at)), list(map(const, size)))

    return _route(s, grad, chosen, _covering(grad, axes), label)


# Averages

Divisor = Callable[[Shape], Expr]  # gives the divisor of the window at a position


def _average(s: Site, x: Tensor, windows: Sequence[Window], divisor: Divisor) -> Tensor:
    require_floats(s)
    summed = window_sum(s, windows, lambda tap: tap.masked(tap.read(x)))
    count = divisor(coordinates(s.shape)[-len(windows) :])
    return s.apply("div", summed, value_over(s, s.shape, count, s.wide))


def _spread(s: Site, grad: Tensor, windows: Sequence[Window], divisor: Divisor) -> Tensor:
    """Return the gradient of an average: each element sums `grad / divisor` over the windows that hold it."""
    if (common := divisor(coordinates(grad.shape)[-len(windows) :])).is_size:  # one division serves all terms
        return _average(s, grad, windows, lambda _: common)

    def term(tap: Tap) -> Tensor:
        count = tap.value(divisor(tap.positions), s.wide)
        return tap.masked(s.apply("div" if s.dtype == s.wide else "quick_div", tap.read(grad), count, dtype=s.wide))

    require_floats(s)
    return window_sum(s, windows, term)


def _counter(axes: Sequence[Slide], shape: Shape, ceil_mode: bool, with_padding: bool, given: int | None) -> Divisor:
    """Return the divisor of average pooling, which counts a window's elements with or without its padding."""

    def length(slide: Slide, extent: Expr, window: Expr) -> Expr:
        start = slide.position(window, ZERO)
        margin = slide.padding if with_padding else 0
        if margin == slide.padding and not ceil_mode:
            return const(slide.size)
        return minimum(start + slide.size, extent + margin) - (start if with_padding else maximum(start, ZERO))

    return lambda at: const(given) if given else product(map(length, axes, shape[-len(axes) :], at))


def _avg_pool(
    rank: int,
    s: Site,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    pad: Ints = (0,),
    ceil_mode: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    axes = slides(rank, size, stride, pad)
    return _average(s, x, _over(x, axes), _counter(axes, x.shape, ceil_mode, with_padding, divisor))


def _avg_pool_backward(
    rank: int,
    s: Site,
    grad: Tensor,
    _: Tensor,
    size: Ints,
    stride: Ints,
    pad: Ints,
    ceil_mode: bool,
    with_padding: bool,
    divisor: int | None,
) -> Tensor:
    axes = slides(rank, size, stride, pad)
    return _spread(s, grad, _covering(grad, axes), _counter(axes, s.shape, ceil_mode, with_padding, divisor))


def _share_counter(parts: Shape, extents: Shape) -> Divisor:
    return lambda at: product(end - start for start, end in map(share, at, parts[-len(at) :], extents[-len(at) :]))


def _adaptive_avg_pool(rank: int, s: Site, x: Tensor, _: object) -> Tensor:
    return _average(s, x, _adaptive(rank, s, x), _share_counter(s.shape, x.shape))


def _adaptive_avg_pool_backward(rank: int, s: Site, grad: Tensor, _: Tensor) -> Tensor:
    return _spread(s, grad, _adaptive(rank, s, grad), _share_counter(grad.shape, s.shape))


# PyTorch implements 1-d pooling through the 2-d ops.
for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d_backward")(partial(_adaptive_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
