"""Linear layers of real models with one kind of epilogue each, at shapes that a seed draws."""

import random

import torch.nn.functional as F

from benchmarks.cases.matmuls import MODELS, TOKENS
from benchmarks.harness.workload import Workload, normal

MOST_MULTIPLY_ADDS = 1.5e11
SHAPES_OF_EACH = 3


def residual(x, weight, bias, other):
    return other + F.linear(x, weight, bias)


def squared_relu(x, weight, bias, other):
    y = F.linear(x, weight, bias)
    return y, y.relu().square()


def tanh_gelu(x, weight, bias, other):
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def gate(x, weight, bias, other):
    return F.linear(x, weight).sigmoid() * other


def fp32_residual(x, weight, bias, other):
    return other.float() + F.linear(x, weight).float() * bias.float()


def column_sums(x, weight, bias, other):
    y = F.linear(x, weight) * (other > 0)
    return y, y.sum(0)


def soft_capped_logsumexp(x, weight, bias, other):
    return ((F.linear(x, weight) / 30).tanh() * 30).float().logsumexp(-1)


def head_norm(x, weight, bias, other):
    return F.rms_norm(F.linear(x, weight).unflatten(-1, (-1, 64)), (64,), bias[:64]).transpose(0, 1).contiguous()


FUNCTIONS = residual, squared_relu, tanh_gelu, gate, fp32_residual, column_sums, soft_capped_logsumexp, head_norm


def draw(seed):
    rng, found = random.Random(seed), {}
    while len(found) < SHAPES_OF_EACH * len(FUNCTIONS):
        width, qkv, hidden, _ = MODELS[rng.choice(list(MODELS))]
        (n, k), m = rng.choice([(qkv, width), (width, width), (hidden, width), (width, hidden)]), rng.choice(TOKENS)
        function = FUNCTIONS[len(found) % len(FUNCTIONS)]

        def make_inputs(m=m, n=n, k=k):
            x, weight, bias, other = normal((m, k), (n, k), (n,), (m, n))
            return x, weight * k**-0.5, bias, other

        if m * n * k <= MOST_MULTIPLY_ADDS:
            name = f"{function.__name__} {m}x{n}x{k}"
            found[name] = Workload(name, function, make_inputs, flops=2 * m * n * k, bare_matmuls=True)
    return list(found.values())
