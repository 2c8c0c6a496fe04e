"""Pooling and its gradients against eager: many windows by their reference meaning, and some through kernels."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.reference_backend import Reference
from cases.window_cases import by_reference, in_kernels, ties, with_gradient
from support import DEVICE, Compilation, check_against_eager, compile_traced, normal
from torch.utils.checkpoint import checkpoint

from fusile.ir.device import H100
from fusile.schedulers.scheduler import Plan
from fusile.targets.cuda.nvrtc import compile_cubin

aten = torch.ops.aten


def drawn(seed, dilated):
    """A window and an input that it fits."""
    draw = random.Random(seed).randint
    rank = seed % 3 + 1
    size = [draw(1, 5 if rank < 3 else 3) for _ in range(rank)]
    window = {
        "kernel_size": size,
        "stride": [draw(1, 4) for _ in size],
        "padding": [draw(0, k // 2) for k in size],
        "ceil_mode": bool(draw(0, 1)),
    }
    dilation = [draw(1, 3) if dilated else 1 for _ in size]
    extents = [(k - 1) * d + draw(1, 7) for k, d in zip(size, dilation, strict=True)]
    return rank, window | ({"dilation": dilation} if dilated else {}), (2, 3, *extents)


@pytest.mark.parametrize("seed", range(30))
def test_max_pool(seed):
    rank, window, shape = drawn(seed, dilated=True)
    pool = partial(getattr(F, f"max_pool{rank}d"), **window, return_indices=True)
    by_reference(with_gradient(pool), ties(*shape, device="cpu"), dynamic=seed < 3)


@pytest.mark.parametrize("seed", range(30))
def test_avg_pool(seed):
    rank, window, shape = drawn(seed, dilated=False)
    window |= {"count_include_pad": seed % 2 == 0} | ({"divisor_override": -3} if seed % 15 in (1, 2) else {})
    pool = partial(getattr(F, f"avg_pool{rank}d"), **window)
    by_reference(with_gradient(pool), torch.randn(shape), dynamic=seed in (0, 7, 8))


ADAPTIVE = [
    ((11,), (4,)),
    ((9, 6), (3, 4)),
    ((3, 5), (7, 8)),
    ((23, 20), (2, 3)),
    ((6, 7), (1, 7)),
    ((5, 4, 7), (2, 4, 3)),
]


@pytest.mark.parametrize(("extents", "size"), ADAPTIVE)
def test_adaptive_pools(extents, size):
    average, largest = (getattr(F, f"adaptive_{kind}_pool{len(size)}d") for kind in ("avg", "max"))
    for dynamic in {False, size == (3, 4)}:
        by_reference(with_gradient(lambda x: average(x, size)), torch.randn(2, 3, *extents), dynamic=dynamic)
        by_reference(
            with_gradient(lambda x: largest(x, size, True)), ties(2, 3, *extents, device="cpu"), dynamic=dynamic
        )


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (2, 3, 9, 12)),
        (lambda x: F.max_pool2d(x, (5, 4), 2, 2, ceil_mode=True, return_indices=True), (3, 11, 8)),
        (lambda x: F.adaptive_max_pool3d(x, (2, 3, 2), True), (1, 2, 3, 7, 4)),
    ],
)
def test_maxima_in_kernels(pool, shape):
    in_kernels(with_gradient(pool), ties(*shape))


def test_of_two_zeros_the_first_is_the_maximum():
    x = torch.tensor([[[0.0, -0.0, -0.0, 0.0, -1.0, -0.0]]], device=DEVICE, dtype=torch.bfloat16)
    (got,) = in_kernels(lambda x: F.max_pool2d(x, (1, 2)), x)
    assert got.signbit().flatten().tolist() == [False, True, True]


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 7, 1, 3, ceil_mode=True),
        lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    ],
)
def test_averages_in_kernels(pool):
    """Eager gets a contiguous copy: its CUDA kernel for channels-last gradients leaves out the padding."""
    x = normal(2, 8, 10, 11)
    in_kernels(with_gradient(pool), x.contiguous(memory_format=torch.channels_last), for_eager=x)


def test_one_kernel_serves_dynamic_sizes():
    def fn(x):
        return F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), (1, 3), 1, (0, 1), count_include_pad=False)

    compiled = Compilation(fn, dynamic=True)
    for shape in (2, 3, 9, 13), (3, 5, 15, 7):  # PyTorch 2.11 guards on whether a size is odd
        check_against_eager(compiled, fn, normal(*shape).requires_grad_())
    assert (len(compiled.graphs), compiled.calls) == (2, set())


def stem(x, weight, bias):
    return F.max_pool2d(F.batch_norm(x, None, None, weight, bias, training=True).relu(), 3, 2, 1)


def test_a_stem_saves_a_byte_for_each_maximum_and_never_stores_its_activation():
    x = normal(2, 16, 12, 12, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight, bias = (normal(16, dtype=torch.bfloat16).requires_grad_() for _ in range(2))
    compiled = Compilation(stem)
    compiled(x, weight, bias)
    large = [(t.dtype, t.shape[-1].value) for t in compiled.allocated if len(t.shape) == 4]
    assert large == [(torch.bfloat16, 6), (torch.uint8, 6), (torch.bfloat16, 12)]  # the last is the gradient
    assert compiled.calls == set()
    (source,) = (s.text for r in compiled.graphs[0].runners.values() for _, s in r.describe() if "uint8" in s.text)
    assert (source.count("load<8>"), source.count("store<8>")) == (9 + 2, 2)


def test_the_gradient_of_a_stem():
    x = normal(2, 8, 9, 10).contiguous(memory_format=torch.channels_last)
    check_against_eager(Compilation(stem), stem, *(t.requires_grad_() for t in (x, normal(8), normal(8))))


@pytest.mark.parametrize(
    ("pool", "saved"),
    [
        (lambda x: F.max_pool3d(x, 3, 2, 1, 2), [torch.uint8]),
        (lambda x: F.max_pool1d(x.flatten(2), 2), [torch.uint8]),
        (lambda x: F.max_pool2d(x.flatten(3), (3, 90), 1, (1, 45)), [torch.int64]),
        (lambda x: F.max_pool3d(x, 2, return_indices=True)[::-1], [torch.int64]),
        (lambda x: checkpoint(lambda x: F.max_pool3d(x.sin(), 2), x, use_reentrant=False), [torch.float32]),
        (lambda x: F.adaptive_avg_pool3d(F.avg_pool3d(x, 2), 2), []),
    ],
)
def test_what_is_saved(pool, saved):
    reference = Reference()
    check_against_eager(reference.compile(pool), pool, torch.randn(2, 2, 6, 7, 8, requires_grad=True))
    assert ([t.dtype for t in reference.saved], reference.calls) == (saved, {})


@pytest.mark.parametrize("seed", [1, 2, 4, 5, 7, 8])
def test_the_ops_that_number_taps_agree_with_their_fallbacks(seed):
    rank, window, shape = drawn(seed, dilated=True)
    window = [window[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]

    def numbered(x):
        y, chosen = torch.ops.fusile.max_pool(x, *window)
        return y, chosen, torch.ops.fusile.max_pool_backward((y > 0) + 1.5, x, *window, chosen)

    x = ties(*shape, device="cpu")
    y, indices = getattr(aten, f"max_pool{rank}d_with_indices")(x, *window)
    grad = getattr(aten, f"max_pool{rank}d_with_indices_backward")((y > 0) + 1.5, x, *window, indices)
    assert torch.equal(by_reference(numbered, x)[-1], grad)


def test_a_global_average_of_channels_last_images_makes_no_call():
    def fn(x):
        return F.adaptive_avg_pool2d(x.relu(), 1).flatten(1)

    compiled = Compilation(fn)
    check_against_eager(
        compiled, fn, normal(3, 16, 7, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    )
    assert (compiled.calls, compiled.launches) == (set(), 2)


def test_a_sum_of_pooled_gradients_is_planned_with_room_for_its_windows():
    def fn(grad, x, indices):
        routed = torch.ops.aten.max_pool2d_with_indices_backward(grad, x, [3], [2], [1], [1], False, indices)
        return (routed.float() * x).sum((0, 2, 3))

    def empty(size, dtype=torch.bfloat16):
        return torch.empty(64, 64, size, size, dtype=dtype, device=DEVICE, memory_format=torch.channels_last)

    (runner,) = compile_traced(fn, empty(56), empty(112), empty(56, torch.int64)).runners.values()
    assert compile_cubin(runner.describe()[0][1], H100).spill_bytes <= Plan.harmless_spill
