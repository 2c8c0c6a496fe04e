"""The list of schedulers, and the questions that the segmenter and the runtime put to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from fusile.ir.device import Device
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.attention.scheduler import AttentionScheduler
from fusile.schedulers.column.scheduler import ColumnScheduler
from fusile.schedulers.elementwise import ElementwiseScheduler
from fusile.schedulers.matmul.scheduler import MatmulScheduler
from fusile.schedulers.pairwise.scheduler import PairwiseScheduler
from fusile.schedulers.row.batch_invariant import keeps_order
from fusile.schedulers.row.groups import RowGroupScheduler
from fusile.schedulers.row.scheduler import RowScheduler
from fusile.schedulers.scan import ScanScheduler
from fusile.schedulers.scheduler import Plan, Scheduler
from fusile.schedulers.skinny_matmul.scheduler import SkinnyMatmulScheduler
from fusile.schedulers.sort import SortScheduler
from fusile.schedulers.stencil.scheduler import StencilScheduler
from fusile.schedulers.transpose import TransposeScheduler
from fusile.space.outline import Outline

# The first scheduler that takes a segment gets it, so the more particular ones come first.
SCHEDULERS: tuple[Scheduler[Any], ...] = (
    AttentionScheduler(),
    MatmulScheduler(),
    SortScheduler(),
    ScanScheduler(),
    StencilScheduler(),
    TransposeScheduler(),
    ElementwiseScheduler(),
    SkinnyMatmulScheduler(),
    RowGroupScheduler(),
    PairwiseScheduler(),
    ColumnScheduler(),
    RowScheduler(),
)

GROWTH = 4  # A general plan should also suit sizes this many times as large.
SHORTLIST = 12  # This many of the best general plans at each size are compared.


def claimant(outline: Outline) -> Scheduler[Any]:
    """Return the scheduler that judges a space."""
    return next(scheduler for scheduler in SCHEDULERS if scheduler.claims(outline))


def judge(outline: Outline, device: Device) -> float | str:
    """Return the estimated microseconds of one kernel for a space, or the reason why there can be no such kernel."""
    scheduler = claimant(outline)
    return scheduler.reject_reason(outline, device) or scheduler.estimate(outline, device)


def rank_plans(analysis: Analysis, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """Return the plans worth trying, the best first. After a spill, `pressure` asks for so many spare registers."""
    for scheduler in SCHEDULERS:
        if plans := scheduler.plans(analysis, device, pressure):
            return plans
    return []


def rank_general_plans(analysis: Analysis, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """Return the plans that are right at any size, by how far each is from the best at these sizes or larger ones."""
    larger = replace(analysis, sizes={n: size * GROWTH for n, size in analysis.sizes.items()})
    shortlist: dict[Plan, None] = {}
    for at in analysis, larger:
        general = [plan for plan in rank_plans(at, device, pressure) if _owner(plan).serves_all_sizes(plan, at)]
        shortlist.update(dict.fromkeys(general[:SHORTLIST]))
    plans = [plan for plan in shortlist if keeps_order(plan, analysis, device)]
    timers = [timer(analysis, device), timer(larger, device)]
    best = [min(map(time, plans), default=0) for time in timers]
    return sorted(plans, key=lambda plan: max(time(plan) / least for time, least in zip(timers, best, strict=True)))


def microseconds(plan: Plan, analysis: Analysis, device: Device) -> float:
    """Estimate the time of any plan of the segment, also of one that was made for other sizes."""
    return _owner(plan).timer(analysis, device)(plan)


def _owner(plan: Plan) -> Scheduler[Any]:
    return next(scheduler for scheduler in SCHEDULERS if isinstance(plan, scheduler.plan_type))


def timer(analysis: Analysis, device: Device) -> Callable[[Plan], float]:
    """Return `microseconds` for one analysis and device. It is quicker for many plans."""
    timers = cache(lambda scheduler: scheduler.timer(analysis, device))
    return lambda plan: timers(_owner(plan))(plan)
