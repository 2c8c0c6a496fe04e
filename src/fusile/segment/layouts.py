"""Coalesces the loads and stores of a segment that lie across the order of its threads.

In `x * gate`, let `x` be channels-last and `gate` a contiguous [C, H, W]. Threads follow `x`, so each load of `gate`
touches 32 cache lines for a warp. A transposing kernel would help only if `gate` were as large as `x`, and a kernel
that reduces or scans seldom has tiles at all. There are two remedies:

- A load that is repeated only a few times is *widened* to the whole space, so that the transposing scheduler tiles it.
- Any other access is *staged*. It goes through a temporary in the threads' order, and a kernel of its own transposes
  that. This is done only where the extra kernel takes less time than it saves.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import (
    LARGEST_SIZE,
    ONE,
    Expr,
    Negative,
    Var,
    ceil_div,
    conjuncts,
    const,
    extent,
    steps_along,
    total,
)
from fusile.ir.fusion import Fusion
from fusile.ir.ops import IndexMap, Op, Scan, Shape, Tensor, binding, coordinates, dense_strides
from fusile.ir.segments import SPAN, Segment
from fusile.schedulers.analysis import Analysis, Transfer, reductions
from fusile.schedulers.close_estimate import is_tiled
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.common.persistence import SECTOR_BYTES
from fusile.schedulers.elementwise import ElementwisePlan
from fusile.schedulers.registry import rank_plans
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.scan import ScanPlan
from fusile.schedulers.scheduler import SAVED_LAUNCH, Plan
from fusile.schedulers.transpose import TransposePlan
from fusile.space.anchors import MANY_REPEATS, Anchors
from fusile.space.body import Body
from fusile.space.dissolve import dissolve
from fusile.space.space import Space

LEAST_ELEMENTS = 1 << 20  # A smaller space loses less time to its sectors than a launch takes.
WARP_ELEMENTS = 256  # A warp covers about this many neighbouring elements of the space.
LEAST_WASTE = 4  # An access is strided if its sectors hold this many times the bytes that it uses.
# On an H100, a strided load takes as long for each sector as streaming this many bytes, and a store this many.
LOAD_BYTES, STORE_BYTES = 16, 32
SAMPLES = 32  # A mask is evaluated at this many elements.

REORDERED = "a kernel of its own changes its order in memory, so that the other kernel coalesces"


def coalesced(segment: Segment, hints: Mapping[Var, int], device: Device, number: int) -> list[Segment]:
    """Return the segments that do the work of `segment`, in order. `number` makes the names of temporaries unique."""
    analysis = _analysis(segment, hints)
    if analysis.count(analysis.axes) < LEAST_ELEMENTS or segment.matmuls:
        return [segment]
    if not (strided := [t for t in analysis.transfers if t.is_plain and _strided_bytes(t, analysis)]):
        return [segment]
    plan = next(iter(rank_plans(analysis, device)), None)
    if plan is None or not _follows_the_space(plan):
        return [segment]
    if (widened := _with_tiled_broadcasts(segment, strided, analysis)) is not segment:
        return coalesced(widened, hints, device, number)

    movable = (t for t in analysis.transfers if t.is_plain and not _is_in_place(t, segment))
    strided = [t for t in movable if _strided_bytes(t, analysis) and not is_tiled(t, plan)]
    stages, saved = [], 0.0
    for k, transfer in enumerate(strided):
        stage = _stage(transfer, segment, hints, f"staged{number}_{k}_{segment.outputs[0]}")
        if (gain := _strided_bytes(transfer, analysis) - _copy_bytes(stage.copy, hints, device)) > 0:
            stages.append(stage)
            saved += gain

    # Strided accesses are limited by the caches, and so overlap with the kernel's traffic to DRAM.
    largest = {t.memory: analysis.bytes(t) for t in sorted(analysis.transfers, key=analysis.bytes)}
    if saved <= sum(largest.values()):
        return [segment]
    before = [stage.copy for stage in stages if stage.transfer.is_load]
    after = [stage.copy for stage in stages if not stage.transfer.is_load]
    return [*before, _with_temporaries(segment, stages), *after]


def _analysis(segment: Segment, hints: Mapping[Var, int]) -> Analysis:
    fusion = segment.fusion
    sizes = {n: int(size.evaluate(hints)) for n, size in zip(fusion.sizes, segment.sizes, strict=True)}
    return Analysis(fusion, sizes, dict.fromkeys(fusion.input_tensors + fusion.output_tensors, VECTOR_BYTES))


def _follows_the_space(plan: Plan) -> bool:
    """Return whether neighbouring threads take neighbouring elements of the space, as they need not in a stencil."""
    if isinstance(plan, ColumnPlan):
        return not plan.crossed
    return isinstance(plan, ElementwisePlan | TransposePlan | RowPlan | ScanPlan)


def _is_in_place(transfer: Transfer, segment: Segment) -> bool:
    """Return whether the transfer touches memory that existed before the kernel and that the kernel changes."""
    if transfer.is_load:
        return transfer.memory in segment.fusion.overwritten
    return _argument(segment, transfer.memory) in segment.in_place


def _argument(segment: Segment, parameter: Tensor) -> Tensor:
    """Return the whole program's tensor that is passed for an input or an output of the segment's fusion."""
    parameters = segment.fusion.input_tensors + segment.fusion.output_tensors
    return (*segment.inputs, *segment.outputs)[parameters.index(parameter)]


def _strided_bytes(transfer: Transfer, analysis: Analysis) -> float:
    """If a transfer is strided, return the bytes that could be streamed in the time of its sectors, and otherwise 0.

    Over the space (1000, 16), a warp covers 16 x 16 elements. `x[i0 + i1 * 1000]` then touches 16 runs of 16 elements,
    which fill their sectors. Over (1000, 512), it touches 256 sectors for one element each.
    """
    steps = steps_along(transfer.offset, coordinates(transfer.op.domain), analysis.sizes)
    domain = analysis.shape if transfer.is_load else transfer.op.domain  # Only some threads store a reduced value.
    runs, covered = [], 1
    for axis in reversed(range(len(domain))):
        count = min(analysis.count([axis], domain), ceil_div(WARP_ELEMENTS, covered))
        runs.append((count, steps.get(axis, 0)))
        covered *= max(count, 1)
    elements, sectors = _touched(tuple(runs), transfer.itemsize)
    if sectors * SECTOR_BYTES < LEAST_WASTE * max(elements * transfer.itemsize, SECTOR_BYTES):
        return 0
    if not transfer.is_load:
        return analysis.bytes(transfer) / transfer.itemsize * sectors / covered * STORE_BYTES
    return _evaluations(transfer, analysis) * _unmasked_share(transfer, analysis) * sectors / covered * LOAD_BYTES


@lru_cache(1024)  # Most transfers of a model have one of a few patterns.
def _touched(runs: tuple[tuple[int, int], ...], itemsize: int) -> tuple[int, int]:
    """Count the distinct elements and sectors that a warp touches, given its count and its step along each axis."""
    offsets = {0}
    for count, step in runs:
        offsets = {offset + k * step for offset in offsets for k in range(count)}
    return len(offsets), len({offset * itemsize // SECTOR_BYTES for offset in offsets})


def _unmasked_share(load: Transfer, analysis: Analysis) -> float:
    """Estimate the share of a load's elements that its mask lets through, from a fixed sample of them."""
    if not isinstance(load.op, IndexMap) or not load.is_masked:
        return 1
    at, random = [i for i in coordinates(load.op.domain) if isinstance(i, Var)], Random(0)
    extents = [int(extent(i).evaluate(analysis.sizes)) for i in at]
    samples = (dict(zip(at, map(random.randrange, extents), strict=True)) for _ in range(SAMPLES))
    return sum(bool(load.op.mask.evaluate({**analysis.sizes, **sample})) for sample in samples) / SAMPLES


