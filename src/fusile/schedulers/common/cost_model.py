"""A model of a reduction kernel's time, by which plans are ranked.

benchmarks/fitting/plans.py timed plans on an H100, and fit.py there fitted the constants so that the fast ones come
first. They serve that order, and are no measurements of the hardware.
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
from fusile.schedulers.analysis import Analysis, reductions, transfers
from fusile.schedulers.common.recompute import cheapest_to_hold, cost, instructions, passes, phases, recompute, varies
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.common.two_passes import has_two_passes, in_two_passes

# Microseconds
LAUNCH = 2.99
LATENCY = 0.476  # of a load from DRAM, with the start of a block
SHUFFLE = 0.00789  # one step of an all-reduce
BARRIER = 0.03
CLUSTER_EXCHANGE = 0.418
RELOAD = 0.466  # of weights from the cache, after an all-reduce
BLOCK_START = 0.139  # between two blocks starting on one SM
CLUSTER_START = 0.535  # more, to launch a kernel of clusters
CLOSING = 0.0024  # to add one value of another thread, as a block ends
COLD_CODE = 0.000716  # for each instruction of a turn, to fetch it for the first time
FINISH = 2.19  # a finishing kernel with nothing to do

# In a microsecond, on one SM
SM_BYTES = 142_000
SM_INSTRUCTIONS = 304_000

# Instructions beside those for each element
ACCESS_INSTRUCTIONS = 4.0
DIVISION_INSTRUCTIONS = 3.65  # to find a vector's place along one more axis
EDGE_INSTRUCTIONS = 6.73  # for each lane of the two ragged vectors of a shifted row
THREAD_INSTRUCTIONS = 14.9
STEP_INSTRUCTIONS = 3.38  # for each word in each step of an all-reduce

PARTIAL_TRAFFIC = 0.987  # what a byte of partial results costs, in bytes of a stream
SENT_WORD = 0.1  # what a column's word for another block of the cluster costs its SM, in values of CLOSING
CACHED_TRAFFIC = 0.149  # and a byte that a second pass finds in the L2 cache
CACHE_BYTES = 187_000  # for each SM, the data at which half of a second pass misses
LOAD_OVERHEAD = 6.18  # the bytes that starting a run of adjacent loads is worth, in a block
STORE_OVERHEAD = 9.44  # and of stores, in a warp
LEAST_LOAD = 30.8  # bytes; a shorter run costs as much
LEAST_STORE = 27.1
DRAIN = 0.0646  # of a wave, lost as the blocks of the last one end at different times
FEW_THREADS = 307  # so many alone on an SM use half its issue slots
SMALL_BLOCK_LOSS = 0.0314  # of the time, with fewer than four warps in a block
ROWS_LOSS = 0.0158  # of the time, where rows wait for each other at a block's barrier
CLUSTER_LOSS = 0.0133  # of the time, for each doubling of a cluster
SHARPNESS = 3.83  # how closely the time follows the largest of its limits

UNSUITED = 1.15  # how much longer a streaming plan takes at sizes for which it would not be chosen

BASE_REGISTERS = 30
LOOP_REGISTERS = 4
MOST_REGISTERS = 255  # that a thread can have
MAY_SPILL = -(10**9)  # a pressure that makes any count of registers negative; see `residents`
FILE_REGISTERS = 16384  # an SM has several register files, and a warp lives in one
CLUSTERED_SMS = 0.91  # the share that large clusters can count on: each stays within one group of SMs


@dataclass(frozen=True)
class Demand:
    """What one form of a kernel asks for each element of the space."""

    itemsize: int  # of the narrowest stream
    loaded: int  # bytes
    stored: int
    live: int  # bytes in registers while a batch is worked on
    weights: int  # bytes of the small operands that vary along the reduced axes
    invariants: int  # how many small operands do not
    windows: int  # bytes of those that vary along the last axis and along some reduced one, as pooled gradients do
    partials: int  # bytes of the accumulators of reductions over other axes
    accumulators: int  # 32-bit words, of the reductions over these axes
    states: int  # the same, each weighed by the work of combining it
    instructions: float
    once: float  # instructions for each result of the reductions
    rounds: int  # all-reduces, one after another
    passes: int  # over the data, if it is not held

    @staticmethod
    def both(analysis: Analysis, axes: tuple[int, ...]) -> tuple[Demand, Demand]:
        """With the combiners as they are, and with those in two passes that can be."""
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
    """Estimate a kernel that makes one pass over its data, with vectors of `lanes` elements.

    Such kernels have no finer model, so a plan that would not be chosen at these sizes counts as a little slower.
    """
    moving = max(sum(map(analysis.bytes, analysis.transfers)) / device.bytes_per_microsecond, latency)
    narrowness = max(VECTOR_BYTES / 2 / vector_width / max(t.itemsize for t in analysis.transfers), 1)
    return LAUNCH + moving * math.sqrt(narrowness) * (1 if is_best else UNSUITED)


def clusters(device: Device) -> list[int]:
    return [size for size in (1, 2, 4, 8) if size <= device.max_cluster]


def registers(words: int, *, loops: bool) -> int:
    """Of a thread that has this many words of data."""
    return BASE_REGISTERS + LOOP_REGISTERS * loops + words


def occupancy(device: Device, threads: int, registers: int) -> int:
    """How many blocks fit on an SM; none if a thread would need more registers than it can have.

    A negative number of registers asks for one block, with as many as it can get.
    """
    if registers < 0:
        return int(threads <= device.threads_per_sm)
    if registers > MOST_REGISTERS:
        return 0
    files = max(device.registers_per_sm // FILE_REGISTERS, 1)
    warps = files * (device.registers_per_sm // files // (WARP * ceil_div(registers, 8) * 8))
    return min(min(warps, device.threads_per_sm // WARP) // ceil_div(threads, WARP), device.blocks_per_sm)


def parts(slots: int, groups: int, most: int) -> list[int]:
    """Among how many blocks each of `groups` might be shared, to fill the device's `slots` in whole waves."""
    most = power_of_two(most)  # rounded, so that nearby sizes share a kernel
    return sorted({1, *(min(max(int(waves * slots) // groups, 1), most) for waves in (0.5, 1, 2, 4))})


def all_reduce(team: int, cluster: int, rounds: int, in_warp: int = WARP) -> tuple[float, int]:
    """The latency of a thread's all-reduces, and how many steps each word of state takes."""
    steps, groups = (min(team, in_warp) - 1).bit_length(), ceil_div(team, in_warp) * cluster
    if groups == 1:
        return rounds * steps * SHUFFLE, steps
    steps += (min(groups, in_warp) - 1).bit_length() + ceil_div(groups, in_warp)
    return rounds * (steps * SHUFFLE + (CLUSTER_EXCHANGE if cluster > 1 else BARRIER)), steps


def slots(device: Device, blocks_per_sm: int, cluster: int) -> int:
    """How many clusters run at a time."""
    return max(int(blocks_per_sm * device.sms * (CLUSTERED_SMS if cluster > 2 else 1)) // cluster, 1)


def traffic(demand: Demand, loads: int, stores: int) -> tuple[float, float]:
    """What an element's loads and stores cost in bytes, when they are runs of this many elements."""

    def scattering(run: int, overhead: float, least: float) -> float:
        size = run * demand.itemsize
        return max(least / size, 1) + overhead / min(size, WARP * VECTOR_BYTES)

    loaded, stored = scattering(loads, LOAD_OVERHEAD, LEAST_LOAD), scattering(stores, STORE_OVERHEAD, LEAST_STORE)
    return demand.loaded * loaded, demand.stored * stored


@dataclass(frozen=True, kw_only=True)
class GridCost:
    """A grid whose blocks each take some turns of loading, computing and waiting."""

    blocks: int
    threads: int
    blocks_per_sm: int
    cluster: int
    bytes: float  # that the whole kernel moves through DRAM
    instructions: float  # of one thread in one turn
    wait: float  # microseconds in one turn
    iterations: int = 1
    passes: int = 1
    loaded: float = 0  # bytes of the first pass, which each other pass reads again
    overlapped: bool = False  # the next turn's loads are already in flight
    coupled: bool = False  # several rows share each barrier
    closing: float = 0  # values that a thread adds up after its last turn
    partials: float = 0  # bytes that a finishing kernel takes over

    def microseconds(self, device: Device) -> float:
        active = min(self.blocks, slots(device, self.blocks_per_sm, self.cluster) * self.cluster)
        together = ceil_div(active, device.sms)
        crowding = (self.loaded * active / self.blocks / device.sms / CACHE_BYTES) ** 2
        again = self.loaded * (self.passes - 1) * (CACHED_TRAFFIC + crowding) / (1 + crowding)
        moved = (self.bytes + again) / (self.blocks * self.iterations)
        computing = self.instructions * ceil_div(self.threads, WARP) * WARP / SM_INSTRUCTIONS
        working = computing * (1 + FEW_THREADS / self.threads) + self.wait
        loading = LATENCY + moved / SM_BYTES
        alone = max(loading, working) if self.overlapped else loading + working
        limits = (
            active * moved / device.bytes_per_microsecond,
            together * computing,
            together * BLOCK_START / self.iterations,
            alone,
        )
        turn = float(sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS))
        waves, rest = divmod(self.blocks, active)
        last = max(rest / active * turn, alone) if rest else 0  # a wave is no faster than a lone block
        time = self.iterations * ((waves + DRAIN * (self.blocks > active)) * turn + last) + alone / 2
        losses = CLUSTER_LOSS * math.log2(self.cluster) + SMALL_BLOCK_LOSS * (self.threads < 4 * WARP)
        time = time * (1 + losses + ROWS_LOSS * self.coupled) + LAUNCH + CLUSTER_START * (self.cluster > 1)
        finish = FINISH + self.partials * PARTIAL_TRAFFIC / device.bytes_per_microsecond if self.partials else 0
        return time + self.instructions * COLD_CODE + self.closing * CLOSING + finish


class _Spread(Protocol):
    @property
    def parts(self) -> int: ...


_P = TypeVar("_P", bound=_Spread)


class Search(ABC, Generic[_P]):
    """A segment's reductions at given sizes, for one family of plans."""

    device: Device

    @abstractmethod
    def plans(self, pressure: int) -> Iterator[_P]:
        """Those that leave each thread `pressure` spare registers."""

    @abstractmethod
    def cost(self, plan: _P) -> GridCost: ...

    def ranked(self, pressure: int, in_one_kernel: bool) -> list[_P]:
        """The fastest first. Where nothing fits in registers, plans that spill are still right."""
        plans = list(self.plans(pressure)) or list(self.plans(MAY_SPILL))
        plans = [plan for plan in plans if plan.parts == 1 or not in_one_kernel]
        return sorted(plans, key=lambda plan: self.cost(plan).microseconds(self.device))
