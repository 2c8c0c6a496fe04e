"""A decoder in the style of Llama 4 generates tokens with NVFP4 weights, under CUDA graphs.

    python examples/moe_decoder.py --compare
    FUSILE_TARGET=emulator python examples/moe_decoder.py --tiny   # without a GPU

The layers have the sizes of Llama 4 Scout, and random weights. Each takes 5.6 GB, in bf16 and NVFP4 together.
"""

import argparse
import copy
import statistics
import time
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from fusile import nvfp4

PROMPT, CHECKED_TOKENS, TIMED_RUNS = 4, 16, 5
TOLERANCE = (
    2**-8 * 4
)  # times the root of the depth: each layer rounds to bf16 some 16 times, and the errors add at random


@dataclass(frozen=True)
class Sizes:
    layers: int = 4
    hidden: int = 5120
    heads: int = 40
    kv_heads: int = 8
    inner: int = 8192
    experts: int = 16
    vocabulary: int = 202048
    batch: int = 1
    tokens: int = 124


TINY = Sizes(layers=2, hidden=64, heads=4, kv_heads=2, inner=48, experts=4, vocabulary=96, tokens=4)


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


class GroupedLinear(nn.Module):
    """What `nvfp4.GroupedLinear` replaces: rows up to `ends[e]` go through expert e."""

    def __init__(self, experts, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs).normal_(std=inputs**-0.5))

    def forward(self, x, ends):
        return F.grouped_mm(x, self.weight.mT, offs=ends)


class Mlp(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x, *ends):
        gate, up = self.gate_up(x, *ends).chunk(2, -1)
        return self.down(F.silu(gate) * up, *ends)


class Moe(nn.Module):
    """Every token takes the shared expert, and one that the router chooses."""

    def __init__(self, s):
        super().__init__()
        self.router = linear(s.hidden, s.experts)
        self.shared_expert = Mlp(linear(s.hidden, 2 * s.inner), linear(s.inner, s.hidden))
        self.experts = Mlp(GroupedLinear(s.experts, s.hidden, 2 * s.inner), GroupedLinear(s.experts, s.inner, s.hidden))

    def forward(self, x, route):
        scores = self.router(x)
        route = scores.argmax(1) if route is None else route
        ends = (route <= torch.arange(scores.shape[1], device=x.device)[:, None]).sum(1, dtype=torch.int32)
        keys = route * len(x) + torch.arange(len(x), device=x.device)
        places = (keys < keys[:, None]).sum(1)  # for so few tokens, counting beats sorting
        grouped = torch.empty_like(x).index_copy(0, places, x * scores.gather(1, route[:, None]).sigmoid())
        return self.shared_expert(x) + self.experts(grouped, ends)[places], scores


