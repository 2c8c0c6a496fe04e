"""Estimates the time of a matmul kernel's plan, and of the library's kernel for the same matmul."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.device import Device
from fusile.ir.expr import Var, ceil_div, product
from fusile.ir.matmul import Grouping, Matmul

# All times are in microseconds, and all rates are for one microsecond on one SM.
LAUNCH = 3.5
MULTIPLY_ADDS = 3.25e6  # These are of 16-bit floats, at the clock that an H100 sustains. fp8 has twice the rate.
CACHE_BYTES = 66_000  # They come from the L2 cache, if every SM loads.
LONE_CACHE_BYTES = 110_000  # An SM cannot take more than this, however few others load.
SHARED_BYTES = 260_000
STEP = 0.01  # Each K tile takes this long besides.
SHALLOW_LOSS = 0.04  # Three stages take this much longer than four, and two take four times as much longer.
PROMOTION_LOSS = 0.25
SLOW_LOADS = 1.3, 4.0  # These are the factors for cp.async, and for ordinary loads.
TILE = 0.3  # The tensor cores idle for this long between two tiles, unless the consumers take turns.
ISSUE = 0.00075  # This is one instruction of a warp that has a scheduler to itself.
STAGED = 0.06  # A warp waits this long for each chunk that it moves through shared memory.
EXPOSED_LOAD = 0.25  # And it waits this long for a load that was started only one chunk ahead.
DIRECT_INSTRUCTIONS = 12  # A value that moves straight to or from global memory is worth this many instructions.
FINISH = 2.5
PARTIAL_TRAFFIC = 1.0  # A byte of a workspace, written and read again, costs this many bytes of DRAM's.
SHARPNESS = 6  # This says how closely a time follows the largest of its limits.

LIBRARY_LAUNCH = 3.0
LIBRARY_MULTIPLY_ADDS = 3.18e6
LIBRARY_EXTRA_TERMS = 140  # Each element of the result costs the library as much as this many more terms.
LIBRARY_SLOWDOWN = {"grouped": 1.3, "fp8": 1.25}


@dataclass(frozen=True)
class MainLoop:
    steps: float  # It takes this many K tiles.
    width: int  # Its instruction has this many columns.
    a_bytes: int  # These two are of one stage.
    b_bytes: int
    is_promoted: bool


@dataclass(frozen=True)
class Run:
    """The numbers of a plan at given sizes from which its time follows."""

    rows: int
    bands: int
    consumers: int
    ping_pong: bool
    cluster: tuple[int, int]
    stages: int
    places: int
    loops: tuple[MainLoop, ...]
    loader: int  # The slowest operand comes by TMA if this is 0, by cp.async if it is 1, and else by ordinary loads.
    instructions: float  # Each thread of a consumer has this many for a tile's epilogue.
    direct_values: int
    staged_chunks: int
    exposed_loads: float
    bytes: int
    workspace_bytes: int

    def microseconds(self, device: Device) -> float:
        blocks = self.cluster[0] * self.cluster[1]
        clusters = min(self.places, device.sms // blocks)
        tiles = ceil_div(self.places, clusters)
        cache = min(CACHE_BYTES * device.sms / (clusters * blocks), LONE_CACHE_BYTES)
        main = sum(each.steps * self._step(each, cache) for each in self.loops)
        issue = (self.instructions + self.direct_values * DIRECT_INSTRUCTIONS) * ISSUE
        waits = self.staged_chunks * STAGED + self.exposed_loads * EXPOSED_LOAD
        if self.ping_pong:
            epilogue = issue + waits
            computing = main + (tiles - 1) * _largest(main, epilogue) + epilogue
        else:
            computing = tiles * (main + TILE + _largest(issue * self.consumers * 0.75, issue + waits))
        time = LAUNCH + _largest(computing, self.bytes / device.bytes_per_microsecond)
        finish = FINISH + self.workspace_bytes * PARTIAL_TRAFFIC / device.bytes_per_microsecond
        return time + finish if self.workspace_bytes else time

    def _step(self, each: MainLoop, cache: float) -> float:
        multiplying = self.rows * each.width * 64 / MULTIPLY_ADDS * (1 + PROMOTION_LOSS * each.is_promoted)
        loading = (each.a_bytes / self.cluster[1] + each.b_bytes / self.cluster[0]) / cache
        shared = (2 * each.a_bytes + each.b_bytes * (1 + self.rows // 64)) / SHARED_BYTES
        shallow = 1 + SHALLOW_LOSS * max(4 - self.stages, 0) ** 2
        return (max(multiplying, loading, shared) + STEP) * shallow * (1, *SLOW_LOADS)[self.loader]


def library_microseconds(op: Matmul, hints: Mapping[Var, int], device: Device) -> float:
    results, terms = (int(e.evaluate(hints)) for e in (product(op.out.shape), op.a.shape[-1]))
    if op.grouping is Grouping.TERMS:
        terms //= int(op.out.shape[0].evaluate(hints))
    is_fp8 = op.a.dtype.itemsize == 1
    work = results * (terms * op.a.dtype.itemsize / 2 + LIBRARY_EXTRA_TERMS)
    work *= LIBRARY_SLOWDOWN["grouped"] if op.grouping else LIBRARY_SLOWDOWN["fp8"] if is_fp8 else 1
    moved = sum(int(product(t.shape).evaluate(hints)) * t.dtype.itemsize for t in (op.a, op.b, op.out))
    return LIBRARY_LAUNCH + _largest(work / (LIBRARY_MULTIPLY_ADDS * device.sms), moved / device.bytes_per_microsecond)


def _largest(*limits: float) -> float:
    return math.pow(sum(limit**SHARPNESS for limit in limits), 1 / SHARPNESS)
