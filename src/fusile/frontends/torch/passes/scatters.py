"""Rewrites a scatter of one value for each row into a constant tensor as `where(classes == label, value, constant)`.

That is how the gradient of `x.gather(-1, label)` or `x[arange, label]` is traced. As a comparison it fuses with
its consumers, and the tensor that is nearly all zeros is never stored.

The gradient of a small top-k scatters a few values for each row, and becomes one such `where` for each of them.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusile.aten import graphs
from fusile.aten.graphs import calls_of, counts_along, fill_value, insert, padded_shape, same_sizes, traced
from fusile.aten.support import obstacle
from fusile.ir.ops import replaced
from fusile.options import Options
from fusile.torch_api import partitioning, tracing

aten = torch.ops.aten

_SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default)

# Each label costs two instructions for each element. With more labels, filling the tensor and scattering is faster.
MOST_LABELS = 8


def classes_along(x: Tensor, axis: int) -> Tensor:
    """Return the positions along `axis`, shaped to broadcast with `x`. They are int32 if possible, which is cheaper."""
    count = x.shape[axis]
    dtype = torch.int32 if isinstance(count, int) and count < 2**31 else torch.int64
    return torch.arange(count, dtype=dtype, device=x.device).view(replaced([1] * x.dim(), axis, count))


def compare_instead_of_scattering(graph: Graph, options: Options) -> None:
    for node in calls_of(graph, *_SCATTERS, aten.index_put.default):
        values = [n.meta.get("val") for n in node.all_input_nodes]
        if node.kwargs or not all(isinstance(t, Tensor) for t in values) or obstacle(values, options):
            continue
        if fill_value(node.args[0]) is not None and traced(node).dim() and traced(node).is_contiguous():
            rewrite = _scatter if node.target in _SCATTERS else _index_put
            if new := rewrite(node, *node.args):
                graphs.replace(node, new)


def _scatter(node: Node, base: Node, dim: int, labels: Node, source: Node | float) -> Node | None:
    axis = dim % traced(base).dim()
    rows = replaced(traced(base).shape, axis, 1)
    tensors = [n for n in (labels, source) if isinstance(n, Node)]
    if not all(same_sizes(traced(n).shape, rows) for n in tensors):
        return _scatter_of_top_k(node, base, axis, labels, source)

    def compare(x: Tensor, label: Tensor, values: Tensor | None = None) -> Tensor:
        classes = classes_along(x, axis)
        checked = classes.expand(x.shape).gather(axis, label)  # fails, as the scatter would, outside the range
        values = _constant(x, source) if values is None else values
        return _where(base, x, classes == checked, values, adds=node.target is aten.scatter_add.default)

    return insert(node, compare, base, *tensors)


def _scatter_of_top_k(node: Node, base: Node, axis: int, labels: Any, source: Node | float) -> Node | None:
    """Rewrite a scatter by the positions that a top-k found in rows like those of `base`.

    Such labels all differ and are all in range, so they need neither a sum nor a check.
    """
    if labels.target is not operator.getitem or labels.args[0].target is not aten.topk.default or labels.args[1] != 1:
        return None
    top_k, shape = tracing.named_arguments(labels.args[0]), traced(base).shape
    count = traced(labels).shape[axis]
    same_rows = same_sizes(traced(top_k["self"]).shape, shape) and top_k.get("dim", -1) % len(shape) == axis
    tensors = [n for n in (labels, source) if isinstance(n, Node)]
    fits = all(same_sizes(traced(n).shape, traced(labels).shape) for n in tensors)
    if not (same_rows and fits and isinstance(count, int) and count <= MOST_LABELS):
        return None

    def compare(x: Tensor, label: Tensor, values: Tensor | None = None) -> Tensor:
        classes = classes_along(x, axis)
        result = background = _constant(x, fill_value(base))
        for k in range(count):
            value = _constant(x, source) if values is None else values.narrow(axis, k, 1)
            if node.target is aten.scatter_add.default:
                value = value + background
            result = torch.where(classes == label.narrow(axis, k, 1).to(classes.dtype), value, result)
        return result.contiguous()

    earlier_users = set(labels.users)
    new = insert(node, compare, base, *tensors)
    if not partitioning.is_forward(node):  # The partitioner would rather save each label as a tensor of its own.
        for part in labels.users.keys() - earlier_users:
            partitioning.never_save(part)
    return new


def _index_put(node: Node, base: Node, indices: list[Node | None], source: Node, adds: bool = False) -> Node | None:
    shape = traced(base).shape
    if len(indices) != len(shape) or None in indices or traced(source).dtype != traced(base).dtype:
        return None
    axis = next((k for k in reversed(range(len(shape))) if _is_one_a_row(base, indices, source, k)), None)
    if axis is None:
        return None

    def compare(x: Tensor, label: Tensor, values: Tensor) -> Tensor:
        classes, rows = classes_along(x, axis), _without(x.shape, axis)
        # Indexing counts a negative label from the end, and fails outside the range. It is written as the op, because
        # Python's brackets would read a label that has no axes on the host.
        checked = aten.index.Tensor(classes.flatten(), [label])
        checked, values = (t.expand(rows).unsqueeze(axis) for t in (checked, values))
        return _where(base, x, classes == checked, values, adds)

    return insert(node, compare, base, indices[axis], source)


def _is_one_a_row(base: Node, indices: list[Node | None], source: Node, axis: int) -> bool:
    """Return whether the other indices visit each row along `axis` once, with one label and one value for each."""
    rows = _without(traced(base).shape, axis)

    def broadcasts(node: Node | None) -> bool:
        sizes = padded_shape(node, len(rows))
        return len(sizes) == len(rows) and all(
            same_sizes([n], [1]) or same_sizes([n], [m]) for n, m in zip(sizes, rows, strict=True)
        )

    integer = traced(indices[axis]).dtype in (torch.int32, torch.int64)
    visited = all(counts_along(index, rows, k) for k, index in enumerate(_without(indices, axis)))
    return integer and visited and broadcasts(indices[axis]) and broadcasts(source)


def _where(base: Node, x: Tensor, hit: Tensor, values: Tensor, adds: bool) -> Tensor:
    background = _constant(x, fill_value(base))
    return torch.where(hit, values + background if adds else values, background).contiguous()


def _constant(like: Tensor, value: Any) -> Tensor:
    return torch.full((), value, dtype=like.dtype, device=like.device)


def _without(items: Any, axis: int) -> list[Any]:
    return [*items[:axis], *items[axis + 1 :]]
