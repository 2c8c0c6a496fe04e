"""Row plans that combine a row's elements in an order that depends on its length alone.

A thread takes its runs of `lanes` elements in turn, whether it holds them or loops over them, and the all-reduce of a
team is the same in any block of whole warps. So the lanes, the team and the cluster fix the order, as long as no row is
shifted, shared among the grid, or reduced in two passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusile.ir.device import WARP, Device
from fusile.ir.expr import ceil_div
from fusile.schedulers.analysis import Analysis, Vectors
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.row.plan import RowPlan, roles
from fusile.schedulers.row.search import RowWork

LANES = 8
SHARE = 32  # elements for each thread, until a cluster has no more threads
LARGEST_TEAM = 512
BLOCK = 128  # threads, at least
MOST_HELD = 8  # runs


def _order(analysis: Analysis, device: Device) -> RowPlan:
    length = analysis.count(roles(analysis.fusion)[0])
    lanes = min(LANES, power_of_two(ceil_div(length, WARP)))
    threads = max(power_of_two(ceil_div(length, SHARE)), WARP)
    team = min(threads, LARGEST_TEAM, device.threads_per_sm)
    base = RowPlan(lanes, team, 1, 1, min(threads // team, device.max_cluster), online=True)
    return replace(base, lanes=min(LANES, power_of_two(length)), team=1) if length <= WARP else base


def keeps_order(plan: object, analysis: Analysis, device: Device) -> bool:
    """Whether a plan that was made for other sizes may serve these."""
    if not analysis.has_fixed_order:
        return True
    assert isinstance(plan, RowPlan)
    wanted = _order(analysis, device)
    return (plan.team, plan.cluster) == (wanted.team, wanted.cluster) and (plan.lanes == wanted.lanes or plan.team == 1)


@dataclass(frozen=True)
class FixedOrderWork(RowWork):
    order: RowPlan

    @staticmethod
    def of(analysis: Analysis, device: Device, shifted: bool | None = None) -> RowWork:
        order, row = _order(analysis, device), roles(analysis.fusion)[0]
        accesses = sum(max(order.lanes // analysis.width(t, row), 1) for t in analysis.transfers if t.spans(row[-1:]))
        vectors = Vectors(order.lanes, False, ceil_div(analysis.count(row), order.lanes), 1, accesses)
        work = replace(RowWork.of(analysis, device, shifted=False), vectors={False: vectors})
        return FixedOrderWork(**vars(work), order=order)

    def plans(self, pressure: int) -> Iterator[RowPlan]:
        base = replace(self.order, rows=max(BLOCK // self.order.team, 1))
        runs = ceil_div(self.vectors[False].count, base.team * base.cluster)
        plans = [replace(base, batch=runs)] if runs <= MOST_HELD or not self.may_loop else []
        plans += [replace(base, batch=n, looped=True) for n in (1, 2, 4) if self.may_loop and n <= runs]
        for plan in plans:
            if resident := cost_model.residents(self.device, plan.team * plan.rows, self._registers(plan) + pressure):
                yield replace(plan, resident=resident)
