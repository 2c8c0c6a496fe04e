"""Computes the tiles of an operand in the producer's threads, as when weights are dequantized on their way to a GEMM.

Each thread takes a run of up to 64 terms of one row. It reads what those are computed from, runs the prologue's ops,
and writes 16-bit values into the ring's slot, in the layout that TMA would have given them. So the consumers and the
epilogue are those of any other matmul.

Threads that each read their own row would make poor accesses to global memory. The large sources, such as the packed
codes, therefore come by TMA, a *chunk* of several K tiles at a time. Each warp stages its own rows in its own ring.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fusile.ir.device import VECTOR_BYTES, WARP
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, ceil_div, coefficient, const, index, less, minimum, new_axis
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import PROLOGUE_TERMS
from fusile.ir.ops import Elementwise, IndexMap, Iota, Op, Tensor, coordinates
from fusile.kernel_ir.nodes import Access, Address, Assign, Buffer, Index, loop
from fusile.lower.elements import Element
from fusile.lower.pairs import in_pairs
from fusile.lower.vectorize import in_vectors
from fusile.schedule.stage import UNROLL, VECTOR
from fusile.tile.builder import MBARRIER_BYTES, MOST_COUNTED, WARPGROUP, Tiles
from fusile.tile.ring import Ring
from fusile.tile.views import Box, Dimension, Side, start_of, tma_box

LINE_BYTES = 2 * PROLOGUE_TERMS
PIECE = VECTOR_BYTES // 2  # A thread computes and writes this many terms at a time.
LEAST_STAGED_BYTES = 4  # A source is staged only if a row has this many bytes of it for each K tile.
STAGED_BYTES = 64
LEAST_STAGES_TO_SHARE_A_FENCE = 5  # In a ring this deep, two K tiles share one proxy fence.
LEAST_L2_PROMOTION = 64  # This is the least size of L2 promotion that a tensor map has, in bytes.
EVERYWHERE = 1 << 30  # This is the span of a value that is the same all along K.

Held = Mapping[Tensor, Access]  # This has the register where each tensor's values start.


@dataclass(frozen=True, eq=False)
class Prologue:
    """`fusion` computes a dense matrix, whose rows have `length` terms, from the inputs in `buffers`."""

    fusion: Fusion
    buffers: Mapping[Tensor, Buffer]
    length: int

    @cached_property
    def rows(self) -> int:
        return math.prod(n.hi for n in self.fusion.output_tensors[0].shape) // self.length

    @cached_property
    def result(self) -> Tensor:
        """Return the value that the fusion stores, which takes no copy of its own here."""
        (out,) = self.fusion.output_tensors
        (value,) = self.fusion.producers[out].inputs
        return value if value.dtype == out.dtype and self.spans[value] == 1 else out

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return replace(self.fusion, outputs=(self.result,)).pruned().ops

    def position(self, row: Expr, term: Expr) -> dict[Var, Expr]:
        axes = tuple(i for i in coordinates(self.fusion.output_tensors[0].shape) if isinstance(i, Var))
        return Side(axes).at(row * self.length + term)

    @cached_property
    def spans(self) -> dict[Tensor, int]:
        """Return, for each value, how many neighbouring terms share it. For NVFP4's scales, that is 16."""
        found: dict[Tensor, int] = {}
        for op in self.fusion.ops:
            if isinstance(op, IndexMap | Iota):
                found[op.out] = self._span(op.index[0] if isinstance(op, IndexMap) else op.value)
            else:
                found[op.out] = min((found[t] for t in op.inputs), default=EVERYWHERE)
        return found | dict.fromkeys(self.fusion.output_tensors, 1)

    def _span(self, e: Expr) -> int:
        row, term = index("row", self.rows), new_axis("term", self.length)
        if term not in (e := e.substitute(self.position(row, term))).vars:
            return EVERYWHERE
        span = PROLOGUE_TERMS
        while span > 1:
            within = new_axis("within", span)
            if within not in e.substitute({term: index("run", self.length // span) * span + within}).vars:
                break
            span //= 2
        return span

    def tile_bytes(self, op: IndexMap) -> int:
        """Return the bytes that a load takes of one row for each K tile. A scale of several tiles counts once."""
        return max(PROLOGUE_TERMS // self.spans[op.out], 1) * op.out.dtype.itemsize

    @cached_property
    def loads(self) -> list[IndexMap]:
        return [op for op in self.ops if isinstance(op, IndexMap) and self.spans[op.out] != EVERYWHERE]

    @cached_property
    def chunk_tiles(self) -> int:
        """Return the K tiles of a chunk, in which a row of the largest source fills a line."""
        largest = max(map(self.tile_bytes, self.loads), default=LINE_BYTES)
        return max(LINE_BYTES // max(largest, VECTOR_BYTES), 1)

    @cached_property
    def staged(self) -> list[IndexMap]:
        """Return the loads that TMA can make. The others are ordinary loads, which mostly hit in the L1 cache."""
        large = (op for op in self.loads if LEAST_STAGED_BYTES <= self.tile_bytes(op) <= LINE_BYTES)
        return [op for op in large if self.line_bytes(op) >= VECTOR_BYTES and self.box(op, ZERO, ZERO, PIECE)]

    def line_bytes(self, op: IndexMap) -> int:
        return self.tile_bytes(op) * self.chunk_tiles

    def box(self, op: IndexMap, first_row: Expr, chunk: Expr, rows: int) -> Box | None:
        row, term, span = new_axis("row", self.rows), new_axis("term", self.length), self.spans[op.out]
        rest = op.index[0].substitute(self.position(row, term)) - term // span
        if term in rest.vars or (pitch := coefficient(rest, row)) is None:
            return None
        count = self.line_bytes(op) // op.out.dtype.itemsize
        along_k = Dimension(const(self.length // span), ONE, chunk * count, count)
        box = tma_box(
            self.buffers[op.source], start_of(rest), [along_k, Dimension(const(self.rows), pitch, first_row, rows)]
        )
        if box is None:
            return None
        line = self.line_bytes(op)
        swizzle = 0 if line == VECTOR_BYTES else line  # Lines of one piece have no swizzle.
        # Every block begins by waiting for its first chunk. If L2 fetched more of each row than that chunk needs, the
        # wait would be longer, and with few tokens it is a noticeable part of the kernel.
        return replace(box, layout=replace(box.layout, swizzle=swizzle, promotion=max(line, LEAST_L2_PROMOTION)))

    @cached_property
    def reads_along_rows(self) -> bool:
        """Return false if a large source is stored across the rows, so that a thread would load it term by term."""
        row, term = index("row", self.rows), new_axis("term", self.length)
        large = (op for op in self.loads if self.tile_bytes(op) >= VECTOR_BYTES)
        offsets = (op.index[0].substitute(self.position(row, term)) for op in large)
        return all(not isinstance(row, Var) or coefficient(offset, row) is not ONE for offset in offsets)

    @cached_property
    def instructions(self) -> float:
        """Estimate the instructions for each term."""
        costs = ((op, max(op.function.cost, 1)) for op in self.ops if isinstance(op, Elementwise))
        return sum(cost * (0.6 if op.out.dtype.itemsize == 2 else 1) / self.spans[op.out] for op, cost in costs)


@dataclass(frozen=True)
class Rows:
    """A warp's rows of one operand's tile. They are adjacent in the matrix, from the row `first` on."""

    prologue: Prologue
    first: Expr
    place: Expr  # They lie this many bytes after the start of the slot.


@dataclass(frozen=True)
class Crew:
    """`warps` of the producers' warps compute an operand's tile. Each takes `height` rows, `passes` times."""

    warps: int
    height: int
    passes: int


def crew_for(rows: int, producers: int) -> Crew | None:
    """Divide a tile's rows evenly, if that can be done with no warpgroup idle.

    If a tile has fewer rows than the producers have threads, two threads share each row. So 112 rows keep seven of
    the eight warps of two producers busy.
    """
    height = WARP // 2 if 2 * rows <= producers * WARPGROUP else WARP
    passes = ceil_div(rows, 4 * producers * height)
    warps, rest = divmod(rows, height * passes)
    return None if rest or warps <= 4 * (producers - 1) else Crew(warps, height, passes)


def staging_bytes(prologues: Sequence[Prologue], rows: int, depth: int) -> int:
    """Return the shared memory for `depth` chunks of a tile of so many rows of each operand."""
    return depth * rows * sum(p.line_bytes(op) for p in prologues for op in p.staged)


@dataclass(frozen=True)
class Step:
    """The K tile `tile`. For each of the warp's parts, `staged` has the registers where its staged values start."""

    tile: Expr
    staged: Sequence[Held]


class Producer:
    """Fills the computed part of the ring's slots. It stages `depth` chunks."""

    def __init__(self, t: Tiles, prologues: Sequence[Prologue], crew: Crew, depth: int, ring: Ring) -> None:
        self.t, self.ring, self.depth, self.chunk_tiles = t, ring, depth, prologues[0].chunk_tiles
        self.warps, self.height, self.passes = crew.warps, crew.height, crew.passes
        self.run = PROLOGUE_TERMS * self.height // WARP
        self.warp = (t.warpgroup + t.producers - 1) * 4 + t.warp
        self._line, self._within = t.lane % self.height, t.lane // self.height * self.run
        # For each operand and each pass over its rows, this has the warp's first slot of each staged load.
        self._slots: list[dict[IndexMap, Expr]] = []
        for p in (p for p in prologues for _ in range(self.passes)):
            sizes = {op: depth * self.height * p.line_bytes(op) for op in (p.staged if t.is_hopper else ())}
            self._slots.append({op: t.shared(self.warps * size) + self.warp * size for op, size in sizes.items()})
        self._is_staged = any(self._slots)
        self._full = t.mbarriers(self.warps * depth, arrivals=1) if self._is_staged else ZERO
        self._invariants: list[Held] = []
        self.arrivals = self.warps * (1 if t.is_hopper else WARP)  # These are its arrivals at a slot's full mbarrier.

    def first_rows(self) -> list[Expr]:
        """Return where this warp's rows start in an operand's tile, for each pass."""
        return [(k * self.warps + self.warp) * self.height for k in range(self.passes)]

    @contextmanager
    def steps(self, parts: Sequence[Rows], used: Expr, first: Expr, count: Expr, first_use: Expr) -> Iterator[Step]:
        """Run the `with` block for `count` K tiles from the tile `first` on, and announce each to the consumers.

        The first tile is the ring's use `first_use`. `used` is the number of chunks that the warp has taken so far,
        which `chunks` counts.

        The proxy fence stalls a warp until its stores are done. So where the ring is deep enough that the consumers
        have other work meanwhile, two tiles share a fence and are announced together.

        A read of shared memory waits long behind the wgmmas, so a thread reads the staged values of several tiles at
        once: `STAGED_BYTES` of its largest sources. On an H100 that takes 12% off a layer with 64 tokens.
        """
        t, per, most = self.t, self.chunk_tiles, parts[0].prologue.length // PROLOGUE_TERMS
        together = min(max(per * STAGED_BYTES // (2 * self.run * len(parts)), 1), per)
        fenced = min(2 if t.is_hopper and self.ring.stages >= LEAST_STAGES_TO_SHARE_A_FENCE else 1, together)
        first_chunk = first // per
        chunks = t.let("chunks", self.chunks(first, count), most + 1)

        def is_ours(k: Expr) -> Expr:
            return less(first - 1, k) * less(k, first + count)

        def start_first_loads(start: int, stop: int) -> None:
            with t.elected(), t.unrolled("ahead", stop - start) as ahead, t.when(less(start + ahead, chunks)):
                self._start_loads(parts, used + start + ahead, first_chunk + start + ahead)

        def announce(first_of_group: Expr) -> None:
            """Tell the consumers that this warp has written its rows of a group's tiles.

            On Hopper, the warp fences its stores for the wgmmas, and one lane arrives at each tile's mbarrier. On other
            GPUs a group is one tile, and every lane arrives, since racecheck credits an arrival only to its own lane.
            """
            if t.is_hopper:
                t.call("fence_async_proxy")
                t.call("warp_sync")
            finished = first_of_group + t.lane % fenced
            with t.when((less(t.lane, fenced) if t.is_hopper else TRUE) * is_ours(finished)):
                tile = t.let("finished", Index(finished, torch.int32), most)
                t.call("mbarrier_arrive", self.ring.full(t.let("use", first_use + tile - first, MOST_COUNTED)))

        start_first_loads(0, 1)
        self._invariants = [self._values(rows, ZERO, {}, EVERYWHERE, 1) for rows in parts]
        if self._is_staged and self.depth > 1:
            # All blocks start at once, so later chunks would compete for DRAM with the ones that they are waiting for.
            with t.when(less(0, chunks)):
                self._wait_for_chunk(used)
            start_first_loads(1, self.depth)

        with t.loop("chunk", chunks) as number:
            use = t.let("use", used + number, MOST_COUNTED)
            if self._is_staged:
                self._wait_for_chunk(use)
            start = (first_chunk + number) * per
            with (
                t.loop("batch", const(per // together)) as batch,
                t.when(less(start + batch * together, first + count)),
            ):
                arrays = [
                    self._read_staged(*part, use, batch, together) for part in zip(parts, self._slots, strict=True)
                ]
                with t.unrolled("group", together // fenced) as group:
                    first_of_group = start + batch * together + group * fenced
                    with t.unrolled("j", fenced) as j, t.when(is_ours(first_of_group + j)):
                        place = group * fenced + j
                        staged = [{x: Access(b, place * (b.size // together)) for x, b in of.items()} for of in arrays]
                        yield Step(t.let("k_tile", Index(first_of_group + j, torch.int32), most), staged)
                    announce(first_of_group)
            # The fence after the last tile's stores has also ordered the reads of the chunk before these copies.
            with t.when(less(number + self.depth, chunks)), t.elected():
                self._start_loads(parts, use + self.depth, first_chunk + number + self.depth)

    def chunks(self, first: Expr, count: Expr) -> Expr:
        return ((first + count - 1) // self.chunk_tiles - first // self.chunk_tiles + 1) * less(0, count)

    def fill(self, parts: Sequence[Rows], step: Step, slot: Expr) -> None:
        """Compute this warp's rows of one K tile."""
        t, term = self.t, step.tile * PROLOGUE_TERMS + self._within
        for rows, staged, invariants in zip(parts, step.staged, self._invariants, strict=True):
            p, held = rows.prologue, {**invariants, **staged}
            for span in sorted({span for span in p.spans.values() if 1 < span < EVERYWHERE}, reverse=True):
                held |= self._values(rows, term, held, span, max(self.run // span, 1))
            with t.unrolled("piece", self.run // PIECE) as piece:
                if p.result in staged:  # A staged load holds the whole run.
                    values = replace(held[p.result], offset=held[p.result].offset + piece * PIECE)
                else:
                    values = self._values(rows, term, held, 1, PIECE, piece * PIECE)[p.result]
                offset = self._line * LINE_BYTES + self._within * 2 + piece * VECTOR_BYTES
                t.call("write_piece", slot + rows.place, offset, Address(values))

    def _wait_for_chunk(self, use: Expr) -> None:
        self.t.call("mbarrier_wait", self._barrier(use), use // self.depth % 2)

    def _barrier(self, use: Expr) -> Expr:
        return self._full + (self.warp * self.depth + use % self.depth) * MBARRIER_BYTES

    def _start_loads(self, parts: Sequence[Rows], use: Expr, chunk: Expr) -> None:
        t, full = self.t, self._barrier(use)
        loads = [(rows, op, slot) for rows, slots in zip(parts, self._slots, strict=True) for op, slot in slots.items()]
        if loads:
            t.call("mbarrier_expect", full, self.height * sum(rows.prologue.line_bytes(op) for rows, op, _ in loads))
        for rows, op, slot in loads:
            box = rows.prologue.box(op, rows.first, chunk, self.height)
            assert box is not None
            address = slot + use % self.depth * self.height * rows.prologue.line_bytes(op)
            t.call("tma_load", address, t.tensor_map(box.layout), full, *box.coordinates)

    def _read_staged(
        self, rows: Rows, slots: Mapping[IndexMap, Expr], use: Expr, batch: Expr, tiles: int
    ) -> dict[Tensor, Buffer]:
        """Read this thread's values for one batch of so many `tiles` of a chunk."""
        t, p, found = self.t, rows.prologue, {}
        for op, first_slot in slots.items():
            span, item, line = p.spans[op.out], op.out.dtype.itemsize, p.line_bytes(op)
            count = max(self.run // span, 1)
            found[op.out] = t.registers(op.out.name, op.out.dtype, tiles * count)
            for j, start in itertools.product(range(tiles), range(0, count, VECTOR_BYTES // item)):
                skipped = ((batch * tiles + j) * PROLOGUE_TERMS + self._within) // span + start
                t.call(
                    f"read_piece<{min(count * item, VECTOR_BYTES)}, {line}>",
                    Address(Access(found[op.out], const(j * count + start))),
                    first_slot + use % self.depth * self.height * line,
                    self._line * line + skipped * item,
                )
        return found

    def _values(self, rows: Rows, term: Expr, held: Held, span: int, count: int, start: Expr = ZERO) -> Held:
        """Compute `count` values of each tensor that has this span, for the terms from `term + start` on.

        The values in `held` start at `term`.
        """
        t, p, v = self.t, rows.prologue, index("v", count)
        ours = [op for op in p.ops if p.spans[op.out] == span and op.out not in held]
        # Rows past the matrix's end are never stored, so they may have any values.
        row = t.let("row", minimum(rows.first + self._line, const(p.rows - 1)), p.rows) if ours else ZERO
        offset = start + (ZERO if span == EVERYWHERE else v * span)
        position = p.position(row, term + offset)
        arrays: dict[Tensor, Buffer] = {}
        scalars: dict[Tensor, Buffer] = {}

        def read(x: Tensor, at: Sequence[Expr], predicate: Expr) -> Access:
            if x in p.buffers:
                return Access(p.buffers[x], x.offset(at), predicate)
            if x in held:
                return replace(held[x], offset=held[x].offset + offset // p.spans[x])
            return Access(arrays[x], v) if x in arrays else Access(scalars[x])

        def value(op: Op) -> Assign:
            at = [i.substitute(position) for i in coordinates(op.domain)]
            return Assign(read(op.out, (), TRUE), Element(at, TRUE, read).value(op))

        for op in ours:
            is_read_later = op.out is p.result or any(p.spans[x.out] != span for x in p.fusion.consumers[op.out])
            if is_read_later or isinstance(op, IndexMap):
                arrays[op.out] = t.registers(op.out.name, op.out.dtype, count)
            if isinstance(op, IndexMap):
                t.emit(in_vectors(loop(v, [value(op)], VECTOR)))
        with t.collected() as body:
            for op in (op for op in ours if not isinstance(op, IndexMap)):
                if op.out not in arrays:
                    scalars[op.out] = t.registers(op.out.name, op.out.dtype, 1)
                t.emit([value(op)])
        t.emit(in_pairs(loop(v, body, UNROLL)) if body else ())
        return {x: Access(array) for x, array in arrays.items()}
