"""Translates reflection and replication padding, `im2col` and `col2im`, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.windows import MOST_UNROLLED, Slide, Tap, Window, slides, window_sum
from fusile.ir.expr import ONE, ZERO, Expr, const, expr, less, maximum, minimum, product, within
from fusile.ir.ops import Shape, Tensor, flat

Ints = Sequence[int]
Amounts = Sequence[int | Expr]  # the padding before and after each axis, starting with the last axis


def _before(amounts: Amounts) -> list[Expr]:
    return [expr(n) for n in reversed(amounts[::2])]


def _reflected(i: Expr, extent: Expr) -> Expr:
    return maximum(-i, minimum(i, 2 * (extent - 1) - i))


def _replicated(i: Expr, extent: Expr) -> Expr:
    return minimum(maximum(i, ZERO), extent - 1)


def _pad(source: Callable[[Expr, Expr], Expr], s: Site, x: Tensor, amounts: Amounts) -> Tensor:
    first = len(x.shape) - len(amounts) // 2

    def position(*at: Expr) -> list[Expr]:
        shifted = (i - before for i, before in zip(at[first:], _before(amounts), strict=True))
        return [*at[:first], *map(source, shifted, x.shape[first:])]

    return s.b.view(x, s.shape, position)


def _mirrors(before: Expr, extent: Expr, padded: Expr) -> Window:
    """Return the three padded positions that may hold an element: its left mirror image, itself, and its right one."""

    def position(i: Expr, t: Expr) -> Expr:
        return before + (-i, i, 2 * (extent - 1) - i)[t.hi]

    def exists(i: Expr, t: Expr) -> Expr:
        return (less(0, i), ONE, less(i, extent - 1))[t.hi] & within(position(i, t), padded)

    return Window(const(3), position, exists)


def _copies(before: Expr, extent: Expr, padded: Expr) -> Window:
    """Return the padded positions that hold an element: its own, and the padding beside a first or last element."""
    after = padded - extent - before
    taps = padded if extent.lo <= 1 else maximum(maximum(before, after), ZERO) + 1

    def position(i: Expr, t: Expr) -> Expr:
        return i + before + t - maximum(before, ZERO) * less(i, 1)

    def exists(i: Expr, t: Expr) -> Expr:
        last = i + before + maximum(after, ZERO) * less(extent - 2, i)
        return less(position(i, t), minimum(last + 1, padded)) & less(-1, position(i, t))

    if extent.lo <= 1:
        taps += maximum(-before, ZERO)
    return Window(taps, position, exists)


def _pad_backward(
    images: Callable[[Expr, Expr, Expr], Window], s: Site, grad: Tensor, _: Tensor, amounts: Amounts
) -> Tensor:
    first = len(s.shape) - len(amounts) // 2
    windows = list(map(images, _before(amounts), s.shape[first:], grad.shape[first:]))
    if product(w.taps for w in windows).hi > MOST_UNROLLED or not all(w.taps.value for w in windows):
        raise Unsupported(f"for a symbolic padding, or one that repeats an element over {MOST_UNROLLED} times")
    return _sum(s, windows, lambda tap: tap.read(grad))


def _sum(s: Site, windows: Sequence[Window], term: Callable[[Tap], Tensor]) -> Tensor:
    if s.dtype == torch.bool:
        raise Unsupported("for bool")
    return window_sum(s, windows, lambda tap: tap.masked(term(tap)))


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d")(partial(_pad, _reflected))
    rule(f"replication_pad{_rank}d")(partial(_pad, _replicated))
    rule(f"reflection_pad{_rank}d_backward")(partial(_pad_backward, _mirrors))
    rule(f"replication_pad{_rank}d_backward")(partial(_pad_backward, _copies))


def _patches(axes: Sequence[Slide], image: Shape) -> Shape:
    """Return the number of patches along each of the last two axes."""
    room = (n + a.padding * 2 - (a.size - 1) * a.dilation - 1 for a, n in zip(axes, image[-2:], strict=True))
    return tuple(maximum(n // a.stride, ZERO) + 1 for a, n in zip(axes, room, strict=True))


@rule("im2col")
def _im2col(s: Site, x: Tensor, size: Ints, dilation: Ints, pad: Ints, stride: Ints) -> Tensor:
    down, across = axes = slides(2, size, stride, pad, dilation)
    margins, width = (*[ZERO] * (len(x.shape) - 2), *(const(a.padding) for a in axes)), _patches(axes, x.shape)[1]

    def position(*at: Expr) -> list[Expr]:
        *batch, row, patch = at
        y = down.position(patch // width, row // across.size % down.size) + down.padding
        z = across.position(patch % width, row % across.size) + across.padding
        return [*batch, row // (down.size * across.size), y, z]

    return s.b.view(s.b.pad(x, margins, margins), s.shape, position)


@rule("col2im")
def _col2im(s: Site, columns: Tensor, _: object, size: Ints, dilation: Ints, pad: Ints, stride: Ints) -> Tensor:
    axes = slides(2, size, stride, pad, dilation)
    patches = _patches(axes, s.shape)

    def term(tap: Tap) -> Tensor:
        *batch, channel = tap.leading
        inner = map(Slide.tap, axes, tap.positions, tap.at)
        row = flat([channel, *inner], [ONE, *(const(a.size) for a in axes)])
        return tap.read(columns, [*batch, row, flat(tap.positions, patches)])

    return _sum(s, list(map(Slide.covering, axes, patches)), term)
