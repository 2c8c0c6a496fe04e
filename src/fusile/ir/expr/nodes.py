"""The kinds of expression, how they are interned, and the constructors that need no simplification."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NoReturn, TypeVar

Monomial = tuple["Atom", ...]
Terms = dict[Monomial, int]
Range = tuple[int, int]
_N = TypeVar("_N", "Expr", int)

LARGEST_SIZE = 2**62
MEMO = 1 << 16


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
        return simplify.add(self, expr(other))

    def __sub__(self, other: Expr | int) -> Expr:
        return simplify.add(self, -expr(other))

    def __rsub__(self, other: int) -> Expr:
        return simplify.add(const(other), -self)

    def __mul__(self, other: Expr | int) -> Expr:
        return simplify.multiply(self, expr(other))

    def __neg__(self) -> Expr:
        return simplify.multiply(self, const(-1))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return simplify.divide(self, expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return simplify.divide(self, expr(other))[1]

    __radd__ = __add__
    __rmul__ = __and__ = __mul__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the expression {self} has no truth value; compare it with `is`")

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled expression is interned like any other."""
        return polynomial, (self.terms,)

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
        return simplify.substitute(self, used) if used else self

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
        return make_atom, (type(self), *self.operands)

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
        return simplify.negative(operands[0])

    def compute(self, values: Mapping[Var, Any]) -> Any:
        return self.operands[0].evaluate(values) < 0

    @staticmethod
    def range(*operands: Range) -> Range:
        return 0, 1

    def sides(self) -> tuple[Expr, Expr]:
        """Return `left` and `right` such that the condition is `left < right`, with no minus sign."""
        left = polynomial({m: k for m, k in self.operands[0].terms.items() if k > 0})
        return left, polynomial({m: -k for m, k in self.operands[0].terms.items() if k < 0})


class Extremum(Atom):
    """The largest or the least of two or more operands. `sign` is 1 for a maximum, and -1 for a minimum."""

    sign: ClassVar[int]

    def rebuild(self, *operands: Expr) -> Expr:
        return simplify.extremum(type(self), operands)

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
        return simplify.factor(operands[0])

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


def make_atom(kind: type[Atom], *operands: Expr) -> Expr:
    if (found := _interned.get((kind, operands))) is None:
        lo, hi = kind.range(*((e.lo, e.hi) for e in operands))
        if kind is Quotient and lo < 0 and operands[0].sizes and proofs.nonnegative(operands[0]):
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


def polynomial(terms: Terms) -> Expr:
    terms = {m: k for m, k in terms.items() if k}
    if len(terms) == 1:
        ((monomial, k),) = terms.items()
        if k == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(terms.items())
    if (found := _interned.get(key)) is None:
        new = Expr()
        new.terms = {m: terms[m] for m in sorted(terms, key=lambda m: _rank(m, terms[m]))}
        ranges = [term_range(m, k, lambda a: (a.lo, a.hi)) for m, k in terms.items()]
        bounds = sum(lo for lo, _ in ranges), sum(hi for _, hi in ranges)
        found = _intern(key, new, render(new, str), bounds, (a for m in terms for a in m))
    return found


def _rank(monomial: Monomial, k: int) -> tuple[bool, int, int, list[str]]:
    """Return the key that orders terms by falling stride, with the constant last."""
    return not monomial, -sum(a.is_size for a in monomial), -abs(k), [a.text for a in monomial]


def term_range(monomial: Monomial, k: int, range_of: Callable[[Atom], Range]) -> Range:
    lo = hi = k
    for atom in monomial:
        corners = [a * b for b in range_of(atom) for a in (lo, hi)]
        lo, hi = min(corners), max(corners)
    return lo, hi


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Divide a monomial by `factors`, or return None if it lacks one of them."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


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


@lru_cache(MEMO)
def const(value: int) -> Expr:
    return polynomial({(): int(value)})


def expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


ZERO = FALSE = polynomial({})
ONE = TRUE = polynomial({(): 1})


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


# An operator simplifies its result, and the simplifier builds expressions, so these modules import each other. This
# import comes last, when all that the other two take from here is defined.
from fusile.ir.expr import proofs, simplify  # noqa: E402
