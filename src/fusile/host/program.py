"""Host IR: what runs on the CPU, in order, for one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusile.errors import VerifyError
from fusile.ir.concurrent import Chunk, Collective
from fusile.ir.expr import Expr, Var
from fusile.ir.ops import Call, Measure, Opaque, Tensor, Value, leaves
from fusile.ir.segments import Segment

# Given a segment, the function that runs it: run(sizes, *inputs, *outputs).
Compiler = Callable[[Segment], Callable[..., None]]
# A program as a function. It empties its list of arguments, so that they can be freed early.
BoxedFunction = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class Allocate:
    """A fresh tensor each time it runs."""

    tensor: Tensor
    zeroed: bool | Expr = False  # an expression asks for zeros only at the sizes where it is not 0

    def __str__(self) -> str:
        if isinstance(self.zeroed, Expr):
            return f"{self.tensor.describe()} = allocate(zeroed if {self.zeroed})"
        return f"{self.tensor.describe()} = allocate({'zeroed' if self.zeroed else ''})"


@dataclass(frozen=True)
class Deallocate:
    value: Tensor | Opaque

    def __str__(self) -> str:
        return f"deallocate({self.value})"


@dataclass(frozen=True)
class LaunchKernel:
    segment: Segment

    def __str__(self) -> str:
        return f"launch({[*self.segment.inputs, *self.segment.sizes]} -> {list(self.segment.outputs)})"


@dataclass(frozen=True)
class View:
    """`tensor`, with its own shape and strides, `start` elements into `base`."""

    tensor: Tensor
    base: Tensor
    start: Expr

    def __str__(self) -> str:
        return f"{self.tensor.describe()} = view({self.base}, {self.start})"


@dataclass(frozen=True)
class Conform:
    """Copies a tensor that Fusile did not allocate, in the rare case that its strides are not the traced ones."""

    tensor: Tensor
    indexed: bool  # a kernel or a view relies on its shape and its type too

    def __str__(self) -> str:
        return f"conform({self.tensor.describe()})"


@dataclass(frozen=True)
class Separate:
    """Copies each input that is `read` and overlaps one that is `written`. No guard rules that out."""

    written: tuple[Tensor, ...]
    read: tuple[Tensor, ...]

    def __str__(self) -> str:
        return f"separate({list(self.read)} from {list(self.written)})"


@dataclass(frozen=True)
class ForLoop:
    """What the body defines lasts for one turn."""

    index: Var
    count: int
    body: tuple[Node, ...]
    lengths: tuple[tuple[Var, Expr], ...] = ()  # sizes that depend on the index

    def __str__(self) -> str:
        lines = [*(f"{length} = {e}" for length, e in self.lengths), *map(_line, self.body)]
        return "\n".join([f"for {self.index} < {self.count}:", *lines]).replace("\n", "\n  ")


@dataclass(frozen=True)
class ShardByStream:
    """A view of the chunk that one turn of a loop reads or fills."""

    chunk: Chunk

    def __str__(self) -> str:
        c = self.chunk
        return f"{c.tensor.describe()} = shard_by_stream({c.whole}, axis {c.axis}, from {c.first})"


@dataclass(frozen=True)
class Pooled:
    """The stream that a device keeps for an index."""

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
    """The current stream waits for what `stream` has been given so far. The host does not."""

    stream: Opaque | Pooled
    device: torch.device

    def __str__(self) -> str:
        return f"synchronize({self.stream})"


@dataclass(frozen=True)
class Wait:
    """The current stream waits for a collective, whose tensors live until then."""

    collective: Collective

    def __str__(self) -> str:
        return f"wait({self.collective.work})"


Memory = Allocate | Deallocate | View | ShardByStream | Conform | Separate
Node = Memory | LaunchKernel | Call | Wait | ForLoop | GetCurrentStream | SetCurrentStream | Synchronize


def defines(node: Node) -> list[Value]:
    match node:
        case Call():
            return [v for v in leaves(node.result) if v is not None] + [m.symbol for m in node.measures]
        case Allocate() | View():
            return [node.tensor]
        case ShardByStream():
            return [node.chunk.tensor]
    return [node.stream] if isinstance(node, GetCurrentStream) else []


def uses(node: Node) -> list[Value]:
    """For a loop, what it takes from outside."""
    match node:
        case Call():
            return list(values_in((node.args, node.kwargs)))
        case LaunchKernel(segment=segment):
            return [*segment.inputs, *segment.outputs, *values_in(segment.sizes)]
        case Separate():
            return [*node.written, *node.read]
        case Deallocate():
            return [node.value]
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
    for leaf in leaves(tree):
        if isinstance(leaf, Expr):
            yield from leaf.vars
        elif isinstance(leaf, Tensor | Opaque):
            yield leaf


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """With each loop's body after the loop."""
    for node in nodes:
        yield node
        yield from walk(node.body) if isinstance(node, ForLoop) else ()


def _line(node: Node) -> str:
    return f"{node.result} = {node}" if isinstance(node, Call) else str(node)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Value | None, ...]
    measures: tuple[Measure, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]

    def __str__(self) -> str:
        lines = [*map(str, self.measures), *map(_line, self.nodes), f"return {self.outputs}"]
        return "\n".join([f"program{self.inputs}:", *lines]).replace("\n", "\n  ")

    def verify(self) -> None:
        live = _live_after(self.nodes, {*self.inputs, *(m.symbol for m in self.measures)})
        if dead := [v for v in values_in(self.outputs) if v not in live]:
            raise VerifyError(f"the outputs {dead} are undefined or deallocated")


def _live_after(nodes: Iterable[Node], live: set[Value | None]) -> set[Value | None]:
    for node in nodes:
        if dead := [v for v in uses(node) if v not in live]:
            raise VerifyError(f"{node} uses {dead}, which are undefined or deallocated")
        live.update(defines(node))
        if isinstance(node, Deallocate):
            live.remove(node.value)
        if isinstance(node, ForLoop) and (
            lost := live - _live_after(node.body, {*live, node.index, *dict(node.lengths)})
        ):
            raise VerifyError(f"a loop deallocates {list(lost)}, which its next turn would lack")
    return live
