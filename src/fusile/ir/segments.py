"""A fusion after it has been cut into kernels and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fusile.ir.expr import Expr, Var, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.identity import Identity
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Origin, Tensor

SPAN = symbol("span")  # This is the extent of every flat input. No kernel needs to know its value.
_OFFSET = "start"

_T = TypeVar("_T")


def offset_argument(number: int) -> Var:
    """Return a kernel's argument that stands for a constant, in which the segments that share the kernel differ."""
    return symbol(f"{_OFFSET}{number}", 0)


def is_offset(size: Var) -> bool:
    return size.text.startswith(_OFFSET)


def runs(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    """Divide the inputs, outputs or sizes of a multi-tensor segment among its `count` runs."""
    each = len(items) // count
    return [items[k * each : (k + 1) * each] for k in range(count)]


@dataclass(frozen=True)
class Run:
    """The arguments of one run of a segment's fusion. Only a multi-tensor launch has several runs."""

    tensors: Mapping[Tensor, Tensor]  # For each input and output of the fusion, this is the whole program's tensor.
    sizes: Mapping[Var, int]  # Each of the fusion's symbols has this value.


@dataclass(frozen=True, eq=False)
class Segment:
    """The work of one kernel, rebuilt over one iteration space.

    Every tensor of `fusion` has the axes of that space, slowest first, each with its full extent or with 1. Only a
    reduction drops axes, and an index map puts them back at once. The inputs are flat memory, and only index maps read
    them: those are the kernel's loads. Each output is a store, which is either a plain copy with the strides of the
    tensor that it fills, or a scatter into an input.
    """

    fusion: Fusion
    # The next three are the whole program's values that are passed for the inputs, outputs and sizes of `fusion`.
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[Expr, ...]
    origins: tuple[Origin, ...]
    in_place: frozenset[Tensor] = frozenset()  # These outputs exist before the launch.
    # A multi-tensor launch runs the fusion this many times. The inputs, outputs and sizes list those of each run in
    # order.
    count: int = 1
    # An output that is a piece of a new tensor is a view of it. This gives that tensor, and where the piece starts.
    pieces: Mapping[Tensor, tuple[Tensor, Expr]] = field(default_factory=dict)
    # For an input that another kernel computes, this says why the two were not fused.
    cuts: Mapping[Tensor, str] = field(default_factory=dict)
    matmuls: tuple[Matmul, ...] = ()  # These are the whole program's matmuls that the kernel computes.
    tuning: str = ""  # If its matmuls were timed against the library, this gives the outcome.

    @property
    def structure(self) -> tuple[int, Identity]:
        """Return a key that is equal for segments that can share their kernels."""
        return self.count, self.fusion.identity

    def each_run(self, hints: Mapping[Var, int]) -> Iterator[Run]:
        """Yield the arguments of each run, if the whole program's size symbols have the values in `hints`."""
        fusion, values = self.fusion, [int(size.evaluate(hints)) for size in self.sizes]
        batch = runs(self.inputs, self.count), runs(self.outputs, self.count), runs(values, self.count)
        for inputs, outputs, sizes in zip(*batch, strict=True):
            tensors = zip(fusion.input_tensors + fusion.output_tensors, (*inputs, *outputs), strict=True)
            yield Run(dict(tensors), dict(zip(fusion.sizes, sizes, strict=True)))

    def __str__(self) -> str:
        body = str(self.fusion).replace("\n", "\n  ")
        return f"{list(self.outputs)} = segment{[*self.inputs, *self.sizes]}\n  {body}"


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelCall(Call):
    """A segment that was made before the cut. The segmenter orders it like a call, and merges nothing into it."""

    segment: Segment

    @staticmethod
    def of(segment: Segment, run: Callable[..., Any]) -> KernelCall:
        """`run` is the reference meaning. It takes the segment's inputs and sizes, and returns its outputs."""
        return KernelCall(
            segment=segment,
            outputs=segment.outputs,
            target=run,
            args=(*segment.inputs, *segment.sizes),
            kwargs={},
            result=segment.outputs,
            reason="",
            aliases=False,
            origin=segment.origins[0],
        )


@dataclass(frozen=True, eq=False)
class Segmented:
    """The result of the cut: the kernels and library calls of a fusion, in the order in which they run."""

    fusion: Fusion
    steps: tuple[Segment | Call, ...]
    views: Mapping[Tensor, tuple[Tensor, Expr]]  # For each view, this gives its storage and its offset there.
    bodies: Mapping[Call, Segmented] = field(default_factory=dict)  # The body of each loop is cut on its own.
    bundles: tuple[tuple[Segment, ...], ...] = ()  # These adjacent steps are independent, and may share a launch.

    def __str__(self) -> str:
        def show(step: Segment | Call) -> str:
            if isinstance(step, Segment):
                return str(step)
            if step in self.bodies:
                return f"{list(step.outputs)} = loop\n{self.bodies[step]}".replace("\n", "\n  ")
            return f"{list(step.outputs)} = {step}  # {step.reason}"

        return "\n".join(map(show, self.steps))
