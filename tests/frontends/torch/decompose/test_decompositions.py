"""The composites: their values, gradients and layouts, and what the partitioner saves for them."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases.reference_backend import EMULATOR, Reference
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.decompose.decompositions import decompositions
from fusile.ir.ops import leaves

aten = torch.ops.aten


def t(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def nhwc(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last).requires_grad_()


def statistics(channels):
    return torch.randn(channels, dtype=torch.float64), torch.rand(channels, dtype=torch.float64) + 0.5


def labels(*shape):
    return torch.randint(7, shape).index_fill(0, torch.tensor(1), -100)


def cross_entropies(x, y, w):
    return [F.cross_entropy(x, y, k, reduction=r) for r in ("none", "mean", "sum") for k in (None, w)]


def cudnn_batch_norm(x, w, b, mean, variance):
    if not torch.compiler.is_compiling():
        return F.batch_norm(x, mean, variance, w, b, True)
    return aten.cudnn_batch_norm(x, w, b, mean, variance, True, 0.1, 1e-5)[0]


COMPOSITES = {
    "softmax": (lambda x: (x.softmax(-1), x.mT.softmax(0), x.log_softmax(1)), lambda: [t(4, 5, 7)]),
    "safe_softmax": (
        lambda x, mask: aten._safe_softmax(x.masked_fill(mask, -math.inf), -1),
        lambda: [t(5, 7), torch.ones(5, 7, dtype=torch.bool).triu()],
    ),
    "cross_entropy": (cross_entropies, lambda: [t(5, 7), labels(5), statistics(7)[1]]),
    "cross_entropy_2d": (cross_entropies, lambda: [t(3, 7, 4, 5), labels(3, 4, 5), statistics(7)[1]]),
    "nll_of_other_axis": (
        lambda x, y: (F.nll_loss(x.log_softmax(0), y), F.cross_entropy(x, y, label_smoothing=0.1)),
        lambda: [t(5, 7), labels(5)],
    ),
    "vector_norm": (
        lambda x: (F.normalize(x, dim=-1), x.norm(), x.norm(1, (0, 2), True), x.mT.norm(math.inf, 1)),
        lambda: [t(4, 5, 7)],
    ),
    "other_norms": (
        lambda x: (x.norm(3, 1), x.norm(-math.inf), x.norm(0.5, (0, 2)), x.norm(0, 1) * x[:, 0], x.dist(x[0] + 1, 1.5)),
        lambda: [t(4, 5, 7)],
    ),
    "weight_norm": (
        lambda v, g, h: (torch._weight_norm(v, g, 0), torch._weight_norm(v, h, 2)),
        lambda: [t(4, 5, 7), t(4, 1, 1), t(1, 1, 7)],
    ),
    "layer_norm": (
        lambda x, w, b: (
            F.layer_norm(x, w.shape, w, b),
            F.layer_norm(x.mT, [x.shape[1]]),
            F.layer_norm(x[0], w.shape, None, b),
        ),
        lambda: [t(4, 5, 7), t(5, 7), t(5, 7)],
    ),
    "group_norm": (
        lambda x, w, b: (
            F.group_norm(x, 2, w, b),
            F.group_norm(x.flatten(2), 3),
            F.group_norm(x[..., 0, 0], 2, w),
        ),
        lambda: [t(3, 6, 4, 5), t(6), t(6)],
    ),
    "group_norm_nhwc": (lambda x, w, b: F.group_norm(x, 2, w, b), lambda: [nhwc(3, 6, 4, 5), t(6), t(6)]),
    "batch_norm": (
        lambda x, y, w: (
            F.batch_norm(x, None, None, training=True),
            F.batch_norm(y, None, None, w, None, True),
        ),
        lambda: [t(3, 6, 4), t(5, 6), t(6)],
    ),
    "running_batch_norm": (
        lambda x, w, b, mean, variance: F.batch_norm(x, mean, variance, w, b, True, 0.3),
        lambda: [nhwc(3, 6, 4, 5), t(6), t(6), *statistics(6)],
    ),
    "frozen_batch_norm": (
        lambda x, w, b, mean, variance: F.batch_norm(x, mean, variance, w, b),
        lambda: [nhwc(3, 6, 4, 5), t(6), t(6), *statistics(6)],
    ),
    "cudnn_batch_norm": (cudnn_batch_norm, lambda: [t(3, 6, 4, 5), t(6), t(6), *statistics(6)]),
}


def run(fn, make):
    """The results, the gradients, and the arguments afterwards."""
    torch.manual_seed(0)
    args = make()
    results = list(leaves(fn(*args)))
    weights = [torch.randn(r.shape, dtype=r.dtype) for r in results]
    return results, torch.autograd.grad(results, [a for a in args if a.requires_grad], weights), args


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [(name, False) for name in COMPOSITES] + [("group_norm_nhwc", True), ("running_batch_norm", True)],
)
def test_composite(name, dynamic):
    fn, make = COMPOSITES[name]
    reference = Reference()
    got, want = run(reference.compile(fn, dynamic), make), run(fn, make)
    torch.testing.assert_close(got, want)
    assert [r.stride() for r in got[0]] == [r.stride() for r in want[0]]
    assert {name for name, why in reference.calls.items() if why != "empty tensor"} <= {"aten.copy_"}


def test_fused_rms_norm():
    """The CPU has no such kernels, so the two decompositions are called directly."""
    table, x, w, grad = decompositions(EMULATOR), t(4, 5, 7), t(7), t(4, 5, 7)
    want = F.rms_norm(x, [7], w)
    got, rstd = table[aten._fused_rms_norm.default](x, [7], w, None)
    gradients = table[aten._fused_rms_norm_backward.default](grad, x, [7], rstd, w, [True, True])
    torch.testing.assert_close((got, gradients), (want, torch.autograd.grad(want, [x, w], grad)))


@pytest.mark.parametrize("x", [torch.ones(3, 0), torch.ones(3, 4, device="meta")])
def test_an_op_that_would_not_be_generated_stays_whole(x):
    graph = make_fx(lambda x: x.softmax(1), decompositions(EMULATOR))(x).graph
    assert graph.find_nodes(op="call_function", target=aten._softmax.default)


def low(*shape):
    return t(*shape, dtype=torch.bfloat16)


def rms_norm(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rope(x, cos, sin):
    x = x.transpose(1, 2)
    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin


def image():
    return [nhwc(8, 16, 6, 6, dtype=torch.bfloat16), low(16), low(16)]


# The function, its arguments, and how many 16-bit tensors of the first argument's size it may save.
SAVING = {
    "rms_norm": (rms_norm, lambda: [low(32, 64), low(64)], 1),
    "add_rms_norm": (
        lambda x, r, w: (rms_norm(x + r, w), x + r),
        lambda: [low(32, 64), low(32, 64), low(64)],
        1,
    ),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [64], w, b), lambda: [low(32, 64), low(64), low(64)], 1),
    "bias_gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), lambda: [low(32, 64), low(64)], 1),
    "swiglu": (lambda a, b: F.silu(a) * b, lambda: [low(32, 64), low(32, 64)], 2),
    "softmax": (lambda x: x.softmax(-1), lambda: [low(32, 64)], 1),
    "cross_entropy": (lambda x, y: F.cross_entropy(x.float(), y), lambda: [low(32, 64), labels(32)], 1),
    "rope": (rope, lambda: [low(4, 6, 8, 16), low(6, 16).detach(), low(6, 16).detach()], 0),
    "group_norm_silu": (lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), image, 1),
    "contiguous_group_norm": (lambda x, w, b: F.silu(F.group_norm(x.contiguous(), 4, w, b)), image, 1),
    "batch_norm_relu": (lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True)), image, 1),
}


@pytest.mark.parametrize("name", SAVING)
def test_saves_only_16_bit_tensors_and_statistics(name):
    fn, make, count = SAVING[name]
    reference, args = Reference(), make()
    reference.compile(fn)(*args)
    large = [saved.dtype for saved in reference.saved if saved.numel() > args[0].numel() // 16]
    assert large == [torch.bfloat16] * count
    assert reference.calls == {}


def test_a_final_relu_and_a_detached_result():
    def fn(x):
        y = (x * 2).relu()
        return y, y.detach()

    x = torch.tensor([-1.0, 0.0, 3.0, math.nan], requires_grad=True)
    got, want = Reference().compile(fn)(x), fn(x)
    assert [y.requires_grad for y in got] == [True, False]
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (got, want)))
