"""Workloads drawn by a seed from the functions and sizes of real models, so that no plan can be tuned to them.

Every function comes up once before any comes up twice. The seed picks its sizes and its type, and a batch size
that makes it move a log-uniform number of bytes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from benchmarks.cases import functions as more
from benchmarks.cases import suite as fixed
from benchmarks.harness.workload import Workload, as_tuple, label

LEAST_BYTES, MOST_BYTES = 20e6, 500e6
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_MIX = ("bf16", "bf16", "fp16", "fp32")
LOSS_SCALE = 2.0**14  # as in fp16 training, where the gradient of a mean loss would underflow without one

# From ViT, BERT, GPT-2, Whisper, DiT, Llama, Qwen, Gemma, Phi, Falcon, DeepSeek, ResNet, ConvNeXt and diffusion U-Nets.
WIDTHS = (384, 576, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048, 2304, 2560, 2880, 3072, 3584, 4096, 4544, 5120, 7168)
INNER_WIDTHS = (1536, 3072, 4304, 4864, 5120, 5632, 6400, 8192, 8960, 9216, 11008, 13824, 14336, 18944, 28672)
VOCABULARIES = (30522, 32000, 32064, 32128, 49152, 50257, 50304, 51865, 100352, 128256, 151936, 201088, 250002, 262144)
LENGTHS = (77, 197, 257, 384, 512, 577, 729, 1024, 1370, 1500, 2048, 4096)
HEADS = (  # of queries, of keys, and their width
    *((12, 12, 64), (14, 2, 64), (16, 16, 72), (32, 32, 80), (32, 32, 96)),
    *((24, 8, 128), (28, 4, 128), (40, 8, 128), (8, 4, 256)),
)
IMAGES = (  # channels, height, width
    *((64, 112, 112), (256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7), (96, 56, 56), (192, 28, 28)),
    *((384, 14, 14), (672, 17, 17), (288, 35, 35), (256, 100, 168), (320, 96, 96), (640, 48, 48), (1280, 24, 24)),
)


@dataclass(frozen=True)
class Sizes:
    """One draw of everything that some function needs."""

    width: int
    inner: int
    vocabulary: int
    length: int
    heads: tuple[int, int, int]
    image: tuple[int, int, int]
    dtype: torch.dtype
    batch: int = 1

    def normal(self, *shapes: int | Sequence[int]) -> list[Tensor]:
        return [torch.randn(shape, dtype=self.dtype) for shape in shapes]


Inputs = Callable[[Sizes], list[Tensor]]


def tokens(count: int = 1, parameters: int = 0) -> Inputs:
    return lambda s: s.normal(*[(s.batch, s.length, s.width)] * count, *[s.width] * parameters)


def inner_tokens(count: int = 1, parameters: int = 0, chunks: int = 1) -> Inputs:
    return lambda s: tokens(count, parameters)(replace(s, width=s.inner * chunks))


def conditioned_tokens(s: Sizes) -> list[Tensor]:
    return tokens()(s) + s.normal(*[(s.batch, s.width)] * 2)


def padded_tokens(s: Sizes) -> list[Tensor]:
    return [*tokens()(s), torch.arange(s.length) < torch.randint(s.length // 2, s.length, (s.batch, 1))]


def logits(count: int = 1) -> Inputs:
    return lambda s: s.normal(*[(s.batch, s.vocabulary)] * count)


def labelled(s: Sizes) -> list[Tensor]:
    return [*logits()(s), torch.randint(s.vocabulary, (s.batch,))]


def scores(s: Sizes) -> list[Tensor]:
    return s.normal((s.batch, s.heads[0], s.length, s.length))


def causal_scores(s: Sizes) -> list[Tensor]:
    return [*scores(s), torch.ones(s.length, s.length, dtype=torch.bool).triu(1)]


def rotary(count: int, parameters: int = 0) -> Inputs:
    def make(s: Sizes) -> list[Tensor]:
        *heads, width = s.heads
        projections = [(s.batch, s.length, n, width) for n in heads[:count]]
        return s.normal(*projections, *[width] * parameters, *[(s.length, width)] * 2)

    return make


def attended(s: Sizes) -> list[Tensor]:
    return s.normal((s.batch, s.heads[0], s.length, s.heads[2]))


def images(count: int = 1, parameters: int = 0, layout: torch.memory_format = torch.contiguous_format) -> Inputs:
    def make(s: Sizes) -> list[Tensor]:
        batches = [x.contiguous(memory_format=layout) for x in s.normal(*[(s.batch, *s.image)] * count)]
        return batches + s.normal(*[s.image[0]] * parameters)

    return make


def gated_images(s: Sizes) -> list[Tensor]:
    return images(layout=torch.channels_last)(s) + s.normal((s.batch, s.image[0]))


def softmax(x):
    return x.softmax(-1)


def kind(function: Callable, inputs: Inputs, note: str = "", **backward: int) -> Callable[[Sizes], Workload]:
    name = f"{function.__name__} {note}".strip()
    return lambda sizes: Workload(name, function, partial(inputs, sizes), **backward)


KINDS = (
    kind(fixed.rms_norm, tokens(1, 1), trained=2),
    kind(fixed.layer_norm, tokens(1, 2), trained=3),
    kind(fixed.add_rms_norm, tokens(2, 1), trained=3, first_saved=1, first_written=1),
    kind(more.add_layer_norm, tokens(2, 2), trained=4, first_saved=1, first_written=1),
    kind(more.gemma_norm, tokens(1, 1), trained=2),
    kind(more.ada_layer_norm, conditioned_tokens, trained=3),
    kind(more.l2_normalize, tokens(), trained=1),
    kind(fixed.bias_gelu, inner_tokens(1, 1), trained=2),
    kind(fixed.swiglu, inner_tokens(2), trained=2),
    kind(more.geglu, inner_tokens(chunks=2), trained=1),
    kind(more.layer_scale, tokens(2, 1), trained=3, first_saved=1, first_written=1),
    kind(softmax, scores, trained=1),
    kind(more.masked_softmax, causal_scores, trained=1, end_saved=1),
    kind(more.capped_softmax, scores, trained=1),
    kind(fixed.rope, rotary(2), trained=2, first_saved=2),
    kind(more.qk_norm_rope, rotary(2, 2), trained=4),
    kind(more.interleaved_rope, rotary(1), trained=1, first_saved=1),
    kind(more.log_softmax, logits(), trained=1),
    kind(fixed.cross_entropy, labelled, trained=1),
    kind(more.smoothed_cross_entropy, labelled, trained=1),
    kind(more.picked_cross_entropy, labelled, trained=1),
    kind(more.kl_divergence, logits(2), trained=1),
    kind(fixed.batch_norm_relu, images(1, 2), "nchw", trained=3),
    kind(fixed.batch_norm_relu, images(1, 2, torch.channels_last), "nhwc", trained=3),
    kind(fixed.group_norm_silu, images(1, 2), "nchw", trained=3),
    kind(fixed.group_norm_silu, images(1, 2, torch.channels_last), "nhwc", trained=3),
    kind(more.instance_norm, images(1, 2), "nchw", trained=3),
    kind(more.channel_layer_norm, images(1, 2), "nchw", trained=3),
    kind(more.squeeze_excite, gated_images, "nhwc", trained=2),
    kind(more.mean_pool, padded_tokens),
    kind(more.bias_gradient, inner_tokens()),
    kind(more.merge_heads, attended),
    kind(more.image_to_tokens, images()),
    kind(more.join_skip, images(2, layout=torch.channels_last), "nhwc"),
    kind(more.pad_image, images(), "nchw"),
)


def draw(seed: int, count: int = 64) -> list[Workload]:
    """Workloads with `count` passes in all, or one more; a forward and a backward pass count as two."""
    random, drawn = Random(seed), []
    kinds, dtypes = _dealt(random, KINDS), _dealt(random, DTYPE_MIX)
    while sum(2 if workload.trained else 1 for workload in drawn) < count:
        drawn.append(_sized(random, next(kinds), next(dtypes)))
    return drawn


def moved_bytes(workload: Workload) -> list[int]:
    with torch.device("meta"):
        inputs = workload.make_inputs()
    return workload.moved_bytes(inputs, as_tuple(workload.function(*inputs)))


def _dealt(random: Random, deck: Sequence) -> Iterator:
    return itertools.chain.from_iterable(random.sample(deck, len(deck)) for _ in itertools.count())


def _sized(random: Random, make: Callable[[Sizes], Workload], dtype: str) -> Workload:
    while True:
        choices = map(random.choice, (WIDTHS, INNER_WIDTHS, VOCABULARIES, LENGTHS, HEADS, IMAGES))
        sizes = Sizes(*choices, DTYPES[dtype])
        wanted = math.exp(random.uniform(math.log(LEAST_BYTES), math.log(MOST_BYTES)))
        workload = make(replace(sizes, batch=math.ceil(wanted / moved_bytes(make(sizes))[0])))
        if all(LEAST_BYTES <= moved <= MOST_BYTES for moved in moved_bytes(workload)):
            with torch.device("meta"):
                name = label(f"{workload.name} {dtype}", workload.make_inputs()[0].shape)
            return replace(workload, name=name, loss_scale=LOSS_SCALE if dtype == "fp16" else 1.0)
