"""Divides each item's columns among several blocks, where there are too few items to fill the GPU.

Each split leaves its sums in fp32, and in a forward pass its own peak and total too. A finishing kernel adds the splits
up in a fixed order, so the result still repeats bit for bit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch

from fusile.ir.attention import Softmax
from fusile.ir.builder import Builder, constant
from fusile.ir.expr import ONE, ZERO, Expr
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Constant, IndexMap, Tensor, coordinates, dense_strides, flat
from fusile.ir.segments import SPAN
from fusile.schedulers.attention.problem import Problem


def can_split(problem: Problem) -> bool:
    """The finishing kernel has one shape, and a kernel has only one finishing kernel."""
    return not problem.batch_sum and not problem.stored and len({mix.out.shape for mix in problem.mixes}) == 1


@dataclass(frozen=True, eq=False)
class Splits:
    problem: Problem
    count: int

    @cached_property
    def workspaces(self) -> dict[Tensor, Tensor]:
        """Return the workspace of each result. Its first axis counts the batches, and within each the splits."""
        softmax, first, found = self.problem.softmax, self.problem.first_row_axis, {}
        for t in (*(mix.out for mix in self.problem.mixes), *(softmax.outputs[1:] if softmax else ())):
            shape = (self.problem.batches * self.count, *[ONE] * (first - 1), *t.shape[first:])
            found[t] = Tensor(f"{t}_splits", shape, torch.float32, dense_strides(shape), t.device)
        return found

    def offset(self, t: Tensor, split: Expr) -> Expr:
        """Return where a split's part of each element of the result `t` lies."""
        at, first = coordinates(t.shape), self.problem.first_row_axis
        batch = flat(at[:first], t.shape[:first]) * self.count + split
        return self.workspaces[t].offset((batch, *[ZERO] * (first - 1), *at[first:]))

    def finishing(self) -> Fusion:
        fusion, b = self.problem.analysis.fusion, Builder(self.problem.mixes[0].out.device, prefix="split")
        sources = {t: replace(workspace, shape=(SPAN,), strides=(ONE,)) for t, workspace in self.workspaces.items()}
        parts = {
            t: [
                b.add(
                    IndexMap(
                        outputs=(b.tensor(t.shape, source.dtype),), source=source, index=(self.offset(t, ZERO + k),)
                    )
                )
                for k in range(self.count)
            ]
            for t, source in sources.items()
        }
        if softmax := self.problem.softmax:
            results = dict(zip(parts, _merged_softmaxes(b, softmax, *parts.values()), strict=True))
        else:
            results = {t: _fold(b, "add", values) for t, values in parts.items()}
        for t in fusion.output_tensors:
            copy = b.apply("copy", results[t], dtype=t.dtype)
            b.ops[-1] = b.ops[-1].rewire({copy: t})
        return Fusion((*sources.values(), *fusion.sizes), tuple(b.ops), fusion.output_tensors).pruned()


def _merged_softmaxes(
    b: Builder, op: Softmax, outs: list[Tensor], peaks: list[Tensor], log_totals: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh each split's result by its share of the total. A split that saw no key has a `log_total` of infinity."""
    are_hidden = [b.apply("eq", x, _float(math.inf)) for x in log_totals]
    peak = _fold(
        b, "maximum", [b.apply("where", c, _float(-math.inf), x) for c, x in zip(are_hidden, peaks, strict=True)]
    )
    totals = [
        b.apply("where", is_hidden, _float(0), b.apply("exp", b.apply("add", b.apply("sub", own, peak), log_total)))
        for is_hidden, own, log_total in zip(are_hidden, peaks, log_totals, strict=True)
    ]
    total = _fold(b, "add", totals)
    sums = _fold(b, "add", [b.apply("mul", out, weight) for out, weight in zip(outs, totals, strict=True)])
    results = b.apply("quick_div", sums, total), peak, b.apply("log", total)
    if_hidden = (0, 0, math.inf) if op.zeroes_hidden_rows else (math.nan, 0, math.nan)
    is_hidden = b.apply("eq", total, _float(0))
    out, peak, log_total = (b.apply("where", is_hidden, _float(c), x) for c, x in zip(if_hidden, results, strict=True))
    return out, peak, log_total


def _fold(b: Builder, function: str, values: list[Tensor]) -> Tensor:
    return reduce(lambda x, y: b.apply(function, x, y), values)


def _float(value: float) -> Constant:
    return constant(float(value), torch.float32)
