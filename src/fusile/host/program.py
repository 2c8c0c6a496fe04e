"""Defines the nodes of the host IR, and the values that each node defines and uses.

A `Program` is the list of nodes that the CPU executes for one call:

    t4: float32[1024, 128] = allocate()
    conform(t0: float32[1024, 128])
    launch([t0] -> [t4])
    deallocate(t0)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusile.errors import VerifyError
from fusile.ir.concurrent import Chunk, Collective
from fusile.ir.expr import Expr, Var
from fusile.ir.ops import Call, Measure, Opaque, Tensor, Value, leaves
from fusile.ir.segments import Segment

# A `Compiler` takes a segment, and returns the function that runs it as run(sizes, *inputs, *outputs).
Compiler = Callable[[Segment], Callable[..., None]]
# `Bundles` has the function that runs the segments of each bundle, as run(*all inputs, *all outputs).
Bundles = Mapping[tuple[Segment, ...], Callable[..., None]]
# A program is called in PyTorch's boxed convention. It takes one list of arguments and empties that list, so that each
# argument can be freed after its last use.
BoxedFunction = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class Allocate:
    """Allocates a new tensor from PyTorch's allocator each time it runs."""

    tensor: Tensor
    zeroed: bool | Expr = False  # an expression asks for zeros only at the sizes where it is not 0

    def __str__(self) -> str:
        if isinstance(self.zeroed, Expr):
            return f"{self.tensor.describe()} = allocate(zeroed if {self.zeroed})"
        return f"{self.tensor.describe()} = allocate({'zeroed' if self.zeroed else ''})"


@dataclass(frozen=True)
class TakeOver:
    """Gives `tensor` the memory of `donor` if nothing else holds it, and allocates otherwise.

    The next launch fills `tensor`, and is the last use of `donor`.
    """

    tensor: Tensor
    donor: Tensor
    is_exposed: bool  # Code outside this program may have used the donor, on any stream.

    def __str__(self) -> str:
        return f"{self.tensor.describe()} = take_over({self.donor})"


@dataclass(frozen=True)
class Deallocate:
    """Drops the program's reference to a value."""

    value: Tensor | Opaque

    def __str__(self) -> str:
        return f"deallocate({self.value})"


@dataclass(frozen=True)
class LaunchKernel:
    """Launches a segment's kernel on the current stream."""

    segment: Segment

    def __str__(self) -> str:
        return f"launch({[*self.segment.inputs, *self.segment.sizes]} -> {list(self.segment.outputs)})"


@dataclass(frozen=True)
class View:
    """Defines `tensor` as a view of `base`, with its own shape and strides, that begins `start` elements into it."""

    tensor: Tensor
    base: Tensor
    start: Expr

    def __str__(self) -> str:
        return f"{self.tensor.describe()} = view({self.base}, {self.start})"


@dataclass(frozen=True)
class Conform:
    """Checks a tensor that Fusile did not allocate, and copies it if its strides are not the traced ones."""

    tensor: Tensor
    indexed: bool  # a kernel or a view relies on its shape and its type too

    def __str__(self) -> str:
        return f"conform({self.tensor.describe()})"


@dataclass(frozen=True)
class Separate:
    """Copies each `read` input that overlaps a `written` one. No guard of the frontend rules out such an overlap."""

    written: tuple[Tensor, ...]
    read: tuple[Tensor, ...]

    def __str__(self) -> str:
        return f"separate({list(self.read)} from {list(self.written)})"


@dataclass(frozen=True)
class ForLoop:
    """Runs `body` `count` times. A value that the body defines lives for one iteration."""

    index: Var
    count: int
    body: tuple[Node, ...]
    lengths: tuple[tuple[Var, Expr], ...] = ()  # sizes that depend on the index
    in_order: bool = False  # The iterations get no streams of their own.

    def __str__(self) -> str:
        lines = [*(f"{length} = {e}" for length, e in self.lengths), *map(_line, self.body)]
        return "\n".join([f"for {self.index} < {self.count}:", *lines]).replace("\n", "\n  ")


@dataclass(frozen=True)
class ShardByStream:
    """Defines a view of the chunk that one iteration of a loop reads or fills."""

    chunk: Chunk

    def __str__(self) -> str:
        c = self.chunk
        return f"{c.tensor.describe()} = shard_by_stream({c.whole}, axis {c.axis}, from {c.first})"


@dataclass(frozen=True)
class Pooled:
    """Names one of the side streams that a device keeps, by its index."""

    index: Expr

    def __str__(self) -> str:
        return f"streams[{self.index}]"


@dataclass(frozen=True)
class GetCurrentStream:
    stream: Opaque
    device: torch.device

    def __str__(self) -> str:
        return f"{self.stream} = get_current_stream()"


@dataclass(frozen=True)
class SetCurrentStream:
    stream: Opaque | Pooled
    device: torch.device

    def __str__(self) -> str:
        return f"set_current_stream({self.stream})"


@dataclass(frozen=True)
class Synchronize:
    """Makes the current stream wait for the work that `stream` has been given so far. The host does not wait."""

    stream: Opaque | Pooled
    device: torch.device

    def __str__(self) -> str:
        return f"synchronize({self.stream})"


@dataclass(frozen=True)
class Wait:
    """Makes the current stream wait for a collective. The collective's tensors stay alive until then."""

    collective: Collective

    def __str__(self) -> str:
        return f"wait({self.collective.work})"


