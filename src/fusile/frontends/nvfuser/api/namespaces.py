"""Defines `fd.ops` and `fd.sched`. Each call is recorded in the definition that its tensors belong to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser import ops  # noqa: F401
from fusile.frontends.nvfuser.api.handles import TensorView, Val
from fusile.frontends.nvfuser.enums import ParallelType
from fusile.frontends.nvfuser.record.recorder import Recorder
from fusile.frontends.nvfuser.record.steps import Kind
from fusile.frontends.nvfuser.schedule import steps
from fusile.frontends.nvfuser.translate.context import OPS
from fusile.ir.ops import leaves


def _outside() -> Recorder:
    raise DefinitionError("this call names no tensor, so it must go through a FusionDefinition")


class _Namespace:
    def __init__(self, record: Callable[[], Recorder] = _outside) -> None:
        self._record = record

    def _take(self, kind: Kind, callee: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        held = next((x._record for x in leaves((args, kwargs)) if isinstance(x, Val)), None)
        return (held or self._record()).take(kind, callee, function, *args, **kwargs)


class Ops(_Namespace):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"there is no op named {name!r}")
        return partial(self._take, Kind.MATH, f"fd.ops.{name}", OPS[name])

    def __dir__(self) -> list[str]:
        return list(OPS)


class Sched(_Namespace):
    """A scheduling call applies to all tensors, unless `selected_tensors` names some."""

    def _schedule(self, function: Callable[..., Any], *args: Any) -> None:
        self._take(Kind.SCHEDULE, f"fd.sched.{function.__name__}", function, *args)

    def transform_like(self, reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()) -> None:
        self._schedule(steps.transform_like, reference_tv, list(selected_tensors))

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
