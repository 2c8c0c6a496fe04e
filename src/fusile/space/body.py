"""The body of an anchor: its value as an expression tree, with every index map folded into the offsets of the reads.

For a 4 x 4 input, the body of `(x + x.T).exp()` is `exp(add(x[i0 * 4 + i1], x[i1 * 4 + i0]))`. The transpose is gone,
and only the offset of the second read shows it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from fusile.ir.builder import constant
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Negative, Var, extent, less, new_axis
from fusile.ir.functions import COPY, FUNCTIONS, WHERE, Function
from fusile.ir.matmul import Grouping, Matmul, NarrowMatmul
from fusile.ir.ops import (
    Call,
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    Lookup,
    Op,
    Operand,
    Origin,
    Reduce,
    Scan,
    Sort,
    Tensor,
    Write,
    binding,
    coordinates,
)
from fusile.space.anchors import Anchors

Position = tuple[Expr, ...]

# Composing index maps can multiply the length of an index at each step: a reflect pad names its position three times.
# A tensor becomes an anchor where inlining it would make a position longer than this many atoms.
LONGEST_POSITION = 200


@dataclass(frozen=True, eq=False)
class Read:
    """A read of one element of an input or an anchor. It gives zero where the mask is false."""

    tensor: Tensor
    offset: Expr
    mask: Expr


@dataclass(frozen=True, eq=False)
class Integer:
    """An index expression that is used as a value."""

    value: Expr
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Compute:
    """An elementwise function of other terms."""

    function: Function
    operands: tuple[Term, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Accumulator:
    """An element of a matmul before it is scaled and rounded. The reads are those of its first term."""

    matmul: Matmul
    a: Read
    b: Read
    steps: tuple[Expr, Expr]
    ends: Read | None = None
    group: Expr = ZERO  # This means what it does in a `Dot`.
    scales: tuple[Read, ...] = ()  # These read the block scales of the first terms,
    scale_steps: tuple[Expr, ...] = ()  # and those of the next block lie this much further on.
    sources: tuple[Tensor, ...] = ()  # If the matmul has a prologue, that reads these whole, and `b` reads no memory.
    dtype: torch.dtype = torch.float32


Term = Read | Integer | Compute | Accumulator | Constant


class Body:
    """One anchor, with all its producers inlined as far back as other anchors. `results` has the roots of the tree."""

    def __init__(self, anchor: Op, anchors: Anchors) -> None:
        self.anchor, self._anchors = anchor, anchors
        self.matmul_operands = anchors.matmuls.get(anchor)  # This is None unless the anchor is a skinny matmul.
        self.reads: list[Read] = []
        self.integers: list[Expr] = []  # These are all the index expressions apart from the offsets of the reads.
        self.lookups: dict[Var, Term] = {}  # These variables stand for data, as in a gather.
        self.origins: dict[Origin, None] = {}
        self._terms: dict[tuple[Tensor, Position, Expr], Term] = {}
        at = coordinates(anchor.domain)
        element = [i for k, i in enumerate(at) if not (isinstance(anchor, Reduce) and k in anchor.axes)]
        if isinstance(anchor, Sort):
            element = list(coordinates(anchor.out.shape))
        self.offsets = [t.offset(element) for t in anchor.outputs]  # The results are written at these offsets.
        self.target: Tensor | None = None  # If the anchor is a write, this is the storage that it changes.
        if isinstance(anchor, Reduce | Scan | Sort):
            self.results = [self._operand(x, at, TRUE) for x in anchor.operands]
        elif isinstance(anchor, Write):
            self.results = [self._operand(anchor.value, at, TRUE)]
            self.target, start = anchors.views.get(anchor.target, (anchor.target, ZERO))
            found = self._look_up(anchor.lookups, at, TRUE)
            self.offsets = [start + anchor.target.offset(_moved(anchor.index, anchor, at, found))]
            self.results = [self._with_checks(self.results[0], found)]
        elif isinstance(anchor, Matmul):
            self.results = [self._matmul(anchor, at)]
        else:
            self.results = [self._compute(anchor, at, TRUE)]
        self.origins[anchor.origin] = None

    @property
    def size(self) -> int:
        return len(self._terms) + 1

    def coordinates_of(self, lookup: Var) -> set[Var]:
        """Return the anchor's coordinates on which the value of a lookup depends."""
        found: set[Var] = set()
        pending, seen = [self.lookups[lookup]], set[Term]()
        while pending:
            if (term := pending.pop()) in seen:
                continue
            seen.add(term)
            if isinstance(term, Compute):
                pending += term.operands
            elif isinstance(term, Read | Integer):
                used = term.value.vars if isinstance(term, Integer) else term.offset.vars | term.mask.vars
                pending += (self.lookups[var] for var in used & self.lookups.keys())
                found |= used
        return found.intersection(coordinates(self.anchor.domain))

    def _operand(self, x: Operand, at: Position, live: Expr) -> Term:
        if isinstance(x, Constant):
            return x
        return self._element(x, tuple(ZERO if n.value == 1 else i for n, i in zip(x.shape, at, strict=True)), live)

    def _element(self, t: Tensor, at: Position, live: Expr) -> Term:
        """Return the term for `t[at]`.

        Its value matters, and `at` is in range, only where the condition `live` holds.
        """
        anchors = self._anchors
        while anchors.storage(t) not in anchors.tensors:
            op = anchors.fusion.producers[t]
            if not isinstance(op, IndexMap):
                break
            inner = op.source_position(at)
            if _length(inner) > max(LONGEST_POSITION, _length(at), _length(op.index)):
                anchors.tensors.add(anchors.storage(t))
            elif op.only_moves:
                t, at = op.source, inner
            else:
                break
        if (t, at, live) not in self._terms:
            if anchors.storage(t) in anchors.tensors:
                base, start = anchors.views.get(t, (t, ZERO))
                self.reads.append(Read(base, start + t.offset(at), live))
                self._terms[t, at, live] = self.reads[-1]
            else:
                self._terms[t, at, live] = self._compute(anchors.fusion.producers[t], at, live)
        return self._terms[t, at, live]

    def _compute(self, op: Op, at: Position, live: Expr) -> Term:
        term = self._expand(op, at, live)
        self.origins[op.origin] = None
        return term

    def _expand(self, op: Op, at: Position, live: Expr) -> Term:
        """Return the term for the element `at` of an op that is inlined."""
        dtype = op.out.dtype
        match op:
            case Elementwise(function=function):
                operands = [self._operand(x, at, live) for x in op.operands]
                if function.asserts and live is not TRUE:
                    operands[2] = self._integer(live, torch.int64)
                if function is COPY and op.operands[0].dtype == dtype:
                    return operands[0]
                return Compute(function, tuple(operands), dtype)
            case Iota():
                return self._integer(_moved([op.value], op, at, self._look_up(op.lookups, at, live))[0], dtype)
            case IndexMap():
                found = self._look_up(op.lookups, at, live)
                mask, *inner = _moved([op.mask, *op.index], op, at, found)
                if mask & live is live:
                    return self._with_checks(self._element(op.source, tuple(inner), live), found)
                # `otherwise` is live where the mask fails. That can be stated only if the mask is a single comparison.
                rest = live & less(-1, mask.operands[0]) if isinstance(mask, Negative) else live
                otherwise = self._operand(op.otherwise or constant(0, dtype), at, rest)
                if mask is FALSE:
                    return otherwise
                value = self._element(op.source, tuple(inner), live & mask)
                return Compute(WHERE, (self._integer(mask, torch.bool), value, otherwise), dtype)
        raise TypeError(f"cannot dissolve {op}")

    def _with_checks(self, value: Term, found: dict[Var, Expr]) -> Term:
        """Make `value` depend on each looked-up index that no address uses, so that its range check still runs.

        The rows of an expanded table, for example, all lie at one address. A checked index is never negative, so the
        C++ compiler removes the select and keeps the assertion.
        """
        if not found:
            return value
        dtype = value.tensor.dtype if isinstance(value, Read) else value.dtype
        expressions = (*self.offsets, *self.integers, *(read.offset for read in self.reads))
        for var in found.values():
            if isinstance(var, Var) and not any(var in e.vars for e in expressions):
                is_valid = Compute(FUNCTIONS["ge"], (self.lookups[var], constant(0, torch.int64)), torch.bool)
                value = Compute(WHERE, (is_valid, value, constant(0, dtype)), dtype)
        return value

    def _matmul(self, op: Matmul, at: Position) -> Term:
        """Return the term of a GEMM with its scales and bias. Its operands are in memory, so nothing is inlined."""

        def read(t: Tensor, position: Position) -> Read:
            """Read `t`, whose axes line up with the last ones of `position`. An axis of one element broadcasts."""
            own = position[len(position) - len(t.shape) :]
            term = self._operand(t, own, TRUE)
            assert isinstance(term, Read)
            return term

        *batch, m, n = at
        ends, group = op.operand("ends"), ZERO
        if op.grouping is Grouping.ROWS:
            batch, group = [ZERO], op.b.strides[0]
        elif op.grouping is Grouping.TERMS:
            group = batch[0]
            self.integers.append(group)
        a, in_b = read(op.a, (*batch, m, ZERO)), (*batch, n, ZERO) if op.transposes_b else (*batch, ZERO, n)
        sources = op.sources if isinstance(op, NarrowMatmul) else ()
        if sources:
            b = Read(op.b, op.b.offset(in_b[-len(op.b.shape) :]), TRUE)
            self.integers.append(b.offset)
            self.reads += (Read(t, ZERO, TRUE) for t in sources)
        else:
            b = read(op.b, in_b)
        steps = op.a.strides[-1], op.b.strides[-1 if op.transposes_b else -2]
        if op.a.shape[-1] is ONE:
            steps = ONE, ONE
        scales, scale_steps = [], []
        for role, blocks, i in zip(("scale_a", "scale_b"), op.blocks, (m, n), strict=False):
            scale, line = op.args[op.roles.index(role)], i // blocks.lines
            scales.append(read(scale, (line, ZERO) if blocks.k_axis else (ZERO, line)))
            scale_steps.append(scale.strides[blocks.k_axis])
        first_end = read(ends, (ZERO,)) if ends else None
        value: Term = Accumulator(op, a, b, steps, first_end, group, tuple(scales), tuple(scale_steps), sources)
        factors = () if op.blocks else (("scale_a", "mul"), ("scale_b", "mul"))
        for role, function in (*factors, ("bias", "add")):
            if t := op.operand(role):
                value = Compute(FUNCTIONS[function], (value, read(t, at)), torch.float32)
        return Compute(COPY, (value,), op.out.dtype)

    def _integer(self, value: Expr, dtype: torch.dtype) -> Integer:
        self.integers.append(value)
        return Integer(value, dtype)

    def _look_up(self, lookups: Sequence[Lookup], at: Position, live: Expr) -> dict[Var, Expr]:
        """Give each of an op's lookups a variable of this body, and return the substitution."""
        fresh: dict[Var, Expr] = {}
        for var, t in lookups:
            term = self._operand(t, at, live)
            fresh[var] = new = new_axis(f"found{len(self.lookups)}", extent(var))
            self.lookups[new] = term
        return fresh


def build_bodies(anchors: Anchors, matmuls: Collection[Matmul]) -> dict[Op, Body]:
    """Build the body of each anchor, and of each of `matmuls`.

    They are built from last to first, because building one may turn an earlier tensor into an anchor too.
    """
    bodies = {}
    for op in reversed(anchors.fusion.ops):
        if op in matmuls or (not isinstance(op, Call) and op.out in anchors.tensors):
            bodies[op] = Body(op, anchors)
    return bodies


def _length(position: Position) -> int:
    return sum(i.length for i in position)


def _moved(expressions: Sequence[Expr], op: Op, at: Position, lookups: dict[Var, Expr]) -> Position:
    """Rewrite expressions in the coordinates of `op` for the position `at`."""
    mapping = binding(coordinates(op.domain), at) | lookups
    return tuple(e.substitute(mapping) for e in expressions)
