"""Translates `grid_sample` and its gradients, for images and volumes. Coordinates follow PyTorch's CUDA kernels.

Each sample is a sum over its taps, of a gathered element times a weight. The sums here range over the axes (batch,
*samples, *taps, channel). Positions and weights lack the channel axis, so a thread that takes several channels computes
them once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import torch

from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.rules.spatial.resampling import cubic_polynomials
from fusile.aten.windows import memory_order, require_floats, value_over
from fusile.compose.dot_products import dot_sum, read, rounded, truth
from fusile.ir.combiners import SUM
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, const, index, less, new_axis, product, within
from fusile.ir.ops import IndexMap, Operand, Shape, Tensor, coordinates, dense_strides

BILINEAR, NEAREST, BICUBIC = range(3)  # as ATen numbers them
ZEROS, BORDER, REFLECTION = range(3)

_TAPS = {BILINEAR: 2, NEAREST: 1, BICUBIC: 4}  # along each axis
_OUTSIDE = -100  # This stands for a coordinate that is NaN, or too large for an integer.
_LARGEST_COORDINATE = 2**31
_LARGEST_EXTENT = 2**24  # Positions are clamped as floats, which hold every integer up to this.
# A gather fetches a whole sector of 32 bytes for each tap. If a pixel's channels fill one, they are first made
# adjacent, unless the input has more than this many pixels for each tap that is read.
_SECTOR, _MOST_PIXELS_PER_TAP = 32, 1
_LEAST_IMAGE_SIDE = 16
_LEAST_INSPECTED = 1 << 23  # With this many results, the two launches that choose the input's layout cost little.
_JUMP = 8  # Neighbouring samples that lie more pixels apart than this share no sector.


@dataclass(frozen=True)
class _Axis:
    """Where one tap of each sample lies along one axis of the input, and what weight it has."""

    s: Site
    domain: Shape
    given: Tensor  # This is the grid's coordinate, for which the input reaches from -1 to 1.
    tap: Expr
    extent: Expr
    mode: int
    padding: int
    align_corners: bool
    is_backward: bool  # The backward pass takes a NaN to lie outside, where the forward pass clips it to the border.

    def compute(self, name: str, *operands: Operand | float) -> Tensor:
        typed = (self.s.constant(x, self.s.wide) if isinstance(x, int | float) else x for x in operands)
        return self.s.b.apply(name, *typed)

    def size(self, e: Expr, factor: float = 1) -> Operand:
        if e.value is not None:
            return self.s.constant(e.value * factor, self.s.wide)
        return self.compute("mul", value_over(self.s, self.domain, e, self.s.wide), factor)

    def by_tap(self, condition: Expr, value: Operand | float, otherwise: Operand | float) -> Tensor:
        return self.compute("where", truth(self.s.b, self.domain, condition), value, otherwise)

    @cached_property
    def scale(self) -> Operand:
        return self.size(self.extent - self.align_corners, 0.5)

    @cached_property
    def unpadded(self) -> Tensor:
        """Return the sample's coordinate in pixels."""
        return self.compute("fma", self.compute("add", self.given, 1), self.scale, 0 if self.align_corners else -0.5)

    def padded(self, x: Tensor) -> tuple[Tensor, Operand]:
        """Move a coordinate into the input as the padding mode says. Return it and its derivative: 1, 0 or -1."""
        slope: Operand = self.s.constant(1, self.s.wide)
        if self.padding == REFLECTION:
            x, slope = self._reflected(x)
        if self.padding != ZEROS:
            last = self.size(self.extent - 1)
            is_clipped = self.s.b.apply("bitwise_or", self.compute("le", x, 0), self.compute("ge", x, last))
            slope = self.compute("where", is_clipped, 0, slope)
            keeps_nan = self.is_backward and self.mode != BICUBIC
            larger, smaller = ("maximum", "minimum") if keeps_nan else ("fmax", "fmin")
            x = self.compute(smaller, self.compute(larger, x, 0), last)
        fits = self.compute("le", self.compute("abs", x), _LARGEST_COORDINATE)
        return self.compute("where", fits, x, _OUTSIDE), slope

    def _reflected(self, x: Tensor) -> tuple[Tensor, Operand]:
        length = self.extent - self.align_corners
        if length is ZERO:
            return self.s.b.full(x.shape, 0, self.s.wide), self.s.constant(0, self.s.wide)
        low, span = 0 if self.align_corners else -0.5, self.size(length)
        shifted = self.compute("sub", x, low)
        distance = self.compute("abs", shifted)
        extra = self.compute("fmod", distance, span)
        half = self.compute("mul", self.compute("floor", self.compute("div", distance, span)), 0.5)
        is_even = self.compute("eq", self.compute("floor", half), half)
        folded = self.compute("where", is_even, extra, self.compute("sub", span, extra))
        sign = self.compute("where", self.compute("lt", shifted, 0), -1, 1)
        return self.compute("add", folded, low), self.compute("where", is_even, sign, self.compute("neg", sign))

    @cached_property
    def center(self) -> tuple[Tensor, Operand]:
        """Return the coordinate that the taps surround, and its derivative. Bicubic sampling pads each tap instead."""
        return (self.unpadded, self.s.constant(1, self.s.wide)) if self.mode == BICUBIC else self.padded(self.unpadded)

    @cached_property
    def start(self) -> Tensor:
        return self.compute("round" if self.mode == NEAREST else "floor", self.center[0])

    @cached_property
    def position(self) -> Tensor:
        """Return the tap's position, as a whole number in floating point. It may lie outside the input."""
        if self.mode == NEAREST:
            return self.start
        step = self.tap - 1 if self.mode == BICUBIC else self.tap
        position = self.compute("add", self.start, value_over(self.s, self.domain, step, self.s.wide))
        return self.compute("trunc", self.padded(position)[0]) if self.mode == BICUBIC else position

    @cached_property
    def clamped(self) -> Tensor:
        return self.compute("fmin", self.compute("fmax", self.position, 0), self.size(self.extent - 1))

    def index(self) -> Tensor:
        whole = self.s.b.cast(self.clamped, torch.int64)
        if self.extent.hi <= _LARGEST_EXTENT:
            return whole
        # A dynamic extent may grow so large that it rounds up as a float.
        return self.s.b.apply("minimum", whole, value_over(self.s, self.domain, self.extent - 1, torch.int64))

    def exists(self) -> Tensor:
        return self.compute("eq", self.position, self.clamped)

    def weight(self) -> Operand:
        if self.mode == NEAREST:
            return self.s.constant(1, self.s.wide)
        if self.mode == BICUBIC:
            return self._cubic(*cubic_polynomials())
        to_next = self.compute("sub", self.compute("add", self.start, 1), self.center[0])
        return self.by_tap(less(self.tap, 1), to_next, self.compute("sub", self.center[0], self.start))

    def weight_slope(self) -> Tensor:
        """Return the derivative of the tap's weight by the grid's coordinate."""
        if self.mode == BILINEAR:
            slope = self.by_tap(less(self.tap, 1), -1, 1)
        else:
            derivatives = ([3 * a, 2 * b, c] for a, b, c, _ in cubic_polynomials())
            slope = self.compute("mul", self._cubic(*derivatives), self.by_tap(less(self.tap, 2), 1, -1))
        return self.compute("mul", self.compute("mul", slope, self.center[1]), self.scale)

    def _cubic(self, near: Sequence[float], far: Sequence[float]) -> Tensor:
        """Evaluate a polynomial of the tap's distance: `near` for the two middle taps, and `far` for the others."""
        fraction = self.compute("sub", self.center[0], self.start)
        step = value_over(self.s, self.domain, self.tap - 1, self.s.wide)
        distance, is_near = self.compute("abs", self.compute("sub", fraction, step)), within(self.tap - 1, const(2))
        result, *coefficients = (self.by_tap(is_near, a, b) for a, b in zip(near, far, strict=True))
        for coefficient in coefficients:
            result = self.compute("fma", result, distance, coefficient)
        return result


