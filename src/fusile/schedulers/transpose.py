"""The scheduler for kernels that transpose, such as `x + y.T`.

The full-size transfers disagree on the fastest axis, so no one order of threads coalesces them all. The *crossed* ones,
here the load of `y`, pass through a tile in shared memory, which is written along one axis and read along the other.

The kernel may also reduce whole tiles, as when `x.T.contiguous()` is stored beside `x.abs().max()`. A reduction along
just one side of the tiles is the column scheduler's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.ir.device import Device
from fusile.ir.expr import ceil_div, const
from fusile.ir.fusion import Fusion
from fusile.schedule.domain import IterDomain, Pad, transform
from fusile.schedule.primitives import Schedule
from fusile.schedule.propagation import Twins
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, THREAD_X, VECTOR, Memory, Stage
from fusile.schedulers.analysis import Analysis, Transfer, block_axes, full_size_transfers, kinds
from fusile.schedulers.common.cost_model import streaming_time
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import passes
from fusile.schedulers.common.steps import merged, move_in_vectors, power_of_two, start
from fusile.schedulers.elementwise import ElementwiseScheduler
from fusile.schedulers.row.scheduler import RowScheduler
from fusile.schedulers.scheduler import Plan, Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

BANK_BYTES = 4
MOST_PADDING = 1.25  # A tile is put last if it covers this many times the area that another would.
REDUCING_BLOCKS = 48  # A kernel that reduces has about this many blocks for each SM, which is several waves.
# These are the elements of a tile and the threads of a block, with the best choice first.
TILES = (4096, 256), (4096, 128), (8192, 256), (2048, 128), (2048, 256), (1024, 128)


@dataclass(frozen=True)
class TransposePlan(SchedulePlan):
    """Each block moves one tile, or if the kernel reduces, loops over its share of the tiles of one result.

    In every pair, the first item is for the crossed transfers, and the second for the rest.
    """

    axes: tuple[tuple[int, ...], tuple[int, ...]]  # These axes are contiguous for each kind of transfer.
    tile: tuple[int, int]
    vector_widths: tuple[int, int]
    threads: int
    parts: int = 1  # This many blocks leave partial results of a reduction.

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
        _, _, twins = self._walk(s, across[0], across, tiles, fast=0)
        reference = next(stage for stage in along if stage.op.domain == whole.op.domain)
        outer, vector, along_twins = self._walk(s, reference, along, tiles, fast=1)
        scheduled = finish_later(s, twins | along_twins, outer[-2], vector) if self.parts > 1 else Scheduled(s)
        s.inline_most({s[t]: len(outer) for t in early if t in s.stages and s[t] in along})
        return scheduled

    def _walk(
        self, s: Schedule, reference: Stage, stages: list[Stage], tiles: list[Stage], fast: int
    ) -> tuple[list[IterDomain], IterDomain, dict[Stage, Twins]]:
        """Schedule `stages` so that neighbouring threads take neighbouring vectors along the tile's side `fast`.

        Return the reference's loops outside a tile, its loop over a vector, and their twins in the other stages.
        """
        cuts = [reference.split(merged(reference, run), size) for run, size in zip(self.axes, self.tile, strict=True)]
        outer = self._spread(s, reference, [which for which, _ in cuts])
        sides = [side for _, side in cuts]
        vectors, vector = reference.split(sides[fast], self.vector_widths[fast])
        unroll, threads = reference.split(reference.merge(sides[1 - fast], vectors), self.threads)
        reference.reorder(*outer, threads, unroll, vector)
        reference.bind({threads: THREAD_X})

        twins = s.propagate(reference, stages)
        move_in_vectors(s, twins, [vector], unroll)
        for stage in (stage for stage in tiles if stage in twins):
            # Padding each row by one word spreads a column over the banks, which avoids bank conflicts.
            ours, room = twins[stage], max(BANK_BYTES // stage.op.out.dtype.itemsize, 1)
            (row,) = transform(Pad(const(self.tile[fast] + room)), ours[sides[fast]]).outputs
            stage.allocation = ours[sides[1 - fast]], row
            stage.bind({ours[vector]: VECTOR})
        return outer, vector, twins

    def _spread(self, s: Schedule, reference: Stage, tiles: list[IterDomain]) -> list[IterDomain]:
        """Divide the tiles among the blocks, and return the loops outside a tile."""
        rest = [k for k in range(len(reference.root)) if k not in self.axes[0] + self.axes[1]]
        if not kinds(s.fusion):
            blocks = reference.merge(*(reference.root[k] for k in rest), *tiles)
            reference.bind({blocks: BLOCK_X})
            return [blocks]
        (reduced,) = kinds(s.fusion)
        kept = [k for k in rest if k not in reduced]
        results = [merged(reference, kept)] if kept else []
        tiles_of_a_result = reference.merge(*(reference.root[k] for k in rest if k in reduced), *tiles)
        iterations, parts = reference.split(tiles_of_a_result, self.parts)
        reference.bind(dict.fromkeys(results, BLOCK_X) | {parts: BLOCK_Y})
        return [*results, parts, iterations]


class TransposeScheduler(Scheduler[Any]):
    """Offers a faster way to run some segments of other families, and leaves the segmenter's questions to those."""

    plan_type = TransposePlan

    def claims(self, outline: Outline) -> bool:
        return False

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        return ElementwiseScheduler().reject_reason(outline, device)

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[Plan]:
        """Return the tiled plans, and then the other family's in case no tile fits in shared memory."""
        if not (tiled := plan_transposes(analysis, device)):
            return []
        untiled = RowScheduler() if kinds(analysis.fusion) else ElementwiseScheduler()
        return [*tiled, *untiled.plans(analysis, device, pressure)]

    def timer(self, analysis: Analysis, device: Device) -> Callable[[TransposePlan], float]:
        best = next(iter(plan_transposes(analysis, device)), None)
        return lambda plan: streaming_time(analysis, device, min(plan.vector_widths), plan == best)


