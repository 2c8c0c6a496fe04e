"""PyTorch's other features keep working around generated kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, assert_as_accurate, check_against_eager, normal
from torch._higher_order_ops.while_loop import while_loop
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusile.frontends.torch.backend import make_backend
from fusile.host.program import LaunchKernel
from fusile.ir.ops import Call
from fusile.options import Options

aten = torch.ops.aten


def trained(*shape):
    return (normal(*shape) / 4).requires_grad_()


def assert_same_step(compiled, fn, *inputs):
    """The result and any gradients are eager's."""

    def step(f):
        y = f(*inputs)
        upstream = torch.arange(y.numel(), device=DEVICE).cos().view_as(y)
        return y, torch.autograd.grad(y, inputs, upstream) if y.requires_grad else None

    torch.testing.assert_close(step(compiled), step(fn))


def nodes(graph, kind):
    return [node for node in graph.program.nodes if isinstance(node, kind)]


def with_breaks(fn):
    """`fn` compiled in as many graphs as it takes, and the list of them."""
    graphs = []
    return torch.compile(fn, backend=make_backend(Options.parse(), lambda _, graph: graphs.append(graph))), graphs


def block(x, first, second):
    return (F.gelu(F.layer_norm(x, x.shape[-1:]) @ first) @ second).softmax(-1)


def block_inputs():
    return trained(6, 16), trained(16, 24), trained(24, 8)


@pytest.mark.parametrize(("dtype", "inside"), [(torch.bfloat16, True), (torch.float16, False)], ids=str)
def test_autocast(dtype, inside):
    def cast(fn, *inputs):
        with torch.autocast(DEVICE.type, dtype):
            return fn(*inputs)

    def step(fn, inputs):
        y = fn(*inputs)
        return y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))

    inputs, upstream = block_inputs(), normal(6, 8, dtype=dtype)
    compiled = Compilation(partial(cast, block) if inside else block)
    got, eager = step(compiled if inside else partial(cast, compiled), inputs), step(partial(cast, block), inputs)
    for three in zip(got, eager, step(block, [x.double() for x in inputs]), strict=True):
        assert_as_accurate(*three)
    assert compiled.calls == {"aten.mm"}
    assert {t.dtype for graph in compiled.graphs for call in nodes(graph, Call) for t in call.outputs} == {dtype}


SAVE_PRODUCTS = partial(create_selective_checkpoint_contexts, [aten.mm.default])


@pytest.mark.parametrize(
    ("how", "repeated"),
    [
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False, "context_fn": SAVE_PRODUCTS}, 0),
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_checkpointing_repeats_what_it_is_told_to(how, repeated):
    compiled = Compilation(lambda *inputs: checkpoint(block, *inputs, **how) * 2)
    assert_same_step(compiled, lambda *inputs: block(*inputs) * 2, *block_inputs())
    assert compiled.calls == {"aten.mm"}
    assert len(nodes(compiled.graphs[1], Call)) == 4 + repeated


