"""Multi-tensor apply: runs many independent elementwise segments that differ only in length as one launch.

An optimizer's step has one such segment for each parameter. Their pointers and lengths are passed in the kernel's
parameters, where each block looks up its own.
"""

from collections.abc import Iterable
from dataclasses import replace

from fusile.ir.device import MAX_PARAMETER_BYTES
from fusile.ir.expr import ceil_div
from fusile.ir.ops import Tensor
from fusile.ir.segments import Segment
from fusile.segment.groups import Group
from fusile.segment.offsets import offsets_as_arguments
from fusile.segment.order import can_merge, merge
from fusile.space.anchors import Anchors
from fusile.space.dissolve import dissolve
from fusile.space.space import Space

LEAST_BATCH = 4  # Fewer segments than this keep their own launches.
# A batch that reaches across library calls, as autocast's casts of the weights do, keeps its tensors alive for longer.
MOST_BYTES_ACROSS_CALLS = 128 << 20
PARAMETER_WORDS = MAX_PARAMETER_BYTES // 8  # Each pointer and each size takes 8 bytes.


def gather_batches(groups: Iterable[Group], stored: set[Tensor], anchors: Anchors) -> None:
    """Gather like segments into batches.

    The first group of each gets the batch as its work, and the others get none.
    """
    similar: dict[object, list[tuple[Group, Space]]] = {}
    for group in groups:
        space = group.work
        if not isinstance(space, Space) or not _is_elementwise(space):
            continue
        work = tuple((m.body.size, m.body.anchor.out.dtype, m.body.anchor.out.device) for m in space.members)
        similar.setdefault((group.epoch, work), []).append((group, space))
    for candidates in (c for c in similar.values() if len(c) >= LEAST_BATCH):
        alike: dict[object, list[tuple[Group, Segment]]] = {}
        segments = [dissolve(space.in_memory_order(anchors.hints), stored, any_length=True) for _, space in candidates]
        for (group, _), segment in zip(candidates, offsets_as_arguments(segments), strict=True):
            if segment.outputs and len(segment.fusion.output_tensors[0].shape) <= 1:
                alike.setdefault(segment.structure, []).append((group, segment))
        for members in (m for m in alike.values() if len(m) >= LEAST_BATCH):
            _gather(members, anchors)


def _is_elementwise(space: Space) -> bool:
    return not any(m.reduced or m.scanned or m.scatters or m.is_matmul for m in space.members)


def _gather(members: list[tuple[Group, Segment]], anchors: Anchors) -> None:
    """Merge segments of one structure into as few launches as the parameters and the dependencies allow."""
    first = members[0][1]
    most = PARAMETER_WORDS // (len(first.inputs) + len(first.outputs) + len(first.sizes) + 1)
    launches = ceil_div(len(members), most)
    size = ceil_div(len(members), launches)  # Launches of equal counts share a kernel.
    leader, batch = members[0]
    calls, held = leader.calls, _bytes(batch, anchors)
    for group, segment in members[1:]:
        a, b = sorted((leader, group), key=lambda g: g.place)
        held += _bytes(segment, anchors)
        has_room = batch.count < size and (group.calls == calls or held <= MOST_BYTES_ACROSS_CALLS)
        if has_room and a not in b.before and can_merge(a, b):
            merge(a, b)
            leader, batch = a, _joined(batch, segment)
            a.work, b.work = batch, None
        else:
            leader, batch = group, segment
            calls, held = leader.calls, _bytes(batch, anchors)


def _bytes(segment: Segment, anchors: Anchors) -> int:
    return sum(anchors.elements(t.shape) * t.dtype.itemsize for t in (*segment.inputs, *segment.outputs))


def _joined(a: Segment, b: Segment) -> Segment:
    return replace(
        a,
        inputs=a.inputs + b.inputs,
        outputs=a.outputs + b.outputs,
        sizes=a.sizes + b.sizes,
        origins=tuple(dict.fromkeys(a.origins + b.origins)),
        in_place=a.in_place | b.in_place,
        count=a.count + b.count,
    )
