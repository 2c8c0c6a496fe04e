"""Work beyond dense transformers, where a compiler may be very slow without anyone noticing.

Gathers, sorts and distances cannot come near the time of a copy.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan

from benchmarks.cases.functions import kl_divergence
from benchmarks.cases.products import E4M3, LARGEST_E4M3
from benchmarks.cases.suite import labelled
from benchmarks.harness.workload import Workload, normal, on_normal

floats = partial(normal, dtype=torch.float32)
on_floats = partial(on_normal, dtype=torch.float32)


def fp8_rows_and_columns(x):
    row_scale = x.float().abs().amax(1, keepdim=True) / LARGEST_E4M3
    column_scale = x.float().abs().amax(0, keepdim=True) / LARGEST_E4M3
    return (x / row_scale).to(E4M3), (x / column_scale).to(E4M3).t().contiguous()


def fp8_transposed_and_amax(x):
    return (x * 3).to(E4M3).t().contiguous(), x.abs().max()


def policy_entropy(logits, actions):
    logprobs = logits.float().log_softmax(-1)
    return logprobs.gather(-1, actions[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def rope_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def rope_complex(x, angles):
    rotation = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.view_as_complex(x.float().view(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(x.dtype)


def router(logits):
    chosen = logits.float().softmax(-1).topk(8).values
    return chosen / chosen.sum(-1, keepdim=True)


def combine_experts(results, gates, rows):
    return (results[rows] * gates[..., None]).sum(1)


def language_models() -> Iterator[Workload]:
    def rotary_inputs():
        return [*normal((8, 2048, 24, 128)), *floats((2048, 1, 64))]

    def embedding_inputs():
        return [*normal((50000, 1024)), torch.randint(50000, (65536,))]

    def expert_inputs():
        return [*normal((131072, 2048), (16384, 8)), torch.randperm(131072).view(16384, 8)]

    yield on_normal("fp8 rows and columns", fp8_rows_and_columns, (16384, 4096))
    yield on_normal("fp8 transposed and amax", fp8_transposed_and_amax, (8192, 8192))
    yield Workload("policy entropy 2048x151936", policy_entropy, partial(labelled, 2048, 151936), trained=1)
    yield on_normal("kl", kl_divergence, (4096, 32000), (4096, 32000), trained=1)
    yield on_normal("rope pairs", rope_pairs, (8, 2048, 24, 128), (2048, 1, 64), (2048, 1, 64), trained=1)
    yield Workload("rope complex 8x2048x24x128", rope_complex, rotary_inputs, trained=1)
    yield on_floats("router top8", router, (65536, 128), trained=1)
    yield Workload("embedding 65536 of 50000x1024", lambda w, ids: F.embedding(ids, w) * 2, embedding_inputs, trained=1)
    yield Workload("expert combine 16384x8x2048", combine_experts, expert_inputs, trained=2)


def lstm_cell(gates, cell):
    admit, candidate, emit, keep = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def causal_conv1d(x, weight):
    return F.silu(F.conv1d(x, weight, padding=3, groups=4096)[..., :2048])


def linear_recurrence(gates, x):
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return associative_scan(compose, (gates.sigmoid(), x), 1, combine_mode="pointwise")[1]


def sequences() -> Iterator[Workload]:
    yield Workload("lstm cell 8192x2048", lstm_cell, partial(normal, (8192, 8192), (8192, 2048)), trained=2)
    yield on_floats("cumsum rows", lambda x: x.exp().cumsum(-1), (8192, 4096), trained=1)
    yield on_normal("causal conv1d", causal_conv1d, (8, 4096, 2048), (4096, 1, 4), trained=2)
    yield on_floats("linear recurrence", linear_recurrence, (8, 256, 8192), (8, 256, 8192))


def bilinear(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def group_norm(x, parameter):
    return F.silu(F.group_norm(x, 32, parameter, parameter))


def grid_sample(x, grid):
    return F.grid_sample(x, grid.tanh(), align_corners=False)


def depthwise(x, weight):
    return F.gelu(F.conv2d(x, weight, padding=3, groups=192))


def images() -> Iterator[Workload]:
    def depthwise_inputs():
        x, weight = normal((64, 28, 28, 192), (192, 1, 7, 7))
        return [x.permute(0, 3, 1, 2), weight]

    yield on_normal("bilinear nchw", bilinear, (16, 128, 128, 128), trained=1)
    yield on_normal("group_norm nchw", group_norm, (8, 256, 128, 128), 256, trained=2)
    yield on_floats("grid_sample", grid_sample, (16, 32, 256, 256), (16, 256, 256, 2))
    yield Workload("depthwise 7x7 nhwc 64x192x28x28", depthwise, depthwise_inputs, trained=2)


def nearest_centre(points, centres):
    return (points[:, None] - centres).pow(2).sum(-1).amin(1)


def graph_messages(nodes, sources, targets):
    return torch.zeros_like(nodes).index_add(0, targets, nodes[sources].relu())


def cosine_similarity(a, b):
    return F.cosine_similarity(a.float(), b.float())


def points_and_graphs() -> Iterator[Workload]:
    def graph_inputs():
        return [*floats((100000, 128)), torch.randint(100000, (1000000,)), torch.randint(100000, (1000000,))]

    matrices = (1000000, 3, 3)
    yield Workload("nearest centre 200000x64x16", nearest_centre, partial(floats, (200000, 16), (64, 16)))
    yield on_floats("sort rows", lambda x: (x * 2).sort(-1).values, (65536, 256))
    yield Workload("graph messages 1Mx128", graph_messages, graph_inputs, trained=1)
    yield Workload("small bmm 1Mx3x3", lambda a, b: (a @ b).relu(), partial(floats, matrices, matrices))
    yield on_normal("cosine similarity", cosine_similarity, (30000, 2048), (30000, 2048), trained=2)


WORKLOADS = tuple(
    replace(workload, tolerance=3e-2)  # some results are in fp8
    for workload in (*language_models(), *sequences(), *images(), *points_and_graphs())
)
