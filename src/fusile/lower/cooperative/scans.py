"""Lowers a scan, with the exchange between the threads that share it.

A scan's combiner need not be commutative. `Accumulate` takes its state as the earlier operand, so at every level the
later state is accumulated into the earlier one, or into a copy of it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.combiners import Combiner
from fusile.ir.expr import ONE, TRUE, Expr, Var, const, index, less
from fusile.ir.functions import COPY, Function, TypeRule
from fusile.ir.ops import Scan
from fusile.kernel_ir.kernel import ThreadBlock
from fusile.kernel_ir.nodes import (
    Access,
    Accumulate,
    Apply,
    Assign,
    Block,
    Buffer,
    Declare,
    Index,
    Scalar,
    Statement,
    loop,
)
from fusile.lower.cross_thread import ThreadSet
from fusile.lower.loops import Nest, variables
from fusile.lower.nesting import Item
from fusile.lower.storage import accumulator, dense_offset
from fusile.schedule.stage import CONCURRENT, THREADS, UNROLL, Memory, Parallel

State = Sequence[Buffer]  # It has one tile of registers for each value of the combiner's state.

# These read from the lane whose number is ours xor the second operand, or ours minus it. The whole warp must call them.
_FROM_LANE = Function("from_lane", TypeRule.BITS, "from_lane({0}, {1})", COPY.reference)
_FROM_LANE_BELOW = Function("from_lane_below", TypeRule.BITS, "from_lane_below({0}, {1})", COPY.reference)


def scan(
    nest: Nest,
    op: Scan,
    values: tuple[Scalar, ...],
    targets: list[Access],
    needs: tuple[Item, ...],
    places: dict[Parallel, Expr],
) -> list[Item]:
    """Return the statements of a scan.

    In each iteration, a thread scans its `own` run, the threads exchange their totals, and each then prepends the total
    of all `before` its run. If three threads of a cumsum hold [1, 2], [3, 4] and [5, 6], they scan to [1, 3], [3, 7]
    and [5, 11], and add 0, 3 and 10. The `carry` takes 21 into the next iteration.
    """
    stage, loops = nest.stage, nest.loops
    along = [x for x, axis in zip(loops, stage.loop, strict=True) if stage.scans(axis)]
    place = dense_offset([stage.root[k] for k in op.axes], [nest.position[k] for k in op.axes])
    shared = [x for x in along if x.parallel in CONCURRENT and isinstance(x.var, Var)]
    shift = (-place if op.reverse else place) - dense_offset([x.axis for x in along], [x.var for x in along])
    if not shift.vars.isdisjoint(x.var for x in along):
        raise ScheduleError(
            f"the loops of {stage} do not follow its scan in its direction, from the slowest to the fastest"
        )
    if len(shared) > 1 or any(x.parallel not in THREADS or x.var.hi + 1 != x.axis.extent.hi for x in shared):
        raise ScheduleError(f"the scan of {stage} can be shared only by all threads along one dimension of a block")
    depth = loops.index(along[0])
    tile = [x for x in loops[depth:] if x not in along]
    carry, declared = accumulator(op, "carry", tile)
    start = Item(loops[:depth], declared)

    def running(state: tuple[Access, ...], after: Item) -> Item:
        update = Accumulate(op.combiner, state, values, nest.predicate, variables(x for x in along if x not in shared))
        return Item(loops, (update, *map(Assign, targets, state)), (*needs, after))

    if not shared:
        return [start, running(carry, start)]
    level = loops.index(shared[0]) + 1
    if stage.memory is not Memory.REGISTER or stage.position > level or not set(tile) <= set(loops[level:]):
        raise ScheduleError(f"{stage} must keep its results in registers, with its other loops inside the threads'")
    own, clear_own = accumulator(op, "own", tile)
    before, clear_before = accumulator(op, "before", tile)
    clear = Item(loops[:level], clear_own + clear_before)
    run = running(own, clear)
    buffers = [[access.buffer for access in state] for state in (own, before, carry)]
    meet = Item(loops[:level], _exchange(op.combiner, buffers, ThreadBlock(places), shared[0].parallel), (run, start))
    # The inner loops are copied, so that they run again after the exchange.
    again = (*loops[:level], *map(replace, loops[level:]))
    return [start, clear, run, meet, Item(again, _prepend(op.combiner, before, targets, "result"), (meet,))]


def _scalars(like: Sequence[Access], name: str, values: Sequence[Scalar]) -> tuple[tuple[Access, ...], Block]:
    """Return a new state of scalars, typed and named `like` another, and the statements that set it to `values`."""
    state = tuple(Access(replace(a.buffer, name=f"{a.buffer.name}_{name}", size=1)) for a in like)
    definitions = ((Declare(a.buffer), Assign(a, value)) for a, value in zip(state, values, strict=True))
    return state, tuple(s for definition in definitions for s in definition)


def _assign(targets: Sequence[Access], values: Sequence[Scalar], predicate: Expr = TRUE) -> Block:
    guarded = (replace(target, predicate=target.predicate & predicate) for target in targets)
    return tuple(map(Assign, guarded, values))


def _prepend(
    combiner: Combiner, earlier: Sequence[Scalar], state: Sequence[Access], name: str, predicate: Expr = TRUE
) -> Block:
    """Return the statements of `state = combine(earlier, state)`, which takes effect where `predicate` holds."""
    both, definition = _scalars(state, name, earlier)
    return *definition, Accumulate(combiner, both, tuple(state)), *_assign(state, both, predicate)


def _exchange(combiner: Combiner, states: Sequence[State], block: ThreadBlock, along: Parallel) -> Block:
    """Turn each thread's `own` total into the total of all `before` it. `carry` gains the totals of all the threads.

    The threads of a scan that lie in one warp form a *group*. Each group scans its totals by shuffles (Kogge-Stone), so
    that its last lane has the total of the group. The groups then meet through shared memory.
    """
    threads, thread = block.threads, block.thread
    member, stride, count = block.places[along], block.strides[along], block.extents[along]
    lanes = ThreadSet(stride, count).lanes(threads)
    lane = member % lanes
    k = index("k", states[0][0].size)
    own, before, carry = (tuple(Access(buffer, k) for buffer in state) for state in states)

    def shuffled(function: Function, lanes_apart: Expr) -> tuple[Scalar, ...]:
        return tuple(Apply(function, (x, Index(lanes_apart * stride, torch.int32)), x.dtype) for x in own)

    in_group: list[Statement] = []
    for distance in (1 << step for step in range(lanes.bit_length() - 1)):
        theirs = shuffled(_FROM_LANE_BELOW, const(distance))
        in_group += _prepend(combiner, theirs, own, f"from{distance}", less(distance - 1, lane))
    in_own_group: Block = ()
    if lanes > 1:
        neighbours, definition = _scalars(own, "below", shuffled(_FROM_LANE_BELOW, ONE))
        in_own_group = *definition, Accumulate(combiner, before, neighbours, less(0, lane))

    if lanes == count:
        # Since `lanes` is a power of two, a lane's number xor its distance from the last lane is that lane's number.
        total = Accumulate(combiner, carry, shuffled(_FROM_LANE, lanes - 1 - lane))
        return loop(k, [*in_group, *_assign(before, carry), *in_own_group, total], UNROLL)

    groups, scans = count // lanes, threads // count
    shared = [Buffer(f"{b.name}_groups", b.dtype, Memory.SHARED, b.size * groups * scans) for b in states[0]]
    ours, group = thread // (stride * count) * stride + thread % stride, index("group", groups)

    def slots(of: Expr) -> tuple[Access, ...]:
        return tuple(Access(b, (k * groups + of) * scans + ours) for b in shared)

    publish = _assign(slots(member // lanes), own, less(lanes - 2, lane))
    # The last of these assignments is the one for the thread's own group.
    collect = [*_assign(before, carry, less(group - 1, member // lanes)), Accumulate(combiner, carry, slots(group))]
    return (
        *map(Declare, shared),
        *loop(k, [*in_group, *publish], UNROLL),
        *loop(k, [*loop(group, collect, UNROLL), *in_own_group], UNROLL),
    )
