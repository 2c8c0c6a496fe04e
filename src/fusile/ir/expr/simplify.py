"""Builds sums, products, quotients, extrema and comparisons in their simplest form. The operators of `Expr` call it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

from fusile.ir.expr.nodes import (
    FALSE,
    MEMO,
    ONE,
    TRUE,
    ZERO,
    Atom,
    Expr,
    Extremum,
    Factor,
    Negative,
    Quotient,
    Remainder,
    Terms,
    Var,
    index,
    make_atom,
    polynomial,
    product,
    without,
)
from fusile.ir.expr.proofs import is_below, nonnegative

LONGEST_EXPANSION = 128  # A product of sizes stays factored if it would have more atoms than this, multiplied out.


@lru_cache(MEMO)
def substitute(e: Expr, pairs: tuple[tuple[Var, Expr], ...]) -> Expr:
    mapping = dict(pairs)
    if isinstance(e, Var):
        return mapping[e] if e in mapping or e.extent is None else index(e.text, e.extent.substitute(mapping))
    if isinstance(e, Atom):
        return e.rebuild(*(operand.substitute(mapping) for operand in e.operands))
    return _combine(k * product(a.substitute(mapping) for a in m) for m, k in e.terms.items())


@lru_cache(MEMO)
def add(a: Expr, b: Expr) -> Expr:
    return _combine((a, b))


def _combine(parts: Iterable[Expr]) -> Expr:
    """Add the parts, and put the digits of a number together again.

    The sum `x // c * c + x % c` becomes `x`, and `x // c % d * c + x % c` becomes `x % (c * d)`. This is what cancels a
    split of an axis against a later merge.
    """
    terms: Terms = {}
    for part in parts:
        for monomial, k in part.terms.items():
            terms[monomial] = terms.get(monomial, 0) + k
    if len(terms) <= 1:
        return polynomial(terms)
    digits = [(m, a) for m, k in terms.items() if k for a in m if isinstance(a, Remainder)]
    for monomial, low in digits:
        x, c = low.operands
        weight = polynomial({without(monomial, (low,)) or (): terms[monomial]})
        candidates = [(x // c, None)] + [(a, a.operands[1]) for _, a in digits if a is not low]
        for high, d in candidates:
            wanted = (high * c * weight).terms
            present = all(terms.get(m) == k for m, k in wanted.items() if m) and monomial not in wanted
            if present and high.value is None and (d is None or x // c % d is high):
                rest = {m: k for m, k in terms.items() if m != monomial and m not in wanted}
                rest[()] = terms.get((), 0) - wanted.get((), 0)
                return _combine((polynomial(rest), weight * (x if d is None else x % (c * d))))
        # A remainder may have been simplified apart from its quotient: `(x % 12 + y) % 3` becomes `(x + y) % 3`.
        for high in (m[0] for m in terms if len(m) == len(monomial) == 1 and isinstance(m[0], Quotient)):
            whole, divisor = high.operands
            if divisor is c and c.value and terms[(high,)] == terms[monomial] * c.value and whole % c is low:
                return _combine((polynomial(terms | {monomial: 0, (high,): 0}), weight * whole))
    return polynomial(terms)


@lru_cache(MEMO)
def multiply(a: Expr, b: Expr) -> Expr:
    expanded = a.length * len(b.terms) + b.length * len(a.terms)
    if a.is_size and b.is_size and expanded > max(LONGEST_EXPANSION, a.length + b.length):
        a, b = factor(a), factor(b)
    terms: Terms = {}
    for left, j in a.terms.items():
        for right, k in b.terms.items():
            atoms = left + tuple(x for x in right if not (isinstance(x, Negative) and x in left))
            monomial = tuple(sorted(atoms, key=lambda x: (x.is_size, x.text, x.hi)))
            terms[monomial] = terms.get(monomial, 0) + j * k
    return polynomial(terms)


def factor(e: Expr) -> Expr:
    return make_atom(Factor, e) if len(e.terms) > 1 else e


def extremum(kind: type[Extremum], operands: tuple[Expr, ...]) -> Expr:
    """Flatten nested extrema of one kind, and drop each operand that another is proven to beat."""
    kept: list[Expr] = []
    for new in (x for e in operands for x in (e.operands if isinstance(e, kind) else (e,))):
        if not any(nonnegative((old - new) * kind.sign) for old in kept):
            kept = [old for old in kept if not nonnegative((new - old) * kind.sign)]
            kept.append(new)
    return kept[0] if len(kept) == 1 else make_atom(kind, *sorted(kept, key=lambda e: (e.is_size, e.text)))


def _long_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return some q and r with `a = q * b + r`, moving as many terms into q as possible.

    The range of r is not bounded.
    """
    lead, c = next(iter(b.terms.items()))
    quotient: Terms = {}
    for monomial, k in a.terms.items():
        rest = without(monomial, lead)
        if rest is not None and (k % c == 0 or (b.value is not None and (k > c or not monomial))):
            quotient[rest] = k // c
    q = polynomial(quotient)
    taken = (q * b).terms
    r = polynomial({m: a.terms.get(m, 0) - taken.get(m, 0) for m in (*a.terms, *taken)})
    return (q, r) if len(r.terms) <= len(a.terms) else (ZERO, a)


