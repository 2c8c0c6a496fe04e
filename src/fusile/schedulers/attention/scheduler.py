"""The scheduler of attention kernels."""

from collections.abc import Callable, Sequence

from fusile.ir.attention import Mix
from fusile.ir.device import Device
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.attention.plan import AttentionPlan
from fusile.schedulers.attention.problem import Problem
from fusile.schedulers.attention.search import Search
from fusile.schedulers.scheduler import Scheduler
from fusile.space.outline import Outline


class AttentionScheduler(Scheduler[AttentionPlan]):
    """Its segments are made before the cut, so the segmenter never has a question for it."""

    plan_type = AttentionPlan

    def claims(self, outline: Outline) -> bool:
        return False

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        return "attention takes no neighbours in"

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[AttentionPlan]:
        if not any(isinstance(op, Mix) for op in analysis.fusion.ops):
            return []
        search = Search(Problem(analysis), device)
        return search.ranked(pressure) or search.ranked(0)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[AttentionPlan], float]:
        return Search(Problem(analysis), device).microseconds
