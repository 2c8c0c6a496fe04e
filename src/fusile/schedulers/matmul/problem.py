"""Reads a segment as one or more matmuls over the same M and N, and an epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ZERO, Expr, Var, coefficient, extent, product
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot, Grouping
from fusile.ir.ops import Elementwise, Op, Reduce, Tensor, coordinates
from fusile.kernel_ir.nodes import Buffer
from fusile.schedulers.analysis import Analysis
from fusile.tile.builder import global_buffer
from fusile.tile.fragments import Axes
from fusile.tile.operands import Operand
from fusile.tile.prologue import Prologue
from fusile.tile.views import Side
from fusile.tile.walk import Groups

LONGEST_LOCAL = 128  # A reduction over more columns than this would not leave a thread enough registers.
MOST_SIBLINGS = 4
MOST_PASSES = 2


class Unfit(Exception):
    """No matmul kernel can compute the segment. The message says why, for `explain`."""


@dataclass(frozen=True)
class Pass:
    """One main loop. Sibling matmuls share their first operand, and one instruction multiplies it with all of `b`."""

    dots: tuple[Dot, ...]
    a: Operand
    b: tuple[Operand, ...]
    rounding: tuple[Op, ...] = ()  # If every dot is only ever rounded to 16 bits, these ops do that.

    @property
    def prologues(self) -> list[Prologue]:
        return [b.prologue for b in self.b if b.prologue]

    @property
    def is_promoted(self) -> bool:
        """Whether the sums of each K tile move from the tensor cores' short accumulator to a true fp32 one."""
        return self.a.buffer.dtype.itemsize == 1 and not all(dot.accumulates_fast for dot in self.dots)


@dataclass(frozen=True, eq=False)
class Problem:
    fusion: Fusion
    buffers: Mapping[Tensor, Buffer]
    axes: Axes
    passes: tuple[Pass, ...]
    groups: Groups | None
    local: frozenset[Var]  # Reductions over these last N axes stay within a tile.
    across_tiles: tuple[Reduce, ...]  # These leave partial results.
    along_rows: bool  # They reduce all of M. Otherwise they reduce all of N.

    @property
    def group_columns(self) -> int:
        return product(map(extent, self.local)).hi if self.local else 0

    @property
    def ragged_rows(self) -> bool:
        return self.groups is not None and self.groups.grouping is Grouping.ROWS

    @cached_property
    def may_split(self) -> bool:
        """Whether blocks may share the terms of a tile, and leave the whole epilogue to a finishing kernel."""
        return len(self.passes) == 1 and not self.groups and not self.local and not self.across_tiles


@lru_cache(64)
def problem_of(analysis: Analysis) -> Problem:
    fusion = analysis.fusion
    dots = [op for op in fusion.ops if isinstance(op, Dot)]
    parameters = fusion.input_tensors + fusion.output_tensors
    buffers = {t: global_buffer(t, analysis.alignments.get(t, VECTOR_BYTES)) for t in parameters}
    axes, *others = (_axes(dot, analysis.sizes) for dot in dots)
    if any(other != axes for other in others):
        raise Unfit("matmuls share a kernel only if they have the same M and N axes")
    if not axes.rows.axes or not axes.columns.axes:
        raise Unfit("it has only one row or one column")

    if any(isinstance(op, Elementwise) and op.function.asserts for op in fusion.ops):
        raise Unfit("an assertion in the epilogue would keep wgmma instructions from overlapping")

    local: set[frozenset[Var]] = set()
    across_tiles = []
    for op in fusion.ops:
        if isinstance(op, Reduce):
            if not _reduced(op):
                raise Unfit("an epilogue has no reduction over an axis of one element")
            if _fits_a_tile(_reduced(op), axes):
                local.add(_reduced(op))
            else:
                across_tiles.append(op)
    if len(local) > 1 or len({op.axes for op in across_tiles}) > 1:
        raise Unfit("an epilogue has at most one kind of reduction within tiles, and one across them")
    along_rows = bool(across_tiles) and _reduces_rows(fusion, across_tiles, axes)

    groups = _groups(dots, axes, buffers)
    if along_rows and groups and groups.grouping is Grouping.ROWS:
        raise Unfit("the tiles of a grouped matmul cannot reduce its rows")
    passes = _passes(fusion, dots, axes, buffers)
    return Problem(
        fusion, buffers, axes, passes, groups, next(iter(local), frozenset()), tuple(across_tiles), along_rows
    )


def following(fusion: Fusion, ops: Iterable[Op]) -> set[Tensor]:
    """Return the results of `ops`, and every tensor that is computed from those."""
    found = {t for op in ops for t in op.outputs}
    for op in fusion.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _axes(dot: Dot, sizes: Mapping[Var, int]) -> Axes:
    def side(offset: Expr, wanted: Iterable[Var]) -> Side:
        def stride(axis: Var) -> int:
            step = coefficient(offset, axis)
            assert step is not None
            return int(step.evaluate(sizes))

        return Side(tuple(sorted(wanted, key=stride, reverse=True)))

    at = [i for i in coordinates(dot.domain) if isinstance(i, Var)]
    a, b = dot.offsets
    rows = side(a, [i for i in at if i in a.vars and i not in b.vars])
    columns = side(b, [i for i in at if i in b.vars and i not in a.vars])
    return Axes(Side(tuple(i for i in at if i not in rows.axes + columns.axes)), rows, columns)


