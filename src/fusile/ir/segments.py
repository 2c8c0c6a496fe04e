"""A fusion after it has been cut into kernels and calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fusile.ir.expr import Expr, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.identity import Identity
from fusile.ir.ops import Call, Origin, Tensor

SPAN = symbol("span")  # the extent of a flat input, which no kernel needs to know

_T = TypeVar("_T")


def runs(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    """The inputs, the outputs or the sizes of a batch, for each of its `count` runs."""
    each = len(items) // count
    return [items[k * each : (k + 1) * each] for k in range(count)]


@dataclass(frozen=True, eq=False)
class Segment:
    """The work of one kernel, rebuilt over one iteration space.

    Every tensor of `fusion` has that space's axes, slowest first, each with its full extent or 1; only a
    reduction drops axes, and an index map puts them back at once. Inputs are flat, and only index maps (the
    loads) read them. Each output is a plain copy (a store) with the strides of the tensor that it fills, or else a
    scatter into an input.
    """

    fusion: Fusion
    inputs: tuple[Tensor, ...]  # these three are what the whole program passes for the fusion's own
    outputs: tuple[Tensor, ...]
    sizes: tuple[Expr, ...]
    origins: tuple[Origin, ...]
    in_place: frozenset[Tensor] = frozenset()  # the outputs that exist already
    count: int = 1  # of independent runs of the fusion; inputs, outputs and sizes list those of each in turn
    # An output that is a piece of a new tensor is a view of it. This gives that tensor, and where the piece starts.
    pieces: Mapping[Tensor, tuple[Tensor, Expr]] = field(default_factory=dict)
    cuts: Mapping[Tensor, str] = field(default_factory=dict)  # why an input is another kernel's output

    @property
    def structure(self) -> tuple[int, Identity]:
        """This is equal for segments that can share their kernels."""
        return self.count, self.fusion.identity

    def __str__(self) -> str:
        return f"{list(self.outputs)} = segment{[*self.inputs, *self.sizes]}\n  " + str(self.fusion).replace(
            "\n", "\n  "
        )


@dataclass(frozen=True, eq=False)
class Segmented:
    fusion: Fusion
    steps: tuple[Segment | Call, ...]
    views: Mapping[Tensor, tuple[Tensor, Expr]]  # for each alias: its storage, and where it starts in it
    bodies: Mapping[Call, Segmented] = field(default_factory=dict)  # of the loops

    def __str__(self) -> str:
        def show(step: Segment | Call) -> str:
            if isinstance(step, Segment):
                return str(step)
            if step in self.bodies:
                return f"{list(step.outputs)} = loop\n{self.bodies[step]}".replace("\n", "\n  ")
            return f"{list(step.outputs)} = {step}  # {step.reason}"

        return "\n".join(map(show, self.steps))
