"""The work of a segment at the sizes of the explained call: its bytes and its arithmetic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fusile.host.program import Allocate
from fusile.ir.expr import ZERO, Expr, Var, ceil_div, product
from fusile.ir.matmul import SCALE_BLOCK, Dot, Grouping
from fusile.ir.ops import IndexMap, Tensor, Write, coordinates
from fusile.ir.segments import Segment
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.scratch import scratch_for_segment
from fusile.schedulers.analysis import transfers
from fusile.target import Launch
from fusile.tools.explanation.arithmetic import Arithmetic, arithmetic_of_kernel, elements

MOST_POSITIONS = 1 << 18  # The masks of loads are evaluated at no more than this many positions.


@dataclass(frozen=True)
class Workload:
    """A segment, the runner that holds its kernels, and the value of each size symbol."""

    segment: Segment
    runner: SegmentRunner | HandRunner
    hints: Mapping[Var, int]

    def launch(self) -> tuple[Launch, list[torch.Tensor]] | None:
        """Return the segment's launch and scratch tensors for it, or None if no valid ones can be made up."""
        segment = self.segment
        scratch = scratch_for_segment(segment, self.hints, is_dissolved=isinstance(self.runner, SegmentRunner))
        if scratch is None:
            return None
        sizes = tuple(size.evaluate(self.hints) for size in segment.sizes)
        return partial(self.runner, sizes), [scratch.memory[t] for t in segment.inputs + segment.outputs]

    def traffic(self) -> tuple[int, int]:
        """Return the bytes that must be read and written, if each element moves once.

        A matmul's kernel loads its operands many times, but they count once, as the rest comes from the cache. An index
        that is data is taken to select a different element each time.
        """
        fusion = self.segment.fusion
        if isinstance(self.runner, HandRunner):  # Its views are not dissolved into loads, so whole tensors count.
            return sum(map(self._bytes, fusion.input_tensors)), sum(map(self._bytes, fusion.output_tensors))
        loads: dict[object, list[IndexMap]] = {}
        for transfer in transfers(fusion):
            if isinstance(op := transfer.op, IndexMap):
                loads.setdefault((op.source, op.domain, op.lookups), []).append(op)
        read, written = Counter[Tensor](), Counter[Tensor]()  # These count elements.
        for run in self.segment.each_run(self.hints):
            for ops in loads.values():
                read[run.tensors[ops[0].source]] += _loaded(ops, run.sizes)
            for t, length in _matmul_reads(self._dots):
                read[run.tensors[t]] += int(length.evaluate(run.sizes))
            for t in self._read_whole:
                read[run.tensors[t]] += elements(run.tensors[t].shape, self.hints)
            for t in fusion.output_tensors:
                count, store = elements(t.shape, run.sizes), fusion.producers[t]
                written[run.tensors[t]] += count
                if isinstance(store, Write) and store.combiner:  # An atomic reads the old value too.
                    read[run.tensors[t]] += count
        return self._total_bytes(read), self._total_bytes(written)

    def workspace_bytes(self) -> int:
        """Return the size of the partial results that the segment's kernel leaves for its finishing kernel."""
        if (subprogram := self.runner.subprogram(self.segment.sizes)) is None:
            return 0
        program, arguments = subprogram
        symbols = [formal for formal in program.inputs if isinstance(formal, Var)]
        sizes = {symbol: int(size.evaluate(self.hints)) for symbol, size in zip(symbols, arguments, strict=True)}
        workspaces = [node.tensor for node in program.nodes if isinstance(node, Allocate)]
        return sum(elements(t.shape, sizes) * t.dtype.itemsize for t in workspaces)

    def arithmetic(self) -> list[Arithmetic]:
        """Return the arithmetic of the segment's matmuls. Their epilogues do not count."""
        runs = self.segment.each_run(self.hints)
        return [each for run in runs for each in arithmetic_of_kernel(self.segment.fusion.ops, run.sizes)]

    @property
    def _dots(self) -> list[Dot]:
        return [op for op in self.segment.fusion.ops if isinstance(op, Dot)]

    @property
    def _read_whole(self) -> list[Tensor]:
        """Return the inputs that ops other than loads, stores and matmuls read. All their elements count."""
        fusion = self.segment.fusion
        others = [op for op in fusion.ops if not isinstance(op, IndexMap | Write | Dot)]
        sources = {t for op in self._dots for t in op.sources}
        return [t for t in fusion.input_tensors if t in sources or any(t in op.inputs for op in others)]

    def _total_bytes(self, counts: Mapping[Tensor, int]) -> int:
        """Add up the bytes of so many elements of each tensor. Overlapping accesses never count more than all of it."""
        return sum(min(count * t.dtype.itemsize, self._bytes(t)) for t, count in counts.items())

    def _bytes(self, t: Tensor) -> int:
        return bytes_of(t, self.hints)


