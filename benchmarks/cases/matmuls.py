"""Bare matmuls of real models' layers, at shapes that a seed draws. Run them with FUSILE_MATMUL=generated."""

import random

from benchmarks.harness.workload import Workload, normal

COUNT = 42
MOST_MULTIPLY_ADDS = 6e11

# Each has its width, the width of its fused query, key and value, that of its MLP, and its vocabulary.
MODELS = {
    "bert-base": (768, 2304, 3072, 30528),
    "bert-large": (1024, 3072, 4096, 30528),
    "gpt2-xl": (1600, 4800, 6400, 50304),
    "vit-h": (1280, 3840, 5120, 1000),
    "smollm2": (960, 1600, 2560, 49152),
    "qwen3-0.6b": (1024, 4096, 3072, 151936),
    "qwen2.5-1.5b": (1536, 2048, 8960, 151936),
    "qwen2.5-7b": (3584, 4608, 18944, 152064),
    "gemma2-2b": (2304, 4096, 9216, 256000),
    "phi3-mini": (3072, 9216, 8192, 32064),
    "llama-1b": (2048, 3072, 8192, 128256),
    "llama2-7b": (4096, 12288, 11008, 32000),
    "llama-8b": (4096, 6144, 14336, 128256),
    "llama2-13b": (5120, 15360, 13824, 32000),
}
TOKENS = 2048, 3000, 4096, 6144, 8192, 12608, 16384, 32768


def forward(x, weight):
    return x @ weight.t()


def input_gradient(gradient, weight):
    return gradient @ weight


def weight_gradient(gradient, x):
    return gradient.t() @ x


def draw(seed):
    """Draw a layer and a number of tokens for each case, and take the three layouts in turn."""
    rng, found = random.Random(seed), {}
    while len(found) < COUNT:
        width, qkv, hidden, vocabulary = MODELS[rng.choice(list(MODELS))]
        layers = [(qkv, width), (width, width), (hidden, width), (width, hidden)] * 2 + [(vocabulary, width)]
        (outputs, inputs), tokens = rng.choice(layers), rng.choice(TOKENS)
        function, shapes = [
            (forward, ((tokens, inputs), (outputs, inputs))),
            (input_gradient, ((tokens, outputs), (outputs, inputs))),
            (weight_gradient, ((tokens, outputs), (tokens, inputs))),
        ][len(found) % 3]
        name = f"{function.__name__} {tokens}x{outputs}x{inputs}"
        if tokens * outputs * inputs <= MOST_MULTIPLY_ADDS:
            flops = 2 * tokens * outputs * inputs
            found[name] = Workload(name, function, lambda s=shapes: normal(*s), flops=flops, bare_matmuls=True)
    return list(found.values())
