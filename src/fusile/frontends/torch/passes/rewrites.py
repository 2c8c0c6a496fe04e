"""Holds small rewrites of ATen graphs. frontends/torch/capture.py says when each one runs."""

import operator
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fusile.aten.graphs import calls_of, insert, is_range, replace, traced
from fusile.aten.support import obstacle
from fusile.ir.ops import replaced
from fusile.options import Options
from fusile.torch_api import partitioning, tracing

aten = torch.ops.aten


def make_ranges_on_the_device(graph: Graph) -> None:
    """Move the range in `x[torch.arange(n), label]` from the CPU, where no kernel could read it, to x's device."""

    def remade(device: torch.device, index: Tensor) -> Tensor:
        return torch.arange(index.numel(), dtype=index.dtype, device=device).view(index.shape)

    for node in calls_of(graph, aten.index.Tensor, aten.index_put.default):
        device, indices = traced(node).device, list(node.args[1])
        for k, index in enumerate(indices):
            if index is not None and traced(index).device != device and is_range(index):
                indices[k] = insert(node, partial(remade, device), index)
        node.update_arg(1, indices)


def drop_unused_positions(graph: Graph, options: Options) -> None:
    """Replace `max(x, dim)` by `amax`, and `min` by `amin`, where the indices are not used."""
    for with_positions, alone in (aten.max.dim, aten.amax.default), (aten.min.dim, aten.amin.default):
        for node in calls_of(graph, with_positions):
            x, dim, *keepdim = node.args
            used = [user for user in node.users if user.users or user.target is not operator.getitem]
            if obstacle([traced(x)], options) is None and all(user.args == (node, 0) for user in used):
                for user in used:
                    user.target, user.args = alone, (x, [dim], *keepdim)


def fill_constant_scalars(gm: GraphModule) -> None:
    """Replace scalar constants by `full`, which fuses.

    `torch.tensor(1.0)` is traced as a stored constant, and the value in `x[i] = 1.0` as a stored constant on the CPU.
    """
    for node in calls_of(gm.graph, aten.lift_fresh_copy.default):
        t, (stored,) = traced(node), node.args
        if not t.dim() and stored.op == "get_attr" and not t.is_complex() and t.device.type != "meta":
            if len(users := list(node.users)) == 1 and "index_put" in str(users[0].target):
                node.meta["val"] = t = traced(users[0]).new_empty((), dtype=t.dtype)
            value = operator.attrgetter(stored.target)(gm).item()
            node.target, node.args, node.kwargs = aten.full.default, ([], value), {"dtype": t.dtype, "device": t.device}
            if not stored.users:
                gm.graph.erase_node(stored)


def drop_empty_parts(graph: Graph) -> None:
    """Remove the empty operands of each `cat`, which would otherwise make it run as a call."""
    for node in calls_of(graph, aten.cat.default):
        kept = [p for p in node.args[0] if not tracing.known_equal(traced(p).numel(), 0)]
        if any(traced(p).dtype == traced(node).dtype for p in kept):  # or empty parts decide the shape or the type
            node.update_arg(0, kept)


def ease_recomputation(graph: Graph, options: Options) -> None:
    """Remove what would make the min-cut partitioner save a tensor that is cheap to compute again."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        # An output keeps its detach: autograd tells the two results apart by their identity.
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
        if not node.users:
            graph.erase_node(node)

    # The partitioner knows permute to be a view, and takes transpose for an op that nothing fuses with.
    for node in graph.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if order := list(range(node.meta["val"].dim())):
            order[first], order[second] = order[second], order[first]
            node.target, node.args = aten.permute.default, (source, order)

    # It computes a `gather` again, but never an `index_select`, whose result may be far larger than the operand.
    for node in calls_of(graph, aten.index_select.default):
        source, dim, index = node.args
        is_generated = obstacle([traced(source), traced(index), traced(node)], options) is None
        if is_generated and partitioning.is_forward(node) and _grows(source, node):
            replace(node, insert(node, partial(_select_by_gather, dim), source, index))

    # An output is never computed again, so the gradient of a final ReLU tests that ReLU's input.
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        tests = [user for user in node.users if user.op != "output"]
        if all(u.target is aten.threshold_backward.default and u.args[1:] == (node, 0) for u in tests):
            for user in tests:
                user.update_arg(1, node.args[0])


def _grows(source: Node, result: Node) -> bool:
    """Return whether `result` had more elements than `source` in the traced call."""
    sizes = (traced(node).numel() for node in (source, result))
    before, after = (n if isinstance(n, int) else tracing.example_value(n) for n in sizes)
    return before is not None and after is not None and after > before


def _select_by_gather(dim: int, x: Tensor, index: Tensor) -> Tensor:
    axis, count = dim % x.dim(), index.numel()
    positions = index.long().reshape(replaced([1] * x.dim(), axis, count))
    return x.gather(axis, positions.expand(replaced(x.shape, axis, count)))
