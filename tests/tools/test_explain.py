"""`fusile.explain`."""

import re

import pytest
import torch
from rich.console import Console
from support import DEVICE, normal
from torch.fx.experimental.proxy_tensor import make_fx

import fusile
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


def test_plain_and_rich_output_show_everything():
    explanation = fusile.explain(layer, normal(4, 8), normal(8, 16))
    (segment,) = explanation.graphs[0].segments
    console = Console(width=1000, color_system=None)
    with console.capture() as rich:
        console.print(explanation)
    wanted = ["Graph 1 (inference): 1 segment, 1 library call", "aten.mm: library op", segment.kernels[0].plan]
    for text in (*wanted, *segment.ops, *segment.lines, *segment.inputs, *segment.kernels[0].source.splitlines()):
        assert text in str(explanation) and text in rich.get()


def test_repeats_are_shown_once_with_a_count():
    explanation = fusile.explain(lambda x, w: layer(layer(layer(x, w), w), w), normal(4, 8), normal(8, 8))
    (graph,) = explanation.graphs
    assert [part.count for part in (*graph.segments, *graph.calls)] == [3, 3]
    assert str(explanation).count("__global__") == 1 and str(explanation).count("(3 times)") == 2


def test_a_cut_is_shown_with_its_reason():
    def twice(x, w):
        y = x.softmax(-1)
        return (y @ w).tanh() + y

    text = str(fusile.explain(twice, normal(4, 8), normal(8, 8)))
    before, _, after = text.partition("Segment 1.2")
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
