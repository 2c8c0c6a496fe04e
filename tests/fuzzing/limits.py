"""Watches the CPU time and the memory of a worker process from outside, so that a runaway compile can be stopped.

The worker cannot watch itself, because a signal handler does not run during one long call into C. A limit on its
address space would not do either, because CUDA reserves far more addresses than it ever uses.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

HANG = 600  # seconds on the clock, for a worker that waits and so uses no CPU time
POLL = 0.1  # seconds between two looks at a worker


class Runaway(Exception):
    """A worker has passed one of its limits."""


@dataclass(frozen=True)
class Limits:
    """What a worker may spend on one program, beyond what it had used before."""

    cpu_seconds: float = 60
    gigabytes: float = 3


def usage(pid):
    """The CPU seconds that all threads of a process have used, and the gigabytes that it has in memory."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = int(fields[11]), int(fields[12])
    resident_pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"), resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e9


def receive(pipe, pid, limits):
    """Wait for the next message of the process `pid`, and raise `Runaway` as soon as it passes a limit."""
    deadline = time.monotonic() + HANG
    seconds_before, gigabytes_before = usage(pid)
    while not pipe.poll(POLL):
        seconds, gigabytes = usage(pid)
        if seconds - seconds_before > limits.cpu_seconds:
            raise Runaway(f"took over {limits.cpu_seconds:g} s of CPU time")
        if gigabytes - gigabytes_before > limits.gigabytes:
            raise Runaway(f"took over {limits.gigabytes:g} GB of memory")
        if time.monotonic() > deadline:
            raise Runaway("hung")
    return pipe.recv()
