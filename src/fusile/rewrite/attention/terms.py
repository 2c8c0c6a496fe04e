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
    dtype: torch.dtype
    operands: tuple[Term, ...]

    @cached_property
    def vars(self) -> frozenset[Var]:
        own = self.value.vars if isinstance(self, Position | Load) else frozenset[Var]()
        return own.union(*(x.vars for x in self.operands))

    @cached_property
    def products(self) -> frozenset[Product]:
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
        if isinstance(self, Position):
            return self.value.value
        return self.constant if isinstance(self, Literal) else None


@dataclass(frozen=True, eq=False)
class Literal(Term):
    constant: Number


@dataclass(frozen=True, eq=False)
class Position(Term):
    """An integer or a condition that is computed from the coordinates alone."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Load(Term):
    """The element at the offset `value` of a tensor, after so many writes. Each of `lookups` stands for an operand."""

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
    function: str


@dataclass(frozen=True, eq=False)
class Weight(Term):
    """An element of a call of `weights`. The operands are the score, the row's peak and the logarithm of its total."""


@dataclass(frozen=True, eq=False)
class Tiled(Term):
    """It is its first operand, and its second in full tiles. See `ByTile`."""


_T = TypeVar("_T", bound=Term)


class Terms:
    """Builds terms."""

    def __init__(self) -> None:
        self._interned: dict[object, Any] = {}

    def make(self, kind: type[_T], dtype: torch.dtype, operands: tuple[Term, ...], *fields: Any) -> _T:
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
        if any(x.products for x in operands):
            if dtype in HALVES:
                name, dtype = "rough_tanh" if name == "tanh" else name, F32
            found = self._of_scores(name, operands, dtype)
        else:
            found = self._of_others(name, operands, dtype)
        return found or self._of_any(name, operands, dtype) or self.make(Applied, dtype, operands, name)

    def negated(self, condition: Term) -> Term:
        if isinstance(condition, Position) and (opposite := negation(condition.value)) is not None:
            return self.position(opposite)
        if inner := condition.call_of("bitwise_not"):
            return inner[0]
        if either := condition.call_of("bitwise_or"):
            return self.all_of(list(map(self.negated, either)))
        return self.make(Applied, BOOL, (condition,), "bitwise_not")

    def all_of(self, conditions: list[Term]) -> Term:
        return reduce(lambda a, b: self.apply("bitwise_and", a, b, dtype=BOOL), conditions, self.literal(True, BOOL))

    def conjuncts(self, condition: Term) -> list[Term]:
        if both := condition.call_of("bitwise_and"):
            return [part for x in both for part in self.conjuncts(x)]
        if isinstance(condition, Position):
            return list(map(self.position, comparisons(condition.value)))
        return [condition]

    def rewritten(self, term: Term, change: Callable[[Term], Term | None]) -> Term:
        """Rebuild a term from the leaves up. `change` sees each rebuilt part, and may give another in its place."""
        done: dict[Term, Term] = {}

        def visit(part: Term) -> Term:
            if part not in done:
                new = part
                if isinstance(part, Applied):
                    new = self.apply(part.function, *map(visit, part.operands), dtype=part.dtype)
                done[part] = change(part) or change(new) or new
            return done[part]

        return visit(term)

    def assuming(self, term: Term, values: Mapping[Term, Term]) -> Term:
        def value(part: Term) -> Term | None:
            if isinstance(part, Position) and part.dtype == BOOL and len(each := self.conjuncts(part)) > 1:
                return self.all_of([values.get(x, x) for x in each])
            return values.get(part)

        return self.rewritten(term, value)

    def _of_any(self, name: str, operands: tuple[Term, ...], dtype: torch.dtype) -> Term | None:
        first = operands[0]
        if name == "copy" and first.dtype == dtype:
            return first
        if name == "where":
            condition, a, b = operands
            if condition.number is not None:
                return self.apply("copy", a if condition.number else b, dtype=dtype)
            if dtype == BOOL and (a.number, b.number) in ((1, 0), (0, 1)):
                return condition if a.number else self.negated(condition)
            if a.number is not None and (b.number is None or a.number < b.number):  # The fill value goes last.
                return self.apply("where", self.negated(condition), b, a, dtype=dtype)
        if dtype == BOOL and all(x.dtype == BOOL for x in operands):
            if name == "bitwise_not":
                return self.negated(first)
            for known, other in (operands, operands[::-1]) if name in ("bitwise_and", "bitwise_or") else ():
                if known.number is not None:
                    return other if known.number == (name == "bitwise_and") else known
        return None

    def _of_others(self, name: str, operands: tuple[Term, ...], dtype: torch.dtype) -> Term | None:
        """Fold constants, and arithmetic on positions. A function of a choice between constants is such a choice."""
        function = FUNCTIONS[name]
        if dtype in POSITION_TYPES and all(isinstance(x, Position) for x in operands):
            values = [(x.value, x.dtype) for x in operands if isinstance(x, Position)]
            if (value := folded(name, values, dtype)) is not None:
                return self.position(value, dtype)
        if function.asserts or function.divides or function.rule is TypeRule.BITS or name in ("where", "philox"):
            return None
        unknown = [x for x in operands if x.number is None]
        if not unknown:
            types = function.operand_types([x.dtype for x in operands], dtype)
            given = (
                torch.tensor(x.number, dtype=x.dtype, device="cpu").to(t) for x, t in zip(operands, types, strict=True)
            )
            return self.literal(function.reference(*given).to(dtype).item(), dtype)
        choice = unknown[0].call_of("where")
        if unknown[0].dtype == BOOL and name == "copy" and dtype != BOOL:
            choice = unknown[0], self.literal(True, BOOL), self.literal(False, BOOL)
        if len(unknown) == 1 and choice and None not in (choice[1].number, choice[2].number):
            cases = (self.apply("copy", case, dtype=unknown[0].dtype) for case in choice[1:])
            results = (
                self.apply(name, *(case if x is unknown[0] else x for x in operands), dtype=dtype) for case in cases
            )
            return self.apply("where", choice[0], *results, dtype=dtype)
        return None

    def _of_scores(self, name: str, operands: tuple[Term, ...], dtype: torch.dtype) -> Term | None:
        if dtype != F32:
            return None
        if (quick := FUNCTIONS[name].quick) is not None:
            return self.apply(quick.name, *operands)
        if name in ("add", "mul") and not operands[0].products:
            return self.apply(name, *operands[::-1])
        score, last = operands[0], operands[-1]
        if name in ("div", "quick_div") and is_moderate(last.number):
            return self.apply("mul", score, self.literal(1 / float(last.number or 1)))
        if name == "mul" and score.dtype == F32:
            (rest, factor), (other, other_factor) = map(self.without_factor, operands)
            if is_moderate(last.number):
                other_factor = float(last.number or 1)
            else:
                rest = self.make(Applied, F32, (rest, other), "mul")
            factor *= other_factor
            return rest if factor == 1 else self.make(Applied, F32, (rest, self.literal(factor)), "mul")
        if name in ("add", "sub") and last.number == 0:
            return self.apply("copy", score)
        if (
            name == "add"
            and (choice := last.call_of("where"))
            and (choice[1].number, choice[2].number) == (0, -math.inf)
        ):
            return self.apply("where", choice[0], score, self.literal(-math.inf))
        if name == "where" and last.number in (-math.inf, 0):
            rest, factor = self.without_factor(operands[1])
            if factor > 0 and rest is not operands[1]:
                return self.apply("mul", self.apply("where", score, rest, last), self.literal(factor))
        return None

    def without_factor(self, score: Term) -> tuple[Term, float]:
        """Split `x * 0.125` into `x` and 0.125."""
        product = score.call_of("mul")
        if product and score.products and score.dtype == product[0].dtype == F32 and is_moderate(product[1].number):
            return product[0], float(product[1].number or 1)
        return score, 1.0


def is_moderate(number: Number | None) -> bool:
    """Return whether a few such factors can be merged with no overflow or underflow."""
    return number is not None and 1e-6 < abs(number) < 1e6
