"""`associative_scan` as a generated scan with the user's combiner, and its gradient."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from associative_scans import matrix_product, recurrence, scan, segmented_sum, step_by_step
from schedulers.planted import lose_the_last_element
from support import Compilation, check_against_eager, checkerboard, integers, normal
from torch.utils.checkpoint import checkpoint

from fusile.errors import MismatchError
from fusile.frontends.torch.associative_scan import write_scan
from fusile.frontends.torch.backend import make_backend
from fusile.options import Options


def odd_numbers(*shape):
    """Products of these wrap around and never reach zero, so each result depends on the order of all before it."""
    return integers(*shape, dtype=torch.int32) * 2 + 1


@checkerboard(
    one_in=3,
    layout=[((5, 1001), 1), ((3, 4100), 1), ((70, 6), 1), ((300, 24), 0), ((3, 33, 7), 1), ((9, 1), 1)],
    reverse=[False, True],
)
def test_the_order_of_operands_is_kept_at_every_level(layout, reverse):
    shape, dim = layout
    xs = odd_numbers(*shape), integers(*shape, dtype=torch.int32)
    compiled = Compilation(lambda a, b: scan(recurrence, (a, b), dim, reverse)[1] + b)
    assert torch.equal(compiled(*xs), step_by_step(recurrence, xs, dim, reverse)[1] + xs[1])
    assert (compiled.calls, compiled.launches) == (set(), 1)


@checkerboard(one_in=3, layout=[((33_000,), 0), ((2100, 3), 0), ((2048, 4), 0)], reverse=[True, False])
def test_a_long_scan_goes_in_chunks(layout, reverse):
    shape, dim = layout
    xs = odd_numbers(*shape), integers(*shape, dtype=torch.int32)
    compiled = Compilation(lambda a, b: scan(recurrence, (a, b), dim, reverse))
    torch.testing.assert_close(compiled(*xs), step_by_step(recurrence, xs, dim, reverse))
    assert not compiled.calls and compiled.launches > 1


def test_a_state_of_several_types_with_nan_and_negative_zero():
    starts, x = integers(6, 300) > 3, integers(6, 300)
    x[0, :9], x[1, 40], x[2, 7] = -0.0, math.nan, math.inf
    compiled = Compilation(lambda starts, x: scan(segmented_sum, (starts, x), 1)[1])
    got, wanted = compiled(starts, x), step_by_step(segmented_sum, (starts, x), 1)[1]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert got[0, :9].signbit().all() and not compiled.calls


def gated(scanner, a, b):
    return scanner(recurrence, (a.sigmoid(), b), 1)[1]


def gated_backward(scanner, a, b):
    return scanner(recurrence, (a.sigmoid(), b), 2, True)


def matrices(scanner, a, b):
    return scanner(matrix_product, (a.cos(), a.sin(), b.tanh() / 2, b.cos()), 1)[2]


def restarted(scanner, a, b):
    return scanner(segmented_sum, (a > 1, a * b), 2)[1]


def captured(scanner, a, b):
    weight = b[:, 0].tanh() / 8
    return scanner(lambda p, q: (p[0] + q[0] + weight * p[0] * q[0],), (a / 4,), 1)[0]


def checkpointed(scanner, a, b):
    return checkpoint(functools.partial(gated, scanner), a, b, use_reentrant=False).sin()


def broadcast(scanner, a, b):
    return scanner(recurrence, (a[..., :1].sigmoid(), b), 1)[1]


@checkerboard(
    fn=[gated, gated_backward, matrices, checkpointed, restarted, broadcast], dtype=[torch.float32, torch.bfloat16]
)
def test_gradients(fn, dtype):
    compiled = Compilation(functools.partial(fn, scan))
    args = [normal(2, 21, 12, dtype=dtype).requires_grad_() for _ in range(2)]
    check_against_eager(compiled, functools.partial(fn, step_by_step), *args)
    assert not compiled.calls


@checkerboard(one_in=3, dim=[1, 2], reverse=[True, False])
def test_a_recurrence_trains_in_two_kernels_and_linear_memory(dim, reverse):
    compiled = Compilation(lambda a, b: scan(recurrence, (a.sigmoid(), b), dim, reverse)[1])
    a, b = (normal(2, 64, 8).requires_grad_() for _ in range(2))
    result = compiled(a, b)
    gradients = torch.autograd.grad(result, (a, b), torch.ones_like(result))
    assert compiled.launches == 2 and all(gradient.is_contiguous() for gradient in gradients)
    assert sum(math.prod(n.value for n in t.shape) for t in compiled.allocated) == 3 * a.numel()


@checkerboard(one_in=3, fn=[gated, gated_backward, captured])
def test_dynamic_sizes(fn):
    """Dynamo refuses a gradient here, since the sizes and the captured tensor become operands of the scan."""
    compiled = Compilation(functools.partial(fn, scan), dynamic=True)
    for shape in (3, 21, 12), (2, 70, 5):
        check_against_eager(compiled, functools.partial(fn, step_by_step), normal(*shape), normal(*shape))
    assert not compiled.calls and len(compiled.graphs) == 1


def test_the_gradient_of_a_captured_tensor():
    def combine(p, q, weight):
        return (p + q + weight * p * q,)

    def by_steps(x, weight):
        return step_by_step(lambda p, q: combine(*p, *q, weight), (x,), 0)

    x, weight = (normal(9, 4) / 4).requires_grad_(), normal(4).requires_grad_()
    check_against_eager(lambda x, weight: write_scan(combine, [x], [weight]), by_steps, x, weight)


@pytest.mark.slow
def test_leaves_that_broadcast():
    compiled = Compilation(functools.partial(broadcast, scan))
    check_against_eager(compiled, functools.partial(broadcast, step_by_step), normal(2, 21, 12), normal(2, 21, 12))
    assert not compiled.calls


def test_a_combiner_that_moves_elements_is_written_out():
    def first_scales(p, q):
        return (p[0][..., :1] * q[0],)

    compiled, x = Compilation(lambda x: scan(first_scales, (x,), 0)), integers(5, 4)
    torch.testing.assert_close(compiled(x), step_by_step(first_scales, (x,), 0))
    assert not compiled.calls


@pytest.mark.slow
def test_a_scan_in_a_branch_is_generated(capsys, monkeypatch):
    def fn(a, b):
        return torch.cond(a.sum() < math.inf, lambda a, b: gated(scan, a, b) * 2, torch.add, (a, b))

    monkeypatch.setenv("FUSILE_DUMP", "cuda")
    a, b = normal(2, 9, 4), normal(2, 9, 4)
    torch.testing.assert_close(Compilation(fn)(a, b), gated(step_by_step, a, b) * 2)
    assert "ScanPlan" in "".join(capsys.readouterr())


def test_the_option_check_follows_a_users_combiner(monkeypatch):
    def run(columns):
        backend = make_backend(replace(Options.parse(), check=True))
        torch.compile(functools.partial(gated_backward, scan), backend=backend, dynamic=False)(
            normal(2, 3, columns), normal(2, 3, columns)
        )

    run(300)
    lose_the_last_element(monkeypatch)
    with pytest.raises(MismatchError):
        run(301)
