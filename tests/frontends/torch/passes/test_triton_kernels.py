"""A user's Triton kernel writes to a tensor itself, and not to a clone, where nothing needs the old value."""

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_functional
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.compiled_graphs import GraphCompiler
from fusile.frontends.torch.passes.reinplace import write_in_place
from fusile.options import Options
from tests.support import ON_GPU, Compilation, normal


class AddInto:
    """Stands in for a Triton kernel that does `out += x`, since PyTorch's CPU builds have no Triton."""

    arg_names = ("x", "out")

    def __getitem__(self, grid):
        return lambda x, out: out.add_(x)


def added_into(x, out):
    return triton_kernel_wrapper_functional(
        kernel_idx=kernel_side_table.add_kernel(AddInto()),
        constant_args_idx=kernel_side_table.add_constant_args({}),
        grid=[(1, 1, 1)],
        tma_descriptor_metadata={},
        kwargs={"x": x, "out": out},
        tensors_to_clone=["out"],
    )["out"]


def twice(x):
    return (added_into(x, added_into(x.sin(), torch.zeros_like(x))) * 2,)


def old_value_read_before(x):
    out = x * 2
    old = out + 1
    return (added_into(x, out) * old,)


def old_value_read_after(x):
    out = x * 2
    return (added_into(x, out) * out[0],)


def old_value_returned(x):
    out = x * 2
    return added_into(x, out), out


def passed_twice(x):
    out = x * 2
    return (added_into(out.t(), out),)


def into_a_clone(x):
    return added_into(x.sin(), x.clone()), x + 1


def into_an_input(x):
    return (added_into(x.sin(), x),)


@pytest.mark.parametrize(
    ("fn", "clones"),
    [
        (twice, 0),
        (into_a_clone, 0),
        (old_value_read_before, 0),
        (old_value_read_after, 1),
        (old_value_returned, 1),
        (passed_twice, 1),
        (into_an_input, 1),
    ],
)
def test_only_a_live_tensor_is_cloned(fn, clones):
    x, options = normal(4, 4), Options.parse()
    gm, given = make_fx(fn, tracing_mode="fake")(x), x.clone()
    write_in_place(gm.graph, options)
    assert sum(node.target is triton_kernel_wrapper_functional for node in gm.graph.nodes) == clones
    torch.testing.assert_close(GraphCompiler(options)("inference", gm)([given]), list(fn(x)))
    assert torch.equal(given, x)


if ON_GPU:
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def square(x, out, count: tl.constexpr):
        at = tl.arange(0, count)
        tl.store(out + at, tl.load(x + at) * tl.load(x + at))


@pytest.mark.skipif(not ON_GPU, reason="Triton needs a GPU")
def test_a_real_kernel():
    def fn(x):
        out = torch.empty_like(x)
        square[(1,)](x + 1, out, 128)
        return out * 2

    compiled, x = Compilation(fn), normal(128)
    torch.testing.assert_close(compiled(x), (x + 1) ** 2 * 2)
    assert "triton_kernel_wrapper_mutation" in compiled.calls
