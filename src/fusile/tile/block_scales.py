"""Applies the block scales of an fp8 matmul inside its main loop.

Such a matmul has new scales for every 128 terms, so they cannot wait for the epilogue. A K tile of fp8 has exactly
those 128 terms, and the main loop already moves each K tile's sums from the tensor cores to an fp32 accumulator. With
block scales, that move becomes `sums[m, n] += recent[m, n] * (scale_a[m, block] * scale_b[block, n])`.

The scales are few, so each thread loads its own straight from global memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.ir.builder import constant
from fusile.ir.expr import ZERO, Expr, Var, const
from fusile.ir.functions import FUNCTIONS
from fusile.ir.matmul import Dot
from fusile.ir.ops import Tensor
from fusile.kernel_ir.nodes import Access, Apply, Assign, Buffer, Scalar
from fusile.tile.builder import Tiles
from fusile.tile.epilogue import BAND_ROWS
from fusile.tile.fragments import QUAD, Chunk, Fragment

# Up to this many scales of one matmul's columns are loaded while the tensor cores work. More would take too many
# registers, so they are loaded one by one where they are used.
MOST_EARLY_COLUMNS = 4
A, B = 0, 1  # These number the two operands.

# These are the registers of the scales that have been loaded, by their matmul, their operand and their offset.
Loaded = dict[tuple[Dot, int, Expr], Scalar]


@dataclass(frozen=True)
class ScaledTile:
    """A warp's part of one tile. It has `bands` bands of rows from `origin` on, and `columns` for each of `dots`."""

    t: Tiles
    dots: Sequence[Dot]
    buffers: Mapping[Tensor, Buffer]
    origin: Chunk
    bands: int
    columns: int
    first_block: Expr  # With split-K, the main loop does not start at the first block of terms.

    def load_early(self, step: Expr) -> Loaded:
        """Start loading the scales of one K tile, so that they arrive while the tensor cores multiply it."""
        loaded: Loaded = {}
        for dot in self.dots:
            if not dot.scales:
                continue
            for band, half in self._rows:
                self._load(dot, A, self._of_row(dot, step, band, half), loaded)
            columns = [self._of_column(dot, step, column) for column in range(self.columns // QUAD)]
            if len({access.offset for access in columns}) <= MOST_EARLY_COLUMNS:
                for access in columns:
                    self._load(dot, B, access, loaded)
        return loaded

    def add(self, sums: Buffer, recent: Buffer, step: Expr, loaded: Loaded) -> None:
        """Add the `recent` sums of one K tile to `sums`, with their scales. A sibling may have none."""
        fragment = Fragment(self.columns, has_rows=True, step=1)
        for sibling, dot in enumerate(self.dots):
            for column, (band, half) in itertools.product(range(self.columns // QUAD), self._rows):
                factor: Scalar = constant(1, torch.float32)
                if dot.scales:
                    of_row = self._load(dot, A, self._of_row(dot, step, band, half), loaded)
                    of_column = self._load(dot, B, self._of_column(dot, step, column), loaded)
                    factor = _apply("mul", of_row, of_column)
                start = (band * len(self.dots) + sibling) * fragment.size
                slot = start + fragment.slot(const(half), const(column))
                total = _apply("fma", Access(recent, slot), factor, Access(sums, slot))
                self.t.emit([Assign(Access(sums, slot), total)])

    @property
    def _rows(self) -> list[tuple[int, int]]:
        """Return the band and the half of each of a thread's rows, in ascending order."""
        return list(itertools.product(range(self.bands), range(2)))

    def _of_row(self, dot: Dot, step: Expr, band: int, half: int) -> Access:
        chunk = replace(self.origin, row=self.origin.row + band * BAND_ROWS)
        return self._access(dot, A, step, chunk.position(const(half), ZERO), chunk.has_row(const(half)))

    def _of_column(self, dot: Dot, step: Expr, column: int) -> Access:
        chunk = self.origin
        return self._access(dot, B, step, chunk.position(ZERO, const(column)), chunk.has_column(const(column)))

    def _access(self, dot: Dot, side: int, step: Expr, position: Mapping[Var, Expr], exists: Expr) -> Access:
        offset = dot.scale_offsets[side].substitute(position) + (self.first_block + step) * dot.scale_steps[side]
        return Access(self.buffers[dot.scales[side]], offset, exists)

    def _load(self, dot: Dot, side: int, access: Access, loaded: Loaded) -> Scalar:
        """Return the register that holds a scale, and load it if this is its first use.

        The rows or columns of one matmul that share a scale share its load, under the predicate of the first of them.
        They are visited in ascending order, so if that one lies past the edge of the matrix, all of them do. Siblings
        share no load, since a column past the edge of one may have the address of a real column of the next.
        """
        key = dot, side, access.offset
        if key not in loaded:
            register = Access(self.t.registers("scale", torch.float32, 1))
            self.t.emit([Assign(register, access)])
            loaded[key] = register
        return loaded[key]


def _apply(name: str, *operands: Scalar) -> Scalar:
    return Apply(FUNCTIONS[name], operands, torch.float32)
