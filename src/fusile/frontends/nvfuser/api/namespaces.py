"""Defines `fd.ops` and `fd.sched`. Each call is recorded in the definition that its tensors belong to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from fusile.errors import ScheduleError
from fusile.frontends.nvfuser import ops  # noqa: F401
from fusile.frontends.nvfuser.api.fusion import Fusion, active_fusion
from fusile.frontends.nvfuser.api.handles import TensorView, Val
from fusile.frontends.nvfuser.enums import ParallelType, SchedulerType
from fusile.frontends.nvfuser.execute.heuristics import HeuristicParams, Offer, Pinned
from fusile.frontends.nvfuser.ops.views import static_reshape
from fusile.frontends.nvfuser.record.recorder import Recorder
from fusile.frontends.nvfuser.record.steps import Kind
from fusile.frontends.nvfuser.schedule import steps
from fusile.frontends.nvfuser.translate.context import OPS
from fusile.ir.ops import leaves


def _active() -> Recorder:
    return active_fusion()._record


class _Namespace:
    def __init__(self, record: Callable[[], Recorder] = _active) -> None:
        self._record = record

    def _take(self, kind: Kind, callee: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        held = next((x._record for x in leaves((args, kwargs)) if isinstance(x, Val)), None)
        return (held or self._record()).take(kind, callee, function, *args, **kwargs)


class Ops(_Namespace):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"there is no op named {name!r}")
        return partial(self._take, Kind.MATH, f"fd.ops.{name}", OPS[name])

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        def is_static(x: object) -> bool:
            return all(n.value is not None for n in x._first.shape) if isinstance(x, TensorView) else type(x) is int

        function = static_reshape if all(map(is_static, leaves((args, kwargs)))) else OPS["reshape"]
        return self._take(Kind.MATH, "fd.ops.reshape", function, *args, **kwargs)

    def __dir__(self) -> list[str]:
        return list(OPS)


class Sched(_Namespace):
    """A scheduling call applies to all tensors, unless `selected_tensors` names some."""

    def _schedule(self, function: Callable[..., Any], *args: Any) -> None:
        self._take(Kind.SCHEDULE, f"fd.sched.{function.__name__}", function, *args)

    def transform_like(self, reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()) -> None:
        self._schedule(steps.transform_like, reference_tv, list(selected_tensors))

    def bounded_transform_backward(
        self, reference_tv: TensorView, pos: int, to: Sequence[TensorView], propagate_parallel_type: bool = False
    ) -> None:
        """Give the reference's first `pos` loops to its producers, back to the tensors `to` but not to those."""
        self._schedule(steps.bounded_transform_backward, reference_tv, pos, list(to), propagate_parallel_type)

    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Sequence[TensorView] = (),
        selected_parallel_types: Collection[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        types = sorted(selected_parallel_types, key=str)
        self._schedule(steps.parallelize_like, reference_tv, pos, list(selected_tensors), types)

    def loop_domain_like(self, reference_tv: TensorView, selected_tensors: Sequence[TensorView]) -> None:
        """Give tensors the reference's loop domain, with a clone of each axis that they lack or broadcast."""
        self._schedule(steps.loop_domain_like, reference_tv, list(selected_tensors))

    def inline_most(self, selected_tensors: Sequence[TensorView] = ()) -> None:
        self._schedule(steps.inline_most, list(selected_tensors))

    def inline_at(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Sequence[TensorView] = (),
    ) -> None:
        self._schedule(steps.inline_at, reference_tv, pos, best_effort, list(selected_tensors))

    def warp_specialize(
        self,
        tv: TensorView,
        number_of_stages: int,
        prefetch_distance: int,
        parallel_type: ParallelType,
        num_registers: tuple[int, int] | None = None,
    ) -> None:
        """Make a TMA load a circular buffer. The threads that compute also issue it, so no warps are added."""
        if parallel_type not in (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z):
            raise ScheduleError(f"the loads of {tv!r} take a dimension of the block, not {parallel_type}")
        tv.circular_buffer(number_of_stages, prefetch_distance)

    # The automatic schedulers

    def can_schedule(self, fusion: Fusion, scheduler_type: SchedulerType, inputs: Iterable[Any]) -> tuple[bool, str]:
        """Return whether the scheduler can make one kernel of the fusion for these inputs, and if not, why."""
        refusal = Offer.of(scheduler_type, fusion._complete(), inputs).refusal
        return not refusal, refusal

    def find_compatible_schedulers(self, fusion: Fusion, inputs: Iterable[Any]) -> list[SchedulerType]:
        inputs = list(inputs)
        return [kind for kind in SchedulerType if self.can_schedule(fusion, kind, inputs)[0]]

    def compute_heuristics(
        self, fusion: Fusion, scheduler_type: SchedulerType, inputs: Iterable[Any]
    ) -> HeuristicParams:
        """Return the plan that the scheduler would choose for these inputs."""
        return Offer.of(scheduler_type, fusion._complete(), inputs).best()

    def schedule(
        self,
        fusion: Fusion,
        scheduler_type: SchedulerType,
        inputs: Iterable[Any] | HeuristicParams = (),
        heuristic_params: HeuristicParams | None = None,
    ) -> HeuristicParams:
        """Pin a plan for `manual_execute`: either the given parameters, or the best ones for the given inputs."""
        if isinstance(inputs, HeuristicParams):
            params = inputs
        else:
            params = heuristic_params or self.compute_heuristics(fusion, scheduler_type, inputs)
        if params.scheduler_type is not scheduler_type:
            raise ScheduleError(f"the scheduler is {scheduler_type}, but the parameters are {params}")
        fusion._pin(Pinned(scheduler_type, params.plan))
        return params
