"""Implements nvFuser's `PythonProfiler`, which times each kernel and library call of a definition.

While a profiler is active, a definition runs through a second copy of its host program, in which each launch and each
call is wrapped in a timer. Other runs pay only for one test of `ACTIVE`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from fusile.errors import FusileError
from fusile.frontends.nvfuser.execute.scheduler_types import scheduler_type
from fusile.host.evaluator import evaluator
from fusile.host.program import BoxedFunction, ForLoop, Node
from fusile.host.tensors import unexpanded
from fusile.ir.concurrent import Collective
from fusile.ir.ops import Call, leaves
from fusile.ir.segments import Segment
from fusile.pipeline import Compiled
from fusile.runtime.specialization import Sizes
from fusile.runtime.variant import Variant, alignments_of, kernel_name
from fusile.targets.cuda.nvrtc import compile_cubin
from fusile.torch_api.launching import keep_gpu_busy

ACTIVE: ContextVar[PythonProfiler | None] = ContextVar("profiler", default=None)
_LATEST: ContextVar[FusionProfile | None] = ContextVar("profile", default=None)


@dataclass
class KernelProfile:
    """One launch, with its finishing kernel if it has one, or one library call. A call has no grid or registers."""

    name: str
    scheduler: str
    segment_id: int
    device: int
    stream: int
    input_bytes: int = 0
    output_bytes: int = 0
    time_ms: float = 0
    compile_time_ms: float = 0  # The kernels compile together, so each has the time of all.
    effective_bandwidth_gbs: float = 0
    percentage_peak_bandwidth: float = 0
    grid_str: str = ""
    block_str: str = ""
    cluster_str: str = ""
    shared_mem_str: str = ""  # It has the dynamic bytes and the static ones.
    registers: int = 0
    correlation_id: int = 0  # It is CUPTI's, which Fusile does not use.


@dataclass
class FusionProfile:
    """One run of a definition. `cuda_evt_time_ms` and `kernel_time_ms` are both the sum of its kernels' times."""

    fusion_id: int
    kernel_profiles: list[KernelProfile] = field(default_factory=list)
    input_bytes: int = 0
    output_bytes: int = 0
    compile_time_ms: float = 0
    host_time_ms: float = 0
    kernel_time_ms: float = 0
    cuda_evt_time_ms: float = 0
    effective_bandwidth_gbs: float = 0
    percentage_peak_bandwith: float = 0  # This is nvFuser's spelling.
    verbose: bool = False

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)


class PythonProfiler:
    """Profiles the definitions that this thread runs inside `with`. `profile` describes the last of them.

    Fusile knows how each kernel was scheduled, so `auto_scheduled` changes nothing.
    """

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._profile: FusionProfile | None = None

    def __enter__(self) -> Self:
        self._profile, self._token = None, ACTIVE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.reset(self._token)

    @property
    def profile(self) -> FusionProfile:
        return _demanded(self._profile)

    def timed(self, compiled: Compiled, fusion_id: int, compile_time_ms: float) -> BoxedFunction:
        """Return a function that runs the program once, and leaves its profile here."""

        def run(arguments: list[Any]) -> list[Any]:
            profile = FusionProfile(fusion_id, input_bytes=_bytes(arguments), compile_time_ms=compile_time_ms)
            outputs = _Run(compiled, profile)(arguments)
            self._profile = profile
            _LATEST.set(profile)
            return outputs

        return run


def get_fusion_profile() -> FusionProfile:
    """Return the profile of the last definition that this thread ran under any profiler."""
    return _demanded(_LATEST.get())


def reset_profiler() -> None:
    _LATEST.set(None)


def _demanded(profile: FusionProfile | None) -> FusionProfile:
    if profile is None:
        raise FusileError("there is no profile yet; run a definition inside `with PythonProfiler()`")
    return profile


