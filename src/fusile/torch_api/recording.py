"""What CUDA graphs need to know of PyTorch, such as which inputs stay put."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

copy_each: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def static_inputs() -> list[int]:
    """The positions of parameters, buffers and marked tensors in the forward or inference graph being compiled."""
    context = torch._guards.TracingContext.try_get()
    return list(context.fw_metadata.static_input_indices) if context and context.fw_metadata else []


def reveals_a_size(node: Node) -> bool:
    """Whether the node's result has a size or a number that tracing could not know."""
    return bool(node.meta.get("unbacked_bindings"))


def is_dense(t: torch.Tensor) -> bool:
    """Whether the elements fill their span, each at an address of its own."""
    return bool(torch.ops.aten.is_non_overlapping_and_dense(t))


def release_blas_workspaces() -> None:
    """cuBLAS allocates them again when it next runs."""
    torch._C._cuda_clearCublasWorkspaces()
