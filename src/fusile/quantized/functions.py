"""Defines the public functions that quantize and dequantize tensors. None of them has a gradient."""

import torch
from torch import Tensor

from fusile.compose.block_scales import LARGEST_E4M3, NVFP4_BLOCK
from fusile.ir import e2m1
from fusile.quantized import checks, ops


def fitting_scale(largest: Tensor) -> Tensor:
    """Return the global scale that maps the magnitude `largest` to the top of NVFP4's range, or 1 if none does."""
    scale = largest.new_full((), LARGEST_E4M3 * e2m1.LARGEST, dtype=torch.float32) / largest.float()
    return torch.where(scale.isfinite() & (scale > 0), scale, 1)


def quantize(x: Tensor, global_scale: Tensor | float | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the packed uint8 values [..., K / 2], the e4m3 block scales [..., K / 16] and the fp32 global scale.

    Without a `global_scale`, one is fitted to all finite values of `x`, which takes a pass of its own.
    """
    checks.in_blocks(x := x.detach(), NVFP4_BLOCK)
    if global_scale is None:
        global_scale = fitting_scale(x.abs().nan_to_num(0, 0).amax() if x.numel() else x.new_zeros(()))
    global_scale = _as_tensor(global_scale, x)
    values, scales = ops.quantize_nvfp4(x, global_scale)
    return values, scales, global_scale


def dequantize(
    values: Tensor, scales: Tensor, global_scale: Tensor | float, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return `code * (block_scale / global_scale)` for each element, rounded once to `dtype`."""
    packed = values.view(torch.uint8) if values.dtype == torch.float4_e2m1fn_x2 else values
    result: Tensor = ops.dequantize_nvfp4(packed, scales.detach(), _as_tensor(global_scale, values), dtype)
    return result


def _as_tensor(scale: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.detach()
    checks.require(0 < scale <= torch.finfo(torch.float32).max, "the global scale must be positive and finite")
    return like.new_full((), scale, dtype=torch.float32)


def quantize_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the e4m3 values, and the power-of-two scale of each block of 32 as `float8_e8m0fnu`."""
    values, exponents = ops.quantize_mxfp8(x.detach())
    return values, exponents.view(torch.float8_e8m0fnu)


def lay_out_scales(scales: Tensor, starts: Tensor, padded_starts: Tensor) -> Tensor:
    """Return the scales [m, k] in the layout that a grouped matmul on Blackwell reads, padded with zeros.

    Group e begins at row `starts[e]` of the scales, and at row `padded_starts[e]`, a multiple of 128, of the storage.
    """
    stored = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    storage: Tensor = ops.lay_out_scales(stored.detach(), starts, padded_starts)
    return storage if stored is scales else storage.view(scales.dtype)
