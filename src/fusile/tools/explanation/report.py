"""The result of `explain`, which is plain data that prints. Its fields are public API, but their wording is not."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fusile.tools.explanation.flow import Flow

NO_GRAPH = "No graph was compiled: torch.compile found no tensor operation that it could trace."
_CUDA = "cuda"
_Paragraph = tuple[int, str, str]  # A paragraph has a depth of indentation, a style of `rich` or _CUDA, and a text.


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A generated kernel."""

    name: str  # A profiler shows the kernel by this name.
    plan: str
    source: str = field(repr=False)  # This is its CUDA C++.


@dataclass(frozen=True, kw_only=True)
class Segment:
    """Ops that were fused into one kernel. A second kernel may finish a reduction or a split-K matmul."""

    ops: tuple[str, ...]  # For example, "aten.add".
    lines: tuple[str, ...]  # For example, "model.py:12: y = x + 1".
    inputs: tuple[str, ...]  # For example, "float32[8, 128]".
    outputs: tuple[str, ...]
    kernels: tuple[Kernel, ...]
    failure: str | None  # If the kernel could not be compiled, this is the error, and the ops run through ATen.
    count: int  # The segment occurs this many times in its graph.


@dataclass(frozen=True, kw_only=True)
class LibraryCall:
    """An op that is left to PyTorch."""

    op: str
    reason: str
    lines: tuple[str, ...]
    count: int


@dataclass(frozen=True, kw_only=True)
class Graph:
    """One compiled graph. A function that is trained has two, and each graph break adds more."""

    kind: str  # This is "forward", "backward" or "inference".
    segments: tuple[Segment, ...]
    calls: tuple[LibraryCall, ...]

    # `explain` sets this on each graph. It is not a field, so it is neither public nor compared.
    _flow: ClassVar[Flow | None] = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The graphs of one call, in the order in which they were compiled. Show it with `print` or `rich.print`."""

    graphs: tuple[Graph, ...]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page. On a GPU, this times each segment and library matmul on scratch tensors."""
        from fusile.tools.explanation.page import page

        text = page(self)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)

    def _repr_html_(self) -> str:
        from fusile.tools.explanation.page import framed

        return framed(self)

    def __repr__(self) -> str:
        return "\n".join(textwrap.indent(text, "  " * depth) for depth, _, text in _paragraphs(self))

    def __rich_console__(self, console: object, options: object) -> Iterator[RenderableType]:
        from rich.padding import Padding
        from rich.syntax import Syntax
        from rich.text import Text

        for depth, style, text in _paragraphs(self):
            if style == _CUDA:
                yield Padding.indent(Syntax(text, "cuda", theme="ansi_dark", word_wrap=True), 2 * depth)
            else:
                yield Padding.indent(Text(text, style), 2 * depth)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def headline(graph: Graph, number: int) -> str:
    segments = counted(sum(segment.count for segment in graph.segments), "segment")
    calls = counted(sum(call.count for call in graph.calls), "library call")
    return f"Graph {number} ({graph.kind}): {segments}, {calls}"


def _paragraphs(explanation: Explanation) -> Iterator[_Paragraph]:
    if not explanation.graphs:
        yield 0, "", NO_GRAPH
    shown: dict[str, str] = {}  # For each source, this is the title of the segment under which it was printed.
    for number, graph in enumerate(explanation.graphs, 1):
        gap = "\n" if number > 1 else ""
        yield 0, "bold", gap + headline(graph, number)
        cuts = graph._flow.cuts() if graph._flow else {}
        for k, segment in enumerate(graph.segments):
            reasons = [f"cut from Segment {number}.{source + 1}: {reason}" for source, reason in cuts.get(k, ())]
            if graph._flow and graph._flow.tunings[k]:
                reasons.append(graph._flow.tunings[k])
            yield from _segment(segment, f"Segment {number}.{k + 1}", reasons, shown)
        if graph.calls:
            yield 1, "bold yellow", "\nLibrary calls"
        for call in graph.calls:
            yield 2, "", f"{call.op}{_times(call.count)}: {call.reason}"
            yield from ((3, "dim", line) for line in call.lines)


def _segment(segment: Segment, title: str, reasons: Iterable[str], shown: dict[str, str]) -> Iterator[_Paragraph]:
    yield 1, "bold green", f"\n{title}{_times(segment.count)}: {', '.join(segment.ops)}"
    yield from ((2, "dim", line) for line in segment.lines)
    yield 2, "", f"reads:  {', '.join(segment.inputs) or 'nothing'}"
    yield 2, "", f"writes: {', '.join(segment.outputs)}"
    yield from ((2, "magenta", reason) for reason in reasons)
    if segment.failure:
        yield 2, "bold red", f"Runs through ATen. {segment.failure}"
    for kernel in segment.kernels:
        yield 2, "cyan", f"{kernel.name}: {kernel.plan}"
        if kernel.source in shown:
            yield 3, "dim", f"The source is that of {shown[kernel.source]}."
        else:
            shown[kernel.source] = title
            yield 3, _CUDA, kernel.source.rstrip()


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""
