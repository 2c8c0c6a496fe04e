"""Proves that an expression is not negative. The simplifier and the lowering rest on that one question."""

from __future__ import annotations

import math
from functools import lru_cache

from fusile.ir.expr.nodes import (
    MEMO,
    Atom,
    Expr,
    Extremum,
    Minimum,
    Monomial,
    Quotient,
    Remainder,
    Var,
    const,
    polynomial,
    product,
    symbol,
    total,
    without,
)

MOST_PROOF_TERMS = 256  # A proof multiplies out no more terms than this.
MOST_PROOF_CASES = 32  # A proof tells apart no more combinations of the operands of minima and maxima than this.


@lru_cache(MEMO)
def nonnegative(e: Expr) -> bool:
    """Return whether `e >= 0` can be proven, from ranges and from each index being below its extent."""
    if e.lo >= 0 or e.hi < 0:
        return e.lo >= 0
    if _holds_by_cases(e):
        return True
    if not e.sizes:
        return False
    least = -_at_most(-e)
    if least is not e and _holds_by_cases(least):
        return True
    if _terms_when_shifted(least) > MOST_PROOF_TERMS:
        return _positive_terms_dominate(least)
    # With n >= 2 written as n' + 2, the terms of n * m - 2 * m cancel to n' * m, whose range starts at zero.
    return least.substitute({s: symbol(s.text, 0) + s.lo for s in least.sizes if s.lo > 0}).lo >= 0


def _holds_by_cases(e: Expr) -> bool:
    """Prove `e >= 0` by putting each operand of a minimum or maximum in its place.

    One operand is enough where the extremum helps: `max(a, b) - a` holds since `a - a` does. Where it hurts, as in
    `c - max(a, b)`, the proof must succeed for all of them.
    """
    lone = [(m[0], k) for m, k in e.terms.items() if len(m) == 1 and isinstance(m[0], Extremum)]
    if not lone or _cases(e) > MOST_PROOF_CASES:
        return False
    atom, k = min(lone, key=lambda term: term[0].sign * term[1])  # Those that need all operands go first.
    rest = polynomial(e.terms | {(atom,): 0})
    proofs = (nonnegative(rest + operand * k) for operand in atom.operands)
    return any(proofs) if atom.sign * k > 0 else all(proofs)


def _cases(e: Expr) -> int:
    """Count the ways in which `_holds_by_cases` could replace all the minima and maxima of `e`."""
    lone = (m[0] for m in e.terms if len(m) == 1 and isinstance(m[0], Extremum))
    return math.prod(sum(map(_cases, atom.operands)) for atom in lone)


def _terms_when_shifted(e: Expr) -> int:
    """Bound the number of terms, at any depth, that `e` has once each size `n` is replaced by `n + c`."""
    sums = {e, *(operand for atom in e.atoms() for operand in atom.operands)}
    return sum(2 ** len(monomial) for part in sums for monomial in part.terms)


def _positive_terms_dominate(e: Expr) -> bool:
    """Prove `e >= 0` without multiplying anything out, by paying for each negative term with a multiple of it.

    For example, `a * b * c - 2 * a * b` holds if `c` is at least 2.
    """
    if any(atom.lo < 0 for monomial in e.terms for atom in monomial):
        return False
    terms = dict(e.terms)
    for owed in sorted((m for m, k in terms.items() if k < 0), key=len, reverse=True):
        for monomial in sorted((m for m, k in terms.items() if k > 0), key=len):
            if terms[owed] < 0 and (rest := without(monomial, owed)) is not None:
                terms[owed] += terms.pop(monomial) * math.prod(atom.lo for atom in rest)
        if terms[owed] < 0:
            return False
    return True


def _at_most(e: Expr) -> Expr:
    """Return an upper bound of `e` in terms of sizes alone."""

    def greatest(atom: Atom) -> Expr:
        if isinstance(atom, Var) and atom.extent is not None:
            return atom.extent - 1
        if isinstance(atom, Remainder) and atom.operands[1].is_size:
            return atom.operands[1] - 1
        if isinstance(atom, Quotient) and atom.operands[1].is_size:
            return _at_most(atom.operands[0]) // atom.operands[1]
        if isinstance(atom, Minimum) and (limit := next((x for x in atom.operands if x.is_size), None)) is not None:
            return limit
        return const(atom.hi)

    def bound(monomial: Monomial, k: int) -> Expr:
        if any(a.lo < 0 for a in monomial):
            return const(polynomial({monomial: k}).hi)
        factors: list[Expr] = []
        for atom in monomial:
            if atom.is_size:
                factors.append(atom)
            else:
                factors.append(greatest(atom) if k > 0 else const(atom.lo))
        return k * product(factors)

    return total(bound(m, k) for m, k in e.terms.items())


def is_below(e: Expr, limit: Expr) -> bool:
    """Return whether `0 <= e < limit` can be proven."""
    return nonnegative(e) and nonnegative(limit - e - 1)
