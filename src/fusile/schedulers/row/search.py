"""Enumerates the row plans that a segment could take, and describes each to the cost model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusile.ir.device import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.schedulers.analysis import Analysis, Vectors, block_axes
from fusile.schedulers.common import cache_reuse, cost_model
from fusile.schedulers.common.cost_model import Demand, GridCost, Search
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.row.plan import RowPlan, roles

MANY_ROWS = 1024  # A sample with this many rows may have blocks of its own, of which the last is ragged.
TINY_ROW = 8  # With a thread for each row this short, small blocks would end faster than an SM can start them.
LONG_ROW = 4096  # In a row of this many elements, the ragged edges that shifting makes cost nothing.
# In a row with blocks, a thread takes this many adjacent bytes, and does the scalar work once for them.
RUN_BYTES = 2 * VECTOR_BYTES


def _whole_blocks(analysis: Analysis, row: tuple[int, ...], block: int) -> Vectors:
    """Return vectors that hold whole blocks of `block` elements, so that one thread can reduce each block alone."""
    widest = max((t.itemsize for t in analysis.full_size), default=4)
    vector_width = block * max(min(RUN_BYTES // widest, analysis.count(row)) // block, 1)
    accesses = sum(
        ceil_div(vector_width * analysis.bytes(t), analysis.count(analysis.axes) * VECTOR_BYTES)
        for t in analysis.transfers
    )
    return Vectors(vector_width, False, ceil_div(analysis.count(row), vector_width), 1, accesses)


@dataclass(frozen=True)
class RowSearch(Search[RowPlan]):
    device: Device
    vectors: dict[bool, Vectors]  # These are the ways to divide one row, by whether they are shifted.
    axes: int  # A row has this many axes.
    others: int  # This is the number of rows, or of groups of rows if columns are reduced too.
    walked: int  # Each such group has this many rows. It is zero if no columns are reduced.
    one_pass: Demand
    two_passes: Demand
    may_loop: bool
    batch_axes: tuple[int, ...]

    @staticmethod
    def of(analysis: Analysis, device: Device, shifted: bool | None = None) -> RowSearch:
        """Make the search. `shifted` restricts it to plans that are shifted, or to those that are not."""
        row, walked, others = roles(analysis.fusion)
        if blocks := block_axes(analysis.fusion):
            cuts = [_whole_blocks(analysis, row, analysis.count(sorted(blocks)))]
        elif shifted is not None or walked:
            # A thread that walks down the rows must keep its columns, and a shift would change them in each row.
            cuts = [analysis.vectors(row, shifted=bool(shifted))]
        else:
            cuts = [analysis.best_vectors(row)]
            if analysis.count(row[-1:]) < LONG_ROW:
                cuts.append(analysis.vectors(row))
        counts = analysis.count(others), analysis.count(walked) if walked else 0
        demands = Demand.both(analysis, row)
        # A second pass would read what the first has overwritten.
        rereads = demands[0].passes > 1 and any(t.memory in analysis.fusion.overwritten for t in analysis.full_size)
        may_loop = not walked and not rereads
        batch = cache_reuse.batch_axes(analysis, device)
        if walked or not set(batch) < set(others) or analysis.count(others[len(batch) :]) < MANY_ROWS:
            batch = ()
        return RowSearch(device, {cut.shifted: cut for cut in cuts}, len(row), *counts, *demands, may_loop, batch)

    def plans(self, pressure: int) -> Iterator[RowPlan]:
        for vectors in self.vectors.values():
            is_isolated = pressure > 0 and self.two_passes.passes > 1
            plans = [replace(plan, isolated=is_isolated) for plan in self._persistent(vectors)]
            if self.may_loop:
                plans += self._looped(vectors)
            for plan in plans:
                blocks_per_sm = cost_model.occupancy(self.device, plan.threads, self._registers(plan) + pressure)
                if blocks_per_sm:
                    yield from self._spread(replace(plan, batch_axes=self.batch_axes, blocks_per_sm=blocks_per_sm))

    def _demand(self, plan: RowPlan) -> Demand:
        return self.one_pass if plan.looped or plan.online else self.two_passes

    def _persistent(self, vectors: Vectors) -> Iterator[RowPlan]:
        """Yield the plans that hold the row in registers. A flag is tried only where it could change the kernel."""
        onlines = {False, self.one_pass != self.two_passes}
        keeps = {False, bool(self.one_pass.weights) and not vectors.shifted}
        prefetches = {False, bool(self.walked)}
        most_rows = power_of_two(self.walked or self.others)
        for cluster in cost_model.clusters(self.device):
            per_block = ceil_div(vectors.count, cluster)
            for threads in self._thread_counts(per_block, vectors.width):
                if cluster > 1 and threads < 4 * WARP:
                    continue
                is_tiny = threads == 1 and vectors.count * vectors.width <= TINY_ROW
                block_sizes = (128, 256, 512) if self.walked or is_tiny else (128,)
                row_counts = sorted({max(min(size // threads, most_rows), 1) for size in block_sizes})
                unroll = ceil_div(per_block, threads)
                base = RowPlan(vectors.width, threads, 1, unroll, cluster, shifted=vectors.shifted)
                for rows, online, keep, prefetch in itertools.product(row_counts, onlines, keeps, prefetches):
                    yield replace(base, rows_per_block=rows, online=online, keeps_weights=keep, prefetch=prefetch)

    def _thread_counts(self, vectors: int, width: int) -> list[int]:
        """Return the numbers of threads that could hold this many vectors: powers of two, or else whole warps."""
        largest = min(MAX_BLOCK_THREADS, self.device.threads_per_sm)
        most_unroll = 16 if width > 2 else 32
        needed = {ceil_div(vectors, unroll) for unroll in range(1, most_unroll + 1)}
        counts = {power_of_two(n) if n <= WARP else ceil_div(n, WARP) * WARP for n in needed}
        if not self.may_loop and min(counts) > largest:
            return [largest]  # It will spill, but there is no other plan.
        return sorted(n for n in counts if n <= largest)

    def _looped(self, vectors: Vectors) -> Iterator[RowPlan]:
        clusters = cost_model.clusters(self.device) if self.one_pass.passes > 1 or self.others > 1 else [1]
        for threads, unroll, cluster in itertools.product((32, 128, 256, 512, 1024), (1, 2, 4, 8), clusters):
            if threads * unroll * cluster <= max(vectors.count, 32) and (cluster == 1 or threads > WARP):
                yield RowPlan(vectors.width, threads, 1, unroll, cluster, looped=True, shifted=vectors.shifted)

    def _registers(self, plan: RowPlan) -> int:
        demand = self._demand(plan)
        live = demand.live + demand.partials
        if plan.prefetch:
            live += demand.loaded
        if plan.keeps_weights:
            live += demand.weights
        # The indices of each vector stay live from its load to its store.
        indices = (2 if self.axes > 1 else 0) + (1 if plan.shifted else 0)
        words = plan.unroll * (ceil_div(plan.vector_width * live, 4) + indices)
        return cost_model.registers(words, loops=plan.looped or bool(self.walked))

    def _spread(self, plan: RowPlan) -> Iterator[RowPlan]:
        """Yield the plan with several numbers of `parts`, if it has a reduction that can be split over the grid."""
        slots = cost_model.slots(self.device, plan.blocks_per_sm, plan.cluster)
        if self.walked:
            parts = cost_model.parts(slots, self.others, ceil_div(self.walked, plan.rows_per_block))
        elif plan.looped and self.one_pass.passes == 1 and plan.cluster == 1:
            iterations = self.vectors[plan.shifted].count // (plan.threads_per_row * plan.unroll)
            parts = cost_model.parts(slots, self.others, iterations)
        else:
            parts = [1]
        return (replace(plan, parts=n) for n in parts)

    def cost(self, plan: RowPlan) -> GridCost:
        demand, vectors = self._demand(plan), self.vectors[plan.shifted]
        length = vectors.count * plan.vector_width
        passes = demand.passes if plan.looped else 1
        wait, steps = cost_model.all_reduce(plan.threads_per_row, plan.cluster, demand.rounds)
        if demand.weights and not plan.keeps_weights:
            wait += cost_model.RELOAD * demand.rounds

        # A thread runs the instructions `once` for each row, and `each` for each `unroll` vectors.
        once = steps * demand.states * cost_model.STEP_INSTRUCTIONS + cost_model.THREAD_INSTRUCTIONS + demand.once
        if plan.shifted:
            ragged_vectors = min(2, plan.unroll, 2 * WARP / plan.threads_per_row)
            once += plan.vector_width * cost_model.EDGE_INSTRUCTIONS * ragged_vectors
        each = plan.unroll * (
            plan.vector_width * demand.instructions
            + vectors.accesses * cost_model.ACCESS_INSTRUCTIONS
            + (cost_model.stray_loads(vectors, plan.threads_per_row) if plan.shifted else 0)
            + (self.axes - 1) * passes * cost_model.DIVISION_INSTRUCTIONS
        )

        # The L1 cache coalesces the loads of all of a block's vectors, but not their stores.
        load_run = plan.threads * plan.vector_width * plan.unroll
        store_run = load_run if plan.unroll == 1 else plan.threads_per_row * plan.vector_width
        elements = self.others * max(self.walked, 1) * length
        loaded, stored = (elements * size for size in cost_model.traffic(demand, load_run, store_run))

        grid = GridCost(
            blocks=ceil_div(self.others, plan.rows_per_block) * plan.cluster,
            threads=plan.threads,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=loaded + stored,
            instructions=each + once,
            wait=wait,
            coupled=plan.rows_per_block > 1 and plan.threads_per_row > WARP,
        )
        partial_copies = plan.parts if plan.parts > 1 else 0
        if self.walked:
            waves = max(self.others // cost_model.slots(self.device, plan.blocks_per_sm, plan.cluster), 1)
            return replace(
                grid,
                blocks=self.others * plan.parts * plan.cluster,
                iterations=ceil_div(self.walked, plan.rows_per_block * plan.parts),
                overlapped=plan.prefetch,
                closing=waves * plan.unroll * plan.vector_width * demand.partials / 4 * (plan.rows_per_block - 1),
                partials=self.others * length * demand.partials * partial_copies,
            )
        if plan.looped:
            per_iteration = plan.threads_per_row * plan.unroll * plan.cluster * plan.parts
            iterations = ceil_div(vectors.count, per_iteration) * passes
            return replace(
                grid,
                blocks=grid.blocks * plan.parts,
                iterations=iterations,
                passes=passes,
                loaded=loaded,
                instructions=each / passes + once / iterations,
                wait=wait / iterations,
                partials=self.others * demand.states * 4 * partial_copies,
            )
        return grid
