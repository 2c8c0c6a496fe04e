"""Comparisons that must find exact ties, when the backward pass would recompute one of their sides."""

from functools import partial

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from cases.reference_backend import Reference
from support import DEVICE, Compilation, normal
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusile.frontends.torch import capture
from fusile.frontends.torch.passes import ties

aten = torch.ops.aten


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w)


def checkpointed(fn, *args):
    return checkpoint(fn, *args, use_reentrant=False)


def outcome(fn, *args):
    """The result, and the gradients for an incoming gradient whose elements all differ."""
    y = fn(*args)
    ramp = torch.linspace(0.5, 1.5, y.numel(), device=y.device).to(y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, args, ramp)


class MaximumWithItsOwnMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        largest = y.amax(0)
        ctx.save_for_backward(y == largest)
        return largest

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def groups(y):
    return torch.arange(len(y), device=y.device) % 2


TIES = {
    "amax": lambda y: y.amax(0),
    "amin of a view": lambda y: y.t().amin(1),
    "max": lambda y: y.max(),
    "median": lambda y: y.median(),
    "infinity norm": lambda y: torch.linalg.vector_norm(y, torch.inf, 0),
    "scatter_reduce": lambda y: y.new_zeros(2, 96).scatter_reduce(0, groups(y)[:, None].expand_as(y), y, "amax"),
    "index_reduce": lambda y: y.new_zeros(2, 96).index_reduce(0, groups(y), y, "amin", include_self=False),
    "cdist": lambda y: torch.cdist(y, y.new_zeros(1, 96), p=torch.inf),
    "custom function": MaximumWithItsOwnMask.apply,
}

MASKS = {
    "mask": lambda y: y * (y == y.amax(0)),
    "top-k threshold": lambda y: y.masked_fill(y < y.topk(2, 0).values[-1:], 0),
    "two selections": lambda y: y[:3].flip(1) * (y[:3].flip(1) == y.amax(0).flip(0)),
    "difference": lambda y: y * (y - y.amax(0) == 0),
    "clamped quotient": lambda y: (y / y.detach().abs().amax(0)).clamp(-1, 1),
    "relu above a threshold": lambda y: (y - y.detach().kthvalue(3, 0).values).relu(),
}


class Unrepeatable(Reference):
    """Gives the `rsqrt` of a layer norm other bits in the backward pass, as another plan for its variance could."""

    def _compile_graph(self, kind, gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.rsqrt.default) if kind == "backward" else ():
            with gm.graph.inserting_before(node):
                nudged = gm.graph.call_function(aten.mul.Tensor, (node.args[0], 1 - 1e-6))
            nudged.meta["val"] = node.args[0].meta["val"]
            node.update_arg(0, nudged)
        return super()._compile_graph(kind, gm)


def check_with_unrepeatable_bits(fn):
    args = torch.randn(6, 96, requires_grad=True), torch.randn(96, requires_grad=True)
    torch.testing.assert_close(outcome(Unrepeatable().compile(fn), *args), outcome(fn, *args), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", TIES)
def test_a_gradient_that_finds_ties_after_a_checkpoint(name):
    check_with_unrepeatable_bits(lambda x, w: TIES[name](checkpointed(layer_norm, x, w)))


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_in_a_checkpoint_that_saves_only_the_threshold(name):
    saved = [aten.amax.default, aten.topk.default, aten.kthvalue.default]
    policy = partial(create_selective_checkpoint_contexts, saved)

    def region(x, w):
        return MASKS[name](layer_norm(x, w))

    check_with_unrepeatable_bits(lambda x, w: checkpoint(region, x, w, use_reentrant=False, context_fn=policy))


@pytest.mark.parametrize("budget", [0, 0.5])
def test_a_tie_holds_under_a_memory_budget(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_with_unrepeatable_bits(lambda x, w: layer_norm(x, w).amax(0))


@pytest.mark.parametrize("inner", [layer_norm, lambda x, w: (x * w).softmax(1)], ids=["layer norm", "softmax"])
def test_the_maximum_of_a_checkpointed_reduction_in_generated_kernels(inner):
    def fn(x, w):
        return checkpointed(inner, x, w).amax(0)

    args = normal(16, 768).requires_grad_(), normal(768).requires_grad_()
    compiled = Compilation(fn)
    torch.testing.assert_close(outcome(compiled, *args), outcome(fn, *args), rtol=1e-3, atol=1e-3)
    assert compiled.launches and not compiled.calls


def test_an_exponential_that_is_quick_in_one_pass_only():
    """The forward pass sees the exponential only in 16 bits, and the backward pass multiplies by it in 32."""

    def fn(x):
        return checkpointed(lambda x: x.exp().half(), x).amax(1)

    x = (9 + normal(6000, 1) / 4 - torch.arange(16, device=DEVICE)).requires_grad_()
    compiled = Compilation(fn)
    torch.testing.assert_close(outcome(compiled, x), outcome(fn, x), rtol=2e-3, atol=1e-4)
    assert compiled.launches and not compiled.calls


def test_a_value_that_is_written_twice_and_compared_is_computed_once():
    def fn(x):
        return x.std(1, keepdim=True) == x.std(1, keepdim=True).amax()

    reference, x = Reference(), torch.randn(6, 96)
    assert torch.equal(reference.compile(fn)(x), fn(x))
    assert len(reference.graphs["inference"].graph.find_nodes(op="call_function", target=aten.std.correction)) == 1


def saved_bytes(fn):
    reference = Reference()
    reference.compile(fn)(torch.randn(4, 6, 8, 8, requires_grad=True), torch.randn(8, requires_grad=True))
    return sum(t.numel() * t.itemsize for t in reference.saved)


def test_ordinary_layers_save_no_more(monkeypatch):
    def block(x, w):
        y = F.max_pool2d((layer_norm(x, w).relu() + x.sin()).relu(), 3, 1, 1)
        y = (y @ y).softmax(-1).clamp(min=1e-6) + F.layer_norm(y, w.shape).clamp(-3, 3)
        return F.relu6(torch.maximum(y, y.new_full((), -9.0)))

    def fn(x, w):
        logits = checkpointed(block, block(x, w), w)
        return F.cross_entropy(logits, torch.zeros(4, 8, 8, dtype=torch.int64))

    with_the_pass = saved_bytes(fn)
    monkeypatch.setattr(capture, "preserve_ties", lambda graph: None)
    assert with_the_pass == saved_bytes(fn)


def test_a_tie_costs_a_mask_and_not_the_checkpointed_value():
    elements = 4 * 6 * 8 * 8
    without_a_tie = saved_bytes(lambda x, w: checkpointed(layer_norm, x, w).sum(0))
    assert saved_bytes(lambda x, w: checkpointed(layer_norm, x, w).amax(0)) <= without_a_tie + 2 * elements


def test_the_searches_grow_no_faster_than_the_graph(monkeypatch):
    def visits(layers):
        def chain(x):
            for _ in range(layers):
                x = torch.where(x > x.amin(0), x.sin(), x)
            return x

        graph = make_fx(chain, tracing_mode="fake")(torch.ones(3, 4)).graph
        found.clear()
        ties.preserve_ties(graph)
        return sum(map(len, found))

    def search(*args):
        found.append(real(*args))
        return found[-1]

    found, real = [], ties._Dataflow._search
    monkeypatch.setattr(ties._Dataflow, "_search", search)
    assert 0 < visits(120) < 2.5 * visits(60)
