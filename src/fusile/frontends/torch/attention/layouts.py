"""Reads and sets the order in which the axes of a traced tensor lie in memory."""

from torch import Tensor

from fusile.torch_api import tracing


def memory_order(x: Tensor) -> list[int]:
    """Return the axes of `x`, the slowest first. The last axis comes last, wherever it lies."""
    strides = [tracing.example_size(stride) for stride in x.stride()]
    return [*sorted(range(x.dim() - 1), key=lambda axis: -strides[axis]), x.dim() - 1]


def laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """Return `x`, or a copy of it if its axes lie in another order than those of `like`."""
    order = memory_order(like)
    long_axes = [axis for axis in order if tracing.example_size(x.shape[axis]) != 1]
    if long_axes == [axis for axis in memory_order(x) if axis in long_axes]:
        return x
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
