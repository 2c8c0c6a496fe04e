"""Provides the helpers with which attention's passes read and build the nodes of a traced graph."""

from typing import Any

import torch
from torch.fx import Node

from fusile.torch_api import tracing

aten = torch.ops.aten


def aten_ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


def is_one_of(node: Node, ops: frozenset[Any]) -> bool:
    """Return whether the node calls any overload of one of `ops`."""
    return getattr(node.target, "overloadpacket", None) in ops


# These ops are elementwise, but some release of PyTorch does not tag them so.
_UNTAGGED = aten_ops(
    """_to_copy clone masked_fill where rsub floor_divide __and__ __or__ __xor__ __rshift__ __lshift__
    hardtanh hardtanh_backward leaky_relu leaky_relu_backward native_dropout_backward"""
)


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def is_elementwise(node: Any) -> bool:
    """Return whether each element of the result is a fixed function of one element of each broadcast operand."""
    if tracing.aten_name(node.target) is None or not is_tensor(node) or tracing.writes_argument(node.target):
        return False
    tags = node.target.tags
    is_pointwise = torch.Tag.pointwise in tags or is_one_of(node, _UNTAGGED)
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags
