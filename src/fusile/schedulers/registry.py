"""Picks the family of kernels by the shape of a segment's data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Write
from fusile.schedulers.analysis import Analysis, block_axes, kinds, reductions
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.column.scheduler import ColumnWork, crossed_axes
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.recompute import passes
from fusile.schedulers.elementwise import ElementwisePlan, plan_elementwise
from fusile.schedulers.row.batch_invariant import FixedOrderWork, has_fixed_order, keeps_order
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.row.scheduler import RowWork
from fusile.schedulers.scan import ScanPlan, plan_scans, scanned_axes
from fusile.schedulers.skinny_matmul.plan import ProductPlan
from fusile.schedulers.skinny_matmul.scheduler import ProductWork
from fusile.schedulers.transpose import TransposePlan, plan_transposes

Plan = ElementwisePlan | TransposePlan | RowPlan | ColumnPlan | ScanPlan | ProductPlan

GROWTH = 4  # a general plan should also suit sizes this many times as large
SHORTLIST = 12
UNSUITED = 1.15  # how much longer a plan that has no model takes where it would not be chosen


def rank_plans(analysis: Analysis, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """The plans worth trying, the best first. After a spill, `pressure` asks for that many spare registers."""
    if scanned_axes(analysis.fusion):
        return plan_scans(analysis, device)[pressure > 0 :]
    if not reductions(analysis.fusion):
        return [*plan_transposes(analysis, device), *plan_elementwise(analysis, device, pressure > 0)]
    return reduction_work(analysis, device).ranked(pressure, analysis.is_finish)


def rank_general_plans(analysis: Analysis, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """The plans that are right at any size, by how far each is from the best at these sizes or at larger ones."""
    analyses = analysis, replace(analysis, sizes={n: size * GROWTH for n, size in analysis.sizes.items()})
    rankings = [[p for p in rank_plans(s, device, pressure) if not _is_bounded(p, s)][:SHORTLIST] for s in analyses]
    plans = list(dict.fromkeys(p for ranking in rankings for p in ranking if keeps_order(p, analysis, device)))
    times = [_timer(s, device) for s in analyses]
    best = [min(map(time, plans), default=0) for time in times]
    return sorted(plans, key=lambda plan: max(time(plan) / least for time, least in zip(times, best, strict=True)))


def _is_bounded(plan: Plan, analysis: Analysis) -> bool:
    """Whether it holds a dynamic number of elements in registers."""
    if isinstance(plan, RowPlan) and not plan.looped:
        return any(analysis.shape[axis].sizes for axis in kinds(analysis.fusion)[-1])
    return (
        isinstance(plan, ColumnPlan) and plan.held and any(analysis.shape[k].sizes for k in kinds(analysis.fusion)[0])
    )


def may_leave_partials(fusion: Fusion) -> bool:
    found = kinds(fusion)
    return len(found) > 1 or any(passes(fusion, axes) == 1 for axes in found)


def microseconds(plan: Plan, analysis: Analysis, device: Device) -> float:
    """An estimate for any plan of the segment, also one that was made for other sizes."""
    return _timer(analysis, device)(plan)


def _timer(analysis: Analysis, device: Device) -> Callable[[Plan], float]:
    rows = cache(lambda shifted: RowWork.of(analysis, device, shifted))
    columns = cache(lambda: ColumnWork.of(analysis, device))
    products = cache(lambda: ProductWork.of(analysis, device))

    def time(plan: Plan) -> float:
        if isinstance(plan, RowPlan):
            return rows(plan.shifted).run(plan).microseconds(device)
        if isinstance(plan, ColumnPlan):
            return columns().run(plan).microseconds(device)
        if isinstance(plan, ProductPlan):
            work = products()
            return work.run(plan).microseconds(device) if work and work.axes == (plan.rows, plan.columns) else math.inf
        moving = sum(map(analysis.bytes, analysis.transfers)) / device.bytes_per_microsecond
        if isinstance(plan, ScanPlan):
            moving = max(moving, plan.waiting(analysis, device))
        lanes = min(plan.lanes) if isinstance(plan, TransposePlan) else plan.lanes
        narrowness = max(VECTOR_BYTES / 2 / lanes / max(t.itemsize for t in analysis.transfers), 1)
        return cost_model.LAUNCH + moving * math.sqrt(narrowness) * (
            1 if plan == rank_plans(analysis, device)[0] else UNSUITED
        )

    return time


def reduction_work(analysis: Analysis, device: Device) -> RowWork | ColumnWork | ProductWork:
    if has_fixed_order(analysis):
        return FixedOrderWork.of(analysis, device)
    if products := ProductWork.of(analysis, device):
        return products
    first, *rows = kinds(analysis.fusion)
    if block_axes(analysis.fusion) or any(isinstance(op, Write) for op in analysis.fusion.ops):
        along_rows = True
    elif rows:
        along_rows = passes(analysis.fusion, first) == 1
    else:
        along_rows = analysis.fastest is None or (analysis.fastest in first and not crossed_axes(analysis))
    return RowWork.of(analysis, device) if along_rows else ColumnWork.of(analysis, device)
