"""Handles the functional collectives that PyTorch traces."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

WAIT = "_c10d_functional.wait_tensor.default"
_STARTING = """all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced broadcast
    reduce_scatter_tensor reduce_scatter_tensor_coalesced all_to_all_single"""
COLLECTIVES = {f"_c10d_functional.{name}.default" for name in _STARTING.split()}
_NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")


def communicates(name: str) -> bool:
    """Return whether the op of that name exchanges data with other ranks, or waits for such an exchange."""
    return name.partition(".")[0] in _NAMESPACES


def has_nccl() -> bool:
    """Return whether the default group moves CUDA tensors with NCCL."""
    return "cuda:nccl" in dist.get_backend_config()


def arrived(x: Any) -> Any:
    """Return `x`. If it wraps the result of a collective, wait for that and return the plain tensor."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def started(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Callable[[], object]]:
    """Start one of COLLECTIVES, and return its result with a function that waits for it."""
    result = collective(*args, **kwargs)
    tensors = result if isinstance(result, list) else [result]
    return result, lambda: [torch.ops._c10d_functional.wait_tensor.default(t) for t in tensors]
