"""Tensors on which to time a segment. A device-side assertion would end the user's CUDA context, so none may fire."""

from dataclasses import replace

import torch

from fusile.ir.expr import extent
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment, evaluate
from fusile.ir.ops import Elementwise, IndexMap, Iota, Tensor, Write, span
from fusile.runtime.by_hand import HandRunner
from fusile.tools.explanation.workload import Workload


def scratch(workload: Workload) -> list[torch.Tensor] | None:
    """Its inputs and outputs, or None if its indices cannot be shown to be valid."""
    segment, fusion, runs = workload.segment, workload.segment.fusion, list(workload.runs())
    lookups = [lookup for op in fusion.ops if isinstance(op, IndexMap | Iota | Write) for lookup in op.lookups]
    checks = _checks(fusion)
    sources = {t: [x for x in check.input_tensors if check.consumers[x]] for t, check in checks.items()}
    if not all(t in checks for _, t in lookups) or not all(map(_is_predictable, checks.values())):
        return None
    if any(run.tensors[x] in segment.outputs for run in runs for found in sources.values() for x in found):
        return None  # one launch would change the next one's indices
    if checks and isinstance(workload.runner, HandRunner):  # its inputs are not flat, as the reference's are below
        return None

    generator, read = torch.Generator(segment.outputs[0].device), Environment(workload.hints).read
    given = segment.inputs + segment.outputs
    tensors = {t: _filled(t, span(*read((t.shape, t.strides))), generator) for t in dict.fromkeys(given)}
    # Equal indices would make a gather hit the cache, and a scatter's atomics wait for each other.
    limits = [(extent(v).evaluate(run.sizes), run.tensors[x]) for run in runs for v, t in lookups for x in sources[t]]
    for limit, t in sorted(limits, key=lambda pair: -pair[0]):
        if t.dtype in (torch.int32, torch.int64):
            tensors[t].random_(max(min(limit, torch.iinfo(t.dtype).max), 1), generator=generator)
    try:
        for run in runs:
            for check in checks.values():  # the reference raises on the host, before it indexes
                evaluate(check, [*(tensors[run.tensors[t]] for t in fusion.input_tensors), *run.sizes.values()])
    except IndexError:
        return None
    return [tensors[t] for t in given]


def _checks(fusion: Fusion) -> dict[Tensor, Fusion]:
    """For the result of each assertion, the part of the fusion that ends with it."""
    ops = tuple(op for op in fusion.ops if not isinstance(op, Write))
    checked = (op.out for op in ops if isinstance(op, Elementwise) and op.function.asserts)
    return {t: replace(fusion, ops=ops, outputs=(t,)).pruned() for t in checked}


def _is_predictable(check: Fusion) -> bool:
    """Whether the kernel computes the reference's very indices. Offsets of groups would also decide its work."""
    op = check.ops[-1]
    is_index = isinstance(op, Elementwise) and op.function.name == "checked_index"
    return is_index and not any(t.dtype.is_floating_point for t in check.producers)


def _filled(t: Tensor, length: int, generator: torch.Generator) -> torch.Tensor:
    """Floats are positive and vary, since dividing zeros takes a slow path."""
    flat = torch.zeros(length, dtype=t.dtype, device=t.device)
    return flat.uniform_(0.5, 1, generator=generator) if t.dtype.is_floating_point and t.dtype.itemsize > 1 else flat
