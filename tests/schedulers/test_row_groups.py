"""Groups of long rows, whose results are reduced again."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, check_against_eager, checkerboard, compile_traced, integers, normal

from fusile.ir.device import H100
from fusile.schedulers.row.groups import RowGroupPlan

TWO_SMS = replace(H100, sms=2)


def plans_of(compiled):
    return [variant.plan for runner in compiled.runners.values() for variant in runner.chosen]


def centred(x, weight):
    peaks = (x * weight).amax(2, keepdim=True)
    total = (peaks - 9).sum(1, keepdim=True)
    return x - total + peaks, peaks, total


@pytest.mark.parametrize(
    ("rows", "length", "cluster"),
    [(3, 1024, 1), (10, 4104, 5), pytest.param(11, 4096, 6, marks=pytest.mark.slow), (2, 16384, 2)],
)
def test_a_cluster_holds_a_group(rows, length, cluster):
    args = [integers(4, rows, length), integers(length)]
    compiled = compile_traced(centred, *args, device=TWO_SMS)
    for got, want in zip(compiled.run(list(args)), centred(*args), strict=True):
        assert torch.equal(got, want)
    assert [(type(plan), plan.cluster) for plan in plans_of(compiled)] == [(RowGroupPlan, cluster)]


def test_results_that_are_not_broadcast_back():
    x = integers(4, 8, 4096)
    compiled = compile_traced(lambda x: x.sum(2).argmax(1), x, device=TWO_SMS)
    assert torch.equal(compiled.run([x])[0], x.sum(2).argmax(1))
    assert [type(plan) for plan in plans_of(compiled)] == [RowGroupPlan]


@checkerboard(dtype=[torch.bfloat16, torch.float32], side=[32, 64])
def test_the_backward_pass_of_a_contiguous_group_norm_reads_its_inputs_once(dtype, side):
    def fn(x, weight, bias):
        return F.silu(F.group_norm(x, 2, weight, bias))

    args = [normal(*shape, dtype=dtype).requires_grad_() for shape in [(2, 10, side, side), (10,), (10,)]]
    compiled = Compilation(fn, TWO_SMS)
    check_against_eager(compiled, fn, *args)
    backward = plans_of(compiled.graphs[-1])
    assert sorted(type(plan).__name__ for plan in backward) == ["ColumnPlan", "RowGroupPlan"]


@pytest.mark.parametrize("shape", [(4, 8, 512), (1, 2, 1024)], ids=["short_rows", "few_groups"])
def test_other_groups_take_several_kernels(shape):
    compiled = compile_traced(centred, integers(*shape), integers(shape[-1]), device=TWO_SMS)
    assert RowGroupPlan not in map(type, plans_of(compiled))
