"""Kernels that scan. A team of threads walks along the axis, and each takes a run of neighbours in each turn."""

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
RUN = 8  # elements along the axis for each thread, over which the exchange between threads is spread
LEAST_ACROSS = 8  # vectors side by side, so that each row of a block is a whole cache line


def scanned_axes(fusion: Fusion) -> tuple[int, ...]:
    return next((op.axes for op in fusion.ops if isinstance(op, Scan)), ())


@dataclass(frozen=True)
class ScanPlan(SchedulePlan):
    vector_width: int
    unroll: int  # vectors for each thread in each turn
    threads_per_scan: int  # threads that share a scan
    scans_per_block: int  # teams side by side
    is_row: bool  # a vector lies along the scan, and not across it
    shifted: bool = False
    prefetch: bool = False

    def schedule(self, fusion: Fusion) -> Scheduled:
        early = [t.op.out for t in full_size_transfers(fusion) if t.is_plain_load]
        s, reference = start(fusion, early)
        axes = scanned_axes(fusion)
        others = [axis for axis in range(len(reference.root)) if axis not in axes]
        if self.is_row:
            along, vector = cut_vectors(
                s, reference, [reference.root[axis] for axis in axes], self.vector_width, self.shifted
            )
            kept = [merged(reference, others)] if others else []
        else:
            along, kept = merged(reference, axes), [merged(reference, others)]
            kept[0], vector = reference.split(kept[0], self.vector_width)
        along, run = reference.split(along, self.unroll)
        iterations, threads = reference.split(along, self.threads_per_scan)
        if kept:
            kept = [*reference.split(kept[0], self.scans_per_block)]
            reference.bind({kept[0]: BLOCK_X, kept[1]: THREAD_Y if self.is_row else THREAD_X})
        reference.reorder(*kept, iterations, threads, run, vector)
        reference.bind({threads: THREAD_X if self.is_row else THREAD_Y})

        move_in_vectors(s, s.propagate(reference), [vector], run)
        for t in early:
            s[t].prefetch = self.prefetch
        s.inline_most()
        return Scheduled(s)


class ScanScheduler(Scheduler[ScanPlan]):
    """It takes scans along one set of axes, with elementwise work before and after them."""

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
        return lambda plan: streaming_time(
            analysis, device, plan.vector_width, plan == best, _latency(plan, analysis, device)
        )


def _latency(plan: ScanPlan, analysis: Analysis, device: Device) -> float:
    """Return the microseconds of the plan's iterations, one after another, if DRAM's bandwidth were no limit."""
    length = analysis.count(scanned_axes(analysis.fusion))
    threads = analysis.count(analysis.axes) / length * plan.threads_per_scan / (1 if plan.is_row else plan.vector_width)
    iterations = ceil_div(length, plan.threads_per_scan * plan.unroll * (plan.vector_width if plan.is_row else 1))
    return iterations * max(threads / (device.sms * device.threads_per_sm), 1) * LATENCY


def plan_scans(analysis: Analysis, device: Device) -> list[ScanPlan]:
    axes = scanned_axes(analysis.fusion)
    others = [axis for axis in analysis.axes if axis not in axes]
    is_row, length = analysis.fastest in axes or not others, analysis.count(axes)
    vectors = analysis.best_vectors(axes) if is_row and len(axes) == 1 else analysis.vectors(axes if is_row else others)
    vector_width = vectors.width
    largest = min(MAX_THREADS_PER_SCAN, device.threads_per_sm)
    if is_row:
        run, count, across = max(min(RUN, power_of_two(length)) // vector_width, 1), analysis.count(others), 1
        most = ceil_div(length, run * vector_width)
    else:
        vector_width = min(vector_width, VECTOR_BYTES // 4)  # each has a state of its own
        run, count = min(RUN, power_of_two(length)), ceil_div(analysis.count(others), vector_width)
        across, most = min(power_of_two(count), LEAST_ACROSS), ceil_div(length, run)
    filling = ceil_div(device.sms * device.threads_per_sm // 2, count)
    threads = min(power_of_two(most), power_of_two(max(filling, WARP * is_row)), largest // across)
    across = max(across, min(THREADS // threads, power_of_two(count)))
    if across * threads % WARP and others:
        across = WARP // threads
    plan = ScanPlan(vector_width, run, threads, across, is_row, vectors.shifted, prefetch=most > threads)
    return [plan, replace(plan, prefetch=False, unroll=1)]
