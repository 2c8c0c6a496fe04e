"""Gradients where AOTAutograd alone would give wrong ones: recomputation, autocast and second derivatives."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, check_against_eager, normal
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

import fusile


def checkpointed(fn):
    return lambda *args: checkpoint(fn, *args, use_reentrant=False)


def test_nested_regions_are_fused_with_their_surroundings():
    inner = torch.compiler.nested_compile_region(lambda x, w: checkpointed(torch.mul)(x, w))
    outer = torch.compiler.nested_compile_region(lambda x, w: inner(x + 1, w) * 3)

    def fn(x, w):
        return outer(outer(x, w), w) - x

    compiled = Compilation(fn)
    check_against_eager(compiled, fn, normal(4, 8).requires_grad_(), normal(4, 8).requires_grad_())
    assert not compiled.calls and compiled.launches == 2


def test_attention_without_dropout_is_recomputed_in_a_checkpoint():
    fn = checkpointed(lambda q, k: F.scaled_dot_product_attention(q * 2, k, k, is_causal=True).tanh())
    inputs = normal(1, 2, 16, 16).requires_grad_(), normal(1, 2, 16, 16).requires_grad_()
    compiled = Compilation(fn)
    y = compiled(*inputs)
    assert {t.data_ptr() for t in y.grad_fn.saved_tensors} == {x.data_ptr() for x in inputs}
    expected = torch.autograd.grad(fn(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected, rtol=1e-4, atol=1e-4)
    assert compiled.launches and all("attention" in name for name in compiled.calls)


@torch.library.custom_op("fusile_tests::untagged_noise", mutates_args=())
def untagged_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged_noise.register_fake(torch.empty_like)


def attention_with_dropout(x):
    keys = torch.zeros_like(x)
    return F.scaled_dot_product_attention(keys, keys, x, dropout_p=0.5)


# Each is linear in x, so that the gradient of its sum, times x, adds up to that sum if both passes drew alike.
RANDOM = {
    "generated": lambda x: F.dropout(x * 2, 0.5) * torch.rand_like(x),
    "library": lambda x: x * torch.poisson(torch.full_like(x, 4.0)),
    "attention": attention_with_dropout,
    "branch": lambda x: x * torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x.detach(),)),
    "custom": lambda x: x * untagged_noise(x.detach()),
}


@pytest.mark.parametrize(
    ("kind", "budget", "wrap"),
    [
        *((kind, 0.0, None) for kind in RANDOM),
        ("generated", 0.01, None),
        ("library", 0.01, None),
        ("generated", 0.0, checkpointed),
        ("library", 1.0, checkpointed),
        ("attention", 1.0, checkpointed),
        ("custom", 1.0, checkpointed),
    ],
)
def test_both_passes_see_the_same_random_numbers(kind, budget, wrap):
    compiled = Compilation(wrap(RANDOM[kind]) if wrap else RANDOM[kind])
    x = (normal(1, 2, 16, 16).abs() + 1).requires_grad_()
    with config.patch(activation_memory_budget=budget):
        y = compiled(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close((gradient * x).sum(2), y.sum(2), rtol=1e-4, atol=1e-4)
    assert compiled.launches


@torch.library.custom_op("fusile_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_saves_only_the_custom_ops_that_draw(dynamic):
    fn = checkpointed(lambda x, w: w * doubled(untagged_noise(doubled(x))))
    x, w = normal(4, 8), torch.nn.Parameter(normal(4, 8))
    y = Compilation(fn, dynamic=dynamic)(x, w)
    (noise,) = y.grad_fn.saved_tensors
    assert torch.equal(y, w * (noise * 2))
    assert torch.equal(torch.autograd.grad(y.sum(), w)[0], noise * 2)


def writing_its_gradient(write):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            write(grad)
            return grad * 1

    return Function


AddsToOneElement = writing_its_gradient(lambda grad: grad[0].add_(1))
Doubles = writing_its_gradient(lambda grad: grad.mul_(2))


def test_a_write_to_a_gradient_from_outside_the_graph_runs_in_eager():
    x = normal(3).requires_grad_()
    with pytest.warns(UserWarning, match="writes to its incoming gradient"):
        y = torch.compile(lambda x: AddsToOneElement.apply(x), backend="fusile")(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2, 2]  # the three share one address


def test_a_write_to_an_expanded_gradient_raises_eagers_error():
    with pytest.warns(UserWarning, match="writes to its incoming gradient"):
        y = torch.compile(lambda x: Doubles.apply(x).sum() * 3, backend="fusile")(normal(3).requires_grad_())
    with pytest.raises(RuntimeError, match="refers to a single memory location"):
        y.backward()


def test_a_write_to_a_gradient_that_the_graph_computes_is_compiled():
    def fn(x):
        return Doubles.apply(x).sin().sum(0)

    check_against_eager(compiled := Compilation(fn), fn, normal(4, 8).requires_grad_())
    assert compiled.launches


def test_a_value_that_must_be_saved_is_saved_under_any_budget():
    x, w = normal(4, 8).requires_grad_(), normal(8, 6)
    with config.patch(activation_memory_budget=0.0):
        y = Compilation(lambda x: (x @ w).amax(0))(x)
    assert any(t.shape == (4, 6) and torch.allclose(t, x @ w) for t in y.grad_fn.saved_tensors)


def island(x, w):
    with torch.autocast(DEVICE.type, enabled=False):
        return (x @ w) * 1e6


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient.float() @ w.T, x.T @ gradient.float()


class AutocastProduct(torch.autograd.Function):
    forward = staticmethod(torch.amp.custom_fwd(Product.forward, device_type=DEVICE.type))
    backward = staticmethod(torch.amp.custom_bwd(Product.backward, device_type=DEVICE.type))


@pytest.mark.parametrize(
    "fn",
    [island, lambda x, w: Product.apply(x, w) * 2, lambda x, w: AutocastProduct.apply(x, w) * 2],
    ids=["island", "custom function", "custom_bwd"],
)
def test_the_backward_pass_does_not_inherit_the_autocast_of_the_call(fn):
    inputs, compiled = (normal(4, 8).requires_grad_(), normal(8, 8).requires_grad_()), Compilation(fn)
    with torch.autocast(DEVICE.type, torch.float16):
        results = compiled(*inputs), fn(*inputs)
    got, expected = (torch.autograd.grad(y.sum(), inputs) for y in results)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert compiled.launches


class MixedProduct(Product):
    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.mT, x.mT @ gradient


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_backward_formula_that_needs_autocast_gets_it(batch):
    def fn(x, w):
        return MixedProduct.apply(x, w) * 2

    inputs, compiled = (normal(*batch, 4, 8).requires_grad_(), normal(*batch, 8, 8).requires_grad_()), Compilation(fn)
    with torch.autocast(DEVICE.type, torch.float16):
        got, expected = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, fn))
    torch.testing.assert_close(got, expected)
    assert compiled.launches


def test_a_backward_pass_that_is_called_inside_autocast_keeps_its_types():
    inputs = normal(4, 8).requires_grad_(), normal(8, 8).requires_grad_()
    y = Compilation(island)(*inputs)
    with torch.autocast(DEVICE.type, torch.float16):
        got = torch.autograd.grad(y.sum(), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(island(*inputs).sum(), inputs), rtol=1e-4, atol=1e-5)


def cube(x):
    return (x**3).sum()


def penalty_on_a_leaf(fn, x):
    (gradient,) = torch.autograd.grad(fn(x), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() + x.sum(), x)


def penalty_on_an_earlier_result(fn, x):
    hidden = x * 2
    (gradient,) = torch.autograd.grad(fn(hidden + 1), hidden, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() + hidden.sum(), hidden)


def penalty_by_backward(fn, x):
    (gradient,) = torch.autograd.grad(fn(x), x, create_graph=True)
    (gradient.square().sum() + x.sum()).backward()


@pytest.mark.parametrize(
    "differentiate",
    [
        torch.autograd.functional.hessian,
        lambda fn, x: torch.autograd.functional.jvp(fn, x, x),
        penalty_on_a_leaf,
        penalty_on_an_earlier_result,
        penalty_by_backward,
    ],
)
@pytest.mark.parametrize("fn", [cube, lambda x: x.exp().sum()], ids=["cube", "exp"])
def test_a_second_derivative_is_refused(fn, differentiate):
    with pytest.raises(fusile.FusileError, match="does not support double backward"):
        differentiate(Compilation(fn), normal(4).requires_grad_())


def test_create_graph_still_gives_first_derivatives():
    x, scale = normal(4).requires_grad_(), normal(4).requires_grad_()
    y = Compilation(lambda x, unused: cube(x) + unused.sum())(x * 2, normal(4))
    (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    torch.testing.assert_close(gradient, 24 * x**2)
    torch.testing.assert_close(torch.autograd.grad((gradient * scale).sum(), scale)[0], 24 * x**2)


def test_an_input_that_is_not_saved_is_not_kept_alive():
    hidden = normal(4).requires_grad_() * 2
    y, storage = Compilation(lambda x: x + 1)(hidden), weakref.ref(hidden.untyped_storage())
    del hidden
    assert y.requires_grad and storage() is None
