"""Traces the tangent of a permuted result with that result's strides, even if its sizes are dynamic.

The gradient of `x.transpose(1, 2) * cos` usually arrives with the strides of the result. AOTAutograd expects that only
for static sizes. For dynamic ones it makes the tangent contiguous, which takes longer than the backward pass of such a
function itself. With this patch it passes those tangents on as they come, and Fusile copies one that has other strides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.torch_api.partitioning import is_tangent
from fusile.torch_api.patches.mechanism import Hook, Patch
from fusile.torch_api.tracing import axis_order, example_size, inverse_order, is_dense

aten = torch.ops.aten

Order = tuple[int, ...]  # These are the axes of a dense tensor, slowest first.


class _Anything:
    """AOTAutograd compares a tangent's sizes and strides with this, and so finds no reason to copy it."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def tangents_like_results() -> Patch:
    """Return the patch. Only speed depends on whether PyTorch uses it."""
    from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    def expected_layout(original: Callable[..., Any], t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = original(t, *args, **kwargs)
        is_forced = any(args) or any(kwargs.values()) or is_traceable_wrapper_subclass(t)
        if is_forced or usual.memory_format != torch.contiguous_format or _permuted_order(t) is None:
            return usual
        anything: Any = _Anything()
        return MemoryFormatMeta(size=anything, stride=anything)

    return Hook(MemoryFormatMeta, "from_tensor", expected_layout, lambda: False)


def permuted_tangents(backward: GraphModule) -> dict[int, Order]:
    """Return the order of each tangent that has dynamic sizes and is not contiguous, by its place among the inputs."""
    inputs = enumerate(backward.graph.find_nodes(op="placeholder"))
    orders = {k: _permuted_order(node.meta.get("val")) for k, node in inputs if is_tangent(node)}
    return {k: order for k, order in orders.items() if order is not None}


def in_order(t: torch.Tensor, order: Order) -> torch.Tensor:
    """Return `t` if it is dense with its axes in this order, and otherwise a copy that is."""
    permuted = t.permute(order)
    return t if permuted.is_contiguous() else permuted.contiguous().permute(inverse_order(order))


def order_tangents_in_graph(backward: GraphModule, orders: dict[int, Order]) -> None:
    """Make a backward graph put its tangents in order itself. Compiled autograd copies its ops, and never calls it."""
    graph = backward.graph
    inputs = graph.find_nodes(op="placeholder")
    for k, order in orders.items():
        users = list(inputs[k].users)
        with graph.inserting_before(inputs[-1].next):
            permuted = graph.call_function(aten.permute.default, (inputs[k], order))
            dense = graph.call_function(aten.clone.default, (permuted,), {"memory_format": torch.contiguous_format})
            ordered = graph.call_function(aten.permute.default, (dense, inverse_order(order)))
        for user in users:
            user.replace_input_with(inputs[k], ordered)


def _permuted_order(t: Any) -> Order | None:
    """Return the order of a traced tensor that has dynamic sizes, and is dense but not contiguous. It adds no guard."""
    if not isinstance(t, torch.Tensor) or t.layout != torch.strided or t.is_nested:
        return None
    shape, strides = ([example_size(n) for n in sizes] for sizes in (t.shape, t.stride()))
    if not t._has_symbolic_sizes_strides or None in shape or None in strides or 0 in shape:
        return None
    order = tuple(axis_order(t))
    long_axes = [axis for axis in order if shape[axis] > 1]
    return order if long_axes != sorted(long_axes) and is_dense(t) else None
