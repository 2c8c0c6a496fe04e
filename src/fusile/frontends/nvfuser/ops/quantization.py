"""Defines block quantization and the layouts of its scales. As in PyTorch, an FP4 tensor's shape counts bytes."""

from dataclasses import replace

import torch

from fusile.compose import block_scales, scale_layout
from fusile.compose.block_scales import CODES, E4M3, E8M0, FLOATS, FP4, MXFP8_BLOCK, NVFP4_BLOCK, OFFSETS
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.translate.context import OpContext, Value, op
from fusile.ir.expr import ONE, ZERO, Expr
from fusile.ir.ops import Tensor


def demand(name: str, x: Value, dtypes: tuple[torch.dtype, ...], ranks: tuple[int, ...] = ()) -> None:
    """Raise DefinitionError unless the argument `name` has one of these types and ranks, and is not empty."""
    if x.dtype not in dtypes:
        raise DefinitionError(
            f"`{name}` must be {' or '.join(str(DATA_TYPES[d]) for d in dtypes)}, not {DATA_TYPES[x.dtype]}"
        )
    if ranks and x.rank not in ranks:
        raise DefinitionError(f"`{name}` must have {' or '.join(map(str, ranks))} axes, not {x.rank}")
    if ZERO in x.shape:
        raise DefinitionError(f"`{name}` is empty")


def number(ctx: OpContext, name: str, x: Value) -> Tensor:
    """Return an fp32 tensor of one element as a tensor without axes."""
    demand(name, x, (torch.float32,))
    for n in x.shape:
        ctx.extents.match(n, ONE, f"an axis of {name}")
    return ctx.b.view(x.t, (), lambda: [ZERO] * x.rank)


def example(ctx: OpContext, size: Expr) -> int:
    return ctx.extents.value(size) or 1


def bits(ctx: OpContext, x: Value) -> Tensor:
    """Return the tensor as kernels hold it, which is as bytes for the types that they cannot compute with."""
    return ctx.whole(x) if x.dtype not in CODES else ctx.retyped(ctx.whole(x, in_memory=True), torch.uint8)


def _in_blocks(ctx: OpContext, x: Value, size: int) -> Tensor:
    demand("input", x, FLOATS)
    if ctx.extents.value((width := x.shape[-1] if x.rank else ONE) % size):
        raise DefinitionError(
            f"blocks of {size} need a last axis that is a multiple of {size}, but it has {ctx.extents.show(width)}"
        )
    return ctx.whole(x)


def demand_pairs(name: str, x: Value, axis: int) -> None:
    if not x.rank or (x.shape[axis] is not ONE and x.t.strides[axis] is not ONE):
        raise DefinitionError(f"`{name}` is unpacked along axis {axis}, which must be the fastest in memory")


def cast_to_fp4(ctx: OpContext, x: Value) -> Value:
    return Value.of(ctx.retyped(block_scales.pack_e2m1(ctx.b, _in_blocks(ctx, x, 2)), FP4))


def cast_from_fp4(ctx: OpContext, x: Value) -> Value:
    demand("arg", x, (FP4,))
    demand_pairs("arg", x, -1)
    return Value.of(block_scales.unpack_e2m1(ctx.b, bits(ctx, x)))


def _quantize(
    ctx: OpContext, x: Value, global_scale: Value | None, block_size: int, dtype: DataType
) -> tuple[Value, Tensor]:
    """Return the quantized values, and the block scales as kernels hold them."""
    if (torch_dtype(dtype), block_size) == (FP4, NVFP4_BLOCK):
        overall = number(ctx, "global_scale", global_scale) if global_scale else None
        packed, scales = block_scales.quantize_nvfp4(ctx.b, _in_blocks(ctx, x, block_size), overall)
        return Value.of(ctx.retyped(packed, FP4)), scales
    if (torch_dtype(dtype), block_size, global_scale) != (E4M3, MXFP8_BLOCK, None):
        raise DefinitionError(
            "it gives Float4_e2m1fn in blocks of 16, or Float8_e4m3fn in blocks of 32 with no global scale"
        )
    values, exponents = block_scales.quantize_mxfp8(ctx.b, _in_blocks(ctx, x, block_size))
    return Value.of(values), exponents


def _as_scales(ctx: OpContext, t: Tensor) -> Tensor:
    return ctx.retyped(t, E8M0) if t.dtype == torch.uint8 else t


def _plain(ctx: OpContext, scales: Tensor) -> Value:
    return replace(Value.of(_as_scales(ctx, scales)), is_plain_scales=True)


def _laid_out(ctx: OpContext, scales: Tensor, storage: Tensor) -> Value:
    """Return scales that are stored swizzled. Later ops still see the plain scales.

    The caller receives a view of the storage's top left corner, with the shape of the plain scales.
    """
    corner = ctx.b.as_view(ctx.b.view(storage, scales.shape, lambda *at: at))
    return replace(_plain(ctx, scales), stored=_as_scales(ctx, corner))


def group_count(ctx: OpContext, **offsets: Value) -> int:
    first, *_ = offsets.values()
    for name, x in offsets.items():
        demand(name, x, OFFSETS, (1,))
        ctx.extents.match(first.shape[0], x.shape[0], "the axis of the groups")
    return example(ctx, first.shape[0])


def _in_groups(ctx: OpContext, scales: Tensor, input_offsets: Value, output_offsets: Value) -> Value:
    groups = group_count(ctx, input_offsets=input_offsets, output_offsets=output_offsets)
    return _laid_out(
        ctx,
        scales,
        scale_layout.lay_out_groups(ctx.b, scales, ctx.whole(input_offsets), ctx.whole(output_offsets), groups),
    )


@op("nv_block_quantize")
def _block_quantize(
    ctx: OpContext,
    input: Value,
    global_scale: Value | None = None,
    swizzle_block_scales: bool = False,
    block_size: int = NVFP4_BLOCK,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[Value, Value]:
    demand("input", input, FLOATS, (2,) if swizzle_block_scales else ())
    values, scales = _quantize(ctx, input, global_scale, block_size, dtype)
    if swizzle_block_scales:
        return values, _laid_out(ctx, scales, scale_layout.lay_out(ctx.b, scales))
    return values, _plain(ctx, scales)


@op("nv_grouped_block_quantize")
def _grouped_block_quantize(
    ctx: OpContext,
    input: Value,
    input_offsets: Value,
    output_offsets: Value,
    global_scale: Value | None = None,
    block_size: int = NVFP4_BLOCK,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[Value, Value]:
    demand("input", input, FLOATS, (2,))
    values, scales = _quantize(ctx, input, global_scale, block_size, dtype)
    return values, _in_groups(ctx, scales, input_offsets, output_offsets)


@op("preprocess_grouped_matmul_input_sf")
def _preprocess(ctx: OpContext, input: Value, input_offsets: Value, output_offsets: Value) -> Value:
    demand("input", input, (E4M3, E8M0, *FLOATS), (2,))
    return _in_groups(ctx, ctx.b.apply("copy", bits(ctx, input)), input_offsets, output_offsets)
