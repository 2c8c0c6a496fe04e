"""One step of a decoder with a static cache: its skinny matmuls, its attention, and what they may load early."""

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import BOTH_PATHS
from support import DEVICE, Compilation, assert_as_accurate, checkerboard, normal

BF16 = torch.bfloat16


def attend_to_cache(q, k, v, keys, values, position, padding):
    """This is what transformers does: it writes the cache, repeats the KV heads, and masks the empty slots."""
    places = position + torch.arange(q.shape[2], device=q.device)
    slots = torch.arange(keys.shape[2], device=q.device)
    mask = (slots <= places[:, None]) & (slots >= padding[:, None, None, None])
    caches = keys.index_copy_(2, places, k), values.index_copy_(2, places, v)
    repeats = q.shape[1] // k.shape[1]
    repeated = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in caches)
    return F.scaled_dot_product_attention(q, *repeated, attn_mask=mask)


@checkerboard(device=BOTH_PATHS, shape=[(4, 2, 1), (2, 2, 1), (6, 1, 3), (1, 1, 1)])
def test_few_queries_read_the_cache_where_it_lies(device, shape, monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")
    (heads, groups, queries), room = shape, 700
    compiled = Compilation(attend_to_cache, device)
    new = [normal(2, count, queries, 32, dtype=BF16) for count in (heads, groups, groups)]
    for position, padding in ((0, 0), (300, 170), (room - queries, 3)):
        caches = [normal(2, groups, room, 32, dtype=BF16) for _ in range(2)]
        rest = torch.tensor(position, device=DEVICE), torch.tensor([0, padding], device=DEVICE)
        eager_caches = [x.clone() for x in caches]
        with torch.no_grad():
            exact = attend_to_cache(*(x.double() for x in (*new, *caches)), *rest)
            assert_as_accurate(compiled(*new, *caches, *rest), attend_to_cache(*new, *eager_caches, *rest), exact)
        torch.testing.assert_close(caches, eager_caches, rtol=0, atol=0)
    assert not compiled.calls
    assert not any(t.dtype == BF16 and room in (n.value for n in t.shape) for t in compiled.allocated)


def feed_forward(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@pytest.mark.parametrize("tokens", [1, 5])
def test_few_tokens_stream_plain_weights(tokens, monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "auto")
    args = [normal(*shape, dtype=BF16) / 8 for shape in ((tokens, 256), (520, 256), (520, 256), (256, 520))]
    compiled = Compilation(feed_forward)
    assert_as_accurate(compiled(*args), feed_forward(*args), feed_forward(*(x.double() for x in args)))
    assert not compiled.calls
    assert compiled.launches == 2
