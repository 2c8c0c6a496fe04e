"""Writes an explanation as text: its summary on one screen, or every part in full."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from fusile.tools.explanation.summary import COLUMNS, Note, Row, Summary, counted, duration, summary_of

if TYPE_CHECKING:
    from fusile.tools.explanation.report import Explanation, Graph, Segment

WIDTH = 120
MOST_ROWS = 10
MOST_NOTES = 4  # The first screen shows this many entries of each list.
_WHAT_WIDTH = 50
_MORE = (
    "Print .details() for every part and reason, or .details(cuda=True) for the CUDA too. .save_html(path) draws it."
)

Line = tuple[str, str]  # This is a style of `rich`, and a text.


def first_screen(explanation: Explanation) -> list[Line]:
    lines = list(_summary(summary_of(explanation), is_cut=True))
    if explanation.graphs or explanation._uncompiled.eager:
        lines += [("", ""), ("dim", _MORE)]
    return [(style, _clipped(text, WIDTH)) for style, text in lines]


def details(explanation: Explanation, cuda: bool) -> str:
    lines = [text for _, text in _summary(summary_of(explanation), is_cut=False)]
    shown: dict[str, str] | None = {} if cuda else None
    for number, graph in enumerate(explanation.graphs, 1):
        lines += ["", *_graph(graph, number, shown)]
    return "\n".join(lines)


def headline(graph: Graph, number: int) -> str:
    segments = counted(sum(segment.count for segment in graph.segments), "segment")
    calls = counted(sum(call.count for call in graph.calls), "library call")
    return f"Graph {number} ({graph.kind}): {segments}, {calls}"


def _summary(summary: Summary, is_cut: bool) -> Iterator[Line]:
    """What was not compiled comes before the ranking, which says little if most of the work is missing from it."""
    yield "bold", summary.headlines[0]
    yield from (("", text) for text in summary.headlines[1:])
    for title, notes in summary.warnings.items():
        yield from _notes("bold red", title, notes, is_cut, most_lines=4)
    if summary.rows:
        yield "", ""
        yield from _table(summary.rows, is_cut)
    if summary.library:
        yield from _notes("bold yellow", "Left to PyTorch", summary.library, is_cut, most_lines=2)


def _table(rows: Sequence[Row], is_cut: bool) -> Iterator[Line]:
    shown, rest = (rows[:MOST_ROWS], rows[MOST_ROWS:]) if is_cut else (rows, ())
    table: list[Sequence[str]] = [COLUMNS]
    for row in shown:
        what = _clipped(row.what, _WHAT_WIDTH)
        table.append((row.time, f"{row.share:.0%}", str(row.cost.runs), row.against_limit, row.kind, what, row.source))
    if rest:
        time, share = duration(sum(row.cost.spent for row in rest)), sum(row.share for row in rest)
        table.append((time, f"{share:.0%}", str(sum(row.cost.runs for row in rest)), "", "", f"{len(rest)} more", ""))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for k, cells in enumerate(table):
        aligned = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, ">>>><<<", widths, strict=True))
        yield "" if k else "bold", "  ".join(aligned).rstrip()


def _notes(style: str, title: str, notes: Sequence[Note], is_cut: bool, most_lines: int) -> Iterator[Line]:
    yield "", ""
    yield style, title
    shown = notes[:MOST_NOTES] if is_cut else notes
    subjects = [_clipped(note.subject, WIDTH // 2) if is_cut else note.subject for note in shown]
    width = min(max(map(len, subjects)), WIDTH // 2)
    for subject, note in zip(subjects, shown, strict=True):
        room = WIDTH - width - 4
        remark = textwrap.wrap(note.remark, room, max_lines=most_lines, placeholder="…") if is_cut else [note.remark]
        for left, line in zip_longest([subject], remark, fillvalue=""):
            yield "", f"  {left:{width}}  {line}"
    if len(notes) > len(shown):
        yield "dim", f"  and {len(notes) - len(shown)} more"


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _graph(graph: Graph, number: int, shown: dict[str, str] | None) -> Iterator[str]:
    yield headline(graph, number)
    cuts = graph._flow.cuts() if graph._flow else {}
    for k, segment in enumerate(graph.segments):
        reasons = [f"cut from Segment {number}.{source + 1}: {reason}" for source, reason in cuts.get(k, ())]
        if graph._flow and graph._flow.tunings[k]:
            reasons.append(graph._flow.tunings[k])
        title = f"Segment {number}.{k + 1}"
        yield f"\n  {title}{_times(segment.count)}: {', '.join(segment.ops)}"
        yield from (textwrap.indent(text, "    ") for text in _segment(segment, title, reasons, shown))
    if graph.calls:
        yield "\n  Library calls"
    for call in graph.calls:
        yield f"    {call.op}{_times(call.count)}: {call.reason}"
        yield from (f"      {line}" for line in call.lines)


def _segment(segment: Segment, title: str, reasons: Iterable[str], shown: dict[str, str] | None) -> Iterator[str]:
    """If CUDA is wanted, `shown` gives for each source so far the title of the segment under which it was printed."""
    yield from segment.lines
    yield f"reads:  {', '.join(segment.inputs) or 'nothing'}"
    yield f"writes: {', '.join(segment.outputs)}"
    yield from reasons
    if segment.failure:
        yield f"Runs through ATen. {segment.failure}"
    for kernel in segment.kernels:
        yield f"{kernel.name}: {kernel.plan}"
        if shown is None:
            continue
        if kernel.source in shown:
            yield f"  The source is that of {shown[kernel.source]}."
        else:
            shown[kernel.source] = title
            yield textwrap.indent(kernel.source.rstrip(), "  ")


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""
