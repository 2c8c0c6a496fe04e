"""Decides where a matmul's very large result is made in chunks, and keeps the partitioner from saving it.

`distributed/large_results.py` builds the loops. In training it can do so only if the forward graph does not return the
result for the backward graph, which must then compute it again.
"""

from collections.abc import Callable, Mapping

import torch
from torch.fx import Graph, GraphModule, Node

from fusile.aten.graphs import calls_of, tensors_of, traced
from fusile.distributed.large_results import elements_of, in_row_chunks, is_about_as_large, is_too_large, large_matmuls
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.options import Options
from fusile.pipeline import stored_tensors
from fusile.torch_api import partitioning
from fusile.torch_api.aot import Halves, outside_fake_mode

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default)


def chunk_large_results(kind: str, graph: Graph, fusion: Fusion, hints: Mapping[Var, int], options: Options) -> Fusion:
    """Put a loop around each large matmul, unless its epilogue already keeps the result out of memory.

    `fusion` was translated from `graph`. A backward graph is chunked only where it repeats a matmul of the forward
    pass. Elsewhere it holds saved tensors of the same size anyway, and chunks would only make it slower.
    """
    matmuls = large_matmuls(fusion)
    if matmuls and kind == "backward":
        repeated = [traced(node).numel() for node in _large_forward_matmuls(graph)]
        matmuls = [op for op in matmuls if any(elements_of(op.out) >= elements for elements in repeated)]
    if not matmuls or options.batch_invariant:  # The library's bits for a row depend on the number of rows.
        return fusion
    stored = stored_tensors(fusion, hints, options)
    largest = max((elements_of(t) for t in stored), default=0)
    return in_row_chunks(fusion, [op for op in matmuls if is_about_as_large(largest, elements_of(op.out))])


def partition_without_large_results(options: Options, joint: Graph, partition: Callable[[], Halves]) -> Halves:
    """Partition the joint graph so that large results are recomputed, if both halves can then work in chunks.

    Otherwise the backward pass would pay for another matmul and still hold the whole result, so it is saved as usual.
    """
    regions = {node: _large_followers(node) for node in _large_forward_matmuls(joint)}
    # A result that feeds another matmul is a hidden layer. Every layer has one, and recomputing those is the user's
    # choice, which checkpointing expresses.
    reduced = [matmul for matmul, region in regions.items() if not any(map(_feeds_a_matmul, region))]
    if not reduced or options.batch_invariant:
        return partition()
    with partitioning.recomputing(joint, [node for matmul in reduced for node in regions[matmul]]):
        halves = partition()
    least = min(traced(matmul).numel() for matmul in reduced)
    return halves if all(_is_chunked(half, least, options) for half in halves) else partition()


def _large_forward_matmuls(graph: Graph) -> list[Node]:
    return [node for node in calls_of(graph, *_MATMULS) if partitioning.is_forward(node) and _is_large_matmul(node)]


def _is_large_matmul(node: Node) -> bool:
    result, a, b = (traced(x) for x in (node, *node.args[-2:]))
    is_static = all(isinstance(n, int) for n in (*a.shape, *b.shape))
    return is_static and is_too_large(result.numel(), result.itemsize, a.numel() + b.numel())


def _large_followers(matmul: Node) -> set[Node]:
    """Return the matmul, and the nodes of the forward pass that follow from it at about its size."""

    def is_large(node: Node) -> bool:
        sizes = (t.numel() for t in tensors_of(node))
        return any(isinstance(n, int) and is_about_as_large(n, traced(matmul).numel()) for n in sizes)

    found, pending = {matmul}, [matmul]
    while pending:
        new = [user for user in pending.pop().users if user not in found and partitioning.is_forward(user)]
        found.update(filter(is_large, new))
        pending += filter(is_large, new)
    return found


def _feeds_a_matmul(node: Node) -> bool:
    return any(user.target in _MATMULS and partitioning.is_forward(user) for user in node.users)


def _is_chunked(half: GraphModule, elements: int, options: Options) -> bool:
    """Return whether every large matmul with at least this many elements would move into a loop."""
    with outside_fake_mode():
        fusion, _ = translate(half, options)
        left = large_matmuls(in_row_chunks(fusion, large_matmuls(fusion)))
    return all(elements_of(op.out) < elements for op in left)
