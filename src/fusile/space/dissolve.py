"""Turns a space into a `Segment`, in which all views have dissolved into the offsets of loads and stores.

The segment's fusion has flat inputs, and every tensor in it has the axes of the space. Only broadcasts and reductions
then relate its tensors, so the schedulers never meet a reshape, a permute or a slice.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

import torch

from fusile.ir.builder import Builder
from fusile.ir.combiners import PAIRWISE
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Quotient, Remainder, Var, coefficient, extent, new_axis, symbol
from fusile.ir.functions import WHERE
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot, NarrowMatmul
from fusile.ir.ops import (
    Constant,
    IndexMap,
    Iota,
    Lookup,
    Operand,
    Reduce,
    Scan,
    Shape,
    Sort,
    Tensor,
    Write,
    binding,
    coordinates,
    leaves,
)
from fusile.ir.segments import SPAN, Segment
from fusile.space.body import Accumulator, Compute, Integer, Read, Term
from fusile.space.space import Access, Member, Space

FEW_PIECES = 8  # A mask is checked position by position only if it tells apart at most this many.

_LENGTH = symbol("length")


def dissolve(space: Space, stored: Collection[Tensor], any_length: bool = False) -> Segment:
    """Build the segment of a space. `stored` has the tensors that must reach memory.

    With `any_length`, the extent of a space with one axis becomes an argument, so that one kernel serves all lengths.
    """
    space, arguments = _coalesced(space).renamed("i"), {}
    if any_length and len(space.axes) == 1:
        axis, arguments = new_axis("i0", _LENGTH), {_LENGTH: extent(space.axes[0])}
        space = space.moved([axis], {space.axes[0]: axis})
    rebuilder = _Rebuilder(space, stored)
    for member in space.members:
        rebuilder.add(member)
    outputs, stores = ([pair[k] for pair in rebuilder.outputs] for k in (0, 1))
    fusion = Fusion(tuple(rebuilder.inputs.values()), tuple(rebuilder.builder.ops), tuple(stores)).pruned()
    fusion, sizes = with_size_arguments(fusion)
    origins = dict.fromkeys(origin for member in space.members for origin in member.body.origins)
    given = tuple(arguments.get(size, size) for size in sizes)
    in_place = frozenset(rebuilder.in_place)
    return Segment(
        fusion,
        tuple(rebuilder.inputs),
        tuple(outputs),
        given,
        tuple(origins),
        in_place,
        pieces=rebuilder.pieces,
        matmuls=space.matmuls,
    )


def with_size_arguments(fusion: Fusion) -> tuple[Fusion, tuple[Var, ...]]:
    """Make inputs of the size symbols that a segment's fusion uses, and return those symbols too.

    Inside, they are renamed n0, n1, ... in order of appearance, so that equal segments come out identical.
    """
    sizes: dict[Var, None] = {}
    for leaf in leaves([getattr(op, name) for op in fusion.ops for name in op.__dataclass_fields__]):
        for e in (*leaf.shape, *leaf.strides) if isinstance(leaf, Tensor) else [leaf]:
            if isinstance(e, Expr) and e.sizes:
                sizes.update(dict.fromkeys(sorted(e.sizes - {SPAN}, key=str)))
    if sizes:
        names: dict[Var, Expr] = {size: symbol(f"n{k}", size.lo) for k, size in enumerate(sizes)}
        fusion = replace(fusion, inputs=(*fusion.inputs, *sizes)).with_sizes(names)
    return fusion, tuple(sizes)


def _expressions(member: Member) -> list[Expr]:
    """Return every index expression of a member, in terms of the space's axes."""
    mapping = binding(coordinates(member.body.anchor.domain), member.position)
    integers = (e.substitute(mapping) for e in member.body.integers)
    return [*(e for _, e in member.reads + member.writes), *integers, *(member.position if member.scanned else ())]


def _divisions(e: Expr) -> int:
    """Count the divisions that a kernel would have to do to compute `e`."""
    return len({atom for atom in e.atoms() if isinstance(atom, Quotient | Remainder) and not atom.is_size})


