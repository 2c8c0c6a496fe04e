"""What `rewrite/attention` finds in a function of the scores, and that the kernels which rely on it are right."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, assert_as_accurate, check_against_eager, normal

from fusile.errors import MismatchError
from fusile.frontends.torch.capture import capture
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.attention import KEY, QUERY, ByTile, Mix, Softmax
from fusile.ir.expr import FALSE, TRUE, product
from fusile.ir.ops import Call, Constant, coordinates
from fusile.ir.segments import Segment
from fusile.options import Options
from fusile.pipeline import uncompiled_runners
from fusile.rewrite.attention.terms import Term
from fusile.schedulers.attention.walk import Walk

pytestmark = pytest.mark.filterwarnings("error:Fusile stores the scores")

INF, BF16, FP16 = math.inf, torch.bfloat16, torch.float16
H, M, N, D = 2, 136, 200, 16


@pytest.fixture(autouse=True)
def generated(monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")


def operands(queries=M, keys=N, dtype=BF16, trains=False, spread=0.5):
    lengths = queries, keys, keys
    return [(normal(1, H, n, D) * spread).to(dtype).requires_grad_(trains) for n in lengths]


def positions(s, dtype=torch.int64):
    i, j = (torch.arange(n, device=s.device, dtype=dtype) for n in s.shape[-2:])
    return i[:, None], j


def written(function):
    """Make the attention whose scores pass through `function(s, i, j, *others)`."""

    def attention(q, k, v, *others):
        s = q @ k.mT
        return function(s, *positions(s), *others).softmax(-1).to(v.dtype) @ v

    return attention


def left_padding():
    """It is true for the first two cells of keys, so that a causal mask leaves most queries nothing else to see."""
    return torch.arange(N, device=DEVICE) < 128


class Planned:
    """Cuts a function, and its gradient, into kernels without compiling them. The graphs run op by op."""

    def __init__(self, function, *args, dynamic=False):
        self.options, self.graphs = Options.parse(), []
        backend = capture(self._plan, self.options, lazy_backward=False)
        torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*args)

    def _plan(self, kind, gm):
        fusion, hints = translate(gm, self.options)
        self.graphs.append((uncompiled_runners(fusion, hints, self.options)[0], hints))
        return lambda arguments: list(torch.fx.Interpreter(gm).boxed_run(arguments))

    @property
    def steps(self):
        return [step for segmented, _ in self.graphs for step in segmented.steps]

    @property
    def kernels(self):
        return [step for step in self.steps if isinstance(step, Segment)]

    def ops(self, kind):
        return [op for kernel in self.kernels for op in kernel.fusion.ops if isinstance(op, kind)]

    @property
    def classes(self):
        """The distinct tensors that the kernels read as classes."""
        found = set()
        for kernel in self.kernels:
            outer = dict(zip(kernel.fusion.input_tensors, kernel.inputs, strict=True))
            found.update(outer[t] for op in kernel.fusion.ops if isinstance(op, Mix) for t in op.classes)
        return found

    @property
    def largest_stored(self):
        """The most elements that a kernel or a library call writes to one tensor."""
        sizes = [0]
        for segmented, hints in self.graphs:
            writers = (step for step in segmented.steps if isinstance(step, Segment | Call))
            sizes += (product(t.shape).evaluate(hints) for step in writers for t in step.outputs)
        return max(sizes)


def shown_by_band(mix):
    i, j = positions(torch.empty(M, N))
    at = coordinates(mix.domain)
    return torch.as_tensor(mix.band.evaluate({at[QUERY]: i, at[KEY]: j})).bool().expand(M, N)


def ones(s):
    return torch.ones(s.shape[-2:], device=s.device)


# Bands and classes

CAUSAL = {
    "masked_fill": lambda s, i, j: s.masked_fill(j > i, -INF),
    "where": lambda s, i, j: torch.where(i >= j, s, -INF),
    "fill_first": lambda s, i, j: torch.where(i < j, -INF, s),
    "tril": lambda s, i, j: s.masked_fill(ones(s).tril() == 0, -INF),
    "added_triu": lambda s, i, j: s + (ones(s) * -INF).triu(1),
    "subtracted": lambda s, i, j: s - torch.where(j > i, INF, 0),
    "logarithm": lambda s, i, j: (i >= j).float().log() + s,
    "int32": lambda s, i, j: s.masked_fill(~(i.int() - j.int() >= 0), -INF),
    "scaled_afterwards": lambda s, i, j: s.masked_fill(j > i, -INF) / 4,
    "negative_scale": lambda s, i, j: (s * -2).masked_fill(j > i, -INF),
}
WINDOW = {
    "abs": lambda s, i, j: s.masked_fill(~((i - j).abs() <= 20), -INF),
    "either": lambda s, i, j: s.masked_fill((j > i + 20) | (j < i - 20), -INF),
    "two_fills": lambda s, i, j: s.masked_fill(j > i + 20, -INF).masked_fill(j < i - 20, -INF),
}


@pytest.mark.parametrize("name", [*CAUSAL, *WINDOW])
def test_a_linear_mask_becomes_the_band(name):
    plan = Planned(written((CAUSAL | WINDOW)[name]), *operands())
    (mix,), (i, j) = plan.ops(Mix), positions(torch.empty(M, N))
    assert shown_by_band(mix).equal(j <= i if name in CAUSAL else (i - j).abs() <= 20)
    assert not mix.classes
    assert len(plan.kernels) == 1


@pytest.mark.parametrize(
    ("function", "has_band", "has_classes"),
    [
        pytest.param(lambda s, i, j, pad: s.masked_fill((j > i) | pad, -INF), True, True, id="causal_and_data"),
        pytest.param(lambda s, i, j, pad: s.masked_fill(j > i, -1e9), False, True, id="soft"),
        pytest.param(lambda s, i, j, pad: s - 1e9 * pad.to(s.dtype), False, True, id="subtracted"),
        pytest.param(lambda s, i, j, pad: s.masked_fill(i // 64 != j // 64, -INF), False, True, id="blocks"),
        pytest.param(lambda s, i, j, pad: s.masked_fill(j > i, -INF).clamp(min=-1e30), False, True, id="clamped"),
        pytest.param(lambda s, i, j, pad: s.masked_fill(j > i, -INF).tanh(), False, False, id="capped_afterwards"),
        pytest.param(lambda s, i, j, pad: s.masked_fill((j > i) | (s < -3), -INF), True, False, id="threshold"),
    ],
)
def test_other_masks_get_classes_or_nothing(function, has_band, has_classes):
    (mix,) = Planned(written(function), *operands(), left_padding()).ops(Mix)
    assert (mix.band is not TRUE, bool(mix.classes)) == (has_band, has_classes)


def test_layers_share_the_classes_of_a_mask():
    def layers(q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, mask[None, None].expand(1, H, M, N))
        return q

    plan = Planned(layers, *operands(), normal(M, N) > 0)
    assert len(plan.ops(Mix)) == 3
    assert len(plan.classes) == 2


# Memory and work


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        pytest.param(lambda s, i, j, table: s.masked_fill(ones(s).tril() == 0, -1e9), False, id="soft"),
        pytest.param(lambda s, i, j, table: s.masked_fill((i - j) % 3 == 1, -INF), True, id="dilated"),
        pytest.param(lambda s, i, j, table: s + table[i - j], False, id="relative_bias"),
        pytest.param(lambda s, i, j, table: s.masked_fill(table[i] != table[j], -INF), False, id="documents"),
    ],
)
def test_no_pass_stores_anything_larger_than_the_keys(function, dynamic):
    plan = Planned(written(function), *operands(trains=True), normal(512, dtype=BF16), dynamic=dynamic)
    assert len(plan.ops(Mix)) == 4
    assert plan.largest_stored == H * N * D


@pytest.mark.parametrize("shared", [1, 2], ids=["keys", "values"])
def test_heads_may_share_only_their_keys_or_only_their_values(shared):
    args = operands(trains=True)
    args[shared] = args[shared][:, :1].detach().requires_grad_()
    plan = Planned(written(lambda s, i, j: s), *args)
    assert plan.largest_stored == H * N * D


def test_the_scale_of_the_queries_is_folded_into_the_softmax():
    plan = Planned(lambda q, k, v: written(CAUSAL["scaled_afterwards"])(q * 0.5, k, v), *operands())
    (softmax,) = plan.ops(Softmax)
    assert len(plan.kernels) == 1
    assert isinstance(softmax.factor, Constant)
    assert softmax.factor.value == 0.125


def test_full_tiles_take_the_products_as_they_are():
    plan = Planned(written(lambda s, i, j, mask: s.masked_fill(j > i, -INF) + mask), *operands(), normal(N, dtype=BF16))
    (choice,) = plan.ops(ByTile)
    assert choice.in_full_tiles is plan.kernels[-1].fusion.ops[0].out


def test_shared_subexpressions_and_nested_masks_are_not_walked_as_trees():
    def work(depth):
        def function(s, i, j, hidden):
            for n in range(depth):
                hidden = hidden | (hidden | (j == n))
                s = (s + s).masked_fill(i == n, -1e9)
            return s.masked_fill(hidden, -INF)

        torch.compiler.reset()
        with mock.patch.object(Term, "call_of", autospec=True, side_effect=Term.call_of) as looks:
            Planned(written(function), *operands(20, 20, trains=True), normal(20) > 0)
        return looks.call_count

    assert work(10) < 5 * work(5)


# Values


def assert_generated(compiled, mixes):
    assert not compiled.calls
    assert sum(isinstance(op, Mix) for runner in compiled.runners for op in runner.fusion.ops) == mixes


def soft(hidden, fill, dtype=BF16):
    return hidden.to(dtype) * fill


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(
            lambda s, i, j, pad: s.masked_fill(j > i, -INF).masked_fill(pad | (j > 160), -1e9), id="fill_over_a_band"
        ),
        pytest.param(lambda s, i, j, pad: s - soft(j > i, 1e30) + soft(pad, -1e30), id="subtracted_and_added"),
        pytest.param(
            lambda s, i, j, pad: s + (j - i).clamp(0, 1).to(BF16) * -1e30 + soft(pad, -1e30), id="bias_of_positions"
        ),
        pytest.param(
            lambda s, i, j, pad: s + soft(i < 128, -1e12) + soft(pad, -1e9), id="swallowed", marks=pytest.mark.slow
        ),
    ],
)
def test_a_row_that_soft_masks_hide_takes_the_mean_that_eager_takes(function):
    """The weights of the first 128 queries are equal and not zero in tiles that one of the masks alone would hide."""
    q, k, v = operands()
    v += torch.linspace(0, 4, N, device=DEVICE)[:, None]
    compiled = Compilation(written(function))
    got, want = (f(q, k, v, left_padding())[:, :, :128] for f in (compiled, written(function)))
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-7)
    assert_generated(compiled, 1)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda s, i, j, low, bias: s + low * (i < 10) + low * (i >= 10), id="two_masks"),
        pytest.param(lambda s, i, j, low, bias: s + (bias + low), id="in_a_bias"),
        pytest.param(lambda s, i, j, low, bias: s - low.abs(), id="subtracted", marks=pytest.mark.slow),
        pytest.param(lambda s, i, j, low, bias: s.masked_fill(low < 0, -65504) + bias, id="before_a_bias"),
    ],
)
def test_an_fp16_mask_swallows_the_scores_of_a_hidden_row(function):
    """A kernel adds in fp32, where -65504 would leave the differences between them."""
    q, k, v = operands(20, 20, FP16)
    low = torch.full((20, 20), -65504, dtype=FP16, device=DEVICE)
    got = Compilation(written(function))(q, k, v, low, normal(H, 20, 20, dtype=FP16))
    torch.testing.assert_close(got, v.mean(2, keepdim=True).expand_as(got), rtol=0, atol=1e-3)


def test_a_mask_does_not_hide_a_bf16_score_that_outweighs_it():
    q, k, v = operands()
    q[...], k[:, :, 5] = 128, 128  # The products with this key are 262,144.
    got = Compilation(written(lambda s, i, j, pad: s + soft(pad, -1e5)))(q, k, v, left_padding())
    torch.testing.assert_close(got, v[:, :, 5:6].expand_as(got), rtol=0, atol=0)


def test_a_mask_may_depend_on_the_scores():
    """Where the threshold hides every key but the padding, the padding's tiles are needed after all."""
    function = written(lambda s, i, j, pad: s.masked_fill(s > 100, -INF) + soft(pad, -1e30))
    q, k, v = operands()
    q[...], k[:, :, 128:] = 4, 4
    got = Compilation(function)(q, k, v, left_padding())
    torch.testing.assert_close(got, v[:, :, :128].mean(2, keepdim=True).expand_as(got), rtol=0, atol=1e-3)


