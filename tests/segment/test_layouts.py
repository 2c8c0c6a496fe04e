"""Loads and stores that lie across the order of the threads are coalesced. Tests at real sizes only cut and plan."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import H100
from fusile.ir.ops import Reduce
from fusile.options import Options
from fusile.pipeline import uncompiled_runners
from fusile.rewrite import short_reductions
from fusile.schedulers.stencil.plan import StencilPlan
from fusile.schedulers.transpose import TransposePlan
from fusile.segment import layouts
from tests.support import DEVICE, compile_traced, integers


def planned(fn, *args):
    """Return each segment with its best plan for an H100."""
    options = replace(Options.parse(), device=H100)
    runners = uncompiled_runners(*translate(make_fx(fn, tracing_mode="fake")(*args), options), options)[1]
    return {segment: runner.plans(runner.specializer.at(()))[0] for segment, runner in runners.items()}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


def staged(segments):
    return [t for segment in segments for t in segment.outputs if t.name.startswith("staged")]


@pytest.fixture
def small_spaces(monkeypatch):
    """Makes small spaces take the paths that are meant for large ones."""
    monkeypatch.setattr(layouts, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(layouts, "SAVED_LAUNCH", 0)
    monkeypatch.setattr(short_reductions, "LEAST_RESULTS", 0)


def gate(x, g):
    return (x * g,)


@pytest.mark.parametrize(("batch", "temporaries"), [(64, 1), (1, 0)])
def test_a_broadcast_operand_in_another_layout_is_staged(batch, temporaries):
    plans = planned(gate, channels_last(empty(batch, 28, 28, 512)), empty(512, 28, 28))
    assert len(staged(plans)) == temporaries
    assert len(plans) == temporaries + 1


def test_an_operand_in_the_same_layout_is_not_staged():
    assert len(planned(gate, empty(64, 512, 28, 28), empty(512, 28, 28))) == 1


def test_a_load_that_is_seldom_unmasked_is_not_staged():
    def fn(x, y):
        return (torch.cat([x, y.mT], 0).cumsum(1),)

    assert len(planned(fn, empty(8192, 2048), empty(2048, 16))) == 1


def test_a_stencil_keeps_its_operands_since_it_orders_its_own_threads():
    def fn(x, y, z):
        pooled = torch.max_pool2d(x, 2, 1)
        product = pooled.addcmul(y, z) * pooled
        mirrored = product + product.flip(1)
        return (mirrored + mirrored.flip(2),)

    plans = planned(fn, channels_last(empty(13, 35, 35, 288)), empty(288, 34, 34), empty(13, 288, 34, 34))
    assert [type(plan) for plan in plans.values()] == [StencilPlan]


def repeat_pixels(x):
    return (x.unsqueeze(-1).expand(*x.shape, 3).contiguous(),)


def test_a_load_that_is_repeated_a_few_times_goes_through_a_tile():
    (plan,) = planned(repeat_pixels, channels_last(empty(16, 56, 56, 96))).values()
    assert isinstance(plan, TransposePlan)


def flatten_and_append(x, y):
    return (torch.cat([y, x.t().flatten(), y]),)


def transposed_sum(x):
    return (x.amax(0).t().contiguous(),)


@pytest.mark.parametrize(
    ("fn", "make", "temporaries", "dynamic"),
    [
        (gate, lambda: (channels_last(integers(5, 4, 5, 256)), integers(256, 4, 5)), 1, False),
        (repeat_pixels, lambda: (channels_last(integers(2, 5, 7, 36)),), 0, False),
        (flatten_and_append, lambda: (integers(300, 20, dtype=torch.float16), integers(3).half()), 1, False),
        (transposed_sum, lambda: (integers(5, 17, 256, dtype=torch.float16),), 1, False),
        pytest.param(
            gate, lambda: (channels_last(integers(6, 4, 5, 256)), integers(256, 4, 5)), 1, True, marks=pytest.mark.slow
        ),
    ],
)
def test_coalescing_keeps_the_values(small_spaces, fn, make, temporaries, dynamic):
    args = make()
    compiled = compile_traced(fn, *args, dynamic=dynamic)
    assert torch.equal(compiled.run(list(args))[0], fn(*args)[0])
    assert len(staged(compiled.runners)) == temporaries


def test_a_transpose_with_short_rows_stays_apart_from_a_reduction():
    def fn(x):
        return x.contiguous(), x.amax(0)

    plans = planned(fn, channels_last(empty(100, 14, 14, 1024)))
    assert [isinstance(plan, TransposePlan) for plan in plans.values()].count(True) == 1
    assert not any(len(segment.outputs) > 1 for segment in plans)


def test_threads_follow_a_store_that_interleaves_its_operands():
    def fn(x, y):
        return ((x + y).t().contiguous(),)

    (segment,) = planned(fn, empty(2, 1 << 20), empty(2, 1 << 20))
    assert segment.fusion.output_tensors[0].strides[-1].value == 1


@pytest.mark.parametrize(
    ("fn", "dtypes", "width"),
    [
        (lambda mask, x: (x.where(mask, 0),), (torch.bool, torch.bfloat16), 8),
        (lambda mask, x: (mask & (x > 0),), (torch.bool, torch.bfloat16), 16),
        (lambda x, y: (x.float() + y,), (torch.bfloat16, torch.bfloat16), 4),
    ],
)
def test_a_thread_stores_each_vector_with_one_instruction(fn, dtypes, width):
    (plan,) = planned(fn, *(empty(4096, 1024, dtype=dtype) for dtype in dtypes)).values()
    assert plan.vector_width == width


def test_neighbouring_threads_scatter_neighbouring_elements():
    *_, plan = planned(
        lambda x, i: (x.scatter(0, i, 1.0),), empty(6, 1 << 20), empty(6, 1 << 20, dtype=torch.int64)
    ).values()
    assert plan.vector_width == 1


@pytest.mark.parametrize("combine", [torch.cumsum, torch.logcumsumexp, torch.std, lambda x, dim: x.cummax(dim)[0]])
def test_a_large_result_is_rounded_before_it_is_stored(combine):
    first, _ = planned(lambda x: (combine(x, 0).diff(dim=-2),), empty(8, 64, 1 << 14))
    assert [t.dtype for t in first.outputs] == [torch.bfloat16]


def reduces(segments):
    return any(isinstance(op, Reduce) for segment in segments for op in segment.fusion.ops)


@pytest.mark.parametrize(
    ("fn", "is_reduced"),
    [
        (lambda x: (x.lgamma().sum(-1).relu(),), False),
        (lambda x: (x / x.sum(-1, keepdim=True),), True),
        (lambda x: (x.sum(-1), x.relu()), True),
        (lambda x: (x.sum(-1).diff(),), True),
    ],
)
def test_a_short_sum_is_unrolled_unless_its_kernel_has_other_work(fn, is_reduced):
    plans = planned(fn, empty(1 << 20, 3))
    assert reduces(plans) == is_reduced
    assert is_reduced or len(plans) == 1


def test_unrolled_reductions_keep_special_values(small_spaces):
    def fn(x, y):
        return x.sum((0, 2)), y.amax(1)

    x, y = integers(2, 9, 2), integers(9, 3)
    x[:, 0], x[0, 1, 0], y[2, 1], y[3] = -0.0, torch.inf, torch.nan, -torch.inf
    compiled = compile_traced(fn, x, y)
    results = compiled.run([x, y])
    torch.testing.assert_close(tuple(results), fn(x, y), rtol=0, atol=0, equal_nan=True)
    assert not results[0][0].signbit()
    assert not reduces(compiled.runners)
