"""Builds the host program of a segmented fusion. `build_program` lists the passes in order."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from fusile.host.bundles import gather_bundles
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
    View,
    Wait,
    defines,
    uses,
    values_in,
    view_bases,
    walk,
)
from fusile.ir.concurrent import Chunk, Collective, Loop
from fusile.ir.expr import ZERO
from fusile.ir.ops import Call, LayoutStorage, Opaque, Tensor, Value, map_leaves
from fusile.ir.segments import Segment, Segmented


def build_program(segmented: Segmented, checked: bool = False) -> Program:
    """Return the host program. `checked` says that the caller has verified the inputs' layouts already."""
    fusion = segmented.fusion
    nodes = sink_waits(_allocate(segmented, {}))
    program = Program(fusion.inputs, fusion.measures, tuple(nodes), fusion.outputs)
    program = separate(program, segmented)
    program = conform(program, checked)
    program = deallocate(program)
    program = gather_bundles(program, segmented.bundles)
    return assign_streams(program)


def _allocate(segmented: Segmented, chunks: Mapping[Tensor, Chunk]) -> Iterator[Node]:
    """Yield each launch and call, preceded by the views that it needs and the allocations of its outputs.

    In a loop's body, `chunks` holds the tensors that are slices of an outer tensor, and so need no allocation.
    """
    pending = dict(segmented.views)

    def views(tensors: Iterable[Tensor]) -> Iterator[View]:
        return (View(t, *pending.pop(t)) for t in tensors if t in pending)

    for step in segmented.steps:
        if isinstance(step, Segment):  # The pieces that it fills are views of new tensors.
            yield from map(Allocate, dict.fromkeys(t for t, _ in step.pieces.values() if t not in chunks))
        yield from views(step.inputs if isinstance(step, Call) else step.outputs)
        if isinstance(step, Loop):
            body = _allocate(segmented.bodies[step], {c.tensor: c for c in step.chunks})
            yield from (Allocate(t, zeroed=t in step.totals) for t in step.outputs)
            yield ForLoop(
                step.index, step.count, (*map(ShardByStream, step.chunks), *body), step.lengths, step.in_order
            )
        elif isinstance(step, LayoutStorage) and step.out not in chunks:
            yield Allocate(step.out, zeroed=False if step.padding is ZERO else step.padding)
        elif isinstance(step, Call):
            yield from _into_chunks(step, chunks)
        else:
            yield from (Allocate(t) for t in step.outputs if t not in step.in_place and t not in chunks)
            yield LaunchKernel(step)
    yield from views(segmented.fusion.output_tensors)


def _into_chunks(call: Call, chunks: Mapping[Tensor, Chunk]) -> Iterator[Call]:
    """Make a call write its results into their chunks: through `out=` if it can, and otherwise by a copy."""
    own = {t: replace(t, name=f"{t}_own") for t in call.outputs if t in chunks}
    given = chunks.get(call.inputs[0]) if isinstance(call, Collective) and call.aliases else None
    if not own or (given and given.whole is chunks[call.out].whole):
        yield call
    elif call.fills:
        yield replace(call, outputs=(), result=None, kwargs={**call.kwargs, "out": call.out})
    else:
        outputs, result = map_leaves(lambda t: own.get(t, t), (call.outputs, call.result))
        yield replace(call, outputs=outputs, result=result)
        origin, reason = replace(call.origin, op="aten.copy_"), "puts a library's result in its chunk"
        for pair in own.items():
            target = torch.Tensor.copy_
            yield Call(
                outputs=(), target=target, args=pair, kwargs={}, result=None, reason=reason, mutates=True, origin=origin
            )


def sink_waits(nodes: Iterable[Node]) -> Iterator[Node]:
    """Insert each collective's `Wait` as late as possible, so that communication overlaps computation.

    The wait comes before the first node that uses the result or overwrites any tensor, and at the latest at the end.
    """
    running: dict[Collective, set[Value]] = {}
    for node in nodes:
        for collective, results in list(running.items()):
            if _overwrites(node) or not results.isdisjoint(uses(node)):
                del running[collective]
                yield Wait(collective)
        yield replace(node, body=tuple(sink_waits(node.body))) if isinstance(node, ForLoop) else node
        if isinstance(node, Collective):
            running[node] = set(defines(node))
    yield from map(Wait, running)


def _overwrites(node: Node) -> bool:
    return node.mutates if isinstance(node, Call) else isinstance(node, LaunchKernel) and bool(node.segment.in_place)


