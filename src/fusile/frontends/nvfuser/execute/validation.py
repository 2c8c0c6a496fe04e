"""Compares a definition's results with the user's references, or with the results of the reference interpreter."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from fusile.compose.block_scales import CODES
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor
from fusile.frontends.nvfuser.execute.flips import with_flips
from fusile.host.tensors import copied
from fusile.ir.concurrent import Loop
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment, evaluate
from fusile.ir.ops import Call, Reduce, Scan, Write

ROUNDINGS = 4  # units in the last place that an element may be off, and again for each doubling of a reduction
# An element outside the tolerance may be put down to a flipped rounding (see flips.py) only if such elements are rare.
MOST_FLIPPED = 0.02
FLIP_TRIALS = 24  # One trial flips two terms in the directions that add up with a chance of a half.


def validated(
    executor: Executor, inputs: Sequence[Any], references: Sequence[torch.Tensor] | None, device: DeviceLike
) -> list[torch.Tensor]:
    """Run the definition and return its outputs. Raise AssertionError if they are wrong.

    Without `references`, the inputs that the definition overwrites are compared too.
    """
    executor.compare_ranks(inputs, device)
    prepared = executor.entry(inputs, device).prepared
    reference = Reference(prepared.fusion, [*inputs, *prepared.positions], is_shard=bool(prepared.shardings))
    written = reference.written if references is None else []
    references = reference.results if references is None else references
    outputs = executor.run(inputs, device)
    reference.check(outputs, references, {number: inputs[number] for number in written})
    return outputs


class Reference:
    """Evaluates a definition in the reference interpreter, from its inputs and random state as they were at first."""

    def __init__(self, fusion: Fusion, arguments: Sequence[Any], is_shard: bool = False) -> None:
        self._fusion, self._is_shard = fusion, is_shard
        self.written = [k for k, t in enumerate(fusion.inputs) if any(_overwrites(op, t) for op in fusion.ops)]
        self._arguments = self._spared(arguments)
        self._gpus = list({t.device.index for t in fusion.consumers if t.device.type == "cuda"})
        self._states = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._tolerance = _tolerance(fusion, self._arguments)

    @cached_property
    def results(self) -> list[torch.Tensor]:
        """Return the outputs, and then the new values of the inputs that are overwritten."""
        return self._evaluate(self._fusion)

    def check(
        self, outputs: Sequence[torch.Tensor], references: Sequence[torch.Tensor], written: Mapping[int, torch.Tensor]
    ) -> None:
        """Raise AssertionError unless the outputs, and then the inputs in `written`, are close to the references."""
        results = {f"output {k}": t for k, t in enumerate(outputs)} | {f"input {k}": t for k, t in written.items()}
        if len(references) != len(results):
            raise AssertionError(
                f"the definition has {len(results)} outputs, but there are {len(references)} references"
            )
        for number, (title, got) in enumerate(results.items()):
            got, wanted = _comparable(got), _comparable(references[number])
            atol = rtol = 0.0
            if got.is_floating_point() or got.is_complex():
                got, wanted = _wide(got), _wide(wanted.to(got.device))
                atol, rtol = self.tolerances(wanted)
                if got.shape == wanted.shape:
                    excess = (got - wanted).abs() - atol - rtol * wanted.abs()
                    got = wanted.where(self._is_flipped(number, excess), got)
            torch.testing.assert_close(
                got, wanted, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False, msg=f"{title}: {{}}".format
            )

    def tolerances(self, wanted: torch.Tensor) -> tuple[float, float]:
        """Return the absolute and the relative tolerance of a result."""
        if wanted.dtype in CODES or not (wanted.is_floating_point() or wanted.is_complex()):
            return 0, 0
        # An element that is small through cancellation has the absolute error of a typical element.
        sizes = _wide(wanted).abs()
        sizes = sizes[sizes.isfinite() & (sizes != 0)]
        return self._tolerance * (sizes.median().item() if len(sizes) else 0), self._tolerance

    def _is_flipped(self, number: int, excess: torch.Tensor) -> torch.Tensor:
        """Return which elements of a result exceed the tolerance by no more than flipped roundings can move them."""
        outside, explained = excess > 0, torch.zeros_like(excess, dtype=torch.bool)
        # One rank alone cannot evaluate a fusion again, since its collectives would wait for the others.
        if self._is_shard or outside.sum() > math.ceil(MOST_FLIPPED * outside.numel()):
            return explained
        for seed in range(FLIP_TRIALS):
            if torch.equal(explained, outside) or not (flipped := with_flips(self._fusion, seed)):
                break
            moved = (_wide(self._evaluate(flipped)[number]) - _wide(self.results[number])).abs()
            explained |= outside & moved.isfinite() & (excess <= moved)
        return explained

    def _evaluate(self, fusion: Fusion) -> list[torch.Tensor]:
        arguments = self._spared(self._arguments)
        with torch.random.fork_rng(self._gpus):
            torch.set_rng_state(self._states[0])
            for gpu, state in zip(self._gpus, self._states[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            return [*evaluate(fusion, arguments), *(arguments[k] for k in self.written)]

    def _spared(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the arguments, as copies if the definition overwrites any. Another one may share that memory."""

        def spared(x: torch.Tensor) -> torch.Tensor:
            return copied(x.detach(), x.stride()) if self.written else x.detach()

        return [spared(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def _wide(t: torch.Tensor) -> torch.Tensor:
    return t.to(torch.complex128 if t.is_complex() else torch.float64)


def _comparable(t: torch.Tensor) -> torch.Tensor:
    return t.view(torch.uint8) if t.dtype in CODES else t


def _overwrites(op: object, t: object) -> bool:
    return op.target is t if isinstance(op, Write) else isinstance(op, Call) and op.mutates and t in op.inputs


def _tolerance(fusion: Fusion, inputs: Sequence[Any]) -> float:
    """Return the relative tolerance: one ulp of the narrowest float type, plus the roundings of the arithmetic."""
    sizes = Environment()
    sizes.bind(fusion.inputs, inputs, fusion.measures)
    loops = [op for op in fusion.ops if isinstance(op, Loop)]
    sizes.update(pair for loop in loops for pair in loop.first_iteration.items())
    ops = [*fusion.ops, *(op for loop in loops for op in loop.body.ops)]
    counts = [math.prod(sizes.read(op.domain[k]) for k in op.axes) for op in ops if isinstance(op, Reduce | Scan)]
    types = {t.dtype for op in ops for t in op.outputs} - set(CODES)
    steps = [torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point or dtype.is_complex]
    step = max(steps, default=0)
    return step + ROUNDINGS * min(step, torch.finfo(torch.float32).eps) * (1 + math.log2(max([1, *counts])))
