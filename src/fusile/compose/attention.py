"""The four ops in which both frontends write attention and its gradient.

Attention over queries [B, H, M, D], and keys and values [B, G, N, D], where G divides H, is written as:

    raw = scores(q, k, torch.float32)                 # [B, H, M, N]
    s = torch.where(mask, raw * scale + bias, -inf)   # any ordinary elementwise ops and views
    out, peak, log_total = attend(s, v, None, None, True, order)

Its gradient takes `scores` once more, and then `weights`, ordinary ops and `mix`. No tensor of M x N elements is meant
to exist: `rewrite/attention` makes one kernel of each `attend` or `mix` and all that leads to it from `scores`. Each op
also has a meaning of its own, so a graph is right even where that fails.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Order = Sequence[int]  # A result's axes lie in memory in this order, the slowest first. The last axis comes last.

_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]


def _scores(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply each row of `a` [B, H, M, D] by each row of `b` [B, G, N, D], for a contiguous [B, H, M, N]."""
    return (a.float() @ _for_each_head(b, a).float().mT).to(dtype)


def _attend(
    scores: Tensor,
    values: Tensor,
    factors: Tensor | None,
    sinks: Tensor | None,
    zeroes_hidden_rows: bool,
    order: Order,
    *,
    is_wide: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `softmax(scores) * factors @ values`, and the two fp32 [B, H, M] from which `weights` gives that softmax.

    `factors` has the shape of `scores`, and is how dropout enters. `sinks` [B, H, M] is one more score in each row,
    which has no value. A row whose scores are all minus infinity gives zeros or NaN. Its peak is 0, and the logarithm
    of its total is plus infinity or NaN.

    The peak and the total stay apart because their sum would lose the total where every score is `finfo.min`. With
    `is_wide`, the result is in fp32.
    """
    columns = scores.float() if sinks is None else torch.cat([scores.float(), sinks.float()[..., None]], -1)
    peak = columns.amax(-1)
    is_hidden = peak.isneginf()
    peak = peak.masked_fill(is_hidden, 0)
    log_total = (columns - peak[..., None]).exp().sum(-1).log()
    log_total = log_total.masked_fill(is_hidden, math.inf if zeroes_hidden_rows else math.nan)
    weights = _weights(scores, peak, log_total)
    weights = (weights if factors is None else weights * factors).to(values.dtype)
    out = _mix(weights, values.float() if is_wide else values, None, order)
    return out, peak.contiguous(), log_total.contiguous()


def _weights(scores: Tensor, peak: Tensor, log_total: Tensor, may_merge: bool = False) -> Tensor:
    """Compute the softmax of `scores` again, in fp32, from what `attend` returned.

    With `may_merge`, a kernel subtracts the sum of the two, as the library's kernels subtract the log-sum-exp. That is
    faster, and its error grows with the scores.
    """
    return (scores.float() - peak[..., None] - log_total[..., None]).exp().contiguous()


def _mix(weights: Tensor, values: Tensor, heads: int | None, order: Order) -> Tensor:
    """Round `weights` [B, H, M, N] to the type of `values` [B, G, N, D], and multiply them, for a [B, H, M, D].

    If `heads` is given, the sum runs the other way. `values` is then [B, H, M, D], and the result [B, heads, N, D] is
    summed over M and over each group of heads, as the gradient of the keys is.
    """
    weights = weights.to(values.dtype).float()
    if heads is None:
        result = weights @ _for_each_head(values, weights).float()
    else:
        result = torch.unflatten(weights.mT @ values.float(), 1, (heads, -1)).sum(2)
    return _mix_like(weights, values, heads, order).copy_(result)


def _for_each_head(x: Tensor, like: Tensor) -> Tensor:
    return x.repeat_interleave(like.shape[1] // x.shape[1], 1)


def _scores_like(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*a.shape[:3], b.shape[2]), dtype=dtype)


def _attend_like(
    scores: Tensor,
    values: Tensor,
    factors: Tensor | None,
    sinks: Tensor | None,
    zeroes_hidden_rows: bool,
    order: Order,
    *,
    is_wide: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    peak, log_total = (scores.new_empty(scores.shape[:3], dtype=torch.float32) for _ in range(2))
    return _mix_like(scores, peak.new_empty(values.shape) if is_wide else values, None, order), peak, log_total


def _weights_like(scores: Tensor, peak: Tensor, log_total: Tensor, may_merge: bool = False) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.float32)


def _mix_like(weights: Tensor, values: Tensor, heads: int | None, order: Order) -> Tensor:
    batch, query_heads, queries, keys = weights.shape
    shape = (batch, *((query_heads, queries) if heads is None else (heads, keys)), values.shape[3])
    return values.new_empty([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(4)])


for _schema, _meaning, _like in (
    ("scores(Tensor a, Tensor b, ScalarType dtype) -> Tensor", _scores, _scores_like),
    (
        "attend(Tensor scores, Tensor values, Tensor? factors, Tensor? sinks, bool zeroes_hidden_rows, int[] order,"
        " *, bool is_wide=False) -> (Tensor, Tensor, Tensor)",
        _attend,
        _attend_like,
    ),
    ("weights(Tensor scores, Tensor peak, Tensor log_total, bool may_merge=False) -> Tensor", _weights, _weights_like),
    ("mix(Tensor weights, Tensor values, SymInt? heads, int[] order) -> Tensor", _mix, _mix_like),
):
    _name = _library.define(_schema)  # type: ignore[no-untyped-call]
    _library.impl(_name, _meaning, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fusile::{_name}", _like, lib=_library)

SCORES, ATTEND = torch.ops.fusile.scores.default, torch.ops.fusile.attend.default
WEIGHTS, MIX = torch.ops.fusile.weights.default, torch.ops.fusile.mix.default