def _evaluations(load: Transfer, analysis: Analysis) -> int:
    """Count the elements of the space that repeat a load. A thread hoists it out of a loop that reduces or scans."""
    combined = {axis for op in analysis.fusion.ops if isinstance(op, Scan) for axis in op.axes}
    combined.update(axis for op in reductions(analysis.fusion) for axis in op.axes)
    fastest = max(axis for axis in analysis.axes if load.spans([axis]))
    hoisted = {axis for axis in combined if axis < fastest and not load.spans([axis])}
    return analysis.count([axis for axis in analysis.axes if axis not in hoisted])


# Widening


def _with_tiled_broadcasts(segment: Segment, strided: Sequence[Transfer], analysis: Analysis) -> Segment:
    """Widen the strided loads that an elementwise segment repeats only a few times, if tiles then coalesce them."""
    if reductions(segment.fusion) or any(isinstance(op, Scan) for op in segment.fusion.ops):
        return segment
    elements = analysis.count(analysis.axes)
    broadcasts = (t for t in strided if t.is_load and t not in analysis.full_size)
    loads = [t for t in broadcasts if analysis.bytes(t) * MANY_REPEATS > elements * t.itemsize]
    if not loads:
        return segment
    fusion = _widened(analysis, {t.op for t in loads})
    crossing = Analysis(fusion, analysis.sizes, analysis.alignments).crossing
    are_crossed = crossing and all(t.is_along(crossing[0][-1]) for t in loads)
    return replace(segment, fusion=fusion) if are_crossed else segment


def _widened(analysis: Analysis, loads: Collection[Op]) -> Fusion:
    """Give the shape of the whole space to these loads, and to everything that is computed from them."""
    whole, wide = analysis.shape, dict[Tensor, Tensor]()
    ops = []
    for op in analysis.fusion.ops:
        if op.domain != whole and (op in loads or not wide.keys().isdisjoint(op.inputs)):
            wide[op.out] = replace(op.out, shape=whole, strides=dense_strides(whole))
        ops.append(op.rewire(wide))
    return replace(analysis.fusion, ops=tuple(ops))


# Staging


@dataclass(frozen=True)
class _Stage:
    """The temporary of one transfer, which is dense in the order of the space, and the segment that copies it."""

    transfer: Transfer
    temporary: Tensor
    offset: Expr  # This is where each element of the transfer lies in the temporary.
    copy: Segment


