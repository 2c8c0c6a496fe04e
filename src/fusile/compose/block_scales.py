"""Builds NVFP4 and MXFP8 quantization in the tensor IR. In both, each block of the last axis shares one scale.

docs/quantization.md describes the formats. Kernels hold two FP4 codes in a uint8, with the even one in the low half.
They hold a power-of-two scale as its biased exponent, also in a uint8.
"""

import math

import torch

from fusile.ir import e2m1
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import MAX, SUM
from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import ONE, Expr, const
from fusile.ir.ops import Operand, Tensor

NVFP4_BLOCK, MXFP8_BLOCK = 16, 32
E4M3 = torch.float8_e4m3fn
FP4, E8M0 = CODES = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu  # what kernels hold as bytes
FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # what can be quantized
OFFSETS = (torch.int32, torch.int64)  # the types of the offsets of groups
LARGEST_E4M3 = torch.finfo(E4M3).max

_F32 = torch.float32
_BIAS, _FRACTION = 127, 23  # the exponent bias and the fraction bits of fp32


def _float(value: float) -> Operand:
    return constant(value, _F32)


def _in_blocks(b: Builder, x: Tensor, size: int, count: Expr | None = None) -> Tensor:
    """View [..., K] as [..., K / size, size]."""
    shape = (*x.shape[:-1], x.shape[-1] // size if count is None else count, const(size))
    return b.view(x, shape, lambda *at: (*at[:-2], at[-2] * size + at[-1]))


def _in_rows(b: Builder, blocks: Tensor) -> Tensor:
    """View [..., K / size, size] as [..., K]."""
    return b.reshape(blocks, (*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1]))


def _for_blocks(b: Builder, scales: Tensor) -> Tensor:
    return b.unsqueeze(scales, [len(scales.shape)])


def _largest(b: Builder, blocks: Tensor) -> Tensor:
    return b.reduce(MAX, [b.apply("abs", blocks)], [len(blocks.shape) - 1])[0]


def _to_e4m3(b: Builder, x: Tensor) -> Tensor:
    return b.cast(b.apply("maximum", b.apply("minimum", x, _float(LARGEST_E4M3)), _float(-LARGEST_E4M3)), E4M3)


def pack_e2m1(b: Builder, x: Tensor) -> Tensor:
    """Round [..., K] to FP4, and pack each pair of codes into a byte, which gives [..., K / 2]."""
    codes = _in_blocks(b, b.apply("round_e2m1", b.cast(x, _F32), dtype=torch.uint8), 2)
    # The even code is multiplied by 1 and the odd one by 16, so their sum is the packed byte.
    placed = b.apply("mul", codes, b.iota((const(2),), lambda k: 1 + k * 15, torch.int32), dtype=torch.int32)
    return b.cast(b.reduce(SUM, [placed], [len(x.shape)])[0], torch.uint8)


