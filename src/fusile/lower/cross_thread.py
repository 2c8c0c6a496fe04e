"""Reductions over loops that are bound to threads or to a cluster.

Each thread has combined its own part into a private accumulator, a scalar or a tile, starting from the
identity. After the outermost loop of the reduction, wherever the thread-bound loops are inside it, this pass
adds an all-reduce that every thread reaches: shuffles, then shared memory, always in the same order.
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
    """The `count` threads of a block, `stride` apart, that hold parts of one result, in each of `blocks` blocks."""

    stride: int
    count: int
    blocks: int = 1

    def lanes(self, threads: int) -> int:
        """How many of them can combine by shuffles, in a block of so many threads."""
        lanes = 1
        while threads % WARP == 0 and WARP % (self.stride * lanes * 2) == 0 and self.count % (lanes * 2) == 0:
            lanes *= 2
        return lanes


def reduce_across_threads(kernel: Kernel) -> Kernel:
    """Also dissolves the loops over threads and blocks, which from here on say nothing."""
    body = list(_visit(kernel.body, kernel, ZERO))
    mbarriers = tuple(s.mbarrier.buffer for s in statements(body) if isinstance(s, Receive))
    if mbarriers:  # a block may be sent to only once it is running
        first = next(k for k, s in enumerate(body) if any(isinstance(x, Send) for x in statements([s])))
        body = [*map(Declare, mbarriers), ClusterArrive(mbarriers), *body[:first], ClusterWait(), *body[first:]]
    return replace(kernel, body=tuple(body))


def _visit(block: Block, kernel: Kernel, iteration: Expr) -> Iterator[Statement]:
    """`turn` counts how often the block has run."""
    declared = {s.buffer for s in block if isinstance(s, Declare)}
    for s in block:
        if not isinstance(s, For):
            yield s
            continue
        if s.parallel in CONCURRENT:
            yield from _visit(s.body, kernel, iteration)
        else:
            yield replace(s, body=tuple(_visit(s.body, kernel, iteration * s.extent + s.var)))
        inside = list(statements(s.body)) if declared else []
        updates = [
            u for u in inside if isinstance(u, Accumulate) and u.state[0].buffer in declared and _teams(u, kernel)
        ]
        for update in updates:
            buffers = {access.buffer for access in update.state}
            if any(a.buffer in buffers for other in inside if other is not update for a in written(other)):
                raise ScheduleError(f"{update.state[0].buffer} is written by more than its own reduction")
        yield from _all_reduce(updates, kernel, iteration)


def _all_reduce(updates: Sequence[Accumulate], kernel: Kernel, iteration: Expr) -> Iterator[Statement]:
    """Reductions that end together go step by step together, and so share their barriers."""
    teams = {update: _teams(update, kernel) for update in updates}
    for step in range(max(map(len, teams.values()), default=0)):
        exchanges = [_Exchange(u, ours[step], kernel, iteration, step) for u, ours in teams.items() if step < len(ours)]
        waiting = [exchange for exchange in exchanges if exchange.groups > 1]
        name = f"{exchanges[0].state[0].buffer.name}_mbarrier{step or ''}"
        mbarrier = Access(Buffer(name, torch.int64, Memory.SHARED, _halves(iteration)), iteration % 2)
        yield from (s for exchange in exchanges for s in exchange.publish(mbarrier))
        if any(exchange.team.blocks == 1 for exchange in waiting):
            yield Barrier()
        if expected := sum(exchange.bytes for exchange in waiting if exchange.team.blocks > 1):
            yield Receive(mbarrier, expected, iteration // 2 % 2)
        yield from (s for exchange in waiting for s in exchange.collect())


def _halves(iteration: Expr) -> int:
    """In a loop, two halves take turns: the wait for one turn's writes then keeps the next behind the last reads."""
    return 1 if iteration is ZERO else 2


