"""`scaled_dot_product_attention` is written in attention's ops wherever it is called, and keeps eager's meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_graphs import Traced, heads
from fuzzing.attention_references import repeated
from support import DEVICE, Compilation, check_against_eager, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

sdpa = F.scaled_dot_product_attention
QUERIES, KEYS = 20, 28


@pytest.fixture
def _eager_rounds_its_weights():
    """Where eager has no fused kernel it computes in fp32, but every fused kernel rounds the weights to 16 bits."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    yield
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def operands(batch=(2,), kv_batch=None, query_heads=(4,), kv_heads=(4,), value_size=16):
    kv = (*(batch if kv_batch is None else kv_batch), *kv_heads, KEYS)
    shapes = (*batch, *query_heads, QUERIES, 16), (*kv, 16), (*kv, value_size)
    return [normal(*shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes]


def visible(*shape):
    mask = normal(*shape) > -0.5
    mask[..., 0] = True
    return mask


def bias(*shape):
    return normal(*shape, dtype=torch.bfloat16).requires_grad_()


class Inside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, mask):
        return sdpa(q, k, v, mask)

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None, None


CASES = {
    "a boolean mask": (sdpa, lambda: [*operands(), visible(2, 1, QUERIES, KEYS)]),
    "a learned bias": (lambda *x: sdpa(*x, scale=0.5), lambda: [*operands(value_size=24), bias(1, 4, QUERIES, KEYS)]),
    "a transposed mask": (
        lambda q, k, v, m: sdpa(q, k, v, m.t()),
        lambda: [*operands(), visible(QUERIES, KEYS).t().contiguous()],
    ),
    "causal with unequal lengths": (lambda *x: sdpa(*x, is_causal=True), operands),
    "grouped heads": (lambda *x: sdpa(*x, enable_gqa=True), lambda: operands(kv_heads=(2,))),
    "shared keys": (sdpa, lambda: operands(kv_batch=(1,), kv_heads=(1,))),
    "two axes": (sdpa, lambda: [*operands((), query_heads=(), kv_heads=()), visible(QUERIES, KEYS)]),
    "three axes": (sdpa, lambda: [*operands(()), bias(4, 1, KEYS)]),
    "an overwritten result": (lambda *x: sdpa(*x).mul_(2), lambda: operands((2, 3))),
    "five axes": (sdpa, lambda: [*operands((2, 3)), visible(3, 1, QUERIES, KEYS)]),
    "token by token": (sdpa, lambda: [heads(2, 4, n, 16).requires_grad_() for n in (QUERIES, KEYS, KEYS)]),
    "in a checkpoint": (
        lambda *x: checkpoint(sdpa, *x, use_reentrant=False),
        lambda: [*operands(), visible(QUERIES, KEYS)],
    ),
}


@pytest.mark.usefixtures("_eager_rounds_its_weights")
@pytest.mark.parametrize("name", CASES)
def test_results_gradients_and_strides_are_eagers(name):
    function, make = CASES[name]
    inputs, traced = make(), Traced(function, attention="generated")
    check_against_eager(traced, function, *inputs)
    assert traced(*inputs).stride() == function(*inputs).stride()
    assert traced.count("fusile.attend") and traced.count("fusile.mix") == 3
    assert not traced.library_calls and not traced.saves_shape(QUERIES, KEYS, but=inputs[3:])


