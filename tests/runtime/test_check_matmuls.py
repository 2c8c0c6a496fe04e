"""The option `check` passes generated matmuls that are right, and catches those that are wrong."""

import pytest
import torch
from schedulers.matmul.harness import NATIVE, Generated, choosing, ends, needs_hopper
from support import normal

from fusile.errors import MismatchError
from fusile.runtime.runner import SegmentRunner

# A result that cannot be checked only warns.
pytestmark = pytest.mark.filterwarnings("error:Fusile could not check")


def half(*shape):
    return normal(*shape).bfloat16()


def fp8(*shape):
    return normal(*shape).to(torch.float8_e4m3fn)


def with_specials(*shape):
    x = half(*shape)
    x[0, 0], x[1, 1], x[2, 2] = torch.inf, torch.nan, 3e38
    return x


def swiglu(x, w):
    gate, up = (x @ w).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def scaled(a, b, rows, columns):
    return torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.bfloat16)


CASES = [
    pytest.param(swiglu, lambda: (half(40, 72), half(72, 128)), id="siblings"),
    pytest.param(lambda a, b: (a @ b).float().logsumexp(-1), lambda: (half(40, 72), half(72, 300)), id="partials"),
    pytest.param(torch.mm, lambda: (with_specials(40, 72), half(72, 24)), id="specials"),
    pytest.param(
        torch._grouped_mm, lambda: (half(80, 72), half(2, 72, 24), ends(8, 72)), id="grouped", marks=needs_hopper
    ),
    pytest.param(
        scaled, lambda: (fp8(48, 144), fp8(32, 144), normal(48, 1), normal(1, 32)), id="fp8", marks=needs_hopper
    ),
]


@pytest.mark.parametrize(("fn", "arguments"), CASES)
def test_a_right_kernel_passes_and_one_that_misses_some_terms_is_caught(fn, arguments, monkeypatch):
    compiled, inputs = Generated(fn, NATIVE, check=True), arguments()
    compiled(*inputs)
    assert compiled.matmul_runners and not compiled.library_matmuls

    launch, damaged = SegmentRunner.__call__, inputs[0].clone()
    damaged.view(torch.uint8)[:, -16:] = 0

    def without_the_last_terms(runner, sizes, *tensors):
        launch(runner, sizes, *(damaged if t.data_ptr() == inputs[0].data_ptr() else t for t in tensors))

    monkeypatch.setattr(SegmentRunner, "__call__", without_the_last_terms)
    with pytest.raises(MismatchError, match="MatmulPlan"):
        compiled(*inputs)


def test_a_long_sum_that_is_split_passes():
    with choosing(lambda plans: next(plan for plan in plans if plan.splits > 1)):
        compiled = Generated(torch.mm, NATIVE, check=True)
        compiled(half(24, 4096).abs(), half(4096, 24).abs())
    assert compiled.plans[0].splits > 1
