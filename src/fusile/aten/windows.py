"""Describes ops in which each result element reads a few neighbouring source elements along each of the last axes.

A *window* is the set of source elements that one result reads, and a *tap* is one of them. In pooling with size 3,
stride 2 and padding 1, tap t of result i reads position 2 i - 1 + t. Tap 0 of result 0 lies in the padding, and so does
not exist.

A gradient has the same form with another window: source element 3 sums the gradients of results 1 and 2, which cover
it. So gradients are gathers, and need no atomics.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusile.aten.graphs import tensors_of
from fusile.aten.registry import Site, Unsupported
from fusile.ir.combiners import SUM
from fusile.ir.expr import FALSE, ONE, TRUE, Expr, ceil_div, const, less, nonnegative, product, within
from fusile.ir.ops import Operand, Shape, Tensor, coordinates, dense_strides, leaves

MOST_UNROLLED = 27  # a sum of more terms than this becomes a reduction


@dataclass(frozen=True)
class Window:
    """Along one axis, tap `t` of the result's element `i` reads the source at `position(i, t)`, if that exists."""

    taps: Expr
    position: Callable[[Expr, Expr], Expr]
    exists: Callable[[Expr, Expr], Expr]


ITSELF = Window(ONE, lambda i, _: i, lambda *_: TRUE)


def bounded(taps: int, position: Callable[[Expr, Expr], Expr], extent: Expr) -> Window:
    """Return a window in which a tap exists if it lies inside a source of this extent."""
    return Window(const(taps), position, lambda i, t: within(position(i, t), extent))


