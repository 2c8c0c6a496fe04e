"""`Explanation.save_html`, and the same page in a notebook."""

import copy
import dataclasses
import gc
import pickle
import re
import weakref
from html.parser import HTMLParser

import pytest
import torch
from cases.simulated_gpu import simulate
from schedulers.matmul.harness import NATIVE, Generated, choosing, ends, needs_hopper, small
from support import DEVICE, ON_GPU, TARGET, compile_traced, normal
from torch.nn import functional as F

import fusile
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.runner import SegmentRunner
from fusile.targets.cuda import nvrtc
from fusile.tools.explanation import registers
from fusile.tools.explanation.describe import describe
from fusile.tools.explanation.flow import Edge, Step
from fusile.tools.explanation.layout import Fold, lay_out
from fusile.tools.explanation.record import Recorded, Recording
from fusile.tools.explanation.rehearsal import Rehearsal
from fusile.tools.explanation.summary import summary_of

HOSTILE = """</pre></title></style><script>alert("1")</script><img src=x onerror='y'>&amp;"""
MEASURED = r"\d+% of the limit of (bytes|FLOPs)"


class Page(HTMLParser):
    """Each element is a dict of its attributes, its `tag`, and all the `text` inside it."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)
        assert not self._open
        self.text = self.elements[0]["text"]

    def handle_starttag(self, tag, attributes):
        self.elements.append({**dict(attributes), "tag": tag, "text": ""})
        self._open += self.elements[-1:] if tag not in ("meta", "base") else []

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def texts(self, key, value):
        return [element["text"] for element in self.elements if element.get(key) == value]


@pytest.fixture
def show(tmp_path):
    def saved(explanation):
        explanation.save_html(tmp_path / "page.html")
        return Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    return saved


@pytest.fixture
def timed(monkeypatch):
    """Each step takes a nanosecond, so that the rates of small tensors are large enough to read."""
    simulate(monkeypatch, gpu=lambda step: 0.001, host=0).MARK = 0


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def block(x, w):
    y = x.softmax(-1)
    return (y @ w).tanh() + y


def described(graphs, args):
    """Explain graphs that were compiled by other means than `explain`."""
    return describe(Recording([Recorded("inference", g, outcome=Rehearsal(g).time(args)) for g in graphs]))


def traced(fn, *args, **options):
    return described([compile_traced(fn, *args, **options)], args)


def sine():
    return traced(torch.sin, normal(8))


def test_the_page_shows_everything(show):
    explanation = fusile.explain(block, normal(4, 8), normal(8, 8))
    page, (graph,) = show(explanation), explanation.graphs
    for number, segment in enumerate(graph.segments, 1):
        (card,), (kernel,) = page.texts("id", f"segment-1-{number}"), segment.kernels
        for text in (*segment.ops, *segment.lines, *segment.outputs, kernel.name, kernel.plan, kernel.source.strip()):
            assert text in card
        assert re.search(r"\d+ registers on sm_", card)
        assert re.search(MEASURED if ON_GPU else "not timed: it did not run on a GPU", card)
    assert "Reads256 B" in card and "Writes128 B" in card
    assert "library op" in page.texts("id", "call-1-1")[0]

    reason = re.search("cut from Segment 1.1: (.*)", explanation.details())[1]
    assert reason in card and page.texts("class", "edge cut") == [f"float32[4, 8], cut: {reason}"]
    assert len(page.texts("class", "edge")) == 2
    (drawing,) = page.texts("tag", "svg")
    assert re.findall(r"1 (input|output)\n(float32\[.*?\])", drawing) == [
        ("input", "float32[4, 8]"),
        ("input", "float32[8, 8]"),
        ("output", "float32[4, 8]"),
    ]
    assert re.search(r"launch\(.*# Segment 1.1\n(.*\n)*.*call aten.mm(.*\n)*.*# Segment 1.2\n", page.text)

    ids = [element["id"] for element in page.elements if "id" in element]
    assert len(ids) == len(set(ids))
    assert {element["href"] for element in page.elements if "href" in element} == {f"#{name}" for name in ids}
    assert not re.search(r"url\(|@import", page.text) and not any("src" in element for element in page.elements)


def test_a_notebook_gets_the_page_in_a_frame(show):
    explanation = sine()
    (frame,) = Page(explanation._repr_html_()).elements
    inner = Page(frame["srcdoc"])
    assert (frame["tag"], frame["sandbox"]) == ("iframe", "")
    assert inner.texts("tag", "svg") == show(explanation).texts("tag", "svg") != []
    assert inner.texts("href", "about:srcdoc") == [""]


def test_every_field_stays_text(show):
    def explanation(text):
        kernel = fusile.Kernel(name=text, plan=text, source=text)
        texts = dict.fromkeys(("ops", "lines", "inputs", "outputs"), (text,))
        segment = fusile.Segment(**texts, kernels=(kernel,), failure=text, count=2)
        call = fusile.LibraryCall(op=text, reason=text, lines=(text,), count=1)
        return fusile.Explanation(graphs=(fusile.Graph(kind=text, segments=(segment,), calls=(call,)),))

    hostile, plain = explanation(HOSTILE + "\udcff"), show(explanation("1"))
    for page in (show(hostile), Page(Page(hostile._repr_html_()).elements[0]["srcdoc"])):
        assert [e["tag"] for e in page.elements if e["tag"] != "base"] == [e["tag"] for e in plain.elements]
        assert page.text.count(HOSTILE) == 17


def test_a_users_file_lines_ops_and_strings_stay_text(show, tmp_path):
    @torch.library.custom_op("fusile_page::labelled", mutates_args=())
    def labelled(x: torch.Tensor, label: str) -> torch.Tensor:
        return x.clone()

    labelled.register_fake(lambda x, label: torch.empty_like(x))
    path, names = tmp_path / "<img src=x>&lt;.py", {"labelled": labelled}
    path.write_text(f"def fn(x):\n    return labelled(x.sin(), '''{HOSTILE}''')\n")
    exec(compile(path.read_text(), str(path), "exec"), names)
    compiled = compile_traced(torch.linalg.inv, normal(2, 2))
    for node in compiled.program.nodes:
        if hasattr(node, "origin"):
            object.__setattr__(node, "origin", dataclasses.replace(node.origin, op=HOSTILE))
    graphs = (*fusile.explain(names["fn"], normal(8)).graphs, *described([compiled], [normal(2, 2)]).graphs)
    page = show(fusile.Explanation(graphs=graphs))
    assert not page.texts("tag", "script") and not page.texts("tag", "img")
    assert f"{path.name}:2: return labelled(x.sin(), '''{HOSTILE}''')" in page.texts("class", "lines")
    assert repr(HOSTILE) in page.text and HOSTILE in page.texts("tag", "svg")[1]


def test_graphs_without_work_have_pages(show):
    assert "No graph was compiled" in show(fusile.Explanation(graphs=())).text
    assert "view(" in show(traced(lambda x: x[1:], normal(8))).text


def test_repeated_layers_are_drawn_once(show):
    def deep(x, w):
        for _ in range(40):
            x = (x @ w).sin()
        return x

    page = show(traced(deep, normal(1, 8), normal(8, 8)))
    (drawing,) = page.texts("tag", "svg")
    assert "39 more times: the 2 steps above" in drawing and len(page.texts("class", "edge")) == 2
    assert page.text.count("launch(") == 40


def test_thousands_of_steps_take_few_rows_and_edges_share_no_lane():
    parts = [100, *list(range(50)) * 80, 101]
    edges = [tuple(Edge(k - back, "t", "") for back in (1, 3, 7) if back <= k) for k in range(len(parts))]
    rows = lay_out([Step(False, part, 1, found, (), (), "") for part, found in zip(parts, edges, strict=True)])
    assert len(rows) == 53 and rows[51].content == Fold(50, 79) and list(rows[52].edges) == [51]
    users = {}
    for k, row in enumerate(rows):
        for source in (source for source in row.edges if source < k - 1):
            assert {users.setdefault((rows[source].lane, gap), source) for gap in range(source, k)} == {source}


def rotated(x):
    first, second = x[:, :8].chunk(2, -1)
    return x[:, :8] + torch.cat([-second, first], -1)


def store(x, y):
    x[1:3] = y * 2


def tokens(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("fn", "arguments", "read", "written"),
    [
        (lambda x, y: x + x.T + y, lambda: (normal(8, 8), normal(8).expand(8, 8)), 256 + 32, 256),
        (lambda x: x[:, :8] * x[:, 8:16], lambda: (normal(4, 24),), 256, 128),
        (rotated, lambda: (normal(4, 24),), 128, 128),
        (store, lambda: (normal(8, 8), normal(2, 8)), 64, 64),
        (F.embedding, lambda: (tokens(1, 2), normal(100, 8)), 16 + 64, 64),
        (lambda x, i, y: x.index_add_(0, i, y), lambda: (normal(9, 8), tokens(1, 2), normal(2, 8)), 16 + 128, 64),
        (lambda *xs: [x.exp() for x in xs], lambda: map(normal, (3, 5, 7, 9)), 96, 96),
    ],
    ids=["twice", "slices", "masks", "in place", "gather", "scatter", "batch"],
)
def test_bytes(fn, arguments, read, written):
    (graph,) = fusile.explain(fn, *arguments()).graphs
    (cost,) = graph._flow.times.costs
    assert (cost.read, cost.written) == (read, written)
    assert cost.least == pytest.approx((read + written) / TARGET.device.bytes_per_microsecond)


def gated(x, w):
    gate, up = (x @ w).chunk(2, -1)
    return gate.relu() * up


def two_pieces(y, x, w):  # A graph takes its arguments in the order of their first use.
    gate, up = y.chunk(2, -1)
    return torch.cat([(product := x @ w) * up, product * gate], -1)


def explained(fn, *args, **options):
    compiled = Generated(fn, NATIVE, **options)
    compiled(*args)
    return described(compiled.graphs, args)


@pytest.mark.parametrize(
    ("fn", "shapes", "read", "written", "multiply_adds"),
    [
        (F.linear, [(40, 16), (24, 16), (24,)], 40 * 16 + 24 * 16 + 24, 40 * 24, 40 * 24 * 16),
        (lambda x, w: x[:, :16] @ w[:16], [(40, 64), (32, 24)], 40 * 16 + 16 * 24, 40 * 24, 40 * 24 * 16),
        (gated, [(40, 16), (16, 128)], 40 * 16 + 16 * 128, 40 * 64, 40 * 128 * 16),
        (two_pieces, [(40, 128), (40, 16), (16, 64)], 40 * 16 + 16 * 64 + 40 * 128, 40 * 128, 40 * 64 * 16),
    ],
    ids=["bias", "slices", "siblings", "pieces"],
)
def test_the_bytes_and_arithmetic_of_a_generated_matmul(fn, shapes, read, written, multiply_adds):
    (graph,) = explained(fn, *(small(*shape) for shape in shapes)).graphs
    (cost,) = graph._flow.times.costs
    assert (cost.read, cost.written, cost.flops) == (2 * read, 2 * written, 2 * multiply_adds)
    assert len(graph.segments[0].outputs) == 1 and not graph.calls


def test_a_page_shows_a_split_matmul_with_its_workspace_and_rate(timed, show):
    with choosing(lambda plans: next(plan for plan in plans if plan.splits == 2)):
        explanation = explained(lambda a, b: (a @ b).relu(), small(50, 1000), small(1000, 40))
    (card,) = show(explanation).texts("id", "segment-1-1")
    for text in ("aten.mm, aten.relu", "MatmulPlan(", "Reads180 kB", "Workspace16 kB", "4000.0 TFLOP/s"):
        assert text in card


def test_a_page_times_each_shape_of_library_matmul_and_says_why_it_is_one(timed, show):
    explanation = explained(lambda x, v, w: x @ v @ v @ w, small(10, 20), small(20, 20), small(20, 500), matmul="auto")
    (card,) = show(explanation).texts("id", "call-1-1")
    assert explanation.graphs[0].calls[0].reason in card and ("too small" in card or not NATIVE.has_wgmma)
    assert "8.0 TFLOP/s for bfloat16[10, 20], [20, 20] (2 times)" in card
    assert "200.0 TFLOP/s for bfloat16[10, 20], [20, 500]" in card


@needs_hopper
@pytest.mark.parametrize("choice", ["generated", "library"])
@pytest.mark.parametrize("shapes", [[(104, 16), (3, 16, 24)], [(16, 104), (104, 24)]], ids=["rows", "terms"])
def test_the_work_of_a_grouped_matmul_and_the_ends_that_tuning_makes_up(shapes, choice):
    arguments = small(*shapes[0]), small(*shapes[1]), ends(8, 8, 104)
    flow = explained(torch._grouped_mm, *arguments, matmul=choice).graphs[0]._flow
    if choice == "generated":
        assert [t.tolist() for t in flow.workloads[-1].launch()[1] if t.dtype == torch.int32] == [[32, 64, 104]]
    cost = flow.times.costs[-1]
    assert (cost.read, cost.flops) == (sum(t.nbytes for t in arguments), 2 * 104 * 16 * 24)


def test_dynamic_sizes_are_those_of_the_call(timed, show):
    text = show(traced(torch.sin, normal(25), dynamic=True)).text
    assert "Reads100 B float32[s0]" in text and re.search(MEASURED, text)


def test_stream_loops_and_hand_schedules(timed, show):
    def defined():
        with fusile.FusionDefinition() as fd:
            fd.add_output(y := fd.ops.exp(fd.from_pytorch(x)))
        return fd, y

    x = normal(5, 8)
    fd, y = defined()
    y.outer_split(0, 2).axis(0).parallelize(fusile.ParallelType.stream)
    text = show(fusile.explain(fd, x)).text
    assert "in a loop of 2 turns" in text and "Reads96 B" in text and re.search(MEASURED, text)

    fd, y = defined()
    y.axis(1).parallelize(fusile.ParallelType.block_x)
    compiled = fd._manual().entry([x]).prepared.compiled
    assert [type(runner) for runner in compiled.runners.values()] == [HandRunner]
    text = show(described([compiled], [x])).text
    assert "scheduled by hand" in text and "Reads160 B" in text and re.search(MEASURED, text)


def test_scratch_indices_are_valid_and_spread():
    (gather,) = traced(F.embedding, tokens(*[0] * 64), normal(10, 8)).graphs[0]._flow.workloads
    (indices,) = (t for t in gather.launch()[1] if t.dtype == torch.int64)
    assert set(indices.tolist()) == set(range(10))


@pytest.mark.parametrize(
    "fn",
    [lambda i, x: F.embedding(i - 1000, x), lambda i, x: F.embedding((i.float() / 1000).long(), x)],
    ids=["shifted", "through floats"],
)
def test_indices_that_could_fail_an_assertion_are_timed_on_real_data_and_never_made_up(timed, show, fn):
    explanation = traced(fn, tokens(1001, 1002), normal(4, 8))
    assert explanation.graphs[0]._flow.workloads[0].launch() is None
    assert re.search(MEASURED, show(explanation).text)


def test_a_failed_segment(timed, show, monkeypatch):
    monkeypatch.setattr(type(TARGET), "compile", raising(fusile.CompileError(HOSTILE)))
    with pytest.warns(UserWarning, match="runs through ATen"):
        page = show(fusile.explain(torch.sin, normal(8), options={"strict": False}))
    assert HOSTILE in page.texts("class", "failure")[0] and "Runs through ATen" in page.texts("class", "warning")[0]
    assert "Segment 1.1, failed" in page.texts("tag", "svg")[0]


def test_without_nvrtc_only_the_registers_are_missing(show, monkeypatch):
    explanation = sine()
    monkeypatch.setattr(nvrtc, "version", raising(fusile.ToolchainError("no NVRTC")))
    text = show(explanation).text
    assert "registers unknown" in text and "Reads32 B" in text


def test_only_a_page_runs_nvrtc_and_it_launches_nothing(timed, show, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(registers, "compile_cubin", raising(AssertionError("compiled")))
        explanation = fusile.explain(lambda x: F.dropout(x).sin(), normal(8).requires_grad_())
        assert "Graph 2 (backward)" in explanation.details()
    monkeypatch.setattr(SegmentRunner, "__call__", raising(AssertionError("launched")))
    cards = show(explanation).texts("class", "segment")
    timed_cards = [card for card in cards if re.search(MEASURED, card) and "registers on" in card]
    assert len(timed_cards) == sum(len(graph.segments) for graph in explanation.graphs)


def test_the_page_opens_with_the_summary(timed, show):
    def fn(x, w):
        y = block(x, w)
        return y.cos() if y.sum() > 1e9 else y.sin()

    explanation = fusile.explain(fn, normal(4, 8), normal(8, 8))
    page, summary = show(explanation), summary_of(explanation)
    (header,) = page.texts("tag", "header")
    assert page.text.index(header) < page.text.index("Graph 1 (inference)")
    assert len(summary.headlines) == 3 and len(summary.warnings) == 2
    notes = [*summary.library, *(note for notes in summary.warnings.values() for note in notes)]
    assert all(text in header for text in (*summary.headlines, *(text for note in notes for text in note)))
    rows = page.texts("tag", "tr")[1:]
    assert all(row.time in text and row.what in text for row, text in zip(summary.rows, rows, strict=True))


def test_an_explanation_keeps_no_tensor_alive(show):
    x = normal(8)
    reference, explanation = weakref.ref(x), fusile.explain(torch.sin, x)
    del x
    torch.compiler.reset()
    gc.collect()
    assert reference() is None and "Reads32 B" in show(explanation).text


def test_an_explanation_is_still_plain_data(show):
    explanation = fusile.explain(block, normal(4, 8), normal(8, 8))
    assert list(dataclasses.asdict(explanation)["graphs"][0]) == ["kind", "segments", "calls"]
    for twin in (pickle.loads(pickle.dumps(explanation)), copy.deepcopy(explanation)):
        assert twin == explanation and hash(twin) == hash(explanation) and str(twin) == str(explanation)
        page = show(twin)
        assert page.texts("class", "edge cut") and "Reads256 B" in page.text and "registers unknown" in page.text
