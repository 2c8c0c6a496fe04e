"""The scheduler for sorts and top-k.

A sort's space has three kinds of axis: those of the rows, the *input axes* along which a row's keys lie, and the
*result axis* along which its results lie. The same threads take a row on both sides. They hold its keys in registers,
so the work on either side may reduce the row, as the softmax before a router's top-k and the sum after it do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusile.ir.builder import Builder
from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ONE, ceil_div
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Op, Sort, replaced
from fusile.lower.cooperative.sorts import scratch_slots
from fusile.schedule.domain import IterDomain
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import BLOCK_X, THREAD_X, THREAD_Y, UNROLL, VECTOR, Stage
from fusile.schedulers.analysis import Analysis, Transfer, transfers
from fusile.schedulers.common.cost_model import LAUNCH, SM_INSTRUCTIONS
from fusile.schedulers.common.recompute import varies
from fusile.schedulers.common.steps import merged, power_of_two
from fusile.schedulers.common.two_passes import in_two_passes
from fusile.schedulers.scheduler import MIXED_KINDS, NO_COMMON_GRID, Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

THREADS = 128  # A block has this many threads, unless one row needs more.
MOST_THREADS = 512
KEY_WORDS = 64  # A thread's keys take at most this many registers,
MOST_KEYS = 32  # and it has at most this many.

# These estimate the instructions for each 32-bit word of a key, in one step of the network.
STEP_IN_THREAD, STEP_ACROSS_THREADS = 1.0, 3.0
FEW_THREADS = 256  # An SM issues half as many instructions as it could if it has only this many threads.


def sorts(fusion: Fusion) -> list[Sort]:
    return [op for op in fusion.ops if isinstance(op, Sort)]


@dataclass(frozen=True)
class SortPlan(SchedulePlan):
    """Each row goes to `threads_per_row` threads, which hold `keys_per_thread` keys each. Both are powers of two."""

    threads_per_row: int
    keys_per_thread: int
    rows_per_block: int
    input_width: int  # These are the widths of the vectors along the input axes, and along the result axis.
    result_width: int

    def schedule(self, fusion: Fusion) -> Scheduled:
        first = sorts(fusion)[0]
        inputs, result = first.axes, first.result_axis
        rows = [axis for axis in range(len(first.extents)) if axis not in (*inputs, result)]
        s = Schedule(_with_whole_keys(in_two_passes(in_two_passes(fusion, inputs), (result,))))
        _register_axes(s)
        moves = {s[t.op.out]: t for t in transfers(s.fusion)}

        for stage in s:
            outer: Sequence[IterDomain] = ()
            if rows:
                outer = stage.split(merged(stage, rows), self.rows_per_block)
                stage.bind({outer[0]: BLOCK_X, outer[1]: THREAD_Y})
            shape = [axis.extent for axis in stage.root]
            inner: Sequence[IterDomain] = ()
            if varies(tuple(shape), inputs):
                inner = self._cut_row(stage, inputs, self.input_width, moves.get(stage), is_held=True)
            elif shape[result] is not ONE:
                inner = self._cut_row(stage, [result], self.result_width, moves.get(stage), is_held=False)
            stage.reorder(*outer, *inner)

        s.inline_most({s[key]: 2 if rows else 0 for op in sorts(s.fusion) for key in op.inputs})
        return Scheduled(s)

    def _cut_row(
        self, stage: Stage, axes: Sequence[int], width: int, transfer: Transfer | None, is_held: bool
    ) -> Sequence[IterDomain]:
        """Deal the vectors of a row to its threads in turn, so that loads and stores coalesce."""
        vectors, vector = stage.split(merged(stage, axes), width)
        turns, threads = stage.split(vectors, self.threads_per_row)
        if is_held:
            turns = stage.pad(turns, self.keys_per_thread // width)
        stage.bind({threads: THREAD_X})
        if transfer:
            stage.bind({vector: VECTOR})
        if transfer and transfer.is_plain_load and transfer.spans(axes):
            stage.bind({turns: UNROLL})
        return turns, threads, vector


def _with_whole_keys(fusion: Fusion) -> Fusion:
    """Give each sort a copy of its keys that nothing else reads, and that is not broadcast along any of its axes."""
    ops: list[Op] = []
    for op in fusion.ops:
        if isinstance(op, Sort):
            b = Builder(op.out.device, prefix=f"{op.out.name}k")
            shape = replaced(op.extents, op.result_axis, ONE)
            op = replace(op, operands=tuple(b.apply("copy", key, shape=shape) for key in op.operands))
            ops += b.ops
        ops.append(op)
    return replace(fusion, ops=tuple(ops))


def _register_axes(s: Schedule) -> None:
    """Declare that all stages mean the same by each axis of the space."""
    first: dict[int, IterDomain] = {}
    for stage in s:
        for k, axis in enumerate(stage.root):
            if axis.extent is not ONE:
                s.register(first.setdefault(k, axis), axis)


class SortScheduler(Scheduler[SortPlan]):
    """Takes sorts of one set of rows, with elementwise work, reductions and scans on either side of them."""

    plan_type = SortPlan

    def claims(self, outline: Outline) -> bool:
        return any(member.ranked for member in outline.space.members)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        members = outline.space.members
        inputs, result = next((member.reduced, member.ranked) for member in members if member.ranked)
        rows = outline.axes - inputs - result
        if len(result) > 1:
            return "a sort lists its results along one axis"
        if any(member.scatters for member in members):
            return MIXED_KINDS
        for member in members:
            side = member.axes - rows
            if member.ranked:
                fits = (member.axes, member.reduced, member.ranked) == (outline.axes, inputs, result)
            else:
                fits = rows <= member.axes and side in (inputs, result, frozenset()) and member.reduced in (side, set())
            if not fits:
                return NO_COMMON_GRID
        if len(inputs) > 1 and any(member.reduced == inputs and not member.ranked for member in members):
            return "a row is reduced before its sort only if it lies along one axis"
        for axes, is_reverse in outline.scans:
            if is_reverse or len(axes) > 1 or set(axes) not in (inputs, result):
                return "beside a sort, a scan must run forward along the sorted rows"
        return None

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[SortPlan]:
        if not sorts(analysis.fusion):
            return []
        plans = _candidates(analysis, device)
        if pressure:  # Fewer keys for each thread need fewer registers.
            return sorted(plans, key=lambda plan: plan.threads_per_row, reverse=True)
        return sorted(plans, key=self.timer(analysis, device))

    def timer(self, analysis: Analysis, device: Device) -> Callable[[SortPlan], float]:
        return lambda plan: _microseconds(plan, analysis, device)


def _sizes(analysis: Analysis) -> tuple[int, int, int, int]:
    """Return the number of rows, their length, the number of results in each, and the bytes of a key of all sorts."""
    op = sorts(analysis.fusion)[0]
    length, count = analysis.count(op.axes), analysis.count([op.result_axis])
    key_bytes = sum(t.dtype.itemsize for other in sorts(analysis.fusion) for t in other.outputs)
    return analysis.count(analysis.axes) // (length * count), length, count, key_bytes


def _candidates(analysis: Analysis, device: Device) -> list[SortPlan]:
    """Return a plan for each number of threads that could share a row."""
    op, (rows, length, count, key_bytes) = sorts(analysis.fusion)[0], _sizes(analysis)
    has_rows = len(analysis.axes) > len(op.axes) + 1
    places = max(power_of_two(length), 1 if has_rows else WARP)
    most_keys = min(MOST_KEYS, power_of_two(KEY_WORDS * 4 // key_bytes + 1) // 2)
    most_threads = min(MOST_THREADS, device.threads_per_sm, places)
    threads = min(max(places // most_keys, 1 if has_rows else WARP), most_threads)
    plans = []
    while threads <= most_threads:
        keys = places // threads
        fitting = device.shared_per_block // 2 // (scratch_slots(threads, keys, count) * key_bytes)
        rows_per_block = max(min(THREADS // threads, power_of_two(rows), power_of_two(fitting + 1) // 2), 1)
        input_width = min(analysis.vectors(op.axes).width, keys)
        result_width = min(_result_width(analysis, op), power_of_two(ceil_div(count, threads)))
        plans.append(SortPlan(threads, keys, max(rows_per_block, WARP // threads), input_width, result_width))
        threads *= 2
    return plans


def _result_width(analysis: Analysis, op: Sort) -> int:
    """Return the widest vector of results that each store writes in one instruction, and so in whole sectors."""
    stores = [t for t in analysis.transfers if not t.is_load and t.spans([op.result_axis])]
    return min([analysis.vectors([op.result_axis]).width, *(VECTOR_BYTES // t.itemsize for t in stores)])


def _microseconds(plan: SortPlan, analysis: Analysis, device: Device) -> float:
    """Estimate the time from the network's instructions.

    Steps within a thread are the cheapest, so many rows are best sorted by few threads each. With few rows, more
    threads hide more latency.
    """
    rows, _, count, key_bytes = _sizes(analysis)
    held = min(plan.keys_per_thread, power_of_two(count))
    in_thread = held.bit_length() - 1
    instructions = plan.keys_per_thread * (in_thread * (in_thread + 1) / 2 + 1) * STEP_IN_THREAD
    for merge in range(plan.threads_per_row.bit_length() - 1):
        across = min(merge + 1, (power_of_two(count) // held).bit_length())
        instructions += held * (across * STEP_ACROSS_THREADS + in_thread * STEP_IN_THREAD)
    blocks_on_an_sm = ceil_div(ceil_div(rows, plan.rows_per_block), device.sms)
    threads = blocks_on_an_sm * plan.rows_per_block * plan.threads_per_row
    computing = instructions * key_bytes / 4 * (threads + FEW_THREADS) / SM_INSTRUCTIONS
    return LAUNCH + computing + sum(map(analysis.bytes, analysis.transfers)) / device.bytes_per_microsecond
