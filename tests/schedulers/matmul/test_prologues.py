"""A GEMM dequantizes narrow weights in its producer, whatever tensor code does that."""

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import (
    AMPERE,
    BOTH_PATHS,
    HOPPER,
    Generated,
    assert_exact,
    choosing,
    ends,
    needs_emulator,
    needs_hopper,
    small,
)
from support import DEVICE, extents

from fusile.errors import SanitizerError
from fusile.ir.matmul import MOST_PROLOGUE_TOKENS
from fusile.tile.builder import Tiles

BF16 = torch.bfloat16
slow = pytest.mark.slow


def packed(*shape, block=16):
    """Return codes of 4 bits for weights of this shape, and a scale of 1 or 2 for each block."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    return codes.to(DEVICE), torch.randint(1, 3, (*rows, k // block)).to(DEVICE, BF16)


def dequantized(codes, scales):
    values = _unpacked(codes)
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _unpacked(codes):
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=codes.device)
    return ((codes[..., None] >> shifts) & 15).flatten(-2).to(BF16) - 8


def linear(x, codes, scales, bias):
    return F.linear(x, dequantized(codes, scales), bias).relu()


def assert_never_stored(compiled, elements):
    assert not compiled.calls
    assert all(torch.Size(extents(t.shape)).numel() < elements or t.dtype != BF16 for t in compiled.allocated)


FORMS = {
    "two producers": lambda p: (p.rows, p.columns, p.producers, p.splits) == (64, 128, 2, 1),
    "one producer": lambda p: (p.rows, p.columns, p.producers, p.splits) == (128, 128, 1, 1),
    "an idle warp": lambda p: (p.rows, p.columns, p.producers, p.splits) == (64, 112, 2, 1),
    "split": lambda p: (p.columns, p.producers, p.splits) == (64, 1, 2),
    "two passes over the rows": lambda p: (p.columns, p.producers) == (256, 1),
    "four warpgroups": lambda p: (p.rows, p.producers, p.consumers) == (256, 2, 2),
    "an idle warp of one producer": lambda p: (p.columns, p.producers) == (96, 1),
    "seven warps of whole rows": lambda p: (p.columns, p.producers) == (224, 2),
    "ping-pong": lambda p: p.ping_pong,
    "multicast": lambda p: p.cluster == (1, 2),
}


@needs_hopper
@pytest.mark.parametrize("form", [*list(FORMS)[:3], *(pytest.param(form, marks=slow) for form in list(FORMS)[3:])])
def test_each_form_of_plan_is_exact_at_ragged_sizes(form):
    """K has 18 tiles, so the ring of chunks wraps around, its last chunk is short, and a split starts inside one."""
    n, k = 264, 1152
    with choosing(lambda plans: next(filter(FORMS[form], plans))):
        compiled = Generated(linear)
        assert_exact(compiled, linear, small(70, k), *packed(n, k), small(n))
    assert_never_stored(compiled, n * k)


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("block", [pytest.param(8, marks=slow), 96, pytest.param(192, marks=slow)])
def test_scales_that_tma_cannot_load(device, block):
    compiled = Generated(linear, device, check=True)
    assert_exact(compiled, linear, small(40, 192), *packed(72, 192, block=block), small(72))
    assert_never_stored(compiled, 72 * 192)


@needs_hopper
def test_a_thread_may_have_one_staged_scale_for_each_tile():
    """Two tiles' scales then share a register."""
    with choosing(lambda plans: next(p for p in plans if (p.columns, p.producers) == (64, 1))):
        assert_exact(Generated(linear), linear, small(40, 256), *packed(64, 256, block=32), small(64))


@needs_hopper
@slow
def test_sources_may_lie_at_any_address():
    compiled, (codes, scales) = Generated(linear), packed(72, 256)
    for start in 0, 1:
        moved = F.pad(codes.flatten(), (start, 0))[start:].view(codes.shape)
        assert_exact(compiled, linear, small(40, 256), moved, scales, small(72))


