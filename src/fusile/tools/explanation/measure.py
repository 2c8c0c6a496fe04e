"""The figures that only a page shows, since they take NVRTC or the GPU's time."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch

from fusile.errors import FusileError
from fusile.ir.device import Device
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.tuning import microseconds
from fusile.targets.cuda.driver import Gpu
from fusile.targets.cuda.nvrtc import Cubin, compile_cubin
from fusile.tools.explanation.scratch import scratch
from fusile.tools.explanation.workload import Workload


@dataclass(frozen=True)
class Timing:
    microseconds: float
    share: float  # of the rate at which the device copies memory


@dataclass(frozen=True)
class Figures:
    device: Device
    read: int  # bytes
    written: int
    cubins: dict[str, Cubin | None]  # by source
    timing: Timing | str  # or why there is none


def compile_cubins(runners: Iterable[SegmentRunner | HandRunner]) -> dict[str, Future[Cubin]]:
    """Starts NVRTC on each distinct source. A GPU's cubins are in the disk cache."""
    sources = {source.text: (source, runner.context) for runner in runners for _, source in runner.describe()}
    return {
        text: context.pool.submit(compile_cubin, source, context.target.device)
        for text, (source, context) in sources.items()
    }


def measure(workloads: Sequence[Workload]) -> list[Figures]:
    compiling = [compile_cubins([workload.runner]) for workload in workloads]
    cubins = [{text: _if_compiled(cubin) for text, cubin in futures.items()} for futures in compiling]
    found = []
    for workload, ours in zip(workloads, cubins, strict=True):
        device, (read, written) = workload.runner.context.target.device, workload.traffic()
        time = _time(workload)
        timing = time if isinstance(time, str) else Timing(time, (read + written) / time / device.bytes_per_microsecond)
        found.append(Figures(device, read, written, ours, timing))
    return found


def _if_compiled(cubin: Future[Cubin]) -> Cubin | None:
    """The emulator can do without NVRTC."""
    try:
        return cubin.result()
    except FusileError:
        return None


def _time(workload: Workload) -> float | str:
    runner = workload.runner
    if runner.failure:
        return "it has no kernel"
    if not isinstance(runner.context.target, Gpu):
        return "it ran in the emulator"
    try:
        if (tensors := scratch(workload)) is None:
            return "it takes indices from data, and made-up ones could be out of range"
        launch = partial(runner, tuple(size.evaluate(workload.hints) for size in workload.segment.sizes))
        launch(*tensors)  # loads the kernel
        return runner.failure or microseconds(launch, tensors)
    except torch.OutOfMemoryError:
        return "there was no memory for scratch tensors"
    except FusileError as error:
        return str(error)
