"""Memory-bound pieces of real models, written as their authors write them."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness.workload import Workload, label, normal, on_normal

HEAD = 128  # the width of an attention head


def rms_norm(x, weight):
    wide = x.float()
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (wide * scale).to(x.dtype)


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def batch_norm_relu(x, weight, bias):
    return F.relu(F.batch_norm(x, None, None, weight, bias, training=True))


def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def swiglu(gate, up):
    return F.silu(gate) * up


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def rotate(x, cos, sin):
    heads, half = x.transpose(1, 2), x.shape[-1] // 2
    low, high = heads[..., :half], heads[..., half:]
    return heads * cos + torch.cat((-high, low), -1) * sin


def rope(queries, keys, cos, sin):
    return rotate(queries, cos, sin), rotate(keys, cos, sin)


def adamw(weight, gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weight * 0.9999 - 1e-3 * mean / (square.sqrt() + 1e-8), mean, square


def labelled(tokens, vocabulary):
    return [*normal((tokens, vocabulary)), torch.randint(vocabulary, (tokens,))]


def channels_last(shape):
    x, weight, bias = normal(shape, shape[1], shape[1])
    return [x.contiguous(memory_format=torch.channels_last), weight, bias]


def optimizer_state(size):
    return [torch.randn(size).abs() for _ in range(4)]


def transformer_layers() -> Iterator[Workload]:
    for rows, width in (32768, 768), (16384, 4096), (4096, 16384):
        yield on_normal("rms_norm", rms_norm, (rows, width), width, trained=2)
        yield on_normal("layer_norm", layer_norm, (rows, width), width, width, trained=3)
    shape, width = (16384, 4096), 4096
    # The backward pass needs only the sum of the two terms, and they share one gradient.
    yield on_normal("add_rms_norm", add_rms_norm, shape, shape, width, trained=3, first_saved=1, first_written=1)
    yield on_normal("bias_gelu", bias_gelu, shape, width, trained=2)
    yield on_normal("swiglu", swiglu, shape, shape, trained=2)
    yield on_normal("head_rms_norm", rms_norm, (524288, HEAD), HEAD, trained=2)


def attention_and_loss() -> Iterator[Workload]:
    for shape in (65536, 1024), (4096, 32768), (1024, 131072):
        yield on_normal("softmax", lambda x: F.softmax(x, -1), shape, trained=1)
    for shape in (8192, 50257), (4096, 128256):
        yield Workload(label("cross_entropy", shape), cross_entropy, partial(labelled, *shape), trained=1)
    table = (8192, HEAD)
    inputs = partial(normal, (2, 8192, 32, HEAD), (2, 8192, 8, HEAD), table, table)
    yield Workload("rope 2x8192x32/8", rope, inputs, trained=2, first_saved=2)  # only the tables


def vision() -> Iterator[Workload]:
    for function, shape in (group_norm_silu, (16, 320, 64, 64)), (batch_norm_relu, (128, 256, 28, 28)):
        name = label(f"{function.__name__} nhwc", shape)
        yield Workload(name, function, partial(channels_last, shape), trained=3)


def forward_only() -> Iterator[Workload]:
    square = (8192, 8192)
    yield on_normal("transpose_add", lambda x, y: (x.t() + y).contiguous(), square, square)
    yield on_normal("column_sum", lambda x: x.sum(0), (65536, 1024))
    yield on_normal("sum_of_squares", lambda x: (x.float() ** 2).sum(), square)
    yield Workload(f"adamw fp32 {2**24}", adamw, partial(optimizer_state, 2**24))
    yield on_normal("decode add_rms_norm", add_rms_norm, (8, 4096), (8, 4096), 4096)
    yield on_normal("decode softmax", lambda x: F.softmax(x.float() / 0.7, -1), (8, 128256))


WORKLOADS = (*transformer_layers(), *attention_and_loss(), *vision(), *forward_only())
