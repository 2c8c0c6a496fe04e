"""Writes an explanation as one HTML page, which runs no script and loads nothing."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from fusile.tools.explanation.drawing import card_id, draw, short
from fusile.tools.explanation.flow import Flow, type_of
from fusile.tools.explanation.markup import Content, Markup, tag
from fusile.tools.explanation.measure import Figures, Timing, measure, measure_library
from fusile.tools.explanation.report import (
    NO_GRAPH,
    Explanation,
    Graph,
    Kernel,
    LibraryCall,
    Segment,
    counted,
    headline,
)
from fusile.tools.explanation.workload import LibraryMatmul
from fusile.version import VERSION

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
_LEGEND = {"segment": "segment", "call": "library call", "input": "input", "output": "output", "cut": "cut"}
_KEYWORDS = r"if|else|for|return|using|const|extern|void|bool|int|float|double|__\w+__"
_TOKEN = re.compile(rf"(?P<comment>//.*)|(?P<number>\b\d[\w.]*)|(?P<keyword>#\w+|\b(?:{_KEYWORDS})\b)")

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
            tag("header", tag("h1", "What Fusile compiled ", tag("small", VERSION)), tag("nav", contents)),
            [_graph(graph, number) for number, graph in graphs] or tag("p", NO_GRAPH),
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


def _graph(graph: Graph, number: int) -> Markup:
    """Write a graph's section. An explanation that was unpickled has a flow, but nothing that could be measured."""
    flow = graph._flow
    figures: Sequence[Figures | None] = [None] * len(graph.segments)
    if flow and flow.workloads:
        figures = measure(flow.workloads)
    cuts = flow.cuts() if flow else {}
    cards = []
    for k, segment in enumerate(graph.segments):
        reasons: list[Fact] = [("Cut", _cut(number, *key, types)) for key, types in cuts.get(k, {}).items()]
        if flow and flow.tunings[k]:
            reasons.append(("Choice", flow.tunings[k]))
        cards.append(_segment(segment, number, k, figures[k], reasons))
    for k, call in enumerate(graph.calls):
        cards.append(_call(call, number, k, flow.matmuls[k] if flow and flow.matmuls else ()))
    legend = tag("figcaption", (tag("span", text, kind=kind) for kind, text in _LEGEND.items()))
    return tag(
        "section",
        tag("h2", headline(graph, number)),
        tag("figure", legend, tag("div", draw(graph, number, flow.steps))) if flow and flow.steps else "",
        tag("div", _overview(graph, number, figures), cards, _program(flow, number) if flow else "", kind="cards"),
        id=f"graph-{number}",
    )


def _overview(graph: Graph, number: int, figures: Sequence[Figures | None]) -> Content:
    """Write a table with a row for each segment, if the graph has several."""
    rows = [
        tag(
            "tr",
            tag("td", _link(number, k, f"{number}.{k + 1}")),
            tag("td", " ".join(map(short, segment.ops))),
            tag("td", str(segment.count)),
            tag("td", _bytes(f.read + f.written)),
            tag("td", _rate(f, f.timing) if isinstance(f.timing, Timing) else "not measured"),
        )
        for k, (segment, f) in enumerate(zip(graph.segments, figures, strict=True))
        if f
    ]
    titles = tag("tr", (tag("th", title) for title in ("Segment", "Ops", "Count", "Bytes", "Speed")))
    return tag("table", titles, rows) if len(rows) > 1 else ""


def _segment(segment: Segment, number: int, part: int, figures: Figures | None, reasons: Sequence[Fact]) -> Markup:
    facts: list[Fact] = [
        ("Reads", [tag("b", f"{_bytes(figures.read)} ") if figures else "", _types(segment.inputs)]),
        ("Writes", [tag("b", f"{_bytes(figures.written)} ") if figures else "", _types(segment.outputs)]),
    ]
    if figures and figures.workspace:
        size = tag("b", f"{_bytes(figures.workspace)} ")
        facts.append(("Workspace", [size, "of partial results, which the finishing kernel reads back"]))
    facts += [("Speed", _speed(figures)), *reasons]
    return tag(
        "article",
        tag("h3", f"Segment {number}.{part + 1}", _times(segment.count)),
        tag("p", ", ".join(segment.ops)),
        _lines(segment.lines),
        tag("pre", f"Runs through ATen. {segment.failure}", kind="failure") if segment.failure else "",
        _facts(facts),
        (_kernel(kernel, figures) for kernel in segment.kernels),
        id=card_id(number, False, part),
        kind="failed" if segment.failure else "segment",
    )


def _facts(facts: Sequence[Fact]) -> Content:
    return tag("dl", ([tag("dt", name), tag("dd", fact)] for name, fact in facts)) if facts else ""


def _cut(number: int, source: int, reason: str, types: Iterable[str]) -> Content:
    return "from ", _link(number, source), " at ", tag("code", ", ".join(types)), f": {reason}"


def _speed(figures: Figures | None) -> Content:
    if figures is None:
        return "not measured: this explanation holds no compiled kernels"
    if isinstance(timing := figures.timing, str):
        return f"not measured: {timing}"
    limit = f"{_bytes(figures.device.bytes_per_microsecond * 10**6)}/s on the {figures.device.name}"
    share = _share(figures.memory_share(timing)), f" of the memory limit, {limit}: {_duration(timing)}"
    return (_teraflops(timing), ", and ", share) if timing.flops else share


def _rate(figures: Figures, timing: Timing) -> Content:
    """Give the one figure by which a kernel is judged: arithmetic for a matmul, and bandwidth for any other."""
    return _teraflops(timing) if timing.flops else _share(figures.memory_share(timing))


def _share(share: float) -> Content:
    return tag("meter", value=f"{share:.3f}"), " ", tag("b", f"{share:.0%}")


def _teraflops(timing: Timing) -> Markup:
    digits = 0 if timing.teraflops >= 100 else 1
    return tag("b", f"{timing.teraflops:.{digits}f} TFLOP/s")


def _duration(timing: Timing) -> str:
    return f"{timing.microseconds:.1f} µs alone, with a cold cache"


def _kernel(kernel: Kernel, figures: Figures | None) -> Markup:
    usage = "registers unknown"
    if figures and (cubin := figures.cubins.get(kernel.source)):
        spills = f", {cubin.spill_bytes} bytes spilled" if cubin.spill_bytes else ""
        usage = f"{cubin.registers} registers on {figures.device.arch}{spills}"
    source = tag("details", tag("summary", "CUDA"), tag("pre", _highlighted(kernel.source.rstrip())))
    return tag("div", tag("h4", kernel.name, tag("small", usage)), tag("p", kernel.plan), source, kind="kernel")


def _call(call: LibraryCall, number: int, part: int, matmuls: Sequence[LibraryMatmul]) -> Markup:
    return tag(
        "article",
        tag("h3", call.op, _times(call.count)),
        tag("p", f"Left to PyTorch: {call.reason}"),
        _lines(call.lines),
        _facts([("Speed", _library_speed(matmul)) for matmul in matmuls]),
        id=card_id(number, True, part),
        kind="call",
    )


def _library_speed(matmul: LibraryMatmul) -> Content:
    operands = tag("code", f"{type_of(matmul.op.a)} by {type_of(matmul.op.b)}")
    if matmul.count > 1:
        operands = tag("span", operands, f" ({matmul.count} times)")
    if isinstance(timing := measure_library(matmul), str):
        return operands, f" not measured: {timing}"
    return _teraflops(timing), " for ", operands, f": {_duration(timing)}"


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
