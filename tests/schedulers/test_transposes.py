"""Transposed loads and stores beside a reduction."""

import pytest
import torch
from support import checkerboard, compile_traced, integers

from fusile.ir.device import TINY


def run(fn, *args, **options):
    """Checks the function against eager, and returns the plan of each of its segments."""
    compiled = compile_traced(fn, *args, **options)
    for got, want in zip(compiled.run(list(args)), fn(*args), strict=True):
        assert torch.equal(got.float(), want.float())
    return [variant.plan for runner in compiled.runners.values() for variant in runner.chosen]


@checkerboard(
    shape=[(1, 128, 192), (3, 70, 136), (2, 33, 17)],
    axes=[(0, 1, 2), (1, 2)],
    device=[pytest.param(TINY, id="tiny"), pytest.param(None, id="real")],
)
def test_a_transposing_kernel_reduces_whole_tiles(shape, axes, device):
    def fn(x):
        return (x * 3).to(torch.float8_e4m3fn).mT.contiguous(), (x - 9).amax(axes), x.float().sum(axes) / 2

    plans = run(fn, integers(*shape, dtype=torch.bfloat16), device=device)
    assert [type(plan).__name__ for plan in plans] == ["TransposePlan"]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sum_with_a_transposed_operand_loops_over_tiles(dynamic):
    (plan,) = run(
        lambda x, y: [(x * y.T).sum()], integers(1030, 1096), integers(1096, 1030), device=TINY, dynamic=dynamic
    )
    assert 1 < plan.parts < 1030 * 1096 // (plan.tile[0] * plan.tile[1])


def test_a_tile_does_not_reach_far_past_a_ragged_edge():
    (plan,) = run(lambda x, y: [x + y.mT], integers(2, 28, 191), integers(2, 191, 28))
    assert plan.tile == (32, 64)


def test_a_transposed_store_stays_apart_from_a_reduction_that_could_not_tile_it():
    plans = run(lambda x: (x.mT.contiguous(), x.sum(0)), integers(16, 128, 160), device=TINY)
    assert sorted(type(plan).__name__ for plan in plans) == ["ColumnPlan", "TransposePlan"]
