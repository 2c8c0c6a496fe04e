"""One matmul kernel serves other sizes than it was planned for, and tensors whose offsets need 64 bits."""

import pytest
import torch
from schedulers.matmul.harness import (
    BOTH_PATHS,
    HOPPER,
    NATIVE,
    Generated,
    Traced,
    assert_exact,
    choosing,
    ends,
    needs_hopper,
    run_fused,
    small,
)
from support import DEVICE

from fusile.errors import MismatchError
from fusile.ir.expr import TRUE
from fusile.schedulers.matmul.plan import MatmulPlan
from fusile.tile.region import Region


def serve(fn, shapes, sizes, device, wanted):
    """Call `fn` at each of `sizes` under one `wanted` plan, and return how many matmul kernels that took."""
    compiled, kept = Generated(fn, device, dynamic=True), []

    def choose(plans):
        kept.extend(filter(wanted, plans))
        return kept[0]

    with choosing(choose):
        for each in sizes:
            assert_exact(compiled, fn, *(small(*shape) for shape in shapes(*each)))
    assert (len(compiled.graphs), compiled.calls) == (1, set())
    return sum(isinstance(plan, MatmulPlan) for plan in compiled.plans)


def residual(a, b, c):
    return (a @ b).relu() + c


def shapes(m, n, k):
    return (m, k), (k, n), (m, n)


@needs_hopper
@pytest.mark.parametrize(("ping_pong", "cluster"), [(False, (2, 1)), (True, (1, 2))])
def test_a_cluster_also_serves_a_single_tile(ping_pong, cluster):
    sizes = [(300, 280, 136), (2, 8, 16), (531, 136, 456), (129, 520, 64)]
    assert serve(residual, shapes, sizes, HOPPER, lambda p: (p.ping_pong, p.cluster) == (ping_pong, cluster)) == 1


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_split_k_also_serves_fewer_k_tiles_than_splits(device):
    sizes = [(70, 48, 1400), (3, 8, 16), (200, 136, 136)]
    assert serve(residual, shapes, sizes, device, lambda plan: plan.splits >= 4) == 1


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_sizes_that_misalign_the_rows_get_another_kernel(device):
    sizes = [(130, 144, 80), (130, 144, 77), (131, 140, 80), (70, 35, 34)]
    assert serve(residual, shapes, sizes, device, lambda plan: plan.cluster == (1, 1) and plan.rows == 128) > 1


@pytest.mark.parametrize("axis", [0, 1])
def test_the_number_of_partial_results_follows_the_sizes(axis):
    def total(a, b, c):
        return (a @ b + c + 1).float().sum(axis)

    assert serve(total, shapes, [(300, 280, 72), (5, 8, 16), (521, 600, 24)], NATIVE, lambda plan: True) == 1


def test_the_numbers_of_tokens_and_of_groups_may_change():
    def experts(a, b, groups):
        return torch._grouped_mm(a, b, groups) + 1

    compiled = Generated(experts, NATIVE, dynamic=True)
    for tokens, groups in (400, (0, 130, 301)), (700, (1, 1, 2, 300, 700)), (131, (130, 131)):
        weights = small(len(groups), 72, 136)
        torch._dynamo.mark_static(weights, 2)  # PyTorch 2.11 traces a dynamic N with padded rows, as for the library.
        assert_exact(compiled, experts, small(tokens, 72), weights, ends(*groups))
    assert (len(compiled.graphs), compiled.calls) == (1, set())


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("shift", [0, 1])
def test_offsets_may_need_64_bits(shift, device):
    """Only the few pages that hold the rows are ever touched."""
    rows, stride = 72, 1 << 25
    memory = torch.empty(rows * stride, dtype=torch.bfloat16, device=DEVICE)
    views = [memory.as_strided((rows, rows), (stride, 1), start) for start in (0, 80 + shift, 160 + shift)]
    compiled = run_fused(residual, *(view.copy_(small(rows, rows)) for view in views), device=device)
    only_tma = device is HOPPER and not shift  # Its coordinates are small, whatever the strides.
    assert ("Index = int64" in compiled.source) != only_tma


def test_check_accepts_a_right_kernel_and_finds_a_wrong_one(monkeypatch):
    def gated(a, b):
        gate, up = (a @ b).chunk(2, -1)
        return torch.cat((gate * up, -up), -1)

    def total(a, b):
        return (a @ b + 1).float().sum(0)

    a, b = small(130, 72), small(72, 144)
    run_fused(gated, a, b, device=NATIVE, check=True)
    monkeypatch.setattr(Region, "_counts", lambda *_: TRUE)
    with pytest.raises(MismatchError, match="differs from its reference"):
        Traced(total, NATIVE, check=True)(a, b)
