"""Picks the family of kernels by the shape of a segment's data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Write
from fusile.schedule import model
from fusile.schedule.column import ColumnPlan
from fusile.schedule.column_plans import ColumnWork, crossed_axes
from fusile.schedule.elementwise import ElementwisePlan, plan_elementwise
from fusile.schedule.fixed_order import FixedOrderWork, has_fixed_order, keeps_order
from fusile.schedule.product import ProductPlan
from fusile.schedule.product_plans import ProductWork
from fusile.schedule.recompute import passes
from fusile.schedule.row import RowPlan
from fusile.schedule.row_plans import RowWork
from fusile.schedule.scan import ScanPlan, plan_scans, scanned_axes
from fusile.schedule.survey import Survey, block_axes, kinds, reductions
from fusile.schedule.transpose import TransposePlan, plan_transposes

Plan = ElementwisePlan | TransposePlan | RowPlan | ColumnPlan | ScanPlan | ProductPlan

GROWTH = 4  # a general plan should also suit sizes this many times as large
SHORTLIST = 12
UNSUITED = 1.15  # how much longer a plan that has no model takes where it would not be chosen


def rank_plans(survey: Survey, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """The plans worth trying, the best first. After a spill, `pressure` asks for that many spare registers."""
    if scanned_axes(survey.fusion):
        return plan_scans(survey, device)[pressure > 0 :]
    if not reductions(survey.fusion):
        return [*plan_transposes(survey, device), *plan_elementwise(survey, device, pressure > 0)]
    return reduction_work(survey, device).ranked(pressure, survey.is_finish)


def rank_general_plans(survey: Survey, device: Device, pressure: int = 0) -> Sequence[Plan]:
    """The plans that are right at any size, by how far each is from the best at these sizes or at larger ones."""
    surveys = survey, replace(survey, sizes={n: size * GROWTH for n, size in survey.sizes.items()})
    rankings = [[p for p in rank_plans(s, device, pressure) if not _is_bounded(p, s)][:SHORTLIST] for s in surveys]
    plans = list(dict.fromkeys(p for ranking in rankings for p in ranking if keeps_order(p, survey, device)))
    times = [_timer(s, device) for s in surveys]
    best = [min(map(time, plans), default=0) for time in times]
    return sorted(plans, key=lambda plan: max(time(plan) / least for time, least in zip(times, best, strict=True)))


def _is_bounded(plan: Plan, survey: Survey) -> bool:
    """Whether it holds a dynamic number of elements in registers."""
    if isinstance(plan, RowPlan) and not plan.looped:
        return any(survey.shape[axis].sizes for axis in kinds(survey.fusion)[-1])
    return isinstance(plan, ColumnPlan) and plan.held and any(survey.shape[k].sizes for k in kinds(survey.fusion)[0])


def may_leave_partials(fusion: Fusion) -> bool:
    found = kinds(fusion)
    return len(found) > 1 or any(passes(fusion, axes) == 1 for axes in found)


def microseconds(plan: Plan, survey: Survey, device: Device) -> float:
    """An estimate for any plan of the segment, also one that was made for other sizes."""
    return _timer(survey, device)(plan)


def _timer(survey: Survey, device: Device) -> Callable[[Plan], float]:
    rows = cache(lambda shifted: RowWork.of(survey, device, shifted))
    columns = cache(lambda: ColumnWork.of(survey, device))
    products = cache(lambda: ProductWork.of(survey, device))

    def time(plan: Plan) -> float:
        if isinstance(plan, RowPlan):
            return rows(plan.shifted).run(plan).microseconds(device)
        if isinstance(plan, ColumnPlan):
            return columns().run(plan).microseconds(device)
        if isinstance(plan, ProductPlan):
            work = products()
            return work.run(plan).microseconds(device) if work and work.axes == (plan.rows, plan.columns) else math.inf
        moving = sum(map(survey.bytes, survey.transfers)) / device.bytes_per_microsecond
        if isinstance(plan, ScanPlan):
            moving = max(moving, plan.waiting(survey, device))
        lanes = min(plan.lanes) if isinstance(plan, TransposePlan) else plan.lanes
        narrowness = max(VECTOR_BYTES / 2 / lanes / max(t.itemsize for t in survey.transfers), 1)
        return model.LAUNCH + moving * math.sqrt(narrowness) * (
            1 if plan == rank_plans(survey, device)[0] else UNSUITED
        )

    return time


def reduction_work(survey: Survey, device: Device) -> RowWork | ColumnWork | ProductWork:
    if has_fixed_order(survey):
        return FixedOrderWork.of(survey, device)
    if products := ProductWork.of(survey, device):
        return products
    first, *rows = kinds(survey.fusion)
    if block_axes(survey.fusion) or any(isinstance(op, Write) for op in survey.fusion.ops):
        along_rows = True
    elif rows:
        along_rows = passes(survey.fusion, first) == 1
    else:
        along_rows = survey.fastest is None or (survey.fastest in first and not crossed_axes(survey))
    return RowWork.of(survey, device) if along_rows else ColumnWork.of(survey, device)
