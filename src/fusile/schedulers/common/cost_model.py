"""The cost model that ranks the plans of a reduction kernel.

A family's `Search` enumerates its plans, and describes each as a `GridCost`. That estimates the time of one iteration
from DRAM's bandwidth, the SM's issue rate and latency, and multiplies it by the iterations and the waves.

benchmarks/fitting/plans.py timed plans on an H100, and fit.py there fitted the constants so that the fast plans come
first. The constants serve that order, and are not measurements of the hardware.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from fusile.ir.device import VECTOR_BYTES, WARP, Device
from fusile.ir.expr import ceil_div
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Reduce
from fusile.schedulers.analysis import Analysis, Vectors, reductions, transfers
from fusile.schedulers.common.recompute import cheapest_to_hold, cost, instructions, passes, phases, recompute, varies
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.common.two_passes import has_two_passes, in_two_passes

# These are microseconds.
LAUNCH = 2.99
LATENCY = 0.476  # A load from DRAM takes this long, together with the start of a block.
SHUFFLE = 0.00789  # This is one step of an all-reduce.
BARRIER = 0.03
CLUSTER_EXCHANGE = 0.418
RELOAD = 0.466  # Loading the weights from the cache after an all-reduce takes this long.
BLOCK_START = 0.139  # Two blocks start on one SM at least this far apart.
CLUSTER_START = 0.535  # A launch takes this much longer if the kernel has clusters.
CLOSING = 0.0024  # At a block's end, adding one value of another thread takes this long.
COLD_CODE = 0.000716  # Fetching an instruction for the first time takes this long.
FINISH = 2.19  # A finishing kernel takes this long even with nothing to do.

# One SM loads this many bytes, and issues this many thread instructions, in a microsecond.
SM_BYTES = 142_000
SM_INSTRUCTIONS = 304_000

# These instructions come on top of the arithmetic on each element.
ACCESS_INSTRUCTIONS = 4.0  # Each load or store takes these, with its address.
DIVISION_INSTRUCTIONS = 3.65  # These find a vector's index along one more axis.
EDGE_INSTRUCTIONS = 6.73  # Each element of the two ragged vectors of a shifted row takes these.
THREAD_INSTRUCTIONS = 14.9  # Each thread takes these to start.
STEP_INSTRUCTIONS = 3.38  # Each word takes these in each step of an all-reduce.

PARTIAL_TRAFFIC = 0.987  # A byte of partial results costs as much as this many bytes from DRAM.
SENT_WORD = 0.1  # Sending a column's word to another block of the cluster costs its SM this many times CLOSING.
CACHED_TRAFFIC = 0.149  # A byte that a second pass finds in the L2 cache costs as much as this many from DRAM.
CACHE_BYTES = 187_000  # With this much data for each SM, half of a second pass misses the L2 cache.
LOAD_OVERHEAD = 6.18  # Each contiguous run that a block loads costs this many extra bytes.
STORE_OVERHEAD = 9.44  # Each contiguous run that a warp stores costs this many extra bytes.
LEAST_LOAD = 30.8  # A shorter run of loads costs as much as this many bytes.
LEAST_STORE = 27.1  # The same holds for stores.
DRAIN = 0.0646  # This share of a wave is lost, because the last blocks end at different times.
FEW_THREADS = 307  # This many threads, alone on an SM, use half of its issue slots.
SMALL_BLOCK_LOSS = 0.0314  # Blocks of fewer than four warps lose this share of the time.
ROWS_LOSS = 0.0158  # This share is lost where rows wait for each other at a block's barrier.
CLUSTER_LOSS = 0.0133  # This share is lost for each doubling of the cluster.
SHARPNESS = 3.83  # The limits on an iteration are combined by this p-norm, which is a soft maximum.

UNSUITED = 1.15  # A one-pass plan takes this many times as long at sizes for which it would not be chosen.

BASE_REGISTERS = 30  # A thread needs these for addresses and temporaries, beside its data.
LOOP_REGISTERS = 4  # It needs these as well if it loops.
MOST_REGISTERS = 255  # The hardware allows a thread this many.
MAY_SPILL = -(10**9)  # This pressure makes any count of registers negative, which `occupancy` takes as no limit.
LINE_BYTES = 128  # This is a line of the L1 cache.
ISSUED_PER_CYCLE = 4  # An SM issues one instruction for each of this many warps in a cycle.
FILE_REGISTERS = 16384  # An SM has several register files of this size, and a warp lives in one.
CLUSTERED_SMS = 0.91  # Large clusters can use only this share of the SMs, since each stays within one GPC.


@dataclass(frozen=True)
class Demand:
    """What a reduction kernel moves, holds and computes. Bytes and instructions are for one element of the space."""

    itemsize: int  # This is that of the narrowest full-size transfer.
    loaded: int  # The full-size loads move this many bytes.
    stored: int  # The full-size stores move this many.
    live: int  # This many bytes are in registers while the element is worked on.
    weights: int  # These bytes are of small operands that vary along the reduced axes, such as a norm's weight.
    invariants: int  # This many small operands are the same all along the reduced axes.
    windows: int  # These bytes are of small operands that vary along the last axis and a reduced one, as in pooling.
    partials: int  # These bytes are the accumulators of reductions over the other axes.
    accumulators: int  # These 32-bit words are the accumulators of the reductions over the main axes.
    states: int  # These are the same words, each weighted by the work of combining it.
    instructions: float
    once: float  # These instructions run only once for each result of the reductions.
    rounds: int  # This many all-reduces run one after another.
    passes: int  # A kernel that is not persistent reads its data this many times.

    @staticmethod
    def both(analysis: Analysis, axes: tuple[int, ...]) -> tuple[Demand, Demand]:
        """Return the demand with the one-pass combiners, and that with `two_passes.py` applied."""
        one_pass = _demand(analysis, analysis.fusion, axes)
        if not any(has_two_passes(op, axes) for op in analysis.fusion.ops):
            return one_pass, one_pass
        return one_pass, _demand(analysis, in_two_passes(analysis.fusion, axes), axes)


def _demand(analysis: Analysis, fusion: Fusion, axes: tuple[int, ...]) -> Demand:
    held, phase = cheapest_to_hold(fusion, axes), phases(fusion, axes)
    ours = [op for op in reductions(fusion) if op.axes == axes]
    words = [(ceil_div(t.dtype.itemsize, 4), op.combiner) for op in ours for t in op.outputs]
    loads = [t for t in transfers(fusion) if t.is_load]
    small = [t for t in loads if t.op.domain != analysis.shape]
    return Demand(
        itemsize=min((t.itemsize for t in analysis.full_size), default=4),
        loaded=analysis.full_size_bytes(loads=True),
        stored=analysis.full_size_bytes(loads=False),
        live=max(sum(t.itemsize for t in loads if t not in small), sum(t.dtype.itemsize for t in held)),
        weights=sum(t.itemsize for t in small if t.spans(axes[-1:])),
        invariants=sum(not t.spans(axes[-1:]) and t.spans(analysis.axes[-1:]) for t in small),
        windows=sum(t.itemsize for t in small if t.spans(analysis.axes[-1:]) and varies(t.op.domain, axes)),
        partials=sum(t.dtype.itemsize for op in reductions(fusion) if op.axes != axes for t in op.outputs),
        accumulators=sum(n for n, _ in words),
        states=sum(n * max(combiner.cost // 4, 1) for n, combiner in words),
        instructions=instructions(recompute(fusion, axes, held), axes),
        once=sum(cost(op) for op in fusion.ops if not isinstance(op, Reduce) and not varies(op.domain, axes)),
        rounds=1 + max(phase[op] for op in ours),
        passes=passes(fusion, axes),
    )


def streaming_time(analysis: Analysis, device: Device, vector_width: int, is_best: bool, latency: float = 0) -> float:
    """Estimate the microseconds of a kernel that makes one pass over its data, such as an elementwise one.

    Such kernels have no finer model, so a plan that would not be chosen at these sizes counts as a little slower.
    """
    moving = max(sum(map(analysis.bytes, analysis.transfers)) / device.bytes_per_microsecond, latency)
    narrowness = max(VECTOR_BYTES / 2 / vector_width / max(t.itemsize for t in analysis.transfers), 1)
    return LAUNCH + moving * math.sqrt(narrowness) * (1 if is_best else UNSUITED)


def clusters(device: Device) -> list[int]:
    """Return the cluster sizes that plans may use."""
    return [size for size in (1, 2, 4, 8) if size <= device.max_cluster]


def registers(words: int, *, loops: bool) -> int:
    """Estimate the registers of a thread that holds this many 32-bit words of data."""
    return BASE_REGISTERS + (LOOP_REGISTERS if loops else 0) + words


def occupancy(device: Device, threads: int, registers: int) -> int:
    """Return how many blocks fit on an SM, or 0 if a thread would need more registers than it can have.

    A negative number of registers asks for one block, with as many registers as it can get.
    """
    if registers < 0:
        return int(threads <= device.threads_per_sm)
    if registers > MOST_REGISTERS:
        return 0
    files = max(device.registers_per_sm // FILE_REGISTERS, 1)
    warps = files * (device.registers_per_sm // files // (WARP * ceil_div(registers, 8) * 8))
    return min(min(warps, device.threads_per_sm // WARP) // ceil_div(threads, WARP), device.blocks_per_sm)


def parts(slots: int, groups: int, most: int) -> list[int]:
    """Return the numbers of blocks among which each of `groups` reductions might be split.

    They are chosen so that the grid fills the device's `slots` in whole waves, and are about `most` at the largest.
    """
    most = power_of_two(most)  # Rounding lets nearby sizes share a kernel.
    filling = (int(waves * slots) // groups for waves in (0.5, 1, 2, 4))
    return sorted({1, *(min(max(count, 1), most) for count in filling)})


def all_reduce(threads: int, cluster: int, rounds: int, in_warp: int = WARP) -> tuple[float, int]:
    """Return the latency of a thread's all-reduces, and how many steps each word of state takes.

    In each block of the cluster, `threads` threads share a reduction, and at most `in_warp` of them are in one warp.
    """
    steps = (min(threads, in_warp) - 1).bit_length()
    groups = ceil_div(threads, in_warp) * cluster
    if groups == 1:
        return rounds * steps * SHUFFLE, steps
    steps += (min(groups, in_warp) - 1).bit_length() + ceil_div(groups, in_warp)
    return rounds * (steps * SHUFFLE + (CLUSTER_EXCHANGE if cluster > 1 else BARRIER)), steps


def slots(device: Device, blocks_per_sm: int, cluster: int) -> int:
    """Return how many clusters run at a time, which is the size of a wave."""
    return max(int(blocks_per_sm * device.sms * (CLUSTERED_SMS if cluster > 2 else 1)) // cluster, 1)


def stray_loads(vectors: Vectors, threads_per_row: int) -> float:
    """Return the time, counted in instructions, that the L1 cache takes to load a vector's elements one by one.

    If rows of 49 are shifted to align the scores of a softmax, those of its broadcast bias are misaligned. The cache
    serves one line in a cycle, and each of the loads touches all the lines of its warp's vectors.
    """
    if not vectors.stray_bytes:
        return 0
    lines = WARP * vectors.width * vectors.stray_bytes / LINE_BYTES + WARP / min(threads_per_row, WARP) / 2
    return vectors.width * lines * ISSUED_PER_CYCLE


def traffic(demand: Demand, loads: int, stores: int) -> tuple[float, float]:
    """Return the effective bytes of an element's loads and stores, if they coalesce in runs of this many elements."""

    def scattering(run: int, overhead: float, least: float) -> float:
        size = run * demand.itemsize
        return max(least / size, 1) + overhead / min(size, WARP * VECTOR_BYTES)

    loaded, stored = scattering(loads, LOAD_OVERHEAD, LEAST_LOAD), scattering(stores, STORE_OVERHEAD, LEAST_STORE)
    return demand.loaded * loaded, demand.stored * stored


