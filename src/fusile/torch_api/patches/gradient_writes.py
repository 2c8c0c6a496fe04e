"""Notices a hand-written backward formula that writes to its incoming gradient, where tracing cannot follow that.

The gradient of a sum is one number, expanded. In eager, `grad[0] += 1` then changes all its elements, and
`grad.mul_(2)` is an error. Tracing gives neither. If the gradient comes from outside the graph, nothing even tells
whether its elements overlap, or who else holds it, and AOTAutograd may hand the backward pass a copy.

A write to any other gradient, such as the result of a matmul's backward formula, is traced correctly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph

from fusile.torch_api import partitioning, tracing
from fusile.torch_api.patches.mechanism import Hook, Patch

aten = torch.ops.aten


class UntraceableGradientWriteError(Exception):
    """This tells the backend that the function must run in eager."""


class GradientWrites:
    """Watches what the backward pass of one graph writes while it is traced."""

    def __init__(self) -> None:
        self._expanded: set[torch.UntypedStorage] = set()
        self._has_written_an_expansion = False
        self._outer_task = torch._C._current_graph_task_id()  # a function may be compiled during another backward pass

    def patch(self, has_backward: Callable[[], bool]) -> Patch:
        """Hook into functionalization, which is the last layer that still sees a write as a write."""
        from torch._subclasses.functional_tensor import FunctionalTensorMode

        return Hook(FunctionalTensorMode, "__torch_dispatch__", self._watch, has_backward)

    def check(self, joint: Graph) -> None:
        """Raise if the backward pass wrote to an expanded gradient, or to one from outside the graph."""
        copies = joint.find_nodes(op="call_function", target=aten.copy_.default)
        if self._has_written_an_expansion or any(partitioning.is_tangent(copy.args[0]) for copy in copies):
            raise UntraceableGradientWriteError

    def _watch(self, original: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = original(mode, op, types, args, kwargs)
        is_in_backward = torch._C._current_graph_task_id() != self._outer_task
        if not is_in_backward or result is NotImplemented or tracing.aten_name(op) is None:
            return result
        if op is aten.expand.default:
            if not tracing.known_equal(result.numel(), args[0].numel()):
                self._expanded.add(result.untyped_storage())
        elif self._expanded and tracing.writes_argument(op) and torch.Tag.inplace_view not in op.tags:
            written = torch.utils._pytree.tree_leaves(tracing.written_arguments(op, args, kwargs or {}))
            storages = (t.untyped_storage() for t in written if isinstance(t, torch.Tensor))
            self._has_written_an_expansion |= not self._expanded.isdisjoint(storages)
        return result
