"""The values and statements of kernel IR, which describes a kernel from one thread's point of view."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from fusile.ir.combiners import Combiner
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, extent
from fusile.ir.functions import Function
from fusile.ir.ops import Constant
from fusile.schedule.stage import SERIAL, Memory, Parallel


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """An array in registers or in shared memory, or a pointer to global memory."""

    name: str
    dtype: torch.dtype
    memory: Memory
    size: int = 0  # An on-chip buffer has this many elements.
    alignment: int = VECTOR_BYTES
    is_aliased: bool = False  # Another parameter points to the same memory.
    is_streamed: bool = False  # It is read once, so the caches should evict it first.

    def __repr__(self) -> str:
        return self.name

    @property
    def is_packed(self) -> bool:
        """Return whether it holds 16-bit floats, two to a register."""
        return self.dtype in HALVES and self.fills_words

    @property
    def fills_words(self) -> bool:
        return self.memory is Memory.REGISTER and self.size * self.dtype.itemsize % 4 == 0


@dataclass(frozen=True, eq=False)
class Node:
    @cached_property
    def parts(self) -> list[Any]:
        """Return the nodes, expressions and buffers directly below this one."""
        found, pending = [], [getattr(self, name) for name in reversed(self.__dataclass_fields__)]
        while pending:
            part = pending.pop()
            if isinstance(part, tuple):
                pending += reversed(part)
            elif isinstance(part, (Node, Expr, Buffer)):
                found.append(part)
        return found

    @cached_property
    def inside(self) -> list[Node]:
        """Return every node below this one, each before those inside it."""
        return walk(part for part in self.parts if isinstance(part, Node))

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*(part.vars for part in self.parts if not isinstance(part, Buffer)))

    def substitute(self, variables: Mapping[Var, Expr], buffers: Mapping[Buffer, Buffer] | None = None) -> Self:
        def visit(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(visit, part))
            if isinstance(part, Node):
                return part.substitute(variables, buffers)
            if isinstance(part, Buffer) and buffers:
                return buffers.get(part, part)
            return part.substitute(variables) if isinstance(part, Expr) else part

        return type(self)(*(visit(getattr(self, name)) for name in self.__dataclass_fields__))


# Values


@dataclass(frozen=True, eq=False)
class Access(Node):
    """An element of a buffer. Where the predicate is false, a read gives zero and a write does nothing."""

    buffer: Buffer
    offset: Expr = ZERO
    predicate: Expr = TRUE
    # These variables of the expressions stand for loaded data, as in a gather.
    lookups: tuple[tuple[Var, Access], ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Index(Node):
    """An index expression that is used as a value."""

    value: Expr
    dtype: torch.dtype
    lookups: tuple[tuple[Var, Access], ...] = ()


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """An elementwise function of `ir/functions.py`."""

    function: Function
    operands: tuple[Scalar, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Intrinsic(Node):
    """A call of a device function of the tile layer, as a statement or as an integer.

    An argument is an expression, a value, a whole buffer, an `Address`, or the name of a tensor map.
    """

    function: str
    arguments: tuple[object, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.int32


@dataclass(frozen=True, eq=False)
class Address(Node):
    of: Access


Scalar = Access | Index | Apply | Intrinsic | Constant


# Statements


@dataclass(frozen=True, eq=False)
class Declare(Node):
    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Assign(Node):
    target: Access
    value: Scalar


@dataclass(frozen=True, eq=False)
class Accumulate(Node):
    """Combines `values` into `state` where `predicate` holds. The loops `over` all feed the same state."""

    combiner: Combiner
    state: tuple[Access, ...]
    values: tuple[Scalar, ...]
    predicate: Expr = TRUE
    over: tuple[Var, ...] = ()
    for_all: bool = True  # If this is false, only the first of the threads that took part needs the result.


@dataclass(frozen=True, eq=False)
class Multiply(Accumulate):
    """Adds several terms of a matmul to `sums`, the first of which is `state`.

    `values` has the elements of the first operand, and then those of the second. With one sum it is a dp4a. With more
    it is an mma, which all lanes of a warp must reach together.
    """

    sums: tuple[Access, ...] = ()


@dataclass(frozen=True, eq=False)
class Atomic(Node):
    """Combines `value` into global memory that other threads may update too, in each iteration of the loops `over`."""

    combiner: Combiner
    target: Access
    value: Scalar
    over: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Shuffle(Node):
    """An all-reduce within a warp: `lanes` threads, `stride` apart, all end up with the combination of their states."""

    combiner: Combiner
    state: tuple[Access, ...]
    stride: int
    lanes: int


@dataclass(frozen=True, eq=False)
class Copy(Node):
    """A vector load or store, which moves `width` adjacent elements in one aligned access where `predicate` holds.

    At a ragged edge, only the elements from the largest of `begins` up to the least of `ends` exist, and they move one
    by one. A register receives zero in place of each element that is not loaded.
    """

    target: Access
    source: Access
    width: int
    predicate: Expr = TRUE
    begins: tuple[Expr, ...] = ()
    ends: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class AtomicAddVector(Copy):
    """A vector store that adds its elements to those in global memory. Each element's addition is atomic."""


