"""Takes the bias out of a convolution, so that its add and its gradient's sum can fuse with their neighbors.

cuDNN's convolution has no bias in ATen. Eager adds the bias with a second kernel, and sums its gradient with a third,
each of which makes a pass over the whole result. The convolution itself stays a library call, unless
aten/rules/spatial/convolutions.py generates it.
"""

from typing import Any

import torch
from torch import Tensor

from fusile.aten.graphs import same_sizes
from fusile.aten.registry import decomposes
from fusile.aten.rules.spatial.convolutions import is_written_out, why_library
from fusile.aten.sizes import Size
from fusile.ir.expr import const
from fusile.torch_api import decompositions, tracing

aten = torch.ops.aten

LONGEST_GUARDED = 7  # Dynamo compiles a function for 8 sets of guards, and then leaves it to eager.


@decomposes(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Split off the bias where eager rounds the convolution before it adds the bias, so that the bits stay the same.

    ATen's own kernels, such as the depthwise one, add the bias to their fp32 accumulator at no cost, and keep it.
    """
    _fix_narrow_weight(x, weight, transposed=settings[3], groups=settings[5])
    if bias is None or bias.dim() != 1 or bias.dtype != x.dtype:
        return NotImplemented
    if not decompositions.untraced(_can_split, x, weight, bias, *settings):
        return NotImplemented
    return _add_bias(aten.convolution.default(x, weight, None, *settings), bias)


def _fix_narrow_weight(x: Tensor, weight: Tensor, transposed: bool, groups: Size) -> None:
    """Guard the dynamic shape of one group's weights, if knowing it lets the convolution be generated.

    The number of groups stays dynamic, since it may follow the batch. A long window does too, or a program that tries
    many lengths would be compiled for each.
    """
    examples = [n if isinstance(n, int) else tracing.example_value(n) for n in (groups, *weight.shape)]
    if None in examples or x.dim() != weight.dim():
        return
    count, channels, partners, *window = (n or 0 for n in examples)
    shape = tuple(map(const, (channels, partners, *window)))
    if max(window, default=0) > LONGEST_GUARDED or why_library(shape, const(count)):
        return
    wanted = groups * (channels // count), partners, *window
    inputs = weight.shape[0] if transposed else groups * partners
    for size, value in (*zip(weight.shape, wanted, strict=True), (x.shape[1], inputs)):
        bool(size == value)  # This adds the guard.


def _can_split(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> bool:
    """An add may choose other strides for axes of size 1, from which later ops would infer another memory format."""
    if not decompositions.convolves_with_cudnn(x, weight, bias, *settings):
        return False
    y = aten.convolution.default(x, weight, None, *settings)
    return same_sizes(bias.shape, y.shape[1:2]) and same_sizes(_add_bias(y, bias).stride(), y.stride())


def _add_bias(y: Tensor, bias: Tensor) -> Tensor:
    return y + bias.view(1, -1, *[1] * (y.dim() - 2))


@decomposes(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, *arguments: Any) -> Any:
    """Split off the gradient of the bias. It is a plain sum on every backend, whose order of terms may change.

    A very short convolution keeps it. Its `grad` is never stored, so one kernel must compute all three gradients.
    """
    *operands, (wants_input, wants_weight, wants_bias) = arguments
    _, weight, _, _, _, _, transposed, _, groups = operands
    if not wants_bias or (wants_weight and is_written_out(weight.shape, transposed, groups)):
        return NotImplemented
    dx = dweight = None
    if wants_input or wants_weight:
        dx, dweight, _ = aten.convolution_backward.default(grad, *operands, [wants_input, wants_weight, False])
    return dx, dweight, grad.sum([0, *range(2, grad.dim())])
