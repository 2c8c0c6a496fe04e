"""Which segments are products for tensor cores, the plans that one could take, and the time of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ONE, ceil_div
from fusile.ir.mma import INSTRUCTIONS, MMA, WORD_BYTES, factors
from fusile.ir.ops import Tensor, Write
from fusile.schedulers.analysis import Analysis, Transfer, kinds, reductions
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import Run, Work
from fusile.schedulers.common.recompute import cost, passes, varies
from fusile.schedulers.skinny_matmul.plan import ProductPlan, sources

# Fitted like those of the cost model, to timed plans of the `quantized` benchmarks. First, in issue slots:
DECODING_INSTRUCTIONS = 2.53  # one that computes the large factor
MMA_INSTRUCTIONS = 5.34
ROW_ACCESS = 1.3
PREFETCHED_ACCESS = 2.22  # more, for the copy from one turn to the next
COLUMN_ACCESS = 17.7
COLUMN_LINE = 13.6  # more, for each line of the L1 cache that the lanes along the sum touch
TURN_INSTRUCTIONS = 62.5
# Bytes
RUN_OVERHEAD = 5.28  # to start what a warp loads of a row
TURN_OVERHEAD = 12.9  # and what a block loads of it in one turn
COLUMN_TRAFFIC = 0.0679  # what a byte of the small factor costs each block
# Microseconds in each turn
TURN_WAIT = 0.098
CACHE_LATENCY = 0.321  # more, for a small factor that comes after the large one
SQUEEZED_CACHE = 3.07  # more, where shared memory leaves no room for the L1 cache
# Over the cost of adding a value in a column kernel
BLOCK_CLOSING = 0.988  # to add one of another warp
CLUSTER_JOINING = 58.7  # for each block of an SM, to meet one other of its cluster
CLUSTER_SENDING = 0.542  # and to send that block a value of each thread of a warp

RAGGED_INSTRUCTIONS = 2  # for each element of a factor, where the sum ends inside an instruction
NEEDED_REGISTERS = 0.87  # of those counted, with a decoded factor and several tiles of columns; fewer often spill
LINE_BYTES = 128
MOST_COLUMNS = 32  # for each block
ROW_PLAN_BYTES = 2  # for each term of a sum; with so many and one column, a row plan reads as fast
RUNS = (4, 8, 16, 32, 64)  # adjacent terms for a thread


@dataclass(frozen=True)
class ProductWork(Work[ProductPlan]):
    device: Device
    dtype: torch.dtype
    sums: int
    axes: tuple[tuple[int, ...], tuple[int, ...]]  # of the rows and of the columns
    rows: int
    columns: int
    terms: int
    others: int  # independent products
    streams: tuple[float, ...]  # for each load of the rows, its bytes for each term
    column_bytes: float  # of all loads, for each term of a column
    instructions: float  # for each term of a row

    @staticmethod
    def of(analysis: Analysis, device: Device) -> ProductWork | None:
        """Nothing unless all reductions are products that lie alike, and the other families would be slower."""
        fusion, sums = analysis.fusion, reductions(analysis.fusion)
        pairs = [pair for op in sums if (pair := factors(op, fusion.producers, converted=True))]
        if not pairs or len(pairs) < len(sums) or len(kinds(fusion)) > 1 or passes(fusion, sums[0].axes) > 1:
            return None
        pairs = [(a, b) if analysis.count(_own(a, b)) >= analysis.count(_own(b, a)) else (b, a) for a, b in pairs]
        (dtype, rows, columns), *unlike = {(a.dtype, _own(a, b), _own(b, a)) for a, b in pairs}
        summed, (large, small) = sums[0].axes, (sources(fusion, side) for side in zip(*pairs, strict=True))
        if unlike or not rows or set(summed) & {*rows, *columns} or any(isinstance(op, Write) for op in fusion.ops):
            return None
        # A value is held by the lanes that one of its users wants.
        after = sources(fusion, fusion.output_tensors)
        shared = [(large & small, summed), (small & after, (*columns, *summed)), (large & after, summed)]
        if any(t in fusion.producers and varies(t.shape, axes) for tensors, axes in shared for t in tensors):
            return None

        others = [axis for axis in analysis.axes if axis not in (*rows, *columns, *summed)]
        each = analysis.count([*others, *rows, *summed]), analysis.count([*others, *columns, *summed])
        moving = [t for t in analysis.transfers if varies(t.op.out.shape, summed) and not _is_lookup(t, summed)]
        loads = [[t for t in moving if t.op.out in side] for side in (large, small)]
        streams = tuple(analysis.bytes(t) / each[0] for t in loads[0])
        is_streamed = any(t.is_along(axis) for t in loads[0] for axis in summed)
        if not is_streamed or analysis.count(summed) <= RUNS[1]:
            return None
        if not columns and sum(streams) >= ROW_PLAN_BYTES * len(sums):
            return None
        computed = (op for op in fusion.ops if op.out in large)
        return ProductWork(
            device,
            dtype,
            len(sums),
            (rows, columns),
            rows=analysis.count(rows),
            columns=analysis.count(columns),
            terms=analysis.count(summed),
            others=analysis.count(others),
            streams=streams,
            column_bytes=sum(map(analysis.bytes, loads[1])) / each[1],
            instructions=sum(cost(op) * analysis.count(analysis.axes, op.domain) for op in computed) / each[0],
        )

    def plans(self, pressure: int) -> Iterator[ProductPlan]:
        vector = VECTOR_BYTES / max(self.streams)  # terms
        for instruction in (i for i in INSTRUCTIONS.values() if self.dtype in i.types):
            base = ProductPlan(instruction.name, *self.axes, 1, 1, 1, 1)
            height, width, lanes = base.tile
            base = replace(base, width=ceil_div(min(self.columns, MOST_COLUMNS), width))
            fitting = [n for n in RUNS if instruction.terms(self.dtype) <= n < self.terms]
            runs = [n for n in fitting if vector <= 2 * n <= 4 * vector] or fitting[-1:]
            for run, tiles, warps, batch, cluster, prefetch in itertools.product(
                runs,
                range(1, 9),
                (1, 2, 4, 8, 16),
                (1, 2, 4),
                cost_model.clusters(self.device),
                range(3),
            ):
                turns = ceil_div(self.terms, run * lanes * batch * warps * cluster)
                is_busy = (tiles - 1) * height < self.rows and (batch * warps * cluster - 1) * run * lanes < self.terms
                if is_busy and (turns > 1 or not prefetch):
                    plan = replace(
                        base, tiles=tiles, warps=warps, lanes=run, batch=batch, cluster=cluster, prefetch=prefetch
                    )
                    resident = cost_model.residents(self.device, warps * WARP, self._registers(plan) + pressure)
                    room = self.device.shared_per_block // self._shared_bytes(plan)
                    if resident and room:
                        yield replace(plan, resident=min(resident, room))

    def _rows(self, plan: ProductPlan) -> int:
        """That a thread loads."""
        return plan.tiles * (2 if plan.instruction == MMA.name else 1)

    def _results(self, plan: ProductPlan) -> int:
        return self.sums * self._rows(plan) * plan.width * (2 if plan.instruction == MMA.name else 1)

    def _shared_bytes(self, plan: ProductPlan) -> int:
        return self._results(plan) * WORD_BYTES * WARP * plan.warps * plan.cluster

    def _registers(self, plan: ProductPlan) -> int:
        rows = sum(ceil_div(int(plan.lanes * size), WORD_BYTES) for size in self.streams) * self._rows(plan)
        columns = int(plan.lanes * self.column_bytes * plan.width) // WORD_BYTES
        columns *= 2 * plan.batch if plan.prefetch > 1 else 1  # the compiler loads them late, if it may
        words = plan.batch * rows * (1 + (plan.prefetch > 0)) + columns
        share = NEEDED_REGISTERS if self.instructions and plan.width > 1 else 1
        return int(cost_model.registers(words + self._results(plan), loops=True) * share)

    def run(self, plan: ProductPlan) -> Run:
        (height, width, lanes), instruction = plan.tile, INSTRUCTIONS[plan.instruction]
        matrices = ceil_div(self.columns, width * plan.width) * self.others  # that are read
        tiles = ceil_div(self.rows, height * plan.tiles) * matrices
        run = plan.lanes * lanes * max(self.streams)
        scattering = 1 + RUN_OVERHEAD / run + TURN_OVERHEAD / (run * plan.batch * plan.warps)
        columns = min(self.columns, width * plan.width) * self.column_bytes * COLUMN_TRAFFIC

        accesses = self._rows(plan) * sum(ceil_div(int(plan.lanes * size), VECTOR_BYTES) for size in self.streams)
        lines = ceil_div(int(plan.lanes * instruction.lanes * self.column_bytes), LINE_BYTES)
        column_access = COLUMN_ACCESS + COLUMN_LINE * lines * min(self.columns, width) / width
        ragged = RAGGED_INSTRUCTIONS * bool(self.terms % (plan.lanes * instruction.lanes))
        steps = self.sums * plan.tiles * plan.width * plan.lanes // instruction.terms(self.dtype)
        each = (
            self._rows(plan) * plan.lanes * (self.instructions * DECODING_INSTRUCTIONS + ragged)
            + steps * (MMA_INSTRUCTIONS if instruction is MMA else 1)
            + accesses * (ROW_ACCESS + PREFETCHED_ACCESS * (plan.prefetch > 0))
            + plan.width * ceil_div(int(plan.lanes * self.column_bytes), VECTOR_BYTES) * column_access
        )
        added = (lanes // instruction.lanes - 1).bit_length() + plan.warps * plan.cluster
        waves = ceil_div(tiles, cost_model.slots(self.device, plan.resident, plan.cluster))
        crowd = tiles * plan.cluster / self.device.sms
        exchange = crowd * (plan.cluster - 1) * (CLUSTER_JOINING + self._results(plan) * plan.warps * CLUSTER_SENDING)
        squeezed = self._shared_bytes(plan) * min(crowd, plan.resident) / self.device.shared_per_block
        return Run(
            blocks=tiles * plan.cluster,
            threads=plan.warps * WARP,
            resident=plan.resident,
            cluster=plan.cluster,
            bytes=self.terms * (self.rows * matrices * sum(self.streams) * scattering + tiles * columns),
            instructions=each * plan.batch + TURN_INSTRUCTIONS,
            wait=TURN_WAIT + CACHE_LATENCY * (plan.prefetch == 1) + SQUEEZED_CACHE * squeezed**2,
            turns=ceil_div(self.terms, plan.lanes * lanes * plan.batch * plan.warps * plan.cluster),
            overlapped=plan.prefetch > 0,
            closing=self._results(plan) * added * waves * BLOCK_CLOSING + exchange,
        )


def _own(t: Tensor, other: Tensor) -> tuple[int, ...]:
    return tuple(k for k, (n, m) in enumerate(zip(t.shape, other.shape, strict=True)) if n is not ONE and m is ONE)


def _is_lookup(transfer: Transfer, summed: tuple[int, ...]) -> bool:
    """Whether each term has an index of its own, as into a table of values."""
    return transfer.is_load and any(varies(t.shape, summed) for t in transfer.op.inputs[1:])
