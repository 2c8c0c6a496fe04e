"""`Schedule`, with the primitives that relate stages to each other. `Stage` has those for the loops of one op."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fusile.errors import ScheduleError
from fusile.ir.dtypes import short_name
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.mma import Instruction, matmul_operands
from fusile.ir.ops import Call, Elementwise, Reduce, Shape, Tensor, dense_strides
from fusile.schedule.domain import IterDomain
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.inlining import MaxPosCalculator
from fusile.schedule.propagation import Twins, bind_like, cross, crossings, replay, replay_with_places
from fusile.schedule.stage import FRAGMENT, TMA, Memory, Parallel, ScheduleState, Stage


class Schedule(ScheduleState):
    """The schedule of one kernel, which starts with a separate serial loop nest for each op.

    The primitives change it in place. Caches must be added first, loops are transformed next, and inlining comes last.
    """

    def __init__(self, fusion: Fusion) -> None:
        super().__init__(fusion, {}, [])
        for op in fusion.ops:
            if isinstance(op, Call):
                raise ScheduleError(f"a kernel cannot hold the call of {op.name}")
            self._adopt(Stage.of(op))
        for t in fusion.output_tensors:
            if t not in self.stages or fusion.output_tensors.count(t) > 1:
                raise ScheduleError(f"the output {t} is an input, or is given twice")
            if self.fusion.consumers[t] or len(self[t].op.outputs) > 1:
                self.store_a_copy(t)
            self[t].memory = Memory.GLOBAL

    def _adopt(self, stage: Stage) -> Stage:
        self.stages.update(dict.fromkeys(stage.op.outputs, stage))
        return stage

    def _copy_of(self, t: Tensor, suffix: str) -> Tensor:
        name = t.name + suffix
        while any(other.name == name for other in self.stages):
            name += suffix
        return replace(t, name=name, strides=dense_strides(t.shape), overwrites="")

    def _insert(
        self, new: Stage, after: Stage | None, rewired: Mapping[Tensor, Tensor], stages: Iterable[Stage]
    ) -> Stage:
        """Insert a stage after another, or first if `after` is None, and replace tensors in the ops of `stages`."""
        order = list(self)
        self._check_not_inlined("caches and rfactor")
        order.insert(order.index(after) + 1 if after else 0, new)
        self._rewire(rewired, stages, order)
        return new

    def _check_not_inlined(self, steps: str) -> None:
        if inlined := next((stage for stage in self if stage.position), None):
            raise ScheduleError(f"{steps} must come before inlining, but {inlined} is inlined already")

    def _rewire(self, tensors: Mapping[Tensor, Tensor], stages: Iterable[Stage], order: Sequence[Stage] = ()) -> None:
        order = order or list(self)
        for stage in stages:
            stage.op = stage.op.rewire(tensors)
        self.stages = {t: stage for stage in order for t in stage.op.outputs}
        self.fusion = replace(self.fusion, ops=tuple(stage.op for stage in order))

    # Caches

    def cache_after(self, t: Tensor, memory: Memory = Memory.REGISTER) -> Stage:
        """Add a copy of `t` that its consumers read instead, and return the copy's stage."""
        cached = self._copy_of(t, "_read")
        stage = self._copy(t, cached)
        stage.memory = memory
        consumers = [self[op.out] for op in self.fusion.consumers[t]]
        return self._insert(stage, self.stages.get(t), {t: cached}, consumers)

    def cache_before(self, t: Tensor, memory: Memory = Memory.REGISTER) -> Stage:
        """Compute `t` into a new tensor, and make `t` a copy of that. Return the stage that computes."""
        cached, producer = self._copy_of(t, "_value"), self[t]
        copy = self._copy(cached, t)
        copy.memory = producer.memory
        replay_with_places(producer, copy, dict(zip(producer.logical, copy.root, strict=True)))
        self._insert(copy, producer, {t: cached}, [producer])
        producer.memory = memory
        return producer

    def store_a_copy(self, t: Tensor) -> Stage:
        """Do what `cache_before` does, but let the consumers of `t` read the new tensor."""
        producer = self.cache_before(t, Memory.SHARED if self[t].memory is Memory.SHARED else Memory.REGISTER)
        self._rewire({t: self[t].op.inputs[0]}, self.consumers(self[t]))
        return producer

    @staticmethod
    def _copy(source: Tensor, out: Tensor) -> Stage:
        return Stage.of(Elementwise(outputs=(out,), function=COPY, operands=(source,)))

    def rfactor(self, stage: Stage, axes: Sequence[IterDomain]) -> Stage:
        """Reduce in two steps: `stage` reduces the loops `axes` into partial results, and a new stage reduces those.

        For a sum over loops (serial, threads), `rfactor(stage, [serial])` leaves one partial sum for each thread. The
        stage of the first step is returned.
        """
        op = stage.op
        if not isinstance(op, Reduce) or not set(axes) <= stage.reduced & set(stage.loop):
            raise ScheduleError(f"{list(axes)} are not reduced loops of {stage}")
        if stage.logical != tuple(axis for axis in stage.root if axis not in stage.reduced):
            raise ScheduleError(f"{stage} holds partial results already; apply rfactor to the stage that reduces them")
        kept = [axis for axis in stage.loop if axis in stage.reduced and axis not in axes]
        logical = (*kept, *stage.logical)
        shape = tuple(axis.extent for axis in logical)
        partials = tuple(self._copy_of(replace(t, shape=shape), "_partial") for t in op.outputs)
        final = Stage.of(replace(op, operands=partials, extents=shape, axes=tuple(range(len(kept)))))
        final.memory = stage.memory
        replay_with_places(stage, final, dict(zip(logical, final.root, strict=True)))
        self._insert(final, stage, dict(zip(op.outputs, partials, strict=True)), [stage])
        stage.logical, stage.start, stage.memory = logical, stage.loop, Memory.REGISTER
        stage.reduced -= set(kept)
        return stage

    def tensorize(self, stage: Stage, axes: Sequence[IterDomain], instruction: Instruction) -> None:
        """Replace the innermost loops of a matmul by one instruction.

        The sum absorbs the multiply, whose stage is removed.
        """
        self._check_not_inlined("tensorize")
        op, pair = stage.op, matmul_operands(stage.op, self.fusion.producers, converted=True)
        if pair is None or pair[0].dtype not in instruction.types or not isinstance(op, Reduce):
            types = " or ".join(map(short_name, instruction.types))
            raise ScheduleError(
                f"{stage} is no sum of the exact products of two tensors of {types}, as {instruction} needs"
            )
        tried = replace(stage, op=replace(op, operands=pair), instruction=instruction)
        tried.bind(dict.fromkeys(axes, FRAGMENT))
        tried.fragment()
        stage.op, stage.instruction, stage.bindings = tried.op, instruction, tried.bindings
        self._rewire({}, [])
        self._forget(op.inputs[0])

    def _forget(self, t: Tensor) -> None:
        """Remove the stage of `t` if nothing needs it, and so on for those of its operands."""
        if t in self.stages and not self.fusion.consumers[t] and self[t].memory is not Memory.GLOBAL:
            gone = self[t]
            self._rewire({}, [], [stage for stage in self if stage is not gone])
            for operand in gone.op.inputs:
                self._forget(operand)

    # Ending a kernel early

    def export(self, t: Tensor, strides: Shape) -> tuple[Stage, Twins]:
        """Add an output that is a copy of `t` and is scheduled like it, such as a workspace of partial results."""
        out = replace(self._copy_of(t, "s"), strides=strides)
        stage = self._copy(t, out)
        stage.memory = Memory.GLOBAL
        twins = replay_with_places(self[t], stage, dict(zip(self[t].logical, stage.root, strict=True)))
        self._insert(stage, self[t], {}, [])
        self.fusion = replace(self.fusion, outputs=(*self.fusion.outputs, out))
        return stage, twins

    def drop(self, outputs: Sequence[Tensor]) -> None:
        """Remove outputs, and the stages that only they need."""
        kept = tuple(t for t in self.fusion.output_tensors if t not in outputs)
        self.fusion = self.fusion.part_for(kept)
        self.stages = {t: self.stages[t] for t in self.fusion.producers}

    # Propagation

    def register(self, a: IterDomain, b: IterDomain) -> None:
        """Declare that two axes are exactly the same, although no flow of data says so."""
        if a.extent is not b.extent:
            raise ScheduleError(f"{a.title} and {b.title} cannot be the same axis: their extents differ")
        self.registered.append((a, b))

    def propagate(self, reference: Stage, stages: Iterable[Stage] | None = None) -> dict[Stage, Twins]:
        """Give the stages that are not yet scheduled the reference's splits, merges, order, threads and blocks.

        The result tells, for each stage, which of its axes follows each axis of the reference.
        """
        fresh = [s for s in (self if stages is None else stages) if s.loop == s.root and not s.bindings]
        twins = self.transform_like(reference, fresh)
        for stage, ours in twins.items():
            bind_like(reference, stage, ours)
        return twins

    def transform_like(self, reference: Stage, stages: Iterable[Stage]) -> dict[Stage, Twins]:
        """Give stages the reference's splits, merges and order.

        Their own transforms are kept where they do not clash.
        """
        find, theirs = IdModel(self).broadcast.find, reference.axes()
        steps = crossings(self, reference, find)
        twins = {reference: {axis: axis for axis in theirs}}
        for stage in (stage for stage in stages if stage is not reference and not stage.fixed):
            earlier, bindings = stage.transforms(), stage.bindings
            stage.loop, stage.bindings = stage.start, {}
            ours = {find(axis): axis for axis in stage.loop}
            self.registered += cross(stage, steps, find, ours)
            twins[stage] = replay(reference, stage, {a: ours.pop(find(a)) for a in theirs if find(a) in ours})
            following = set(twins[stage].values())
            for t in earlier:
                if following.isdisjoint(t.inputs) and set(stage.loop).issuperset(t.inputs) and not t.reshapes:
                    stage.apply(t.rule, *t.inputs)
            stage.bindings = {axis: how for axis, how in bindings.items() if axis in stage.loop}
        return twins

    def parallelize_like(
        self,
        reference: Stage,
        stages: Iterable[Stage],
        depth: int | None = None,
        kinds: Collection[Parallel] = tuple(Parallel),
    ) -> None:
        """Copy the bindings of the reference's first `depth` loops to the loops that line up with them,
        if of `kinds`. Only a TMA copy takes a binding to TMA.
        """
        model = IdModel(self)
        wanted = [axis for axis in reference.loop[:depth] if reference.parallel(axis) in {*kinds} - {FRAGMENT}]
        for stage in stages:
            offered = [axis for axis in wanted if stage.is_tma or reference.parallel(axis) is not TMA]
            found = {axis: next((b for b in offered if model.correspond(axis, b)), None) for axis in stage.loop}
            stage.bind({axis: reference.parallel(match) for axis, match in found.items() if match})

    def loop_like(self, stage: Stage, reference: Stage) -> None:
        """Give a stage exactly the reference's loops, with a clone of each real axis that it lacks or broadcasts."""
        if stage.loop != stage.root or stage.bindings or stage.reduced:
            raise ScheduleError(f"{stage} is a reduction, or is scheduled already")
        find = IdModel(self).exact.find
        ours = {find(axis): axis for axis in stage.root if not axis.broadcast}
        if not ours.keys() <= set(map(find, reference.root)):
            raise ScheduleError(f"{reference} lacks some of the axes {list(stage.root)} of {stage}")
        stage.start = stage.loop = tuple(
            ours.get(find(a)) or IterDomain(a.name, a.extent, a.broadcast, owner=stage) for a in reference.root
        )
        self.registered += [pair for pair in zip(stage.loop, reference.root, strict=True) if pair[0] not in stage.root]
        replay_with_places(reference, stage, dict(zip(reference.root, stage.loop, strict=True)))

    # Inlining

    def inline_most(self, limits: Mapping[Stage, int] | None = None) -> None:
        """Inline every stage as deeply as is useful, but no deeper than its limit."""
        calculator = MaxPosCalculator(self)
        self._inline(calculator.max_positions(limits or {}, most=True), calculator)

    def inline_at(self, positions: Mapping[Stage, int]) -> None:
        """Let each stage share its first loops with its consumers."""
        self.check_positions(positions, positions)
        self._inline(positions, MaxPosCalculator(self))

    def check_positions(self, positions: Mapping[Stage, int], limits: Mapping[Stage, int]) -> None:
        """Raise unless stages can be inlined at `positions`, while the others go up to their `limits` or stay as they
        are.
        """
        deepest = self.deepest({stage: limits.get(stage, stage.position) for stage in self})
        for stage, position in positions.items():
            if not 0 <= position <= deepest[stage]:
                raise ScheduleError(
                    f"{stage} cannot be inlined at {position}, only up to {max(deepest[stage], 0)}: its loops are "
                    f"{list(stage.loop)}, and the next one is reduced, a vector, a box, needed after a reduction "
                    "over it, or unlike a consumer's"
                )

    def deepest(self, limits: Mapping[Stage, int]) -> dict[Stage, int]:
        """Return the deepest legal inline position of each stage, up to its limit."""
        return MaxPosCalculator(self).max_positions(limits)

    def positions_like(self, reference: Stage, depth: int, stages: Iterable[Stage]) -> dict[Stage, int]:
        """Count the outer loops of each stage that line up, in order, with some of the reference's first `depth`."""
        model, positions = IdModel(self), {}
        for stage in stages:
            # All the stage's loops draw on this one iterator, which keeps the matches in order.
            theirs = iter(reference.loop[:depth])
            matches = (any(model.correspond(a, b) for b in theirs) for a in stage.loop)
            positions[stage] = len(list(itertools.takewhile(bool, matches)))
        return positions

    def _inline(self, positions: Mapping[Stage, int], calculator: MaxPosCalculator) -> None:
        for stage, position in positions.items():
            stage.position = max(stage.position, position)
            for consumer in self.consumers(stage):
                shared = calculator.consumer_position(stage, consumer)
                consumer.max_producer_position = max(consumer.max_producer_position, shared)
