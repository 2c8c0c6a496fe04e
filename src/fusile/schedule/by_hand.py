"""A user's schedule of a whole program, and its division into kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.combiners import SUM
from fusile.ir.device import WARP
from fusile.ir.expr import ZERO
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Elementwise, IndexMap, Op, Reduce, Scan, Tensor, Write
from fusile.ir.segments import Segment, Segmented
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import (
    CONCURRENT,
    GRID,
    OUTSIDE_KERNELS,
    THREAD_X,
    THREADS,
    VECTOR,
    Memory,
    ScheduleState,
    Stage,
)


class HandSchedule(Schedule):
    """The schedule that a user writes for a whole `FusionDefinition`, which may become several kernels.

    Inputs, views and the results of calls are *hosted*: the host program provides them. Each has a stand-in, which is a
    stage that relates axes but computes nothing.

    `helpers` has the tensors inside a composite op, which the user cannot name and so cannot schedule. Each is
    scheduled like the tensor that it maps to, or like its first consumer if that is None.
    """

    def __init__(self, program: Fusion, helpers: Mapping[Tensor, Tensor | None], symbolic: bool) -> None:
        self.program, self.helpers, self.symbolic = program, helpers, symbolic
        self.hosted = {t: op for op in program.ops if _is_hosted(op) for t in op.outputs}
        ops = [*map(_stand_in, program.input_tensors)]
        for op in program.ops:
            if _is_hosted(op):
                ops += [_stand_in(t, op) for t in op.outputs]
            else:
                ops.append(op)
        super().__init__(Fusion((), tuple(ops), ()))
        self.stand_ins = {self[t] for t in (*program.input_tensors, *self.hosted)}
        self.layouts = {op.out: op.target for op in program.ops if isinstance(op, Write) and op.is_layout}
        for t in (*program.input_tensors, *self.hosted, *program.output_tensors, *self.layouts):
            self[t].memory = Memory.GLOBAL

    def __str__(self) -> str:
        def show(stage: Stage) -> str:
            if stage not in self.stand_ins:
                return stage.describe()
            return f"{stage} = {self.hosted.get(stage.op.out, 'input')}\n    {stage.describe_loops()}"

        return "\n".join(map(show, self))

    def computed(self, stages: Iterable[Stage] | None = None) -> list[Stage]:
        """Return the stages that are not stand-ins."""
        return [stage for stage in (self if stages is None else stages) if stage not in self.stand_ins]

    def between(self, firsts: Sequence[Stage], last: Stage) -> list[Stage]:
        """Return the stages on the paths from any of `firsts` to `last`, without those themselves."""
        after, before = set(firsts), {last}
        for stage in self:
            if not after.isdisjoint(self.producers(stage)):
                after.add(stage)
        for stage in reversed(list(self)):
            if stage in before and stage not in firsts:
                before.update(self.producers(stage))
        return [stage for stage in self if stage in after and stage in before and stage not in (*firsts, last)]

    def inline_only(self, limits: Mapping[Stage, int], *, most: bool) -> None:
        """Inline only these stages, up to their limits: as deeply as is legal, or with `most` as deeply
        as is useful.
        """
        limits = {stage: stage.position for stage in self} | dict(limits)
        if most:
            self.inline_most(limits)
        else:
            self.inline_at(self.deepest(limits))

    def align_helpers(self) -> list[Stage]:
        """Schedule each helper like the tensor that it serves, and return the stages that must be inlined for that."""
        aligned = []
        for stage in reversed(self.computed()):
            leader = self.helpers.get(stage.op.out)
            if stage.op.out not in self.helpers or (stage.memory is Memory.SHARED and not leader):
                continue
            reference = self[leader] if leader else next(iter(self.consumers(stage)), None)
            if reference and not (stage.reduced and (stage.loop != stage.root or stage.bindings)):
                if reference.loop != reference.root or stage.loop != stage.root:
                    self.transform_like(reference, [stage])
                if reference.bindings or stage.bindings:
                    stage.bindings = {}
                    self.parallelize_like(reference, [stage], kinds=CONCURRENT)
            aligned.append(self[leader] if leader else stage)
        return aligned

    def divide(self) -> tuple[Segmented, dict[Segment, ScheduleState]]:
        """Divide the schedule into kernels and calls.

        A kernel ends wherever a tensor is read back from global memory.
        """
        self._check_divisible()
        inlined = self.align_helpers()
        # A mapping may lead through a stage that ends up in another kernel, so each group is spelled out.
        if self.registered:
            exact = IdModel(self).exact
            groups = exact.groups()
            self.registered = [(a, b) for a in {exact.find(a) for a, _ in self.registered} for b in groups[a]]
        hosted = [op for op in self.program.pruned().ops if _is_hosted(op)]
        needed = [*self.program.output_tensors, *(t for op in hosted for t in op.inputs)]
        with self._before_inlining() as positions:
            for stage in self.computed():
                if any(stage.parallel(axis) in GRID for axis in stage.loop if axis in stage.reduced):
                    positions[self._finish_later(stage, needed)] = positions.pop(stage)
            for t in dict.fromkeys(needed):
                stage = self[t]
                if stage in self.stand_ins:
                    continue
                if positions.get(stage) or isinstance(stage.op, Scan):
                    inlined.append(self._store(t))
                self[t].memory = Memory.GLOBAL
        for stage in self:
            if stage.memory is Memory.GLOBAL and stage.position:  # It is inlined, so its consumers have it at hand.
                stage.memory = Memory.REGISTER
        results = (t for op in hosted for t in op.outputs)
        self.fusion = replace(self.fusion, outputs=(*needed, *results)).pruned()
        self.stages = {t: self[t] for t in self.fusion.producers}
        if on_chip := [s for s in inlined if s.op.out in self.stages and s.memory is not Memory.GLOBAL]:
            self.inline_only({stage: len(stage.loop) for stage in on_chip}, most=True)
        return self._steps(hosted)

    def _check_divisible(self) -> None:
        for op in self.program.ops:
            if isinstance(op, Write) and not op.is_layout:
                raise ScheduleError(f"{op.origin.op} cannot be scheduled by hand; run this definition with execute")
        for stage in self:
            if not set(OUTSIDE_KERNELS).isdisjoint(stage.bindings.values()):
                raise ScheduleError(
                    f"{stage} is bound to a stream or a mesh, but no tensor of the definition is cut by that"
                )
        for t in self.hosted:
            if self[t] not in self.stand_ins:
                raise ScheduleError(f"{t} comes from a library, so rfactor cannot divide its sum")

    @contextmanager
    def _before_inlining(self) -> Iterator[dict[Stage, int]]:
        """Undo all inlining for a while, so that stages can be added. The yielded positions are restored afterwards."""
        positions = {stage: stage.position for stage in self}
        for stage in self:
            stage.position = 0
        yield positions
        for stage, position in positions.items():
            stage.position = position

    def _finish_later(self, stage: Stage, stored: list[Tensor]) -> Stage:
        """Split a grid reduction, so that each block stores a partial result. Return the stage that reduces those."""
        out = stage.op.out
        if not set(stage.logical) <= set(stage.root):
            raise ScheduleError(f"{stage} comes from rfactor; only the last step of a reduction can span the grid")
        self.rfactor(stage, [a for a in stage.loop if a in stage.reduced and stage.parallel(a) not in GRID])
        stage.memory, final = Memory.GLOBAL, self[out]
        final.bindings = {axis: how for axis, how in final.bindings.items() if axis not in final.reduced}
        if out in stored and not self.consumers(final) and set(THREADS).isdisjoint(final.bindings.values()):
            innermost = next(axis for axis in reversed(final.loop) if axis in final.reduced)
            _, lanes = final.split(innermost, WARP)
            final.bind({lanes: THREAD_X})
        return final

    def _store(self, t: Tensor) -> Stage:
        """Keep `t` on the chip for its consumers, and write out a copy. Return the stage that computes it."""
        stage = self.store_a_copy(t)
        self.parallelize_like(stage, [self[t]], kinds=[VECTOR])
        return stage

    def _steps(self, hosted: list[Op]) -> tuple[Segmented, dict[Segment, ScheduleState]]:
        """Make one kernel of all the stored tensors that wait for the same number of earlier kernels."""
        stored = [stage for stage in self.computed() if stage.memory is Memory.GLOBAL]
        levels: dict[Tensor, int] = {}  # This many kernels must end before each tensor can be computed.
        for t, op in self.fusion.producers.items():
            operands = self.hosted[t].inputs if t in self.hosted else op.inputs
            levels[t] = max((levels[x] + (self[x] in stored) for x in operands), default=0)
        bases: dict[Tensor, Tensor] = {}
        for view in (op for op in hosted if isinstance(op, IndexMap)):
            bases[view.out] = bases.get(view.source, view.source)

        kernels, steps = {}, list[Segment | Call]()
        calls = [op for op in hosted if isinstance(op, Call)]
        for level in range(max(levels.values(), default=0) + 1):
            steps += [call for call in calls if any(levels.get(t) == level for t in call.outputs)]
            if stages := [stage for stage in stored if levels[stage.op.out] == level]:
                state = self._kernel(stages)
                inputs = tuple(bases.get(t, t) for t in state.fusion.input_tensors)
                origins = tuple(dict.fromkeys(op.origin for op in state.fusion.ops))
                outputs = tuple(self.layouts.get(t, t) for t in state.fusion.output_tensors)
                filled = frozenset(outputs) & {*self.layouts.values()}
                segment = Segment(state.fusion, inputs, outputs, (), origins, filled)
                steps.append(segment)
                kernels[segment] = state
        steps += (call for call in calls if call.mutates)
        return Segmented(self.program, tuple(steps), {t: (base, ZERO) for t, base in bases.items()}), kernels

    def _kernel(self, stored: list[Stage]) -> ScheduleState:
        """Return the schedule of the kernel that stores these stages.

        Each kernel recomputes the on-chip values it needs.
        """
        outputs = tuple(t for stage in stored for t in stage.op.outputs)
        ops = tuple(s.op for s in self.computed() if s in stored or s.memory is not Memory.GLOBAL)
        fusion = Fusion((), ops, outputs).pruned()
        inputs = dict.fromkeys(t for op in fusion.ops for t in op.inputs if t not in fusion.producers)
        for stage in stored:
            stage.allocation = None  # In global memory, the strides describe the layout.
        return ScheduleState(
            replace(fusion, inputs=tuple(inputs)), {t: self[t] for t in fusion.producers}, self.registered
        )


def _is_hosted(op: Op) -> bool:
    return isinstance(op, Call) or (isinstance(op, IndexMap) and op.alias)


def _stand_in(t: Tensor, op: Op | None = None) -> Op:
    """Return an op that only gives `t` its axes.

    For a library matmul it is a reduction, so that it has a K axis too.
    """
    if isinstance(op, Call) and op.labels and op.labels[0][-1:] not in f".{op.labels[-1]}":
        extents, axes = (*t.shape, op.inputs[0].shape[-1]), (len(t.shape),)
        return Reduce(outputs=(t,), combiner=SUM, operands=(constant(0, t.dtype),), extents=extents, axes=axes)
    return Elementwise(outputs=(t,), function=COPY, operands=(constant(0, torch.bool),))
