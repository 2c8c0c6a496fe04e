"""A large output takes over the memory of an input that dies, but never of one that anybody can still read."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, Compilation, compile_traced, integers, normal

from fusile.errors import VerifyError
from fusile.frontends.torch import unused_outputs
from fusile.host import donation, evaluator, jit
from fusile.host.program import Deallocate, TakeOver

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """Makes tensors of 2 KB count as large, and notes for each `TakeOver` that runs whether it got the memory."""
    monkeypatch.setattr(donation, "LEAST_BYTES", 2048)
    monkeypatch.setattr(unused_outputs, "LARGE_BYTES", 2048)
    outcomes = []

    def noting(donor, *args):
        result = donation.taken_over(donor, *args)
        outcomes.append(result.data_ptr() == donor.data_ptr())
        return result

    monkeypatch.setattr(jit, "taken_over", noting)
    monkeypatch.setattr(evaluator, "taken_over", noting)
    return outcomes


def language_model(x, w, labels):
    logits = (x @ w).unflatten(0, (2, -1))
    return F.cross_entropy(logits.flatten(0, 1), labels), logits


def batch(tokens=16, classes=67):
    labels = torch.randint(classes, (tokens,), device=DEVICE)
    return normal(tokens, 8).requires_grad_(), normal(8, classes).requires_grad_(), labels


def assert_right_gradients(loss, args, **keywords):
    got = torch.autograd.grad(loss, args[:2], **keywords)
    torch.testing.assert_close(got, torch.autograd.grad(language_model(*args)[0], args[:2]))


def take_overs(compiled):
    return [node for node in compiled.program.nodes if isinstance(node, TakeOver)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"options": {"check": True}}, {"mode": "max-autotune-no-cudagraphs"}],
    ids=["jit", "check", "tuned"],
)
def test_the_gradient_of_the_logits_overwrites_them(taken, settings):
    compiled, args = torch.compile(language_model, backend="fusile", **settings), batch()
    loss = compiled(*args)[0]
    assert_right_gradients(loss, args)
    assert taken == [True]


def test_with_dynamic_sizes_only_large_tensors_are_taken(taken):
    compiled = torch.compile(language_model, backend="fusile", dynamic=True)
    for tokens in (16, 26, 6):
        args = batch(tokens)
        loss = compiled(*args)[0]
        assert_right_gradients(loss, args)
    assert taken == [True, True, False]


def test_recorded_backward_passes_are_right():
    compiled = torch.compile(language_model, backend="fusile", mode="reduce-overhead")
    for keeps_logits in (False, False, True, False, True):
        args = batch()
        loss, logits = compiled(*args)
        logits = logits if keeps_logits else None
        assert_right_gradients(loss, args)
        if keeps_logits:
            torch.testing.assert_close(logits, language_model(*args)[1])


def test_a_retained_graph_keeps_its_saved_tensors(taken):
    args = batch()
    loss = Compilation(language_model)(*args)[0]
    assert_right_gradients(loss, args, retain_graph=True)
    assert_right_gradients(loss, args)
    assert taken == [False, True]


# Each of these is a way to hold on to a tensor, and the way to read it later.
HOLDERS = {
    "itself": (lambda t: t, lambda t: t),
    "a view": (lambda t: t.transpose(0, 1), lambda t: t.transpose(0, 1)),
    "detach": (torch.Tensor.detach, lambda t: t),
    "data": (lambda t: t.data, lambda t: t),
    "its storage": (torch.Tensor.untyped_storage, lambda s: torch.empty(0, device=DEVICE).set_(s)),
    "a DLPack capsule": (lambda t: torch.utils.dlpack.to_dlpack(t.detach()), torch.from_dlpack),
    "another autograd graph": (torch.sin, lambda t: t.grad_fn._saved_self),
}


def test_logits_that_the_caller_holds_are_kept(taken):
    compiled, args = Compilation(language_model), batch()
    for name, (hold, read) in HOLDERS.items():
        loss, logits = compiled(*args)
        expected, held = logits.detach().clone(), hold(logits)
        del logits
        assert_right_gradients(loss, args)
        assert torch.equal(read(held).flatten(), expected.flatten()), name
    assert taken == [False] * len(HOLDERS)


def run_with_hooks(unpack):
    """Run a training step in which `unpack` makes the tensors that the backward pass gets for the saved ones."""
    args = batch()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), unpack):
        loss = torch.compile(language_model, backend="fusile")(*args)[0]
    assert_right_gradients(loss, args)


def test_what_a_saved_tensor_hook_holds_is_kept(taken):
    held = []

    def holding(t):
        held.append((t, t.clone()))
        return t

    run_with_hooks(holding)
    run_with_hooks(torch.clone)
    assert taken == [False, True] and all(torch.equal(*pair) for pair in held)


def test_borrowed_and_shared_memory_is_never_taken():
    def is_taken(make):
        donor = make().data
        return donation.taken_over(donor, (1024,), (1,), True).data_ptr() == donor.data_ptr()

    def weakly_held():
        t = torch.zeros(1024, device=DEVICE)
        references.append(weakref.ref(t.untyped_storage()))
        return t

    array, original, references = np.zeros(1024, np.float32), torch.zeros(1024, device=DEVICE), []
    assert is_taken(lambda: torch.zeros(1024, device=DEVICE))
    assert not is_taken(lambda: torch.from_numpy(array))
    assert not is_taken(lambda: torch.from_dlpack(original))
    assert not is_taken(lambda: torch.zeros(1024).share_memory_())
    assert not is_taken(lambda: torch.zeros(2048, device=DEVICE)[:1024])
    assert not is_taken(weakly_held)


def test_the_source_of_a_lazy_clone_is_kept():
    original = torch.zeros(1024, device=DEVICE)
    clone = original._lazy_clone()
    donation.taken_over(clone, (1024,), (1,), True).fill_(1)
    assert not original.any()


def test_parameters_and_the_callers_tangent_are_kept(taken):
    w, tangent = torch.nn.Parameter(normal(32, 32)), normal(32, 32)
    before = w.detach().clone(), tangent.clone()
    Compilation(torch.sin)(w).backward(tangent)
    Compilation(lambda w: w * 2)(w).backward(tangent)
    torch.testing.assert_close(w.grad, tangent * w.detach().cos() + tangent * 2)
    assert taken == [False, False] and torch.equal(w, before[0]) and torch.equal(tangent, before[1])


def test_a_tangent_that_another_node_also_gets_is_kept(taken):
    x, y, weights = (integers(32, 32).requires_grad_() for _ in range(3))
    tripled = y * 3  # Its node runs after the compiled one, on the same tangent.
    ((Compilation(lambda x: x * 2)(x) + tripled) * weights).sum().backward()
    assert taken == [False] and torch.equal(x.grad, weights * 2) and torch.equal(y.grad, weights * 3)


@needs_gpu
def test_another_stream_finishes_reading_the_logits_first(taken):
    compiled, args, side = Compilation(language_model), batch(), torch.cuda.Stream()
    for _ in range(2):  # The first step waits for compilation, and for kernels to load.
        loss, logits = compiled(*args)
        expected = logits.detach().clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            copy = logits.detach().clone()
        logits.record_stream(side)
        del logits
        assert_right_gradients(loss, args)
        torch.cuda.synchronize()
        assert torch.equal(copy, expected)
    assert taken == [True, True]


@needs_gpu
def test_an_exposed_tensor_is_not_taken_during_a_capture():
    donor = torch.zeros(1024, device=DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        result = donation.taken_over(donor, (1024,), (1,), True).zero_()
    assert result.data_ptr() != donor.data_ptr()


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        pytest.param(lambda h, x: h * 2 + x[0], 1, id="same position"),
        pytest.param(lambda h, x: h * 2 + x.t(), 1, id="beside a transposed input"),
        pytest.param(lambda h, x: (h * 2, h + x), 1, id="two outputs"),
        pytest.param(lambda h, x: h + h.t(), 0, id="also transposed"),
        pytest.param(lambda h, x: h.flip(0), 0, id="flipped"),
        pytest.param(lambda h, x: h - h[:, :1], 0, id="also one column"),
        pytest.param(lambda h, x: h.gather(1, x.long().abs()), 0, id="gathered"),
        pytest.param(lambda h, x: h.int(), 0, id="another type"),
        pytest.param(lambda h, x: (h * 2, h[1:]), 0, id="a view is returned"),
        pytest.param(lambda h, x: (h * 2) @ h, 0, id="used later"),
    ],
)
def test_a_temporary_is_overwritten_only_where_it_is_read(taken, after, expected):
    def fn(x):
        return after(x @ x, x)

    x = integers(64, 64)
    compiled, want = compile_traced(fn, x), fn(x)
    torch.testing.assert_close(compiled.run([x]), list(want) if isinstance(want, tuple) else [want], rtol=0, atol=0)
    assert taken == [True] * expected and not any(node.is_exposed for node in take_overs(compiled))


def test_the_verifier_refuses_a_later_use_of_a_donor():
    compiled = compile_traced(lambda x: x @ x * 2, integers(64, 64))
    program, (node,) = compiled.program, take_overs(compiled)
    nodes = tuple(other for other in program.nodes if other != Deallocate(node.donor))
    with pytest.raises(VerifyError, match="taken over"):
        replace(program, nodes=nodes, outputs=(node.donor,)).verify()
