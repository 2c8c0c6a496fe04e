"""Makes the one call that is explained, and notes what is compiled for it, what runs, and how long that takes."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.execute.executor import flattened
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.frontends.torch.backend import make_backend
from fusile.options import Options
from fusile.pipeline import Compiled
from fusile.tools.explanation.rehearsal import Outcome, Rehearsal, backward_arguments
from fusile.tools.explanation.summary import Note, Uncompiled
from fusile.torch_api.isolation import call_in_isolation
from fusile.torch_api.watching import Place, Watcher, unwatched


@dataclass
class Recorded:
    """One compiled graph of the call."""

    kind: str  # For example, "forward".
    compiled: Compiled
    calls: int = 1
    outcome: Outcome = "it was not run"
    backward: Recorded | None = None  # For a forward graph, this is the backward graph that was compiled with it.


@dataclass(frozen=True)
class Recording:
    graphs: Sequence[Recorded]  # They are in the order in which they were compiled.
    uncompiled: Uncompiled = field(default_factory=Uncompiled)


def record(
    fn: Callable[..., Any] | FusionDefinition,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Recording:
    """Compile `fn` and call it once."""
    if isinstance(fn, FusionDefinition):
        if kwargs:
            raise TypeError(f"a FusionDefinition takes its inputs by position, but explain got {', '.join(kwargs)}")
        return _record_definition(fn, args, Options.parse(options))
    if not callable(fn):
        raise TypeError(
            f"explain expected a function or a module, but got a {type(fn).__name__}; "
            "write explain(fn, x), not explain(fn(x))"
        )
    recorder, watcher = _Recorder(), Watcher()
    without_replays = replace(Options.parse(options), cuda_graphs=False)  # A replay would go around the recorder.
    call_in_isolation(fn, args, kwargs, make_backend(without_replays, recorder.observe), watcher)
    return Recording(recorder.finish(), _uncompiled(watcher))


def _record_definition(fd: FusionDefinition, args: Sequence[Any], options: Options) -> Recording:
    executor = executor_for(fd.fusion._complete(), options)
    prepared = executor.entry(args).prepared
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in flattened(args)]
    outcome = Rehearsal(prepared.compiled).time([*arguments, *prepared.positions])
    executor.run(args)
    return Recording([Recorded("inference", prepared.compiled, outcome=outcome)])


class _Recorder:
    """Stands between AOTAutograd and each compiled graph."""

    def __init__(self) -> None:
        self._graphs: list[Recorded] = []
        self._is_running = False

    def observe(self, kind: str, compiled: Compiled) -> Compiled:
        recorded = Recorded(kind, compiled, calls=0)
        if kind == "backward" and self._graphs and self._graphs[-1].kind == "forward":
            self._graphs[-1].backward = recorded
        self._graphs.append(recorded)
        return replace(compiled, run=partial(self._run, recorded))

    def finish(self) -> list[Recorded]:
        """Return the graphs. Unless the call ran a backward pass itself, count the one that would follow it."""
        if not any(graph.calls for graph in self._graphs if graph.kind == "backward"):
            for graph in self._graphs:
                if graph.backward:
                    graph.backward.calls = graph.calls
        return self._graphs

    def _run(self, graph: Recorded, arguments: list[Any]) -> list[Any]:
        if self._is_running:  # This graph is the body of another one's call, whose time includes it.
            return graph.compiled.run(arguments)
        self._is_running = True
        try:
            with unwatched():
                if not graph.calls:
                    _rehearse(graph, arguments)
                graph.calls += 1
                return graph.compiled.run(arguments)
        finally:
            self._is_running = False


def _rehearse(graph: Recorded, arguments: list[Any]) -> None:
    """Time a graph, and its backward graph if it has one."""
    if (backward := graph.backward) is None:
        graph.outcome = Rehearsal(graph.compiled).time(arguments)
        return

    def rehearse_backward(results: list[Any]) -> None:
        given = backward_arguments(backward.compiled, results)
        backward.outcome = Rehearsal(backward.compiled).time(given) if given else "its inputs could not be made up"

    graph.outcome = Rehearsal(graph.compiled).time(arguments, then=rehearse_backward)
    if isinstance(graph.outcome, str):
        backward.outcome = graph.outcome


def _uncompiled(watcher: Watcher) -> Uncompiled:
    eager = sorted(watcher.eager.items(), key=lambda entry: -entry[1].total())
    return Uncompiled(
        breaks=tuple(Note(_line(place), reason) for place, reason in watcher.breaks.items()),
        eager=tuple(Note(_line(place), _ops(ops)) for place, ops in eager),
        eager_ops=sum(ops.total() for _, ops in eager),
    )


def _line(place: Place) -> str:
    """Cite a line. That of an installed package is prefixed with the package's name, as in "peft/…/layer.py:12"."""
    path, number = place
    if not path:
        return "inside PyTorch"
    package, is_folder, _ = path.partition(f"-packages{os.sep}")[2].partition(os.sep)
    prefix = f"{package}/…/" if is_folder else ""
    return f"{prefix}{os.path.basename(path)}:{number}: {linecache.getline(path, number).strip()}"


def _ops(ops: Counter[str]) -> str:
    return ", ".join(op if count == 1 else f"{op} ({count} times)" for op, count in ops.most_common())