def test_gradients_flow_across_graph_breaks():
    def fn(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        y = y.t() + 1
        return y.exp() if y.sum() > 0 else y.tanh()

    compiled, graphs = with_breaks(fn)
    for shift in 1, -1.5:
        assert_same_step(compiled, fn, (normal(4, 6) / 9 + shift).requires_grad_())
    assert len(graphs) == 8 and not any(nodes(graph, Call) for graph in graphs)


def test_inference_mode():
    def fn(x, total):
        total += x.sum(0)
        return x.softmax(-1), x[1:]

    compiled = Compilation(fn)
    for mode in torch.inference_mode, torch.no_grad, torch.inference_mode:
        with mode():
            x, ours = normal(4, 8), normal(8)
            theirs = ours.clone()
            got, want = compiled(x, ours), fn(x, theirs)
        torch.testing.assert_close((got, ours), (want, theirs))
        assert [t.is_inference() for t in got] == [t.is_inference() for t in want]
    assert compiled.calls <= {"aten.copy_"}


LAYOUTS = {
    "transposed": lambda: normal(12, 5).t(),
    "gaps": lambda: normal(10, 40)[::2, 3:39:3],
    "expanded": lambda: normal(5, 1).expand(5, 12),
    "overlapping": lambda: normal(24).unfold(0, 12, 3),
    "offset": lambda: normal(61)[1:].view(5, 12),
    "empty": lambda: normal(0, 12),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout(layout, dynamic):
    def fn(x, weight):
        y = x * weight
        return y, y.square().sum(1)

    compiled, inputs = Compilation(fn, dynamic=dynamic), (LAYOUTS[layout]().requires_grad_(), trained(12))
    check_against_eager(compiled, fn, *inputs)
    assert layout == "empty" or compiled(*inputs)[0].stride() == fn(*inputs)[0].stride()
    assert layout == "empty" or not [call for call in compiled.calls if call.startswith("aten.")]


@torch.library.custom_op("features::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("features::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * 0.5


def doubled_in_place(x):
    double_(x[1:])
    return x


def halved_until_small(x):
    return while_loop(lambda x: x.abs().max() > 0.25, lambda x: (x / 2,), (x,))[0]


def attended(x):
    q = x.view(1, 2, 8, 16)
    return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score - (i - j).abs())


@pytest.mark.parametrize(
    ("middle", "call", "differentiable"),
    [
        (lambda x: torch.view_as_real(torch.fft.fft(x).conj() * (1 + 2j)), "aten._fft_r2c", True),
        (cube, "features.cube", True),
        (doubled_in_place, "features.double_", False),
        (StraightThrough.apply, None, True),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]), "cond", True),
        (halved_until_small, "while_loop", False),
        (attended, "flex_attention", False),
    ],
    ids=["complex", "custom", "custom_write", "function", "cond", "while_loop", "flex_attention"],
)
def test_an_op_passes_through_between_kernels(middle, call, differentiable):
    def fn(x):
        return middle(x * 2) + 1

    compiled, x = Compilation(fn), normal(16, 16)
    for signed in x.clone(), -x:
        assert_same_step(compiled, fn, signed.requires_grad_(differentiable))
    assert call in compiled.calls if call else not compiled.calls
    assert len(nodes(compiled.graphs[0], LaunchKernel)) >= (2 if call else 1)


def test_sparse_inputs_and_gradients():
    def dense(x):  # Dynamo compiles no frame that holds a sparse tensor
        return x.sin() * 2

    def fn(matrix, x):
        return torch.sparse.mm(matrix, dense(x))

    compiled, graphs = with_breaks(fn)
    matrix, x = normal(6, 5).relu().to_sparse(), normal(5, 4)
    torch.testing.assert_close(compiled(matrix, x), fn(matrix, x))
    assert any(nodes(graph, LaunchKernel) for graph in graphs)

    def lookup(table, rows):
        return F.embedding(rows, table, sparse=True).sin().sum()

    table, rows = trained(7, 4), torch.tensor([1, 5, 1], device=DEVICE)
    compiled = Compilation(lookup)
    got, want = (torch.autograd.grad(f(table, rows), table)[0] for f in (compiled, lookup))
    assert got.is_sparse and compiled.launches >= 2
    torch.testing.assert_close(got.to_dense(), want.to_dense())


def test_a_call_may_give_another_type_than_was_traced():
    """As the functional forms of batch norm do on a GPU, for running statistics in 16 bits."""
    library = torch.library.Library("fusile_tests_types", "FRAGMENT")
    library.define("narrow(Tensor x) -> Tensor")
    library.impl("narrow", lambda x: x.bfloat16(), "CompositeExplicitAutograd")
    library.impl("narrow", torch.empty_like, "Meta")
    for x in normal(40), normal():
        got = Compilation(lambda x: torch.ops.fusile_tests_types.narrow(x).float() * 2)(x)
        assert torch.equal(got, x.bfloat16().float() * 2)


def test_a_jagged_tensor():
    def fn(x):
        return x.sin() * 2 + 1

    compiled, offsets = Compilation(fn), torch.tensor([0, 2, 6], device=DEVICE)

    def through(f):
        return lambda values: f(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    check_against_eager(through(compiled), through(fn), normal(6, 8).requires_grad_())
    assert compiled.launches == 2


def test_windows_at_an_offset_that_varies():
    def fn(x):
        return (x * 2).as_strided((2, 2), (2, 1), x.shape[0] // 2) + 1

    compiled = Compilation(fn, dynamic=True)
    for n in 10, 13:
        check_against_eager(compiled, fn, normal(n))
