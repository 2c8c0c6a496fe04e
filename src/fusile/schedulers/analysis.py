"""`Analysis`, from which plans are chosen: a segment's loads, stores and reductions at one set of sizes.

A *transfer* is a load or a store. A *full-size* transfer has every axis of the space, as the input of a layer norm does
and its weight does not. Those decide the traffic to DRAM, and so how a kernel must coalesce and vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fusile.ir.combiners import SUM
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import ADDED_IN_VECTORS
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, ceil_div, coefficient, const, divides, index, new_axis, product
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot
from fusile.ir.mma import matmul_operands, sums_dot_terms
from fusile.ir.ops import IndexMap, Op, Reduce, Shape, Tensor, Write, binding, coordinates
from fusile.lower import windows

# A transpose is tiled only if each of the two layouts has at least this many adjacent elements.
LEAST_SIDE = 16
# A tile's side takes in slower axes until it is this long, and a multiple of this.
WHOLE_SIDE, SIDE_MULTIPLE = 64, 8

LARGE_PART = 8  # A transfer has a say in the vector width if it moves at least 1/8 of the bytes.
GOOD_PART = 3  # At that width, at least 1/3 of the bytes must move in whole vectors.

LEAST_SHIFTED = 32  # Rows of fewer elements are never shifted to an aligned start.
FREELY_SHIFTED = 256  # Rows of this many elements are shifted for any gain.
SHIFTED_GAIN = 4  # Rows in between are shifted only if the vector width grows by this factor.


@dataclass(frozen=True)
class Transfer:
    """A load from global memory or a store to it. `offset` is the address in `memory`, counted in elements."""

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
        """Return whether it is a load whose address depends on no other load."""
        return self.is_load and len(self.op.inputs) == 1

    @property
    def is_plain(self) -> bool:
        """Return whether it is neither a gather nor a scatter."""
        return self.is_plain_load or not (self.is_load or isinstance(self.op, Write))

    @property
    def positions(self) -> list[Tensor]:
        """Return the tensors of indices on which the address of a gather or a scatter depends."""
        lookups = self.op.lookups if isinstance(self.op, IndexMap | Write) else ()
        return [t for var, t in lookups if var in self.offset.vars]

    @property
    def is_atomic(self) -> bool:
        return isinstance(self.op, Write) and self.op.combiner is not None

    @property
    def adds_in_vectors(self) -> bool:
        """Return whether it is a scatter-add of a type for which vector atomics exist."""
        return isinstance(self.op, Write) and self.op.combiner is SUM and self.memory.dtype in ADDED_IN_VECTORS

    @property
    def is_masked(self) -> bool:
        return isinstance(self.op, IndexMap) and self.op.mask is not TRUE

    def spans(self, axes: Sequence[int]) -> bool:
        """Return whether it has every one of `axes`, and is not broadcast along any."""
        return all(self.op.domain[axis] is not ONE for axis in axes)

    def is_along(self, axis: int, step: Expr = ONE) -> bool:
        """Return whether its stride along `axis` is `step`. By default, that asks whether it is contiguous there."""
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
    """Return the reductions, except those over a small block of a row, which one thread does alone."""
    found = [op for op in fusion.ops if isinstance(op, Reduce) and op.axes]
    reduced = {frozenset(op.axes) for op in found}
    return [op for op in found if not any(axes > set(op.axes) for axes in reduced)]


def block_axes(fusion: Fusion) -> set[int]:
    """Return the last axes of a row if a nested reduction covers just them, as when block scales are computed."""
    whole = reductions(fusion)
    return {axis for op in fusion.ops if isinstance(op, Reduce) and op not in whole for axis in op.axes}


def has_matmul(fusion: Fusion) -> bool:
    """Return whether one of a segment's reductions is a skinny matmul."""
    return any(matmul_operands(op, fusion.producers, converted=True) for op in reductions(fusion))


def kinds(fusion: Fusion) -> list[tuple[int, ...]]:
    """Return the distinct sets of reduced axes. If there are two, that of the columns comes before that of the rows."""
    return sorted({op.axes for op in reductions(fusion)}, key=max)


