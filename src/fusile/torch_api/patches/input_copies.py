"""Fixes the strides of the copy that AOTAutograd traces in place of a changed input that has a gradient."""

from collections.abc import Callable
from typing import Any

import torch

from fusile.torch_api.patches.mechanism import Hook, Patch
from fusile.torch_api.tracing import known_equal


def copies_with_gaps(has_backward: Callable[[], bool]) -> Patch:
    """Keep the input's gaps. A clone would close them, and `reshape` would then give a view where eager copies."""
    from torch._functorch._aot_autograd import graph_capture_wrappers

    def copy(original: Any, position: int, x: Any, metadata: Any) -> Any:
        clone = original(position, x, metadata)
        if clone is x or clone._is_view() or x.layout != torch.strided:
            return clone
        if all(map(known_equal, clone.stride(), x.stride())):
            return clone
        return torch.ops.aten.copy.default(x.detach(), x.detach()).copy_(x)  # `copy` keeps strides, but has no gradient

    return Hook(graph_capture_wrappers, "maybe_to_fresh_input", copy, has_backward)
