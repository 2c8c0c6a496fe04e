"""Programs whose index arithmetic or number of kernels could grow much faster than the program does."""

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, check_against_eager, normal


def longest_source(compiled):
    return max(len(source.text) for runner in compiled.runners for _, source in runner.describe())


def reflect_pads(x):
    for _ in range(12):
        x = F.pad(x, (1, 2, 2, 1), mode="reflect")
    return x * 2


def upsamplings(x):
    for mode in "bilinear", "bilinear", "bicubic":
        x = F.interpolate(x, scale_factor=2, mode=mode) + 1
    return x


def shuffles(x):
    for k in range(20):
        x = x.reshape((6, 8) if k % 2 else (3, 16)).t().reshape(-1) + 1
    return x


@pytest.mark.parametrize("fn", [reflect_pads, upsamplings, shuffles])
def test_a_chain_of_index_maps_gives_short_kernels(fn):
    compiled = Compilation(fn)
    x = normal(1, 2, 4, 6)
    torch.testing.assert_close(compiled(x), fn(x))
    assert not compiled.calls
    assert longest_source(compiled) < 40_000


def test_padding_to_the_longest_of_many_dynamic_sizes():
    def collate(*rows):
        longest = max(len(row) for row in rows)
        return torch.stack([F.pad(row, (0, longest - len(row))) for row in rows]) * 2

    compiled = Compilation(collate, dynamic=True)
    for lengths in (20, 27, 22, 23, 24, 25, 26, 21), (9, 30, 5, 6, 7, 8, 11, 13):
        rows = [normal(n) for n in lengths]
        torch.testing.assert_close(compiled(*rows), collate(*rows), rtol=0, atol=0)
    assert not compiled.calls


def test_reversing_many_dynamic_axes():
    def fn(x):
        return (x.permute(8, 7, 6, 5, 4, 3, 2, 1, 0).contiguous().flatten() * 2).view(x.shape).sum((0, 2, 4))

    x = normal(*[2 + k % 2 for k in range(9)])
    for axis in range(9):
        torch._dynamo.mark_dynamic(x, axis)
    compiled = Compilation(fn, dynamic=None)
    torch.testing.assert_close(compiled(x), fn(x))
    assert not compiled.calls


@pytest.mark.parametrize("width", [pytest.param(8, marks=pytest.mark.slow), 7])
def test_the_steps_of_an_unrolled_loop_share_their_kernels(width):
    def rnn(steps, weight, state):
        states = []
        for step in steps:
            state = (step + state @ weight).tanh()
            states.append(state)
        return torch.stack(states)

    def kernels(count):
        compiled = Compilation(rnn)
        args = normal(count, 3, width), normal(width, width) / 4, normal(3, width)
        check_against_eager(compiled, rnn, *(x.requires_grad_() for x in args))
        return sum(len(runner.describe()) for runner in compiled.runners)

    assert kernels(24) <= kernels(6) + 2


def test_an_offset_that_is_an_argument_keeps_its_vectors():
    def fn(steps, weight, state):
        for step in steps:
            state = step + state @ weight
        return state

    compiled = Compilation(fn)
    compiled(normal(5, 64, 64), normal(64, 64), normal(64, 64))
    ((_, source),) = [kernel for runner in compiled.runners for kernel in runner.describe()]
    assert "load<4>(&t0[0], &in0[start0 * 16 + " in source.text
