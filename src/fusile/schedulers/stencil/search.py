"""Chooses the tile of a stencil kernel.

A larger tile shares more loads and takes more registers. The search changes one axis of the tile at a time for as long
as that lowers the estimated time. It counts a tile's loads and values from a few evaluated offsets, which is much
quicker than unrolling the tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fusile.ir.device import WARP, Device
from fusile.ir.expr import ONE, ZERO, Expr, Quotient, Remainder, Var, ceil_div, coefficient, magnitude, new_axis
from fusile.ir.functions import DOT_TERM
from fusile.ir.ops import Elementwise, IndexMap, Iota, Op, Tensor, coordinates, replaced
from fusile.lower.windows import aligned_spans, aligned_width
from fusile.schedulers.analysis import Analysis, Transfer
from fusile.schedulers.common import cost_model
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.stencil.plan import StencilPlan
from fusile.schedulers.stencil.problem import Stencil

THREADS = 128
SMALL_TILE = 32  # With at most this many places, a block ends so soon that it may be better with twice the threads.
LONGEST_SIDE = 16  # A tile has at most this many elements along an axis that is not inner.
LONGEST_INNER_SIDE = 32
MOST_PLACES = 640  # A larger tile takes too long to compile.
MOST_INSTRUCTIONS = 1600
MOST_SPREAD_SUMS = 64  # A thread has at most this many, since the block's all-reduce passes them through shared memory.

MOST_PLANES = 8  # A tile gathers from at most this many planes of an image, or they would evict each other from L1.
NEARBY_STEP = 4  # Along an image's rows, the gathers of neighbouring samples count as this many elements apart.

SECTOR, LINE = 32, 128  # These are the bytes in which the L2 and the L1 cache are accessed.
FAR = 1 << 48  # Elements of different tensors, or at different looked-up indices, count as this far apart.

# These count the cycles of one SM.
CYCLES_PER_MICROSECOND = 1755
WARP_INSTRUCTION = 0.3  # An SM issues at best four in a cycle.
STORED_SECTOR = 2.0  # A store passes each sector that it touches to the L2 cache, even if it fills only part of it.
LOAD_LATENCY = 900
CACHED_LATENCY = 400  # This is the wait in a later step of the inner loop, whose data some thread has loaded before.
BLOCK_START = 270  # Two blocks start on an SM at least this far apart, as measured with a million 3 x 3 matmuls.
BLOCK_LIFE = 1750  # While DRAM is busy, a block that loads anything holds its place on the SM at least this long.
LONE_INSTRUCTION = 2  # A warp issues at most one instruction in this many cycles.

# These count the instructions of one thread.
ACCESS_INSTRUCTIONS = 1.5
GATHER_INSTRUCTIONS = 3  # A gather's address takes this many more.
TILE_INSTRUCTIONS = 30  # These find a tile's origin and its addresses.
STEP_INSTRUCTIONS = 12  # Each step of the inner loop takes these.
REDUCING_INSTRUCTIONS = 10  # Each accumulator takes these in the block's all-reduce.

BASE_REGISTERS = 32
SHARPNESS = 3  # The limits on a kernel's time are combined by this p-norm, which is a soft maximum.
SHARED_WINDOWS_GAIN = 0.9  # A block whose threads read overlapping windows takes this share of the time.


@dataclass(frozen=True)
class _Work:
    """What one thread does in one stretch of straight code."""

    instructions: float
    words: float  # It loads this many 32-bit words.
    accesses: Sequence[tuple[Transfer, int, float]]  # Each is a transfer, its instructions, and the bytes of each.


class StencilSearch:
    """The plans of one segment at given sizes, and the estimated time of each."""

    def __init__(self, analysis: Analysis, device: Device) -> None:
        self.analysis, self.device, self.stencil = analysis, device, Stencil(analysis.fusion)
        self.extents = [analysis.count([axis]) for axis in analysis.axes]
        self.transfers = {t.op: t for t in analysis.transfers}
        self._shifts = cache(self._find_shifts)
        self._footprint = cache(self._find_footprint)
        self._alignment = cache(self._find_alignment)
        self._work = cache(self._find_work)
        self._traffic = cache(self._find_traffic)

    # The search

    def ranked(self, pressure: int) -> list[StencilPlan]:
        """Return the plans that the search has met, the fastest first."""
        times: dict[StencilPlan, float] = {}

        @cache
        def best_time(tile: tuple[int, ...]) -> float:
            found = {plan: self.microseconds(plan) for plan in self._plans(tile, pressure)}
            times.update(found)
            return min(found.values(), default=math.inf)

        sides = [self._sides(axis) for axis in self.analysis.axes]
        for tile in self._starts(sides):
            previous = None
            while tile != previous:
                previous = tile
                for axis in reversed(self.analysis.axes):
                    tile = min([tile, *(replaced(tile, axis, side) for side in sides[axis])], key=best_time)
        return sorted(times, key=times.__getitem__) or [StencilPlan(tuple(min(each) for each in sides), WARP)]

    def _starts(self, sides: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
        """Yield the smallest tile, and then those that hold the whole window along the last of its axes."""
        tile = tuple(min(each) for each in sides)
        yield tile
        stencil = self.stencil
        short = [axis for axis in stencil.kept if self.extents[axis] <= LONGEST_SIDE] if stencil.spread else []
        for axis in reversed(stencil.inner or short):
            tile = replaced(tile, axis, max(sides[axis]))
            yield tile

    def _sides(self, axis: int) -> list[int]:
        """Return the lengths that a tile may have along an axis."""
        stencil, length = self.stencil, self.stencil.shape[axis].value
        if axis in stencil.inner and length:
            if stencil.spread:  # The spread sums have accumulators for all of the inner axes.
                return [length]
            return [n for n in range(1, LONGEST_INNER_SIDE + 1) if length % n == 0]
        divisors = [n for n in range(1, LONGEST_SIDE + 1) if length and length % n == 0]
        sides = {n for n in (1, 2, 4, 8, 16, *divisors) if n <= max(self.extents[axis], 1)}
        # In the gradient of a strided convolution, `i // 2` and `i % 2` are known only in a tile of an even length.
        period = self._period(axis)
        return sorted(n for n in {*sides, period} if n % period == 0)

    def _period(self, axis: int) -> int:
        i, period = coordinates(self.stencil.shape)[axis], 1
        for atom in (atom for t in self.analysis.transfers for atom in t.offset.atoms()):
            if isinstance(atom, Quotient | Remainder) and i in atom.operands[0].vars:
                longer = math.lcm(period, atom.operands[1].value or 1)
                period = longer if longer <= LONGEST_SIDE // 4 else period
        return period

    def _plans(self, tile: tuple[int, ...], pressure: int) -> Iterator[StencilPlan]:
        """Yield the ways to give this tile to the threads of a grid, if it fits in registers."""
        if math.prod(tile) > MOST_PLACES or sum(work.instructions for work in self._work(tile)) > MOST_INSTRUCTIONS:
            return
        if self._accumulators(tile)[1] > max(MOST_SPREAD_SUMS, len(self.stencil.spread_sums)):
            return
        if math.prod(tile[axis] for axis in self._axes_of_planes) > MOST_PLANES:
            return
        for plan in self._blocks(StencilPlan(tile, min(THREADS, self.device.threads_per_sm))):
            threads = plan.threads * plan.threads_per_sum
            blocks_per_sm = cost_model.occupancy(self.device, threads, self._registers(tile) + pressure)
            if not blocks_per_sm:
                continue
            plan = replace(plan, blocks_per_sm=blocks_per_sm)
            most = ceil_div(math.prod(self._counts(plan, self.stencil.spread)), plan.threads_per_sum)
            for parts in cost_model.parts(blocks_per_sm * self.device.sms, self._grid(plan), most):
                yield replace(plan, parts=parts)

    @cached_property
    def _axes_of_planes(self) -> list[int]:
        """Return the kept axes along which a gather moves to another plane, as the batch and channels of an image."""
        gathers, at = list(filter(_gathers_along_rows, self.analysis.transfers)), coordinates(self.stencil.shape)
        return [axis for axis in self.stencil.kept if any(at[axis] in t.offset.vars for t in gathers)]

    def _blocks(self, plan: StencilPlan) -> Iterator[StencilPlan]:
        """Yield the shapes that a block may have."""
        stencil, counts = self.stencil, self._counts(plan, self.stencil.kept)
        *slower, last = counts or [1]
        narrow = [across for across in (32, 16, 8, 4) if slower and across <= last and across < plan.threads]
        if self._axes_of_planes:  # A warp then gathers from one plane at a time, and so uses its lines whole.
            narrow = [across for across in narrow if across == WARP]
        if not stencil.spread:
            yield plan
            if 2 * plan.threads <= self.device.threads_per_sm and math.prod(plan.tile) <= SMALL_TILE:
                yield replace(plan, threads=2 * plan.threads)
            yield from (replace(plan, across=across) for across in narrow)
        elif plan.sums_along_lanes(stencil):
            yield replace(plan, threads=1, threads_per_sum=plan.threads)
            rows = last if last <= 8 else plan.threads // WARP
            yield replace(plan, threads=rows, threads_per_sum=WARP)
        else:
            threads = min(power_of_two(math.prod(counts)), WARP)
            yield replace(plan, threads=threads, threads_per_sum=plan.threads // threads)
            # The rows of a window read the same data, so one block takes them all.
            for across in narrow:
                if (threads := across * slower[-1]) <= 2 * plan.threads:
                    yield replace(plan, threads=threads, across=across, threads_per_sum=2 * plan.threads // threads)

    def _counts(self, plan: StencilPlan, axes: Sequence[int]) -> list[int]:
        return [ceil_div(self.extents[axis], plan.tile[axis]) for axis in plan.tiles(self.stencil, axes)]

    def _grid(self, plan: StencilPlan) -> int:
        """Count the blocks along the kept axes."""
        *slower, last = self._counts(plan, self.stencil.kept) or [1]
        if not plan.across:
            return ceil_div(math.prod(slower) * last, plan.threads)
        return ceil_div(math.prod(slower), plan.threads // plan.across) * ceil_div(last, plan.across)

    # The time of a plan

    def microseconds(self, plan: StencilPlan) -> float:
        """Estimate the time from DRAM's bandwidth, the issue rate, the L1 cache, the stores, and latency."""
        device, (step, rest) = self.device, self._work(plan.tile)
        steps = math.prod(self._counts(plan, self.stencil.inner)) if step.instructions else 0
        iterations = ceil_div(math.prod(self._counts(plan, self.stencil.spread)), plan.parts * plan.threads_per_sum)
        blocks = ceil_div(self._grid(plan) * plan.parts, device.sms)  # These are the blocks of one SM.
        warps = blocks * ceil_div(plan.threads * plan.threads_per_sum, WARP)

        lines, stored_sectors = self._traffic(replace(plan, parts=1), steps)
        partials = self._accumulators(plan.tile)[1]
        instructions = steps * step.instructions + rest.instructions + TILE_INSTRUCTIONS
        instructions = iterations * instructions + partials * REDUCING_INSTRUCTIONS
        waits = LOAD_LATENCY + steps * CACHED_LATENCY
        limits = (
            self._dram_bytes / device.bytes_per_microsecond * CYCLES_PER_MICROSECOND,
            warps * instructions * WARP_INSTRUCTION,
            warps * iterations * lines,
            blocks * BLOCK_START,
            blocks // plan.blocks_per_sm * BLOCK_LIFE,
            warps * iterations * stored_sectors * STORED_SECTOR,
            ceil_div(blocks, plan.blocks_per_sm) * (iterations * waits + instructions * LONE_INSTRUCTION),
        )
        time = float(sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS)) / CYCLES_PER_MICROSECOND
        if self._shares_windows(plan):
            time *= SHARED_WINDOWS_GAIN
        partial_bytes = 4 * partials * self._grid(plan) * plan.threads * plan.parts
        finish = cost_model.FINISH + 2 * partial_bytes / device.bytes_per_microsecond if partials else 0
        return cost_model.LAUNCH + time + finish

    def _find_traffic(self, plan: StencilPlan, steps: int) -> tuple[float, float]:
        """Count the lines of the L1 cache that a warp touches for one tile each, and the sectors that it stores to."""
        lines = stored_sectors = 0.0
        digits = self._lane_digits(plan)
        for work, repeats in zip(self._work(plan.tile), (steps, 1), strict=True):
            for transfer, count, size in work.accesses:
                offsets = {0}  # These are the distinct addresses, in bytes, that the lanes have in one access.
                for axis, lanes in digits:
                    step = self._shifts(transfer.op, axis, plan.tile[axis] + 1)[-1]
                    if abs(step) > FAR // 2 and _gathers_along_rows(transfer):
                        step = NEARBY_STEP * plan.tile[axis]
                    offsets = {at + lane * step * transfer.itemsize for at in offsets for lane in range(lanes)}
                lines += repeats * count * max(len({at // LINE for at in offsets}), len(offsets) * size / LINE)
                if not transfer.is_load:
                    stored_sectors += count * len({at // SECTOR for at in offsets})
        return lines, stored_sectors

    def _shares_windows(self, plan: StencilPlan) -> bool:
        """Return whether a block spans whole cache lines of a channel axis, and many rows of overlapping windows."""
        kept = plan.tiles(self.stencil, self.stencil.kept)
        if not plan.across or not kept or not self.stencil.sums:
            return False
        last, largest = max(kept), self._largest_load
        twice = replaced(plan.tile, last, 2 * plan.tile[last])
        one, two = (len(self._footprint(largest.op, tile)) for tile in (plan.tile, twice))
        is_one_line = plan.across * plan.tile[last] * largest.itemsize == LINE
        return is_one_line and largest.is_along(last) and two == 2 * one

    @cached_property
    def _largest_load(self) -> Transfer:
        return max(self.analysis.transfers, key=lambda t: (t.is_load, self.analysis.bytes(t)))

    @cached_property
    def _dram_bytes(self) -> int:
        """Estimate the bytes of all tensors. A window's load has more elements than the range that it covers."""
        sizes: dict[Tensor, int] = {}
        for t in self.analysis.transfers:
            reach = 1 + magnitude(t.offset, self.analysis.sizes)
            sizes[t.memory] = min(reach * t.itemsize, self.analysis.bytes(t))
        return sum(sizes.values())

    def _lane_digits(self, plan: StencilPlan) -> list[tuple[int, int]]:
        """Return the axes along which the lanes of a warp lie, the fastest first, each with its number of lanes."""
        stencil, digits, lanes = self.stencil, [], WARP
        groups = [(stencil.kept, plan.threads, plan.across), (stencil.spread, plan.threads_per_sum, 0)]
        for axes, threads, across in reversed(groups) if plan.sums_along_lanes(stencil) else groups:
            counts = zip(plan.tiles(stencil, axes), self._counts(plan, axes), strict=True)
            for k, (axis, count) in enumerate(reversed(list(counts))):
                count = min(across if across and k == 0 else count, threads, lanes)
                if count > 1:
                    digits.append((axis, count))
                lanes, threads = ceil_div(lanes, count), ceil_div(threads, count)
        return digits

    # The work of a tile

    def _accumulators(self, tile: tuple[int, ...]) -> tuple[int, int]:
        """Count the registers of the inner sums, and those of the spread sums."""
        inner, spread = (
            sum(math.prod(tile) // math.prod(tile[k] for k in op.axes) * op.out.dtype.itemsize // 4 for op in sums)
            for sums in (self.stencil.inner_sums, self.stencil.spread_sums)
        )
        return inner, spread

    def _registers(self, tile: tuple[int, ...]) -> int:
        return BASE_REGISTERS + sum(self._accumulators(tile)) + int(max(work.words for work in self._work(tile)))

    def _find_work(self, tile: tuple[int, ...]) -> tuple[_Work, _Work]:
        """Return the work of one step of the inner loop, which is none if there is no loop, and the rest."""
        stencil, fusion = self.stencil, self.analysis.fusion
        ends = [*stencil.early_outputs, *(op.out for op in stencil.spread_sums)]
        ops = replace(fusion, outputs=tuple(ends)).pruned().ops
        if all(tile[axis] == self.extents[axis] for axis in stencil.inner):
            return _Work(0, 0, ()), self._work_of(ops, tile)
        looped = replace(fusion, outputs=tuple(op.out for op in stencil.inner_sums)).pruned().ops
        step = self._work_of(looped, tile)
        rest = self._work_of([op for op in ops if op not in looped], tile)
        return replace(step, instructions=step.instructions + STEP_INSTRUCTIONS), rest

    def _work_of(self, ops: Sequence[Op], tile: tuple[int, ...]) -> _Work:
        instructions = words = 0.0
        elements: dict[Tensor, tuple[Transfer, set[int]]] = {}
        for op in ops:
            if t := self.transfers.get(op):
                start = self._at(t.offset, {})
                elements.setdefault(t.memory, (t, set()))[1].update(start + at for at in self._footprint(op, tile))
            elif isinstance(op, Elementwise) and op.function is DOT_TERM:
                instructions += math.prod(tile)
            elif isinstance(op, Elementwise):
                instructions += len(self._footprint(op, tile)) * max(op.function.cost, 1)
        accesses = []
        for t, offsets in elements.values():
            widest = min(self._alignment(t, axis, side) for axis, side in enumerate(tile))
            count = len(list(aligned_spans(offsets, widest, within=offsets)))
            accesses.append((t, count, len(offsets) * t.itemsize / count))
            instructions += count * (ACCESS_INSTRUCTIONS + (0 if t.is_plain else GATHER_INSTRUCTIONS))
            if t.itemsize < 4:  # Each element is unpacked or packed.
                instructions += len(offsets)
            if t.is_load:
                words += max(len(offsets) * t.itemsize / 4, count)
        return _Work(instructions, words, accesses)

    def _find_alignment(self, t: Transfer, axis: int, side: int) -> int:
        """Return the widest vector that stays aligned from one tile to the next along an axis."""
        at = coordinates(t.op.domain)
        position: dict[Var, Expr] = {i: ZERO for i in at if isinstance(i, Var)}
        if isinstance(i := at[axis], Var) and side != t.op.domain[axis].value:
            position[i] = new_axis("tile", t.op.domain[axis]) * side
        start = t.offset.substitute(position)
        return aligned_width(start - start.terms.get((), 0), self.analysis.alignments[t.memory] // t.itemsize)

    def _find_footprint(self, op: Op, tile: tuple[int, ...]) -> set[int]:
        """Return one number for each distinct value of an op in a tile. For a plain transfer, these are offsets."""
        found = {0}
        for axis, side in enumerate(tile):
            shifts = set(self._shifts(op, axis, side))
            found = {at + shift for at in found for shift in shifts}
        return found

    def _find_shifts(self, op: Op, axis: int, count: int) -> tuple[int, ...]:
        """Number the first `count` values of an op along an axis, from zero, so that equal values get equal numbers.

        The number of a load is its offset. That of any other op has a digit, in base FAR, for each load or iota that
        it depends on. The numbers along several axes can then be added, as offsets can.
        """
        if op.domain[axis] is ONE:
            return (0,) * count
        t, i = self.transfers.get(op), coordinates(op.domain)[axis]
        if t or isinstance(op, Iota):
            e = op.value if isinstance(op, Iota) and not t else self.transfers[op].offset
            is_mask = not t and not op.out.dtype.is_floating_point and e.lo >= 0 and e.hi <= 1
            own = [0 if is_mask else self._at(e, {i: k}) - self._at(e, {}) for k in range(count)]
            lookups = op.lookups if isinstance(op, IndexMap | Iota) else ()
            sources = dict.fromkeys(source for _, index in lookups for source in self._sources[index])
        else:
            own, sources = [0] * count, self._sources[op.out]
        digits = [self._shifts(source, axis, count) for source in sources]
        return tuple(own[k] + sum(d[k] * FAR**place for place, d in enumerate(digits, 1)) for k in range(count))

    @cached_property
    def _sources(self) -> dict[Tensor, dict[Op, None]]:
        """For each tensor, return the loads and iotas that it is computed from."""
        found: dict[Tensor, dict[Op, None]] = {}
        for op in self.analysis.fusion.ops:
            is_source = isinstance(op, Iota) or (op in self.transfers and self.transfers[op].is_load)
            sources = [op] if is_source else itertools.chain.from_iterable(found[t] for t in op.inputs)
            found.update(dict.fromkeys(op.outputs, dict.fromkeys(sources)))
        return found

    def _at(self, e: Expr, position: dict[Expr, int]) -> int:
        """Evaluate an index expression where every index that `position` lacks is zero."""
        return int(e.evaluate({v: self.analysis.sizes.get(v, position.get(v, 0)) for v in e.vars}))


def _gathers_along_rows(transfer: Transfer) -> bool:
    """Return whether a looked-up index picks an element within a row, and not a whole row."""
    lookups = transfer.op.lookups if isinstance(transfer.op, IndexMap) else ()
    return any(coefficient(transfer.offset, var) is ONE for var, _ in lookups)
