"""Enumerates the column plans that a segment could take, and describes each to the cost model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.schedulers.analysis import Analysis, kinds
from fusile.schedulers.column.plan import ColumnPlan, in_order, is_float_sum
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import Demand, GridCost, Search
from fusile.schedulers.common.steps import power_of_two

# Where a sum's rounding shows, a thread adds at most this many terms, unless this many threads share its column.
MOST_TERMS_PER_THREAD, ENOUGH_THREADS_PER_COLUMN = 64, 8


def crossed_axes(analysis: Analysis) -> tuple[int, int] | None:
    """Return a kept axis and a reduced one, if each is the fastest axis of some full-size transfer."""
    axes, *row = kinds(analysis.fusion)
    if row or not analysis.crossing:
        return None
    fastest = [run[-1] for run in analysis.crossing]
    kept = [axis for axis in fastest if axis not in axes]
    reduced = [axis for axis in fastest if axis in axes]
    return (kept[0], reduced[0]) if kept and reduced else None


@dataclass(frozen=True)
class ColumnSearch(Search[ColumnPlan]):
    device: Device
    vector_width: int  # This is the widest that a plan may use.
    columns: int
    adjacent: int  # This many columns are contiguous in memory.
    rows: int
    accesses: int  # Each vector takes this many load and store instructions.
    crossed: tuple[int, int] | None
    one_pass: Demand
    two_passes: Demand
    shows_rounding: bool  # It sums floats, and stores a result with so many bits that the order of the terms shows.

    @staticmethod
    def of(analysis: Analysis, device: Device) -> ColumnSearch:
        axes, crossed = kinds(analysis.fusion)[0], crossed_axes(analysis)
        kept, reduced = in_order(len(analysis.axes), axes, crossed)
        along = [t for t in analysis.transfers if not (crossed and t.is_along(reduced[-1]))]
        vectors = analysis.vectors(kept, among=along)
        one_pass, two_passes = Demand.both(analysis, axes)
        is_wide = any(t.dtype in (torch.float32, torch.float64) for t in analysis.fusion.output_tensors)
        return ColumnSearch(
            device,
            vectors.width,
            columns=analysis.count(kept),
            adjacent=analysis.count(analysis.adjacent(kept)),
            rows=analysis.count(reduced),
            accesses=sum(max(vectors.width // analysis.width(t, kept), 1) for t in along if t.spans(reduced[-1:])),
            crossed=crossed,
            one_pass=one_pass,
            two_passes=two_passes,
            shows_rounding=is_wide and any(map(is_float_sum, analysis.fusion.ops)),
        )

    def plans(self, pressure: int) -> Iterator[ColumnPlan]:
        for plan in self._forms():
            blocks_per_sm = cost_model.occupancy(self.device, plan.threads, self._registers(plan) + pressure)
            if not blocks_per_sm:
                continue
            # A column can be split over the grid only if no later pass needs its result.
            most = self.rows // (plan.threads_per_column * plan.unroll) if self._demand(plan).passes == 1 else 1
            slots = cost_model.slots(self.device, blocks_per_sm, plan.cluster)
            for parts in cost_model.parts(slots, self._blocks(plan), most):
                if self._is_accurate(plan.threads_per_column * plan.cluster * parts):
                    yield replace(plan, parts=parts, blocks_per_sm=blocks_per_sm)

    def _is_accurate(self, threads: int) -> bool:
        """Return whether so many threads to a column keep a sum's error near that of eager, which adds in a tree.

        For 274 rows of normal terms, one thread's largest error is over twice that of a tree, even in batches.
        """
        is_shared_enough = threads >= ENOUGH_THREADS_PER_COLUMN or self.rows <= threads * MOST_TERMS_PER_THREAD
        return is_shared_enough or not self.shows_rounding

    def _demand(self, plan: ColumnPlan) -> Demand:
        return self.two_passes if plan.persistent else self.one_pass

    def _registers(self, plan: ColumnPlan) -> int:
        demand = self._demand(plan)
        per_column = plan.unroll * (demand.live + demand.windows) // 4 + demand.accumulators + demand.invariants
        words = plan.vector_width * per_column + plan.unroll * demand.partials // 4
        return cost_model.registers(words, loops=not plan.persistent)

    def _blocks(self, plan: ColumnPlan) -> int:
        """Count the blocks that lie side by side."""
        return ceil_div(self.columns, plan.vector_width * plan.threads_across)

    def _block_shapes(self) -> Iterator[tuple[int, int, int]]:
        """Yield each vector width, threads across and threads per column that is worth trying."""
        widths = {self.vector_width, max(self.vector_width // 2, 1)}
        for width, threads in itertools.product(widths, (32, 128, 256, 512, 1024)):
            most = min(power_of_two(ceil_div(self.columns, width)), threads)
            for across in sorted({min(1 << k, most) for k in range(9)}):
                yield width, across, threads // across

    def _forms(self) -> Iterator[ColumnPlan]:
        """Yield the plans before their occupancy and their `parts` are known."""
        normalizes = self.one_pass.passes > 1
        clusters = cost_model.clusters(self.device) if normalizes else [1]
        for (width, across, down), cluster in itertools.product(self._block_shapes(), clusters):
            is_one_warp = across * down == WARP and cluster == 1
            if down * cluster > power_of_two(self.rows) and not is_one_warp:
                continue
            rows_per_thread = ceil_div(self.rows, down * cluster)
            base = ColumnPlan(width, across, down, rows_per_thread, cluster)
            if normalizes and not self.crossed and rows_per_thread <= 32:
                yield replace(base, persistent=True)
            if self.one_pass.partials:
                continue  # If rows are reduced too, a thread has an accumulator for each of its rows, and cannot loop.
            if self.crossed:
                yield replace(base, unroll=VECTOR_BYTES // self.one_pass.itemsize, crossed=self.crossed)
            else:
                yield from (replace(base, unroll=n) for n in (1, 2, 4, 8) if n < 2 * rows_per_thread)

    def _contiguous(self, plan: ColumnPlan, down: int) -> int:
        """Return the length of the contiguous runs that `down` rows of threads move at a time."""
        side_by_side = plan.threads_across * plan.vector_width
        run = side_by_side if side_by_side < self.adjacent else self.adjacent * down
        return min(run, down * plan.unroll) if self.crossed else run

    def cost(self, plan: ColumnPlan) -> GridCost:
        demand = self._demand(plan)
        passes = 1 if plan.persistent else demand.passes
        iterations = ceil_div(self.rows, plan.threads_per_column * plan.unroll * plan.cluster * plan.parts) * passes
        blocks = self._blocks(plan) * plan.cluster * plan.parts

        # Loads coalesce within a block, and stores within a warp.
        rows_per_warp = max(WARP // plan.threads_across, 1)
        load_run, store_run = self._contiguous(plan, plan.threads_per_column), self._contiguous(plan, rows_per_warp)
        loaded, stored = (self.rows * self.columns * size for size in cost_model.traffic(demand, load_run, store_run))

        # A thread runs the instructions `once` for its columns, and `each` for each of their rows.
        wait, steps = cost_model.all_reduce(plan.threads_per_column, plan.cluster, demand.rounds, rows_per_warp)
        per_column = steps * demand.states * cost_model.STEP_INSTRUCTIONS + demand.once
        once = plan.vector_width * per_column + cost_model.THREAD_INSTRUCTIONS
        each = plan.vector_width * demand.instructions + self.accesses * cost_model.ACCESS_INSTRUCTIONS
        if demand.partials:  # Rows are reduced too, and every block of columns leaves partial results of them.
            row_wait, row_steps = cost_model.all_reduce(plan.threads_across, 1, 1)
            wait += row_wait
            each += row_steps * demand.partials / 4 * cost_model.STEP_INSTRUCTIONS
            parts, partials = self._blocks(plan), self.rows * demand.partials
        else:
            parts, partials = plan.parts, self.columns * demand.accumulators * 4

        # Each warp sends its accumulators to every other block of the cluster.
        warps_down = ceil_div(plan.threads_per_column, rows_per_warp)
        sent_words = warps_down * plan.threads_across * plan.vector_width * demand.accumulators * (plan.cluster - 1)
        return GridCost(
            blocks=blocks,
            threads=plan.threads,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=loaded + stored,
            passes=passes,
            loaded=loaded,
            instructions=plan.unroll * each / passes + once / iterations,
            wait=wait / iterations,
            iterations=iterations,
            closing=blocks / self.device.sms * sent_words * cost_model.SENT_WORD,
            partials=partials * parts if parts > 1 else 0,
        )
