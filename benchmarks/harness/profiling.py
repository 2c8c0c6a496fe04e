"""Where the GPU's time goes in one step of a model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

TOP_KERNELS = 40
# A kernel is of the first kind whose pattern its name matches.
KINDS = {
    "generated": r"^(fusile|triton)_",
    "attention": r"flash|fmha|sdpa|attention|fusion::|convert_dq",
    "convolution": r"conv|fprop|dgrad|wgrad|cudnn",
    "matmul": r"gemm|gemv|nvjet|cutlass|cublas|splitK",
    "other": r"",
}

Launches = list[tuple[str, float]]  # the name and the microseconds of each


def launches_in(step: Callable[[], object]) -> Launches:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    return without_overlap((event.name, event.time_range.start, event.time_range.end) for event in events)


def without_overlap(spans: Iterable[tuple[str, float, float]]) -> Launches:
    """Charge each launch only with the time after its predecessor's end.

    A dependent launch starts early and waits. If it runs from 8 to 15 after one from 0 to 10, it is charged with 5.
    """
    launches, previous_end = [], 0.0
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        launches.append((name, end - max(start, previous_end)))
        previous_end = end
    return launches


def kind_of(name: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))


def milliseconds_by(group: Callable[[str], str], launches: Launches) -> dict[str, float]:
    """Add up the launches by the group of their names, and put the longest group first."""
    totals = Counter()
    for name, microseconds in launches:
        totals[group(name)] += microseconds / 1e3
    return dict(totals.most_common())


def report_kernels(launches: Launches) -> None:
    times, calls = milliseconds_by(str, launches), Counter(name for name, _ in launches)
    total = sum(times.values())
    print(f"{total:.2f} ms on the GPU in {len(launches)} launches")
    print(f"{'ms':>8}{'share':>7}{'calls':>7}{'us each':>9}  kernel")
    for name, spent in list(times.items())[:TOP_KERNELS]:
        print(f"{spent:8.2f}{spent / total:7.1%}{calls[name]:7}{spent / calls[name] * 1e3:9.1f}  {name[:110]}")
