"""Proves that a part of a traced graph is attention, and its gradient.

The search starts at an `exp`. With E for those exponentials, T for their row sums, P for E / T, and F for whatever
else multiplies them, such as dropout, it must find:

    S   = elementwise ops on Q @ K^T         E   = exp(S - any row maxima of S)
    out = (P * F) @ V                        dP  = dO @ V^T
    dS  = P * (F * dP - rowsum(P * F * dP))

Two identities then remove every sum over the keys. `rowsum(P * F * dP)` is `rowsum(dO * out)`, whatever dO is. And
`rowsum(dS)` is zero, which is all that autograd sends back through a maximum that the user subtracted. Nothing else is
assumed of the backward graph. A hook or a `detach` either leaves these formulas intact, or they are not found.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusile.aten.graphs import fill_value, same_sizes, tensors_of
from fusile.aten.registry import RULES
from fusile.frontends.torch.attention.nodes import is_elementwise, is_size
from fusile.frontends.torch.attention.written.matmuls import PLAIN_MATMULS, Mixing, Pairing, pairings_before
from fusile.frontends.torch.attention.written.places import Kind, NotProven, Places
from fusile.frontends.torch.attention.written.products import ZEROED_ROWS, Product, Products, SideFactor, factor

aten = torch.ops.aten

_MOST_REMOVED = 256  # Following no more nodes than this keeps the pass linear in the size of the graph.


@dataclass(frozen=True)
class Gradient:
    pairing: Pairing  # This is dO @ V^T.
    of_scores: Node  # This is dS.
    results: list[Node]  # These must be replaced by dS, or by the sink's gradient if they have one element in a row.
    mixings: list[Mixing]  # These multiply what follows from dS, for the gradients of the queries and the keys.


@dataclass(frozen=True)
class Attention:
    places: Places
    pairing: Pairing
    scores: Node
    sinks: Node | None
    zeroes_hidden_rows: bool
    factors: Product  # It has only `SideFactor`s.
    output: Mixing
    other_mixings: list[Mixing]  # These have the same weights as `output`, as the gradient of the values has.
    gradient: Gradient | None


def recognize(pairing: Pairing, exponentials: Node) -> Attention:
    """Describe the attention that leads from `pairing` through `exponentials`, or raise `NotProven`."""
    proof = _Proof(Places([pairing]), exponentials)
    gradient_pairing = proof.find_gradient_pairing(pairing)
    gradient = None
    if gradient_pairing is not None:
        proof = _Proof(Places([pairing, gradient_pairing]), exponentials)
        gradient = proof.gradient(gradient_pairing, pairing)
    proof.check_users(gradient)
    zeroes_hidden_rows = ZEROED_ROWS in proof.softmax.powers
    output, *others = proof.mixings
    return Attention(
        proof.places, pairing, proof.scores, proof.sinks, zeroes_hidden_rows, proof.factors, output, others, gradient
    )


def _require(condition: object) -> None:
    if not condition:
        raise NotProven


class _Proof:
    """Finds the forward pass when it is made, and the backward pass on request."""

    def __init__(self, places: Places, exponentials: Any) -> None:
        _require(exponentials in places and places[exponentials].kind is not Kind.ROWS)
        _require(not any(t.dtype == torch.float64 or t.is_complex() for node in places for t in tensors_of(node)))
        self.places, self.exponentials = places, exponentials
        self.softmax_starts: list[Node] = [exponentials]  # All that follows from these must disappear.
        shifted = self._without_maxima(exponentials.args[0])
        self.products = Products(places, shifted, exponentials)
        self.scores, self.sinks = self._split_sinks(shifted)

        candidates = [mixing for node in places for user in node.users if (mixing := places.mixing(user))]
        weighted = [mixing for mixing in candidates if not mixing.sums_queries and self._is_weighted(mixing)]
        _require(weighted)
        output = min(weighted, key=lambda mixing: mixing.node)
        self.weights = self.products.of(output.weights)
        self.softmax, self.factors = self._split_weights()
        others = [x for x in candidates if x is not output and self.products.of(x.weights).equals(self.weights)]
        _require(all(output.node < other.node for other in others))
        self.mixings = [output, *others]

    def _without_maxima(self, scores: Any) -> Any:
        while (difference := self.places.bare(scores)).target is aten.sub.Tensor and not difference.kwargs:
            minuend, maximum = difference.args
            if self.places.row_maximum_of(maximum) is not self.places.bare(minuend):
                break
            maximum = self.places.bare(maximum)
            self.softmax_starts.append(maximum if maximum.target is aten.amax.default else maximum.args[0])
            scores = minuend
        return scores

    def _split_sinks(self, columns: Any) -> tuple[Node, Node | None]:
        if self.places[columns].kind is Kind.PAIRS:
            return columns, None
        cat = self.places.bare(columns)
        _require(cat.target is aten.cat.default)
        self.softmax_starts.append(cat)
        scores, sinks = cat.args[0]
        return scores, sinks

    def _is_weighted(self, mixing: Mixing) -> bool:
        return self.products.of(mixing.weights).power(self.exponentials) == 1

    def _split_weights(self) -> tuple[Product, Product]:
        """Split the weights of the values into the softmax and the other factors."""
        totals = [x for x in self.weights.powers if self._is_total(x)]
        _require(len(totals) == 1)
        softmax = factor(self.exponentials) * factor(totals[0]).inverse()
        if ZEROED_ROWS in self.weights.powers:
            softmax = softmax * factor(ZEROED_ROWS)
        factors = self.weights * softmax.inverse()
        for x, power in factors.powers.items():
            _require(isinstance(x, SideFactor) and self.places[x.entry].kind is Kind.PAIRS and abs(power) == 1)
        return softmax, factors

    def _is_total(self, x: Any) -> bool:
        return self.places.is_row_sum(x) and self.places.bare(x.args[0]) is self.exponentials

    def find_gradient_pairing(self, forward: Pairing) -> Pairing | None:
        """Return dO @ V^T, which is looked for among the matmuls that lead to a row sum."""
        sums: list[Any] = [node for node in self.places if self.places.is_row_sum(node) and not self._is_total(node)]
        for pairing in (pairing for node in sums for pairing in pairings_before(node.args[0])):
            is_new = pairing.node is not forward.node and pairing.node.target in PLAIN_MATMULS
            if is_new and pairing.keys.is_same_as(self.mixings[0].values) and same_sizes(pairing.shape, forward.shape):
                return pairing
        return None

    def gradient(self, pairing: Pairing, forward: Pairing) -> Gradient:
        places = self.places
        of_scores = next((node for node in places if self._is_gradient_of_scores(node, pairing.node)), None)
        if of_scores is None or of_scores < self.mixings[0].node:
            raise NotProven
        self.softmax_starts.append(pairing.node)

        equal, sums, following = {of_scores}, [], {of_scores}
        for node in places:
            if not following.isdisjoint(node.all_input_nodes):
                following.add(node)
            if places.is_transparent(node) and node.args[0] in equal:
                equal.add(node)
            elif self._adds_zero(node, equal):
                equal.add(node)
                sums.append(node)
        if self.sinks is None:
            results = [of_scores, *sums]
        else:
            slices = [node for node in places if node.target is aten.slice.Tensor and node not in equal]
            results = [node for node in slices if node.args[0] in equal]
        users = [user for node in places if node in following for user in node.users]
        mixings = [mixing for user in users if (mixing := places.mixing(user))]
        mixings = [x for x in mixings if x.values.is_same_as(forward.queries if x.sums_queries else forward.keys)]
        _require(mixings)  # Otherwise no kernel of attention's would compute dS.
        return Gradient(pairing, of_scores, results, mixings)

    def _is_gradient_of_scores(self, node: Node, pairing: Node) -> bool:
        """Return whether the node is P * (F * dP - rowsum(P * F * dP)), with T on either side of any bracket.

        Autograd writes that of a softmax as it stands, and that of `e / e.sum()` as
        E * (F * dP / T + rowsum(-F * dP * E / T / T)).
        """
        if node.target is not aten.mul.Tensor or self.places[node].kind is not self.places[self.exponentials].kind:
            return False
        whole = self.products.of(node)
        brackets: list[Any] = [x for x in whole.powers if x not in self.softmax.powers]
        if len(brackets) != 1 or whole.power(brackets[0]) != 1 or whole.power(self.exponentials) != 1:
            return False
        bracket, outer = brackets[0], whole.without(brackets[0])
        if not isinstance(bracket, Node) or bracket.target not in (aten.add.Tensor, aten.sub.Tensor) or bracket.kwargs:
            return False
        if not all(x in self.places for x in bracket.args):
            return False
        first, second = (self.products.of(x) for x in bracket.args if isinstance(x, Node))
        terms = first, second * Product(-1.0 if bracket.target is aten.sub.Tensor else 1.0)
        direct = self.weights * factor(pairing)
        return outer.power(ZEROED_ROWS) == self.softmax.power(ZEROED_ROWS) and any(
            (outer * one).equals(direct) and self._is_correction(other, outer, direct)
            for one, other in (terms, terms[::-1])
        )

    def _is_correction(self, term: Product, outer: Product, direct: Product) -> bool:
        """Return whether `outer * term` is -P * rowsum(direct). Only what is constant along a row may cross the sum."""
        sums: list[Any] = [x for x in term.powers if not self._is_total(x)]
        if len(sums) != 1 or term.power(sums[0]) != 1 or not self.places.is_row_sum(sums[0]):
            return False
        expanded = outer * term.without(sums[0]) * self.products.of(sums[0].args[0])
        return expanded.equals(Product(-1.0) * self.softmax * direct)

    def _adds_zero(self, node: Any, gradients: set[Node]) -> bool:
        if node.target is not aten.add.Tensor or node.kwargs:
            return False
        return any(x in gradients and self._is_zero(y, gradients) for x, y in (node.args, node.args[::-1]))

    def _is_zero(self, node: Any, gradients: set[Node]) -> bool:
        """Return whether the node is a multiple of rowsum(dS), as the gradients of `amax` and of `max` are."""
        node = self.places.bare(node)
        if node not in self.places:
            return False
        if self.places.is_row_sum(node):
            summed = node.args[0]
            return summed in gradients or (summed.target is aten.neg.default and summed.args[0] in gradients)
        if node.target is aten.where.self:
            return self._is_zero(node.args[1], gradients) and fill_value(node.args[2]) == 0
        is_multiple = node.target in (aten.mul.Tensor, aten.div.Tensor, aten.neg.default)
        return is_multiple and self._is_zero(node.args[0], gradients)

    def check_users(self, gradient: Gradient | None) -> None:
        """Require that only what follows from dS is used outside of attention, and that a kernel can compute it all."""
        results = gradient.results if gradient else []
        removed = self._removed({*results, *(mixing.node for mixing in self.mixings)})
        factors = [x.value for x in self.factors.powers if isinstance(x, SideFactor)]
        _require(removed.isdisjoint([*factors, *(mixing.values.node for mixing in self.mixings), self.sinks]))
        following = set(results)
        for node, place in self.places.items():
            if node in removed or node in results:
                continue
            if not following.isdisjoint(node.all_input_nodes):
                following.add(node)
                continue
            _require(place.kind is Kind.PAIRS and (not is_elementwise(node) or str(node.target) in RULES))
            for user in node.users:
                _require(user in self.places or user in removed or is_size(user) or fill_value(user) is not None)

    def _removed(self, replaced: set[Node]) -> set[Node]:
        """Return the nodes of the softmax and its gradient. Each path from them must end in a node that is replaced."""
        found, pending = set(self.softmax_starts), list(self.softmax_starts)
        while pending:
            node = pending.pop()
            _require(node.users and len(found) < _MOST_REMOVED)  # A node without users is the output, or has an effect.
            users = [user for user in node.users if user not in found and user not in replaced and not is_size(user)]
            found.update(users)
            pending += users
        return found
