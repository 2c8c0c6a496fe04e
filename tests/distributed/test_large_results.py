"""A matmul whose result is too large to keep runs in a loop over chunks of its rows, in both passes."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, check_against_eager, normal
from torch.utils.checkpoint import checkpoint

from fusile import pipeline
from fusile.distributed import large_results
from fusile.host.program import Deallocate, ForLoop, LaunchKernel, ShardByStream, View, defines, walk
from fusile.ir.ops import Call, Tensor

WORDS, WIDTH = 256, 16


@pytest.fixture
def small_limit(monkeypatch):
    """With this limit, 192 tokens in bf16 take three chunks."""
    monkeypatch.setattr(large_results, "MOST_WHOLE_BYTES", 64 * 1024)


def arguments(*tokens, dtype=torch.bfloat16, words=WORDS, trained=True):
    x, w, bias = normal(*tokens, WIDTH, dtype=dtype), normal(words, WIDTH, dtype=dtype) / 4, normal(words, dtype=dtype)
    labels = torch.randint(words, tokens).to(DEVICE)
    return (*(t.requires_grad_(trained) for t in (x, w, bias)), labels)


def logits(x, w, bias):
    result = F.linear(x, w, bias)
    return result.to(torch.promote_types(result.dtype, torch.float32))


def cross_entropy(x, w, bias, labels):
    ignoring_some = labels.masked_fill(labels % 5 == 0, -100)
    return F.cross_entropy(logits(x, w, bias).flatten(0, -2), ignoring_some.flatten())


def log_probabilities(x, w, bias, labels):
    return logits(x, w, bias).log_softmax(-1).gather(-1, labels[..., None])


def soft_cap(x, w, bias, labels):
    return F.cross_entropy(torch.tanh(logits(x, w, bias) / 3) * 3, labels, label_smoothing=0.1)


def entropy(x, w, bias, labels):
    logp = logits(x, w, bias).log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


def tied_weight(x, w, bias, labels):
    return cross_entropy(x + F.embedding(labels.flip(0), w), w, bias, labels)


def shifted(x, w, bias, labels):
    return F.cross_entropy(logits(x, w, bias)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def distillation(x, w, bias, labels):
    teacher = logits(x.detach().flip(0), w.detach(), None).softmax(-1)
    return -(teacher * logits(x, w, bias).log_softmax(-1)).sum() / len(x)


def checkpointed(x, w, bias, labels):
    return checkpoint(cross_entropy, x, w, bias, labels, use_reentrant=False)


def loops(program):
    return [node for node in program.nodes if isinstance(node, ForLoop)]


def size(t):
    return large_results.elements_of(t) * t.dtype.itemsize


def peak_bytes(program):
    """Return the most memory that the program's own tensors hold at one time. A view keeps its base alive."""
    owners, peak = {}, 0
    for node in walk(program.nodes):
        if isinstance(node, Deallocate):
            owners.pop(node.value, None)
        elif isinstance(node, View):
            owners[node.tensor] = owners.get(node.base)
        elif isinstance(node, ShardByStream):
            owners[node.chunk.tensor] = owners.get(node.chunk.whole)
        else:
            owners.update({t: t for t in defines(node) if isinstance(t, Tensor)})
        peak = max(peak, sum(size(t) for t in set(owners.values()) if t))
    return peak


def assert_chunked(compiled, count):
    for graph in compiled.graphs:
        (loop,) = loops(graph.program)
        assert loop.count == count
        assert any(isinstance(node, LaunchKernel) for node in loop.body)


@pytest.mark.parametrize(
    ("loss", "tokens", "matmul", "count"),
    [
        (cross_entropy, (192,), "generated", 3),
        (cross_entropy, (199,), "generated", 4),  # The last chunk is shorter.
        (cross_entropy, (199,), "library", 4),
        (cross_entropy, (2, 131), "library", 6),  # Each sequence is cut in three.
        (log_probabilities, (2, 128), "generated", 4),
        (log_probabilities, (1, 192), "library", 3),
        (soft_cap, (192,), "library", 3),
        (entropy, (192,), "library", 3),
        (tied_weight, (192,), "library", 3),
        (shifted, (4, 48), "library", 4),
        (distillation, (192,), "library", 3),
        (checkpointed, (192,), "library", 3),
    ],
)
def test_a_loss_and_its_gradients_match_eager(small_limit, monkeypatch, loss, tokens, matmul, count):
    monkeypatch.setenv("FUSILE_MATMUL", matmul)
    compiled = Compilation(loss)
    check_against_eager(compiled, loss, *arguments(*tokens))
    assert len(compiled.graphs) == 2
    assert_chunked(compiled, count)


