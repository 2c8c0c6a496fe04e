"""What the evaluator and the JIT both call."""

from collections.abc import Sequence

import torch

from fusile.errors import LaunchError
from fusile.host.overlap import overlapping
from fusile.ir.ops import has_strides
from fusile.torch_api import launching
from fusile.torch_api.launching import Allocator


def allocator(device: torch.device) -> Allocator:
    """On the CPU only emulated kernels use the memory, and it is poisoned so that a missing write shows."""
    allocate = launching.allocator(device)

    def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        t = allocate(shape, strides, dtype)
        t.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
        return t

    return poisoned if device.type == "cpu" else allocate


def upload(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def conformed(t: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], indexed: bool) -> torch.Tensor:
    if t.shape != shape:
        if indexed:
            raise LaunchError(f"a tensor that was traced with shape {list(shape)} has shape {list(t.shape)}")
        return t
    if t.numel() == 0 or has_strides(t, strides):
        return t
    return copied(t, strides)


def separated(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """`read`, with a copy in place of each tensor that overlaps one which is `written`."""
    if not (found := overlapping(written, read)):
        return read
    return [copied(t, t.stride()) if k in found else t for k, t in enumerate(read, len(written))]


def copied(t: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    copy = allocator(t.device)(tuple(t.shape), strides, t.dtype)
    distinct = unexpanded(strides)
    copy[distinct] = t[distinct]
    return copy


def unexpanded(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that keeps one element of each expanded axis."""
    return tuple(slice(None) if stride else slice(1) for stride in strides)
