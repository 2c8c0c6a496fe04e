"""Lowers a scan, with the exchange between the threads that share it.

Every combiner is commutative, so a thread's position decides only which states it combines, and not their order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusile.errors import ScheduleError
from fusile.ir.combiners import Combiner
from fusile.ir.expr import TRUE, Expr, Var, index, less
from fusile.ir.functions import COPY, Function, TypeRule
from fusile.ir.ops import Scan
from fusile.kernel_ir.kernel import ThreadBlock
from fusile.kernel_ir.nodes import Access, Accumulate, Apply, Assign, Block, Buffer, Declare, Scalar, Statement, loop
from fusile.lower.cross_thread import ThreadSet
from fusile.lower.loops import Nest, variables
from fusile.lower.nesting import Item
from fusile.lower.storage import accumulator, dense_offset
from fusile.schedule.stage import CONCURRENT, THREADS, UNROLL, Memory, Parallel

State = Sequence[Buffer]  # It has one tile of registers for each value of the combiner's state.


def scan(
    nest: Nest,
    op: Scan,
    values: tuple[Scalar, ...],
    targets: list[Access],
    needs: tuple[Item, ...],
    places: dict[Parallel, Expr],
) -> list[Item]:
    """Return the statements of a scan.

    In each iteration, a thread scans its `own` run, the threads exchange their totals, and each then adds the total of
    all `before` its run. If three threads hold [1, 2], [3, 4] and [5, 6], they scan to [1, 3], [3, 7] and [5, 11], and
    add 0, 3 and 10. The `carry` takes 21 into the next iteration.
    """
    stage, loops = nest.stage, nest.loops
    along = [x for x, axis in zip(loops, stage.loop, strict=True) if stage.scans(axis)]
    place = dense_offset([stage.root[k] for k in op.axes], [nest.position[k] for k in op.axes])
    shared = [x for x in along if x.parallel in CONCURRENT and isinstance(x.var, Var)]
    shift = place - dense_offset([x.axis for x in along], [x.var for x in along])
    if not shift.vars.isdisjoint(x.var for x in along):
        raise ScheduleError(f"the loops of {stage} do not follow its scan, from the slowest to the fastest")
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
    return [start, clear, run, meet, Item(again, (Accumulate(op.combiner, tuple(targets), before),), (meet,))]


def _exchange(combiner: Combiner, states: Sequence[State], block: ThreadBlock, along: Parallel) -> Block:
    """Turn each thread's `own` total into the total of all `before` it, by shuffles and then through shared memory.

    `before` starts as the identity. `carry` is the total of all earlier iterations, and afterwards of this one too.
    """
    own, before, carry = states
    threads, thread = block.threads, block.thread
    member, stride, count = block.places[along], block.strides[along], block.extents[along]
    lanes = ThreadSet(stride, count).lanes(threads)
    k = index("k", own[0].size)

    def at(state: State) -> tuple[Access, ...]:
        return tuple(Access(buffer, k) for buffer in state)

    def add(state: State, values: tuple[Access, ...], predicate: Expr = TRUE) -> Statement:
        return Accumulate(combiner, at(state), values, predicate)

    def in_warp() -> Iterator[Statement]:
        for distance in (1 << step for step in range(lanes.bit_length() - 1)):
            theirs = tuple(Access(replace(b, name=f"{b.name}_from{distance}", size=1)) for b in own)
            for ours, other in zip(at(own), theirs, strict=True):
                yield Declare(other.buffer)
                yield Assign(other, Apply(_swap(distance * stride), (ours,), ours.dtype))
            yield add(before, theirs, less(0, member // distance % 2))
            yield add(own, theirs)

    first = loop(k, [*in_warp(), add(before, at(carry))], UNROLL)
    if lanes == count:
        return *first, *loop(k, [add(carry, at(own))], UNROLL)

    shared = [Buffer(f"{b.name}_groups", b.dtype, Memory.SHARED, b.size * threads // lanes) for b in own]
    group, scans = index("group", count // lanes), threads // count
    ours = thread // (stride * count) * stride + thread % stride

    def slots(of: Expr, predicate: Expr = TRUE) -> tuple[Access, ...]:
        return tuple(Access(b, (k * (count // lanes) + of) * scans + ours, predicate) for b in shared)

    publish = map(Assign, slots(member // lanes, less(member % lanes, 1)), at(own))
    collect = [add(before, slots(group), less(group, member // lanes)), add(carry, slots(group))]
    return *first, *map(Declare, shared), *loop(k, publish, UNROLL), *loop(k, loop(group, collect, UNROLL), UNROLL)


def _swap(distance: int) -> Function:
    """Return the function that reads from the lane whose number is ours xor `distance`. The whole warp must call it."""
    return Function("from_lane", TypeRule.MOVE, f"from_lane({{0}}, {distance})", COPY.reference)
