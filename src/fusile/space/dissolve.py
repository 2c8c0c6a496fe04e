"""Rebuilds the anchors of a space as one fusion, in which only broadcasts and reductions relate the tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from fusile.ir.builder import Builder
from fusile.ir.expr import ONE, TRUE, Expr, Quotient, Remainder, Var, coefficient, extent, new_axis, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import (
    Constant,
    IndexMap,
    Iota,
    Lookup,
    Operand,
    Reduce,
    Scan,
    Shape,
    Tensor,
    Write,
    binding,
    coordinates,
)
from fusile.ir.segments import SPAN, Segment
from fusile.space.body import Compute, Integer, Read, Term
from fusile.space.space import Member, Space

FEW_PIECES = 8

_LENGTH = symbol("length")


def dissolve(space: Space, stored: set[Tensor], any_length: bool = False) -> Segment:
    """`stored` are the tensors that must reach memory. With `any_length`, a lone axis's extent is an argument."""
    space, arguments = _coalesced(space).renamed("i"), {}
    if any_length and len(space.axes) == 1:
        axis, arguments = new_axis("i0", _LENGTH), {_LENGTH: extent(space.axes[0])}
        space = space.moved([axis], {space.axes[0]: axis})
    rebuilder = _Rebuilder(space, stored)
    for member in space.members:
        rebuilder.add(member)
    outputs = rebuilder.outputs
    fusion = Fusion(tuple(rebuilder.inputs.values()), tuple(rebuilder.builder.ops), tuple(outputs.values())).pruned()

    sizes: dict[Var, None] = {}

    def note(leaf: object) -> object:
        for e in (*leaf.shape, *leaf.strides) if isinstance(leaf, Tensor) else [leaf]:
            sizes.update(dict.fromkeys(sorted(e.sizes - {SPAN}, key=str) if isinstance(e, Expr) else ()))
        return leaf

    for op in fusion.ops:
        op.transform(note)
    if sizes:
        names: dict[Var, Expr] = {size: symbol(f"n{k}", size.lo) for k, size in enumerate(sizes)}
        fusion = replace(fusion, inputs=(*fusion.inputs, *sizes)).with_sizes(names)
    origins = dict.fromkeys(origin for member in space.members for origin in member.body.origins)
    given = tuple(arguments.get(size, size) for size in sizes)
    return Segment(
        fusion, tuple(rebuilder.inputs), tuple(outputs), given, tuple(origins), frozenset(rebuilder.in_place)
    )


def _expressions(member: Member) -> list[Expr]:
    mapping = binding(coordinates(member.body.anchor.domain), member.position)
    integers = (e.substitute(mapping) for e in member.body.integers)
    return [*(e for _, e in member.reads + member.writes), *integers, *(member.position if member.scanned else ())]


def _divisions(e: Expr) -> int:
    return len({atom for atom in e.atoms() if isinstance(atom, Quotient | Remainder) and not atom.is_size})


def _coalesced(space: Space) -> Space:
    """With neighbouring axes that everything treats alike merged into one."""
    for k in reversed(range(len(space.axes) - 1)):
        outer, inner = space.axes[k : k + 2]
        roles = [axes for m in space.members for axes in (m.axes, m.reduced, m.scanned)]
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
    """Whether the mask picks among a few positions that all have this one offset, as in a `stack`. Then it is valid."""
    axes = sorted(mask.vars, key=str)
    if (
        not axes
        or mask.sizes
        or not mask.vars.isdisjoint(offset.vars)
        or math.prod(a.hi + 1 for a in axes) > FEW_PIECES
    ):
        return False
    positions = itertools.product(*(range(axis.hi + 1) for axis in axes))
    return any(mask.evaluate(dict(zip(axes, at, strict=True))) for at in positions)


