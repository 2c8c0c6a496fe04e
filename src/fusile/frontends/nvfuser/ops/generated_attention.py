"""Writes a definition's attention and its gradient in the ops of `compose/attention.py`, where they are generated."""

import math
from dataclasses import dataclass

import torch

from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.errors import DefinitionError
from fusile.frontends.attention_choice import Form, why_not_generated
from fusile.frontends.nvfuser.translate.context import OpContext, Value
from fusile.ir.builder import constant
from fusile.ir.combiners import SUM
from fusile.ir.expr import Expr, const, less, product
from fusile.ir.ops import Constant, Shape, Tensor, dense_strides

F32 = torch.float32


def is_generated(ctx: OpContext, query: Value, key: Value, value: Value, form: Form, dropout: float) -> bool:
    """Return whether to generate this attention.

    Dropout stays the library's, since `sdpfa_bwd` may be in another definition, and must replay the library's numbers.
    """
    if ctx.options is None or dropout:
        return False
    q, k, v = ([ctx.extents.value(n) or 0 for n in x.shape] for x in (query, key, value))
    if q[:-3] != k[:-3] or k[:-1] != v[:-1] or not k[-3] or q[-3] % k[-3]:
        return False
    element = torch.empty((), dtype=query.dtype, device=ctx.b.device)
    examples = element.expand(q), element.expand(k), element.expand(v)
    return why_not_generated(*examples, form, ctx.options, trains=True) is None


