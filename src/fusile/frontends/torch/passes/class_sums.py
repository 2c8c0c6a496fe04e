"""Replaces the sum over classes in the gradient of log-softmax by its closed form, where a loss makes that known.

The gradient of log-softmax is `grad - softmax * grad.sum(classes)`. A cross-entropy sends back one nonzero value in
each row, plus the same value for every class if it smooths the labels. The sum is then known without a reduction, and
the whole backward pass is elementwise.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusile.aten import graphs
from fusile.aten.graphs import calls_of, counts_along, fill_value, insert, padded_shape, same_sizes, traced
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.ops import replaced
from fusile.torch_api import partitioning

aten = torch.ops.aten

# The search for a closed form visits at most this many nodes, and then keeps the reduction. A loss has a handful, but a
# loop that reads the log-probabilities one by one sends back a sum of hundreds of terms.
MOST_VISITS = 64


def use_known_class_sums(graph: Graph) -> None:
    for node in calls_of(graph, aten.sum.dim_IntList):
        ours = partitioning.decomposed_from(node) == "aten._log_softmax_backward_data.default"
        match node.args:
            case grad, [int(dim)], True if ours and traced(node).dim():
                if known := _known_sum(node, grad, dim % traced(node).dim(), itertools.count(1)):
                    graphs.replace(node, insert(node, lambda total: total.contiguous(), known))


def _known_sum(at: Node, node: Any, axis: int, visits: Iterator[int]) -> Node | None:
    """Insert before `at` the closed form of `node.sum(axis, keepdim=True)` in the type of `at`, or return None.

    `visits` counts the nodes of the whole search.
    """
    x, dtype = traced(node), traced(at).dtype
    if next(visits) > MOST_VISITS or not x.is_floating_point() or arithmetic_type(x.dtype) != dtype:
        return None
    if _is_constant_along(node, axis - x.dim()):
        return insert(at, lambda x: x.narrow(axis, 0, 1).to(dtype) * x.shape[axis], node)
    if node.target is aten.where.self:
        return _sum_of_one_hit(at, node, axis)
    if node.target is aten.clone.default or (node.target is aten._to_copy.default and x.dtype == dtype):
        return _known_sum(at, node.args[0], axis, visits) if traced(node.args[0]).device == x.device else None
    if node.target is aten.add.Tensor and x.dtype == dtype and not node.kwargs:
        if all(isinstance(term, Node) and same_sizes(traced(term).shape, x.shape) for term in node.args):
            first, second = (_known_sum(at, term, axis, visits) for term in node.args)
            return insert(at, lambda a, b: a + b, first, second) if first and second else None
    elif graphs.is_reshape(node):
        inner = _axis_before_reshape(traced(node.args[0]), x, axis)
        if inner is not None and (total := _known_sum(at, node.args[0], inner, visits)):
            return insert(at, lambda total, x: total.reshape(replaced(x.shape, axis, 1)), total, node)
    return None


def _is_constant_along(node: Any, back: int) -> bool:
    """Return whether all elements are equal along the axis `back`, which counts from the end."""
    while _spans(traced(node), back) and not same_sizes([traced(node).stride(back)], [0]):
        tags = getattr(node.target, "tags", ())
        pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
        # Following one full-size operand only keeps this linear in the size of the graph.
        full = [n for n in node.all_input_nodes if isinstance(t := n.meta.get("val"), Tensor) and _spans(t, back)]
        if not (pointwise or node.target is aten._to_copy.default) or len(full) != 1:
            return False
        (node,) = full
    return True


def _spans(x: Tensor, back: int) -> bool:
    return x.dim() >= -back and not same_sizes([x.shape[back]], [1])


def _sum_of_one_hit(at: Node, node: Any, axis: int) -> Node | None:
    """Return the sum of `where(classes == label, value, 0)`, if each row has one label and one value."""
    (hit, value, background), shape = node.args, traced(node).shape
    if hit.target is not aten.eq.Tensor or fill_value(background) != 0 or traced(value).dtype != traced(node).dtype:
        return None
    classes, label = hit.args
    one_a_row = all(same_sizes([padded_shape(n, len(shape))[axis]], [1]) for n in (label, value))
    if not one_a_row or not counts_along(classes, shape, axis) or traced(label).dtype != traced(classes).dtype:
        return None

    def total(x: Tensor, label: Tensor, value: Tensor) -> Tensor:
        counted = torch.where((label >= 0) & (label < x.shape[axis]), value, 0)
        return counted.to(traced(at).dtype).expand(replaced(x.shape, axis, 1))

    return insert(at, total, node, label, value)


def _axis_before_reshape(source: Tensor, result: Tensor, axis: int) -> int | None:
    def place(x: Tensor, k: int) -> list[int]:
        return [math.prod(x.shape[:k]), x.shape[k]]

    return next((k for k in range(source.dim()) if same_sizes(place(source, k), place(result, axis))), None)
