"""Unrolls the ops of a segment over one thread's tile, and computes each distinct value once.

A *place* is a position within the tile. In a convolution with 4 taps, a tile of 8 outputs reads its input at 32 places,
but those have only 11 addresses. Value numbering finds that: a load is known by its address, and arithmetic by its
operands. So whatever is computed from the input before the convolution is also done 11 times, and not 32. The loads are
then grouped into the widest aligned vectors that hold nothing else: here 1, 2 and 8 elements.

This takes two steps. `Tile.value` builds the graph of values, and notes the conditions under which each load is needed.
Once all uses are known, `Tile.scalar` writes the statements.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import torch

from fusile.ir.builder import constant
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    Expr,
    Negative,
    Var,
    conjuncts,
    const,
    extent,
    less,
    new_axis,
    nonnegative,
    product,
    total,
)
from fusile.ir.functions import COMPUTED_ONCE, COPY, FUNCTIONS, WHERE, Function, TypeRule
from fusile.ir.fusion import Fusion
from fusile.ir.ops import (
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    Op,
    Operand,
    Reduce,
    Shape,
    Tensor,
    binding,
    coordinates,
)
from fusile.kernel_ir.nodes import Access, Apply, Assign, Buffer, Copy, Declare, If, Index, Let, Pair, Scalar, Statement
from fusile.lower.windows import aligned_spans, aligned_width
from fusile.schedule.stage import Memory

Place = tuple[int, ...]


@dataclass(eq=False)
class Load:
    """An element of global memory. It is loaded if any of the conditions in `uses` holds, and is zero otherwise."""

    buffer: Buffer
    offset: Expr
    uses: dict[Expr, None] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(eq=False)
class Integer:
    value: Expr
    dtype: torch.dtype


@dataclass(eq=False)
class Select:
    """A choice between two values by a condition on indices, such as whether a tap lies in the padding."""

    condition: Expr
    value: Value
    otherwise: Value
    dtype: torch.dtype


@dataclass(eq=False)
class Compute:
    """An elementwise function. If it asserts, it does so only where one of the conditions in `uses` holds."""

    function: Function
    operands: tuple[Value, ...]
    dtype: torch.dtype
    uses: dict[Expr, None] = field(default_factory=dict)


Computed = Load | Integer | Select | Compute
Value = Computed | Access | Constant  # An `Access` is a register that the caller has filled.
# A term is an accumulator, two factors, and whether their product counts.
Term = tuple[Access, Value, Value, Expr | Value]
_T = TypeVar("_T")
_V = TypeVar("_V", Load, Integer, Select, Compute)


class Tile:
    """The values of one tile, which has `sizes` places along the axes and starts at the position `origin`.

    `sums` gives the register that holds each result of a finished sum. `name` makes the names of new variables.
    """

    def __init__(
        self,
        fusion: Fusion,
        parameters: Mapping[Tensor, Buffer],
        origin: Sequence[Expr],
        sizes: Sequence[int],
        sums: Mapping[tuple[Op, Place], Access],
        name: Callable[[str], str],
    ) -> None:
        self.fusion, self.parameters, self.origin, self.sizes = fusion, parameters, origin, sizes
        self.sums, self.name = sums, name
        self.statements: list[Statement] = []
        self.assumed: Expr = TRUE  # The statements run only where this holds, so they need not test it.
        self._values: dict[tuple[Tensor, Place], Value] = {}
        self._numbered: dict[Hashable, Value] = {}
        self._looked_up: dict[tuple[Value, Expr], Var] = {}  # These variables stand for the indices of gathers.
        self._indices_of_gathers: dict[Var, Value] = {}
        self._defined: set[Var] = set()
        self._scalars: dict[Value, Scalar] = {}
        self._vectors: dict[Load, list[Load]] | None = None

    # Places

    def places(self, shape: Shape) -> Iterator[Place]:
        """Yield the places of a tensor of this shape. It has only one along each axis that it lacks."""
        return itertools.product(*(range(1 if n is ONE else size) for n, size in zip(shape, self.sizes, strict=True)))

    def exists(self, shape: Shape, place: Place) -> Expr:
        """Return the condition that a place lies before the ragged end of every axis. The first place always does."""
        return product(less(start + k, n) for start, k, n in zip(self.origin, place, shape, strict=True) if k)

    def at(self, e: Expr, shape: Shape, place: Place) -> Expr:
        """Return the value at a place of an expression in the coordinates of `shape`."""
        position = [start + k for start, k in zip(self.origin, place, strict=True)]
        return e.substitute({i: new for i, new in binding(coordinates(shape), position).items() if i in e.vars})

    # The graph of values

    def value(self, x: Operand, place: Place) -> Value:
        if isinstance(x, Constant):
            return x
        if (key := _at_place(x, place)) not in self._values:
            for t, at in _operands_first(key, self._unbuilt_operands):
                self._values[t, at] = self._build(self.fusion.producers[t], at)
        return self._values[key]

    def both(self, condition: Expr, truth: Value) -> Value:
        """Return the conjunction of a condition on indices with a truth value that depends on data."""
        if condition is TRUE:
            return truth
        return self._select(condition, truth, constant(False, torch.bool), dtype=torch.bool)

    def has_lookups(self, e: Expr) -> bool:
        return any(var in self._indices_of_gathers for var in e.vars)

    def _unbuilt_operands(self, key: tuple[Tensor, Place]) -> Iterator[tuple[Tensor, Place]]:
        """Yield the tensors whose values an elementwise op still lacks at a place."""
        op, place = self.fusion.producers[key[0]], key[1]
        for x in self._used_operands(op, place) if isinstance(op, Elementwise) else ():
            if isinstance(x, Tensor) and (operand := _at_place(x, place)) not in self._values:
                yield operand

    def _used_operands(self, op: Elementwise, place: Place) -> Iterator[Operand]:
        """Yield the operands, but for one that a `where` never chooses here. That is not built, and so not loaded."""
        yield from op.operands[:1]
        condition = self._condition_of(op, place)
        if condition is TRUE or condition is FALSE:
            yield op.operands[1 if condition is TRUE else 2]
        else:
            yield from op.operands[1:]

    def _condition_of(self, op: Elementwise, place: Place) -> Expr | None:
        """If the op is a `where` that converts nothing, and whose condition is on indices, return that condition."""
        if op.function is WHERE and all(x.dtype == op.out.dtype for x in op.operands[1:]):
            return as_condition(self.value(op.operands[0], place))
        return None

    def _build(self, op: Op, place: Place) -> Value:
        dtype = op.out.dtype
        match op:
            case Iota():
                (number,) = self._indices(op, [op.value], place)
                return self._once((number, dtype), Integer(number, dtype))
            case IndexMap() if op.source in self.parameters:
                return self._load(op, place)
            case IndexMap():  # It puts back the axes of a reduction.
                reduction = self.fusion.producers[op.source]
                assert isinstance(reduction, Reduce)
                if reduction.axes:
                    return self.sums[reduction, place]
                return self.value(reduction.operands[reduction.outputs.index(op.source)], place)
            case Elementwise():
                return self._compute(op, place)
        raise TypeError(f"a stencil kernel cannot compute {op}")

    def _compute(self, op: Elementwise, place: Place) -> Value:
        function, dtype = op.function, op.out.dtype
        operands = tuple(self.value(x, place) for x in self._used_operands(op, place))
        condition = self._condition_of(op, place)
        if (function is COPY and op.operands[0].dtype == dtype) or condition is TRUE or condition is FALSE:
            return operands[-1]
        if condition is not None:
            return self._select(condition, *operands[1:], dtype=dtype)
        found = self._applied(function, operands, dtype)
        if function.asserts:
            found.uses[self.exists(op.domain, place)] = None
        return found

    def _load(self, op: IndexMap, place: Place) -> Value:
        offset, mask = self._indices(op, [op.index[0], op.mask], place)
        zero = constant(0, op.out.dtype)
        if mask is FALSE:
            return zero
        # A mask that depends on data could depend on this very element, so such a load is not shared with other masks.
        own_mask = mask if self.has_lookups(mask) else None
        load = self._once((op.source, offset, own_mask), Load(self.parameters[op.source], offset))
        load.uses[mask & self.exists(op.domain, place)] = None
        return load if mask is TRUE else self._select(mask, load, zero, dtype=op.out.dtype)

    def _select(self, condition: Expr, value: Value, otherwise: Value, *, dtype: torch.dtype) -> Select:
        value = given(condition, value)
        return self._once((condition, _key(value), _key(otherwise)), Select(condition, value, otherwise, dtype))

    def _indices(self, op: IndexMap | Iota, expressions: Sequence[Expr], place: Place) -> list[Expr]:
        """Return an op's expressions at a place. Each distinct index that a gather looks up gets its own variable."""
        variables: dict[Var, Expr] = {}
        for var, t in op.lookups:
            key = self.value(t, place), extent(var)
            if key not in self._looked_up:
                self._looked_up[key] = new_axis(self.name("at"), extent(var))
                self._indices_of_gathers[self._looked_up[key]] = key[0]
            variables[var] = self._looked_up[key]
        return [self.at(e, op.domain, place).substitute(variables) for e in expressions]

    def _once(self, key: Hashable, new: _V) -> _V:
        found = self._numbered.setdefault(key, new)
        assert isinstance(found, type(new))
        return found

    # Statements

    def load_early(self) -> None:
        """Write all the loads whose addresses depend on no data, so that they are in flight together."""
        for load in self._loads():
            if not any(map(self.has_lookups, (load.offset, *load.uses))):
                self.scalar(load)

    def scalar(self, value: Value) -> Scalar:
        """Write the statements that compute a value, unless that has been done, and return where it is."""
        if isinstance(value, Access | Constant):
            return value
        if value not in self._scalars:
            for each in _operands_first(value, self._unwritten_operands):
                self._write(each)
        return self._scalars[value]

    def test(self, condition: Expr) -> Expr:
        """Return what is left to test of a condition, beyond what is assumed."""
        if _is_conjunction(condition):
            condition = product(c for c in conjuncts(condition) if not _implies(self.assumed, c))
        return self._bound(condition)

    def add_products(self, terms: Iterable[Term]) -> None:
        """Write one fma for each term. The terms that have the same condition share one branch."""
        branches: dict[Expr, list[Statement]] = {}
        for state, a, b, live in terms:
            factors = (self.scalar(self._converted(x, state.dtype)) for x in (a, b))
            added = Apply(FUNCTIONS["fma"], (*factors, state), state.dtype)
            if not isinstance(live, Expr):
                added, live = Apply(WHERE, (self.scalar(live), added, state), state.dtype), TRUE
            branches.setdefault(self.test(live), []).append(Assign(state, added))
        self.statements += branches.pop(TRUE, [])
        self.statements += [If(condition, tuple(body)) for condition, body in branches.items()]

    def stores(self, buffer: Buffer, elements: Iterable[tuple[Expr, Expr, Value]]) -> list[Statement]:
        """Compute the elements, and return the vector stores that the caller must append.

        Each element is an offset, the condition under which it exists, and its value.
        """
        values = {(offset, self.test(exists)): value for offset, exists, value in elements}
        stores: list[Statement] = []
        for vector in _vectors(buffer, values):
            offset, exists = vector[0]
            if len(vector) == 1:
                stores.append(Assign(Access(buffer, offset, exists), self.scalar(values[offset, exists])))
            else:
                staged = self._packed([values[element] for element in vector], buffer.dtype)
                stores.append(Copy(Access(buffer, offset), Access(staged), len(vector), exists))
        return stores

    def _packed(self, values: Sequence[Value], dtype: torch.dtype) -> Buffer:
        """Put values in adjacent registers. One instruction rounds and packs two 16-bit floats."""
        staged = self._declare("stored", dtype, len(values))
        for k in range(0, len(values), 2):
            targets = Access(staged, const(k)), Access(staged, const(k + 1))
            first, second = map(self._unrounded, values[k : k + 2])
            if first and second:
                self.statements.append(Pair(targets, (self.scalar(first), self.scalar(second))))
            else:
                scalars = [self.scalar(value) for value in values[k : k + 2]]
                self.statements += map(Assign, targets, scalars)
        return staged

    def _unrounded(self, value: Value) -> Value | None:
        """If a value is computed in fp32 and then rounded to 16 bits, return what it is before that."""
        if not isinstance(value, Compute) or value.dtype not in HALVES:
            return None
        if value.function in (COPY, COMPUTED_ONCE):
            return self._converted(value.operands[0], torch.float32)
        if value.function.rule in (TypeRule.MOVE, TypeRule.BITS):
            return None
        return self._applied(value.function, value.operands, torch.float32)

    def _converted(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self._applied(COPY, (value,), dtype)

    def _applied(self, function: Function, operands: tuple[Value, ...], dtype: torch.dtype) -> Compute:
        return self._once((function, dtype, *map(_key, operands)), Compute(function, operands, dtype))

    def _loads(self) -> list[Load]:
        return [value for value in self._numbered.values() if isinstance(value, Load)]

    def _vector_of(self, load: Load) -> list[Load]:
        """Return the loads that move in one access with this one."""
        if self._vectors is None:
            self._vectors = {}
            by_buffer: dict[Buffer, dict[tuple[Expr, Expr], Load]] = {}
            for each in self._loads():
                by_buffer.setdefault(each.buffer, {})[each.offset, _any(tuple(each.uses))] = each
            for buffer, loads in by_buffer.items():
                for vector in _vectors(buffer, loads):
                    members = [loads[element] for element in vector]
                    self._vectors.update(dict.fromkeys(members, members))
        return self._vectors.get(load, [load])

    def _unwritten_operands(self, value: Computed) -> Iterator[Computed]:
        """Yield the values whose statements must be written before those of `value`."""

        def unwritten(*operands: Value) -> Iterator[Computed]:
            return (x for x in operands if not isinstance(x, Access | Constant) and x not in self._scalars)

        if isinstance(value, Compute):
            yield from unwritten(*value.operands)
        elif isinstance(value, Select):
            yield from unwritten(value.value)
            if self.test(value.condition) is not TRUE:
                yield from unwritten(value.otherwise)

    def _write(self, value: Computed) -> None:
        match value:
            case Load():
                self._write_vector(self._vector_of(value))
            case Integer():
                self._scalars[value] = Index(self._bound(value.value), value.dtype)
            case Select():
                self._scalars[value] = self._write_select(value)
            case Compute():
                operands = list(map(self.scalar, value.operands))
                if value.function.asserts:
                    is_used = Index(self.test(_any(tuple(value.uses))), torch.bool)
                    dtype = operands[2].dtype
                    operands[2] = Apply(WHERE, (is_used, operands[2], constant(0, dtype)), dtype)
                self._scalars[value] = self._register(Apply(value.function, tuple(operands), value.dtype))

    def _write_vector(self, loads: Sequence[Load]) -> None:
        buffer, offset = loads[0].buffer, self._bound(loads[0].offset)
        needed = self.test(_any(tuple(loads[0].uses)))
        if len(loads) == 1:
            self._scalars[loads[0]] = self._register(Access(buffer, offset, needed))
            return
        loaded = self._declare("loaded", buffer.dtype, len(loads))
        self.statements.append(Copy(Access(loaded), Access(buffer, offset), len(loads), needed))
        self._scalars.update((load, Access(loaded, const(k))) for k, load in enumerate(loads))

    def _write_select(self, select: Select) -> Scalar:
        value, condition = self.scalar(select.value), self.test(select.condition)
        is_zero = _key(select.otherwise) == _key(constant(0, select.dtype))
        is_masked = isinstance(select.value, Load) and _implies(_any(tuple(select.value.uses)), condition)
        if condition is TRUE or (is_zero and is_masked):
            return value
        operands = Index(condition, torch.bool), value, self.scalar(select.otherwise)
        return self._register(Apply(WHERE, operands, select.dtype))

    def _bound(self, e: Expr) -> Expr:
        """Define the looked-up variables that an expression uses, and return it."""
        for var in sorted(e.vars, key=str):
            if var in self._indices_of_gathers and var not in self._defined:
                value = self.scalar(self._indices_of_gathers[var])
                self._defined.add(var)
                self.statements.append(Let(var, value))
        return e

    def _declare(self, name: str, dtype: torch.dtype, size: int) -> Buffer:
        buffer = Buffer(self.name(name), dtype, Memory.REGISTER, size)
        self.statements.append(Declare(buffer))
        return buffer

    def _register(self, value: Scalar) -> Access:
        target = Access(self._declare("v", value.dtype, 1))
        self.statements.append(Assign(target, value))
        return target


def _at_place(t: Tensor, place: Place) -> tuple[Tensor, Place]:
    """Return a tensor with its own place, which is zero along the axes that it lacks."""
    return t, tuple(0 if n is ONE else k for n, k in zip(t.shape, place, strict=True))


def _operands_first(root: _T, operands: Callable[[_T], Iterator[_T]]) -> Iterator[_T]:
    """Walk a graph depth first, and yield each node after its operands.

    A segment may be a chain of hundreds of ops, which is too deep for recursion. `operands` is consumed one at a time,
    so it can leave out those that the caller has dealt with meanwhile.
    """
    stack = [(root, operands(root))]
    while stack:
        if (operand := next(stack[-1][1], None)) is None:
            yield stack.pop()[0]
        else:
            stack.append((operand, operands(operand)))


def _key(value: Value) -> Hashable:
    return (repr(value.value), value.dtype) if isinstance(value, Constant) else value


def as_condition(value: Value) -> Expr | None:
    """If a truth value is a conjunction of comparisons of indices, or is constant, return that condition."""
    if isinstance(value, Constant):
        return TRUE if value.value else FALSE
    if isinstance(value, Integer) and (value.value is FALSE or _is_conjunction(value.value)):
        return value.value
    return None


def given(condition: Expr, value: Value) -> Value:
    """Simplify a value that is used only where `condition` holds, by dropping the selects that this decides."""
    while isinstance(value, Select) and _implies(condition, value.condition):
        value = value.value
    return value


def _is_conjunction(e: Expr) -> bool:
    return list(e.terms.values()) == [1] and all(isinstance(c, Negative) for c in conjuncts(e))


@lru_cache(4096)
def _implies(strong: Expr, weak: Expr) -> bool:
    """Return whether one condition provably implies another, as `i + 3 < n` implies `i + 1 < n`."""
    if not (_is_conjunction(strong) and _is_conjunction(weak)):
        return strong is weak or weak is TRUE
    known, wanted = ([c.operands[0] for c in conjuncts(e) if isinstance(c, Negative)] for e in (strong, weak))
    return all(any(nonnegative(negative - e) for negative in known) for e in wanted)


@lru_cache(4096)
def _any(conditions: tuple[Expr, ...]) -> Expr:
    """Return an expression that is nonzero where any of the conditions holds. Usually that is just the weakest one."""
    kept: list[Expr] = []
    for condition in conditions:
        if condition is not FALSE and not any(_implies(condition, other) for other in kept):
            kept = [*(other for other in kept if not _implies(other, condition)), condition]
    return total(kept)


def _vectors(buffer: Buffer, elements: Collection[tuple[Expr, Expr]]) -> Iterator[list[tuple[Expr, Expr]]]:
    """Group elements, each an offset with its predicate, into aligned vectors whose elements share one predicate."""
    groups: dict[tuple[Expr, Expr], set[int]] = {}
    for offset, predicate in elements:
        shift = offset.terms.get((), 0)
        groups.setdefault((offset - shift, predicate), set()).add(shift)
    for (start, predicate), shifts in groups.items():
        widest = aligned_width(start, min(buffer.alignment, VECTOR_BYTES) // buffer.dtype.itemsize)
        for span in aligned_spans(shifts, widest, within=shifts):
            yield [(start + shift, predicate) for shift in span]
