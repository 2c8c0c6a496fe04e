"""The copy that AOTAutograd traces in place of a changed input that has a gradient."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch

from fusile.torch_api.tracing import known_equal


def copies_with_gaps() -> AbstractContextManager[object]:
    """A clone closes an input's gaps, and then `reshape` or `contiguous` gives a view of it where eager copies."""
    from torch._functorch._aot_autograd import graph_capture_wrappers
    from torch._functorch._aot_autograd.utils import maybe_to_fresh_input

    def copy(position: int, x: Any, metadata: Any) -> Any:
        clone = maybe_to_fresh_input(position, x, metadata)
        if clone is x or clone._is_view() or x.layout != torch.strided:
            return clone
        if all(map(known_equal, clone.stride(), x.stride())):
            return clone
        return torch.ops.aten.copy.default(x.detach(), x.detach()).copy_(x)  # `copy` keeps strides, but has no gradient

    return patch.object(graph_capture_wrappers, "maybe_to_fresh_input", copy)
