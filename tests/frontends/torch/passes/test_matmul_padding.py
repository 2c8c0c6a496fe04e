"""Padding of matrix products whose rows are not aligned."""

import itertools

import pytest
import torch
from cases.reference_backend import EMULATOR
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.aten.rules import matmul
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call, IndexMap


def products(fusion):
    return [op for op in fusion.ops if isinstance(op, Call)]


def on_gpu(fn, *shapes, dtype=torch.bfloat16):
    with FakeTensorMode():
        graph = make_fx(fn)(*(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes))
    fusion, _ = translate(graph, EMULATOR)
    fusion.verify()
    return fusion


@pytest.mark.parametrize(("m", "k", "n"), [(16, 24, 13), (16, 21, 8), (11, 24, 8), (11, 21, 13)])
def test_padded_products_are_aligned_and_right(monkeypatch, m, k, n):
    def fn(a, b, at, bt, bias):
        results = [x @ y for x, y in itertools.product((a, at.t()), (b, bt.permute(1, 0)))]
        results += [torch.addmm(c, a, b, beta=2, alpha=-1) for c in (bias, bias[0], bias[:, :1], bias[0, 0])]
        return [*results, a[:, :8] @ b[:8]]

    monkeypatch.setattr(matmul, "LEAST_WORK", 0)
    monkeypatch.setattr(matmul, "WORK_PER_COPY", 0)
    args = [torch.randint(-2, 3, shape).bfloat16() for shape in [(m, k), (k, n), (k, m), (n, k), (m, n)]]
    fusion, _ = translate(make_fx(fn, tracing_mode="fake")(*args), EMULATOR)
    fusion.verify()
    torch.testing.assert_close(evaluate(fusion, args), fn(*args), rtol=0, atol=0, check_stride=True)
    for call in products(fusion):
        assert all(max(s.value for s in t.strides) % 8 == 0 for t in (*call.args[-2:], call.out))


def test_the_two_gradients_of_gpt2s_head_share_one_padded_copy():
    fusion = on_gpu(lambda g, w, x: [g @ w.t().t(), g.t() @ x], (16384, 50257), (50257, 768), (16384, 768))
    first, second = (call.args[0] for call in products(fusion))
    assert [n.value for n in first.shape] == [16384, 50304]
    transpose = fusion.producers[second]
    assert isinstance(transpose, IndexMap) and transpose.alias and transpose.source is first


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "dtype"),
    [
        (16384, 768, 50304, torch.bfloat16),
        (16384, 768, 50257, torch.float32),
        (64, 768, 50257, torch.bfloat16),
        (16384, 16, 50257, torch.bfloat16),
        (1000, 1000, 1001, torch.bfloat16),
    ],
)
def test_padding_that_would_not_pay_is_left_out(tokens, width, vocabulary, dtype):
    fusion = on_gpu(lambda x, w: [x @ w], (tokens, width), (width, vocabulary), dtype=dtype)
    assert [(isinstance(op, Call), op.reason) for op in fusion.ops] == [(True, "library op")]
