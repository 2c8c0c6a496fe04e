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
from fusile.schedulers.row.search import RowSearch

VECTOR_WIDTH = 8
SHARE = 32  # elements for each thread, until a cluster has no more threads
MAX_THREADS_PER_ROW = 512
BLOCK = 128  # threads, at least
MOST_HELD = 8  # runs


def _order(analysis: Analysis, device: Device) -> RowPlan:
    length = analysis.count(roles(analysis.fusion)[0])
    vector_width = min(VECTOR_WIDTH, power_of_two(ceil_div(length, WARP)))
    threads = max(power_of_two(ceil_div(length, SHARE)), WARP)
    team = min(threads, MAX_THREADS_PER_ROW, device.threads_per_sm)
    base = RowPlan(vector_width, team, 1, 1, min(threads // team, device.max_cluster), online=True)
    return (
        replace(base, vector_width=min(VECTOR_WIDTH, power_of_two(length)), threads_per_row=1)
        if length <= WARP
        else base
    )


def keeps_order(plan: object, analysis: Analysis, device: Device) -> bool:
    """Whether a plan that was made for other sizes may serve these."""
    if not analysis.has_fixed_order:
        return True
    assert isinstance(plan, RowPlan)
    wanted = _order(analysis, device)
    return (plan.threads_per_row, plan.cluster) == (wanted.threads_per_row, wanted.cluster) and (
        plan.vector_width == wanted.vector_width or plan.threads_per_row == 1
    )


@dataclass(frozen=True)
class FixedOrderSearch(RowSearch):
    order: RowPlan

    @staticmethod
    def of(analysis: Analysis, device: Device, shifted: bool | None = None) -> RowSearch:
        order, row = _order(analysis, device), roles(analysis.fusion)[0]
        accesses = sum(
            max(order.vector_width // analysis.width(t, row), 1) for t in analysis.transfers if t.spans(row[-1:])
        )
        vectors = Vectors(order.vector_width, False, ceil_div(analysis.count(row), order.vector_width), 1, accesses)
        work = replace(RowSearch.of(analysis, device, shifted=False), vectors={False: vectors})
        return FixedOrderSearch(**vars(work), order=order)

    def plans(self, pressure: int) -> Iterator[RowPlan]:
        base = replace(self.order, rows_per_block=max(BLOCK // self.order.threads_per_row, 1))
        runs = ceil_div(self.vectors[False].count, base.threads_per_row * base.cluster)
        plans = [replace(base, unroll=runs)] if runs <= MOST_HELD or not self.may_loop else []
        plans += [replace(base, unroll=n, looped=True) for n in (1, 2, 4) if self.may_loop and n <= runs]
        for plan in plans:
            if blocks_per_sm := cost_model.occupancy(
                self.device, plan.threads_per_row * plan.rows_per_block, self._registers(plan) + pressure
            ):
                yield replace(plan, blocks_per_sm=blocks_per_sm)
