"""What a family of kernels must provide. `registry.py` lists the families."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, TypeVar

from fusile.ir.device import Device
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.kernel_ir.kernel import Kernel
from fusile.lower.passes import lower
from fusile.schedule.primitives import Schedule
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.common.early_weights import with_weights_streamed
from fusile.schedulers.common.skipping import skipped_unless_needed
from fusile.space.outline import Outline

# These are the microseconds that a merge saves by itself. The LAUNCH of the cost model is another number: it is fitted
# together with that model's other terms, to rank the plans of one kernel, and a new fit must not move the cuts.
SAVED_LAUNCH = 2.0

NO_COMMON_GRID = "no one grid of threads suits the axes that they reduce and keep"
MIXED_KINDS = "reductions, scans and scatters do not share a kernel"


@dataclass(frozen=True)
class Generated:
    """The kernel of one plan. If it leaves partial results in `workspaces`, the fusion `finish` completes them.

    Both take their other parameters, by name, from the segment's.
    """

    kernel: Kernel
    schedule: object  # This is what `FUSILE_DUMP=schedule` prints.
    workspaces: tuple[Tensor, ...] = ()
    finish: Fusion | None = None
    blocks_per_sm: int = 1  # This many blocks must fit on an SM together.
    adds_to_workspaces: bool = False  # They must then start as zeros.


class Plan(ABC):
    """All the choices for one kernel, as a frozen dataclass. It prints as the call that makes it."""

    harmless_spill: ClassVar[int] = 8  # If the kernel spills more bytes than this, a more frugal plan is tried.

    @abstractmethod
    def generate(self, analysis: Analysis, verify: bool) -> Generated: ...

    @property
    def tiling(self) -> object:
        """Return a key that is equal for plans that differ only in details. The tuner times several tilings."""
        return self

    def in_blocks_of(self, threads: int, cluster: int) -> "Plan | None":
        """Return this plan with so many threads in a block, if it could then share a launch with other kernels.

        That launch has clusters of the given size.
        """
        return None

    def __str__(self) -> str:
        plan: Any = self
        given = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(plan) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(given)})"


@dataclass(frozen=True)
class Scheduled:
    """A schedule, and the fusion that finishes its partial results. Any new output of the schedule is a workspace."""

    schedule: Schedule
    finish: Fusion | None = None
    blocks_per_sm: int = 1


class SchedulePlan(Plan):
    """A plan whose kernel is written in the scheduling primitives."""

    @abstractmethod
    def schedule(self, fusion: Fusion) -> Scheduled: ...

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        scheduled = self.schedule(analysis.fusion)
        kernel = lower(scheduled.schedule, analysis.alignments, verify=verify)
        kernel = with_weights_streamed(kernel, analysis, scheduled.blocks_per_sm)
        kernel = skipped_unless_needed(kernel, analysis.fusion)
        given = {t.name for t in analysis.fusion.output_tensors}
        workspaces = tuple(t for t in scheduled.schedule.fusion.output_tensors if t.name not in given)
        return Generated(kernel, scheduled.schedule, workspaces, scheduled.finish, scheduled.blocks_per_sm)


P = TypeVar("P", bound=Plan)


class Scheduler(ABC, Generic[P]):
    """A family of kernels, which serves one shape of data.

    It is asked at two times. While a fusion is being cut, the segmenter shows it the `Outline` of each merge that it
    considers, and must get a quick answer. Later, the runtime shows it the `Analysis` of a finished segment at the
    sizes of a call, and gets plans.
    """

    plan_type: ClassVar[type[Plan]]

    @abstractmethod
    def claims(self, outline: Outline) -> bool:
        """Return whether the space is of this family's kind. The first scheduler that claims a space judges it."""

    @abstractmethod
    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        """Return why no kernel of this family can compute a space that it claims, or None if one can."""

    def estimate(self, outline: Outline, device: Device) -> float:
        """Estimate that kernel's microseconds roughly. This only decides whether two kernels become one."""
        return SAVED_LAUNCH + (outline.loaded_bytes + outline.stored_bytes) / device.bytes_per_microsecond

    @abstractmethod
    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[P]:
        """Return the plans worth trying, the best first, or none if the segment is not of this family's kind.

        After a kernel has spilled, `pressure` asks for plans that leave that many registers to spare.
        """

    @abstractmethod
    def timer(self, analysis: Analysis, device: Device) -> Callable[[P], float]:
        """Return a function that estimates the microseconds of any plan of this family, even one made
        for other sizes.
        """

    def serves_all_sizes(self, plan: P, analysis: Analysis) -> bool:
        """Return whether the plan stays correct however large the segment's dynamic sizes grow."""
        return True
