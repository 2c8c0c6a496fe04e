"""Tells the min-cut partitioner of ops that Fusile fuses, and that it would take for library calls.

The partitioner likes to save the operand of a library call, which is in memory anyway. For `x.exp().cumsum(0)` it would
save the exponential, and the forward kernel would then store a tensor that the backward kernel can recompute from `x`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fusile.torch_api.patches.mechanism import Hook, Patch

aten = torch.ops.aten


def fusible_ops() -> Patch:
    from torch._functorch import partitioners

    return Hook(partitioners, "get_default_op_list", _with_ours, is_needed=lambda: False)  # Only speed depends on it.


def _with_ours(original: Callable[[], Any]) -> Any:
    types = original()
    scans = [aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin]
    fused = [*scans, torch.ops.higher_order.associative_scan, aten.sort, aten.topk]
    index_maps = [aten.flip]  # These cost nothing to compute again.
    return replace(
        types,
        fusible_ops=types.fusible_ops.union([*fused, *index_maps]),
        recomputable_ops=types.recomputable_ops.union(index_maps),
    )
