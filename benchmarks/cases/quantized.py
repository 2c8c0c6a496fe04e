"""Matmuls with narrow weights beside cuBLAS, and block quantization beside Inductor."""

from functools import partial
from random import Random

import torch
import torch.nn.functional as F

from benchmarks.cases.drawn import INNER_WIDTHS, WIDTHS
from benchmarks.cases.suite import rms_norm
from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import compile_with
from benchmarks.harness.rivals import Rivalry
from benchmarks.harness.timing import DEVICE
from benchmarks.harness.workload import Workload
from fusile import nvfp4
from fusile.quantized import formats

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# Outputs and inputs of layers of Llama 3 8B and 70B, Qwen3 4B, Llama 3.2 1B and Llama 4 Scout.
LAYERS = [(14336, 4096), (4096, 14336), (6144, 4096), (28672, 8192), (2560, 9728), (2048, 2048), (16384, 5120)]
MANY_TOKENS = 64, 128, 512, 1024, 4096
# Experts, outputs, inputs and routed tokens: also those of Mixtral, Qwen3 30B and Llama 4 Scout.
EXPERTS = [
    (16, 4096, 5120, 32),
    (8, 14336, 4096, 64),
    (128, 1536, 2048, 256),
    (128, 1536, 2048, 8),
    (16, 16384, 5120, 1),
]


def filled(layer):
    layer.weight_packed.random_(256)
    layer.weight_scale.copy_(torch.empty(layer.weight_scale.shape).uniform_(32, 448))
    layer.weight_global_scale.uniform_(1e4, 1e5)
    return layer


def apply(layer, *inputs):
    return layer(*inputs)


def linear(n, k, tokens):
    def inputs():
        return [filled(nvfp4.Linear(k, n, bias=False, dtype=BF16)), torch.randn(tokens, k, dtype=BF16)]

    workload = Workload(f"NVFP4 {n}x{k}, {tokens}", apply, inputs)
    return Rivalry(workload, "cuBLAS bf16", lambda layer, x: partial(F.linear, x, layer.weight.clone()))


def grouped(groups, n, k, tokens, even):
    def inputs():
        routes = torch.arange(tokens) % groups if even else torch.randint(groups, (tokens,))
        ends = routes.bincount(minlength=groups).cumsum(0).int()
        return [filled(nvfp4.GroupedLinear(groups, k, n, dtype=BF16)), torch.randn(tokens, k, dtype=BF16), ends]

    workload = Workload(f"NVFP4 {groups} of {n}x{k}, {tokens} {'evenly' if even else 'at random'}", apply, inputs)
    return Rivalry(
        workload,
        "_grouped_mm bf16",
        lambda layer, x, ends: partial(F.grouped_mm, x, layer.weight.clone().mT, offs=ends),
    )


# For each format of other libraries' checkpoints: Fusile's name for it, the length of a block, and its scales' type.
CHECKPOINT_FORMATS = {
    "W4A16": ("uint4", 128, BF16),
    "AWQ": ("uint4", 128, BF16),
    "MXFP4": ("mxfp4", 32, torch.uint8),
    "block FP8": ("fp8", 128, torch.float32),
}


