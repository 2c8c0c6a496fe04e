"""The row plans that a segment could take, and the time of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusile.ir.device import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.schedulers.analysis import Analysis, Vectors, block_axes
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.cost_model import Demand, GridCost, Search
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.row.plan import RowPlan, roles

LONG_ROW = 4096  # elements; next to these, the edges of a shifted row cost nothing
RUN_BYTES = 2 * VECTOR_BYTES  # that a thread takes of a row with blocks; it does their scalar work once for each


def _whole_blocks(analysis: Analysis, row: tuple[int, ...], block: int) -> Vectors:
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
    vectors: dict[bool, Vectors]  # of one row, by whether they are shifted
    axes: int  # of a row
    others: int  # rows; if columns are reduced too, groups of rows
    walked: int  # rows in each such group, or zero
    one_pass: Demand
    two_passes: Demand
    may_loop: bool

    @staticmethod
    def of(analysis: Analysis, device: Device, shifted: bool | None = None) -> RowSearch:
        """For the plans that suit the sizes, or else for those that are `shifted` or not."""
        row, walked, others = roles(analysis.fusion)
        if blocks := block_axes(analysis.fusion):
            cuts = [_whole_blocks(analysis, row, analysis.count(sorted(blocks)))]
        elif shifted is not None or walked:  # a shift would give a walking thread other columns in each row
            cuts = [analysis.vectors(row, shifted=bool(shifted))]
        else:
            cuts = [
                analysis.best_vectors(row),
                *([analysis.vectors(row)] if analysis.count(row[-1:]) < LONG_ROW else []),
            ]
        counts = analysis.count(others), analysis.count(walked) if walked else 0
        demands = Demand.both(analysis, row)
        # A second pass would read what the first has overwritten.
        rereads = demands[0].passes > 1 and any(t.memory in analysis.fusion.overwritten for t in analysis.full_size)
        may_loop = not walked and not rereads
        return RowSearch(device, {cut.shifted: cut for cut in cuts}, len(row), *counts, *demands, may_loop)

    def plans(self, pressure: int) -> Iterator[RowPlan]:
        for vectors in self.vectors.values():
            for plan in itertools.chain(self._persistent(vectors), self._looped(vectors) if self.may_loop else ()):
                if blocks_per_sm := cost_model.occupancy(
                    self.device, plan.threads_per_row * plan.rows_per_block, self._registers(plan) + pressure
                ):
                    yield from self._spread(replace(plan, blocks_per_sm=blocks_per_sm))

    def _demand(self, plan: RowPlan) -> Demand:
        return self.one_pass if plan.looped or plan.online else self.two_passes

    def _persistent(self, vectors: Vectors) -> Iterator[RowPlan]:
        onlines = {False, self.one_pass != self.two_passes}
        keeps = {False, bool(self.one_pass.weights) and not vectors.shifted}
        prefetches = {False, bool(self.walked)}
        largest = min(MAX_BLOCK_THREADS, self.device.threads_per_sm)
        for cluster in cost_model.clusters(self.device):
            share = ceil_div(vectors.count, cluster)
            wanted = {ceil_div(share, unroll) for unroll in range(1, 17 if vectors.width > 2 else 33)}
            teams = {power_of_two(n) if n <= WARP else ceil_div(n, WARP) * WARP for n in wanted}
            if not self.may_loop and min(teams) > largest:
                teams.add(largest)
            for team in sorted(n for n in teams if n <= largest and (cluster == 1 or n >= 4 * WARP)):
                most = power_of_two(self.walked or self.others)
                sizes = {max(min(threads // team, most), 1) for threads in ((128, 256, 512) if self.walked else (128,))}
                base = RowPlan(vectors.width, team, 1, ceil_div(share, team), cluster, shifted=vectors.shifted)
                for rows, online, keep, prefetch in itertools.product(sorted(sizes), onlines, keeps, prefetches):
                    yield replace(base, rows_per_block=rows, online=online, keeps_weights=keep, prefetch=prefetch)

    def _looped(self, vectors: Vectors) -> Iterator[RowPlan]:
        clusters = cost_model.clusters(self.device) if self.one_pass.passes > 1 or self.others > 1 else [1]
        for team, unroll, cluster in itertools.product((32, 128, 256, 512, 1024), (1, 2, 4, 8), clusters):
            if team * unroll * cluster <= max(vectors.count, 32) and (cluster == 1 or team > WARP):
                yield RowPlan(vectors.width, team, 1, unroll, cluster, looped=True, shifted=vectors.shifted)

    def _registers(self, plan: RowPlan) -> int:
        demand = self._demand(plan)
        live = demand.live + demand.loaded * plan.prefetch + demand.partials + demand.weights * plan.keeps_weights
        places = 2 * (self.axes > 1) + plan.shifted  # kept from the loads for the stores
        words = plan.unroll * (ceil_div(plan.vector_width * live, 4) + places)
        return cost_model.registers(words, loops=plan.looped or bool(self.walked))

    def _spread(self, plan: RowPlan) -> Iterator[RowPlan]:
        """The plan with several numbers of blocks that leave partial results, where there can be such."""
        slots = cost_model.slots(self.device, plan.blocks_per_sm, plan.cluster)
        if self.walked:
            parts = cost_model.parts(slots, self.others, ceil_div(self.walked, plan.rows_per_block))
        elif plan.looped and self.one_pass.passes == plan.cluster == 1:
            parts = cost_model.parts(
                slots, self.others, self.vectors[plan.shifted].count // (plan.threads_per_row * plan.unroll)
            )
        else:
            parts = [1]
        return (replace(plan, parts=n) for n in parts)

    def cost(self, plan: RowPlan) -> GridCost:
        demand, vectors = self._demand(plan), self.vectors[plan.shifted]
        width, passes = vectors.count * plan.vector_width, demand.passes if plan.looped else 1
        wait, steps = cost_model.all_reduce(plan.threads_per_row, plan.cluster, demand.rounds)
        wait += cost_model.RELOAD * demand.rounds * (bool(demand.weights) and not plan.keeps_weights)
        once = steps * demand.states * cost_model.STEP_INSTRUCTIONS + cost_model.THREAD_INSTRUCTIONS + demand.once
        once += (
            plan.shifted
            * plan.vector_width
            * cost_model.EDGE_INSTRUCTIONS
            * min(2, plan.unroll, 2 * WARP / plan.threads_per_row)
        )
        each = plan.unroll * (
            plan.vector_width * demand.instructions
            + vectors.accesses * cost_model.ACCESS_INSTRUCTIONS
            + (self.axes - 1) * passes * cost_model.DIVISION_INSTRUCTIONS
        )
        loads = (
            plan.threads_per_row * plan.vector_width * plan.unroll * plan.rows_per_block
        )  # the L1 cache gathers these, but not the stores
        stores = loads if plan.unroll == 1 else plan.threads_per_row * plan.vector_width
        elements = self.others * max(self.walked, 1) * width
        loaded, stored = (elements * size for size in cost_model.traffic(demand, loads, stores))
        run = GridCost(
            blocks=ceil_div(self.others, plan.rows_per_block) * plan.cluster,
            threads=plan.threads_per_row * plan.rows_per_block,
            blocks_per_sm=plan.blocks_per_sm,
            cluster=plan.cluster,
            bytes=loaded + stored,
            instructions=each + once,
            wait=wait,
            coupled=plan.rows_per_block > 1 and plan.threads_per_row > WARP,
        )
        if self.walked:
            return replace(
                run,
                blocks=self.others * plan.parts * plan.cluster,
                iterations=ceil_div(self.walked, plan.rows_per_block * plan.parts),
                overlapped=plan.prefetch,
                closing=plan.unroll * plan.vector_width * demand.partials / 4 * (plan.rows_per_block - 1),
                partials=self.others * width * demand.partials * plan.parts * (plan.parts > 1),
            )
        if plan.looped:
            iterations = (
                ceil_div(vectors.count, plan.threads_per_row * plan.unroll * plan.cluster * plan.parts) * passes
            )
            return replace(
                run,
                blocks=run.blocks * plan.parts,
                iterations=iterations,
                passes=passes,
                loaded=loaded,
                instructions=each / passes + once / iterations,
                wait=wait / iterations,
                partials=self.others * demand.states * 4 * plan.parts * (plan.parts > 1),
            )
        return run
