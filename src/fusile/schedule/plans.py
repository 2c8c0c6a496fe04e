"""Picks the family of kernels by the shape of a segment's data, and the facts about its sizes to rely on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import Expr, Var, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor, Write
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


def specialize(fusion: Fusion, factors: tuple[int, ...]) -> Fusion:
    """The fusion for sizes that are multiples of `factors`. Its size arguments are the quotients."""
    pairs = zip(fusion.sizes, factors, strict=True)
    scaled: dict[Var, Expr] = {n: symbol(n.text, -(-n.lo // k)) * k for n, k in pairs if k > 1}
    return fusion.with_sizes(scaled) if scaled else fusion


def survey_at(fusion: Fusion, sizes: tuple[int, ...], factors: tuple[int, ...], alignments: tuple[int, ...]) -> Survey:
    """The survey of `fusion`, which is specialized for `factors`. `alignments` has one entry for each pointer."""
    values = {n: size // k for n, size, k in zip(fusion.sizes, sizes, factors, strict=True)}
    pointers: Mapping[Tensor, int] = dict(zip(fusion.input_tensors + fusion.output_tensors, alignments, strict=True))
    return Survey(fusion, values, pointers)


def useful_factors(fusion: Fusion, sizes: tuple[int, ...], alignments: tuple[int, ...]) -> tuple[int, ...]:
    """The least divisibility of each size that keeps every vector as wide as it can be."""

    def widths(factors: tuple[int, ...]) -> list[int]:
        survey = survey_at(specialize(fusion, factors), sizes, factors, alignments)
        merges = survey.axes, survey.axes[-1:], *(survey.crossing or ())
        return [survey.width(t, axes) for axes in merges if axes for t in survey.transfers]

    factors = tuple(math.gcd(size, VECTOR_BYTES) for size in sizes)
    best = widths(factors) if factors else []
    for k, most in enumerate(factors):
        weaker = ((*factors[:k], factor, *factors[k + 1 :]) for factor in (1, 2, 4, 8) if factor < most)
        factors = next((candidate for candidate in weaker if widths(candidate) == best), factors)
    return factors
