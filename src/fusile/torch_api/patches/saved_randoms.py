"""Makes the partitioner save random results, so that the backward pass sees the numbers of the forward pass.

Left alone, the partitioner runs a random op a second time under a low `activation_memory_budget`, even one that is
marked to be saved. Inside a checkpoint it replays the op from a saved state of the default generator, which is wrong
for an op with its own generator, and keeps the graph out of CUDA graphs.

For a generated op such as dropout, the random result is only the seed. For a library's op it is the op's output.
The same hook saves every other value that is marked to be saved, such as one whose exact bits a comparison needs.
It also has the backward pass recompute every value that is marked never to be saved, such as attention's scores.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusile.torch_api import partitioning, tracing
from fusile.torch_api.patches.mechanism import Hook, Patch

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def saved_randoms(has_backward: Callable[[], bool]) -> list[Patch]:
    from torch._functorch import partitioners

    return [
        Hook(partitioners, "choose_saved_values_set", _choose_saved_values, has_backward),
        Hook(partitioners, "has_recomputable_rng_ops", lambda _original, _graph: False, has_backward),
    ]


def _choose_saved_values(original: Any, joint: Graph, nodes: Any, *args: Any, **kwargs: Any) -> list[Node]:
    """Add to the partitioner's choice each unrepeatable value that the backward pass would otherwise recompute."""
    backward = set(nodes.required_bw_nodes) - {joint.output_node()}
    unrepeatable: set[Node] = set()
    for node in joint.nodes:
        if partitioning.is_never_saved(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        is_forward = node not in backward and (partitioning.is_forward(node) or nodes.is_required_fw(node))
        is_part = node.target is operator.getitem and node.args[0] in unrepeatable
        if is_forward and (is_part or _is_unrepeatable(node)):
            unrepeatable.add(node)
            if node.meta.get("recompute") in _RECOMPUTED:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    saved = dict.fromkeys(original(joint, nodes, *args, **kwargs))
    for node in reversed(joint.nodes):
        if node not in backward or node in saved:
            continue
        if node in unrepeatable and isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            saved[node] = None
        else:
            backward.update(node.all_input_nodes)
    return list(saved)


def _is_unrepeatable(node: Node) -> bool:
    """Return whether the node must be saved. A custom op may be secretly random, so only a checkpoint repeats one."""
    policy = node.meta.get("recompute")
    is_custom = tracing.custom_op_name(node) is not None
    return policy == CheckpointPolicy.MUST_SAVE or _is_random(node) or (is_custom and policy not in _RECOMPUTED)


def _is_random(node: Any) -> bool:
    if tracing.aten_name(node.target):
        # Attention is tagged as random whether or not it has dropout.
        formal = next((formal for formal in node.target._schema.arguments if formal.name == "dropout_p"), None)
        is_off = formal is not None and tracing.named_arguments(node).get("dropout_p", formal.default_value) == 0
        return _is_tagged(node.target) and not is_off
    if tracing.is_higher_order(node.target):
        module = node.graph.owning_module
        held = (operator.attrgetter(x.target)(module) for x in node.all_input_nodes if x.op == "get_attr")
        inner = (x for subgraph in held if isinstance(subgraph, GraphModule) for x in subgraph.graph.nodes)
        return any(map(_is_tagged, node.args)) or any(map(_is_random, inner))
    return False


def _is_tagged(op: Any) -> bool:
    return tracing.aten_name(op) is not None and torch.Tag.nondeterministic_seeded in op.tags
