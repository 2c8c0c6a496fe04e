"""Adds tiles up over the batch or the heads, as the gradient of a bias needs, without storing them.

Each warp adds its tile to a workspace of zeros, by TMA where it can. A finishing kernel then adds up the workspace's
parts. Several parts keep the blocks from all waiting for the same few lines of the L2 cache.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.attention import KEY, QUERY, BatchSum
from fusile.ir.builder import Builder
from fusile.ir.combiners import SUM
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, const, index, new_axis, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import IndexMap, Tensor, coordinates, dense_strides, flat
from fusile.ir.segments import SPAN
from fusile.kernel_ir.nodes import Access, Assign, Atomic, loop
from fusile.schedule.stage import UNROLL
from fusile.schedulers.attention.problem import Problem
from fusile.tile.builder import Tiles, global_buffer
from fusile.tile.fragments import BAND, Axes, Chunk, Fragment
from fusile.tile.region import Held
from fusile.tile.staging import Staged, Staging
from fusile.tile.views import Side

WIDTH = 32  # A chunk has this many columns, so that its lines have 128 bytes.
SLOT_BYTES = BAND * WIDTH * 4
MOST_PARTS = 16
SMALL = 1 << 18  # A workspace is divided into parts only up to about this many elements.


@dataclass(frozen=True, eq=False)
class Workspace:
    """It has a matrix for each part and each batch that is kept. Its rows are padded to 16 bytes, for TMA."""

    op: BatchSum

    @cached_property
    def parts(self) -> int:
        size = product(self.op.out.shape).value
        return 1 if size is None else min(max(SMALL // size, 1), MOST_PARTS)

    @cached_property
    def tensor(self) -> Tensor:
        *kept, rows, columns = self.op.out.shape
        shape = const(self.parts), product(kept), rows, ceil_div(columns, 4) * 4
        return replace(self.op.out, name=f"{self.op.out}_parts", shape=shape, strides=dense_strides(shape))

    def matrix(self, at: list[Expr]) -> Expr:
        """Return the number of the matrix that the batch and the heads `at` are added to."""
        shape = self.op.out.shape[:QUERY]
        kept = flat([ZERO if n is ONE else i for n, i in zip(shape, at, strict=True)], shape)
        return sum((i for n, i in zip(shape, at, strict=True) if n is ONE), ZERO) % self.parts * product(shape) + kept

    def finishing(self, fusion: Fusion) -> Fusion:
        out, b = self.op.out, Builder(self.op.out.device, prefix="part")
        source, shape = replace(self.tensor, shape=(SPAN,), strides=(ONE,)), (const(self.parts), *out.shape)
        part, *at = coordinates(shape)
        offset = self.tensor.offset((part, flat(at[:QUERY], out.shape[:QUERY]), *at[QUERY:]))
        value = b.add(IndexMap(outputs=(b.tensor(shape, out.dtype),), source=source, index=(offset,)))
        if self.parts > 1:
            value = b.unsqueeze(b.reduce(SUM, [value], [0])[0], [0])
        result = replace(out, shape=(ONE, *out.shape), strides=(ONE, *out.strides))
        copy = b.apply("copy", value)
        b.ops[-1] = b.ops[-1].rewire({copy: result})
        return Fusion((source, *fusion.sizes), tuple(b.ops), (result,))


def slots(columns: int, store_slots: int) -> int:
    return min(columns // WIDTH, 2 * store_slots)


class Adder:
    def __init__(self, t: Tiles, problem: Problem, op: BatchSum, columns: int, store_slots: int) -> None:
        self.t, self.problem, self.workspace, self.columns = t, problem, Workspace(op), columns
        tensor = self.workspace.tensor
        self.buffer = global_buffer(tensor, VECTOR_BYTES)
        matrices = new_axis("matrix", tensor.shape[0] * tensor.shape[1] + 1)
        row, column = new_axis("row", tensor.shape[2]), new_axis("column", tensor.shape[3])
        self.axes = Axes(Side((matrices,)), Side((row,)), Side((column,)))
        offset = tensor.offset((ZERO, matrices, row, column))
        by_tma = t.is_hopper and not problem.is_transposed
        staged = Staged.of(self.buffer, offset, self.axes, WIDTH, ragged_rows=False, is_stored=True) if by_tma else None
        self.staging = staged and Staging(t, [], [staged], columns // WIDTH, 1, slots(columns, store_slots), adds=True)

    def add(self, values: Held, chunk: Chunk) -> None:
        t, at = self.t, coordinates(self.workspace.op.domain)
        matrix = self.workspace.matrix([i.substitute(chunk.axes.batch.at(chunk.batch)) for i in at[:QUERY]])
        if self.staging:
            size = Fragment(WIDTH, True, 1).size
            with t.unrolled("chunk", self.columns // WIDTH) as number:
                part, v = t.registers("addends", self.buffer.dtype, size), index("v", size)
                t.emit(loop(v, [Assign(Access(part, v), Access(values.buffer, number * size + v))], UNROLL))
                first = replace(chunk, axes=self.axes, batch=matrix)
                self.staging.write(number, lambda k: replace(first, column=chunk.column + k * WIDTH), [part])
            return
        assert values.fragment is not None
        v = index("v", values.fragment.size)
        half, column = values.fragment.element(v)
        position = chunk.position(half, column)
        offset = self.workspace.tensor.offset((ZERO, matrix, *(at[axis].substitute(position) for axis in (QUERY, KEY))))
        target = Access(self.buffer, offset, chunk.has_row(half) & chunk.has_column(column))
        t.emit(loop(v, [Atomic(SUM, target, values.at(half, column), ())], UNROLL))
