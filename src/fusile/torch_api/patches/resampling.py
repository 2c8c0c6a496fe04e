"""Keeps upsampling ops from being decomposed during tracing.

PyTorch decomposes them before autograd, whatever the backend asks for. The gradient is then a scatter, and the
positions are not rounded as in eager.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusile.torch_api.patches.python_kernels import KernelTables

# Each op's name, with its mode and the number of axes that it resamples.
RESAMPLINGS = {
    **{f"upsample_nearest{rank}d": ("nearest", rank) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": ("nearest-exact", rank) for rank in (1, 2, 3)},
    **{f"upsample_{prefix}linear{rank}d": ("linear", rank) for rank, prefix in enumerate(("", "bi", "tri"), 1)},
    "upsample_bicubic2d": ("cubic", 2),
}


def resamples(gm: torch.fx.GraphModule) -> bool:
    """Return whether Dynamo's graph calls an op that may be one of these."""
    names = (getattr(node.target, "__name__", "") for node in gm.graph.nodes)
    return any(name == "interpolate" or name.startswith("upsample") for name in names)


def whole_resampling() -> KernelTables:
    """Return tables of Python kernels for these ops that lack the decomposition."""
    import torch._decomp.decompositions  # registers what is set aside here

    keys = torch._C.DispatchKey
    changes: dict[Any, dict[Any, Callable[..., Any]]] = {}
    for name in RESAMPLINGS:
        op, backward = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")
        # The C++ forms of these two would fix symbolic sizes.
        changes[op.vec] = {keys.CompositeImplicitAutograd: partial(_with_sizes, op.default)}
        changes[backward.default] = {keys.Meta: _gradient_like}
        changes[op.default] = {}
    early = keys.Autograd, keys.CompositeImplicitAutograd
    for op, kernels in changes.items():
        kernels.update({key: kernel for key, kernel in op.py_kernels.items() if key not in early})
    return changes


def _with_sizes(op: Any, x: torch.Tensor, size: list[int] | None, *others: Any) -> Any:
    from torch._decomp.decompositions import upsample_compute_output_size
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    *align_corners, factors = others
    size = upsample_compute_output_size(x.shape, size, factors)  # type: ignore[no-untyped-call]
    if statically_known_true(x.shape[0] == 0) and all(n > 0 for n in (*x.shape[1:], *size)):
        return x.reshape(*x.shape[:2], *size).clone()  # PyTorch's shape functions fail on an empty batch
    return op(x, size, *align_corners, *(factors or ()))


def _gradient_like(grad: torch.Tensor, _: object, shape: list[int], *__: object, **___: object) -> torch.Tensor:
    from torch._prims_common import suggest_memory_format

    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))
