"""Says which of nvFuser's schedulers each of Fusile's plans stands for."""

from fusile.frontends.nvfuser.enums import SchedulerType
from fusile.ir.fusion import Fusion
from fusile.schedulers.analysis import kinds
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.common.recompute import passes
from fusile.schedulers.elementwise import ElementwisePlan
from fusile.schedulers.pairwise.plan import PairwisePlan
from fusile.schedulers.row.groups import RowGroupPlan
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.scan import ScanPlan
from fusile.schedulers.scheduler import Plan
from fusile.schedulers.stencil.plan import StencilPlan
from fusile.schedulers.transpose import TransposePlan


def scheduler_type(plan: Plan, segment: Fusion) -> SchedulerType:
    """nvFuser calls a reduction persistent if its result is broadcast back, even where Fusile would loop twice."""
    match plan:
        case ElementwisePlan() | StencilPlan():
            return SchedulerType.pointwise
        case TransposePlan():
            return SchedulerType.transpose
        case ScanPlan():
            return SchedulerType.scan
        case PairwisePlan():
            return SchedulerType.reduction
        case RowGroupPlan():
            return SchedulerType.inner_persistent
        case RowPlan() | ColumnPlan():
            reduced = kinds(segment)
            if len(reduced) > 1:
                return SchedulerType.inner_outer_persistent
            if passes(segment, reduced[0]) == 1:
                return SchedulerType.reduction
            return SchedulerType.inner_persistent if isinstance(plan, RowPlan) else SchedulerType.outer_persistent
    return SchedulerType.matmul
