"""Traces a plain function of tensors to an ATen graph, without Dynamo or AOTAutograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import GraphModule
from torch.utils import _pytree as pytree


def without_autocast() -> AbstractContextManager[Any]:
    """Turn autocast off for all devices. This takes much less host time than `torch.autocast`."""
    return torch._C._DisableAutocast()


def is_transformed() -> bool:
    """Return whether a transform of `torch.func`, or forward-mode AD, is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def compile_lock() -> AbstractContextManager[Any]:
    """Return the lock under which Dynamo compiles. Tracing changes global state, so only one thread may do it."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def trace(fn: Callable[..., Tensor], arguments: Sequence[Any]) -> GraphModule:
    """Trace `fn(*arguments)`, whose tensors are fake. The graph takes those tensors in order, and returns a list."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    tensors: list[Any] = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]

    def call(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        return [fn(*pytree.tree_map_only(Tensor, lambda _: next(remaining), arguments))]

    with tensors[0].fake_mode, enable_python_dispatcher(), without_autocast():
        # Tracing tells tensors apart by identity, and two arguments may be the same one.
        graph: GraphModule = make_fx(call)(*(t.detach() for t in tensors))
    return graph


class DynamicRows:
    """Makes fake, contiguous copies of some arguments, in which only the rows of the first one are a symbol."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        from torch._dynamo.source import ConstantSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        first, *others = arguments
        self._sizes, source, count = ShapeEnv(), ConstantSource("rows"), first.shape[0]
        symbol = self._sizes.create_symbol(count, source, DimDynamic.DYNAMIC)
        self._rows: Any = self._sizes.create_symintnode(symbol, hint=count, source=source)

        def empty(like: Tensor, shape: Sequence[Any]) -> Tensor:
            return torch.empty(shape, dtype=like.dtype, device=like.device)

        with FakeTensorMode(shape_env=self._sizes):
            tokens = empty(first, (self._rows, *first.shape[1:]))
            self.arguments = [tokens, *pytree.tree_map_only(Tensor, lambda t: empty(t, t.shape), others)]

    def guard(self) -> Callable[[int], bool]:
        """Return a test of whether a number of rows meets all that has been assumed of the symbol so far."""
        sizes = self._sizes
        code = sizes.produce_guards_expression([self._rows], ignore_static=False)
        return lambda rows: code is None or sizes.evaluate_guards_expression(code, [rows])
