"""Cuts a fusion into segments and calls. This file lists the rounds of merging, and `merging.py` decides each merge."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from fusile.ir.device import Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Tensor
from fusile.ir.segments import KernelCall, Segment, Segmented
from fusile.options import Options
from fusile.schedulers.matmul.scheduler import why_library
from fusile.segment.bundles import in_bundles
from fusile.segment.epilogues import Epilogues
from fusile.segment.groups import Group
from fusile.segment.layouts import coalesced
from fusile.segment.merging import Merger
from fusile.segment.multi_tensor import gather_batches
from fusile.segment.offsets import offsets_as_arguments
from fusile.segment.prologues import copy_norms_into_matmuls
from fusile.space.anchors import Anchors
from fusile.space.dissolve import dissolve
from fusile.space.space import Space

Launch = list[Segment | Call]  # This is one step, or the members of a bundle.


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
    if not options.batch_invariant:
        copy_norms_into_matmuls(merger)

    stored = merger.stored() | batched
    found = {group: step for group in merger.ordered() if (step := _step(group, merger, stored))}
    launches = in_bundles(found, merger) if _wants_bundles(options) else [[step] for step in found.values()]
    if not options.batch_invariant:
        made_here = {step for group, step in found.items() if isinstance(group.work, Space)}
        launches = list(_with_coalesced_accesses(launches, made_here, hints, device))
    steps = [step for launch in launches for step in launch]
    segments = offsets_as_arguments([step for step in steps if isinstance(step, Segment)])
    pieces = {piece: place for segment in segments for piece, place in segment.pieces.items()}
    remaining = iter(segments)
    launches = [[next(remaining) if isinstance(step, Segment) else step for step in launch] for launch in launches]
    constant = ([s for s in launch if isinstance(s, Segment) and not s.sizes] for launch in launches)
    bundles = tuple(
        tuple(members) for members, launch in zip(constant, launches, strict=True) if len(members) == len(launch) > 1
    )
    return Segmented(fusion, tuple(chain(*launches)), anchors.views | pieces, bundles=bundles)


def _with_coalesced_accesses(
    launches: Sequence[Launch], changeable: Collection[Segment | Call], hints: Mapping[Var, int], device: Device
) -> Iterator[Launch]:
    """Yield the launches, with the copies that `layouts.py` adds. The short kernels of a bundle are left alone."""
    for number, launch in enumerate(launches):
        step, *others = launch
        if isinstance(step, Segment) and step in changeable and not others:
            for segment in coalesced(step, hints, device, number):
                yield [segment]
        else:
            yield launch


def _wants_bundles(options: Options) -> bool:
    """A bundle is one more kernel to compile, which pays where the user has asked for less overhead.

    Its members get other plans than they would alone, which pinned plans and batch invariance forbid.
    """
    return options.cuda_graphs and not options.batch_invariant and not options.pinned_plans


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
