"""Reductions over all pairs of rows of two operands. The data are whole numbers, so every order of a sum is exact."""

import pytest
import torch
from support import checkerboard, compile_traced, integers

from fusile.ir.device import TINY


def run(fn, *args, dynamic=False, later=()):
    """Checks the function against eager, also on the arguments `later`, and returns the names of its plans."""
    compiled = compile_traced(fn, *args, device=TINY, dynamic=dynamic)
    for given in filter(None, (args, later)):
        for got, want in zip(compiled.run(list(given)), fn(*given), strict=True):
            assert torch.equal(got, want)
    return [type(variant.plan).__name__ for runner in compiled.runners.values() for variant in runner.chosen]


def distances(x, c):
    return (x[..., None, :] - c[..., None, :, :]).pow(2).sum(-1)


def nearest(x, c):
    return distances(x, c).min(-1)


def stored_and_reduced(x, c):
    scaled = distances(x, c) * 2 + c[..., None, :, 0]
    return scaled, scaled.sum(-1) + 1


def transposed_result(x, c):
    return [(x[..., None, :] - c[..., None, :, :]).abs().amax(-1).mT.contiguous()]


def max_plus(x, c):
    return [(x[..., None] + c.mT.contiguous()[..., None, :, :]).amax(-2)]


@checkerboard(
    fn=[nearest, stored_and_reduced, transposed_result, max_plus],
    sizes=[((), 256, 64, 16), ((), 131, 70, 21), ((3,), 67, 45, 4), ((), 1030, 9, 40)],
)
def test_all_pairs_take_one_tiled_kernel(fn, sizes):
    batch, m, n, k = sizes
    assert run(fn, integers(*batch, m, k), integers(*batch, n, k)) == ["PairwisePlan"]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(t, marks=pytest.mark.slow) for t in (torch.float64, torch.int8))]
)
def test_other_types(dtype):
    assert run(nearest, integers(140, 3, dtype=dtype), integers(33, 3, dtype=dtype)) == ["PairwisePlan"]


def test_a_weight_and_a_padded_operand():
    def fn(x, c, weight):
        return [((x[:, None] - torch.nn.functional.pad(c, (1, 2, 0, 3))).abs() * weight).sum(-1).amax(1)]

    assert run(fn, integers(150, 20), integers(30, 17), integers(20)) == ["PairwisePlan"]


def test_dynamic_sizes_may_shrink_to_less_than_a_tile():
    plans = run(nearest, integers(200, 12), integers(40, 12), dynamic=True, later=(integers(5, 7), integers(3, 7)))
    assert set(plans) == {"PairwisePlan"}


def test_few_rows_are_reduced_by_a_second_kernel():
    assert sorted(run(nearest, integers(16, 8), integers(1000, 8))) == ["PairwisePlan", "RowPlan"]
