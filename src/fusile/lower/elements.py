"""The value of one element of an op, wherever its operands are kept. Schedules and matmul epilogues both use this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.ir.builder import constant
from fusile.ir.expr import TRUE, ZERO, Expr, Var
from fusile.ir.functions import COPY, WHERE
from fusile.ir.ops import Constant, Elementwise, IndexMap, Iota, Lookup, Op, Operand, Tensor, binding, coordinates
from fusile.kernel_ir.nodes import Access, Apply, Index, Scalar


@dataclass(frozen=True)
class Element:
    """The element at `position`, which exists where `predicate` holds.

    `read(t, at, predicate)` must give the place where the element `at` of a tensor is.
    """

    position: Sequence[Expr]
    predicate: Expr
    read: Callable[[Tensor, Sequence[Expr], Expr], Access]

    def value(self, op: Op) -> Scalar:
        position = binding(coordinates(op.domain), self.position)
        match op:
            case Elementwise(function=function):
                operands = list(map(self.operand, op.operands))
                if function.asserts:  # The padding past a ragged edge must not assert.
                    operands[2] = _where(Index(self.predicate, torch.bool), operands[2], None)
                if function is COPY and operands[0].dtype == op.out.dtype:
                    return operands[0]
                return Apply(function, tuple(operands), op.out.dtype)
            case Iota():
                return Index(op.value.substitute(position), op.out.dtype, self.lookups(op.lookups))
            case IndexMap():
                mask, lookups = op.mask.substitute(position), self.lookups(op.lookups)
                at = [i.substitute(position) for i in op.index]
                value = replace(self.read(op.source, at, self.predicate & mask), lookups=lookups)
                if mask is TRUE or (op.otherwise is None and value.predicate is not TRUE):
                    return value
                otherwise = self.operand(op.otherwise) if op.otherwise else None
                return _where(Index(mask, torch.bool, lookups), value, otherwise)
        raise TypeError(f"cannot lower {op}")

    def lookups(self, lookups: Sequence[Lookup]) -> tuple[tuple[Var, Access], ...]:
        return tuple((var, self._aligned(t)) for var, t in lookups)

    def operand(self, x: Operand) -> Scalar:
        return x if isinstance(x, Constant) else self._aligned(x)

    def _aligned(self, t: Tensor) -> Access:
        """Return the element of an operand that lines up with this position."""
        at = [ZERO if n.value == 1 else i for n, i in zip(t.shape, self.position, strict=True)]
        return self.read(t, at, self.predicate)


def _where(condition: Scalar, value: Scalar, otherwise: Scalar | None) -> Scalar:
    return Apply(WHERE, (condition, value, otherwise or constant(0, value.dtype)), value.dtype)
