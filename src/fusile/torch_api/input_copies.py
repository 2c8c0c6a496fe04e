"""The copy that AOTAutograd traces in place of a changed input that has a gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fusile.torch_api.tracing import known_equal


@contextmanager
def copies_with_gaps() -> Iterator[None]:
    """A clone closes an input's gaps, and then `reshape` or `contiguous` gives a view of it where eager copies."""
    from torch._functorch._aot_autograd import graph_capture_wrappers

    def copy(position: int, x: Any, metadata: Any) -> Any:
        clone = original(position, x, metadata)
        if clone is x or clone._is_view() or x.layout != torch.strided:
            return clone
        if all(map(known_equal, clone.stride(), x.stride())):
            return clone
        return torch.ops.aten.copy.default(x.detach(), x.detach()).copy_(x)  # `copy` keeps strides, but has no gradient

    wrappers: Any = graph_capture_wrappers
    original, wrappers.maybe_to_fresh_input = wrappers.maybe_to_fresh_input, copy
    try:
        yield
    finally:
        wrappers.maybe_to_fresh_input = original
