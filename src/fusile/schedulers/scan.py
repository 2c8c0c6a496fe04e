"""The scheduler for scans, such as `cumsum`.

Several threads share each scan, and loop along its axis together. In each iteration, a thread scans a few neighbouring
elements alone, and then exchanges totals with the other threads.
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

THREADS = 128
MAX_THREADS_PER_SCAN = 512
RUN = 8  # A thread scans this many elements between two exchanges, which spreads their cost.
LEAST_ACROSS = 8  # In a scan down columns, this many vectors lie side by side, so that a block reads whole cache lines.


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
        along, unroll = reference.split(along, self.unroll)
        iterations, threads = reference.split(along, self.threads_per_scan)
        if kept:
            kept = [*reference.split(kept[0], self.scans_per_block)]
            reference.bind({kept[0]: BLOCK_X, kept[1]: THREAD_Y if self.is_row else THREAD_X})
        reference.reorder(*kept, iterations, threads, unroll, vector)
        reference.bind({threads: THREAD_X if self.is_row else THREAD_Y})

        move_in_vectors(s, s.propagate(reference), [vector], unroll)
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
    length = analysis.count(axes)
    run = min(RUN, power_of_two(length))
    if is_row:
        vectors = analysis.best_vectors(axes) if len(axes) == 1 else analysis.vectors(axes)
        vector_width = vectors.width
        unroll = max(run // vector_width, 1)
        scans, scans_per_block = analysis.count(others), 1
        useful_threads, least_threads = ceil_div(length, unroll * vector_width), WARP
    else:
        vectors = analysis.vectors(others)
        vector_width = min(vectors.width, VECTOR_BYTES // 4)  # Each element of a vector needs its own accumulator.
        unroll = run
        scans = ceil_div(analysis.count(others), vector_width)
        scans_per_block = min(power_of_two(scans), LEAST_ACROSS)
        useful_threads, least_threads = ceil_div(length, unroll), 1

    # Give each scan just enough threads to reach half of the GPU's occupancy.
    wanted = max(ceil_div(device.sms * device.threads_per_sm // 2, scans), least_threads)
    largest = min(MAX_THREADS_PER_SCAN, device.threads_per_sm) // scans_per_block
    threads = min(power_of_two(useful_threads), power_of_two(wanted), largest)
    scans_per_block = max(scans_per_block, min(THREADS // threads, power_of_two(scans)))
    if scans_per_block * threads % WARP and others:
        scans_per_block = WARP // threads
    prefetch = useful_threads > threads
    plan = ScanPlan(vector_width, unroll, threads, scans_per_block, is_row, vectors.shifted, prefetch)
    return [plan, replace(plan, prefetch=False, unroll=1)]
