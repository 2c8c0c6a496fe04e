"""Gives host programs access to the streams of a device."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from fusile.host.program import BoxedFunction, Program, SetCurrentStream, walk


class Streams(dict[int, Any]):
    """Maps an index to a side stream, which is created on first use.

    This base class serves the CPU, where everything runs in order and a stream is only a name.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._local = device, threading.local()

    def __missing__(self, index: int) -> Any:
        return self.setdefault(index, self._new())

    def _new(self) -> Any:
        return object()

    def current(self) -> Any:
        return getattr(self._local, "stream", None)

    def switch(self, stream: Any) -> None:
        self._local.stream = stream

    def wait(self, stream: Any) -> None:
        """Make the current stream wait for another."""

    def on_device(self) -> AbstractContextManager[Any]:
        return nullcontext()


class GpuStreams(Streams):
    def _new(self) -> Any:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def current(self) -> Any:
        return torch.cuda.current_stream(self.device.index)

    def switch(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def wait(self, stream: Any) -> None:
        self.current().wait_stream(stream)

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device.index)  # setting a stream also sets the current device


@cache
def streams_of(device: torch.device) -> Streams:
    return (GpuStreams if device.type == "cuda" else Streams)(device)


def with_stream_guard(run: BoxedFunction, program: Program) -> BoxedFunction:
    """Wrap `run` so that an exception cannot leave the caller on one of the program's side streams."""
    for device in {node.device for node in walk(program.nodes) if isinstance(node, SetCurrentStream)}:
        run = partial(_restoring, run, streams_of(device))
    return run


def _restoring(run: BoxedFunction, streams: Streams, arguments: list[Any]) -> list[Any]:
    """Run the program. After an error, restore the caller's stream and make it wait before any tensor is freed."""
    with streams.on_device():
        main = streams.current()
        try:
            return run(arguments)
        except BaseException:
            streams.switch(main)
            for stream in list(streams.values()):
                streams.wait(stream)
            raise
