"""Written-out attention becomes the four ops in any spelling, and what only looks like it keeps its meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from aten_graphs import AtenGraphs
from support import DEVICE, Compilation, check_against_eager, normal
from torch.utils.checkpoint import checkpoint

from fusile.aten.aliases import view_base
from fusile.compose.attention import ATTEND, MIX, SCORES

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.bmm.default, aten.baddbmm.default)
B, H, M, N, D = 2, 4, 18, 20, 16


def leaf(*shape):
    return (normal(*shape, dtype=torch.bfloat16) / 2).requires_grad_()


def heads(kv_heads=H, keys=N, batch=B):
    """Make queries, keys and values that lie token by token, as a model's projections do."""
    return [leaf(batch, n, h, D).transpose(1, 2) for n, h in ((M, H), (keys, kv_heads), (keys, kv_heads))]


def hidden(s):
    rows, columns = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return rows[:, None] < columns


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def repeat_kv(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def soft_cap(q, k, v):
    s = torch.tanh(q @ k.mT * D**-0.5 / 5) * 5
    return widened(s.masked_fill(hidden(s), -math.inf)).softmax(-1).to(q.dtype) @ v


def biased(q, k, v, bias):
    return (q * D**-0.5 @ k.mT + bias).softmax(-1) @ v


def grouped(q, k, v):
    return plain(q, repeat_kv(k, 2), repeat_kv(v, 2)).transpose(1, 2).contiguous() * 2


def with_sinks(q, k, v, sinks):
    s = q @ repeat_kv(k, 2).mT
    s = torch.cat([s, sinks.view(1, -1, 1, 1).expand(s.shape[0], -1, s.shape[2], -1)], -1)
    s = s - s.max(-1, keepdim=True).values
    return s.softmax(-1)[..., :-1] @ repeat_kv(v, 2)


def windows(q, k, v, mask):
    s = (q @ k.mT).view(-1, 2, H, M, N) + mask[None, :, None]
    return s.view(-1, H, M, N).softmax(-1) @ v


def by_hand(q, k, v):
    s = widened(q @ k.mT)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def by_hand_with_a_reciprocal(q, k, v):
    s = widened(q @ k.mT)
    e = (s - s.amax(-1).detach()[..., None]).exp()
    return (e * e.sum(-1)[..., None].reciprocal()).to(v.dtype) @ v


def upcast(q, k, v):
    s = widened(q) @ widened(repeat_kv(k, 2)).mT
    return s.softmax(-1).to(v.dtype) @ repeat_kv(v, 2)


def einsum(q, k, v):
    return torch.einsum("bhmn,bhnd->bmhd", torch.einsum("bhmd,bhnd->bhmn", q, k).softmax(-1), v)


def heads_last(q, k, v):
    return torch.einsum("bmnh,bhnd->bmhd", (torch.einsum("bhmd,bhnd->bmnh", q, k) * 0.5).softmax(2), v)


def grouped_einsum(q, k, v):
    s = torch.einsum("bgrmd,bgnd->bgrmn", q.unflatten(1, (2, 2)), k)
    return torch.einsum("bgrmn,bgnd->bgrmd", s.masked_fill(hidden(s), -math.inf).softmax(-1), v)


def flat(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(bias, q, k.mT, alpha=0.25, beta=2).softmax(-1), v)


def in_place(q, k, v):
    s = q @ k.mT
    s *= 0.25
    s.masked_fill_(hidden(s), -1e4)
    return s.softmax(-1).clone().mul_(0.5) @ v


def masked_afterwards(q, k, v):
    p = (q @ k.mT).softmax(-1)
    return (p * ~hidden(p) / 2) @ v


def frozen(*numbers):
    return lambda: [x.detach() if k in numbers else x for k, x in enumerate(heads())]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SPELLINGS = {
    "soft cap": (soft_cap, heads),
    "learned bias": (biased, lambda: [*heads(), leaf(H, M, N)]),
    "grouped": (grouped, lambda: heads(2)),
    "sinks": (with_sinks, lambda: [*heads(2), leaf(H)]),
    "windows": (windows, lambda: [*heads(batch=6), leaf(2, M, N).detach()]),
    "by hand": (by_hand, heads),
    "by hand with a reciprocal": (by_hand_with_a_reciprocal, heads),
    "queries and keys cast to fp32": (upcast, lambda: heads(2)),
    "einsum": (einsum, heads),
    "heads last": (heads_last, heads),
    "grouped einsum": (grouped_einsum, lambda: heads(2)),
    "baddbmm": (flat, lambda: [*heads(), leaf(M, N)]),
    "in place": (in_place, heads),
    "masked afterwards": (masked_afterwards, heads),
    "two axes": (plain, lambda: [leaf(M, D), leaf(N, D), leaf(N, 24)]),
    "five axes": (plain, lambda: [leaf(B, 2, 3, M, D), leaf(B, 2, 1, N, D), leaf(B, 2, 1, N, D)]),
    "one head of keys": (plain, lambda: heads(1)),
    "keys without a batch": (plain, lambda: [leaf(B, M, D), leaf(N, D), leaf(N, D)]),
    "transposed": (lambda q, k, v: v.mT @ (k @ q.mT).softmax(-2), heads),
    "one tensor": (lambda x: plain(x, x, x), lambda: heads()[:1]),
    "two layers": (lambda q, k, v, b: biased(biased(q, k, v, b), k, v, b), lambda: [*heads(), leaf(B, H, M, N)]),
    "checkpointed": (lambda *xs: checkpoint(soft_cap, *xs, use_reentrant=False), heads),
    "detached scores": (lambda q, k, v: (q @ k.mT).detach().softmax(-1) @ v, frozen(0, 1)),
    "only the queries learn": (plain, frozen(1, 2)),
    "only the keys learn": (plain, frozen(0, 2)),
    "inference": (soft_cap, frozen(0, 1, 2)),
}


def cases(table, *quick):
    return [name if name in quick else slow(name) for name in table]


@pytest.mark.parametrize(
    "name",
    cases(
        SPELLINGS, "soft cap", "sinks", "windows", "by hand", "heads last", "grouped einsum", "baddbmm", "transposed"
    ),
)
def test_spelling_is_recognized(name):
    fn, make = SPELLINGS[name]
    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *make())
    assert compiled.nodes(ATTEND) and not compiled.nodes(*MATMULS)
    given = {"windows", "learned bias", "baddbmm", "two layers"}  # These save the bias that they were given.
    assert len([t for t in compiled.saved if {M, N} <= set(t.shape)]) <= (name in given)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sinks", "soft cap", "einsum", "by hand", "one tensor", "grouped einsum"])
