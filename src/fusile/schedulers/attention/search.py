"""Lists the plans that fit in registers and shared memory, and ranks them by an estimate of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.attention import GROUP, ByTile
from fusile.ir.device import Device
from fusile.ir.expr import Expr, ceil_div, conjuncts, product
from fusile.ir.ops import Elementwise, IndexMap
from fusile.schedulers.attention import sums
from fusile.schedulers.attention.notes import STAGES, NoteLayout
from fusile.schedulers.attention.plan import AttentionPlan
from fusile.schedulers.attention.problem import Problem, Use, padded_width, panels
from fusile.schedulers.attention.splits import can_split
from fusile.schedulers.attention.walk import Walk
from fusile.tile.fragments import BAND
from fusile.tile.operands import LINE_BYTES

COLUMNS = 32, 64, 128
# Each pair is the consumers of a block, and the blocks of an SM.
BLOCKS = (2, 1), (1, 2), (1, 3)
BLOCKS_WITHOUT_WGMMA = (2, 1), (1, 1)
# From the roomiest down, these are the stages of columns and of rows, and the width and the number of stores in flight.
BUFFERING = (3, 2, 64, 2), (2, 2, 64, 2), (2, 2, 32, 2), (2, 1, 64, 2), (2, 1, 32, 2), (2, 1, 32, 1), (1, 1, 16, 1)
SPARE_REGISTERS = 28  # Addresses, counters and the running softmax take about this many.
RESERVED_BYTES = 1024  # The system takes this much shared memory for each block.
FEW_ROWS = 4  # With so many times as many columns as rows, a causal mask leaves the items about equally long.
LONGEST_SECTION = 32
SPLITS = 2, 4, 8, 16
MOST_SPLIT_ROUNDS = 4
CYCLES_PER_MICROSECOND = 1700
L2_BYTES = 40 << 20  # The tiles that a section streams should fit in this much.


@dataclass(frozen=True, eq=False)
class Search:
    problem: Problem
    device: Device

    def ranked(self, pressure: int) -> list[AttentionPlan]:
        return sorted(self.plans(pressure), key=self.microseconds)

    def plans(self, pressure: int = 0) -> Iterator[AttentionPlan]:
        is_hopper = self.device.has_wgmma
        shapes = BLOCKS if is_hopper else BLOCKS_WITHOUT_WGMMA
        for (consumers, blocks), columns, overlaps in itertools.product(
            shapes, COLUMNS, (True, False)[1 - is_hopper :]
        ):
            plan = AttentionPlan(
                consumers,
                columns,
                self.device.sms * blocks,
                overlaps,
                blocks_per_sm=blocks,
                is_hopper=is_hopper,
            )
            widest = max(columns, *(padded_width(self.problem.values(mix)) for mix in self.problem.mixes))
            if is_hopper and widest // 2 + SPARE_REGISTERS > plan.registers_at_start:
                continue  # ptxas demands that each wgmma fit in the registers with which the kernel starts.
            needed = self._registers(plan) + pressure
            frugal = (replace(plan, producer_registers=n) for n in (40, 32))
            if (fitting := next((x for x in frugal if needed <= x.consumer_registers), None)) is None:
                continue
            if buffered := next(filter(self._fits, self._bufferings(fitting)), None):
                for splits in self._splits(buffered):
                    split = replace(buffered, splits=splits)
                    yield replace(split, section=self._section(split))

    def _splits(self, plan: AttentionPlan) -> list[int]:
        """Splits are worth a finishing kernel only if the items make few rounds."""
        problem = self.problem
        items = self._value(problem.batches) * self._down(plan)
        steps = ceil_div(self._value(problem.axes.columns.extent), plan.columns) * self._value(problem.heads)
        # A decoding step is bound by memory, which one block on each SM already keeps busy.
        most = self.device.sms if problem.first_row_axis == GROUP else MOST_SPLIT_ROUNDS * plan.blocks
        useful = (n for n in SPLITS if n <= steps and items * n <= most)
        return [1, *(useful if can_split(problem) else ())]

    def _bufferings(self, plan: AttentionPlan) -> Iterator[AttentionPlan]:
        for stages, held, width, slots in BUFFERING:
            if stages > 1 or not plan.overlaps:
                yield replace(plan, stages=stages, held_stages=held, store_columns=width, store_slots=slots)

    def _registers(self, plan: AttentionPlan) -> int:
        problem, tile = self.problem, plan.columns // 2
        accumulators = sum(padded_width(problem.values(mix)) // 2 for mix in problem.mixes)
        scores = tile * len(problem.dots)
        earlier_weights = tile // 2 * len(problem.mixes) if plan.overlaps else 0
        loads = sum(tile * op.out.dtype.itemsize // 4 for op in problem.early_loads)
        of_columns = tile // 4 if problem.is_transposed else 0
        return accumulators + scores + earlier_weights + loads + of_columns + SPARE_REGISTERS

    def _fits(self, plan: AttentionPlan) -> bool:
        problem = self.problem
        lines = plan.held_stages * plan.rows * sum(map(panels, problem.held))
        for use, operands in problem.streamed.items():
            stages = plan.stages + (plan.overlaps and use is Use.SCORES | Use.MIXING)
            lines += stages * plan.columns * sum(map(panels, operands))
        slot = max(BAND * plan.store_columns * 2, 1024) * plan.is_hopper
        stores = len(problem.mixes) * plan.consumers * 4 * plan.store_slots * slot
        if problem.batch_sum and plan.is_hopper:
            stores += plan.consumers * 4 * sums.slots(plan.columns, plan.store_slots) * sums.SLOT_BYTES
        notes = (
            STAGES * NoteLayout(Walk(problem, plan.rows, plan.columns, 0, 1)).offsets[None] + 256
        )  # The rest is mbarriers.
        room = (self.device.shared_per_block + RESERVED_BYTES) // plan.blocks_per_sm - RESERVED_BYTES
        return lines * LINE_BYTES + stores + notes <= room

    def _value(self, size: Expr) -> int:
        return int(size.evaluate(self.problem.analysis.sizes))

    @cached_property
    def _is_triangular(self) -> bool:
        """Return whether the mask may be causal. One that is data is taken to be, if it has rows and columns."""
        mix, axes = self.problem.mixes[0], self.problem.axes
        sides = len(conjuncts(mix.band))
        if self._value(axes.rows.extent) * FEW_ROWS <= self._value(axes.columns.extent):
            return False
        return sides == 1 or (not sides and mix.class_offset.vars.issuperset((*axes.rows.axes, *axes.columns.axes)))

    def _section(self, plan: AttentionPlan) -> int:
        """Return the section that balances the blocks best, among those whose streamed tiles fit in the L2 cache."""
        if not self._is_triangular:
            return 0
        problem = self.problem
        width = sum(x.length.hi for operands in problem.streamed.values() for x in operands)
        sharing = self._value(problem.mixes[0].out.shape[GROUP]) if problem.first_row_axis > GROUP else 1
        each = 2 * width * self._value(problem.axes.columns.extent * problem.heads) / sharing
        most = L2_BYTES / each * self._down(plan) * plan.splits / plan.blocks
        sections = range(2, min(max(math.ceil(most), 2), LONGEST_SECTION) + 1)
        return min(sections, key=lambda section: self._rounds(replace(plan, section=section)))

    def _down(self, plan: AttentionPlan) -> int:
        return ceil_div(self._value(self.problem.axes.rows.extent), plan.rows)

    def _rounds(self, plan: AttentionPlan) -> float:
        """Return the work of the busiest block, in items of the average length."""
        batches, down = self._value(self.problem.batches) * plan.splits, self._down(plan)
        if not plan.section:
            return ceil_div(batches * down, plan.blocks)

        def of_section(count: int) -> float:
            """The first block is the busiest. It is first in each even round, and last in each odd one."""
            places = (r * plan.blocks + r % 2 * (plan.blocks - 1) for r in range(ceil_div(count * down, plan.blocks)))
            first = sum(2 * (down - place // count) / (down + 1) for place in places if place < count * down)
            return max(first, count * down / plan.blocks)

        size = min(max(plan.blocks * plan.section // down, 1), batches)
        return batches // size * of_section(size) + of_section(batches % size)

    @cached_property
    def _instructions(self) -> float:
        """Estimate the instructions for each score of a full tile."""
        problem = self.problem
        ops = [op for op in problem.in_full_tiles if problem.is_square(op.out) and not isinstance(op, ByTile)]
        cost = sum(op.function.cost if isinstance(op, Elementwise) else 2 * isinstance(op, IndexMap) for op in ops)
        return cost + 5 * bool(problem.softmax) + len(problem.mixes) / 2

    def microseconds(self, plan: AttentionPlan) -> float:
        problem = self.problem
        columns = self._value(problem.axes.columns.extent)
        across = float(ceil_div(columns, plan.columns))
        if self._is_triangular:
            across = min(across, (columns + max(plan.rows, plan.columns)) / 2 / plan.columns)
        scores = sum(padded_width(problem.factors(dot)[0]) for dot in problem.dots)
        mixed = sum(padded_width(problem.values(mix)) for mix in problem.mixes)
        # These are the cycles of one warpgroup for one tile. A narrow wgmma is bound by reading A from shared memory.
        products = (scores * max(plan.columns, 40 + plan.columns / 2) + mixed * plan.columns) / 32
        function = self._instructions * plan.columns / 2 * 1.3 + 150
        warpgroups = plan.consumers * plan.blocks_per_sm
        alone = max(products, function) + 200 if plan.overlaps else products + function + 300
        tile: float = ((warpgroups * products) ** 4 + (warpgroups * function) ** 4 + alone**4) ** (1 / 4) + 450
        item = tile * max(across * self._value(problem.heads) / plan.splits, 1) + (
            800 if plan.held_stages > 1 else 1500
        )
        penalty = (1 if plan.stages > 1 else 1.5) * (1 if plan.consumers > 1 else 1.08)  # One consumer shares no loads.
        if plan.consumers > 1 and self._value(problem.axes.rows.extent) <= plan.rows // plan.consumers:
            penalty *= 2  # Only one consumer has rows, and the others take its issue slots.
        results = sum(self._value(product(mix.out.shape)) for mix in problem.mixes)
        finishing = 4 + 8 * results * plan.splits / self.device.bytes_per_microsecond if plan.splits > 1 else 0
        return 6 + self._rounds(plan) * item * penalty / CYCLES_PER_MICROSECOND + finishing
