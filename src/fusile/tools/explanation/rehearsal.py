"""Times a compiled graph on the very tensors that it is called with, and leaves no trace of having done so.

Just before a graph first runs, its host program is *rehearsed*: it runs a few times under a stopwatch, and each time
the inputs that it writes and the random generators are put back. A backward graph is rehearsed on what its forward
graph saved, outside autograd, so no gradient changes and no hook fires.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusile.host.jit import Jit
from fusile.host.program import (
    ForLoop,
    GetCurrentStream,
    LaunchKernel,
    Node,
    Program,
    SetCurrentStream,
    ShardByStream,
    Synchronize,
    View,
    defines,
    uses,
    walk,
)
from fusile.ir.concurrent import Collective
from fusile.ir.ops import Call, Opaque, Tensor, Value
from fusile.pipeline import Compiled
from fusile.runtime.scratch import Scratch
from fusile.tools.explanation.flow import Work, work_of
from fusile.tools.explanation.stopwatch import GpuStopwatch, HostStopwatch, Timeline, timeline_for
from fusile.torch_api import distributed, tracing

SAMPLES = 3  # Each figure is the median of this many runs.
# These calls do something that copying a tensor's old bytes back would not undo.
_LASTING = ("with_effects", "aten._print", "aten.set_", "aten.resize_", "inductor.")


@dataclass(frozen=True)
class Timing:
    """The microseconds of one run of a graph."""

    steps: tuple[float, ...]  # This is the GPU's time for each launch and call, over all the turns of its loops.
    host: float


Outcome = Timing | str  # A string says why the graph was not timed.


class Rehearsal:
    """Rehearses one graph."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._work = [node for node, _ in work_of(compiled.program.nodes)]
        values = (v for node in self._work for v in (*uses(node), *defines(node)))
        devices = {v.device for v in values if isinstance(v, Tensor)}
        self._device = min(devices, key=lambda device: device.type != "cuda", default=torch.device("cpu"))
        self._lap: Callable[[int], None] = _ignore

    def time(self, arguments: Sequence[Any], then: Callable[[list[Any]], None] | None = None) -> Outcome:
        """Time the graph. `then` is called with the results of one more run, before its effects are undone."""
        if (timeline := timeline_for(self._device)) is None:
            return "it did not run on a GPU"
        if reason := _obstacle(self._compiled.program, self._work, arguments):
            return reason
        try:
            return self._time(timeline, arguments, then)
        except torch.OutOfMemoryError:
            return "there was no memory to run it again"

    def _time(self, timeline: Timeline, arguments: Sequence[Any], then: Callable[[list[Any]], None] | None) -> Timing:
        program, runners = self._compiled.program, self._compiled.runners
        numbers = {id(node): k for k, node in enumerate(self._work)}
        with_laps = replace(program, nodes=tuple(self._with_laps(program.nodes, numbers)))
        run = Jit(with_laps, lambda segment: runners[segment].__call__).run
        written = [arguments[k] for k in _written_inputs(program)]

        def sample(start: Callable[[], GpuStopwatch | HostStopwatch]) -> Any:
            with _undone(written, self._device):
                stopwatch = start()
                self._lap = stopwatch.lap
                run(list(arguments))
                return stopwatch.stop()

        sample(lambda: HostStopwatch(timeline))  # The first run loads and tunes the kernels, so it does not count.
        host = [sample(lambda: HostStopwatch(timeline)) for _ in range(SAMPLES)]
        whole = [sample(lambda: GpuStopwatch(timeline, each_step=False)) for _ in range(SAMPLES)]
        each = [sample(lambda: GpuStopwatch(timeline, each_step=True)) for _ in range(SAMPLES)]
        if then is not None:
            self._lap = _ignore
            with _undone(written, self._device):
                then(run(list(arguments)))
        return Timing(_step_times(len(self._work), whole, each), statistics.median(host))

    def _with_laps(self, nodes: Iterable[Node], numbers: dict[int, int]) -> Iterator[Node]:
        """Follow each launch and call by a call of the stopwatch, and keep all work on the current stream."""
        for node in nodes:
            if isinstance(node, ForLoop):
                yield replace(node, body=tuple(self._with_laps(node.body, numbers)))
            elif not isinstance(node, GetCurrentStream | SetCurrentStream | Synchronize):
                yield node
            if isinstance(node, Work):
                yield Call(
                    outputs=(), target=self._end_step, args=(numbers[id(node)],), kwargs={}, result=None, reason=""
                )

    def _end_step(self, number: int) -> None:
        self._lap(number)


