"""Kernels for matrix products with few columns, which stream their large factor once.

The warps of a block take turns along the sum, and add up their tiles at the end. Whatever computes the factors runs
before the instruction, and whatever uses the sums runs after it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fusile.ir.device import WARP
from fusile.ir.expr import ONE, divides
from fusile.ir.fusion import Fusion
from fusile.ir.mma import INSTRUCTIONS, MMA, QUADS, WORD_BYTES, matmul_operands
from fusile.ir.ops import Elementwise, Reduce, Tensor
from fusile.schedule.domain import IterDomain
from fusile.schedule.primitives import Schedule
from fusile.schedule.propagation import Twins
from fusile.schedule.stage import BLOCK_X, CLUSTER, THREAD_X, THREAD_Y, THREAD_Z, UNROLL, Parallel, Stage
from fusile.schedulers.analysis import reductions, transfers
from fusile.schedulers.common.steps import cut_runs, hoisted, merged, move_run, start
from fusile.schedulers.scheduler import Scheduled, SchedulePlan


def sources(fusion: Fusion, wanted: Iterable[Tensor]) -> set[Tensor]:
    """These tensors and all that they are computed from, back to the latest sums."""
    found, sums = set(wanted), reductions(fusion)
    for op in reversed(fusion.ops):
        found.update(op.inputs if op.out in found and op not in sums else ())
    return found


@dataclass(frozen=True)
class _Loops:
    """Those of the reference that the factors and the results treat each in their own way."""

    iterations: IterDomain
    unroll: IterDomain
    tiles: IterDomain
    quad: IterDomain
    lane: IterDomain  # along the sum
    half: IterDomain  # of the rows of a tile
    column: IterDomain | None  # of a tile
    run: Sequence[IterDomain]  # as in memory
    terms: Sequence[IterDomain]  # the same loops, as they are computed


@dataclass(frozen=True)
class SkinnyMatmulPlan(SchedulePlan):
    instruction: str
    n_axes: tuple[int, ...]  # the axes that only the large factor has
    m_axes: tuple[int, ...]  # and those that only the small one has
    n_tiles: int  # for each block: of 16 rows with mma, and of one row with dp4a
    m_tiles: int  # the same for columns, of which mma takes 8
    warps: int
    vector_width: int  # adjacent terms of the sum that a thread loads of each row
    unroll: int = 1  # such runs in each turn
    cluster: int = 1  # blocks that share each sum
    prefetch: int = 0  # the factors that are loaded one turn ahead: none, the large one, or both
    blocks_per_sm: int = 1  # blocks that must fit on an SM
    parts: ClassVar[int] = 1

    @property
    def tile(self) -> tuple[int, int, int]:
        """For one instruction of a warp: its rows, its columns, and the lanes along the sum."""
        return (2 * QUADS, 2 * MMA.lanes, MMA.lanes) if self.instruction == MMA.name else (1, 1, WARP)

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Give each block some tiles of the result. A turn loads all its runs, and then takes one tile at a time."""
        s, reference = start(fusion, [t.op.out for t in transfers(fusion) if t.is_plain_load])
        unpacks = any(isinstance(op, Elementwise) and op.function.name.startswith("e2m1_in") for op in fusion.ops)
        sums, loops = [s[op.out] for op in reductions(s.fusion)], self._cut(reference, unpacks)
        twins = s.propagate(reference)
        for stage in sums:
            self._tensorize(s, stage, twins[stage], loops)

        pairs = [s[t] for stage in sums for t in stage.op.inputs]
        before = sources(s.fusion, (stage.op.out for stage in pairs))
        for stage in (stage for stage in s if stage not in sums):
            if stage.op.out in before:
                _bind(stage, twins[stage], {loops.lane: THREAD_X, loops.quad: THREAD_Y, loops.column: THREAD_Y})
            else:
                self._hold_results(stage, twins[stage], loops)

        limits = {stage: depth for stage, depth in hoisted(twins, loops.iterations).items() if stage.op.out in before}
        for transfer in transfers(s.fusion):
            stage = s[transfer.op.out]
            if stage.op.out in before and stage not in limits and limits.keys() >= set(s.producers(stage)):
                move_run(stage, [twins[stage][axis] for axis in loops.run])
                stage.bind({twins[stage][loops.unroll]: UNROLL})
                is_large = transfer.spans(self.n_axes[-1:])
                stage.prefetch = self.prefetch >= (1 if is_large else 2)
        s.inline_most({stage: stage.loop.index(twins[stage][loops.tiles]) + 1 for stage in pairs} | limits)
        return Scheduled(s, blocks_per_sm=self.blocks_per_sm)

    def _cut(self, reference: Stage, unpacks: bool) -> _Loops:
        assert isinstance(reference.op, Reduce)
        summed, (height, width, lanes) = reference.op.axes, self.tile
        others = [a for k, a in enumerate(reference.root) if k not in (*summed, *self.n_axes, *self.m_axes)]
        blocks, rows = reference.split(merged(reference, self.n_axes), height)
        blocks, tiles = reference.split(blocks, self.n_tiles)
        half, quad = reference.split(rows, min(height, QUADS))
        column, across = None, []
        if self.m_axes:
            rest, column = reference.split(merged(reference, self.m_axes), width)
            rest, *across = reference.split(rest, self.m_tiles)
            others.append(rest)
        runs, run = cut_runs(reference, [reference.root[k] for k in summed], self.vector_width)
        run, terms = _interleaved(reference, run) if unpacks else (run, run)
        iterations, lane = reference.split(runs, lanes)
        iterations, unroll = reference.split(iterations, self.unroll)
        iterations, warps = reference.split(iterations, self.warps)
        iterations, cluster = reference.split(iterations, self.cluster)
        blocks = reference.merge(blocks, *others)  # neighbours may read the same rows, and find them in the cache
        inner = *across, half, *([column] if column else [])
        reference.reorder(blocks, cluster, warps, iterations, unroll, tiles, quad, lane, *inner, *terms)
        reference.bind({blocks: BLOCK_X, cluster: CLUSTER, warps: THREAD_Z})
        return _Loops(iterations, unroll, tiles, quad, lane, half, column, run, terms)

    def _hold_results(self, stage: Stage, ours: Twins, loops: _Loops) -> list[IterDomain]:
        """Lay a stage across the lanes as the instruction leaves its sums. Returns the loop of a lane's columns."""
        _bind(stage, ours, {loops.quad: THREAD_Y})
        if self.instruction != MMA.name or loops.column is None:
            return []
        lane, pair = stage.split(ours[loops.column], 2)
        stage.bind({lane: THREAD_X} if lane.extent is not ONE else {})
        return [pair]

    def _tensorize(self, s: Schedule, stage: Stage, ours: Twins, loops: _Loops) -> None:
        instruction, pair = (
            INSTRUCTIONS[self.instruction],
            matmul_operands(stage.op, s.fusion.producers, converted=True),
        )
        assert pair is not None
        columns = self._hold_results(stage, ours, loops)
        _, terms = stage.split(stage.merge(*(ours[axis] for axis in loops.terms)), instruction.terms(pair[0].dtype))
        if instruction is MMA:
            fragment = [ours[loops.half], *columns, ours[loops.lane], terms]
        else:
            fragment = [terms]
            stage.bind({ours[loops.lane]: THREAD_X})
        stage.reorder(*(axis for axis in stage.loop if axis not in fragment), *fragment)
        s.tensorize(stage, fragment, instruction)


def _interleaved(reference: Stage, run: list[IterDomain]) -> tuple[list[IterDomain], list[IterDomain]]:
    """A run's loops as in memory, and in an order that pairs FP4 codes half a word apart, which decode the quickest."""
    if len(run) < 2 or run[-1].extent.value != 2 or not divides(WORD_BYTES, run[-2].extent):
        return run, run
    words, in_word = reference.split(run[-2], WORD_BYTES)
    halves, in_half = reference.split(in_word, 2)
    return [*run[:-2], words, halves, in_half, run[-1]], [*run[:-2], words, in_half, run[-1], halves]


def _bind(stage: Stage, ours: Twins, places: Mapping[IterDomain | None, Parallel]) -> None:
    """Only the axes that the stage really has: a factor lacks either the rows or the columns."""
    stage.bind({ours[axis]: how for axis, how in places.items() if axis and ours[axis].extent is not ONE})
