"""Which spaces a row kernel can compute.

It reduces along rows, which include the fastest axis, and may broadcast the results back. It may also either reduce
along one set of other axes, leaving partial results, or reduce small blocks at the end of the row.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

from fusile.ir.device import Device
from fusile.ir.expr import extent, product
from fusile.schedulers.analysis import Analysis, kinds
from fusile.schedulers.common import persistence
from fusile.schedulers.common.persistence import Persistence
from fusile.schedulers.row.batch_invariant import FixedOrderSearch
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.row.search import RowSearch
from fusile.schedulers.scheduler import Scheduler
from fusile.space.outline import Outline

LARGEST_BLOCK = 32  # One thread holds all the elements of a block.


class RowScheduler(Scheduler[RowPlan]):
    plan_type = RowPlan

    def claims(self, outline: Outline) -> bool:
        return bool(outline.kinds)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        if reason := persistence.reduction_reject_reason(outline):
            return reason
        if persistence.has_blocks(outline) and not _blocks_end_rows(outline):
            return persistence.BLOCKS_END_ROWS
        if not persistence.is_persistent(outline):
            return None
        held = Persistence(outline, device, side_by_side=1)
        if reason := held.transpose_reject_reason():
            return reason
        # A second pass would read what the first has overwritten, so the row must fit in one block's registers.
        is_short = held.is_static and outline.count(held.axes) * held.element_bytes <= device.registers_per_sm
        if held.overwrites_a_load and (held.other_axes or not is_short):
            return persistence.MUST_FIT_TO_OVERWRITE
        if held.other_axes and not held.can_hold_both(held.element_bytes):
            return persistence.CANNOT_HOLD_BOTH
        return None

    def estimate(self, outline: Outline, device: Device) -> float:
        if persistence.is_persistent(outline):
            return Persistence(outline, device, side_by_side=1).estimate()
        return persistence.one_pass_estimate(outline, device)

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[RowPlan]:
        if not kinds(analysis.fusion):
            return []
        search = FixedOrderSearch if analysis.has_fixed_order else RowSearch
        return search.of(analysis, device).ranked(pressure, analysis.is_finish)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[RowPlan], float]:
        search = cache(lambda shifted: RowSearch.of(analysis, device, shifted))
        return lambda plan: search(plan.shifted).cost(plan).microseconds(device)

    def serves_all_sizes(self, plan: RowPlan, analysis: Analysis) -> bool:
        return plan.looped or not any(analysis.shape[axis].sizes for axis in kinds(analysis.fusion)[-1])


def _blocks_end_rows(outline: Outline) -> bool:
    """Return whether there is one kind of row, with the fastest axis, and each block is a few of the
    fastest elements.
    """
    lays_out = any(member.lays_out for member in outline.space.members)
    if len(outline.kinds) > 1 or (lays_out and not outline.normalized):
        return False
    axes = outline.in_memory_order
    for block in outline.blocks:
        size = product(map(extent, block)).value or math.inf
        if block != set(axes[-len(block) :]) or size > LARGEST_BLOCK:
            return False
    return axes[-1] in outline.kinds[0]
