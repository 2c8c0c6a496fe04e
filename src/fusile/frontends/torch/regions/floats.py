"""Makes constants of the Python floats that regions use.

With `dynamic=True`, Dynamo passes a float such as a norm's `eps` as a 0-dim tensor, and the graph calls `item` on it.
If a region is called again, Dynamo hands it the result of `item` where its body expects the tensor, which fails.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.frontends.torch.workarounds.dynamo_graph import all_nodes
from fusile.torch_api import tracing
from fusile.torch_api.saving.floats import fixed_float


def make_floats_constant(gm: GraphModule) -> None:
    """Pass a constant for each float operand of a region, unless there is only one call. This adds guards."""
    calls: list[Any] = [node for node in all_nodes(gm) if node.target is torch.ops.higher_order.invoke_subgraph]
    if len(calls) < 2:
        return
    for call in calls:
        region = getattr(call.graph.owning_module, call.args[0].target)
        for position, formal in enumerate(region.graph.find_nodes(op="placeholder"), 2):
            operand = call.args[position]
            value = fixed_float(tracing.example_of(operand) if isinstance(operand, Node) else operand)
            if value is None:
                continue
            call.update_arg(position, _constant(call, value, tracing.example_of(formal)))
            if isinstance(operand, Node) and operand.target == "item" and not operand.users:
                call.graph.erase_node(operand)
    for module in {call.graph.owning_module for call in calls}:
        module.recompile()


def is_constant_float(node: Node) -> bool:
    """Return whether the node makes a tensor of one float for its only user, as those that are added here do."""
    return node.target is torch.tensor and len(node.users) == 1 and [*map(type, node.args)] == [float]


def _constant(call: Node, value: float, expected: Any) -> Node | float:
    if not isinstance(expected, torch.Tensor):
        return value
    with call.graph.inserting_before(call):
        node = call.graph.call_function(torch.tensor, (value,), {"dtype": expected.dtype, "device": "cpu"})
    node.meta["example_value"] = expected
    return node