def test_positions_wrap_around_in_int32():
    def function(s, i, j):
        hashed = i
        for n in range(8):
            hashed = (hashed * 15 + j) % (2**40 + n)
        return s.masked_fill(hashed.int() < 0, -1e4)

    compiled = Compilation(written(function), dynamic=True)
    check_against_eager(compiled, written(function), *operands(24, 40))
    assert_generated(compiled, 1)


def test_negative_positions_index_a_table_from_its_end():
    function = written(lambda s, i, j, table: s + table[i - j])
    compiled = Compilation(function)
    check_against_eager(compiled, function, *operands(24, 40), normal(39, dtype=BF16))
    assert compiled.launches == 1


def test_a_write_to_a_mask_renews_its_classes():
    def twice(q, k, v, mask):
        before = F.scaled_dot_product_attention(q, k, v, mask)
        mask.logical_not_()
        return before, F.scaled_dot_product_attention(q, k, v, mask)

    args, masks = operands(), [left_padding().repeat(M, 1) for _ in range(3)]
    wide = [x.double() for x in args]
    for three in zip(Compilation(twice)(*args, masks[0]), twice(*args, masks[1]), twice(*wide, masks[2]), strict=True):
        assert_as_accurate(*three)


def test_a_tiny_scale_does_not_flush_fp16_gradients():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=1e-7)

    q, k, v = operands(24, 40, FP16, spread=2000)
    q.requires_grad_()
    wide = q.detach().double().requires_grad_()
    (got,) = torch.autograd.grad(Compilation(attention)(q, k, v / 2000).sum(), q)
    (exact,) = torch.autograd.grad(attention(wide, k.double(), (v / 2000).double()).sum(), wide)
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=0.01 * exact.abs().max().item())


