"""The reference meaning of a segment in interval arithmetic: what each element may be, given what a kernel may round.

Exact ops keep an interval a point, so most elements are known to the bit. Approximate functions and reassociated sums
widen it, and a later rounding to 16 bits mostly closes it again. Where no bound is cheap, an element is unknown.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusile.ir.combiners import ARG_MAX, ARG_MIN, MAX, MAX_SUM, PROD, SUM, WELFORD, Combiner
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.functions import COPY, WHERE, Function, Rule
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Constant, Elementwise, IndexMap, Iota, Op, Operand, Reduce, Scan, Tensor, Write
from fusile.ir.reference import Environment, combine, compute, scatter

# How far a function and its reference may be apart, in units of their type's epsilon.
ULPS, QUICK_ULPS, SPECIAL_ULPS = 32, 256, 2048
CHEAP, SPECIAL = 5, 80  # costs: nearly all cheaper functions are exact, and from the second on they are series

_EXACT = {"div", "floor_div", "trunc_div", "remainder", "fmod", "mantissa", "exponent", "ldexp", "nextafter"}
_JUMPY = {"remainder", "fmod", "mantissa"}  # the ends of an interval say nothing of its inside
_WAVY = ("sin", "cos", "tan")  # as do the activations and the series, these cross zero and turn back


@dataclass(frozen=True)
class Bounds:
    """Both ends are NaN where the element is."""

    low: torch.Tensor
    high: torch.Tensor
    unknown: torch.Tensor

    @staticmethod
    def exactly(t: torch.Tensor) -> Bounds:
        return Bounds(t, t, t.new_zeros((), dtype=torch.bool))

    @property
    def is_open(self) -> torch.Tensor:
        return self.unknown if self.low is self.high else self.unknown | (self.low < self.high)

    @property
    def size(self) -> torch.Tensor:
        return self.low.abs().maximum(self.high.abs())

    @property
    def width(self) -> torch.Tensor:
        return (self.high - self.low).nan_to_num(0)

    def excludes(self, t: torch.Tensor) -> torch.Tensor:
        t = comparable(t)
        return ~((self.low <= t) & (t <= self.high) | (t.isnan() & self.low.isnan()) | self.unknown)

    def widened(self, slack: torch.Tensor) -> Bounds:
        slack = slack.where(self.low.isfinite() & self.high.isfinite(), 0)
        return Bounds(self.low - slack, self.high + slack, self.unknown)

    def unless(self, unknown: torch.Tensor) -> Bounds:
        return replace(self, unknown=self.unknown | unknown)

    def rounded(self, dtype: torch.dtype) -> Bounds:
        low = comparable(self.low.to(dtype))
        if self.low is self.high:
            return Bounds(low, low, self.unknown)
        high = comparable(self.high.to(dtype))
        is_sound = (low <= high) & (low.isfinite() & high.isfinite() | (low == high)) | (low.isnan() & high.isnan())
        return Bounds(low, high, self.unknown | ~is_sound)


def comparable(t: torch.Tensor) -> torch.Tensor:
    """In a type that PyTorch can order."""
    return t.long() if t.dtype in (torch.uint16, torch.uint32, torch.uint64) else t.to(arithmetic_type(t.dtype))


def bound(fusion: Fusion, arguments: Sequence[Any]) -> list[Bounds]:
    """For each output of a segment's fusion; for a scatter, that is its whole target. No argument is changed."""
    sizes = Environment()
    sizes.bind(fusion.inputs, arguments)
    known = {t: Bounds.exactly(sizes.pop(t)) for t in fusion.input_tensors}
    for op in fusion.ops:
        results = _Step(op, known, sizes).results()
        known.update((t, b.rounded(t.dtype)) for t, b in zip(op.outputs, results, strict=True))
        for t in op.inputs:
            if fusion.consumers[t][-1] is op and t not in fusion.output_tensors:
                del known[t]
    return [known[t] for t in fusion.output_tensors]


def _hull(samples: Iterator[torch.Tensor], unknown: torch.Tensor) -> Bounds:
    low = high = comparable(next(samples))
    for sample in map(comparable, samples):
        unknown = unknown | (sample.isnan() != low.isnan())
        low, high = low.fmin(sample), high.fmax(sample)
    return Bounds(low, high, unknown)


