"""Provides a short notation for arithmetic on tensors of positions."""

import torch

from fusile.ir.builder import Builder, constant
from fusile.ir.expr import Expr
from fusile.ir.ops import Operand, Tensor


class Integers:
    """Applies an elementwise function by its name, as in `i("add", starts, 1)`. Sizes and numbers become int64."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def __call__(self, name: str, *operands: Tensor | Expr | int) -> Tensor:
        return self.b.apply(name, *map(self._operand, operands))

    def _operand(self, x: Tensor | Expr | int) -> Operand:
        if isinstance(x, Expr) and x.value is None:
            return self.b.iota((), lambda: x)
        return x if isinstance(x, Tensor) else constant(x.lo if isinstance(x, Expr) else x, torch.int64)

    def pick(self, table: Tensor, at: Tensor) -> Tensor:
        """Return `table[at]`."""
        return self.b.gather(table, at.shape, lambda *_: [at])

    def up_to(self, count: Expr) -> Tensor:
        """Return the positions 0, 1, ..., count - 1."""
        return self.b.iota((count,), lambda i: i)
