"""Runs attention's kernels under each kind of plan, on programs that are written in its four ops."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from schedulers.matmul.harness import AMPERE, BOTH_PATHS, HOPPER, NATIVE, Traced, needs_emulator, needs_hopper, small
from support import DEVICE, checkerboard, normal
from tile.test_planted_faults import instead_of

from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.errors import SanitizerError
from fusile.ir.device import H100
from fusile.schedulers.attention.kernel import _Consumer
from fusile.schedulers.attention.plan import AttentionPlan
from fusile.schedulers.attention.scheduler import AttentionScheduler
from fusile.targets.cuda.nvrtc import compile_cubin

TOKEN_MAJOR = [0, 2, 1, 3]


def choosing(**fields):
    """Give each kernel the best of its plans that has these fields. The number of splits is imposed."""
    ranked, splits = AttentionScheduler.plans, fields.pop("splits", 1)

    def plans(*arguments):
        found = ranked(*arguments)
        fitting = (plan for plan in found if all(getattr(plan, name) == value for name, value in fields.items()))
        return [replace(next(fitting), splits=splits)] if found else []

    return mock.patch.object(AttentionScheduler, "plans", plans)


def run(fn, *args, device=NATIVE, **fields):
    compiled = Traced(fn, device)
    with choosing(**fields):
        results = compiled(*args)
    assert not compiled.calls
    return results, compiled


def operands(make, queries=150, keys=200, width=24):
    """Return the queries, the keys, the values and a gradient. Two heads share each KV head."""
    sides = (2, queries), (1, keys), (1, keys), (2, queries)
    return [make(2, length, heads, width, dtype=torch.bfloat16).transpose(1, 2) for heads, length in sides]


def documents(queries=150, keys=200):
    """The second batch has rows that see no key, and whole tiles of them."""
    ids = torch.arange(keys, device=DEVICE) // 70
    mask = (ids[:queries, None] == ids).repeat(2, 1, 1, 1)
    mask[1, :, 10:140] = False
    return mask


def hidden(s, mask):
    i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return torch.where(mask & (j <= i[:, None] + 30), s, -math.inf)


def gradients(q, k, v, g, mask):
    """The weights are exactly 1 where they are shown, so integers give exact sums, as in a backward pass."""
    zeros = q.new_zeros(q.shape[:3], dtype=torch.float32)
    p = WEIGHTS(hidden(SCORES(q, k, torch.float32).clamp(0, 0), mask), zeros, zeros)
    ds = p * SCORES(g, v, torch.float32)
    return MIX(ds, k, None, TOKEN_MAJOR), MIX(p, g, 1, TOKEN_MAJOR), MIX(ds, q, 1, TOKEN_MAJOR)


def attention(q, k, v, mask, sinks=None):
    return ATTEND(hidden(SCORES(q, k, torch.float32) * 0.5, mask), v, None, sinks, True, TOKEN_MAJOR)


PLANS = [
    *(pytest.param(HOPPER, fields, id=name, marks=needs_hopper) for name, fields in {
        "overlapped": {"consumers": 2, "overlaps": True, "columns": 64},
        "in turn": {"consumers": 2, "overlaps": False, "columns": 32},
        "several blocks": {"consumers": 1, "overlaps": True},
    }.items()),
    pytest.param(AMPERE, {"columns": 64}, id="mma"),
]  # fmt: skip
SPLITS = [1, 4]


@pytest.mark.parametrize("splits", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("device", "fields"), PLANS)
def test_each_plan_of_a_backward_pass_is_exact(device, fields, splits):
    args = *operands(small), documents()
    got, _ = run(gradients, *args, device=device, splits=splits, **fields)
    for ours, wanted in zip(got, gradients(*args), strict=True):
        torch.testing.assert_close(ours, wanted, rtol=0, atol=0)


@checkerboard(splits=SPLITS, plan=[pytest.param(plan.values, id=plan.id, marks=plan.marks) for plan in PLANS])
def test_each_plan_of_a_forward_pass_is_right(plan, splits):
    device, fields = plan
    args = *operands(normal)[:3], documents(), normal(2, 2, 150).masked_fill(normal(2, 2, 150) > 0, -math.inf)
    (out, *statistics), _ = run(attention, *args, device=device, splits=splits, **fields)
    wanted, *wanted_statistics = attention(*args)
    torch.testing.assert_close(statistics, wanted_statistics, rtol=1e-5, atol=1e-5)
    # Both round their weights and their result to bf16, which is at most 2^-8 of the sum of the terms' sizes each.
    sizes = attention(*args[:2], args[2].abs(), *args[3:])[0].float()
    assert ((out.float() - wanted.float()).abs() <= 3 * 2**-8 * sizes).all()
    assert wanted_statistics[1].isposinf().any()


def test_split_gradients_are_exact():
    args = *operands(small), documents()
    got, compiled = run(gradients, *args, splits=2)
    assert sum(variant.finish is not None for runner in compiled.runners for variant in runner.chosen) == 2
    torch.testing.assert_close(got, list(gradients(*args)), rtol=0, atol=0)


def test_a_huge_score_takes_all_the_weight():
    q, k, v, _ = operands(normal, keys=70)

    def huge(q, k, v):
        return ATTEND(SCORES(q, k, torch.float32) * 1e5, v, None, None, True, TOKEN_MAJOR)[0]

    (out,), _ = run(huge, q * 1e4, k * 1e4, v)
    torch.testing.assert_close(out, huge(q * 1e4, k * 1e4, v), rtol=0, atol=0)


def with_bias_gradient(q, k, v, g, mask):
    zeros = q.new_zeros(q.shape[:3], dtype=torch.float32)
    ds = WEIGHTS(hidden(SCORES(q, k, torch.float32).clamp(0, 0), mask), zeros, zeros) * SCORES(g, v, torch.float32)
    return MIX(ds, k, None, TOKEN_MAJOR), ds.sum(0)


@checkerboard(device=BOTH_PATHS, is_deterministic=[False, True])
def test_a_bias_gradient_is_added_up_unless_its_bits_must_repeat(device, is_deterministic):
    args = *operands(small, keys=199), documents(keys=199)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        got, compiled = run(with_bias_gradient, *args, device=device)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(got, list(with_bias_gradient(*args)), rtol=0, atol=0)
    stores_scores = any([n.value for n in t.shape] == [2, 2, 150, 199] for t in compiled.allocated)
    assert stores_scores == is_deterministic


@needs_hopper
def test_few_long_items_are_split_and_many_are_not():
    def splits(batch, queries):
        q, k = (torch.empty(batch, 8, n, 64, dtype=torch.bfloat16, device=DEVICE) for n in (queries, 8192))
        compiled = Traced(lambda q, k: ATTEND(SCORES(q, k, torch.float32), k, None, None, True, TOKEN_MAJOR), H100)
        with mock.patch("fusile.pipeline.link", lambda *_: lambda arguments: None):
            compiled(q, k)
        return compiled.plans[0].splits

    assert splits(1, 64) > 1
    assert splits(8, 1024) == 1


@pytest.mark.parametrize(
    "width", [pytest.param(64, marks=pytest.mark.slow), 128, pytest.param(256, marks=pytest.mark.slow)]
)
@needs_hopper
def test_default_plans_compile_without_spills_or_serialized_products(width):
    def step(q, k, v, g, delta, peak, log_total):
        i = torch.arange(q.shape[2], device=q.device)
        s = torch.where(i <= i[:, None], SCORES(q, k, torch.float32) * 0.1, -math.inf)
        p = WEIGHTS(s, peak, log_total)
        ds = p * (SCORES(g, v, torch.float32) - delta[..., None])
        out = ATTEND(s, v, None, None, True, TOKEN_MAJOR)
        return out, MIX(ds, k, None, TOKEN_MAJOR), MIX(p, g, 8, TOKEN_MAJOR), MIX(ds, q, 8, TOKEN_MAJOR)

    compiled = Traced(step, H100)
    matrices = [torch.empty(4, 8, 2048, width, dtype=torch.bfloat16, device=DEVICE) for _ in range(4)]
    with mock.patch("fusile.pipeline.link", lambda *_: lambda arguments: None):
        compiled(*matrices, *torch.empty(3, 4, 8, 2048, device=DEVICE))
    sources = [source for runner in compiled.runners for plan, source in runner.describe() if "Attention" in plan]
    assert len(sources) == (4 if width == 256 else 3)
    assert all(compile_cubin(source, H100).spill_bytes <= AttentionPlan.harmless_spill for source in sources)


def releasing_a_note_unread():
    """Return a fault with which a consumer releases a tile's note as soon as it has come, and reads it afterwards."""
    take_tile = _Consumer._take_tile

    def faulty(consumer, item, held, rows, use, *others):
        ring = consumer.layout.notes.ring
        slot = ring.wait_until_full(use)
        ring.release(use)
        with mock.patch.multiple(ring, wait_until_full=lambda _: slot, release=lambda _: None):
            take_tile(consumer, item, held, rows, use, *others)

    return _Consumer, "_take_tile", faulty


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(instead_of("wgmma_wait<1>", "wgmma_wait<2>"), "wgmma", id="scores are read early"),
        pytest.param(instead_of("wgmma_wait<0>"), "wgmma", id="weights are overwritten early"),
        pytest.param(releasing_a_note_unread(), "race", id="a note is released early"),
    ],
)
def test_the_emulator_catches_a_missing_wait(fault, message, monkeypatch):
    monkeypatch.setattr(*fault)
    with pytest.raises(SanitizerError, match=message):
        run(attention, *operands(normal)[:3], documents(), device=HOPPER, consumers=2, overlaps=True, columns=32)
