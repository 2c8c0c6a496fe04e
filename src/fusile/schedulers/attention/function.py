"""Emits the function that turns a tile of products into weights, in the consumers' registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from fusile.ir.attention import ByTile
from fusile.ir.builder import constant
from fusile.ir.expr import TRUE, Expr, index, less
from fusile.ir.functions import WHERE
from fusile.ir.ops import Constant, IndexMap, Op, Operand, Tensor
from fusile.kernel_ir.nodes import Apply, Assign, If, Index, Scalar, Statement, loop
from fusile.schedule.stage import UNROLL
from fusile.schedulers.attention.problem import Problem
from fusile.tile.builder import Tiles
from fusile.tile.fragments import Chunk, Fragment
from fusile.tile.region import Held, Layouts, Region


class TileFunction:
    """Computes tensors on demand, each at most once. `held` has those that are in registers.

    `noted` moves one of the problem's vectors from the tile's note into registers.
    """

    def __init__(
        self,
        t: Tiles,
        problem: Problem,
        chunk: Chunk,
        width: int,
        is_partial: Expr,
        held: dict[Tensor, Held],
        noted: Callable[[Tensor, Fragment], Held],
    ) -> None:
        self.t, self.problem, self.chunk, self.is_partial, self.noted = t, problem, chunk, is_partial, noted
        self.layouts, self.held = Layouts(problem.axes, width), held
        self.readers = problem.analysis.fusion.consumers

    @property
    def region(self) -> Region:
        inputs = {x: self.problem.buffers[x] for x in self.problem.analysis.fusion.input_tensors}
        return Region(self.t, self.chunk, self.layouts, inputs, self.held)

    def compute(self, targets: Iterable[Operand | None]) -> None:
        wanted = _tensors(targets)
        for op in self._missing(wanted):
            if isinstance(op, ByTile) and op.out not in self.held:
                self._choose(op)
        self._emit(self._missing(wanted), wanted)

    def value(self, x: Operand, half: Expr, column: Expr) -> Scalar:
        return x if isinstance(x, Constant) else self.held[x].at(half, column)

    def fill_past_the_edge(self, x: Tensor, fill: float = -math.inf) -> None:
        """Overwrite the columns of the last tile that do not exist."""
        fragment = self.layouts.of(x.shape)
        slot = index("v", fragment.size)
        half, column = fragment.element(slot)
        target, exists = self.held[x].at(half, column), self.chunk.has_column(column)
        if exists is not TRUE:
            value = Apply(WHERE, (Index(exists, torch.bool), target, constant(fill, x.dtype)), x.dtype)
            with self.t.when(less(self.problem.axes.columns.extent, self.chunk.column + fragment.width)):
                self.t.emit(loop(slot, [Assign(target, value)], UNROLL))

    def _missing(self, wanted: list[Tensor]) -> list[Op]:
        ops = self.problem.cone(wanted, {*self.held, *self.problem.vectors})
        vectors = {x for op in ops for x in op.inputs}.union(wanted).intersection(
            self.problem.vectors
        ) - self.held.keys()
        producers = self.problem.analysis.fusion.producers
        return [*(producers[x] for x in self.problem.vectors if x in vectors), *ops]

    def _emit(self, ops: list[Op], wanted: list[Tensor]) -> None:
        region, computed = self.region, []
        for op in ops:
            fragment = self.layouts.of(op.domain)
            if op.out in self.problem.vectors:
                self.held[op.out] = self.noted(
                    op.out, replace(fragment, has_rows=self.problem.spans(op.out, self.problem.axes.rows))
                )
            elif isinstance(op, IndexMap) and _is_plain_load(op):
                self.held[op.out] = Held(self.t.registers(op.out.name, op.out.dtype, fragment.size), fragment)
                region.load(op, self.held[op.out])
            else:
                computed.append(op)
        kept = {op.out for op in computed if any(reader not in computed for reader in self.readers[op.out])}
        region.compute(computed, kept.union(wanted), {}, (), lambda: None)
        for op in computed:
            if self.held[op.out].fragment is None:  # It was a scalar of one loop.
                del self.held[op.out]

    def _choose(self, op: ByTile) -> None:
        """Branch on the tile's kind. What both branches need is computed before them."""
        t, fragment = self.t, self.layouts.of(op.domain)
        cones = [self._missing(_tensors([x])) for x in op.arguments]
        self.compute(shared.out for shared in cones[0] if shared in cones[1] and self._leaves(shared, cones, op))
        result, slot = Held(t.registers(op.out.name, op.out.dtype, fragment.size), fragment), index("v", fragment.size)
        branches: list[tuple[Statement, ...]] = []
        outside = self.held
        for x in op.arguments:
            self.held = dict(outside)
            with t.collected() as body:
                self.compute([x])
                at = fragment.element(slot)
                t.emit(loop(slot, [Assign(result.at(*at), self.value(x, *at))], UNROLL))
            branches.append(tuple(body))
        self.held = outside
        t.emit([If(less(0, self.is_partial), *branches)])
        self.held[op.out] = result

    def _leaves(self, shared: Op, cones: list[list[Op]], choice: ByTile) -> bool:
        """Return whether something that is not shared reads the op's result."""
        return any(x is choice or (x in cones[0]) != (x in cones[1]) for x in self.readers[shared.out])


def _tensors(operands: Iterable[Operand | None]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def _is_plain_load(op: Op) -> bool:
    return isinstance(op, IndexMap) and not op.lookups