def separate(program: Program, segmented: Segmented) -> Program:
    """Insert a `Separate` node, which copies the read inputs that turn out to overlap a written input.

    Kernels write in place as early as the dataflow allows, which is right only if no other input shares that memory.
    The node comes as late as possible, so that the GPU already has work while the host compares addresses.
    """
    targets = (t for node in program.nodes if isinstance(node, LaunchKernel) for t in node.segment.in_place)
    bases = view_bases(program.nodes)
    written = {bases.get(t, t) for t in targets}
    used = {v for node in program.nodes for v in uses(node)}
    inputs = [t for t in segmented.fusion.input_tensors if t in used]
    node = Separate(tuple(t for t in inputs if t in written), tuple(t for t in inputs if t not in written))
    if not node.written or not node.read:
        return program
    first = next(k for k, other in enumerate(program.nodes) if not _only_reads(other))
    return replace(program, nodes=(*program.nodes[:first], node, *program.nodes[first:]))


def _only_reads(node: Node) -> bool:
    """Return whether the node neither overwrites an existing tensor nor keeps a reference to one."""
    return not (_overwrites(node) or isinstance(node, View | Collective) or (isinstance(node, Call) and node.aliases))


def conform(program: Program, checked: bool = False) -> Program:
    """Insert a `Conform` node for each tensor that comes from the caller or a library and whose layout matters.

    Kernels have strides and types built in, but nothing forces a caller or a library to provide the ones that were
    traced. An input is checked at its first use, so that the first kernel does not wait for hundreds of checks.
    """
    addressing = (node for node in walk(program.nodes) if isinstance(node, LaunchKernel | View | ShardByStream))
    indexed = {v for node in addressing for v in uses(node)}
    visible = indexed | set(values_in(program.outputs))
    unchecked = set() if checked else set(program.inputs)

    def checks(values: Iterable[Value | None], wanted: set[Value]) -> Iterator[Node]:
        for t in values:
            # A tensor without axes has no strides to correct, so it is checked only for a kernel's sake.
            if isinstance(t, Tensor) and t in (wanted if t.shape else indexed):
                yield Conform(t, t in indexed)

    def with_checks(nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            if not isinstance(node, Separate):
                yield from checks(dict.fromkeys(v for v in uses(node) if v in unchecked), indexed)
                unchecked.difference_update(uses(node))
            yield replace(node, body=tuple(with_checks(node.body))) if isinstance(node, ForLoop) else node
            if isinstance(node, Wait):
                yield from checks(defines(node.collective), visible)
            elif isinstance(node, Call) and not isinstance(node, Collective):
                yield from checks(defines(node), visible)

    return replace(program, nodes=tuple(with_checks(program.nodes)))


def deallocate(program: Program) -> Program:
    """Release every tensor after its last use, so that PyTorch's allocator can reuse its memory.

    A tensor that a loop takes from outside is held until the loop has ended.
    """
    needed_later = set(values_in(program.outputs))

    def release(values: Iterable[Value | None]) -> Iterator[Node]:
        for value in values:
            if isinstance(value, Tensor | Opaque) and value not in needed_later:
                needed_later.add(value)
                yield Deallocate(value)

    def backwards(nodes: tuple[Node, ...]) -> Iterator[Node]:
        for node in reversed(nodes):
            yield from release([*uses(node), *defines(node)])
            yield replace(node, body=tuple(backwards(node.body))[::-1]) if isinstance(node, ForLoop) else node

    last_to_first = list(backwards(program.nodes))
    last_to_first += release(program.inputs)  # inputs that nothing uses are released at the very start
    return replace(program, nodes=tuple(reversed(last_to_first)))


def assign_streams(program: Program) -> Program:
    """Run each iteration of a loop on a stream of its own, unless the loop must run in order.

    Each such stream first waits for the caller's stream. After the loop, the caller's stream waits for all of them.
    """
    nodes: list[Node] = []
    for node in program.nodes:
        if not isinstance(node, ForLoop) or node.in_order:
            nodes.append(node)
            continue
        device = next(inner.chunk.whole.device for inner in node.body if isinstance(inner, ShardByStream))
        main, own = Opaque("main_stream"), Pooled(node.index)
        nodes += [
            GetCurrentStream(main, device),
            replace(node, body=(SetCurrentStream(own, device), Synchronize(main, device), *node.body)),
            SetCurrentStream(main, device),
            ForLoop(node.index, node.count, (Synchronize(own, device),)),
        ]
    return replace(program, nodes=tuple(nodes))
