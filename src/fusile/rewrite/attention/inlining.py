"""Finds the term for an element of a tensor, by following its producers back to `scores` and to tensors in memory.

Views become index arithmetic on the way. For `s = scores(q, k) + bias.mT[None]`, the element of `s` at (b, h, i, j) is
the sum of a `Product` and a `Load` of `bias[h, j, i]`. Where an op cannot be followed, its result is loaded instead.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import torch

from fusile.ir.attention import QUERY
from fusile.ir.expr import TRUE, ZERO, Expr, Var, extent, new_axis, product
from fusile.ir.functions import TypeRule
from fusile.ir.fusion import Fusion
from fusile.ir.ops import (
    Call,
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    Op,
    Operand,
    Shape,
    Tensor,
    Write,
    at_origin,
    binding,
    coordinates,
)
from fusile.rewrite.attention.terms import F32, Load, Position, Product, Term, Terms, Weight

At = tuple[Expr, ...]  # This is a position in a tensor, in terms of the kernel's five coordinates.

MOST_TERMS = 400  # One kernel inlines no more ops than this,
DEEPEST = 100  # and no longer chain of them than this.
MANY_REPEATS = 4  # A bias is worth storing if each of its elements is read this often.


class Unfit(Exception):
    """The calls cannot become a kernel. The message says why."""


def step_of(op: Op | None) -> str:
    """Return "scores", "attend", "weights" or "mix" for a call of that op, and otherwise the empty string."""
    if not isinstance(op, Call):
        return ""
    namespace, _, name = str(op.target).removesuffix(".default").partition(".")
    return name if namespace == "fusile" and name in ("scores", "attend", "weights", "mix") else ""


class Program:
    """What inlining must know of a whole fusion: its views, its writes, and which tensors are made from scores."""

    def __init__(self, fusion: Fusion, hints: Mapping[Var, int]) -> None:
        self.fusion, self.hints, self.terms = fusion, hints, Terms()
        self.places = {op: k for k, op in enumerate(fusion.ops)}
        self.views: dict[Tensor, tuple[Tensor, Expr]] = {}  # This gives each view's storage, and its offset there.
        # Each tensor that is computed elementwise from scores comes with those calls of `scores`.
        self.sources: dict[Tensor, frozenset[Op]] = {}
        # It also comes with the peak of each softmax that it is computed from, which tells the layers apart.
        self._peaks: dict[Tensor, frozenset[Tensor]] = {}
        # These are the places of the writes to each storage. Under None are the calls that might write to anything.
        self._writes: dict[Tensor | None, list[int]] = {None: []}
        for place, op in enumerate(fusion.ops):
            if isinstance(op, IndexMap) and op.alias:
                base, start = self.in_memory(op.source)
                self.views[op.out] = base, start + at_origin(op.source.offset(op.index), op.domain)
            if op.has_effect:
                target = self.in_memory(op.target)[0] if isinstance(op, Write) else None
                self._writes.setdefault(target, []).append(place)
            self._note_sources(op)

    def _note_sources(self, op: Op) -> None:
        if step_of(op) == "scores":
            self.sources[op.out] = frozenset([op])
        elif isinstance(op, Elementwise) or step_of(op) == "weights" or (isinstance(op, IndexMap) and op.only_moves):
            found = [self.sources[t] for t in op.inputs if t in self.sources]
            own_peak = [op.args[1]] if isinstance(op, Call) else []
            peaks = frozenset(own_peak).union(*(self._peaks.get(t, ()) for t in op.inputs))
            # Layers that share a bias add up its gradients. No one kernel computes that sum: each stores its own term.
            if found and len(peaks) <= 1:
                self.sources[op.out], self._peaks[op.out] = frozenset[Op]().union(*found), peaks

    def in_memory(self, t: Tensor) -> tuple[Tensor, Expr]:
        """Return the tensor that owns the memory of `t`, and the offset at which `t` starts there."""
        return self.views.get(t, (t, ZERO))

    def writes_before(self, t: Tensor, place: int) -> int:
        """Count the ops before `place` that may have changed the memory of `t`."""
        return sum(bisect.bisect_left(self._writes.get(key, []), place) for key in (None, self.in_memory(t)[0]))

    def elements(self, shape: Shape) -> int:
        """Count the elements of a shape, at the sizes of the first call."""
        return int(product(shape).evaluate(self.hints))


class Inliner:
    """Builds terms over the five axes `extents`, for a kernel that runs in the place of the op number `place`."""

    def __init__(self, program: Program, extents: Shape, place: int) -> None:
        self.program, self.terms, self.extents, self.place = program, program.terms, extents, place
        self._known: dict[tuple[Tensor, At], Term] = {}
        self._depth = 0

    def element(self, x: Operand, at: At) -> Term:
        """Return the term for `x[at]`, where an axis of one element broadcasts."""
        if isinstance(x, Constant):
            return self.terms.literal(x.value, x.dtype)
        at = _broadcast(x, at)
        if (x, at) not in self._known:
            self._depth += 1
            # Scores get a second budget, so that a long mask is stored, and they are not.
            most_terms = 2 * MOST_TERMS if x in self.program.sources else MOST_TERMS
            is_within_budget = len(self._known) < most_terms and self._depth < DEEPEST
            op = self.program.fusion.producers.get(x)
            found = self._inlined(op, at) if op and is_within_budget and self._is_unchanged(op) else None
            if found is None and x in self.program.sources:
                raise Unfit("its scores pass through too many ops, a bit cast, an assertion or a write")
            self._known[x, at] = found or self._load(x, at)
            self._depth -= 1
        return self._known[x, at]

    def _is_unchanged(self, op: Op) -> bool:
        """Return whether running the op in the kernel's place would give what its result holds there."""
        program = self.program
        then, now = program.places[op], self.place
        return all(program.writes_before(t, then) == program.writes_before(t, now) for t in (*op.inputs, *op.outputs))

    def _inlined(self, op: Op, at: At) -> Term | None:
        """Return the term for an element of the op's result, or None if that result must be loaded."""
        terms = self.terms
        match op:
            case Call() if step_of(op) == "scores":
                if at[2:] != coordinates(self.extents)[QUERY:] or op.out.shape[2:] != self.extents[QUERY:]:
                    raise Unfit("its scores are moved along the queries or the keys")
                return terms.make(Product, F32, (), op, at[:2])
            case Call() if step_of(op) == "weights":
                score = terms.apply("copy", self.element(op.args[0], at))
                peak, log_total = (self.element(t, at[:3]) for t in op.args[1:3])
                if any(op.args[3:]):
                    peak, log_total = terms.literal(0), terms.apply("add", peak, log_total)
                return terms.make(Weight, F32, (score, peak, log_total))
            case Elementwise():
                return self._applied(op, at)
            case Iota(lookups=()):
                return terms.position(op.value.substitute(binding(coordinates(op.domain), at)), op.out.dtype)
            case IndexMap():
                return self._indexed(op, at)
        return None

    def _applied(self, op: Elementwise, at: At) -> Term | None:
        operands = [self.element(x, at) for x in op.operands]
        if op.out in self.program.sources:
            if op.function.rule is TypeRule.BITS or op.function.asserts:
                return None
            operands = [self._worth_repeating(x, at) for x in op.operands]
        term = self.terms.apply(op.function.name, *operands, dtype=op.out.dtype)
        # An assertion is a function call, beside which ptxas would serialize wgmma. So an earlier kernel makes it.
        return None if op.function.asserts and not isinstance(term, Position) else term

    def _indexed(self, op: IndexMap, at: At) -> Term | None:
        position = binding(coordinates(op.domain), at)
        if op.mask.substitute(position) is not TRUE:
            return None
        lookups: dict[Var, Term] = {}
        for var, t in op.lookups:
            found = self.element(t, at)
            if isinstance(found, Position):  # A gather by positions, such as `table[i - j + 64]`, is a plain load.
                position[var] = found.value
            else:
                position[var] = lookup = new_axis(f"found{len(lookups)}", extent(var))
                lookups[lookup] = found
        inner = tuple(i.substitute(position) for i in op.index)
        if lookups:
            return None if op.source in self.program.sources else self._load(op.source, inner, lookups)
        term = self.element(op.source, inner)
        if op.alias and isinstance(term, Load) and term.tensor is self.program.in_memory(op.out)[0]:
            return self._load(op.out, at)  # The view's own strides give the simplest offset.
        return term

    def _worth_repeating(self, x: Operand, at: At) -> Term:
        """Return the term for an operand of a score's op. A bias that takes several large loads is computed beforehand.

        Swin's bias, `table[index]`, is the same for each window, so one small kernel gathers it for all.
        """
        term, plane = self.element(x, at), set(coordinates(self.extents)[QUERY:])
        large = [part for part in term.parts() if isinstance(part, Load) and plane <= part.vars]
        if isinstance(x, Constant) or term.products or len(large) < 2 or not term.dtype.is_floating_point:
            return term
        t, at = x, _broadcast(x, at)
        while isinstance(op := self.program.fusion.producers.get(t), IndexMap | Elementwise):
            is_repeated = self.program.elements(t.shape) * MANY_REPEATS <= self.program.elements(self.extents)
            if isinstance(op, IndexMap) and op.only_moves and self._is_unchanged(op):
                t, at = op.source, op.source_position(at)
            elif is_repeated:
                return self.terms.apply("copy", self._load(t, at), dtype=term.dtype)
            elif _widens(op) and self._is_unchanged(op):
                t = op.inputs[0]
            else:
                break
        return term

    def _load(self, t: Tensor, at: Sequence[Expr], lookups: Mapping[Var, Term] | None = None) -> Term:
        base, start = self.program.in_memory(t)
        writes = self.program.writes_before(t, self.place)
        variables, indices = (tuple(lookups), tuple(lookups.values())) if lookups else ((), ())
        return self.terms.make(Load, t.dtype, indices, base, writes, start + t.offset(at), variables)


def _broadcast(t: Tensor, at: At) -> At:
    return tuple(ZERO if n.value == 1 else i for n, i in zip(t.shape, at, strict=True))


def _widens(op: Op) -> bool:
    """Return whether the op only casts floats to fp32."""
    is_copy = isinstance(op, Elementwise) and op.function.name == "copy" and op.out.dtype == torch.float32
    return is_copy and [(t.shape, t.dtype.is_floating_point) for t in op.inputs] == [(op.domain, True)]
