"""Block quantization, and the layouts of its scales. A tensor of FP4 has the shape of its bytes, as in PyTorch."""

from dataclasses import replace

import torch

from fusile.compose import block_scales, scale_layout
from fusile.compose.block_scales import CODES, E4M3, E8M0, FLOATS, FP4, MXFP8_BLOCK, NVFP4_BLOCK, OFFSETS
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.translate.context import Value, Writer, op
from fusile.ir.expr import ONE, ZERO, Expr
from fusile.ir.ops import Tensor


def demand(name: str, x: Value, dtypes: tuple[torch.dtype, ...], ranks: tuple[int, ...] = ()) -> None:
    if x.dtype not in dtypes:
        raise DefinitionError(
            f"`{name}` must be {' or '.join(str(DATA_TYPES[d]) for d in dtypes)}, not {DATA_TYPES[x.dtype]}"
        )
    if ranks and x.rank not in ranks:
        raise DefinitionError(f"`{name}` must have {' or '.join(map(str, ranks))} axes, not {x.rank}")
    if ZERO in x.shape:
        raise DefinitionError(f"`{name}` is empty")


def number(w: Writer, name: str, x: Value) -> Tensor:
    demand(name, x, (torch.float32,))
    for n in x.shape:
        w.extents.match(n, ONE, f"an axis of {name}")
    return w.b.view(x.t, (), lambda: [ZERO] * x.rank)


def example(w: Writer, size: Expr) -> int:
    return w.extents.value(size) or 1


def bits(w: Writer, x: Value) -> Tensor:
    """Kernels hold as bytes the types that they cannot compute with."""
    return w.whole(x) if x.dtype not in CODES else w.retyped(w.whole(x, in_memory=True), torch.uint8)


def _in_blocks(w: Writer, x: Value, size: int) -> Tensor:
    demand("input", x, FLOATS)
    if w.extents.value((width := x.shape[-1] if x.rank else ONE) % size):
        raise DefinitionError(
            f"blocks of {size} need a last axis that is a multiple of {size}, but it has {w.extents.show(width)}"
        )
    return w.whole(x)


def demand_pairs(name: str, x: Value, axis: int) -> None:
    if not x.rank or (x.shape[axis] is not ONE and x.t.strides[axis] is not ONE):
        raise DefinitionError(f"`{name}` is unpacked along axis {axis}, which must be the fastest in memory")


def cast_to_fp4(w: Writer, x: Value) -> Value:
    return Value.of(w.retyped(block_scales.pack_e2m1(w.b, _in_blocks(w, x, 2)), FP4))


def cast_from_fp4(w: Writer, x: Value) -> Value:
    demand("arg", x, (FP4,))
    demand_pairs("arg", x, -1)
    return Value.of(block_scales.unpack_e2m1(w.b, bits(w, x)))


def _quantize(
    w: Writer, x: Value, global_scale: Value | None, block_size: int, dtype: DataType
) -> tuple[Value, Tensor]:
    """The values, and the scales as kernels hold them."""
    if (torch_dtype(dtype), block_size) == (FP4, NVFP4_BLOCK):
        overall = number(w, "global_scale", global_scale) if global_scale else None
        packed, scales = block_scales.quantize_nvfp4(w.b, _in_blocks(w, x, block_size), overall)
        return Value.of(w.retyped(packed, FP4)), scales
    if (torch_dtype(dtype), block_size, global_scale) != (E4M3, MXFP8_BLOCK, None):
        raise DefinitionError(
            "it gives Float4_e2m1fn in blocks of 16, or Float8_e4m3fn in blocks of 32 with no global scale"
        )
    values, exponents = block_scales.quantize_mxfp8(w.b, _in_blocks(w, x, block_size))
    return Value.of(values), exponents


def _as_scales(w: Writer, t: Tensor) -> Tensor:
    return w.retyped(t, E8M0) if t.dtype == torch.uint8 else t


def _plain(w: Writer, scales: Tensor) -> Value:
    return replace(Value.of(_as_scales(w, scales)), is_plain_scales=True)


def _laid_out(w: Writer, scales: Tensor, storage: Tensor) -> Value:
    """The layout is only how it is stored. Ops see the plain scales, and the caller the corner of the storage."""
    corner = w.b.as_view(w.b.view(storage, scales.shape, lambda *at: at))
    return replace(_plain(w, scales), stored=_as_scales(w, corner))


def group_count(w: Writer, **offsets: Value) -> int:
    first, *_ = offsets.values()
    for name, x in offsets.items():
        demand(name, x, OFFSETS, (1,))
        w.extents.match(first.shape[0], x.shape[0], "the axis of the groups")
    return example(w, first.shape[0])


def _in_groups(w: Writer, scales: Tensor, input_offsets: Value, output_offsets: Value) -> Value:
    groups = group_count(w, input_offsets=input_offsets, output_offsets=output_offsets)
    return _laid_out(
        w, scales, scale_layout.lay_out_groups(w.b, scales, w.whole(input_offsets), w.whole(output_offsets), groups)
    )


@op("nv_block_quantize")
def _block_quantize(
    w: Writer,
    input: Value,
    global_scale: Value | None = None,
    swizzle_block_scales: bool = False,
    block_size: int = NVFP4_BLOCK,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[Value, Value]:
    demand("input", input, FLOATS, (2,) if swizzle_block_scales else ())
    values, scales = _quantize(w, input, global_scale, block_size, dtype)
    if swizzle_block_scales:
        return values, _laid_out(w, scales, scale_layout.lay_out(w.b, scales))
    return values, _plain(w, scales)


@op("nv_grouped_block_quantize")
def _grouped_block_quantize(
    w: Writer,
    input: Value,
    input_offsets: Value,
    output_offsets: Value,
    global_scale: Value | None = None,
    block_size: int = NVFP4_BLOCK,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[Value, Value]:
    demand("input", input, FLOATS, (2,))
    values, scales = _quantize(w, input, global_scale, block_size, dtype)
    return values, _in_groups(w, scales, input_offsets, output_offsets)


@op("preprocess_grouped_matmul_input_sf")
def _preprocess(w: Writer, input: Value, input_offsets: Value, output_offsets: Value) -> Value:
    demand("input", input, (E4M3, E8M0, *FLOATS), (2,))
    return _in_groups(w, w.b.apply("copy", bits(w, input)), input_offsets, output_offsets)
