"""`SkinnyMatmulPlan`, and the schedule of a matmul with few tokens.

The weights are the instruction's A operand, so N runs along the 16 rows of an mma tile, and M along its 8 columns. The
warps of a block, and the blocks of a cluster, split K, and add up their tiles at the end. The prologue, which computes
the operands, runs in registers before the instruction, and the epilogue after it.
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

MOST_TILES_FOR_EARLY_LOADS = 4  # With more, the epilogue's inputs would take too many registers in the main loop.


def sources(fusion: Fusion, wanted: Iterable[Tensor]) -> set[Tensor]:
    """Return these tensors and all that they are computed from, without looking past a matmul's sum."""
    found, sums = set(wanted), reductions(fusion)
    for op in reversed(fusion.ops):
        if op.out in found and op not in sums:
            found.update(op.inputs)
    return found


@dataclass(frozen=True)
class _Loops:
    """The loops of the reference that the operands, the sums and the epilogue each bind in their own way."""

    iterations: IterDomain
    unroll: IterDomain
    tiles: IterDomain  # It runs over a block's tiles along N.
    quad: IterDomain  # It runs over the eight quads of a warp, along N.
    lane: IterDomain  # It runs over the lanes that lie along K.
    half: IterDomain  # It runs over the upper and the lower half of a tile's rows.
    column: IterDomain | None  # It runs over a tile's columns, along M. There is none for a single token.
    # These run over a thread's adjacent terms along K, in the order that they have in memory.
    run: Sequence[IterDomain]
    terms: Sequence[IterDomain]  # These are the same loops, in the order in which they are multiplied.


