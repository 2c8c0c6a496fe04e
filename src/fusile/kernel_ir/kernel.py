"""`Kernel`, with its launch shape, its printed form and its verifier."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fusile.errors import VerifyError
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import TRUE, Expr, Var, ceil_div, index, magnitude, nonnegative, total
from fusile.ir.ops import binding
from fusile.kernel_ir.nodes import (
    Access,
    Apply,
    Block,
    Buffer,
    Copy,
    Declare,
    For,
    If,
    Index,
    Intrinsic,
    Let,
    Node,
    Range,
    Roles,
    statements,
    walk,
)
from fusile.schedule.stage import CLUSTER, CONCURRENT, GRID, THREADS, Memory, Parallel


def place(parallel: Parallel, extent: Expr) -> Expr:
    """Return the variable for a thread's or a block's index along one dimension, such as tx or by."""
    return index(parallel.value[0] + parallel.value[-1], extent)


class ThreadBlock:
    """The threads of a block, numbered with x the fastest. `places` has the variable of each dimension."""

    def __init__(self, places: Mapping[Parallel, Expr]) -> None:
        self.places = {p: places[p] for p in THREADS}
        self.extents = {p: places[p].hi + 1 for p in THREADS}
        *strides, self.threads = itertools.accumulate(self.extents.values(), operator.mul, initial=1)
        self.strides = dict(zip(THREADS, strides, strict=True))
        self.thread = total(places[p] * self.strides[p] for p in THREADS)

    def become(self, number: Expr) -> dict[Var, Expr]:
        """Return the substitution that turns this thread's indices into those of the thread `number`."""
        return binding([*self.places.values()], [number // self.strides[p] % self.extents[p] for p in THREADS])


@dataclass(frozen=True)
class TensorMapLayout:
    """What the host encodes in a tensor map. The fastest axis is first, and has no stride. Strides count bytes."""

    buffer: Buffer
    start: Expr  # It counts bytes from the buffer's pointer.
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int
    promotion: int = 256  # A miss in L2 fetches this many aligned bytes.


@dataclass(frozen=True, eq=False)
class TileResources:
    """What a kernel of the tile layer needs beyond pointers and sizes. One such block has an SM to itself."""

    maps: Mapping[str, TensorMapLayout]
    shared_bytes: int
    is_hopper: bool  # It uses instructions that only sm_90a has.
    header: str  # This has the device functions that it calls.


@dataclass(frozen=True, eq=False)
class Kernel:
    """A whole kernel. Its parameters are the pointers `inputs` and `outputs`, and then the integers `sizes`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    extents: Mapping[Parallel, Expr]  # These are the dimensions of the grid, the block and the cluster.
    requires: Expr  # The kernel is correct only at sizes for which this condition holds.
    body: Block
    tiles: TileResources | None = None

    @property
    def grid(self) -> tuple[Expr, ...]:
        x, y, z = (self.extents[parallel] for parallel in GRID)
        return x * self.cluster, y, z

    @property
    def cluster(self) -> int:
        return self.extents[CLUSTER].hi

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(self.thread_block.extents.values())

    @property
    def threads(self) -> int:
        return self.thread_block.threads

    @cached_property
    def places(self) -> dict[Parallel, Expr]:
        return {parallel: place(parallel, self.extents[parallel]) for parallel in CONCURRENT}

    @cached_property
    def thread_block(self) -> ThreadBlock:
        return ThreadBlock(self.places)

    @cached_property
    def shared_offsets(self) -> dict[Buffer, int]:
        """Return the offset in bytes of each buffer in shared memory."""
        offsets, end = {}, 0
        for s in statements(self.body):
            if isinstance(s, Declare) and s.buffer.memory is Memory.SHARED:
                offsets[s.buffer] = end = ceil_div(end, s.buffer.alignment) * s.buffer.alignment
                end += _padded_bytes(s.buffer)
        return offsets

    @property
    def shared_bytes(self) -> int:
        if self.tiles:
            return self.tiles.shared_bytes
        return max((start + _padded_bytes(buffer) for buffer, start in self.shared_offsets.items()), default=0)

    @cached_property
    def expressions(self) -> frozenset[Expr]:
        return frozenset(part for node in walk(self.body) for part in node.parts if isinstance(part, Expr))

    def needs_wide_indices(self, sizes: Mapping[Var, int]) -> bool:
        """Return whether any intermediate result of an index might not fit in 32 bits at these sizes."""
        return any(magnitude(e, sizes) >= 2**31 for e in (*self.expressions, *self.sizes))

    def __str__(self) -> str:
        head = f"kernel{(*self.inputs, *self.outputs, *self.sizes)} grid {self.grid} block {self.block}"
        return "\n".join([head, *_lines(self.body, "  ")])

    def verify(self) -> None:
        known = {*self.sizes, *self.places.values()}
        _verify(self.body, {*self.inputs, *self.outputs}, known)


def _padded_bytes(buffer: Buffer) -> int:
    return ceil_div(buffer.size * buffer.dtype.itemsize, VECTOR_BYTES) * VECTOR_BYTES


def _lines(block: Block, indent: str) -> Iterator[str]:
    for s in block:
        if isinstance(s, Range):
            yield f"{indent}for {s.var} in range({s.start}, {s.stop}, {s.step})"
            yield from _lines(s.body, indent + "  ")
        elif isinstance(s, For):
            yield f"{indent}for {s.var} < {s.extent} ({s.parallel.value})"
            yield from _lines(s.body, indent + "  ")
        elif isinstance(s, If):
            yield f"{indent}if {s.condition}"
            yield from _lines(s.body, indent + "  ")
            yield f"{indent}else"
            yield from _lines(s.otherwise, indent + "  ")
        elif isinstance(s, Declare):
            yield f"{indent}{s.buffer.memory.value} {s.buffer}[{s.buffer.size}]"
        else:
            yield indent + _show(s)


def _show(part: Any) -> str:
    match part:
        case Access():
            return f"{part.buffer}[{part.offset}]" + ("" if part.predicate is TRUE else f" if {part.predicate}")
        case Apply():
            return f"{part.function}{_show(part.operands)}"
        case Intrinsic():
            return f"{part.function}{_show(part.arguments)}"
        case Index():
            return str(part.value)
        case Node():
            return type(part).__name__.lower() + _show(tuple(getattr(part, f.name) for f in fields(part)))
        case tuple():
            return f"({', '.join(map(_show, part))})"
    return str(part)


def _verify(block: Block, buffers: set[Buffer], variables: set[Expr]) -> None:
    """Check that everything is declared before it is used, and that no unguarded access leaves an on-chip buffer."""
    buffers = set(buffers)
    for s in block:
        if isinstance(s, For):
            _verify(s.body, buffers, variables | {s.var})
            continue
        if isinstance(s, Let):
            variables = variables | {s.var}
        if isinstance(s, Roles):
            _verify(s.body, buffers, variables)
        if isinstance(s, If):
            # Of the two versions of an unswitched loop, only the second has its guards.
            _verify(s.otherwise or s.body, buffers, variables)
            continue
        if isinstance(s, Declare):
            buffers.add(s.buffer)
        nodes = walk([s])
        looked_up = {var for node in nodes if isinstance(node, Access | Index) for var, _ in node.lookups}
        if unknown := s.vars - variables - looked_up:
            raise VerifyError(f"{_show(s)} uses {sorted(map(str, unknown))} outside their loops")
        for access in (node for node in nodes if isinstance(node, Access)):
            if access.buffer not in buffers:
                raise VerifyError(f"{_show(s)} uses {access.buffer} where it is not declared")
            inside = nonnegative(access.offset) and nonnegative(access.buffer.size - 1 - access.offset)
            guarded = access.predicate is not TRUE or getattr(s, "predicate", TRUE) is not TRUE
            if isinstance(s, Copy) and (access is s.source or access.buffer.memory is not Memory.REGISTER):
                guarded |= bool(s.begins or s.ends)
            if access.buffer.memory is not Memory.GLOBAL and not inside and not guarded:
                raise VerifyError(f"{_show(s)} may leave {access.buffer}, which has {access.buffer.size} elements")
