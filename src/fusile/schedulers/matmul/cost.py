"""Estimates the time of a matmul kernel's plan, and of the library's kernel for the same matmul.

The constants are fitted to an H100 by `benchmarks.fitting.matmul_fit`. Times are in microseconds, and rates are for one
microsecond on one SM.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.device import Device
from fusile.ir.expr import Var, product
from fusile.ir.matmul import Grouping, Matmul

LAUNCH = 3.34
MULTIPLY_ADDS = 3.66e6  # These are of 16-bit floats, at the clock that the GPU sustains. fp8 has twice the rate.
CACHE_BYTES = 204_000  # The L2 cache delivers this many to each SM.
# In a model the GPU runs at its power limit, and each byte from the cache costs it some clock. Single calls do not show
# that, so this rate is not fitted. It makes multicast worth about 3%.
POWER_BYTES = 800_000
EPILOGUE_CACHE = 1.43  # A byte of an epilogue that runs beside a main loop takes this many of those.
LATENCY = 1.01  # A stage of the ring takes this long to fill again.
SHARED_BYTES = 249_000
STEP = 0.00934  # Each K tile takes this long besides.
STEP_SHARPNESS = 17.3  # This says how closely a K tile's time follows the largest of its limits. See `_largest`.
SHALLOW_LOSS = 0.0542  # Three stages take this much longer than four, and two take four times as much longer.
THIRD_CONSUMER_LOSS = 0.00381
CLUSTER_LAUNCH = 1.16
UNALIGNED_LOSS = 0.287  # A load takes this much longer if its lines straddle those of the cache.
PROMOTION_LOSS = 0.395  # A lone consumer leaves the tensor cores idle while it adds fp8 sums. Several cover for it.
SLOW_LOADS = 1.3, 4.0  # These factors, for cp.async and for ordinary loads, are not fitted.
LAST_WAVE = 0.57  # An SM without a tile in the last wave wastes this share of the time. The others then run faster.
TILE = 0.121  # The tensor cores idle for this long between two tiles, unless the consumers take turns.
TURN = 0.0587  # If they do, they idle for this long.
ISSUE = 0.000624  # This is one instruction of an epilogue, for each warp that shares a scheduler.
LONE_ISSUE = 0.00137  # It takes this long in a warp that runs beside another's main loop,
INTERFERENCE = 0.00033  # and slows that loop by this much.
STAGED = 0.246  # A warp waits this long for each chunk that it moves through shared memory.
EXPOSED_LOAD = 0.408  # It waits this long for a load that was started only one chunk ahead.
EXPOSED_STORE = 0.176  # It waits this long for TMA to read the last chunk, if there is only one slot for stores.
DIRECT_INSTRUCTIONS = 11.4  # A value that moves straight to or from global memory is worth this many instructions.
EPILOGUE_TRAFFIC = 0.123  # This share of the time of an epilogue's bytes is not hidden, if the consumers take turns,
BURST_TRAFFIC = 0.281  # and this share if all blocks run their epilogues at the same moments.
TRAFFIC = 1.16  # The kernel moves its bytes this much more slowly than a copy.
FINISH = 1.66
PARTIAL_TRAFFIC = 0.948  # A byte of a workspace, written and read again, costs this many bytes of DRAM's.
SHARPNESS = 4.69
PROLOGUE_ISSUE = 0.0011, 0.0007  # An instruction of a prologue takes this long, with one producer and with two.
PROLOGUE_STEP = 45  # Each warp of a producer has this many more for each K tile.
PROLOGUE_IDLE = 0.6  # Shared memory, which limits such a kernel, is idle for this share of the prologue's time.

LIBRARY_LAUNCH = 4.9
LIBRARY_MULTIPLY_ADDS = 3.15e6
LIBRARY_EXTRA_TERMS = 129  # Each element of the result costs the library as much as this many more terms.
LIBRARY_GROUPED = 1.2  # Its grouped and fp8 kernels take this many times as long.
LIBRARY_FP8 = 1.16
LIBRARY_SHARPNESS = 3.06


@dataclass(frozen=True)
class PrologueCost:
    instructions: float  # It takes this many for each weight.
    source_bytes: int  # It reads this many for one stage.
    producers: int

    def microseconds(self, width: int) -> float:
        """Return the time in which the producers compute one K tile of so many columns."""
        instructions = self.instructions * width * 64 / 128 + PROLOGUE_STEP * self.producers
        return instructions * PROLOGUE_ISSUE[self.producers - 1]


@dataclass(frozen=True)
class MainLoop:
    steps: float  # It takes this many K tiles.
    width: int  # Its instruction has this many columns.
    a_bytes: int  # These two are of one stage.
    b_bytes: int
    is_promoted: bool
    unaligned: float  # This share of those bytes is in lines that straddle those of the cache.
    prologue: PrologueCost | None = None


@dataclass(frozen=True)
class TileCost:
    """The numbers of a plan at given sizes from which its time follows."""

    rows: int
    consumers: int
    ping_pong: bool
    cluster: tuple[int, int]
    stages: int
    places: float  # The clusters take this many tiles in all.
    loops: tuple[MainLoop, ...]
    loader: int  # The slowest operand comes by TMA if this is 0, by cp.async if it is 1, and else by ordinary loads.
    instructions: float  # Each thread of a consumer has this many for a tile's epilogue.
    direct_values: int
    staged_chunks: int
    exposed_loads: float
    exposed_stores: int
    operand_bytes: int
    epilogue_bytes: int
    workspace_bytes: int

    def microseconds(self, device: Device) -> float:
        waves = self.places / (device.sms // (self.cluster[0] * self.cluster[1]))
        whole_waves = math.ceil(waves)
        # Idle SMs leave power and cache to the others, which is of no use where shared memory is the limit.
        tiles = whole_waves if self.loops[0].prologue else waves + (whole_waves - waves) * LAST_WAVE
        steps = self.places * self.cluster[0] * self.cluster[1] * sum(each.steps for each in self.loops)
        beside = self.epilogue_bytes / steps if self.ping_pong else 0
        main = sum(each.steps * self._step(each, beside) for each in self.loops)
        instructions = self.instructions + self.direct_values * DIRECT_INSTRUCTIONS
        waits = self.staged_chunks * STAGED + self.exposed_loads * EXPOSED_LOAD + self.exposed_stores * EXPOSED_STORE
        if self.ping_pong:  # Each consumer has the time of two tiles for a main loop and an epilogue.
            slowed = main + TURN + instructions * INTERFERENCE
            each_tile = _largest(STEP_SHARPNESS, slowed, (main + instructions * LONE_ISSUE + waits) / 2)
            computing = main + (tiles - 1) * each_tile + TILE + instructions * ISSUE + waits
        else:
            computing = tiles * (main + TILE + instructions * ISSUE * self.consumers + waits)

        rate = device.bytes_per_microsecond
        computing = computing + self.epilogue_bytes / rate * (EPILOGUE_TRAFFIC if self.ping_pong else BURST_TRAFFIC)
        moving = (self.operand_bytes + self.epilogue_bytes) * TRAFFIC / rate
        time = LAUNCH + CLUSTER_LAUNCH * (self.cluster != (1, 1)) + _largest(SHARPNESS, computing, moving)
        return time + FINISH + self.workspace_bytes * PARTIAL_TRAFFIC / rate if self.workspace_bytes else time

    def _step(self, each: MainLoop, epilogue_bytes: float) -> float:
        """Return the time of one K tile, which the tensor cores, the L2 cache, shared memory or latency can limit."""
        multiplying = self.rows * each.width * 64 / MULTIPLY_ADDS
        if each.is_promoted:
            multiplying = multiplying * (1 + PROMOTION_LOSS / (1 if self.ping_pong else self.consumers) ** 2)
        sources = each.prologue.source_bytes if each.prologue else 0
        computing = each.prologue.microseconds(each.width) if each.prologue else 0
        loaded = each.a_bytes / self.cluster[1] + (sources or each.b_bytes / self.cluster[0])
        loading = (loaded * (1 + UNALIGNED_LOSS * each.unaligned) + epilogue_bytes * EPILOGUE_CACHE) / CACHE_BYTES
        shared = (2 * each.a_bytes + each.b_bytes * (1 + self.rows // 64) + 2 * sources) / SHARED_BYTES
        shared = shared + computing * PROLOGUE_IDLE
        losses = SHALLOW_LOSS * max(4 - self.stages, 0) ** 2
        losses = losses + THIRD_CONSUMER_LOSS * (self.consumers == 3)
        time = _largest(STEP_SHARPNESS, multiplying, loading, shared, computing, LATENCY / (self.stages - 1))
        time = time + STEP + loaded / POWER_BYTES
        return time * (1 + losses) * (1, *SLOW_LOADS)[self.loader]


@dataclass(frozen=True)
class LibraryCost:
    """The numbers of a matmul from which the library's time follows."""

    results: int
    terms: int
    itemsize: int
    is_grouped: bool
    bytes: int

    def microseconds(self, device: Device) -> float:
        work = self.results * (self.terms * self.itemsize / 2 + LIBRARY_EXTRA_TERMS)
        work = work * (LIBRARY_GROUPED if self.is_grouped else LIBRARY_FP8 if self.itemsize == 1 else 1)
        multiplying = work / (LIBRARY_MULTIPLY_ADDS * device.sms)
        return LIBRARY_LAUNCH + _largest(LIBRARY_SHARPNESS, multiplying, self.bytes / device.bytes_per_microsecond)


def library_microseconds(op: Matmul, hints: Mapping[Var, int], device: Device) -> float:
    results, terms = (int(e.evaluate(hints)) for e in (product(op.out.shape), op.a.shape[-1]))
    if op.grouping is Grouping.TERMS:
        terms //= int(op.out.shape[0].evaluate(hints))
    moved = sum(int(product(t.shape).evaluate(hints)) * t.dtype.itemsize for t in (op.a, op.b, op.out))
    return LibraryCost(results, terms, op.a.dtype.itemsize, op.grouping is not None, moved).microseconds(device)


def _largest(sharpness: float, *limits: float) -> float:
    """A smooth maximum. Two equal limits give 2 ** (1 / sharpness) times either, since no overlap is perfect."""
    return float(sum(limit**sharpness for limit in limits) ** (1 / sharpness))