@dataclass(frozen=True)
class SkinnyMatmulPlan(SchedulePlan):
    instruction: str  # This is "mma" or "dp4a".
    n_axes: tuple[int, ...]  # Only the weights have these axes.
    m_axes: tuple[int, ...]  # Only the tokens have these.
    n_tiles: int  # A block has this many tiles along N. A tile has 16 rows with mma, and one with dp4a.
    m_tiles: int  # A block has this many tiles along M. A tile has 8 columns with mma, and one with dp4a.
    warps: int  # This many warps of a block split K.
    vector_width: int  # A thread loads this many adjacent terms of each row of the weights.
    unroll: int = 1  # It loads this many such runs in each iteration.
    cluster: int = 1  # This many blocks split K.
    prefetch: int = 0  # At 1, the weights are loaded one iteration ahead. At 2, the tokens are too.
    blocks_per_sm: int = 1  # This many blocks must fit on an SM together.
    parts: ClassVar[int] = 1

    @property
    def tile(self) -> tuple[int, int, int]:
        """Return the rows and the columns of one instruction's tile, and how many lanes lie along K."""
        return (2 * QUADS, 2 * MMA.lanes, MMA.lanes) if self.instruction == MMA.name else (1, 1, WARP)

    def in_blocks_of(self, threads: int, cluster: int) -> "SkinnyMatmulPlan | None":
        return self if self.cluster in (1, cluster) and self.warps * WARP == threads else None

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Give each block some tiles of the result.

        An iteration issues all its loads, and then multiplies tile by tile.
        """
        s, reference = start(fusion, [t.op.out for t in transfers(fusion) if t.is_plain_load])
        unpacks = any(isinstance(op, Elementwise) and op.function.unpacks_nibble for op in fusion.ops)
        sums = [s[op.out] for op in reductions(s.fusion)]
        loops = self._cut(reference, unpacks)
        twins = s.propagate(reference)
        for stage in sums:
            self._tensorize(s, stage, twins[stage], loops)

        operands = [s[t] for stage in sums for t in stage.op.inputs]
        prologue = sources(s.fusion, (stage.op.out for stage in operands))
        for stage in s:
            if stage in sums:
                continue
            if stage.op.out in prologue:
                _bind(stage, twins[stage], {loops.lane: THREAD_X, loops.quad: THREAD_Y, loops.column: THREAD_Y})
            else:
                self._hold_results(stage, twins[stage], loops)

        # What does not vary along K is hoisted out of the main loop. The loads that need nothing more are vectorized.
        limits = {stage: depth for stage, depth in hoisted(twins, loops.iterations).items() if stage.op.out in prologue}
        for transfer in transfers(s.fusion):
            stage = s[transfer.op.out]
            if stage.op.out in prologue and stage not in limits and limits.keys() >= set(s.producers(stage)):
                move_run(stage, [twins[stage][axis] for axis in loops.run])
                stage.bind({twins[stage][loops.unroll]: UNROLL})
                is_weight = transfer.spans(self.n_axes[-1:])
                stage.prefetch = self.prefetch >= (1 if is_weight else 2)
        for stage in self._early_epilogue_loads(s, prologue):
            limits[stage], stage.is_urgent = 1, True
        s.inline_most({stage: stage.loop.index(twins[stage][loops.tiles]) + 1 for stage in operands} | limits)
        return Scheduled(s, blocks_per_sm=self.blocks_per_sm)

    def _early_epilogue_loads(self, s: Schedule, prologue: set[Tensor]) -> list[Stage]:
        """Return the loads to issue before the main loop. After it, each would wait for the store before it.

        A load with only some of the axes of N or of M gets its positions from its consumer's loops, and stays there.
        """
        if self.n_tiles * self.m_tiles > MOST_TILES_FOR_EARLY_LOADS:
            return []
        loads = (t for t in transfers(s.fusion) if t.is_plain_load and t.op.out not in prologue)
        sides = self.n_axes, self.m_axes
        return [s[t.op.out] for t in loads if all(len({t.spans([axis]) for axis in side}) <= 1 for side in sides)]

    def _cut(self, reference: Stage, unpacks: bool) -> _Loops:
        """Tile the reference along N, M and K."""
        assert isinstance(reference.op, Reduce)
        summed = reference.op.axes
        height, width, lanes = self.tile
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
        # Neighbouring blocks may then read the same weights, and find them in the L2 cache.
        blocks = reference.merge(blocks, *others)
        inner = [*across, half]
        if column:
            inner.append(column)
        reference.reorder(blocks, cluster, warps, iterations, unroll, tiles, quad, lane, *inner, *terms)
        reference.bind({blocks: BLOCK_X, cluster: CLUSTER, warps: THREAD_Z})
        return _Loops(iterations, unroll, tiles, quad, lane, half, column, run, terms)

    def _hold_results(self, stage: Stage, ours: Twins, loops: _Loops) -> list[IterDomain]:
        """Give a stage the layout of the instruction's accumulators, and return the loop over a lane's two columns."""
        _bind(stage, ours, {loops.quad: THREAD_Y})
        if self.instruction != MMA.name or loops.column is None:
            return []
        lane, pair = stage.split(ours[loops.column], 2)
        if lane.extent is not ONE:
            stage.bind({lane: THREAD_X})
        return [pair]

    def _tensorize(self, s: Schedule, stage: Stage, ours: Twins, loops: _Loops) -> None:
        instruction = INSTRUCTIONS[self.instruction]
        pair = matmul_operands(stage.op, s.fusion.producers, converted=True)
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
    """Return the loops of a run of 4-bit codes in the order of memory, and in the order that decodes fastest.

    One shift and mask turns two codes that lie half a word apart into a pair of 16-bit values. A sum does not depend on
    the order of its terms, so both operands are multiplied in that interleaved order.
    """
    if len(run) < 2 or run[-1].extent.value != 2 or not divides(WORD_BYTES, run[-2].extent):
        return run, run
    words, in_word = reference.split(run[-2], WORD_BYTES)
    halves, in_half = reference.split(in_word, 2)
    return [*run[:-2], words, halves, in_half, run[-1]], [*run[:-2], words, in_half, run[-1], halves]


def _bind(stage: Stage, ours: Twins, places: Mapping[IterDomain | None, Parallel]) -> None:
    """Bind only the axes that the stage really has, since an operand lacks either M or N."""
    stage.bind({ours[axis]: how for axis, how in places.items() if axis and ours[axis].extent is not ONE})
