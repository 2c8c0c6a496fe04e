"""Holds the tensor operations that both the evaluator and the JIT call at run time."""

from collections.abc import Sequence

import torch

from fusile.errors import LaunchError
from fusile.host.overlap import overlapping
from fusile.ir.ops import has_strides
from fusile.torch_api import launching
from fusile.torch_api.launching import Allocator


def allocator(device: torch.device) -> Allocator:
    """Return the allocation function for a device.

    On the CPU only emulated kernels use the memory. It is filled with 0xFF there, so that a missing write shows as NaN.
    """
    allocate = launching.allocator(device)

    def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        t = allocate(shape, strides, dtype)
        t.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
        return t

    return poisoned if device.type == "cpu" else allocate


def upload(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a CPU scalar to the device as the argument of a fill, which does not synchronize as a copy would."""
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def conformed(t: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], indexed: bool) -> torch.Tensor:
    """Return `t` with the given strides, copying it if necessary. If a kernel indexes it, its shape must match."""
    if t.shape != shape:
        if indexed:
            raise LaunchError(f"a tensor that was traced with shape {list(shape)} has shape {list(t.shape)}")
        return t
    if t.numel() == 0 or has_strides(t, strides):
        return t
    return copied(t, strides)


def separated(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return `read`, with a copy in place of each tensor that overlaps a `written` one."""
    if not (found := overlapping(written, read)):
        return read
    return [copied(t, t.stride()) if k in found else t for k, t in enumerate(read, len(written))]


def copied(t: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Return a copy of `t` with the given strides, which may be zero."""
    copy = allocator(t.device)(tuple(t.shape), strides, t.dtype)
    distinct = unexpanded(strides)
    copy[distinct] = t[distinct]
    return copy


def unexpanded(strides: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that keeps one element of each axis with stride 0, and all elements of the other axes."""
    return tuple(slice(None) if stride else slice(1) for stride in strides)
