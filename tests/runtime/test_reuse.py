"""Dynamic sizes compile few kernels."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, Compilation, check_against_eager, integers, normal

from fusile.frontends.torch.saving.pickling import dumps, loads
from fusile.ir.device import TINY
from fusile.runtime.reuse import MOST_KERNELS

HEADS = 2


def block(x, gain, mixing, up, bias):
    """With attention written out, so that the length of a row is dynamic too."""
    batch, length, width = x.shape
    q, k, v = (F.layer_norm(x, (width,), gain) @ mixing).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    weights = (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1)
    x = x + (weights @ v).transpose(1, 2).reshape(x.shape)
    return x + F.gelu(F.rms_norm(x, (width,), gain) @ up + bias) @ up.t()


def kernels(runner):
    return len(runner.describe())


# In the emulator, small sizes on a tiny device meet the choices that large ones do on a GPU.
@pytest.mark.parametrize(
    ("width", "batches", "lengths", "count"), [(256, 33, 1025, 200) if ON_GPU else (16, 7, 90, 50)]
)
@pytest.mark.slow
def test_many_sizes_share_a_few_kernels(width, batches, lengths, count):
    shapes = (width,), (width, 3 * width), (width, 2 * width), (2 * width,)
    parameters = [(normal(*shape) / shape[0] ** 0.5).requires_grad_() for shape in shapes]
    for p in parameters:
        torch._dynamo.mark_static(p)
    compiled = Compilation(block, None if ON_GPU else TINY, dynamic=True)
    sizes = random.Random(0).sample([(b, n) for b in range(2, batches) for n in range(2, lengths)], count)
    for number, size in enumerate(sizes):
        x = torch.randn(*size, width, device=DEVICE, requires_grad=True)
        if ON_GPU or number % 25 == 0:
            got, want = (
                [y := f(x, *parameters), *torch.autograd.grad(y.square().mean(), [x, *parameters])]
                for f in (compiled, block)
            )
            for a, b in zip(got, want, strict=True):
                assert (a - b).norm() <= 1e-4 * b.norm()
        else:
            compiled(x, *parameters).sum().backward()
    assert len(compiled.graphs) == 2
    assert compiled.calls <= {"aten.mm", "aten.bmm"}
    assert 1 < max(map(kernels, compiled.runners)) <= MOST_KERNELS == 4


def test_the_last_kernel_is_right_at_every_size():
    def fn(x):
        return x.softmax(1)

    compiled = Compilation(fn, TINY, dynamic=True)
    for shape in (900, 16), (800, 36), (300, 130), (90, 777), (5, 9001), (3, 2), (2, 70_000):
        check_against_eager(compiled, fn, normal(*shape))
    assert list(map(kernels, compiled.runners)) == [MOST_KERNELS]


@pytest.mark.parametrize(
    ("fn", "earlier", "shape"),
    [
        (lambda x: x.cumsum(1), [(3, 8)], (4, 20_000)),
        (lambda x: x.sum(1), [(4, 100_000), (3, 9001), (5, 70_001)], (100_000, 3)),
    ],
    ids=["scan", "sum"],
)
def test_sizes_that_no_kernel_suits_get_their_own(fn, earlier, shape):
    compiled = Compilation(fn, dynamic=True)
    for x in (normal(*size).round() for size in (*earlier, shape)):
        before = len(compiled.plans)
        assert torch.equal(compiled(x), fn(x))
    assert len(compiled.plans) > before


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


def weighted_by_row_sums(x):
    """The reduction down the columns needs the results of the one along the rows."""
    return (x * x.amax(1, keepdim=True)).sum(0), x - x.amax(1, keepdim=True)


def normalized_columns(x):
    centred = x - x.amax(0)
    return centred, centred.sum(1)


def test_a_norms_backward_pass_is_one_kernel_for_rows_of_dynamic_length():
    compiled = Compilation(rms_norm, dynamic=True)
    for shape in (40, 64), (50, 56):
        check_against_eager(compiled, rms_norm, normal(*shape).requires_grad_(), normal(shape[1]).requires_grad_())
    assert compiled.launches == 2
    (plan,) = (variant.plan for variant in compiled.runners[-1].chosen)
    assert all(described == str(plan) or "finish" in s.name for described, s in compiled.runners[-1].describe())


@pytest.mark.parametrize(
    ("fn", "first", "outgrown"),
    [(weighted_by_row_sums, (300, 16), (3, 70_001)), (normalized_columns, (8, 4000), (9001, 6))],
    ids=["rows", "columns"],
)
def test_a_length_that_outgrows_the_registers_runs_in_two_halves(fn, first, outgrown):
    compiled = Compilation(fn, TINY, dynamic=True)
    for shape in first, outgrown, first:
        x = integers(*shape)
        torch.testing.assert_close(compiled(x), fn(x), rtol=0, atol=0)
    (runner,) = compiled.runners
    assert compiled.launches == len(runner.chosen) == 1
    assert len(runner.describe()) >= 3
    restored = loads(dumps(runner))
    assert restored.describe() == runner.describe()


@pytest.mark.slow
def test_many_lengths_of_a_norms_rows_share_a_few_kernels():
    compiled = Compilation(rms_norm, None if ON_GPU else TINY, dynamic=True)
    rng = random.Random(0)
    for _ in range(100 if ON_GPU else 25):
        rows, length = rng.randrange(2, 300), round(2 ** rng.uniform(1, 17 if ON_GPU else 11))
        x, weight = normal(rows, length).requires_grad_(), normal(length).requires_grad_()
        check_against_eager(compiled, rms_norm, x, weight)
    assert len(compiled.graphs) == 2
    assert max(map(kernels, compiled.runners)) <= 3 * MOST_KERNELS  # The segment has that many, and so has each half.


def test_a_length_is_known_to_hold_whole_vectors_if_an_operand_is_broadcast_along_it():
    def fn(x, scale):
        return x * scale[:, None]

    compiled = Compilation(fn, dynamic=True)
    for shape in (5, 64), (3, 72), (7, 9):
        check_against_eager(compiled, fn, normal(*shape), normal(shape[0]))
    (runner,) = compiled.runners
    assert [variant.factors for variant in runner.chosen] == [(1, 4), (1, 1)]
