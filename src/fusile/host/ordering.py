"""Proves that a host program has no race between streams, by simulating it with vector clocks.

Each stream counts its own steps, and knows up to which step it has waited for every other stream. Two accesses to a
buffer, of which one writes, are ordered only if the later stream has waited for the earlier step. This loop body is
refused, for example, because stream 0 has not waited for the kernel that fills t1:

    launch([t0] -> [t1])            # on the caller's stream
    set_current_stream(streams[0])
    launch([t1] -> [t2])            # needs synchronize(main_stream) first

PyTorch's allocator gives freed memory back to the stream that allocated it, without waiting. So an allocation counts as
a write on that stream, and at a free that stream must have waited for every use. A collective runs on a stream of its
own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fusile.errors import VerifyError
from fusile.host.program import (
    Allocate,
    Conform,
    Deallocate,
    ForLoop,
    GetCurrentStream,
    LaunchKernel,
    Node,
    Pooled,
    Program,
    Separate,
    SetCurrentStream,
    ShardByStream,
    Synchronize,
    TakeOver,
    View,
    Wait,
    defines,
    uses,
    values_in,
)
from fusile.ir.concurrent import Chunk, Collective
from fusile.ir.interpret.reference import Environment
from fusile.ir.ops import Call, Opaque, Tensor, Value

# A slice of a tensor, as (tensor, axis, start, end). None stands for the whole buffer.
Part = tuple[Tensor, int, int, int] | None


@dataclass(eq=False)
class _Stream:
    name: str
    # the last step of each stream that this one has waited for
    clock: Counter[_Stream] = field(default_factory=Counter)


@dataclass(eq=False)
class _Buffer:
    """A `_Buffer` is one allocation. `owner` is the stream that allocated it, and `holders` is its reference count."""

    name: str
    owner: _Stream
    holders: int = 0
    # The latest access for each (stream, part, whether it wrote), with the stream's step number and the node.
    latest: dict[tuple[_Stream, Part, bool], tuple[int, Node]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Reach:
    """A `_Reach` describes a value's memory: the buffer that it keeps alive, and all parts that it may be a view of."""

    held: _Buffer
    parts: frozenset[tuple[_Buffer, Part]]


def check_ordering(program: Program) -> None:
    """Raise VerifyError unless events order every two accesses to memory of which one writes or frees it."""
    run = _Simulation()
    shared = _Buffer("the inputs' memory", run.main, holders=1)  # they may be views of each other
    for given in program.inputs:
        if isinstance(given, Tensor | Opaque):
            run.bind(given, run.fresh(given, [(shared, None)]))
    run.execute(program.nodes)
    if run.current is not run.main:
        raise VerifyError(f"the program ends on {run.current.name}")
    for value in values_in(program.outputs):
        if value in run.values and (owner := run.values[value].held.owner) is not run.main:
            raise VerifyError(f"the output {value} belongs to {owner.name}, but the caller uses it on its own")
    for buffer in run.buffers:
        _demand_order(buffer, None, True, run.main, "the caller")


def _demand_order(buffer: _Buffer, part: Part, writes: bool, stream: _Stream, user: object) -> None:
    """Raise unless `stream` has waited for every earlier access that conflicts with this one."""
    for (other, theirs, wrote), (step, node) in buffer.latest.items():
        if (writes or wrote) and stream.clock[other] < step and _overlap(part, theirs):
            raise VerifyError(f"a race for {buffer.name}: {user} on {stream.name} may overtake {node} on {other.name}")


def _record(buffer: _Buffer, part: Part, writes: bool, stream: _Stream, node: Node) -> None:
    _demand_order(buffer, part, writes, stream, node)
    buffer.latest[stream, part, writes] = stream.clock[stream], node


def _overlap(a: Part, b: Part) -> bool:
    """Return whether two parts may overlap. Only disjoint slices along one axis of one tensor are known not to."""
    return a is None or b is None or a[:2] != b[:2] or max(a[2], b[2]) < min(a[3], b[3])


