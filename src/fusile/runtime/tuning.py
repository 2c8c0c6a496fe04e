"""Implements the option `autotune`, which times a few plans and remembers the fastest in the disk cache."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusile.cache import cached_bytes
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.scheduler import Plan
from fusile.target import Launch, Target

TUNED_TILINGS = 8
TUNED_LEADERS = 3  # This many plans at the top of the ranking are timed, even if they have the same tiling.
SAMPLES = 7
FLUSH_BYTES = 128 << 20  # more than any L2 cache
PROGRESS_SECONDS = 10  # the time spent tuning between two progress reports


class _Progress:
    """Reports the time spent tuning. It cannot give a total, since each kernel is tuned on its first call."""

    def __init__(self) -> None:
        self.kernels, self.seconds, self.reported = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self.kernels, self.seconds = self.kernels + 1, self.seconds + seconds
        if self.seconds - self.reported >= PROGRESS_SECONDS:
            self.reported = self.seconds
            print(f"Fusile is tuning: {self.seconds:.0f} s so far, kernel {self.kernels} is done", file=sys.stderr)


_progress = _Progress()


def shortlist(ranked: Sequence[Plan]) -> list[Plan]:
    """Return the plans to time: the first few of a ranking, and the best plan of each of its first tilings.

    A matmul's ranking starts with one tile in all its clusters and numbers of stages. Timing only those would never
    show that the cost model had chosen the wrong tile.
    """
    by_tiling: dict[object, Plan] = {}
    for plan in ranked:
        by_tiling.setdefault(plan.tiling, plan)
    return list(dict.fromkeys([*ranked[:TUNED_LEADERS], *list(by_tiling.values())[:TUNED_TILINGS]]))


def fastest(
    analysis: Analysis,
    plans: Sequence[Plan],
    launches: Callable[[], dict[Plan, Launch]],
    tensors: Sequence[torch.Tensor],
    target: Target,
) -> Plan:
    """Return the fastest of `plans`. `launches` compiles them, and is not called if the cache has the answer."""

    def measure() -> bytes:
        began = time.perf_counter()
        times = {plan: microseconds(launch, tensors) for plan, launch in launches().items()}
        _progress.add(time.perf_counter() - began)
        return str(min(times, key=times.__getitem__)).encode()

    facts = analysis.fusion.identity, analysis.sizes, analysis.alignments, target.device, *plans
    best = cached_bytes("plan", [str(fact) for fact in facts], measure).decode()
    return next(plan for plan in plans if str(plan) == best)


def microseconds(launch: Launch, tensors: Sequence[torch.Tensor]) -> float:
    """Return the median time of a launch, which on a GPU is measured with a cold L2 cache.

    Reading the flush buffer also keeps the GPU busy while the host launches, so the launch overhead is not measured.
    """
    if not tensors[0].is_cuda:
        began = time.perf_counter()
        launch(*tensors)
        return (time.perf_counter() - began) * 1e6
    with torch.cuda.device(tensors[0].device):
        flush = torch.empty(FLUSH_BYTES // 4, device=tensors[0].device)
        event: Callable[..., Any] = torch.cuda.Event
        events = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(SAMPLES)]
        for start, end in events:
            flush.sum()
            flush.sum()
            start.record()
            launch(*tensors)
            end.record()
        events[-1][1].synchronize()
        return statistics.median(float(start.elapsed_time(end)) for start, end in events) * 1e3
