"""What AOTAutograd, activation checkpointing and the min-cut partitioner note on the nodes of a joint graph."""

from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

_PLACE = ("stack_trace", "partitioner_tag")  # the source line, and whether it is in the forward or the backward pass
_POLICY = ("recompute", "ac_graph_id", "custom")


def is_forward(node: Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_forward")


def decomposed_from(node: Node) -> str:
    """The op of which `node` is a part, such as "aten.add.Tensor"."""
    return str(node.meta.get("original_aten"))


def treat_like(node: Node, model: Node) -> None:
    """`node` joins the pass of `model`, and is saved or computed again by the same policy."""
    _copy(node, model, _PLACE + _POLICY)


def save_beside(node: Node, model: Node) -> None:
    """`node` joins the pass of `model`, and is never computed again."""
    _copy(node, model, _PLACE)
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def changed_after(forward: Graph) -> list[Node]:
    """The inputs whose new values the graph returns, for AOTAutograd to copy over them."""
    results = map(_whole, forward.output_node().meta["desc"])
    changed = {result.mutated_input for result in results if type(result).__name__ == "InputMutationAOTOutput"}
    return [node for node in forward.find_nodes(op="placeholder") if _whole(node.meta.get("desc")) in changed]


def _whole(descriptor: Any) -> Any:
    """Of the tensor subclass that a traced value is a part of, if any."""
    while type(descriptor).__name__.startswith("SubclassGetAttr"):
        descriptor = descriptor.base
    return descriptor


def _copy(node: Node, model: Node, keys: tuple[str, ...]) -> None:
    node.meta.update({key: model.meta[key] for key in keys if key in model.meta})
