"""Writes `flex_attention` in attention's ops, by applying its two functions to whole tensors of scores and positions.

As in eager, a block mask counts only through its `mask_mod`. Its lists of blocks are not read, since the kernels find
the tiles that a mask hides by themselves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusile.compose.attention import ATTEND
from fusile.frontends.attention_choice import Form, why_not_generated
from fusile.frontends.torch.attention.autograd import attend, scores
from fusile.frontends.torch.attention.layouts import memory_order
from fusile.options import Options
from fusile.torch_api import tracing
from fusile.torch_api.checkpoint_policies import OpCall, judged_as

aten = torch.ops.aten

_LN_2 = math.log(2)


def write_flex(options: Options, library: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    """Trace one call of flex's higher-order op. Under autocast, PyTorch casts the operands and calls this again."""
    is_valid = k.shape[:3] == v.shape[:3] and (tracing.known_equal(k.shape[0], 1) or k.shape[0] == q.shape[0])
    is_cast = not torch.is_autocast_enabled(q.device.type)
    if is_valid and is_cast and why_not_generated(q, k, v, Form.FLEX, options, torch.is_grad_enabled()) is None:
        with judged_as(ATTEND, lambda: OpCall(torch.ops.higher_order.flex_attention, (q, k, v, *others))):
            return _generate(q, k, v, *others)
    return library(q, k, v, *others)


def _generate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: object,
    score_mod_captures: Sequence[Any] = (),
    mask_mod_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and each row's log-sum-exp and largest score. The op gives those two in units of ln 2."""
    if not tracing.known_equal(k.shape[0], q.shape[0]):
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    s = scores(q, k) * scale
    positions = [torch.arange(n, device=q.device) for n in s.shape]
    with _TensorsAsIndices():
        s = _at_each_position(score_mod, [s], positions, score_mod_captures).float()
        if not _shows_everything(block_mask[-1]):
            s = torch.where(_at_each_position(block_mask[-1], [], positions, mask_mod_captures), s, -math.inf)
    out, peak, log_total = attend(s, v, None, memory_order(q), may_merge=False)
    is_hidden = log_total == math.inf
    log_sum_exp, largest = (torch.where(is_hidden, -math.inf, x / _LN_2) for x in (peak + log_total, peak))
    return out, log_sum_exp, largest


def _at_each_position(
    function: Callable[..., Tensor], tensors: list[Tensor], positions: list[Tensor], captures: Sequence[Any]
) -> Tensor:
    """Return the [B, H, M, N] of `function(*elements, b, h, i, j, *captures)`, with an element of each of `tensors`."""

    def of_one(*scalars: Tensor) -> Tensor:
        return function(*scalars, *captures)

    mapped = of_one
    for axis in reversed(range(4)):
        axes = [0] * len(tensors) + [0 if other == axis else None for other in range(4)]
        mapped = torch.vmap(mapped, tuple(axes))
    return mapped(*tensors, *positions)


def _shows_everything(mask_mod: Any) -> bool:
    """Return whether this is the function that flex passes where there is no mask, which is `b.new_ones(())`."""
    if not isinstance(mask_mod, torch.fx.GraphModule):
        return False
    return [node.target for node in mask_mod.graph.output_node().all_input_nodes] == ["new_ones"]


class _TensorsAsIndices(TorchFunctionMode):
    """Makes `table[h, i]` a gather. Plain indexing would ask each index for its value, which `vmap` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args
            parts = list(index) if isinstance(index, tuple | list) else [index]
            tensors = [part for part in parts if isinstance(part, Tensor)]
            if tensors and all(isinstance(part, Tensor | int) for part in parts):
                if len(tensors) < len(parts):
                    table = table[tuple(slice(None) if isinstance(part, Tensor) else part for part in parts)]
                return aten.index.Tensor(table, tensors)
        return func(*args, **(kwargs or {}))
