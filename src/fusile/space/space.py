"""Iteration spaces, which are anchors placed on common axes, and `unite`, which fuses two spaces into one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Quotient,
    Remainder,
    Var,
    coefficient,
    divides,
    extent,
    new_axis,
    steps_along,
)
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Reduce, Scan, Sort, Tensor, Write, binding, coordinates
from fusile.space.body import Body

LEAST_RUN = 32  # A scatter decides the fastest axes only if they have an element for each thread of a warp.
SHORT_RUN = 7  # Where two layouts alternate in runs shorter than this, the layout of the store is followed.

Access = tuple[Tensor, Expr]  # This is a tensor and an offset in it.


@dataclass(frozen=True, eq=False)
class Member:
    """An anchor in a space. `position` gives each of the anchor's own coordinates in terms of the space's axes."""

    body: Body
    position: tuple[Expr, ...]
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]

    @cached_property
    def axes(self) -> frozenset[Var]:
        return _indices(self.position)

    @cached_property
    def reduced(self) -> frozenset[Var]:
        """Return the axes that a reduction or a sort consumes."""
        op = self.body.anchor
        return _indices(self.position[k] for k in op.axes) if isinstance(op, Reduce | Sort) else frozenset()

    @cached_property
    def ranked(self) -> frozenset[Var]:
        """Return the axes along which a sort lists its results."""
        op = self.body.anchor
        return _indices([self.position[op.result_axis]]) if isinstance(op, Sort) else frozenset()

    @cached_property
    def combined(self) -> tuple[Var, ...]:
        """Return the axes of a reduction or a scan, in the order in which the program has them."""
        op = self.body.anchor
        at = [self.position[k] for k in op.axes] if isinstance(op, Reduce | Scan) else []
        return tuple(axis for i in at for axis in _slowest_first(i))

    @cached_property
    def scanned(self) -> tuple[Var, ...]:
        return self.combined if isinstance(self.body.anchor, Scan) else ()

    @property
    def rounds(self) -> bool:
        """Return whether it is a reduction, other than a matmul, whose bits depend on the order of its elements."""
        return isinstance(self.body.anchor, Reduce) and self.body.anchor.rounds and not self.body.matmul_operands

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.body.anchor, Matmul)

    @property
    def scatters(self) -> bool:
        return isinstance(self.body.anchor, Write) and self.body.anchor.scatters

    @property
    def lays_out(self) -> bool:
        return isinstance(self.body.anchor, Write) and self.body.anchor.is_layout

    def scatters_along(self, hints: Mapping[Var, int]) -> tuple[Var, ...]:
        """If this is a scatter, return the axes along which a warp's addresses lie close together, the fastest last.

        For `y[rows] += x` that is the axis of the columns, as long as they are adjacent in `y`. For `y[:, columns] = 0`
        it is the axis of `columns`, since all those addresses lie within one row.
        """
        if not self.scatters or self.lays_out:
            return ()
        offset, at = self.writes[0][1], binding(coordinates(self.body.anchor.domain), self.position)
        indexing = {
            var: _indices(at.get(i, ZERO) for i in self.body.coordinates_of(var))
            for var in self.body.lookups
            if var in offset.vars
        }
        varied = frozenset().union(*indexing.values())
        steps = {coefficient(offset, axis): axis for axis in sorted(self.axes - varied, key=str)}
        if len(varied) == 1 and any(coefficient(offset, var) is ONE for var in indexing):
            (steps[ONE],) = varied
        run: tuple[Var, ...] = ()
        length = ONE
        while length.evaluate(hints) < LEAST_RUN:
            if (axis := steps.pop(length, None)) is None:
                return ()
            run, length = (axis, *run), length * extent(axis)
        return run

    def moved(self, mapping: Mapping[Var, Expr]) -> Member:
        """Return the member with its axes replaced according to `mapping`."""
        reads, writes = (tuple((t, e.substitute(mapping)) for t, e in side) for side in (self.reads, self.writes))
        return Member(self.body, tuple(i.substitute(mapping) for i in self.position), reads, writes)


def _slowest_first(position: Expr) -> list[Var]:
    """Return the axes that a coordinate is made of, in order of falling stride."""
    sizes = {size: max(size.lo, 2) for size in position.sizes}
    axes = list(_indices([position]))
    steps = steps_along(position, axes, sizes)
    return [axes[k] for k in sorted(steps, key=steps.__getitem__, reverse=True)]


def _indices(expressions: Iterable[Expr]) -> frozenset[Var]:
    return frozenset(v for e in expressions for v in e.vars - e.sizes)


@dataclass(frozen=True, eq=False)
class Space:
    """A candidate kernel: some anchors, and the axes that its threads would iterate over."""

    axes: tuple[Var, ...]
    members: tuple[Member, ...]

    @staticmethod
    def of(body: Body) -> Space:
        """Return the space of one anchor, with its axes split wherever it reads through a reshape."""
        op = body.anchor
        at = coordinates(op.domain)
        reads = tuple(dict.fromkeys((read.tensor, read.offset) for read in body.reads))
        member = Member(body, at, reads, tuple(zip(op.outputs, body.offsets, strict=True)))
        space = Space(tuple(i for i in at if isinstance(i, Var)), (member,)).renamed("a")
        while cut := next(space._cuts(), None):
            space = space.split(*cut, "x").renamed("a")
        return space

    def _cuts(self) -> Iterator[tuple[Var, Expr]]:
        """Yield each axis and inner extent where a split would turn a reshape's quotient or remainder into a stride.

        An axis `a` of 512 that reads `x[a // 64 * 128 + a % 64]` is split into (8, 64), and then reads `x[a0 * 128 +
        a1]`.
        """
        for _, offset in self.accesses:
            for atom in offset.atoms():
                if isinstance(atom, Quotient | Remainder):
                    x, divisor = atom.operands
                    for axis in self.axes:
                        step = coefficient(x, axis)
                        if step is not None and step.lo > 0 and divides(step, divisor):
                            inner = divisor // step
                            if inner is not ONE and inner is not extent(axis) and divides(inner, extent(axis)):
                                yield axis, inner

    @cached_property
    def writes(self) -> dict[Tensor, Expr]:
        return {t: offset for member in self.members for t, offset in member.writes}

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(dict.fromkeys(a for member in self.members for a in (*member.writes, *member.reads)))

    @cached_property
    def stores(self) -> tuple[Access, ...]:
        """Return where the anchors' results go. A tensor appears several times if the space computes it in pieces."""
        return tuple(dict.fromkeys(access for member in self.members for access in member.writes))

    @cached_property
    def matmuls(self) -> tuple[Matmul, ...]:
        return tuple(dict.fromkeys(m.body.anchor for m in self.members if isinstance(m.body.anchor, Matmul)))

    @property
    def is_consistent(self) -> bool:
        """Return whether each result is read only at the position that computes it, and so by the same thread."""
        stores = set(self.stores)
        return all(access in stores for access in self.accesses if access[0] in self.writes)

    def moved(self, axes: Sequence[Var], mapping: Mapping[Var, Expr]) -> Space:
        """Return the space on new `axes`, where `mapping` gives the old axes in terms of them."""
        if all(old is new for old, new in mapping.items()):
            return Space(tuple(axes), self.members)
        return Space(tuple(axes), tuple(member.moved(mapping) for member in self.members))

    def renamed(self, prefix: str) -> Space:
        axes = [new_axis(f"{prefix}{k}", extent(axis)) for k, axis in enumerate(self.axes)]
        return self.moved(axes, binding(self.axes, axes))

    def split(self, axis: Var, inner: Expr, tag: str) -> Space:
        parts = new_axis(f"{axis}{tag}o", extent(axis) // inner), new_axis(f"{axis}{tag}i", inner)
        axes = [part for old in self.axes for part in (parts if old is axis else [old])]
        return self.moved(axes, {axis: parts[0] * inner + parts[1]})

    def bytes(self, access: Access, hints: Mapping[Var, int]) -> int:
        """Estimate the bytes that an access moves, counting each element once."""
        t, offset = access
        return t.dtype.itemsize * math.prod(int(extent(a).evaluate(hints)) for a in self.axes if a in offset.vars)

    def in_memory_order(self, hints: Mapping[Var, int]) -> Space:
        """Order the axes from slowest to fastest, as the accesses with the most bytes have them, for coalescing."""
        votes: dict[tuple[Var, ...], int] = {}
        for access in self.accesses:
            steps = steps_along(access[1], self.axes, hints)
            if len(steps) < len(access[1].vars.intersection(self.axes)):
                continue  # As in upsampling, the first step along some axis goes nowhere, so the order is unknown.
            order = tuple(self.axes[k] for k in sorted(steps, key=steps.__getitem__, reverse=True))
            votes[order] = votes.get(order, 0) + self.bytes(access, hints)
        best = max(votes, key=votes.__getitem__)
        best = self._order_of_interleaved_store(best, hints) or best
        # Another access may have an even faster axis that the winner lacks, such as the two FP4 codes of a byte.
        for order in votes:
            if best and best[-1] in order:
                best += tuple(axis for axis in order[order.index(best[-1]) :] if axis not in best)
        # An axis that the winner lacks may lie inside one that it has. In `g[:, None] * w[..., None]`, that keeps the
        # uses of a row of `g` together, so that they find it in the cache.
        for outer, inner in (pair for order in votes for pair in itertools.pairwise(order)):
            if outer in best and inner not in best:
                best = (*best[: best.index(outer) + 1], inner, *best[best.index(outer) + 1 :])
        # In `(x[a] * x[b]).sum(-1)` the indices win the vote, since the offset of a gather shows only one row of it.
        best += tuple(axis for axis in self._gathered_runs()[:1] if axis not in best)
        # An uncoalesced scatter costs more than any load that disagrees with it. Beside a reduction, it is small.
        scatters = () if any(member.reduced for member in self.members) else self.members
        run = next(filter(None, (member.scatters_along(hints) for member in scatters)), ())
        best = (*(axis for axis in best if axis not in run), *run)
        return Space((*(axis for axis in self.axes if axis not in best), *best), self.members)

    def _order_of_interleaved_store(self, voted: tuple[Var, ...], hints: Mapping[Var, int]) -> tuple[Var, ...]:
        """Return the order of an elementwise space's one store, if the `voted` order would interleave its elements.

        The gradient of a stride of 2 reads whole rows, and stores them two elements apart. No tile helps with runs so
        short. The L1 cache absorbs such strides in loads, but in stores it does not, so the store decides.
        """
        (member, *others) = self.members
        if others or member.combined or member.reduced or member.is_matmul or member.scatters or not voted:
            return ()
        steps = steps_along(member.writes[0][1], self.axes, hints)
        step = steps.get(self.axes.index(voted[-1]), 1)
        if step == 1 or len(steps) < len(self.axes) or min(step, extent(voted[-1]).evaluate(hints)) >= SHORT_RUN:
            return ()
        return tuple(self.axes[k] for k in sorted(steps, key=steps.__getitem__, reverse=True))

    def _gathered_runs(self) -> list[Var]:
        """Return the axes along which a gather reads adjacent elements."""
        gathers = (offset for _, offset in self.accesses if not _indices([offset]).issubset(self.axes))
        return [axis for offset in gathers for axis in self.axes if coefficient(offset, axis) is ONE]

    def in_program_order(self) -> Space:
        """Put the reduced axes back in the program's order, so that no layout changes the rounding
        (batch invariance).
        """
        wanted = next((member.combined for member in self.members if member.rounds), ())
        given = iter(wanted)
        return Space(tuple(next(given) if axis in wanted else axis for axis in self.axes), self.members)


def unite(first: Space, second: Space, hints: Mapping[Var, int]) -> Space | None:
    """Fuse two spaces, or return None if a value would have to pass from one thread to another.

    Say the first space writes `y[a0 * 64 + a1]` over (64, 64). If the second reads `y[b0 + b1 * 64]`, which is `y.T`,
    then `join` pairs a0 with b1 and a1 with b0. The read and the write become the same expression, so `y` can stay in a
    register. If the second computes `y + y.T`, no pairing makes both of its reads equal to the write, and the spaces
    stay apart.
    """
    both = join(first, second, hints)
    return both.renamed("a") if both and both.is_consistent else None


def join(first: Space, second: Space, hints: Mapping[Var, int]) -> Space | None:
    """Put the members of two spaces on common axes, by pairing the axes that step alike through a shared tensor.

    Say the first space writes `y[a0 * 512 + a1]` over (1024, 512), and the second, which normalizes heads of 64, reads
    `y[b0 * 512 + b1 * 64 + b2]` over (1024, 8, 64). Both a1 and b2 have the step 1, and a1 is longer, so it is split
    into (8, 64) and its inner part becomes b2. Its outer part now has the step 64, and pairs with b1. Last, a0 pairs
    with b0. The result has the three axes (1024, 8, 64), on which both offsets are the same expression.

    There is no result if each space is left with an axis that the other lacks.
    """
    a, b = first, second.renamed("b")
    shared = {t for t, _ in a.accesses} & {t for t, _ in b.accesses}

    def urgency(access: Access) -> tuple[bool, int]:
        return access[0] in first.writes or access[0] in second.writes, first.bytes(access, hints)

    # Axes that step alike through a shared tensor are the same axis. What is left pairs up from the inside out.
    for t in dict.fromkeys(t for t, _ in sorted(a.accesses, key=urgency, reverse=True) if t in shared):
        while pair := _step_alike(a, b, t):
            a, b = _joined(a, b, *pair)
    while pair := _nested_pair(a, b):
        a, b = _joined(a, b, *pair)
    if _free(a, b) and _free(b, a):
        return None
    return Space(b.axes if _free(b, a) else a.axes, a.members + b.members)


def _free(space: Space, other: Space) -> list[Var]:
    """Return the axes of `space` that are not yet paired with one of `other`, the fastest first."""
    return [axis for axis in reversed(space.axes) if axis not in other.axes]


def _nested(x: Var, y: Var) -> bool:
    """Return whether the two axes are equally long, or the longer can be split to match the shorter."""
    return divides(extent(x), extent(y)) or divides(extent(y), extent(x))


def _nested_pair(a: Space, b: Space) -> tuple[Var, Var] | None:
    """Find the innermost unpaired axes of the two spaces whose extents let them be paired."""
    return next(((x, y) for x in _free(a, b) for y in _free(b, a) if _nested(x, y)), None)


def _step_alike(a: Space, b: Space, t: Tensor) -> tuple[Var, Var] | None:
    """Find an unpaired axis of each space such that both have the same stride in the shared tensor `t`."""

    def steps(space: Space, other: Space) -> list[tuple[Var, Expr | None]]:
        offset = max((e for u, e in space.accesses if u is t), key=lambda e: (len(e.vars), -len(e.terms)))
        return [(axis, coefficient(offset, axis)) for axis in _free(space, other)]

    theirs = steps(b, a)
    for x, step in steps(a, b):
        alike = [y for y, other in theirs if other is step and _nested(x, y)]
        if alike and step not in (None, ZERO):
            # In a masked read of a `cat`, two axes may have one step. The one of equal length is the likelier match.
            return x, next((y for y in alike if extent(y) is extent(x)), alike[0])
    return None


def _joined(a: Space, b: Space, x: Var, y: Var) -> tuple[Space, Space]:
    """Make `x` of `a` and `y` of `b` one axis, after splitting the longer one."""
    if extent(x) is not extent(y):
        if divides(extent(y), extent(x)):
            a, x = a.split(x, extent(y), ""), new_axis(f"{x}i", extent(y))
        else:
            b, y = b.split(y, extent(x), ""), new_axis(f"{y}i", extent(x))
    return a, b.moved([x if axis is y else axis for axis in b.axes], {y: x})
