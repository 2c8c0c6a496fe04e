"""Times the steps of a host program while it runs, on the GPU and on the host.

A *step* is a launch or a library call. The program calls `lap` after each, with the step's number.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fusile.torch_api.launching import keep_gpu_busy

BATCH = 64  # The host gets at most this many steps ahead of the GPU. If the driver's queue filled up, it would block.
HOLD_MILLISECONDS = 3  # This is about the time in which the host launches a batch.


class Timeline:
    """The current stream of one GPU. A *mark* is a point in its work, which the GPU stamps with the time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)

    def mark(self) -> Any:
        create: Callable[..., Any] = torch.cuda.Event
        event = create(enable_timing=True)
        event.record(self._stream)
        return event

    def has_reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def microseconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) * 1e3

    def hold(self) -> None:
        """Keep the GPU busy for a moment, so that the work which follows queues up."""
        keep_gpu_busy(self._device, HOLD_MILLISECONDS)

    def drain(self) -> None:
        self._stream.synchronize()

    def host_microseconds(self) -> float:
        return time.perf_counter() * 1e6


def timeline_for(device: torch.device) -> Timeline | None:
    """Return None for a device that is no GPU. Times in the emulator would say nothing about one."""
    return Timeline(device) if device.type == "cuda" else None


class GpuStopwatch:
    """Measures the GPU's time for one run, without the gaps in which it would wait for the host.

    Before each batch of steps the GPU is held, so that it finds them queued and runs them back to back. With
    `each_step`, there is a mark after every step. Otherwise there is one only after each batch.
    """

    def __init__(self, timeline: Timeline, each_step: bool) -> None:
        self._timeline, self._each_step = timeline, each_step
        self._laps: list[tuple[int, Any, Any]] = []  # Each has the number of its last step, and its two marks.
        self._step: int | None = None  # This is the latest step that no lap covers yet.
        self._begin_batch()

    def lap(self, step: int) -> None:
        self._step = step
        self._queued += 1
        ends_batch = self._queued == BATCH or self._timeline.has_reached(self._release)
        if self._each_step or ends_batch:
            self._end_lap(step)
        if ends_batch:
            self._begin_batch()

    def stop(self) -> dict[int, list[float]]:
        """Return the microseconds of each step's laps. A step in a loop has several."""
        if self._step is not None:
            self._end_lap(self._step)
        self._timeline.drain()
        times = defaultdict(list)
        for step, start, end in self._laps:
            times[step].append(self._timeline.microseconds(start, end))
        return times

    def _begin_batch(self) -> None:
        self._timeline.drain()
        self._timeline.hold()
        self._release = self._start = self._timeline.mark()
        self._queued = 0

    def _end_lap(self, step: int) -> None:
        end = self._timeline.mark()
        self._laps.append((step, self._start, end))
        self._start, self._step = end, None


class HostStopwatch:
    """Measures the host's time for one run. It stands still while the GPU catches up after each batch."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._steps = timeline, 0
        timeline.drain()
        self._start = timeline.host_microseconds()

    def lap(self, step: int) -> None:
        self._steps += 1
        if self._steps % BATCH == 0:
            paused = self._timeline.host_microseconds()
            self._timeline.drain()
            self._start += self._timeline.host_microseconds() - paused

    def stop(self) -> float:
        return self._timeline.host_microseconds() - self._start
