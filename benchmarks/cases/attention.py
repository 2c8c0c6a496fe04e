"""Attention as people write it: the library's call, with and without a mask, tensor code, and FlexAttention."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.harness.workload import Workload, normal

SOFT_CAP = 50
WINDOW = 1024


def full(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def masked(q, k, v, mask):
    """Hugging Face's models repeat the heads of keys and values, and pass the mask as a tensor."""

    def repeated(x):
        return x.unsqueeze(2).expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)

    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), attn_mask=mask)


def written_softcap(q, k, v):
    positions = torch.arange(q.shape[2], device=q.device)
    capped = torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / SOFT_CAP) * SOFT_CAP
    visible = capped.masked_fill(positions[:, None] < positions, -torch.inf)
    return visible.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def written_bias(q, k, v, bias):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT + bias
    return scores.softmax(-1) @ v


def alibi(score, batch, head, query, key):
    return score - (query - key) * torch.exp2(-(head + 1) / 2)


def in_window(batch, head, query, key):
    return (query >= key) & (query - key < WINDOW)


def flex_window_alibi(q, k, v, block_mask):
    return flex_attention(q, k, v, alibi, block_mask)


def document_mask(batch, length, documents=1):
    """Each token sees the earlier tokens of its own document."""
    document = (torch.arange(length) * documents // length).expand(batch, -1)
    return [(document[:, :, None] == document[:, None]).tril()[:, None]]


def padding_mask(batch, length):
    lengths = torch.linspace(length / 4, length, batch)
    return [(torch.arange(length) < lengths[:, None])[:, None, None]]


def window_mask(length):
    return [create_block_mask(in_window, None, None, length, length, device=torch.get_default_device())]


def workload(
    name: str, attend: Callable, shape: tuple[int, ...], visible: float, more: Callable = list, trained: int = 3
) -> Workload:
    """`visible` is the share of the pairs of queries and keys that the mask leaves. Only those count as FLOPs."""
    batch, heads, key_heads, length, width = shape

    def inputs():
        projections = normal(*((batch, length, count, width) for count in (heads, key_heads, key_heads)))
        return [*(x.transpose(1, 2) for x in projections), *more()]

    def by_token(*given):
        """A model reads the result token by token. That also gives every peer's gradient the same layout."""
        return attend(*given).transpose(1, 2)

    name = f"{name} {batch}x{heads}/{key_heads}x{length}x{width}"
    flops = 4 * batch * heads * length**2 * width * visible
    return Workload(name, by_token, inputs, trained, flops=flops, tolerance=3e-2)


def workloads() -> Iterator[Workload]:
    for shape in (4, 16, 8, 2048, 128), (1, 16, 4, 8192, 128), (16, 12, 12, 1024, 64):
        yield workload("causal", causal, shape, 1 / 2)
    yield workload("full", full, (1, 24, 24, 4608, 128), 1)
    for shape in (4, 16, 8, 2048, 128), (4, 32, 8, 2048, 64):
        yield workload("causal mask", masked, shape, 1 / 2, partial(document_mask, 4, 2048))
    yield workload("documents mask", masked, (2, 16, 8, 4096, 128), 1 / 10, partial(document_mask, 2, 4096, 5))
    yield workload("padding mask", masked, (32, 12, 12, 512, 64), 5 / 8, partial(padding_mask, 32, 512))
    yield workload("written softcap", written_softcap, (2, 8, 8, 4096, 256), 1 / 2)
    for shape, bias in ((16, 12, 12, 512, 64), (12, 512, 512)), ((4096, 3, 3, 49, 32), (3, 49, 49)):
        yield workload("written bias", written_bias, shape, 1, partial(normal, bias), trained=4)
    yield workload("flex window alibi", flex_window_alibi, (2, 16, 16, 4096, 128), 7 / 32, partial(window_mask, 4096))


WORKLOADS = tuple(workloads())
