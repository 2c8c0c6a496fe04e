"""The figures that only a page shows, since they take NVRTC or the GPU's time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fusile.cuda.driver import Gpu
from fusile.cuda.nvrtc import Cubin, compile_cubin
from fusile.errors import FusileError
from fusile.explanation.scratch import scratch
from fusile.explanation.workload import Workload
from fusile.ir.device import Device
from fusile.kernels.tuning import microseconds
from fusile.target import Source, Target

_TIMED: tuple[type[Target], ...] = (Gpu,)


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


def measure(workloads: Sequence[Workload]) -> list[Figures]:
    compiling = [
        {
            s.text: w.runner.context.pool.submit(_cubin, s, w.runner.context.target.device)
            for _, s in w.runner.describe()
        }
        for w in workloads
    ]
    cubins = [{text: cubin.result() for text, cubin in futures.items()} for futures in compiling]
    found = []
    for workload, ours in zip(workloads, cubins, strict=True):
        device, (read, written) = workload.runner.context.target.device, workload.traffic()
        time = _time(workload)
        timing = time if isinstance(time, str) else Timing(time, (read + written) / time / device.bytes_per_microsecond)
        found.append(Figures(device, read, written, ours, timing))
    return found


def _cubin(source: Source, device: Device) -> Cubin | None:
    """A GPU's are in the disk cache. The emulator can do without NVRTC."""
    try:
        return compile_cubin(source, device)
    except FusileError:
        return None


def _time(workload: Workload) -> float | str:
    runner = workload.runner
    if runner.failure:
        return "it has no kernel"
    if not isinstance(runner.context.target, _TIMED):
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
