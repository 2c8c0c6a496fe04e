"""`RowPlan`, and the schedule of a kernel that reduces along the fastest axis."""

from dataclasses import dataclass, replace

from fusile.errors import ScheduleError
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.lower.registers import isolate_passes
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CLUSTER, THREAD_X, THREAD_Y
from fusile.schedulers.analysis import Analysis, block_axes, has_matmul, kinds, transfers, widest_op
from fusile.schedulers.common.partials import finish_later
from fusile.schedulers.common.recompute import cheapest_to_hold, recompute
from fusile.schedulers.common.steps import cut_runs, cut_vectors, hoisted, merged, move_in_vectors, start
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import Generated, Scheduled, SchedulePlan


def roles(fusion: Fusion) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
    """Sort the axes into those of a row, those that a block walks along to reduce columns, and the others.

    Only a kernel that also reduces columns has the second kind, as the backward pass of a layer norm does for the
    gradient of its weight.
    """
    *columns, row = kinds(fusion)
    walked = columns[0] if columns else ()
    return row, walked, [axis for axis in range(len(widest_op(fusion).domain)) if axis not in row + walked]


@dataclass(frozen=True)
class RowPlan(SchedulePlan):
    """Each row goes to `threads_per_row` threads, in each of `cluster` blocks.

    The plan is *persistent* unless it is `looped`: the threads hold the whole row in registers, and load it only once.
    `RowPlan(vector_width=8, threads_per_row=32, rows_per_block=4, unroll=2)` gives each warp a row of up to 512
    elements.
    """

    vector_width: int
    threads_per_row: int
    rows_per_block: int
    unroll: int  # A thread loads this many vectors at a time. In a persistent plan, that is all that it has.
    cluster: int = 1  # This many blocks share a row, and exchange their results through shared memory.
    parts: int = 1  # This many blocks leave partial results: of the columns if those are reduced, or else of a row.
    looped: bool = False  # The threads loop over the row, once for each pass.
    online: bool = False  # A persistent plan keeps its one-pass combiners, instead of taking two passes.
    shifted: bool = False  # Each row starts its vectors from an aligned address.
    keeps_weights: bool = False  # Small operands are loaded together with the row, instead of after the all-reduce.
    prefetch: bool = False  # The next row is loaded while this one is worked on.
    batch_axes: tuple[int, ...] = ()  # Neighbouring blocks differ along these axes, to share a broadcast operand.
    isolated: bool = False  # The compiler may not keep one pass's values for the next. This is tried after a spill.
    blocks_per_sm: int = 1  # This many blocks must fit on an SM together.

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_block

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        generated = super().generate(analysis, verify)
        return replace(generated, kernel=isolate_passes(generated.kernel)) if self.isolated else generated

    def in_blocks_of(self, threads: int, cluster: int) -> "RowPlan | None":
        if self.cluster not in (1, cluster) or self.parts > 1 or threads % self.threads_per_row:
            return None
        blocks_per_sm = max(self.blocks_per_sm * self.threads // threads, 1)
        return replace(self, rows_per_block=threads // self.threads_per_row, blocks_per_sm=blocks_per_sm)

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Give each row to some threads, which hold it or loop over it. To reduce columns too, they walk many rows."""
        row, walked, others = roles(fusion)
        if self.parts > 1 and not self.looped and not walked:
            raise ScheduleError("only a looped plan can divide a row into parts")
        early = frozenset() if self.looped else self._early_loads(fusion, row)
        if not self.looped and not self.online:
            fusion = in_two_passes(fusion, row)
        held = frozenset() if self.looped else cheapest_to_hold(fusion, row) | early
        s, reference = start(recompute(fusion, row, held), early)

        # Divide a row among the threads and the blocks of a cluster.
        row_axes = [reference.root[axis] for axis in row]
        if block_axes(fusion):
            vectors, run = cut_runs(reference, row_axes, self.vector_width)
        else:
            vectors, *run = cut_vectors(s, reference, row_axes, self.vector_width, self.shifted)
        per_thread, threads = reference.split(vectors, self.threads_per_row)
        per_thread, cluster = reference.split(per_thread, self.cluster)

        # Divide the rows among the blocks.
        if walked:
            outer = [merged(reference, others)] if others else []
            iterations, rows = reference.split(merged(reference, walked), self.rows_per_block)
            iterations, parts = reference.split(iterations, self.parts)
            reference.bind(dict.fromkeys(outer, BLOCK_X) | {parts: BLOCK_Y, rows: THREAD_Y})
            outer += parts, rows, iterations
        elif others:
            sample = [axis for axis in others if axis not in self.batch_axes]
            blocks, rows = reference.split(merged(reference, sample), self.rows_per_block)
            outer = [reference.merge(blocks, *(reference.root[axis] for axis in self.batch_axes)), rows]
            reference.bind({outer[0]: BLOCK_X, rows: THREAD_Y})
        else:
            outer = []

        # A thread either loops over its vectors, or holds them all.
        if self.looped:
            iterations, unroll = reference.split(per_thread, self.unroll)
            iterations, parts = reference.split(iterations, self.parts)
            reference.bind({parts: BLOCK_Y})
            reference.reorder(*outer, parts, cluster, threads, iterations, unroll, *run)
        else:
            unroll = reference.pad(per_thread, self.unroll)
            reference.reorder(*outer, cluster, threads, unroll, *run)
        reference.bind({cluster: CLUSTER, threads: THREAD_X})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, run, unroll, early)
        limits = {s[t]: len(outer) for t in early if t in s.stages}
        if walked:
            limits |= {stage: depth for stage, depth in hoisted(twins, iterations).items() if stage in limits}
            for stage in limits:
                stage.prefetch = self.prefetch
        elif has_matmul(fusion):  # A block lives for about one trip to memory, which all its loads must share.
            for stage in limits:
                stage.is_urgent = True
                if stage.op.domain == reference.op.domain:  # A norm of the token is outside the loops over rows.
                    limits[stage] = 0
        scheduled = finish_later(s, twins, parts, run[-1]) if self.parts > 1 else Scheduled(s)
        s.inline_most(limits)
        return Scheduled(s, scheduled.finish, self.blocks_per_sm)

    def _early_loads(self, fusion: Fusion, row: tuple[int, ...]) -> frozenset[Tensor]:
        """Return the loads to issue before any all-reduce: the row itself, its scalars, and maybe the weights."""
        shape = widest_op(fusion).domain
        early = set()
        for t in transfers(fusion):
            is_scalar = not any(t.spans([axis]) for axis in row)
            is_kept_weight = self.keeps_weights and t.spans(row)
            if t.is_plain_load and (t.op.domain == shape or is_scalar or is_kept_weight):
                early.add(t.op.out)
        return frozenset(early)
