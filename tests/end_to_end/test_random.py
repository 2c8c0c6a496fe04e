"""Random ops are generated, follow the seed, have the right distributions, and are the same wherever they are used."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, normal
from torch.utils.checkpoint import checkpoint

from fusile.frontends.torch.passes import randoms
from fusile.ir.philox import philox

COUNT = 40_000
SEEDS = {"aten.randint"}


def test_philox_gives_the_published_words():
    """Random123's known answer for a key and a counter of zero."""
    zero = torch.zeros(4, dtype=torch.int64)
    assert philox(zero, zero, torch.arange(4)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_a_kernel_draws_the_words_of_the_reference():
    compiled = Compilation(lambda: torch.randint(2**32, (7, 13), device=DEVICE))
    torch.manual_seed(3)
    got = compiled()
    torch.manual_seed(3)
    seeds = torch.randint(-(2**63 - 1), 2**63 - 1, (1,), device=DEVICE)
    assert torch.equal(got, torch.ops.fusile.random_words(seeds, 0, (7, 13)))
    assert compiled.launches == 1


DRAWS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), lambda v: v),
    "rand fp64": (lambda x: torch.rand_like(x, dtype=torch.float64), lambda v: v),
    "uniform": (lambda x: x.clone().uniform_(-2, 6), lambda v: (v + 2) / 8),
    "randn": (lambda x: torch.randn(x.shape, device=x.device), torch.special.ndtr),
    "normal": (lambda x: x.double().normal_(1, 3), lambda v: torch.special.ndtr((v - 1) / 3)),
    "exponential": (lambda x: x.clone().exponential_(2), lambda v: 1 - (-2 * v).exp()),
    "randint": (lambda x: torch.randint(-5, 99_995, x.shape, device=x.device), lambda v: (v + 5) / 100_000),
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    draw, cumulative = DRAWS[name]
    compiled = Compilation(lambda x: (draw(x), draw(x)))
    first, second = (cumulative(t.double()) for t in compiled(torch.zeros(COUNT, device=DEVICE)))
    distance = (first.sort().values - torch.arange(COUNT, device=DEVICE) / COUNT).abs().max()
    assert distance < 2.3 / math.sqrt(COUNT)  # Kolmogorov's bound for a chance of 1 in 20,000
    correlations = torch.stack([first, second, first.roll(1), first.roll(4)]).corrcoef()[0, 1:]
    assert correlations.abs().max() < 4.5 / math.sqrt(COUNT)
    assert compiled.calls == SEEDS


def test_each_element_may_have_its_own_chance():
    chances = torch.tensor([0, 0.1, 0.75, 1], device=DEVICE)
    compiled = Compilation(lambda p: torch.bernoulli(p.repeat(COUNT // 4, 1)))
    torch.testing.assert_close(compiled(chances).mean(0), chances, rtol=0, atol=4.5 * 0.5 / math.sqrt(COUNT // 4))
    assert compiled.calls == SEEDS


def test_a_narrow_uniform_never_reaches_one():
    drawn = Compilation(torch.rand_like)(torch.zeros(COUNT, device=DEVICE, dtype=torch.bfloat16))
    assert 0 <= drawn.min() < drawn.max() < 1


def test_draws_follow_the_seed():
    compiled, x = Compilation(lambda x: F.dropout(x, 0.5) + torch.randn_like(x)), normal(300)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([compiled(x), compiled(x)])
    assert torch.equal(torch.stack(runs[0]), torch.stack(runs[1]))
    assert not torch.equal(*runs[0])
    assert not torch.equal(runs[0][0], runs[2][0])


def test_a_draw_is_the_same_wherever_it_is_used():
    def fn(x):
        noise, row = torch.rand_like(x), torch.rand(40, device=x.device)
        return noise, noise.t() + 0, noise.sum(1), x * 0 + row, row

    noise, transposed, sums, broadcast, row = Compilation(fn)(normal(30, 40))
    assert torch.equal(noise.t(), transposed)
    assert torch.equal(broadcast, row.expand(30, 40))
    torch.testing.assert_close(sums, noise.sum(1))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("recomputed", [False, True], ids=["saved", "recomputed"])
@pytest.mark.parametrize("dropout", [F.dropout, F.dropout2d])
def test_the_gradient_of_dropout_has_the_same_mask(dropout, recomputed, dynamic):
    def block(x):
        return dropout(x * 3, 0.25)

    compiled = Compilation(
        lambda x: checkpoint(block, x, use_reentrant=False) if recomputed else block(x), dynamic=dynamic
    )
    x = torch.ones(50, 64, 3, 4, device=DEVICE).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = compiled(x)
    y.sum().backward()
    assert torch.equal(y, x.grad)
    assert y.unique().tolist() == [0, 4]
    assert abs((y == 0).float().mean() - 0.25) < 0.03
    assert y.stride() == block(x).stride()
    assert compiled.calls == SEEDS


def test_dropout_joins_the_kernel_around_it():
    compiled = Compilation(lambda x, y: F.layer_norm(y + F.dropout(x, 0.1), (256,)))
    compiled(normal(8, 256), normal(8, 256))
    assert compiled.launches == 1


def test_the_least_exponential_is_not_zero(monkeypatch):
    monkeypatch.setattr(randoms, "_words", lambda like: torch.zeros_like(like, dtype=torch.int64))
    assert (Compilation(lambda x: x.clone().exponential_())(normal(8, dtype=torch.float16)) > 0).all()


def test_each_backward_pass_draws_anew():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.rand_like(x)

        @staticmethod
        def backward(ctx, grad):
            return torch.rand_like(grad)

    x = normal(50).requires_grad_()
    y = Compilation(lambda x: Noisy.apply(x))(x).sum()
    assert not torch.equal(*(torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)))


def test_layers_with_dropout_share_their_kernels():
    def fn(x, weight):
        for _ in range(5):
            x = F.layer_norm(F.dropout(x @ weight, 0.5), (16,))
        return x

    compiled = Compilation(fn)
    compiled(normal(8, 16), normal(16, 16))
    assert (compiled.launches, len(compiled.plans)) == (5, 1)
