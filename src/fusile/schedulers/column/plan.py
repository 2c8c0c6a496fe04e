"""`ColumnPlan`, and the schedule of a kernel that reduces along axes other than the fastest."""

from dataclasses import dataclass

from fusile.ir.expr import ONE
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, SERIAL, THREAD_X, THREAD_Y, VECTOR
from fusile.schedulers.analysis import full_size_transfers, kinds
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute
from fusile.schedulers.common.steps import hoisted, merged, move_in_vectors, start
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import Scheduled, SchedulePlan


@dataclass(frozen=True)
class ColumnPlan(SchedulePlan):
    """A block is a 2D tile of threads: along x they take neighbouring columns, which coalesces, and along y they share
    them.
    """

    vector_width: int
    threads_across: int  # This many threads lie side by side, on neighbouring vectors.
    threads_per_column: int  # This many threads of a block share a column.
    unroll: int  # A thread loads this many rows at a time.
    cluster: int = 1  # This many blocks share a column, through shared memory.
    parts: int = 1  # This many blocks leave partial results of a column.
    # The threads hold whole columns in registers, so `unroll` is all the rows that a thread has.
    persistent: bool = False
    # This is set if the kernel also transposes: some transfers are contiguous along the first of these axes, and some
    # along the second, which is reduced. A thread's `unroll` rows are then adjacent, and form a vector of the latter.
    crossed: tuple[int, int] | None = None
    blocks_per_sm: int = 1  # This many blocks must fit on an SM together.

    @property
    def threads(self) -> int:
        return self.threads_across * self.threads_per_column

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Give each thread one vector of columns. It holds some of their rows, or loops down them."""
        axes, *row = kinds(fusion)
        early = held = frozenset[Tensor]()
        if self.persistent:
            fusion = in_two_passes(fusion, axes)
            early = frozenset(t.op.out for t in full_size_transfers(fusion) if t.is_plain_load)
            held = cheapest_to_hold(fusion, axes) | early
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
            spread = blocks if row else None  # If rows are reduced too, each block leaves partial results of them.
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
        if self.crossed:
            # The transfers that are contiguous down a column move a thread's rows as their vector.
            for stage in (s[t.op.out] for t in full_size_transfers(s.fusion) if t.is_along(reduced[-1])):
                ours = twins[stage]
                stage.reorder(*stage.loop[:-2], ours[vector], ours[unroll])
                stage.bind({ours[vector]: SERIAL, ours[unroll]: VECTOR})
        # These stages share only the two outer loops, `blocks` and `across`, so that they run before the loop over
        # rows.
        limits = dict.fromkeys([*hoisted(twins, iterations), *(s[t] for t in early)], 2)
        scheduled = finish_later(s, twins, spread, vector) if spread and spread.extent is not ONE else Scheduled(s)
        s.inline_most(limits)
        return Scheduled(s, scheduled.finish, self.blocks_per_sm)


def in_order(rank: int, axes: tuple[int, ...], crossed: tuple[int, int] | None) -> tuple[list[int], list[int]]:
    """Return the kept axes and the reduced ones, each with its fastest last."""
    order = sorted(range(rank), key=lambda axis: axis in (crossed or ()))
    return [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
