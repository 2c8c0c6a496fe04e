"""Cuts a fusion into segments and calls. This file lists the rounds of merging, and `merging.py` decides each merge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusile.ir.device import Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Tensor
from fusile.ir.segments import KernelCall, Segment, Segmented
from fusile.options import Options
from fusile.schedulers.matmul.scheduler import why_library
from fusile.segment.epilogues import Epilogues
from fusile.segment.groups import Group
from fusile.segment.merging import Merger
from fusile.segment.multi_tensor import gather_batches
from fusile.segment.offsets import offsets_as_arguments
from fusile.space.anchors import Anchors
from fusile.space.dissolve import dissolve
from fusile.space.space import Space


def cut(
    fusion: Fusion,
    hints: Mapping[Var, int],
    device: Device,
    options: Options,
    for_library: Mapping[Matmul, str] | None = None,
) -> Segmented:
    """Decide the kernels of a fusion, and return them with its library calls in the order in which they run.

    The matmuls in `for_library` are not generated, for the reasons that it gives.
    """
    anchors = Anchors(fusion, hints)
    reasons = {op: why_library(op, hints, device, options.matmul) for op in fusion.ops if isinstance(op, Matmul)}
    reasons.update(for_library or {})
    matmuls = {op for op, reason in reasons.items() if reason is None}
    merger = Merger(anchors, matmuls, device, options.batch_invariant)
    for op in reasons.keys() - matmuls:
        merger.groups[op].work = replace(op, reason=f"{op.reason}: {reasons[op]}")
    epilogues = Epilogues(merger, is_forced=options.matmul == "generated")
    sharing = merger.sharing()

    epilogues.take_elementwise_readers()
    merger.merge(epilogues.without_gathers(sharing))
    epilogues.take_whole_spaces(sharing)
    epilogues.leave_the_rest_to_the_library()

    gather_batches(merger.ordered(), merger.stored(), anchors)
    batched = {t for group in merger.ordered() if isinstance(group.work, Segment) for t in group.work.inputs}
    merger.merge([*merger.lookalikes(), *sharing])

    stored = merger.stored() | batched
    steps = [step for group in merger.ordered() if (step := _step(group, merger, stored))]
    segments = offsets_as_arguments([step for step in steps if isinstance(step, Segment)])
    pieces = {piece: place for segment in segments for piece, place in segment.pieces.items()}
    remaining = iter(segments)
    steps = [next(remaining) if isinstance(step, Segment) else step for step in steps]
    return Segmented(fusion, tuple(steps), anchors.views | pieces)


def _step(group: Group, merger: Merger, stored: set[Tensor]) -> Segment | Call | None:
    """Return a group's step, or None if a multi-tensor launch has taken over its work or nothing needs its results."""
    work = group.work
    if isinstance(work, KernelCall):
        return work.segment
    if isinstance(work, Space):
        space = work.in_memory_order(merger.anchors.hints)
        if merger.is_invariant:
            space = space.in_program_order()
        work = None if stored.isdisjoint(space.writes) else dissolve(space, stored)
    return replace(work, cuts=merger.cuts(group, work)) if isinstance(work, Segment) else work
