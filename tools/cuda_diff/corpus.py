"""The programs whose kernels are compared: every family of kernels, at the sizes of real models.

They use only Fusile's public API, since old commits run them too. Their inputs are made on the meta device.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.cases import attention, long_tail, products, suite
from benchmarks.cases.suite import bias_gelu, cross_entropy, labelled, layer_norm, rms_norm, rotate
from benchmarks.harness.workload import Workload, normal
from fusile import DataType, FusionDefinition, MemoryType, ParallelType, nvfp4

MakeInputs = Callable[[], list[Any]]


@dataclass(frozen=True)
class Program:
    """A function for `torch.compile`."""

    name: str
    function: Callable[..., Any]
    calls: Sequence[MakeInputs]
    trained: int = 0  # this many leading inputs get gradients
    dynamic: bool = False
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Definition:
    """A function that fills a `FusionDefinition`."""

    name: str
    define: Callable[[FusionDefinition], Any]
    calls: Sequence[MakeInputs]
    by_hand: bool = False


Case = Program | Definition


def on(*shapes: Any) -> list[MakeInputs]:
    """Return one call, on bf16 tensors of these shapes."""
    return [partial(normal, *shapes)]


def integers(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def programs_of(*workloads: Workload, **options: Any) -> Iterator[Case]:
    for workload in workloads:
        if not workload.name.startswith(("flex", "linear recurrence")):  # PyTorch refuses these on CPU tensors.
            yield Program(workload.name, workload.function, [workload.make_inputs], workload.trained, options=options)


def benchmarks() -> Iterator[Case]:
    return programs_of(*suite.WORKLOADS, *long_tail.WORKLOADS, *products.WORKLOADS)


@torch.no_grad()
def one_query(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def attentions() -> Iterator[Case]:
    yield from programs_of(*attention.WORKLOADS, attention="generated")
    with_dropout = partial(F.scaled_dot_product_attention, dropout_p=0.1, is_causal=True)
    yield Program("attention with dropout", with_dropout, on(*[(16, 12, 1024, 64)] * 3), trained=3)
    decoding = on((1, 32, 1, 128), *[(1, 8, 2048, 128)] * 2)
    yield Program("attention of one query", one_query, decoding, options={"attention": "generated"})


def dynamic_sizes() -> Iterator[Case]:
    """The later calls show which sizes reuse a kernel, and which get a new one."""
    calls = [partial(normal, (rows, width), width) for rows, width in ((16384, 4096), (24, 4096), (30000, 1000))]
    yield Program("dynamic rms_norm", rms_norm, calls, trained=2, dynamic=True)
    yield Program("dynamic bias_gelu", bias_gelu, calls, trained=2, dynamic=True)
    calls = [partial(normal, shape) for shape in ((65536, 1024), (1024, 131072))]
    yield Program("dynamic softmax", lambda x: x.softmax(-1), calls, dynamic=True)
    yield Program("dynamic transpose", lambda x: x.t().contiguous(), calls, dynamic=True)
    yield Program("dynamic cross_entropy", cross_entropy, [partial(labelled, 8192, 50257)], trained=1, dynamic=True)


def optimizer_step(weights, gradients):
    torch._foreach_mul_(weights, 0.999)
    torch._foreach_add_(weights, gradients, alpha=-1e-3)


def write_cache(cache, position, keys):
    cache.index_copy_(2, position, keys * 0.5)


def families() -> Iterator[Case]:
    image, square = (32, 64, 112, 112), (8192, 4096)
    yield Program("scan of rows", lambda x: x.float().cumsum(-1), on((4096, 32768)))
    yield Program("scan of columns", lambda x: x.float().cumsum(0), on(square))
    yield Program("argmax", lambda x: x.argmax(-1), on((64, 128256)))
    yield Program("variance of columns", lambda x: torch.var_mean(x.float(), 0), on(square))
    yield Program("dropout", lambda x, y: F.dropout(x, 0.1) + y, on(square, square), trained=2)
    yield Program("cat", lambda x, y: torch.cat([x.relu(), y], 1), on(square, (8192, 1001)))
    yield Program("64-bit indices", lambda x: x.t().contiguous(), [lambda: [integers(65536, 40000, dtype=torch.int8)]])
    yield Program("batch invariant rms_norm", rms_norm, on(square, 4096), trained=2, options={"batch_invariant": True})

    shapes = (768, 768), (3072, 768), 768, (50257, 768)
    yield Program("foreach", optimizer_step, [lambda: [normal(*shapes), normal(*shapes)]])
    table = [lambda: [*normal((50257, 768)), integers(8, 1024)]]
    yield Program("embedding", lambda weight, tokens: F.embedding(tokens, weight), table, trained=1)
    edges = [lambda: [*normal((100000, 128), (1000000, 128)), integers(1000000)]]
    yield Program("scatter add", lambda x, messages, to: x.index_add(0, to, messages), edges)
    cache = [lambda: [*normal((8, 8, 4096, 128)), integers(1), *normal((8, 8, 1, 128))]]
    yield Program("write to a cache", write_cache, cache)

    yield Program("max pooling", lambda x: F.max_pool2d(x.relu(), 3, 2, 1), on(image), trained=1)
    yield Program("average pooling", lambda x: F.avg_pool2d(x, 2), on(image), trained=1)
    yield Program("reflection padding", lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), on(image), trained=1)
    for mode in "nearest", "bilinear":
        upsample = partial(F.interpolate, scale_factor=2, mode=mode)
        yield Program(f"{mode} upsampling", upsample, on((8, 64, 128, 128)), trained=1)


def int8_weights(x, weight, scale):
    return F.silu(F.linear(x, weight.to(x.dtype) * scale))


def quantized() -> Iterator[Case]:
    def nvfp4_linear(tokens: int) -> list[Any]:
        return [nvfp4.Linear(4096, 14336, device="cpu", dtype=torch.bfloat16), *normal((tokens, 4096))]

    def nvfp4_experts() -> list[Any]:
        layer = nvfp4.GroupedLinear(16, 2048, 1024, device="cpu", dtype=torch.bfloat16)
        return [layer, *normal((32, 2048)), integers(16, dtype=torch.int32)]

    for tokens in 1, 16, 512:
        yield Program(f"nvfp4 linear of {tokens}", lambda layer, x: layer(x), [partial(nvfp4_linear, tokens)])
    yield Program("nvfp4 experts", lambda layer, x, ends: layer(x, ends), [nvfp4_experts])
    yield Program("nvfp4 quantize", lambda x, w: nvfp4.quantize(rms_norm(x, w)), on((8192, 4096), 4096))
    yield Program("mxfp8 quantize", nvfp4.quantize_mxfp8, on((8192, 4096)))
    int8 = partial(integers, dtype=torch.int8)
    yield Program("int8 weights", int8_weights, [lambda: [*normal((4, 4096)), int8(4096, 4096), *normal((4096, 1))]])
    yield Program("int8 matmul", lambda x, w: torch._int_mm(x, w.t()), [lambda: [int8(32, 4096), int8(4096, 4096)]])


def transformer_layer(x, first_norm, qkv, projection, second_norm, bias, up, down, cos, sin):
    heads = F.linear(rms_norm(x, first_norm), qkv).unflatten(-1, (3, -1, 128))
    q, k, v = heads.unbind(2)
    attended = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v.transpose(1, 2))
    x = x + F.linear(attended.transpose(1, 2).flatten(2), projection)
    gate, value = F.linear(layer_norm(x, second_norm, bias), up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * value, down)


def models() -> Iterator[Case]:
    weights = 1024, (3072, 1024), (1024, 1024), 1024, 1024, (8192, 1024), (1024, 4096)
    calls = on((4, 2048, 1024), *weights, (2048, 128), (2048, 128))
    yield Program("transformer layer", transformer_layer, calls, trained=8)


def matrix(fd: FusionDefinition) -> Any:
    return fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)


def define_softmax(fd: FusionDefinition) -> tuple[Any, Any]:
    x = matrix(fd)
    wide = fd.ops.cast(x, DataType.Float)
    weights = fd.ops.exp(fd.ops.sub(wide, fd.ops.broadcast(fd.ops.max(wide, [1]), [False, True])))
    scale = fd.ops.broadcast(fd.ops.reciprocal(fd.ops.sum(weights, [1])), [False, True])
    y = fd.ops.cast(fd.ops.mul(weights, scale), DataType.BFloat16)
    fd.add_output(y)
    return x, y


def define_silu(fd: FusionDefinition) -> None:
    fd.add_output(fd.ops.cast(fd.ops.silu(fd.ops.cast(matrix(fd), DataType.Float)), DataType.BFloat16))


def define_column_statistics(fd: FusionDefinition) -> None:
    for statistic in fd.ops.var_mean(fd.ops.cast(matrix(fd), DataType.Float), [0], 0):
        fd.add_output(statistic)


def schedule_softmax(fd: FusionDefinition) -> None:
    x, y = define_softmax(fd)
    loaded = x.cache_after()
    y.cache_before()
    y.split(1, 8).split(1, 128).reorder({2: 1})
    fd.sched.transform_like(y)
    y.axis(0).parallelize(ParallelType.grid_x)
    y.axis(1).parallelize(ParallelType.block_x)
    fd.sched.parallelize_like(y)
    loaded.axis(2).parallelize(ParallelType.unroll)
    for copy in loaded, y:
        copy.axis(3).parallelize(ParallelType.vectorize)
    fd.sched.inline_most()


def schedule_grid_sum(fd: FusionDefinition) -> None:
    total = fd.ops.sum(fd.ops.reshape(fd.ops.pow(fd.define_tensor([4096, 4096], contiguity=True), 2), [-1]))
    fd.add_output(total)
    total.split(0, 256).outer_split(0, 264)
    partial_sums = total.rfactor([1])
    fd.sched.transform_like(partial_sums)
    partial_sums.axis(0).parallelize(ParallelType.grid_x)
    partial_sums.axis(2).parallelize(ParallelType.block_x)
    fd.sched.parallelize_like(partial_sums)
    fd.sched.inline_most()


def schedule_transpose(fd: FusionDefinition) -> None:
    source = matrix(fd)
    transposed = fd.ops.permute(source, [1, 0])
    fd.add_output(transposed)
    tile = source.cache_after()
    transposed.split(1, 16).split(0, 16).reorder({2: 1})
    fd.sched.transform_like(transposed)
    tile.reorder({3: 2})
    tile.set_memory_type(MemoryType.shared)
    tile.set_allocation_domain(tile.get_loop_domain(), True)
    kinds = ParallelType.grid_y, ParallelType.grid_x, ParallelType.block_y, ParallelType.block_x
    for tensor in tile, transposed:
        for axis, kind in zip(tensor.get_loop_domain(), kinds, strict=True):
            axis.parallelize(kind)


def definitions() -> Iterator[Case]:
    yield Definition("defined softmax", define_softmax, [*on((16384, 4096)), *on((20000, 3000))])
    yield Definition("defined silu", define_silu, on((1024, 4096)))
    yield Definition("defined column statistics", define_column_statistics, on((65536, 1024)))
    yield Definition("hand-scheduled softmax", schedule_softmax, on((16384, 4096)), by_hand=True)
    yield Definition("hand-scheduled grid sum", schedule_grid_sum, [lambda: [torch.empty(4096, 4096)]], by_hand=True)
    yield Definition("hand-scheduled transpose", schedule_transpose, on((8192, 5000)), by_hand=True)


CORPUS = (*benchmarks(), *attentions(), *dynamic_sizes(), *families(), *quantized(), *models(), *definitions())