def widest_op(fusion: Fusion) -> Op:
    """Return an op that iterates over the whole space, a reduction if there is one."""
    return max([*reductions(fusion), *fusion.ops], key=lambda op: sum(n is not ONE for n in op.domain))


def full_size_transfers(fusion: Fusion) -> list[Transfer]:
    """Return the loads and stores that are as large as the space."""
    shape = widest_op(fusion).domain
    return [t for t in transfers(fusion) if t.op.domain == shape]


def row_start(fusion: Fusion) -> Expr:
    """Return the offset at which a row starts, in the transfer that most needs alignment: a store, if there is one."""
    rank = len(widest_op(fusion).domain)
    along = [t for t in full_size_transfers(fusion) if t.is_along(rank - 1) and t.is_plain]
    chosen = min(along, key=lambda t: t.is_load, default=None)
    return chosen.offset.substitute(binding(coordinates(chosen.op.domain)[-1:], [ZERO])) if chosen else ZERO


@dataclass(frozen=True)
class Vectors:
    """A division of some axes into vectors, each of which is the adjacent elements that one thread moves together."""

    width: int
    shifted: bool  # Each row is divided alone, from an aligned address. Otherwise the axes are merged first.
    count: int
    share: float  # This share of the bytes moves in whole vectors.
    accesses: int  # Each vector takes this many load and store instructions.
    stray_bytes: int = 0  # Of each element, these bytes are loaded one by one, from operands that differ between rows.


