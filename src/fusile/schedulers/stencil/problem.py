"""The roles that the axes of a segment have in a stencil kernel.

Take the backward pass of a depthwise convolution over the axes (batch, channel, position, tap). The input's gradient
sums over the taps, which are few, so one thread adds them all: they are the *inner* axes. The weight's gradient sums
over the batch and the positions, which many threads share: they are the *spread* axes. The channel is a *kept* axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from fusile.ir.expr import ONE, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Reduce, Shape, Tensor
from fusile.schedulers.analysis import widest_op

FEW_TERMS = 64  # A sum of this many terms is never spread.
MOST_INNER_TERMS = 1024  # One thread adds up at most this many terms alone, which is enough for a window of 31 x 31.


@dataclass(frozen=True)
class Stencil:
    """A segment whose only reductions, if it has any, are sums of `dot_term`s over one or two sets of axes."""

    fusion: Fusion

    @cached_property
    def shape(self) -> Shape:
        return widest_op(self.fusion).domain

    @cached_property
    def sums(self) -> list[Reduce]:
        return [op for op in self.fusion.ops if isinstance(op, Reduce) and op.axes]

    @cached_property
    def inner(self) -> tuple[int, ...]:
        """Return the axes of the shortest sum, unless it is long and has too few results to keep the threads busy."""
        if not self.sums:
            return ()
        shortest = min(self.sums, key=lambda op: self._most(op.axes))
        terms, results = self._most(shortest.axes), product(shortest.out.shape).hi
        is_short = terms <= FEW_TERMS or (terms <= MOST_INNER_TERMS and terms * terms <= results)
        return shortest.axes if is_short else ()

    @cached_property
    def spread(self) -> tuple[int, ...]:
        return next((op.axes for op in self.sums if op.axes != self.inner), ())

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.inner + self.spread)

    @cached_property
    def inner_sums(self) -> list[Reduce]:
        return [op for op in self.sums if op.axes == self.inner]

    @cached_property
    def spread_sums(self) -> list[Reduce]:
        return [op for op in self.sums if op.axes == self.spread]

    @cached_property
    def late_outputs(self) -> tuple[Tensor, ...]:
        """Return the outputs that the finishing kernel stores, which are those that lack the spread axes."""
        outputs = self.fusion.output_tensors if self.spread else ()
        return tuple(t for t in outputs if all(t.shape[axis] is ONE for axis in self.spread))

    @cached_property
    def early_outputs(self) -> tuple[Tensor, ...]:
        return tuple(t for t in self.fusion.output_tensors if t not in self.late_outputs)

    def _most(self, axes: tuple[int, ...]) -> int:
        return product(self.shape[axis] for axis in axes).hi