class _Simulation:
    """A `_Simulation` tracks the streams and buffers of a program while its nodes run, with all loops unrolled."""

    def __init__(self) -> None:
        self.current = self.main = _Stream("the caller's stream")
        self.streams: dict[object, _Stream] = {}  # by pooled index, or by the value that names a stream or a collective
        self.values: dict[Value, _Reach] = {}
        self.buffers: list[_Buffer] = []
        self.sizes = Environment()

    def execute(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            match node:
                case Allocate(tensor=t):
                    self.bind(t, self.fresh(t))
                    self.use(node, self.current, [], [t])
                case TakeOver(tensor=t):  # Writing it may write new memory, or the donor's.
                    self.bind(t, self.fresh(t, [(self.values[node.donor].held, None)]))
                case Deallocate():
                    self.release(self.values.pop(node.value, None))
                case View():
                    self.bind(node.tensor, self.values[node.base])
                case ShardByStream(chunk=chunk):
                    self.bind(chunk.tensor, self.narrowed(chunk))
                case Conform() | Separate():
                    self.copy(node, [node.tensor] if isinstance(node, Conform) else node.read)
                case LaunchKernel(segment=segment):
                    self.use(node, self.current, segment.inputs, segment.outputs)
                case Call():
                    self.call(node)
                case ForLoop():
                    for _ in self.sizes.iterations(node.index, node.count, node.lengths):
                        self.execute(node.body)
                case GetCurrentStream():
                    self.streams[node.stream] = self.current
                case SetCurrentStream():
                    self.current = self.stream(node.stream)
                case Synchronize():
                    self.current.clock |= self.stream(node.stream).clock
                case Wait():
                    self.current.clock |= self.stream(node.collective.work).clock

    def stream(self, named: Opaque | Pooled) -> _Stream:
        if isinstance(named, Opaque):
            return self.streams[named]
        index = self.sizes.read(named.index)
        return self.streams.setdefault(index, _Stream(f"stream {index}"))

    def fresh(self, value: Value, others: Iterable[tuple[_Buffer, Part]] = ()) -> _Reach:
        """Allocate a buffer for `value` on the current stream. The value may also be a view of the `others`."""
        self.buffers.append(buffer := _Buffer(str(value), self.current))
        return _Reach(buffer, frozenset([(buffer, None), *others]))

    def narrowed(self, c: Chunk) -> _Reach:
        """Return the memory of a chunk. If its bounds depend on the inputs' sizes, that is all of the whole tensor."""
        reach, bounds = self.values[c.whole], (c.first, c.first + c.tensor.shape[c.axis])
        if any(v not in self.sizes for v in values_in(bounds)):
            return reach
        start, end = self.sizes.read(bounds)
        part: Part = c.whole, c.axis, start, end
        return _Reach(reach.held, frozenset((buffer, old or part) for buffer, old in reach.parts))

    def bind(self, value: Value, reach: _Reach) -> None:
        reach.held.holders += 1
        self.release(self.values.get(value))
        self.values[value] = reach

    def release(self, reach: _Reach | None) -> None:
        """Drop one reference to a value's buffer. A buffer that is freed by this may be reused at once."""
        if reach:
            reach.held.holders -= 1
            for buffer, _ in reach.parts:
                if not buffer.holders and not reach.held.holders:
                    _demand_order(buffer, None, True, buffer.owner, "reuse after a free")

    def use(self, node: Node, stream: _Stream, read: Iterable[Value], written: Iterable[Value]) -> None:
        """Advance `stream` by one step, and record that step's reads and writes."""
        stream.clock[stream] += 1
        for writes, values in (False, read), (True, written):
            for value in values:
                if value not in self.values:  # a size has no memory
                    continue
                for buffer, part in self.values[value].parts:
                    _record(buffer, part, writes, stream, node)

    def copy(self, node: Node, tensors: Iterable[Tensor]) -> None:
        """Simulate a node that may replace each of `tensors` by a copy, which is written on the current stream."""
        self.use(node, self.current, tensors, [])
        for t in tensors:
            if self.values[t].held.owner is not self.current:
                self.bind(t, self.fresh(t, self.values[t].parts))
            _record(self.values[t].held, None, True, self.current, node)

    def call(self, call: Call) -> None:
        given, stream = [v for v in uses(call) if v in self.values], self.current
        written = [*given] if call.mutates else [*values_in(call.kwargs.get("out"))]
        if isinstance(call, Collective):
            stream = self.streams[call.work] = _Stream(f"the stream of {call.work}", stream.clock.copy())
            if call.aliases:  # an in-place collective overwrites its first argument
                written += given[:1]
        self.use(call, stream, given, written)
        viewed = [pair for v in given for pair in self.values[v].parts] if call.aliases else []
        for value in defines(call):
            if not isinstance(value, Tensor | Opaque):  # a size has no memory
                continue
            if isinstance(call, Collective) and call.aliases and value is call.out:
                self.bind(value, self.values[given[0]])
            else:
                self.bind(value, reach := self.fresh(value, () if isinstance(call, Collective) else viewed))
                _record(reach.held, None, True, stream, call)
