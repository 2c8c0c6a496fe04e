"""Derives the tensor map and the coordinates of a TMA copy from the index expressions of its elements.

Say a [1000, 512] matrix is cut into tiles of 64 by 32, and a tile's two loops `a` and `b` are bound to TMA. The copy's
element is then [64 * by + a, 32 * bx + b]. Both coordinates step by one along a loop of the box, so the map has the
matrix's own shape and the box (32, 64), fastest axis first, and the corner is (32 * bx, 64 * by). TMA writes that box
row by row, so the element's offset in shared memory must be `32 * a + b`, or that in one of TMA's swizzles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, coefficient, conjuncts, const, divides, index, less, product
from fusile.ir.ops import Tensor, binding
from fusile.kernel_ir.kernel import TensorMapLayout
from fusile.kernel_ir.nodes import Access
from fusile.lower.indexer import Indexer
from fusile.lower.loops import Nest
from fusile.schedule.domain import IterDomain, history
from fusile.schedule.stage import TMA

MOST_DIMENSIONS = 5
LONGEST_SIDE = 256
MOST_BOX_BYTES = 1 << 18  # No GPU has this much shared memory.
BOX_ALIGNMENT = 128  # This is the alignment of a box in shared memory, in bytes.
SWIZZLES = (32, 64, 128)  # These are the bytes that a swizzled row may have. The pattern repeats after eight rows.
SWIZZLE_ALIGNMENT = 8 * max(SWIZZLES)


@dataclass(frozen=True)
class Dimension:
    """One axis of a tensor map. `coordinate` is that of the copy's element, and `loops` are the box's along it."""

    extent: int
    stride: int  # It counts elements.
    coordinate: Expr
    loops: tuple[Var, ...] = ()  # The fastest is first.

    @property
    def side(self) -> int:
        return math.prod(var.hi + 1 for var in self.loops)


class Box:
    """The box that one instruction moves between the global tensor `t` and shared memory.

    `in_global` and `in_shared` are the accesses of the copy's element. The attributes of those names are the same at
    the box's corner, so their predicates say whether any of the box exists.
    """

    def __init__(self, nest: Nest, t: Tensor, in_global: Access, in_shared: Access) -> None:
        self._stage, self._t, self._itemsize = nest.stage, t, t.dtype.itemsize
        self._axes, untangled = _box_axes(nest)
        corner = dict.fromkeys(self._axes, ZERO)
        in_global, in_shared = in_global.substitute(untangled), in_shared.substitute(untangled)
        runs = self._runs([i.substitute(untangled) for i in nest.position])
        self._dimensions = [d for run in runs for d in self._dense_parts(run)]
        self.coordinates = tuple(d.coordinate.substitute(corner) for d in self._dimensions)
        self.in_global, self.in_shared = in_global.substitute(corner), in_shared.substitute(corner)
        self.bytes = math.prod(d.side for d in self._dimensions) * self._itemsize

        self._check_limits()
        if t in nest.stage.op.outputs:
            self._check_store(runs, in_global.predicate)
        swizzle = self._swizzle(in_shared.offset - self.in_shared.offset)
        self._check_placement(swizzle)
        self.layout = TensorMapLayout(
            in_global.buffer,
            ZERO,
            tuple(const(d.extent) for d in self._dimensions),
            tuple(const(d.stride * self._itemsize) for d in self._dimensions[1:]),
            tuple(d.side for d in self._dimensions),
            swizzle,
        )

    def _refusal(self, loops: Sequence[Var], reason: str) -> ScheduleError:
        """Return an error that names these axes of the box, or if there are none, all of them."""
        axes = [self._axes[var] for var in loops or self._axes]
        return ScheduleError(f"TMA cannot move the axes {axes} of {self._stage}: {reason}")

    # Global memory

    def _runs(self, position: Sequence[Expr]) -> list[Dimension]:
        """Return the tensor's axes, the fastest first, with neighbours in memory joined where the map needs that.

        If the loops merge axes of 3 and 300 elements, their coordinates are `m // 300` and `m % 300`. Neither is linear
        in the box, but the two together are one axis with the coordinate `m`. Axes along which the box does not extend
        are joined as well, since a map has only five.
        """
        axes = zip(self._t.shape, self._t.strides, position, strict=True)
        runs: list[Dimension] = []
        for d in sorted((Dimension(n.hi, step.hi, i) for n, step, i in axes if n is not ONE), key=lambda d: d.stride):
            if runs and (last := runs[-1]).extent * last.stride == d.stride:
                is_flat = (last.coordinate.vars | d.coordinate.vars).isdisjoint(self._axes)
                if is_flat or self._curved(last):
                    joined = d.coordinate * last.extent + last.coordinate
                    runs[-1] = Dimension(last.extent * d.extent, last.stride, joined)
                    continue
            runs.append(d)
        if curved := [var for run in runs for var in self._curved(run)]:
            raise self._refusal(curved[:1], f"it is merged from axes that do not follow each other in {self._t}")
        return runs

    def _curved(self, d: Dimension) -> list[Var]:
        return [var for var in self._axes if coefficient(d.coordinate, var) is None]

    def _dense_parts(self, run: Dimension) -> Iterator[Dimension]:
        """Give each loop of the box to its dimension. Where the box leaves gaps, the dimension is split into two.

        Four pieces of 16 elements that start 64 apart are a box of 16 by 4, if the axis is viewed as rows of 64.
        """
        steps = {
            var: step.hi for var in self._axes if (step := coefficient(run.coordinate, var)) is not None and step.hi
        }
        whole, scale = run.extent, 1
        for var in sorted(steps, key=steps.__getitem__):
            row, rest = divmod(steps[var], scale)
            if rest or row != run.side:
                corner = run.coordinate.substitute(dict.fromkeys(self._axes, ZERO))
                if rest or run.extent % row or less(corner % row + run.side - 1, row) is not TRUE:
                    raise self._refusal([var], f"it steps by {steps[var]}, which does not cut {whole} into equal rows")
                yield replace(run, extent=row, coordinate=corner % row)
                run, scale = Dimension(run.extent // row, run.stride * row, corner // row), steps[var]
            run = replace(run, loops=(*run.loops, var))
        yield run

    def _check_limits(self) -> None:
        if not any(d.loops for d in self._dimensions):
            raise ScheduleError(
                f"{self._stage} is a TMA copy, but none of its loops {list(self._stage.loop)} spans several elements "
                "and is bound to tma"
            )
        first, t = self._dimensions[0], self._t
        if len(self._dimensions) > MOST_DIMENSIONS:
            raise self._refusal(
                [], f"{t} would need {len(self._dimensions)} axes, where the limit is {MOST_DIMENSIONS}"
            )
        if first.stride != 1 or not first.loops:
            raise self._refusal([], f"the box must run along an axis of {t} that has the stride 1")
        if first.side * self._itemsize % VECTOR_BYTES:
            raise self._refusal(first.loops, f"a row has {first.side * self._itemsize} bytes, no multiple of 16")
        if not divides(VECTOR_BYTES, self.coordinates[0] * self._itemsize):
            raise self._refusal(first.loops, f"a row starts at element {self.coordinates[0]}, no multiple of 16 bytes")
        if self.in_global.buffer.alignment < VECTOR_BYTES:
            raise self._refusal(first.loops, f"the address of {t} is no multiple of 16 bytes")
        for d in self._dimensions:
            if d.side > LONGEST_SIDE:
                raise self._refusal(d.loops, f"a side of {d.side} elements is past the limit of {LONGEST_SIDE}")
            if d is not first and d.stride * self._itemsize % VECTOR_BYTES:
                raise self._refusal(
                    d.loops, f"{t} has a stride of {d.stride * self._itemsize} bytes, no multiple of 16"
                )
            if d.extent + d.side > 2**31:
                raise self._refusal(d.loops, f"the coordinates of {d.extent} elements do not fit in 32 bits")
        if self.bytes > MOST_BOX_BYTES:
            raise self._refusal([], f"a box of {self.bytes} bytes does not fit in shared memory")

    def _check_store(self, runs: Sequence[Dimension], predicate: Expr) -> None:
        """A store leaves out only what lies past the tensor's ends, so all the rest of the box must be wanted."""
        first = self._dimensions[0]
        if first.extent * self._itemsize % VECTOR_BYTES:
            size = first.extent * self._itemsize
            raise self._refusal(
                first.loops, f"a store writes whole pieces of 16 bytes, but a row of {self._t} has {size}"
            )
        ends = {less(run.coordinate, run.extent) for run in runs}
        for condition in conjuncts(predicate):
            if condition not in ends and (loops := [var for var in self._axes if var in condition.vars]):
                raise self._refusal(loops, "a split that does not divide leaves holes, which a store would overwrite")

    # Shared memory

    def _swizzle(self, offset: Expr) -> int:
        """Return the swizzle, or 0 for none, with which TMA puts each element at `offset` from the box's corner."""
        loops = [var for d in self._dimensions for var in d.loops]
        if offset.vars <= set(loops):
            rest = numbers = torch.arange(self.bytes // self._itemsize, device="cpu")
            at = {}
            for var in loops:
                at[var], rest = rest % (var.hi + 1), rest // (var.hi + 1)
            plain, wanted = numbers * self._itemsize, offset.evaluate(at) * self._itemsize
            row = self._dimensions[0].side * self._itemsize
            if plain.eq(wanted).all():
                return 0
            # A swizzle takes the low bits of the number of a line of 128 bytes, and permutes its pieces of 16 by them.
            if row in SWIZZLES and (plain ^ (plain >> 3 & row - VECTOR_BYTES)).eq(wanted).all():
                return row
        raise self._refusal(
            loops[::-1],
            f"the allocation domain of {self.in_shared.buffer} must end with them in this order, with no gaps, "
            "and with no swizzle but one of TMA's",
        )

    def _check_placement(self, swizzle: int) -> None:
        """Check that the boxes are aligned, and that they tile the buffer. A load also writes the part past an edge."""
        start, buffer = self.in_shared.offset * self._itemsize, self.in_shared.buffer
        if not divides(alignment := 8 * swizzle or BOX_ALIGNMENT, start):
            raise self._refusal(
                [], f"a box of {self.bytes} bytes would start in {buffer} at no multiple of {alignment} bytes"
            )
        if not divides(self.bytes, start) or buffer.size * self._itemsize % self.bytes:
            raise self._refusal([], f"the allocation domain of {buffer} must have room for whole boxes")


def _box_axes(nest: Nest) -> tuple[dict[Var, IterDomain], dict[Var, Expr]]:
    """Return a variable for each axis of the box, and the loops bound to TMA in terms of those variables.

    Transforms that stay inside the box are undone. So the loops [128, 2] of a split of 256 give one axis of 256, and
    one loop that was merged from [32, 32] gives those two.
    """
    loops = [x for x in nest.loops if x.parallel is TMA and isinstance(x.var, Var)]
    axes = [x.axis for x in loops]
    for t in reversed(history(axes)):
        real = [axis for axis in t.outputs if axis.extent is not ONE]
        is_exact = product(axis.extent for axis in t.inputs) is product(axis.extent for axis in t.outputs)
        if real and is_exact and set(real) <= set(axes):
            first = min(map(axes.index, real))
            axes = [*axes[:first], *t.inputs, *(axis for axis in axes[first:] if axis not in real)]
    indices = {axis: index(f"box{k}", axis.extent) for k, axis in enumerate(axes)}
    indexer = Indexer(indices.items(), lambda axis: axis)
    values = [i for x in loops if (i := indexer.get(x.axis)) is not None]
    return {i: axis for axis, i in indices.items() if isinstance(i, Var)}, binding([x.var for x in loops], values)
