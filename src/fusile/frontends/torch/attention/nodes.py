"""Provides the helpers with which attention's passes read the nodes of a traced graph."""

from typing import Any

import torch
from torch.fx import Node

from fusile.aten.graphs import traced
from fusile.torch_api import tracing

aten = torch.ops.aten

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def aten_ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


def is_one_of(node: Node, ops: frozenset[Any]) -> bool:
    """Return whether the node calls any overload of one of `ops`."""
    return getattr(node.target, "overloadpacket", None) in ops


# These ops are elementwise, but some release of PyTorch does not tag them so.
_UNTAGGED = aten_ops(
    """_to_copy clone copy masked_fill where rsub floor_divide __and__ __or__ __xor__ __rshift__ __lshift__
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


def is_cast(node: Any) -> bool:
    """Return whether the node only converts between floating-point types of 16 or 32 bits."""
    if node.target is not aten._to_copy.default:
        return False
    source, result = traced(node.args[0]), traced(node)
    return source.dtype in FLOATS and result.dtype in FLOATS and source.device == result.device


def summed_axes(node: Any) -> list[int] | None:
    """Return the axes that the node sums over, or None if it is no floating-point sum over given axes."""
    if node.target is not aten.sum.dim_IntList or not node.args[1] or traced(node).dtype not in FLOATS:
        return None
    rank = traced(node.args[0]).dim()
    return [axis % rank for axis in node.args[1]] if rank else None


def is_size(node: Node) -> bool:
    """Return whether the node reads only the shape of its operand."""
    return node.target in (aten.sym_size.int, aten.sym_numel.default)
