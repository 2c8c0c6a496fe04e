"""Measures registers and speed. Only the page shows these figures, since they take NVRTC's time or the GPU's."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch

from fusile.errors import FusileError
from fusile.ir.device import Device
from fusile.ir.interpret.reference import Environment
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.scratch import scratch_for_matmul
from fusile.runtime.tuning import microseconds
from fusile.targets.cuda.nvrtc import Cubin, compile_cubin
from fusile.tools.explanation.workload import LibraryMatmul, Workload

TIMED_DEVICES = ("cuda",)  # Times in the emulator would say nothing about a GPU.


@dataclass(frozen=True)
class Timing:
    """The time of one launch or call on its own, with a cold cache."""

    microseconds: float
    flops: int  # This counts the operations of matmuls, and is zero if there is none.

    @property
    def teraflops(self) -> float:
        return self.flops / self.microseconds / 1e6


@dataclass(frozen=True)
class Figures:
    """What is known of one segment. The three sizes are in bytes."""

    device: Device
    read: int
    written: int
    workspace: int
    cubins: dict[str, Cubin | None]  # The key is a kernel's source.
    timing: Timing | str  # A string says why the segment was not timed.

    def memory_share(self, timing: Timing) -> float:
        """Return the segment's bandwidth, as a share of the rate at which the device copies memory."""
        return (self.read + self.written) / timing.microseconds / self.device.bytes_per_microsecond


def compile_cubins(runners: Iterable[SegmentRunner | HandRunner]) -> dict[str, Future[Cubin]]:
    """Start NVRTC on each distinct source. Kernels that have run on a GPU come from the disk cache."""
    sources = {source.text: (source, runner.context) for runner in runners for _, source in runner.describe()}
    return {
        text: context.pool.submit(compile_cubin, source, context.target.device)
        for text, (source, context) in sources.items()
    }


def measure(workloads: Sequence[Workload]) -> list[Figures]:
    """Return the figures of each segment. All compiles end before the first timing, so that they cannot disturb it."""
    compiling = [compile_cubins([workload.runner]) for workload in workloads]
    cubins = [{text: _if_compiled(cubin) for text, cubin in futures.items()} for futures in compiling]
    found = []
    for workload, ours in zip(workloads, cubins, strict=True):
        timing = _timed(workload.segment.outputs[0].device, partial(_time_segment, workload))
        read, written = workload.traffic()
        found.append(
            Figures(workload.runner.context.target.device, read, written, workload.workspace_bytes(), ours, timing)
        )
    return found


def measure_library(matmul: LibraryMatmul) -> Timing | str:
    """Time a library matmul, or say why that cannot be done."""
    return _timed(matmul.op.a.device, partial(_time_library, matmul))


def _if_compiled(cubin: Future[Cubin]) -> Cubin | None:
    """Return None if NVRTC is missing, as it may be where only the emulator runs."""
    try:
        return cubin.result()
    except FusileError:
        return None


def _timed(device: torch.device, time: Callable[[], Timing | str]) -> Timing | str:
    if device.type not in TIMED_DEVICES:
        return "it ran in the emulator"
    try:
        return time()
    except torch.OutOfMemoryError:
        return "there was no memory for scratch tensors"
    except FusileError as error:
        return str(error)


def _time_segment(workload: Workload) -> Timing | str:
    if workload.runner.failure:
        return "it has no kernel"
    if (found := workload.launch()) is None:
        return "it takes indices from data, and made-up ones could be out of range"
    launch, tensors = found
    launch(*tensors)  # The first launch loads the kernel.
    return workload.runner.failure or Timing(microseconds(launch, tensors), workload.flops())


def _time_library(matmul: LibraryMatmul) -> Timing | str:
    op = matmul.op
    if not matmul.flops():
        return "it is empty"
    scratch = scratch_for_matmul(op, matmul.hints)
    values = Environment(matmul.hints)
    values.update({t: scratch.shaped(t) for t in op.inputs})
    args, kwargs = values.read((op.args, dict(op.kwargs)))

    def call(*_: torch.Tensor) -> None:
        op.target(*args, **kwargs)

    with torch.autocast(op.a.device.type, enabled=False):
        call()  # The first call lets the library choose its kernel.
        return Timing(microseconds(call, [values[op.a]]), matmul.flops())
