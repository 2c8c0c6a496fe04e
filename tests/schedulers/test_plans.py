"""Every variant of every family is right, whichever the model would choose, and compiles for every GPU."""

import random
from dataclasses import fields
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from schedulers.pinning import choose_plans
from schedulers.planted import lose_the_last_element
from support import DEVICE, Compilation, check_against_eager, checkerboard, normal

from fusile.ir.device import A100, B200, H100, TINY
from fusile.schedulers.row.plan import RowPlan
from fusile.targets.cuda.nvrtc import compile_cubin


def bf16(*shape):
    return normal(*shape, dtype=torch.bfloat16)


def tied(*shape):
    """Each extreme occurs many times, the first row holds only the identity of a minimum, and NaNs come late."""
    x = bf16(*shape).clamp(-1.5, 1.5)
    x[0], x.view(-1)[-70::9] = torch.inf, torch.nan
    return x


def nonzero_integers(*shape):
    """Their sums are exact in any order, and change if any one term is lost."""
    return (torch.randint(1, 5, shape) * torch.randn(shape).sign()).to(DEVICE)


def tokens_and_weights(tokens, outputs, terms):
    return [bf16(tokens, terms), nonzero_integers(outputs, terms).to(torch.int8)]


def trained(*shapes):
    return [bf16(*shape).requires_grad_() for shape in shapes]


def masked_softmax(x, hidden):
    return x.masked_fill(hidden, -torch.inf).softmax(-1)


def modulated(x, scale):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None])


def norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


def channel_norm(x, weight):
    wide = x.float()
    return (wide * wide.square().mean(1, keepdim=True).rsqrt() * weight[:, None]).to(x.dtype)


def per_group(x, mean, scale, bias):
    return ((x.unflatten(2, (4, 6)) - mean) * scale).flatten(2).add(bias).to(x.dtype)


def swapped_halves(x):
    low, high = x.chunk(2, -1)
    return torch.cat((low * high, low - high), -1)


# A program, and the features of which each must be seen in some plan for it; a+b asks for both in one plan.
PROGRAMS = {
    "elementwise": (lambda x, b: x * b + 1, lambda: [bf16(531, 72), bf16(72)], "unroll"),
    "odd_elementwise": (lambda x, s: x * s, lambda: [bf16(13, 1001), bf16(13, 1)], "shifted"),
    "channel_operands": (per_group, lambda: [bf16(3, 119, 24), *normal(2, 3, 1, 4, 1), bf16(24)], "apart"),
    "pieces": (swapped_halves, lambda: [bf16(11, 528)], "apart"),
    "transpose": (lambda x, y: (y + x.t(), y.t().contiguous()), lambda: [bf16(72, 200), bf16(200, 72)], "tile"),
    "softmax": (lambda x: x.softmax(-1), lambda: [bf16(5, 2999)], "cluster looped online shifted"),
    "logsumexp": (lambda x: x.logsumexp(-1), lambda: [bf16(2, 9001)], "cluster looped parts shifted"),
    "narrow_rows": (norm, lambda: [bf16(333, 24), bf16(24)], "keeps_weights"),
    "norm_backward": (norm, lambda: trained((13, 2040), (2040,)), "parts+prefetch cluster+prefetch"),
    "odd_norm_backward": (norm, lambda: trained((43, 77), (77,)), "parts+prefetch shifted"),
    "masked_softmax": (masked_softmax, lambda: [bf16(3, 37, 37), bf16(37, 37) > 1], "shifted keeps_weights"),
    "row_flags": (lambda x: x * (x > 3).any(-1, keepdim=True), lambda: [bf16(5, 3000)], "cluster"),
    "row_doubles": (lambda x: x - x.double().amax(-1, keepdim=True), lambda: [bf16(3, 1500)], "cluster"),
    "row_positions": (lambda x: (x.argmax(), *x.min(1)), lambda: [tied(3, 4501)], "cluster parts shifted"),
    "column_positions": (lambda x: x.max(0), lambda: [tied(1003, 40)], "parts"),
    "positions_in_use": (lambda x: x + x.argmin(1, True), lambda: [tied(2, 301, 24)], "cluster persistent"),
    "per_batch_gradient": (modulated, lambda: trained((2, 137, 24), (2, 24)), "parts"),
    "column_moments": (lambda x: torch.var_mean(x, 0), lambda: [bf16(1003, 40)], "parts"),
    "column_softmax": (lambda x: x.softmax(1), lambda: [bf16(2, 301, 24)], "cluster persistent"),
    "column_norm_backward": (channel_norm, lambda: trained((3, 21, 88), (21,)), "persistent"),
    "crossed_columns": (lambda x, y: (x * y.t()).sum(0), lambda: [bf16(520, 40), bf16(40, 520)], "crossed parts"),
    "row_sums": (lambda x: x.sum(1), lambda: [nonzero_integers(2, 4504)], "cluster looped parts"),
    "column_sums": (lambda x: x.sum(0), lambda: [nonzero_integers(1003, 40)], "parts"),
    "row_scan": (lambda x: x.cumsum(1), lambda: [nonzero_integers(5, 1001)], "ScanPlan shifted"),
    "column_scan": (lambda x: x.cumsum(0), lambda: [nonzero_integers(701, 24)], "ScanPlan prefetch"),
    "chunked_scan": (lambda x: x.cumsum(0), lambda: [nonzero_integers(2100, 3)], "ScanPlan"),
    "skinny_product": (lambda x, w: x @ w.to(x.dtype).T, lambda: tokens_and_weights(3, 20, 520), "cluster prefetch"),
}


