"""Loads the tiles of a matmul's operands into shared memory, in the layouts that `tiles.cuh` describes."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, ceil_div, const, divides, less, maximum, minimum, new_axis
from fusile.kernel_ir.nodes import Access, Address, Buffer, Intrinsic
from fusile.tile.builder import WARPGROUP, Tiles
from fusile.tile.prologue import Prologue
from fusile.tile.views import Box, Dimension, Side, start_of, tma_box

LINE_BYTES = 128
PANEL = 64  # An MN-major tile is made of panels of this many rows.
PANEL_BYTES = PANEL * LINE_BYTES
SWIZZLE_LINES = 8  # The swizzle's pattern repeats after this many lines, so a box starts at a multiple of them.
PIECES = LINE_BYTES // VECTOR_BYTES


class Loader(enum.Enum):
    TMA = "TMA"
    CP_ASYNC = "cp.async"  # Each producer thread copies aligned pieces of 16 bytes.
    ELEMENTS = "ordinary loads"  # They are slow, but right for any strides and any alignment.
    PROLOGUE = "a prologue"  # The producers compute the tile (`prologue.py`).


@dataclass(frozen=True)
class Corner:
    """Where a tile starts. If a group ends inside the tensor, `row_end` or `k_end` says where."""

    batch: Expr
    row: Expr
    k: Expr
    group: Expr = ZERO
    row_end: Expr | None = None
    k_end: Expr | None = None


@dataclass(frozen=True)
class Operand:
    """Element (row, k) lies at `offset + k * step + group * group_step`, where the rows are the axes of `side`."""

    buffer: Buffer
    offset: Expr
    step: Expr
    length: Expr
    side: Side
    batch: Side
    groups: Expr = ONE
    group_step: Expr = ZERO
    ragged_rows: bool = False  # Its tiles' corners have a `row_end`.
    ragged_terms: bool = False  # They have a `k_end`, and start at any k.
    prologue: Prologue | None = None  # With this, `buffer` only stands for the matrix that it computes.

    @cached_property
    def is_mn_major(self) -> bool:
        """Whether its tiles keep neighbouring rows together. The tensor cores allow that only for 16-bit types.

        The 8 rows of each 16-byte piece must be adjacent in memory, which they may not be if the side has several axes.
        """
        runs = self.side.dimensions(self.offset, ZERO, box=VECTOR_BYTES // 2)
        along_rows = bool(runs and runs[0].stride is ONE)
        return along_rows and self.step is not ONE and self.buffer.dtype.itemsize == 2

    @property
    def tile_terms(self) -> int:
        return LINE_BYTES // self.buffer.dtype.itemsize

    def tile_bytes(self, rows: int) -> int:
        return ceil_div(rows, PANEL) * PANEL_BYTES if self.is_mn_major else rows * LINE_BYTES

    @cached_property
    def has_tensor_map(self) -> bool:
        ends = (ONE if ragged else None for ragged in (self.ragged_rows, self.ragged_terms))
        return (
            self._box(Corner(ZERO, ZERO, ZERO, ZERO, *ends), PANEL if self.is_mn_major else SWIZZLE_LINES, 1)
            is not None
        )

    def loader(self, is_hopper: bool) -> Loader:
        if self.prologue:
            return Loader.PROLOGUE
        if is_hopper and self.has_tensor_map:
            return Loader.TMA
        return Loader.CP_ASYNC if self._has_aligned_pieces else Loader.ELEMENTS

    def box_rows(self, rows: int, sharers: int) -> int:
        """Return the rows of one TMA box of a K-major tile that `sharers` blocks load together."""
        dimensions = self.side.dimensions(self.offset, ZERO) or []
        count = rows // sharers
        if len(dimensions) > 1 or (dimensions and dimensions[0].extent is not self.side.extent):
            count = math.gcd(count, *dimensions[0].extent.terms.values())
        return count

    def load_by_tma(self, t: Tiles, address: Expr, full: Expr, at: Corner, rows: int, share: Share) -> None:
        """One thread loads this block's share of the tile, into every block that needs the tile."""
        if self.is_mn_major:
            lines = self.tile_terms // share.count
            skipped = share.position * lines
            parts = [(const(row), skipped, row * LINE_BYTES + skipped * LINE_BYTES) for row in range(0, rows, PANEL)]
            shape = PANEL, lines
        else:
            shape = self.box_rows(rows, share.count), self.tile_terms
            firsts = (share.position * (rows // share.count) + row for row in range(0, rows // share.count, shape[0]))
            parts = [(row, ZERO, row * LINE_BYTES) for row in firsts]
        for row, k, place in parts:
            box = self._box(Corner(at.batch, at.row + row, at.k + k, at.group, at.row_end, at.k_end), *shape)
            assert box is not None
            name = t.tensor_map(box.layout)
            if share.count > 1:
                t.call("tma_load_multicast", address + place, name, full, share.mask, *box.coordinates)
            else:
                t.call("tma_load", address + place, name, full, *box.coordinates)

    def load_by_threads(self, t: Tiles, address: Expr, at: Corner, rows: int, loader: Loader) -> None:
        """The producer's threads each copy pieces of 16 bytes, eight threads to a line."""
        piece, count = t.thread % PIECES, VECTOR_BYTES // self.buffer.dtype.itemsize
        row_end, k_end = (given if given is not None else whole for given, whole in self._ends(at))
        with t.loop("lines", const(self.tile_bytes(rows) // (WARPGROUP * VECTOR_BYTES))) as lines:
            line = lines * (WARPGROUP // PIECES) + t.thread % WARPGROUP // PIECES
            if self.is_mn_major:
                row, k = at.row + line // PANEL * PANEL + piece * count, at.k + line % PANEL
                left, exists, step = row_end - row, less(k, k_end), ONE
            else:
                row, k = at.row + line, at.k + piece * count
                left, exists, step = k_end - k, less(row, row_end), self.step
            valid = minimum(maximum(left, ZERO), const(count)) * exists
            position = self.side.at(row) | self.batch.at(at.batch)
            source = Address(
                Access(self.buffer, self.offset.substitute(position) + k * self.step + at.group * self.group_step)
            )
            target = Intrinsic("swizzled", (address + line * LINE_BYTES + piece * VECTOR_BYTES,))
            if loader is Loader.CP_ASYNC:
                t.call("copy_async", target, source, valid * self.buffer.dtype.itemsize)
            else:
                t.call("copy_elements", target, source, step, valid)

    def _ends(self, at: Corner) -> list[tuple[Expr | None, Expr]]:
        return [(at.row_end, self.side.extent), (at.k_end, self.length)]

    @cached_property
    def _has_aligned_pieces(self) -> bool:
        count = VECTOR_BYTES // self.buffer.dtype.itemsize
        if self.buffer.alignment < VECTOR_BYTES or not divides(count, self.group_step):
            return False
        if not self.is_mn_major:
            return self.step is ONE and not self.ragged_terms and divides(count, self.offset)
        pieces: Var = new_axis("pieces", self.side.extent + 1)
        first = self.offset.substitute(self.side.at(pieces * count))
        return not self.ragged_rows and divides(count, first) and divides(count, self.step)

    def _box(self, at: Corner, rows: int, terms: int) -> Box | None:
        along_rows = self.side.dimensions(self.offset, at.row, rows)
        batch = self.batch.dimensions(self.offset, at.batch)
        if not along_rows or batch is None:
            return None
        along_rows[0] = Dimension(
            along_rows[0].extent, along_rows[0].stride, along_rows[0].coordinate, rows, at.row_end
        )
        along_k = Dimension(self.length, self.step, at.k, terms, at.k_end)
        inner = [along_rows[0], along_k] if self.is_mn_major else [along_k, along_rows[0]]
        groups = [] if self.group_step is ZERO else [Dimension(self.groups, self.group_step, at.group)]
        return tma_box(self.buffer, start_of(self.offset), [*inner, *along_rows[1:], *batch, *groups])


@dataclass(frozen=True)
class Share:
    """`count` blocks of a cluster need the same tile. This one is number `position`, and `mask` has all their ranks."""

    count: int = 1
    position: Expr = ZERO
    mask: Expr = ONE


@dataclass(frozen=True)
class Load:
    """One tile of `rows` rows, and its address in shared memory."""

    operand: Operand
    address: Expr
    corner: Corner
    rows: int
    share: Share = Share()


def arrivals_of(loaders: Collection[Loader], by_prologue: int = 0) -> int:
    """Count the arrivals that fill a slot: one for TMA, `by_prologue` for a prologue, and else one a thread."""
    return sum({Loader.TMA: 1, Loader.PROLOGUE: by_prologue}.get(loader, WARPGROUP) for loader in loaders)


def fill_slot(t: Tiles, full: Expr, loads: Sequence[Load], loaders: set[Loader]) -> None:
    """Start the loads of one slot of a ring. If TMA is the kernel's only loader, just one thread may call this."""
    by_tma = [load for load in loads if load.operand.loader(t.is_hopper) is Loader.TMA]
    for load in loads:
        if load not in by_tma:
            load.operand.load_by_threads(t, load.address, load.corner, load.rows, load.operand.loader(t.is_hopper))
    if Loader.TMA in loaders:
        with t.when(TRUE if loaders == {Loader.TMA} else less(t.thread, 1)):
            t.call("mbarrier_expect", full, sum(load.operand.tile_bytes(load.rows) for load in by_tma))
            for load in by_tma:
                load.operand.load_by_tma(t, load.address, full, load.corner, load.rows, load.share)
    if Loader.CP_ASYNC in loaders:
        t.call("copy_async_arrive", full)
    if Loader.ELEMENTS in loaders:
        if t.is_hopper:
            t.call("fence_async_proxy")
        t.call("mbarrier_arrive", full)
