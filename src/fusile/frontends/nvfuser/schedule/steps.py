"""Implements the steps of a hand schedule, with nvFuser's rules for positions.

Each function takes the schedule, and then the user's arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fusile.distributed.mesh import DeviceMesh
from fusile.errors import ScheduleError
from fusile.frontends.nvfuser.enums import LoadStoreOpType, MemoryType, ParallelType
from fusile.frontends.nvfuser.record.steps import DefinitionStep, Kind
from fusile.frontends.nvfuser.schedule.placement import uncut
from fusile.frontends.nvfuser.translate.context import Value
from fusile.frontends.nvfuser.translate.translation import Translation
from fusile.ir.expr import ONE, index
from fusile.ir.fusion import Fusion
from fusile.ir.mma import DP4A, MMA
from fusile.ir.ops import Reduce, flat, leaves
from fusile.lower.storage import layout_offset
from fusile.schedule import stage as stages
from fusile.schedule.by_hand import HandSchedule
from fusile.schedule.domain import IterDomain, history
from fusile.schedule.propagation import replay
from fusile.schedule.stage import OUTSIDE_KERNELS, Memory, Parallel, Stage

_PARALLEL = {
    ParallelType.serial: stages.SERIAL,
    ParallelType.unswitch: stages.SERIAL,  # lowering takes tests out of loops wherever that pays
    ParallelType.unroll: stages.UNROLL,
    ParallelType.vectorize: stages.VECTOR,
    ParallelType.block_x: stages.THREAD_X,
    ParallelType.block_y: stages.THREAD_Y,
    ParallelType.block_z: stages.THREAD_Z,
    ParallelType.cluster_x: stages.CLUSTER,
    ParallelType.grid_x: stages.BLOCK_X,
    ParallelType.grid_y: stages.BLOCK_Y,
    ParallelType.grid_z: stages.BLOCK_Z,
    ParallelType.tma: stages.TMA,
    ParallelType.stream: Parallel.STREAM,
    ParallelType.mesh_x: Parallel.MESH_X,
    ParallelType.mesh_y: Parallel.MESH_Y,
    ParallelType.mesh_z: Parallel.MESH_Z,
}
_MEMORY = {MemoryType.local: Memory.REGISTER, MemoryType.shared: Memory.SHARED, MemoryType.global_: Memory.GLOBAL}
_REFUSED = {
    ParallelType.mma: "as a binding; use tensorize",
    LoadStoreOpType.load_matrix: "as a copy; tensorize loads its own operands",
    MemoryType.tensor: "Blackwell's tensor memory",
}


class ScheduleSession:
    """A `ScheduleSession` is the hand schedule of one translation, with the value of each of the user's handles."""

    def __init__(self, fusion: Fusion, translation: Translation) -> None:
        self.schedule = HandSchedule(fusion, translation.helpers, symbolic=translation.given is None)
        self.values = dict(translation.values)

    def take(self, step: DefinitionStep) -> Any:
        result = step.take(self.schedule, self.values)
        if step.results is not None:
            if len(list(leaves(result))) != len(list(leaves(step.results))):
                asked = self.values[step.args[0]]
                stage = owner_of(asked) if isinstance(asked, IterDomain) else stage_of(self.schedule, asked)
                raise ScheduleError(f"{stage} has other axes than it had with symbolic sizes")
            self.values.update(step.pairs(result))
        return result

    def replay(self, steps: Iterable[DefinitionStep]) -> HandSchedule:
        for step in steps:
            if step.kind in (Kind.SCHEDULE, Kind.QUERY):
                try:
                    self.take(step)
                except ScheduleError as error:
                    raise ScheduleError(f"at these sizes, `{step.text}` fails: {error}") from None
        return self.schedule


def stage_of(s: HandSchedule, tv: Value) -> Stage:
    if not isinstance(tv, Value):
        raise ScheduleError(f"expected a tensor, but got {tv!r}")
    if (t := tv.principal or tv.t) not in s.stages:
        raise ScheduleError(f"{t} has no loops any more: it is part of a tensorized sum")
    return s[t]


def owner_of(axis: IterDomain) -> Stage:
    assert isinstance(axis.owner, Stage)
    return axis.owner


def _computed(s: HandSchedule, tv: Value, what: str) -> Stage:
    """Return the stage of a tensor that the kernel computes. Raise for an input or a library's result."""
    if (stage := stage_of(s, tv)) in s.stand_ins:
        raise ScheduleError(f"{stage} is an input or comes from a library, so it has no {what}; use cache_after")
    return stage


