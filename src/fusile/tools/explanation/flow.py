"""Describes a host program as steps, which are its launches and calls, and the tensors that pass between them.

An explanation must not keep the user's tensors alive. A call may hold one, so no call is kept here.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fusile.host.program import ForLoop, LaunchKernel, Node, Program, ShardByStream, View, defines, values_in, walk
from fusile.ir.dtypes import short_name
from fusile.ir.expr import Var
from fusile.ir.ops import Call, Tensor, Value
from fusile.tools.explanation.summary import Times
from fusile.tools.explanation.workload import Workload

Work = LaunchKernel | Call


@dataclass(frozen=True)
class Edge:
    """A tensor that a step takes from an earlier one."""

    source: int  # This is the number of the earlier step.
    type: str
    cut: str  # If both steps are generated, this says why they are not one kernel.


@dataclass(frozen=True)
class Step:
    """A launch or a library call."""

    is_call: bool
    part: int  # This is its place among the graph's segments, or among its calls.
    turns: int  # The loops around it run it this many times.
    edges: tuple[Edge, ...]
    inputs: tuple[str, ...]  # These are the types of the graph's inputs that it reads.
    outputs: tuple[str, ...]  # These are the types of the graph's outputs and mutated inputs that it writes last.
    statement: str  # For a launch, this is its line in the host program.


@dataclass(frozen=True)
class Flow:
    """What an explanation knows of a graph beyond its public fields."""

    steps: tuple[Step, ...]
    program: str
    tunings: tuple[str, ...]  # For each segment, this says how it compared with the library, if it was timed.
    times: Times
    workloads: tuple[Workload, ...] = ()  # There is one for each segment.

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out what is needed only for counting registers, since a loaded kernel cannot be pickled."""
        return Flow, (self.steps, self.program, self.tunings, self.times)

    def cuts(self) -> dict[int, dict[tuple[int, str], dict[str, None]]]:
        """Say for each segment what it reads from other segments, and why it was not fused with them.

        For example, `{1: {(0, reason): {"float32[4, 8]": None}}}` means that segment 1 reads one tensor from segment 0.
        """
        found: dict[int, dict[tuple[int, str], dict[str, None]]] = {}
        for step in self.steps:
            for edge in step.edges:
                if edge.cut:
                    key = self.steps[edge.source].part, edge.cut
                    found.setdefault(step.part, {}).setdefault(key, {})[edge.type] = None
        return found


def type_of(value: Value) -> str:
    return f"{short_name(value.dtype)}{list(value.shape)}" if isinstance(value, Tensor) else "object"


def steps_of(program: Program, parts: Mapping[int, int]) -> tuple[Step, ...]:
    """Return the steps of a program. `parts` gives the `part` of each launch and call, by the `id` of its node."""
    storages: dict[Value, Value] = {}
    for node in walk(program.nodes):
        if isinstance(node, View):
            storages[node.tensor] = storages.get(node.base, node.base)
        elif isinstance(node, ShardByStream):
            storages[node.chunk.tensor] = storages.get(node.chunk.whole, node.chunk.whole)

    def stored(values: Iterable[Value]) -> dict[Value, None]:
        """Replace each view by the tensor that owns its memory."""
        return dict.fromkeys(storages.get(v, v) for v in values if not isinstance(v, Var))

    work = list(work_of(program.nodes))
    last_writer = {v: k for k, (node, _) in enumerate(work) for v in stored(_writes(node))}
    given = set(program.inputs)
    visible = {*given, *stored(values_in(program.outputs))}
    writers: dict[Value, list[int]] = {}
    steps: list[Step] = []
    for k, (node, turns) in enumerate(work):
        reads, writes = stored(_reads(node)), stored(_writes(node))
        cuts: dict[Value, str] = {} if isinstance(node, Call) else dict(node.segment.cuts.items())
        edges = []
        for v in filter(writers.__contains__, reads | writes):
            # A tensor comes from the step that made it, and from the last step that changed it in place.
            first, latest = writers[v][0], writers[v][-1]
            edges.append(Edge(first, type_of(v), "" if steps[first].is_call else cuts.get(v, "")))
            if latest != first:
                edges.append(Edge(latest, type_of(v), ""))
        inputs = tuple(type_of(v) for v in reads if v in given)
        outputs = tuple(type_of(v) for v in writes if v in visible and last_writer[v] == k)
        is_call = isinstance(node, Call)
        steps.append(Step(is_call, parts[id(node)], turns, tuple(edges), inputs, outputs, "" if is_call else str(node)))
        for v in writes:
            writers.setdefault(v, []).append(k)
    return tuple(steps)


def work_of(nodes: Iterable[Node], turns: int = 1) -> Iterator[tuple[Work, int]]:
    """Yield each launch and call, with the number of times that the loops around it run it."""
    for node in nodes:
        if isinstance(node, ForLoop):
            yield from work_of(node.body, turns * node.count)
        elif isinstance(node, Work):
            yield node, turns


def _reads(node: Work) -> Iterable[Value]:
    return values_in((node.args, node.kwargs)) if isinstance(node, Call) else node.segment.inputs


def _writes(node: Work) -> Iterable[Value]:
    if isinstance(node, LaunchKernel):
        return node.segment.outputs
    mutated = node.args[:1] if node.mutates else ()
    return [*defines(node), *values_in(node.kwargs.get("out", mutated))]