@dataclass(frozen=True, kw_only=True)
class GridCost:
    """A plan as the model sees it: a grid whose blocks each run some iterations of loading, computing and waiting."""

    blocks: int
    threads: int
    blocks_per_sm: int
    cluster: int
    bytes: float  # The whole kernel moves this many through DRAM.
    instructions: float  # One thread runs this many in one iteration.
    wait: float  # It waits for this many microseconds in one iteration.
    iterations: int = 1
    passes: int = 1
    loaded: float = 0  # The first pass loads this many bytes, which each other pass reads again.
    overlapped: bool = False  # The next iteration's loads are already in flight.
    coupled: bool = False  # Several rows share each barrier.
    closing: float = 0  # A thread adds up this many values after its last iteration.
    partials: float = 0  # A finishing kernel takes over this many bytes.

    def microseconds(self, device: Device) -> float:
        active = min(self.blocks, slots(device, self.blocks_per_sm, self.cluster) * self.cluster)
        blocks_on_an_sm = ceil_div(active, device.sms)

        # A later pass finds less of its data in the L2 cache, the more data the active blocks have.
        crowding = (self.loaded * active / self.blocks / device.sms / CACHE_BYTES) ** 2
        reloaded = self.loaded * (self.passes - 1) * (CACHED_TRAFFIC + crowding) / (1 + crowding)

        # This is one iteration of a block that has its SM to itself.
        moved = (self.bytes + reloaded) / (self.blocks * self.iterations)
        computing = self.instructions * ceil_div(self.threads, WARP) * WARP / SM_INSTRUCTIONS
        working = computing * (1 + FEW_THREADS / self.threads) + self.wait
        loading = LATENCY + moved / SM_BYTES
        alone = max(loading, working) if self.overlapped else loading + working

        # In a full wave, it is bound by DRAM, by the issue rate, by the start of blocks, or by that latency.
        limits = (
            active * moved / device.bytes_per_microsecond,
            blocks_on_an_sm * computing,
            blocks_on_an_sm * BLOCK_START / self.iterations,
            alone,
        )
        iteration = float(sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS))

        waves, rest = divmod(self.blocks, active)
        last_wave = max(rest / active * iteration, alone) if rest else 0  # A wave is no faster than a lone block.
        drain = DRAIN if self.blocks > active else 0
        time = self.iterations * ((waves + drain) * iteration + last_wave) + alone / 2

        losses = CLUSTER_LOSS * math.log2(self.cluster) + (SMALL_BLOCK_LOSS if self.threads < 4 * WARP else 0)
        slowdown = 1 + losses + (ROWS_LOSS if self.coupled else 0)
        time = time * slowdown + LAUNCH + (CLUSTER_START if self.cluster > 1 else 0)
        finish = FINISH + self.partials * PARTIAL_TRAFFIC / device.bytes_per_microsecond if self.partials else 0
        return time + self.instructions * COLD_CODE + self.closing * CLOSING + finish


class _Spread(Protocol):
    @property
    def parts(self) -> int: ...


_P = TypeVar("_P", bound=_Spread)


class Search(ABC, Generic[_P]):
    """The plans of one family for one segment at given sizes, and the cost of each."""

    device: Device

    @abstractmethod
    def plans(self, pressure: int) -> Iterator[_P]:
        """Yield the plans that leave each thread `pressure` spare registers."""

    @abstractmethod
    def cost(self, plan: _P) -> GridCost: ...

    def ranked(self, pressure: int, in_one_kernel: bool) -> list[_P]:
        """Return the plans, the fastest first.

        If none fits in registers, return those that spill, which are still correct.
        """
        plans = list(self.plans(pressure)) or list(self.plans(MAY_SPILL))
        plans = [plan for plan in plans if plan.parts == 1 or not in_one_kernel]
        return sorted(plans, key=lambda plan: self.cost(plan).microseconds(self.device))
