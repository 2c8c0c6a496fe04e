"""Terms: the value at one (batch, KV head, head, query, key) as an expression, simplified as it is built.

The simplifications bring the many spellings of a mask or a scale into one form. For example, both
`s.masked_fill(torch.ones(n, n).tril() == 0, -inf)` and `s + torch.where(i >= j, 0, -inf)` become
`where(j < i + 1, s, -inf)`. Equal terms are the same object.

A term that depends on a product of queries and keys is a *score*. Scores are computed in fp32, with no rounding to 16
bits on the way, and their constant factors are merged. All other terms round as eager does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeVar

import torch

from fusile.ir.builder import constant
from fusile.ir.combiners import Number
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import Expr, Var, const
from fusile.ir.functions import FUNCTIONS, TypeRule
from fusile.ir.ops import Call, Tensor
from fusile.rewrite.attention.positions import POSITION_TYPES, comparisons, folded, negation

F32, BOOL = torch.float32, torch.bool


@dataclass(frozen=True, eq=False)
class Term:
    """A node of an expression. Only `Terms` makes them."""

    dtype: torch.dtype
    operands: tuple[Term, ...]

    @cached_property
    def vars(self) -> frozenset[Var]:
        """Return the coordinates and the sizes on which the value depends."""
        own = self.value.vars if isinstance(self, Position | Load) else frozenset[Var]()
        return own.union(*(x.vars for x in self.operands))

    @cached_property
    def products(self) -> frozenset[Product]:
        """Return the products on which the value depends. A term that has any is a score."""
        own = frozenset([self] if isinstance(self, Product) else [])
        return own.union(*(x.products for x in self.operands))

    def parts(self) -> Iterator[Term]:
        """Yield this term and each one below it, once."""
        seen, pending = {self}, [self]
        while pending:
            yield (term := pending.pop())
            pending += (x for x in dict.fromkeys(term.operands) if x not in seen)
            seen.update(term.operands)

    def call_of(self, name: str) -> tuple[Term, ...]:
        """Return the operands if the term applies the function `name`, and otherwise nothing."""
        return self.operands if isinstance(self, Applied) and self.function == name else ()

    @property
    def number(self) -> Number | None:
        """Return the value if it is a constant."""
        if isinstance(self, Position):
            return self.value.value
        return self.constant if isinstance(self, Literal) else None


@dataclass(frozen=True, eq=False)
class Literal(Term):
    """A constant of a type that a `Position` cannot have."""

    constant: Number


@dataclass(frozen=True, eq=False)
class Position(Term):
    """An integer or a condition that is computed from the coordinates alone."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Load(Term):
    """The element at the offset `value` of a tensor in memory.

    `writes` counts the ops that may have changed that memory so far, so that loads before and after a write differ. In
    a gather such as `table[ids[j]]`, the operands are the indices, and `lookups` are their variables in the offset.
    """

    tensor: Tensor
    writes: int
    value: Expr
    lookups: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Product(Term):
    """An element of a call of `scores`, in the batch and the head `at`."""

    call: Call
    at: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Applied(Term):
    """The result of the elementwise function of this name."""

    function: str


@dataclass(frozen=True, eq=False)
class Weight(Term):
    """An element of a call of `weights`. The operands are the score, the row's peak and the logarithm of its total."""


@dataclass(frozen=True, eq=False)
class Tiled(Term):
    """It is its first operand, and its second in full tiles. See `ByTile`."""


_T = TypeVar("_T", bound=Term)


