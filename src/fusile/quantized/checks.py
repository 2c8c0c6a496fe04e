"""Checks the arguments of the quantized layers and their ops. The same checks run in eager and during tracing."""

import torch
from torch import Tensor

from fusile.compose.block_scales import E4M3, FLOATS, NVFP4_BLOCK, OFFSETS


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def typed(name: str, t: Tensor, dtypes: tuple[torch.dtype, ...], like: Tensor) -> None:
    """Every call of a layer runs this, so its messages are only formatted on failure."""
    if t.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {t.dtype}")
    if t.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the other arguments, not on {t.device}")


def in_blocks(x: Tensor, block: int) -> None:
    typed("the tensor to quantize", x, FLOATS, x)
    width = x.shape[-1] if x.dim() else 1
    require(width % block == 0, f"blocks of {block} need a last axis that is a multiple of {block}, but it has {width}")


def global_scale(scale: Tensor, values: Tensor) -> None:
    typed("the global scale", scale, (torch.float32,), values)
    is_batched = values.dim() == 3 and scale.shape == values.shape[:1]
    require(
        is_batched or scale.numel() == 1,
        f"the global scale must be one number, or one for each matrix, but has the shape {list(scale.shape)}",
    )


def quantized(values: Tensor, scales: Tensor, scale: Tensor) -> None:
    typed("the packed values", values, (torch.uint8,), values)
    typed("the block scales", scales, (E4M3,), values)
    require(
        scales.dim() and values.shape == (*scales.shape[:-1], scales.shape[-1] * (NVFP4_BLOCK // 2)),
        f"each block scale stands for {NVFP4_BLOCK // 2} bytes of the last axis, "
        f"but the values have the shape {list(values.shape)} and the scales {list(scales.shape)}",
    )
    global_scale(scale, values)


def offsets(name: str, t: Tensor, like: Tensor, groups: int | None = None) -> None:
    typed(name, t, OFFSETS, like)
    fits = t.dim() == 1 and t.shape[0] > 0 and (groups is None or t.shape[0] == groups)
    require(
        fits,
        f"{name} must have one number for each of {groups or 'one or more'} groups, but has the shape {list(t.shape)}",
    )


def tokens(x: Tensor, values: Tensor, width: int) -> None:
    typed("the input", x, FLOATS, values)
    if not x.dim() or x.shape[-1] != width:
        raise ValueError(f"the input must have {width} features, but has the shape {list(x.shape)}")
