"""Implements `options={"check": True}`, which compares each launch's results with the reference interpreter.

The reference evaluates the segment in interval arithmetic, so it gives each element a range that allows for rounding.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fusile.errors import MismatchError
from fusile.ir.dtypes import short_name
from fusile.ir.interpret.bounds import bound
from fusile.ir.interpret.interval import Bounds
from fusile.ir.interpret.reference import Environment, flattened
from fusile.ir.ops import Write
from fusile.ir.segments import Segment
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.specialization import Sizes
from fusile.runtime.variant import kernel_name


@dataclass(frozen=True)
class Checked:
    """Wraps a segment's runner, and raises MismatchError if a result lies outside its bounds.

    Equal segments share a runner. Each has its own `Checked`, so that an error shows the right source lines.
    """

    runner: SegmentRunner
    segment: Segment

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> None:
        name, expected = kernel_name(self.segment.origins), []
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            warnings.warn(f"Fusile cannot check {name} while a CUDA graph is captured", stacklevel=1)
        else:
            try:
                expected = list(self._expected(sizes, tensors))
            except (torch.OutOfMemoryError, IndexError, NotImplementedError) as error:
                warnings.warn(f"Fusile could not check {name}, as its reference failed: {error}", stacklevel=1)
        self.runner(sizes, *tensors)
        for got, bounds in expected:
            if (wrong := bounds.excludes(got)).any():
                raise MismatchError(self._report(name, got, bounds, wrong))
            if 2 * bounds.unknown.sum() > bounds.unknown.numel():
                warnings.warn(
                    f"Fusile could not check most of a result of {name}, which rounding decides", stacklevel=1
                )

    @torch.no_grad()
    def _expected(self, sizes: Sizes, tensors: tuple[torch.Tensor, ...]) -> Iterator[tuple[torch.Tensor, Bounds]]:
        """Yield a view of each output's memory, with the bounds that it must lie within after the launch."""
        fusion, specializer = self.runner.fusion, self.runner.specializer
        count, memory = len(fusion.input_tensors), [flattened(t.detach()) for t in tensors]
        for run_sizes, given in specializer.each_run(sizes, memory):
            read = Environment(zip(fusion.sizes, run_sizes, strict=True)).read
            with torch.autocast(given[0].device.type, enabled=False):
                results = bound(fusion, [*given[:count], *run_sizes])
            for t, out, bounds in zip(fusion.output_tensors, given[count:], results, strict=True):
                is_scatter = isinstance(fusion.producers[t], Write)
                yield out if is_scatter else out.as_strided(*read((t.shape, t.strides))), bounds

    def _report(self, name: str, got: torch.Tensor, bounds: Bounds, wrong: torch.Tensor) -> str:
        at = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
        low, high = (end.expand(got.shape)[at].item() for end in (bounds.low, bounds.high))
        wanted = f"from {low} to {high}" if low < high else low
        return "\n".join(
            [
                f"The kernel {name} differs from its reference in {int(wrong.sum())} elements of a result "
                f"{short_name(got.dtype)}{list(got.shape)}. The first, at {list(at)}, is {got[at].item()} and should "
                f"be {wanted}. It computes:",
                *dict.fromkeys(f"  {origin.line or origin.op}" for origin in self.segment.origins),
                *(f"by {variant.plan}" for variant in self.runner.chosen),
                self.runner.context.options.reproduce(),
            ]
        )
