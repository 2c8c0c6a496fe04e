"""`ColumnPlan`, and the schedule of a kernel that reduces along axes other than the fastest."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.combiners import SUM
from fusile.ir.expr import ONE
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Op, Reduce, Tensor
from fusile.schedule.domain import IterDomain
from fusile.schedule.primitives import Schedule
from fusile.schedule.propagation import Twins
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, SERIAL, THREAD_X, THREAD_Y, VECTOR, Parallel, Stage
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
        # These loops share a column among threads and blocks. Those of one step are left out, because
        # the partial sums of `_sum_in_batches` could not be inlined past them.
        sharing: dict[Parallel, IterDomain] = {}
        for how, count in (THREAD_Y, self.threads_per_column), (CLUSTER, self.cluster):
            if count > 1:
                rows, sharing[how] = reference.split(rows, count)
        if self.persistent:
            unroll = rows = reference.pad(rows, self.unroll)
            spread = blocks if row else None  # If rows are reduced too, each block leaves partial results of them.
        else:
            if not self.crossed:
                rows, unroll = reference.split(rows, self.unroll)
            if self.parts > 1:
                rows, sharing[BLOCK_Y] = reference.split(rows, self.parts)
            spread = sharing.get(BLOCK_Y)
        own = [unroll] if self.persistent else [rows, unroll]
        reference.reorder(blocks, across, *reversed(sharing.values()), *own, vector)
        reference.bind({blocks: BLOCK_X, across: THREAD_X} | {axis: how for how, axis in sharing.items()})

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
        limits = dict.fromkeys([*hoisted(twins, rows), *(s[t] for t in early)], 2)
        finish = None
        if spread and spread.extent is not ONE:
            finish = finish_later(s, twins, spread, vector).finish
        elif not self.persistent and self.unroll > 1 and rows.extent.hi > 1:
            _sum_in_batches(s, twins, unroll)
        s.inline_most(limits)
        return Scheduled(s, finish, self.blocks_per_sm)


def _sum_in_batches(s: Schedule, twins: Mapping[Stage, Twins], batch: IterDomain) -> None:
    """Add up the rows that a thread loads at a time, before they join its running sum.

    With many columns, a thread may have a whole column to itself. Each addition to its sum rounds at the size of that
    sum, so batches of 8 rows cut the error to about a third.
    """
    for stage in list(s):
        if is_float_sum(stage.op) and (ours := twins[stage].get(batch)) in stage.reduced:
            s.rfactor(stage, [ours])


def is_float_sum(op: Op) -> bool:
    return isinstance(op, Reduce) and op.combiner is SUM and op.out.dtype.is_floating_point


def in_order(rank: int, axes: tuple[int, ...], crossed: tuple[int, int] | None) -> tuple[list[int], list[int]]:
    """Return the kept axes and the reduced ones, each with its fastest last."""
    order = sorted(range(rank), key=lambda axis: axis in (crossed or ()))
    return [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
