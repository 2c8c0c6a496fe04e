"""Which spaces a column kernel can compute.

It reduces along axes other than the fastest, and may broadcast the results back. If it does, it may also reduce along
all the remaining axes, leaving partial results.
"""

from collections.abc import Callable, Sequence

from fusile.ir.device import Device
from fusile.ir.ops import Write
from fusile.schedulers.analysis import Analysis, block_axes, kinds
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.column.search import ColumnSearch, crossed_axes
from fusile.schedulers.common import persistence
from fusile.schedulers.common.persistence import Persistence
from fusile.schedulers.common.recompute import passes
from fusile.schedulers.scheduler import Scheduler
from fusile.space.outline import Outline

SIDE_BY_SIDE = 32  # To use DRAM well, a block reads this many elements of each row: 64 bytes of a 16-bit type.
COMPUTED_BYTES = 4  # A held element that is computed, and not loaded, is a float.


class ColumnScheduler(Scheduler[ColumnPlan]):
    plan_type = ColumnPlan

    def claims(self, outline: Outline) -> bool:
        if not outline.kinds or persistence.has_blocks(outline):
            return False
        return outline.fastest not in persistence.main_axes(outline)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        if reason := persistence.reduction_reject_reason(outline):
            return reason
        if not persistence.is_persistent(outline):
            return None
        held = _held(outline, device)
        if reason := held.transpose_reject_reason():
            return reason
        if held.overwrites_a_load:
            return persistence.MUST_FIT_TO_OVERWRITE
        if held.other_axes:
            fits = held.can_hold_both(held.side_by_side * max(held.element_bytes, COMPUTED_BYTES))
            if not fits or held.axes | held.other_axes != outline.axes:
                return persistence.CANNOT_HOLD_BOTH
        return None

    def estimate(self, outline: Outline, device: Device) -> float:
        if persistence.is_persistent(outline):
            return _held(outline, device).estimate()
        return persistence.one_pass_estimate(outline, device)

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[ColumnPlan]:
        if not _reduces_columns(analysis):
            return []
        return ColumnSearch.of(analysis, device).ranked(pressure, analysis.is_finish)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[ColumnPlan], float]:
        search = ColumnSearch.of(analysis, device)
        return lambda plan: search.cost(plan).microseconds(device)

    def serves_all_sizes(self, plan: ColumnPlan, analysis: Analysis) -> bool:
        return not plan.persistent or not any(analysis.shape[axis].sizes for axis in kinds(analysis.fusion)[0])


def _held(outline: Outline, device: Device) -> Persistence:
    return Persistence(outline, device, min(SIDE_BY_SIDE, outline.count(frozenset([outline.fastest]))))


def _reduces_columns(analysis: Analysis) -> bool:
    """Return whether a finished segment is for this family. A kernel with both kinds is, if it normalizes columns."""
    fusion = analysis.fusion
    has_blocks = block_axes(fusion) or any(isinstance(op, Write) for op in fusion.ops)
    if not kinds(fusion) or has_blocks or analysis.has_fixed_order:
        return False
    first, *rows = kinds(fusion)
    if rows:
        return passes(fusion, first) > 1
    return analysis.fastest is not None and (analysis.fastest not in first or bool(crossed_axes(analysis)))
