"""The first screen of an explanation, as plain data. Both the printed text and the page are made from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fusile.tools.explanation.report import Explanation, Graph


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one segment takes, or one library call at one set of shapes. Its bytes and limits are those of one run."""

    is_call: bool
    part: int  # This is its place among the graph's segments, or among its calls.
    operands: str  # For a call, these are the types of its largest operands.
    line: str
    read: int
    written: int
    flops: int
    memory_limit: float  # Moving its bytes takes this many microseconds at the rate of a plain copy.
    arithmetic_limit: float  # Its FLOPs take this many microseconds at the GPU's peak rate.
    runs: int = 0  # It ran this often in the explained call.
    microseconds: float | None = None  # This is the time of all its runs together, if they were timed.

    @property
    def least(self) -> float:
        """Return the microseconds that all its runs need at least."""
        return self.runs * max(self.memory_limit, self.arithmetic_limit)

    @property
    def spent(self) -> float:
        return self.least if self.microseconds is None else self.microseconds

    @property
    def limit(self) -> str:
        """Name what sets its least time."""
        return "FLOPs" if self.arithmetic_limit > self.memory_limit else "bytes"

    @property
    def efficiency(self) -> float | None:
        """Return its speed as a share of its limit, if it was timed and has one."""
        return self.least / self.microseconds if self.microseconds and self.least else None


@dataclass(frozen=True)
class Times:
    """Where the time of one graph goes, over all its runs in the explained call."""

    device: str
    costs: tuple[Cost, ...]
    host: float  # The host takes this many microseconds to launch the graph's work.
    untimed: str  # If the graph was not timed, this says why.

    def of(self, part: int, is_call: bool) -> list[Cost]:
        return [cost for cost in self.costs if (cost.part, cost.is_call) == (part, is_call)]


class Note(NamedTuple):
    """One entry of a list under the ranking, such as a graph break's source line and its reason."""

    subject: str
    remark: str


@dataclass(frozen=True)
class Uncompiled:
    """What the explained call left out of its graphs."""

    breaks: tuple[Note, ...] = ()
    eager: tuple[Note, ...] = ()  # There is one for each source line, and those with the most ops come first.
    eager_ops: int = 0


@dataclass(frozen=True)
class Row:
    """One line of the ranking."""

    cost: Cost
    number: int  # This is the number of its graph.
    kind: str
    share: float  # This is its share of the time of all rows.
    what: str

    @property
    def time(self) -> str:
        return ("≥ " if self.cost.microseconds is None else "") + duration(self.cost.spent)

    @property
    def against_limit(self) -> str:
        """Return a text such as "71% of FLOPs", or only the name of the limit if there is no time to set against it."""
        efficiency = self.cost.efficiency
        return self.cost.limit if efficiency is None else f"{efficiency:.0%} of {self.cost.limit}"

    @property
    def source(self) -> str:
        return self.cost.line.partition(": ")[0]


@dataclass(frozen=True)
class Summary:
    headlines: tuple[str, ...]
    rows: tuple[Row, ...]  # The longest comes first.
    warnings: dict[str, tuple[Note, ...]]  # These list what was not compiled, by their titles.
    library: tuple[Note, ...]  # These are the ops that are left to PyTorch, the costliest first.


COLUMNS = "Time", "Share", "Runs", "Limit", "Pass", "What", "Source"
NO_GRAPH = "No graph was compiled: torch.compile found no tensor operation that it could trace."


def summary_of(explanation: Explanation) -> Summary:
    uncompiled = explanation._uncompiled
    rows = _ranking(explanation.graphs)
    warnings = {
        "Graph breaks": uncompiled.breaks,
        "Ran in eager, and not in the times": uncompiled.eager,
        "Runs through ATen": tuple(_failures(explanation.graphs)),
    }
    return Summary(
        headlines=(_contents(explanation), *_totals(explanation.graphs, rows)),
        rows=rows,
        warnings={title: notes for title, notes in warnings.items() if notes},
        library=_library(explanation.graphs, rows),
    )


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(microseconds: float) -> str:
    for unit, length in ("s", 1e6), ("ms", 1e3):
        if microseconds >= length:
            return f"{microseconds / length:.2f} {unit}"
    return f"{microseconds:.1f} µs" if microseconds >= 1 else f"{microseconds * 1e3:.0f} ns"