@dataclass(frozen=True)
class Slide:
    """A `Slide` describes windows of one size at even steps along a padded axis."""

    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def position(self, window: Expr, tap: Expr) -> Expr:
        return window * self.stride - self.padding + tap * self.dilation

    def tap(self, window: Expr, position: Expr) -> Expr:
        return (position + self.padding - window * self.stride) // self.dilation

    def over(self, extent: Expr) -> Window:
        return bounded(self.size, self.position, extent)

    def covering(self, count: Expr) -> Window:
        """Return the gradient's window: for each element, those of the `count` windows that hold it, in order."""
        span = (self.size - 1) * self.dilation
        if span // self.stride >= self.size:  # a dilated window steps over most of what it spans

            def by_tap(i: Expr, t: Expr) -> Expr:
                return (i + self.padding - span + t * self.dilation) // self.stride

            def lands(i: Expr, t: Expr) -> Expr:
                return less(i - self.position(by_tap(i, t), self.size - 1 - t), 1) & within(by_tap(i, t), count)

            return Window(const(self.size), by_tap, lands)

        def window(i: Expr, t: Expr) -> Expr:
            return ceil_div(i + self.padding - span, self.stride) + t

        def holds(i: Expr, t: Expr) -> Expr:
            gap = i + self.padding - window(i, t) * self.stride
            begun = TRUE if (t.hi + 1) * self.stride <= span + 1 else less(-1, gap)
            return begun & less(gap % self.dilation, 1) & within(window(i, t), count)

        return Window(const(span // self.stride + 1), window, holds)


def for_each_axis(rank: int, size: Sequence[int], stride: Sequence[int], *others: Sequence[int]) -> list[list[int]]:
    """Expand ATen's lists to `rank` entries. One number stands for all axes, and an empty stride for the size."""
    return [list(values) * (rank // len(values)) for values in (size, stride or size, *others)]


def slides(rank: int, *given: Sequence[int]) -> list[Slide]:
    lists = for_each_axis(rank, *given)
    if not all(isinstance(n, int) for n in leaves(lists)):
        raise Unsupported("for windows of symbolic sizes")
    return [Slide(*numbers) for numbers in zip(*lists, strict=True)]


def share(i: Expr, parts: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """Return the start and the end of part `i` of an axis. An element on the border of two parts belongs to both."""
    return i * extent // parts, ceil_div((i + 1) * extent, parts)


def adaptive(parts: Expr, extent: Expr) -> Window:
    """Return the window of adaptive pooling. With the arguments swapped, it gives the parts that hold each element."""
    taps = extent // parts + 2
    if (extent % parts).value == 0:
        taps = extent // parts
    elif parts.value and extent.value:
        n, m = extent.value, parts.value
        taps = const(max(ceil_div((i + 1) * n, m) - i * n // m for i in range(m)))

    def position(i: Expr, t: Expr) -> Expr:
        return share(i, parts, extent)[0] + t

    return Window(taps, position, lambda i, t: less(position(i, t), share(i, parts, extent)[1]))


@dataclass(frozen=True)
class Tap:
    """A `Tap` is one tap along each windowed axis.

    If a window is too large to unroll, one `Tap` stands for all taps, which are then the extra last axes of `shape`.
    """

    s: Site
    shape: Shape
    leading: Shape  # the result's coordinates before the windowed axes
    at: Shape  # the result's coordinates along the windowed axes
    numbers: Shape
    windows: Sequence[Window]

    @functools.cached_property
    def positions(self) -> Shape:
        return tuple(w.position(i, t) for w, i, t in zip(self.windows, self.at, self.numbers, strict=True))

    @functools.cached_property
    def exists(self) -> Expr:
        return product(w.exists(i, t) for w, i, t in zip(self.windows, self.at, self.numbers, strict=True))

    def read(self, x: Tensor, position: Sequence[Expr] | None = None) -> Tensor:
        """Read `x` at this tap. A position outside `x` reads some element inside it, which the caller must mask.

        If the load itself were masked, each tap of a pooling that follows a norm would load the norm's operands again.
        """
        inside = list(map(_inside, position or (*self.leading, *self.positions), x.shape))
        return like_result(self.s, self.s.b.view(x, self.shape, lambda *_: inside))

    def value(self, e: Expr, dtype: torch.dtype) -> Operand:
        return value_over(self.s, self.shape, e, dtype)

    def masked(self, x: Tensor, otherwise: float = 0) -> Tensor:
        if self.exists is TRUE:
            return x
        return self.s.b.apply("where", self.value(self.exists, torch.bool), x, self.s.constant(otherwise, x.dtype))


def value_over(s: Site, shape: Shape, e: Expr, dtype: torch.dtype) -> Operand:
    """Return an expression in the coordinates of `shape` as the smallest operand that broadcasts to that shape."""
    if e.value is not None:
        return s.constant(e.value, dtype)
    varying = tuple(n if i in e.vars else ONE for i, n in zip(coordinates(shape), shape, strict=True))
    return s.b.iota(varying, lambda *_: e, dtype)


def _inside(position: Expr, extent: Expr) -> Expr:
    # A position that is at most one element outside can be moved inside with fewer instructions.
    if nonnegative(position + 1) and nonnegative(extent - position):
        return position + less(position, 0) - less(extent - 1, position)
    return position * within(position, extent)


def memory_order(s: Site, result: int = 0) -> list[int]:
    """Return the axes of one of the node's results, from the slowest to the fastest."""
    strides = s.sizes.find_all(tensors_of(s.node)[result].stride()) or dense_strides(s.shapes[result])
    return sorted(range(len(strides)), key=lambda axis: -s.sizes.example(strides[axis]))


def like_result(s: Site, x: Tensor) -> Tensor:
    """Lay out the latest op's result with the axis order of the node's result. Any extra axes become slowest."""
    return s.b.lay_out(x, dense_strides(x.shape, [*range(len(s.shape), len(x.shape)), *memory_order(s)]))


def taps(s: Site, windows: Sequence[Window], most: int) -> list[Tap]:
    """Return each tap that may exist, in row-major order. If there are more than `most`, one `Tap` stands for all."""
    counts, rank = tuple(w.taps for w in windows), len(s.shape)
    unrolled = product(counts).hi <= most and all(n.value for n in counts)
    shape = s.shape if unrolled else (*s.shape, *counts)
    at, first = coordinates(shape), rank - len(windows)
    numbers = itertools.product(*(map(const, range(n.hi)) for n in counts)) if unrolled else [at[rank:]]
    found = [Tap(s, shape, at[:first], at[first:rank], tuple(t), windows) for t in numbers]
    return [tap for tap in found if tap.exists is not FALSE] or found[:1]


def window_sum(s: Site, windows: Sequence[Window], term: Callable[[Tap], Tensor], most: int = MOST_UNROLLED) -> Tensor:
    """Sum `term` over the taps, in the arithmetic type. A term must be zero where its tap does not exist."""
    found = taps(s, windows, most)
    terms = [s.b.cast(term(tap), s.wide) for tap in found]
    if further := range(len(s.shape), len(found[0].shape)):
        return like_result(s, s.b.reduce(SUM, terms, further)[0])
    add = functools.partial(s.b.apply, "add")
    return functools.reduce(add, terms[1:], add(s.constant(0, s.wide), terms[0]))


def require_floats(s: Site) -> None:
    if not s.dtype.is_floating_point or s.dtype.itemsize == 1:
        raise Unsupported("for integers, bool or fp8")
