"""Every variant of a matmul's plan is exact at ragged sizes. The variants come from the scheduler's own candidates."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import (
    BOTH_PATHS,
    HOPPER,
    Traced,
    assert_exact,
    choosing,
    ends,
    laid_out,
    needs_hopper,
    small,
)
from support import checkerboard

from fusile.schedulers.matmul.plan import MatmulPlan

# Whether the memory of each operand is transposed. "nt" is a linear layer, and "nn" and "tn" are its gradients.
LAYOUTS = {"nn": (False, False), "nt": (False, True), "tn": (True, False), "tt": (True, True)}
M, N, K = 552, 296, 328  # No tile divides these, but TMA can still address their rows.


def arrangement(plan):
    return plan.rows, plan.consumers, plan.ping_pong


def features(plan):
    """What a set of plans must cover: each value of each field, and each cluster in each arrangement of warps."""
    return {*asdict(plan).items(), (arrangement(plan), plan.cluster)}


def covering(plans):
    """Pick a few of the plans that together have every feature of any."""
    missing, chosen = {plan: features(plan) for plan in plans}, []
    while missing[best := max(missing, key=lambda plan: len(missing[plan]))]:
        chosen.append(best)
        missing = {plan: found - missing[best] for plan, found in missing.items()}
    return chosen


def candidates(fn, arguments, device):
    found = []
    with choosing(lambda plans: found.extend(plans) or plans[0]):
        assert_exact(Traced(fn, device), fn, *arguments)
    return found


def check_variants(fn, make_arguments, device, wanted=lambda plan: True, launches=1):
    """Run a covering set of the `wanted` plans, and return it. Each gets new data, so no old result can pass."""
    plans = covering(filter(wanted, candidates(fn, make_arguments(), device)))
    for plan in plans:
        compiled = Traced(fn, device, pinned_plans={MatmulPlan: plan})
        try:
            assert_exact(compiled, fn, *make_arguments())
        except Exception as error:
            raise AssertionError(f"{plan} failed") from error
        assert plan in compiled.plans
        assert (compiled.calls, compiled.launches) == (set(), launches)
    return plans


def operands(layout, m=M, n=N, k=K, dtype=torch.bfloat16, **placement):
    shapes = (m, k), (k, n)
    return [
        laid_out(small(*shape, dtype=dtype), transposed, **placement)
        for shape, transposed in zip(shapes, LAYOUTS[layout], strict=True)
    ]


@checkerboard(layout=LAYOUTS, device=BOTH_PATHS)
def test_every_variant_of_a_bare_matmul_is_exact(layout, device):
    plans = check_variants(torch.mm, lambda: operands(layout, gap=8), device)
    assert len(set(map(arrangement, plans))) >= 3
    assert len({plan.stages for plan in plans}) >= 2
    if device is HOPPER:
        assert {plan.ping_pong for plan in plans} == {False, True}
        assert {(1, 1), (2, 1), (1, 2)} <= {plan.cluster for plan in plans}


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_split_k_is_exact_where_the_splits_are_uneven(device):
    def gradient(a, b, c):
        return (a @ b).relu() + c

    def arguments():
        return *operands("tn", 72, 104, 64 * 23 + 8, torch.float16), small(72, 104, dtype=torch.float16)

    plans = check_variants(gradient, arguments, device, lambda plan: plan.splits > 1 and plan.columns in (64, 128))
    assert len({plan.splits for plan in plans}) >= 3


@needs_hopper
def test_every_way_to_stage_an_epilogue_is_exact():
    def residual(x, w, bias, scale, r):
        y = F.linear(x, w, bias)
        return y.relu() * scale + r, y.float(), y

    def arguments():
        return small(M, 72), small(N, 72), small(N), small(M, 1), small(M, N)

    plans = check_variants(residual, arguments, HOPPER)
    assert len({plan.load_depth for plan in plans}) >= 3
    assert len({plan.store_slots for plan in plans}) >= 2


@checkerboard(axis=[0, 1], device=BOTH_PATHS)
def test_partial_sums_leave_out_what_lies_past_the_edge(axis, device):
    """The epilogue also has a staged load, and no staged store whose fence it could share."""

    def total(a, b, c):
        return (a @ b + c + 1).float().sum(axis)

    def arguments():
        return *operands("nt", 300, 203, 72), laid_out(small(300, 203), gap=5)

    check_variants(total, arguments, device, lambda plan: plan.columns in (64, 224))


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_groups_of_rows_may_be_empty_and_may_end_early(device):
    def experts(a, b, groups):
        return torch._grouped_mm(a, b.mT, groups) + 1

    def arguments():
        return small(600, 136), small(5, 200, 136), ends(0, 37, 37, 301, 470)

    check_variants(experts, arguments, device, lambda plan: plan.columns in (96, 128), launches=2)


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_groups_of_terms_may_be_empty_and_may_end_early(device):
    def gradient(a, b, groups):
        return torch._grouped_mm(a.t(), b, groups) + 1

    def arguments():
        return small(400, 200), small(400, 136), ends(0, 131, 131, 131, 301)

    check_variants(gradient, arguments, device, lambda plan: plan.columns in (96, 128), launches=2)


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_two_main_loops_share_a_ring(device):
    def lora(x, w, low, up):
        return F.linear(x, w) + (low @ up) * 2

    def arguments():
        return small(300, 200), small(200, 200), small(300, 16), small(16, 200)

    check_variants(lora, arguments, device, lambda plan: plan.columns in (64, 96))


@needs_hopper
@pytest.mark.parametrize("is_fast", [False, True])
def test_fp8_is_exact_with_and_without_promoted_sums(is_fast):
    def scaled(a, b, rows, columns):
        return torch._scaled_mm(a, b.t(), rows, columns, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    def arguments():
        matrices = [small(n, 272, dtype=torch.float8_e4m3fn) for n in (300, 208)]
        return *matrices, small(300, 1, dtype=torch.float32), small(1, 208, dtype=torch.float32)

    check_variants(scaled, arguments, HOPPER, lambda plan: plan.columns in (64, 160))