class _Run:
    """Interprets a host program once, and fills in a profile."""

    def __init__(self, compiled: Compiled, profile: FusionProfile) -> None:
        self.compiled, self.profile = compiled, profile
        self.device = torch.device("cpu")
        self._afterwards: list[Callable[[], None]] = []  # These wait for the GPU or for NVRTC.

    def __call__(self, arguments: list[Any]) -> list[Any]:
        program, profile = self.compiled.program, self.profile
        program = replace(program, nodes=tuple(map(self._with_timers, program.nodes)))
        run = evaluator(program, lambda segment: partial(self._launch, segment))
        began = time.perf_counter()
        outputs = run(arguments)
        profile.host_time_ms = (time.perf_counter() - began) * 1e3
        for finish in self._afterwards:
            finish()
        for kernel in profile.kernel_profiles:
            kernel.effective_bandwidth_gbs, kernel.percentage_peak_bandwidth = self._bandwidth(kernel, kernel.time_ms)
        profile.output_bytes = _bytes(outputs)
        profile.kernel_time_ms = profile.cuda_evt_time_ms = sum(kernel.time_ms for kernel in profile.kernel_profiles)
        bandwidth = self._bandwidth(profile, profile.kernel_time_ms)
        profile.effective_bandwidth_gbs, profile.percentage_peak_bandwith = bandwidth
        return outputs

    def _with_timers(self, node: Node) -> Node:
        if isinstance(node, ForLoop):
            return replace(node, body=tuple(map(self._with_timers, node.body)))
        return replace(node, target=partial(self._call, node)) if isinstance(node, Call) else node

    def _call(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        scheduler = "communication" if isinstance(call, Collective) else "expr_eval"
        device = next((t.device for t in (*call.outputs, *call.inputs)), self.device)
        with self._timer(call.name, scheduler, device) as kernel:
            result = call.target(*args, **kwargs)
        kernel.input_bytes, kernel.output_bytes = _bytes(leaves((args, kwargs))), _bytes(leaves(result))
        return result

    def _launch(self, segment: Segment, sizes: tuple[int, ...], *tensors: torch.Tensor) -> None:
        runner = self.compiled.runners[segment]
        with self._timer("", "expr_eval", tensors[-1].device) as kernel:
            runner(sizes, *tensors)
        count = len(segment.inputs)
        kernel.input_bytes, kernel.output_bytes = _bytes(tensors[:count]), _bytes(tensors[count:])
        self._afterwards.append(partial(self._describe, kernel, segment, sizes, alignments_of(tensors)))

    def _describe(self, kernel: KernelProfile, segment: Segment, sizes: Sizes, alignments: Sizes) -> None:
        runner = self.compiled.runners[segment]
        if (used := runner.in_use(sizes, alignments)) is None:  # It failed to compile, and ran through ATen.
            kernel.name = kernel_name(segment.origins)
            return
        launcher, geometry = used.launcher, used.geometry
        kernel.name, kernel.compile_time_ms = used.source.name, self.profile.compile_time_ms
        kernel.scheduler = (
            scheduler_type(launcher.plan, segment.fusion).name if isinstance(launcher, Variant) else "user"
        )
        kernel.grid_str, kernel.block_str = str(list(geometry.grid)), str(list(geometry.block))
        kernel.cluster_str, kernel.shared_mem_str = str(list(geometry.cluster)), str([geometry.shared, 0])
        if self.device.type == "cuda":
            kernel.registers = compile_cubin(used.source, runner.context.target.device).registers

    @contextmanager
    def _timer(self, name: str, scheduler: str, device: torch.device) -> Iterator[KernelProfile]:
        """Add a kernel's profile, and time the work inside `with`. The emulator's time is the host's."""
        kernel = KernelProfile(name, scheduler, self.profile.segments, device.index or 0, stream=0)
        self.profile.kernel_profiles.append(kernel)
        if device.type != "cuda":
            began = time.perf_counter()
            yield kernel
            kernel.time_ms = (time.perf_counter() - began) * 1e3
            return
        self.device, stream = device, torch.cuda.current_stream(device)
        kernel.stream = stream.stream_id
        event: Callable[..., Any] = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        keep_gpu_busy(device)  # An idle GPU would start the clock while the host still prepares the launch.
        start.record(stream)
        yield kernel
        end.record(stream)

        def read() -> None:
            end.synchronize()
            kernel.time_ms = start.elapsed_time(end)

        self._afterwards.append(read)

    def _bandwidth(self, of: KernelProfile | FusionProfile, milliseconds: float) -> tuple[float, float]:
        """Return the GB/s, and their percentage of the memory's peak. Without a GPU there is no peak."""
        speed = (of.input_bytes + of.output_bytes) / milliseconds / 1e6 if milliseconds else 0
        return speed, 100 * speed / peak_bandwidth_gbs(self.device) if self.device.type == "cuda" else 0


def peak_bandwidth_gbs(device: torch.device) -> float:
    """Return the nominal bandwidth of a GPU's memory, which moves the width of its bus twice in each clock."""
    properties = torch.cuda.get_device_properties(device)
    return float(2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8 / 1e9)


def _bytes(values: Iterable[object]) -> int:
    """Count the bytes of the tensors among `values`. An expanded axis counts once."""
    return sum(t[unexpanded(t.stride())].nbytes for t in values if isinstance(t, torch.Tensor))
