"""Integer expressions: polynomials over variables, quotients, remainders, minima, maxima and comparisons.

Expressions are interned, so `is` is equality, and are simplified as they are built. Each knows its range.
Division rounds down, as in Python, and its divisor must be positive. A condition is 0 or 1, and a
conjunction is a product of conditions.

Every step that could take exponential work has a budget. Past it, a proof answers "not proven" and a product stays
unexpanded, so the expression is still right but less simplified. The budgets depend only on the expressions, and
never on time or on what is cached, so that equal inputs always give the same expression.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar, NoReturn, TypeVar

Monomial = tuple["Atom", ...]
Terms = dict[Monomial, int]
Range = tuple[int, int]
_N = TypeVar("_N", "Expr", int)

LARGEST_SIZE = 2**62
_MEMO = 1 << 16

LONGEST_EXPANSION = 128  # A product of sizes stays factored if it would have more atoms than this, multiplied out.
MOST_PROOF_TERMS = 256  # A proof multiplies out no more terms than this.
MOST_PROOF_CASES = 32  # A proof tells apart no more combinations of the operands of minima and maxima than this.


class Expr:
    """A sum of terms, each of which is an integer coefficient times a product of atoms."""

    terms: Terms  # The constant term has the empty monomial.
    lo: int  # The value is always between `lo` and `hi`, inclusive.
    hi: int
    vars: frozenset[Var]
    sizes: frozenset[Var]  # These are the size symbols among `vars` and in their extents.
    value: int | None  # This is None unless the expression is a constant.
    text: str  # The text is valid Python.
    length: int  # The text has this many atoms, counting a shared one each time that it appears.

    def __add__(self, other: Expr | int) -> Expr:
        return _add(self, expr(other))

    def __sub__(self, other: Expr | int) -> Expr:
        return _add(self, -expr(other))

    def __rsub__(self, other: int) -> Expr:
        return _add(const(other), -self)

    def __mul__(self, other: Expr | int) -> Expr:
        return _multiply(self, expr(other))

    def __neg__(self) -> Expr:
        return _multiply(self, const(-1))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divmod(self, expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divmod(self, expr(other))[1]

    __radd__ = __add__
    __rmul__ = __and__ = __mul__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the expression {self} has no truth value; compare it with `is`")

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled expression is interned like any other."""
        return _polynomial, (self.terms,)

    @property
    def is_size(self) -> bool:
        """Return whether the value depends on no index, and so is known before a launch."""
        return self.vars <= self.sizes

    def atoms(self) -> Iterator[Atom]:
        """Yield every atom at any depth, each after its operands."""
        for monomial in self.terms:
            for atom in monomial:
                for operand in atom.operands:
                    yield from operand.atoms()
                yield atom

    def substitute(self, mapping: Mapping[Var, Expr]) -> Expr:
        used = tuple((v, e) for v, e in mapping.items() if v is not e and (v in self.vars or v in self.sizes))
        return _substitute(self, used) if used else self

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """Compute the value, given an integer or an integer tensor for each variable."""
        result = 0
        for monomial, k in self.terms.items():  # These are plain loops, since compiling spends much of its time here.
            for atom in monomial:
                k = k * atom.compute(values)
            result = result + k
        return result


