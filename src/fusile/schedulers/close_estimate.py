"""Estimates a segment's time from its best plan, for the merges that a scheduler's quick estimate could misjudge.

That estimate counts little more than bytes, which is right for nearly all merges. It does not see that `x.var(1)`
beside a norm along the last axis leaves each thread dozens of partial variances to combine, or that a sum over an axis
of 2 gives the work beside it only two threads for each row.
"""

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ONE, ceil_div, coefficient, steps_along
from fusile.ir.ops import coordinates
from fusile.schedulers.analysis import Analysis, Transfer, kinds
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.column.scheduler import ColumnScheduler
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.persistence import SECTOR_BYTES
from fusile.schedulers.common.recompute import cost
from fusile.schedulers.registry import claimant, microseconds, rank_plans
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.row.scheduler import RowScheduler
from fusile.schedulers.scan import ScanScheduler
from fusile.schedulers.scheduler import Plan
from fusile.schedulers.transpose import TransposePlan
from fusile.space.outline import Outline

BLOCK_ELEMENTS = 1024  # A block moves about this many elements at a time, and the L1 cache coalesces its loads of them.
CACHED_LOAD = 0.5  # A sector that is loaded again comes from the L2 cache, in this share of DRAM's time.


def is_doubtful(outline: Outline) -> bool:
    """Return whether the space has two kinds of reduction, very short rows or an uncoalesced access."""
    if not isinstance(claimant(outline), RowScheduler | ColumnScheduler | ScanScheduler):
        return False
    if len(outline.kinds) + len(outline.blocks) > 1:
        return True
    if any(outline.fastest in axes and outline.count(axes) < WARP for axes in outline.kinds):
        return True
    offsets = (offset for _, offset in outline.space.accesses if outline.axes <= offset.vars)
    return any(coefficient(offset, outline.fastest) is not ONE for offset in offsets)


def close_microseconds(analysis: Analysis, device: Device) -> float:
    """Return the time of the best plan, with that of the sectors which its uncoalesced accesses waste."""
    plan = rank_plans(analysis, device)[0]
    wasted = sum(_wasted_bytes(t, analysis) for t in analysis.transfers if not is_tiled(t, plan))
    return _modelled(plan, analysis, device) + wasted / device.bytes_per_microsecond


def _modelled(plan: Plan, analysis: Analysis, device: Device) -> float:
    """Return a plan's time if all its accesses coalesced. The families that stream their data count no arithmetic."""
    if isinstance(plan, RowPlan | ColumnPlan) or (kinds(analysis.fusion) and not isinstance(plan, TransposePlan)):
        return microseconds(plan, analysis, device)
    largest = {t.memory: analysis.bytes(t) for t in sorted(analysis.transfers, key=analysis.bytes)}
    moving = sum(largest.values()) / device.bytes_per_microsecond
    instructions = sum(cost(op) * analysis.count(range(len(op.domain)), op.domain) for op in analysis.fusion.ops)
    computing = instructions / (cost_model.SM_INSTRUCTIONS * device.sms)
    limits = moving**cost_model.SHARPNESS + computing**cost_model.SHARPNESS
    return cost_model.LAUNCH + float(limits ** (1 / cost_model.SHARPNESS))


def is_tiled(transfer: Transfer, plan: Plan) -> bool:
    """Return whether the plan coalesces this transfer along another axis than the fastest."""
    if isinstance(plan, TransposePlan):
        return any(transfer.is_along(run[-1]) for run in plan.axes)
    return isinstance(plan, ColumnPlan) and any(map(transfer.is_along, plan.crossed or ()))


def _wasted_bytes(transfer: Transfer, analysis: Analysis) -> float:
    """Estimate the bytes of the sectors that a transfer moves but does not use, in units of DRAM's time.

    Threads take neighbouring elements of the space. A store to `y[i0 + i1 * 4096]` over (4096, 4096) thus puts each
    element in a sector of its own. Over (4096, 4), a warp covers 64 values of i0, and fills its sectors.
    """
    if not transfer.is_plain:
        return 0  # A gather or a scatter wastes as much in any kernel.
    steps = steps_along(transfer.offset, coordinates(transfer.op.domain), analysis.sizes)
    remaining = BLOCK_ELEMENTS if transfer.is_load else WARP * VECTOR_BYTES // transfer.itemsize
    covered: dict[int, int] = {}  # For each step in memory, the threads cover this many positions together.
    for axis in reversed(analysis.axes):
        count = min(analysis.count([axis]), remaining)
        remaining = ceil_div(remaining, max(count, 1))
        if axis in steps and count > 1:
            covered[steps[axis]] = count
    run = 1
    while run in covered:
        run *= covered.pop(run)
    each = min(SECTOR_BYTES / run, min(covered, default=1) * transfer.itemsize)
    elements = analysis.bytes(transfer) / transfer.itemsize
    return elements * max(each - transfer.itemsize, 0) * (CACHED_LOAD if transfer.is_load else 1)