def features(plan):
    """The plan's family and its fields that are not at their default. A row is held unless it is looped over."""
    found = {type(plan).__name__, *(f.name for f in fields(plan) if getattr(plan, f.name) != f.default)}
    if isinstance(plan, RowPlan) and not plan.looped:
        found.add("persistent")
    return frozenset(found)


def with_features(choice, counts, plans):
    """The plans in a random order, but first those with the `choice`-th distinct set of features.

    Appends to `counts` how many distinct sets there are.
    """
    random.Random(choice).shuffle(plans)
    kinds = sorted({features(plan) for plan in plans}, key=sorted)
    counts.append(len(kinds))
    return sorted(plans, key=lambda plan: features(plan) != kinds[choice % len(kinds)])


def variants(fn):
    """Yields `fn` compiled with the ranking's plans, and then with each distinct set of features in turn.

    Call each before asking for the next.
    """
    yield (ranked := Compilation(fn, TINY))
    choice, counts = 0, [1]
    while choice < max(counts):
        torch.compiler.reset()
        pinned = choose_plans(ranked.graphs, partial(with_features, choice, counts))
        yield (compiled := Compilation(fn, TINY, pinned_plans=pinned))
        assert set(compiled.plans) <= set(pinned.values())
        choice += 1


def with_spikes(x, axis):
    """`x` within [-2, 2], but for one element of ±12 at an end of each line along `axis`.

    One term among thousands changes a 16-bit result by less than its rounding. A spike decides its line's softmax,
    extreme or variance, so a kernel that loses it is far off. The lines take both ends and both signs in turn.
    """
    if -axis > x.dim():
        return x
    lines = x.clamp(-2, 2).movedim(axis, -1).contiguous()
    flat = lines.view(-1, x.shape[axis])
    flat[0::4, -1], flat[1::4, 0], flat[2::4, -1], flat[3::4, 0] = 12, 12, -12, -12
    return lines.movedim(-1, axis)


def changed(arguments, change):
    """The arguments with `change` applied to their finite floats. They keep their layouts, so nothing recompiles."""

    def one(x):
        if not x.is_floating_point():
            return x
        plain = x.detach()
        values = torch.where(plain.isfinite(), change(plain), plain)
        return torch.empty_like(plain).copy_(values).requires_grad_(x.requires_grad)

    return [one(x) for x in arguments]


def check_on_all_inputs(compiled, fn, arguments):
    """Checks the given values, the same rounded to integers, and the same with spikes along each axis."""
    check_against_eager(compiled, fn, *arguments)
    check_against_eager(compiled, fn, *changed(arguments, torch.round))
    for axis in range(-arguments[0].dim(), 0):
        check_against_eager(compiled, fn, *changed(arguments, partial(with_spikes, axis=axis)))


def unseen(expected, seen):
    """Those of the `expected` features that none of the `seen` plans has."""
    return [wanted for wanted in expected.split() if not any(kind >= set(wanted.split("+")) for kind in seen)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_variant_is_right(name):
    fn, make, expected = PROGRAMS[name]
    seen = set()
    for compiled in variants(fn):
        check_on_all_inputs(compiled, fn, make())
        assert not compiled.calls
        seen.update(map(features, compiled.plans))
    assert not unseen(expected, seen)


def is_any(op):
    return True


def is_down_columns(op):
    return len(op.domain) - 1 not in op.axes


# A program, the reductions that lose an element, and the features that must be seen with the fault. In the norms'
# gradients, only the reduction that leaves partial results loses one.
FAULTS = [
    ("softmax", is_any, "RowPlan cluster looped online shifted persistent"),
    ("logsumexp", is_any, "RowPlan cluster looped parts"),
    ("row_sums", is_any, "RowPlan cluster looped parts"),
    ("odd_norm_backward", is_down_columns, "RowPlan+parts"),
    ("column_sums", is_any, "ColumnPlan+parts"),
    ("column_moments", is_any, "ColumnPlan+parts"),
    ("column_softmax", is_any, "ColumnPlan+cluster ColumnPlan+persistent"),
    ("column_norm_backward", lambda op: not is_down_columns(op), "ColumnPlan+persistent"),
    ("crossed_columns", is_any, "ColumnPlan+crossed"),
    ("row_scan", is_any, "ScanPlan"),
    ("column_scan", is_any, "ScanPlan"),
    ("chunked_scan", is_any, "ScanPlan"),
    ("skinny_product", is_any, "SkinnyMatmulPlan+cluster SkinnyMatmulPlan+prefetch"),
]


@pytest.mark.parametrize(("name", "is_hit", "expected"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_a_variant_fails_if_it_loses_its_last_element(name, is_hit, expected, monkeypatch):
    fn, make, _ = PROGRAMS[name]
    lose_the_last_element(monkeypatch, is_hit)
    seen = set()
    for compiled in variants(fn):
        with pytest.raises(AssertionError, match="too far from the exact value"):
            check_on_all_inputs(compiled, fn, make())
        seen.update(map(features, compiled.plans))
        if not unseen(expected, seen):  # the remaining variants only combine the same features in other ways
            break
    assert not unseen(expected, seen)


@checkerboard(3, name=PROGRAMS, device=[pytest.param(device, id=device.arch) for device in (A100, H100, B200)])
def test_kernels_compile_with_nvrtc(name, device):
    fn, make, _ = PROGRAMS[name]
    if DEVICE.type == "cuda" and device.capability >= (9, 0) > torch.cuda.get_device_capability():
        pytest.skip("these plans cannot be loaded on this GPU")
    compiled = Compilation(fn, device)
    check_against_eager(compiled, fn, *make())
    sources = [source for r in compiled.runners for _, source in r.describe()]
    assert sources
    for source in sources:
        assert compile_cubin(source, device).registers > 0
        assert ("wait_for_inputs" in source.text) == (device is not A100)
