"""Defines `fd.fusion`, which presents the recorded program as a value that can be compared and printed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.api.handles import IterDomain, TensorView, Val, wrap
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return False
        return self._record.placed_definition().structure == other._record.placed_definition().structure

    def inputs(self) -> list[Val]:
        return [name for name, _ in self._record.inputs if isinstance(name, Val)]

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

    def print_kernel(self, inputs: Sequence[Any] | None = None) -> str:
        """Return the CUDA source of the hand schedule for these inputs. By default, each symbolic size is 32."""
        options = Options.parse()
        device = "cpu" if options.target == "emulator" or not torch.cuda.is_available() else "cuda"
        if inputs is None:
            inputs = [
                _example(d, device) if isinstance(d, DeclaredTensor) else EXAMPLE_SIZE for _, d in self._record.inputs
            ]
            options = replace(options, target="emulator") if device == "cpu" else options
        return cuda_source(executor_for(self._complete(), options, by_hand=True), inputs, None)

    def _complete(self) -> Definition:
        if not self._outputs:
            raise DefinitionError("the definition is empty: it has no output")
        return self._record.placed_definition()


def _example(declared: DeclaredTensor, device: str) -> torch.Tensor:
    return declared.example([EXAMPLE_SIZE if n < 0 else n for n in declared.shape], device)


def cuda_source(executor: Executor, inputs: Iterable[Any], device: DeviceLike) -> str:
    runners = dict.fromkeys(executor.entry(inputs, device).prepared.compiled.runners.values())
    return "\n".join(source.text for runner in runners for _, source in runner.describe())
