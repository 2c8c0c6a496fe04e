"""Matmuls with their prologues and epilogues, as models write them. The limit is the time of cuBLAS's matmuls alone."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.cases.suite import HEAD, rms_norm, rotate
from benchmarks.harness.workload import Workload, label, normal

E4M3, LARGEST_E4M3 = torch.float8_e4m3fn, 448
EXPERTS_PER_TOKEN = 4


def gelu_mlp(x, up, up_bias, down, down_bias):
    return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


def swiglu_mlp(x, gain, gate, up, down):
    normed = rms_norm(x, gain)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def qkv_norm_rope(x, to_queries, to_keys, to_values, gain, cos, sin):
    def rotated(weight):
        heads = F.linear(x, weight).unflatten(-1, (-1, HEAD))
        return rotate(rms_norm(heads, gain), cos, sin)

    return rotated(to_queries), rotated(to_keys), F.linear(x, to_values)


def lora(x, narrow, widen, frozen):
    return F.linear(x, frozen) + F.linear(F.linear(x, narrow), widen) * 2


def head_loss(x, head, labels):
    return F.cross_entropy(F.linear(x, head).float(), labels)


def token_logprobs(x, head, labels):
    logits = F.linear(x, head).float() / 0.8
    return logits.log_softmax(-1).gather(-1, labels[:, None])


def experts(x, gate_and_up, down, token_of_row, ends):
    gate, up = torch._grouped_mm(x[token_of_row], gate_and_up.mT, ends).chunk(2, -1)
    return torch._grouped_mm(F.silu(gate) * up, down.mT, ends)


def fp8_linear(x, weight, weight_scale):
    row_scale = x.abs().amax(-1, keepdim=True).float() / LARGEST_E4M3
    return torch._scaled_mm((x / row_scale).to(E4M3), weight.t(), row_scale, weight_scale, out_dtype=torch.bfloat16)


def fp8_mlp(x, up, up_scale, down, down_scale):
    return fp8_linear(F.gelu(fp8_linear(x, up, up_scale), approximate="tanh"), down, down_scale)


def weights(*shapes):
    """They are scaled so that a layer keeps the variance of its input."""
    return [weight * weight.shape[-1] ** -0.5 for weight in normal(*shapes)]


def gelu_inputs(tokens, width):
    x, up_bias, down_bias = normal((tokens, width), 4 * width, width)
    up, down = weights((4 * width, width), (width, 4 * width))
    return [x, up, up_bias, down, down_bias]


def swiglu_inputs(tokens, width, inner):
    return [*normal((tokens, width), width), *weights((inner, width), (inner, width), (width, inner))]


def qkv_inputs():
    projections = weights((2048, 1024), (1024, 1024), (1024, 1024))
    return [*normal((4, 2048, 1024)), *projections, *normal(HEAD, (2048, HEAD), (2048, HEAD))]


def lora_inputs():
    return [*normal((8192, 2048)), *weights((16, 2048), (2048, 16), (2048, 2048))]


def head_inputs(tokens, width, vocabulary):
    return [*normal((tokens, width)), *weights((vocabulary, width)), torch.randint(vocabulary, (tokens,))]


def expert_inputs(tokens=8192, groups=32, width=2048, inner=768):
    routes, order = torch.randint(groups, (tokens * EXPERTS_PER_TOKEN,)).sort()
    ends = torch.searchsorted(routes, torch.arange(groups), right=True).int()
    matrices = weights((groups, 2 * inner, width), (groups, width, inner))
    return [*normal((tokens, width)), *matrices, order // EXPERTS_PER_TOKEN, ends]


def fp8_inputs(tokens=8192, width=2048, inner=8192):
    x, up, down = normal((tokens, width), (inner, width), (width, inner))
    return [x, up.to(E4M3), torch.full((1, inner), width**-0.5), down.to(E4M3), torch.full((1, width), inner**-0.5)]


def workloads() -> Iterator[Workload]:
    workload = partial(Workload, bare_matmuls=True, tolerance=3e-2)  # several matmuls in a row, each rounded to bf16

    def sized(name, function, make_inputs, sizes, trained=0):
        return workload(label(name, sizes), function, partial(make_inputs, *sizes), trained)

    for sizes in (16384, 768), (50176, 384):
        yield sized("gelu mlp", gelu_mlp, gelu_inputs, sizes, trained=5)
    yield sized("gelu mlp inference", gelu_mlp, gelu_inputs, (16384, 1024))
    for sizes in (8192, 1024, 3072), (8192, 2048, 8192), (4096, 4096, 14336):
        yield sized("swiglu mlp", swiglu_mlp, swiglu_inputs, sizes, trained=5)
    yield sized("swiglu mlp inference", swiglu_mlp, swiglu_inputs, (8192, 2048, 8192))
    yield workload("qkv norm rope 4x2048x1024", qkv_norm_rope, qkv_inputs, trained=5)
    yield workload("lora 8192x2048x2048 rank 16", lora, lora_inputs, trained=3)
    yield sized("head loss", head_loss, head_inputs, (4096, 1024, 151936), trained=2)
    yield sized("token logprobs", token_logprobs, head_inputs, (4096, 2048, 128256), trained=2)
    yield workload("experts 8192x4 of 32, 2048x768", experts, expert_inputs, trained=3)
    yield workload("fp8 mlp 8192x2048x8192", fp8_mlp, fp8_inputs)


WORKLOADS = tuple(workloads())