@dataclass
class GeneratedAttention:
    """Builds one op of a definition. All tensors in between have the four axes [B, H, L, D]."""

    ctx: OpContext
    query: Value
    key: Value
    value: Value
    is_causal: bool
    scale: float | None

    def __post_init__(self) -> None:
        batch, (heads, queries, size) = self.query.shape[:-3], self.query.shape[-3:]
        groups, keys, value_size = self.key.shape[-3], self.key.shape[-2], self.value.shape[-1]
        heads, groups, size, value_size = map(self._static, (heads, groups, size, value_size))
        self.q = self._flat(self.query, (*batch, heads, queries, size))
        self.k = self._flat(self.key, (*batch, groups, keys, size))
        self.v = self._flat(self.value, (*batch, groups, keys, value_size))
        self.rows: Shape = (*batch, heads, queries)
        self.factor = _number(size.lo**-0.5 if self.scale is None else self.scale)

    def forward(self, extras: list[Value]) -> tuple[Value, Value]:
        """Return the result and each row's logsumexp. `extras` are the bias and the mask, if there are any."""
        ctx, b = self.ctx, self.ctx.b
        s = self._scores(extras)
        like_q = self._like(self.q, self.v.shape[3])
        results = like_q, b.tensor(s.shape[:3], F32), b.tensor(s.shape[:3], F32)
        ctx.call(ATTEND, (s, self.v, None, None, True, _order(self.q)), results)
        out, peak, log_total = results
        logsumexp = b.apply("add", peak, log_total)  # This is plus infinity for a hidden row, as flash attention's is.
        if extras:
            logsumexp = b.apply("where", b.apply("eq", log_total, _number(math.inf)), _number(-math.inf), logsumexp)
        shape = self.query.shape[:-1]
        return self._unflat(out, (*shape, self.value.shape[-1])), self._unflat(logsumexp, shape)

    def backward(self, grad_output: Value, output: Value, logsumexp: Value) -> tuple[Value, ...]:
        """Return the gradients of the query, the key and the value."""
        ctx, b = self.ctx, self.ctx.b
        grad, out = (self._flat(x, (*self.rows, self.v.shape[3])) for x in (grad_output, output))
        given = b.cast(self._flat(logsumexp, self.rows), F32)
        # The weights of a fully masked row are zeros if its logsumexp is plus infinity.
        log_total = b.apply("where", b.apply("eq", given, _number(-math.inf)), _number(math.inf), given)
        s = self._scores([])
        weights = ctx.call(WEIGHTS, (s, b.full(given.shape, 0, F32), log_total), b.tensor(s.shape, F32)).t
        (delta,) = b.reduce(SUM, [b.apply("mul", b.cast(grad, F32), b.cast(out, F32))], [3])
        differences = b.apply("sub", self._products(grad, self.v), b.unsqueeze(delta, [3]))
        grad_products = b.apply("mul", b.apply("mul", weights, differences), self.factor)
        groups = self.k.shape[1].value
        gradients = (
            self._mix(grad_products, self.k, None, self.q),
            self._mix(grad_products, self.q, groups, self.k),
            self._mix(weights, grad, groups, self.v),
        )
        operands = self.query, self.key, self.value
        return tuple(self._unflat(gradient, x.shape) for gradient, x in zip(gradients, operands, strict=True))

    def _scores(self, extras: list[Value]) -> Tensor:
        b = self.ctx.b
        s = b.apply("mul", self._products(self.q, self.k), self.factor)
        flat, full = s.shape, (*self.rows, s.shape[3])
        for extra in extras:
            self.ctx.broadcast(full, extra.shape)
            s, side = self._reshaped(s, full), self.ctx.fit(extra.t, full)
            is_mask = side.dtype == torch.bool
            s = b.apply("where", side, s, _number(-math.inf)) if is_mask else b.apply("add", s, b.cast(side, F32))
        s = self._reshaped(s, flat)
        if self.is_causal:
            # With unequal lengths, flash attention lines the last query up with the last key. With a bias or a mask,
            # the first query lines up with the first key, as in `scaled_dot_product_attention`.
            shift = const(0) if extras else flat[3] - flat[2]
            is_seen = b.iota(flat[2:], lambda i, j: less(j, i + shift + 1), torch.bool)
            s = b.apply("where", is_seen, s, _number(-math.inf))
        return s

    def _products(self, rows: Tensor, columns: Tensor) -> Tensor:
        result = self.ctx.b.tensor((*rows.shape[:3], columns.shape[2]), F32)
        self.ctx.call(SCORES, (rows, columns, F32), result)
        return result

    def _mix(self, weights: Tensor, values: Tensor, heads: int | None, like: Tensor) -> Tensor:
        result = self._like(like, like.shape[3])
        self.ctx.call(MIX, (weights, values, heads, _order(like)), result)
        return result

    def _like(self, x: Tensor, head_size: Expr) -> Tensor:
        shape = (*x.shape[:3], head_size)
        return self.ctx.b.tensor(shape, x.dtype, dense_strides(shape, _order(x)))

    def _static(self, size: Expr) -> Expr:
        """Return a size as a constant. A kernel is built for one number of heads and one size of a head."""
        fixed = const(self.ctx.extents.value(size) or 0)
        self.ctx.extents.match(size, fixed, "a head")
        return fixed

    def _flat(self, x: Value, shape: Shape) -> Tensor:
        """Return `x`, which must have this shape, with all the axes of its batch merged."""
        ctx, batch_axes = self.ctx, self.query.rank - 3
        if x.rank != len(shape):
            raise DefinitionError(f"expected a tensor of {len(shape)} axes, but got one of {x.rank}")
        for axis, (n, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            ctx.extents.match(n, wanted, f"axis {axis}")
        return self._viewed(ctx.whole(x, in_memory=True), (product(shape[:batch_axes]), *shape[batch_axes:]))

    def _unflat(self, t: Tensor, shape: Shape) -> Value:
        return Value.of(self._viewed(t, shape))

    def _viewed(self, t: Tensor, shape: Shape) -> Tensor:
        """Return `t` in a shape that differs in the axes of the batch, or in the names of equal sizes."""
        if t.shape == shape:
            return t
        return self.ctx.as_view(self.ctx.fit(t, shape) if len(shape) == len(t.shape) else self.ctx.b.reshape(t, shape))

    def _reshaped(self, t: Tensor, shape: Shape) -> Tensor:
        return t if t.shape == shape else self.ctx.b.reshape(t, shape)


def _order(x: Tensor) -> list[int]:
    return [*(axis for axis in x.slowest_first() if axis != 3), 3]


def _number(value: float) -> Constant:
    return constant(value, F32)
