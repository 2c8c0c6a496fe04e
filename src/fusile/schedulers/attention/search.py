"""Lists the plans that fit in registers and shared memory, and ranks them by an estimate of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.attention import ByTile
from fusile.ir.device import Device
from fusile.ir.expr import TRUE, Expr, ceil_div
from fusile.ir.ops import Elementwise, IndexMap
from fusile.schedulers.attention.notes import STAGES, NoteLayout
from fusile.schedulers.attention.plan import AttentionPlan
from fusile.schedulers.attention.problem import Problem, Use, padded_width, panels
from fusile.schedulers.attention.walk import Walk
from fusile.tile.fragments import BAND
from fusile.tile.operands import LINE_BYTES

COLUMNS = 32, 48, 64, 80, 96, 128, 160, 176, 192
# Each pair is the consumers of a block, and the blocks of an SM.
BLOCKS = (2, 1), (3, 1), (1, 2), (1, 3)
BLOCKS_WITHOUT_WGMMA = (2, 1), (1, 1)
# From the roomiest down, these are the stages of columns and of rows, and the width and the number of stores in flight.
BUFFERING = (3, 2, 64, 2), (2, 2, 64, 2), (2, 2, 32, 2), (2, 1, 64, 2), (2, 1, 32, 2), (2, 1, 32, 1), (1, 1, 16, 1)
SPARE_REGISTERS = 28  # Addresses, counters and the running softmax take about this many.
RESERVED_BYTES = 1024  # The system takes this much shared memory for each block.
L2_BYTES = 24 << 20  # The tiles that a section streams should fit in this much.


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
                takes_turns=overlaps,
                blocks_per_sm=blocks,
                is_hopper=is_hopper,
            )
            needed = self._registers(plan) + pressure
            frugal = (replace(plan, producer_registers=n) for n in (40, 32, 24))
            if (fitting := next((x for x in frugal if needed <= x.consumer_registers), None)) is None:
                continue
            if buffered := next(filter(self._fits, self._bufferings(fitting)), None):
                yield replace(buffered, section=self._section(buffered))

    def _bufferings(self, plan: AttentionPlan) -> Iterator[AttentionPlan]:
        for stages, held, width, slots in BUFFERING:
            if stages > 1 or not plan.overlaps:
                yield replace(plan, stages=stages, held_stages=held, store_columns=width, store_slots=slots)

    def _registers(self, plan: AttentionPlan) -> int:
        problem, tile = self.problem, plan.columns // 2
        sums = sum(padded_width(problem.values(mix)) // 2 for mix in problem.mixes)
        loads = sum(tile * op.out.dtype.itemsize // 4 for op in problem.early_loads)
        return (
            sums + tile * len(problem.dots) + tile // 2 * len(problem.mixes) * plan.overlaps + loads + SPARE_REGISTERS
        )

    def _fits(self, plan: AttentionPlan) -> bool:
        problem = self.problem
        lines = plan.held_stages * plan.rows * sum(map(panels, problem.held))
        for use, operands in problem.streamed.items():
            stages = plan.stages + (plan.overlaps and use is Use.SCORES | Use.MIXING)
            lines += stages * plan.columns * sum(map(panels, operands))
        slot = max(BAND * plan.store_columns * 2, 1024) * plan.is_hopper
        stores = len(problem.mixes) * plan.consumers * 4 * plan.store_slots * slot
        notes = (
            STAGES * NoteLayout(Walk(problem, plan.rows, plan.columns, 1)).offsets[None] + 256
        )  # The rest is mbarriers.
        room = (self.device.shared_per_block + RESERVED_BYTES) // plan.blocks_per_sm - RESERVED_BYTES
        return lines * LINE_BYTES + stores + notes <= room

    def _value(self, size: Expr) -> int:
        return int(size.evaluate(self.problem.analysis.sizes))

    def _section(self, plan: AttentionPlan) -> int:
        """Return as many batches as fit in the L2 cache, but so that a section is close to whole pairs of rounds."""
        problem = self.problem
        width = sum(x.length.hi for operands in problem.streamed.values() for x in operands)
        each = 2 * width * self._value(problem.axes.columns.extent * problem.heads)
        sharing = 1 if problem.is_transposed else self._value(problem.mixes[0].domain[2])
        most, down = max(L2_BYTES // each, 1) * sharing, ceil_div(self._value(problem.axes.rows.extent), plan.rows)
        if (batches := self._value(problem.batches)) <= most:
            return batches
        pairs = max(most * down // (2 * plan.blocks), 1)
        return max(round(pairs * 2 * plan.blocks / down), 1)

    @cached_property
    def _instructions(self) -> float:
        """Estimate the instructions for each score of a full tile."""
        problem = self.problem
        ops = [op for op in problem.in_full_tiles if problem.is_square(op.out) and not isinstance(op, ByTile)]
        cost = sum(op.function.cost if isinstance(op, Elementwise) else 2 * isinstance(op, IndexMap) for op in ops)
        return cost + 5 * bool(problem.softmax) + len(problem.mixes) / 2

    def microseconds(self, plan: AttentionPlan) -> float:
        problem = self.problem
        rows, columns = self._value(problem.axes.rows.extent), self._value(problem.axes.columns.extent)
        down, across = ceil_div(rows, plan.rows), float(ceil_div(columns, plan.columns))
        if problem.mixes[0].band is not TRUE or problem.mixes[0].classes:  # The mask is taken to be causal.
            across = min(
                across, (columns + plan.rows + plan.columns - math.gcd(plan.rows, plan.columns)) / 2 / plan.columns
            )
        scores = sum(padded_width(problem.factors(dot)[0]) for dot in problem.dots)
        mixed = sum(padded_width(problem.values(mix)) for mix in problem.mixes)
        # These are the cycles of one warpgroup for one tile. A narrow wgmma is bound by reading A from shared memory.
        products = (scores * max(plan.columns, 40 + plan.columns / 2) + mixed * plan.columns) / 32
        function = self._instructions * plan.columns / 2 * 1.3 + 150
        warpgroups = plan.consumers * plan.blocks_per_sm
        alone = max(products, function) + 200 if plan.overlaps else products + function + 300
        tile = ((warpgroups * products) ** 4 + (warpgroups * function) ** 4 + alone**4) ** (1 / 4)
        item = tile * across * self._value(problem.heads) + (500 if plan.held_stages > 1 else 1500)
        items = self._value(problem.batches) * down
        return 3 + ceil_div(items, plan.blocks) * item * (1 if plan.stages > 1 else 1.5) / 1700
