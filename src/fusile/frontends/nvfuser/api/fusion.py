"""Defines `fd.fusion`, which presents the recorded program as a value that can be compared and printed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusile.errors import DefinitionError, ScheduleError
from fusile.frontends.nvfuser.api.handles import IterDomain, TensorView, Val, wrap
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor
from fusile.frontends.nvfuser.execute.heuristics import Pinned, PinnedExecutor
from fusile.frontends.nvfuser.execute.launch_params import CompileParams
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.frontends.nvfuser.record.declared import DeclaredTensor
from fusile.frontends.nvfuser.record.recorder import Recorder
from fusile.frontends.nvfuser.record.steps import Definition, Kind
from fusile.frontends.nvfuser.schedule import steps
from fusile.ir.ops import leaves
from fusile.options import Options

EXAMPLE_SIZE = 32


class Fusion:
    """Two fusions are equal if they compute the same results from the same inputs."""

    def __init__(self) -> None:
        self._record = Recorder(wrap)
        self._outputs: list[TensorView] = []
        self._not_added: list[Val] = []  # These inputs are defined, and wait for `add_input`.
        self._pinned: tuple[Pinned, str] | None = None  # `schedule` chose this for the math of that structure.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return False
        return self._record.placed_definition().structure == other._record.placed_definition().structure

    def inputs(self) -> list[Val]:
        return [name for name, _ in self._record.inputs if isinstance(name, Val) and name not in self._not_added]

    def add_input(self, input: Val) -> None:
        """Add an input that the package's own `define_tensor` or `define_scalar` made, in the order of their calls."""
        if not self._not_added or input is not self._not_added[0]:
            raise DefinitionError(f"{input!r} is not the next input to add; those that wait are {self._not_added}")
        del self._not_added[0]

    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        """Mark a tensor as an output. With `alias_input`, it is written over that input, and is not returned."""
        self._record.add_output(output, alias_input)
        self._outputs.append(output)

    def outputs(self) -> list[TensorView]:
        return list(self._outputs)

    def vals(self) -> list[Val]:
        """Return all tensors and scalars, including those that scheduling made."""
        results = leaves([step.results for step in self._record.steps if step.kind is not Kind.QUERY])
        return [x for x in results if isinstance(x, Val)]

    def register_exact_mapping(self, id0: IterDomain, id1: IterDomain) -> None:
        """Declare two axes the same, though no dataflow says so."""
        self._record.take(Kind.SCHEDULE, "fd.fusion.register_exact_mapping", steps.register_exact_mapping, id0, id1)

    def print_math(self, from_outputs_only: bool = True) -> str:
        """Return each op with its loops. A bar follows the loops that an op shares with its consumers."""
        return str(self._record.session.schedule)

    def print_kernel(
        self, inputs: Sequence[Any] | CompileParams | None = None, compile_params: CompileParams | None = None
    ) -> str:
        """Return the CUDA source of the schedule for these inputs. By default, each symbolic size is 32.

        nvFuser's one argument is a `CompileParams`, which does not change the source.
        """
        options = Options.parse()
        device = "cpu" if options.target == "emulator" or not torch.cuda.is_available() else "cuda"
        if inputs is None or isinstance(inputs, CompileParams):
            inputs = [
                _example(d, device) if isinstance(d, DeclaredTensor) else EXAMPLE_SIZE for _, d in self._record.inputs
            ]
            options = replace(options, target="emulator") if device == "cpu" else options
        return cuda_source(self._scheduled(options), inputs, None)

    def _pin(self, pinned: Pinned) -> None:
        self._refuse_hand_schedule()
        self._pinned = pinned, self._complete().structure
        self._record.changed()

    def _refuse_hand_schedule(self) -> None:
        if step := next((step for step in self._record.steps if step.kind is Kind.SCHEDULE), None):
            raise ScheduleError(f"a fusion takes either a scheduler or a hand schedule, but this one has `{step.text}`")

    def _scheduled(self, options: Options) -> Executor:
        """Return a new executor for the plan that `schedule` has pinned, or else for the hand schedule."""
        definition = self._complete()
        if self._pinned is None:
            return executor_for(definition, options, by_hand=True)
        self._refuse_hand_schedule()
        if self._pinned[1] != definition.structure:
            raise ScheduleError("the definition has changed since it was scheduled; call schedule again")
        return PinnedExecutor(definition, options, self._pinned[0])

    def _complete(self) -> Definition:
        if not self._outputs:
            raise DefinitionError("the definition is empty: it has no output")
        if self._not_added:
            raise DefinitionError(f"{self._not_added[0]!r} was defined, but add_input was not called for it")
        return self._record.placed_definition()


class _Guards(threading.local):
    def __init__(self) -> None:
        self.alive: weakref.WeakKeyDictionary[FusionGuard, Fusion] = weakref.WeakKeyDictionary()


_GUARDS = _Guards()


class FusionGuard:
    """While a guard exists, this thread's calls that name no tensor go to its fusion. The latest guard wins."""

    def __init__(self, fusion: Fusion) -> None:
        _GUARDS.alive[self] = fusion


def active_fusion() -> Fusion:
    if not (fusions := list(_GUARDS.alive.values())):
        raise DefinitionError("this call names no tensor, so it needs `with FusionDefinition()` or a FusionGuard")
    return fusions[-1]


def _example(declared: DeclaredTensor, device: str) -> torch.Tensor:
    return declared.example([EXAMPLE_SIZE if n < 0 else n for n in declared.shape], device)


def cuda_source(executor: Executor, inputs: Iterable[Any], device: DeviceLike) -> str:
    runners = dict.fromkeys(executor.entry(inputs, device).prepared.compiled.runners.values())
    return "\n".join(source.text for runner in runners for _, source in runner.describe())
