"""Recognizes a skinny matmul, enumerates its plans, and describes each to the cost model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ONE, ceil_div
from fusile.ir.mma import INSTRUCTIONS, MMA, WORD_BYTES, Instruction, matmul_operands
from fusile.ir.ops import Tensor
from fusile.schedulers.analysis import Analysis, Transfer, kinds, reductions
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import GridCost, Search
from fusile.schedulers.common.recompute import cost, passes, varies
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan, sources

# These constants are fitted like those of the cost model, to timed plans of the `quantized` benchmarks.
# The first group counts issue slots.
DECODING_INSTRUCTIONS = 2.53  # Each instruction of the weights' prologue takes this many.
MMA_INSTRUCTIONS = 5.34
WEIGHT_ACCESS = 1.3
PREFETCHED_ACCESS = 2.22  # A prefetched load takes this many more, for the copy from one iteration to the next.
TOKEN_ACCESS = 17.7
TOKEN_LINE = 13.6  # A load of tokens takes this many more for each line of the L1 cache that it touches.
ITERATION_INSTRUCTIONS = 62.5

# These are bytes.
RUN_OVERHEAD = 5.28  # Each contiguous run of weights that a warp loads costs this many more.
ITERATION_OVERHEAD = 12.9  # So does each run that a block loads in one iteration.
TOKEN_TRAFFIC = 0.0679  # Each byte of the tokens costs each block this many.

# These are microseconds in each iteration.
ITERATION_WAIT = 0.098
CACHE_LATENCY = 0.321  # This is added if the weights are prefetched and the tokens are not.
SQUEEZED_CACHE = 3.07  # This is added where shared memory leaves no room for the L1 cache.

# These are multiples of the cost model's CLOSING.
BLOCK_CLOSING = 0.988  # Adding a value of another warp takes this.
CLUSTER_JOINING = 58.7  # Each block of an SM takes this to meet one other block of its cluster.
CLUSTER_SENDING = 0.542  # Sending that block one value of each thread of a warp takes this.

RAGGED_INSTRUCTIONS = 2  # Each element of an operand takes these if K ends inside an instruction.
NEEDED_REGISTERS = 0.87  # With a prologue and several tiles along M, this share of the count is enough. Less spills.
LINE_BYTES = 128
MOST_TOKENS = 32  # A block takes at most this many.
ROW_PLAN_BYTES = 2  # For one token and weights of this many bytes, a row plan reads just as fast.
RUNS = (4, 8, 16, 32, 64)  # A thread may load this many adjacent terms.


@dataclass(frozen=True)
class SkinnyMatmulSearch(Search[SkinnyMatmulPlan]):
    device: Device
    dtype: torch.dtype
    sums: int  # This many matmuls share the kernel.
    axes: tuple[tuple[int, ...], tuple[int, ...]]  # These are the axes of N and of M.
    n: int
    m: int
    k: int
    others: int  # This is the batch size.
    weight_bytes: tuple[float, ...]  # For each load of the weights' side, these are its bytes for each weight.
    token_bytes: float  # The loads of the tokens' side move this many bytes for each of their elements.
    instructions: float  # The prologue takes this many for each weight.

    @staticmethod
    def of(analysis: Analysis, device: Device) -> SkinnyMatmulSearch | None:
        """Return the search, or None unless all reductions are matmuls of one shape, and this family is the fastest."""
        fusion, sums = analysis.fusion, reductions(analysis.fusion)
        pairs = []  # Each has the weights, which are the larger operand, and then the tokens.
        for op in sums:
            pair = matmul_operands(op, fusion.producers, converted=True)
            if pair is None:
                return None
            a, b = pair
            pairs.append((a, b) if analysis.count(_own(a, b)) >= analysis.count(_own(b, a)) else (b, a))
        forms = {(a.dtype, _own(a, b), _own(b, a)) for a, b in pairs}
        if len(forms) != 1 or len(kinds(fusion)) > 1 or passes(fusion, sums[0].axes) > 1:
            return None
        dtype, n_axes, m_axes = forms.pop()
        k_axes = sums[0].axes
        if not n_axes or set(k_axes) & {*n_axes, *m_axes}:
            return None

        # The weights, the tokens and the epilogue lie differently across a warp's lanes. A value that two of them use
        # must not vary along the axes where their layouts differ.
        weights, tokens = sources(fusion, (a for a, _ in pairs)), sources(fusion, (b for _, b in pairs))
        epilogue = sources(fusion, fusion.output_tensors)
        shared = [(weights & tokens, k_axes), (tokens & epilogue, (*m_axes, *k_axes)), (weights & epilogue, k_axes)]
        for tensors, axes in shared:
            if any(t in fusion.producers and varies(t.shape, axes) for t in tensors):
                return None

        others = [axis for axis in analysis.axes if axis not in (*n_axes, *m_axes, *k_axes)]
        weight_count = analysis.count([*others, *n_axes, *k_axes])
        token_count = analysis.count([*others, *m_axes, *k_axes])
        moving = [t for t in analysis.transfers if varies(t.op.out.shape, k_axes) and not _is_lookup(t, k_axes)]
        weight_loads = [t for t in moving if t.op.out in weights]
        weight_bytes = tuple(analysis.bytes(t) / weight_count for t in weight_loads)
        is_k_major = any(t.is_along(axis) for t in weight_loads for axis in k_axes)
        if not is_k_major or analysis.count(k_axes) <= RUNS[1]:
            return None
        if not m_axes and sum(weight_bytes) >= ROW_PLAN_BYTES * len(sums):
            return None
        prologue = (op for op in fusion.ops if op.out in weights)
        return SkinnyMatmulSearch(
            device,
            dtype,
            len(sums),
            (n_axes, m_axes),
            n=analysis.count(n_axes),
            m=analysis.count(m_axes),
            k=analysis.count(k_axes),
            others=analysis.count(others),
            weight_bytes=weight_bytes,
            token_bytes=sum(analysis.bytes(t) for t in moving if t.op.out in tokens) / token_count,
            instructions=sum(cost(op) * analysis.count(analysis.axes, op.domain) for op in prologue) / weight_count,
        )

    def plans(self, pressure: int) -> Iterator[SkinnyMatmulPlan]:
        for instruction in INSTRUCTIONS.values():
            if self.dtype not in instruction.types:
                continue
            for plan in self._forms(instruction):
                blocks_per_sm = cost_model.occupancy(self.device, plan.warps * WARP, self._registers(plan) + pressure)
                blocks_per_sm = min(blocks_per_sm, self.device.shared_per_block // self._shared_bytes(plan))
                if blocks_per_sm:
                    yield replace(plan, blocks_per_sm=blocks_per_sm)

    def _forms(self, instruction: Instruction) -> Iterator[SkinnyMatmulPlan]:
        """Yield the plans in which every tile and every warp has work, before their occupancy is known."""
        height, width, lanes = SkinnyMatmulPlan(instruction.name, *self.axes, 1, 1, 1, 1).tile
        m_tiles = ceil_div(min(self.m, MOST_TOKENS), width)
        # A thread's run of weights should take between half a 16-byte load and two.
        terms_per_load = VECTOR_BYTES / max(self.weight_bytes)
        fitting = [n for n in RUNS if instruction.terms(self.dtype) <= n < self.k]
        runs = [n for n in fitting if terms_per_load / 2 <= n <= 2 * terms_per_load] or fitting[-1:]
        clusters = cost_model.clusters(self.device)
        choices = itertools.product(runs, range(1, 9), (1, 2, 4, 8, 16), (1, 2, 4), clusters, range(3))
        for run, n_tiles, warps, unroll, cluster, prefetch in choices:
            iterations = ceil_div(self.k, run * lanes * unroll * warps * cluster)
            is_busy = (n_tiles - 1) * height < self.n and (unroll * warps * cluster - 1) * run * lanes < self.k
            if is_busy and (iterations > 1 or not prefetch):
                yield SkinnyMatmulPlan(
                    instruction.name, *self.axes, n_tiles, m_tiles, warps, run, unroll, cluster, prefetch
                )

    def _rows(self, plan: SkinnyMatmulPlan) -> int:
        """Count the rows of the weights that one thread loads."""
        return plan.n_tiles * (2 if plan.instruction == MMA.name else 1)

    def _results(self, plan: SkinnyMatmulPlan) -> int:
        """Count the accumulators of one thread."""
        return self.sums * self._rows(plan) * plan.m_tiles * (2 if plan.instruction == MMA.name else 1)

    def _shared_bytes(self, plan: SkinnyMatmulPlan) -> int:
        return self._results(plan) * WORD_BYTES * WARP * plan.warps * plan.cluster

    def _registers(self, plan: SkinnyMatmulPlan) -> int:
        per_row = sum(ceil_div(int(plan.vector_width * size), WORD_BYTES) for size in self.weight_bytes)
        weights = per_row * self._rows(plan) * plan.unroll
        if plan.prefetch >= 1:
            weights *= 2
        # Unless the tokens are prefetched, ptxas loads them late, and only one run of them is live.
        tokens = int(plan.vector_width * self.token_bytes * plan.m_tiles) // WORD_BYTES
        if plan.prefetch >= 2:
            tokens *= 2 * plan.unroll
        share = NEEDED_REGISTERS if self.instructions and plan.m_tiles > 1 else 1
        return int(cost_model.registers(weights + tokens + self._results(plan), loops=True) * share)

    def _instructions(self, plan: SkinnyMatmulPlan) -> float:
        """Estimate the issue slots that a thread takes for one run along K."""
        instruction, run, width = INSTRUCTIONS[plan.instruction], plan.vector_width, plan.tile[1]
        ragged = RAGGED_INSTRUCTIONS if self.k % (run * instruction.lanes) else 0
        prologue = self._rows(plan) * run * (self.instructions * DECODING_INSTRUCTIONS + ragged)

        steps = self.sums * plan.n_tiles * plan.m_tiles * run // instruction.terms(self.dtype)
        multiplying = steps * (MMA_INSTRUCTIONS if instruction is MMA else 1)

        accesses = self._rows(plan) * sum(ceil_div(int(run * size), VECTOR_BYTES) for size in self.weight_bytes)
        weights = accesses * (WEIGHT_ACCESS + (PREFETCHED_ACCESS if plan.prefetch else 0))

        lines = ceil_div(int(run * instruction.lanes * self.token_bytes), LINE_BYTES)
        token_access = TOKEN_ACCESS + TOKEN_LINE * lines * min(self.m, width) / width
        tokens = plan.m_tiles * ceil_div(int(run * self.token_bytes), VECTOR_BYTES) * token_access
        return prologue + multiplying + weights + tokens

    def cost(self, plan: SkinnyMatmulPlan) -> GridCost:
        height, width, lanes = plan.tile
        weight_reads = ceil_div(self.m, width * plan.m_tiles) * self.others  # Each block along M reads a matrix again.
        tiles = ceil_div(self.n, height * plan.n_tiles) * weight_reads
        run_bytes = plan.vector_width * lanes * max(self.weight_bytes)
        scattering = 1 + RUN_OVERHEAD / run_bytes + ITERATION_OVERHEAD / (run_bytes * plan.unroll * plan.warps)
        token_traffic = min(self.m, width * plan.m_tiles) * self.token_bytes * TOKEN_TRAFFIC

        # At the end, the lanes, the warps and the blocks that split K add up their accumulators.
        shuffles = (lanes // INSTRUCTIONS[plan.instruction].lanes - 1).bit_length()
        added = shuffles + plan.warps * plan.cluster
        waves = ceil_div(tiles, cost_model.slots(self.device, plan.blocks_per_sm, plan.cluster))
        crowd = tiles * plan.cluster / self.device.sms  # Each SM runs this many blocks in all.
        exchange = crowd * (plan.cluster - 1) * (CLUSTER_JOINING + self._results(plan) * plan.warps * CLUSTER_SENDING)
        squeezed = self._shared_bytes(plan) * min(crowd, plan.blocks_per_sm) / self.device.shared_per_block
        return GridCost(
            blocks=tiles * plan.cluster,
            threads=plan.warps * WARP,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=self.k * (self.n * weight_reads * sum(self.weight_bytes) * scattering + tiles * token_traffic),
            instructions=self._instructions(plan) * plan.unroll + ITERATION_INSTRUCTIONS,
            wait=ITERATION_WAIT + (CACHE_LATENCY if plan.prefetch == 1 else 0) + SQUEEZED_CACHE * squeezed**2,
            iterations=ceil_div(self.k, plan.vector_width * lanes * plan.unroll * plan.warps * plan.cluster),
            overlapped=plan.prefetch > 0,
            closing=self._results(plan) * added * waves * BLOCK_CLOSING + exchange,
        )


def _own(t: Tensor, other: Tensor) -> tuple[int, ...]:
    """Return the axes that `t` has and `other` lacks."""
    return tuple(k for k, (n, m) in enumerate(zip(t.shape, other.shape, strict=True)) if n is not ONE and m is ONE)


def _is_lookup(transfer: Transfer, summed: tuple[int, ...]) -> bool:
    """Return whether it is a gather with an index for each term, as from a table of dequantized values."""
    return transfer.is_load and any(varies(t.shape, summed) for t in transfer.op.inputs[1:])
