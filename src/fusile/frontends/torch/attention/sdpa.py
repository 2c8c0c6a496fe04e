"""Writes a call of `scaled_dot_product_attention` in attention's ops, or else prepares it for the library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusile.aten.graphs import same_sizes
from fusile.aten.support import obstacle
from fusile.compose.attention import ATTEND
from fusile.frontends.attention_choice import Form, why_not_generated
from fusile.frontends.torch.attention.autograd import attend, scores
from fusile.frontends.torch.attention.constant_masks import ConstantMasks, Pattern
from fusile.frontends.torch.attention.dropout import dropout_factors
from fusile.frontends.torch.attention.layouts import laid_out_like, memory_order
from fusile.frontends.torch.attention.written.matmuls import PLAIN_MATMULS
from fusile.options import Options
from fusile.torch_api import tracing, while_tracing
from fusile.torch_api.checkpoint_policies import OpCall, OpLog, judged_as

Library = Callable[..., Tensor]  # This is PyTorch's own `scaled_dot_product_attention`.


@dataclass(frozen=True, eq=False)
class _Call:
    """A `_Call` holds the arguments of `scaled_dot_product_attention`, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def pass_to(self, library: Library) -> Tensor:
        positional = self.q, self.k, self.v, self.mask, self.dropout, self.is_causal
        return library(*positional, scale=self.scale, enable_gqa=self.enable_gqa)


def write_sdpa(options: Options, masks: ConstantMasks, library: Library, *args: Any, **kwargs: Any) -> Tensor:
    """Trace one call. Whichever way it takes, it has the library's errors, and its result has the library's strides."""
    given = _Call(*args, **kwargs)
    tensors = [x for x in args if isinstance(x, Tensor)]
    if obstacle(tensors, options) or _is_math_forced() or (shape := _shape_of_scores(given)) is None:
        return given.pass_to(library)
    call = _without_constant_mask(given, masks)
    form = Form.of_sdpa(call.mask, call.dropout, call.is_causal)
    trains = torch.is_grad_enabled()
    is_generated = 0 <= call.dropout < 1 and why_not_generated(call.q, call.k, call.v, form, options, trains) is None
    if not is_generated:
        call = _with_keys_adjacent_in_mask(call)
        if call is given:
            return given.pass_to(library)
    expected = given.pass_to(partial(while_tracing.dry_run, library))
    if is_generated:
        with judged_as(ATTEND, partial(_op_of_result, given, library)):
            out = _generate(call, shape, expected)
    else:
        out = call.pass_to(library)
    if expected.grad_fn and "ScaledDotProduct" not in expected.grad_fn.name():
        out = out.clone()  # Unlike a fused kernel, eager's math does not save its result, so the user may overwrite it.
    return laid_out_like(out, expected)


def _op_of_result(call: _Call, library: Library) -> OpCall | None:
    """Return the op that would give eager's result: a fused kernel, or else the second matmul of its math."""
    log = OpLog()
    call.pass_to(partial(while_tracing.dry_run, log.run, library))
    return next((x for x in reversed(log.calls) if tracing.is_fused_attention(x.op) or x.op in PLAIN_MATMULS), None)


def _is_math_forced() -> bool:
    """Return whether `sdpa_kernel` has ruled out every fused kernel, as one does to get arithmetic in fp32."""
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())  # type: ignore[no-untyped-call]


def _shape_of_scores(call: _Call) -> list[int] | None:
    """Return the shape [..., H, M, N], or None for operands that are invalid or unusual, which the library gets.

    Keys and values may have fewer heads than the queries, and may be shared along the axes of the batch.
    """
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if not 2 <= q.dim() == k.dim() == v.dim() or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        return None
    if q.dim() > 2:
        heads_fit = q.shape[-3] % k.shape[-3] == 0 if call.enable_gqa else _broadcasts(k.shape[-3:-2], q.shape[-3:-2])
        if not heads_fit or not _broadcasts(k.shape[:-3], q.shape[:-3]):
            return None
    shape = [*q.shape[:-1], k.shape[-2]]
    return shape if mask is None or (mask.dim() >= 2 and _broadcasts(mask.shape, shape)) else None


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(tracing.known_equal(n, 1) or n == wanted for n, wanted in pairs)


def _without_constant_mask(call: _Call, masks: ConstantMasks) -> _Call:
    if call.mask is None:
        return call
    queries, keys = call.q.shape[-2], call.k.shape[-2]
    pattern = masks.pattern_of(call.mask, queries, keys)
    if pattern is Pattern.EVERYTHING:
        return replace(call, mask=None)
    # Not all of the library's kernels take `is_causal` with unequal lengths.
    if pattern is Pattern.CAUSAL and tracing.known_equal(queries, keys):
        return replace(call, mask=None, is_causal=True)
    return call


def _with_keys_adjacent_in_mask(call: _Call) -> _Call:
    """Copy a mask whose stride along the keys is not 1, since the library would compute that attention in fp32."""
    mask, keys = call.mask, call.k.shape[-2]
    if mask is None or (tracing.known_equal(mask.shape[-1], keys) and tracing.example_size(mask.stride(-1)) == 1):
        return call
    if not mask.requires_grad:  # The repeats along the other axes need not be copied.
        mask = mask[tuple(slice(None if tracing.example_size(stride) else 1) for stride in mask.stride()[:-1])]
    return replace(call, mask=mask.expand(*mask.shape[:-1], keys).contiguous())


def _generate(call: _Call, shape: list[int], expected: Tensor) -> Tensor:
    q, k, v = (_with_four_axes(x, shape[:-3]) for x in (call.q, call.k, call.v))
    if call.q.dim() > 3 or not tracing.known_equal(q.shape[1], k.shape[1]):  # With three axes, this may be a batch.
        for x in (q, k):
            int(x.shape[1])  # A kernel is built for one number of heads, and this adds the guard.
    scale = 1 / math.sqrt(int(q.shape[-1])) if call.scale is None else call.scale
    s = scores(q, k) * scale
    if call.mask is not None:
        s = _reshaped(_masked(_reshaped(s, shape), call.mask), s.shape)
    if call.is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in shape[-2:])
        s = _masked(s, rows.unsqueeze(1) >= columns)
    factors = dropout_factors(s.shape, call.dropout, q.device) if call.dropout else None
    order = memory_order(expected) if expected.dim() == 4 else [0, 1, 2, 3]
    out, _, _ = attend(s, v, factors, order, may_merge=call.mask is None or call.mask.dtype == torch.bool)
    return _reshaped(out, [*shape[:-1], v.shape[-1]])


def _masked(s: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, s, -math.inf)
    # The cast follows the expansion, so that the gradient is rounded to the mask's type before it is stored and summed.
    return s + mask.expand(s.shape).float()


def _with_four_axes(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Return `x` as [B, H, L, D], where B stands for all the axes of `batch`."""
    if not same_sizes(x.shape[:-3], batch):
        x = x.expand(*batch, *x.shape[-3:])
    heads = x.shape[-3] if x.dim() > 2 else 1
    return _reshaped(x, [math.prod(batch), heads, *x.shape[-2:]])


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Add, drop, merge or split leading axes. That changes the rank, so an equal rank needs no node."""
    return x if x.dim() == len(shape) else x.reshape(shape)
