"""Writes an explanation as one HTML page, which runs no script and loads nothing."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import TypeVar

from fusile.tools.explanation.drawing import card_id, draw
from fusile.tools.explanation.flow import Flow
from fusile.tools.explanation.markup import Content, Markup, tag
from fusile.tools.explanation.registers import register_use
from fusile.tools.explanation.report import Explanation, Graph, Kernel, LibraryCall, Segment
from fusile.tools.explanation.summary import COLUMNS, Cost, Note, Row, Summary, Times, counted, duration, summary_of
from fusile.tools.explanation.text import MOST_NOTES, MOST_ROWS, headline
from fusile.version import VERSION

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
_LEGEND = {"segment": "segment", "call": "library call", "input": "input", "output": "output", "cut": "cut"}
_KEYWORDS = r"if|else|for|return|using|const|extern|void|bool|int|float|double|__\w+__"
_TOKEN = re.compile(rf"(?P<comment>//.*)|(?P<number>\b\d[\w.]*)|(?P<keyword>#\w+|\b(?:{_KEYWORDS})\b)")

_T = TypeVar("_T")
Fact = tuple[str, Content]  # This is one line of a card: a heading, and what stands beside it.


def page(explanation: Explanation, head: str = "") -> str:
    style = files("fusile.tools.explanation").joinpath("include", "page.css").read_text(encoding="utf-8")
    graphs = list(enumerate(explanation.graphs, 1))
    contents = (tag("a", headline(graph, number), href=f"#graph-{number}") for number, graph in graphs)
    html = tag(
        "html",
        tag("head", Markup(_HEAD + head), tag("title", "What Fusile compiled"), tag("style", Markup(style))),
        tag(
            "body",
            tag("h1", "What Fusile compiled ", tag("small", VERSION)),
            tag("header", _summary(summary_of(explanation))),
            tag("nav", contents),
            [_graph(graph, number) for number, graph in graphs],
        ),
        lang="en",
    )
    # The name of a source file may hold bytes that are not valid UTF-8, so those are escaped.
    return f"<!DOCTYPE html>\n{html}\n".encode(errors="backslashreplace").decode()


def framed(explanation: Explanation) -> str:
    """Return the page in a frame, for a notebook. Without the `base`, its links would load the notebook there."""
    inner = page(explanation, '<base href="about:srcdoc">')
    frame = tag("iframe", srcdoc=inner, sandbox="", title="Fusile", style="width: 100%; height: 720px; border: 0")
    return str(frame)


def _summary(summary: Summary) -> Iterator[Content]:
    """Write what the printed text opens with. What that leaves out is folded away."""
    yield tag("p", tag("b", summary.headlines[0]))
    yield [tag("p", line) for line in summary.headlines[1:]]
    for title, notes in summary.warnings.items():
        yield tag("div", tag("h3", title), _folded(notes, MOST_NOTES, _notes), kind="warning")
    if summary.rows:
        yield _folded(summary.rows, MOST_ROWS, _ranking)
    if summary.library:
        yield tag("div", tag("h3", "Left to PyTorch"), _folded(summary.library, MOST_NOTES, _notes))


def _folded(items: Sequence[_T], shown: int, write: Callable[[Sequence[_T]], Markup]) -> Content:
    first, rest = items[:shown], items[shown:]
    return write(first), tag("details", tag("summary", f"{len(rest)} more"), write(rest)) if rest else ""


def _notes(notes: Sequence[Note]) -> Markup:
    return tag("dl", ([tag("dt", tag("code", note.subject)), tag("dd", note.remark)] for note in notes))


def _ranking(rows: Sequence[Row]) -> Markup:
    def cells(row: Row) -> Iterator[Content]:
        yield row.time
        yield tag("meter", value=f"{row.share:.3f}"), " ", tag("b", f"{row.share:.0%}")
        yield from (str(row.cost.runs), row.against_limit, row.kind)
        yield tag("a", row.what, href=f"#{card_id(row.number, row.cost.is_call, row.cost.part)}", title=row.what)
        yield tag("code", row.cost.line, title=row.cost.line)

    titles = tag("tr", (tag("th", title) for title in COLUMNS))
    return tag("table", titles, (tag("tr", (tag("td", cell) for cell in cells(row))) for row in rows))


def _graph(graph: Graph, number: int) -> Markup:
    """Write a graph's section. An explanation that was unpickled has a flow, but no kernels to count registers of."""
    flow = graph._flow
    registers = register_use(workload.runner for workload in flow.workloads) if flow else {}
    cuts = flow.cuts() if flow else {}
    cards = []
    for k, segment in enumerate(graph.segments):
        facts = _segment_facts(segment, k, flow)
        facts += [("Cut", _cut(number, *key, types)) for key, types in cuts.get(k, {}).items()]
        if flow and flow.tunings[k]:
            facts.append(("Choice", flow.tunings[k]))
        cards.append(_segment(segment, number, k, facts, registers))
    for k, call in enumerate(graph.calls):
        cards.append(_call(call, number, k, flow.times if flow else None))
    legend = tag("figcaption", (tag("span", text, kind=kind) for kind, text in _LEGEND.items()))
    return tag(
        "section",
        tag("h2", headline(graph, number)),
        tag("figure", legend, tag("div", draw(graph, number, flow.steps))) if flow and flow.steps else "",
        tag("div", cards, _program(flow, number) if flow else "", kind="cards"),
        id=f"graph-{number}",
    )


