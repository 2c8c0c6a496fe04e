"""Sorts an attention segment's ops by the part of the kernel that runs them."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.attention import GROUP, KEY, QUERY, BatchSum, ByTile, Mix, Softmax
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, Expr, Var, ceil_div, expr, product
from fusile.ir.matmul import Dot
from fusile.ir.ops import Elementwise, IndexMap, Op, Shape, Tensor, coordinates
from fusile.kernel_ir.nodes import Buffer
from fusile.schedulers.analysis import Analysis
from fusile.tile.builder import global_buffer
from fusile.tile.epilogue import BAND_ROWS
from fusile.tile.fragments import Axes
from fusile.tile.operands import LINE_BYTES, Operand
from fusile.tile.views import Side

PANEL_WIDTH = LINE_BYTES // 2
COSTLY = 8  # A function of this many instructions is not left for each consumer thread to repeat.


class Use(enum.Flag):
    """What a streamed tile is read for. Tiles with the same uses share a ring, since they are released together."""

    SCORES = enum.auto()
    MIXING = enum.auto()


def side_of(shape: Shape, axes: Iterable[int]) -> Side:
    return Side(tuple(i for axis in axes if isinstance(i := coordinates(shape)[axis], Var)))


def panels(operand: Operand) -> int:
    return ceil_div(operand.length.hi, PANEL_WIDTH)


def padded_width(operand: Operand) -> int:
    """The tensor cores take 16 elements at a time. A tile holds zeros past the end of a head."""
    return ceil_div(operand.length.hi, 16) * 16


@dataclass(frozen=True, eq=False)
class Problem:
    analysis: Analysis

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return self.analysis.fusion.ops

    @cached_property
    def mixes(self) -> list[Mix]:
        return [op for op in self.ops if isinstance(op, Mix)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [op for op in self.ops if isinstance(op, Dot)]

    @cached_property
    def softmax(self) -> Softmax | None:
        return next((op for op in self.ops if isinstance(op, Softmax)), None)

    @cached_property
    def batch_sum(self) -> BatchSum | None:
        return next((op for op in self.ops if isinstance(op, BatchSum)), None)

    @cached_property
    def stored(self) -> list[Tensor]:
        """These outputs have an element for each score."""
        fusion = self.analysis.fusion
        return [t for t in fusion.output_tensors if isinstance(fusion.producers[t], Elementwise)]

    @cached_property
    def buffers(self) -> dict[Tensor, Buffer]:
        fusion, alignments = self.analysis.fusion, self.analysis.alignments
        return {
            t: global_buffer(t, alignments.get(t, VECTOR_BYTES)) for t in fusion.input_tensors + fusion.output_tensors
        }

    # The axes

    @property
    def is_transposed(self) -> bool:
        return self.mixes[0].is_transposed

    @cached_property
    def first_row_axis(self) -> int:
        """In a result, the axes before this one are the batch. With few queries, a group's heads are rows of one tile.

        A decoding step then reads each key once for all the heads that share it.
        """
        domain, mix = self.mixes[0].domain, self.mixes[0]
        are_few = (domain[GROUP] * domain[QUERY]).hi <= BAND_ROWS
        share_classes = coordinates(domain)[GROUP] not in mix.class_offset.vars
        return GROUP if self.softmax and are_few and share_classes else QUERY

    @cached_property
    def axes(self) -> Axes:
        first = self.first_row_axis
        rows, columns = ([KEY], [QUERY]) if self.is_transposed else (range(first, KEY), [KEY])
        return Axes(*(side_of(self.mixes[0].domain, axes) for axes in (range(first), rows, columns)))

    @property
    def heads(self) -> Expr:
        """A tile of rows meets the columns of this many heads. The keys' gradient sums over a group's."""
        return self.mixes[0].domain[GROUP] if self.is_transposed else ONE

    @property
    def batches(self) -> Expr:
        return product(self.mixes[0].out.shape[: self.first_row_axis])

    # The operands of the products

    def factors(self, dot: Dot) -> tuple[Operand, Operand]:
        """Return the operand whose tile stays for a whole loop, and the one that is streamed."""
        held, streamed = (1, 0) if self.is_transposed else (0, 1)
        sides = (held, self.axes.rows), (streamed, self.axes.columns)
        first, second = (self._operand(dot.operands[k], dot.offsets[k], dot.length, side) for k, side in sides)
        return first, second

    def values(self, mix: Mix) -> Operand:
        return self._operand(mix.values, mix.offset, mix.out.shape[-1], self.axes.columns)

    @cached_property
    def held(self) -> list[Operand]:
        return list(dict.fromkeys(self.factors(dot)[0] for dot in self.dots))

    @cached_property
    def streamed(self) -> dict[Use, list[Operand]]:
        """Return the streamed operands by their uses, in the order in which they are first needed."""
        uses = dict.fromkeys((self.factors(dot)[1] for dot in self.dots), Use.SCORES)
        for operand in map(self.values, self.mixes):
            uses[operand] = uses.get(operand, Use.MIXING) | Use.MIXING
        return {use: [x for x in uses if uses[x] is use] for use in dict.fromkeys(uses.values())}

    def _operand(self, t: Tensor, offset: Expr, width: Expr, side: Side) -> Operand:
        return Operand(self.buffers[t], offset, ONE, expr(width), side, self.axes.batch)

    # The function of the scores

    def cone(self, roots: Iterable[Tensor], known: Collection[Tensor] = ()) -> list[Op]:
        """Return, in order, the ops that compute `roots` from the inputs and the `known` tensors."""
        needed, found = set(roots), []
        for op in reversed(self.ops):
            if any(t in needed and t not in known for t in op.outputs):
                needed.update(op.inputs)
                found.append(op)
        return found[::-1]

    def spans(self, t: Tensor, side: Side) -> bool:
        return not set(coordinates(t.shape)).isdisjoint(side.axes)

    def varies_by_tile(self, t: Tensor) -> bool:
        return self.spans(t, self.axes.columns) or (self.is_transposed and t.shape[GROUP] is not ONE)

    def is_square(self, t: Tensor) -> bool:
        return self.spans(t, self.axes.rows) and self.varies_by_tile(t)

    @cached_property
    def in_full_tiles(self) -> list[Op]:
        """Return the ops that the consumers run in a full tile."""
        needed, found = set(self.analysis.fusion.output_tensors), []
        for op in reversed(self.ops):
            if op.out in needed and op.out not in self.vectors:
                needed.update(
                    x for x in ([op.in_full_tiles] if isinstance(op, ByTile) else op.inputs) if isinstance(x, Tensor)
                )
                found.append(op)
        return found[::-1]

    @cached_property
    def early_loads(self) -> list[IndexMap]:
        """Every tile needs these, as it does a bias. They start before the wait for the products."""
        return [op for op in self.in_full_tiles if isinstance(op, IndexMap) and not op.lookups]

    def ready_without(self, dot: Dot) -> list[Tensor]:
        """Return the last tensors that can be computed from the other product while this one is still running."""
        early: set[Tensor] = {other.out for other in self.dots if other is not dot}
        late, found = {dot.out}, list[Tensor]()
        for op in self.ops:
            if not late.isdisjoint(op.inputs) or isinstance(op, Mix):
                late.update(op.outputs)
                found += (x for x in op.inputs if x in early and op in self.in_full_tiles)
            elif not early.isdisjoint(op.inputs):
                early.update(op.outputs)
        return found

    @cached_property
    def vectors(self) -> list[Tensor]:
        """Return the values of one row or one column, such as a log-sum-exp, that the producer computes ahead."""

        def is_small(op: Op) -> bool:
            return not self.is_square(op.out) and not isinstance(op, Dot | Softmax | Mix | BatchSum | ByTile)

        def is_slow(op: Op) -> bool:
            return isinstance(op, IndexMap) or (isinstance(op, Elementwise) and op.function.cost >= COSTLY)

        readers = self.analysis.fusion.consumers
        last = (op.out for op in self.ops if is_small(op) and not all(map(is_small, readers[op.out])))
        return [t for t in last if all(map(is_small, self.cone([t]))) and any(map(is_slow, self.cone([t])))]
