"""Translates the ops of quantized/ops.py."""

from collections.abc import Iterator
from typing import Any

import torch

from fusile.aten.graphs import traced
from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.rules.matmul import groups_of, streamed, trusted_ends
from fusile.aten.support import LIBRARY_OP
from fusile.compose import block_scales, scale_layout
from fusile.compose.matmul import has_long_groups, matmul
from fusile.compose.skinny_matmul import MOST_TOKENS, multiply
from fusile.ir.builder import constant
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import product
from fusile.ir.functions import COMPUTED_ONCE
from fusile.ir.ops import Tensor, dense_strides
from fusile.torch_api import tracing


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
    if weights := streamed(s, s.node.args[0], matrices):
        groups = groups_of(s, ends, x.shape[0])
        return groups.zero_the_rest(groups.multiply(x, weights, s.sizes.example))
    if x.dtype not in HALVES or not has_long_groups(x.shape[0], ends.shape[0], s.sizes.example):
        raise Unsupported(reason=LIBRARY_OP)
    return _gemm(s, x, matrices, ends, x.dtype)


@rule("fusile.linear_nvfp4.default")
def _linear(
    s: Site, x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    b, groups = s.b, ends and groups_of(s, ends, x.shape[0])
    weights, lacking = block_scales.nvfp4_operand(b, packed, scales, x.dtype)
    is_skinny = tracing.is_at_most(
        traced(s.node.args[0]).shape[0], MOST_TOKENS * s.sizes.example(product(packed.shape[:-2]))
    )
    if is_skinny:
        sums = groups.multiply(x, weights, s.sizes.example) if groups else multiply(b, x, weights)
    else:
        sums = _gemm(s, x, _transposed(s, weights), ends, torch.float32)

    def for_each_row(values: Tensor) -> Tensor:
        """A GEMM's epilogue cannot assert, so what follows from the groups' ends is computed beforehand."""
        return values if is_skinny else b.apply(COMPUTED_ONCE.name, values)

    overall = block_scales.for_each_matrix(b, global_scale, 1)
    overall = for_each_row(groups.spread(overall)) if groups and s.sizes.example(overall.shape[0]) > 1 else overall
    result = b.apply("mul", sums, b.apply("div", constant(lacking, torch.float32), overall))
    if bias:
        result = b.apply("add", result, s.fit(groups.spread(bias) if groups else bias, result.shape))
    return b.apply("where", for_each_row(groups.has_rows()), result, constant(0, result.dtype)) if groups else result


def _transposed(s: Site, weights: Tensor) -> Tensor:
    """Return [..., N, K] as a view [..., K, N] of dense memory, which is how a library takes a layer's weights."""
    *groups, n, k = range(len(weights.shape))
    dense = s.b.lay_out(weights, dense_strides(weights.shape))
    strides = (*dense.strides[:n], dense.strides[k], dense.strides[n])
    return s.b.lay_out(s.b.permute(dense, [*groups, k, n]), strides, alias=True)


def _gemm(s: Site, x: Tensor, matrices: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    operands = {"a": x, "b": matrices} | ({"ends": trusted_ends(s, ends, x.shape[0])} if ends else {})
    target: Any = s.node.target if dtype == x.dtype else _in_fp32
    return matmul(s.b, target, operands, s.b.tensor((x.shape[0], matrices.shape[-1]), dtype), reason=LIBRARY_OP)


def _in_fp32(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor | None = None) -> Any:
    """This is the meaning of a GEMM whose sums stay in fp32. It runs only if no kernel can be generated for it."""
    with torch.autocast(x.device.type, enabled=False):
        wide = x.float(), matrices.float()
        return torch.mm(*wide) if ends is None else torch.ops.fusile.grouped_matmul.default(*wide, ends)
