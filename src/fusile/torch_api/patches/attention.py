"""Hands each call of `scaled_dot_product_attention` and `flex_attention` to Fusile, before autograd sees it.

That has to happen while the graph is traced, and not in Dynamo's graph. A call may be hidden in one of Dynamo's nodes,
as it is in `nn.MultiheadAttention`, and autocast has not yet cast the operands there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusile.torch_api.patches.mechanism import Hook, Patch
from fusile.torch_api.patches.python_kernels import KernelTables

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class AttentionCalls:
    """Intercepts the attention of one graph. Each writer is called with PyTorch's function, and then the arguments."""

    def __init__(self, write_sdpa: Callable[..., Any], write_flex: Callable[..., Any]) -> None:
        self._write_sdpa, self._write_flex = write_sdpa, write_flex
        self._depth = 0  # This counts the graphs that are being traced, one inside the other.

    def kernels(self) -> KernelTables:
        sdpa = partial(self._call, self._write_sdpa, partial(_SDPA._op_dk, _COMPOSITE))
        return {_SDPA: {**_SDPA.py_kernels, _COMPOSITE: sdpa}}

    def patches(self) -> list[Patch]:
        from torch.fx.experimental import proxy_tensor

        flex = type(torch.ops.higher_order.flex_attention)
        return [
            Hook(proxy_tensor, "dispatch_trace", self._count_depth),
            Hook(flex, "__call__", self._call_flex, is_needed=lambda: False),  # Only speed depends on this one.
        ]

    def _count_depth(self, trace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return trace(*args, **kwargs)
        finally:
            self._depth -= 1

    def _call_flex(self, original: Callable[..., Any], op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._write_flex, partial(original, op), *args, **kwargs)

    def _call(self, write: Callable[..., Any], library: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the writer, unless this attention must stay PyTorch's.

        An inner graph, such as a branch of `torch.cond`, runs op by op, and would store the scores. Subclasses and
        `torch.func`'s transforms have no rules for Fusile's ops.
        """
        from torch._subclasses.functional_tensor import FunctionalTensor
        from torch.utils._pytree import tree_leaves

        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        are_plain = all(type(x) is FunctionalTensor for x in tensors)
        if self._depth > 1 or not are_plain or torch._C._are_functorch_transforms_active():
            return library(*args, **kwargs)
        return write(library, *args, **kwargs)
