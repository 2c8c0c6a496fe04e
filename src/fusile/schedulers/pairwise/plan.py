"""`PairwisePlan`, and its schedule. The names are a matmul's: the result is M x N, and K is reduced."""

from dataclasses import dataclass

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import const
from fusile.ir.fusion import Fusion
from fusile.schedule.domain import IterDomain, Pad, transform
from fusile.schedule.stage import BLOCK_X, THREAD_X, THREAD_Y, UNROLL, VECTOR, Memory, Stage
from fusile.schedulers.analysis import Transfer, reductions, transfers
from fusile.schedulers.common.recompute import varies
from fusile.schedulers.common.steps import merged, move_run, start
from fusile.schedulers.scheduler import Scheduled, SchedulePlan

Axes = tuple[int, ...]


@dataclass(frozen=True)
class PairwisePlan(SchedulePlan):
    """Each thread accumulates a small tile of results in registers, from tiles of the operands in shared memory.

    If a second reduction covers N, as in `distances.argmin(1)`, a block loops over all the tiles along N, and the
    distances are never stored.
    """

    axes: tuple[Axes, Axes, Axes]  # These are M, N and K. Any other axis is a batch.
    threads: tuple[int, int]  # A block has this many threads along M, and along N.
    tile: tuple[int, int]  # A thread has this many adjacent results along M, and along N.
    step: int  # The tiles in shared memory are this long along K.
    blocks_per_sm: int = 1

    def schedule(self, fusion: Fusion) -> Scheduled:
        m, n, k = self.axes
        s, reference = start(fusion)
        operands = [t for t in transfers(fusion) if self._is_staged(t)]
        tiles = {t: s.cache_after(t.op.out, Memory.SHARED) for t in operands}
        reads = [s.cache_after(tile.op.out) for tile in tiles.values()]

        # Cut the space into the tiles of a block.
        batch = [axis for number, axis in enumerate(reference.root) if number not in m + n + k]
        m_tiles, rows = reference.split(merged(reference, m), self.threads[0] * self.tile[0])
        n_tiles, columns = reference.split(merged(reference, n), self.threads[1] * self.tile[1])
        steps, terms = reference.split(merged(reference, k), self.step)
        if any(op.axes == n for op in reductions(fusion)):
            outer = [reference.merge(*batch, m_tiles), n_tiles, steps]
        else:
            outer = [reference.merge(*batch, m_tiles, n_tiles), steps]
        reference.reorder(*outer, rows, columns, terms)
        reference.bind({outer[0]: BLOCK_X})

        # All threads copy each operand's tile to shared memory together.
        for operand, tile in tiles.items():
            side, axes = (rows, m) if varies(operand.op.domain, m) else (columns, n)
            for stage, ours in s.propagate(reference, [s[operand.op.out], tile]).items():
                if stage is not reference:
                    self._copy_tile(stage, ours[side], ours[terms], operand.is_along(axes[-1]), side.extent.hi)

        # For each term, a thread reads one vector of each tile, and updates all its results.
        down, own_rows = reference.split(rows, self.tile[0])
        across, own_columns = reference.split(columns, self.tile[1])
        reference.reorder(*outer, down, across, terms, own_rows, own_columns)
        reference.bind({down: THREAD_Y, across: THREAD_X})
        twins = s.propagate(reference)
        for stage in reads:
            move_run(stage, [twins[stage][own_rows], twins[stage][own_columns]])
        for transfer in transfers(s.fusion):
            if transfer.is_along(n[-1]) and (stage := s[transfer.op.out]) in twins:
                move_run(stage, [twins[stage][own_columns]])
        s.inline_most()
        return Scheduled(s, blocks_per_sm=self.blocks_per_sm)

    def _is_staged(self, transfer: Transfer) -> bool:
        """Return whether the transfer is a load that varies along K, and along just one of M and N."""
        along_m, along_n, along_k = (varies(transfer.op.domain, axes) for axes in self.axes)
        return transfer.is_plain_load and along_k and along_m != along_n

    def _copy_tile(self, stage: Stage, side: IterDomain, terms: IterDomain, is_k_slower: bool, length: int) -> None:
        """Spread a tile of `length` x `step` elements over the threads, in the order in which global memory has it."""
        threads, widest = self.threads[0] * self.threads[1], VECTOR_BYTES // stage.op.out.dtype.itemsize
        slow, fast = (terms, side) if is_k_slower else (side, terms)
        width = min(widest, length * self.step // threads, length if is_k_slower else self.step)
        vectors, vector = stage.split(fast, width)
        unroll, thread = stage.split(stage.merge(slow, vectors), threads)
        down, across = stage.split(thread, self.threads[1])
        stage.reorder(
            *(axis for axis in stage.loop if axis not in (down, across, unroll, vector)), down, across, unroll
        )
        stage.bind({down: THREAD_Y, across: THREAD_X, unroll: UNROLL, vector: VECTOR})
        if stage.memory is Memory.SHARED:
            # K is the slower axis, so a thread's values are adjacent. A vector of padding spreads K over the banks.
            (padded,) = transform(Pad(const(length + widest)), side).outputs
            stage.allocation = terms, padded
