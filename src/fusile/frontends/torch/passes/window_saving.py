"""Rewrites pooling and padding so that their gradients need little saved: no input, and no 64-bit indices.

For max pooling, the forward pass saves one byte for each result, which holds the number of the chosen tap in its
window. A very short convolution saves no result at all.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fusile.aten.graphs import calls_of, insert, traced
from fusile.aten.rules.spatial.convolutions import is_written_out
from fusile.aten.support import obstacle
from fusile.aten.windows import Slide, for_each_axis, slides
from fusile.options import Options
from fusile.torch_api import partitioning

aten = torch.ops.aten

_MAX_POOLS = {
    2: (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default),
    3: (aten.max_pool3d_with_indices.default, aten.max_pool3d_with_indices_backward.default),
}
_MOST_TAPS = 255  # a byte keeps one value for no tap at all

# These take only sizes from their second argument.
_GRADIENTS = [
    getattr(aten, f"{name.format(rank)}_backward").default
    for names, ranks in {
        "max_pool{}d_with_indices adaptive_max_pool{}d avg_pool{}d _adaptive_avg_pool{}d": (2, 3),
        "reflection_pad{}d replication_pad{}d": (1, 2, 3),
    }.items()
    for name in names.split()
    for rank in ranks
]

# ATen's max pooling, with the number of the chosen tap in its window in place of an index into the input.
_LIBRARY = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def _axes(x: Tensor, pooled: Tensor, window: Sequence[Any]) -> Iterator[tuple[Slide, Tensor, int, int]]:
    """For each pooled axis, yield its slide, its windows' starts, and its strides in an index and in a tap number."""
    size = window[0]
    for axis, slide in enumerate(slides(len(size), *window[:4]), -len(size)):
        starts = torch.arange(pooled.shape[axis], device=x.device) * slide.stride - slide.padding
        steps = (math.prod(sizes[axis:][1:]) for sizes in (x.shape, size))
        yield slide, starts.view(-1, *[1] * (-1 - axis)), next(steps), next(steps)


def _max_pool(x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    values, indices = _MAX_POOLS[len(window[0])][0](x, *window)
    chosen = torch.zeros_like(indices, dtype=torch.uint8)
    for slide, starts, index_step, tap_step in _axes(x, values, window):
        chosen += (indices // index_step - starts) // slide.dilation * tap_step
        indices = indices % index_step
    return values, chosen


def _max_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Any:
    *window, chosen = arguments
    indices = torch.zeros_like(chosen, dtype=torch.int64)
    for slide, starts, index_step, tap_step in _axes(x, grad, window):
        indices += (chosen.long() // tap_step % slide.size * slide.dilation + starts) * index_step
    return _MAX_POOLS[len(window[0])][1](grad, x, *window, indices)


for _schema, _function in {
    f"max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)": _max_pool,
    f"max_pool_backward(Tensor grad, Tensor x, {_WINDOW}, Tensor chosen) -> Tensor": _max_pool_backward,
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


def save_less_for_windows(graph: Graph, options: Options) -> None:
    for node in calls_of(graph, *_GRADIENTS):
        if obstacle([traced(node)], options) is None:
            node.update_arg(1, insert(node, partial(_stand_in, traced(node)), node.args[1]))
    for rank, (forward, backward) in _MAX_POOLS.items():
        for node in calls_of(graph, forward):
            if obstacle([traced(node.args[0])], options) is None:
                _save_taps(node, rank, backward)


def recompute_short_convolutions(graph: Graph, options: Options) -> None:
    """Let the backward pass compute a convolution of a few taps again, if it keeps that convolution's input anyway."""
    if not options.generates_convolutions:
        return
    operands = {node.args[1:3] for node in calls_of(graph, aten.convolution_backward.default) if node.args[-1][1]}
    for node in calls_of(graph, aten.convolution.default):
        x, weight, *_, transposed, _, groups = node.args
        is_short = is_written_out(
            traced(weight).shape, transposed, groups if isinstance(groups, int) else groups.meta["val"]
        )
        if is_short and (x, weight) in operands and obstacle([traced(node)], options) is None:
            partitioning.prefer_recomputing(node)


def _stand_in(result: Tensor, x: Tensor) -> Tensor:
    """Return an empty tensor like `x`, for a gradient op that needs only its sizes. Only a call would allocate it."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    order = torch.contiguous_format if result.is_contiguous() else last
    return torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=order)


def _save_taps(node: Any, rank: int, backward: Any) -> None:
    """Switch a max pooling and its gradient to tap numbers, if nothing else uses the indices."""
    window = _window(rank, *node.args[1:])
    indices = [user for user in node.users if user.args[1] == 1]
    gradients = [user for part in indices for user in part.users]
    ours = all(user.target is backward and _window(rank, *user.args[2:7]) == window for user in gradients)
    if not ours or math.prod(window[0]) > _MOST_TAPS:
        return
    values, wide = node.meta["val"]
    node.target, node.args = torch.ops.fusile.max_pool.default, (node.args[0], *window)
    node.meta["val"] = values, wide.to(torch.uint8)
    for part in indices:
        part.meta["val"] = node.meta["val"][1]
        part.meta.pop("tensor_meta", None)
    for user in gradients:
        user.target, user.args = torch.ops.fusile.max_pool_backward.default, (*user.args[:2], *window, user.args[7])


def _window(rank: int, size: Any, stride: Any = (), pad: Any = (0,), dilation: Any = (1,), ceil: bool = False) -> Any:
    return *for_each_axis(rank, size, stride, pad, dilation), ceil
