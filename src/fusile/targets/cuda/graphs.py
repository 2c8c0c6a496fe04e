"""Captures a function's launches in a CUDA graph, without waiting for the GPU."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from cuda.bindings import driver

from fusile.errors import LaunchError
from fusile.gc_pause import gc_paused
from fusile.targets.cuda.driver import Gpu
from fusile.torch_api.launching import current_device, current_stream
from fusile.torch_api.recording import release_blas_workspaces


class GraphRecorder:
    """Captures graphs for one GPU. Its caller must capture one graph at a time.

    Graphs that replay on the same stream share a memory pool, so a replay overwrites the results of the others.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes_per_microsecond = Gpu(device.index).device.bytes_per_microsecond
        self._graphs: dict[int, WeakSet[Any]] = {}  # by stream; a pool ends with its last graph

    def stream(self) -> int | None:
        """Return the current stream, or None while it is being captured."""
        index = self.device.index
        if current_device() != index:
            with torch.cuda.device(index):
                return self.stream()
        return None if torch.cuda.is_current_stream_capturing() else current_stream(index)

    def capture(
        self, run: Callable[[list[Any]], list[Any]], arguments: list[Any]
    ) -> tuple[Callable[[], None], list[Any]]:
        """Capture `run(arguments)`. Return the function that replays it, and the result tensors that a replay fills."""
        peers = self._graphs.setdefault(current_stream(self.device.index), WeakSet())
        peer = next(iter(peers), None)
        with torch.cuda.device(self.device), self._aside() as stream:
            graph: Any = torch.cuda.CUDAGraph()
            with torch.inference_mode(False):  # this makes the generator's tensors, which every replay writes
                graph.capture_begin(pool=peer and peer.pool(), capture_error_mode="thread_local")
            try:
                results = run(arguments)
                graph.capture_end()
            except BaseException:
                _abandon(graph, stream)
                raise
        peers.add(graph)
        return graph.replay, results

    @contextmanager
    def _aside(self) -> Iterator[int]:
        """Switch to the capture stream, ordered after the current one, since a capture begins with real launches."""
        current, side = torch.cuda.current_stream(), self._side
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side), gc_paused():  # collecting an old graph would break the capture
                yield side.cuda_stream
        finally:
            # A cuBLAS workspace that lies in this pool must not be used by a graph of another pool.
            release_blas_workspaces()
            current.wait_stream(side)

    @functools.cached_property
    def _side(self) -> Any:
        """Create the capture stream. PyTorch shares its own streams out, so another thread's work could be captured."""
        status, handle = driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        if status != driver.CUresult.CUDA_SUCCESS:
            raise LaunchError(f"cuStreamCreate failed with {status.name}")
        return torch.cuda.ExternalStream(int(handle), self.device)  # type: ignore[no-untyped-call]


def _abandon(graph: Any, stream: int) -> None:
    """Clean up after a failed capture.

    PyTorch restores its allocator and its generator only when a capture ends normally, so it is given an empty one to
    end.
    """
    status, partial = driver.cuStreamEndCapture(stream)
    if status == driver.CUresult.CUDA_SUCCESS:
        driver.cuGraphDestroy(partial)
    driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        graph.capture_end()
    graph.reset()


@functools.cache
def recorder_for(device: torch.device) -> GraphRecorder | None:
    return GraphRecorder(device) if device.type == "cuda" else None
