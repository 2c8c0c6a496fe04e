"""Propagates the cuts that the user asked for through a fusion, first forwards and then backwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from fusile.distributed.parts import Strategy, operands
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Op, Tensor, Write


class Cuts:
    """`Cuts` holds a strategy for each op that runs in parts, and the axis along which each tensor is cut.

    `given` maps a tensor to the axis that the user asked for, or to None if it must stay whole. Backward propagation
    leaves the producers of the `kept` tensors alone.
    """

    def __init__(
        self,
        fusion: Fusion,
        given: Mapping[Tensor, int | None],
        strategies: Callable[[Op], list[Strategy]],
        kept: Collection[Tensor] = (),
    ) -> None:
        self.fusion, self._given = fusion, given
        self.strategies: dict[Op, Strategy] = {}  # of the ops that run in parts
        self.axes: dict[Tensor, int | None] = {t: given.get(t) for t in fusion.input_tensors}
        scattered = {op.target for op in fusion.ops if isinstance(op, Write) and op.scatters}
        options = {op: strategies(op) if scattered.isdisjoint(op.outputs) else [] for op in fusion.ops}
        for op in fusion.ops:
            self._adopt(op, self._forwards(op, options[op]))
        for op in reversed(fusion.ops):
            is_free = op not in self.strategies and not any(t in given or t in kept for t in op.outputs)
            if is_free and not isinstance(op, Write):
                self._adopt(op, self._backwards(op, options[op]))

    def needs(self, t: Tensor) -> list[int | None]:
        """Return the axes along which the consumers of `t` want it cut. None means that one wants it whole."""
        uses = ((x, axis) for op in self.fusion.consumers[t] for x, axis in self.reads(op))
        return list(dict.fromkeys(axis for x, axis in uses if x is t))

    def reads(self, op: Op) -> list[tuple[Tensor, int | None]]:
        """Return each operand of `op`, with the axis along which the op wants it cut."""
        return [
            (t, self.strategies[op].operands[k] if op in self.strategies else None) for k, t in enumerate(operands(op))
        ]

    def _adopt(self, op: Op, strategy: Strategy | None) -> None:
        if strategy:
            self.strategies[op] = strategy
        for k, t in enumerate(op.outputs):
            self.axes[t] = self._given.get(t, strategy.results[k] if strategy else None)

    def _forwards(self, op: Op, options: list[Strategy]) -> Strategy | None:
        """Choose an op's strategy from the cuts of its operands.

        The first choice is to reduce along an axis that is cut already, the second is what the user asked of the
        result, and the third is to follow an operand. A call follows its last operand, which is a weight, and any other
        op its largest.
        """
        tensors = operands(op)
        held = {k: axis for k, t in enumerate(tensors) if (axis := self.axes[t]) is not None}
        if isinstance(op, Write):
            return next((strategy for strategy in options if strategy.operands[0] == held.get(0, -1)), None)
        order = sorted(held, key=lambda k: -k if isinstance(op, Call) else -math.prod(n.hi for n in tensors[k].shape))
        following = [strategy for k in order for strategy in options if strategy.operands[k] == held[k]]
        reducing = (
            strategy
            for strategy in following
            if strategy.reduces and all(strategy.operands[k] == held[k] for k in held)
        )
        wishes = [(k, axis) for k, t in enumerate(op.outputs) if (axis := self._given.get(t)) is not None]
        asked = (strategy for strategy in options for k, axis in wishes if strategy.results[k] == axis)
        return next(reducing, None) or next(asked, None) or next(iter(following), None)

    def _backwards(self, op: Op, options: list[Strategy]) -> Strategy | None:
        """Choose a strategy that gives every consumer the cut that it needs, if there is one."""
        needs = [(k, axis) for k, t in enumerate(op.outputs) for axis in self.needs(t)]
        serving = (
            strategy
            for strategy in options
            if not strategy.reduces and all(strategy.results[k] == axis for k, axis in needs)
        )
        return next(serving, None) if needs else None
