"""Makes every second derivative through a compiled function an error.

A compiled backward pass is not differentiable. AOTAutograd means to raise an error, but its node that raises is
connected only to the saved tensors and the incoming gradients. Autograd runs only the nodes that lead to the tensors
whose gradients are asked for. So for `(x ** 3).sum()`, where `x ** 2` is saved and has no history, the second
derivative with respect to `x` never reaches that node, and comes out as zero.

Here the node that raises is connected to all inputs of the forward pass too.
"""

from typing import Any

import torch
from torch import Tensor

from fusile.errors import FusileError


class _Refusal(torch.autograd.Function):
    """Returns `values` as results that depend on `sources`, and that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor | None], *sources: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise FusileError(
            "Fusile does not support double backward: a gradient that was computed through a compiled function, with "
            "create_graph=True, cannot be differentiated. Call the function without torch.compile where you need that."
        )


_refusing: Any = _Refusal.apply


def refuse_double_backward(function: Any) -> None:
    """Wrap a graph's autograd function so that, under `create_graph`, its gradients pass through `_Refusal`."""
    compiled_forward, compiled_backward = function.forward, function.backward

    def forward(ctx: Any, *inputs: Any) -> Any:
        # The backward pass can find the leaves among the inputs, but not the others. Keeping those would keep their
        # memory, so an empty tensor that depends on them stands for them.
        computed = [x for x in inputs if getattr(x, "grad_fn", None) is not None]
        ctx.computed_inputs = ()
        if computed:
            with torch.enable_grad():
                ctx.computed_inputs = _refusing([torch.empty(0, device="cpu")], *computed)
        return compiled_forward(ctx, *inputs)

    def backward(ctx: Any, *incoming: Any) -> Any:
        if not torch.is_grad_enabled():  # autograd enables it only for create_graph=True
            return compiled_backward(ctx, *incoming)
        # Newer versions of PyTorch pass one list, which the compiled pass empties.
        gradients = [g for given in incoming for g in (given if isinstance(given, list) else [given])]
        leaves = [node.variable for node, _ in ctx.next_functions if hasattr(node, "variable")]
        with torch.no_grad():
            results = [None if g is None else g.detach() for g in compiled_backward(ctx, *incoming)]
        return _refusing(results, *gradients, *leaves, *ctx.computed_inputs)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