@dataclass(frozen=True, eq=False)
class Analysis:
    """A segment's fusion, with the sizes and the pointer alignments of a call. Axes are numbered slowest first."""

    fusion: Fusion
    sizes: Mapping[Var, int]
    alignments: Mapping[Tensor, int]  # These are in bytes.
    is_finish: bool = False  # The kernel finishes another's partial results, so it may leave none of its own.
    is_invariant: bool = False  # A row's bits must not depend on the other rows.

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
        """Return whether batch invariance fixes the order of the terms of the segment's reductions.

        Matmuls are left out, since the kernels that take over for more tokens give other bits anyway.
        """
        ops = reductions(self.fusion) if self.is_invariant else []
        return any(op.rounds and not matmul_operands(op, self.fusion.producers) for op in ops)

    @cached_property
    def operand_alignments(self) -> list[int]:
        """Return the alignment in bytes, up to that of a vector, of each stride and each start of a GEMM's operands.

        A stencil kernel may take vectors along any axis, so there the strides of all transfers count.
        """
        found = []
        if any(sums_dot_terms(op, self.fusion.producers) for op in self.fusion.ops):
            found = [math.gcd(k * t.itemsize, VECTOR_BYTES) for t in self.transfers for k in t.offset.terms.values()]
        for op in (op for op in self.fusion.ops if isinstance(op, Dot)):
            for t, offset, step in zip(op.operands, op.offsets, op.steps, strict=True):
                factors = (*offset.terms.values(), *step.terms.values(), *op.group.terms.values())
                found += [math.gcd(k * t.dtype.itemsize, VECTOR_BYTES) for k in factors]
        return found

    @cached_property
    def crossing(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Detect a transpose, in which the full-size transfers disagree on the fastest axis.

        Return the axes that are contiguous for the transposed transfers, and those that are contiguous for the rest.
        For `x + y.T` over the axes (0, 1), that is ((0,), (1,)).
        """
        if self.fastest is None:
            return None
        ours = next((t for t in self.full_size if t.is_along(self.fastest)), None)
        if ours is None:
            return None
        for theirs in self.full_size:
            crossed = self._run(theirs, [self.fastest])
            along = self._run(ours, crossed)
            if min(self.count(crossed), self.count(along)) >= LEAST_SIDE:
                return crossed, along
        return None

    def _run(self, transfer: Transfer, avoided: Sequence[int | None]) -> tuple[int, ...]:
        """Return enough contiguous axes of a transfer to make the side of a tile, with the fastest last."""
        run: tuple[int, ...] = ()
        while self.count(run) < WHOLE_SIDE or self.count(run) % SIDE_MULTIPLE:
            step = product(self.shape[axis] for axis in run)
            following = [k for k in self.axes if k not in (*avoided, *run) and transfer.is_along(k, step)]
            if not following:
                break
            run = following[0], *run
        return run

    def adjacent(self, axes: Sequence[int]) -> Sequence[int]:
        """Return the longest tail of `axes` whose axes are neighbours in the space. For (0, 2, 3), it is (2, 3)."""
        return [axis for k, axis in enumerate(axes) if axes[-1] - axis == len(axes) - 1 - k]

    def count(self, axes: Sequence[int], shape: Shape | None = None) -> int:
        """Count the elements along `axes`."""
        return math.prod(int((shape or self.shape)[axis].evaluate(self.sizes)) for axis in axes)

    def bytes(self, transfer: Transfer) -> int:
        return self.count(self.axes, transfer.op.domain) * transfer.itemsize

    def full_size_bytes(self, *, loads: bool) -> int:
        """Return the bytes that the full-size loads, or the stores, move for each element of the space.

        A tensor counts once, since several loads of it read either the same bytes or disjoint parts.
        """
        return sum(t.dtype.itemsize for t in {t.memory for t in self.full_size if t.is_load == loads})

    def width(self, transfer: Transfer, axes: Sequence[int], start: Expr | None = None) -> int:
        """Return the widest vector in which a transfer can provably move, once `axes` are merged.

        If `start` is given, each row is instead shifted so that this offset is aligned.
        """
        real = [axis for axis in axes if self.shape[axis] is not ONE]
        if any(t.shape[axis] is not ONE for t in transfer.positions for axis in real[-1:]):
            return 1  # Each element has a position of its own, as in `x.gather(0, positions)`.
        widest = self.alignments.get(transfer.memory, VECTOR_BYTES) // transfer.itemsize
        for width in (16, 8, 4, 2):
            if width <= widest and _is_vector(transfer.offset, self.shape, tuple(axes), start, width):
                return width
        return 1

    def vectors(
        self, axes: Sequence[int], *, shifted: bool = False, among: Sequence[Transfer] = (), wide_atomics: bool = False
    ) -> Vectors:
        """Divide `axes` into the widest vectors in which a good part of the bytes can move.

        A large transfer may move at most 32 bytes for each thread, which is two accesses. Only the transfers `among`
        are considered, if any are given. `wide_atomics` says that the GPU has vector atomics.
        """
        real = [axis for axis in axes if self.shape[axis] is not ONE]
        moving = [t for t in among or self.transfers if real and t.spans(real[-1:])]
        widths = {t: self.width(t, axes, row_start(self.fusion) if shifted else None) for t in moving}
        # Atomics coalesce only if neighbouring threads take neighbouring addresses. So a thread's vector must be no
        # wider than what one atomic instruction adds.
        atomics = [t for t in self.transfers if t.is_atomic]
        limits = [widths.get(t, 1) if wide_atomics and t.adds_in_vectors else 1 for t in atomics]
        total = sum(map(self.bytes, moving))
        large = [t for t in moving if self.bytes(t) * LARGE_PART >= total] or moving
        # The same holds for stores, which the L1 cache does not merge. If a thread stored a vector of 8 one element at
        # a time, each sector would go to the L2 cache 8 times.
        stores = (t for t in large if not t.is_load and (t.positions or t.is_along(real[-1])))
        limits += [widths[t] for t in stores if widths[t] * t.itemsize < VECTOR_BYTES]
        widest = min(limits, default=VECTOR_BYTES)
        for vector_width in (16, 8, 4, 2, 1):
            if vector_width > widest or any(vector_width * t.itemsize > 2 * VECTOR_BYTES for t in large):
                continue
            narrow = [t for t in moving if widths[t] < min(vector_width, VECTOR_BYTES // t.itemsize)]
            windowed = {} if shifted else self._windowed([t for t in narrow if widths[t] == 1], axes, vector_width)
            whole = sum(self.bytes(t) for t in moving if t not in narrow or t in windowed)
            filled = [t for t in windowed if vector_width * t.itemsize <= VECTOR_BYTES]
            if any(widths[t] >= vector_width or t in filled for t in large) and whole * GOOD_PART >= total:
                break
        if shifted:
            slack = (row_start(self.fusion) % vector_width).hi
            count = self.count(axes[:-1]) * ceil_div(self.count(axes[-1:]) + slack, vector_width)
        else:
            count = ceil_div(self.count(axes), vector_width)
        accesses = math.ceil(sum(windowed.get(t, max(vector_width // width, 1)) for t, width in widths.items()))
        rows = [axis for axis in self.axes if axis not in axes]
        strays = [t for t in narrow if t.is_plain_load and widths[t] == 1 and t not in windowed]
        stray_bytes = sum(t.itemsize for t in strays if any(t.spans([axis]) for axis in rows))
        return Vectors(vector_width, shifted, count, whole / max(total, 1), accesses, stray_bytes)

    def _windowed(self, scattered: Sequence[Transfer], axes: Sequence[int], width: int) -> dict[Transfer, float]:
        """Return the loads among `scattered` that lowering will serve from windows, each with its share of those."""
        found: dict[Transfer, float] = {}
        if not divides(width, product(self.shape[axis] for axis in axes)):
            return found  # Each element would have a predicate of its own.
        for memory in dict.fromkeys(t.memory for t in scattered if t.memory not in self.fusion.overwritten):
            loads = [t for t in scattered if t.memory is memory and t.is_plain_load]
            if not 0 < len(loads) * width <= windows.MOST_ELEMENTS:
                continue
            offsets = [offset for t in loads for offset in _lanes(t.offset, self.shape, tuple(axes), width)]
            widest = self.alignments.get(memory, VECTOR_BYTES) // memory.dtype.itemsize
            count = len(set(windows.cover(offsets, widest).values()))
            if windows.is_worthwhile(count, len(offsets)):
                found.update(dict.fromkeys(loads, count / len(loads)))
        return found

    def best_vectors(self, axes: Sequence[int], *, wide_atomics: bool = False) -> Vectors:
        """Choose between plain vectors and shifted rows.

        Shifting pays where it widens the accesses. It also pays where plain vectors would straddle rows, since each
        element would then need its own index into a broadcast operand.
        """
        plain = self.vectors(axes, wide_atomics=wide_atomics)
        width = self.count(axes[-1:])
        if not axes or axes[-1] != self.axes[-1] or width < LEAST_SHIFTED:
            return plain
        shifted = self.vectors(axes, shifted=True, wide_atomics=wide_atomics)
        straddles = width % plain.width and any(t.spans(axes[-1:]) != t.spans(axes[-2:-1]) for t in self.transfers)
        if width >= FREELY_SHIFTED:
            better = (shifted.width, shifted.share, bool(straddles)) > (plain.width, plain.share, False)
        else:
            better = shifted.width >= SHIFTED_GAIN * plain.width
        return shifted if better else plain


@lru_cache(4096)
def _is_vector(offset: Expr, shape: Shape, axes: tuple[int, ...], start: Expr | None, width: int) -> bool:
    """Prove that each vector of `width` elements is contiguous and aligned at `offset`."""
    lane = new_axis("lane", width)
    offset = _in_vector(offset, shape, axes, start, lane)
    return coefficient(offset, lane) is ONE and divides(width, offset.substitute({lane: ZERO}))


@lru_cache(4096)
def _lanes(offset: Expr, shape: Shape, axes: tuple[int, ...], width: int) -> tuple[Expr, ...]:
    """Return the offset of each element of a vector."""
    lane = new_axis("lane", width)
    offset = _in_vector(offset, shape, axes, None, lane)
    return tuple(offset.substitute({lane: const(k)}) for k in range(width))


def _in_vector(offset: Expr, shape: Shape, axes: tuple[int, ...], start: Expr | None, lane: Var) -> Expr:
    """Rewrite an offset for the element `lane` of any vector along the merged `axes`."""
    width = lane.hi + 1
    rest = index("vector", product(shape[axis] for axis in axes) + 2) * width + lane
    position = list(coordinates(shape))
    if start is not None:
        position[axes[-1]] = rest - start % width
    else:
        for axis in reversed(axes[1:]):
            rest, position[axis] = rest // shape[axis], rest % shape[axis]
        position[axes[0]] = rest
    return offset.substitute(binding(coordinates(shape), position))