def _ranking(graphs: Sequence[Graph]) -> tuple[Row, ...]:
    found = [
        (cost, number, graph)
        for number, graph in enumerate(graphs, 1)
        if graph._flow
        for cost in graph._flow.times.costs
        if cost.runs
    ]
    found.sort(key=lambda entry: -entry[0].spent)
    total = sum(cost.spent for cost, _, _ in found) or 1
    return tuple(Row(cost, number, g.kind, cost.spent / total, _what(cost, number, g)) for cost, number, g in found)


def _what(cost: Cost, number: int, graph: Graph) -> str:
    if cost.is_call:
        return f"{short(graph.calls[cost.part].op)} {cost.operands}".rstrip()
    return f"Segment {number}.{cost.part + 1}: {', '.join(map(short, graph.segments[cost.part].ops))}"


def short(op: str) -> str:
    return op.removeprefix("aten.")


def _contents(explanation: Explanation) -> str:
    """Count the parts, as in "2 graphs: 40 segments, 25 library calls, no graph break, no op in eager"."""
    graphs, uncompiled = explanation.graphs, explanation._uncompiled
    left_out = (
        f"{counted(len(uncompiled.breaks), 'graph break') if uncompiled.breaks else 'no graph break'}, "
        f"{counted(uncompiled.eager_ops, 'op') if uncompiled.eager_ops else 'no op'} in eager"
    )
    if not graphs:
        return f"No graph was compiled: {left_out}" if uncompiled.breaks or uncompiled.eager else NO_GRAPH
    segments = counted(sum(segment.count for graph in graphs for segment in graph.segments), "segment")
    calls = counted(sum(call.count for graph in graphs for call in graph.calls), "library call")
    return f"{counted(len(graphs), 'graph')}: {segments}, {calls}, {left_out}"


def _totals(graphs: Sequence[Graph], rows: Sequence[Row]) -> Iterator[str]:
    """Yield the sentences about the GPU's time, the host's, and the graphs that have no times."""
    if not rows:
        return
    times = {number: graph._flow.times for number, graph in enumerate(graphs, 1) if graph._flow}
    untimed = defaultdict(list)
    for number in sorted({row.number for row in rows if row.cost.microseconds is None}):
        untimed[times[number].untimed].append(str(number))
    total = sum(row.cost.spent for row in rows)
    generated = sum(row.share for row in rows if not row.cost.is_call)
    yield (
        f"GPU: {'at least ' if untimed else ''}{duration(total)} on the {times[rows[0].number].device}, "
        f"{generated:.0%} in generated kernels and {1 - generated:.0%} in library calls"
    )
    host = sum(each.host for each in times.values())
    if timed := sum(row.cost.microseconds or 0 for row in rows):
        verdict = "the GPU sets the pace" if host < timed else 'the host sets the pace: try mode="reduce-overhead"'
        yield f"Host: {duration(host)} to launch them, or {host / timed:.0%} of the GPU's time, so {verdict}"
    for reason, numbers in untimed.items():
        if len(numbers) == len({row.number for row in rows}):
            which = "The call"
        else:
            which = f"Graph {numbers[0]}" if len(numbers) == 1 else f"Each of the graphs {', '.join(numbers)}"
        yield f"{which} was not timed, because {reason}. Limits stand in for its times."


def _failures(graphs: Sequence[Graph]) -> Iterator[Note]:
    for number, graph in enumerate(graphs, 1):
        for k, segment in enumerate(graph.segments, 1):
            if segment.failure:
                where = " ".join([f"Segment {number}.{k}", *segment.lines[:1]])
                cause = segment.failure.split(": ", 1)[-1]  # The words before the colon name the kernel.
                yield Note(where, " ".join(cause.split()))


def _library(graphs: Sequence[Graph], rows: Sequence[Row]) -> tuple[Note, ...]:
    shares = {(call.op, call.reason): 0.0 for graph in graphs for call in graph.calls}
    for row in rows:
        if row.cost.is_call:
            call = graphs[row.number - 1].calls[row.cost.part]
            shares[call.op, call.reason] += row.share
    ranked = sorted(shares.items(), key=lambda entry: -entry[1])
    return tuple(Note(f"{share:4.0%}  {op}", reason) for (op, reason), share in ranked)
