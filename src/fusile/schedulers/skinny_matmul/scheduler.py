"""Which spaces a skinny matmul's kernel can compute: matmuls of one type and shape, and their epilogue."""

import math
from collections.abc import Callable, Sequence

from fusile.ir.device import Device
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.column.scheduler import ColumnScheduler
from fusile.schedulers.row.scheduler import RowScheduler
from fusile.schedulers.scheduler import Scheduler
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan
from fusile.schedulers.skinny_matmul.search import SkinnyMatmulSearch
from fusile.space.outline import Outline


class SkinnyMatmulScheduler(Scheduler[SkinnyMatmulPlan]):
    """At sizes where tensor cores do not pay, the matmuls run as plain reductions, so a fusion must be legal as one
    too.
    """

    plan_type = SkinnyMatmulPlan

    def claims(self, outline: Outline) -> bool:
        return bool(outline.kinds) and any(member.body.matmul_operands for member in outline.space.members)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        members = outline.space.members
        types = {member.body.matmul_operands[0].dtype for member in members if member.body.matmul_operands}
        has_other_work = any(member.axes == outline.axes and not member.body.matmul_operands for member in members)
        if len(types) > 1 or len(outline.kinds) > 1 or outline.blocks or has_other_work:
            return "a skinny matmul shares a kernel only with others like it, and with its epilogue"
        return _as_reduction(outline).reject_reason(outline, device)

    def estimate(self, outline: Outline, device: Device) -> float:
        return _as_reduction(outline).estimate(outline, device)

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[SkinnyMatmulPlan]:
        search = None if analysis.has_fixed_order else SkinnyMatmulSearch.of(analysis, device)
        return search.ranked(pressure, analysis.is_finish) if search else []

    def timer(self, analysis: Analysis, device: Device) -> Callable[[SkinnyMatmulPlan], float]:
        search = SkinnyMatmulSearch.of(analysis, device)

        def microseconds(plan: SkinnyMatmulPlan) -> float:
            if search is None or search.axes != (plan.n_axes, plan.m_axes):
                return math.inf
            return search.cost(plan).microseconds(device)

        return microseconds


def _as_reduction(outline: Outline) -> ColumnScheduler | RowScheduler:
    columns = ColumnScheduler()
    return columns if columns.claims(outline) else RowScheduler()
