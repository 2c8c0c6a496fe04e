"""Defines the formats in which layers hold their weights. Each is a few lines of tensor code that dequantizes.

No format has a kernel of its own. The compiler fuses this code into a matmul as its prologue, or else generates an
elementwise kernel for it. All formats lay a matrix [N, K] out alike, so that they can be loaded with wide accesses and
stacked along N. The codes are packed along K, with the first one in a byte's low bits. A scale belongs to a block of
one row, so the scales are [N, blocks], and their shape tells the length of a block. A layer of experts has one more
axis in front. The readers in checkpoints/ bring other layouts into this one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from fusile.quantized import ops

# These are the names of a layer's tensors in its `state_dict`.
PACKED, SCALE, ZERO_POINT = "weight_packed", "weight_scale", "weight_zero_point"
GLOBAL_SCALE, GLOBAL_FACTOR = "weight_global_scale", "weight_scale_2"  # The first divides, and the second multiplies.
ORDER = "weight_order"  # If a layer has this, its column j belongs to the input feature `order[j]`.


def _in_blocks(values: Tensor, scales: Tensor) -> Tensor:
    """View [..., K] as [..., blocks, K / blocks]."""
    return torch.unflatten(values, -1, (scales.shape[-1], -1))


def _scaled(dtype: torch.dtype, blocks: Tensor, scales: Tensor) -> Tensor:
    """Multiply each block by its scale, round once to `dtype`, and join the blocks into rows."""
    wide = dtype if scales.dtype == dtype else torch.float32
    return (blocks.to(wide) * scales.to(wide)[..., None]).to(dtype).flatten(-2)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Split each byte into its codes. With 4 bits, the bytes [0x21, 0x43] give [1, 2, 3, 4]."""
    if bits == 8:
        return packed
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return torch.flatten((packed[..., None] >> shifts) & (2**bits - 1), -2)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Undo `unpack`."""
    count = 8 // bits
    return reduce(torch.bitwise_or, (codes[..., k::count] << k * bits for k in range(count)))


def _nvfp4(dtype: torch.dtype, packed: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    result: Tensor = ops.dequantize_nvfp4(packed, scales, global_scale, dtype)
    return result


def _modelopt_nvfp4(dtype: torch.dtype, packed: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    """ModelOpt multiplies by its global scale. Dividing by the reciprocal would round some weights the other way."""
    steps = scales.float() * factor.view(-1, *[1] * (scales.dim() - 1))
    return _scaled(dtype, _in_blocks(ops.unpack_e2m1(packed), scales), steps)


def _mxfp4(dtype: torch.dtype, packed: Tensor, exponents: Tensor) -> Tensor:
    """A scale is 2 ** (exponent - 127), which is bf16 with that exponent field. For 0 it is the subnormal 0x0040."""
    scales = (exponents.to(torch.int16) << 7).clamp_min(0x0040).view(torch.bfloat16)
    return _scaled(dtype, _in_blocks(ops.unpack_e2m1(packed), scales), scales)


def _unsigned(bits: int, dtype: torch.dtype, packed: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """A weight is (code - zero point) * scale. Without zero points, the middle of the codes' range stands for zero."""
    if bits == 4 and dtype.itemsize == 2:
        codes, offset = ops.unpack_uint4(packed, dtype), ops.uint4_offset(dtype)
    else:
        codes, offset = unpack(packed, bits).to(dtype), 0
    zero = offset + (2 ** (bits - 1) if zeros is None else zeros.to(dtype)[..., None])
    return _scaled(dtype, _in_blocks(codes, scales) - zero, scales)


def _signed(dtype: torch.dtype, values: Tensor, scales: Tensor) -> Tensor:
    """The values are e4m3 or int8."""
    return _scaled(dtype, _in_blocks(values, scales), scales)


@dataclass(frozen=True)
class Format:
    bits: int  # A code has this many.
    dequantize: Callable[..., Tensor]  # It takes the type of the result, and then the tensors, in a layer's order.
    # NVFP4 needs no rounding to enter the tensor cores, if its global scale is applied to the sums instead. For such a
    # format, this turns the last tensor into the number that divides them.
    divisor: Callable[[Tensor], Tensor] | None = None


FORMATS = {
    "nvfp4": Format(4, _nvfp4, divisor=lambda global_scale: global_scale),
    "modelopt_nvfp4": Format(4, _modelopt_nvfp4, divisor=torch.reciprocal),
    "mxfp4": Format(4, _mxfp4),
    "uint2": Format(2, partial(_unsigned, 2)),
    "uint4": Format(4, partial(_unsigned, 4)),
    "uint8": Format(8, partial(_unsigned, 8)),
    "int8": Format(8, _signed),
    "fp8": Format(8, _signed),
}


@dataclass(frozen=True)
class Weights:
    """`Weights` is a quantized matrix [N, K], or a batch [G, N, K] of them."""

    format: str
    tensors: Mapping[str, Tensor]  # They are in the order in which the format takes them, and ORDER comes last.

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, width = self.tensors[PACKED].shape
        return (*rows, width * 8 // FORMATS[self.format].bits)

    @property
    def operands(self) -> list[Tensor]:
        """Return the tensors that the format takes."""
        return [t for name, t in self.tensors.items() if name != ORDER]

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        weights = FORMATS[self.format].dequantize(dtype, *self.operands)
        if ORDER not in self.tensors:
            return weights
        return weights.gather(-1, self.tensors[ORDER].argsort().unsqueeze(-2).expand_as(weights))
