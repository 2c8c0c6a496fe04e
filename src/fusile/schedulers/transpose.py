"""The scheduler for elementwise kernels that transpose, such as `x + y.T`.

The full-size transfers disagree on the fastest axis, so no one order of threads coalesces them all. The *crossed* ones,
here the load of `y`, pass through a tile in shared memory, which is written along one axis and read along the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.ir.device import Device
from fusile.ir.expr import const
from fusile.ir.fusion import Fusion
from fusile.schedule.domain import Pad, transform
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import BLOCK_X, THREAD_X, VECTOR, Memory, Stage
from fusile.schedulers.analysis import Analysis, Transfer, full_size_transfers, reductions
from fusile.schedulers.common.cost_model import streaming_time
from fusile.schedulers.common.steps import merged, move_in_vectors, power_of_two, start
from fusile.schedulers.elementwise import ElementwiseScheduler
from fusile.schedulers.scheduler import Plan, Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

BANK_BYTES = 4
# These are the elements of a tile and the threads of a block, with the best choice first.
TILES = (4096, 256), (4096, 128), (8192, 256), (2048, 128), (2048, 256), (1024, 128)


@dataclass(frozen=True)
class TransposePlan(SchedulePlan):
    """Each block moves one tile.

    In every pair, the first item is for the crossed transfers, and the second for the rest.
    """

    axes: tuple[tuple[int, ...], tuple[int, ...]]  # These axes are contiguous for each kind of transfer.
    tile: tuple[int, int]
    vector_widths: tuple[int, int]
    threads: int

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Let the crossed transfers walk the tile one way, and everything else walk it the other way."""
        crossed = _crossed(full_size_transfers(fusion), self.axes[0][-1])
        early = [t.op.out for t in full_size_transfers(fusion) if t.is_plain_load]
        s, whole = start(fusion, early)
        across: list[Stage] = []
        tiles: list[Stage] = []
        for transfer in crossed:
            if transfer.is_load:
                tiles.append(s.cache_after(transfer.op.out, Memory.SHARED))
                s.cache_after(tiles[-1].op.out)
                across += s[transfer.op.out], tiles[-1]
            else:
                tiles.append(s.cache_before(transfer.memory, Memory.SHARED))
                across += s.cache_before(transfer.memory), s[transfer.memory]
        along = [stage for stage in s if stage not in across]
        self._walk(s, across[0], across, tiles, fast=0)
        self._walk(s, next(stage for stage in along if stage.op.domain == whole.op.domain), along, tiles, fast=1)
        s.inline_most({s[t]: 1 for t in early if s[t] in along})
        return Scheduled(s)

    def _walk(self, s: Schedule, reference: Stage, stages: list[Stage], tiles: list[Stage], fast: int) -> None:
        """Schedule `stages` so that neighbouring threads take neighbouring vectors along the tile's side `fast`."""
        rest = [axis for k, axis in enumerate(reference.root) if k not in self.axes[0] + self.axes[1]]
        cuts = [reference.split(merged(reference, run), size) for run, size in zip(self.axes, self.tile, strict=True)]
        blocks, sides = reference.merge(*rest, *(outer for outer, _ in cuts)), [side for _, side in cuts]
        vectors, vector = reference.split(sides[fast], self.vector_widths[fast])
        unroll, threads = reference.split(reference.merge(sides[1 - fast], vectors), self.threads)
        reference.reorder(blocks, threads, unroll, vector)
        reference.bind({blocks: BLOCK_X, threads: THREAD_X})

        twins = s.propagate(reference, stages)
        move_in_vectors(s, twins, [vector], unroll)
        for stage in (stage for stage in tiles if stage in twins):
            # Padding each row by one word spreads a column over the banks, which avoids bank conflicts.
            ours, room = twins[stage], max(BANK_BYTES // stage.op.out.dtype.itemsize, 1)
            (row,) = transform(Pad(const(self.tile[fast] + room)), ours[sides[fast]]).outputs
            stage.allocation = ours[sides[1 - fast]], row
            stage.bind({ours[vector]: VECTOR})


class TransposeScheduler(Scheduler[Any]):
    """Offers a faster way to run some elementwise segments, and leaves the segmenter's questions to that family."""

    plan_type = TransposePlan

    def claims(self, outline: Outline) -> bool:
        return False

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        return ElementwiseScheduler().reject_reason(outline, device)

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[Plan]:
        """Return the tiled plans, and then the elementwise ones in case no tile fits in shared memory."""
        tiled = [] if reductions(analysis.fusion) else plan_transposes(analysis, device)
        if not tiled:
            return []
        return [*tiled, *ElementwiseScheduler().plans(analysis, device, pressure)]

    def timer(self, analysis: Analysis, device: Device) -> Callable[[TransposePlan], float]:
        best = next(iter(plan_transposes(analysis, device)), None)
        return lambda plan: streaming_time(analysis, device, min(plan.vector_widths), plan == best)


def _crossed(transfers: list[Transfer], axis: int) -> list[Transfer]:
    return [t for t in transfers if t.is_along(axis) and t.is_plain]


def plan_transposes(analysis: Analysis, device: Device) -> list[TransposePlan]:
    if not analysis.crossing:
        return []
    across, along = analysis.crossing
    crossed = _crossed(analysis.full_size, across[-1])
    if not crossed:
        return []
    others = [t for t in analysis.transfers if t not in crossed]
    vector_widths = analysis.vectors(across, among=crossed).width, analysis.vectors(along, among=others).width
    tallest, widest = (power_of_two(analysis.count(run)) for run in analysis.crossing)
    plans = []
    for area, threads in TILES:
        height = min(tallest, max(64, area // widest), area // 32)
        if area <= threads * 8 * min(vector_widths) or (area, threads) == TILES[-1]:
            tile = height, min(area // height, widest)
            vectors = tile[0] * tile[1] // max(vector_widths)
            busy = min(threads, device.threads_per_sm, vectors)  # No thread may lie past the tile's end.
            plans.append(TransposePlan(analysis.crossing, tile, vector_widths, busy))
    return list(dict.fromkeys(plans))
