"""Removes the additions of gradients that are known to be zero, and with them all that only computes those zeros.

If `y = h @ w` is an unused output, the backward graph has `grad_h = tangent_y @ w.T + rest`. That becomes `rest`, as in
eager, which never runs that matmul. The gradient of `w` has no other term, so it is still computed, and is zero.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten import graphs
from fusile.aten.aliases import view_base
from fusile.aten.graphs import same_sizes, traced

aten = torch.ops.aten

# The result of each of these is zero if its first operand is.
_LINEAR_IN_FIRST = {
    *(aten.view, aten._unsafe_view, aten.alias, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.t, aten.transpose, aten.slice, aten.select),
    *(aten.clone, aten._to_copy, aten.neg, aten.div, aten.sum),
}
# The result of each of these is zero if either operand is.
_PRODUCTS = {aten.mul, aten.mm, aten.bmm}


def drop_added_zeros(graph: Graph, known_zeros: Iterable[Node]) -> None:
    """Replace `x + z` by `x` wherever `z` is one of `known_zeros`, or is linear in them."""
    zeros = set(known_zeros)
    # The caller sees the memory of these. No two gradients that were separate tensors may come to share it.
    inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    visible = {*inputs, *map(view_base, graph.output_node().all_input_nodes)}
    for node in list(graph.nodes):
        if _is_zero(node, zeros):
            zeros.add(node)
        elif node.target is aten.add.Tensor and not node.kwargs and not zeros.isdisjoint(node.all_input_nodes):
            (other,) = (operand for operand in node.args if operand not in zeros)
            if not _has_layout_of(other, node) or (node in visible and view_base(other) in visible):
                continue
            if node in visible:
                visible.add(view_base(other))
            graphs.replace(node, other)
    graph.eliminate_dead_code()


def _is_zero(node: Node, zeros: set[Node]) -> bool:
    """Return whether `node` is zero because some of its operands are among `zeros`."""
    op = getattr(node.target, "overloadpacket", None)
    if op in _LINEAR_IN_FIRST:
        return node.args[0] in zeros
    if op in _PRODUCTS:
        return not zeros.isdisjoint(node.args[:2])
    return op is aten.add and zeros.issuperset(node.args[:2])


def _has_layout_of(operand: object, result: Node) -> bool:
    """Return whether `operand` can stand for `result`, with no conversion, broadcast or change of strides."""
    if not isinstance(operand, Node) or not isinstance(operand.meta.get("val"), torch.Tensor):
        return False
    a, b = traced(operand), traced(result)
    if (a.dtype, a.device, a.layout) != (b.dtype, b.device, torch.strided):
        return False
    layouts: list[Any] = [(*t.shape, *t.stride(), t.storage_offset()) for t in (a, b)]
    return same_sizes(*layouts)