def backward_arguments(backward: Compiled, forward_results: Sequence[Any]) -> list[Any] | None:
    """Return what autograd would pass to a backward graph, with made-up tangents, or None if that is not known.

    A forward graph's results end with the saved tensors and then the saved sizes. Its backward graph takes the sizes
    first, then the tensors, and then the tangents.
    """
    formals = backward.program.inputs
    first_tangent = len(formals) - backward.tangents
    saved = forward_results[len(forward_results) - first_tangent :]
    given = sorted(saved, key=lambda x: isinstance(x, torch.Tensor))
    made_up = [formal for formal in formals[first_tangent:] if isinstance(formal, Tensor)]
    if len(given) + len(made_up) != len(formals) or not made_up:
        return None
    for formal, x in zip(formals, given, strict=False):
        if isinstance(formal, Tensor) and not _fits(x, formal, backward):
            return None
    scratch = Scratch(made_up, backward.hints)
    return given + [scratch.shaped(t) for t in made_up]


def _fits(x: object, formal: Tensor, graph: Compiled) -> bool:
    shape = tuple(n.evaluate(graph.hints) for n in formal.shape)
    return isinstance(x, torch.Tensor) and (x.dtype, x.shape) == (formal.dtype, shape)


def _ignore(step: int) -> None:
    """Stand in for a stopwatch's `lap`."""


def _step_times(
    count: int, whole: Sequence[dict[int, list[float]]], each: Sequence[dict[int, list[float]]]
) -> tuple[float, ...]:
    """Return the time of each step, less what its marks cost.

    A mark takes a microsecond or two, and keeps a kernel from starting while the one before it ends. If three steps
    take 36 µs with a mark after each, and 30 µs with one mark after all of them, each is charged 2 µs less.
    """
    true_total = statistics.median(sum(map(sum, sample.values())) for sample in whole)
    times = [statistics.median(sum(sample[step]) for sample in each) for step in range(count)]
    laps = [len(each[0][step]) for step in range(count)]
    cost_of_a_mark = max(sum(times) - true_total, 0) / max(sum(laps), 1)
    return tuple(max(time - cost_of_a_mark * n, 0) for time, n in zip(times, laps, strict=True))


def _obstacle(program: Program, work: Sequence[Work], arguments: Sequence[Any]) -> str | None:
    """Return why the program must not run more often than the user calls it, or None."""
    for call in (node for node in work if isinstance(node, Call)):
        name = tracing.aten_name(call.target) or call.name
        if isinstance(call, Collective) or distributed.communicates(name):
            return "it communicates with other ranks"
        if name.startswith(_LASTING):
            return f"the effect of {call.name} cannot be undone"
    needed = {v for node in work for v in uses(node)}
    written = _written_inputs(program)
    for k, (formal, x) in enumerate(zip(program.inputs, arguments, strict=True)):
        if isinstance(x, torch.Tensor) and x.layout != torch.strided and k in written:
            return "it may change a sparse tensor"
        if formal in needed and not isinstance(x, torch.Tensor | int | float | None):
            return f"it takes a {type(x).__name__}, whose state cannot be restored"
    return None


def _written_inputs(program: Program) -> list[int]:
    """Return the positions of the inputs that the program may write. If a call writes, all its arguments count."""
    inputs_of: dict[Value, set[int]] = {v: {k} for k, v in enumerate(program.inputs) if isinstance(v, Tensor | Opaque)}

    def behind(values: Iterable[Value]) -> set[int]:
        """Return the inputs whose memory these values may share."""
        return {k for v in values for k in inputs_of.get(v, ())}

    written: set[int] = set()
    for node in walk(program.nodes):
        if isinstance(node, View | ShardByStream) or (isinstance(node, Call) and node.aliases):
            inputs_of |= dict.fromkeys(defines(node), behind(uses(node)))
        if isinstance(node, LaunchKernel):
            written |= behind(node.segment.outputs)
        elif isinstance(node, Call) and (node.mutates or "out" in node.kwargs):
            written |= behind(uses(node))
    return sorted(written)


@contextmanager
def _undone(written: Iterable[Any], device: torch.device) -> Iterator[None]:
    """Afterwards, restore the memory of the written tensors and the state of the random generators."""
    storages = {t.untyped_storage() for t in written if isinstance(t, torch.Tensor)}
    copies = {storage: storage.clone() for storage in storages}  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for storage, copy in copies.items():
            storage.copy_(copy)