@needs_hopper
def test_a_prologue_may_be_a_mere_load():
    def correlate(x, signal):
        return F.linear(x, signal.unfold(0, 128, 64))

    assert_exact(Generated(correlate), correlate, small(40, 128), small(64 * 73))


def gated(x, *tensors):
    return F.linear(x, dequantized(*tensors[:2])).relu() * F.linear(x, dequantized(*tensors[2:])).sign()


def gated_in_one(x, codes, scales):
    gate, up = F.linear(x, dequantized(codes, scales)).chunk(2, -1)
    return gate.relu() * up.sign()


@needs_hopper
@pytest.mark.parametrize("fn", [gated, pytest.param(gated_in_one, marks=slow)])
def test_siblings_share_a_kernel(fn):
    weights = (*packed(136, 128), *packed(136, 128)) if fn is gated else packed(272, 128)
    compiled = Generated(fn)
    assert_exact(compiled, fn, small(40, 128), *weights)
    assert (compiled.calls, compiled.launches) == (set(), 1)


@pytest.mark.parametrize("device", [BOTH_PATHS[0], pytest.param(AMPERE, marks=slow)])
def test_groups_take_their_own_matrices(device):
    def experts(x, codes, scales, offsets):
        return torch._grouped_mm(x, dequantized(codes, scales).mT, offs=offsets)

    compiled = Generated(experts, device)
    assert_exact(compiled, experts, small(150, 320), *packed(4, 72, 320), ends(70, 70, 71, 140))
    assert_never_stored(compiled, 4 * 72 * 320)


@needs_hopper
@slow
def test_one_kernel_serves_any_number_of_tokens():
    compiled, weights = Generated(linear, dynamic=None), (*packed(72, 128), small(72))
    for tokens in 40, 50, 131:
        assert_exact(compiled, linear, small(tokens, 128), *weights)
    assert len(compiled.graphs) == 2 and not compiled.calls


@needs_hopper
@slow
def test_with_many_tokens_the_weights_are_dequantized_once():
    compiled = Generated(linear)
    assert_exact(compiled, linear, small(MOST_PROLOGUE_TOKENS + 1, 64), *packed(72, 64), small(72))
    assert compiled.launches == 2


@needs_hopper
def test_costly_weights_are_computed_once():
    def quantiles(x, codes):
        return F.linear(x, (codes / 4).erfinv().round().to(BF16))

    compiled = Generated(quantiles)
    assert_exact(compiled, quantiles, small(40, 64), small(72, 64, dtype=torch.int8))
    assert compiled.launches == 2


@needs_hopper
def test_weights_are_not_computed_from_codes_that_have_changed():
    def step(x, codes, scales):
        weights = dequantized(codes, scales)
        codes.add_(1)
        return F.linear(x, weights)

    x, (codes, scales) = small(40, 64), packed(72, 64)
    got, want = Generated(step, HOPPER)(x, codes.clone(), scales), step(x.double(), codes.clone(), scales.double())
    assert torch.equal(got, want.to(BF16))


@needs_emulator
@pytest.mark.parametrize(("dropped", "count"), [("fence_async_proxy", 1), ("mbarrier_wait", 2)])
def test_the_emulator_catches_a_planted_fault_in_the_producer(dropped, count, monkeypatch):
    """The producer waits for its first chunk twice: before its loop over chunks, and in it."""
    call, done = Tiles.call, []

    def but_for_the_first(self, function, *arguments):
        if function == dropped and len(done) < count:
            done.append(function)
        else:
            call(self, function, *arguments)

    monkeypatch.setattr(Tiles, "call", but_for_the_first)
    n = 80 + 8 * len(dropped)  # A size of its own keeps the kernel out of the other tests' cache.
    with pytest.raises(SanitizerError):
        Generated(linear)(small(40, 128), *packed(n, 128), small(n))
