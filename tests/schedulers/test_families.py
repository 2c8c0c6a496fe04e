"""Every family of kernels, planned for a tiny device so that small ragged tensors take every path."""

import pytest
import torch
import torch.nn.functional as F
from schedulers.pinning import choose_plans
from support import DEVICE, Compilation, check_against_eager, checkerboard, normal

from fusile.ir.device import TINY
from fusile.schedulers.column.plan import ColumnPlan

BF16 = torch.bfloat16


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def rms_norm(x, weight):
    scale = torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (wide(x) * scale).to(x.dtype)


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rope(x, cos, sin):
    heads = x.transpose(1, 2)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat((-high, low), -1) * sin


def cross_entropy(logits, labels):
    return F.cross_entropy(wide(logits), labels)


def trained(*shapes, dtype=BF16):
    return [normal(*shape, dtype=dtype).requires_grad_() for shape in shapes]


ROWS = [(37, 2), (19, 24), (9, 77), (5, 256), (7, 1000), (3, 2051), (3, 4104), (2, 9000)]
NORMALIZATIONS = {
    "add_rms_norm": (add_rms_norm, lambda m, n: [(m, n), (m, n), (n,)]),
    "layer_norm": (layer_norm, lambda m, n: [(m, n), (n,), (n,)]),
    "softmax": (lambda x: x.softmax(-1), lambda m, n: [(m, n)]),
}


@checkerboard(name=NORMALIZATIONS, dtype=[BF16, torch.float32], shape=ROWS)
def test_normalizations(name, dtype, shape):
    (fn, shapes), (rows, width) = NORMALIZATIONS[name], shape
    compiled = Compilation(fn, TINY)
    args = trained(*shapes(rows, width), dtype=dtype)
    if width == 2:  # two values normalize to -1 and 1, with a gradient of mere noise, unless they are near epsilon
        for x in (x for x in args if x.dim() == 2):
            x.detach().mul_(2**-11)
    check_against_eager(compiled, fn, *args)
    assert not compiled.calls


@checkerboard(
    shape=[(3, 5, 7), (130, 6, 16), (2, 900, 3), (4, 33, 264)],
    axes=[(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)],
)
def test_reductions_over_any_axes(shape, axes):
    def fn(x, y):
        return (x * y).sum(axes), x.amax(axes), *torch.var_mean(x, axes), x + y

    compiled = Compilation(fn, TINY)
    check_against_eager(compiled, fn, normal(*shape, dtype=torch.float16), normal(shape[-1], dtype=torch.float16))
    assert not compiled.calls


def channels_last(*shape):
    x, weight, bias = trained(shape, shape[1:2], shape[1:2])
    return [x.detach().contiguous(memory_format=torch.channels_last).requires_grad_(), weight, bias]


def labelled(tokens, vocabulary):
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    labels[1] = -100
    return [*trained((tokens, vocabulary)), labels]


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 4, weight, bias))


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).tanh()


PIECES = {
    "bias_gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), lambda: trained((301, 72), (72,))),
    "bias_gelu_odd": (lambda x, b: F.gelu(x + b), lambda: trained((301, 37), (37,))),
    "swiglu": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], lambda: trained((3, 17, 96))),
    "rope": (rope, lambda: [*trained((2, 9, 3, 32)), normal(9, 32, dtype=BF16), normal(9, 32, dtype=BF16)]),
    "cross_entropy": (cross_entropy, lambda: labelled(11, 211)),
    "cross_entropy_wide": (cross_entropy, lambda: labelled(5, 9001)),
    "group_norm": (group_norm, lambda: trained((3, 40, 6, 6), (40,), (40,))),
    "group_norm_channels_last": (group_norm, lambda: channels_last(3, 40, 9, 9)),
    "batch_norm": (batch_norm, lambda: trained((5, 12, 7, 7), (12,), (12,))),
    "batch_norm_channels_last": (batch_norm, lambda: channels_last(9, 24, 10, 10)),
    "softmax_first_axis": (lambda x: x.softmax(0), lambda: trained((67, 40))),
    "softmax_middle_axis": (lambda x: x.softmax(1), lambda: trained((3, 19, 24))),
    "transpose": (lambda x, y: (x.t() + y).contiguous(), lambda: trained((72, 136), (136, 72))),
    "transpose_odd": (lambda x, y: (x.t() * y).contiguous(), lambda: trained((67, 45), (45, 67))),
    "own_transpose": (lambda x: x + x.t(), lambda: trained((40, 40))),
    "outer_product": (lambda v: v[:, None] * v[None, :], lambda: trained((45,))),
    "scalar": (lambda x, y: x * y + 1, lambda: trained((), ())),
    "pad_and_flip": (lambda x: F.pad(x.flip(1), (3, -2, 1, 0), value=2.0).exp(), lambda: trained((9, 21))),
    "one_long_row": (lambda x: x / x.abs().sum(), lambda: trained((70001,), dtype=torch.float32)),
}


@checkerboard(name=PIECES, device=[pytest.param(TINY, id="tiny"), pytest.param(None, id="real")])
def test_pieces_of_models(name, device):
    fn, make = PIECES[name]
    compiled = Compilation(fn, device)
    check_against_eager(compiled, fn, *make())
    assert not compiled.calls


@pytest.mark.parametrize("shape", [(16, 16), (17, 300), (256, 16), (16, 40)])
@pytest.mark.parametrize("dtype", [torch.int8, BF16, torch.float64])
def test_transposes_smaller_than_a_tile(shape, dtype):
    x = (normal(3, *shape) * 30).to(dtype)
    compiled = Compilation(lambda x: x.mT.contiguous())
    assert torch.equal(compiled(x), x.mT)
    assert [type(plan).__name__ for plan in compiled.plans] == ["TransposePlan"]


def test_the_pieces_of_a_concatenated_gradient_are_stored_by_the_kernel_that_computes_them():
    def lstm_cell(gates, cell):
        entry, candidate, output, forget = gates.chunk(4, 1)
        cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
        return output.sigmoid() * cell.tanh(), cell

    compiled = Compilation(lstm_cell)
    check_against_eager(compiled, lstm_cell, *trained((9, 4 * 40), (9, 40)))
    assert compiled.launches == 2


def test_a_thread_that_has_a_column_to_itself_sums_it_in_batches():
    """After the first row, a running sum is too large to notice a single one, but it notices two or more."""
    x = torch.ones(400, 8, device=DEVICE)
    x[0] = 2.0**24
    first = Compilation(lambda x: x.sum(0))
    first(x)
    alone = ColumnPlan(vector_width=1, threads_across=32, threads_per_column=1, unroll=8)
    got = Compilation(lambda x: x.sum(0), pinned_plans=choose_plans(first.graphs, lambda _: [alone]))(x)
    assert got.tolist() == [2**24 + 392] * 8  # Only the seven ones of the first batch are lost.
