"""Turns the host programs of a recorded call into an explanation."""

from collections.abc import Iterable, Sequence

from fusile.host.program import LaunchKernel, walk
from fusile.ir.ops import Call, Tensor
from fusile.runtime.runner import SegmentRunner
from fusile.tools.explanation.costs import costs_of, device_of
from fusile.tools.explanation.flow import Flow, steps_of, type_of
from fusile.tools.explanation.record import Recorded, Recording
from fusile.tools.explanation.report import Explanation, Graph, Kernel, LibraryCall, Segment
from fusile.tools.explanation.summary import Times
from fusile.tools.explanation.workload import Workload


def describe(recording: Recording) -> Explanation:
    explanation = Explanation(graphs=tuple(map(_graph, recording.graphs)))
    object.__setattr__(explanation, "_uncompiled", recording.uncompiled)
    return explanation


def _graph(recorded: Recorded) -> Graph:
    """Sum up one graph. Launches or calls that are alike, as those of a model's layers are, get one entry."""
    compiled = recorded.compiled
    launches: dict[object, list[LaunchKernel]] = {}
    calls: dict[object, list[Call]] = {}
    for node in walk(compiled.program.nodes):
        if isinstance(node, LaunchKernel):
            key = compiled.runners[node.segment], _types(node.segment.inputs), _types(node.segment.outputs)
            launches.setdefault(key, []).append(node)
        elif isinstance(node, Call):
            calls.setdefault((node.name, node.reason), []).append(node)
    firsts = (alike[0].segment for alike in launches.values())
    workloads = tuple(Workload(segment, compiled.runners[segment], compiled.hints) for segment in firsts)
    for workload in workloads:
        _tune_if_never_called(workload)
    segments = tuple(map(_segment, launches.values(), workloads))
    graph = Graph(kind=recorded.kind, segments=segments, calls=tuple(map(_call, calls.values())))
    parts = {id(node): k for k, alike in enumerate(launches.values()) for node in alike}
    parts |= {id(node): k for k, alike in enumerate(calls.values()) for node in alike}
    flow = Flow(
        steps=steps_of(compiled.program, parts),
        program=str(compiled.program),
        tunings=tuple(workload.segment.tuning for workload in workloads),
        times=_times(recorded, parts),
        workloads=workloads,
    )
    object.__setattr__(graph, "_flow", flow)
    return graph


def _times(recorded: Recorded, parts: dict[int, int]) -> Times:
    compiled, outcome, calls = recorded.compiled, recorded.outcome, recorded.calls
    device = device_of(compiled).name
    if isinstance(outcome, str):
        return Times(device, costs_of(compiled, parts, None, calls), host=0, untimed=outcome)
    return Times(device, costs_of(compiled, parts, outcome, calls), host=outcome.host * calls, untimed="")


def _tune_if_never_called(workload: Workload) -> None:
    """Plans are tuned by a kernel's first call. For a backward graph that was not rehearsed, make that call here."""
    if isinstance(workload.runner, SegmentRunner) and workload.runner.untuned and (found := workload.launch()):
        launch, tensors = found
        launch(*tensors)


def _segment(alike: Sequence[LaunchKernel], first: Workload) -> Segment:
    origins = [origin for node in alike for origin in node.segment.origins]
    pieces = first.segment.pieces  # A tensor that the kernel writes in several pieces is listed once, as a whole.
    outputs = dict.fromkeys(pieces[t][0] if t in pieces else t for t in first.segment.outputs)
    return Segment(
        ops=_distinct(origin.op for origin in origins),
        lines=_distinct(origin.line for origin in origins),
        inputs=_types(first.segment.inputs),
        outputs=_types(outputs),
        kernels=tuple(Kernel(name=s.name, plan=plan, source=s.text) for plan, s in first.runner.describe()),
        failure=first.runner.failure,
        count=len(alike),
    )


def _call(alike: Sequence[Call]) -> LibraryCall:
    lines = _distinct(call.origin.line for call in alike)
    return LibraryCall(op=alike[0].name, reason=alike[0].reason, lines=lines, count=len(alike))


def _types(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return tuple(map(type_of, tensors))


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, texts)))
