"""`fusile.explain`."""

import linecache
import re

import pytest
import torch
from rich.console import Console
from support import DEVICE, ON_GPU, normal
from torch.fx.experimental.proxy_tensor import make_fx

import fusile
from fusile.frontends.torch import backend
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import H100
from fusile.ir.ops import Call
from fusile.options import Options
from fusile.segment.cut import cut
from fusile.torch_api import isolation


def layer(x, w):
    return (x @ w).tanh() * 2


def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def test_segments_kernels_and_calls():
    (graph,) = fusile.explain(layer, normal(4, 8), w=normal(8, 16)).graphs
    (segment,), (call,) = graph.segments, graph.calls
    (kernel,), (line,) = segment.kernels, segment.lines
    assert graph.kind == "inference"
    assert (segment.ops, segment.count, segment.failure) == (("aten.tanh", "aten.mul"), 1, None)
    assert segment.inputs == segment.outputs == ("float32[4, 16]",)
    assert line == f"test_explain.py:{layer.__code__.co_firstlineno + 1}: return (x @ w).tanh() * 2"
    assert "__global__" in kernel.source and kernel.name in kernel.source and kernel.plan
    reason = "library op: only matmuls of 16-bit and 8-bit floats are generated"
    assert call == fusile.LibraryCall(op="aten.mm", reason=reason, lines=(line,), count=1)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w: (x @ w).cumsum(-1), "nothing is fused with it, because an epilogue has no scan"),
        (lambda x, w: (x[:16] @ w).relu(), "it is too small"),
        (lambda x, w: torch.addmm(x, x, w, alpha=2).relu(), "it has a factor such as alpha"),
    ],
)
def test_a_matmul_says_why_it_stays_with_the_library(fn, reason):
    arguments = [torch.empty(4096, 4096, dtype=torch.bfloat16, device=DEVICE) for _ in range(2)]
    graph = make_fx(lambda *given: (fn(*given),), tracing_mode="fake")(*arguments)
    options = Options.parse({"matmul": "auto"})
    (call,) = (step for step in cut(*translate(graph, options), H100, options).steps if isinstance(step, Call))
    assert reason in call.reason


def test_the_text_is_a_summary_and_details_and_cuda_come_on_request():
    explanation = fusile.explain(layer, normal(4, 8), normal(8, 16))
    (segment,) = explanation.graphs[0].segments
    console = Console(width=1000, color_system=None)
    with console.capture() as rich:
        console.print(explanation)
    summary = str(explanation)
    assert rich.get() == f"{summary}\n"
    assert summary.startswith("1 graph: 1 segment, 1 library call, no graph break, no op in eager\nGPU: ")
    assert "Segment 1.1: tanh, mul" in summary and re.search(r"% +aten.mm +library op: only matmuls", summary)
    assert ("Host: " if ON_GPU else "not timed, because it did not run on a GPU") in summary

    wanted = ["Graph 1 (inference): 1 segment, 1 library call", "aten.mm: library op", segment.kernels[0].plan]
    for text in (*wanted, *segment.ops, *segment.lines, *segment.inputs):
        assert text in explanation.details()
    assert "__global__" not in summary + explanation.details()
    assert all(line in explanation.details(cuda=True) for line in segment.kernels[0].source.splitlines())


@pytest.mark.filterwarnings("ignore:.*as ATen calls")
def test_the_summary_fits_one_screen_and_the_details_leave_nothing_out():
    names = ["sin", "cos", "tan", "exp", "abs", "neg", "erf", "sinh", "cosh", "tanh", "atan", "relu"]
    lines = "".join(f"    x = x.{name}(); float(x.tolist()[0]) # {'long ' * 30}\n" for name in names)
    exec(f"def fn(x):\n{lines}", defined := {})
    explanation = fusile.explain(defined["fn"], torch.ones(1), options={"target": "cuda"})
    screen = str(explanation).splitlines()
    assert len(screen) <= 45 and max(map(len, screen)) <= 120
    assert (
        "12 graph breaks" in screen[0] and "  and 8 more" in screen and any(line.endswith(" 2 more") for line in screen)
    )
    assert explanation.details().count("Tensor.tolist()") == 12 and " more" not in explanation.details()


def line_of(fn, offset):
    """Return the pattern of a line of `fn`, as an explanation cites it."""
    number = fn.__code__.co_firstlineno + offset
    return rf"test_explain\.py:{number}: {re.escape(linecache.getline(__file__, number).strip())} +"


def test_a_graph_break_is_listed_once_with_its_line_and_reason():
    def outer(x):
        return branching(x) + 1

    def branching(x):
        if x.sum() > 0:
            x = x.sin()
        return x

    text = str(fusile.explain(outer, torch.ones(8, device=DEVICE)))
    assert ", 1 graph break, " in text and re.search(f"Graph breaks\n  {line_of(branching, 1)}Data-dependent", text)


def test_layers_that_a_break_in_a_loop_leaves_uncompiled_are_listed():
    def model(layers, x):
        for layer in layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    layers = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(DEVICE) for _ in range(3)]
    explanation = fusile.explain(model, layers, normal(4, 8))
    text = str(explanation)
    assert not explanation.graphs and text.startswith("No graph was compiled: 1 graph break, 6 ops in eager")
    assert re.search(rf"{line_of(model, 3)}All of model\(\) runs in eager", text)
    assert re.search(rf"Ran in eager.*\n  {line_of(model, 2)}addmm \(3 times\), tanh \(3 times\)\n", text)


