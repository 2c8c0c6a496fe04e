"""Kernels that reduce along axes other than the fastest. They may normalize the columns, and reduce rows too."""

from dataclasses import dataclass

from fusile.ir.expr import ONE
from fusile.ir.fusion import Fusion
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, SERIAL, THREAD_X, THREAD_Y, VECTOR
from fusile.schedulers.analysis import kinds, streams
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute
from fusile.schedulers.common.steps import hoisted, merged, move_in_vectors, start
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import Scheduled, SchedulePlan


@dataclass(frozen=True)
class ColumnPlan(SchedulePlan):
    lanes: int
    across: int  # threads side by side, on neighbouring vectors
    down: int  # threads of a block that share a column
    batch: int  # rows that a thread loads at a time
    cluster: int = 1  # blocks that share a column through shared memory
    parts: int = 1  # blocks that leave partial results of a column
    held: bool = False  # one batch is the whole column, and stays in registers
    # Streams disagree: some are fastest along the first of these axes, and some along the second, a reduced one.
    # A batch is then adjacent rows, and so a vector of the latter.
    crossed: tuple[int, int] | None = None
    resident: int = 1  # blocks that must fit on an SM

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Each thread takes one vector of columns, and holds some of its rows or walks down them."""
        axes, *row = kinds(fusion)
        if self.held:
            fusion = in_two_passes(fusion, axes)
        early = frozenset(t.op.out for t in streams(fusion) if t.is_plain_load and self.held)
        held = cheapest_to_hold(fusion, axes) | early if self.held else early
        s, reference = start(recompute(fusion, axes, held), early)

        kept, reduced = in_order(len(reference.root), axes, self.crossed)
        vectors, lanes = reference.split(merged(reference, kept), self.lanes)
        blocks, across = reference.split(vectors, self.across)
        rows = merged(reference, reduced)
        if self.crossed:
            rows, batch = reference.split(rows, self.batch)
        rows, down = reference.split(rows, self.down)
        rows, cluster = reference.split(rows, self.cluster)
        if self.held:
            batch = turns = reference.pad(rows, self.batch)
            spread = blocks if row else None  # the blocks that leave partial results
            reference.reorder(blocks, across, cluster, down, batch, lanes)
        else:
            if not self.crossed:
                rows, batch = reference.split(rows, self.batch)
            turns, spread = reference.split(rows, self.parts)
            reference.reorder(blocks, across, spread, cluster, down, turns, batch, lanes)
            reference.bind({spread: BLOCK_Y})
        reference.bind({blocks: BLOCK_X, across: THREAD_X, cluster: CLUSTER, down: THREAD_Y})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, [lanes], batch)
        for transfer in streams(s.fusion) if self.crossed else ():
            if transfer.is_along(reduced[-1]):
                stage = s[transfer.op.out]
                ours = twins[stage]
                stage.reorder(*stage.loop[:-2], ours[lanes], ours[batch])
                stage.bind({ours[lanes]: SERIAL, ours[batch]: VECTOR})
        limits = dict.fromkeys([*hoisted(twins, turns), *(s[t] for t in early)], 2)
        scheduled = finish_later(s, twins, spread, lanes) if spread and spread.extent is not ONE else Scheduled(s)
        s.inline_most(limits)
        return Scheduled(s, scheduled.finish, self.resident)


def in_order(rank: int, axes: tuple[int, ...], crossed: tuple[int, int] | None) -> tuple[list[int], list[int]]:
    """The kept axes and the reduced ones, each with its fastest last."""
    order = sorted(range(rank), key=lambda axis: axis in (crossed or ()))
    return [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
