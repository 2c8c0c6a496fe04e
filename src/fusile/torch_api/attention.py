"""Calls flash attention and its gradient, on tensors of the shape [batch, heads, length, width]."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flash(q: Tensor, k: Tensor, v: Tensor, p: float, causal: bool, scale: float | None) -> tuple[Tensor, ...]:
    """Return the result, each row's logsumexp, and the seed and the offset of the dropout."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention
    out, logsumexp, *_, seed, offset, _ = forward(q, k, v, p, causal, scale=scale)
    return out, logsumexp, seed, offset


def flash_backward(
    operands: Sequence[Tensor], p: float, causal: bool, seed: Tensor, offset: Tensor, scale: float | None
) -> Sequence[Tensor]:
    """Return the gradients of the query, the key and the value."""
    grad, q, k, v, out, logsumexp = operands
    logsumexp = logsumexp.contiguous()  # the kernel takes no strides for it, and does not check
    backward, lengths = torch.ops.aten._scaled_dot_product_flash_attention_backward, (q.shape[-2], k.shape[-2])
    return tuple(backward(grad, q, k, v, out, logsumexp, None, None, *lengths, p, causal, seed, offset, scale=scale))
