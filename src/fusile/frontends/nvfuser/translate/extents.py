"""Tracks what is known about the sizes during one translation of a definition."""

from collections.abc import Mapping

from fusile.errors import DefinitionError
from fusile.ir.expr import Expr, Var, const, less, symbol


class Extents:
    """Answers questions about sizes, such as whether an axis is a broadcast or a slice's bound must be clamped.

    `hints` gives the value of every symbol for the current inputs. With it each question has an answer, but only for
    those values, so a definition is translated anew for each set of sizes. Without it, as while recording, an answer
    may be None.
    """

    def __init__(self, hints: dict[Var, int] | None = None, known: Mapping[Var, Expr] | None = None) -> None:
        self.hints = hints
        # These symbols are known to equal another expression. The next translation starts with those equalities.
        self.known = dict(known or {})
        self.matched: list[tuple[Expr, Expr]] = []
        self._minima: dict[frozenset[Expr], Var] = {}

    def value(self, e: Expr) -> int | None:
        return e.value if self.hints is None else int(e.evaluate(self.hints))

    def show(self, e: Expr) -> str:
        return str(e if (value := self.value(e)) is None else value)

    def extent(self, e: Expr) -> Expr:
        """Return `e` as the size of an axis. Sizes of 0 and 1 become constants."""
        if (value := self.value(e)) is not None and value < 0:
            raise DefinitionError(f"an axis would have the size {value}")
        return const(value) if value is not None and value <= 1 else e

    def may_be_less(self, a: Expr | int, b: Expr | int) -> bool:
        return self.value(less(a, b)) != 0

    def is_less(self, a: Expr | int, b: Expr | int) -> bool:
        return self.value(less(a, b)) == 1

    def least(self, a: Expr, b: Expr) -> Expr:
        """Return the minimum of two sizes.

        If it cannot be decided, it becomes a new symbol. As a formula, it would double in length with each slice of a
        slice.
        """
        if not self.may_be_less(a, b) or not self.may_be_less(b, a):
            return a if self.may_be_less(a, b) else b
        new = symbol(f"min{len(self._minima)}", min(a.lo, b.lo), min(a.hi, b.hi))
        return self._minima.setdefault(frozenset([a, b]), new).substitute(self.known)

    def match(self, a: Expr, b: Expr, what: str) -> None:
        """Demand that two sizes be equal."""
        if a is b:
            return
        if self.value(a - b):
            raise DefinitionError(f"{what} has the sizes {self.show(a)} and {self.show(b)}, which must be equal")
        self.matched.append((a, b))
        a, b = a.substitute(self.known), b.substitute(self.known)
        for v, e in (b, a), (a, b):
            if isinstance(v, Var) and v not in e.vars:
                self.known = {u: old.substitute({v: e}) for u, old in self.known.items()} | {v: e}
                return
