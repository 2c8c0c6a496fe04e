"""Emits the statements of a stage that is a TMA load or a TMA store.

The loops that are bound to TMA become one instruction, and the stage's other loops stay. If one of those is bound to
threads, several threads issue boxes. Otherwise the first thread issues them all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.expr import Expr, Var, index, less, product
from fusile.ir.ops import Tensor, binding
from fusile.kernel_ir.kernel import TensorMapLayout
from fusile.kernel_ir.nodes import Access, Address, Assign, Barrier, Block, Buffer, Declare, Intrinsic, loop
from fusile.lower.loops import Nest
from fusile.lower.nesting import Item
from fusile.lower.storage import ChipStorage, first_of
from fusile.lower.tma.boxes import Box
from fusile.schedule.stage import CONCURRENT, THREADS, TMA, UNROLL, Memory, Stage


@dataclass(frozen=True, eq=False)
class BoxCopy(Assign):
    """Starts to copy the box whose corner is `value` to `target`, if the predicate of `target` holds."""

    layout: TensorMapLayout
    coordinates: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class BoxLoad(BoxCopy):
    """Where `issues` holds, it arrives on `mbarrier` even if the box does not exist.

    That way each phase of the mbarrier takes the same number of `arrivals`, at the tensor's edge too.
    """

    issues: Expr
    mbarrier: Access
    arrivals: int
    bytes: int


@dataclass(frozen=True, eq=False)
class BoxWait(Intrinsic):
    """Waits for the boxes that this iteration reads. After that, every thread sees them in `buffer`."""

    buffer: Buffer | None = None


def check_loops(nest: Nest) -> None:
    stage = nest.stage
    for depth, (axis, x) in enumerate(zip(stage.loop, nest.loops, strict=True)):
        if x.parallel is TMA and not stage.is_tma:
            raise ScheduleError(
                f"{axis} of {stage} is bound to tma, but no cache with LoadStoreOpType.tma made {stage}"
            )
        if x.parallel is TMA and depth < stage.position:
            raise ScheduleError(f"{axis} of {stage} is bound to tma, so it cannot be inlined")


def check_memories(stage: Stage, source: Memory) -> None:
    if {source, stage.memory} != {Memory.GLOBAL, Memory.SHARED}:
        raise ScheduleError(
            f"TMA copies between global and shared memory, but {stage} goes from {source.value} memory to "
            f"{stage.memory.value} memory; use set_memory_type"
        )
    if stage.circular and stage.memory is Memory.GLOBAL:
        raise ScheduleError(f"{stage} is a store, so it cannot be a circular buffer")


def load(nest: Nest, storage: ChipStorage, t: Tensor, source: Access) -> list[Item]:
    """Return the items that declare the buffer, start the loads, and wait for them.

    In a circular buffer of 3 stages with a prefetch distance of 2, iteration i starts the loads of iteration i + 2 into
    stage (i + 2) % 3, which was last read in iteration i - 1. Iteration 0 first starts those of iterations 0 and 1.
    """
    stage, buffer = nest.stage, storage.buffers[nest.stage.op.out]
    shared, own = nest.loops[: stage.position], [x for x in nest.loops[stage.position :] if x.parallel is not TMA]
    box = Box(nest, t, source, storage.write(stage.op.out))
    stages, distance = stage.circular or (1, 0)
    mbarriers = Buffer(f"{buffer.name}_mbarrier", torch.int64, Memory.SHARED, stages)
    mbarrier = Access(mbarriers, storage.iteration % stages)

    slots = [x for x in storage.slots if x.parallel is not TMA]
    repeats = [*(storage.places[p] for p in THREADS), *(x.var for x in own if x.parallel not in CONCURRENT)]
    issues = first_of(repeats, nest.element_vars) & product(less(x.var, x.axis.extent) for x in slots)
    arrivals = math.prod(x.axis.extent.hi for x in slots)
    start = BoxLoad(box.in_shared, box.in_global, box.layout, box.coordinates, issues, mbarrier, arrivals, box.bytes)

    starts: Block = (start,)
    if stage.circular:
        serial = [x.var for x in shared if x.parallel not in CONCURRENT]
        if not serial:
            loops = stage.describe_loops()
            raise ScheduleError(f"{stage} is a circular buffer, but is inlined into no serial loop: {loops}")
        starts = _ahead(start, serial[-1], distance)
    declare = Item((), (Declare(buffer), Declare(mbarriers)))
    issue = Item((*shared, *own), starts, (declare,))
    wait = BoxWait("mbarrier_wait", (shared_address(mbarrier), storage.iteration // stages % 2), buffer)
    return [declare, issue, Item(shared, (wait,), (issue,))]


def _ahead(start: BoxLoad, var: Expr, distance: int) -> Block:
    """Return the loads of a loop over `var` that runs `distance` iterations ahead of its consumers."""
    if not isinstance(var, Var) or not distance:
        return (start,)

    def at(i: Expr, condition: Expr) -> BoxLoad:
        moved = start.substitute(binding([var], [i]))
        return replace(moved, issues=moved.issues & condition)

    count = var.hi + 1
    early = index("early", min(distance, count))
    prologue = loop(early, [at(early, less(var, 1))], UNROLL)
    return prologue if distance >= count else (*prologue, at(var + distance, less(var + distance, count)))


def store(nest: Nest, target: Access, source: Access, producer: Item, depth: int) -> list[Item]:
    """Return the items of a store, whose producer shares `depth` of its loops.

    TMA reads shared memory by another path than threads write it, so each writer fences before the barrier. The threads
    that issued boxes then wait until those have been read, so that the buffer may be reused and the block may end.
    """
    box, shared = Box(nest, nest.stage.op.out, target, source), nest.loops[:depth]
    publish = Item(shared, (Intrinsic("fence_async_proxy"), Barrier()), (producer,))
    start = BoxCopy(box.in_global, box.in_shared, box.layout, box.coordinates)
    issue = Item(tuple(x for x in nest.loops if x.parallel is not TMA), (start,), (publish,))
    return [publish, issue, Item(shared, (Intrinsic("tma_commit"), Intrinsic("tma_wait_read<0>")), (issue,))]


def shared_address(access: Access) -> Intrinsic:
    return Intrinsic("shared_address", (Address(access),))
