"""Defines `FusionDefinition`, the entry point of nvFuser's API."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self, cast

import torch

from fusile.distributed.mesh import DeviceMesh
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.api.fusion import Fusion, FusionGuard
from fusile.frontends.nvfuser.api.handles import TensorView, Val
from fusile.frontends.nvfuser.api.kernel_executor import KernelExecutor
from fusile.frontends.nvfuser.api.namespaces import Ops, Sched
from fusile.frontends.nvfuser.enums import DataType, torch_dtype, torch_dtype_to_nvfuser_dtype
from fusile.frontends.nvfuser.execute.caches import FusionExecutorCache, LRUCache
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor, flattened
from fusile.frontends.nvfuser.execute.heuristics import HeuristicParams
from fusile.frontends.nvfuser.execute.validation import validated
from fusile.frontends.nvfuser.record.declared import DeclaredScalar, DeclaredTensor, compute_tensor_descriptor
from fusile.frontends.nvfuser.record.recorder import Recorder
from fusile.frontends.nvfuser.record.script import function_text, input_text, script_text
from fusile.frontends.nvfuser.record.steps import DefinitionStep, Kind, needed
from fusile.frontends.nvfuser.translate.context import OpContext, Scalar

_SHARED = LRUCache(1024)


class FusionDefinition:
    """Define a fusion inside `with FusionDefinition() as fd`, then run it with `execute` or `manual_execute`."""

    fec: FusionExecutorCache  # set by the first `execute`
    ke: KernelExecutor  # set by the first `manual_execute`

    def __init__(self) -> None:
        self.ops, self.sched = Ops(self._open), Sched(self._open)
        self._fusion: Fusion | None = None
        self._fusion_guard: FusionGuard | None = None
        # For each set of DTensor placements, this holds an executor and the PyTorch mesh for each of its own meshes.
        self._by_placements: dict[object, tuple[Executor, dict[DeviceMesh, Any]]] = {}
        self._last_inputs: list[str] | None = None

    def __enter__(self) -> Self:
        self._fusion = Fusion()
        self._fusion._record.changed = partial(self._forget, self._fusion)
        self._fusion_guard = FusionGuard(self._fusion)
        self._forget(self._fusion)
        return self

    def __exit__(self, *_: object) -> None:
        self._fusion_guard = None

    def __repr__(self) -> str:
        """Print the math. The schedule is included if `execute` uses it, for allocation domains, streams or meshes."""
        if self._defined is None:
            return function_text(())
        record = self._open()
        return function_text(self._shown() if record.orders or record.is_placed else record.definition().math)

    @property
    def _defined(self) -> Fusion | None:
        """Return the fusion. A cache that sets `fec` may delete `_fusion`, as nvFuser's does."""
        return vars(self).get("_fusion") or (self.fec.fusion() if "fec" in vars(self) else None)

    @property
    def fusion(self) -> Fusion:
        if (fusion := self._defined) is None:
            raise DefinitionError("nothing is defined yet; write `with FusionDefinition() as fd: ...`")
        return fusion

    def _open(self) -> Recorder:
        return self.fusion._record

    def _forget(self, fusion: Fusion) -> None:
        """Drop the executors, because the definition has changed."""
        vars(self).setdefault("_fusion", fusion)
        vars(self).pop("fec", None)
        vars(self).pop("ke", None)
        self._by_placements = {}

    # Defining

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Define a tensor input, in either of two forms.

        The first gives a shape: `(shape, contiguity, dtype, is_cpu, stride_order)`. The second gives a concrete layout:
        `(sizes, strides, dtype, static_sizes, is_cpu)`.
        """
        second = args[1] if len(args) > 1 and isinstance(args[1], Sequence) else ()
        is_layout = "sizes" in kwargs or "strides" in kwargs or any(type(step) is int for step in second)
        return (self._from_layout if is_layout else self._from_shape)(*args, **kwargs)

    def _from_shape(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        shape, stride_order = self._open().plain((list(shape), list(stride_order)))
        declared = DeclaredTensor.of(shape, contiguity, torch_dtype(dtype), is_cpu, stride_order)
        declared = declared.in_pairs() if dtype is DataType.Float4_e2m1fn else declared
        shown = {"shape": shape, "contiguity": declared.contiguity, "dtype": dtype, "is_cpu": declared.is_cpu}
        if list(declared.order) != sorted(declared.order):
            shown["stride_order"] = stride_order
        return cast(TensorView, self._open().add_input("fd.define_tensor", declared, shown))

    def _from_layout(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [n if static_sizes or n == 1 else -1 for n in sizes]
        return self._from_shape(shape, contiguity, dtype, is_cpu, stride_order)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Define an input that is laid out like `tensor`."""
        is_cpu = tensor.is_cpu and not tensor.dim()
        return self._from_layout(
            tensor.shape, tensor.stride(), torch_dtype_to_nvfuser_dtype(tensor.dtype), static_sizes, is_cpu
        )

    def define_scalar(self, value: complex | DataType | None = None, dtype: DataType | None = None) -> Val:
        """Define a constant. Without a value, define a scalar input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        if value is not None:
            return cast(Val, self._open().take(Kind.MATH, "fd.define_scalar", _constant, value, dtype))
        declared = DeclaredScalar(torch_dtype(dtype := dtype or DataType.Double))
        return cast(Val, self._open().add_input("fd.define_scalar", declared, {"dtype": dtype}))

    def define_vector(self, size: int | Sequence[Any], dtype: DataType = DataType.Int) -> list[Any]:
        """Define `size` integer inputs.

        Some of nvFuser's reproducers pass values instead, which are returned as a list.
        """
        return [self.define_scalar(dtype) for _ in range(size)] if isinstance(size, int) else list(size)

    def add_output(
        self, output: TensorView, alias_input: TensorView | None = None, stride_order: Sequence[int] = ()
    ) -> None:
        """Mark a tensor as an output. With `alias_input`, it is written over that input, and is not returned."""
        if stride_order:
            output = self.ops.stride_order(output, stride_order)
        self.fusion.add_output(output, alias_input)

    def validate_definition(self) -> tuple[bool, str | None]:
        """Return whether the definition is ready to run, and if not, why."""
        try:
            self.fusion._complete()
        except DefinitionError as error:
            return False, str(error)
        return True, None

    # Running

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: DeviceLike = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[torch.Tensor]:
        """Run the fusion with automatic scheduling. nvFuser's options are accepted, but have no effect."""
        if save_repro_inputs:
            self._last_inputs = list(map(input_text, inputs := flattened(inputs)))
        return self._automatic().run(inputs, device)

    def manual_execute(
        self, inputs: Iterable[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Run the fusion by its hand schedule, or by the plan that `schedule` pinned. Parameters pin their own plan."""
        if heuristic_params is None:
            return self._kernel_executor().run(inputs)
        if not self.fusion._pinned or self.fusion._pinned[0].plan != heuristic_params.plan:
            self.sched.schedule(self.fusion, heuristic_params.scheduler_type, heuristic_params)
        return self._kernel_executor().run(inputs, heuristic_params.lparams, heuristic_params.cparams)

    def validate(
        self,
        inputs: Iterable[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: DeviceLike = None,
        **options: Any,
    ) -> list[torch.Tensor]:
        """Call `execute`, and raise AssertionError unless the results are close to the references, or to eager's."""
        return validated(self._automatic(), flattened(inputs), reference_outputs, device)

    def manual_validate(
        self, inputs: Iterable[Any], reference_outputs: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        return validated(self._manual(), flattened(inputs), reference_outputs, None)

    def _automatic(self) -> Executor:
        try:
            return self.fec._executor
        except AttributeError:
            pass
        self.fec = _SHARED.cache_compile(self.fusion)
        return self.fec._executor

    def _kernel_executor(self) -> KernelExecutor:
        if "ke" not in vars(self):
            self.ke = KernelExecutor()
        if not self.ke.is_compiled():
            self.ke.compile(self.fusion)
        return self.ke

    def _manual(self) -> Executor:
        return self._kernel_executor()._executor

    # Reproducers

    def repro_script_for(self, inputs: Iterable[Any] | None = None) -> str:
        """Return a script that defines and schedules the fusion, and runs it on random inputs laid out like these."""
        given = None if inputs is None else list(map(input_text, flattened(inputs)))
        return self._script(given, by_hand="fec" not in vars(self))

    def last_repro_script(self) -> str:
        if self._last_inputs is None:
            raise DefinitionError(
                "there are no inputs to reproduce; call execute(inputs, save_repro_inputs=True) first"
            )
        return self._script(self._last_inputs, by_hand=False)

    def _script(self, inputs: list[str] | None, by_hand: bool) -> str:
        by_hand = by_hand and any(step.kind is Kind.SCHEDULE for step in self._open().steps)
        return script_text(self._shown(), inputs, "manual_execute" if by_hand else "execute")

    def _shown(self) -> list[DefinitionStep]:
        """Return the steps to print, which are all but the queries whose results nothing uses."""
        kept = set(needed(steps := self._open().steps))
        return [step for step in steps if step in kept or step.kind is Kind.MATH]


def _constant(ctx: OpContext, value: object, dtype: DataType | None) -> Scalar:
    if not isinstance(value, int | float | complex):
        raise DefinitionError(f"a constant must be a number, not {value!r}")
    return ctx.scalar(value) if dtype in (None, DataType.Null) else Scalar.of(value, torch_dtype(dtype))
