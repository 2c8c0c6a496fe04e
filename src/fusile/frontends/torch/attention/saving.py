"""Keeps the partitioner from saving a tensor with one element for each pair of a query and a key.

Attention's kernels compute such a tensor tile by tile and never store it, so the backward graph must compute it again
too. That holds for the *virtual* tensors, which follow from `scores` or `weights`. It also holds for the side operands
that are cheap to make from smaller things. In `s.masked_fill(i[:, None] < i, -inf)`, the backward graph gets the
comparison and its `arange`, and can then see that the mask is causal.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from fusile.aten.aliases import is_view
from fusile.aten.graphs import calls_of, fill_value, nodes_in, traced
from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.frontends.torch.attention.nodes import aten_ops, is_elementwise, is_one_of, is_tensor
from fusile.torch_api import partitioning, tracing

# Besides elementwise ops and views, these compute each element from its position and a few elements of their operands.
_CHEAP = aten_ops(
    """arange tril triu index _unsafe_index index_select gather embedding constant_pad_nd cat repeat flip
    slice_scatter _unsafe_view lift_fresh_copy full full_like new_full scalar_tensor"""
)

Lengths = tuple[int, int]  # These are the numbers of queries and of keys.


def save_no_scores(joint: Graph) -> None:
    """Mark the virtual tensors and their cheap side operands to be recomputed, whatever a checkpoint says of them."""
    if not any(calls_of(joint, SCORES)):
        return
    virtual = _virtual_tensors(joint)
    for node in (*virtual, *_cheap_side_operands(joint, virtual)):
        partitioning.never_save(node)


def _virtual_tensors(graph: Graph) -> dict[Node, Lengths]:
    found: dict[Node, Lengths] = {}
    for node in graph.nodes:
        if node.target in (SCORES, WEIGHTS):
            found[node] = (traced(node).shape[2], traced(node).shape[3])
        elif _is_cheap(node):
            for operand in node.all_input_nodes:
                if operand in found and tracing.known_equal(traced(operand).numel(), traced(node).numel()):
                    found[node] = found[operand]
    return found


def _cheap_side_operands(graph: Graph, virtual: dict[Node, Lengths]) -> Iterator[Node]:
    """Yield the cheap ancestors of side operands that either depend only on positions, or span queries and keys.

    One of the second kind is left to the partitioner if it combines several computed tensors of its own size, since
    saving all of those would take more memory than saving their sum.
    """
    ancestors = _cheap_ancestors(graph, virtual)
    from_positions: set[Node] = set()
    large_sources: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        if node not in ancestors:
            continue
        operands = [x for x in node.all_input_nodes if is_tensor(x) and x.op != "get_attr" and x not in from_positions]
        if not operands or _is_words(node):
            from_positions.add(node)
            yield node
        elif _spans(node, ancestors[node]):
            computed = [x for x in operands if x.op != "placeholder" and _spans(x, ancestors[node])]
            sources = {source for x in computed for source in large_sources.get(x, {x})}
            if len(sources) <= 1:
                large_sources[node] = sources
                yield node


def _cheap_ancestors(graph: Graph, virtual: dict[Node, Lengths]) -> dict[Node, Lengths]:
    """Return the nodes that lead to a side operand through cheap ops alone."""
    found: dict[Node, Lengths] = {}
    for node in reversed(graph.nodes):
        if node.target in (ATTEND, MIX):
            lengths = (traced(node.args[0]).shape[2], traced(node.args[0]).shape[3])
            operands = nodes_in(node.args[2]) if node.target is ATTEND else []
        elif node.target not in (SCORES, WEIGHTS) and (node in virtual or node in found):
            lengths, operands = virtual.get(node) or found[node], node.all_input_nodes
        else:
            continue
        found.update((x, lengths) for x in operands if x not in virtual and _is_cheap(x))
    return found


def _is_cheap(node: Node) -> bool:
    if tracing.aten_name(node.target) is None or not is_tensor(node):
        return False
    is_listed = is_one_of(node, _CHEAP)
    return is_listed or _is_words(node) or is_elementwise(node) or is_view(node) or fill_value(node) is not None


def _is_words(node: Node) -> bool:
    """Return whether these are random words, which depend only on their positions and a saved seed."""
    return tracing.aten_name(node.target) in ("fusile.random_words.default", "fusile.spread_words.default")


def _spans(node: Node, lengths: Lengths) -> bool:
    """Return whether one axis of the node is as long as the queries, and another as long as the keys."""
    queries, keys = ([k for k, n in enumerate(traced(node).shape) if tracing.known_equal(n, x)] for x in lengths)
    return any(first != second for first in queries for second in keys)