def _segment_facts(segment: Segment, part: int, flow: Flow | None) -> list[Fact]:
    if flow is None:
        return [("Reads", _types(segment.inputs)), ("Writes", _types(segment.outputs))]
    (cost,) = flow.times.of(part, is_call=False)
    facts: list[Fact] = [
        ("Reads", [tag("b", f"{_bytes(cost.read)} "), _types(segment.inputs)]),
        ("Writes", [tag("b", f"{_bytes(cost.written)} "), _types(segment.outputs)]),
    ]
    if flow.workloads and (workspace := flow.workloads[part].workspace_bytes()):
        size = tag("b", f"{_bytes(workspace)} ")
        facts.append(("Workspace", [size, "of partial results, which the finishing kernel reads back"]))
    return [*facts, ("Speed", _speed(cost, flow.times))]


def _segment(segment: Segment, number: int, part: int, facts: Sequence[Fact], registers: Mapping[str, str]) -> Markup:
    return tag(
        "article",
        tag("h3", f"Segment {number}.{part + 1}", _times(segment.count)),
        tag("p", ", ".join(segment.ops)),
        _lines(segment.lines),
        tag("pre", f"Runs through ATen. {segment.failure}", kind="failure") if segment.failure else "",
        _facts(facts),
        (_kernel(kernel, registers) for kernel in segment.kernels),
        id=card_id(number, False, part),
        kind="failed" if segment.failure else "segment",
    )


def _facts(facts: Sequence[Fact]) -> Content:
    return tag("dl", ([tag("dt", name), tag("dd", fact)] for name, fact in facts)) if facts else ""


def _cut(number: int, source: int, reason: str, types: Iterable[str]) -> Content:
    return "from ", _link(number, source), " at ", tag("code", ", ".join(types)), f": {reason}"


def _speed(cost: Cost, times: Times) -> Content:
    """Give the time of one run, and the rate by which it is judged: arithmetic or bandwidth."""
    if cost.microseconds is None or not cost.runs:
        return f"not timed: {times.untimed}"
    each = cost.microseconds / cost.runs
    if cost.efficiency is None:
        return tag("b", duration(each))
    rates = [f"{_bytes(round((cost.read + cost.written) / each * 1e6))}/s"]
    if cost.flops:
        rates.append(f"{cost.flops / each / 1e6:.1f} TFLOP/s")
    share = tag("meter", value=f"{cost.efficiency:.3f}"), " ", tag("b", f"{cost.efficiency:.0%}")
    return share, f" of the limit of {cost.limit}: ", tag("b", duration(each)), f" at {' and '.join(rates)}"


def _kernel(kernel: Kernel, registers: Mapping[str, str]) -> Markup:
    usage = registers.get(kernel.source, "registers unknown")
    source = tag("details", tag("summary", "CUDA"), tag("pre", _highlighted(kernel.source.rstrip())))
    return tag("div", tag("h4", kernel.name, tag("small", usage)), tag("p", kernel.plan), source, kind="kernel")


def _call(call: LibraryCall, number: int, part: int, times: Times | None) -> Markup:
    facts: list[Fact] = []
    if times and not times.untimed:
        for cost in times.of(part, is_call=True):
            operands = (" for ", tag("code", cost.operands)) if cost.operands else ""
            facts.append(("Speed", [_speed(cost, times), operands, f" ({cost.runs} times)" if cost.runs > 1 else ""]))
    return tag(
        "article",
        tag("h3", call.op, _times(call.count)),
        tag("p", f"Left to PyTorch: {call.reason}"),
        _lines(call.lines),
        _facts(facts),
        id=card_id(number, True, part),
        kind="call",
    )


def _program(flow: Flow, number: int) -> Markup:
    """Write the host program, with a link from each launch to its segment's card."""
    links = {s.statement: ("  # ", _link(number, s.part)) for s in flow.steps if not s.is_call}
    lines = ((line, links.get(line.strip(), ""), "\n") for line in flow.program.splitlines())
    return tag("article", tag("details", tag("summary", "Host program"), tag("pre", lines)))


def _link(number: int, part: int, text: str = "") -> Markup:
    return tag("a", text or f"Segment {number}.{part + 1}", href=f"#{card_id(number, False, part)}")


def _lines(lines: Sequence[str]) -> Content:
    return tag("pre", "\n".join(lines), kind="lines") if lines else ""


def _types(types: Iterable[str]) -> Markup:
    listed = [t if count == 1 else f"{t} ({count} times)" for t, count in Counter(types).items()]
    return tag("code", ", ".join(listed) or "nothing")


def _times(count: int) -> Content:
    return tag("small", counted(count, "time")) if count > 1 else ""


def _bytes(count: int) -> str:
    units = "B", "kB", "MB", "GB", "TB"
    rounded = float(f"{count:.3g}")  # Rounding first makes 999,900 bytes 1 MB, and not 1e+03 kB.
    power = sum(rounded >= 1000**k for k in range(1, len(units)))
    return f"{count / 1000**power:.3g} {units[power]}"


def _highlighted(source: str) -> Iterator[str]:
    end = 0
    for token in _TOKEN.finditer(source):
        yield source[end : token.start()]
        yield tag("span", token[0], kind=token.lastgroup)
        end = token.end()
    yield source[end:]
