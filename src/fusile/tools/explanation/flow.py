"""A host program as steps and the tensors between them. It holds no call, since a call may hold a user's tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fusile.host.program import ForLoop, LaunchKernel, Node, Program, ShardByStream, View, defines, values_in, walk
from fusile.ir.dtypes import short_name
from fusile.ir.expr import Var
from fusile.ir.ops import Call, Tensor, Value
from fusile.tools.explanation.workload import Workload

Work = LaunchKernel | Call


@dataclass(frozen=True)
class Edge:
    source: int  # the number of an earlier step
    type: str
    cut: str  # why the two are not one kernel, if both are generated


@dataclass(frozen=True)
class Step:
    is_call: bool
    part: int  # its place among the graph's segments, or among its calls
    turns: int  # of the loop around it
    edges: tuple[Edge, ...]
    inputs: tuple[str, ...]  # the types of the graph's own that it reads
    outputs: tuple[str, ...]  # and of those that it writes last, mutated inputs included
    statement: str  # a launch's line in the host program


@dataclass(frozen=True)
class Flow:
    steps: tuple[Step, ...]
    program: str
    workloads: tuple[Workload, ...] = ()  # for each of the graph's segments

    def __reduce__(self) -> tuple[object, ...]:
        return Flow, (self.steps, self.program)  # a loaded kernel cannot be pickled

    def cuts(self) -> dict[int, dict[tuple[int, str], dict[str, None]]]:
        """For each segment: the types that it reads from each other one, by that one and the reason."""
        found: dict[int, dict[tuple[int, str], dict[str, None]]] = {}
        for step in self.steps:
            for edge in (edge for edge in step.edges if edge.cut):
                key = self.steps[edge.source].part, edge.cut
                found.setdefault(step.part, {}).setdefault(key, {})[edge.type] = None
        return found


def type_of(value: Value) -> str:
    return f"{short_name(value.dtype)}{list(value.shape)}" if isinstance(value, Tensor) else "object"


def steps_of(program: Program, parts: Mapping[int, int]) -> tuple[Step, ...]:
    """`parts` has the `part` of each launch and call, by the node's identity."""
    storages: dict[Value, Value] = {}
    for node in walk(program.nodes):
        if isinstance(node, View):
            storages[node.tensor] = storages.get(node.base, node.base)
        elif isinstance(node, ShardByStream):
            storages[node.chunk.tensor] = storages.get(node.chunk.whole, node.chunk.whole)

    def stored(values: Iterable[Value]) -> dict[Value, None]:
        return dict.fromkeys(storages.get(v, v) for v in values if not isinstance(v, Var))

    work = list(_work(program.nodes))
    last = {v: k for k, (node, _) in enumerate(work) for v in stored(_writes(node))}
    given = set(program.inputs)
    visible = {*given, *stored(values_in(program.outputs))}
    writers: dict[Value, list[int]] = {}
    steps: list[Step] = []
    for k, (node, turns) in enumerate(work):
        reads, writes = stored(_reads(node)), stored(_writes(node))
        cuts: dict[Value, str] = {} if isinstance(node, Call) else dict(node.segment.cuts.items())
        edges = [
            Edge(source, type_of(v), cuts.get(v, "") if source == writers[v][0] and not steps[source].is_call else "")
            for v in reads | writes
            for source in dict.fromkeys(writers[v][:1] + writers[v][-1:] if v in writers else ())
        ]
        inputs = tuple(type_of(v) for v in reads if v in given)
        outputs = tuple(type_of(v) for v in writes if v in visible and last[v] == k)
        is_call = isinstance(node, Call)
        steps.append(Step(is_call, parts[id(node)], turns, tuple(edges), inputs, outputs, "" if is_call else str(node)))
        for v in writes:
            writers.setdefault(v, []).append(k)
    return tuple(steps)


def _work(nodes: Iterable[Node], turns: int = 1) -> Iterator[tuple[Work, int]]:
    for node in nodes:
        if isinstance(node, ForLoop):
            yield from _work(node.body, turns * node.count)
        elif isinstance(node, Work):
            yield node, turns


def _reads(node: Work) -> Iterable[Value]:
    return values_in((node.args, node.kwargs)) if isinstance(node, Call) else node.segment.inputs


def _writes(node: Work) -> Iterable[Value]:
    if isinstance(node, LaunchKernel):
        return node.segment.outputs
    return [*defines(node), *values_in(node.kwargs.get("out", node.args[:1] if node.mutates else ()))]
