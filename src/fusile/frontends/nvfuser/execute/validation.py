"""Compares a definition's results with the user's references, or with the results of the reference interpreter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusile.compose.block_scales import CODES
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor
from fusile.host.tensors import copied
from fusile.ir.concurrent import Loop
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment, evaluate
from fusile.ir.ops import Call, Reduce, Scan, Write

ROUNDINGS = 4  # units in the last place that an element may be off, and again for each doubling of a reduction


def validated(
    executor: Executor, inputs: Sequence[Any], references: Sequence[torch.Tensor] | None, device: DeviceLike
) -> list[torch.Tensor]:
    """Run the definition and return its outputs. Raise AssertionError if they are wrong.

    Without `references`, the inputs that the definition overwrites are compared too.
    """
    executor.compare_ranks(inputs, device)
    prepared = executor.entry(inputs, device).prepared
    fusion, arguments = prepared.fusion, [*inputs, *prepared.positions]
    written = [k for k, t in enumerate(fusion.inputs) if any(_overwrites(op, t) for op in fusion.ops)]
    if references is None:
        references = _references(fusion, arguments, written)
    else:
        written = []
    outputs = executor.run(inputs, device)
    results = [*outputs, *(inputs[k] for k in written)]
    if len(references) != len(results):
        raise AssertionError(f"the definition has {len(results)} outputs, but there are {len(references)} references")
    tolerance = _tolerance(fusion, arguments)
    for number, (got, wanted) in enumerate(zip(results, references, strict=True)):
        got, wanted = map(_comparable, (got, wanted))
        if got.is_floating_point() or got.is_complex():
            got, wanted = (
                t.to(got.device, torch.complex128 if t.is_complex() else torch.float64) for t in (got, wanted)
            )
            # An element that is small through cancellation has the absolute error of a typical element.
            sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
            rtol, atol = tolerance, tolerance * (sizes.median().item() if len(sizes) else 0)
        else:
            rtol = atol = 0
        title = f"output {number}" if number < len(outputs) else f"input {written[number - len(outputs)]}"
        torch.testing.assert_close(
            got, wanted, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False, msg=f"{title}: {{}}".format
        )
    return outputs


def _references(fusion: Fusion, arguments: Sequence[Any], written: list[int]) -> list[torch.Tensor]:
    copies: list[Any] = [copied(x.detach(), x.stride()) if isinstance(x, torch.Tensor) else x for x in arguments]
    devices = {t.device.index for t in fusion.consumers if t.device.type == "cuda"}
    with torch.random.fork_rng(list(devices)):
        return [*evaluate(fusion, copies), *(copies[k] for k in written)]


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
