"""How time is measured: on the GPU for kernels, on the host for calls, and on the clock for whole steps."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU is for rehearsals
TIMED_CALLS = 15
GPU_CALLS = 2 + TIMED_CALLS  # the first two warm up
FLUSH_FLOATS = 40 << 20  # 160 MiB, over three times an H100's L2
STALL_CYCLES = 4_000_000  # about 2 ms, in which the host enqueues the whole call
BRIEF_CALLS, BRIEF_STALL_CYCLES = 5, 1_600_000  # for a set of hundreds of functions, each of a few ops
LONG_MICROSECONDS = 5_000  # a call that takes this long is timed exactly enough by one sample
SUSTAINED_MICROSECONDS = 30_000  # of calls to warm up, and as many again to time


def gpu_microseconds(call: Callable[[], object], calls: int = TIMED_CALLS) -> float:
    """Return the median GPU time of `call` with a cold L2. The host's time is left out."""
    samples = [_one_cold_call(call) for _ in range(GPU_CALLS - TIMED_CALLS + calls)]
    return statistics.median(samples[-calls:])


def brief_microseconds(call: Callable[[], object]) -> float:
    """Return what `gpu_microseconds` does, from fewer samples. The call must have run before."""
    samples = [_one_cold_call(call, BRIEF_STALL_CYCLES)]
    while len(samples) < BRIEF_CALLS and min(samples[1:], default=0) < LONG_MICROSECONDS:
        samples.append(_one_cold_call(call, BRIEF_STALL_CYCLES))
    return statistics.median_low(samples)


def sustained_microseconds(call: Callable[[], object]) -> float:
    """Return the GPU time of `call` once a run of such calls has brought the GPU down to the clock that it sustains."""
    calls = max(round(SUSTAINED_MICROSECONDS / _one_cold_call(call)), 1)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for event in start, end:
        for _ in range(calls):
            call()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def copy_microseconds(moved: int, timer: Callable[..., float] | None = None) -> float:
    """Return the time of an elementwise kernel whose reads and writes add up to `moved` bytes."""
    source = torch.randn(max(moved // 8, 1), device=DEVICE)
    result = torch.empty_like(source)
    return (timer or gpu_microseconds)(lambda: torch.neg(source, out=result))


def host_microseconds(call: Callable[[], object], rounds: int = 8, calls: int = 300) -> float:
    """Return the host's time for `call` in the best round. A round is too short to fill the launch queue."""

    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    return min(one_round() for _ in range(rounds)) / calls * 1e6


def seconds(call: Callable[[], object]) -> float:
    """Return the time on the clock, from an idle GPU to an idle GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], calls: int = TIMED_CALLS) -> float:
    return statistics.median(seconds(call) for _ in range(calls))


def step_milliseconds_and_gib(step: Callable[[], object], calls: int = TIMED_CALLS) -> tuple[float, float]:
    """Return the median time of a step that has been warmed up, and the peak of allocated memory."""
    torch.cuda.reset_peak_memory_stats()
    return median_seconds(step, calls) * 1e3, torch.cuda.max_memory_allocated() / 2**30


def _one_cold_call(call: Callable[[], object], stall_cycles: int = STALL_CYCLES) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _flush_buffer().sum()  # a read, since a write would leave dirty lines for `call` to evict
    torch.cuda._sleep(stall_cycles)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.ones(FLUSH_FLOATS, device=DEVICE)
