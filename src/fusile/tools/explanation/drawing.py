"""Draws a graph's rows as SVG."""

from collections.abc import Iterator, Sequence

from fusile.tools.explanation.flow import Edge, Step
from fusile.tools.explanation.layout import Fold, Row, lay_out
from fusile.tools.explanation.markup import Markup, tag
from fusile.tools.explanation.report import Graph
from fusile.tools.explanation.summary import counted, short

# All lengths are in pixels. Every letter has the same width, so that a text can be cut to fit its box.
LETTER = 6.7
BOX, HEIGHT, PITCH = 340, 42, 66
PORT, PORT_HEIGHT, GAP = 190, 18, 24
LANE, ALL_LANES, MARGIN = 12, 180, 6


def card_id(number: int, is_call: bool, part: int) -> str:
    return f"{'call' if is_call else 'segment'}-{number}-{part + 1}"


def draw(graph: Graph, number: int, steps: Sequence[Step]) -> Markup:
    """Draw a graph. The boxes of its steps begin at x = 0, with the lanes to their left and the ports to their right.

    A port shows the inputs or outputs of the whole graph that a step touches.
    """
    rows = lay_out(steps)
    lanes = 1 + max(row.lane for row in rows)
    spacing = min(LANE, ALL_LANES / lanes)
    left = round(GAP + spacing * (lanes - 1)) + MARGIN
    width, height = left + BOX + GAP + PORT + MARGIN, (len(rows) - 1) * PITCH + HEIGHT + 2 * MARGIN
    links = [(source, k, edges) for k, row in enumerate(rows) for source, edges in row.edges.items()]
    links.sort(key=lambda link: any(edge.cut for edge in link[2]))  # Cuts are drawn last, and so lie on top.
    return tag(
        "svg",
        (_link(source, k, edges, round(-GAP - spacing * rows[source].lane)) for source, k, edges in links),
        (tag("g", _row(row, graph, number), transform=f"translate(0 {k * PITCH})") for k, row in enumerate(rows)),
        viewBox=f"{-left} {-MARGIN} {width} {height}",
        width=width,
        aria_label=f"The steps of graph {number}",
    )


def _link(source: int, target: int, edges: Sequence[Edge], lane: int) -> Markup:
    """Draw the arrow between two rows. It goes straight down to the next row, and through its lane to any other."""
    title = "\n".join(dict.fromkeys(f"{e.type}, cut: {e.cut}" if e.cut else e.type for e in edges))
    cut = next((edge.cut for edge in edges if edge.cut), "")
    top, bottom, label = source * PITCH + HEIGHT, target * PITCH, Markup()
    if target == source + 1:
        path, head = f"M20 {top}V{bottom - 5}", f"M20 {bottom}l-4 -7h8z"
        words = _listed([edge.type for edge in edges], PORT) + (f": {cut}" if cut else "")
        label = _text(_fitted(words, BOX + GAP + PORT - 30), 30, top + 16)
    else:
        top, bottom = top - 11, bottom + (20 if cut else 11)
        path = f"M0 {top}H{lane + 6}q-6 0 -6 6V{bottom - 6}q0 6 6 6H-5"
        head = f"M0 {bottom}l-7 -4v8z"
    parts = tag("title", title), tag("path", d=path), tag("path", d=head, kind="head"), label
    return tag("g", parts, kind="edge cut" if cut else "edge")


def _row(row: Row, graph: Graph, number: int) -> Iterator[Markup]:
    if isinstance(step := row.content, Fold):
        title = f"{counted(step.repeats, 'more time')}: the {counted(step.period, 'step')} above"
        yield tag("g", _box(title, f"{counted(step.period * step.repeats, 'step')} not drawn"), kind="fold")
        return
    loop = f", in a loop of {step.turns} turns" if step.turns > 1 else ""
    if step.is_call:
        call = graph.calls[step.part]
        kind, box = "call", _box(call.op, call.reason + loop)
    else:
        segment = graph.segments[step.part]
        kind, remark = ("failed", ", failed") if segment.failure else ("segment", "")
        box = _box(f"Segment {number}.{step.part + 1}{remark}{loop}", " ".join(map(short, segment.ops)))
    yield tag("a", box, href=f"#{card_id(number, step.is_call, step.part)}", kind=kind)
    if step.inputs:
        yield _port("input", step.inputs, 1, f"M{BOX} 10l7 -4v8z")
    if step.outputs:
        yield _port("output", step.outputs, HEIGHT - PORT_HEIGHT - 1, f"M{BOX + GAP} {HEIGHT - 10}l-7 -4v8z")


def _box(title: str, detail: str) -> Iterator[Markup]:
    yield tag("title", f"{title}\n{detail}")
    yield tag("rect", width=BOX, height=HEIGHT, rx=6)
    yield _text(_fitted(title, BOX - 20), 10, 17, kind="name")
    yield _text(_fitted(detail, BOX - 20), 10, 33)


def _port(kind: str, types: Sequence[str], y: int, head: str) -> Markup:
    return tag(
        "g",
        tag("title", "\n".join([counted(len(types), kind), *dict.fromkeys(types)])),
        tag("path", d=f"M{BOX + 2} {y + PORT_HEIGHT // 2}h{GAP - 4}"),
        tag("path", d=head, kind="head"),
        tag("rect", x=BOX + GAP, y=y, width=PORT, height=PORT_HEIGHT, rx=PORT_HEIGHT // 2),
        _text(_listed(types, PORT - 12), BOX + GAP + 8, y + 13),
        kind=kind,
    )


def _text(text: str, x: int, y: int, **attributes: object) -> Markup:
    return tag("text", text, x=x, y=y, **attributes)


def _listed(types: Sequence[str], width: int) -> str:
    """Name the first type and count the others, as in "float32[8] +2"."""
    more = f" +{len(types) - 1}" if len(types) > 1 else ""
    return _fitted(types[0], width - len(more) * LETTER) + more


def _fitted(text: str, width: float) -> str:
    room = int(width / LETTER)
    return text if len(text) <= room else text[: room - 1] + "…"
