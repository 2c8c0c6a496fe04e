"""Sampling the next token: `multinomial`, and the whole chain from the logits as transformers writes it."""

import math

import pytest
import torch
from support import DEVICE, ON_GPU, Compilation, checkerboard, normal

from fusile.errors import LaunchError

DRAWS = 6000
SEEDS = {"aten.randint"}


def assert_frequencies(drawn, chances):
    """Each count is within 4.5 standard deviations of its mean, and so a class with no chance is never drawn."""
    frequencies = drawn.bincount(minlength=len(chances)) / len(drawn)
    assert ((frequencies - chances).abs() <= 4.5 * (chances * (1 - chances) / len(drawn)).sqrt()).all()


@checkerboard(dtype=[torch.bfloat16, torch.float64])
def test_a_class_is_drawn_in_proportion_to_its_weight(dtype):
    weights = torch.tensor([2, 0, 6, 0.5, 1.5], device=DEVICE, dtype=dtype)
    compiled = Compilation(lambda w: w.expand(DRAWS, 5).multinomial(1))
    assert_frequencies(compiled(weights)[:, 0], weights.float() / 10)
    assert (compiled.launches, compiled.calls) == (1, SEEDS)


def test_draws_without_replacement():
    weights = torch.tensor([1, 0, 3, 4], device=DEVICE) / 8
    compiled = Compilation(lambda w: w.expand(DRAWS, 4).multinomial(2))
    first, second = compiled(weights).unbind(1)
    assert (first != second).all() and compiled.calls == SEEDS
    assert_frequencies(first, weights)
    assert_frequencies(second[first == 3], torch.tensor([0.25, 0, 0.75, 0], device=DEVICE))


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the process's use of the GPU")
def test_weights_that_are_no_distribution_fail_an_assertion():
    compiled = Compilation(lambda w: w.multinomial(1))
    for wrong in [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1], [0, 0, 0]:
        with pytest.raises(LaunchError, match="weights of a multinomial"):
            compiled(torch.tensor([[1.0, 2, 3], wrong]))


def probabilities(logits):
    scores = logits.float() / 0.7
    return scores.masked_fill(scores < scores.topk(20).values[..., -1, None], -math.inf).softmax(-1)


def by_multinomial(logits):
    return probabilities(logits).multinomial(1).squeeze(1)


def by_argmax(logits):
    chances = probabilities(logits)
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1)


@checkerboard(one_in=4, sample=[by_multinomial, by_argmax], shape=[(2, 9001), (1, 151936)])
def test_a_token_is_sampled_in_four_kernels(sample, shape):
    compiled, logits = Compilation(sample), normal(*shape, dtype=torch.bfloat16)
    tokens = torch.stack([compiled(logits) for _ in range(6)], 1)
    assert (probabilities(logits).gather(1, tokens) > 0).all() and len(tokens[0].unique()) > 1
    assert (compiled.launches, compiled.calls) == (4, SEEDS)


@pytest.mark.skipif(not ON_GPU, reason="it needs CUDA graphs")
def test_sampling_can_be_captured_and_draws_anew_in_each_replay():
    compiled, logits = Compilation(by_multinomial), normal(4, 128256, dtype=torch.bfloat16)
    compiled(logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token = compiled(logits)
    drawn = []
    for _ in range(8):
        graph.replay()
        drawn.append(token.clone())
    tokens = torch.stack(drawn, 1)
    assert (probabilities(logits).gather(1, tokens) > 0).all() and len(tokens[0].unique()) > 1
