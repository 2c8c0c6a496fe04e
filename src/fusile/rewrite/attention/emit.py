"""Writes terms as ops over the five axes, in a kernel's segment or in the whole fusion."""

from __future__ import annotations

import torch

from fusile.ir.attention import CELL, KEY, QUERY, ByTile
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import MAX
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, const, less, product
from fusile.ir.ops import Constant, IndexMap, Iota, Operand, Shape, Tensor, coordinates, replaced
from fusile.ir.segments import SPAN
from fusile.rewrite.attention.masks import Masks
from fusile.rewrite.attention.terms import F32, Applied, Load, Position, Term, Tiled

# Levels are computed in fp32. Two that differ by less than this fraction may be equal where eager rounds to 16 bits.
ROUNDING = 2**-5


class Emitter:
    """Emits each term once. `inputs` has the flat tensor that stands for each tensor that is loaded."""

    def __init__(self, builder: Builder, extents: Shape) -> None:
        self.b, self.extents = builder, extents
        self.inputs: dict[Tensor, Tensor] = {}
        self.values: dict[Term, Operand] = {}  # The caller puts the products here.

    def flat(self, t: Tensor) -> Tensor:
        """Return the memory of `t` as a tensor of one axis, which a `Load` indexes by its offset."""
        return self.inputs.setdefault(t, Tensor(f"in{len(self.inputs)}", (SPAN,), t.dtype, (ONE,), t.device))

    def operand(self, term: Term) -> Operand:
        if term not in self.values:
            self.values[term] = self._emit(term) if term.number is None else constant(term.number, term.dtype)
        return self.values[term]

    def tensor(self, term: Term) -> Tensor:
        """Return the term as a tensor, even if it is a constant."""
        x = self.operand(term)
        return self.b.apply("copy", x, shape=self._shape(term)) if isinstance(x, Constant) else x

    def _shape(self, term: Term) -> Shape:
        """A term is computed only along the axes on which it depends, and is broadcast along the others."""
        axes = zip(coordinates(self.extents), self.extents, strict=True)
        return tuple(n if term.products or i in term.vars else ONE for i, n in axes)

    def _emit(self, term: Term) -> Tensor:
        b, shape = self.b, self._shape(term)
        if isinstance(term, Applied):
            name, operands = _fused(term)
            return b.apply(name, *map(self.operand, operands), dtype=term.dtype, shape=shape)
        outputs = (b.tensor(shape, term.dtype),)
        if isinstance(term, Position):
            return b.add(Iota(outputs=outputs, value=term.value))
        if isinstance(term, Tiled):
            general, in_full_tiles = map(self.operand, term.operands)
            return b.add(ByTile(outputs=outputs, general=general, in_full_tiles=in_full_tiles))
        assert isinstance(term, Load)
        lookups = tuple(zip(term.lookups, map(self.tensor, term.operands), strict=True))
        return b.add(IndexMap(outputs=outputs, source=self.flat(term.tensor), index=(term.value,), lookups=lookups))


def _fused(term: Applied) -> tuple[str, tuple[Term, ...]]:
    """Return the function and the operands to emit. A multiply and an add of scores become one fma."""
    if term.function == "add" and term.products and term.dtype == F32:
        for first, second in term.operands, term.operands[::-1]:
            if first.dtype == F32 and (factors := first.call_of("mul")):
                return "fma", (*factors, second)
    return term.function, term.operands


class _InWholeFusion(Emitter):
    """Emits ops outside of a kernel's segment, where a tensor is made flat by a view."""

    def flat(self, t: Tensor) -> Tensor:
        span = t.offset([n - 1 for n in t.shape]) + 1
        view = Tensor(self.b.name(), (span,), t.dtype, (ONE,), t.device)
        return self.b.add(IndexMap(outputs=(view,), source=t, index=(ZERO,) * len(t.shape), alias=True))


def classify(b: Builder, masks: Masks) -> tuple[Tensor, Tensor]:
    """Append ordinary reductions that give the two `classes` of a `Mix`. The segmenter fuses the mask into them.

    The first says whether a cell has any weight that may not be zero, and the second whether a mask changes any score.
    """

    def emitted(term: Term) -> Tensor:  # Each use gets ops of its own, so that none of them is thought worth storing.
        return _InWholeFusion(b, masks.extents).tensor(term)

    needed = emitted(masks.is_possible)
    if masks.is_soft and not masks.has_bias and coordinates(masks.extents)[KEY] in masks.level.vars:
        highest = b.unsqueeze(b.reduce(MAX, [emitted(masks.level)], [KEY])[0], [KEY])
        rounding = b.apply("mul", b.apply("abs", highest), constant(ROUNDING, F32))
        lowest = b.apply("sub", highest, b.apply("add", rounding, constant(masks.far_below, F32)))
        is_far_below = b.apply("lt", emitted(masks.level), lowest)
        needed = b.apply("bitwise_and", needed, b.apply("bitwise_not", is_far_below))
    special = emitted(masks.is_special)
    shape = tuple(n if m is ONE else m for n, m in zip(needed.shape, special.shape, strict=True))
    return _any_in_cells(b, needed, shape), _any_in_cells(b, special, shape)


def _any_in_cells(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Reduce a condition, broadcast to `shape`, to one element for each cell."""
    sides = [ONE if n is ONE else const(CELL) for n in shape[QUERY:]]
    cells = [ceil_div(n, CELL) for n in shape[QUERY:]]
    split = (*shape[:QUERY], cells[0], sides[0], cells[1], sides[1])
    *batch, down, row, across, column = coordinates(split)
    at = (*batch, down * CELL + row, across * CELL + column)
    exists = product(less(at[axis], shape[axis]) for axis in (QUERY, KEY))
    index = tuple(ZERO if n is ONE else i for n, i in zip(x.shape, at, strict=True))
    padded = b.add(IndexMap(outputs=(b.tensor(split, torch.bool),), source=x, index=index, mask=exists))
    return b.reduce(MAX, [padded], [QUERY + 1, KEY + 2])[0]


def class_offset(classes: Tensor, extents: Shape) -> Expr:
    """Return where `classes` has the element for the cell in which a query and a key lie."""
    at = coordinates(extents)
    for axis in QUERY, KEY:
        at = replaced(at, axis, at[axis] // CELL)
    return classes.offset([ZERO if n is ONE else i for n, i in zip(classes.shape, at, strict=True)])
