"""Which elements of a tile each thread holds.

Both wgmma and mma.sync leave a warp with bands of 16 rows, in which lane 4g + q has rows g and g + 8, and the columns
2q and 2q + 1 of every 8. An epilogue takes a band in chunks of a few dozen columns, to bound the registers that it
needs.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusile.ir.expr import ZERO, Expr, Var, less
from fusile.tile.views import Side

BAND = 16  # A warp has this many rows of each 64.
QUAD = 4  # This many adjacent lanes share a row.


@dataclass(frozen=True)
class Fragment:
    """The layout of a tensor's values in one thread, for a chunk of `width` columns.

    `step` is how many of the chunk's columns have the same value. It is 1 for a tensor that varies along N, the size of
    a head for a head's norm, and `width` for a tensor that does not vary along N.

    An element is named by `half`, which is 0 for row g and 1 for row g + 8, and by `column`, which counts the thread's
    own columns of the chunk.
    """

    width: int
    has_rows: bool
    step: int

    @property
    def is_full(self) -> bool:
        return self.has_rows and self.step == 1

    @property
    def size(self) -> int:
        columns = self.width // (QUAD if self.step == 1 else self.step)
        return columns * 2 if self.has_rows else columns

    def slot(self, half: Expr, column: Expr) -> Expr:
        if self.is_full:
            return column // 2 * 4 + half * 2 + column % 2
        value = column if self.step == 1 else column // (self.step // QUAD)
        return value * 2 + half if self.has_rows else value

    def element(self, slot: Expr) -> tuple[Expr, Expr]:
        """Return the half and the column of the first element that a slot stands for."""
        if self.is_full:
            return slot // 2 % 2, slot // 4 * 2 + slot % 2
        half, value = (slot % 2, slot // 2) if self.has_rows else (ZERO, slot)
        return half, value if self.step == 1 else value * (self.step // QUAD)


@dataclass(frozen=True)
class Axes:
    """The axes of a space, sorted by their part in a matmul."""

    batch: Side
    rows: Side
    columns: Side


@dataclass(frozen=True)
class Chunk:
    """One warp's 16 rows from `row` on, and some columns from `column` on. The rows of a group stop at `row_end`."""

    axes: Axes
    batch: Expr
    row: Expr
    column: Expr
    lane: Expr
    row_end: Expr | None = None

    def position(self, half: Expr, column: Expr) -> dict[Var, Expr]:
        axes = self.axes
        return axes.batch.at(self.batch) | axes.rows.at(self._row(half)) | axes.columns.at(self._column(column))

    def has_row(self, half: Expr) -> Expr:
        return less(self._row(half), self.axes.rows.extent if self.row_end is None else self.row_end)

    def has_column(self, column: Expr) -> Expr:
        return less(self._column(column), self.axes.columns.extent)

    def _row(self, half: Expr) -> Expr:
        return self.row + half * 8 + self.lane // QUAD

    def _column(self, column: Expr) -> Expr:
        return self.column + column // 2 * 8 + self.lane % QUAD * 2 + column % 2
