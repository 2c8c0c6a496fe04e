"""Replaces the matmuls and the softmax of written-out attention, in both passes, by attention's four ops.

The elementwise nodes that compute the scores, and those that compute their gradient, stay where they are.
"""

import contextlib
import operator
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import calls_of, same_sizes, traced
from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.frontends.attention_choice import MAX_HEAD_SIZE, Form, why_not_generated
from fusile.frontends.torch.attention.copies import is_returned, positions_in_source
from fusile.frontends.torch.attention.editing import Editor
from fusile.frontends.torch.attention.nodes import is_size, is_tensor
from fusile.frontends.torch.attention.positions import Positions, exact_quotient, moves_elements
from fusile.frontends.torch.attention.written.matmuls import Matrix, Mixing, Pairing, pairings_before
from fusile.frontends.torch.attention.written.places import Kind, NotProven
from fusile.frontends.torch.attention.written.products import Product, SideFactor
from fusile.frontends.torch.attention.written.recognition import Attention, Gradient, recognize
from fusile.options import Options
from fusile.torch_api import partitioning, tracing
from fusile.torch_api.size_nodes import SizeNodes, divided

aten = torch.ops.aten

_ROW_MAJOR = [0, 1, 2, 3]  # `copies.py` chooses the order of each result later.

# A single matrix of scores with more rows than this for each key is a classifier or a router. The gradient of its
# keys would be left to very few blocks.
_MOST_QUERIES_PER_KEY = 64

# With fewer keys the scores take no room, and eager's gradient is the more accurate: it sums dP * P over the keys,
# where FlashAttention's sums dO times the rounded result over the head.
LEAST_KEYS_TO_TRAIN = 8

# The rows of a matmul may be the queries of several heads that share their keys. They are told apart if each head has
# at least this many, since a tile of queries belongs to one head.
_LEAST_QUERIES_PER_HEAD = 16


def rewrite_written_attention(graph: Graph, options: Options) -> None:
    sizes, has_changed = SizeNodes(graph), False
    for exponentials in sorted(calls_of(graph, aten.exp.default)):
        if (attention := _find(exponentials, sizes, options)) is not None:
            _Rewriter(attention, sizes).rewrite()
            has_changed = True
    if has_changed:
        graph.eliminate_dead_code()


def _find(exponentials: Node, sizes: SizeNodes, options: Options) -> Attention | None:
    for pairing in pairings_before(exponentials):
        if _is_worth_a_look(pairing, sizes):
            with contextlib.suppress(NotProven):
                attention = recognize(pairing, exponentials)
                if _is_generated(attention, sizes, options):
                    return attention
    return None


def _is_worth_a_look(pairing: Pairing, sizes: SizeNodes) -> bool:
    """Rule out most matmuls that lead to an `exp`, before their users are followed."""
    shape = (*pairing.shape, pairing.keys.shape[2])
    widenings = [matrix.widening() for matrix in (pairing.queries, pairing.keys)]
    if traced(pairing.node).itemsize != 2 and not all(widenings):
        return False
    shapes = [shape, *(traced(node).shape for chain in widenings for node in chain)]
    if not all(sizes.can_write(size) for shape in shapes for size in shape):
        return False
    batch, queries, keys, head_size = map(tracing.example_size, shape)
    is_router = batch == 1 and queries > _MOST_QUERIES_PER_KEY * keys
    return batch * queries > 0 and keys > 1 and 0 < head_size <= MAX_HEAD_SIZE and not is_router


def _is_generated(attention: Attention, sizes: SizeNodes, options: Options) -> bool:
    # Values that were cast to fp32 ask for weights in fp32, so only the queries and the keys may have been widened.
    values = [mixing.values.example for mixing in (attention.output, *attention.other_mixings)]
    if traced(attention.output.node).itemsize != 2:
        return False
    tensors = [*values, *(traced(node) for node in attention.places if is_tensor(node))]
    q, k = attention.pairing.queries.example, attention.pairing.keys.example
    if not all(t.device == q.device and all(map(sizes.can_write, t.shape)) for t in tensors):
        return False
    trains = bool(attention.gradient or attention.other_mixings)
    if trains and tracing.example_size(k.shape[-2]) < LEAST_KEYS_TO_TRAIN:
        return False
    return all(
        tracing.example_size(v.numel()) and not why_not_generated(q, k, v, Form.WRITTEN_OUT, options, trains)
        for v in values
    )


