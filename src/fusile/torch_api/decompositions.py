"""Gives access to PyTorch's own decompositions, and helps to compare one's results with its op's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def decomposition(overload: Any) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[overload]


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on fake tensors during tracing, without adding nodes. The tracer does not know its results."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing():
        return function(*args, **kwargs)


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def convolves_with_cudnn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> bool:
    """Return whether eager hands `aten.convolution` of these arguments to cuDNN."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        backend = torch._C._select_conv_backend(x, weight, bias, *settings)
    except GuardOnDataDependentSymNode:
        return False
    return backend.name in ("Cudnn", "CudnnTranspose")


def example_convolves_with_cudnn(*operands: Any, settings: Sequence[Any]) -> bool:
    """Ask the same of a traced input and weight at the sizes of the first call, which adds no guard."""

    def at_example_sizes(t: Any) -> torch.Tensor:
        shape, strides = ([n if isinstance(n, int) else n.node.hint for n in each] for each in (t.shape, t.stride()))
        with t.fake_mode:
            return torch.empty_strided(shape, strides, dtype=t.dtype, device=t.device)

    x, weight = map(at_example_sizes, operands)
    return convolves_with_cudnn(x, weight, None, *settings)
