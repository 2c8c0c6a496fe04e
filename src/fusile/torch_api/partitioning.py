"""Reads and writes the metadata that AOTAutograd, checkpointing and the partitioner keep on a joint graph's nodes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

InputKey = int | str  # the number of an argument of the traced function, or the name of a tensor that its module holds

_KEYS = {"PlainAOTInput": "idx", "ParamAOTInput": "target", "BufferAOTInput": "target"}
_PLACE = ("stack_trace", "partitioner_tag")  # the source line, and whether it is in the forward or the backward pass
_POLICY = ("recompute", "ac_graph_id", "custom")


def is_forward(node: Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_forward")


def decomposed_from(node: Node) -> str:
    """Return the op that `node` was decomposed from, such as "aten.add.Tensor"."""
    return str(node.meta.get("original_aten"))


def treat_like(node: Node, model: Node) -> None:
    """Put `node` in the same pass as `model`, and give it the same policy for saving or recomputing."""
    _copy(node, model, _PLACE + _POLICY)


def put_beside(node: Node, model: Node) -> None:
    """Put `node` in the same pass as `model`, and leave it to the partitioner whether to save it."""
    _copy(node, model, _PLACE)


def save_beside(node: Node, model: Node) -> None:
    """Put `node` in the same pass as `model`, and forbid its recomputation."""
    _copy(node, model, _PLACE)
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def never_save(node: Node) -> None:
    """Have the backward pass compute `node` again, whatever its policy is or becomes.

    This is not a policy itself, because PyTorch saves whatever one checkpoint hands to a later one, such as a mask that
    all layers share. `patches/saved_randoms.py` turns it into one once PyTorch has done that.
    """
    node.meta["fusile_never_saved"] = True


def prefer_recomputing(node: Node) -> None:
    """Have the backward pass compute `node` again, unless it has a policy already."""
    if "recompute" not in node.meta:
        never_save(node)


def is_never_saved(node: Node) -> bool:
    return "fusile_never_saved" in node.meta


@contextmanager
def recomputing(joint: Graph, nodes: Iterable[Node]) -> Iterator[None]:
    """Treat those of `nodes` that have no policy as one more checkpoint, and restore every node's policy afterwards."""
    policies = {node: {key: node.meta[key] for key in _POLICY if key in node.meta} for node in joint.nodes}
    last = max(policy.get("ac_graph_id", 0) for policy in policies.values())
    for node in nodes:
        if "recompute" not in node.meta:
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=last + 1)
    try:
        yield
    finally:
        for node, policy in policies.items():
            node.meta = {key: value for key, value in node.meta.items() if key not in _POLICY} | policy


def drop_recompute_policy(node: Node) -> None:
    """Let the partitioner alone decide whether to recompute `node`, even inside a checkpoint."""
    if is_checkpointed(node):
        del node.meta["recompute"]


def is_checkpointed(node: Node) -> bool:
    """Return whether a checkpoint asks for `node` to be computed again."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def is_tangent(node: Node) -> bool:
    """Return whether `node` is the incoming gradient of one of the results."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def changed_after(graph: Graph) -> dict[Node, Node]:
    """Map each input to the new value that the graph returns for it, and that AOTAutograd then copies over it."""
    inputs = {_parts(node.meta.get("desc")): node for node in graph.find_nodes(op="placeholder")}
    found = {}
    for value, (whole, *part) in _results(graph):
        if type(whole).__name__ == "InputMutationAOTOutput" and (x := inputs.get((whole.mutated_input, *part))):
            found[x] = value
    return found


def input_key(descriptor: Any) -> InputKey | None:
    """Return the key of the input that a descriptor names, or None for a gradient or a part of a subclass."""
    attribute = _KEYS.get(type(descriptor).__name__)
    return getattr(descriptor, attribute) if attribute else None


def input_keys(graph: Graph) -> dict[Node, InputKey]:
    keys = ((node, input_key(node.meta.get("desc"))) for node in graph.find_nodes(op="placeholder"))
    return {node: key for node, key in keys if key is not None}


def returned(graph: Graph) -> list[int]:
    """Return the positions of those of the graph's results that the traced function returns as plain values."""
    return [
        k for k, (_, path) in enumerate(_results(graph)) if type(path[0]).__name__ == "PlainAOTOutput" and not path[1:]
    ]


def returned_values(graph: Graph) -> list[Any]:
    """Return the traced values of the results that `returned` lists."""
    results: Any = graph.output_node().args[0]
    return [x.meta.get("val") if isinstance(x, Node) else x for x in map(results.__getitem__, returned(graph))]


def _results(graph: Graph) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    output: Any = graph.output_node()
    return zip(output.args[0], map(_parts, output.meta["desc"]), strict=True)


def _parts(descriptor: Any) -> tuple[Any, ...]:
    """Return the descriptor of a whole value, followed by the attributes that lead to a part of a subclass."""
    is_part = type(descriptor).__name__.startswith("SubclassGetAttr")
    return (*_parts(descriptor.base), descriptor.attr) if is_part else (descriptor,)


def _copy(node: Node, model: Node, keys: tuple[str, ...]) -> None:
    node.meta.update({key: model.meta[key] for key in keys if key in model.meta})
