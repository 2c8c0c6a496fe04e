"""Kernels that reduce along the fastest axis. They may use the result across the row, and reduce columns too."""

from dataclasses import dataclass

from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, THREAD_X, THREAD_Y
from fusile.schedulers.analysis import block_axes, kinds, transfers, widest_op
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute
from fusile.schedulers.common.steps import cut_runs, cut_vectors, hoisted, merged, move_in_vectors, start
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import Scheduled, SchedulePlan


def roles(fusion: Fusion) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
    """The axes of a row, those of the column reductions if there are any, and the others."""
    *columns, row = kinds(fusion)
    walked = columns[0] if columns else ()
    return row, walked, [axis for axis in range(len(widest_op(fusion).domain)) if axis not in row + walked]


@dataclass(frozen=True)
class RowPlan(SchedulePlan):
    vector_width: int
    threads_per_row: int  # threads of a block for each row
    rows_per_block: int  # for each block
    unroll: int  # vectors that a thread loads at a time
    cluster: int = 1  # blocks for each row, which exchange through shared memory
    parts: int = 1  # blocks that leave partial results: of the columns if those are reduced, else of a row
    looped: bool = False  # else one batch is the whole row, and stays in registers
    online: bool = False  # a held row keeps its one-pass combiners
    shifted: bool = False
    keeps_weights: bool = False  # small operands are loaded once, with the row
    prefetch: bool = False  # the next row is loaded while this one is worked on
    blocks_per_sm: int = 1  # blocks that must fit on an SM

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Give each row to a team, which holds it or loops over it. To reduce columns, a team walks many rows."""
        row, walked, others = roles(fusion)
        early = frozenset() if self.looped else self._early_loads(fusion, row)
        if not self.looped and not self.online:
            fusion = in_two_passes(fusion, row)
        held = frozenset() if self.looped else cheapest_to_hold(fusion, row) | early
        s, reference = start(recompute(fusion, row, held), early)

        if block_axes(fusion):
            vectors, run = cut_runs(reference, [reference.root[axis] for axis in row], self.vector_width)
        else:
            vectors, *run = cut_vectors(
                s, reference, [reference.root[axis] for axis in row], self.vector_width, self.shifted
            )
        rounds, team = reference.split(vectors, self.threads_per_row)
        rounds, cluster = reference.split(rounds, self.cluster)
        outer = [merged(reference, others)] if others else []
        if walked:
            iterations, rows = reference.split(merged(reference, walked), self.rows_per_block)
            iterations, parts = reference.split(iterations, self.parts)
            reference.bind(dict.fromkeys(outer, BLOCK_X) | {parts: BLOCK_Y, rows: THREAD_Y})
            outer += parts, rows, iterations
        elif others:
            outer = [*reference.split(outer[0], self.rows_per_block)]
            reference.bind({outer[0]: BLOCK_X, outer[1]: THREAD_Y})
        if self.looped:
            iterations, unroll = reference.split(rounds, self.unroll)
            iterations, parts = reference.split(iterations, self.parts)
            reference.bind({parts: BLOCK_Y})
            reference.reorder(*outer, parts, cluster, team, iterations, unroll, *run)
        else:
            unroll = reference.pad(rounds, self.unroll)
            reference.reorder(*outer, cluster, team, unroll, *run)
        reference.bind({cluster: CLUSTER, team: THREAD_X})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, run, unroll, early)
        limits = {s[t]: len(outer) for t in early if t in s.stages}
        if walked:
            limits |= {stage: depth for stage, depth in hoisted(twins, iterations).items() if stage in limits}
            for stage in limits:
                stage.prefetch = self.prefetch
        scheduled = finish_later(s, twins, parts, run[-1]) if self.parts > 1 else Scheduled(s)
        s.inline_most(limits)
        return Scheduled(s, scheduled.finish, self.blocks_per_sm)

    def _early_loads(self, fusion: Fusion, row: tuple[int, ...]) -> frozenset[Tensor]:
        """The loads to issue before anything waits: the streams, each row's scalars, and maybe the weights."""
        shape = widest_op(fusion).domain
        return frozenset(
            t.op.out
            for t in transfers(fusion)
            if t.is_plain_load
            if t.op.domain == shape or (self.keeps_weights and t.spans(row)) or not any(t.spans([k]) for k in row)
        )
