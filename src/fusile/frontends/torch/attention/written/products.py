"""Reads nodes as products, so that `e / t * keep` and `(keep * e) * t.reciprocal()` are seen to be the same."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusile.aten.graphs import traced
from fusile.frontends.torch.attention.nodes import FLOATS
from fusile.frontends.torch.attention.written.places import Kind, Places

aten = torch.ops.aten

_MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar, aten.native_dropout_backward.default)
_DIVIDES = (aten.div.Tensor, aten.div.Scalar)

# This factor stands for the step of `_safe_softmax` that sets a row to zero if all its scores are minus infinity.
ZEROED_ROWS = "zeroed rows"


@dataclass(frozen=True)
class SideFactor:
    """A factor that does not depend on the scores, such as dropout's mask. It is broadcast to the node `entry`."""

    value: Node
    entry: Node


@dataclass(frozen=True)
class Product:
    coefficient: float = 1.0
    powers: Mapping[Hashable, int] = field(default_factory=dict)

    def __mul__(self, other: "Product") -> "Product":
        powers = {x: self.power(x) + other.power(x) for x in (*self.powers, *other.powers)}
        return Product(self.coefficient * other.coefficient, {x: n for x, n in powers.items() if n})

    def inverse(self) -> "Product":
        return Product(1 / self.coefficient if self.coefficient else math.nan, {x: -n for x, n in self.powers.items()})

    def power(self, factor: Hashable) -> int:
        return self.powers.get(factor, 0)

    def without(self, *factors: Hashable) -> "Product":
        return Product(self.coefficient, {x: n for x, n in self.powers.items() if x not in factors})

    def equals(self, other: "Product") -> bool:
        """Compare with another product. Dropout's scale may have been rounded to fp32 in one of the two passes."""
        return self.powers == other.powers and math.isclose(self.coefficient, other.coefficient, rel_tol=2**-22)


def factor(x: Hashable) -> Product:
    return Product(1.0, {x: 1})


class Products:
    """Writes the nodes of one attention as products of its exponentials, its row sums and whatever else they have."""

    def __init__(self, places: Places, scores: Node, exponentials: Node) -> None:
        self._places, self._scores, self._exponentials = places, scores, exponentials
        self._known: dict[Node, Product] = {}
        self._side_factors: list[SideFactor] = []

    def of(self, node: Node) -> Product:
        if node not in self._known:
            self._known[node] = self._expand(node)
        return self._known[node]

    def _expand(self, node: Any) -> Product:
        drops_sink = node.target is aten.slice.Tensor and self._places[node].kind is Kind.PAIRS
        if self._places.is_transparent(node) or drops_sink:
            return self.of(node.args[0])
        if node.target is aten.slice_backward.default and not self.of(node.args[0]).power(self._exponentials):
            return self.of(node.args[0])  # A gradient is zero in the sink's column, where the exponentials are not.
        if node.target is aten.copy.default and node.args[1] in self._places and traced(node).dtype in FLOATS:
            return self.of(node.args[1])  # Autograd copies the gradient of an op that was applied in place.
        if node.target in _MULTIPLIES:
            return math.prod((self._operand(x, node) for x in node.args), start=Product())
        if node.target in _DIVIDES:
            return self._operand(node.args[0], node) * self._operand(node.args[1], node).inverse()
        if node.target is aten.reciprocal.default:
            return self.of(node.args[0]).inverse()
        if node.target is aten.neg.default:
            return self.of(node.args[0]) * Product(-1.0)
        if self._zeroes_hidden_rows(node):
            return self.of(node.args[0]) * factor(ZEROED_ROWS)
        return factor(node)

    def _operand(self, x: Any, user: Node) -> Product:
        if not isinstance(x, Node):
            return Product(x) if isinstance(x, int | float) else factor(user)
        if x in self._places:
            return self.of(x)
        place = self._places[user]
        for known in self._side_factors:
            entry = self._places[known.entry]
            if known.value is x and entry.kind is place.kind and entry.positions.same_as(place.positions):
                return factor(known)
        self._side_factors.append(SideFactor(x, user))
        return factor(self._side_factors[-1])

    def _zeroes_hidden_rows(self, node: Any) -> bool:
        """Return whether the node is `softmax.masked_fill(scores.amax(-1, keepdim=True) == -inf, 0)`."""
        if node.target is not aten.masked_fill.Scalar or node.args[2] != 0 or node.args[0] not in self._places:
            return False
        test = node.args[1]
        is_test = test in self._places and test.target is aten.eq.Scalar and test.args[1] == -math.inf
        if not is_test or self._places.row_maximum_of(test.args[0]) is not self._places.bare(self._scores):
            return False
        return sorted(self.of(node.args[0]).powers.values()) == [-1, 1]  # A division that came later would give NaN.
