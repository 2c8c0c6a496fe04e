"""Attention in plain PyTorch, as the attention fuzzer's references for `scaled_dot_product_attention` and flex.

On fp64 operands these are exact. On 16-bit operands they round where every fused kernel does, and so stand for eager in
the rule of `support.allowed_errors`. Eager itself would not do, since it has another kernel for each device and form:
one computes in fp32 throughout, and others get the gradient of a row wrong whose scores are all `finfo.min`.
"""

import math

import torch


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def repeated(x, q):
    """Repeat the heads of keys or values as transformers does."""
    return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def positions(q, k):
    """Return b, h, i and j, which broadcast to the shape of the scores."""
    b, h, i, j = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2]))
    return b[:, None, None, None], h[:, None, None], i[:, None], j


class _WeightedSum(torch.autograd.Function):
    """It is `softmax(s) @ v`, with rounded weights, and with the gradient that FlashAttention takes from the result."""

    @staticmethod
    def forward(ctx, s, v, dtype):
        weights = s.softmax(-1).masked_fill(s.isneginf().all(-1, keepdim=True), 0)
        out = (weights.to(dtype).to(s.dtype) @ v).to(dtype)
        ctx.save_for_backward(weights, v, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        weights, v, out = ctx.saved_tensors
        grad = _widened(grad)
        grad_s = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))
        return grad_s, _widened(weights.to(out.dtype)).mT @ grad, None


def _scores(q, k, scale):
    products = _widened(q) @ repeated(_widened(k), q).mT
    if products.requires_grad:
        products.register_hook(lambda grad: _widened(grad.to(q.dtype)))
    return products * (q.shape[-1] ** -0.5 if scale is None else scale)


def _attend(s, q, v):
    return _WeightedSum.apply(s, repeated(_widened(v), q), q.dtype)


def sdpa(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    s = _scores(q, k, scale)
    if is_causal:
        _, _, i, j = positions(q, k)
        attn_mask = i >= j
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        s = s.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        s = s + attn_mask.expand(s.shape).to(s.dtype)
    return _attend(s, q, v)


def flex(q, k, v, score_mod, block_mask, scale=None, enable_gqa=False, return_lse=False):
    """The two functions must also work on indices that broadcast."""
    at = positions(q, k)
    s = score_mod(_scores(q, k, scale), *at)
    if block_mask is not None:
        s = s.masked_fill(~block_mask.mask_mod(*at), -math.inf)
    if not return_lse:
        return _attend(s, q, v)
    is_hidden = s.isneginf().all(-1)
    return _attend(s, q, v), s.masked_fill(is_hidden[..., None], 0).logsumexp(-1).masked_fill(is_hidden, -math.inf)
