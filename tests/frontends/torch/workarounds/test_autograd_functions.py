"""An `autograd.Function` gets its gradient even if its result has several names in its forward pass."""

import pytest
import torch

from tests.support import Compilation, check_against_eager, normal


def copied(x):
    out = torch.empty_like(x)
    out.copy_(x * x)
    return out


@pytest.mark.parametrize(
    "square",
    [
        lambda x: (x * x).contiguous(),
        pytest.param(copied, marks=pytest.mark.slow),
        pytest.param(lambda x: x.clone().mul_(x).add_(1), marks=pytest.mark.slow),
        pytest.param(lambda x: (x * x).to(x.dtype), marks=pytest.mark.slow),
    ],
)
def test_a_result_that_is_also_an_intermediate_value(square):
    class SquareAndSine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mark_non_differentiable(signs := x.sign())
            return square(x), x.clone().sin_(), signs

        @staticmethod
        def backward(ctx, first, second, _):
            (x,) = ctx.saved_tensors
            return first * 2 * x + second * x.cos()

    def fn(x):
        a, b, signs = SquareAndSine.apply(x + 1)
        return sum(SquareAndSine.apply(a / 8)[:2]) * b * signs

    compiled = Compilation(fn)
    check_against_eager(compiled, fn, normal(4, 8).requires_grad_())
    assert not compiled.calls