def _sum_error(count: int, dtype: torch.dtype) -> float:
    """Relative to the sum of the terms' sizes. No thread adds more than a small part of a long sum in turn."""
    return torch.finfo(dtype).eps * (8 + 4 * math.sqrt(count))


def _ulps(function: Function) -> int:
    if function.name.startswith("quick") or function.name == "shrink":
        return QUICK_ULPS
    is_exact = function.name in _EXACT or (function.cost < CHEAP and function.name != "fma")
    return 0 if is_exact else SPECIAL_ULPS if function.cost >= SPECIAL else ULPS


@dataclass(frozen=True)
class _Step:
    op: Op
    known: dict[Tensor, Bounds]
    sizes: Environment

    def results(self) -> list[Bounds]:
        match op := self.op:
            case Elementwise():
                return [self._elementwise(op)]
            case IndexMap() | Iota():
                return [self._indexed(op)]
            case Reduce() | Scan():
                return self._combined(op)
            case Write():
                return [self._scattered(op)]
        raise TypeError(f"{op} has no bounds")

    def _run(self, op: Op, given: dict[Tensor, torch.Tensor]) -> torch.Tensor:
        return compute(op, Environment(self.sizes | given))[0]

    def _operand(self, x: Operand) -> Bounds:
        if isinstance(x, Constant):
            return Bounds.exactly(comparable(torch.tensor(x.value, dtype=x.dtype, device=self.op.out.device)))
        return self.known[x]

    def _any(self, masks: Sequence[torch.Tensor]) -> torch.Tensor:
        return functools.reduce(torch.logical_or, masks, torch.tensor(False, device=self.op.out.device))

    def _indexed(self, op: IndexMap | Iota) -> Bounds:
        """A load or an integer. In a segment, any other index map only puts back the axes of a reduction."""
        given = {t: self.known[t].low.clamp(v.lo, v.hi) for v, t in op.lookups}
        unknown = self._any([self.known[t].is_open for t in given])
        if isinstance(op, Iota):
            return Bounds.exactly(self._run(op, given)).unless(unknown)
        source = self.known[op.source]
        low = self._run(op, given | {op.source: source.low})
        high = low if source.low is source.high else self._run(op, given | {op.source: source.high})
        if source.unknown.any():
            unknown = unknown | (self._run(op, given | {op.source: source.unknown.expand_as(source.low)}) != 0)
        return Bounds(low, high, unknown)

    def _elementwise(self, op: Elementwise) -> Bounds:
        """The hull of the function at its operands' ends, and where one of them passes zero or its equal."""
        function, operands = op.function, list(map(self._operand, op.operands))
        is_jumpy = (
            function.rule in (Rule.BITS, Rule.INTEGER) and op.out.dtype != torch.bool
        ) or function.name in _JUMPY
        pivots = [b.low for b in operands] if function.name in ("eq", "ne") else [operands[0].low.new_zeros(())]

        def points(t: Tensor) -> list[torch.Tensor]:
            b = self.known[t]
            if is_jumpy or not (b.low is not b.high and b.is_open.any()):
                return [b.low]
            inside = (p.to(b.low.dtype) for p in pivots if ((b.low < p) & (p < b.high)).any())
            return [b.low, b.high, *(p.clamp(b.low, b.high) for p in inside)]

        doubts = [b.is_open if is_jumpy else b.unknown for b in operands]
        if function is WHERE:
            chooser = operands[0]
            doubts = [doubts[0], doubts[1] & (chooser.high != 0), doubts[2] & (chooser.low == 0)]
        elif function.rule is Rule.BITS or function.name in ("signbit", "copysign"):  # a NaN's bits are not kept
            doubts += [b.low.isnan() for b in operands]
        elif function is COPY and operands[0].low.is_floating_point() and op.out.dtype != torch.bool:
            limits = None if op.out.dtype.is_floating_point else torch.iinfo(op.out.dtype)
            doubts += (
                [~((operands[0].low > limits.min - 1.0) & (operands[0].high < limits.max + 1.0))] if limits else []
            )
        corners = itertools.product(*map(points, op.inputs))
        samples = (
            self._run(op, {t: x.to(t.dtype) for t, x in zip(op.inputs, corner, strict=True)}) for corner in corners
        )
        result = _hull(samples, self._any(doubts))
        if not result.low.is_floating_point() or not (ulps := _ulps(function)):
            return result

        about = torch.finfo(result.low.dtype)
        slack = ulps * (about.eps * result.size + about.tiny)
        if function.name == "fma":
            slack = slack + ulps * about.eps * operands[2].size
        elif function.name in _WAVY or function.cost >= SPECIAL or "gelu" in function.name or "silu" in function.name:
            scale = operands[0].size if "backward" in function.name else 1
            slack = slack + (ulps * about.eps + operands[-1].width ** 2) * scale
            result = result.unless(result.width > scale)
        return result.widened(slack)

    def _combined(self, op: Reduce | Scan) -> list[Bounds]:
        extents, operands = self.sizes.read(op.domain), list(map(self._operand, op.operands))

        def over(combiner: Combiner, *state: torch.Tensor) -> Sequence[torch.Tensor]:
            return combine(op, combiner, [x.expand(extents) for x in state])

        def total(x: torch.Tensor) -> torch.Tensor:
            return over(SUM, x)[0]

        def anywhere(masks: Sequence[torch.Tensor]) -> torch.Tensor:
            return over(MAX, self._any(masks))[0]

        x, unknown = operands[0], anywhere([b.unknown for b in operands])
        lows = over(op.combiner, *(b.low for b in operands))
        highs = lows if all(b.low is b.high for b in operands) else over(op.combiner, *(b.high for b in operands))
        ends = zip(lows, highs, strict=True)
        first, *rest = (_hull(iter([a] if a is b else [a, b]), unknown) for a, b in ends)
        if op.combiner in (ARG_MAX, ARG_MIN):
            return [first, rest[0].unless(anywhere([b.is_open for b in operands]))]
        if not x.low.is_floating_point():
            return [first.unless(anywhere([x.is_open])) if op.combiner is PROD else first]

        count = math.prod(extents[axis] for axis in op.axes)
        error, about = _sum_error(count, x.low.dtype), torch.finfo(x.low.dtype)
        if op.combiner is SUM:
            return [first.widened(error * total(x.size))]  # infinite where some order overflows
        if op.combiner is PROD:
            spread = total((x.width / x.low.abs().minimum(x.high.abs())).nan_to_num(0)) + count * about.eps
            may_overflow = total(x.size.log().abs().nan_to_num(0, 0)) > -math.log(about.tiny)
            return [first.widened(first.size * spread.expm1() + about.tiny).unless(may_overflow)]
        if op.combiner is MAX_SUM:
            spread = 2 * over(MAX, x.width)[0] + error + QUICK_ULPS * about.eps
            return [first, rest[0].widened(rest[0].size * spread.expm1())]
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

    def _scattered(self, op: Write) -> Bounds:
        offsets = self._indexed(Iota(outputs=op.outputs, value=op.index[0], lookups=op.lookups))
        target, value, extents = (
            comparable(self.known[op.target].low),
            self._operand(op.value),
            self.sizes.read(op.domain),
        )

        def written(start: torch.Tensor, x: torch.Tensor, combiner: Combiner | None) -> torch.Tensor:
            return scatter(start.clone(), offsets.low.expand(extents), x.expand(extents), combiner)

        def hits(mask: torch.Tensor) -> torch.Tensor:
            return written(torch.zeros_like(target, dtype=torch.int32), mask.int(), SUM)

        count = hits(torch.tensor(True, device=target.device))
        ends = (written(target, x, op.combiner) for x in (value.low, value.high))
        result = _hull(
            ends, (hits(value.is_open if op.combiner is PROD else value.unknown) > 0) | offsets.unknown.any()
        )
        if op.combiner is SUM and target.is_floating_point():
            slack = torch.finfo(op.target.dtype).eps * count * written(target.abs(), value.size, SUM)
            return result.widened(slack.where(count > 1, 0))
        return result.unless(count > 1) if op.combiner in (None, PROD) else result
