"""A convolution's bias is added in a generated kernel only where that keeps eager's bits."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, Compilation, normal
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.decompose.decompositions import decompositions
from fusile.options import Options
from fusile.torch_api import decompositions as torch_decompositions

aten = torch.ops.aten


@pytest.fixture
def cudnn(monkeypatch):
    """Without a GPU, claim that cuDNN is used. PyTorch is still asked, so that the question itself is tested."""
    ask = torch_decompositions.convolves_with_cudnn
    if not ON_GPU:
        monkeypatch.setattr(torch_decompositions, "convolves_with_cudnn", lambda *arguments: not ask(*arguments))


def calls(function, inputs, target):
    graph = make_fx(function, decompositions(Options.parse()), tracing_mode="fake")(*inputs).graph
    return [node.args for node in graph.find_nodes(op="call_function", target=target)]


CASES = {
    "channels_last": (F.conv2d, (2, 8, 6, 6), (8, 8, 3, 3), torch.channels_last, False),
    "transposed": (F.conv_transpose1d, (2, 4, 9), (4, 8, 3), torch.contiguous_format, False),
    "dynamic": (F.conv2d, (2, 3, 7, 6), (8, 3, 3, 3), torch.contiguous_format, True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bias_and_its_gradient_leave_the_library(cudnn, case):
    convolve, image, filters, memory_format, dynamic = CASES[case]
    x, weight = (normal(*shape).double().contiguous(memory_format=memory_format) for shape in (image, filters))
    inputs = [t.requires_grad_() for t in (x, weight, normal(8).double())]

    def layer(*operands):
        return convolve(*operands).tanh()

    def step(run, *operands):
        y = run(*operands)
        return y, *torch.autograd.grad(y.sum(), operands)

    [forward] = calls(layer, inputs, aten.convolution.default)
    [backward] = calls(lambda x, w, b: step(layer, x, w, b), inputs, aten.convolution_backward.default)
    assert forward[2] is None and backward[-1] == [True, True, False]
    compiled = Compilation(layer, dynamic=dynamic)
    torch.testing.assert_close(step(compiled, *inputs), step(layer, *inputs), check_stride=True)


def test_the_gradient_of_the_bias_alone_needs_no_convolution():
    def gradient(x, weight, bias):
        return torch.autograd.grad(F.conv2d(x, weight, bias).square().sum(), bias)

    inputs = normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(4).requires_grad_()
    assert not calls(gradient, inputs, aten.convolution_backward.default)


def whole(*shape):
    return torch.randint(-30, 31, shape).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_result_has_eagers_bits(groups, memory_format):
    """On a GPU, the contiguous depthwise convolution is ATen's own kernel, and the other three are cuDNN's.

    The sums of these whole numbers are exact in any order, but too large for bf16, so only their rounding can differ.
    """
    shapes = (2, 16, 6, 6), (16, 16 // groups, 3, 3)
    x, weight = (whole(*shape).contiguous(memory_format=memory_format) for shape in shapes)
    inputs = x, weight, whole(16) / 4

    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias, groups=groups).relu()

    [arguments] = calls(layer, inputs, aten.convolution.default)
    assert (arguments[2] is None) == (ON_GPU and (groups == 1 or memory_format == torch.channels_last))
    assert torch.equal(Compilation(layer)(*inputs), layer(*inputs))
