"""The backend, from `torch.compile` to compiled kernels."""

import gc
import weakref

import pytest
import torch
from support import DEVICE, Compilation, normal

from fusile.frontends.torch.backend import make_backend
from fusile.options import Options


def test_found_by_name():
    x = torch.randn(4, 8, device=DEVICE)
    torch.testing.assert_close(torch.compile(lambda x: x * 2 + 1, backend="fusile")(x), x * 2 + 1)


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match="unknown Fusile option 'fast'"):
        torch.compile(lambda x: x + 1, backend="fusile", options={"fast": True})(torch.ones(3))


def test_compiling_keeps_no_input_alive_and_collections_as_they_were():
    compiled, x = torch.compile(torch.sin, backend="fusile"), torch.randn(8, device=DEVICE, requires_grad=True)
    compiled(x).sum().backward()
    assert gc.isenabled()
    x = weakref.ref(x)
    gc.collect()
    assert x() is None


@pytest.mark.parametrize("tracked", [False, True])
def test_a_result_that_needs_no_gradient_has_none(tracked):
    def fn(x):
        with torch.no_grad():
            return x @ x, x[0], x + 1

    x = torch.randn(4, 4, device=DEVICE, requires_grad=tracked)
    got, want = torch.compile(fn, backend="fusile")(x), fn(x)
    assert [(t.requires_grad, t._base is x) for t in got] == [(t.requires_grad, t._base is x) for t in want]
    assert not torch.compile(lambda x: x.detach() @ x.detach(), backend="fusile")(x).requires_grad


def test_an_observer_sees_each_graph_at_once():
    kinds = []
    backend = make_backend(Options.parse(), lambda kind, compiled: kinds.append(kind))
    square, x = torch.compile(lambda x: x * x, backend=backend), torch.randn(8, device=DEVICE)
    square(x)
    y = square(x.requires_grad_())
    assert kinds == ["inference", "forward", "backward"]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


def test_the_autograd_cache_is_not_used_even_if_forced():
    kinds = []
    backend = make_backend(Options.parse(), lambda kind, compiled: kinds.append(kind))
    with torch._functorch.config.patch(force_autograd_cache=True):
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(8, device=DEVICE))
    assert kinds == ["inference", "inference"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [x @ x[0].t()],
        lambda x: [torch.nn.functional.group_norm(x, 2)],
        lambda x: [(y := x * 2)[0], y.view(-1), x[1]],
    ],
)
def test_a_result_can_be_written_in_place(fn):
    def step(run):
        results = run(x)
        results[0].mul_(3)
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), x)

    x = torch.randn(2, 4, 8, dtype=torch.float64, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(step(torch.compile(fn, backend="fusile")), step(fn))


def test_a_transposed_results_gradient_is_not_copied():
    graphs = {}
    compiled = torch.compile(lambda x: x.t() * 2, backend=make_backend(Options.parse(), graphs.__setitem__))
    x = torch.ones(3, 5, device=DEVICE, requires_grad=True)
    y = compiled(x)
    y.backward(torch.ones_like(y))
    (gradient,) = graphs["backward"].program.inputs
    assert tuple(stride.value for stride in gradient.strides) == y.stride() == (1, 5)


def test_an_expanded_result_takes_any_gradient():
    x, upstream = torch.ones(3, device=DEVICE, requires_grad=True), torch.arange(6.0, device=DEVICE).view(2, 3)
    torch.compile(lambda x: (x * 2).expand(2, 3), backend="fusile")(x).backward(upstream)
    assert x.grad.tolist() == [6, 10, 14]


def test_a_result_is_no_view_where_eager_gives_none():
    with torch.no_grad():
        y = torch.compile(torch.matmul, backend="fusile")(
            torch.ones(2, 3, 4, device=DEVICE), torch.ones(4, 5, device=DEVICE)
        )
    y += torch.ones(5, device=DEVICE, requires_grad=True)
    assert y.requires_grad and (y == 5).all()


@pytest.mark.parametrize("gradient", [lambda y: torch.autograd.grad(y.sgn().sum(), y)[0], torch._neg_view])
def test_a_gradient_whose_values_are_not_those_in_memory(gradient):
    def fn(x):
        return x * x

    x = normal(9).requires_grad_()
    upstream = gradient(normal(9).requires_grad_())
    assert upstream._is_zerotensor() or upstream.is_neg()
    compiled = Compilation(fn)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, upstream)[0].clone() + 0 for f in (compiled, fn)))
