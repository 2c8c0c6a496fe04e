"""Chooses the autocast under which the backward pass is traced.

The backward pass is traced with the forward pass, before anyone knows where `backward()` will be called. AOTAutograd
assumes the autocast of the forward call. That lowers the precision of the gradients of a region that has switched
autocast off, because `backward()` is normally called outside autocast. So Fusile traces it with autocast off.

A hand-written backward formula may multiply an fp16 gradient by an fp32 weight. Eager can run that only if `backward()`
is called inside autocast. Such a graph fails to trace with autocast off, and is traced again as AOTAutograd would.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph

from fusile.torch_api import partitioning, tracing
from fusile.torch_api.patches.mechanism import Attribute, Patch

aten = torch.ops.aten

# These demand operands of one type when they run, but not all of them check that while they are traced.
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.convolution)


class BackwardAutocast:
    """Chooses the backward pass's autocast for one graph."""

    def __init__(self) -> None:
        self._is_off = True
        self._is_on_trial = False  # from the start of the backward trace until its graph has been checked

    def patch(self, has_backward: Callable[[], bool]) -> Patch:
        from torch._functorch import config

        return Attribute(type(config), "backward_pass_autocast", self._choose, has_backward)

    def check(self, joint: Graph) -> None:
        """Raise if the backward pass that was traced with autocast off could not run."""
        if not self._is_on_trial:
            return
        for node in joint.nodes:
            is_matmul = any(node.target is op.default for op in _MATMULS)
            if is_matmul and not partitioning.is_forward(node):
                operands = (x.meta["val"] for x in node.all_input_nodes)
                if len({x.dtype for x in operands if isinstance(x, torch.Tensor)}) > 1:
                    raise TypeError(f"the operands of {node.target} in the backward pass differ in type")
        self._is_on_trial = False

    def trace(self, attempt: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """Call `attempt`, and call it again if the backward pass turned out to need autocast."""
        try:
            return attempt()
        except Exception as error:
            if not self._is_on_trial or tracing.is_signal_to_dynamo(error):
                raise
        self._is_off = self._is_on_trial = False
        return attempt()

    def _choose(self, _config: Any, configured: Any) -> Any:
        """Return the setting to trace with. Any value but the default is the user's own choice, and is kept."""
        if configured != "same_as_forward" or not self._is_off:
            return configured
        self._is_on_trial = torch._C._is_any_autocast_enabled()
        return "off"
