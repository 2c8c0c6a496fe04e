"""Presents Fusile's schedulers and plans under the names of nvFuser's schedulers and heuristic parameters.

In nvFuser a scheduler takes a whole fusion and makes one kernel of it. So a scheduler *can schedule* a definition here
if the segmenter leaves it in one segment, and that segment has plans of the scheduler's kind.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from fusile.aten.support import UPLOAD
from fusile.errors import ScheduleError
from fusile.frontends.nvfuser.enums import SchedulerType
from fusile.frontends.nvfuser.execute.executor import Executor, Prepared, flattened
from fusile.frontends.nvfuser.execute.launch_params import CompileParams, LaunchParams
from fusile.frontends.nvfuser.execute.scheduler_types import scheduler_type
from fusile.frontends.nvfuser.record.steps import Definition
from fusile.frontends.nvfuser.translate.context import DRAWS_A_SEED, MAKES_A_VIEW
from fusile.frontends.nvfuser.translate.fallback import leave_to_aten
from fusile.frontends.nvfuser.translate.translation import Translation
from fusile.ir.expr import FALSE, ZERO
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, LayoutStorage
from fusile.options import Options
from fusile.pipeline import uncompiled_runners
from fusile.runtime.by_hand import excesses
from fusile.schedule.stage import ScheduleState
from fusile.schedulers.elementwise import ElementwisePlan
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.scheduler import Generated, Plan

_MATMUL_OPTIONS = {SchedulerType.matmul: "generated", SchedulerType.expr_eval: "library"}
_RESIZES = ("slice", "pad", "cat")


class HeuristicParams:
    """Holds a plan, whose fields can be read and assigned as attributes, by Fusile's names or by nvFuser's.

    `candidates` has all the plans that the scheduler would try, the best first. One of them can be assigned to `plan`.
    A scheduler that makes no kernel has no plan.
    """

    _ALIASES: ClassVar[Mapping[str, str]] = {"vectorization_factor": "vector_width"}
    __slots__ = ("candidates", "cparams", "lparams", "plan", "scheduler_type")

    def __init__(self, scheduler_type: SchedulerType, plan: Plan | None, candidates: Sequence[Plan] = ()) -> None:
        self.scheduler_type, self.plan, self.candidates = scheduler_type, plan, candidates
        self.lparams, self.cparams = LaunchParams(), CompileParams()

    def __getattr__(self, name: str) -> Any:
        if name in HeuristicParams.__slots__ or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.plan, self._field(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in HeuristicParams.__slots__:
            object.__setattr__(self, name, value)
        else:
            plan: Any = self.plan
            self.plan = replace(plan, **{self._field(name): value})

    def _field(self, name: str) -> str:
        known = list(_values(self.plan))
        if (field := self._ALIASES.get(name, name)) not in known:
            raise AttributeError(f"the plan {self.plan} has no parameter {name!r}; its parameters are {known}")
        return field

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.scheduler_type.name}, {self.plan})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeuristicParams) and repr(self) == repr(other)

    def hash(self) -> int:
        return hash((self.scheduler_type, self.plan))


class PointwiseParams(HeuristicParams):
    _ALIASES: ClassVar[Mapping[str, str]] = {"vectorization_factor": "vector_width", "unroll_factor_inner": "unroll"}
    __slots__ = ()

    def __init__(
        self,
        scheduler_type: SchedulerType = SchedulerType.pointwise,
        plan: Plan | None = None,
        candidates: Sequence[Plan] = (),
    ) -> None:
        super().__init__(scheduler_type, plan or ElementwisePlan(vector_width=1, threads=128, unroll=1), candidates)


class ReductionParams(HeuristicParams):
    _ALIASES: ClassVar[Mapping[str, str]] = {
        "vectorization_factor": "vector_width",
        "unroll_factor_inner_reduction": "vector_width",
        "unroll_factor_top_of_vectorization": "unroll",
        "batches_per_block_inner_reduction": "unroll",
    }
    __slots__ = ()

    @property
    def fastest_dim(self) -> bool:
        return isinstance(self.plan, RowPlan)

    @property
    def persistent_kernel(self) -> bool:
        is_held = not self.looped if self.fastest_dim else self.persistent
        return bool(is_held) and self.scheduler_type is not SchedulerType.reduction


class MatmulParams(HeuristicParams):
    __slots__ = ()


_PARAMS: Mapping[SchedulerType, type[HeuristicParams]] = {
    SchedulerType.pointwise: PointwiseParams,
    SchedulerType.reduction: ReductionParams,
    SchedulerType.inner_persistent: ReductionParams,
    SchedulerType.outer_persistent: ReductionParams,
    SchedulerType.inner_outer_persistent: ReductionParams,
    SchedulerType.matmul: MatmulParams,
}


def _values(plan: Any) -> dict[str, Any]:
    return {f.name: getattr(plan, f.name) for f in fields(plan)} if plan else {}


@dataclass(frozen=True)
class Pinned:
    """What `schedule` has chosen for a definition."""

    scheduler_type: SchedulerType
    plan: Plan | None


class Offer:
    """What one of nvFuser's schedulers would make of a translated definition. It has `plans`, or else a `refusal`."""

    def __init__(self, kind: SchedulerType, definition: Definition, fusion: Fusion, options: Options) -> None:
        if not isinstance(kind, SchedulerType):
            raise ScheduleError(f"expected a SchedulerType, but got {kind!r}")
        self.kind, self.plans = kind, list[Plan]()
        segmented, runners = uncompiled_runners(fusion, {}, _options_for(kind, options))
        calls = [step for step in segmented.steps if isinstance(step, Call) and _computes(step)]
        if not runners:
            is_empty = all(ZERO in t.shape for t in fusion.output_tensors)
            found = [SchedulerType.no_op if is_empty else SchedulerType.expr_eval]
        elif calls or len(runners) > 1:
            reasons = [f"{call.name} is a call ({call.reason})" for call in calls]
            reasons += [reason for segment in runners for reason in segment.cuts.values()]
            self.refusal = f"the definition is more than one kernel: {next(iter(reasons), 'they share no data')}"
            return
        else:
            ((segment, self._runner),) = runners.items()
            self._at = self._runner.specializer.at(tuple(size.evaluate({}) for size in segment.sizes))
            kinds = {plan: scheduler_type(plan, segment.fusion) for plan in self._runner.plans(self._at)}
            if kind is SchedulerType.resize and any(step.origin.op in _RESIZES for step in definition.math):
                kind = SchedulerType.pointwise
            self.plans = [plan for plan in kinds if kinds[plan] is kind]
            found = list(dict.fromkeys(kinds.values()))
        self.refusal = "" if kind in found else f"the definition is for {' or '.join(k.name for k in found)}"

    @staticmethod
    def of(kind: SchedulerType, definition: Definition, inputs: Iterable[Any]) -> Offer:
        if definition.placements:
            raise ScheduleError("a definition with streams or meshes has no single scheduler; use execute")
        executor = Executor(definition, Options.parse())
        return Offer(kind, definition, executor.translated(flattened(inputs)), executor.options)

    def best(self) -> HeuristicParams:
        """Return the parameters of the best plan that fits the device."""
        self._accept()
        if not self.plans:
            return HeuristicParams(self.kind, None)
        problems = []
        for plan in self.plans:
            try:
                self.generate(plan)
            except ScheduleError as problem:
                problems.append(problem)
            else:
                return _PARAMS.get(self.kind, HeuristicParams)(self.kind, plan, self.plans)
        raise problems[0]

    def generate(self, plan: Plan | None) -> Generated | None:
        """Lower a plan, which the user may have changed. Raise ScheduleError if it cannot run."""
        self._accept()
        if not self.plans:
            return None
        if plan is None or type(plan) is not type(self.plans[0]):
            raise ScheduleError(f"the plan is {plan}, but this definition takes one like {self.plans[0]}")
        if plan not in self.plans:
            self._check_fields(plan)
        device = self._runner.context.device
        try:
            generated = plan.generate(self._at.analysis, True)
        except ScheduleError as error:
            raise ScheduleError(f"{plan} cannot be lowered: {error}") from None
        if generated.kernel.requires is FALSE:
            raise ScheduleError(f"{plan} holds too few elements for these sizes; raise `unroll` or the threads")
        state = generated.schedule
        if isinstance(state, ScheduleState) and (problem := next(excesses(generated.kernel, state, device), None)):
            raise ScheduleError(f"{plan} does not fit the device: {problem}")
        return generated

    def _accept(self) -> None:
        if self.refusal:
            raise ScheduleError(f"the scheduler {self.kind.name} cannot take this definition: {self.refusal}")

    def _check_fields(self, plan: Plan) -> None:
        """Check a plan that the scheduler did not list.

        Any count or flag may be tried, because lowering proves the kernel right. That proof does not cover tensor cores
        or the order of a load and a store to one address, so such kernels take only the listed plans.
        """
        if self.kind is SchedulerType.matmul or self._runner.fusion.overwritten:
            raise ScheduleError(f"{plan} must be one of the `candidates`, as for any matmul or aliased output")
        listed = [_values(other) for other in self.plans]
        for name, value in _values(plan).items():
            kind = type(listed[0][name])
            if kind is int:
                is_valid = type(value) is int and value >= 1
            else:
                is_valid = type(value) is kind is bool or any(value == other[name] for other in listed)
            if not is_valid:
                raise ScheduleError(f"`{name}` cannot be {value!r} in {plan}")


def _options_for(kind: SchedulerType, options: Options) -> Options:
    return replace(options, matmul=_MATMUL_OPTIONS.get(kind, options.matmul), autotune=False)


def _computes(call: Call) -> bool:
    """Return whether a call does work of its own, rather than prepare an argument of a kernel."""
    return call.reason not in (UPLOAD, DRAWS_A_SEED, MAKES_A_VIEW) and not isinstance(call, LayoutStorage)


class PinnedExecutor(Executor):
    """Runs a definition with one plan, which is checked again for each set of sizes."""

    def __init__(self, definition: Definition, options: Options, pinned: Pinned) -> None:
        self._pinned, self._unpinned = pinned, options
        plans: dict[object, Plan] = {type(pinned.plan): pinned.plan} if pinned.plan else {}
        super().__init__(definition, replace(_options_for(pinned.scheduler_type, options), pinned_plans=plans))
        self._has_fixed_sizes = True

    def _prepare(self, translation: Translation, translated: Fusion, inputs: Sequence[Any]) -> Prepared:
        offer = Offer(self._pinned.scheduler_type, self.definition, leave_to_aten(translated), self._unpinned)
        offer.generate(self._pinned.plan)
        return super()._prepare(translation, translated, inputs)
