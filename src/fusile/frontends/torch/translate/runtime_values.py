"""Describes the values that are known only at run time: a graph's inputs, and the results of calls."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fusile.aten import support
from fusile.aten.registry import Unsupported
from fusile.aten.sizes import Size, Sizes, is_too_large
from fusile.compose.attention import ATTEND
from fusile.ir.builder import Builder
from fusile.ir.expr import LARGEST_SIZE
from fusile.ir.ops import Measure, Opaque, Shape, Tensor, leaves
from fusile.torch_api import tracing

UNKNOWN = object()  # stands for a traced value that only calls can use


def layout(sizes: Sizes, traced: Any) -> Shape:
    """Convert a traced shape, or traced strides, to expressions."""
    if (found := sizes.find_all(traced)) is None:
        raise Unsupported("for these symbolic sizes")
    return found


def receive(traced: Any, b: Builder, sizes: Sizes) -> tuple[Any, Any, tuple[Measure, ...]]:
    """Create IR values for traced objects. Return the values, the pattern that unpacks the objects, and measures.

    A *measure* tells the host program to read a new size symbol from a tensor. A traced float32 [s0, 8] gives the
    tensor `t0: float32[s0, 8]`, the pattern `t0`, and a measure that sets s0 to the size of its axis 0.
    """
    traced_values: list[Any] = [UNKNOWN if tracing.is_ragged(x) or is_too_large(x) else x for x in leaves(traced)]
    # These are all places that reveal a size, as (the object's number, its axis, whether it is a stride, the size).
    places: list[tuple[int, int | None, bool, Size]] = [
        (k, None, False, x) for k, x in enumerate(traced_values) if isinstance(x, torch.SymInt)
    ]
    for stride in (False, True):
        for k, x in enumerate(traced_values):
            if _is_plain(x):
                places += [(k, axis, stride, n) for axis, n in enumerate(x.stride() if stride else x.shape)]
    least = [-LARGEST_SIZE if axis is None else 0 for _, axis, _, _ in places]
    bound = {places[i][:3]: v for i, v in sizes.bind_missing([p[3] for p in places], least).items()}

    values = [_value(x, b, sizes) for x in traced_values]
    binders = [
        bound.get((k, None, False)) if isinstance(x, torch.SymInt) else values[k] for k, x in enumerate(traced_values)
    ]
    measures = tuple(Measure(v, values[k], axis, stride) for (k, axis, stride), v in bound.items() if axis is not None)
    return _nest(traced, iter(values)), _nest(traced, iter(binders)), measures


def _value(traced: Any, b: Builder, sizes: Sizes) -> Any:
    if traced is None:
        return None
    if isinstance(traced, torch.SymInt):
        (size,) = layout(sizes, [traced])
        return size if size.value is None else size.value
    if not _is_plain(traced):
        return Opaque(b.name("v"))
    shape, strides = layout(sizes, traced.shape), layout(sizes, traced.stride())
    return Tensor(b.name(), shape, traced.dtype, strides, traced.device)


def _is_plain(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor) and support.storage_obstacle(traced) is None


def _nest(like: Any, items: Iterator[Any]) -> Any:
    return tuple(_nest(part, items) for part in like) if isinstance(like, list | tuple) else next(items)


def wanted(node: Node) -> Any:
    """Return the traced result of a call, with None for the parts that nothing uses."""
    traced = node.meta.get("val")
    if not node.users and not isinstance(traced, torch.SymInt):
        return None
    if node.target is ATTEND:  # The rewrite that makes a kernel of it tells the results apart by their places.
        return traced
    if not isinstance(traced, list | tuple):
        return UNKNOWN if traced is None or isinstance(traced, dict) else traced
    if any(user.target is not operator.getitem or not isinstance(user.args[1], int) for user in node.users):
        return UNKNOWN
    parts: list[Any] = [None] * len(traced)
    for user in node.users:
        position: Any = user.args[1]
        if (part := wanted(user)) is not None:
            # Two nodes that take one nested part may want different parts of it.
            parts[position] = UNKNOWN if isinstance(part, list) and parts[position] is not None else part
    return parts
