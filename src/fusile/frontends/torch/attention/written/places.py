"""Follows a matrix of scores through the graph, and knows which query and key each element belongs to.

A node gets a place only if all its operands that have one agree on that. So `s + s.mT` gets none, and neither does
`s - s.amax(-1)` without `keepdim`. Between nodes that have places, views can then be ignored.
"""

import enum
import heapq
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fusile.aten.graphs import same_sizes, traced
from fusile.frontends.torch.attention.nodes import is_cast, is_elementwise, summed_axes
from fusile.frontends.torch.attention.positions import Digit, Positions, moves_elements, same_digits
from fusile.frontends.torch.attention.written.matmuls import PLAIN_MATMULS, Matrix, Mixing, Pairing
from fusile.torch_api import tracing

aten = torch.ops.aten

_MOST_NODES = 512  # Following no more nodes than this keeps the pass linear in the size of the graph.


class NotProven(Exception):
    """The graph may not be attention, or not one that the four ops can express."""


class Kind(enum.Enum):
    PAIRS = enum.auto()  # There is one element for each query and key.
    WITH_SINK = enum.auto()  # One more column follows the keys. The positions leave it out.
    ROWS = enum.auto()  # There is one element for each query, which may be broadcast along the keys.


@dataclass(frozen=True)
class Place:
    kind: Kind
    positions: Positions  # They count in the row-major order of (batch, query, key).


