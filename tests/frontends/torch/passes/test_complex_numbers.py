"""Elementwise work on complex numbers runs in generated kernels, on their real and imaginary parts."""

import itertools
import math

import pytest
import torch

from tests.support import DEVICE, Compilation, check_against_eager, many, normal

slow = pytest.mark.slow


def complex_normal(*shape, dtype=torch.float32):
    return torch.complex(normal(*shape, dtype=dtype), normal(*shape, dtype=dtype))


def rope(x, turn):
    pairs = torch.view_as_complex(x.to(turn.real.dtype).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turn[:, None]).flatten(-2).type_as(x)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_rope_from_angles_makes_no_call(dynamic):
    def fn(x, angles):
        return rope(x, torch.polar(torch.ones_like(angles), angles))

    compiled = Compilation(fn, dynamic=dynamic)
    x, angles = normal(2, 6, 3, 16, dtype=torch.bfloat16), normal(6, 8)
    check_against_eager(compiled, fn, x.requires_grad_(), angles.requires_grad_())
    assert not compiled.calls


def assert_like_eager(fn, *args):
    compiled = Compilation(fn)
    results = [many(f(*args)) for f in (compiled, fn)]
    torch.testing.assert_close(*results, equal_nan=True, check_stride=True)
    if leaves := [x for x in args if x.requires_grad]:
        seeds = [torch.randn_like(y) for y in results[1]]
        torch.testing.assert_close(*(torch.autograd.grad(ys, leaves, seeds) for ys in results))
    return compiled


def test_rope_from_a_complex_table_is_one_kernel():
    def fn(x, table):
        return rope(x, table[2:8])

    x, table = normal(2, 6, 3, 16), complex_normal(10, 8)
    assert assert_like_eager(fn, x, table).launches == 1
    assert assert_like_eager(fn, x.requires_grad_(), table).calls == {"aten.view_as_real"}


@pytest.mark.parametrize(
    "fn",
    [
        lambda z, w, x: ((z * w.conj() + 2j).abs(), (x - z).angle(), (-z * (1 - 3j)).sum(0).imag),
        pytest.param(lambda z, w, x: torch.view_as_real(z.t() * w.t()), marks=slow),
        pytest.param(lambda z, w, x: torch.view_as_real(z.sub(w[1], alpha=2 + 1j) * x.double()), marks=slow),
        pytest.param(lambda z, w, x: (torch.complex(x, x * 2) * z[x.argmax(1) % 4]).real, marks=slow),
        pytest.param(lambda z, w, x: (z.t().reshape(3, 8) * w[0, 0]).sum().abs(), marks=slow),
        pytest.param(lambda z, w, x: ((x.long() + w).abs(), (x.to(torch.complex128) * 1j + z).imag), marks=slow),
    ],
)
def test_arithmetic_with_real_results_is_generated(fn):
    compiled = assert_like_eager(fn, complex_normal(4, 6), complex_normal(4, 6), normal(4, 6))
    assert compiled.calls <= {"aten.view_as_real"}


@slow
def test_complex_inputs_get_their_gradients():
    def fn(z, w, x):
        return torch.view_as_real(z * w + x), (z - w).abs()

    assert_like_eager(fn, *(t.requires_grad_() for t in (complex_normal(4, 6), complex_normal(6), normal(4, 1))))


@slow
def test_a_lazily_conjugated_operand():
    def fn(z, w):
        conjugate = w.conj()
        return (z * conjugate).imag, conjugate

    assert_like_eager(fn, complex_normal(5), complex_normal(5))
    assert_like_eager(lambda z, w: (z * w).imag, complex_normal(5), complex_normal(5).conj())


def test_a_complex_result_is_left_to_aten():
    def fn(z):
        product = z * z
        return product, product.abs() + 1

    compiled = assert_like_eager(fn, complex_normal(5))
    assert compiled.calls == {"aten.mul", "aten.view_as_real"} and compiled.launches == 1


@slow
def test_real_views_of_one_result_share_its_memory():
    def fn(z):
        product = z * z
        return torch.view_as_real(product), product.imag

    pairs, imaginary = Compilation(fn)(complex_normal(5))
    pairs.zero_()
    assert not imaginary.any()


@slow
def test_infinities_and_nan_follow_eager():
    values = torch.tensor(list(itertools.product([0.0, -2.0, math.inf, math.nan], repeat=4)), device=DEVICE)
    z, w = torch.view_as_complex(values.view(-1, 2, 2)).clone().unbind(1)

    def fn(z, w):
        return *(torch.view_as_real(y) for y in (z * w, z + w, z - w, z * w.real)), z.abs(), z.angle()

    assert_like_eager(fn, z.clone(), w.clone())


def test_a_number_that_is_too_large_for_the_type_becomes_infinite():
    assert assert_like_eager(lambda z: (z * 1e300).abs(), complex_normal(4)).calls == {"aten.view_as_real"}
