"""Translates depthwise convolutions, and others with very few channels in a group, along any number of axes.

A convolution relates three tensors: its input, its weight and its result. Each is the sum of products of the other two
when it comes to gradients, so the three sums here serve both passes. A transposed convolution uses the same three, with
its input and its result exchanged.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fusile.aten.graphs import traced
from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.sizes import Size, Sizes
from fusile.aten.support import LIBRARY_BECAUSE, LIBRARY_OP
from fusile.aten.windows import Slide, Window, bounded, memory_order, slides
from fusile.compose.dot_products import dot_sum, read, rounded, truth
from fusile.ir.combiners import SUM
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, const, expr, less, product, within
from fusile.ir.ops import Shape, Tensor, coordinates, dense_strides, leaves
from fusile.torch_api.decompositions import example_convolves_with_cudnn

Ints = Sequence[int]

# With more pairs of an input and an output channel in each group than this, the library's tensor cores do better.
MOST_CHANNEL_PAIRS = 9
MOST_TERMS = 1024  # A thread adds up this many terms alone. The library has better algorithms for longer filters.
# Up to this many terms are written out as elementwise ops. The convolution then fuses as those do, even through a
# slice, and is so cheap that the backward pass computes it again.
MOST_WRITTEN_OUT = 4


def why_library(weight_shape: Shape, groups: Expr) -> str | None:
    """Say why a convolution with a weight of this shape stays a library call, or return None if it is generated.

    The number of groups may be dynamic, but not the shape of one group's weights.
    """
    if groups.lo < 1:
        return "it may have no group"
    channels, partners, *window = weight_shape
    pairs, taps = (channels // groups * partners).value, product(window).value
    if pairs is None or taps is None:
        return "the shape of its weight is dynamic"
    if pairs > MOST_CHANNEL_PAIRS:
        return f"each group has {pairs} pairs of channels, which tensor cores multiply faster"
    return f"its window has {taps} taps" if pairs * taps > MOST_TERMS else None


def is_written_out(weight_shape: Sequence[Size], transposed: bool, groups: Size) -> bool:
    """Return whether a traced convolution becomes elementwise ops."""
    sizes, given = Sizes(), [*weight_shape, groups]
    sizes.bind_missing(given, least=[1] * len(given))
    found = sizes.find_all(given)
    if transposed or found is None or why_library(found[:-1], found[-1]):
        return False
    return product(found[1:-1]).hi <= MOST_WRITTEN_OUT


@dataclass(frozen=True)
class _Convolution:
    """The geometry of a convolution, in the terms of one that is not transposed.

    The weight has the shape [result channels, input channels of a group, *window].
    """

    s: Site
    axes: Sequence[Slide]
    weight: Tensor
    groups: Expr
    # ATen's own kernels leave out a tap that lies in the padding. cuDNN multiplies its weight by zero, and so gives NaN
    # for an infinite weight. The generated kernel does as eager would.
    multiplies_padding: bool

    @property
    def inputs_per_group(self) -> Expr:
        return self.weight.shape[1]

    @property
    def results_per_group(self) -> Expr:
        return self.weight.shape[0] // self.groups

    @property
    def window(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def is_dense(self) -> bool:
        """Return whether a window starts at every position."""
        return all(slide.stride == 1 for slide in self.axes)

    def input_channel(self, result_channel: Expr, member: Expr) -> Expr:
        return result_channel // self.results_per_group * self.inputs_per_group + member

    def forward(self, x: Tensor, shape: Shape, order: Ints) -> Tensor:
        """Sum, for each element of the result, over its group's input channels and its window."""
        b, rank, domain = self.s.b, len(shape), (*shape, self.inputs_per_group, *self.window)
        n, channel, *at = coordinates(domain)[:rank]
        member, *taps = coordinates(domain)[rank:]
        positions, exists = _locate(self._over(x), at, taps)
        inputs = read(b, x, domain, (n, self.input_channel(channel, member), *positions), exists)
        weights = read(b, self._coalesced_weight(order), domain, (channel, member, *taps))
        live = truth(b, domain, TRUE if self.multiplies_padding else exists)
        return dot_sum(b, inputs, weights, live, domain, range(rank, len(domain)), order)

    def written_out(self, x: Tensor, shape: Shape) -> Tensor:
        """Do the same with one fma for each term. To leave out a tap, both of its factors are made zero."""
        b, (n, channel, *at) = self.s.b, coordinates(shape)
        total = b.full((ONE,) * len(shape), 0, self.s.wide)
        for member, *taps in itertools.product(*(map(const, range(k.hi)) for k in self.weight.shape[1:])):
            positions, exists = _locate(self._over(x), at, taps)
            inputs = read(b, x, shape, (n, self.input_channel(channel, member), *positions), exists)
            weights = read(b, self.weight, shape, (channel, member, *taps))
            if exists is not TRUE and not self.multiplies_padding:
                weights = b.apply("where", truth(b, shape, exists), weights, self.s.constant(0, weights.dtype))
            total = b.apply("fma", inputs, weights, total, dtype=self.s.wide)
        return total

    def backward(self, grad: Tensor, shape: Shape, order: Ints) -> Tensor:
        """Sum, for each element of the input, over its group's result channels and the windows that hold it."""
        b, rank, windows = self.s.b, len(shape), self._covering(grad)
        domain = (*shape, self.results_per_group, *(window.taps for window in windows))
        n, channel, *at = coordinates(domain)[:rank]
        member, *numbers = coordinates(domain)[rank:]
        positions, exists = _locate(windows, at, numbers)
        result_channel = channel // self.inputs_per_group * self.results_per_group + member
        taps = list(map(Slide.tap, self.axes, positions, at))
        has_tap = product(map(within, taps, self.window))
        grads = read(b, grad, domain, (n, result_channel, *positions), exists)
        weight_at = result_channel, channel % self.inputs_per_group, *taps
        weights = read(b, self._coalesced_weight(order), domain, weight_at, has_tap)
        live = truth(b, domain, TRUE if self.multiplies_padding and self.is_dense else exists)
        return dot_sum(b, grads, weights, live, domain, range(rank, len(domain)), order)

    def weight_gradient(self, grad: Tensor, x: Tensor, order: Ints) -> Tensor:
        """Sum, for each element of the weight, over the batch and all positions.

        With a stride of 1 those are the positions of the input. The sum then reads `grad` just as the input's gradient
        does, and one kernel can compute both.
        """
        b, rank = self.s.b, len(x.shape)
        domain = (*self.weight.shape, x.shape[0], *(x if self.is_dense else grad).shape[2:])
        channel, member, *taps = coordinates(domain)[:rank]
        n, *at = coordinates(domain)[rank:]
        positions, exists = _locate(self._covering(grad) if self.is_dense else self._over(x), at, taps)
        if self.is_dense:
            grads = read(b, grad, domain, (n, channel, *positions), exists)
            inputs = read(b, x, domain, (n, self.input_channel(channel, member), *at))
        else:
            grads = read(b, grad, domain, (n, channel, *at))
            inputs = read(b, x, domain, (n, self.input_channel(channel, member), *positions), exists)
        return dot_sum(b, grads, inputs, truth(b, domain, exists), domain, range(rank, len(domain)), order)

    def bias_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """Sum `grad` over all but its channels, if possible in the very loops of the weight's gradient.

        Those meet each element of `grad` once for each tap, so one meeting is chosen. With a padding of 3, it is that
        of tap 3. The results past the input's end have no tap 3, and are counted at the input's last position.
        """
        b, rank = self.s.b, len(x.shape)
        is_plain = all(slide.dilation == 1 and slide.padding < slide.size for slide in self.axes)
        if not (self.is_dense and is_plain and self.inputs_per_group is ONE):
            return b.reduce(SUM, [b.cast(grad, self.s.wide)], [0, *range(2, rank)])[0]
        domain = (*self.weight.shape, x.shape[0], *x.shape[2:])
        channel, _, *taps = coordinates(domain)[:rank]
        n, *at = coordinates(domain)[rank:]
        positions, exists = _locate(self._covering(grad), at, taps)
        chosen = exists
        for slide, tap, i, extent in zip(self.axes, taps, at, x.shape[2:], strict=True):
            chosen &= less(tap, slide.padding + 1) & less((slide.padding - tap) * (extent - 1 - i), 1)
        grads = read(b, grad, domain, (n, channel, *positions), exists)
        one = self.s.constant(1, self.s.wide)
        by_tap = dot_sum(b, grads, one, truth(b, domain, chosen), domain, range(rank, len(domain)))
        return b.reduce(SUM, [by_tap], range(1, rank))[0]

    def _over(self, x: Tensor) -> list[Window]:
        return list(map(Slide.over, self.axes, x.shape[2:]))

    def _covering(self, grad: Tensor) -> list[Window]:
        """Return the windows that hold each input element. With a stride of 1, number t holds it as its tap t."""

        def covering(slide: Slide, count: Expr) -> Window:
            if slide.stride > 1:
                return slide.covering(count)
            return bounded(slide.size, lambda i, t: i + slide.padding - t * slide.dilation, count)

        return list(map(covering, self.axes, grad.shape[2:]))

    def _coalesced_weight(self, order: Ints) -> Tensor:
        """Return the weight. For a channels-last result, where neighbouring threads take neighbouring channels, a
        small kernel first transposes it.
        """
        if order[-1] != 1 or product(self.weight.shape[1:]).hi <= MOST_WRITTEN_OUT or self.weight.shape[0] is ONE:
            return self.weight
        copy = self.s.b.apply("computed_once", self.weight, dtype=self.s.wide)
        return self.s.b.lay_out(copy, dense_strides(copy.shape, [*range(2, len(copy.shape)), 1, 0]))


