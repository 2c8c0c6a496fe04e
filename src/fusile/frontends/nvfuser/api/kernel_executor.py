"""Defines `KernelExecutor`, which compiles and runs a fusion that has been scheduled."""

from collections.abc import Iterable
from typing import Any

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.api.fusion import Fusion
from fusile.frontends.nvfuser.enums import SchedulerType
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor, flattened
from fusile.frontends.nvfuser.execute.launch_params import CompileParams, LaunchParams, check_demands
from fusile.options import Options
from fusile.runtime.variant import InUse


class KernelExecutor:
    """Runs a fusion by its hand schedule, or by the plan that `schedule.schedule` gave it.

    It keeps the schedule as it was at `compile`, and compiles it again for each new set of sizes. Of nvFuser's
    numbers, `fusion_id` goes into profiles, and the others are unused.
    """

    def __init__(self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0) -> None:
        self._fusion_id = fusion_id
        self._compiled: Executor | None = None
        self._device: DeviceLike = None
        self._kernels: list[InUse] = []

    @property
    def _executor(self) -> Executor:
        if self._compiled is None:
            raise DefinitionError("the KernelExecutor has no kernel yet; call compile first")
        return self._compiled

    def compile(
        self,
        fusion: Fusion,
        args: Iterable[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Compile for `args`. Without them, that waits for the first run. The fusion knows its own scheduler."""
        executor, device = fusion._scheduled(Options.parse()), compile_params.device if compile_params else None
        executor.fusion_id = self._fusion_id
        kernels = executor.entry(given, device).kernels if (given := flattened(args)) else []
        check_demands(kernels, launch_constraints, compile_params)
        self._compiled, self._device, self._kernels = executor, device, kernels

    def run(
        self,
        args: Iterable[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        if launch_constraints or compile_params:
            entry = self._executor.entry(args := flattened(args), self._device)
            check_demands(entry.kernels, launch_constraints, compile_params)
        return self._executor.run(args, self._device)

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        latest = self._executor.latest
        return any(kernel.geometry.dependent for kernel in (latest.kernels if latest else self._kernels))
