"""Keeps the backward pass from recomputing one side of a comparison that has to find exact ties.

The gradient of `y.amax(0)` is shared among the elements where `y == y.amax(0)`. Suppose that the partitioner saves the
small maximum and lets the backward pass recompute `y`. If `y` is a layer norm or a matmul, the second computation runs
in another kernel, which may add its terms in another order. Even an `exp` may take its quick form in one pass only. The
new `y` then equals the saved maximum nowhere, and the gradient is 0 / 0.

This pass finds such comparisons in the joint graph, and forbids the partitioner to recompute what they compare. The
partitioner still chooses whether to save the operands or the mask. Two kinds of comparison are found:

- A value is compared with something that was derived from it in any way, as in `y >= y.topk(3).values[:, -1:]`.
- The two are first combined, and the result is compared with a constant, as in `y - y.amax() == 0`. Here the derived
  value must be a selection of elements. A sum ties with one of its terms only by accident, and so a clamp after a layer
  norm is left alone.
"""

import heapq
import operator
from collections.abc import Callable, Iterable
from itertools import permutations
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.aliases import is_view
from fusile.aten.graphs import fill_value, tensors_of
from fusile.torch_api import partitioning, tracing


def _ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name) for name in names.split())


# Each search visits at most this many nodes, which keeps the pass linear in the size of the graph.
_MOST_SOURCES, _MOST_ANCESTORS = 32, 256

