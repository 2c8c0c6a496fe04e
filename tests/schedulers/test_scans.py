"""Scans along rows and columns, by teams of every size, and in chunks."""

import pytest
import torch
from support import DEVICE, Compilation, check_against_eager, checkerboard, compile_traced, normal

from fusile.ir.device import TINY
from fusile.ir.ops import Scan, leaves
from fusile.schedulers.scan import ScanPlan


def check(fn, *args, **options):
    compiled = compile_traced(fn, *args, **options)
    assert "call" not in str(compiled.program)
    torch.testing.assert_close(compiled.run(list(args)), list(leaves(fn(*args))), equal_nan=True)
    return compiled


def whole(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(DEVICE, dtype)


@pytest.mark.parametrize("device", [TINY, None], ids=["tiny", "real"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3,), 0),
        ((9000,), 0),
        ((70, 5), 1),
        ((9, 1001), 1),
        ((5, 4099), 1),
        ((300, 64), 1),
        ((700, 24), 0),
        ((5, 33, 7), 1),
        ((2, 900), 0),
    ],
    ids=str,
)
def test_sums_are_exact(shape, dim, device):
    compiled = check(lambda x: (x * 2).cumsum(dim) + x, whole(*shape), device=device)
    (runner,) = compiled.runners.values()
    assert all(isinstance(variant.plan, ScanPlan) for variant in runner.chosen)


@pytest.mark.parametrize(
    ("shape", "dim"), [((8 * 4096,), 0), ((2, 40_001), 1), ((2048, 6), 0), ((2100, 3), 0)], ids=str
)
def test_a_long_scan_goes_in_chunks(shape, dim):
    compiled = check(lambda x: (x.cumsum(dim), (x.sign() + (x == 0)).cumprod(dim)), whole(*shape))
    assert len(compiled.runners) > 1


@checkerboard(one_in=4, layout=[((2100, 3), 0), ((2, 33_001), 1)], reverse=[False, True])
def test_long_scans_of_tuples_go_in_chunks(layout, reverse):
    shape, dim = layout

    def fn(x):
        results = (*x.flip(dim).cummax(dim), x.flip(dim).logcumsumexp(dim))
        return [t.flip(dim) if reverse else t for t in results]

    x = (normal(*shape, dtype=torch.float64) * 3).round()
    x[0, 1] = torch.nan
    assert len(check(fn, x).runners) > 2


@checkerboard(one_in=3, layout=[((9, 1001), 1), ((700, 24), 0), ((3, 5, 40), 1)], device=[None, TINY])
def test_a_scan_between_flips_is_one_kernel_that_runs_backward(layout, device):
    shape, dim = layout
    compiled = check(lambda x: (x * 2).flip(dim).cumsum(dim).flip(dim) + x, whole(*shape), device=device)
    (segment,) = compiled.runners
    assert [op.reverse for op in segment.fusion.ops if isinstance(op, Scan)] == [True]


def test_the_operand_of_a_scan_is_not_saved_for_the_gradient():
    compiled, x = Compilation(lambda x: x.exp().cumsum(1)), normal(4, 50).requires_grad_()
    check_against_eager(compiled, lambda x: x.exp().cumsum(1), x)
    assert (compiled.launches, len(compiled.allocated)) == (2, 2)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_running_extremes_take_the_last_of_equals_and_keep_nan(dtype, dim):
    x = whole(70, 300, dtype=dtype)
    if dtype.is_floating_point:
        x[5, 200], x[5, 250], x[40, 200], x[:2, :3] = torch.nan, torch.nan, torch.nan, -torch.inf
    check(lambda x: (*x.cummax(dim), *x.cummin(dim)), x)


def test_log_sum_exp_survives_infinities():
    x = normal(4, 300) * 30
    x[0, :100], x[1, 7] = -torch.inf, torch.inf
    check(lambda x: x.logcumsumexp(1), x)


def test_scans_through_views():
    def fn(x, y):
        return x.t().reshape(-1).cumsum(0), y.expand(9, 40).cumsum(0).flip(0).cumsum(0), x.t().cumsum(1).cumsum(1)

    check(fn, whole(12, 50), whole(40))


def test_dynamic_sizes_and_gradients():
    def fn(x):
        return x.cumsum(1).tanh(), x.softmax(0).cumsum(0)

    compiled = Compilation(fn, dynamic=True)
    for shape in (6, 40), (3, 1111), (130, 9):
        check_against_eager(compiled, fn, normal(*shape, dtype=torch.bfloat16).requires_grad_())
    assert not compiled.calls


@pytest.mark.parametrize("dim", [0, 1])
def test_the_gradient_of_a_cumprod_is_eagers_around_zeros_and_nans(dim):
    nan = float("nan")
    rows = [[2, 0, nan, 3], [nan, 0, 2, 3], [2, nan, 3, 4], [2, 0, 3, 0], [0, 2, 3, 4], [2, 3, 4, 5]]
    x = torch.tensor(rows, device=DEVICE).requires_grad_()
    check_against_eager(Compilation(lambda x: x.cumprod(dim)), lambda x: x.cumprod(dim), x)


def test_the_gradient_of_a_cumprod_needs_no_more_kernels_for_a_longer_row():
    def segments(length):
        compiled = Compilation(lambda x: x.cumprod(1))
        check_against_eager(compiled, lambda x: x.cumprod(1), whole(4, length).sign().requires_grad_())
        torch.compiler.reset()
        return len(compiled.runners)

    assert segments(200) == segments(8)
