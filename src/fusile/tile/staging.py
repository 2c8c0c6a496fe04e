"""Moves an epilogue's full-size tensors between registers and global memory, through shared memory and TMA.

A thread's own elements are pairs of columns, which would make poor accesses to global memory. Each warp stages its own
chunks in slots of its own, so the warps of an epilogue never wait for each other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ZERO, Expr, Var, coefficient, divides, less
from fusile.kernel_ir.nodes import Buffer
from fusile.tile.builder import MBARRIER_BYTES, Tiles
from fusile.tile.fragments import BAND, Axes, Chunk
from fusile.tile.operands import LINE_BYTES, SWIZZLE_LINES
from fusile.tile.views import Box, start_of, tma_box

SWIZZLES = 128, 64, 32  # TMA swizzles lines of so many bytes.


@dataclass(frozen=True)
class Staged:
    """A tensor whose chunks of `width` columns TMA can move, in boxes whose lines have `line_bytes` bytes."""

    buffer: Buffer
    offset: Expr
    width: int
    line_bytes: int
    is_transposed: bool

    @staticmethod
    def of(buffer: Buffer, offset: Expr, axes: Axes, width: int, ragged_rows: bool, is_stored: bool) -> Staged | None:
        """A TMA store writes whole pieces of 16 bytes, so the lines of a stored tensor must end where a piece does."""
        itemsize, known = buffer.dtype.itemsize, {*axes.batch.axes, *axes.rows.axes, *axes.columns.axes}
        if itemsize > 4 or not offset.vars - offset.sizes <= known:
            return None
        along_rows = _steps_by_one(offset, axes.rows.axes) and buffer.dtype in HALVES
        lines = [BAND * itemsize] if along_rows else [size for size in SWIZZLES if width * itemsize % size == 0]
        origin = Chunk(axes, ZERO, ZERO, ZERO, ZERO, ZERO if ragged_rows else None)
        for line_bytes in lines:
            staged = Staged(buffer, offset, width, line_bytes, along_rows)
            box = staged._box(origin, 0)
            if box and (not is_stored or divides(VECTOR_BYTES, box.layout.shape[0] * itemsize)):
                return staged
        return None

    @property
    def bytes(self) -> int:
        return BAND * self.width * self.buffer.dtype.itemsize

    @property
    def slot_bytes(self) -> int:
        """A slot starts where the pattern of the widest swizzle does."""
        return self.bytes + -self.bytes % (SWIZZLE_LINES * LINE_BYTES)

    @property
    def form(self) -> str:
        """The template arguments of `read_chunk` and `write_chunk`."""
        return f"<{self.line_bytes}, {str(self.is_transposed).lower()}>"

    def boxes(self, chunk: Chunk) -> list[tuple[int, Box]]:
        """Return the chunk's boxes, each after its place in the slot."""
        found = []
        for column in range(0, self.width, self._box_columns):
            box = self._box(chunk, column)
            assert box is not None
            found.append((column * BAND * self.buffer.dtype.itemsize, box))
        return found

    @property
    def _box_columns(self) -> int:
        return self.width if self.is_transposed else self.line_bytes // self.buffer.dtype.itemsize

    def _box(self, chunk: Chunk, column: int) -> Box | None:
        rows = chunk.axes.rows.dimensions(self.offset, chunk.row, BAND)
        columns = chunk.axes.columns.dimensions(self.offset, chunk.column + column, self._box_columns)
        batch = chunk.axes.batch.dimensions(self.offset, chunk.batch)
        if not rows or not columns or batch is None:
            return None
        rows[0] = replace(rows[0], end=chunk.row_end)
        inner = [rows[0], columns[0]] if self.is_transposed else [columns[0], rows[0]]
        return tma_box(self.buffer, start_of(self.offset), [*inner, *columns[1:], *rows[1:], *batch])


def _steps_by_one(offset: Expr, axes: Sequence[Var]) -> bool:
    return bool(axes) and (step := coefficient(offset, axes[-1])) is not None and step.value == 1


