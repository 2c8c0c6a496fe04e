"""`options={"batch_invariant": True}`."""

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, assert_as_accurate, check_against_eager, normal

from fusile.ir.device import TINY
from fusile.options import Options


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("FUSILE_BATCH_INVARIANT", "1")


def rms_norm(x):
    return F.rms_norm(x, x.shape[-1:], x.new_ones(x.shape[-1:]))


def in_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def batch_fastest(x):
    return x.t().contiguous().t()


# A function, the shape of one row, its type, and the layout of the batch.
CASES = {
    "short sum": (lambda x: x.sum(1), [23], torch.float32, None),
    "long sum": (lambda x: x.sum(1), [9001], torch.float32, None),
    "softmax": (lambda x: x.softmax(1), [1003], torch.float32, None),
    "layer norm": (lambda x: F.layer_norm(x, [100]), [100], torch.float32, None),
    "rms norm": (rms_norm, [3, 2048], torch.float64, None),
    "products": (lambda x: (x.float() * x[:, :1].float()).sum(2), [16, 256], torch.bfloat16, None),
    "inner softmax": (lambda x: x.softmax(1), [70, 9], torch.float32, None),
    "group norm": (lambda x: F.group_norm(x, 2), [8, 9, 9], torch.float32, in_channels_last),
    "rows and columns": (lambda x: (x - x.mean(2, True)).sum(1), [40, 48], torch.float32, None),
    "a copy in between": (
        lambda x: (x[:, -1].contiguous() - x[:, -1].amax(1, True)).exp().sum(1),
        [2, 1000],
        torch.float32,
        None,
    ),
    "strided rows": (lambda x: x.var(1), [300], torch.float32, batch_fastest),
}


def differing(name, dynamic=False):
    """The batches, cut from a larger one, in which some row has other bits."""
    fn, shape, dtype, lay_out = CASES[name]
    x = (lay_out or torch.clone)(normal(40, *shape, dtype=dtype))
    compiled = Compilation(fn, TINY, dynamic)
    whole = compiled(x)
    if Options.parse().batch_invariant:
        assert_as_accurate(whole, fn(x), fn(x.double()))
    found = [part for part in (slice(3, 4), slice(1, 4)) if not torch.equal(compiled(x[part].clone()), whole[part])]
    assert compiled.launches and not compiled.calls
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_row_has_the_same_bits_in_any_batch(name):
    assert not differing(name)


@pytest.mark.parametrize("name", ["long sum", "softmax"])
def test_with_dynamic_sizes(name):
    assert not differing(name, dynamic=True)


def test_without_the_option_the_bits_differ(monkeypatch):
    monkeypatch.delenv("FUSILE_BATCH_INVARIANT")
    assert differing("long sum")


def test_earlier_lengths_do_not_change_the_bits():
    def softmax(x):
        return x.softmax(1)

    rows = [normal(3, n) for n in (1000, 1030, 20, 40, 70, 300, 5000, 1020)]
    forwards, backwards = (Compilation(softmax, TINY, dynamic=True) for _ in range(2))
    results = [forwards(x) for x in rows]
    assert all(torch.equal(backwards(x), y) for x, y in zip(rows[::-1], results[::-1], strict=True))


def test_gradients_are_right_and_those_of_rows_are_invariant():
    def norm(x, w):
        return F.layer_norm(x, w.shape, w)

    x, w, upstream = normal(30, 200).requires_grad_(), normal(200).requires_grad_(), normal(30, 200)
    compiled = Compilation(norm, TINY)
    check_against_eager(compiled, norm, x, w)
    row = x[:1].detach().requires_grad_()
    whole, alone = (torch.autograd.grad(compiled(t, w), t, upstream[: len(t)])[0] for t in (x, row))
    assert torch.equal(whole[:1], alone)