def _selected(s: HandSchedule, tensors: Sequence[Value]) -> list[Stage]:
    chosen = {stage for tv in tensors for stage in (stage_of(s, tv), s[tv.t])}
    return [stage for stage in s if stage in chosen or not tensors]


def _refusal(what: object, where: str) -> ScheduleError:
    meaning = f" ({_REFUSED[what]})" if what in _REFUSED else ""
    return ScheduleError(f"{where}: Fusile does not support {what}{meaning}")


def _place(stage: Stage, position: object, slots: int) -> int:
    if not isinstance(position, int) or not -slots <= position < slots:
        raise ScheduleError(f"{stage} has no axis {position!r}: its loops are {list(stage.loop)}")
    return position % slots


# Queries


def axis(s: HandSchedule, tv: Value, index: int) -> IterDomain:
    stage = stage_of(s, tv)
    return stage.loop[_place(stage, index, len(stage.loop))]


def get_loop_domain(s: HandSchedule, tv: Value) -> list[IterDomain]:
    return list(stage_of(s, tv).loop)


def get_logical_domain(s: HandSchedule, tv: Value) -> list[IterDomain]:
    """Return the logical domain. As in nvFuser, it includes the reduced axes."""
    stage = stage_of(s, tv)
    return list(stage.root if set(stage.logical) <= set(stage.root) else stage.start)


def get_root_domain(s: HandSchedule, tv: Value) -> list[IterDomain]:
    stage = stage_of(s, tv)
    return list(stage.source or stage.root)


def _relatives(s: HandSchedule, of: IterDomain, made_it: bool) -> list[list[list[IterDomain]]]:
    """Return the inputs and the outputs of the transform that made an axis, or of the transforms that use it."""
    transforms = history(owner_of(of).loop)
    return [[list(t.inputs), list(t.outputs)] for t in transforms if of in (t.outputs if made_it else t.inputs)]


def _pieces(s: HandSchedule, tv: Value) -> list[Value]:
    """Return the tensors inside a static reshape. Now that the user can name them, they stop being helpers."""
    inside = [t for _, t in tv.pieces[:-1]]
    s.helpers = {t: leader for t, leader in s.helpers.items() if t not in inside}
    return list(map(Value.of, inside))


# The loops of one tensor


def split(s: HandSchedule, tv: Value, position: int, factor: int, inner_split: bool = True) -> None:
    if not isinstance(factor, int):
        raise ScheduleError(f"axis {position} of {stage_of(s, tv)} can be split only by an integer, not by {factor!r}")
    stage_of(s, tv).split(axis(s, tv, position), factor, outer=not inner_split)


def merge(s: HandSchedule, tv: Value, outer: int, inner: int) -> None:
    """Merge two loops. The result takes the position of whichever of them came first."""
    stage, pair = stage_of(s, tv), (axis(s, tv, outer), axis(s, tv, inner))
    first = min(map(stage.loop.index, pair))
    merged = stage.merge(*pair)
    stage.reorder(*[a for a in stage.loop if a is not merged][:first], merged)


def reorder(s: HandSchedule, tv: Value, old2new: dict[int, int]) -> None:
    stage = stage_of(s, tv)
    moved = {_place(stage, new, len(stage.loop)): axis(s, tv, old) for old, new in old2new.items()}
    if len(set(moved.values())) < len(old2new):
        raise ScheduleError(f"{old2new} names an axis of {stage}, or a position, twice")
    others = (a for a in stage.loop if a not in moved.values())
    stage.reorder(*(moved.get(k) or next(others) for k in range(len(stage.loop))))


def parallelize(s: HandSchedule, loop: IterDomain, parallel_type: ParallelType) -> None:
    stage = owner_of(loop)
    if parallel_type not in _PARALLEL:
        raise _refusal(parallel_type, f"cannot parallelize {loop} of {stage}")
    stage.bind({loop: _PARALLEL[parallel_type]})