def _locate(windows: Sequence[Window], at: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Return the position of one tap of a window along each axis, and the condition that it exists."""
    each = list(zip(windows, at, taps, strict=True))
    return [w.position(i, t) for w, i, t in each], product(w.exists(i, t) for w, i, t in each)


def _checked(s: Site, x: Tensor, weight: Tensor, others: Sequence[Tensor | None], *settings: object) -> _Convolution:
    """Describe a convolution that is to be generated. Arguments that eager may refuse are left to the library."""
    stride, padding, dilation, transposed, output_padding, count = settings
    if not s.generates_convolutions or not s.dtype.is_floating_point or s.dtype.itemsize == 1:
        raise Unsupported(reason=LIBRARY_OP)
    assert isinstance(count, int | Expr)
    groups = expr(count)
    if reason := why_library(weight.shape, groups):
        raise Unsupported(reason=f"{LIBRARY_BECAUSE} {reason}")
    lists = [list(leaves(each)) for each in (stride, padding, dilation)]
    rank = len(weight.shape) - 2
    is_formed = len(x.shape) == rank + 2 and 1 <= rank <= 3 and all(len(each) in (1, rank) for each in lists)
    if not is_formed or any(t.dtype != s.dtype for t in (x, weight, *others) if t):
        raise Unsupported(reason=LIBRARY_OP)
    axes = slides(rank, [n.hi for n in weight.shape[2:]], *lists)
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    has_groups = weight.shape[0] % groups is ZERO and x.shape[1] is channels
    if not has_groups or any(min(slide.stride, slide.dilation) < 1 or slide.padding < 0 for slide in axes):
        raise Unsupported(reason=LIBRARY_OP)
    extras = list(leaves(output_padding))
    for slide, extent, extra in zip(axes, x.shape[2:], itertools.cycle(extras)):
        fits = s.sizes.example(extent) + 2 * slide.padding > (slide.size - 1) * slide.dilation
        if not isinstance(extra, int) or not 0 <= extra < max(slide.stride, slide.dilation) or not (fits or transposed):
            raise Unsupported(reason=LIBRARY_OP)
    examples = *lists, bool(transposed), extras, s.sizes.example(groups)
    first = 1 if s.node.target is torch.ops.aten.convolution_backward.default else 0
    operands = map(traced, s.node.args[first : first + 2])
    return _Convolution(s, axes, weight, groups, example_convolves_with_cudnn(*operands, settings=examples))


@rule("convolution")
def _convolution(s: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> Tensor:
    convolution, transposed = _checked(s, x, weight, [bias], *settings), bool(settings[3])
    if bias and bias.shape != s.shape[1:2]:
        raise Unsupported(reason=LIBRARY_OP)
    is_elementwise = not transposed and product(weight.shape[1:]).hi <= MOST_WRITTEN_OUT
    if is_elementwise:
        total = convolution.written_out(x, s.shape)
    else:
        total = (convolution.backward if transposed else convolution.forward)(x, s.shape, memory_order(s))
    if bias:
        total = s.b.apply("add", total, read(s.b, bias, s.shape, coordinates(s.shape)[1:2]))
    return total if is_elementwise else rounded(s.b, total, s.dtype)


@rule("convolution_backward")
def _convolution_backward(
    s: Site, grad: Tensor, x: Tensor, weight: Tensor, _: object, *arguments: Sequence[object]
) -> Iterator[Tensor]:
    """Yield the gradients that the last argument asks for: those of the input, the weight and the bias."""
    *settings, wanted = arguments
    convolution, transposed = _checked(s, x, weight, [grad], *settings), bool(settings[3])
    if len(s.shapes) != sum(map(bool, wanted)) or not _is_gradient(convolution, grad, x, transposed):
        raise Unsupported(reason=LIBRARY_OP)
    wants_input, wants_weight, wants_bias = wanted
    if wants_input:
        total = (convolution.forward if transposed else convolution.backward)(grad, x.shape, memory_order(s))
        yield rounded(s.b, total, s.dtype)
    if wants_weight:
        order = memory_order(s, 1 if wants_input else 0)
        yield convolution.weight_gradient(*((x, grad) if transposed else (grad, x)), order)
    if wants_bias and wants_weight and not transposed:
        yield convolution.bias_gradient(grad, x)
    elif wants_bias:
        yield s.b.reduce(SUM, [s.b.cast(grad, s.wide)], [0, *range(2, len(grad.shape))])[0]


def _is_gradient(convolution: _Convolution, grad: Tensor, x: Tensor, transposed: bool) -> bool:
    """Return whether `grad` has the shape of the result. Autograd's always has, but one can also call the op."""
    wide, narrow = ([*map(convolution.s.sizes.example, t.shape)] for t in ((grad, x) if transposed else (x, grad)))
    if len(wide) != len(narrow) or grad.shape[0] is not x.shape[0]:
        return False
    counts = [
        (extent + 2 * slide.padding - (slide.size - 1) * slide.dilation - 1) // slide.stride + 1
        for slide, extent in zip(convolution.axes, wide[2:], strict=True)
    ]
    channels = convolution.inputs_per_group * convolution.groups, convolution.weight.shape[0]
    return [wide[1], narrow[1]] == [*map(convolution.s.sizes.example, channels)] and narrow[2:] == counts
