"""What a plan is chosen from: the shape of a segment's data at one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, ceil_div, coefficient, divides, index, new_axis, product
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot
from fusile.ir.mma import matmul_operands
from fusile.ir.ops import IndexMap, Op, Reduce, Shape, Tensor, Write, binding, coordinates

# Where streams disagree on the fastest axis
LEAST_SIDE = 16  # elements that must be adjacent for each of them, for a tile to be considered
WHOLE_SIDE, SIDE_MULTIPLE = 64, 8  # a side takes in slower axes until it is this long, and a multiple of this
# Which transfers decide the lanes of a vector
LARGE_PART = 8  # one is large if it moves at least one in so many of the bytes
GOOD_PART = 3  # and at least one in so many of the bytes must move in whole vectors
# When rows are shifted to an aligned start
LEAST_SHIFTED = 32  # elements; shorter rows never are
FREELY_SHIFTED = 256  # from this length on, any gain will do
SHIFTED_GAIN = 4  # in between, the lanes must grow by this factor


@dataclass(frozen=True)
class Transfer:
    """A load or a store."""

    op: Op
    memory: Tensor
    offset: Expr

    @property
    def itemsize(self) -> int:
        return self.memory.dtype.itemsize

    @property
    def is_load(self) -> bool:
        return self.memory is not self.op.out

    @property
    def is_plain_load(self) -> bool:
        """Whether its address depends on no other load."""
        return self.is_load and len(self.op.inputs) == 1

    @property
    def is_plain(self) -> bool:
        return self.is_plain_load or not (self.is_load or isinstance(self.op, Write))

    @property
    def is_masked(self) -> bool:
        return isinstance(self.op, IndexMap) and self.op.mask is not TRUE

    def spans(self, axes: Sequence[int]) -> bool:
        """Whether it has every one of `axes`."""
        return all(self.op.domain[axis] is not ONE for axis in axes)

    def is_along(self, axis: int, step: Expr = ONE) -> bool:
        """Whether neighbours along `axis` are neighbours in memory, or `step` apart."""
        i = coordinates(self.op.domain)[axis]
        return isinstance(i, Var) and coefficient(self.offset, i) is step


def transfers(fusion: Fusion) -> list[Transfer]:
    found = []
    for op in fusion.ops:
        if isinstance(op, IndexMap) and op.source not in fusion.producers:
            found.append(Transfer(op, op.source, op.index[0]))
        elif isinstance(op, Write):
            found.append(Transfer(op, op.out, op.index[0]))
        elif op.out in fusion.output_tensors:
            found.append(Transfer(op, op.out, op.out.offset(coordinates(op.domain))))
    return found


def reductions(fusion: Fusion) -> list[Reduce]:
    """Without those over a small block of a row, which one thread does alone."""
    found = [op for op in fusion.ops if isinstance(op, Reduce) and op.axes]
    reduced = {frozenset(op.axes) for op in found}
    return [op for op in found if not any(axes > set(op.axes) for axes in reduced)]


def block_axes(fusion: Fusion) -> set[int]:
    """The last axes of a row, over which some reduction is nested in that over the row."""
    whole = reductions(fusion)
    return {axis for op in fusion.ops if isinstance(op, Reduce) and op not in whole for axis in op.axes}


def kinds(fusion: Fusion) -> list[tuple[int, ...]]:
    """The distinct sets of reduced axes. Of two, that of the columns comes first, and that of the rows last."""
    return sorted({op.axes for op in reductions(fusion)}, key=max)


def widest_op(fusion: Fusion) -> Op:
    """An op that iterates over the whole space."""
    return max([*reductions(fusion), *fusion.ops], key=lambda op: sum(n is not ONE for n in op.domain))


def full_size_transfers(fusion: Fusion) -> list[Transfer]:
    """The transfers that are as large as the space."""
    shape = widest_op(fusion).domain
    return [t for t in transfers(fusion) if t.op.domain == shape]


def row_start(fusion: Fusion) -> Expr:
    """Where the last axis starts in the stream that most needs alignment: a store, if there is one."""
    rank = len(widest_op(fusion).domain)
    along = [t for t in full_size_transfers(fusion) if t.is_along(rank - 1) and t.is_plain]
    chosen = min(along, key=lambda t: t.is_load, default=None)
    return chosen.offset.substitute(binding(coordinates(chosen.op.domain)[-1:], [ZERO])) if chosen else ZERO


@dataclass(frozen=True)
class Vectors:
    """How some axes are cut into the vectors of threads."""

    width: int
    shifted: bool  # the last axis is cut alone, from an aligned address; otherwise all are merged first
    count: int
    share: float  # of the bytes, what moves in whole vectors
    accesses: int  # for each vector


@dataclass(frozen=True, eq=False)
class Analysis:
    fusion: Fusion  # of a Segment
    sizes: Mapping[Var, int]
    alignments: Mapping[Tensor, int]  # in bytes
    is_finish: bool = False  # of another kernel's partial results; it leaves none of its own
    is_invariant: bool = False  # a row's bits must not depend on the other rows

    @cached_property
    def shape(self) -> Shape:
        return widest_op(self.fusion).domain

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape)))

    @cached_property
    def transfers(self) -> list[Transfer]:
        return transfers(self.fusion)

    @cached_property
    def full_size(self) -> list[Transfer]:
        return full_size_transfers(self.fusion)

    @cached_property
    def fastest(self) -> int | None:
        return next((axis for axis in reversed(self.axes) if self.shape[axis] is not ONE), None)

    @cached_property
    def has_fixed_order(self) -> bool:
        """Whether batch invariance fixes the order of the terms of the segment's reductions.

        Matmuls are left out, since the kernels that take over for more tokens give other bits anyway.
        """
        ops = reductions(self.fusion) if self.is_invariant else []
        return any(op.rounds and not matmul_operands(op, self.fusion.producers) for op in ops)

    @cached_property
    def operand_alignments(self) -> list[int]:
        """For each stride and each start of a matmul's operands, the power of two, up to a vector, that divides it."""
        found = []
        for op in (op for op in self.fusion.ops if isinstance(op, Dot)):
            for t, offset, step in zip(op.operands, op.offsets, op.steps, strict=True):
                factors = (*offset.terms.values(), *step.terms.values(), *op.group.terms.values())
                found += [math.gcd(k * t.dtype.itemsize, VECTOR_BYTES) for k in factors]
        return found

    @cached_property
    def crossing(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Where streams disagree: the axes that are adjacent in memory for some of them, and those for the rest."""
        ours = next((t for t in self.full_size if self.fastest is not None and t.is_along(self.fastest)), None)
        for theirs in self.full_size if ours else ():
            crossed = self._run(theirs, [self.fastest])
            if ours and min(self.count(crossed), self.count(along := self._run(ours, crossed))) >= LEAST_SIDE:
                return crossed, along
        return None

    def _run(self, transfer: Transfer, avoided: Sequence[int | None]) -> tuple[int, ...]:
        """The fastest axes of a transfer, the fastest last, as far as is needed for the side of a tile."""
        run: tuple[int, ...] = ()
        while self.count(run) < WHOLE_SIDE or self.count(run) % SIDE_MULTIPLE:
            step = product(self.shape[axis] for axis in run)
            following = [k for k in self.axes if k not in (*avoided, *run) and transfer.is_along(k, step)]
            if not following:
                break
            run = following[0], *run
        return run

    def adjacent(self, axes: Sequence[int]) -> Sequence[int]:
        """The last of `axes` that follow each other in the space."""
        return [axis for k, axis in enumerate(axes) if axes[-1] - axis == len(axes) - 1 - k]

    def count(self, axes: Sequence[int], shape: Shape | None = None) -> int:
        return math.prod(int((shape or self.shape)[axis].evaluate(self.sizes)) for axis in axes)

    def bytes(self, transfer: Transfer) -> int:
        return self.count(self.axes, transfer.op.domain) * transfer.itemsize

    def full_size_bytes(self, *, loads: bool) -> int:
        """For each element of the space. Several loads of one tensor read the same bytes, or disjoint shares."""
        return sum(t.dtype.itemsize for t in {t.memory for t in self.full_size if t.is_load == loads})

    def width(self, transfer: Transfer, axes: Sequence[int], start: Expr | None = None) -> int:
        """How many elements of a transfer move as one when `axes` are merged, or shifted to align `start`."""
        widest = self.alignments.get(transfer.memory, VECTOR_BYTES) // transfer.itemsize
        return next(
            w
            for w in (16, 8, 4, 2, 1)
            if w == 1 or (w <= widest and _is_vector(transfer.offset, self.shape, tuple(axes), start, w))
        )

    def vectors(self, axes: Sequence[int], *, shifted: bool = False, among: Sequence[Transfer] = ()) -> Vectors:
        """The most lanes with which a good part of the bytes moves in vectors, of at most 32 bytes a thread."""
        real = [axis for axis in axes if self.shape[axis] is not ONE]
        # An atomic moves one element, so that neighbours in memory should belong to neighbouring threads.
        widest = 1 if any(isinstance(op, Write) and op.combiner for op in self.fusion.ops) else VECTOR_BYTES
        moving = [t for t in among or self.transfers if real and t.spans(real[-1:])]
        widths = {t: self.width(t, axes, row_start(self.fusion) if shifted else None) for t in moving}
        total = sum(map(self.bytes, moving))
        large = [t for t in moving if self.bytes(t) * LARGE_PART >= total] or moving
        for vector_width in (16, 8, 4, 2, 1):
            whole = sum(self.bytes(t) for t in moving if widths[t] >= min(vector_width, VECTOR_BYTES // t.itemsize))
            fits = vector_width <= widest and all(vector_width * t.itemsize <= 2 * VECTOR_BYTES for t in large)
            if fits and any(widths[t] >= vector_width for t in large) and whole * GOOD_PART >= total:
                break
        if shifted:
            slack = (row_start(self.fusion) % vector_width).hi
            count = self.count(axes[:-1]) * ceil_div(self.count(axes[-1:]) + slack, vector_width)
        else:
            count = ceil_div(self.count(axes), vector_width)
        accesses = sum(max(vector_width // width, 1) for width in widths.values())
        return Vectors(vector_width, shifted, count, whole / max(total, 1), accesses)

    def best_vectors(self, axes: Sequence[int]) -> Vectors:
        """Shifted where that widens the accesses, or spares each lane its own index of the row."""
        plain = self.vectors(axes)
        width = self.count(axes[-1:])
        if not axes or axes[-1] != self.axes[-1] or width < LEAST_SHIFTED:
            return plain
        shifted = self.vectors(axes, shifted=True)
        straddles = width % plain.width and any(t.spans(axes[-1:]) != t.spans(axes[-2:-1]) for t in self.transfers)
        if width >= FREELY_SHIFTED:
            better = (shifted.width, shifted.share, bool(straddles)) > (plain.width, plain.share, False)
        else:
            better = shifted.width >= SHIFTED_GAIN * plain.width
        return shifted if better else plain


@lru_cache(4096)
def _is_vector(offset: Expr, shape: Shape, axes: tuple[int, ...], start: Expr | None, width: int) -> bool:
    lane = new_axis("lane", width)
    rest = index("vector", product(shape[axis] for axis in axes) + 2) * width + lane
    position = list(coordinates(shape))
    if start is not None:
        position[axes[-1]] = rest - start % width
    else:
        for axis in reversed(axes[1:]):
            rest, position[axis] = rest // shape[axis], rest % shape[axis]
        position[axes[0]] = rest
    offset = offset.substitute(binding(coordinates(shape), position))
    return coefficient(offset, lane) is ONE and divides(width, offset.substitute({lane: ZERO}))