def _crossed(transfers: list[Transfer], axis: int) -> list[Transfer]:
    return [t for t in transfers if t.is_along(axis) and t.is_plain]


def _reduces_whole_tiles(analysis: Analysis, tiled: tuple[int, ...]) -> bool:
    """Return whether all the reductions cover the same axes, among them the `tiled` ones, and need one pass."""
    fusion = analysis.fusion
    first, *others = kinds(fusion)
    if others or block_axes(fusion) or analysis.has_fixed_order or analysis.is_finish:
        return False
    return set(tiled) <= set(first) and passes(fusion, first) == 1


def _parts(analysis: Analysis, device: Device, tile: tuple[int, int]) -> int:
    """Return among how many blocks the tiles of each result are divided."""
    if not kinds(analysis.fusion):
        return 1
    reduced = analysis.count(kinds(analysis.fusion)[0])
    results = analysis.count(analysis.axes) // reduced
    tiles = ceil_div(reduced, math.prod(tile))
    return power_of_two(min(tiles, REDUCING_BLOCKS * device.sms // results))


def plan_transposes(analysis: Analysis, device: Device) -> list[TransposePlan]:
    if not analysis.crossing:
        return []
    across, along = analysis.crossing
    crossed = _crossed(analysis.full_size, across[-1])
    if not crossed or (kinds(analysis.fusion) and not _reduces_whole_tiles(analysis, across + along)):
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
            plans.append(TransposePlan(analysis.crossing, tile, vector_widths, busy, _parts(analysis, device, tile)))
    # The threads past a ragged edge still compute, so tiles that reach much further than the others come last.
    padded = {plan: _padded_area(analysis, plan) for plan in plans}
    return sorted(padded, key=lambda plan: padded[plan] > MOST_PADDING * min(padded.values()))


def _padded_area(analysis: Analysis, plan: TransposePlan) -> int:
    sides = zip(map(analysis.count, plan.axes), plan.tile, strict=True)
    return math.prod(ceil_div(length, side) * side for length, side in sides)
