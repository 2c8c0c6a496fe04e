"""One step of a decoder with a static cache: its skinny matmuls, its attention, and what they may load early."""

import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from schedulers.matmul.harness import BOTH_PATHS, needs_emulator
from support import DEVICE, ON_GPU, Compilation, assert_as_accurate, checkerboard, integers, normal

from fusile.errors import SanitizerError
from fusile.kernel_ir.nodes import WaitForInputs
from fusile.runtime import variant
from fusile.schedulers import scheduler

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


def test_repeated_heads_are_generated_under_dynamic_sizes(monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")

    @torch.no_grad()
    def attention(q, k):
        k = k[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(q, k, k)

    compiled = Compilation(attention, dynamic=True)
    for batch, keys in (3, 50), (5, 70):
        q, k = normal(batch, 4, 1, 16, dtype=BF16), normal(batch, 2, keys, 16, dtype=BF16)
        assert_as_accurate(compiled(q, k), attention(q, k), attention(q.double(), k.double()))
    assert not compiled.calls
    assert len(compiled.graphs) == 1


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


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def project(x, scale, wq, wk, wv, cos, sin, keys, values, position):
    """This is the first part of a layer: the norm, the three projections, RoPE and the write into the cache."""
    x = F.rms_norm(x, x.shape[-1:], scale, 1e-6)
    q, k, v = (F.linear(x, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for w in (wq, wk, wv))
    keys.index_copy_(2, position, rotated(k, cos, sin))
    values.index_copy_(2, position, v)
    return rotated(q, cos, sin)


@pytest.mark.parametrize(("batch", "launches", "checked"), [(1, 1, False), (3, 2, False), (1, 3, True)])
def test_the_projections_share_a_launch_with_their_norm_rope_and_cache(batch, launches, checked, monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "auto")
    weights = [normal(rows, 704, dtype=BF16) / 16 for rows in (576, 192, 192)]
    angles, caches = normal(2, batch, 1, 1, 64, dtype=BF16), normal(2, batch, 3, 10, 64, dtype=BF16)
    args = normal(batch, 1, 704, dtype=BF16), normal(704, dtype=BF16), *weights, *map(torch.clone, angles)

    def results(fn, dtype):
        written = [cache.to(dtype, copy=True) for cache in caches]
        return fn(*(x.to(dtype) for x in args), *written, torch.tensor([9], device=DEVICE)), *written

    compiled = Compilation(project, cuda_graphs=True, check=checked)
    for found in zip(results(compiled, BF16), results(project, BF16), results(project, torch.float64), strict=True):
        assert_as_accurate(*found)
    assert not compiled.calls
    assert compiled.launches - compiled.saved_launches == launches


def test_a_norm_that_is_also_returned_keeps_its_kernel(monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "auto")

    def both(x, weight):
        x = F.layer_norm(x, x.shape[-1:])
        return F.linear(x, weight), x

    args = normal(1, 264, dtype=BF16), normal(520, 264, dtype=BF16)
    for fn, launches in (both, 2), (lambda *args: both(*args)[:1], 1):
        compiled = Compilation(fn)
        assert_as_accurate(compiled(*args)[0], fn(*args)[0], fn(*(x.double() for x in args))[0])
        assert (compiled.calls, compiled.launches) == (set(), launches)


def test_a_norm_is_not_recomputed_from_memory_that_has_changed(monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "auto")

    def step(x, weight):
        normalized = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        x.add_(3)
        return F.linear(normalized, weight)

    x, weight = normal(1, 264, dtype=BF16), normal(520, 264, dtype=BF16)
    assert_as_accurate(Compilation(step)(x.clone(), weight), step(x.clone(), weight), step(x.double(), weight.double()))


@needs_emulator
def test_the_emulator_allows_an_early_prefetch_and_catches_an_early_load(monkeypatch):
    args = normal(1, 256, dtype=BF16), normal(520, 256, dtype=BF16)
    compiled = Compilation(F.linear)
    compiled(*args)
    (text,) = (source.text for source in sources(compiled))
    assert text.index("prefetch_to_l2") < text.index("wait_for_inputs")

    def waiting_last(kernel, *_):
        return replace(kernel, body=(*kernel.body, WaitForInputs()))

    torch.compiler.reset()
    variant._lowered.cache_clear()
    monkeypatch.setattr(scheduler, "with_weights_streamed", waiting_last)
    with pytest.raises(SanitizerError, match=r"access before wait_for_inputs"):
        Compilation(F.linear)(*args)


def sources(compiled):
    return [built[0] for runner in compiled.runners for chosen in runner.chosen for built in chosen.built.values()]


def test_weights_may_lie_at_any_address():
    x, memory = integers(1, 256, dtype=BF16), integers(520 * 256 + 8, dtype=BF16)
    compiled = Compilation(F.linear)
    for start in 0, 4, 1, 8:
        weight = memory[start:][: 520 * 256].view(520, 256)
        torch.testing.assert_close(compiled(x, weight), F.linear(x, weight), rtol=0, atol=0)
    assert not compiled.calls


def test_weights_that_the_kernel_before_has_just_written_are_read_whole():
    def step(x, weight, gradient):
        return F.linear(x, weight.sub_(gradient))

    x, weight, gradient = (integers(*shape, dtype=BF16) for shape in ((1, 512), (520, 512), (520, 512)))
    compiled, eager_weight = Compilation(step), weight.clone()
    for _ in range(3):
        torch.testing.assert_close(compiled(x, weight, gradient), step(x, eager_weight, gradient), rtol=0, atol=0)
    assert not compiled.calls


class Decoder:
    """Decodes three left-padded sequences, and is told each next token."""

    PROMPT = 9

    def __init__(self, model, steps, **compile_options):
        self.model, room = model, self.PROMPT + steps
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=room)
        self.padding = torch.tensor([[0], [3], [8]], device=DEVICE)
        self.mask = torch.arange(room, device=DEVICE) >= self.padding
        self.step = torch.compile(self._advance, **compile_options) if compile_options else self._advance

    def _advance(self, tokens, positions):
        given = {"attention_mask": self.mask, "position_ids": positions, "past_key_values": self.cache}
        return self.model(tokens, **given).logits[:, -1]

    @torch.no_grad()
    def logits(self, tokens, before_each=lambda: None):
        self.cache.reset()
        positions = (torch.arange(tokens.shape[1], device=DEVICE) - self.padding).clamp(min=0)
        self._advance(tokens[:, : self.PROMPT], positions[:, : self.PROMPT])
        found = []
        for k in range(self.PROMPT, tokens.shape[1]):
            arguments = [x[:, k : k + 1].clone(memory_format=torch.contiguous_format) for x in (tokens, positions)]
            before_each()
            found.append(self.step(*arguments).clone())
        return torch.stack(found)


def llama(steps):
    sizes = {"hidden_size": 512, "intermediate_size": 640, "vocab_size": 300, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval().to(DEVICE)
    return model, torch.randint(300, (3, Decoder.PROMPT + steps), device=DEVICE)


@pytest.mark.slow
def test_a_models_logits_are_as_accurate_as_eagers_up_to_the_caches_last_slot():
    steps = 256 if ON_GPU else 3
    model, tokens = llama(steps)
    compiled = Compilation(None)
    ours, eager, exact = (
        Decoder(model, steps, backend=compiled.backend, fullgraph=True).logits(tokens),
        Decoder(model, steps).logits(tokens),
        Decoder(copy.deepcopy(model).float(), steps).logits(tokens),
    )
    errors = [(x.float() - exact).norm(dim=-1) for x in (ours, eager)]
    assert errors[0].mean() <= 1.05 * errors[1].mean()
    assert errors[0].max() <= 1.25 * errors[1].max()
    assert compiled.launches and not compiled.calls


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_thousand_replays_with_random_delays_give_the_same_bits():
    steps = 250
    model, tokens = llama(steps)
    decoder, rng = Decoder(model, steps, backend="fusile", mode="reduce-overhead", fullgraph=True), random.Random(0)
    wanted, side, busy = decoder.logits(tokens), torch.cuda.Stream(), normal(1 << 26)

    def delay():
        """Another stream takes SMs and bandwidth at a random moment of the step."""
        with torch.cuda.stream(side):
            torch.cuda._sleep(rng.randrange(400_000))
            busy[: rng.randrange(1, len(busy))].neg_()

    side.wait_stream(torch.cuda.current_stream())
    for _ in range(4):
        assert torch.equal(decoder.logits(tokens, delay), wanted)
    torch.cuda.synchronize()