@dataclass(frozen=True)
class _Sampling:
    """One call of `grid_sample`. Its sums have the axes (batch, *samples, *taps, last). `last` is an extent."""

    s: Site
    x: Tensor
    grid: Tensor
    mode: int
    padding: int
    align_corners: bool
    is_backward: bool
    last: Expr

    @property
    def rank(self) -> int:
        return len(self.x.shape) - 2

    @cached_property
    def domain(self) -> Shape:
        return *self.grid.shape[:-1], *[const(_TAPS[self.mode])] * self.rank, self.last

    @property
    def samples(self) -> Shape:
        """Return the coordinates of the batch and the samples."""
        return coordinates(self.domain)[: self.rank + 1]

    @property
    def tap_axes(self) -> range:
        return range(self.rank + 1, 2 * self.rank + 1)

    @cached_property
    def axes(self) -> list[_Axis]:
        """Describe the input's axes, the slowest first. The grid lists its coordinates the other way round."""
        b, found = self.s.b, []
        for k, (axis, extent) in enumerate(zip(self.tap_axes, self.x.shape[2:], strict=True)):
            given = b.cast(read(b, self.grid, self.domain, (*self.samples, const(self.rank - 1 - k))), self.s.wide)
            settings = self.mode, self.padding, self.align_corners, self.is_backward
            found.append(_Axis(self.s, self.domain, given, coordinates(self.domain)[axis], extent, *settings))
        return found

    def exists(self) -> Tensor:
        return reduce(partial(self.s.b.apply, "bitwise_and"), (axis.exists() for axis in self.axes))

    def multiplied(self, factors: Sequence[Operand]) -> Operand:
        return factors[0] if self.mode == NEAREST else reduce(partial(self.s.b.apply, "mul"), factors)

    def weight(self) -> Operand:
        return self.multiplied([axis.weight() for axis in self.axes])

    def position(self) -> list[Expr | Tensor]:
        """Return each tap's position in the input. One that lies outside is moved to the border."""
        return [self.samples[0], coordinates(self.domain)[-1], *(axis.index() for axis in self.axes)]

    def gathered(self) -> Tensor:
        x, position = self.x if self.is_warp else self.channels_last(self.x), self.position()
        return self.s.b.gather(x, self.domain, lambda *_: position)

    def gathered_by_inspection(self) -> Tensor:
        """Gather from the input as it is if the samples turn out to lie together, and else from a channels-last copy.

        For 32 channels of random samples, the copy saves more than half of the time. For a smooth warp it would double
        it. So the kernel that copies is skipped, and the loads from the copy are masked, unless a flag is set.
        """
        b, flag = self.s.b, self._is_scattered()
        wanted = b.apply("only_if", self.x, flag)
        copy = b.lay_out(b.apply("computed_once", wanted), _channels_last(self.x.shape))
        is_scattered = new_axis("is_scattered", 2)
        lookups = [(is_scattered, b.with_rank(flag, len(self.domain)))]
        position = [self.samples[0], coordinates(self.domain)[-1]]
        for k, axis in enumerate(self.axes):  # These indices are clamped, so they need no check.
            position.append(at := index(f"at{k}", axis.extent))
            if isinstance(at, Var):
                lookups.append((at, axis.index()))

        def gather(x: Tensor, mask: Expr) -> Tensor:
            op = IndexMap(outputs=(b.tensor(self.domain, x.dtype),), source=x, index=tuple(position), mask=mask)
            return b.add(replace(op, lookups=tuple(lookups), origin=b.origin))

        parts = gather(self.x, less(is_scattered, 1)), gather(copy, less(0, is_scattered))
        return b.apply("add", *parts, dtype=self.s.wide)  # One of the two is zero.

    def _is_scattered(self) -> Tensor:
        """Return 1 if most neighbours lie far apart in the middle row of the first image's samples, and else 0."""
        s, b = self.s, self.s.b
        pairs = (self.grid.shape[-2] - 1,)
        (i,), row = coordinates(pairs), (ZERO, *(n // 2 for n in self.grid.shape[1:-2]))
        distances = []
        for k, extent in enumerate(reversed(self.x.shape[2:])):
            here, beside = (read(b, self.grid, pairs, (*row, i + step, const(k))) for step in (0, 1))
            apart = b.apply("abs", b.apply("sub", here, beside, dtype=s.wide))
            distances.append(b.apply("mul", apart, value_over(s, pairs, extent // 2, s.wide)))
        jumps = b.apply("gt", reduce(partial(b.apply, "add"), distances), s.constant(_JUMP, s.wide))
        (count,) = b.reduce(SUM, [b.cast(jumps, torch.int64)], [0])
        is_most = b.apply("gt", count, value_over(s, (), pairs[0] // 2, torch.int64))
        return b.apply("computed_once", is_most, dtype=torch.int64)

    @property
    def is_worth_inspecting(self) -> bool:
        is_large = self.s.sizes.example(product(self.s.shape)) >= _LEAST_INSPECTED
        has_choice = self.is_warp and self.moves_whole_pixels and self.x.strides[1] is not ONE
        return is_large and has_choice and self.mode != NEAREST

    @property
    def is_warp(self) -> bool:
        """Return whether the samples form an image, and not a list of points such as deformable attention has.

        Neighbouring samples of an image nearly always lie close together, so their gathers share sectors as they are.
        """
        return min(map(self.s.sizes.example, self.grid.shape[-3:-1])) >= _LEAST_IMAGE_SIDE

    @property
    def moves_whole_pixels(self) -> bool:
        """Return whether a pixel's channels are worth a copy that makes them adjacent."""
        example = self.s.sizes.example
        pixels, taps = example(product(self.x.shape[2:])), example(product(self.domain[1:-1]))
        return example(self.x.shape[1]) * self.x.dtype.itemsize >= _SECTOR and pixels <= _MOST_PIXELS_PER_TAP * taps

    def channels_last(self, t: Tensor) -> Tensor:
        if t.strides[1] is ONE or not self.moves_whole_pixels:
            return t
        return self.s.b.lay_out(self.s.b.apply("computed_once", t), _channels_last(t.shape))

    def forward(self) -> Tensor:
        s, b = self.s, self.s.b
        gathered = self.gathered_by_inspection() if self.is_worth_inspecting else self.gathered()
        if self.mode == NEAREST:
            values = b.apply("where", self.exists(), gathered, s.constant(0, s.dtype))
            return b.view(values, s.shape, lambda n, channel, *at: (n, *at, *[ZERO] * self.rank, channel))
        live: Operand = self.exists()
        if self.mode == BICUBIC:  # Here eager multiplies the padding too, so a coordinate that is NaN gives NaN.
            gathered = b.apply("where", live, gathered, s.constant(0, gathered.dtype))
            live = truth(b, self.domain, TRUE)
        to_sum = [0, self.rank + 1, *range(1, self.rank + 1)]  # This gives the sum's axis for each of the result's.
        order = [to_sum[axis] for axis in memory_order(s)]
        total = dot_sum(b, gathered, self.weight(), live, self.domain, self.tap_axes, order)
        return b.permute(rounded(b, total, s.dtype), to_sum)

    def upstream(self, grad: Tensor) -> Tensor:
        batch, *at = self.samples
        return read(self.s.b, grad, self.domain, (batch, coordinates(self.domain)[-1], *at))

    def input_gradient(self, grad: Tensor) -> Tensor:
        """Add each sample's gradient to its taps, with atomics. Adjacent channels share one vector atomic."""
        s, b, shape = self.s, self.s.b, self.x.shape
        strides = _channels_last(shape) if self.moves_whole_pixels else dense_strides(shape, memory_order(s))
        target = b.lay_out(b.full(shape, 0, s.wide), strides)
        share = b.apply("mul", self.upstream(grad), self.weight(), dtype=s.wide)
        share, position = b.apply("where", self.exists(), share, s.constant(0, s.wide)), self.position()
        b.write(target, share, self.domain, lambda *_: position, SUM)
        return b.apply("copy", target, dtype=s.dtype)

    def grid_gradient(self, grad: Tensor) -> Operand:
        """First sum `grad` times each tap over the channels, and then weigh those sums by the weights' derivatives."""
        b, channel_axis = self.s.b, len(self.domain) - 1
        if self.mode == NEAREST:
            return self.s.constant(0, self.s.dtype)
        by_tap = dot_sum(b, self.gathered(), self.upstream(grad), self.exists(), self.domain, [channel_axis])

        each = replace(self, last=const(self.rank))  # Its last axis runs over the coordinates of the grid.
        which, factors = coordinates(each.domain)[-1], []
        for k, axis in enumerate(each.axes):
            is_this_axis = within(which - (self.rank - 1 - k), ONE)
            factors.append(axis.by_tap(is_this_axis, axis.weight_slope(), axis.weight()))
        sums, always = b.unsqueeze(by_tap, [channel_axis]), truth(b, each.domain, TRUE)
        return dot_sum(b, sums, each.multiplied(factors), always, each.domain, self.tap_axes)


def _channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, [0, *range(2, len(shape)), 1])


def _checked(
    rank: int, s: Site, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, *, is_backward: bool
) -> _Sampling:
    require_floats(s)
    is_formed = len(x.shape) == len(grid.shape) == rank + 2 and x.dtype == grid.dtype == s.dtype
    is_known = mode in _TAPS and padding in (ZEROS, BORDER, REFLECTION) and (mode != BICUBIC or rank == 2)
    if not (is_formed and is_known) or grid.shape[0] is not x.shape[0] or grid.shape[-1].value != rank:
        raise Unsupported("for arguments that eager may refuse")
    if max(map(s.sizes.example, x.shape[2:])) > _LARGEST_EXTENT:
        raise Unsupported(f"for an axis of more than {_LARGEST_EXTENT} elements")
    return _Sampling(s, x, grid, mode, padding, bool(align_corners), is_backward, x.shape[1])


def _sample(rank: int, s: Site, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return _checked(rank, s, x, grid, mode, padding, align_corners, is_backward=False).forward()


def _sample_backward(
    rank: int,
    s: Site,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool] = (True, True),
) -> Iterator[Operand]:
    """Yield the gradients of the input and of the grid. The op gives the second even if it is not wanted."""
    sampling = _checked(rank, s, x, grid, mode, padding, align_corners, is_backward=True)
    if grad.dtype != s.dtype or grad.shape != (*x.shape[:2], *grid.shape[1:-1]):
        raise Unsupported("for arguments that eager may refuse")
    if torch.are_deterministic_algorithms_enabled():
        raise Unsupported(reason="deterministic algorithms are asked for")
    if len(s.shapes) > 1:
        yield sampling.input_gradient(sampling.channels_last(grad)) if wanted[0] else s.constant(0, s.dtype)
    yield sampling.grid_gradient(grad)


for _rank in (2, 3):
    rule(f"grid_sampler_{_rank}d")(partial(_sample, _rank))
    rule(f"grid_sampler_{_rank}d_backward")(partial(_sample_backward, _rank))


@rule("cudnn_grid_sampler")
def _cudnn_sample(s: Site, x: Tensor, grid: Tensor) -> Tensor:
    """On a GPU, PyTorch traces this op for bilinear sampling with zeros and aligned corners."""
    return _sample(2, s, x, grid, BILINEAR, ZEROS, True)


@rule("cudnn_grid_sampler_backward")
def _cudnn_sample_backward(s: Site, x: Tensor, grid: Tensor, grad: Tensor) -> Iterator[Operand]:
    return _sample_backward(2, s, grad, x, grid, BILINEAR, ZEROS, True)
