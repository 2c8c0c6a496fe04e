"""The tangent of a large output that the loss does not depend on is never filled with zeros."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, integers, normal
from torch.testing._internal.two_tensor import TwoTensor

import fusile
from fusile.errors import FusileError
from fusile.frontends.torch import compiled_graphs, unused_outputs
from fusile.host.program import LaunchKernel
from fusile.ir.ops import Call

CLASSES = 64


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Makes tangents of 1 KB count as large, and collects every graph that is compiled."""
    monkeypatch.setattr(unused_outputs, "LARGE_BYTES", 1024)
    compiled, compile_fusion = [], compiled_graphs.compile_fusion

    def collecting(*args, **kwargs):
        compiled.append(compile_fusion(*args, **kwargs))
        return compiled[-1]

    monkeypatch.setattr(compiled_graphs, "compile_fusion", collecting)
    return compiled


@pytest.fixture
def filled(monkeypatch):
    """Collects the shapes of the tangents that are filled with real zeros."""
    shapes, zeros = [], unused_outputs._Tangent.zeros

    def collecting(tangent, shape):
        result = zeros(tangent, shape)
        if type(result) is torch.Tensor:
            shapes.append(tuple(shape))
        return result

    monkeypatch.setattr(unused_outputs._Tangent, "zeros", collecting)
    return shapes


def language_model(x, w, labels):
    logits = x @ w
    return F.cross_entropy(logits, labels), logits


def batch(tokens=12):
    labels = torch.randint(CLASSES, (tokens,), device=DEVICE)
    return normal(tokens, 8).requires_grad_(), normal(8, CLASSES).requires_grad_(), labels


def assert_same_gradients(compiled, fn, args, loss_of=lambda outputs: outputs[0].sum()):
    leaves = [x for x in args if x.requires_grad]
    got = torch.autograd.grad(loss_of(compiled(*args)), leaves)
    torch.testing.assert_close(got, torch.autograd.grad(loss_of(fn(*args)), leaves, materialize_grads=True))


def nodes(graph, kind):
    return [node for node in graph.program.nodes if isinstance(node, kind)]


def reads_last_argument(graph):
    return any(graph.program.inputs[-1] in launch.segment.inputs for launch in nodes(graph, LaunchKernel))


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({"dynamic": False}, [12, 12]), ({"dynamic": True}, [12, 20]), ({"mode": "reduce-overhead"}, [12] * 4)],
    ids=["static", "dynamic", "reduce-overhead"],
)
def test_the_backward_graph_is_compiled_once_and_without_the_tangent(graphs, filled, settings, sizes):
    compiled = torch.compile(language_model, backend="fusile", **settings)
    for tokens in sizes:
        assert_same_gradients(compiled, language_model, batch(tokens))
    _, backward = graphs
    assert nodes(backward, LaunchKernel) and not reads_last_argument(backward) and not filled


def test_each_set_of_used_outputs_gets_its_own_gradients(graphs, filled):
    compiled = torch.compile(language_model, backend="fusile")
    for loss_of in [lambda out: out[0], lambda out: out[0] + out[1].mean(), lambda out: out[1].mean()] * 2:
        assert_same_gradients(compiled, language_model, batch(), loss_of)
    assert [reads_last_argument(graph) for graph in graphs[1:]] == [False, True]
    assert filled == [(), ()]  # The loss's own tangent is too small for a version of the graph.


def test_the_number_of_versions_is_limited(graphs, filled, monkeypatch):
    def multiples(x):
        return [x * k for k in range(2, 6)]

    monkeypatch.setattr(unused_outputs, "MOST_VERSIONS", 1)
    compiled, x = torch.compile(multiples, backend="fusile"), integers(16, 16).requires_grad_()
    for k in range(4):
        assert_same_gradients(compiled, multiples, [x], lambda outputs, k=k: outputs[k].sum())
    assert len(graphs) == 3 and len(filled) == 9


def test_adding_zeros_to_a_matmul_costs_no_kernel(graphs):
    def two_heads(x, v, w):
        return x @ v, x @ w

    args = integers(16, 16).requires_grad_(), integers(16, 16), integers(16, 16)
    assert_same_gradients(torch.compile(two_heads, backend="fusile", options={"matmul": "library"}), two_heads, args)
    assert [call.name for call in nodes(graphs[1], Call)] == ["aten.mm"] and not nodes(graphs[1], LaunchKernel)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gradient_that_only_unused_outputs_lead_to_is_zero(graphs, dynamic):
    def fn(x, y, z, w):
        return x * 2, (y + 1).t(), z.sin() @ w

    args = [normal(*shape).requires_grad_() for shape in ((3,), (20, 30), (18, 5), (5, 19))]
    assert_same_gradients(torch.compile(fn, backend="fusile", dynamic=dynamic), fn, args)
    assert len(graphs) == 2


def test_gradients_do_not_come_to_share_memory():
    def fn(x, y):
        return (x.view(16, 16) + y.view(16, 16)) * 2, x * 3, y * 4

    x, y = (normal(256).requires_grad_() for _ in range(2))
    torch.compile(fn, backend="fusile")(x, y)[0].sum().backward()
    x.grad.zero_()
    assert y.grad.eq(2).all()


def test_changed_inputs_views_and_integer_outputs():
    def fn(x, w):
        h = x.mul_(2) @ w
        return h.sum(), h[:8], h[8:], x.t(), h.argmax(1)

    def on_a_copy(f):
        return lambda x, w: f(x.clone(), w)

    args = [integers(16, 16).requires_grad_() for _ in range(2)]
    assert_same_gradients(on_a_copy(torch.compile(fn, backend="fusile")), on_a_copy(fn), args)


def test_a_subclass_still_gets_zeros():
    x, y = TwoTensor(normal(16, 16), normal(16, 16)).requires_grad_(), normal(16, 16).requires_grad_()
    used, _ = torch.compile(lambda x, y: (x * 2, y * 3), backend="fusile")(x, y)
    used.backward(TwoTensor(torch.ones_like(x.a), torch.ones_like(x.b)))
    assert x.grad.a.eq(2).all() and x.grad.b.eq(2).all() and y.grad.eq(0).all()


def test_compiled_autograd_may_be_enabled_after_the_forward_pass():
    x, w, labels = batch()
    loss, _ = torch.compile(language_model, backend="fusile")(x, w, labels)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="fusile")):
        loss.backward()
    torch.testing.assert_close((x.grad, w.grad), torch.autograd.grad(language_model(x, w, labels)[0], (x, w)))


def test_a_second_derivative_is_still_refused():
    x, w, labels = batch()
    loss, _ = torch.compile(language_model, backend="fusile")(x, w, labels)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(FusileError, match="double backward"):
        gradient.sum().backward()


def test_explain_shows_the_backward_graph_with_all_tangents():
    assert [graph.kind for graph in fusile.explain(language_model, *batch()).graphs] == ["forward", "backward"]