def _word(dtype: torch.dtype) -> torch.dtype:
    """Blocks send each other no less than 32 bits."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def _teams(update: Accumulate, kernel: Kernel) -> list[ThreadSet]:
    """Neighbouring dimensions of the block form one team; only x with z takes two."""
    for parallel in GRID:
        if kernel.places[parallel] in update.over:
            raise ScheduleError(
                f"{update.state[0].buffer} is reduced across {parallel.value}. "
                "Use rfactor to leave a partial result for each block, and reduce those in a second kernel."
            )
    teams: list[ThreadSet] = []
    for parallel in THREADS:
        if kernel.places[parallel] in update.over:
            stride, count = kernel.thread_block.strides[parallel], kernel.thread_block.extents[parallel]
            if teams and teams[-1].stride * teams[-1].count == stride:
                teams[-1] = ThreadSet(teams[-1].stride, teams[-1].count * count)
            else:
                teams.append(ThreadSet(stride, count))
    if kernel.places[CLUSTER] in update.over:
        teams.append(replace(teams.pop() if teams else ThreadSet(1, 1), blocks=kernel.cluster))
    return teams


def _converted(value: Access, dtype: torch.dtype) -> Scalar:
    return value if value.dtype == dtype else Apply(COPY, (value,), dtype)


class _Exchange:
    """The members of a team that sit in one whole warp form a group, and combine by shuffles.

    Each group publishes its result in the shared memory of every block. Once all are there, each collects them.
    """

    def __init__(self, update: Accumulate, team: ThreadSet, kernel: Kernel, iteration: Expr, step: int) -> None:
        self.combiner, self.team, self.rank = update.combiner, team, kernel.places[CLUSTER]
        self.for_all, lanes = update.for_all, team.lanes(kernel.threads)
        self.lanes, self.groups = lanes, team.count // lanes * team.blocks

        buffers = [access.buffer for access in update.state]
        self.k = index("k", buffers[0].size)
        self.state = tuple(Access(buffer, self.k) for buffer in buffers)
        thread = kernel.thread_block.thread
        self.member = thread // team.stride % team.count

        halves, slots = _halves(iteration), kernel.threads // lanes * team.blocks
        self.scratch = [
            Buffer(f"{b.name}_team{step or ''}", _word(b.dtype), Memory.SHARED, b.size * slots * halves)
            for b in buffers
        ]
        self.bytes = sum(b.size * b.dtype.itemsize for b in self.scratch) // halves
        ours = thread // (team.stride * team.count) * self.groups * team.stride + thread % team.stride
        # With no shuffle or send between them, a thread's neighbouring values move in one access.
        run = (
            math.gcd(buffers[0].size, VECTOR_BYTES // self.scratch[0].dtype.itemsize)
            if lanes == team.blocks == 1
            else 1
        )
        self.first_slot = ((self.k // run * halves + iteration % 2) * slots + ours) * run + self.k % run
        self.group_step = team.stride * run

    def _shuffle(self, lanes: int) -> list[Statement]:
        return [Shuffle(self.combiner, self.state, self.team.stride, lanes)] if lanes > 1 else []

    def publish(self, mbarrier: Access) -> Block:
        if self.groups == 1:
            return loop(self.k, self._shuffle(self.lanes), UNROLL)
        blocks, group = self.team.blocks, self.member // self.lanes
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
        readers = min(self.lanes, 1 << (self.groups - 1).bit_length())
        round_ = index("round", ceil_div(self.groups, readers))
        group = round_ * readers + self.member % readers
        identity = zip(self.state, self.combiner.identity(self.state[0].dtype), strict=True)
        reset = [Assign(access, constant(value, access.dtype)) for access, value in identity]
        slots = (Access(scratch, self.first_slot + group * self.group_step) for scratch in self.scratch)
        values = tuple(_converted(slot, ours.dtype) for slot, ours in zip(slots, self.state, strict=True))
        gather = Accumulate(self.combiner, self.state, values, less(group, self.groups))
        body = loop(self.k, [*reset, *loop(round_, [gather], UNROLL), *self._shuffle(readers)], UNROLL)
        if self.for_all or (readers > 1 and self.lanes * self.team.stride != WARP):  # a shuffle takes a whole warp
            return body
        return (If(less(self.member, self.lanes), body),)