def loaded(name, n, k, tokens):
    """A layer as `from_pretrained` makes it."""
    format, block, scale_type = CHECKPOINT_FORMATS[name]

    def inputs():
        codes = torch.randn(n, k).to(E4M3) if format == "fp8" else torch.randint(256, (n, k // 2), dtype=torch.uint8)
        scales = torch.rand(n, k // block) + (120 if format == "mxfp4" else 1)
        tensors = {formats.PACKED: codes, formats.SCALE: scales.to(scale_type)}
        if name == "AWQ":
            tensors[formats.ZERO_POINT] = torch.randint(16, scales.shape, dtype=torch.uint8)
        return [nvfp4.Linear._holding(formats.Weights(format, tensors), None, BF16), torch.randn(tokens, k, dtype=BF16)]

    workload = Workload(f"{name} {n}x{k}, {tokens}", apply, inputs)
    return Rivalry(workload, "cuBLAS bf16", lambda layer, x: partial(F.linear, x, layer.weight.clone()))


def int8(n, k, tokens):
    def inputs():
        return [torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (tokens, n)]

    def prepare(x, w):
        padded = F.pad(x, (0, 0, 0, 32 - tokens))  # it refuses 16 rows or fewer
        return lambda: torch._int_mm(padded, w.T)[:tokens]

    workload = Workload(f"int8 {n}x{k}, {tokens}", lambda x, w: torch._int_mm(x, w.T), inputs)
    return Rivalry(workload, "_int_mm", prepare, lambda ours, theirs: float(not torch.equal(ours, theirs)))


def int8_weights(n, k, tokens):
    def inputs():
        w = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        return [torch.randn(tokens, k, dtype=BF16), w, torch.rand(n, dtype=BF16)]

    workload = Workload(f"int8 weights {n}x{k}, {tokens}", lambda x, w, scale: F.linear(x, w.to(BF16)) * scale, inputs)
    return Rivalry(workload, "cuBLAS bf16", lambda x, w, scale: partial(F.linear, x, w.to(BF16) * scale[:, None]))


def norm_and_quantize(x, weight, global_scale, starts, padded_starts):
    values, scales, _ = nvfp4.quantize(rms_norm(x, weight), global_scale)
    return values, nvfp4.lay_out_scales(scales, starts, padded_starts)


def the_same_in_tensor_code(x, weight, global_scale, starts, padded_starts):
    blocks = rms_norm(x, weight).float().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6 * global_scale).clamp_max(448).to(E4M3)
    scaled = blocks * (scales.float() * global_scale.reciprocal()).reciprocal()[..., None]
    size, codes = scaled.abs(), scaled.signbit() * 8
    for below, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
        codes = codes + (size >= tie if below % 2 else size > tie)
    codes = codes.to(torch.uint8).flatten(1)
    storage = scales.new_empty(len(x) + 127 * len(starts), scales.shape[1], dtype=torch.uint8)
    storage.view(-1)[addresses(*scales.shape, starts, padded_starts)] = scales.view(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, storage


def addresses(rows, columns, starts, padded_starts):
    m, k = torch.arange(rows, device=starts.device)[:, None], torch.arange(columns, device=starts.device)
    row = m + (padded_starts - starts)[(m >= starts).sum(1, keepdim=True) - 1]
    return row // 128 * 128 * columns + k // 4 * 512 + row % 32 * 16 + row // 32 % 4 * 4 + k % 4


def quantization(rows, width, groups=16):
    def offsets():
        starts = F.pad(torch.arange(1, groups) * (rows // groups) - 37, (1, 0))
        room = (starts.diff() + 127) // 128 * 128
        return starts.int(), F.pad(room.cumsum(0), (1, 0)).int()

    def inputs():
        return [torch.randn(rows, width, dtype=BF16), torch.rand(width, dtype=BF16), torch.tensor(400.0), *offsets()]

    def error(ours, theirs):
        """Inductor does not round the norm to bf16, so some codes and scales are neighbours of ours."""
        with torch.device(DEVICE):
            at = addresses(rows, width // 16, *offsets())
        a, b = (nvfp4.dequantize(v, s.view(torch.uint8).flatten()[at].view(E4M3), 1.0) for v, s in (ours, theirs))
        return relative_error(a, b) ** 2

    workload = Workload(f"RMSNorm to NVFP4 {rows}x{width}", norm_and_quantize, inputs)
    return Rivalry(
        workload, "Inductor", lambda *given: partial(compile_with("inductor", the_same_in_tensor_code), *given), error
    )


CASES = [
    *(linear(n, k, tokens) for n, k in LAYERS for tokens in (1, 16)),
    *(linear(*LAYERS[0], tokens) for tokens in (4, 32, *MANY_TOKENS)),
    *(linear(*LAYERS[1], tokens) for tokens in (64, 512)),
    grouped(8, 14336, 4096, 1024, even=False),
    grouped(*EXPERTS[0], even=True),
    *(grouped(*sizes, even=False) for sizes in EXPERTS),
    *(int8(n, k, tokens) for n, k in LAYERS[:2] for tokens in (1, 32)),
    *(int8_weights(n, k, tokens) for n, k in (LAYERS[0], LAYERS[5]) for tokens in (1, 32)),
    *(quantization(*shape) for shape in [(16384, 4096), (8192, 7168), (32768, 2048)]),
]
# Layers of Qwen2.5 7B, Llama 2 13B and Phi-3 mini, and the experts of gpt-oss 20B. The fit leaves these out, so they
# show how the plan model does on shapes that it was not fitted to.
HELD_OUT_LAYERS = [(18944, 3584), (5120, 13824), (9216, 3072)]
HELD_OUT = [
    *(linear(n, k, tokens) for n, k in HELD_OUT_LAYERS for tokens in (1, 16)),
    grouped(32, 5760, 2880, 32, even=False),
]
LOADED = [loaded(name, *LAYERS[0], tokens) for name in CHECKPOINT_FORMATS for tokens in (1, 16, 64, 512)]


def draw_products(seed, count=16):
    """More cases to fit the plan model to, from the sizes of real models."""
    random = Random(seed)

    def experts(n, k, tokens):
        return grouped(random.choice((8, 16, 32, 64)), min(n, 4096), min(k, 4096), tokens * 4, even=False)

    layers = [pair for a in WIDTHS for b in INNER_WIDTHS if b <= 6 * a for pair in [(a, b), (b, a)]]
    layers = random.sample([pair for pair in layers if pair not in HELD_OUT_LAYERS], count)
    kinds = (linear, linear, int8, linear, experts, linear, int8_weights, linear)
    return [kinds[i % len(kinds)](n, k, random.choice((1, 2, 8, 12, 16, 24, 32))) for i, (n, k) in enumerate(layers)]