class Terms:
    """Builds terms, and keeps one object for each distinct term."""

    def __init__(self) -> None:
        self._interned: dict[object, Any] = {}

    def make(self, kind: type[_T], dtype: torch.dtype, operands: tuple[Term, ...], *fields: Any) -> _T:
        """Return a term as it is given, with no simplification."""
        # As numbers, 0.0 and -0.0 would be one key, and NaN would never be found again.
        key = kind, dtype, operands, repr(fields) if kind is Literal else fields
        if key not in self._interned:
            self._interned[key] = kind(dtype, operands, *fields)
        found: _T = self._interned[key]
        return found

    def literal(self, value: Number, dtype: torch.dtype = F32) -> Term:
        value = constant(value, dtype).value
        if dtype in POSITION_TYPES:
            return self.position(const(int(value)), dtype)
        return self.make(Literal, dtype, (), value)

    def position(self, value: Expr, dtype: torch.dtype = BOOL) -> Term:
        if dtype in POSITION_TYPES:
            return self.make(Position, dtype, (), value)
        return self.apply("copy", self.position(value, torch.int64), dtype=dtype)

    def tiled(self, general: Term, in_full_tiles: Term) -> Term:
        return general if general is in_full_tiles else self.make(Tiled, general.dtype, (general, in_full_tiles))

    def apply(self, name: str, *operands: Term, dtype: torch.dtype = F32) -> Term:
        """Apply the elementwise function `name` of `ir/functions.py`, and simplify the result."""
        if any(x.products for x in operands):
            if dtype in HALVES:
                name = "rough_tanh" if name == "tanh" else name
                dtype = F32
            found = self._simplify_score(name, operands) if dtype == F32 else None
        else:
            found = self._fold(name, operands, dtype)
        return found or self._simplify_logic(name, operands, dtype) or self.make(Applied, dtype, operands, name)

    # Conditions

    def negated(self, condition: Term) -> Term:
        """Return the opposite condition. `a < b` becomes `a >= b` only for positions, since floats may be NaN."""
        if isinstance(condition, Position) and (opposite := negation(condition.value)) is not None:
            return self.position(opposite)
        if inner := condition.call_of("bitwise_not"):
            return inner[0]
        if condition.call_of("bitwise_or"):
            return self.all_of([self.negated(x) for x in _joined_by("bitwise_or", condition)])
        return self.make(Applied, BOOL, (condition,), "bitwise_not")

    def all_of(self, conditions: list[Term]) -> Term:
        return reduce(lambda a, b: self.apply("bitwise_and", a, b, dtype=BOOL), conditions, self.literal(True, BOOL))

    def conjuncts(self, condition: Term) -> list[Term]:
        """Split a condition into those that must all hold. It is the inverse of `all_of`."""
        found: list[Term] = []
        for part in _joined_by("bitwise_and", condition):
            found += map(self.position, comparisons(part.value)) if isinstance(part, Position) else [part]
        return found

    # Substitution

    def rewritten(self, term: Term, change: Callable[[Term], Term | None]) -> Term:
        """Replace the parts of a term for which `change` returns another, and simplify what is built on them.

        `change` sees the outermost part first, and what it returns is final. If it returns None, the part is rebuilt
        from its rewritten operands, and `change` sees the result too.
        """
        done: dict[Term, Term] = {}

        def rebuilt(part: Term) -> Term:
            if not isinstance(part, Applied):
                return part
            new = self.apply(part.function, *map(visit, part.operands), dtype=part.dtype)
            return part if new is part else change(new) or new

        def visit(part: Term) -> Term:
            if part not in done:
                done[part] = change(part) or rebuilt(part)
            return done[part]

        return visit(term)

    def assuming(self, term: Term, values: Mapping[Term, Term]) -> Term:
        """Replace parts of a term by their `values`. A key may be one comparison of a condition that has several."""

        def value(part: Term) -> Term | None:
            if isinstance(part, Position) and part.dtype == BOOL and len(each := self.conjuncts(part)) > 1:
                return self.all_of([values.get(x, x) for x in each])
            return values.get(part)

        return self.rewritten(term, value)

    # Each of these simplifications returns None if it does not apply.

    def _simplify_logic(self, name: str, operands: tuple[Term, ...], dtype: torch.dtype) -> Term | None:
        if name == "copy" and operands[0].dtype == dtype:
            return operands[0]
        if name == "where":
            condition, a, b = operands
            return self._simplify_choice(condition, a, b, dtype)
        if dtype != BOOL or any(x.dtype != BOOL for x in operands):
            return None
        if name == "bitwise_not":
            return self.negated(operands[0])
        if name in ("bitwise_and", "bitwise_or"):
            neutral = name == "bitwise_and"  # `x & True` and `x | False` are both x.
            for known, other in operands, operands[::-1]:
                if known.number is not None:
                    return other if known.number == neutral else known
        return None

    def _simplify_choice(self, condition: Term, a: Term, b: Term, dtype: torch.dtype) -> Term | None:
        """Simplify `where(condition, a, b)`. A fill value goes last, which is the lower one if both are constants."""
        if condition.number is not None:
            return self.apply("copy", a if condition.number else b, dtype=dtype)
        if dtype == BOOL and (a.number, b.number) in ((1, 0), (0, 1)):
            return condition if a.number else self.negated(condition)
        if a.number is not None and (b.number is None or a.number < b.number):
            return self.apply("where", self.negated(condition), b, a, dtype=dtype)
        return None

    def _fold(self, name: str, operands: tuple[Term, ...], dtype: torch.dtype) -> Term | None:
        """Compute a function of positions, of constants, or of one choice between constants, while compiling."""
        function = FUNCTIONS[name]
        positions = [(x.value, x.dtype) for x in operands if isinstance(x, Position)]
        are_positions = dtype in POSITION_TYPES and len(positions) == len(operands)
        if are_positions and (value := folded(name, positions, dtype)) is not None:
            return self.position(value, dtype)
        if function.asserts or function.divides or function.rule is TypeRule.BITS or name in ("where", "philox"):
            return None
        unknown = [x for x in operands if x.number is None]
        if unknown:
            return self._fold_choice(name, operands, unknown[0], dtype) if len(unknown) == 1 else None
        types = function.operand_types([x.dtype for x in operands], dtype)
        given = [torch.tensor(x.number, dtype=x.dtype, device="cpu") for x in operands]
        result = function.reference(*(x.to(working_type) for x, working_type in zip(given, types, strict=True)))
        return self.literal(result.to(dtype).item(), dtype)

    def _fold_choice(self, name: str, operands: tuple[Term, ...], unknown: Term, dtype: torch.dtype) -> Term | None:
        """Apply a function to both constants of a choice, so that `(1 - c.float()) * -1e9` is `where(c, 0, -1e9)`."""
        choice = unknown.call_of("where")
        if name == "copy" and unknown.dtype == BOOL and dtype != BOOL:
            choice = unknown, self.literal(True, BOOL), self.literal(False, BOOL)
        if not _is_between_constants(choice):
            return None
        results = []
        for case in choice[1:]:
            value = self.apply("copy", case, dtype=unknown.dtype)
            results.append(self.apply(name, *(value if x is unknown else x for x in operands), dtype=dtype))
        return self.apply("where", choice[0], *results, dtype=dtype)

    def _simplify_score(self, name: str, operands: tuple[Term, ...]) -> Term | None:
        """Put the score first in a sum or a product, turn added masks into choices, and move factors outwards."""
        if (quick := FUNCTIONS[name].quick) is not None:
            return self.apply(quick.name, *operands)
        first, last = operands[0], operands[-1]
        choice = last.call_of("where")
        match name:
            case "add" | "mul" if not first.products:
                return self.apply(name, last, first)
            case "div" | "quick_div" if last.number and is_moderate(last.number):
                return self.apply("mul", first, self.literal(1 / last.number))
            case "mul" if first.dtype == F32:
                return self._product(first, last)
            case "add" | "sub" if last.number == 0:
                return self.apply("copy", first)
            case "sub" if last.dtype.is_floating_point and _is_between_constants(choice):
                return self.apply("add", first, self.apply("neg", last, dtype=last.dtype))
            case "add" if choice and (choice[1].number, choice[2].number) == (0, -math.inf):
                return self.apply("where", choice[0], first, self.literal(-math.inf))
            case "where" if last.number in (-math.inf, 0):  # A positive factor changes neither of these fill values.
                rest, factor = self.without_factor(operands[1])
                if factor > 0 and rest is not operands[1]:
                    return self.apply("mul", self.apply("where", first, rest, last), self.literal(factor))
        return None

    def _product(self, score: Term, other: Term) -> Term:
        """Multiply, with all constant factors merged into the outermost one: `(a * 2) * (b * 3)` is `(a * b) * 6`."""
        rest, factor = self.without_factor(score)
        if other.number and is_moderate(other.number):
            factor *= other.number
        else:
            other, other_factor = self.without_factor(other)
            rest, factor = self.make(Applied, F32, (rest, other), "mul"), factor * other_factor
        return rest if factor == 1 else self.make(Applied, F32, (rest, self.literal(factor)), "mul")

    def without_factor(self, score: Term) -> tuple[Term, float]:
        """Split `x * 0.125` into `x` and 0.125. A score that has no such factor gives itself and 1."""
        if score.call_of("mul") and score.products:
            rest, factor = score.operands
            if score.dtype == rest.dtype == F32 and factor.number and is_moderate(factor.number):
                return rest, float(factor.number)
        return score, 1.0


def _joined_by(name: str, condition: Term) -> list[Term]:
    """Return the distinct operands of nested calls of `name`, in order: a, b and c for `(a & b) & (a & c)`."""
    found, seen, pending = [], set[Term](), [condition]
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if operands := part.call_of(name):
            pending += reversed(operands)
        else:
            found.append(part)
    return found


def _is_between_constants(choice: tuple[Term, ...]) -> bool:
    """Return whether these are the operands of a `where` that chooses between two constants."""
    return bool(choice) and all(case.number is not None for case in choice[1:])


def is_moderate(number: Number) -> bool:
    """Return whether two such factors can be merged with no overflow or underflow in fp32."""
    return 1e-12 < abs(number) < 1e12