class Places(dict[Node, Place]):
    """Holds the place of each node that follows from the given matmuls, in the order of the graph."""

    def __init__(self, pairings: Iterable[Pairing]) -> None:
        seeds = {pairing.node: pairing for pairing in pairings}
        self._shape = next(iter(seeds.values())).shape
        pending, seen = sorted(seeds), set(seeds)
        while pending:
            node = heapq.heappop(pending)
            place = Place(Kind.PAIRS, seeds[node].positions()) if node in seeds else self._place_of(node)
            if place is None:
                continue
            self[node] = place
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
            if len(seen) > _MOST_NODES:
                raise NotProven

    def is_transparent(self, node: Any) -> bool:
        """Return whether the node has its operand's values for each query and key, but for rounding."""
        return node in self and (moves_elements(node) or is_cast(node)) and node.args[0] in self

    def bare(self, node: Any) -> Any:
        """Return the node from which only views, copies and casts lead to `node`."""
        while self.is_transparent(node):
            node = node.args[0]
        return node

    def is_row_sum(self, node: Any) -> bool:
        return node in self and summed_axes(node) is not None

    def row_maximum_of(self, node: Any) -> Any:
        """If `node` holds the maximum of each row of some node, return that node, bare. Else return None."""
        node = self.bare(node)
        if node in self and node.target is operator.getitem and node.args[1] == 0:
            node = node.args[0]
        is_maximum = node in self and node.target in (aten.amax.default, aten.max.dim)
        return self.bare(node.args[0]) if is_maximum else None

    def mixing(self, node: Any) -> Mixing | None:
        """Describe a matmul that has one operand with a place, if it contracts the keys or the queries of that."""
        if node.target not in PLAIN_MATMULS or sum(operand in self for operand in node.args) != 1:
            return None
        is_second = node.args[1] in self
        weights, values = node.args[::-1] if is_second else node.args
        if self[weights].kind is not Kind.PAIRS:
            return None
        for order in [0, 1, 2], [0, 2, 1]:
            if self[weights].positions.with_rank(3).same_as(Positions.row_major(self._shape).permuted(order)):
                sums_queries = (order == [0, 1, 2]) == is_second
                return Mixing(node, weights, Matrix(values, is_second), sums_queries, is_second)
        return None

    def key_axis(self, place: Place) -> int | None:
        keys = (Digit(self._shape[2], 1),)
        return next((k for k, axis in enumerate(place.positions.axes) if same_digits(axis, keys)), None)

    def _place_of(self, node: Any) -> Place | None:
        if node.op != "call_function":
            return None
        if node.target is aten.cat.default:
            return self._after_cat(node)
        if not moves_elements(node) and is_elementwise(node):
            return self._after_elementwise(node)
        if not node.args or not isinstance(node.args[0], Node) or node.args[0] not in self:
            return None
        place = self[node.args[0]]
        if moves_elements(node):
            return self._after_view(node, place)
        if node.target is operator.getitem:
            return place
        if node.target in (aten.slice.Tensor, aten.slice_backward.default):
            return self._after_slice(node, place)
        if node.target in (aten.amax.default, aten.max.dim) or summed_axes(node) is not None:
            return self._after_reduction(node, place)
        return None

    def _after_view(self, node: Any, place: Place) -> Place | None:
        if node.target is aten.expand.default and place.kind is Kind.ROWS:
            return replace(place, positions=place.positions.with_rank(traced(node).dim()))
        if not tracing.known_equal(traced(node).numel(), traced(node.args[0]).numel()):
            return None
        if place.kind is Kind.WITH_SINK:
            before = Positions.row_major(traced(node.args[0]).shape)
            after = before.after(node)
            return place if after is not None and after.same_as(before) else None
        positions = place.positions.after(node)
        return None if positions is None else replace(place, positions=positions)

    def _after_elementwise(self, node: Node) -> Place | None:
        shape = traced(node).shape
        operands = [x for x in node.all_input_nodes if x in self]
        places = {x: replace(self[x], positions=self[x].positions.with_rank(len(shape))) for x in operands}
        leader = next((x for x in operands if self[x].kind is not Kind.ROWS), operands[0])
        result = rows = places[leader]
        if result.kind is not Kind.ROWS:
            if not tracing.known_equal(traced(leader).numel(), traced(node).numel()):
                return None
            if (axis := self.key_axis(result)) is not None:
                rows = Place(Kind.ROWS, result.positions.with_axis(axis, ()))
        for place in places.values():
            expected = rows if place.kind is Kind.ROWS else result
            if place.kind is not expected.kind or not place.positions.same_as(expected.positions):
                return None
        return result

    def _after_reduction(self, node: Node, place: Place) -> Place | None:
        given, axis = tracing.named_arguments(node), self.key_axis(place)
        axes = given.get("dim") if isinstance(given.get("dim"), list | tuple) else [given.get("dim")]
        if axis is None or list(axes or ()) not in ([axis], [axis - len(place.positions.axes)]):
            return None
        rows = place.positions.with_axis(axis, ())
        kept = [k for k in range(len(rows.axes)) if k != axis or given.get("keepdim")]
        return Place(Kind.ROWS, rows.permuted(kept))

    def _after_cat(self, node: Any) -> Place | None:
        parts, dim = node.args[0], tracing.named_arguments(node).get("dim", 0) % traced(node).dim()
        if len(parts) != 2 or parts[0] not in self or parts[1] in self or traced(parts[1]).dim() != traced(node).dim():
            return None
        place = self[parts[0]]
        is_sink = place.kind is Kind.PAIRS and dim == self.key_axis(place) and self._has_sink(node, dim)
        return replace(place, kind=Kind.WITH_SINK) if is_sink else None

    def _after_slice(self, node: Node, place: Place) -> Place | None:
        given, keys = tracing.named_arguments(node), self._shape[2]
        dim, start = given.get("dim", 0) % traced(node).dim(), given.get("start") or 0
        start = start.meta["val"] if isinstance(start, Node) else start
        if dim != self.key_axis(place) or given.get("step", 1) != 1:
            return None
        if node.target is aten.slice_backward.default:
            is_padded = place.kind is Kind.PAIRS and tracing.known_equal(start, 0) and self._has_sink(node, dim)
            return replace(place, kind=Kind.WITH_SINK) if is_padded else None
        columns = (start, traced(node).shape[dim])
        if place.kind is Kind.WITH_SINK and same_sizes(columns, (0, keys)):
            return replace(place, kind=Kind.PAIRS)
        if place.kind is Kind.WITH_SINK and (same_sizes(columns, (keys, 1)) or same_sizes(columns, (-1, 1))):
            return Place(Kind.ROWS, place.positions.with_axis(dim, ()))
        return None

    def _has_sink(self, node: Node, dim: int) -> bool:
        return tracing.known_equal(traced(node).shape[dim], self._shape[2] + 1)
