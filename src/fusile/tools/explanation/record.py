"""Watches one call being compiled, and sums up its host programs as an explanation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.frontends.torch.backend import make_backend
from fusile.host.program import LaunchKernel, walk
from fusile.ir.expr import Var
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Tensor
from fusile.options import Options
from fusile.pipeline import Compiled
from fusile.runtime.runner import SegmentRunner
from fusile.tools.explanation.flow import Flow, steps_of, type_of
from fusile.tools.explanation.report import Explanation, Graph, Kernel, LibraryCall, Segment
from fusile.tools.explanation.workload import LibraryMatmul, Workload
from fusile.torch_api.isolation import call_in_isolation

Recording = list[tuple[str, Compiled]]  # Each graph comes with its kind, such as "forward".


def record(
    fn: Callable[..., Any] | FusionDefinition,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Recording:
    """Compile `fn` and call it once. Return the graphs that were compiled, in order."""
    if isinstance(fn, FusionDefinition):
        if kwargs:
            raise TypeError(f"a FusionDefinition takes its inputs by position, but explain got {', '.join(kwargs)}")
        executor = executor_for(fn.fusion._complete(), Options.parse(options))
        executor.run(args)
        return [("inference", executor.entry(args).prepared.compiled)]
    if not callable(fn):
        raise TypeError(
            f"explain expected a function or a module, but got a {type(fn).__name__}; "
            "write explain(fn, x), not explain(fn(x))"
        )
    recording: Recording = []
    backend = make_backend(Options.parse(options), lambda kind, compiled: recording.append((kind, compiled)))
    call_in_isolation(fn, args, kwargs, backend)
    return recording


def summarize(recording: Recording) -> Explanation:
    return Explanation(graphs=tuple(_graph(kind, compiled) for kind, compiled in recording))


def _graph(kind: str, compiled: Compiled) -> Graph:
    """Sum up one graph. Launches or calls that are alike, as those of a model's layers are, get one entry."""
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
    graph = Graph(kind=kind, segments=segments, calls=tuple(map(_call, calls.values())))
    parts = {id(node): k for k, alike in enumerate(launches.values()) for node in alike}
    parts |= {id(node): k for k, alike in enumerate(calls.values()) for node in alike}
    flow = Flow(
        steps=steps_of(compiled.program, parts),
        program=str(compiled.program),
        tunings=tuple(workload.segment.tuning for workload in workloads),
        workloads=workloads,
        matmuls=tuple(_matmuls(alike, compiled.hints) for alike in calls.values()),
    )
    object.__setattr__(graph, "_flow", flow)
    return graph


def _tune_if_never_called(workload: Workload) -> None:
    """Plans are tuned by a kernel's first call. A backward graph is not run here, so it is tuned on scratch tensors."""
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


def _matmuls(alike: Sequence[Call], hints: Mapping[Var, int]) -> tuple[LibraryMatmul, ...]:
    """Group the matmuls among some calls by the types, shapes and strides of their arguments."""
    groups: dict[object, list[Matmul]] = {}
    for call in alike:
        if isinstance(call, Matmul):
            groups.setdefault(tuple((t.dtype, t.shape, t.strides) for t in call.inputs), []).append(call)
    return tuple(LibraryMatmul(ops[0], hints, len(ops)) for ops in groups.values())


def _types(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return tuple(map(type_of, tensors))


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, texts)))
