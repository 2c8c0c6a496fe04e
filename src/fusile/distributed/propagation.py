"""Spreads the cuts that a user asked for over a fusion: forwards, and then backwards."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from fusile.distributed.parts import Strategy, operands
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Op, Tensor, Write


class Cuts:
    """`given` has the axis along which a tensor is to be cut, or None if it is to be whole.

    No cut spreads backwards into what computes one of the tensors `kept` as they are.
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
        """The axes along which the consumers of `t` want it cut."""
        uses = ((x, axis) for op in self.fusion.consumers[t] for x, axis in self.reads(op))
        return list(dict.fromkeys(axis for x, axis in uses if x is t))

    def reads(self, op: Op) -> list[tuple[Tensor, int | None]]:
        return [
            (t, self.strategies[op].operands[k] if op in self.strategies else None) for k, t in enumerate(operands(op))
        ]

    def _adopt(self, op: Op, strategy: Strategy | None) -> None:
        self.strategies.update({op: strategy} if strategy else {})
        for k, t in enumerate(op.outputs):
            self.axes[t] = self._given.get(t, strategy.results[k] if strategy else None)

    def _forwards(self, op: Op, options: list[Strategy]) -> Strategy | None:
        """Best is a reduction of what is cut already, then what was asked for, and then to follow an operand.

        A call follows its last one, which is a weight. Any other op follows its largest.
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
        needs = [(k, axis) for k, t in enumerate(op.outputs) for axis in self.needs(t)]
        serving = (
            strategy
            for strategy in options
            if not strategy.reduces and all(strategy.results[k] == axis for k, axis in needs)
        )
        return next(serving, None) if needs else None