# These ops add up many elements, so no element of an operand survives in the result. An op that is missing here only
# makes the pass save more than it has to.
_SUMS = _ops(
    """sum nansum cumsum mean var var_mean std std_mean logsumexp mm addmm bmm baddbmm mv dot convolution
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_bilinear2d upsample_bicubic2d
    _scaled_mm _grouped_mm _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
)

# These ops return floats, but compare their operands inside, with each other or with constants.
_HIDDEN_COMPARISONS = _ops(
    """_segment_reduce_backward _cdist_backward _pdist_backward threshold_backward hardtanh_backward
    leaky_relu_backward sign sgn floor ceil trunc"""
)

# With one tensor operand, these ops give the same bits in every kernel.
_REPEATABLE = _ops("_to_copy clone abs neg relu add sub mul div")


def preserve_ties(graph: Graph) -> None:
    """Forbid the recomputation of all that a comparison of related values reads from the forward pass."""
    flow = _Dataflow(graph)
    comparisons = [node for node in graph.nodes if _is_comparison(node) and flow.may_tie(node)]
    _forbid_recomputation(comparisons, _forward_nodes(graph), flow)


def compares_computed_values(graph: Graph) -> bool:
    """Return whether an op compares two computed floats. The user may have written one twice: `f(x) == f(x).amax()`."""
    for node in graph.nodes:
        computed = [x for x in node.all_input_nodes if x.op == "call_function" and not _is_filled(x)]
        if len(computed) > 1 and _is_comparison(node) and sum(map(_holds_floats, computed)) > 1:
            return True
    return False


class _Dataflow:
    """Tells which floating-point values of a joint graph are derived from which."""

    def __init__(self, graph: Graph) -> None:
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        # For each node, its floating-point operands that are neither constants nor gradients.
        self.operands: dict[Node, list[Node]] = {}
        constants: set[Node] = set()
        gradients: set[Node] = set()
        for node in graph.nodes:
            inputs = node.all_input_nodes
            self.operands[node] = [x for x in inputs if x not in constants and x not in gradients and _holds_floats(x)]
            if partitioning.is_tangent(node) or not gradients.isdisjoint(inputs):
                gradients.add(node)
            elif node.op == "get_attr" or _is_filled(node) or (inputs and constants.issuperset(inputs)):
                constants.add(node)

    def may_tie(self, comparison: Node) -> bool:
        operands = self.operands[comparison]
        if len(operands) > 1:
            return any(self._is_derived(later, value) for later, value in permutations(operands, 2))
        if not _is_elementwise(comparison):
            return False
        # In `(y - y.amax()).abs() < 1e-9`, this steps back over the `abs`, to the operands of the subtraction.
        for _ in range(_MOST_SOURCES):
            if len(operands) != 1 or not _is_elementwise(operands[0]):
                break
            operands = self.operands[operands[0]]
        return any(self._is_selected(later, value) for later, value in permutations(operands, 2))

    def _is_derived(self, later: Node, value: Node) -> bool:
        """Return whether `later` depends on `value` or one of its sources. A search that is cut short counts as yes."""
        sources = self._sources([value])
        if not sources:
            return False
        earliest = min(self._position[node] for node in sources)
        ancestors = self._search([later], lambda node: self._position[node] > earliest, _MOST_ANCESTORS)
        return len(ancestors) == _MOST_ANCESTORS or not sources.isdisjoint(ancestors)

    def _is_selected(self, later: Node, value: Node) -> bool:
        """Return whether `later` depends on elements that an op like `amax` picked from `value` or its sources."""
        sources = self._sources([value])
        only_in_later = self._sources([later]) - sources
        selections = [node for node in only_in_later if not _is_elementwise(node) and not _adds_up(node)]
        candidates = self._sources(operand for node in selections for operand in self.operands[node][:_MOST_SOURCES])
        return not candidates.isdisjoint(sources)

    def _sources(self, values: Iterable[Node]) -> set[Node]:
        """Return these values, and the nearest ones whose single elements decide theirs, like `y` in `y.abs().t()`."""
        return self._search(values, lambda node: not _adds_up(node), _MOST_SOURCES)

    def _search(self, starts: Iterable[Node], goes_on: Callable[[Node], bool], limit: int) -> set[Node]:
        """Walk from `starts` to their ancestors, the latest first. Inputs are left out, since their bits are fixed."""
        found: set[Node] = set()
        pending = [(-self._position[node], node) for node in starts]
        heapq.heapify(pending)
        while pending and len(found) < limit:
            _, node = heapq.heappop(pending)
            if node in found or node.op == "placeholder":
                continue
            found.add(node)
            if goes_on(node):
                for operand in self.operands[node][:limit]:
                    heapq.heappush(pending, (-self._position[operand], operand))
        return found


def _forward_nodes(graph: Graph) -> set[Node]:
    """Return the nodes that the forward results need. The partitioner may put any other node in either pass."""
    needed = {node for node in graph.output_node().all_input_nodes if partitioning.is_forward(node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _forbid_recomputation(comparisons: list[Node], forward: set[Node], flow: _Dataflow) -> None:
    """Walk back from the comparisons to the first forward values whose bits might not repeat, and pin those."""
    pending, visited = list(comparisons), set(comparisons)
    while pending:
        node = pending.pop()
        if node in forward and not _repeats_its_bits(node):
            # The results of an op with several are nodes of their own, each with its own checkpoint policy.
            for part in node, *(user for user in node.users if user.target is operator.getitem):
                partitioning.save_beside(part, part)
            continue
        partitioning.drop_recompute_policy(node)  # so that the partitioner may save a mask in place of its operands
        inputs = [x for x in flow.operands[node] if x.op == "call_function" and x not in visited]
        visited.update(inputs)
        pending += inputs


def _is_comparison(node: Node) -> bool:
    """Return whether the result can jump as an operand moves, as in any op from floats to booleans or integers."""
    if _is_one_of(node, _HIDDEN_COMPARISONS):
        return True
    is_discrete = bool(tensors_of(node)) and not _holds_floats(node)
    return is_discrete and tracing.aten_name(node.target) is not None


def _holds_floats(node: Node) -> bool:
    return any(t.is_floating_point() for t in tensors_of(node))


def _is_filled(node: Node) -> bool:
    return node.op == "call_function" and fill_value(node) is not None


def _adds_up(node: Node) -> bool:
    return _is_one_of(node, _SUMS)


def _is_elementwise(node: Node) -> bool:
    """Return whether each element of the result depends on one element of each operand."""
    target: Any = node.target
    is_pointwise = tracing.aten_name(target) is not None and torch.Tag.pointwise in target.tags
    return is_pointwise or is_view(node) or _is_one_of(node, _REPEATABLE)


def _repeats_its_bits(node: Node) -> bool:
    return is_view(node) or (_is_one_of(node, _REPEATABLE) and len(node.all_input_nodes) == 1)


def _is_one_of(node: Node, ops: frozenset[Any]) -> bool:
    """Return whether the node calls any overload of one of `ops`."""
    return getattr(node.target, "overloadpacket", None) in ops
