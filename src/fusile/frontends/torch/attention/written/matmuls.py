"""Describes the matmuls of written-out attention, in whichever orientation the user or autograd wrote them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusile.aten.graphs import traced
from fusile.frontends.torch.attention.nodes import is_cast, is_elementwise, is_tensor
from fusile.frontends.torch.attention.positions import PERMUTES, Positions, moves_elements, order_of
from fusile.torch_api import tracing

aten = torch.ops.aten

PLAIN_MATMULS = (aten.mm.default, aten.bmm.default)

_MOST_ANCESTORS = 128  # Searching no further keeps the pass linear in the size of the graph.


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices with one row for each query or key. `node` holds it, or else its transpose."""

    node: Node
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        *batch, rows, columns = traced(self.node).shape
        return (batch or [1])[0], *((columns, rows) if self.is_transposed else (rows, columns))

    @property
    def example(self) -> torch.Tensor:
        """A traced tensor with the shape of the matrix, and with the narrowest type that holds its values."""
        example = traced(self.node).to(traced((self.widening() or [self.node])[0]).dtype)
        return example.mT if self.is_transposed else example

    def widening(self) -> list[Node]:
        """If the matrix was cast from 16 bits, as in `k.float().mT`, return that source and the nodes from there on."""
        chain: list[Any] = [self.node]
        while moves_elements(chain[0]) and len(chain) < _MOST_ANCESTORS:
            chain.insert(0, chain[0].args[0])
        is_widened = is_cast(chain[0]) and traced(chain[0].args[0]).itemsize < traced(chain[0]).itemsize
        return [chain[0].args[0], *chain] if is_widened else []

    def is_same_as(self, other: "Matrix") -> bool:
        return self._origin() == other._origin()

    def _origin(self) -> tuple[Node, list[int]]:
        node: Any = self.node
        order = list(range(traced(node).dim()))
        if self.is_transposed:
            order[-2:] = order[-1], order[-2]
        while node.target in (*PERMUTES, aten.alias.default, aten.detach.default):
            if node.target in PERMUTES:
                order = [order_of(node)[axis] for axis in order]
            node = node.args[0]
        return node, order


@dataclass(frozen=True)
class Pairing:
    """A matmul that multiplies each row of `queries` by each row of `keys`. Its result may lie transposed."""

    node: Node
    is_transposed: bool

    @property
    def queries(self) -> Matrix:
        return self._operands()[self.is_transposed]

    @property
    def keys(self) -> Matrix:
        return self._operands()[not self.is_transposed]

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.queries.shape[:2], self.keys.shape[1]

    def positions(self) -> Positions:
        """Return where the result's elements are in the row-major order of (batch, query, key)."""
        order = [0, 2, 1] if self.is_transposed else [0, 1, 2]
        return Positions.row_major(self.shape).permuted(order[-traced(self.node).dim() :])

    def _operands(self) -> tuple[Matrix, Matrix]:
        node: Any = self.node
        return Matrix(node.args[-2], False), Matrix(node.args[-1], True)


@dataclass(frozen=True)
class Mixing:
    """A matmul that adds up the rows of `values`, with one weight for each pair of a query and a key."""

    node: Node
    weights: Node
    values: Matrix
    sums_queries: bool  # It does for the gradients of the keys and the values. Else it sums over the keys.
    is_transposed: bool


def pairings_before(start: Node) -> list[Pairing]:
    """Return the matmuls from which elementwise ops, views and added columns lead to `start`, both ways round."""
    pending, found = [start], {start: None}
    while pending and len(found) < _MOST_ANCESTORS:
        node = pending.pop()
        if node.target in (aten.cat.default, aten.slice_backward.default):
            operands = node.all_input_nodes[:1]
        elif is_elementwise(node) or moves_elements(node):
            tensors = filter(is_tensor, node.all_input_nodes)
            operands = [x for x in tensors if tracing.known_equal(traced(x).numel(), traced(node).numel())]
        else:
            continue
        pending += [x for x in operands if x not in found]
        found.update(dict.fromkeys(operands))
    matmuls = [node for node in found if node.target in (*PLAIN_MATMULS, aten.baddbmm.default)]
    return [Pairing(node, is_transposed) for node in matmuls for is_transposed in (False, True)]