class _Rewriter:
    def __init__(self, attention: Attention, sizes: SizeNodes) -> None:
        self._attention, self._places, self._sizes = attention, attention.places, sizes
        batch, rows, keys = attention.pairing.shape
        self._groups, queries = self._key_heads(), self._queries_per_head()
        self._shape = [divided(batch, self._groups), self._groups * divided(rows, queries), queries, keys]

    def rewrite(self) -> None:
        attention, gradient = self._attention, self._attention.gradient
        for query in [user for node in self._places for user in node.users if is_size(user)]:
            self._editor(query).replace_size(query)
        self._attend()
        for mixing in attention.other_mixings:
            editor = self._editor(mixing.node)
            weights = self._weights
            if self._factors is not None:
                weights = editor.call(aten.mul.Tensor, weights, self._factors)
            self._mix(editor, mixing, weights)
        if gradient is not None:
            for mixing in gradient.mixings:
                editor = self._editor(mixing.node)
                self._mix(editor, mixing, self._as_pairs(editor, mixing.weights))
            self._differentiate_softmax(gradient)
        # This comes last, so that it also reaches the new nodes that read the old matmul or its views.
        self._replace_scores()

    # The shape [B, H, M, N]. Any split of the matmul's batch and rows is right, but the user's own needs no copies.

    def _key_heads(self) -> int:
        batch, rows, keys = self._attention.pairing.shape
        digits = self._places[self._attention.scores].positions.digits
        ours = next((digit.size for digit in digits if tracing.known_equal(digit.step, rows * keys)), batch)
        rest = exact_quotient(batch, ours)
        if rest is not None and any(same_sizes(digit, (rest, ours * rows * keys)) for digit in digits):
            return ours
        queries = positions_in_source(self._sizes, self._attention.pairing.queries.node)
        return queries.axes[0][-1].size if queries and len(queries.axes) == 3 and queries.axes[0] else batch

    def _queries_per_head(self) -> int:
        _, rows, keys = self._attention.pairing.shape
        for size, step in self._places[self._attention.scores].positions.digits:
            is_long = tracing.example_size(size) >= _LEAST_QUERIES_PER_HEAD
            if is_long and tracing.known_equal(step, keys) and exact_quotient(rows, size) is not None:
                return size
        return rows

    # The forward pass

    def _replace_scores(self) -> None:
        pairing = self._attention.pairing
        node: Any = pairing.node
        editor = self._editor(node)
        scores = self._pair(editor, pairing, traced(node).dtype)
        if node.target is aten.baddbmm.default:
            alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
            result = editor.arrange(scores, pairing.positions(), traced(node).shape)
            result = result if alpha == 1 else editor.call(aten.mul.Tensor, result, alpha)
            if beta != 0:  # The bias is then ignored, even if it is NaN.
                bias = node.args[0] if beta == 1 else editor.call(aten.mul.Tensor, node.args[0], beta)
                result = editor.call(aten.add.Tensor, result, bias)
            editor.replace(node, result)
        else:
            self._replace_with_views(node, scores)

    def _attend(self) -> None:
        attention, output = self._attention, self._attention.output
        editor = self._editor(output.node)
        self._scores = self._as_pairs(editor, attention.scores)
        self._factors = self._multiply_factors(editor)
        self._sinks = None
        if attention.sinks is not None:
            rows = self._in_rows(self._places[attention.scores].positions)
            self._sinks = editor.restore(attention.sinks, rows, self._shape[:3])
        values = self._matrix(editor, output.values, for_keys=True)
        arguments = self._scores, values, self._factors, self._sinks, attention.zeroes_hidden_rows, _ROW_MAJOR
        attend = editor.call(ATTEND, *arguments)
        self._out, self._peak, self._log_total = (editor.call(operator.getitem, attend, k) for k in range(3))
        for node in attend, *attend.users:
            partitioning.treat_like(node, output.node)  # A checkpoint that saves matmuls then saves attention.
        # The backward pass reads the result, which the caller is free to overwrite in eager.
        is_exposed = attention.gradient is not None and is_returned(output.node)
        self._replace_mixing(editor, output, editor.copy(self._out) if is_exposed else self._out)

    def _multiply_factors(self, editor: Editor) -> Node | None:
        factors = self._attention.factors
        if factors.equals(Product()):
            return None
        result = editor.scalar(factors.coefficient, traced(self._scores))
        for x, power in factors.powers.items():
            assert isinstance(x, SideFactor)
            value = editor.cast(x.value, torch.float32) if is_tensor(x.value) else x.value
            if is_tensor(value) and traced(value).dim():
                value = editor.expand(value, traced(x.entry).shape)
                value = editor.restore(value, self._places[x.entry].positions, self._shape)
            result = editor.call(aten.mul.Tensor if power == 1 else aten.div.Tensor, result, value)
        return editor.expand(result, self._shape)

    # The backward pass

    @cached_property
    def _weights(self) -> Node:
        gradient = self._attention.gradient
        users = [mixing.node for mixing in self._attention.other_mixings] + ([gradient.of_scores] if gradient else [])
        return self._editor(min(users)).call(WEIGHTS, self._scores, self._peak, self._log_total)

    def _differentiate_softmax(self, gradient: Gradient) -> None:
        editor = self._editor(gradient.of_scores)
        of_out = self._matrix(editor, gradient.pairing.queries, for_keys=False)
        terms = editor.call(aten.mul.Tensor, editor.cast(of_out, torch.float32), editor.cast(self._out, torch.float32))
        delta = editor.call(aten.sum.dim_IntList, terms, [3])
        values = self._matrix(editor, self._attention.output.values, for_keys=True)
        of_weights = editor.call(SCORES, of_out, values, torch.float32)
        if self._factors is not None:
            of_weights = editor.call(aten.mul.Tensor, of_weights, self._factors)
        centered = editor.call(aten.sub.Tensor, of_weights, editor.call(aten.unsqueeze.default, delta, 3))
        of_scores = editor.call(aten.mul.Tensor, self._weights, centered)
        for node in gradient.results:
            editor, place, like = self._editor(node), self._places[node], traced(node)
            if place.kind is Kind.PAIRS:
                self._replace_with_views(node, editor.cast(of_scores, like.dtype))
            else:
                of_sinks = editor.cast(self._differentiate_sinks(editor, delta), like.dtype)
                editor.replace(node, editor.arrange(of_sinks, self._in_rows(place.positions), like.shape))

    def _differentiate_sinks(self, editor: Editor, delta: Node) -> Node:
        """A sink has a weight like any key, but no value. So its gradient is that weight times (0 - delta)."""
        assert self._sinks is not None
        shifted = editor.call(aten.sub.Tensor, editor.cast(self._sinks, torch.float32), self._peak)
        weights = editor.call(aten.exp.default, editor.call(aten.sub.Tensor, shifted, self._log_total))
        return editor.call(aten.mul.Tensor, weights, editor.call(aten.neg.default, delta))

    # Between the user's shapes and those of the four ops

    def _pair(self, editor: Editor, pairing: Pairing, dtype: torch.dtype) -> Node:
        queries = self._matrix(editor, pairing.queries, for_keys=False)
        return editor.call(SCORES, queries, self._matrix(editor, pairing.keys, for_keys=True), dtype)

    def _mix(self, editor: Editor, mixing: Mixing, weights: Node) -> None:
        values = self._matrix(editor, mixing.values, for_keys=not mixing.sums_queries)
        heads = self._groups if mixing.sums_queries else None
        self._replace_mixing(editor, mixing, editor.call(MIX, weights, values, heads, _ROW_MAJOR))

    def _replace_mixing(self, editor: Editor, mixing: Mixing, result: Node) -> None:
        shape = list(traced(mixing.node).shape)
        if mixing.is_transposed:
            result = editor.transpose(editor.reshape(result, [*shape[:-2], shape[-1], shape[-2]]))
        editor.replace(mixing.node, editor.cast(editor.reshape(result, shape), traced(mixing.node).dtype))

    def _matrix(self, editor: Editor, matrix: Matrix, for_keys: bool) -> Node:
        """Return a matmul's operand as [B, G, N, D] if it has a row for each key, and else as [B, H, M, D]."""
        batch, heads, queries, keys = self._shape
        node = matrix.node
        if chain := matrix.widening():
            node, _, *views = chain
            for view in views:
                node = editor.move_like(node, view)
        rows = editor.transpose(node) if matrix.is_transposed else node
        return editor.reshape(rows, [batch, *((self._groups, keys) if for_keys else (heads, queries)), matrix.shape[2]])

    def _as_pairs(self, editor: Editor, node: Any) -> Node:
        """Return a node that has a place as [B, H, M, N], without the views that led to it."""
        while moves_elements(node) and node.args[0] in self._places:
            node = node.args[0]
        return editor.restore(node, self._places[node].positions, self._shape)

    def _replace_with_views(self, old: Node, new: Node) -> None:
        """Replace `old`, and each view of it, by the most direct view of `new`, which is [B, H, M, N]."""
        for view in [user for user in old.users if user in self._places and moves_elements(user)]:
            self._replace_with_views(view, new)
        if any(user not in self._places or not moves_elements(user) for user in old.users):
            editor = Editor(self._sizes, old.next, old)
            editor.replace(old, editor.arrange(new, self._places[old].positions, traced(old).shape))

    def _in_rows(self, positions: Positions) -> Positions:
        """Turn positions in (batch, query, key) into those of the rows in (batch, query). The keys are one digit."""
        keys = self._shape[3]
        digits = [digit for digit in positions.digits if not tracing.known_equal(digit.step, 1)]
        return Positions.strided([digit.size for digit in digits], [divided(digit.step, keys) for digit in digits])

    def _editor(self, before: Node) -> Editor:
        return Editor(self._sizes, before)
