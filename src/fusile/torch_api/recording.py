"""Provides what CUDA graphs need to know from PyTorch, such as which inputs keep their addresses."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

copy_each: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def static_inputs() -> list[int]:
    """Return the positions of parameters, buffers and marked tensors among the inputs of the current graph."""
    context = torch._guards.TracingContext.try_get()
    return list(context.fw_metadata.static_input_indices) if context and context.fw_metadata else []


def is_static(t: torch.Tensor) -> bool:
    """Return whether Dynamo expects this input to keep its address, as a parameter, a buffer or a marked tensor."""
    return isinstance(t, torch.nn.Parameter) or hasattr(t, "_dynamo_static_input_type")


def reveals_a_size(node: Node) -> bool:
    """Return whether the node's result has a size or a number that tracing could not know."""
    return bool(node.meta.get("unbacked_bindings"))


def is_dense(t: torch.Tensor) -> bool:
    """Return whether the elements fill their span, each at an address of its own."""
    return bool(torch.ops.aten.is_non_overlapping_and_dense(t))


def release_blas_workspaces() -> None:
    """Free cuBLAS's workspaces. It allocates them again when it next runs."""
    torch._C._cuda_clearCublasWorkspaces()
