"""Watches one call being compiled, and sums up its host programs as an explanation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.frontends.torch.backend import make_backend
from fusile.host.program import LaunchKernel, walk
from fusile.ir.ops import Call, Tensor
from fusile.options import Options
from fusile.pipeline import Compiled
from fusile.tools.explanation.flow import Flow, steps_of, type_of
from fusile.tools.explanation.report import Explanation, Graph, Kernel, LibraryCall, Segment
from fusile.tools.explanation.workload import Workload
from fusile.torch_api.isolation import call_in_isolation

Recording = list[tuple[str, Compiled]]  # each graph, after its kind


def record(
    fn: Callable[..., Any] | FusionDefinition,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Recording:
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
    launches: dict[object, list[LaunchKernel]] = {}  # those that are alike
    calls: dict[object, list[Call]] = {}
    for node in walk(compiled.program.nodes):
        if isinstance(node, LaunchKernel):
            key = compiled.runners[node.segment], _types(node.segment.inputs), _types(node.segment.outputs)
            launches.setdefault(key, []).append(node)
        elif isinstance(node, Call):
            calls.setdefault((node.name, node.reason), []).append(node)
    firsts = (alike[0].segment for alike in launches.values())
    workloads = tuple(Workload(segment, compiled.runners[segment], compiled.hints) for segment in firsts)
    segments = tuple(map(_segment, launches.values(), workloads))
    graph = Graph(kind=kind, segments=segments, calls=tuple(map(_call, calls.values())))
    parts = {id(node): k for k, alike in enumerate(launches.values()) for node in alike}
    parts |= {id(node): k for k, alike in enumerate(calls.values()) for node in alike}
    object.__setattr__(graph, "_flow", Flow(steps_of(compiled.program, parts), str(compiled.program), workloads))
    return graph


def _segment(alike: Sequence[LaunchKernel], first: Workload) -> Segment:
    origins = [origin for node in alike for origin in node.segment.origins]
    return Segment(
        ops=_distinct(origin.op for origin in origins),
        lines=_distinct(origin.line for origin in origins),
        inputs=_types(first.segment.inputs),
        outputs=_types(first.segment.outputs),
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
