"""Gives attention's ops their gradients, which are those of FlashAttention.

With P for the softmax of the scores and dO for the gradient of the result, the gradient of the scores is

    dS = P * (dO @ V.T - delta),  where delta = (dO * out).sum(-1)

Autograd takes dS back through whatever lies between `scores` and `attend`, such as a mask or a soft cap.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS, Order
from fusile.frontends.torch.attention.layouts import memory_order


def scores(q: Tensor, k: Tensor) -> Tensor:
    """Return the fp32 products [B, H, M, N] of queries [B, H, M, D] and keys [B, G, N, D]."""
    return _Scores.apply(q, k)  # type: ignore[no-untyped-call, no-any-return]


def attend(
    s: Tensor, v: Tensor, factors: Tensor | None, order: Order, may_merge: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `softmax(s) * factors @ v` for fp32 scores, with each row's peak and the logarithm of its total.

    A row that is all minus infinity gives zeros. The peak counts as a constant, so the logarithm of the total has the
    gradient of the log-sum-exp, which is the sum of the two. `may_merge` is the argument of `weights`.
    """
    return _Attend.apply(s, v, factors, order, may_merge)  # type: ignore[no-untyped-call, no-any-return]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> Any:
        ctx.save_for_backward(q, k)
        return SCORES(q, k, torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        q, k = ctx.saved_tensors
        grad_q = MIX(grad, k, None, memory_order(q)) if ctx.needs_input_grad[0] else None
        grad_k = MIX(grad, q, k.shape[1], memory_order(k)) if ctx.needs_input_grad[1] else None
        return grad_q, grad_k


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, s: Tensor, v: Tensor, factors: Tensor | None, order: Order, may_merge: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.may_merge = may_merge
        out, peak, log_total = ATTEND(s, v, factors, None, True, order)
        ctx.save_for_backward(s, v, factors, out, peak, log_total)
        ctx.mark_non_differentiable(peak)
        ctx.set_materialize_grads(False)
        return out, peak, log_total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None, grad_log_total: Tensor | None) -> tuple[Tensor | None, ...]:
        s, v, factors, out, peak, log_total = ctx.saved_tensors
        if grad is None:
            grad = torch.zeros_like(out)
        weights = WEIGHTS(s, peak, log_total, ctx.may_merge)
        grad_s = grad_v = None
        if ctx.needs_input_grad[0]:
            delta = (grad.float() * out.float()).sum(-1, keepdim=True)
            if grad_log_total is not None:
                delta = delta - grad_log_total.unsqueeze(-1)
            grad_s = weights * (_times(SCORES(grad, v, torch.float32), factors) - delta)
        if ctx.needs_input_grad[1]:
            grad_v = MIX(_times(weights, factors), grad, v.shape[1], memory_order(v))
        return grad_s, grad_v, None, None, None


def _times(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else x * factors