class Atom(Expr):
    """A factor that the polynomial arithmetic does not look into, such as a variable or a quotient."""

    operands: tuple[Expr, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _atom, (type(self), *self.operands)

    def rebuild(self, *operands: Expr) -> Expr:
        raise NotImplementedError

    def compute(self, values: Mapping[Var, Any]) -> Any:
        raise NotImplementedError

    @staticmethod
    def range(*operands: Range) -> Range:
        raise NotImplementedError


class Var(Atom):
    """An index, which lies in [0, extent), or a size symbol, which has no extent."""

    extent: Expr | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _variable, (self.text, (self.lo, self.hi), self.extent)

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return values[self]


class Quotient(Atom):
    def rebuild(self, *operands: Expr) -> Expr:
        return operands[0] // operands[1]

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return self.operands[0].evaluate(values) // self.operands[1].evaluate(values)

    @staticmethod
    def range(*operands: Range) -> Range:
        corners = [a // max(b, 1) for a in operands[0] for b in operands[1]]
        return min(corners), max(corners)


class Remainder(Atom):
    def rebuild(self, *operands: Expr) -> Expr:
        return operands[0] % operands[1]

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return self.operands[0].evaluate(values) % self.operands[1].evaluate(values)

    @staticmethod
    def range(*operands: Range) -> Range:
        (lo, hi), (_, divisor) = operands
        return 0, min(hi, divisor - 1) if lo >= 0 else divisor - 1


class Negative(Atom):
    """The condition that its operand is below zero."""

    def rebuild(self, *operands: Expr) -> Expr:
        return less(operands[0], 0)

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return self.operands[0].evaluate(values) < 0

    @staticmethod
    def range(*operands: Range) -> Range:
        return 0, 1

    def sides(self) -> tuple[Expr, Expr]:
        """Return `left` and `right` such that the condition is `left < right`, with no minus sign."""
        left = _polynomial({m: k for m, k in self.operands[0].terms.items() if k > 0})
        return left, _polynomial({m: -k for m, k in self.operands[0].terms.items() if k < 0})


class Extremum(Atom):
    """The largest or the least of two or more operands. `sign` is 1 for a maximum, and -1 for a minimum."""

    sign: ClassVar[int]

    def rebuild(self, *operands: Expr) -> Expr:
        return _extremum(type(self), operands)

    def compute(self, values: Mapping[Var, Any]) -> Any:
        best, *others = (operand.evaluate(values) for operand in self.operands)
        for other in others:  # This form works on tensors too, where Python's `max` does not.
            best = best + (other - best) * ((other - best) * self.sign > 0)
        return best


class Maximum(Extremum):
    sign = 1

    @staticmethod
    def range(*operands: Range) -> Range:
        return max(lo for lo, _ in operands), max(hi for _, hi in operands)


class Minimum(Extremum):
    sign = -1

    @staticmethod
    def range(*operands: Range) -> Range:
        return min(lo for lo, _ in operands), min(hi for _, hi in operands)


class Factor(Atom):
    """A sum of sizes that stays in parentheses. Multiplied out, ten padded sizes would give 1,024 terms."""

    def rebuild(self, *operands: Expr) -> Expr:
        return _factor(operands[0])

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return self.operands[0].evaluate(values)

    @staticmethod
    def range(*operands: Range) -> Range:
        return operands[0]


# Interning

_E = TypeVar("_E", bound=Expr)
_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _intern(key: object, new: _E, text: str, bounds: Range, parts: Iterable[Expr]) -> _E:
    new.text, (new.lo, new.hi), new.value = text, bounds, bounds[0] if bounds[0] == bounds[1] else None
    new.length = int(isinstance(new, Atom))
    for part in parts:
        new.vars, new.sizes = new.vars | part.vars, new.sizes | part.sizes
        new.length += part.length
    with _interning:
        return _interned.setdefault(key, new)  # type: ignore[no-any-return]


Expr.vars = Expr.sizes = frozenset()


def _variable(name: str, bounds: Range, extent: Expr | None) -> Var:
    key = (name, bounds, extent)
    if (found := _interned.get(key)) is None:
        new = Var()
        new.terms, new.operands, new.extent, new.vars = {(new,): 1}, (), extent, frozenset([new])
        new.sizes = new.vars if extent is None else extent.sizes
        found = _intern(key, new, name, bounds, ())
    return found


def _atom(kind: type[Atom], *operands: Expr) -> Expr:
    if (found := _interned.get((kind, operands))) is None:
        lo, hi = kind.range(*((e.lo, e.hi) for e in operands))
        if kind is Quotient and lo < 0 and operands[0].sizes and nonnegative(operands[0]):
            lo = 0  # With dynamic sizes, the range of `n - 1 - i` does not show that it is never negative.
        if lo == hi:
            return const(lo)
        new = kind()
        new.terms, new.operands = {(new,): 1}, operands
        if isinstance(new, Negative):
            text = "({} < {})".format(*new.sides())
        elif isinstance(new, Extremum):
            text = f"{'max' if kind is Maximum else 'min'}({', '.join(e.text for e in operands)})"
        elif isinstance(new, Factor):
            text = f"({operands[0]})"
        else:
            a, b = (e.text if isinstance(e, Atom) or e.value is not None else f"({e})" for e in operands)
            text = f"({a} {'//' if kind is Quotient else '%'} {b})"
        found = _intern((kind, operands), new, text, (lo, hi), operands)
    return found


def _polynomial(terms: Terms) -> Expr:
    terms = {m: k for m, k in terms.items() if k}
    if len(terms) == 1:
        ((monomial, k),) = terms.items()
        if k == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(terms.items())
    if (found := _interned.get(key)) is None:
        new = Expr()
        new.terms = {m: terms[m] for m in sorted(terms, key=lambda m: _rank(m, terms[m]))}
        ranges = [_term_range(m, k, lambda a: (a.lo, a.hi)) for m, k in terms.items()]
        bounds = sum(lo for lo, _ in ranges), sum(hi for _, hi in ranges)
        found = _intern(key, new, render(new, str), bounds, (a for m in terms for a in m))
    return found


def _rank(monomial: Monomial, k: int) -> tuple[bool, int, int, list[str]]:
    """Return the key that orders terms by falling stride, with the constant last."""
    return not monomial, -sum(a.is_size for a in monomial), -abs(k), [a.text for a in monomial]


def _term_range(monomial: Monomial, k: int, range_of: Callable[[Atom], Range]) -> Range:
    lo = hi = k
    for atom in monomial:
        corners = [a * b for b in range_of(atom) for a in (lo, hi)]
        lo, hi = min(corners), max(corners)
    return lo, hi


def render(e: Expr, atom: Callable[[Atom], str]) -> str:
    """Write `e` as a sum of products, with each atom written by `atom`."""
    text = ""
    for monomial, k in sorted(e.terms.items(), key=lambda term: term[1] < 0):
        factors = [atom(a) for a in monomial]
        if abs(k) != 1 or not monomial:
            factors.append(str(abs(k)))
        if text:
            text += " - " if k < 0 else " + "
        elif k < 0:
            text = "-"
        text += " * ".join(factors)
    return text or "0"


# Constructors


@lru_cache(_MEMO)
def const(value: int) -> Expr:
    return _polynomial({(): int(value)})


def expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


ZERO = FALSE = _polynomial({})
ONE = TRUE = _polynomial({(): 1})


def symbol(name: str, lo: int = 1, hi: int = LARGEST_SIZE) -> Var:
    """Return a size that is known only at run time, and lies in [lo, hi]."""
    return _variable(name, (lo, hi), None)


def index(name: str, extent: Expr | int) -> Expr:
    """Return an index variable in [0, extent), or zero if that is the only value that it could take."""
    extent = expr(extent)
    return ZERO if extent.hi <= 1 else _variable(name, (0, extent.hi - 1), extent)


def new_axis(name: str, extent: Expr | int) -> Var:
    """Return an index variable, where the caller knows that `extent` can exceed one."""
    axis = index(name, extent)
    assert isinstance(axis, Var)
    return axis


def extent(axis: Var) -> Expr:
    """Return the extent of a variable that the caller knows to be an index."""
    assert axis.extent is not None
    return axis.extent


def total(parts: Iterable[Expr]) -> Expr:
    return sum(parts, ZERO)


def product(parts: Iterable[Expr]) -> Expr:
    result = ONE
    for part in parts:
        result *= part
    return result


def ceil_div(a: _N, b: _N | int) -> _N:
    return (a + b - 1) // b


def maximum(a: Expr, b: Expr) -> Expr:
    return _extremum(Maximum, (a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    return _extremum(Minimum, (a, b))


def less(a: Expr | int, b: Expr | int) -> Expr:
    return _negative(expr(a) - b)


def within(position: Expr, extent: Expr) -> Expr:
    """Return the condition that `position` lies in [0, extent)."""
    return less(-1, position) & less(position, extent)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """Split a condition into the comparisons that must all hold."""
    return (FALSE,) if condition is FALSE else next(iter(condition.terms))


def coefficient(e: Expr, var: Var) -> Expr | None:
    """Return the stride of `e` along `var`, or None if `e` is not linear in it.

    In `i * n + j // 2`, the coefficient of `i` is `n`, and `j` has none.
    """
    step = _polynomial({rest: k for m, k in e.terms.items() if (rest := _without(m, (var,))) is not None})
    return step if step.is_size and var not in (e - step * var).vars else None


def steps_along(e: Expr, variables: Sequence[Expr], sizes: Mapping[Var, int]) -> dict[int, int]:
    """Measure how far `e` moves when each variable goes from 0 to 1, at the given sizes.

    The result maps a variable's position in `variables` to that distance, and omits those that do not move `e`. Unlike
    `coefficient`, this also gives an answer where `e` is not linear.
    """
    steps = _first_steps(e, tuple((v, sizes.get(v, 0)) for v in e.vars))
    return {k: steps[v] for k, v in enumerate(variables) if steps.get(v)}


@lru_cache(_MEMO)
def _first_steps(e: Expr, start: tuple[tuple[Var, int], ...]) -> dict[Expr, int]:
    origin = dict(start)
    value = e.evaluate(origin)
    return {v: abs(e.evaluate(origin | {v: 1}) - value) for v in origin if v.extent is not None}


def divides(divisor: Expr | int, e: Expr) -> bool:
    """Return whether `e` can be proven to be a multiple of `divisor`."""
    return e % divisor is ZERO


def magnitude(e: Expr, sizes: Mapping[Var, int]) -> int:
    """Bound the absolute value of every intermediate result of `e` at the given sizes, to choose the index width."""
    largest = 0

    def atom_range(atom: Atom) -> Range:
        if isinstance(atom, Var):
            return (sizes[atom], sizes[atom]) if atom.extent is None else (0, sum_range(atom.extent)[1])
        return atom.range(*map(sum_range, atom.operands))

    @cache  # Subexpressions are shared, often many times over.
    def sum_range(e: Expr) -> Range:
        nonlocal largest
        ranges = [_term_range(m, k, atom_range) for m, k in e.terms.items()]
        largest = max(largest, sum(max(-lo, hi) for lo, hi in ranges))
        return sum(lo for lo, _ in ranges), sum(hi for _, hi in ranges)

    sum_range(e)
    return largest


# Proofs


@lru_cache(_MEMO)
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
    rest = _polynomial(e.terms | {(atom,): 0})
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
            if terms[owed] < 0 and (rest := _without(monomial, owed)) is not None:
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
            return const(_polynomial({monomial: k}).hi)
        factors: list[Expr] = []
        for atom in monomial:
            if atom.is_size:
                factors.append(atom)
            else:
                factors.append(greatest(atom) if k > 0 else const(atom.lo))
        return k * product(factors)

    return total(bound(m, k) for m, k in e.terms.items())


def _below(e: Expr, limit: Expr) -> bool:
    """Return whether `0 <= e < limit` can be proven."""
    return nonnegative(e) and nonnegative(limit - e - 1)


# Simplification


@lru_cache(_MEMO)
def _substitute(e: Expr, pairs: tuple[tuple[Var, Expr], ...]) -> Expr:
    mapping = dict(pairs)
    if isinstance(e, Var):
        return mapping[e] if e in mapping or e.extent is None else index(e.text, e.extent.substitute(mapping))
    if isinstance(e, Atom):
        return e.rebuild(*(operand.substitute(mapping) for operand in e.operands))
    return _combine(k * product(a.substitute(mapping) for a in m) for m, k in e.terms.items())


@lru_cache(_MEMO)
def _add(a: Expr, b: Expr) -> Expr:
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
        return _polynomial(terms)
    digits = [(m, a) for m, k in terms.items() if k for a in m if isinstance(a, Remainder)]
    for monomial, low in digits:
        x, c = low.operands
        weight = _polynomial({_without(monomial, (low,)) or (): terms[monomial]})
        candidates = [(x // c, None)] + [(a, a.operands[1]) for _, a in digits if a is not low]
        for high, d in candidates:
            wanted = (high * c * weight).terms
            present = all(terms.get(m) == k for m, k in wanted.items() if m) and monomial not in wanted
            if present and high.value is None and (d is None or x // c % d is high):
                rest = {m: k for m, k in terms.items() if m != monomial and m not in wanted}
                rest[()] = terms.get((), 0) - wanted.get((), 0)
                return _combine((_polynomial(rest), weight * (x if d is None else x % (c * d))))
    return _polynomial(terms)


@lru_cache(_MEMO)
def _multiply(a: Expr, b: Expr) -> Expr:
    expanded = a.length * len(b.terms) + b.length * len(a.terms)
    if a.is_size and b.is_size and expanded > max(LONGEST_EXPANSION, a.length + b.length):
        a, b = _factor(a), _factor(b)
    terms: Terms = {}
    for left, j in a.terms.items():
        for right, k in b.terms.items():
            atoms = left + tuple(x for x in right if not (isinstance(x, Negative) and x in left))
            monomial = tuple(sorted(atoms, key=lambda x: (x.is_size, x.text, x.hi)))
            terms[monomial] = terms.get(monomial, 0) + j * k
    return _polynomial(terms)


def _factor(e: Expr) -> Expr:
    return _atom(Factor, e) if len(e.terms) > 1 else e


def _extremum(kind: type[Extremum], operands: tuple[Expr, ...]) -> Expr:
    """Flatten nested extrema of one kind, and drop each operand that another is proven to beat."""
    kept: list[Expr] = []
    for new in (x for e in operands for x in (e.operands if isinstance(e, kind) else (e,))):
        if not any(nonnegative((old - new) * kind.sign) for old in kept):
            kept = [old for old in kept if not nonnegative((new - old) * kind.sign)]
            kept.append(new)
    return kept[0] if len(kept) == 1 else _atom(kind, *sorted(kept, key=lambda e: (e.is_size, e.text)))


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Divide a monomial by `factors`, or return None if it lacks one of them."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _long_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return some q and r with `a = q * b + r`, moving as many terms into q as possible.

    The range of r is not bounded.
    """
    lead, c = next(iter(b.terms.items()))
    quotient: Terms = {}
    for monomial, k in a.terms.items():
        rest = _without(monomial, lead)
        if rest is not None and (k % c == 0 or (b.value is not None and (k > c or not monomial))):
            quotient[rest] = k // c
    q = _polynomial(quotient)
    taken = (q * b).terms
    r = _polynomial({m: a.terms.get(m, 0) - taken.get(m, 0) for m in (*a.terms, *taken)})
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
            if (radix := _polynomial({common: g})) is ONE:
                return
            yield radix


@lru_cache(_MEMO)
def _divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return the simplified quotient and remainder.

    With `j < 8`, `i * 8 + j` divided by 32 gives `i // 4` and `i % 4 * 8 + j`.
    """
    if b.hi < 1:
        raise ValueError(f"cannot divide {a} by {b}: a divisor must be positive")
    q, r = _long_division(a, b)
    if _below(r, b):
        return q, r
    if _below(r + b, b):
        return q - 1, r + b
    for radix in _radices(r, b):
        high, low = _long_division(r, radix)
        if radix is not b and _below(low, radix):
            high_q, high_r = _divmod(high, _long_division(b, radix)[0])
            return q + high_q, high_r * radix + low
    if b.value and r.lo < 0 and not r.sizes:  # C divides a number that is never negative with less work.
        shift = r.lo // b.value
        q, r = q + shift, _polynomial(r.terms | {(): r.terms.get((), 0) - shift * b.value})
    return q + _quotient(r, b), _remainder(r, b)


def _quotient(a: Expr, b: Expr) -> Expr:
    shift = a.terms.get((), 0)
    if isinstance(inner := a - shift, Quotient):
        x, c = inner.operands
        return (x + shift * c) // (c * b)
    if isinstance(inner, Extremum):  # Division keeps the order, and each operand may simplify on its own.
        return inner.rebuild(*((operand + shift) // b for operand in inner.operands))
    if isinstance(a, Remainder) and divides(b, a.operands[1]):
        x, c = a.operands
        return x // b % (c // b)
    return _atom(Quotient, a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    for monomial, k in a.terms.items():
        if len(monomial) == 1 and isinstance(inner := monomial[0], Remainder):
            x, c = inner.operands
            j = a.terms.get((high,), 0) if isinstance(high := x // c, Quotient) else 0
            if divides(b, k * c - j):  # Then k (x % c) + j (x // c) leaves the same remainder as k x.
                return _combine((_polynomial(a.terms | {monomial: 0}), -j * high, k * x)) % b
    quotient = _atom(Quotient, a, b)
    return _atom(Remainder, a, b) if quotient.value is None else a - quotient * b


@lru_cache(_MEMO)
def _negative(e: Expr) -> Expr:
    """Return the simplified condition `e < 0`. A low digit cannot change the sign, so it is dropped."""
    if nonnegative(e):
        return FALSE
    if nonnegative(-e - 1):
        return TRUE
    for radix in _radices(e):
        high, low = _long_division(e, radix)
        if _below(low, radix):
            return _negative(high)
    return _atom(Negative, e)
