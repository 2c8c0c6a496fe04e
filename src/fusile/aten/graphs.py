"""Provides helpers for reading and editing traced ATen graphs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.ir.ops import leaves
from fusile.torch_api import partitioning, tracing

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.unsqueeze.default, aten.squeeze.dim)
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ONES = (aten.ones.default, aten.ones_like.default, aten.new_ones.default)
_FULL = (aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill.Scalar, aten.scalar_tensor.default)


def calls_of(graph: Graph, *targets: Any) -> Iterator[Any]:
    for target in targets:
        yield from graph.find_nodes(op="call_function", target=target)


def nodes_in(arguments: Any) -> list[Node]:
    """Return the nodes in an argument, which may be a nested container."""
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, Node)]


def traced(node: Any) -> torch.Tensor:
    """Return the fake tensor that a node was traced with."""
    value: torch.Tensor = node.meta["val"]
    return value


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Return the fake tensors among a node's results."""
    return [t for t in leaves(node.meta.get("val")) if isinstance(t, torch.Tensor)]


def storages_of(node: Node) -> list[torch.UntypedStorage]:
    return [t.untyped_storage() for t in tensors_of(node) if t.layout == torch.strided]


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two lists of sizes are equal under the existing guards. This adds no guard."""
    return len(first) == len(second) and all(map(tracing.known_equal, first, second))


def fill_value(node: Any) -> float | None:
    """Return the number in every element of a tensor that a factory such as `full` made, or else None."""
    if node.target in _FULL:
        return node.args[-1] if isinstance(node.args[-1], int | float) else None
    if node.target in _ZEROS:
        return 0
    return 1 if node.target in _ONES else None


def is_reshape(node: Any) -> bool:
    """Return whether the elements are those of the first argument, in the same row-major order."""
    if node.target is aten.slice.Tensor:
        return same_sizes(traced(node).shape, traced(node.args[0]).shape)
    return node.target in _RESHAPES


def is_range(node: Any) -> bool:
    """Return whether the elements are the integers 0, 1, 2 and so on, in row-major order."""
    while is_reshape(node):
        node = node.args[0]
    if node.target not in _RANGES or traced(node).dtype not in (torch.int32, torch.int64):
        return False
    return len(node.args) == 1 or (node.args[0] == 0 and node.args[2:] in ((), (1,)))


def counts_along(node: Any, shape: Sequence[int], axis: int) -> bool:
    """Return whether `node`, broadcast to `shape`, holds each element's position along `axis`."""
    lying = [n if k == axis else 1 for k, n in enumerate(shape)]
    return is_range(node) and same_sizes(padded_shape(node, len(shape)), lying)


def padded_shape(node: Any, rank: int) -> list[int]:
    """Return the node's shape, with the leading ones that broadcasting to `rank` axes adds."""
    return [*[1] * (rank - traced(node).dim()), *traced(node).shape]


def insert(before: Node, function: Callable[..., torch.Tensor], *arguments: Any) -> Node:
    """Trace `function` of earlier nodes into the graph. It must take every symbolic size from its arguments."""
    piece = tracing.trace(function, [traced(node) for node in arguments])
    copies = dict(zip(piece.find_nodes(op="placeholder"), arguments, strict=True))
    with before.graph.inserting_before(before):
        result = before.graph.graph_copy(piece, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            partitioning.treat_like(copy, before)
    assert isinstance(result, Node)
    return result


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