def unpack_nibbles(b: Builder, packed: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Unpack [..., K / 2] bytes to [..., K] 16-bit floats, by the function for codes of this kind, such as "uint4"."""
    which = b.iota((const(2),), lambda k: k, torch.int32)
    return _in_rows(b, b.apply(f"{kind}_in_{C_NAMES[dtype]}", _for_blocks(b, packed), which, dtype=dtype))


def _unscaled(b: Builder, packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpack [..., K / 2] bytes to [..., K] values, each times the least normal number of the 16-bit `dtype`.

    Moving a code's bits into a 16-bit float gives that scaled value, with no arithmetic.
    """
    return unpack_nibbles(b, packed, "e2m1", dtype)


def unpack_e2m1(b: Builder, packed: Tensor) -> Tensor:
    """Unpack FP4 codes to their values in bf16."""
    return b.apply("mul", _unscaled(b, packed, torch.bfloat16), constant(2.0 ** (_BIAS - 1), torch.bfloat16))


def quantize_nvfp4(b: Builder, x: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the packed values and the block scales. `global_scale` must broadcast to the block scales."""
    blocks, overall = _in_blocks(b, b.cast(x, _F32), NVFP4_BLOCK), global_scale or b.full((), 1, _F32)
    scales = _to_e4m3(b, b.apply("mul", b.apply("div", _largest(b, blocks), _float(e2m1.LARGEST)), overall))
    step = b.apply("mul", b.cast(scales, _F32), b.apply("div", _float(1), overall))
    inverse = b.apply("minimum", b.apply("div", _float(1), step), _float(torch.finfo(_F32).max))
    return pack_e2m1(b, _in_rows(b, b.apply("mul", blocks, _for_blocks(b, inverse)))), scales


def dequantize_nvfp4(b: Builder, packed: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """Return the values in fp32."""
    step = _for_blocks(b, b.apply("div", b.cast(scales, _F32), global_scale))
    return _in_rows(
        b, b.apply("mul", _in_blocks(b, unpack_e2m1(b, packed), NVFP4_BLOCK, scales.shape[-1]), step, dtype=_F32)
    )


def nvfp4_operand(b: Builder, packed: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Return a 16-bit matmul operand, and the power of two by which the matmul's sums must then be multiplied.

    Each element is a code times its block's scale. That takes one multiplication, which is exact.
    """
    kind = torch.finfo(dtype)
    boost = 2.0 ** math.floor(math.log2(kind.max / LARGEST_E4M3))
    step = _for_blocks(b, b.apply("mul", b.cast(scales, _F32), _float(boost), dtype=dtype))
    blocks = _in_blocks(b, _unscaled(b, packed, dtype), NVFP4_BLOCK, scales.shape[-1])
    return _in_rows(b, b.apply("mul", blocks, step)), 1 / (kind.tiny * boost)


def quantize_mxfp8(b: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FP8 values, and each block's scale as a biased exponent."""

    def whole(value: int) -> Operand:
        return constant(value, torch.int32)

    blocks = _in_blocks(b, b.cast(x, _F32), MXFP8_BLOCK)
    wanted = b.apply("div", _largest(b, blocks), _float(LARGEST_E4M3))
    bits = b.apply("float_as_int", b.apply("fmin", wanted, _float(2.0**_BIAS)), dtype=torch.int32)
    # Adding a full fraction before the shift rounds the scale up to the next power of two.
    above = b.apply("bitwise_right_shift", b.apply("add", bits, whole(2**_FRACTION - 1)), whole(_FRACTION))
    exponents = b.apply("where", b.apply("le", wanted, _float(2.0**-_BIAS)), whole(0), above)
    exponents = b.apply("where", b.apply("ne", wanted, wanted), whole(255), exponents)
    inverse = b.apply("ldexp", _float(1), b.apply("sub", whole(_BIAS), exponents), dtype=_F32)
    return _in_rows(b, _to_e4m3(b, b.apply("mul", blocks, _for_blocks(b, inverse)))), b.cast(exponents, torch.uint8)


def dequantize_mxfp8(b: Builder, values: Tensor, exponents: Tensor) -> Tensor:
    """Return the values in fp32."""
    power = b.apply("ldexp", _float(1), b.apply("sub", exponents, _float(_BIAS), dtype=_F32))
    step = b.apply("where", b.apply("eq", exponents, constant(255, torch.uint8)), _float(math.nan), power)
    blocks = _in_blocks(b, b.cast(values, _F32), MXFP8_BLOCK, exponents.shape[-1])
    return _in_rows(b, b.apply("mul", blocks, _for_blocks(b, step)))


def for_each_matrix(b: Builder, global_scale: Tensor, rank: int) -> Tensor:
    """Reshape one global scale, or one for each matrix of a batch, so that it broadcasts to `rank` axes."""
    shape = tuple(n for n in global_scale.shape if n is not ONE)
    return b.reshape(global_scale, (*shape, *[ONE] * (rank - len(shape))))
