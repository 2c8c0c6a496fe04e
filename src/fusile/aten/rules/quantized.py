"""Translates the ops of quantized/ops.py."""

from collections.abc import Iterator

import torch

from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.rules.matmul import groups_of, streamed
from fusile.aten.support import LIBRARY_OP
from fusile.compose import block_scales, scale_layout
from fusile.compose.skinny_matmul import multiply
from fusile.ir.builder import constant
from fusile.ir.ops import Tensor


@rule("fusile.quantize_nvfp4.default")
def _quantize(s: Site, x: Tensor, global_scale: Tensor) -> Iterator[Tensor]:
    yield from block_scales.quantize_nvfp4(s.b, x, block_scales.for_each_matrix(s.b, global_scale, len(x.shape)))


@rule("fusile.dequantize_nvfp4.default")
def _dequantize(s: Site, packed: Tensor, scales: Tensor, global_scale: Tensor, _: torch.dtype) -> Tensor:
    overall = block_scales.for_each_matrix(s.b, global_scale, len(packed.shape))
    return block_scales.dequantize_nvfp4(s.b, packed, scales, overall)


@rule("fusile.unpack_e2m1.default")
def _unpack(s: Site, packed: Tensor) -> Tensor:
    return block_scales.unpack_e2m1(s.b, packed)


@rule("fusile.unpack_uint4.default")
def _unpack_uint4(s: Site, packed: Tensor, dtype: torch.dtype) -> Tensor:
    return block_scales.unpack_nibbles(s.b, packed, "uint4", dtype)


@rule("fusile.quantize_mxfp8.default")
def _quantize_mxfp8(s: Site, x: Tensor) -> Iterator[Tensor]:
    yield from block_scales.quantize_mxfp8(s.b, x)


@rule("fusile.lay_out_scales.default", alias=True)
def _lay_out(s: Site, scales: Tensor, starts: Tensor, padded_starts: Tensor) -> Tensor:
    return scale_layout.lay_out_groups(s.b, scales, starts, padded_starts, s.sizes.example(starts.shape[0]))


@rule("fusile.grouped_matmul.default")
def _grouped_matmul(s: Site, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    weights = streamed(s, s.node.args[0], matrices)
    if weights is None:
        raise Unsupported(reason=LIBRARY_OP)
    groups = groups_of(s, ends, x.shape[0])
    return groups.zero_the_rest(groups.multiply(x, weights, s.sizes.example))


@rule("fusile.linear_nvfp4.default")
def _linear(
    s: Site, x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    b, groups = s.b, ends and groups_of(s, ends, x.shape[0])
    weights, lacking = block_scales.nvfp4_operand(b, packed, scales, x.dtype)
    sums = groups.multiply(x, weights, s.sizes.example) if groups else multiply(b, x, weights)
    overall = block_scales.for_each_matrix(b, global_scale, 1)
    overall = groups.spread(overall) if groups and s.sizes.example(overall.shape[0]) > 1 else overall
    result = b.apply("mul", sums, b.apply("div", constant(lacking, torch.float32), overall))
    if bias:
        result = b.apply("add", result, s.fit(groups.spread(bias) if groups else bias, result.shape))
    return groups.zero_the_rest(result) if groups else result