Memory = Allocate | TakeOver | Deallocate | View | ShardByStream | Conform | Separate
Node = Memory | LaunchKernel | Call | Wait | ForLoop | GetCurrentStream | SetCurrentStream | Synchronize


def defines(node: Node) -> list[Value]:
    """Return the tensors, objects and size symbols that the node creates."""
    match node:
        case Call():
            return [v for v in leaves(node.result) if v is not None] + [m.symbol for m in node.measures]
        case Allocate() | TakeOver() | View():
            return [node.tensor]
        case ShardByStream():
            return [node.chunk.tensor]
    return [node.stream] if isinstance(node, GetCurrentStream) else []


def uses(node: Node) -> list[Value]:
    """Return the values that the node needs. For a loop, these are the values that it takes from outside."""
    match node:
        case Call():
            return list(values_in((node.args, node.kwargs)))
        case LaunchKernel(segment=segment):
            return [*segment.inputs, *segment.outputs, *values_in(segment.sizes)]
        case Separate():
            return [*node.written, *node.read]
        case Deallocate():
            return [node.value]
        case TakeOver():
            return list(values_in((node.donor, node.tensor.shape, node.tensor.strides)))
        case View():
            return list(values_in((node.base, node.start, node.tensor.shape, node.tensor.strides)))
        case ShardByStream(chunk=c):
            return list(values_in((c.whole, c.first, c.tensor.shape)))
        case Wait():
            return [*uses(node.collective), *defines(node.collective)]
        case ForLoop():
            own = {node.index, *dict(node.lengths), *(v for inner in node.body for v in defines(inner))}
            needed = [*values_in(node.lengths), *(v for inner in node.body for v in uses(inner))]
            return [v for v in dict.fromkeys(needed) if v not in own]
        case GetCurrentStream():
            return []
        case SetCurrentStream(stream=stream) | Synchronize(stream=stream):
            return list(values_in(stream.index if isinstance(stream, Pooled) else stream))
    layout = values_in((node.tensor.shape, node.tensor.strides))
    return [*layout, *([node.tensor] if isinstance(node, Conform) else [])]


def values_in(tree: Any) -> Iterator[Value]:
    """Yield the tensors, objects and size symbols in a nested container."""
    for leaf in leaves(tree):
        if isinstance(leaf, Expr):
            yield from leaf.vars
        elif isinstance(leaf, Tensor | Opaque):
            yield leaf


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield every node, with each loop followed by the nodes of its body."""
    for node in nodes:
        yield node
        if isinstance(node, ForLoop):
            yield from walk(node.body)


def view_bases(nodes: Iterable[Node]) -> dict[Value, Value]:
    """Map each tensor that a `View` defines to the tensor that owns its memory."""
    bases: dict[Value, Value] = {}
    for node in walk(nodes):
        if isinstance(node, View):
            bases[node.tensor] = bases.get(node.base, node.base)
    return bases


def _line(node: Node) -> str:
    return f"{node.result} = {node}" if isinstance(node, Call) else str(node)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Value | None, ...]
    measures: tuple[Measure, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    bundles: tuple[tuple[Segment, ...], ...] = ()  # The launches of each are adjacent, and may be made as one.

    def __str__(self) -> str:
        joined = {segment for members in self.bundles for segment in members[1:]}

        def line(node: Node) -> str:
            return f"and {node}" if isinstance(node, LaunchKernel) and node.segment in joined else _line(node)

        lines = [*map(str, self.measures), *map(line, self.nodes), f"return {self.outputs}"]
        return "\n".join([f"program{self.inputs}:", *lines]).replace("\n", "\n  ")

    def verify(self) -> None:
        """Raise VerifyError if a value is used before its definition or after its deallocation."""
        live = _live_after(self.nodes, {*self.inputs, *(m.symbol for m in self.measures)})
        if dead := [v for v in values_in(self.outputs) if v not in live]:
            raise VerifyError(f"the outputs {dead} are undefined or deallocated")
        _check_donors(self)


def _check_donors(program: Program) -> None:
    """Raise `VerifyError` if a tensor is used after a launch that may have overwritten it."""
    donors: dict[Tensor, Tensor] = {}
    lost: set[Value] = set()
    for node in walk(program.nodes):
        if not isinstance(node, Deallocate) and not lost.isdisjoint(uses(node)):
            raise VerifyError(f"{node} uses a tensor whose memory has been taken over")
        if isinstance(node, TakeOver):
            donors[node.tensor] = node.donor
        elif isinstance(node, LaunchKernel):
            lost.update(donors[t] for t in node.segment.outputs if t in donors)
    if not lost.isdisjoint(values_in(program.outputs)):
        raise VerifyError("the program returns a tensor whose memory has been taken over")


def _live_after(nodes: Iterable[Node], live: set[Value | None]) -> set[Value | None]:
    for node in nodes:
        if dead := [v for v in uses(node) if v not in live]:
            raise VerifyError(f"{node} uses {dead}, which are undefined or deallocated")
        live.update(defines(node))
        if isinstance(node, Deallocate):
            live.remove(node.value)
        if isinstance(node, ForLoop):
            after_body = _live_after(node.body, {*live, node.index, *dict(node.lengths)})
            if lost := live - after_body:
                raise VerifyError(f"a loop deallocates {list(lost)}, which its next iteration would lack")
    return live
