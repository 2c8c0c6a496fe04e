"""Rewrites a scatter of rows as a gather, where the graph shows that its indices come from a permutation.

A mixture of experts sorts its tokens by expert with `order = experts.argsort()`, and reads `x[order // k]`. The
gradient of that is a scatter-add. But each row of `x` is read exactly k times, and the inverse of `order` says where:

    zeros.index_put([order // k], grad, accumulate=True) == grad[inverse].view(rows, k, -1).sum(1)

The gather needs no zeroed target, no atomics and no fp32 copy. It fuses with its consumers, and gives the same bits on
every run.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusile.aten import graphs
from fusile.aten.graphs import calls_of, insert, is_range, is_reshape, same_sizes, traced
from fusile.aten.support import obstacle
from fusile.ir.dtypes import HALVES, arithmetic_type
from fusile.options import Options

aten = torch.ops.aten

_SORTS = (aten.sort.default, aten.sort.stable)
_DIVISIONS = (aten.floor_divide.default, aten.div.Tensor_mode)
_SCATTERS = (aten.index_put.default, aten.index_add.default, aten.index_copy.default)
_TYPES = (*HALVES, torch.float32, torch.float64)


def gather_instead_of_scattering(graph: Graph, options: Options) -> None:
    for node in list(calls_of(graph, *_SCATTERS)):
        if not (scatter := _as_row_scatter(node)):
            continue
        base, index, rows, adds = scatter
        order, repeats = _without_division(index)
        if not _is_permutation(order) or (repeats > 1 and not adds):
            continue
        if _covers(node, order, rows, repeats) and not obstacle([traced(n) for n in (node, order, rows)], options):
            inverse = _known_inverse(order, node) or insert(node, _invert, order)
            graphs.replace(node, insert(node, partial(_gather, repeats, adds), base, inverse, rows))


def _as_row_scatter(node: Any) -> tuple[Node, Node, Node, bool] | None:
    """If `node` scatters along the first axis, return its target, its indices, its values, and whether it adds."""
    if node.kwargs:
        return None
    match node.args:
        case base, [Node() as index], Node() as values, *accumulate if node.target is aten.index_put.default:
            return base, index, values, any(accumulate)
        case base, 0, Node() as index, Node() as values if node.target in (*_SCATTERS, aten.scatter.src):
            return base, index, values, node.target is aten.index_add.default
    return None


def _without_division(index: Any) -> tuple[Node, int]:
    """Return `order` and `k` if `index` is `order // k`, and otherwise `index` and 1."""
    if index.target in _DIVISIONS and traced(index).dtype == torch.int64:
        order, divisor = index.args
        if isinstance(order, Node) and isinstance(divisor, int) and divisor > 0:
            return order, divisor
    return index, 1


def _is_permutation(node: Any) -> bool:
    """Return whether `node` is a vector that holds each of the numbers below its length exactly once."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.dim() != 1 or value.dtype != torch.int64:
        return False
    if node.target is operator.getitem:
        return node.args[0].target in _SORTS and node.args[1] == 1
    if is_reshape(node):
        return _is_permutation(node.args[0])
    return _inverted(node) is not None


def _inverted(node: Node) -> Node | None:
    """Return the permutation `order` if `node` is the result of `inverse[order] = arange(len(order))`."""
    if not (scatter := _as_row_scatter(node)):
        return None
    _, order, values, adds = scatter
    if adds or not is_range(values) or not _is_permutation(order) or traced(node).dtype != torch.int64:
        return None
    return order if all(same_sizes(traced(n).shape, traced(order).shape) for n in (node, values)) else None


def _known_inverse(order: Node, before: Node) -> Node | None:
    """Return the inverse of `order`, if the graph has computed it by the time of `before`."""
    return _inverted(order) or next((user for user in order.users if user < before and _inverted(user) is order), None)


def _covers(node: Node, order: Node, rows: Node, repeats: int) -> bool:
    """Return whether each row of the result gets `repeats` whole rows of floats."""
    result, values, count = traced(node), traced(rows), traced(order).numel()
    if result.dtype not in _TYPES or values.dtype != result.dtype or not result.dim() or not result.is_contiguous():
        return False
    return same_sizes([count, *values.shape], [result.shape[0] * repeats, count, *result.shape[1:]])


def _invert(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, torch.arange(order.numel(), device=order.device))


def _gather(repeats: int, adds: bool, base: Tensor, inverse: Tensor, rows: Tensor) -> Tensor:
    found = rows.index_select(0, inverse)
    if not adds:
        return found.contiguous()
    if repeats > 1:
        found = torch.unflatten(found, 0, (base.shape[0], repeats)).sum(1, dtype=arithmetic_type(base.dtype))
    return (base + found).to(base.dtype).contiguous()
