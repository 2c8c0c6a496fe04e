"""Under autotuning, times each generated matmul against the library, and gives the library those where it is faster.

For `gelu(x @ w)`, one candidate is the fused kernel with its best plan. The other is the ops that this kernel was cut
from, compiled on their own with `matmul="library"`: a call of cuBLAS and a kernel for the GELU. Both run on scratch
tensors while the graph is being compiled. If the library wins, the whole fusion is cut again without that matmul.

The outcome is therefore an ordinary cut. A timing can choose the slower program, but it cannot change a result, and
nothing is left to decide when the graph runs.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial

import torch

from fusile.cache import cached_bytes
from fusile.host.program import BoxedFunction
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul, NarrowMatmul
from fusile.ir.ops import Call, Op, Tensor
from fusile.ir.segments import Segment, Segmented
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.scratch import scratch_for_segment
from fusile.runtime.specialization import Sizes
from fusile.runtime.tuning import microseconds
from fusile.runtime.variant import Context


@dataclass(frozen=True)
class Times:
    """`Times` holds the microseconds that each candidate took, epilogue included."""

    generated: float
    library: float

    def __str__(self) -> str:
        return f"tuning measured {self.generated:.1f} µs with a generated kernel, and {self.library:.1f} µs without"


class _CannotTime(Exception):
    """The candidates cannot be run now, so the cost model's choice stands and nothing is cached."""


class MatmulTuner:
    """Tunes the matmuls of one fusion, at the sizes in `hints`. Segments that are alike are timed once."""

    def __init__(
        self,
        fusion: Fusion,
        hints: Mapping[Var, int],
        context_of: Callable[[Segment], Context],
        compile_for_library: Callable[[Fusion], BoxedFunction],
    ) -> None:
        self.fusion, self.hints = fusion, hints
        self.context_of, self.compile_for_library = context_of, compile_for_library
        self._times: dict[object, Times | None] = {}

    def best_cut(self, cut: Callable[[Mapping[Matmul, str]], Segmented]) -> Segmented:
        """Cut until every generated matmul beats the library. `cut` takes the matmuls to leave out, with the reasons.

        A new cut may hand an epilogue to another matmul, which then has to be timed too. Each round leaves out more
        matmuls, so the loop ends.
        """
        for_library: dict[Matmul, str] = {}
        while True:
            segmented = cut(for_library)
            segments = [step for step in segmented.steps if isinstance(step, Segment) and step.matmuls]
            # The library has no kernel that dequantizes.
            segments = [s for s in segments if not any(isinstance(op, NarrowMatmul) for op in s.matmuls)]
            timed = {segment: times for segment in segments if (times := self._compare(segment))}
            slower = [segment for segment, times in timed.items() if times.library <= times.generated]
            if not slower:
                noted: dict[object, Segment] = {s: replace(s, tuning=str(times)) for s, times in timed.items()}
                return replace(segmented, steps=tuple(noted.get(step, step) for step in segmented.steps))
            for segment in slower:
                for_library.update(dict.fromkeys(segment.matmuls, str(timed[segment])))

    def _compare(self, segment: Segment) -> Times | None:
        """Return the times of both candidates, from the disk cache if they are there, or None if they cannot be had."""
        context = self.context_of(segment)
        sizes = tuple(int(size.evaluate(self.hints)) for size in segment.sizes)
        facts = segment.fusion.identity, sizes, context.target.device, context.device

        def measure() -> bytes:
            return json.dumps(astuple(self._measure(segment, sizes, context))).encode()

        if facts not in self._times:
            key = ["against the library", torch.__version__, *map(str, facts)]
            try:
                self._times[facts] = Times(*json.loads(cached_bytes("plan", key, measure)))
            except (_CannotTime, torch.OutOfMemoryError):
                self._times[facts] = None
        return self._times[facts]

    def _measure(self, segment: Segment, sizes: Sizes, context: Context) -> Times:
        device, source = segment.outputs[0].device, self._source(segment)
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_capturing or not set(source.input_tensors) <= set(segment.inputs):
            raise _CannotTime
        if (scratch := scratch_for_segment(segment, self.hints)) is None:
            raise _CannotTime
        tensors = [scratch.memory[t] for t in segment.inputs + segment.outputs]
        arguments = [*map(scratch.shaped, source.input_tensors), *self.hints.values()]
        run = self.compile_for_library(source)

        def library(*_: torch.Tensor) -> None:
            run(list(arguments))  # A host program empties the list that it is given.

        generated = partial(SegmentRunner(segment.fusion, segment.origins, context), sizes)
        with torch.autocast(device.type, enabled=False):
            generated(*tensors)  # A first call loads the kernels, and tunes their plans.
            library()
            return Times(microseconds(generated, tensors), microseconds(library, tensors))

    def _source(self, segment: Segment) -> Fusion:
        """Return the part of the whole fusion that lies between a segment's inputs and its outputs."""
        outputs = dict.fromkeys(segment.pieces[t][0] if t in segment.pieces else t for t in segment.outputs)
        inputs: dict[Tensor, None] = {}
        inside: set[Op] = set()
        pending = list(outputs)
        while pending:
            t = pending.pop()
            op = self.fusion.producers.get(t)
            if op is None or t in segment.inputs or (isinstance(op, Call) and op not in segment.matmuls):
                inputs[t] = None
            elif op not in inside:
                inside.add(op)
                pending.extend(op.inputs)
        ops = tuple(op for op in self.fusion.ops if op in inside)
        return Fusion((*inputs, *self.hints), ops, tuple(outputs))