def _stage(transfer: Transfer, segment: Segment, hints: Mapping[Var, int], name: str) -> _Stage:
    """Make the stage of a transfer. That of a masked load, such as one part of a `cat`, has only the part's box."""
    at, (starts, box) = coordinates(transfer.op.domain), _box(transfer)
    inside = [i - start for i, start in zip(at, starts, strict=True)]
    offset = total(i * step for i, step, n in zip(inside, dense_strides(box), box, strict=True) if n is not ONE)

    # The copy belongs to the whole program, so it has the program's sizes in place of the segment's arguments.
    sizes, memory = binding(segment.fusion.sizes, segment.sizes), _argument(segment, transfer.memory)
    shape = tuple(n.substitute(sizes) for n in box)
    temporary = Tensor(name, shape, memory.dtype, dense_strides(shape), memory.device)
    flat = _flat(memory, "source")
    if isinstance(transfer.op, IndexMap):
        source, target = memory, temporary
        outside = binding(at, [i + start for i, start in zip(coordinates(box), starts, strict=True)])
        address, mask = (e.substitute(outside).substitute(sizes) for e in (transfer.offset, transfer.op.mask))
        op = IndexMap(outputs=(temporary,), source=flat, index=(address,), mask=mask)
    else:
        source, target = temporary, memory
        stored = replace(temporary, strides=tuple(n.substitute(sizes) for n in transfer.memory.strides))
        op = IndexMap(outputs=(stored,), source=flat, index=(temporary.offset(coordinates(shape)),))
    anchors = Anchors(Fusion((flat,), (op,), op.outputs), {**hints, SPAN: LARGEST_SIZE})
    space = Space.of(Body(op, anchors))
    copy = dissolve(space.in_memory_order(hints), op.outputs)
    cuts = {source: segment.cuts.get(source, REORDERED)} if source is temporary or source in segment.cuts else {}
    copy = replace(copy, inputs=(source,), outputs=(target,), origins=segment.origins, cuts=cuts)
    return _Stage(transfer, temporary, offset, copy)


def _box(transfer: Transfer) -> tuple[Shape, Shape]:
    """Return the start and the extent, along each axis, of the box outside which the transfer's mask is false."""
    tests = conjuncts(transfer.op.mask) if isinstance(transfer.op, IndexMap) else []
    negatives = [test.operands[0] for test in tests if isinstance(test, Negative)]
    starts, extents = [], []
    for i, n in zip(coordinates(transfer.op.domain), transfer.op.domain, strict=True):
        start, end = 0, n
        if n.value and n is not ONE:
            start = max((value + 1 for e in negatives if (value := (e + i).value) is not None), default=0)
            end = const(min((value for e in negatives if (value := (i - e).value) is not None), default=n.value))
        starts.append(const(start))
        extents.append(end - start)
    return tuple(starts), tuple(extents)


def _copy_bytes(copy: Segment, hints: Mapping[Var, int], device: Device) -> float:
    """Return the bytes that could be streamed in the time that a stage's copy takes."""
    analysis = _analysis(copy, hints)
    strided = 0 if analysis.crossing else sum(_strided_bytes(t, analysis) for t in analysis.transfers)
    return SAVED_LAUNCH * device.bytes_per_microsecond + max(sum(map(analysis.bytes, analysis.transfers)), strided)


def _with_temporaries(segment: Segment, stages: Sequence[_Stage]) -> Segment:
    """Return the segment with each staged transfer redirected to its temporary."""
    fusion = segment.fusion
    inputs = dict(zip(fusion.input_tensors, segment.inputs, strict=True))
    outputs, arguments = list(fusion.output_tensors), list(segment.outputs)
    replaced: dict[Op, Op] = {}
    cuts = dict(segment.cuts)
    for number, stage in enumerate(stages, start=len(inputs)):
        op = stage.transfer.op
        if isinstance(op, IndexMap):
            flat = _flat(op.out, f"in{number}")
            inputs[flat], cuts[stage.temporary] = stage.temporary, REORDERED
            replaced[op] = replace(op, source=flat, index=(stage.offset,))
        else:
            dense = replace(op.out, strides=dense_strides(op.domain))
            place = outputs.index(op.out)
            outputs[place], arguments[place] = dense, stage.temporary
            replaced[op] = op.rewire({op.out: dense})
    ops = tuple(replaced.get(op, op) for op in fusion.ops)
    used = {t for op in ops for t in op.inputs}
    inputs = {flat: t for flat, t in inputs.items() if flat in used}
    fusion = replace(fusion, inputs=(*inputs, *fusion.sizes), ops=ops, outputs=tuple(outputs))
    cuts = {t: reason for t, reason in cuts.items() if t in inputs.values()}
    return replace(segment, fusion=fusion, inputs=tuple(inputs.values()), outputs=tuple(arguments), cuts=cuts)


def _flat(like: Tensor, name: str) -> Tensor:
    return Tensor(name, (SPAN,), like.dtype, (ONE,), like.device)
