"""The scheduler for scans, such as `cumsum`.

Several threads share each scan, and loop along its axis together. In each step, a thread scans a *run* of neighbouring
elements alone, and then exchanges totals with the other threads. Along a row, a run is one vector, so that neighbouring
threads store neighbouring vectors, and an iteration loads the vectors of several steps at once. Down columns, the
vectors lie across the scan, and a run is all the rows that a thread loads at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Scan
from fusile.schedule.stage import BLOCK_X, THREAD_X, THREAD_Y
from fusile.schedulers.analysis import Analysis, full_size_transfers
from fusile.schedulers.common.cost_model import LATENCY, streaming_time
from fusile.schedulers.common.steps import cut_vectors, merged, move_in_vectors, power_of_two, start
from fusile.schedulers.scheduler import MIXED_KINDS, NO_COMMON_GRID, Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

# With these, an H100 scans the rows of [8192, 4096] and the middle axis of [8, 256, 8192] as fast as it copies them.
THREADS = 128
MAX_THREADS_PER_SCAN = 512
ROW_THREADS = 128  # A row gets this many threads if it has work for them, even where fewer would fill the GPU.
LEAST_OCCUPANCY = 4  # A scan is shared among more threads until the GPU has one in this many of those it could hold.
# In one iteration, a thread loads at most this many vectors along a row or down a column, and this many bytes.
ROW_UNROLL, COLUMN_UNROLL, LOADED_BYTES = 4, 8, 128
LEAST_RUN = 4  # Along a row, a thread scans at least this many elements for each exchange, if they are adjacent.
LEAST_ACROSS = 8  # This many vectors lie side by side, so that a warp reads whole cache lines.


def scanned_axes(fusion: Fusion) -> tuple[int, ...]:
    return next((op.axes for op in fusion.ops if isinstance(op, Scan)), ())


@dataclass(frozen=True)
class ScanPlan(SchedulePlan):
    vector_width: int
    unroll: int  # Each thread takes this many vectors in each iteration.
    threads_per_scan: int
    scans_per_block: int  # Down columns, this counts vectors of scans.
    is_row: bool  # The vectors lie along the scan. Otherwise they lie across it, and each element has its own scan.
    shifted: bool = False
    prefetch: bool = False  # The loads of the next iteration are issued before this one is computed.

    def schedule(self, fusion: Fusion) -> Scheduled:
        early = [t.op.out for t in full_size_transfers(fusion) if t.is_plain_load]
        s, reference = start(fusion, early)
        axes = scanned_axes(fusion)
        others = [axis for axis in range(len(reference.root)) if axis not in axes]
        if self.is_row:
            row = [reference.root[axis] for axis in axes]
            along, vector = cut_vectors(s, reference, row, self.vector_width, self.shifted)
            kept = [merged(reference, others)] if others else []
        else:
            along, kept = merged(reference, axes), [merged(reference, others)]
            kept[0], vector = reference.split(kept[0], self.vector_width)
        is_reverse = any(isinstance(op, Scan) and op.reverse for op in fusion.ops)
        if is_reverse:
            along = reference.flip(along)
        if self.is_row:
            along, threads = reference.split(along, self.threads_per_scan)
            iterations, unroll = reference.split(along, self.unroll)
            steps = iterations, unroll, threads
        else:
            along, unroll = reference.split(along, self.unroll)
            iterations, threads = reference.split(along, self.threads_per_scan)
            steps = iterations, threads, unroll
        if kept:
            kept = [*reference.split(kept[0], self.scans_per_block)]
            reference.bind({kept[0]: BLOCK_X, kept[1]: THREAD_Y if self.is_row else THREAD_X})
        reference.reorder(*kept, *steps, vector)
        reference.bind({threads: THREAD_X if self.is_row else THREAD_Y})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, [vector], unroll)
        if is_reverse and self.is_row:
            # Loads and stores need each vector in memory order, so only the scans walk through it backward.
            for stage in s:
                if isinstance(stage.op, Scan):
                    stage.flip(twins[stage][vector])
        for t in early:
            s[t].prefetch = self.prefetch
        s.inline_most()
        return Scheduled(s)


class ScanScheduler(Scheduler[ScanPlan]):
    """Takes scans along one set of axes, with elementwise work before and after them."""

    plan_type = ScanPlan

    def claims(self, outline: Outline) -> bool:
        return bool(outline.scans)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        if not outline.fits_one_grid:
            return NO_COMMON_GRID
        if outline.kinds or len(outline.scans) > 1 or any(member.scatters for member in outline.space.members):
            return MIXED_KINDS
        return None

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[ScanPlan]:
        if not scanned_axes(analysis.fusion):
            return []
        fast, frugal = plan_scans(analysis, device)
        return [frugal] if pressure else [fast, frugal]

    def timer(self, analysis: Analysis, device: Device) -> Callable[[ScanPlan], float]:
        best = plan_scans(analysis, device)[0]

        def microseconds(plan: ScanPlan) -> float:
            return streaming_time(analysis, device, plan.vector_width, plan == best, _latency(plan, analysis, device))

        return microseconds


def _latency(plan: ScanPlan, analysis: Analysis, device: Device) -> float:
    """Return the microseconds of the plan's iterations, one after another, if DRAM's bandwidth were no limit."""
    length = analysis.count(scanned_axes(analysis.fusion))
    threads = analysis.count(analysis.axes) / length * plan.threads_per_scan / (1 if plan.is_row else plan.vector_width)
    iterations = ceil_div(length, plan.threads_per_scan * plan.unroll * (plan.vector_width if plan.is_row else 1))
    return iterations * max(threads / (device.sms * device.threads_per_sm), 1) * LATENCY


def plan_scans(analysis: Analysis, device: Device) -> list[ScanPlan]:
    """Return the fastest plan, and one that needs fewer registers."""
    axes = scanned_axes(analysis.fusion)
    others = [axis for axis in analysis.axes if axis not in axes]
    is_row = analysis.fastest in axes or not others
    plan = _along_rows(analysis, device, axes, others) if is_row else _down_columns(analysis, device, axes, others)
    return [plan, replace(plan, prefetch=False, unroll=1)]


def _along_rows(analysis: Analysis, device: Device, axes: Sequence[int], others: Sequence[int]) -> ScanPlan:
    vectors = analysis.best_vectors(axes) if len(axes) == 1 else analysis.vectors(axes)
    # A thread that stored more than one instruction's bytes would fill only half of each sector at a time.
    widest_store = max((t.itemsize for t in analysis.full_size if not t.is_load), default=1)
    vector_width = min(vectors.width, max(VECTOR_BYTES // widest_store, LEAST_RUN))
    count, scans = ceil_div(vectors.count * vectors.width, vector_width), analysis.count(others)
    unroll = _unroll(analysis, vector_width, ROW_UNROLL)

    least = min(power_of_two(count), LEAST_ACROSS)
    wanted = max(power_of_two(_threads_to_fill(device, scans)), ROW_THREADS)
    threads = min(
        max(power_of_two(ceil_div(count, unroll)), least), wanted, MAX_THREADS_PER_SCAN, device.threads_per_sm
    )
    unroll = min(unroll, ceil_div(count, threads))
    scans_per_block = max(min(THREADS // threads, power_of_two(scans)), ceil_div(WARP, threads)) if others else 1
    return ScanPlan(vector_width, unroll, threads, scans_per_block, True, vectors.shifted, count > threads * unroll)


def _down_columns(analysis: Analysis, device: Device, axes: Sequence[int], others: Sequence[int]) -> ScanPlan:
    length = analysis.count(axes)
    vector_width = min(analysis.vectors(others).width, VECTOR_BYTES // 4)  # Each element has its own accumulator.
    unroll = _unroll(analysis, vector_width, min(COLUMN_UNROLL, power_of_two(length)))
    scans = ceil_div(analysis.count(others), vector_width)
    scans_per_block = min(power_of_two(scans), LEAST_ACROSS)

    useful = ceil_div(length, unroll)
    largest = min(MAX_THREADS_PER_SCAN, device.threads_per_sm) // scans_per_block
    threads = min(power_of_two(useful), power_of_two(_threads_to_fill(device, scans)), largest)
    scans_per_block = max(scans_per_block, min(THREADS // threads, power_of_two(scans)), ceil_div(WARP, threads))
    return ScanPlan(vector_width, unroll, threads, scans_per_block, False, False, useful > threads)


def _unroll(analysis: Analysis, vector_width: int, most: int) -> int:
    """Return how many vectors a thread can load at once, which is a power of two up to `most`."""
    loaded = max(sum(t.itemsize for t in analysis.full_size if t.is_load), 1) * vector_width
    return min(most, power_of_two(LOADED_BYTES // loaded + 1) // 2 or 1)


def _threads_to_fill(device: Device, scans: int) -> int:
    """Return how many threads each scan needs to keep DRAM busy. They have many loads in flight, so few are enough."""
    return ceil_div(device.sms * device.threads_per_sm // LEAST_OCCUPANCY, scans)
