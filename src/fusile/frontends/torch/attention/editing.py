"""Inserts nodes into a traced graph one by one, which is much cheaper than tracing a function for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from fusile.aten.graphs import same_sizes, traced
from fusile.frontends.torch.attention.positions import PERMUTES, Positions, order_of
from fusile.torch_api import partitioning, tracing
from fusile.torch_api.size_nodes import SizeNodes

aten = torch.ops.aten


class Editor:
    """Inserts nodes before `before`, in the pass and the checkpoint of `model`. Each gets its true traced value."""

    def __init__(self, sizes: SizeNodes, before: Node, model: Node | None = None) -> None:
        self._sizes, self._before, self._model = sizes, before, model or before

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Insert a call. An argument may be a dynamic size, or a list with some."""
        node = self._insert(target, tuple(map(self._argument, args)), kwargs)
        node.meta["val"] = tracing.traced_again(node)
        return node

    def scalar(self, value: float, like: torch.Tensor) -> Node:
        """Return an fp32 tensor without axes, on the device of the traced tensor `like`."""
        node = self._insert(aten.full.default, ([], value), {"dtype": torch.float32, "device": like.device})
        node.meta["val"] = like.new_empty((), dtype=torch.float32)
        return node

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if traced(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def copy(self, x: Node) -> Node:
        return self.call(aten.clone.default, x, memory_format=torch.contiguous_format)

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        return x if same_sizes(traced(x).shape, shape) else self.call(aten.expand.default, x, list(shape))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        return x if list(order) == sorted(order) else self.call(aten.permute.default, x, list(order))

    def transpose(self, x: Node) -> Node:
        rank = traced(x).dim()
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """Return a view of `x` if its strides allow one, and else of a copy."""
        if same_sizes(traced(x).shape, shape):
            return x
        positions = Positions.in_memory(traced(x)).reshaped(shape)
        source = x if positions is not None and positions.is_strided else self.copy(x)
        return self.call(aten.view.default, source, list(shape))

    def move_like(self, x: Node, model: Node) -> Node:
        """Do to `x` what `model`, a node that `moves_elements`, does to its own operand."""
        if model.target in PERMUTES:
            return self.permute(x, order_of(model))
        move = self.expand if model.target is aten.expand.default else self.reshape
        return move(x, traced(model).shape)

    def arrange(self, source: Node, positions: Positions, shape: Sequence[int]) -> Node:
        """Return the tensor of this shape whose elements have these positions in the row-major order of `source`."""
        order = positions.slowest_first()
        assert order is not None
        if order != sorted(order):
            digits = self.reshape(source, [positions.digits[k].size for k in order])
            source = self.permute(digits, inverse(order))
        return self.reshape(source, shape)

    def restore(self, x: Node, positions: Positions, shape: Sequence[int]) -> Node:
        """Undo `arrange`: return the source, with this shape, in which the elements of `x` have these positions."""
        order = positions.slowest_first()
        assert order is not None
        if order != sorted(order):
            x = self.permute(self.reshape(x, [digit.size for digit in positions.digits]), order)
        return self.reshape(x, shape)

    def replace(self, old: Node, new: Node) -> None:
        """Give the users of `old` the values of `new`, with the strides on which their own views may rely."""
        wanted = traced(old)
        if not Positions.in_memory(traced(new)).same_as(Positions.in_memory(wanted)):
            order = sorted(range(wanted.dim()), key=lambda axis: -tracing.example_size(wanted.stride(axis)))
            new = self.permute(self.copy(self.permute(new, order)), inverse(order))
        old.replace_all_uses_with(new)

    def replace_size(self, old: Node) -> None:
        """Compute a size from the graph's inputs, so that it no longer keeps the tensor alive that it was read from."""
        new = self._argument(old.meta["val"])
        for user in list(old.users):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)

    def _insert(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        with self._before.graph.inserting_before(self._before):
            node = self._before.graph.call_function(target, args, kwargs)
        if partitioning.is_checkpointed(self._model):
            partitioning.treat_like(node, self._model)
        else:
            partitioning.put_beside(node, self._model)
        return node

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._argument, value))
        return self._sizes.write(value, self._before) if isinstance(value, torch.SymInt) else value


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