def _reduced(op: Reduce) -> frozenset[Var]:
    return frozenset(i for k, i in enumerate(coordinates(op.extents)) if k in op.axes and isinstance(i, Var))


def _fits_a_tile(reduced: frozenset[Var], axes: Axes) -> bool:
    count = product(map(extent, reduced)).value or 0
    is_last = reduced == set(axes.columns.axes[-len(reduced) :])
    return is_last and (count == 8 or count % 16 == 0) and 0 < count <= LONGEST_LOCAL


def _reduces_rows(fusion: Fusion, ops: list[Reduce], axes: Axes) -> bool:
    """Check that a finishing kernel can complete these reductions, and say along which side the tiles reduce."""
    reduced, late = _reduced(ops[0]), following(fusion, ops)
    if not reduced.issuperset(axes.columns.axes) and not reduced.issuperset(axes.rows.axes):
        raise Unfit("an epilogue reduces all of M, all of N, or a few adjacent columns")
    finished = [op for op in fusion.ops if op.out in late and op not in ops]
    outputs = tuple(t for t in fusion.output_tensors if t in late)
    needed = replace(fusion, ops=tuple(op for op in fusion.ops if op not in ops), outputs=outputs).pruned()
    broadcasts_back = any(not reduced.isdisjoint(coordinates(op.domain)) for op in finished)
    if (
        broadcasts_back
        or any(isinstance(op, Dot | Reduce) for op in needed.ops)
        or any(t in late for op in ops for t in op.inputs)
    ):
        raise Unfit("a row or a column that is normalized does not fit in a matmul's tile")
    return not reduced.issuperset(axes.columns.axes)


def _groups(dots: list[Dot], axes: Axes, buffers: Mapping[Tensor, Buffer]) -> Groups | None:
    def described(dot: Dot) -> Groups | None:
        if dot.ends is None or dot.grouping is None:
            return None
        length = axes.rows.extent if dot.grouping is Grouping.ROWS else dot.length
        coordinate = ZERO if dot.grouping is Grouping.ROWS else dot.group
        return Groups(dot.grouping, buffers[dot.ends], dot.ends_offset, dot.ends_step, dot.groups, length, coordinate)

    groups, *others = map(described, dots)
    if any(other != groups for other in others):
        raise Unfit("matmuls share a kernel only if they have the same groups")
    if groups and groups.grouping is Grouping.ROWS and (len(axes.rows.axes) > 1 or axes.batch.axes):
        raise Unfit("the rows of a grouped matmul must stay one axis")
    if groups and not groups.coordinate.vars - groups.coordinate.sizes <= set(axes.batch.axes):
        raise Unfit("the groups must be an axis of their own")
    return groups


def _passes(fusion: Fusion, dots: list[Dot], axes: Axes, buffers: Mapping[Tensor, Buffer]) -> tuple[Pass, ...]:
    def operand(dot: Dot, k: int) -> Operand:
        by_rows, side = dot.grouping is Grouping.ROWS, (axes.rows, axes.columns)[k]
        t = dot.operands[k]
        buffer = buffers.get(t) or global_buffer(t, VECTOR_BYTES)
        found = Operand(buffer, dot.offsets[k], dot.steps[k], dot.length, side, axes.batch)
        if k and dot.prologue:
            sources = dict(zip(dot.prologue.input_tensors, (buffers[x] for x in dot.sources), strict=True))
            found = replace(found, prologue=Prologue(dot.prologue, sources, dot.length.hi))
        if by_rows and k:
            return replace(found, groups=dot.groups, group_step=dot.group)
        return replace(found, ragged_rows=by_rows, ragged_terms=dot.grouping is Grouping.TERMS)

    siblings: dict[object, list[Dot]] = {}
    for dot in dots:
        b = operand(dot, 1)
        siblings.setdefault((operand(dot, 0), b.is_mn_major, b.buffer.dtype), []).append(dot)
    if len(siblings) > MOST_PASSES or any(len(ours) > MOST_SIBLINGS for ours in siblings.values()):
        raise Unfit("the accumulators of so many matmuls would not fit in registers")
    if any(dot.prologue for dot in dots) and (len(siblings) > 1 or len({id(dot.prologue) for dot in dots}) > 1):
        raise Unfit("a matmul that dequantizes its weights shares a kernel only with others like it")
    passes = []
    for ours in siblings.values():
        rounding = [fusion.consumers[dot.out] for dot in ours]
        is_rounded = all(len(users) == 1 and _rounds(users[0], fusion) for users in rounding)
        seconds = tuple(operand(dot, 1) for dot in ours)
        passes.append(
            Pass(tuple(ours), operand(ours[0], 0), seconds, tuple(users[0] for users in rounding) if is_rounded else ())
        )
    # A result that waits for the next main loop takes half the registers if it can be rounded at once.
    *first, last = sorted(passes, key=lambda each: not each.rounding)
    return *first, replace(last, rounding=())


def _rounds(op: Op, fusion: Fusion) -> bool:
    is_copy = isinstance(op, Elementwise) and op.function is COPY
    return is_copy and op.out.dtype in HALVES and op.out not in fusion.output_tensors