def test_a_fully_masked_row_gives_zeros():
    q, k, v = operands()
    mask = visible(QUERIES, KEYS)
    mask[3] = False
    out = Traced(sdpa)(q, k, v, mask)
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert not out[:, :, 3].any() and not gradients[0][:, :, 3].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_attention_is_found_in_a_module_under_autocast():
    module = torch.nn.MultiheadAttention(32, 2, batch_first=True, device=DEVICE)
    x, padding = normal(2, QUERIES, 32), ~visible(2, QUERIES)

    def model(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return module(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    traced = Traced(model)
    torch.testing.assert_close(traced(x), model(x), atol=2**-7, rtol=2**-6)
    assert traced.count("fusile.attend") == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attention_is_found_in_an_autograd_function(mode):
    q, k, v = operands()
    traced = Traced(Inside.apply if mode is torch.inference_mode else lambda *x: Inside.apply(*x))
    with mode():
        traced(q, k.detach(), v.detach(), visible(QUERIES, KEYS))
    assert traced.count("fusile.attend") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("_eager_rounds_its_weights")
def test_one_graph_serves_dynamic_lengths():
    traced = Traced(lambda *x: sdpa(*x, dropout_p=1e-9), dynamic=True)
    for queries, keys in (20, 28), (37, 50):
        inputs = [*(heads(2, 3, n, 24).requires_grad_() for n in (queries, keys, keys)), visible(queries, keys)]
        check_against_eager(traced, sdpa, *inputs)
    assert traced.count("fusile.attend") == 1


def in_math(*x):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*x)


LEFT_ALONE = {
    "the math backend": in_math,
    "a branch": lambda *x: torch.cond(x[0].sum() > 0, lambda *y: sdpa(*y) * 1, lambda *y: sdpa(*y) * 2, x),
    "torch.func": lambda q, k, v, mask: torch.func.grad(lambda q: sdpa(q, k, v, mask).sum())(q),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_must_stay_pytorchs(name):
    inputs = [*(x.detach() for x in operands()), visible(QUERIES, KEYS)]
    traced = Traced(LEFT_ALONE[name], attention="generated")
    torch.testing.assert_close(traced(*inputs), LEFT_ALONE[name](*inputs))
    assert not traced.count("fusile.attend")


def test_a_subclass_is_left_to_the_library():
    traced = Traced(lambda *x: sdpa(*x), attention="generated")
    traced(*(TwoTensor(x.detach(), x.detach().clone()) for x in operands()))
    assert not traced.count("fusile.attend")


def test_a_call_that_eager_refuses_is_refused():
    q, k, v = operands()
    for inputs in (
        (q, k, v, visible(QUERIES, KEYS + 1)),
        (q, k, v, visible(QUERIES, KEYS).long()),
        (q, k[:, :2], v[:, :2]),
    ):
        with pytest.raises(RuntimeError):
            sdpa(*inputs)
        with pytest.raises(RuntimeError):
            Traced(sdpa, attention="generated")(*inputs)


@pytest.mark.slow
def test_the_kernels_draw_the_dropout_that_the_ops_mean(monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")
    inputs, results = [heads(2, 2, n, 16).requires_grad_() for n in (70, 90, 90)], []
    traced, compiled = (kind(lambda *x: sdpa(*x, dropout_p=0.5)) for kind in (Traced, Compilation))
    for function in traced, compiled:
        torch.manual_seed(1)
        out = function(*inputs)
        results.append([out, *torch.autograd.grad(out, inputs, inputs[0])])
    torch.testing.assert_close(*results, atol=2**-5, rtol=2**-6)
    assert compiled.calls == {"aten.randint"}


def test_dropout_keeps_its_share_independently_and_the_backward_pass_sees_the_same_draw():
    length, p = 40, 0.3
    q = torch.zeros(4, 8, length, length, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    v = torch.eye(length).expand(q.shape).to(q).requires_grad_()
    traced = Traced(lambda q, v: sdpa(q, q, v, dropout_p=p), attention="generated")
    out = traced(q, v)  # With equal scores and these values, the result is the matrix of weights.
    kept = out != 0
    torch.testing.assert_close(out, (kept / length / (1 - p)).to(out))
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT)
    assert not torch.equal(traced(q, v), out)
    assert not [t for t in traced.saved if t.dtype != torch.bfloat16 and t.numel() > q.numel() // length]

    centred = (kept.double() - (1 - p)) / math.sqrt(p * (1 - p))
    limit = 5 / math.sqrt(kept.numel())
    assert centred.mean().abs() < limit
    for axis, step in (0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 2), (3, 8), (3, 16):
        assert (centred * centred.roll(step, axis)).mean().abs() < limit


def positions():
    return torch.arange(KEYS, device=DEVICE)


def as_transformers_does():
    ids = positions().unsqueeze(0)
    sequences = (torch.diff(ids, prepend=ids[:, :1] - 1) != 1).cumsum(-1).expand(2, -1)
    b, i, j = torch.arange(2, device=DEVICE)[:, None, None, None], positions()[:, None], positions()
    return (j <= i) & (sequences[b, i] == sequences[b, j])


def filled_in_place(diagonal):
    mask = torch.full((KEYS, KEYS), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16, device=DEVICE)
    mask.masked_fill_(positions() <= positions()[:, None] + diagonal, torch.tensor(0.0, device=DEVICE))
    return mask


MASKS = {
    "as transformers makes it": (as_transformers_does, "causal"),
    "additive and filled in place": (lambda: filled_in_place(0), "causal"),
    "off by one": (lambda: filled_in_place(1), "mask"),
    "everything, with stride 0": (lambda: (positions()[:, None] >= 0).expand(2, 1, -1, KEYS), "nothing"),
    "the first key alone": (lambda: positions()[None] == 0, "mask"),
    "a small bias": (lambda: (positions() > positions()[:, None]).bfloat16() * -3, "mask"),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_library_gets_a_constant_mask_in_its_fastest_form(name):
    make, expected = MASKS[name]

    def function(q, k, v):
        return sdpa(q, k, v, make().to(q.dtype) if make().is_floating_point() else make())

    traced = Traced(function, attention="library")
    check_against_eager(traced, function, *(heads(2, 4, KEYS, 16).requires_grad_() for _ in range(3)))
    call = traced.library_calls[0]
    has_mask = call.get("attn_mask", call.get("attn_bias")) is not None
    assert ("mask" if has_mask else "causal" if call.get("is_causal") else "nothing") == expected


def test_a_mask_that_is_random_or_changed_by_an_input_is_not_taken_for_a_constant():
    def function(q, first):
        changed = positions() <= positions()[:, None]
        changed[0] = first
        return sdpa(q, q, q, changed) + sdpa(q, q, q, torch.rand(KEYS, KEYS, device=DEVICE) >= 0)

    traced = Traced(function)
    traced(heads(1, 2, KEYS, 16), positions() == 0)
    assert traced.count("fusile.attend") == 2


def test_the_library_gets_no_mask_with_stride_0_along_the_keys():
    traced = Traced(lambda q, rows: sdpa(q, q, q, rows.expand(2, 4, KEYS, KEYS)), attention="library")
    q, rows = heads(2, 4, KEYS, 16), normal(KEYS, 1, dtype=torch.bfloat16)
    check_against_eager(traced, lambda q, rows: sdpa(q, q, q, rows.expand(2, 4, KEYS, KEYS)), q, rows)
    (call,) = traced.library_calls
    mask = call.get("attn_mask", call.get("attn_bias")).meta["val"]
    assert mask.stride(-1) == 1 and mask.untyped_storage().nbytes() < 4 * KEYS * KEYS


@pytest.mark.parametrize("is_also_returned", [False, True])
def test_the_library_gets_each_repeated_head_once(is_also_returned):
    def function(q, k, v):
        k, v = repeated(k, q), v.repeat_interleave(3, 1)
        out = checkpoint(sdpa, q, k, v, as_transformers_does(), use_reentrant=False)
        return (out, k * 2) if is_also_returned else out

    traced = Traced(function, attention="library")
    check_against_eager(traced, function, *(heads(2, count, KEYS, 16).requires_grad_() for count in (6, 2, 2)))
    counts = [call[name].meta["val"].shape[1] for call in traced.library_calls for name in ("key", "value")]
    assert counts == [2, 2, 2, 2, *([6, 6] if is_also_returned else [2, 2])]  # The checkpoint repeats the forward pass.


def test_a_result_of_the_library_is_not_copied_there_and_back():
    def function(q):
        return sdpa(q, q, q).contiguous().transpose(1, 2).contiguous().flatten(2).tanh()

    traced = Traced(function, attention="library")
    check_against_eager(traced, function, heads(2, 4, KEYS, 16).requires_grad_())
    (forward,) = (gm.graph for kind, gm in traced.graphs if kind == "forward")
    assert not forward.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
