"""Runs Dynamo's graph as eager would run the function."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

_editing = threading.Lock()


def _restore_checkpoints(gm: GraphModule) -> None:
    """Dynamo's op for them would draw other random numbers when it computes again."""
    tagged = torch.ops.higher_order.tag_activation_checkpoint
    for module in (module for module in gm.modules() if isinstance(module, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=tagged):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(checkpoint, node.args, {"use_reentrant": False}))
            module.graph.erase_node(node)
            module.recompile()


def run_untraced(gm: GraphModule, inputs: Sequence[Any]) -> Any:
    with _editing:
        _restore_checkpoints(gm)
    is_recording = torch.is_grad_enabled()
    autocasts = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    try:
        return gm(*inputs)
    except BaseException:  # the graph leaves a `with` block by a call, which an error skips
        torch.set_grad_enabled(is_recording)
        for kind, was_enabled in autocasts.items():
            torch.set_autocast_enabled(kind, was_enabled)
        raise
