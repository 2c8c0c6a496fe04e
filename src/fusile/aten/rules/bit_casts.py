"""Defines the rules for viewing a tensor as another type of the same size."""

import torch
from torch.fx import Node

from fusile.aten.aliases import alias_sources, readers
from fusile.aten.registry import RULES, Site, Unsupported, rule
from fusile.ir.functions import BIT_CASTS
from fusile.ir.ops import Tensor


@rule("view_copy.dtype")
def _bit_cast(s: Site, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != x.dtype and (x.dtype, dtype) not in BIT_CASTS:
        raise Unsupported("for a type of another size, or to bool")
    return x if dtype == x.dtype else s.b.apply(BIT_CASTS[x.dtype, dtype].name, x, dtype=dtype)


@rule("view.dtype")
def _view(s: Site, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Generate the view as a copy. That is right if only kernels read it, or if nothing else sees the source."""
    source = s.node.all_input_nodes[0]
    is_private = len(source.users) == 1 and str(source.target) in RULES and not alias_sources(source)
    if not is_private and _leaves_kernels(s.node):
        raise Unsupported(reason="only makes a view")
    return _bit_cast(s, x, dtype)


def _leaves_kernels(node: Node) -> bool:
    """Return whether anything but a generated kernel reads the node's memory, or addresses it by strides."""
    return any(str(reader.target) not in RULES or "as_strided" in str(reader.target) for reader in readers(node))
