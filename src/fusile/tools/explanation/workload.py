"""A segment at the sizes of the explained call, and the bytes that it has to move."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from fusile.ir.expr import Expr, Var
from fusile.ir.ops import IndexMap, Tensor, Write, coordinates
from fusile.ir.segments import Segment, runs
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.schedulers.analysis import transfers

MOST_POSITIONS = 1 << 18  # at which masks are evaluated


@dataclass(frozen=True)
class Run:
    """One of a batch, or else the only one."""

    tensors: Mapping[Tensor, Tensor]  # the program's, for each input and output of the segment's fusion
    sizes: Mapping[Var, int]  # of the fusion's symbols


@dataclass(frozen=True)
class Workload:
    segment: Segment
    runner: SegmentRunner | HandRunner
    hints: Mapping[Var, int]

    def runs(self) -> Iterator[Run]:
        segment, fusion = self.segment, self.segment.fusion
        batch = runs(segment.inputs, segment.count), runs(segment.outputs, segment.count)
        values = runs([size.evaluate(self.hints) for size in segment.sizes], segment.count)
        for inputs, outputs, sizes in zip(*batch, values, strict=True):
            tensors = zip(fusion.input_tensors + fusion.output_tensors, (*inputs, *outputs), strict=True)
            yield Run(dict(tensors), dict(zip(fusion.sizes, sizes, strict=True)))

    def traffic(self) -> tuple[int, int]:
        """The bytes read and written, each element once. Data is taken to index a different element each time."""
        fusion = self.segment.fusion
        if isinstance(self.runner, HandRunner):  # its views are not dissolved into loads
            return sum(map(self._bytes, fusion.input_tensors)), sum(map(self._bytes, fusion.output_tensors))
        loads: dict[object, list[IndexMap]] = {}
        for op in (t.op for t in transfers(fusion) if isinstance(t.op, IndexMap)):
            loads.setdefault((op.source, op.domain, op.lookups), []).append(op)
        read, written = Counter[Tensor](), Counter[Tensor]()
        for run in self.runs():
            for ops in loads.values():
                read[run.tensors[ops[0].source]] += _loaded(ops, run.sizes)
            for t in fusion.output_tensors:
                written[run.tensors[t]] += (count := _count(t.shape, run.sizes))
                if isinstance(store := fusion.producers[t], Write) and store.combiner:
                    read[run.tensors[t]] += count
        first, second = (sum(min(n * t.dtype.itemsize, self._bytes(t)) for t, n in c.items()) for c in (read, written))
        return first, second

    def _bytes(self, t: Tensor) -> int:
        distinct = [n for n, stride in zip(t.shape, t.strides, strict=True) if stride.evaluate(self.hints)]
        return _count(distinct, self.hints) * t.dtype.itemsize


def _count(shape: Sequence[Expr], sizes: Mapping[Var, int]) -> int:
    return math.prod(int(n.evaluate(sizes)) for n in shape)


def _loaded(loads: Sequence[IndexMap], sizes: Mapping[Var, int]) -> int:
    """The elements that loads of one tensor and shape reach. They are told apart along the axes that masks test."""
    domain = loads[0].domain
    axes = {i: int(n.evaluate(sizes)) for i, n in zip(coordinates(domain), domain, strict=True) if isinstance(i, Var)}
    tested = [i for i in axes if any(i in op.mask.vars for op in loads)]
    shape = [axes[i] for i in tested]
    if loads[0].lookups or not 0 < math.prod(shape) <= MOST_POSITIONS:
        return len(loads) * _count(domain, sizes)
    numbers = torch.arange(math.prod(shape), device="cpu")
    at: dict[Var, int | torch.Tensor] = {**sizes, **dict.fromkeys(axes, 0)}
    at |= {i: numbers // math.prod(shape[k + 1 :]) % shape[k] for k, i in enumerate(tested)}
    zeros = torch.zeros_like(numbers)
    offsets = [(zeros + op.index[0].evaluate(at))[zeros + op.mask.evaluate(at) != 0] for op in loads]
    return len(set(torch.cat(offsets).tolist())) * _count(domain, sizes) // len(numbers)
