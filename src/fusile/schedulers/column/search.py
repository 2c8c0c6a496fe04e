"""The column plans that a segment could take, and the time of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.schedulers.analysis import Analysis, kinds
from fusile.schedulers.column.plan import ColumnPlan, in_order
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import Demand, GridCost, Search
from fusile.schedulers.common.steps import power_of_two


def crossed_axes(analysis: Analysis) -> tuple[int, int] | None:
    """A kept axis and a reduced one, if each is the fastest of some stream."""
    (axes, *row), pair = kinds(analysis.fusion), [run[-1] for run in analysis.crossing or ()]
    kept, reduced = ([axis for axis in pair if (axis in axes) == side] for side in (False, True))
    return (kept[0], reduced[0]) if kept and reduced and not row else None


@dataclass(frozen=True)
class ColumnSearch(Search[ColumnPlan]):
    device: Device
    vector_width: int  # at most
    columns: int
    adjacent: int  # of the columns, in memory
    rows: int
    accesses: int  # for each vector
    crossed: tuple[int, int] | None
    one_pass: Demand
    two_passes: Demand

    @staticmethod
    def of(analysis: Analysis, device: Device) -> ColumnSearch:
        axes, crossed = kinds(analysis.fusion)[0], crossed_axes(analysis)
        kept, reduced = in_order(len(analysis.axes), axes, crossed)
        along = [t for t in analysis.transfers if not (crossed and t.is_along(reduced[-1]))]
        counts = map(analysis.count, (kept, analysis.adjacent(kept), reduced))
        vectors, (columns, adjacent, rows) = analysis.vectors(kept, among=along), counts
        accesses = sum(max(vectors.width // analysis.width(t, kept), 1) for t in along if t.spans(reduced[-1:]))
        return ColumnSearch(
            device, vectors.width, columns, adjacent, rows, accesses, crossed, *Demand.both(analysis, axes)
        )

    def plans(self, pressure: int) -> Iterator[ColumnPlan]:
        for plan in self._forms():
            demand = self._demand(plan)
            words = plan.vector_width * (
                plan.unroll * (demand.live + demand.windows) // 4 + demand.accumulators + demand.invariants
            )
            words += plan.unroll * demand.partials // 4
            registers = cost_model.registers(words, loops=not plan.persistent) + pressure
            if blocks_per_sm := cost_model.occupancy(
                self.device, plan.threads_across * plan.threads_per_column, registers
            ):
                most = self.rows // (plan.threads_per_column * plan.unroll) if demand.passes == 1 else 1
                for parts in cost_model.parts(
                    cost_model.slots(self.device, blocks_per_sm, plan.cluster), self._blocks(plan), most
                ):
                    yield replace(plan, parts=parts, blocks_per_sm=blocks_per_sm)

    def _demand(self, plan: ColumnPlan) -> Demand:
        return self.two_passes if plan.persistent else self.one_pass

    def _blocks(self, plan: ColumnPlan) -> int:
        return ceil_div(self.columns, plan.vector_width * plan.threads_across)

    def _forms(self) -> Iterator[ColumnPlan]:
        normalizes = self.one_pass.passes > 1
        unrolls = [VECTOR_BYTES // self.one_pass.itemsize] if self.crossed else [1, 2, 4, 8]
        for vector_width, threads in itertools.product(
            {self.vector_width, max(self.vector_width // 2, 1)}, (32, 128, 256, 512, 1024)
        ):
            for across in sorted(
                {min(1 << k, power_of_two(ceil_div(self.columns, vector_width)), threads) for k in range(9)}
            ):
                down = threads // across
                for cluster in cost_model.clusters(self.device) if normalizes else [1]:
                    if down * cluster > power_of_two(self.rows) and (threads > 32 or cluster > 1):
                        continue
                    base = ColumnPlan(vector_width, across, down, ceil_div(self.rows, down * cluster), cluster)
                    if normalizes and not self.crossed and base.unroll <= 32:
                        yield replace(base, persistent=True)
                    if not self.one_pass.partials:  # a thread has an accumulator for each of its rows
                        useful = [unroll for unroll in unrolls if unroll < 2 * base.unroll or self.crossed]
                        yield from (replace(base, unroll=unroll, crossed=self.crossed) for unroll in useful)

    def _adjacent(self, plan: ColumnPlan, down: int) -> int:
        """How many elements lie together in memory, of those that so many rows of threads move at a time."""
        side_by_side = plan.threads_across * plan.vector_width
        run = side_by_side if side_by_side < self.adjacent else self.adjacent * down
        return min(run, down * plan.unroll) if self.crossed else run

    def cost(self, plan: ColumnPlan) -> GridCost:
        demand = self._demand(plan)
        passes = 1 if plan.persistent else demand.passes
        iterations = ceil_div(self.rows, plan.threads_per_column * plan.unroll * plan.cluster * plan.parts) * passes
        loads, stores = (
            self._adjacent(plan, plan.threads_per_column),
            self._adjacent(plan, max(WARP // plan.threads_across, 1)),
        )
        loaded, stored = (self.rows * self.columns * size for size in cost_model.traffic(demand, loads, stores))
        wait, steps = cost_model.all_reduce(
            plan.threads_per_column, plan.cluster, demand.rounds, max(WARP // plan.threads_across, 1)
        )
        once = (
            plan.vector_width * (steps * demand.states * cost_model.STEP_INSTRUCTIONS + demand.once)
            + cost_model.THREAD_INSTRUCTIONS
        )
        each = plan.vector_width * demand.instructions + self.accesses * cost_model.ACCESS_INSTRUCTIONS
        if demand.partials:  # of the rows, which every block of columns leaves
            row_wait, row_steps = cost_model.all_reduce(plan.threads_across, 1, 1)
            wait, each = wait + row_wait, each + row_steps * demand.partials / 4 * cost_model.STEP_INSTRUCTIONS
            parts, partials = self._blocks(plan), self.rows * demand.partials
        else:
            parts, partials = plan.parts, self.columns * demand.accumulators * 4
        blocks, teams = (
            self._blocks(plan) * plan.cluster * plan.parts,
            ceil_div(plan.threads_per_column, max(WARP // plan.threads_across, 1)),
        )
        sent = (
            teams * plan.threads_across * plan.vector_width * demand.accumulators * (plan.cluster - 1)
        )  # words, by each block
        return GridCost(
            blocks=blocks,
            threads=plan.threads_across * plan.threads_per_column,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=loaded + stored,
            passes=passes,
            loaded=loaded,
            instructions=plan.unroll * each / passes + once / iterations,
            wait=wait / iterations,
            iterations=iterations,
            closing=blocks / self.device.sms * sent * cost_model.SENT_WORD,
            partials=partials * parts * (parts > 1),
        )