def test_the_weights_gradient_is_rounded_once(small_limit):
    """The chunks' shares are 256, 1 and 1. In bf16, 256 + 1 is 256 again."""

    def loss(x, w):
        return (F.linear(x, w).square() / 2).sum()

    x, w = torch.zeros(192, WIDTH), torch.ones(WORDS, WIDTH)
    x[0, 0], x[64, 0], x[128, 0] = 16, 1, 1
    x, w = x.to(DEVICE, torch.bfloat16), w.to(DEVICE, torch.bfloat16).requires_grad_()
    compiled = Compilation(loss)
    compiled(x, w).backward()
    assert_chunked(compiled, 3)
    assert w.grad[:, 0].tolist() == [258] * WORDS


def test_fp32_is_chunked_and_checked(small_limit, monkeypatch):
    monkeypatch.setenv("FUSILE_CHECK", "1")
    compiled = Compilation(cross_entropy)
    check_against_eager(compiled, cross_entropy, *arguments(96, dtype=torch.float32))
    assert_chunked(compiled, 3)


@pytest.mark.parametrize(("matmul", "chunked"), [("library", 1), ("generated", 0)])
def test_inference_is_chunked_only_if_the_logits_would_be_stored(small_limit, monkeypatch, matmul, chunked):
    def log_partition(x, w, bias, labels):
        return logits(x, w, bias).logsumexp(-1)

    monkeypatch.setenv("FUSILE_MATMUL", matmul)
    compiled = Compilation(log_partition)
    check_against_eager(compiled, log_partition, *arguments(192, trained=False))
    assert len(loops(compiled.graphs[0].program)) == chunked


def returns_the_logits(x, w, bias, labels):
    result = logits(x, w, bias)
    return F.cross_entropy(result, labels), result


def mixes_the_tokens(x, w, bias, labels):
    return logits(x, w, bias).log_softmax(0).gather(1, labels[:, None])


def centers_the_columns(x, w, bias, labels):
    result = logits(x, w, bias)
    return F.cross_entropy(result - result.mean(0) / 2, labels)


def reads_the_next_token(x, w, bias, labels):
    result = logits(x, w, bias)
    return F.cross_entropy(result + result.roll(1, 0), labels)


def hidden_layer(x, w, bias, labels):
    return F.gelu(F.linear(x, w, bias)) @ w


def needs_exact_ties(x, w, bias, labels):
    return logits(x, w, bias).amax(-1)


@pytest.mark.parametrize(
    ("loss", "dynamic"),
    [
        (returns_the_logits, False),
        (mixes_the_tokens, False),
        (centers_the_columns, False),
        (reads_the_next_token, False),
        (needs_exact_ties, False),
        (hidden_layer, False),
        (cross_entropy, True),
    ],
)
def test_logits_that_do_not_qualify_are_kept_and_not_computed_again(small_limit, loss, dynamic):
    compiled = Compilation(loss, dynamic=dynamic)
    check_against_eager(compiled, loss, *arguments(96, dtype=torch.float32))
    programs = [graph.program for graph in compiled.graphs]
    assert not any(map(loops, programs))
    calls = [node.name for program in programs for node in program.nodes if isinstance(node, Call)]
    assert calls.count("aten.addmm") == 1


class _PlannedError(BaseException):
    """Stops `torch.compile` once both passes are planned, before anything runs."""


@pytest.mark.parametrize(("sequences", "tokens", "count"), [(4, 8192, 16), (1, 4096, None)])
def test_the_peak_at_a_real_size(monkeypatch, sequences, tokens, count):
    """The logits of 32,768 tokens would take 9.3 GiB. Those of 4,096 are under the limit, and are kept."""
    programs, words, width = [], 151936, 1024

    def note(program, *_):
        programs.append(program)
        if len(programs) == 2:
            raise _PlannedError
        return pipeline.Compiled(program, {}, None, {})

    monkeypatch.setattr(pipeline, "_compile_kernels", lambda *_: {})
    monkeypatch.setattr(pipeline, "_link", note)
    monkeypatch.setenv("FUSILE_MATMUL", "generated")
    shapes = (sequences, tokens, width), (words, width), (words,)
    given = [torch.empty(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for shape in shapes]
    with suppress(_PlannedError):
        Compilation(cross_entropy)(*given, torch.zeros(sequences, tokens, dtype=torch.long, device=DEVICE))
    forward, backward = programs
    if count is None:
        assert not loops(forward) and not loops(backward)
        return
    assert [loop.count for loop in (*loops(forward), *loops(backward))] == [count, count]
    chunk, total, small = sequences * tokens * words * 2 // count, words * width * 4, 128 << 20
    assert chunk <= peak_bytes(forward) < chunk + small
    assert chunk + total <= peak_bytes(backward) < chunk + total + small
