"""A scatter of a few elements shares the kernel of a reduction along rows, and leaves other reductions their own."""

import pytest
import torch
from support import DEVICE, Compilation, integers

from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.row.plan import RowPlan


def run(fn, x, target, count, **options):
    """Compare the results and the written tensor with eager's, for `count` distinct indices."""
    compiled, places = Compilation(fn, **options), torch.randperm(len(target), device=DEVICE)[:count]
    ours, eager = target.clone(), target.clone()
    torch.testing.assert_close((compiled(x, ours, places), ours), (fn(x, eager, places), eager), rtol=0, atol=0)
    assert not compiled.calls
    return compiled


def of_the_results(x, target, places):
    target[places] = x.sum(1)
    return x.amax(1)


def of_the_input(x, target, places):
    target[places] = x
    return x.sum(1)


@pytest.mark.parametrize(("fn", "target"), [(of_the_results, (7,)), (of_the_input, (7, 9000))])
def test_a_scatter_is_made_by_either_the_first_kernel_or_the_finishing_one(fn, target):
    in_parts = RowPlan(vector_width=4, threads_per_row=128, rows_per_block=1, unroll=2, looped=True, parts=4)
    compiled = run(fn, integers(3, 9000), integers(*target), 3, pinned_plans={RowPlan: in_parts})
    assert (compiled.launches, compiled.plans) == (1, [in_parts])


def sums_columns(x, target, places):
    target[places] = x.sum(0)
    return x.amax(0)


def normalizes_columns(x, target, places):
    target[places] = x - x.amax(0)
    return x.sum(1)


def test_a_scatter_does_not_take_columns_from_their_scheduler():
    compiled = run(sums_columns, integers(300, 64), integers(90), 64)
    assert any(isinstance(plan, ColumnPlan) for plan in compiled.plans)


def test_a_scatter_stays_out_of_a_kernel_with_both_rows_and_columns():
    assert run(normalizes_columns, integers(300, 40), integers(400, 40), 300).launches == 2