class Staging:
    """Each warp's slots: `depth` chunks of every load, and a ring of `store_slots` for all the stores.

    The first `depth` chunks of a tile are loaded while its main loop runs. Each later one starts as soon as the chunk
    `depth` places before it is in registers. Prefetching those into the L2 cache measures 2 to 4% slower, and marking
    the epilogue's tensors for early eviction gains nothing.
    """

    def __init__(
        self,
        t: Tiles,
        loads: Sequence[Staged],
        stores: Sequence[Staged],
        chunks: int,
        depth: int,
        store_slots: int,
        adds: bool = False,
    ) -> None:
        self._store = "tma_store_add" if adds else "tma_store"
        self.t, self.loads, self.stores, self.chunks = t, loads, stores, chunks
        self.depth, self.store_slots = min(depth, chunks), store_slots
        self._load_bytes = sum(staged.slot_bytes for staged in loads)
        self._store_bytes = max((staged.slot_bytes for staged in stores), default=0)
        warps, self._warp = t.consumers * 4, (t.warpgroup - 1) * 4 + t.warp
        each = self.depth * self._load_bytes + store_slots * self._store_bytes
        self._slots = t.shared(warps * each) + self._warp * each
        self._first_store_slot = self._slots + self.depth * self._load_bytes
        # Each chunk of a tile has its own mbarrier, so the parity to wait for is that of the warp's count of tiles.
        self._full = t.mbarriers(warps * chunks, arrivals=1) if loads else ZERO

    def start_tile(self, chunk_at: Callable[[Expr], Chunk]) -> None:
        if not self.loads:
            return
        # The last tile's reads of the slots must come first. If it had stores, their fence has seen to that.
        one_lane = self.t.elected() if self.stores else self._handed_to_tma()
        with one_lane, self.t.unrolled("chunk", self.depth) as number:
            self._start_load(number, chunk_at(number))

    def start_epilogue(self) -> None:
        """The ring of stores starts anew with each tile. The last tile's stores have long been read."""
        if self.stores:
            self.t.call("tma_wait_read<0>")

    def read(self, number: Expr, chunk_at: Callable[[Expr], Chunk], parity: Expr, into: Sequence[Buffer]) -> None:
        """Wait for chunk `number` of every load, and move it into registers."""
        t = self.t
        if not self.loads:
            return
        t.call("mbarrier_wait", self._barrier(number), parity)
        for (staged, slot), values in zip(self._load_slots(number), into, strict=True):
            t.call(f"read_chunk{staged.form}", values, slot)
        if not self._refills_with_stores:
            with t.when(less(number + self.depth, self.chunks)), self._handed_to_tma():
                self._start_load(number + self.depth, chunk_at(number + self.depth))

    def write(self, number: Expr, chunk_at: Callable[[Expr], Chunk], values: Sequence[Buffer]) -> None:
        """Store chunk `number` of every staged store. As many as have a slot go together, behind one fence."""
        t, together = self.t, min(self.store_slots, max(len(self.stores), 1))
        batches_in_flight, starts = self.store_slots // together, range(0, len(self.stores), together)
        for k, start in enumerate(starts):
            batch = list(zip(self.stores, values, strict=True))[start : start + together]
            first = (number * len(starts) + k) % batches_in_flight * together
            slots = [self._first_store_slot + (first + j) * self._store_bytes for j in range(len(batch))]
            t.call(f"tma_wait_read<{batches_in_flight - 1}>")  # Only the elected lane has anything to wait for.
            t.call("warp_sync")
            for (staged, registers), slot in zip(batch, slots, strict=True):
                t.call(f"write_chunk{staged.form}", slot, registers)
            with self._handed_to_tma():
                if k == 0 and self.loads and self._refills_with_stores:
                    with t.when(less(number + self.depth, self.chunks)):
                        self._start_load(number + self.depth, chunk_at(number + self.depth))
                for (staged, _), slot in zip(batch, slots, strict=True):
                    for place, box in staged.boxes(chunk_at(number)):
                        t.call(self._store, t.tensor_map(box.layout), slot + place, *box.coordinates)
                t.call("tma_commit")

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.stores:
            with self.t.elected():
                self.t.call("tma_wait<0>")

    @property
    def _refills_with_stores(self) -> bool:
        """A fence is slow. If another chunk is already on its way, the next load can wait for the stores' fence."""
        return bool(self.stores) and self.depth > 2

    @contextmanager
    def _handed_to_tma(self) -> Iterator[None]:
        """Order every lane's accesses to the slots before the copies that the elected lane starts in the block."""
        self.t.call("fence_async_proxy")
        self.t.call("warp_sync")
        with self.t.elected():
            yield

    def _barrier(self, number: Expr) -> Expr:
        return self._full + (self._warp * self.chunks + number) * MBARRIER_BYTES

    def _load_slots(self, number: Expr) -> list[tuple[Staged, Expr]]:
        found, slot = [], self._slots + number % self.depth * self._load_bytes
        for staged in self.loads:
            found.append((staged, slot))
            slot += staged.slot_bytes
        return found

    def _start_load(self, number: Expr, chunk: Chunk) -> None:
        t, full = self.t, self._barrier(number)
        t.call("mbarrier_expect", full, sum(staged.bytes for staged in self.loads))
        for staged, slot in self._load_slots(number):
            for place, box in staged.boxes(chunk):
                t.call("tma_load", slot + place, t.tensor_map(box.layout), full, *box.coordinates)
