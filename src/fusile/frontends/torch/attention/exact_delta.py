"""Keeps an attention's result in fp32 for the backward pass, if its scores have a learned bias.

The gradient of the scores is `P * (dP - delta)`, where `delta` is the sum of `dO * out` along a row. In a row with one
large weight, the difference all but vanishes, and what is left is the rounding of a 16-bit `out`. The gradients of the
queries and the keys hide that among their own roundings. But a bias's gradient is just a sum of those differences, over
thousands of rows, and would be ten times as far off as eager's.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import calls_of, traced
from fusile.compose.attention import ATTEND, MIX, WEIGHTS
from fusile.frontends.torch.attention.editing import Editor
from fusile.frontends.torch.attention.nodes import is_cast, is_size, summed_axes
from fusile.torch_api import partitioning, tracing
from fusile.torch_api.size_nodes import SizeNodes

aten = torch.ops.aten

_ALIASES = aten.alias.default, aten.detach.default


def widen_results_for_bias_gradients(graph: Graph) -> None:
    if not any(calls_of(graph, WEIGHTS)):
        return
    escaping = {graph.output_node()}  # These values reach a result by some other way than a `mix`.
    for node in reversed(graph.nodes):
        if node.target is not MIX and not is_size(node) and not escaping.isdisjoint(node.users):
            escaping.add(node)
    sizes = SizeNodes(graph)
    for attend in list(calls_of(graph, ATTEND)):
        peaks, outs = ([user for user in attend.users if user.args[1] == k] for k in (1, 0))
        if any(user.target is WEIGHTS and user in escaping for peak in peaks for user in _readers(peak)):
            _widen(sizes, attend, outs)
    graph.eliminate_dead_code()


def _widen(sizes: SizeNodes, attend: Node, outs: list[Node]) -> None:
    """Make `delta` read the fp32 result, and everything else a rounded copy."""
    attend.update_kwarg("is_wide", True)
    attend.meta["val"] = tracing.traced_again(attend)
    for out in outs:
        for_delta = [user for user in _readers(out) if _starts_delta(user)]
        editor = Editor(sizes, out.next, out)
        wide = editor.call(operator.getitem, attend, 0)
        partitioning.treat_like(wide, out)
        out.replace_all_uses_with(editor.cast(wide, traced(out).dtype))
        for cast in for_delta:
            cast.replace_all_uses_with(wide)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if user.target in _ALIASES else [user]


def _starts_delta(node: Any) -> bool:
    """Return whether this is the `out.float()` of a backward pass's `(grad.float() * out.float()).sum(-1)`."""
    if not is_cast(node) or traced(node).dtype != torch.float32 or partitioning.is_forward(node):
        return False
    return all(x.target is aten.mul.Tensor and all(summed_axes(y) == [3] for y in x.users) for x in node.users)
