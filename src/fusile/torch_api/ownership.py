"""Finds out whether anything else can still reach a tensor's memory."""

import functools
import sys
import weakref

import torch


def owns_memory_alone(t: torch.Tensor) -> bool:
    """Return whether dropping `t` would hand its memory back to PyTorch's allocator.

    Only the holders of the storage are counted, so the caller must have the only reference to `t` itself. `t = t.data`
    sees to that: whoever holds the old tensor then shows as a second holder of the storage.
    """
    if _holders(t) != _holders_of_a_new_tensor() or torch._C._is_cow_tensor(t):  # type: ignore[attr-defined]
        return False
    storage = t.untyped_storage()
    if not storage.resizable():  # The memory is borrowed: from NumPy, through DLPack, or as symmetric memory.
        return False
    # Memory that was sent to another process looks unused from here.
    return torch._C._has_Standard_Deleter(storage._cdata) if t.is_cuda else not storage.is_shared()


def _holders(t: torch.Tensor) -> tuple[int, int, int]:
    """Count the references to a tensor's storage: from C++, which includes all tensors on it, and from Python."""
    storage = t.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), weakref.getweakrefcount(storage)


@functools.cache
def _holders_of_a_new_tensor() -> tuple[int, int, int]:
    """Return the counts that mean one holder. They depend on the versions of Python and of PyTorch."""
    return _holders(torch.empty(1, device="cpu"))