def set_device_mesh(s: HandSchedule, tv: Value, mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise ScheduleError(f"the mesh of {stage_of(s, tv)} must be a multidevice.DeviceMesh, not {mesh!r}")


def rfactor(s: HandSchedule, tv: Value, axes: Sequence[int]) -> Value:
    stage = stage_of(s, tv)
    chosen = [axis(s, tv, position) for position in (axes if isinstance(axes, Sequence) else [axes])]
    if isinstance(stage.op, Reduce) and (not chosen or stage.reduced.intersection(stage.loop) == set(chosen)):
        raise ScheduleError(
            f"rfactor must take some of the reduced loops of {stage}, and leave some: {list(stage.loop)}"
        )
    return Value.of(s.rfactor(stage, chosen).op.out)


def tensorize(s: HandSchedule, tv: Value, position: int) -> None:
    stage = _computed(s, tv, "loops to tensorize")
    axes = stage.loop[_place(stage, position, len(stage.loop)) :]
    s.tensorize(stage, axes, DP4A if len(axes) == 1 else MMA)


# Memory


def _check_copy(s: HandSchedule, tv: Value, op_type: LoadStoreOpType) -> None:
    if op_type not in (LoadStoreOpType.set, LoadStoreOpType.cp_async, LoadStoreOpType.tma):
        raise _refusal(op_type, f"cannot cache {stage_of(s, tv)}")


def cache_after(s: HandSchedule, tv: Value, op_type: LoadStoreOpType) -> Value:
    """Add a copy that the tensor's consumers read instead. It starts with the tensor's splits and merges."""
    _check_copy(s, tv, op_type)
    copy = s.cache_after(tv.t)
    copy.is_tma = op_type is LoadStoreOpType.tma
    replay(s[tv.t], copy, dict(zip(s[tv.t].logical, copy.root, strict=True)))
    return Value(copy.op.out, tv.shape)


def cache_before(s: HandSchedule, tv: Value, op_type: LoadStoreOpType) -> Value:
    _check_copy(s, tv, op_type)
    _computed(s, tv, "value to cache before it")
    t = tv.principal or tv.t
    s.cache_before(t)
    s[t].is_tma = op_type is LoadStoreOpType.tma
    return Value(s[t].op.inputs[0], tv.shape)


def set_memory_type(s: HandSchedule, tv: Value, memory_type: MemoryType) -> None:
    if memory_type not in _MEMORY:
        raise _refusal(memory_type, f"cannot place {stage_of(s, tv)}")
    if stage_of(s, tv) not in s.stand_ins or memory_type is not MemoryType.global_:
        _computed(s, tv, "other memory than global")
        s[tv.t].memory = _MEMORY[memory_type]


def swizzle(s: HandSchedule, tv: Value, x: int, y: int) -> None:
    _computed(s, tv, "shared memory to swizzle").swizzle(axis(s, tv, x), axis(s, tv, y))


def circular_buffer(s: HandSchedule, tv: Value, number_of_stages: int, prefetch_distance: int) -> None:
    """A negative distance counts back from the number of stages."""
    stage = stage_of(s, tv)
    if not stage.is_tma:
        raise ScheduleError(f"{stage} is no TMA load, so it cannot be a circular buffer")
    if type(number_of_stages) is not int or number_of_stages < 2:
        raise ScheduleError(f"a circular buffer needs two or more stages, but {stage} would have {number_of_stages}")
    if type(prefetch_distance) is not int or not -number_of_stages <= prefetch_distance < number_of_stages:
        raise ScheduleError(f"{stage} has {number_of_stages} stages, so it cannot run {prefetch_distance} ahead")
    stage.circular = number_of_stages, prefetch_distance % number_of_stages


def set_allocation_domain(s: HandSchedule, tv: Value, domain: Sequence[IterDomain], _: bool) -> None:
    """Set the allocation domain. It must hold each element once, as the axes left after some of the transforms do."""
    stage = stage_of(s, tv)
    if not all(isinstance(a, IterDomain) for a in domain):
        raise ScheduleError(f"an allocation domain of {stage} is a list of its axes, not {domain}")
    kept = [a for a in domain if a not in stage.reduced]
    left = list(stage.logical)
    for t in history(kept):
        if set(t.inputs) <= set(left):
            left = [*(a for a in left if a not in t.inputs), *t.outputs]
    if sorted(map(id, left)) != sorted(map(id, kept)):
        raise ScheduleError(f"the axes {kept} do not make up {stage}, whose own are {list(stage.logical)}")
    stage.allocation = tuple(kept)


def strided_order(stage: Stage) -> tuple[int, ...] | None:
    """Return the logical axes from slowest to fastest, or None if the allocation domain does more than order them."""
    stored = stage.allocation or stage.logical
    allocation = tuple(
        uncut(stage, a) for a in stored if a in stage.logical or stage.parallel(a) not in OUTSIDE_KERNELS
    )
    firsts = [a for stored in allocation for a in stored.lineage if a in stage.logical]
    order = tuple(map(stage.logical.index, dict.fromkeys(firsts)))
    at = [index(f"i{k}", a.extent) for k, a in enumerate(stage.logical)]
    offset = layout_offset(allocation, list(zip(stage.logical, at, strict=True)))
    return order if offset is flat([at[k] for k in order], [stage.logical[k].extent for k in order]) else None


# Several tensors


def transform_like(s: HandSchedule, reference: Value, selected: Sequence[Value]) -> None:
    s.transform_like(stage_of(s, reference), _selected(s, selected))


def bounded_transform_backward(
    s: HandSchedule, reference: Value, pos: int, to: Sequence[Value], propagate_parallel_type: bool
) -> None:
    """Give the first `pos` loops of the reference to the tensors between it and `to`, which stay as they are."""
    stage, bounds = stage_of(s, reference), [s[tv.t] if isinstance(tv, Value) else stage_of(s, tv) for tv in to]
    if not bounds:
        raise ScheduleError(f"propagating backward from {stage} needs at least one tensor to stop at")
    between, depth = s.between(bounds, stage), _place(stage, pos, len(stage.loop) + 1)
    s.transform_like(replace(stage, loop=stage.loop[:depth]), between)
    if propagate_parallel_type:
        s.parallelize_like(stage, s.computed(between), depth, set(Parallel) - {stages.VECTOR})


def parallelize_like(
    s: HandSchedule, reference: Value, pos: int, selected: Sequence[Value], types: Sequence[ParallelType]
) -> None:
    stage = stage_of(s, reference)
    kinds = [_PARALLEL[kind] for kind in types if kind in _PARALLEL] if types else list(Parallel)
    chosen, depth = _selected(s, selected), _place(stage, pos, len(stage.loop) + 1)
    s.parallelize_like(stage, s.computed(chosen), depth, kinds)
    if outside := [kind for kind in kinds if kind in OUTSIDE_KERNELS and kind in stage.bindings.values()]:
        s.parallelize_like(stage, [other for other in chosen if other in s.stand_ins], depth, outside)


def loop_domain_like(s: HandSchedule, reference: Value, selected: Sequence[Value]) -> None:
    for tv in selected:
        s.loop_like(stage_of(s, tv), stage_of(s, reference))


def register_exact_mapping(s: HandSchedule, a: IterDomain, b: IterDomain) -> None:
    if not isinstance(a, IterDomain) or not isinstance(b, IterDomain):
        raise ScheduleError("only two axes can be mapped")
    if s.symbolic and None in (a.extent.value, b.extent.value):  # the extents are compared once they are known
        s.registered.append((a, b))
    else:
        s.register(a, b)


def inline_most(s: HandSchedule, selected: Sequence[Value]) -> None:
    chosen = [*s.align_helpers(), *s.computed(_selected(s, selected))]
    s.inline_only({stage: len(stage.loop) for stage in chosen}, most=True)


def inline_at(s: HandSchedule, reference: Value, pos: int, best_effort: bool, selected: Sequence[Value]) -> None:
    """Inline the selected tensors at the position that matches `pos` in the reference.

    The position is checked when the user makes the call, on symbolic sizes. It may be lowered later, at sizes that turn
    an axis into a broadcast. It is also lowered for the operand of a broadcast, to stay outside a loop that the
    broadcast adds.
    """
    s.align_helpers()
    stage = stage_of(s, reference)
    chosen = [other for other in s.computed(_selected(s, selected)) if s.consumers(other)]
    positions = s.positions_like(stage, _place(stage, pos, len(stage.loop) + 1), chosen)
    for other in chosen:
        for consumer in s.consumers(other):
            pairs = enumerate(zip(other.loop, consumer.loop, strict=False))
            positions[other] = min([positions[other], *(k for k, (a, b) in pairs if b.broadcast and not a.broadcast)])
        while positions[other] and other.loop[positions[other] - 1].extent is ONE:
            positions[other] -= 1
    named = {other: p for other, p in positions.items() if other.op.out not in s.helpers}
    helpers = {other: len(other.loop) for other in s.computed() if other.op.out in s.helpers}
    if s.symbolic and not best_effort:
        s.check_positions(named, helpers | positions)
    s.inline_only(helpers | positions, most=False)
