"""The notes in which the producer tells the consumers about each tile of columns.

A note says which tile it is, and whether it is partial. It also has the values that belong to one column, such as a
padding mask, or the log-sum-exp where the columns are queries. An item's first note has those of its rows too. So the
consumers never wait for a small load from global memory, and know nothing of the order of the tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.device import VECTOR_BYTES, WARP
from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import TRUE, ZERO, Expr, ceil_div, index, less
from fusile.ir.ops import Tensor, coordinates
from fusile.kernel_ir.nodes import Access, Assign, Buffer, Intrinsic, loop
from fusile.lower.elements import Element
from fusile.schedule.stage import UNROLL
from fusile.schedulers.attention.walk import Item, Visit, Walk
from fusile.tile.builder import MOST_COUNTED, WARPGROUP, Tiles
from fusile.tile.fragments import QUAD, Fragment
from fusile.tile.region import Held
from fusile.tile.ring import Ring
from fusile.tile.views import Side

WRITERS = 2 * WARP  # The last so many threads of the producer write the notes.
STAGES = 4
# These are offsets in a note.
_TILE, _HEAD, _IS_PARTIAL, _COUNT, _BATCH, _ROW_TILE = range(0, 24, 4)
_VECTORS = 32


@dataclass(frozen=True)
class NoteLayout:
    walk: Walk

    def length(self, t: Tensor) -> int:
        return self.walk.columns if self.walk.problem.varies_by_tile(t) else self.walk.rows

    @cached_property
    def offsets(self) -> dict[Tensor | None, int]:
        """Return where each vector starts, and under None where the note ends."""
        found: dict[Tensor | None, int] = {}
        end = _VECTORS
        for t in self.walk.problem.vectors:
            found[t] = end
            end += ceil_div(self.length(t) * t.dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES
        return found | {None: end}


class Notes:
    def __init__(self, t: Tiles, walk: Walk) -> None:
        self.t, self.walk, self.problem, self.layout = t, walk, walk.problem, NoteLayout(walk)
        self.ring = Ring(t, STAGES, self.layout.offsets[None], feeds_wgmma=False, alignment=VECTOR_BYTES)
        self.ring.add_barriers(WRITERS, consuming_warps=4 * t.consumers)

    # The producer

    def write(self, use: Expr, item: Item, visit: Visit, is_first: Expr) -> None:
        """The loads start before the wait for an empty slot, which hides their latency."""
        t, problem = self.t, self.problem
        batch = item.batch * problem.heads + visit.head
        of_columns = [x for x in problem.vectors if problem.varies_by_tile(x)]
        of_rows = [x for x in problem.vectors if x not in of_columns]
        values = {x: t.registers(x.name, x.dtype, ceil_div(self.layout.length(x), WRITERS)) for x in problem.vectors}
        self._compute(of_columns, values, batch, problem.axes.columns, visit.tile * self.walk.columns)
        with t.when(is_first):
            self._compute(of_rows, values, batch, problem.axes.rows, item.row)

        slot, writer = self.ring.wait_until_empty(use), t.thread % WRITERS
        with t.when(less(writer, 1)):
            header = {_TILE: visit.tile, _HEAD: visit.head, _IS_PARTIAL: visit.is_partial, _COUNT: visit.count}
            for offset, value in (header | {_BATCH: item.place, _ROW_TILE: item.row // self.walk.rows}).items():
                t.call("write_note<int>", slot.address + offset, value)
        for x, buffer in values.items():
            with t.when(TRUE if x in of_columns else is_first), t.unrolled("k", buffer.size) as k:
                place = k * WRITERS + writer
                with t.when(less(place, self.layout.length(x))):
                    address = slot.address + self.layout.offsets[x] + place * x.dtype.itemsize
                    t.call(f"write_note<{C_NAMES[x.dtype]}>", address, Access(buffer, k))
        t.call("mbarrier_arrive", slot.full)

    def write_the_end(self, use: Expr) -> None:
        """An item of no tiles tells the consumers that there are no more."""
        slot = self.ring.wait_until_empty(use)
        with self.t.when(less(self.t.thread % WRITERS, 1)):
            self.t.call("write_note<int>", slot.address + _COUNT, 0)
        self.t.call("mbarrier_arrive", slot.full)

    def _compute(
        self, vectors: Sequence[Tensor], into: dict[Tensor, Buffer], batch: Expr, side: Side, start: Expr
    ) -> None:
        t, problem = self.t, self.problem
        if not vectors:
            return
        scalars: dict[Tensor, Buffer] = {}

        def read(x: Tensor, at: Sequence[Expr], predicate: Expr) -> Access:
            return Access(scalars[x]) if x in scalars else Access(problem.buffers[x], x.offset(at), predicate)

        with t.unrolled("k", into[vectors[0]].size) as k:
            place = start + k * WRITERS + t.thread % WRITERS
            position = problem.axes.batch.at(batch) | side.at(place)
            for op in problem.cone(vectors):
                exists = less(place, side.extent) if problem.spans(op.out, side) else TRUE
                value = Element([i.substitute(position) for i in coordinates(op.domain)], exists, read).value(op)
                scalars[op.out] = t.registers(op.out.name, op.out.dtype, 1)
                t.emit([Assign(Access(scalars[op.out]), value)])
            t.emit(Assign(Access(into[x], k), Access(scalars[x])) for x in vectors)

    @property
    def is_writer(self) -> Expr:
        return less((WARPGROUP - WRITERS) // WARP - 1, self.t.warp)

    # The consumers

    def count(self, note: Expr) -> Expr:
        return self._field("count", note + _COUNT, MOST_COUNTED, is_uniform=True)

    def item(self, note: Expr, number: Expr) -> Item:
        place = self._field("batch", note + _BATCH, self.walk.batches, is_uniform=True)
        tile = self._field("row_tile", note + _ROW_TILE, self.walk.down, is_uniform=True)
        return Item(number, place, tile * self.walk.rows, self.walk.splits)

    def visit(self, note: Expr) -> Visit:
        tile = self._field("tile", note + _TILE, self.walk.tiles, is_uniform=True)
        head = self._field("head", note + _HEAD, self.problem.heads, is_uniform=False)
        return Visit(tile, head, self._field("is_partial", note + _IS_PARTIAL, 3, is_uniform=True), ZERO)

    def read(self, note: Expr, x: Tensor, fragment: Fragment, first_row: Expr) -> Held:
        """Move a vector into registers. The warp's rows start at `first_row` of the tile."""
        t, kind, start = self.t, C_NAMES[x.dtype], note + self.layout.offsets[x]
        buffer = t.registers(x.name, x.dtype, fragment.size)
        if fragment.step == 1:
            t.call(f"read_noted_columns<{kind}, {fragment.size}>", buffer, start)
        else:
            half = index("h", fragment.size)
            row = first_row + half * 8 + t.lane // QUAD if fragment.has_rows else ZERO
            value = Intrinsic(f"noted<{kind}>", (start + row * x.dtype.itemsize,))
            t.emit(loop(half, [Assign(Access(buffer, half), value)], UNROLL))
        return Held(buffer, fragment)

    def _field(self, name: str, address: Expr, extent: Expr | int, is_uniform: bool) -> Expr:
        value = Intrinsic("noted<int>", (address,))
        return self.t.let(name, Intrinsic("uniform", (value,)) if is_uniform else value, extent)
