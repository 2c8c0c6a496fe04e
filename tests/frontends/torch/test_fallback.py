"""The safety net: what Fusile cannot compile still runs, and the user is told."""

import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import TARGET, normal

import fusile
from fusile import pipeline
from fusile.frontends.torch import backend, capture, compiled_graphs
from fusile.kernel_ir.kernel import Kernel

LENIENT = {"strict": False}


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture(params=["lowering", "compiler"])
def fault(request, monkeypatch):
    """Makes every kernel fail, with an error that says "planted"."""
    if request.param == "lowering":
        monkeypatch.setattr(Kernel, "__init__", raising(AssertionError("planted")))
    else:
        real = type(TARGET).compile
        monkeypatch.setattr(type(TARGET), "compile", lambda self, s: real(self, replace(s, text="#error planted\n")))


def normalize(x, w):
    y = x[:, 1:] * w
    return y * y.square().mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_failed_segment_warns_once_and_runs_through_aten(fault, dynamic):
    compiled = torch.compile(normalize, backend="fusile", options=LENIENT, dynamic=dynamic)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows, columns in [(6, 9), (7, 33), (20, 12)] if dynamic else [(6, 9)] * 2:
            x, w = normal(rows, columns), normal(columns - 1)
            torch.testing.assert_close(compiled(x, w), normalize(x, w))
    (message,) = (str(warning.message) for warning in caught if "Fusile" in str(warning.message))
    assert "planted" in message and "runs through ATen" in message


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_are_right_through_aten(fault, dynamic):
    compiled = torch.compile(normalize, backend="fusile", options=LENIENT, dynamic=dynamic)
    inputs, upstream = (normal(600, 9).requires_grad_(), normal(8).requires_grad_()), normal(600, 8)
    with pytest.warns(UserWarning, match="planted"):
        got = torch.autograd.grad(compiled(*inputs), inputs, upstream)
    torch.testing.assert_close(got, torch.autograd.grad(normalize(*inputs), inputs, upstream), rtol=1e-4, atol=1e-4)


def vandal(graph, *args, **kwargs):
    """A pass that fails half way, and leaves a graph that computes something else."""
    graph = getattr(graph, "graph", graph)
    for node in graph.nodes if isinstance(graph, torch.fx.Graph) else ():
        if node.op == "call_function" and "mul" in str(node.target):
            node.target = torch.ops.aten.add.Tensor
    raise KeyError("planted")


def fusile_warnings(caught):
    return [str(warning.message) for warning in caught if "Fusile" in str(warning.message)]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (backend, "rewrite_dynamo_graph"),
        (capture, "eliminate_common_subexpressions"),
        (capture, "save_old_values"),
        (compiled_graphs, "translate"),
        (pipeline, "cut"),
    ],
)
def test_a_failed_graph_pass_warns_once_and_runs_in_eager(monkeypatch, module, name):
    monkeypatch.setattr(module, name, vandal)
    compiled = torch.compile(normalize, backend="fusile", options=LENIENT, fullgraph=True)
    inputs = normal(6, 9).requires_grad_(), normal(8).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got, expected = ((y := fn(*inputs), *torch.autograd.grad(y.sum(), inputs)) for fn in (compiled, normalize))
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
    (message,) = fusile_warnings(caught)
    assert "planted" in message and "runs in eager" in message and "reproduce.py" in message


@pytest.mark.parametrize("strict", [False, True])
def test_a_backward_pass_that_fails_after_its_forward_pass_ran(monkeypatch, strict):
    compiled = torch.compile(lambda x: F.dropout(x.T, 0.5) * 3, backend="fusile", options={"strict": strict})
    x = normal(6, 9).requires_grad_()
    results = compiled(x), compiled(x)
    monkeypatch.setattr(capture, "write_in_place", vandal)
    if strict:
        with pytest.raises(fusile.CompileError, match="planted"):
            results[0].sum().backward()
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for y in results:
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y.T != 0) * 6.0)
    (message,) = fusile_warnings(caught)
    assert "planted" in message and "backward pass" in message


@pytest.mark.filterwarnings("ignore:Fusile could not compile")
def test_a_users_error_is_not_hidden_by_a_fallback():
    compiled = torch.compile(lambda x: x.exp().add_(1), backend="fusile", options=LENIENT)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled(normal(4).requires_grad_()).sum().backward()


def test_explain_shows_the_failure(fault):
    with pytest.warns(UserWarning, match="planted"):
        explanation = fusile.explain(normalize, normal(6, 9), normal(8), options=LENIENT)
    (segment,) = explanation.graphs[0].segments
    assert "planted" in segment.failure
    assert "Runs through ATen" in str(explanation) and "planted" in str(explanation)


def test_strict_raises(fault):
    arguments, strict = (normal(6, 9), normal(8)), {"strict": True}
    with pytest.raises(RuntimeError, match=r"(?s)CompileError.*planted"):
        torch.compile(normalize, backend="fusile", options=strict)(*arguments)
    with pytest.raises(fusile.CompileError, match="planted"):
        fusile.explain(normalize, *arguments, options=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_a_missing_tool_is_never_answered_by_a_fallback(monkeypatch, strict):
    monkeypatch.setattr(type(TARGET), "compile", raising(fusile.ToolchainError("install it")))
    with pytest.raises(RuntimeError, match="ToolchainError: install it"):
        torch.compile(normalize, backend="fusile", options={"strict": strict})(normal(6, 9), normal(8))


def test_a_missing_cpp_compiler_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(fusile.ToolchainError, match=r"Install g\+\+"):
        fusile.explain(normalize, torch.randn(6, 9), torch.randn(8), options={**LENIENT, "target": "emulator"})


@pytest.mark.filterwarnings("ignore:Fusile runs this graph as ATen calls")
def test_cpu_tensors_run_as_calls_without_the_emulator():
    (graph,) = fusile.explain(normalize, torch.randn(6, 9), torch.randn(8), options={"target": "cuda"}).graphs
    assert not graph.segments
    assert graph.calls and all("FUSILE_TARGET=emulator" in call.reason for call in graph.calls)
