"""What every kind of benchmark does with its cases: it compiles them, then times them, and prints the rows."""

import contextlib
import gc
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness.timing import DEVICE

# The figures of one line of a table. It has a "name", and for each peer that ran, PEER and "PEER error".
Row = dict[str, Any]


@dataclass(frozen=True)
class Bench(ABC):
    """`compile` may share the GPU with other processes, while `time` has it alone."""

    peers: Sequence[str]
    check: bool = False  # whether to print a closer comparison with eager, for the kinds that have one
    profile: bool = False  # likewise, the kernels that take most of the time

    @abstractmethod
    def compile(self, case: Any) -> Any:
        """Return what `time` needs."""

    @abstractmethod
    def time(self, case: Any, compiled: Any) -> list[Row]: ...

    def empty_rows(self, case: Any) -> list[Row]:
        """Return the case's rows before any figure is known, as they stay if the case kills its process."""
        return [{"name": case.name}]

    @abstractmethod
    def heading(self) -> str: ...

    @abstractmethod
    def line(self, row: Row) -> str: ...

    def summary(self, rows: Sequence[Row]) -> list[str]:
        return []

    @abstractmethod
    def is_right(self, row: Row) -> bool:
        """Return whether Fusile ran, and gave the right result."""


class Jobs:
    """The cases of one run, each with its bench. Workers take them by their position."""

    def __init__(self, jobs: Sequence[tuple[Bench, Any]]) -> None:
        self.jobs = jobs
        self.compiled: dict[int, Any] = {}

    def prepare(self, index: int) -> None:
        bench, case = self.jobs[index]
        self.compiled[index] = bench.compile(case)
        gc.collect()  # compilers leave tensors in cycles
        torch.cuda.empty_cache()

    def measure(self, index: int) -> list[Row]:
        if index not in self.compiled:
            self.prepare(index)
        bench, case = self.jobs[index]
        rows = bench.time(case, self.compiled.pop(index))
        torch.cuda.empty_cache()
        return rows


@contextlib.contextmanager
def reported(peer: str, case: str) -> Iterator[None]:
    """Name a peer that fails, and let the others go on."""
    try:
        yield
        torch.zeros((), device=DEVICE).item()  # a kernel's fault shows only once the host waits
    except Exception as error:
        reason = traceback.format_exc() if peer == "fusile" else repr(error)[:200]
        print(f"{peer} failed on {case}: {reason}", flush=True)
        torch.zeros((), device=DEVICE).item()  # after a fault this raises again, and ends the process