@dataclass(frozen=True, eq=False)
class KeepPacked(Node):
    """Makes later code unpack a buffer of 16-bit values again, so that no fp32 copy stays in registers."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Barrier(Node):
    """All threads of the block wait for each other."""


@dataclass(frozen=True, eq=False)
class ClusterArrive(Node):
    """Initializes the `mbarriers`, and arrives at a barrier over all threads of the cluster."""

    mbarriers: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class ClusterWait(Node):
    """Waits at the cluster's barrier, after which every block's mbarriers are ready."""


@dataclass(frozen=True, eq=False)
class Send(Node):
    """Writes to the shared memory of one block of the cluster, whose `mbarrier` counts the bytes."""

    target: Access
    value: Scalar
    block: Expr
    mbarrier: Access


@dataclass(frozen=True, eq=False)
class Receive(Node):
    """Waits until `mbarrier` has counted this many bytes.

    `phase` is the parity of the number of earlier waits on it.
    """

    mbarrier: Access
    bytes: int
    phase: Expr


@dataclass(frozen=True, eq=False)
class Pair(Node):
    """Assigns two 16-bit registers in one instruction, which is a packed `function`, or else just the rounding."""

    targets: tuple[Access, Access]
    operands: tuple[Scalar, ...]  # Each operand appears twice: for the first target, and then for the second.
    function: Function | None = None


@dataclass(frozen=True, eq=False)
class If(Node):
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class For(Node):
    var: Var
    body: Block
    parallel: Parallel = SERIAL

    @property
    def extent(self) -> Expr:
        return extent(self.var)


@dataclass(frozen=True, eq=False)
class Range(For):
    """A loop that is never unrolled. Its bounds may depend on data, so the extent of `var` is only a limit."""

    start: Expr = ZERO
    stop: Expr = ZERO
    step: Expr = ONE


@dataclass(frozen=True, eq=False)
class Break(Node):
    """Leaves the innermost loop."""


@dataclass(frozen=True, eq=False)
class Roles(If):
    """The warpgroups of a block part ways, and run two different programs to their ends."""


@dataclass(frozen=True, eq=False)
class Let(Node):
    """Gives an index its value for the rest of the block."""

    var: Var
    value: Expr | Scalar


@dataclass(frozen=True, eq=False)
class WaitForInputs(Node):
    """A dependent launch waits here for the kernels before it. A kernel with no such statement waits at its start."""


Synchronization = WaitForInputs | Barrier | ClusterArrive | ClusterWait | Receive
Update = Assign | Pair | Accumulate | Atomic | Shuffle | Copy | Send
Statement = Declare | Let | Intrinsic | Update | KeepPacked | Synchronization | Break | For | If
Block = tuple[Statement, ...]


def loop(var: Expr, body: Iterable[Statement], parallel: Parallel = SERIAL) -> Block:
    """Return a loop over `var`, or just the body if `var` has only one value."""
    return (For(var, tuple(body), parallel),) if isinstance(var, Var) else tuple(body)


def walk(nodes: Iterable[Node]) -> list[Node]:
    """Return every node, each before those inside it."""
    found = []
    for node in nodes:
        found += [node, *node.inside]
    return found


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Yield every statement, each loop or branch before its body."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)
        elif isinstance(statement, If):
            yield from statements(statement.body + statement.otherwise)


def rewrite(block: Block, change: Callable[[Block], Iterable[Statement]]) -> Block:
    """Apply `change` to `block` and to the body of each loop, inner ones first. It does not enter an `If`."""
    inner_first = tuple(replace(s, body=rewrite(s.body, change)) if isinstance(s, For) else s for s in block)
    return tuple(change(inner_first))


def written(statement: Statement) -> tuple[Access, ...]:
    """Return what a simple statement writes or updates."""
    if isinstance(statement, Assign | Atomic | Copy | Send):
        return (statement.target,)
    if isinstance(statement, Pair):
        return statement.targets
    return statement.state if isinstance(statement, Accumulate | Shuffle) else ()


def read(statement: Statement) -> list[Access]:
    """Return what a simple statement reads, apart from the state that it updates."""
    return [n for n in walk([statement]) if isinstance(n, Access) and n not in written(statement)]