def bytes_of(t: Tensor, sizes: Mapping[Var, int]) -> int:
    """Return the bytes of a tensor's distinct elements, so that an expanded axis counts once."""
    distinct = [n for n, stride in zip(t.shape, t.strides, strict=True) if stride.evaluate(sizes)]
    return elements(distinct, sizes) * t.dtype.itemsize


def _matmul_reads(dots: Sequence[Dot]) -> list[tuple[Tensor, Expr]]:
    """Return each input that the matmuls read, with the number of its elements. Siblings read their first one once."""
    found: dict[object, tuple[Tensor, Expr]] = {}
    for op in dots:
        for side, (t, offset, step) in enumerate(zip(op.stored_operands, op.offsets, op.steps, strict=False)):
            count = product(op.extents_of(side))
            if step is not ZERO:
                count *= op.length
            if side == 1 and op.grouping is Grouping.ROWS:
                count *= op.groups
            found[t, offset, step, count] = t, count
        for side, (t, offset) in enumerate(zip(op.scales, op.scale_offsets, strict=True)):
            # Where many rows share a scale this counts too many, and the size of the tensor then bounds it.
            found[t, offset] = t, product(op.extents_of(side)) * ceil_div(op.length, SCALE_BLOCK)
        if op.ends:
            found[op.ends, op.ends_offset] = op.ends, op.groups
    return list(found.values())


def _loaded(loads: Sequence[IndexMap], sizes: Mapping[Var, int]) -> int:
    """Count the distinct elements that some loads of one tensor, all of one shape, reach together.

    The offsets are evaluated only along the axes that a mask tests, and are taken to differ along all others. In RoPE's
    `x + cat([-x[:, 4:], x[:, :4]], -1)`, the three loads reach 8 offsets along the last axis, so `x` counts once.
    """
    domain = loads[0].domain
    axes = {i: int(n.evaluate(sizes)) for i, n in zip(coordinates(domain), domain, strict=True) if isinstance(i, Var)}
    tested = [i for i in axes if any(i in op.mask.vars for op in loads)]
    shape = [axes[i] for i in tested]
    if loads[0].lookups or not 0 < math.prod(shape) <= MOST_POSITIONS:
        return len(loads) * elements(domain, sizes)
    numbers = torch.arange(math.prod(shape), device="cpu")
    at: dict[Var, int | torch.Tensor] = {**sizes, **dict.fromkeys(axes, 0)}
    for k, i in enumerate(tested):
        at[i] = numbers // math.prod(shape[k + 1 :]) % shape[k]
    zeros = torch.zeros_like(numbers)  # Adding these makes a vector even of an expression that is constant.
    reached: set[int] = set()
    for op in loads:
        offsets, is_live = zeros + op.index[0].evaluate(at), zeros + op.mask.evaluate(at) != 0
        reached.update(offsets[is_live].tolist())
    return len(reached) * elements(domain, sizes) // len(numbers)