def test_only_work_outside_the_graphs_counts_as_eager():
    @torch.compiler.disable
    def left_out(x):
        return x.t().exp()

    x = normal(4, 8).requires_grad_()
    text = str(fusile.explain(lambda x, y: left_out(x * y.add_(x)).cos(), x, normal(4, 8)))
    assert ", 1 op in eager" in text and re.search(f"{line_of(left_out.__wrapped__, 2)}exp\n", text)


def test_a_function_that_fusile_fails_to_compile_counts_as_eager(monkeypatch):
    monkeypatch.setattr(backend, "rewrite_dynamo_graph", lambda graph: 1 / 0)
    with pytest.warns(UserWarning, match="runs in eager"):
        text = str(fusile.explain(layer, normal(4, 8), normal(8, 8), options={"strict": False}))
    assert text.startswith("No graph was compiled: no graph break, 3 ops in eager") and "mm, tanh, mul" in text


def test_repeats_are_shown_once_with_a_count():
    explanation = fusile.explain(lambda x, w: layer(layer(layer(x, w), w), w), normal(4, 8), normal(8, 8))
    (graph,) = explanation.graphs
    assert [part.count for part in (*graph.segments, *graph.calls)] == [3, 3]
    text = explanation.details(cuda=True)
    assert text.count("__global__") == 1 and text.count("(3 times)") == 2


def test_a_cut_is_shown_with_its_reason():
    def twice(x, w):
        y = x.softmax(-1)
        return (y @ w).tanh() + y

    text = fusile.explain(twice, normal(4, 8), normal(8, 8)).details()
    before, _, after = text.rpartition("Segment 1.2")
    assert "cut from" not in before and re.search(r"\n    cut from Segment 1\.1: \w+ \w+", after)


def test_a_finishing_kernel_is_listed_with_its_segment():
    (segment,) = fusile.explain(lambda x: x.sum(), normal(1 << 20)).graphs[0].segments
    assert len({kernel.source for kernel in segment.kernels}) == 2


def test_a_module_runs_once_and_its_backward_does_not():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(DEVICE)
    graphs = fusile.explain(model, normal(4, 8)).graphs
    assert [graph.kind for graph in graphs] == ["forward", "backward"]
    assert all(graph.segments and graph.calls for graph in graphs)
    assert model[1].num_batches_tracked == 1
    assert all(p.grad is None for p in model.parameters())


def test_a_graph_break_gives_several_graphs():
    graphs = fusile.explain(broken, normal(8)).graphs
    assert [segment.ops for graph in graphs for segment in graph.segments] == [("aten.sin",), ("aten.cos",)]


def test_marked_sizes_are_symbols():
    x = normal(4, 8)
    torch._dynamo.mark_dynamic(x, 0)
    (segment,) = fusile.explain(torch.sin, x).graphs[0].segments
    assert segment.inputs[0].startswith("float32[s") and segment.kernels


def test_no_tensor_work_is_said_in_words():
    explanation = fusile.explain(lambda n: n + 1, 2)
    assert explanation.graphs == () and "No graph was compiled" in str(explanation)


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a function or a module, but got a Tensor"):
        fusile.explain(normal(4))
    with pytest.raises(ValueError, match="unknown Fusile option 'fast'"):
        fusile.explain(broken, normal(4), options={"fast": True})


@pytest.mark.parametrize("kind", ["function", "module"])
def test_what_is_already_compiled_can_be_explained(kind):
    fn, x = torch.nn.Tanh() if kind == "module" else lambda x: x.tanh(), normal(8)
    compiled = torch.compile(fn, backend="fusile")
    compiled(x)
    assert fusile.explain(compiled, x).graphs[0].segments[0].ops == ("aten.tanh",)


@pytest.mark.parametrize("isolated", [True, False], ids=["this PyTorch", "without isolate_recompiles"])
@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize("compiled_first", [False, True])
def test_explaining_again_and_again_disturbs_no_compiled_function(monkeypatch, isolated, has_break, compiled_first):
    if not isolated:
        monkeypatch.setattr(isolation, "_OWN_LIMIT", {})
    fn, parts, graphs = broken if has_break else lambda x: x.sin(), 1 + has_break, []
    compiled = torch.compile(fn, backend=lambda graph, inputs: graphs.append(inputs) or graph)
    with torch._dynamo.config.patch(recompile_limit=2):
        if compiled_first:
            compiled(normal(8))
        explanations = [fusile.explain(fn, normal(n)) for n in (8, 8, 16)]
        assert explanations[0] == explanations[1] != explanations[2]
        assert all(len(explanation.graphs) == parts for explanation in explanations)

        compiled(normal(8))
        assert len(graphs) == parts
        if isolation._OWN_LIMIT or not (has_break and compiled_first):
            compiled(normal(8, dtype=torch.float64))
            assert len(graphs) == 2 * parts
        assert not any(isinstance(x, torch.SymInt) for inputs in graphs for x in inputs)
