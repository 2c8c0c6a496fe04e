"""Evaluates a segment in interval arithmetic, to find the values that a correct kernel may give for each element.

Exact ops keep an interval a single point, so most elements are known to the bit. Approximate functions and reassociated
sums widen it, and a later rounding to 16 bits usually closes it again. Where no bound is cheap to compute, the element
is marked as unknown.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusile.ir.attention import BatchSum, ByTile, Mix, Softmax
from fusile.ir.builder import Builder
from fusile.ir.combiners import ARG_MAX, ARG_MIN, MAX, MAX_SUM, PROD, SUM, WELFORD, Combiner
from fusile.ir.expr import const
from fusile.ir.functions import Accuracy
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.attention import batch_sum_bounds, mix_bounds, softmax_bounds
from fusile.ir.interpret.dots import dot, relative_error
from fusile.ir.interpret.function_bounds import ULPS, apply
from fusile.ir.interpret.interval import Bounds, any_of, comparable, hull
from fusile.ir.interpret.reference import Environment, combine, compute, scatter
from fusile.ir.matmul import Dot
from fusile.ir.ops import (
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    Op,
    Operand,
    Reduce,
    Scan,
    Sort,
    Tensor,
    Write,
    replaced,
)
from fusile.ir.user_combiners import UserCombiner


def bound(fusion: Fusion, arguments: Sequence[Any]) -> list[Bounds]:
    """Return the bounds of each output of a segment, or of the whole target for a scatter. No argument is changed."""
    sizes = Environment()
    sizes.bind(fusion.inputs, arguments)
    known = {t: Bounds.exactly(sizes.pop(t)) for t in fusion.input_tensors}
    stores = [fusion.producers[t] for t in fusion.output_tensors]
    results = [op.target if isinstance(op, Write) else t for op, t in zip(stores, fusion.output_tensors, strict=True)]
    for op in fusion.ops:
        changed = [op.target] if isinstance(op, Write) else op.outputs  # A scatter in pieces is several writes.
        found = _OpBounds(op, known, sizes).results()
        known.update((t, b.rounded(t.dtype)) for t, b in zip(changed, found, strict=True))
        for t in op.inputs:
            if fusion.consumers[t][-1] is op and t not in results:
                del known[t]
    return [known[t] for t in results]


def _sum_error(count: int, dtype: torch.dtype) -> float:
    """Bound the error of a sum, relative to the sum of its terms' magnitudes.

    The bound grows only with the square root of the count, because no thread adds more than a small part of a long sum
    serially.
    """
    return torch.finfo(dtype).eps * (8 + 4 * math.sqrt(count))


def _rearranged(move: Callable[..., torch.Tensor], *bounds: Bounds) -> Bounds:
    """Apply a function that only moves elements to the lower ends, the upper ends and the marks of some intervals."""
    parts = (torch.broadcast_tensors(b.low, b.high, b.unknown) for b in bounds)  # type: ignore[no-untyped-call]
    return Bounds(*(move(*same) for same in zip(*parts, strict=True)))


def _combine_intervals(combiner: UserCombiner, states: Sequence[Bounds], device: torch.device) -> list[Bounds]:
    """Bound a user's combiner on two tensors of states, whose values are listed one state after the other."""
    b = Builder(device)
    inputs = [b.tensor(tuple(map(const, states[0].low.shape)), t.dtype) for t in combiner.body.input_tensors]
    results = combiner.inlined(b, inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])
    known = dict(zip(inputs, states, strict=True))
    for op in b.ops:
        known[op.out] = _OpBounds(op, known, Environment()).results()[0].rounded(op.out.dtype)
    return [known[t] for t in results]


