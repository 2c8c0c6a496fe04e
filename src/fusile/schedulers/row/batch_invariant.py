"""Row plans for batch invariance, which combine a row's elements in an order that depends on its length alone.

A thread adds its vectors in the same order whether it holds them or loops over them, and the all-reduce is the same in
any block of whole warps. So the vector width, the threads per row and the cluster fix the order, as long as no row is
shifted, split over the grid, or reduced in two passes.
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
SHARE = 32  # Each thread gets this many elements, until the cluster has no more threads.
MAX_THREADS_PER_ROW = 512
BLOCK = 128  # A block has at least this many threads.
MOST_HELD = 8  # A thread of a persistent plan holds at most this many vectors.


def _order(analysis: Analysis, device: Device) -> RowPlan:
    """Return a plan whose vector width, threads per row and cluster are those for this length of row."""
    length = analysis.count(roles(analysis.fusion)[0])
    if length <= WARP:
        return RowPlan(min(VECTOR_WIDTH, power_of_two(length)), 1, 1, 1, online=True)
    vector_width = min(VECTOR_WIDTH, power_of_two(ceil_div(length, WARP)))
    threads = max(power_of_two(ceil_div(length, SHARE)), WARP)
    threads_per_row = min(threads, MAX_THREADS_PER_ROW, device.threads_per_sm)
    cluster = min(threads // threads_per_row, device.max_cluster)
    return RowPlan(vector_width, threads_per_row, 1, 1, cluster, online=True)


def keeps_order(plan: object, analysis: Analysis, device: Device) -> bool:
    """Return whether a plan that was made for other sizes combines in the order that these sizes require."""
    if not analysis.has_fixed_order:
        return True
    assert isinstance(plan, RowPlan)
    wanted = _order(analysis, device)
    if (plan.threads_per_row, plan.cluster) != (wanted.threads_per_row, wanted.cluster):
        return False
    return plan.vector_width == wanted.vector_width or plan.threads_per_row == 1


@dataclass(frozen=True)
class FixedOrderSearch(RowSearch):
    """The row plans that keep the `order`. They differ only in how much of the row they load at a time."""

    order: RowPlan

    @staticmethod
    def of(analysis: Analysis, device: Device, shifted: bool | None = None) -> RowSearch:
        order, row = _order(analysis, device), roles(analysis.fusion)[0]
        along_row = [t for t in analysis.transfers if t.spans(row[-1:])]
        accesses = sum(max(order.vector_width // analysis.width(t, row), 1) for t in along_row)
        vectors = Vectors(order.vector_width, False, ceil_div(analysis.count(row), order.vector_width), 1, accesses)
        search = replace(RowSearch.of(analysis, device, shifted=False), vectors={False: vectors})
        return FixedOrderSearch(**vars(search), order=order)

    def plans(self, pressure: int) -> Iterator[RowPlan]:
        base = replace(self.order, rows_per_block=max(BLOCK // self.order.threads_per_row, 1))
        vectors = ceil_div(self.vectors[False].count, base.threads_per_row * base.cluster)
        plans = []
        if vectors <= MOST_HELD or not self.may_loop:
            plans.append(replace(base, unroll=vectors))
        if self.may_loop:
            plans += [replace(base, unroll=n, looped=True) for n in (1, 2, 4) if n <= vectors]
        for plan in plans:
            blocks_per_sm = cost_model.occupancy(self.device, plan.threads, self._registers(plan) + pressure)
            if blocks_per_sm:
                yield replace(plan, blocks_per_sm=blocks_per_sm)
