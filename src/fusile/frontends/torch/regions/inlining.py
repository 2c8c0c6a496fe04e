"""Inlines the regions of a graph. Each repeat is then traced, but they share their kernels as all equal segments do."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg


def inline_regions(gm: GraphModule) -> None:
    for child in list(gm.children()):
        if isinstance(child, GraphModule):
            inline_regions(child)
    calls = gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    for call in calls:
        _inline(gm, call)
    if calls:
        gm.recompile()


def _inline(gm: GraphModule, call: Any) -> None:
    reference, _identifier, *operands = call.args
    region = operator.attrgetter(reference.target)(gm)
    copies: dict[Node, Any] = dict(zip(region.graph.find_nodes(op="placeholder"), operands, strict=True))
    with gm.graph.inserting_before(call):
        results = gm.graph.graph_copy(region.graph, copies)

    # What the region holds, such as the body of a checkpoint, must now be found on the outer module.
    for node in region.graph.nodes:
        if node.op == "get_attr":
            copies[node].target = f"{reference.target}_{node.target}"
            setattr(gm, copies[node].target, operator.attrgetter(node.target)(region))

    for user in list(call.users):
        user.args = map_arg(user.args, lambda argument: results if argument is call else argument)
    gm.graph.erase_node(call)
    if not reference.users:
        gm.graph.erase_node(reference)