class Attention(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.s, width = s, s.hidden // s.heads
        self.qkv, self.out = linear(s.hidden, (s.heads + 2 * s.kv_heads) * width), linear(s.hidden, s.hidden)
        for name in "keys", "values":
            self.register_buffer(name, torch.zeros(s.batch, s.kv_heads, PROMPT + s.tokens, width))

    def forward(self, x, position):
        s, (*_, length, width) = self.s, self.keys.shape
        qk, v = self.qkv(x).unflatten(1, (-1, width)).split([s.heads + s.kv_heads, s.kv_heads], 1)
        angles = position * 500_000 ** (torch.arange(0, width, 2, device=x.device) / -width)
        q, k = rotated(F.rms_norm(qk, [width], eps=1e-5), angles).split([s.heads, s.kv_heads], 1)
        self.keys[:, :, position], self.values[:, :, position] = k[:, :, None], v[:, :, None]
        seen = torch.arange(length, device=x.device) <= position[:, None]
        mixed = F.scaled_dot_product_attention(q.unflatten(1, (s.kv_heads, -1)), self.keys, self.values, seen)
        return self.out(mixed.flatten(1))


def rotated(x, angles):
    a, b = x.chunk(2, -1)
    return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.first, self.attention = nn.RMSNorm(s.hidden, 1e-5), Attention(s)
        self.second, self.moe = nn.RMSNorm(s.hidden, 1e-5), Moe(s)

    def forward(self, x, position, route):
        x = x + self.attention(self.first(x), position)
        mixed, scores = self.moe(self.second(x), route)
        return x + mixed, scores


class Decoder(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(s.vocabulary, s.hidden), nn.ModuleList()
        self.layers.extend(Layer(s) for _ in range(s.layers))
        self.norm, self.head = nn.RMSNorm(s.hidden, 1e-5), linear(s.hidden, s.vocabulary)
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, tokens, routes=None):
        """For one token of each sequence: the next ones, their logits, and the scores of each layer's router."""
        x, all_scores = self.embedding(tokens), []
        for k, layer in enumerate(self.layers):
            x, scores = layer(x, self.position, None if routes is None else routes[k])
            all_scores.append(scores)
        self.position += 1
        logits = self.head(self.norm(x))
        return logits.argmax(1), logits, torch.stack(all_scores)


def quantized(model):
    """A copy with NVFP4 weights, but for the embedding and the routers. The original gets them dequantized."""
    small = nvfp4.quantize_model(copy.deepcopy(model, {id(p): p for p in model.parameters()}))
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear):
            small.set_submodule(name, nvfp4.GroupedLinear.from_weight(module.weight))
        if isinstance(module, GroupedLinear | nn.Linear):
            module.weight.copy_(small.get_submodule(name).weight)
    return small


def generate(model, step, prompt, count):
    model.position.zero_()
    for tokens in prompt[:-1]:
        step(tokens)
    tokens = prompt[-1]
    return torch.stack([tokens := step(tokens)[0].clone() for _ in range(count)])  # Inductor reuses its results


def check(small, step, model, text):
    """Eager is given the same tokens and routes, since a near tie may go either way and changes all that follows."""
    for m in small, model:
        m.position.zero_()
    _, *ours = map(torch.stack, zip(*map(step, text), strict=True))
    _, *theirs = map(torch.stack, zip(*map(model, text, ours[1].argmax(-1)), strict=True))
    for name, got, wanted in zip(["logits", "routers' scores"], ours, theirs, strict=True):
        error = (got - wanted).float().norm() / wanted.float().norm()
        if not error < TOLERANCE * len(model.layers) ** 0.5:
            raise SystemExit(f"the {name} differ from eager's by {error:.1e} of their size")
        print(f"the {name} match eager's within {error:.1e} of their size")


def tokens_a_second(model, step, prompt, count):
    def timed():
        start = time.perf_counter()
        generate(model, step, prompt, count).cpu()
        return time.perf_counter() - start

    timed()
    return (len(prompt) - 1 + count) * prompt.shape[1] / statistics.median(timed() for _ in range(TIMED_RUNS))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a model that the emulator can run")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batch", type=int, help="sequences that are decoded together")
    parser.add_argument("--compare", action="store_true", help="time it beside the bf16 model under Inductor")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("the full model needs a GPU; without one, set FUSILE_TARGET=emulator and pass --tiny")
    given = {name: value for name in ("layers", "batch") if (value := getattr(arguments, name))}
    s = replace(TINY if arguments.tiny else Sizes(), **given)

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, prompt = Decoder(s), torch.randint(s.vocabulary, (PROMPT, s.batch))
    torch.set_default_dtype(torch.float32)
    small = quantized(model)
    step = torch.compile(small, backend="fusile", mode="reduce-overhead", fullgraph=True)

    text = generate(small, step, prompt, s.tokens)
    print("generated", text[:CHECKED_TOKENS, 0].tolist())
    check(small, step, model, torch.cat((prompt, text))[:CHECKED_TOKENS])
    if arguments.compare:
        ours = tokens_a_second(small, step, prompt, s.tokens)
        theirs = tokens_a_second(model, torch.compile(model, mode="reduce-overhead", fullgraph=True), prompt, s.tokens)
        print(f"tokens a second: NVFP4 under Fusile {ours:.0f}, bf16 under Inductor {theirs:.0f}: {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
