"""Depthwise and other narrow convolutions are generated, forward and backward."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, Compilation, check_against_eager, compile_traced, integers, normal

from fusile.ir.ops import Call
from fusile.torch_api import decompositions

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gradients(convolve):
    """The result and all gradients, for an upstream gradient of small whole numbers."""

    def step(*operands):
        operands = [t.detach().requires_grad_() for t in operands]
        y = convolve(*operands)
        upstream = (torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape).to(y.dtype)
        return y.detach(), *torch.autograd.grad(y, operands, upstream)

    return step


def in_kernels(fn, *args, **options):
    compiled = compile_traced(fn, *args, **options)
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    return compiled.run(list(args))


def drawn_convolution(seed):
    """A convolution of any narrow geometry, and operands of whole numbers, whose sums are exact in any order."""
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 1, 2, 2, 2, 3]), draw.choice([1, 3, 4, 8])
    inputs, results = draw.choice([(1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (3, 2)])

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    window = each(1, 2, 3, 4, 7) if rank < 3 else each(1, 2, 3)
    stride, dilation, padding = each(1, 1, 1, 2, 3), each(1, 1, 1, 2, 3), each(0, 1, 2, 3)
    lengths = [max(n, (k - 1) * d + 1) for n, k, d in zip(each(1, 5, 8, 13, 16), window, dilation, strict=True)]
    x = integers(draw.choice([1, 2, 3]), groups * inputs, *lengths)
    x = channels_last(x) if draw.random() < 0.5 else x
    bias = [integers(groups * results)] if draw.random() < 0.5 else []
    if draw.random() < 0.25:
        extra = [draw.randrange(step) for step in stride]
        padding = [min(p, (k - 1) // 2) for p, k in zip(padding, window, strict=True)]

        def transposed(x, weight, bias=None):
            return TRANSPOSED[rank](x, weight, bias, stride, padding, extra, groups, dilation)

        return transposed, [x, integers(groups * inputs, results, *window), *bias]

    def convolve(x, weight, bias=None):
        return CONVOLVE[rank](x, weight, bias, stride, padding, dilation, groups)

    return convolve, [x, integers(groups * results, inputs, *window), *bias]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 30))])
def test_drawn_geometries(seed):
    convolve, operands = drawn_convolution(seed)
    step = with_gradients(convolve)
    exact = step(*(t.double() for t in operands))
    for got, want in zip(in_kernels(step, *operands), exact, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-6)


def causal(x, weight, bias):
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=x.shape[1])[..., : x.shape[-1]])


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_causal_convolution_saves_only_its_operands(dynamic):
    """The forward pass is one kernel. One more computes it again, and then all three gradients."""
    shapes = (3, 6, 64), (6, 1, 4), (6,)
    operands = [normal(*shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes]
    compiled = Compilation(causal, dynamic=dynamic)
    check_against_eager(compiled, causal, *operands)
    if dynamic:
        check_against_eager(compiled, causal, normal(5, 6, 301, dtype=torch.bfloat16).requires_grad_(), *operands[1:])
    assert not compiled.calls
    large = [t for t in compiled.allocated if len(t.shape) == 3 and t.shape[-1].hi >= 64]
    assert len(large) == 2, "only the result and the input's gradient are stored"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [3, 7])
def test_a_channels_last_layer_fuses_with_its_activation(size, dtype):
    def layer(x, weight, bias):
        return F.gelu(F.conv2d(x, weight, bias, padding=size // 2, groups=16))

    x = channels_last(normal(2, 16, 14, 14, dtype=dtype))
    operands = x, normal(16, 1, size, size, dtype=dtype), normal(16, dtype=dtype)
    inference = Compilation(layer)
    check_against_eager(inference, layer, *operands)
    assert inference.launches == 2, "one kernel transposes the weight, and one does the rest"
    training = Compilation(layer)
    check_against_eager(training, layer, *(t.requires_grad_() for t in operands))
    assert not inference.calls and not training.calls


@pytest.mark.parametrize("size", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_the_padding_is_not_multiplied(size):
    """An infinite weight or gradient gives an infinity where it meets the input, and nothing where it meets padding."""

    def step(x, weight, upstream):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = F.conv1d(x, weight, padding=size // 2, groups=2)
        return y.detach(), *torch.autograd.grad(y, (x, weight), upstream)

    x, weight, upstream = (torch.ones(shape, device=DEVICE) for shape in ((1, 2, 16), (2, 1, size), (1, 2, 16)))
    weight[0, 0, 0] = upstream[0, 1, 0] = torch.inf
    y, dx, dweight = in_kernels(step, x, weight, upstream)
    half = size // 2
    assert y[0, 0].isinf().tolist() == [False] * half + [True] * (16 - half)
    assert dx[0, 0].isinf().tolist() == [True] * (16 - half) + [False] * half
    assert dweight[1, 0].isinf().tolist() == [False] * half + [True] * (size - half)
    assert not any(t.isnan().any() for t in (y, dx, dweight))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_padding_is_multiplied_where_cudnn_would(size, monkeypatch):
    """On a GPU, eager gives a channels-last convolution to cuDNN. Without one, the test claims that it does."""
    if not ON_GPU:
        monkeypatch.setattr(decompositions, "convolves_with_cudnn", lambda *_: True)
    x, weight = channels_last(torch.ones(2, 8, 5, 6, device=DEVICE)), torch.ones(8, 1, size, size, device=DEVICE)
    weight[0, 0, 0, 0] = torch.inf
    (y,) = in_kernels(lambda x, weight: F.conv2d(x, weight, padding=1, groups=8), x, weight)
    assert y[:, 0, 0].isnan().all() and y[:, 0, :, 0].isnan().all()
    assert y[:, 0, 1:, 1:].isinf().all() and y[:, 1:].isfinite().all()


def test_a_nan_reaches_only_its_own_windows():
    x, weight = torch.ones(1, 2, 9, 16, device=DEVICE), torch.zeros(2, 1, 3, 3, device=DEVICE)
    x[0, 1, 4, 7] = torch.nan
    (y,) = in_kernels(lambda x, weight: F.conv2d(x, weight, padding=1, groups=2), x, weight)
    expected = torch.zeros_like(x)
    expected[0, 1, 3:6, 6:9] = torch.nan
    torch.testing.assert_close(y, expected, equal_nan=True)


@pytest.mark.slow
def test_the_number_of_groups_stays_dynamic():
    """Each image has a filter of its own, so the batch becomes the groups."""

    def filtered(images, filters):
        return F.conv2d(images[None], filters[:, None], padding=1, groups=images.shape[0])

    compiled = Compilation(filtered, dynamic=True)
    for batch in 4, 5, 9:
        operands = integers(batch, 10, 12).requires_grad_(), integers(batch, 3, 3).requires_grad_()
        check_against_eager(compiled, filtered, *operands)
    assert (len(compiled.graphs), compiled.calls) == (2, set())


def test_a_wide_convolution_stays_with_the_library():
    compiled = Compilation(F.conv1d)
    compiled(normal(2, 8, 9), normal(8, 8, 3))
    assert "64 pairs of channels" in compiled.reasons["aten.convolution"]


def test_an_empty_batch():
    def layer(x, weight):
        return F.conv1d(x, weight, padding=1, groups=4)

    assert Compilation(layer)(normal(0, 4, 9), normal(4, 1, 3)).shape == (0, 4, 9)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["type", "bias", "channels"])
def test_what_eager_refuses_is_refused(fault):
    x, weight = normal(2, 6 if fault == "channels" else 4, 9), normal(4, 1, 3)
    operands = x, weight.double() if fault == "type" else weight, normal(1 if fault == "bias" else 4)
    with pytest.raises(RuntimeError):
        Compilation(lambda *t: F.conv1d(*t, groups=4))(*operands)
