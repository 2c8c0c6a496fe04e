"""Adds the all-reduce of each reduction whose loops are bound to threads or to a cluster.

Before this pass, each thread has combined its own part into a private accumulator, which is a scalar or a tile. The
all-reduce goes after the reduction's outermost loop, wherever the thread-bound loops are inside it, so that every
thread reaches it. It uses warp shuffles first and then shared memory, always in the same order, so it is deterministic.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.device import VECTOR_BYTES, WARP
from fusile.ir.expr import ZERO, Expr, ceil_div, index, less
from fusile.ir.functions import COPY
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Access,
    Accumulate,
    Apply,
    Assign,
    Barrier,
    Block,
    Buffer,
    ClusterArrive,
    ClusterWait,
    Declare,
    For,
    If,
    Receive,
    Scalar,
    Send,
    Shuffle,
    Statement,
    loop,
    statements,
    written,
)
from fusile.schedule.stage import CLUSTER, CONCURRENT, GRID, THREADS, UNROLL, Memory


@dataclass(frozen=True)
class ThreadSet:
    """The threads that hold parts of one result: `count` threads, `stride` apart, in each of `blocks` blocks."""

    stride: int
    count: int
    blocks: int = 1

    def lanes(self, threads: int) -> int:
        """Return how many of them can combine by shuffles, in a block of `threads` threads."""
        lanes = 1
        while threads % WARP == 0 and WARP % (self.stride * lanes * 2) == 0 and self.count % (lanes * 2) == 0:
            lanes *= 2
        return lanes


def reduce_across_threads(kernel: Kernel) -> Kernel:
    """Add the all-reduces, and remove the loops over threads and blocks, which later passes have no use for."""
    body = list(_visit(kernel.body, kernel, ZERO))
    mbarriers = tuple(s.mbarrier.buffer for s in statements(body) if isinstance(s, Receive))
    if mbarriers:  # A block may be sent data only once it is running and has initialized its mbarriers.
        first = next(k for k, s in enumerate(body) if any(isinstance(x, Send) for x in statements([s])))
        body = [*map(Declare, mbarriers), ClusterArrive(mbarriers), *body[:first], ClusterWait(), *body[first:]]
    return replace(kernel, body=tuple(body))


def _visit(block: Block, kernel: Kernel, iteration: Expr) -> Iterator[Statement]:
    """Rewrite a block. The expression `iteration` counts how often the block has run before."""
    declared = {s.buffer for s in block if isinstance(s, Declare)}
    for s in block:
        if not isinstance(s, For):
            yield s
            continue
        if s.parallel in CONCURRENT:
            yield from _visit(s.body, kernel, iteration)
        else:
            yield replace(s, body=tuple(_visit(s.body, kernel, iteration * s.extent + s.var)))
        if not declared:
            continue
        # The reductions that end with this loop are those whose accumulators are declared just outside it.
        inside = list(statements(s.body))
        ending = (u for u in inside if isinstance(u, Accumulate) and u.state[0].buffer in declared)
        updates = [update for update in ending if _thread_sets(update, kernel)]
        for update in updates:
            buffers = {access.buffer for access in update.state}
            if any(a.buffer in buffers for other in inside if other is not update for a in written(other)):
                raise ScheduleError(f"{update.state[0].buffer} is written by more than its own reduction")
        yield from _all_reduce(updates, kernel, iteration)


def _all_reduce(updates: Sequence[Accumulate], kernel: Kernel, iteration: Expr) -> Iterator[Statement]:
    """Emit the all-reduces of reductions that end together. They advance in step, so that they share barriers."""
    sets = {update: _thread_sets(update, kernel) for update in updates}
    for step in range(max(map(len, sets.values()), default=0)):
        exchanges = [_Exchange(u, ours[step], kernel, iteration, step) for u, ours in sets.items() if step < len(ours)]
        waiting = [exchange for exchange in exchanges if exchange.groups > 1]
        name = f"{exchanges[0].state[0].buffer.name}_mbarrier{step or ''}"
        mbarrier = Access(Buffer(name, torch.int64, Memory.SHARED, _halves(iteration)), iteration % 2)
        for exchange in exchanges:
            yield from exchange.publish(mbarrier)
        if any(exchange.threads.blocks == 1 for exchange in waiting):
            yield Barrier()
        expected_bytes = sum(exchange.bytes for exchange in waiting if exchange.threads.blocks > 1)
        if expected_bytes:
            yield Receive(mbarrier, expected_bytes, iteration // 2 % 2)
        for exchange in waiting:
            yield from exchange.collect()


def _halves(iteration: Expr) -> int:
    """Return 2 in a loop, where the scratch memory is double-buffered.

    That saves a second barrier: the wait for one iteration's writes also keeps the next iteration's writes behind the
    reads of the one before.
    """
    return 1 if iteration is ZERO else 2


def _word(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a value is exchanged, since `st.async` sends no less than 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _thread_sets(update: Accumulate, kernel: Kernel) -> list[ThreadSet]:
    """Return the threads that exchange in each step of a reduction's all-reduce.

    Neighbouring dimensions of the block exchange in one step. Only x and z without y take two.
    """
    for parallel in GRID:
        if kernel.places[parallel] in update.over:
            raise ScheduleError(
                f"{update.state[0].buffer} is reduced across {parallel.value}. "
                "Use rfactor to leave a partial result for each block, and reduce those in a second kernel."
            )
    sets: list[ThreadSet] = []
    for parallel in THREADS:
        if kernel.places[parallel] in update.over:
            stride, count = kernel.thread_block.strides[parallel], kernel.thread_block.extents[parallel]
            if sets and sets[-1].stride * sets[-1].count == stride:
                sets[-1] = ThreadSet(sets[-1].stride, sets[-1].count * count)
            else:
                sets.append(ThreadSet(stride, count))
    if kernel.places[CLUSTER] in update.over:
        last = sets.pop() if sets else ThreadSet(1, 1)
        sets.append(replace(last, blocks=kernel.cluster))
    return sets


def _converted(value: Access, dtype: torch.dtype) -> Scalar:
    return value if value.dtype == dtype else Apply(COPY, (value,), dtype)


class _Exchange:
    """One step of an all-reduce. The threads of the set that lie in one warp form a *group*.

    Each group combines by shuffles, and publishes its result in the shared memory of every block of the set. Once all
    results are there, each group collects them. With 128 threads on a row, there are four groups of 32 lanes: five
    shuffles, four slots, a barrier, and two more shuffles.
    """

    def __init__(self, update: Accumulate, threads: ThreadSet, kernel: Kernel, iteration: Expr, step: int) -> None:
        self.combiner, self.for_all, self.threads = update.combiner, update.for_all, threads
        self.rank = kernel.places[CLUSTER]
        self.lanes = threads.lanes(kernel.threads)
        self.groups = threads.count // self.lanes * threads.blocks

        buffers = [access.buffer for access in update.state]
        self.k = index("k", buffers[0].size)  # It runs over a thread's tile of accumulators.
        self.state = tuple(Access(buffer, self.k) for buffer in buffers)
        thread = kernel.thread_block.thread
        self.member = thread // threads.stride % threads.count  # This is the thread's number within its set.

        halves, slots = _halves(iteration), kernel.threads // self.lanes * threads.blocks
        self.scratch = [
            Buffer(f"{b.name}_groups{step or ''}", _word(b.dtype), Memory.SHARED, b.size * slots * halves)
            for b in buffers
        ]
        self.bytes = sum(b.size * b.dtype.itemsize for b in self.scratch) // halves
        ours = thread // (threads.stride * threads.count) * self.groups * threads.stride + thread % threads.stride
        run = 1
        if self.lanes == 1 and threads.blocks == 1:
            # With no shuffle or send between them, a thread's neighbouring values can move in one vector.
            run = math.gcd(buffers[0].size, VECTOR_BYTES // self.scratch[0].dtype.itemsize)
        self.first_slot = ((self.k // run * halves + iteration % 2) * slots + ours) * run + self.k % run
        self.group_step = threads.stride * run

    def _shuffle(self, lanes: int) -> list[Statement]:
        return [Shuffle(self.combiner, self.state, self.threads.stride, lanes)] if lanes > 1 else []

    def publish(self, mbarrier: Access) -> Block:
        """Combine within the group, and write its result. Each of its lanes writes to a different block."""
        if self.groups == 1:
            return loop(self.k, self._shuffle(self.lanes), UNROLL)
        blocks, group = self.threads.blocks, self.member // self.lanes
        round_ = index("round", ceil_div(blocks, self.lanes))
        block = round_ * self.lanes + self.member % self.lanes
        if blocks > 1:
            group += self.rank * (self.groups // blocks)
        slots = [Access(s, self.first_slot + group * self.group_step, less(block, blocks)) for s in self.scratch]
        writes = [
            Send(slot, value, block, mbarrier) if blocks > 1 else Assign(slot, _converted(value, slot.dtype))
            for slot, value in zip(slots, self.state, strict=True)
        ]
        body = [*self._shuffle(self.lanes), *loop(round_, writes, UNROLL)]
        return *map(Declare, self.scratch), *loop(self.k, body, UNROLL)

    def collect(self) -> Block:
        """Let the lanes of a group read the published results between them, and combine those by shuffles."""
        readers = min(self.lanes, 1 << (self.groups - 1).bit_length())
        round_ = index("round", ceil_div(self.groups, readers))
        group = round_ * readers + self.member % readers
        identity = zip(self.state, self.combiner.identity(self.state[0].dtype), strict=True)
        reset = [Assign(access, constant(value, access.dtype)) for access, value in identity]
        slots = (Access(scratch, self.first_slot + group * self.group_step) for scratch in self.scratch)
        values = tuple(_converted(slot, ours.dtype) for slot, ours in zip(slots, self.state, strict=True))
        gather = Accumulate(self.combiner, self.state, values, less(group, self.groups))
        body = loop(self.k, [*reset, *loop(round_, [gather], UNROLL), *self._shuffle(readers)], UNROLL)
        # If one thread needs the result, only its group collects, unless a shuffle would then lack part of its warp.
        if self.for_all or (readers > 1 and self.lanes * self.threads.stride != WARP):
            return body
        return (If(less(self.member, self.lanes), body),)
