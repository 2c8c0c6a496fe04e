"""The tangent of a permuted result with dynamic sizes is not copied if it comes in the result's strides."""

import pytest
import torch
from support import Compilation, integers
from torch.profiler import ProfilerActivity, profile


def turned(x, scale):
    return x.transpose(1, 2) * scale


def heads_of_a_matmul(x, weight):
    """Its backward graph has a view of the tangent, which suits only the traced strides."""
    return (x.flatten(2) @ weight).view(x.shape).transpose(1, 2)


def tangents(y):
    like = torch.empty_like(y).copy_(integers(*y.shape))
    return like, like.contiguous(), like[:, :1].expand_as(y), integers(*y.shape, 2)[..., 1]


def test_a_tangent_in_the_strides_of_its_result_is_not_copied():
    compiled = Compilation(turned, dynamic=True)
    x, scale = integers(2, 5, 3, 8).requires_grad_(), integers(5, 8)
    y = compiled(x, scale)
    tangent = tangents(y)[0]
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        (gradient,) = torch.autograd.grad(y, x, tangent)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in recorded.events()}
    assert gradient.is_contiguous()
    assert torch.equal(gradient, (tangent * scale).transpose(1, 2))


@pytest.mark.parametrize("compiles_autograd", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tangents_in_any_strides_give_eagers_gradient(compiles_autograd):
    compiled = Compilation(heads_of_a_matmul, dynamic=True)
    for shape in (2, 5, 3, 4), (3, 7, 2, 6):
        x, weight = integers(*shape).requires_grad_(), integers(12, 12)
        for tangent in tangents(heads_of_a_matmul(x, weight)):
            (expected,) = torch.autograd.grad(heads_of_a_matmul(x, weight), x, tangent)
            y, x.grad = compiled(x, weight), None
            if compiles_autograd:
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                    y.backward(tangent)
            else:
                y.backward(tangent)
            assert torch.equal(x.grad, expected)
