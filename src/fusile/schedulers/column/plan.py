"""Kernels that reduce along axes other than the fastest. They may normalize the columns, and reduce rows too."""

from dataclasses import dataclass

from fusile.ir.expr import ONE
from fusile.ir.fusion import Fusion
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, SERIAL, THREAD_X, THREAD_Y, VECTOR
from fusile.schedulers.analysis import full_size_transfers, kinds
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute
from fusile.schedulers.common.steps import hoisted, merged, move_in_vectors, start
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import Scheduled, SchedulePlan


@dataclass(frozen=True)
class ColumnPlan(SchedulePlan):
    vector_width: int
    threads_across: int  # threads side by side, on neighbouring vectors
    threads_per_column: int  # threads of a block that share a column
    unroll: int  # rows that a thread loads at a time
    cluster: int = 1  # blocks that share a column through shared memory
    parts: int = 1  # blocks that leave partial results of a column
    persistent: bool = False  # one batch is the whole column, and stays in registers
    # Streams disagree: some are fastest along the first of these axes, and some along the second, a reduced one.
    # A batch is then adjacent rows, and so a vector of the latter.
    crossed: tuple[int, int] | None = None
    blocks_per_sm: int = 1  # blocks that must fit on an SM

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Each thread takes one vector of columns, and holds some of its rows or walks down them."""
        axes, *row = kinds(fusion)
        if self.persistent:
            fusion = in_two_passes(fusion, axes)
        early = frozenset(t.op.out for t in full_size_transfers(fusion) if t.is_plain_load and self.persistent)
        held = cheapest_to_hold(fusion, axes) | early if self.persistent else early
        s, reference = start(recompute(fusion, axes, held), early)

        kept, reduced = in_order(len(reference.root), axes, self.crossed)
        vectors, vector = reference.split(merged(reference, kept), self.vector_width)
        blocks, across = reference.split(vectors, self.threads_across)
        rows = merged(reference, reduced)
        if self.crossed:
            rows, unroll = reference.split(rows, self.unroll)
        rows, down = reference.split(rows, self.threads_per_column)
        rows, cluster = reference.split(rows, self.cluster)
        if self.persistent:
            unroll = iterations = reference.pad(rows, self.unroll)
            spread = blocks if row else None  # the blocks that leave partial results
            reference.reorder(blocks, across, cluster, down, unroll, vector)
        else:
            if not self.crossed:
                rows, unroll = reference.split(rows, self.unroll)
            iterations, spread = reference.split(rows, self.parts)
            reference.reorder(blocks, across, spread, cluster, down, iterations, unroll, vector)
            reference.bind({spread: BLOCK_Y})
        reference.bind({blocks: BLOCK_X, across: THREAD_X, cluster: CLUSTER, down: THREAD_Y})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, [vector], unroll)
        for transfer in full_size_transfers(s.fusion) if self.crossed else ():
            if transfer.is_along(reduced[-1]):
                stage = s[transfer.op.out]
                ours = twins[stage]
                stage.reorder(*stage.loop[:-2], ours[vector], ours[unroll])
                stage.bind({ours[vector]: SERIAL, ours[unroll]: VECTOR})
        limits = dict.fromkeys([*hoisted(twins, iterations), *(s[t] for t in early)], 2)
        scheduled = finish_later(s, twins, spread, vector) if spread and spread.extent is not ONE else Scheduled(s)
        s.inline_most(limits)
        return Scheduled(s, scheduled.finish, self.blocks_per_sm)


def in_order(rank: int, axes: tuple[int, ...], crossed: tuple[int, int] | None) -> tuple[list[int], list[int]]:
    """The kept axes and the reduced ones, each with its fastest last."""
    order = sorted(range(rank), key=lambda axis: axis in (crossed or ()))
    return [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
