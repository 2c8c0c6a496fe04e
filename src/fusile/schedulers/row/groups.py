"""The scheduler for groups of long rows: each row is reduced, and then the results of each group are reduced again.

The backward pass of a contiguous group norm is the example. It sums each channel's pixels, which the gradients of the
weight and the bias need, and then sums the channels of each group. A cluster holds a whole group in registers, so the
gradient of the input follows with no second read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusile.ir.device import WARP, Device
from fusile.ir.expr import ceil_div, extent
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.schedule.stage import BLOCK_X, CLUSTER, THREAD_X, UNROLL
from fusile.schedulers.analysis import Analysis, reductions, transfers
from fusile.schedulers.common import cost_model, persistence
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute, varies
from fusile.schedulers.common.steps import merged, move_in_vectors, start
from fusile.schedulers.scheduler import Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

LEAST_ROW = 1024  # In a shorter row, the all-reduces would take a large part of the time.
ROW_MULTIPLE = 8  # A row must be whole vectors.
MOST_ROWS = 16  # A block holds at most this many rows, each with accumulators of its own.
BLOCKS_PER_SM = 2  # At least this many blocks share an SM, so that one loads while another computes.
WORDS_PER_THREAD = 64  # A thread holds about this many registers of data.
LEAST_THREADS = 128


@dataclass(frozen=True)
class RowGroupPlan(SchedulePlan):
    """The blocks of a cluster take the rows of one group in turn, and all the threads of a block share each row."""

    row: tuple[int, ...]
    group: tuple[int, ...]  # The second reduction covers these axes.
    vector_width: int
    threads: int
    cluster: int
    blocks_per_sm: int = 1

    def schedule(self, fusion: Fusion) -> Scheduled:
        early = frozenset(t.op.out for t in transfers(fusion) if t.is_plain_load and not self._is_weight(t.op.out))
        s, reference = start(recompute(fusion, self.row, cheapest_to_hold(fusion, self.row) | early), early)
        others = [axis for axis in range(len(reference.root)) if axis not in self.row + self.group]
        blocks = merged(reference, others)
        rows, cluster = reference.split(merged(reference, self.group), self.cluster)
        vectors, vector = reference.split(merged(reference, self.row), self.vector_width)
        unroll, threads = reference.split(vectors, self.threads)
        # With the rows inside the threads, one all-reduce serves all the rows of a block.
        reference.reorder(blocks, cluster, threads, rows, unroll, vector)
        reference.bind({blocks: BLOCK_X, cluster: CLUSTER, threads: THREAD_X})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, [vector], unroll)
        for t in early & s.stages.keys():
            s[t].bind({twins[s[t]][rows]: UNROLL})
        s.inline_most()
        return Scheduled(s, blocks_per_sm=self.blocks_per_sm)

    def _is_weight(self, t: Tensor) -> bool:
        """Return whether a load is the same for all the rows of a group, but varies along them. It is in the cache."""
        return varies(t.shape, self.row) and not varies(t.shape, self.group)


class RowGroupScheduler(Scheduler[RowGroupPlan]):
    plan_type = RowGroupPlan

    def claims(self, outline: Outline) -> bool:
        if not persistence.reduces_twice(outline):
            return False
        row, group = outline.kinds
        is_static = all(extent(axis).value for axis in row | group)
        # A sum over the batch, as for a weight's gradient, is no group: a small kernel of its own does that better.
        is_contiguous = outline.fastest in row and set(outline.in_memory_order[-len(row | group) :]) == row | group
        return is_static and is_contiguous and persistence.element_bytes(outline) > 0

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        row, group = outline.kinds
        length, rows = outline.count(row), outline.count(group)
        cluster = _cluster(length, rows, persistence.element_bytes(outline), device)
        if cluster is None or persistence.transposed_accesses(outline):
            return "a kernel that reduces twice needs groups of long, aligned rows that fit in a cluster's registers"
        others = outline.axes - row - group
        if not others or outline.count(others) * cluster < BLOCKS_PER_SM * device.sms:
            return persistence.TOO_FEW_BLOCKS
        return None

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[RowGroupPlan]:
        ops = reductions(analysis.fusion)
        if not ops or analysis.fastest not in (row := ops[0].axes) or not analysis.full_size:
            return []
        group = next((op.axes for op in ops if not varies(op.domain, row)), None)
        if group is None or any(analysis.shape[axis].sizes for axis in row + group):
            return []
        length, rows, element_bytes = analysis.count(row), analysis.count(group), analysis.full_size_bytes(loads=True)
        if len(row + group) == len(analysis.axes) or not (cluster := _cluster(length, rows, element_bytes, device)):
            return []
        width = analysis.vectors(row).width
        words = ceil_div(rows, cluster) * length * element_bytes // 4
        wanted = max(ceil_div(words, WORDS_PER_THREAD), LEAST_THREADS)
        threads = min(ceil_div(min(wanted, length // width), WARP) * WARP, device.threads_per_sm)
        registers = cost_model.registers(ceil_div(words, threads) + pressure, loops=True)
        blocks_per_sm = max(cost_model.occupancy(device, threads, registers), 1)
        return [RowGroupPlan(row, group, width, threads, cluster, blocks_per_sm)]

    def timer(self, analysis: Analysis, device: Device) -> Callable[[RowGroupPlan], float]:
        return lambda plan: cost_model.streaming_time(analysis, device, plan.vector_width, is_best=True)


def _cluster(length: int, rows: int, element_bytes: int, device: Device) -> int | None:
    """Return how many blocks share a group of `rows` rows, or None if no cluster can hold it.

    Every block should have as many rows as the others, so ten rows may go to a cluster of five. Among the clusters that
    are equally good in that, the smallest wins whose blocks take at most half of the registers that they may.
    """
    if length < LEAST_ROW or length % ROW_MULTIPLE:
        return None
    room = device.registers_per_sm * persistence.HELD_PER_REGISTER // BLOCKS_PER_SM
    most = min(room // (length * element_bytes), MOST_ROWS)
    shares = {cluster: ceil_div(rows, cluster) for cluster in range(1, device.max_cluster + 1)}

    def rank(cluster: int) -> tuple[int, int, int]:
        return shares[cluster] * cluster, max(shares[cluster], most // 2), cluster

    return min((cluster for cluster, share in shares.items() if share <= most), key=rank, default=None)