def _coalesced(space: Space) -> Space:
    """Merge neighbouring axes wherever that adds no division to any index.

    Adding two contiguous [8, 128, 512] tensors needs one axis. Adding a bias of [512] needs two: [1024, 512].
    """
    for k in reversed(range(len(space.axes) - 1)):
        outer, inner = space.axes[k : k + 2]
        roles = [axes for m in space.members for axes in (m.axes, m.reduced, m.scanned, m.ranked)]
        if any((outer in axes) != (inner in axes) for axes in roles):
            continue
        merged = new_axis(f"m{k}", extent(outer) * extent(inner))
        mapping = {outer: merged // extent(inner), inner: merged % extent(inner)}
        expressions = {e for member in space.members for e in _expressions(member)}
        pairs = [(outer, inner) in itertools.pairwise(m.scanned) for m in space.members if outer in m.scanned]
        if all(pairs) and all(_divisions(e.substitute(mapping)) <= _divisions(e) for e in expressions):
            space = space.moved((*space.axes[:k], merged, *space.axes[k + 2 :]), mapping)
    return space


def _only_chooses(mask: Expr, offset: Expr) -> bool:
    """Return whether a load may drop its mask, because the mask only picks among a few positions that share one offset.

    In a `stack`, each input is read at an offset that ignores the stacked axis. If the mask holds at any position along
    that axis, then the offset is in range at all of them.
    """
    axes = sorted(mask.vars, key=str)
    if not axes or mask.sizes or not mask.vars.isdisjoint(offset.vars):
        return False
    if math.prod(axis.hi + 1 for axis in axes) > FEW_PIECES:
        return False
    positions = itertools.product(*(range(axis.hi + 1) for axis in axes))
    return any(mask.evaluate(dict(zip(axes, at, strict=True))) for at in positions)


def _as_flat(t: Tensor, name: str) -> Tensor:
    return Tensor(name, (SPAN,), t.dtype, (ONE,), t.device)


class _Rebuilder:
    """Emits the ops of a space's members, one member after another. Equal loads and computations are emitted once."""

    def __init__(self, space: Space, stored: Collection[Tensor]) -> None:
        self.space, self.stored = space, stored
        self.extents = tuple(map(extent, space.axes))
        self.builder = Builder(next(iter(space.writes)).device)
        self.inputs: dict[Tensor, Tensor] = {}
        # Each tensor that is stored comes with its output of the segment. A scatter in pieces has one for each piece.
        self.outputs: list[tuple[Tensor, Tensor]] = []
        self.in_place: list[Tensor] = []
        self.pieces: dict[Tensor, tuple[Tensor, Expr]] = {}
        self.values: dict[Tensor, dict[Expr, Operand]] = {}  # Each anchor has one value for each piece, by its offset.
        self.partial: dict[Access, list[Operand]] = {}  # These are the pieces so far of a reduction's operand.
        self.made: dict[Hashable, Tensor] = {}
        self.lookups: dict[Var, Tensor] = {}

    def add(self, member: Member) -> None:
        """Emit one anchor: its loads and arithmetic, its reduction or scan, and its store if it needs one."""
        body, op = member.body, member.body.anchor
        mapping = binding(coordinates(op.domain), member.position)
        terms: dict[Term, Operand] = {}

        def placed(e: Expr) -> Expr:
            """Rewrite an expression of the body in terms of the space's axes."""
            for var in sorted(e.vars & body.lookups.keys() - mapping.keys(), key=str):
                mapping[var] = self._lookup(rebuilt(body.lookups[var]), extent(var))
            return e.substitute(mapping)

        def rebuilt(term: Term) -> Operand:
            """Emit the ops of a term, and return its value."""
            if term not in terms:
                match term:
                    case Constant():
                        terms[term] = term
                    case Read() if term.tensor in self.values:
                        pieces = self.values[term.tensor]
                        terms[term] = pieces[placed(term.offset)] if len(pieces) > 1 else next(iter(pieces.values()))
                    case Accumulator():
                        terms[term] = self._dot(term, placed, self._shape(member.axes))
                    case Compute(operands=(Integer(value=mask), value, otherwise)) if term.function is WHERE and (
                        mask.vars and placed(mask) in (TRUE, FALSE)
                    ):
                        terms[term] = rebuilt(value if placed(mask) is TRUE else otherwise)
                    case Read():
                        terms[term] = self._load(term.tensor, placed(term.offset), placed(term.mask))
                    case Integer():
                        terms[term] = self._integer(replace(term, value=placed(term.value)))
                    case Compute():
                        terms[term] = self._compute(term, tuple(map(rebuilt, term.operands)))
            return terms[term]

        results = list(map(rebuilt, body.results))
        if isinstance(op, Reduce):
            pieces = self.partial.setdefault(member.writes[0], [])
            pieces.append(results[0])
            if len(pieces) < sum(other.writes == member.writes for other in self.space.members):
                return
            for piece in pieces[:-1]:
                results = [self.builder.apply(PAIRWISE[op.combiner], piece, results[0], shape=self._shape(member.axes))]
            axes = [k for k, axis in enumerate(self.space.axes) if axis in member.reduced]
            outputs = self.builder.reduce(op.combiner, results, axes, self._shape(member.axes))
            results = [self.builder.unsqueeze(t, axes) for t in outputs]
        elif isinstance(op, Sort):
            axes = [k for k, axis in enumerate(self.space.axes) if axis in member.reduced]
            (result_axis,) = map(self.space.axes.index, member.ranked)
            results = list(self.builder.sort(results, axes, result_axis, self.extents))
        elif isinstance(op, Scan):
            axes = list(map(self.space.axes.index, member.scanned))
            results = list(self.builder.scan(op.combiner, results, axes, self._shape(member.axes), op.reverse))
        for (t, offset), result in zip(member.writes, results, strict=True):
            self.values.setdefault(t, {})[offset] = result
        if not isinstance(op, Write):
            for t, offset in member.writes:
                if t in self.stored:
                    self._store(self._piece(t, offset), self.values[t][offset], offset)
        elif body.target and op.scatters:
            self._scatter(op, body.target, results[0], placed(body.offsets[0]), self._shape(member.axes))
        else:
            self._store(op.target, results[0], member.writes[0][1], body.target)

    def _piece(self, t: Tensor, offset: Expr) -> Tensor:
        """Return `t`, or if the space computes it in pieces, a view of the piece at `offset`."""
        if sum(stored is t for stored, _ in self.space.stores) == 1:
            return t
        axes = [axis for axis in self.space.axes if axis in offset.vars]
        strides = tuple(step for axis in axes if (step := coefficient(offset, axis)) is not None)
        piece = replace(t, name=f"{t}_piece{len(self.pieces)}", shape=tuple(map(extent, axes)), strides=strides)
        self.pieces[piece] = t, offset.substitute(dict.fromkeys(axes, ZERO))
        self.in_place.append(piece)
        return piece

    def _dot(self, term: Accumulator, placed: Callable[[Expr], Expr], shape: Shape) -> Tensor:
        a, weights = self._flat(term.a.tensor), term.b.tensor
        op = Dot(
            outputs=(self.builder.tensor(shape, torch.float32),),
            operands=(a, _as_flat(weights, self.builder.name("weights")) if term.sources else self._flat(weights)),
            offsets=(placed(term.a.offset), placed(term.b.offset)),
            steps=term.steps,
            length=term.matmul.a.shape[-1],
            accumulates_fast=term.matmul.accumulates_fast,
            scales=tuple(self._flat(read.tensor) for read in term.scales),
            scale_offsets=tuple(placed(read.offset) for read in term.scales),
            scale_steps=term.scale_steps,
            prologue=term.matmul.prologue if isinstance(term.matmul, NarrowMatmul) else None,
            sources=tuple(map(self._flat, term.sources)),
        )
        if term.ends and (ends := term.matmul.operand("ends")):
            op = replace(op, grouping=term.matmul.grouping, group=placed(term.group), groups=ends.shape[0])
            op = replace(op, ends=self._flat(term.ends.tensor), ends_offset=term.ends.offset, ends_step=ends.strides[0])
        return self.builder.add(op)

    def _store(self, t: Tensor, value: Operand, offset: Expr, storage: Tensor | None = None) -> None:
        """Store `value` to `t`, which is newly allocated unless it is a view of an existing `storage`."""
        strides = tuple(step for axis in self.space.axes if (step := coefficient(offset, axis)) is not None)
        out = self.builder.apply("copy", value, dtype=t.dtype, shape=self._shape(offset.vars))
        self.builder.ops[-1] = self.builder.ops[-1].rewire(
            {out: self._output(t, replace(out, strides=strides), storage)}
        )

    def _scatter(self, op: Write, storage: Tensor, value: Operand, offset: Expr, domain: Shape) -> None:
        flat, lookups = self._flat(storage), self._indexed(offset)[1]
        if op.combiner and not (isinstance(value, Tensor) and value.shape == domain):
            # A vector atomic takes its terms from adjacent registers, so a broadcast value is repeated in them.
            value = self.builder.apply("copy", value, dtype=storage.dtype, shape=domain)
        out = self._output(storage, self.builder.tensor(domain, storage.dtype), storage)
        self.builder.add(
            Write(outputs=(out,), target=flat, index=(offset,), value=value, lookups=lookups, combiner=op.combiner)
        )

    def _output(self, t: Tensor, like: Tensor, storage: Tensor | None) -> Tensor:
        if storage:
            self.in_place.append(t)
        overwrites = self.inputs[storage].name if storage in self.inputs else ""
        out = replace(like, name=f"out{len(self.outputs)}", overwrites=overwrites)
        self.outputs.append((t, out))
        return out

    def _flat(self, t: Tensor) -> Tensor:
        """Return the flat input of the segment that stands for `t`."""
        return self.inputs.setdefault(t, _as_flat(t, f"in{len(self.inputs)}"))

    def _shape(self, used: frozenset[Var], operands: Sequence[Operand] = ()) -> Shape:
        """Return the shape that spans the axes `used` and those of the operands, and has 1 on the others."""
        shapes = [t.shape for t in operands if isinstance(t, Tensor)]
        return tuple(
            n if axis in used or any(shape[k] is not ONE for shape in shapes) else ONE
            for k, (axis, n) in enumerate(zip(self.space.axes, self.extents, strict=True))
        )

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]

    def _lookup(self, value: Operand, size: Expr) -> Expr:
        assert isinstance(value, Tensor)
        var = new_axis(f"at_{value}", size)
        self.lookups[var] = value
        return var

    def _indexed(self, *expressions: Expr) -> tuple[Shape, tuple[Lookup, ...]]:
        """Return the shape of a tensor that is made from these expressions, and the lookups that they use."""
        used = frozenset(v for e in expressions for v in e.vars)
        lookups = tuple((var, t) for var, t in self.lookups.items() if var in used)
        return self._shape(used, [t for _, t in lookups]), lookups

    def _load(self, t: Tensor, offset: Expr, mask: Expr) -> Tensor:
        mask = TRUE if (mask.vars | offset.vars).isdisjoint(self.lookups) and _only_chooses(mask, offset) else mask
        flat, (shape, lookups) = self._flat(t), self._indexed(offset, mask)

        def make() -> Tensor:
            out = self.builder.tensor(shape, t.dtype)
            return self.builder.add(IndexMap(outputs=(out,), source=flat, index=(offset,), mask=mask, lookups=lookups))

        return self._once((t, offset, mask), make)

    def _integer(self, term: Integer) -> Tensor:
        shape, lookups = self._indexed(term.value)

        def make() -> Tensor:
            out = self.builder.tensor(shape, term.dtype)
            return self.builder.add(Iota(outputs=(out,), value=term.value, lookups=lookups))

        return self._once((term.value, term.dtype), make)

    def _compute(self, term: Compute, operands: tuple[Operand, ...]) -> Tensor:
        key = term.function, term.dtype, *(repr(x) if isinstance(x, Constant) else x for x in operands)
        shape = self._shape(frozenset(), operands)
        return self._once(key, lambda: self.builder.apply(term.function.name, *operands, dtype=term.dtype, shape=shape))