@dataclass(frozen=True)
class _OpBounds:
    """Computes the bounds of one op's results from the `known` bounds of its inputs."""

    op: Op
    known: dict[Tensor, Bounds]
    sizes: Environment

    def results(self) -> list[Bounds]:
        match op := self.op:
            case Elementwise():
                return [apply(op, [*map(self._operand, op.operands)], functools.partial(self._run, op))]
            case IndexMap() | Iota():
                return [self._indexed(op)]
            case Scan(combiner=UserCombiner() as combiner):
                return self._scanned_by_user(op, combiner)
            case Reduce() | Scan():
                return self._combined(op)
            case Sort():
                return self._sorted(op)
            case Write():
                return [self._scattered(op)]
            case Dot():
                return [self._multiplied(op)]
            case ByTile():
                return [self._operand(op.general)]
            case Softmax():
                sinks = self._operand(op.sinks) if op.sinks else None
                return softmax_bounds(op, self.known[op.scores], self._operand(op.factor).low, sinks)
            case BatchSum():
                return [batch_sum_bounds(op, self.known[op.value])]
            case Mix():
                return [mix_bounds(op, self.known[op.weights], self.sizes | {op.values: self.known[op.values].low})]
        raise TypeError(f"{op} has no bounds")

    def _run(self, op: Op, given: dict[Tensor, torch.Tensor]) -> torch.Tensor:
        return compute(op, Environment(self.sizes | given))[0]

    def _operand(self, x: Operand) -> Bounds:
        if isinstance(x, Constant):
            return Bounds.exactly(comparable(torch.tensor(x.value, dtype=x.dtype, device=self.op.out.device)))
        return self.known[x]

    def _indexed(self, op: IndexMap | Iota) -> Bounds:
        """Bound a load or an iota. In a segment, any other index map only puts back the axes of a reduction."""
        given = {t: self.known[t].low.clamp(v.lo, v.hi) for v, t in op.lookups}
        unknown = any_of([torch.tensor(False, device=op.out.device), *(self.known[t].is_open for t in given)])
        if isinstance(op, Iota):
            return Bounds.exactly(self._run(op, given)).unless(unknown)
        source = self.known[op.source]
        low = self._run(op, given | {op.source: source.low})
        high = low if source.low is source.high else self._run(op, given | {op.source: source.high})
        if source.unknown.any():
            unknown = unknown | (self._run(op, given | {op.source: source.unknown.expand_as(source.low)}) != 0)
        return Bounds(low, high, unknown)

    def _combined(self, op: Reduce | Scan) -> list[Bounds]:
        """Bound a reduction or a scan: combine the lower ends and the upper ends, and then allow for rounding."""
        extents, operands = self.sizes.read(op.domain), list(map(self._operand, op.operands))

        def over(combiner: Combiner, *state: torch.Tensor) -> Sequence[torch.Tensor]:
            return combine(op, combiner, [x.expand(extents) for x in state])

        def total(x: torch.Tensor) -> torch.Tensor:
            return over(SUM, x)[0]

        def anywhere(masks: Sequence[torch.Tensor]) -> torch.Tensor:
            return over(MAX, any_of(masks))[0]

        x, unknown = operands[0], anywhere([b.unknown for b in operands])
        lows = over(op.combiner, *(b.low for b in operands))
        highs = lows if all(b.low is b.high for b in operands) else over(op.combiner, *(b.high for b in operands))
        ends = zip(lows, highs, strict=True)
        first, *rest = (hull(iter([a] if a is b else [a, b]), unknown) for a, b in ends)
        if op.combiner in (ARG_MAX, ARG_MIN):
            rivals = x.is_open
            if isinstance(op, Reduce):  # An uncertain element matters only if it could win, and another could too.
                best = (first.low if op.combiner is ARG_MAX else first.high).reshape(
                    [1 if axis in op.axes else n for axis, n in enumerate(extents)]
                )
                could_win = x.high >= best if op.combiner is ARG_MAX else x.low <= best
                rivals = rivals & could_win & (total(could_win.long()) > 1).view_as(best)
            return [first, rest[0].unless(anywhere([rivals, operands[1].is_open]))]
        if not x.low.is_floating_point():
            return [first.unless(anywhere([x.is_open])) if op.combiner is PROD else first]

        count = math.prod(extents[axis] for axis in op.axes)
        error, about = _sum_error(count, x.low.dtype), torch.finfo(x.low.dtype)
        if op.combiner is SUM:
            return [first.widened(error * total(x.size))]  # This is infinite where some order of the terms overflows.
        if op.combiner is PROD:
            spread = total((x.width / x.low.abs().minimum(x.high.abs())).nan_to_num(0)) + count * about.eps
            may_overflow = total(x.size.log().abs().nan_to_num(0, 0)) > -math.log(about.tiny)
            return [first.widened(first.size * spread.expm1() + about.tiny).unless(may_overflow)]
        if op.combiner is MAX_SUM:
            spread = 2 * over(MAX, x.width)[0] + error + ULPS[Accuracy.QUICK] * about.eps
            return [first, rest[0].widened(rest[0].size * spread.expm1()).unless(first.low.isnan())]
        if op.combiner is WELFORD:
            (squares, counts), weights = rest, operands[2].high
            noise = x.width + error * x.size
            shift = total(weights * noise**2)
            slack = 2 * (squares.size * shift).sqrt() + shift + error * squares.size
            overflows = ~total(weights * x.size**2).isfinite()
            mean = first.widened(total(weights * noise) / counts.high)
            return [
                mean.unless(overflows),
                squares.widened(slack).unless(overflows),
                counts.widened(error * counts.high),
            ]
        return [first]

    def _scanned_by_user(self, op: Scan, combiner: UserCombiner) -> list[Bounds]:
        """Bound a scan with a user's combiner, by running a Hillis-Steele scan on the intervals.

        A kernel groups the elements in another way, and so rounds other partial results. To cover that, the floats
        that enter each step are widened, by as much in all as a sum of the whole row may be off.
        """
        extents, last = self.sizes.read(op.domain), list(range(-len(op.axes), 0))
        moved = [*(n for axis, n in enumerate(extents) if axis not in op.axes), *(extents[axis] for axis in op.axes)]
        length = math.prod(moved[last[0] :])
        steps = max((length - 1).bit_length(), 1)

        def in_rows(x: torch.Tensor) -> torch.Tensor:
            rows = x.expand(extents).movedim(op.axes, last).flatten(last[0])
            return rows.flip(-1) if op.reverse else rows

        def restored(rows: torch.Tensor) -> torch.Tensor:
            return (rows.flip(-1) if op.reverse else rows).reshape(moved).movedim(last, op.axes)

        def blurred(b: Bounds) -> Bounds:
            if not b.low.is_floating_point():
                return b
            return b.widened(_sum_error(length, b.low.dtype) / steps * b.size + torch.finfo(b.low.dtype).tiny)

        state = [_rearranged(in_rows, self._operand(x)) for x in op.operands]
        for distance in (1 << step for step in range(steps)):
            earlier = [_rearranged(lambda x, n=distance: x[..., :-n], blurred(b)) for b in state]
            later = [_rearranged(lambda x, n=distance: x[..., n:], blurred(b)) for b in state]
            both = _combine_intervals(combiner, [*earlier, *later], op.out.device)
            joined = functools.partial(_rearranged, lambda old, new, n=distance: torch.cat((old[..., :n], new), -1))
            state = list(map(joined, state, both))
        return [_rearranged(restored, blurred(b)) for b in state]

    def _sorted(self, op: Sort) -> list[Bounds]:
        """Bound a sort. A row's results are known only if all its keys are."""
        keys = {t: self.known[t] for t in op.inputs}
        results = compute(op, Environment(self.sizes | {t: b.low for t, b in keys.items()}))
        is_open = any_of([self._operand(x).is_open for x in op.operands])
        row_shape = replaced(self.sizes.read(op.domain), op.result_axis, 1)
        return [Bounds.exactly(x).unless(is_open.expand(row_shape).any(op.axes, keepdim=True)) for x in results]

    def _multiplied(self, op: Dot) -> Bounds:
        """Bound a GEMM. Its centre is computed in fp64, which no setting of PyTorch's makes less precise."""
        values, shape = self.sizes | {t: self.known[t].low for t in op.inputs}, self.sizes.read(op.domain)
        spread: torch.Tensor | float = 0
        if op.prologue:  # Its roundings may go either way, which moves each weight within its bounds.
            (weights,) = bound(op.prologue, [values[t] for t in op.sources])
            spread = dot(op, values | {op.operands[1]: weights.width.flatten()}, lambda x: x.float().abs())
            values[op.operands[1]] = weights.low.masked_fill(weights.unknown, math.nan).flatten()
        exact = Bounds.exactly(dot(op, values, torch.Tensor.double).float().expand(shape))
        sizes = dot(op, values, lambda x: x.float().abs())
        return exact.widened(relative_error(op, self.sizes.read(op.length)) * sizes + spread)

    def _scattered(self, op: Write) -> Bounds:
        """Bound the whole target of a write. An element that is overwritten more than once is unknown."""
        offsets = self._indexed(Iota(outputs=op.outputs, value=op.index[0], lookups=op.lookups))
        before, value = self.known[op.target], self._operand(op.value)
        target = comparable(before.low)
        extents = self.sizes.read(op.domain)

        def written(start: torch.Tensor, x: torch.Tensor, combiner: Combiner | None) -> torch.Tensor:
            return scatter(start.clone(), offsets.low.expand(extents), x.expand(extents), combiner)

        def hits(mask: torch.Tensor) -> torch.Tensor:
            return written(torch.zeros_like(target, dtype=torch.int32), mask.int(), SUM)

        count = hits(torch.tensor(True, device=target.device))
        ends = written(target, value.low, op.combiner), written(comparable(before.high), value.high, op.combiner)
        is_hit_by_unknown = hits(value.is_open if op.combiner is PROD else value.unknown) > 0
        result = hull(iter(ends), before.unknown | is_hit_by_unknown | offsets.unknown.any())
        if op.combiner is SUM and target.is_floating_point():
            limits, size = torch.finfo(op.target.dtype), written(target.abs(), value.size, SUM)
            if op.target.dtype != target.dtype:  # A 16-bit target rounds even a lone sum, and may overflow on the way.
                return result.widened((limits.eps * count * size).where(count > 0, 0)).unless(2 * size > limits.max)
            return result.widened((limits.eps * count * size).where(count > 1, 0))
        return result.unless(count > 1) if op.combiner in (None, PROD) else result