def test_a_folded_scale_does_not_overflow_where_the_scores_are_stored():
    def overwritten(q, k, v):
        s = (q / 256) @ k.mT
        k.zero_()  # No kernel can read the keys after this, so the scores are stored.
        return s.softmax(-1) @ v

    q, k, v = operands(24, 40, FP16)
    q[...], k[:, :, 5] = 128, 128  # The unscaled products with this key are 262,144.
    with pytest.warns(UserWarning, match="stores the scores"):
        got = Compilation(overwritten)(q, k, v)
    torch.testing.assert_close(got, v[:, :, 5:6].expand_as(got), rtol=0, atol=0)


def test_check_accepts_the_kernel_and_rejects_one_that_forgets_its_mask(monkeypatch):
    monkeypatch.setenv("FUSILE_CHECK", "1")
    args = operands(24, 40)
    Compilation(written(CAUSAL["where"]))(*args)
    monkeypatch.setattr(Walk, "_leaves_band", lambda *_: FALSE)
    with pytest.raises(MismatchError):
        Compilation(written(lambda s, i, j: s.masked_fill(j > i + 37, -INF)))(*args)


def test_the_gradient_of_the_values_is_right_under_a_huge_fill():
    attention = written(lambda s, i, j: s.float().masked_fill(j + 5 > i, 1e9) * -0.3)
    q, k, v = operands()
    check_against_eager(Compilation(attention), attention, q, k, v.requires_grad_())


def test_huge_scores_give_each_row_its_whole_weight_in_the_backward_pass():
    q, k, v = operands(spread=3e4)
    out = Compilation(written(lambda s, i, j: s.float() * 0.3))(q, k, v.requires_grad_())
    (gradient,) = torch.autograd.grad(out, v, torch.ones_like(out))
    winners = F.one_hot((q.double() @ k.double().mT).argmax(-1), N).sum(2)
    torch.testing.assert_close(gradient, winners[..., None].expand_as(v).to(BF16), rtol=0, atol=0)


def test_a_row_of_nan_leaves_the_gradient_of_its_hidden_scores_zero():
    attention = written(lambda s, i, j: s.masked_fill(j + 5 > i, -INF))
    q, k, v = operands(trains=True)
    gradients = torch.autograd.grad(Compilation(attention)(q, k, v), (q, k), torch.ones_like(q))
    assert all(x.isfinite().all() for x in gradients)
