"""Which segments are products for tensor cores, the plans that one could take, and the time of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ONE, ceil_div
from fusile.ir.mma import INSTRUCTIONS, MMA, WORD_BYTES, matmul_operands
from fusile.ir.ops import Tensor, Write
from fusile.schedulers.analysis import Analysis, Transfer, kinds, reductions
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import GridCost, Search
from fusile.schedulers.common.recompute import cost, passes, varies
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan, sources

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
class SkinnyMatmulSearch(Search[SkinnyMatmulPlan]):
    device: Device
    dtype: torch.dtype
    sums: int
    axes: tuple[tuple[int, ...], tuple[int, ...]]  # of the rows and of the columns
    n: int
    m: int
    k: int
    others: int  # independent products
    weight_bytes: tuple[float, ...]  # for each load of the rows, its bytes for each term
    token_bytes: float  # of all loads, for each term of a column
    instructions: float  # for each term of a row

    @staticmethod
    def of(analysis: Analysis, device: Device) -> SkinnyMatmulSearch | None:
        """Nothing unless all reductions are products that lie alike, and the other families would be slower."""
        fusion, sums = analysis.fusion, reductions(analysis.fusion)
        pairs = [pair for op in sums if (pair := matmul_operands(op, fusion.producers, converted=True))]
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
        weight_bytes = tuple(analysis.bytes(t) / each[0] for t in loads[0])
        is_streamed = any(t.is_along(axis) for t in loads[0] for axis in summed)
        if not is_streamed or analysis.count(summed) <= RUNS[1]:
            return None
        if not columns and sum(weight_bytes) >= ROW_PLAN_BYTES * len(sums):
            return None
        computed = (op for op in fusion.ops if op.out in large)
        return SkinnyMatmulSearch(
            device,
            dtype,
            len(sums),
            (rows, columns),
            n=analysis.count(rows),
            m=analysis.count(columns),
            k=analysis.count(summed),
            others=analysis.count(others),
            weight_bytes=weight_bytes,
            token_bytes=sum(map(analysis.bytes, loads[1])) / each[1],
            instructions=sum(cost(op) * analysis.count(analysis.axes, op.domain) for op in computed) / each[0],
        )

    def plans(self, pressure: int) -> Iterator[SkinnyMatmulPlan]:
        vector = VECTOR_BYTES / max(self.weight_bytes)  # terms
        for instruction in (i for i in INSTRUCTIONS.values() if self.dtype in i.types):
            base = SkinnyMatmulPlan(instruction.name, *self.axes, 1, 1, 1, 1)
            height, width, lanes = base.tile
            base = replace(base, m_tiles=ceil_div(min(self.m, MOST_COLUMNS), width))
            fitting = [n for n in RUNS if instruction.terms(self.dtype) <= n < self.k]
            runs = [n for n in fitting if vector <= 2 * n <= 4 * vector] or fitting[-1:]
            for run, tiles, warps, unroll, cluster, prefetch in itertools.product(
                runs,
                range(1, 9),
                (1, 2, 4, 8, 16),
                (1, 2, 4),
                cost_model.clusters(self.device),
                range(3),
            ):
                iterations = ceil_div(self.k, run * lanes * unroll * warps * cluster)
                is_busy = (tiles - 1) * height < self.n and (unroll * warps * cluster - 1) * run * lanes < self.k
                if is_busy and (iterations > 1 or not prefetch):
                    plan = replace(
                        base,
                        n_tiles=tiles,
                        warps=warps,
                        vector_width=run,
                        unroll=unroll,
                        cluster=cluster,
                        prefetch=prefetch,
                    )
                    blocks_per_sm = cost_model.occupancy(self.device, warps * WARP, self._registers(plan) + pressure)
                    room = self.device.shared_per_block // self._shared_bytes(plan)
                    if blocks_per_sm and room:
                        yield replace(plan, blocks_per_sm=min(blocks_per_sm, room))

    def _rows(self, plan: SkinnyMatmulPlan) -> int:
        """That a thread loads."""
        return plan.n_tiles * (2 if plan.instruction == MMA.name else 1)

    def _results(self, plan: SkinnyMatmulPlan) -> int:
        return self.sums * self._rows(plan) * plan.m_tiles * (2 if plan.instruction == MMA.name else 1)

    def _shared_bytes(self, plan: SkinnyMatmulPlan) -> int:
        return self._results(plan) * WORD_BYTES * WARP * plan.warps * plan.cluster

    def _registers(self, plan: SkinnyMatmulPlan) -> int:
        rows = sum(ceil_div(int(plan.vector_width * size), WORD_BYTES) for size in self.weight_bytes) * self._rows(plan)
        columns = int(plan.vector_width * self.token_bytes * plan.m_tiles) // WORD_BYTES
        columns *= 2 * plan.unroll if plan.prefetch > 1 else 1  # the compiler loads them late, if it may
        words = plan.unroll * rows * (1 + (plan.prefetch > 0)) + columns
        share = NEEDED_REGISTERS if self.instructions and plan.m_tiles > 1 else 1
        return int(cost_model.registers(words + self._results(plan), loops=True) * share)

    def cost(self, plan: SkinnyMatmulPlan) -> GridCost:
        (height, width, lanes), instruction = plan.tile, INSTRUCTIONS[plan.instruction]
        matrices = ceil_div(self.m, width * plan.m_tiles) * self.others  # that are read
        tiles = ceil_div(self.n, height * plan.n_tiles) * matrices
        run = plan.vector_width * lanes * max(self.weight_bytes)
        scattering = 1 + RUN_OVERHEAD / run + TURN_OVERHEAD / (run * plan.unroll * plan.warps)
        columns = min(self.m, width * plan.m_tiles) * self.token_bytes * COLUMN_TRAFFIC

        accesses = self._rows(plan) * sum(
            ceil_div(int(plan.vector_width * size), VECTOR_BYTES) for size in self.weight_bytes
        )
        lines = ceil_div(int(plan.vector_width * instruction.lanes * self.token_bytes), LINE_BYTES)
        column_access = COLUMN_ACCESS + COLUMN_LINE * lines * min(self.m, width) / width
        ragged = RAGGED_INSTRUCTIONS * bool(self.k % (plan.vector_width * instruction.lanes))
        steps = self.sums * plan.n_tiles * plan.m_tiles * plan.vector_width // instruction.terms(self.dtype)
        each = (
            self._rows(plan) * plan.vector_width * (self.instructions * DECODING_INSTRUCTIONS + ragged)
            + steps * (MMA_INSTRUCTIONS if instruction is MMA else 1)
            + accesses * (ROW_ACCESS + PREFETCHED_ACCESS * (plan.prefetch > 0))
            + plan.m_tiles * ceil_div(int(plan.vector_width * self.token_bytes), VECTOR_BYTES) * column_access
        )
        added = (lanes // instruction.lanes - 1).bit_length() + plan.warps * plan.cluster
        waves = ceil_div(tiles, cost_model.slots(self.device, plan.blocks_per_sm, plan.cluster))
        crowd = tiles * plan.cluster / self.device.sms
        exchange = crowd * (plan.cluster - 1) * (CLUSTER_JOINING + self._results(plan) * plan.warps * CLUSTER_SENDING)
        squeezed = self._shared_bytes(plan) * min(crowd, plan.blocks_per_sm) / self.device.shared_per_block
        return GridCost(
            blocks=tiles * plan.cluster,
            threads=plan.warps * WARP,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=self.k * (self.n * matrices * sum(self.weight_bytes) * scattering + tiles * columns),
            instructions=each * plan.unroll + TURN_INSTRUCTIONS,
            wait=TURN_WAIT + CACHE_LATENCY * (plan.prefetch == 1) + SQUEEZED_CACHE * squeezed**2,
            iterations=ceil_div(self.k, plan.vector_width * lanes * plan.unroll * plan.warps * plan.cluster),
            overlapped=plan.prefetch > 0,
            closing=self._results(plan) * added * waves * BLOCK_CLOSING + exchange,
        )


def _own(t: Tensor, other: Tensor) -> tuple[int, ...]:
    return tuple(k for k, (n, m) in enumerate(zip(t.shape, other.shape, strict=True)) if n is not ONE and m is ONE)


def _is_lookup(transfer: Transfer, summed: tuple[int, ...]) -> bool:
    """Whether each term has an index of its own, as into a table of values."""
    return transfer.is_load and any(varies(t.shape, summed) for t in transfer.op.inputs[1:])
