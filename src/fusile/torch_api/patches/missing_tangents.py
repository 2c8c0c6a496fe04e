"""Keeps autograd from filling a tensor with zeros as the tangent of an output that the loss does not depend on.

The compiled backward pass gets a `MissingTangent` in its place. AOTAutograd passes on whatever is not a tensor.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MissingTangent:
    """Stands for a tangent of zeros. `node` is the autograd node, and `position` the number of the unused output."""

    node: Any
    position: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node._input_metadata[self.position].shape)


def pass_missing_tangents(function: Any) -> None:
    """Change the autograd function of one graph, whose compiled backward pass must accept a `MissingTangent`."""
    if function.maybe_subclass_metadata is not None:  # A subclass's tangent is unpacked into several arguments.
        return
    compiled_forward, compiled_backward = function.forward, function.backward
    compiled_autograd_key = function._compiled_autograd_key
    takes_a_list = getattr(function, "boxed_grads_call", False)  # The pass empties the list, to free tangents early.

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        return compiled_forward(ctx, *inputs)

    def backward(ctx: Any, *incoming: Any) -> Any:
        tangents = incoming[0] if takes_a_list else list(incoming)
        tangents[:] = [MissingTangent(ctx, k) if t is None else t for k, t in enumerate(tangents)]
        return compiled_backward(ctx, tangents) if takes_a_list else compiled_backward(ctx, *tangents)

    def key(ctx: Any) -> Any:
        # Compiled autograd never calls `backward`. It copies the traced backward graph, which needs every tangent, into
        # a graph of its own. It asks a node for this key before anything else.
        ctx.set_materialize_grads(True)
        return compiled_autograd_key(ctx)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
    function._compiled_autograd_key = staticmethod(key)