def test_dynamic_shapes(name):
    fn, make = SPELLINGS[name]
    compiled = AtenGraphs(fn, dynamic=True, attention="generated")
    check_against_eager(compiled, fn, *make())
    assert compiled.nodes(ATTEND) and not compiled.nodes(*MATMULS)


@pytest.mark.parametrize("name", cases(SPELLINGS, "inference", "two layers"))
def test_spelling_runs_in_generated_kernels(name, monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")
    fn, make = SPELLINGS[name]
    compiled = Compilation(fn)
    check_against_eager(compiled, fn, *make())
    assert not compiled.calls


def test_one_dynamic_graph_serves_other_lengths():
    compiled = AtenGraphs(grouped, dynamic=True, attention="generated")
    for keys, batch in (N, 3), (37, 5):
        check_against_eager(compiled, grouped, *heads(2, keys, batch))
    assert len(compiled.graphs) == 2 and not compiled.nodes(*MATMULS)


def test_autocast_with_repeated_heads():
    def fn(q, k, v):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=q.dtype != torch.float64):
            return grouped(q, k, v).to(torch.bfloat16 if q.dtype != torch.float64 else q.dtype)

    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *(x.detach().float().requires_grad_() for x in heads(2)))
    assert {node.args[1].meta["val"].shape[1] for node in compiled.nodes(SCORES, ATTEND)} == {2}
    assert sorted(node.args[2] or 0 for node in compiled.nodes(MIX)) == [0, 2, 2]


def test_dropout_drops_the_same_weights_in_both_passes():
    def fn(q, k, v):
        return F.dropout(widened(q @ k.mT).softmax(-1), 0.3).to(v.dtype) @ v

    inputs, upstream, results = heads(), leaf(B, H, M, D).detach(), {}
    for choice in "library", "generated":
        torch.compiler.reset()
        torch.manual_seed(1)
        compiled = AtenGraphs(fn, attention=choice)
        out = compiled(*inputs)
        results[choice] = out, *torch.autograd.grad(out, inputs, upstream)
        assert bool(compiled.nodes(*MATMULS)) == (choice == "library")
    assert not [t for t in compiled.saved if {M, N} <= set(t.shape)]
    torch.testing.assert_close(results["generated"], results["library"], rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("softmax", [torch.softmax, aten._safe_softmax])
def test_a_hidden_row_gives_what_the_spelling_gives(softmax):
    def fn(q, k, v, mask):
        return softmax((q @ k.mT).masked_fill(mask, -math.inf), -1) @ v

    mask = torch.zeros(M, N, dtype=torch.bool, device=DEVICE)
    mask[3] = True
    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *heads(), mask)
    assert [node.args[4] for node in compiled.nodes(ATTEND)] == [softmax is aten._safe_softmax]


def test_the_caller_may_overwrite_the_result():
    compiled = AtenGraphs(plain, attention="generated")
    check_against_eager(lambda *xs: compiled(*xs).mul_(2), lambda *xs: plain(*xs) * 2, *heads())
    assert compiled.nodes(ATTEND)


