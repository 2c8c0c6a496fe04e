"""An explanation as one HTML page, which runs no script and loads nothing."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from fusile.tools.explanation.drawing import card_id, draw, short
from fusile.tools.explanation.flow import Flow
from fusile.tools.explanation.markup import Content, Markup, tag
from fusile.tools.explanation.measure import Figures, Timing, measure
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
from fusile.version import VERSION

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
_LEGEND = {"segment": "segment", "call": "library call", "input": "input", "output": "output", "cut": "cut"}
_KEYWORDS = r"if|else|for|return|using|const|extern|void|bool|int|float|double|__\w+__"
_TOKEN = re.compile(rf"(?P<comment>//.*)|(?P<number>\b\d[\w.]*)|(?P<keyword>#\w+|\b(?:{_KEYWORDS})\b)")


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
    return f"<!DOCTYPE html>\n{html}\n".encode(errors="backslashreplace").decode()  # a file's name may hold any bytes


def framed(explanation: Explanation) -> str:
    """For a notebook. Without a base, a link within the page would load the notebook into the frame."""
    inner = page(explanation, '<base href="about:srcdoc">')
    frame = tag("iframe", srcdoc=inner, sandbox="", title="Fusile", style="width: 100%; height: 720px; border: 0")
    return str(frame)


def _graph(graph: Graph, number: int) -> Markup:
    flow = graph._flow
    figures: Sequence[Figures | None] = measure(flow.workloads) if flow else []
    figures = figures or [None] * len(graph.segments)
    cuts = flow.cuts() if flow else {}
    cards = [
        _segment(segment, number, k, figures[k], [_cut(number, *key, types) for key, types in cuts.get(k, {}).items()])
        for k, segment in enumerate(graph.segments)
    ]
    cards += (_call(call, number, k) for k, call in enumerate(graph.calls))
    legend = tag("figcaption", (tag("span", text, kind=kind) for kind, text in _LEGEND.items()))
    return tag(
        "section",
        tag("h2", headline(graph, number)),
        tag("figure", legend, tag("div", draw(graph, number, flow.steps))) if flow and flow.steps else "",
        tag("div", _overview(graph, number, figures), cards, _program(flow, number) if flow else "", kind="cards"),
        id=f"graph-{number}",
    )


def _overview(graph: Graph, number: int, figures: Sequence[Figures | None]) -> Content:
    rows = [
        tag(
            "tr",
            tag("td", _link(number, k, f"{number}.{k + 1}")),
            tag("td", " ".join(map(short, segment.ops))),
            tag("td", str(segment.count)),
            tag("td", _bytes(f.read + f.written)),
            tag("td", _share(f.timing) if isinstance(f.timing, Timing) else "not measured"),
        )
        for k, (segment, f) in enumerate(zip(graph.segments, figures, strict=True))
        if f
    ]
    titles = tag("tr", (tag("th", title) for title in ("Segment", "Ops", "Count", "Bytes", "Of the limit")))
    return tag("table", titles, rows) if len(rows) > 1 else ""


def _segment(segment: Segment, number: int, part: int, figures: Figures | None, cuts: Sequence[Content]) -> Markup:
    facts: list[tuple[str, Content]] = [
        ("Reads", [tag("b", f"{_bytes(figures.read)} ") if figures else "", _types(segment.inputs)]),
        ("Writes", [tag("b", f"{_bytes(figures.written)} ") if figures else "", _types(segment.outputs)]),
        ("Speed", _speed(figures)),
        *(("Cut", cut) for cut in cuts),
    ]
    return tag(
        "article",
        tag("h3", f"Segment {number}.{part + 1}", _times(segment.count)),
        tag("p", ", ".join(segment.ops)),
        _lines(segment.lines),
        tag("pre", f"Runs through ATen. {segment.failure}", kind="failure") if segment.failure else "",
        tag("dl", ([tag("dt", name), tag("dd", fact)] for name, fact in facts)),
        (_kernel(kernel, figures) for kernel in segment.kernels),
        id=card_id(number, False, part),
        kind="failed" if segment.failure else "segment",
    )


def _cut(number: int, source: int, reason: str, types: Iterable[str]) -> Content:
    return "from ", _link(number, source), " at ", tag("code", ", ".join(types)), f": {reason}"


def _speed(figures: Figures | None) -> Content:
    if figures is None:
        return "not measured: this explanation holds no compiled kernels"
    if isinstance(timing := figures.timing, str):
        return f"not measured: {timing}"
    limit = f"{_bytes(figures.device.bytes_per_microsecond * 10**6)}/s on the {figures.device.name}"
    return _share(timing), f" of the memory limit, {limit}: {timing.microseconds:.1f} µs alone, with a cold cache"


def _share(timing: Timing) -> Content:
    return tag("meter", value=f"{timing.share:.3f}"), " ", tag("b", f"{timing.share:.0%}")


def _kernel(kernel: Kernel, figures: Figures | None) -> Markup:
    usage = "registers unknown"
    if figures and (cubin := figures.cubins.get(kernel.source)):
        spills = f", {cubin.spill_bytes} bytes spilled" * bool(cubin.spill_bytes)
        usage = f"{cubin.registers} registers on {figures.device.arch}{spills}"
    source = tag("details", tag("summary", "CUDA"), tag("pre", _highlighted(kernel.source.rstrip())))
    return tag("div", tag("h4", kernel.name, tag("small", usage)), tag("p", kernel.plan), source, kind="kernel")


def _call(call: LibraryCall, number: int, part: int) -> Markup:
    content = tag("h3", call.op, _times(call.count)), tag("p", f"Left to PyTorch: {call.reason}"), _lines(call.lines)
    return tag("article", content, id=card_id(number, True, part), kind="call")


def _program(flow: Flow, number: int) -> Markup:
    links = {s.statement: ("  # ", _link(number, s.part)) for s in flow.steps if not s.is_call}
    lines = ((line, links.get(line.strip(), ""), "\n") for line in flow.program.splitlines())
    return tag("article", tag("details", tag("summary", "Host program"), tag("pre", lines)))


def _link(number: int, part: int, text: str = "") -> Markup:
    return tag("a", text or f"Segment {number}.{part + 1}", href=f"#{card_id(number, False, part)}")


def _lines(lines: Sequence[str]) -> Content:
    return tag("pre", "\n".join(lines), kind="lines") if lines else ""


def _types(types: Iterable[str]) -> Markup:
    return tag("code", ", ".join(t + f" ({n} times)" * (n > 1) for t, n in Counter(types).items()) or "nothing")


def _times(count: int) -> Content:
    return tag("small", counted(count, "time")) if count > 1 else ""


def _bytes(count: int) -> str:
    units = "B", "kB", "MB", "GB", "TB"
    rounded = float(f"{count:.3g}")  # so that 999,900 bytes are 1 MB, and not 1e+03 kB
    power = sum(rounded >= 1000**k for k in range(1, len(units)))
    return f"{count / 1000**power:.3g} {units[power]}"


def _highlighted(source: str) -> Iterator[str]:
    end = 0
    for token in _TOKEN.finditer(source):
        yield source[end : token.start()]
        yield tag("span", token[0], kind=token.lastgroup)
        end = token.end()
    yield source[end:]
