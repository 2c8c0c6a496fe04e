"""Counts the registers of kernels. Only the page and the demo show them, since that takes NVRTC's time."""

from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress

from fusile.errors import FusileError
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.targets.cuda.nvrtc import Cubin, compile_cubin


def compile_cubins(runners: Iterable[SegmentRunner | HandRunner]) -> dict[str, Future[Cubin]]:
    """Start NVRTC on each distinct source. Kernels that have run on a GPU come from the disk cache."""
    sources = {source.text: (source, runner.context) for runner in runners for _, source in runner.describe()}
    return {
        text: context.pool.submit(compile_cubin, source, context.target.device)
        for text, (source, context) in sources.items()
    }


def register_use(runners: Iterable[SegmentRunner | HandRunner]) -> dict[str, str]:
    """Describe the registers of each kernel, by its source. Without NVRTC, the result is empty."""
    found = {}
    compiling = [(runner.context.target.device.arch, compile_cubins([runner])) for runner in runners]
    for arch, futures in compiling:
        for source, future in futures.items():
            with suppress(FusileError):
                cubin = future.result()
                spills = f", {cubin.spill_bytes} bytes spilled" if cubin.spill_bytes else ""
                found[source] = f"{cubin.registers} registers on {arch}{spills}"
    return found
