"""Upsampling and its gradients against eager."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.reference_backend import Reference
from cases.window_cases import by_reference, in_kernels, with_gradient
from support import DEVICE, Compilation, check_against_eager, compile_traced, normal

from fusile.torch_api.patches import resampling
from fusile.torch_api.patches.mechanism import applied
from fusile.torch_api.patches.python_kernels import python_kernels

MODES = [("nearest", None), ("nearest-exact", None), *((m, a) for m in ("bilinear", "bicubic") for a in (False, True))]
SIZES = [
    {"scale_factor": 2},
    {"scale_factor": (0.5, 4)},
    {"scale_factor": (1.7, 0.6)},
    {"size": (21, 4)},
    {"size": (1, 97)},
    {"size": (7, 9)},
]


def whole_resampling():
    return applied(*python_kernels(resampling.whole_resampling(), lambda: True))


def resampler(mode, align_corners, **size):
    return partial(F.interpolate, mode=mode, align_corners=align_corners, **size)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(("mode", "align_corners"), MODES)
def test_images(mode, align_corners, size):
    dtype = torch.float32 if "nearest" in mode else torch.float64
    with whole_resampling():
        by_reference(with_gradient(resampler(mode, align_corners, **size)), torch.randn(1, 2, 7, 9, dtype=dtype))


@pytest.mark.parametrize(
    ("mode", "align_corners", "shape", "size"),
    [
        ("nearest", None, (5,), 16),
        ("nearest-exact", None, (3, 4, 5), (6, 3, 8)),
        ("linear", False, (1,), 5),
        ("linear", True, (1,), 5),
        ("linear", True, (3001,), 7003),
        ("trilinear", False, (3, 4, 5), (6, 3, 8)),
    ],
)
def test_other_ranks(mode, align_corners, shape, size):
    with whole_resampling():
        fn = with_gradient(resampler(mode, align_corners, size=size))
        by_reference(fn, torch.randn(2, 2, *shape, dtype=torch.float64))


@pytest.mark.parametrize(
    ("mode", "align_corners", "size"),
    [("nearest", None, (13, 27)), ("bilinear", False, (14, 18)), ("bicubic", True, (9, 5))],
)
def test_in_kernels(mode, align_corners, size):
    x = normal(2, 16, 7, 9).contiguous(memory_format=torch.channels_last)
    with whole_resampling():
        in_kernels(with_gradient(resampler(mode, align_corners, size=size)), x)


def test_nearest_positions_are_rounded_in_fp32():
    x = torch.arange(26.0, device=DEVICE).view(1, 1, 26)
    with whole_resampling():
        (got,) = in_kernels(resampler("nearest", None, size=22), x)
    assert got[0, 0, 11] == 12  # 11 * 26 / 22 is 13


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_a_fractional_factor_that_leaves_one_axis_as_long(mode):
    fn = with_gradient(resampler(mode, None, scale_factor=(1.2, 1.5)))
    x = normal(1, 2, 4, 6)
    with whole_resampling():
        torch.testing.assert_close(compile_traced(fn, x).run([x]), list(fn(x)))


def test_a_fractional_factor_that_doubles_an_axis():
    fn, x = with_gradient(resampler("nearest", None, scale_factor=2.1)), normal(1, 2, 8, 8)
    with whole_resampling():
        torch.testing.assert_close(compile_traced(fn, x).run([x]), list(fn(x)))


def test_dynamic_sizes():
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    compiled = Compilation(fn, dynamic=True)
    for shape in (2, 3, 5, 7), (3, 4, 8, 6):
        check_against_eager(compiled, fn, normal(*shape).requires_grad_())
    assert (len(compiled.graphs), compiled.calls) == (2, set())


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_with_a_scale_that_varies_the_gradient_is_a_call(mode):
    def fn(x, like):
        return F.interpolate(x, like.shape, mode=mode)

    reference = Reference()
    compiled = reference.compile(fn, dynamic=True)
    for shape, size in ((2, 3, 5, 7), (11, 9)), ((3, 4, 8, 6), (5, 13)):
        check_against_eager(compiled, fn, torch.randn(shape, requires_grad=True), torch.empty(size))
    assert (reference.count, list(reference.calls)) == (2, [f"aten.upsample_{mode}2d_backward"])


def test_inference_mode_and_what_tracing_leaves_behind():
    ops = torch.ops.aten.upsample_nearest2d
    fn, x, reference = resampler("nearest", None, scale_factor=2), torch.randn(1, 2, 3, 4), Reference()
    with torch.inference_mode():
        assert torch.equal(reference.compile(lambda x: fn(x))(x), fn(x))
    assert ops.default in [node.target for node in reference.graphs["inference"].graph.nodes]
    assert all(torch._C.DispatchKey.Autograd in op.py_kernels for op in (ops.vec, ops.default))


@pytest.mark.parametrize(
    ("mode", "rank"),
    [*((mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)), ("linear", 1), ("bicubic", 2)],
)
def test_an_empty_batch(mode, rank):
    def fn(x):
        return F.interpolate(x, scale_factor=3, mode=mode)

    x = torch.empty(0, 4, *[5] * rank, device=DEVICE, requires_grad=True)
    y = Compilation(fn)(x)
    assert (y.shape, torch.autograd.grad(y.sum(), x)[0].shape) == ((0, 4, *[15] * rank), x.shape)
