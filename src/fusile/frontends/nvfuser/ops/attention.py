"""Defines attention and its gradient, which run as calls of PyTorch's flash attention unless they are generated."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusile.errors import DefinitionError
from fusile.frontends.attention_choice import Form
from fusile.frontends.nvfuser.ops.generated_attention import GeneratedAttention, is_generated
from fusile.frontends.nvfuser.ops.library import as_typed, letters
from fusile.frontends.nvfuser.translate.context import OpContext, Value, op
from fusile.ir.expr import const
from fusile.ir.ops import Shape, Tensor, dense_strides
from fusile.torch_api.attention import flash, flash_backward


def _like(ctx: OpContext, x: Value, shape: Shape) -> Tensor:
    """Return a new result tensor with the axis order of `x`, which is how flash attention lays out its results."""
    order = [axis for axis in x.t.slowest_first() if axis != x.rank - 1]
    return ctx.b.tensor(shape, x.dtype, dense_strides(shape, [*order, x.rank - 1]))


def _check_heads(ctx: OpContext, query: Value, key: Value, value: Value) -> None:
    if query.rank < 4 or len({(x.rank, x.dtype) for x in (query, key, value)}) > 1:
        raise DefinitionError("the query, the key and the value must have one dtype, and one rank of four or more")
    ctx.extents.match(query.shape[-1], key.shape[-1], "the last axis of the query and the key")
    ctx.extents.match(key.shape[-2], value.shape[-2], "the length of the key and the value")


@op("sdpfa_fwd")
def _attention(
    ctx: OpContext,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    dropout_p: object = None,
    is_causal: object = None,
    scale: object = None,
) -> Any:
    """Return the result, each row's logsumexp, and the seed and the offset of dropout's generator."""
    _check_heads(ctx, query, key, value)
    settings = ctx.on_host(dropout_p, 0.0), bool(ctx.on_host(is_causal)), ctx.on_host(scale)
    extras = [x for x in (bias, mask) if x]
    if is_generated(ctx, query, key, value, Form.of_sdpa(bias or mask, *settings[:2]), settings[0]):
        unused_state = (Value.of(ctx.b.full(shape, 0, torch.uint64)) for shape in ((const(2),), ()))
        return *GeneratedAttention(ctx, query, key, value, *settings[1:]).forward(extras), *unused_state
    state = ctx.b.tensor((const(2),), torch.uint64), ctx.b.tensor((), torch.uint64)
    results = (
        _like(ctx, query, (*query.shape[:-1], value.shape[-1])),
        ctx.b.tensor(query.shape[:-1], torch.float32),
        *state,
    )
    values = ctx.call(partial(as_typed, _attend), (query, key, value, bias, mask, *settings), results)
    heads = _heads(ctx, query, key, value, settings[0])
    matrices = [f"{heads}.." for x in (query, key, value, bias, mask) if x]
    ctx.label(*matrices, f"{heads}..", f"{heads}.", ".", "")
    return values


@op("sdpfa_bwd")
def _attention_backward(
    ctx: OpContext,
    grad_output: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    logsumexp: Value,
    dropout_p: object,
    is_causal: object,
    philox_seed: Value,
    philox_offset: Value,
    scale: object,
) -> Any:
    _check_heads(ctx, query, key, value)
    settings = ctx.on_host(dropout_p, 0.0), bool(ctx.on_host(is_causal)), philox_seed, philox_offset, ctx.on_host(scale)
    if is_generated(ctx, query, key, value, Form.of_sdpa(None, *settings[:2]), settings[0]):
        attention = GeneratedAttention(ctx, query, key, value, settings[1], settings[-1])
        return attention.backward(grad_output, output, logsumexp)
    operands = [grad_output, query, key, value, output, logsumexp]
    values = ctx.call(
        _attend_backward, (operands, *settings), tuple(_like(ctx, x, x.shape) for x in (query, key, value))
    )
    heads, state = _heads(ctx, query, key, value, settings[0]), ("." * x.rank for x in (philox_seed, philox_offset))
    ctx.label(*[f"{heads}.."] * 5, f"{heads}.", *state, *[f"{heads}.."] * 3)
    return values


def _heads(ctx: OpContext, query: Value, key: Value, value: Value, dropout: float) -> str:
    """Return labels for the batch and head axes, along which attention can be cut.

    With dropout no axis can be cut, since the random numbers depend on the whole shape.
    """
    ctx.draws_in_a_library |= bool(dropout)
    axes = zip(letters(query.rank - 2), query.shape, key.shape, value.shape, strict=False)
    return "".join(letter if q is k is v and not dropout else "." for letter, q, k, v in axes)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: Any, mask: Any, p: float, causal: bool, scale: float | None
) -> tuple[torch.Tensor, ...]:
    """Run flash attention. With a bias or a mask, which it does not take, compute attention in fp32 instead."""
    batch = q.shape[:-3]
    if bias is None and mask is None:
        q, k, v = (t.flatten(0, -4) for t in (q, k, v))
        out, logsumexp, seed, offset = flash(q, k, v, p, causal, scale)
        return torch.unflatten(out, 0, batch), torch.unflatten(logsumexp, 0, batch), seed, offset
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    for extra in bias, mask:
        if extra is None:
            continue
        scores = scores.masked_fill(~extra, -torch.inf) if extra.dtype == torch.bool else scores + extra
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    state = torch.zeros(3, dtype=torch.uint64, device=q.device)
    logsumexp = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(logsumexp.isneginf().unsqueeze(-1), 0)  # a fully masked row gives zeros
    return (F.dropout(weights, p) @ v.float()).to(q.dtype), logsumexp, state[:2], state[2]


def _attend_backward(
    operands: list[torch.Tensor], p: float, causal: bool, seed: torch.Tensor, offset: torch.Tensor, scale: float | None
) -> tuple[torch.Tensor, ...]:
    batch = operands[1].shape[:-3]  # of the query
    # The weights are computed again as exp(score - logsumexp). For those of a fully masked row to be zeros, its
    # logsumexp must be plus infinity, which is also how flash attention marks such a row.
    *others, logsumexp = operands
    operands = [*others, logsumexp.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)]
    gradients = flash_backward([t.flatten(0, len(batch) - 1) for t in operands], p, causal, seed, offset, scale)
    return tuple(torch.unflatten(t, 0, batch) for t in gradients)
