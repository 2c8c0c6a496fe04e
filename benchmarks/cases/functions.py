"""Memory-bound pieces of real models that the fixed suite lacks, written as their authors write them."""

import math

import torch
import torch.nn.functional as F

from benchmarks.cases.suite import rms_norm, rotate

# Norms


def gemma_norm(x, weight):
    wide = x.float()
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normal * (1.0 + weight.float())).type_as(x)


def add_layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def ada_layer_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def l2_normalize(x):
    return F.normalize(x, dim=-1)


def channel_layer_norm(x, weight, bias):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return weight[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-6)) + bias[:, None, None]


def instance_norm(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias)


# Activations and residuals


def geglu(projection):
    value, gate = projection.chunk(2, -1)
    return value * F.gelu(gate)


def layer_scale(residual, x, gamma):
    return residual + gamma * x


def squeeze_excite(x, gate):
    return x * torch.sigmoid(gate)[:, :, None, None]


# Attention


def masked_softmax(scores, hidden):
    return F.softmax((scores * 0.125).masked_fill(hidden, -math.inf), -1)


def capped_softmax(scores):
    return F.softmax(torch.tanh(scores / 50.0) * 50.0, -1, dtype=torch.float32).to(scores.dtype)


def qk_norm_rope(queries, keys, query_weight, key_weight, cos, sin):
    return rotate(rms_norm(queries, query_weight), cos, sin), rotate(rms_norm(keys, key_weight), cos, sin)


def interleaved_rope(x, cos, sin):
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos[:, None] + turned * sin[:, None]


# Losses and pooling


def log_softmax(logits):
    return F.log_softmax(logits, -1)


def smoothed_cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def picked_cross_entropy(logits, labels):
    return -F.log_softmax(logits.float(), -1).gather(-1, labels[:, None]).mean()


def kl_divergence(student, teacher):
    return F.kl_div(F.log_softmax(student.float(), -1), F.softmax(teacher.float(), -1), reduction="batchmean")


def mean_pool(x, mask):
    kept = mask[..., None].to(x.dtype)
    return (x * kept).sum(1) / kept.sum(1).clamp(min=1)


def bias_gradient(x):
    return x.sum((0, 1))


# Copies


def merge_heads(x):
    return x.transpose(1, 2).contiguous()


def image_to_tokens(x):
    return x.flatten(2).transpose(1, 2).contiguous()


def join_skip(x, skip):
    return torch.cat((x, skip), 1)


def pad_image(x):
    return F.pad(x, (0, 1, 0, 1))