class _Rebuilder:
    def __init__(self, space: Space, stored: set[Tensor]) -> None:
        self.space, self.stored = space, stored
        self.extents = tuple(map(extent, space.axes))
        self.builder = Builder(next(iter(space.writes)).device)
        self.inputs: dict[Tensor, Tensor] = {}
        self.outputs: dict[Tensor, Tensor] = {}
        self.in_place: list[Tensor] = []
        self.values: dict[Tensor, Operand] = {}  # of the anchors
        self.made: dict[Hashable, Tensor] = {}
        self.lookups: dict[Var, Tensor] = {}

    def add(self, member: Member) -> None:
        body, op = member.body, member.body.anchor
        mapping = binding(coordinates(op.domain), member.position)
        terms: dict[Term, Operand] = {}

        def placed(e: Expr) -> Expr:
            for var in sorted(e.vars & body.lookups.keys() - mapping.keys(), key=str):
                mapping[var] = self._lookup(rebuilt(body.lookups[var]), extent(var))
            return e.substitute(mapping)

        def rebuilt(term: Term) -> Operand:
            if term not in terms:
                match term:
                    case Constant():
                        terms[term] = term
                    case Read() if term.tensor in self.values:
                        terms[term] = self.values[term.tensor]
                    case Read():
                        terms[term] = self._load(term.tensor, placed(term.offset), placed(term.mask))
                    case Integer():
                        terms[term] = self._integer(replace(term, value=placed(term.value)))
                    case Compute():
                        terms[term] = self._compute(term, tuple(map(rebuilt, term.operands)))
            return terms[term]

        results = list(map(rebuilt, body.results))
        if isinstance(op, Reduce):
            axes = [k for k, axis in enumerate(self.space.axes) if axis in member.reduced]
            outputs = self.builder.reduce(op.combiner, results, axes, self._shape(member.axes))
            results = [self.builder.unsqueeze(t, axes) for t in outputs]
        elif isinstance(op, Scan):
            axes = list(map(self.space.axes.index, member.scanned))
            results = list(self.builder.scan(op.combiner, results, axes, self.extents))
        self.values.update(zip(op.outputs, results, strict=True))
        if not isinstance(op, Write):
            for t, offset in (write for write in member.writes if write[0] in self.stored):
                self._store(t, self.values[t], offset)
        elif body.target and op.scatters:
            self._scatter(op, body.target, results[0], placed(body.offsets[0]), self._shape(member.axes))
        else:
            self._store(op.target, results[0], member.writes[0][1], body.target)

    def _store(self, t: Tensor, value: Operand, offset: Expr, storage: Tensor | None = None) -> None:
        """Fills `t`, which is new unless it is a view of some `storage`."""
        strides = tuple(step for axis in self.space.axes if (step := coefficient(offset, axis)) is not None)
        out = self.builder.apply("copy", value, dtype=t.dtype, shape=self._shape(offset.vars))
        self.builder.ops[-1] = self.builder.ops[-1].rewire(
            {out: self._output(t, replace(out, strides=strides), storage)}
        )

    def _scatter(self, op: Write, storage: Tensor, value: Operand, offset: Expr, domain: Shape) -> None:
        flat, lookups = self._flat(storage), self._indexed(offset)[1]
        out = self._output(storage, self.builder.tensor(domain, storage.dtype), storage)
        self.builder.add(
            Write(outputs=(out,), target=flat, index=(offset,), value=value, lookups=lookups, combiner=op.combiner)
        )

    def _output(self, t: Tensor, like: Tensor, storage: Tensor | None) -> Tensor:
        self.in_place += [t] if storage else []
        overwrites = self.inputs[storage].name if storage in self.inputs else ""
        self.outputs[t] = replace(like, name=f"out{len(self.outputs)}", overwrites=overwrites)
        return self.outputs[t]

    def _flat(self, t: Tensor) -> Tensor:
        return self.inputs.setdefault(t, Tensor(f"in{len(self.inputs)}", (SPAN,), t.dtype, (ONE,), t.device))

    def _shape(self, used: frozenset[Var], operands: Sequence[Operand] = ()) -> Shape:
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
        """The shape of a tensor made from these expressions, and the data that they look up."""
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
