"""Interprets a host program node by node. This defines the meaning of each node, which the JIT must keep."""

from collections.abc import Iterable
from typing import Any

from fusile.host.donation import taken_over
from fusile.host.program import (
    Allocate,
    BoxedFunction,
    Compiler,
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
    walk,
)
from fusile.host.streams import streams_of, with_stream_guard
from fusile.host.tensors import allocator, conformed, separated
from fusile.ir.interpret.reference import Environment
from fusile.ir.ops import Call


def evaluator(program: Program, compiler: Compiler) -> BoxedFunction:
    """Return a function that interprets `program`. `compiler` supplies the kernel of each segment."""
    kernels = {node.segment: compiler(node.segment) for node in walk(program.nodes) if isinstance(node, LaunchKernel)}

    def run(arguments: list[Any]) -> list[Any]:
        values = Environment()
        values.bind(program.inputs, arguments, program.measures)
        arguments.clear()
        execute(program.nodes, values)
        return list(values.read(program.outputs))

    def execute(nodes: Iterable[Node], values: Environment) -> None:
        for node in nodes:
            match node:
                case Allocate(tensor=t):
                    values[t] = allocator(t.device)(values.read(t.shape), values.read(t.strides), t.dtype)
                    if values.read(node.zeroed):
                        values[t].zero_()
                case TakeOver(tensor=t, donor=donor):
                    values[donor] = values[donor].data
                    values[t] = taken_over(values[donor], values.read(t.shape), values.read(t.strides), node.is_exposed)
                case Deallocate():
                    del values[node.value]
                case LaunchKernel(segment=segment):
                    kernels[segment](values.read(segment.sizes), *values.read(segment.inputs + segment.outputs))
                case View(tensor=t, base=base):
                    start = values[base].storage_offset() + values.read(node.start)
                    values[t] = values[base].as_strided(*values.read((t.shape, t.strides)), start)
                case ShardByStream():
                    values.take_chunk(node.chunk)
                case Conform(tensor=t) if values[t] is not None:
                    values[t] = values[t].to(t.dtype) if node.indexed else values[t]
                    values[t] = conformed(values[t], values.read(t.shape), values.read(t.strides), node.indexed)
                case Separate():
                    values.bind(node.read, separated(*values.read((node.written, node.read))))
                case Call():
                    values.call(node)
                case Wait():
                    values[node.collective.work]()
                case ForLoop():
                    for _ in values.iterations(node.index, node.count, node.lengths):
                        execute(node.body, values)
                case GetCurrentStream():
                    values[node.stream] = streams_of(node.device).current()
                case SetCurrentStream(stream=named) | Synchronize(stream=named):
                    streams = streams_of(node.device)
                    stream = streams[values.read(named.index)] if isinstance(named, Pooled) else values[named]
                    if isinstance(node, Synchronize):
                        streams.wait(stream)
                    else:
                        streams.switch(stream)

    return with_stream_guard(run, program)