class Reversed(torch.autograd.Function):
    """Passes values on as they are, and gradients with the keys in reverse order."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(-1)


class Doubled(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def around_weights(change):
    return lambda q, k, v: change((q @ k.mT).softmax(-1)) @ v


def with_total(total):
    def fn(q, k, v):
        e = widened(q @ k.mT).exp()
        return (e / total(e)).to(v.dtype) @ v

    return fn


def returns_weights(q, k, v):
    p = (q @ k.mT).softmax(-1)
    return p @ v, p


def returns_scores(q, k, v):
    s = q @ k.mT
    return s.softmax(-1) @ v, s


def drops_the_first_column(q, k, v):
    s = q @ k.mT
    return torch.cat([s, q[..., :1]], -1).softmax(-1)[..., 1:] @ v


def subtracts_column_maxima(q, k, v):
    s = widened(q @ k.mT)
    return (s - s.amax(-1)[..., None, :]).softmax(-1).to(v.dtype) @ v


def mixes_twice(q, k, v):
    p = (q @ k.mT).softmax(-1)
    return p @ v, p @ k


NEAR_MISSES = {
    "softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "softmax over the heads": lambda q, k, v: (q @ k.mT).softmax(1) @ v,
    "transposed weights": around_weights(lambda p: p.mT),
    "weights of other heads": around_weights(lambda p: p.transpose(0, 1).reshape(p.shape)),
    "symmetric scores": lambda q, k, v: ((s := q @ k.mT) + s.mT).softmax(-1) @ v,
    "squared weights": around_weights(lambda p: p * p),
    "half detached weights": around_weights(lambda p: p + p.detach()),
    "filled afterwards": around_weights(lambda p: p.masked_fill(hidden(p), 0)),
    "a reversed gradient": around_weights(Reversed.apply),
    "a doubled gradient": around_weights(Doubled.apply),
    "a learned factor": lambda q, k, v: ((q @ k.mT).softmax(-1) * q[..., :1]) @ v,
    "a detached total": with_total(lambda e: e.sum(-1, keepdim=True).detach()),
    "a total with one more": with_total(lambda e: e.sum(-1, keepdim=True) + 1),
    "the totals of other rows": with_total(lambda e: e.sum(-1)[..., None, :]),
    "returned weights": returns_weights,
    "returned scores": returns_scores,
    "the wrong column dropped": drops_the_first_column,
    "the maxima of other rows": subtracts_column_maxima,
    "two values": mixes_twice,
    "values cast to fp32": lambda q, k, v: plain(*map(widened, (q, k, v))).to(q.dtype),
    "an odd head size": lambda q, k, v: plain(q[..., :12], k[..., :12], v),
}


@pytest.mark.parametrize(
    "name",
    cases(
        NEAR_MISSES,
        "softmax over the queries",
        "transposed weights",
        "weights of other heads",
        "filled afterwards",
        "a doubled gradient",
        "a detached total",
        "the totals of other rows",
        "returned weights",
    ),
)
def test_near_miss_is_left_alone(name):
    fn = NEAR_MISSES[name]
    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *heads(keys=M))  # With as many keys as queries, no shape gives a mistake away.
    assert not compiled.nodes(SCORES, ATTEND, MIX)


def test_a_changed_gradient_of_the_scores_is_kept():
    def fn(q, k, v):
        return Doubled.apply(q @ k.mT).softmax(-1) @ v

    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *heads())
    assert not compiled.nodes(*MATMULS)


def masked_sdpa(q, k, v):
    at = torch.arange(M, device=q.device)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=(at[:, None] - at).abs() < 5)


@pytest.mark.parametrize(
    ("attention", "repeat"), [(plain, repeat_kv), (masked_sdpa, lambda x, n: x.repeat_interleave(n, 1))]
)
def test_nothing_is_copied_between_the_projections_and_attention(attention, repeat):
    def fn(x, weight):
        q, k, v = (part.unflatten(2, (-1, D)).transpose(1, 2) for part in x.split([H * D, 2 * D, 2 * D], 2))
        return attention(q, repeat(k, 2), repeat(v, 2)).transpose(1, 2).flatten(2) @ weight

    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, leaf(B, M, 8 * D), leaf(H * D, 8))
    operands = [x for node in compiled.nodes(SCORES, ATTEND, MIX) for x in node.args[:2]]
    assert not [x for x in operands if view_base(x).target is aten.clone.default]
    assert [list(node.args[-1]) for node in compiled.nodes(ATTEND, MIX)] == [[0, 2, 1, 3]] * 4
    assert sorted(node.args[2] or 0 for node in compiled.nodes(MIX)) == [0, 2, 2]


def test_tiled_heads_are_not_taken_for_repeated_ones():
    def fn(q, k, v):
        return plain(q, *(x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v)))

    compiled = AtenGraphs(fn, attention="generated")
    check_against_eager(compiled, fn, *heads(2))
    assert {node.args[1].meta["val"].shape[1] for node in compiled.nodes(SCORES, ATTEND)} == {H}