def _radices(e: Expr, bound: Expr | None = None) -> Iterator[Expr]:
    """Yield the common divisors of `bound` and of the first term of `e`, then of the first two terms, and so on.

    For `i * 64 + j * 8 + k` they are 64 and 8. Each is a candidate for splitting `e` into a high and a low digit.
    """
    if bound is not None and len(bound.terms) > 1:
        return
    common, g = next(iter(bound.terms.items())) if bound is not None else (None, 0)
    for monomial, k in e.terms.items():
        if monomial:
            sizes = dict.fromkeys(a for a in monomial if a.is_size and a.lo > 0)
            common, g = tuple(a for a in sizes if common is None or a in common), math.gcd(g, k)
            if (radix := polynomial({common: g})) is ONE:
                return
            yield radix


@lru_cache(MEMO)
def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the simplified quotient and remainder.

    With `j < 8`, `i * 8 + j` divided by 32 gives `i // 4` and `i % 4 * 8 + j`.
    """
    if b.hi < 1:
        raise ValueError(f"cannot divide {a} by {b}: a divisor must be positive")
    q, r = _long_division(a, b)
    if is_below(r, b):
        return q, r
    if is_below(r + b, b):
        return q - 1, r + b
    for radix in _radices(r, b):
        high, low = _long_division(r, radix)
        if radix is not b and is_below(low, radix):
            high_q, high_r = divide(high, _long_division(b, radix)[0])
            return q + high_q, high_r * radix + low
    if b.value and r.lo < 0 and not r.sizes:  # C divides a number that is never negative with less work.
        shift = r.lo // b.value
        q, r = q + shift, polynomial(r.terms | {(): r.terms.get((), 0) - shift * b.value})
    return q + _quotient(r, b), _remainder(r, b)


def _quotient(a: Expr, b: Expr) -> Expr:
    shift = a.terms.get((), 0)
    if isinstance(inner := a - shift, Quotient):
        x, c = inner.operands
        return (x + shift * c) // (c * b)
    if isinstance(inner, Extremum):  # Division keeps the order, and each operand may simplify on its own.
        return inner.rebuild(*((operand + shift) // b for operand in inner.operands))
    if isinstance(a, Remainder) and a.operands[1] % b is ZERO:
        x, c = a.operands
        return x // b % (c // b)
    return make_atom(Quotient, a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    for monomial, k in a.terms.items():
        if len(monomial) == 1 and isinstance(inner := monomial[0], Remainder):
            x, c = inner.operands
            j = a.terms.get((high,), 0) if isinstance(high := x // c, Quotient) else 0
            if (k * c - j) % b is ZERO:  # Then k (x % c) + j (x // c) leaves the same remainder as k x.
                return _combine((polynomial(a.terms | {monomial: 0}), -j * high, k * x)) % b
    quotient = make_atom(Quotient, a, b)
    return make_atom(Remainder, a, b) if quotient.value is None else a - quotient * b


@lru_cache(MEMO)
def negative(e: Expr) -> Expr:
    """Return the simplified condition `e < 0`. A low digit cannot change the sign, so it is dropped."""
    if nonnegative(e):
        return FALSE
    if nonnegative(-e - 1):
        return TRUE
    for radix in _radices(e):
        high, low = _long_division(e, radix)
        if is_below(low, radix):
            return negative(high)
    return make_atom(Negative, e)
