"""The reference meanings of the ops of attention, and their bounds."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fusile.ir.attention import GROUP, BatchSum, Mix, Softmax
from fusile.ir.functions import Accuracy
from fusile.ir.interpret.dots import rows_at, sum_error
from fusile.ir.interpret.function_bounds import ULPS
from fusile.ir.interpret.interval import Bounds

_EPS = torch.finfo(torch.float32).eps


def softmax(op: Softmax, scores: torch.Tensor, sinks: torch.Tensor | None) -> list[torch.Tensor]:
    """Return the op's three results, for scores that have been multiplied by the factor."""
    columns = scores if sinks is None else torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    peak = columns.amax(-1, keepdim=True)
    is_hidden = peak.isneginf()
    peak = peak.masked_fill(is_hidden, 0)
    log_total = (columns - peak).exp().sum(-1, keepdim=True).log()
    log_total = log_total.masked_fill(is_hidden, math.inf if op.zeroes_hidden_rows else math.nan)
    return [(scores - peak - log_total).exp(), peak, log_total]


def softmax_bounds(op: Softmax, scores: Bounds, factor: torch.Tensor, sinks: Bounds | None) -> list[Bounds]:
    """If each score of a row may be off by e, then its peak may be off by e, and the logarithm of a weight by 2e."""
    weights, peak, log_total = softmax(op, scores.low * factor, sinks.low if sinks else None)
    error = (scores.width * factor).where(weights > 0, 0).amax(-1, keepdim=True)
    # A kernel's fma of a score and the peak rounds in proportion to the peak, but it subtracts one above 1024 first.
    error = error + (sinks.width if sinks else 0) + 4 * _EPS * peak.abs().clamp(max=1024)
    spread = 2 * error + ULPS[Accuracy.QUICK] * _EPS
    unknown = scores.unknown.expand_as(scores.low).any(-1, keepdim=True) | log_total.isnan()
    found = (weights, weights * spread.expm1() + torch.finfo(torch.float32).tiny), (peak, error), (log_total, spread)
    return [Bounds.exactly(x).widened(slack).unless(unknown) for x, slack in found]


def batch_sum_bounds(op: BatchSum, value: Bounds) -> Bounds:
    """Bound a sum in any order, in which each of the additions may round."""
    count = math.prod(value.low.shape[axis] for axis in op.axes)
    errors = (value.width + count * _EPS * value.size).masked_fill(value.unknown, math.nan)
    centre, slack = (x.sum(op.axes, keepdim=True) for x in (value.low, errors))
    return Bounds.exactly(centre).widened(slack).unless(~centre.isfinite())


def mix(op: Mix, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Multiply weights by the `values_of` the op, in the type of the weights."""
    values = values.to(weights.dtype)
    with torch.autocast(weights.device.type, enabled=False):
        if op.is_transposed:
            return (weights.mT @ values.squeeze(-2)).sum(GROUP, keepdim=True) * op.scale
        return weights @ values.squeeze(-3) * op.scale


def values_of(op: Mix, known: Mapping[Any, Any]) -> torch.Tensor:
    """View the values with the five axes of the space and then d. The axis that is kept has one element."""
    return rows_at(known[op.values], op.offset, op.domain, int(op.out.shape[-1].evaluate(known)), 1, known)


def mix_bounds(op: Mix, weights: Bounds, known: Mapping[Any, Any]) -> Bounds:
    """Bound a `Mix`, allowing for the error of the weights, their rounding to 16 bits, and the order of the sum.

    A sum that is not finite here is unknown, since a kernel skips the tiles whose weights are zero, and any NaN there.
    """
    values, about = values_of(op, known), torch.finfo(op.values.dtype)
    length = weights.low.shape[-2] * weights.low.shape[GROUP] if op.is_transposed else weights.low.shape[-1]
    errors = weights.width + (about.eps + sum_error(length)) * weights.size + about.tiny * about.eps
    centre = mix(op, weights.low.double(), values).float()
    slack = mix(op, errors.masked_fill(weights.unknown, math.nan).double(), values.abs()).abs().float()
    return Bounds.exactly(centre).widened(slack).unless(~centre.isfinite())
