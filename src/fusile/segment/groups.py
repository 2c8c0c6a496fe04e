"""The groups that the segmenter starts from, one for each anchor and call, and the dependencies between them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, LayoutStorage, Op, Tensor, Write
from fusile.ir.segments import Segment
from fusile.segment.order import OrderNode
from fusile.space.anchors import Anchors, is_fence
from fusile.space.body import build_bodies
from fusile.space.space import Space


@dataclass(eq=False)
class Group(OrderNode):
    """A future kernel or call. Its work is None once another group's multi-tensor launch has taken it over."""

    work: Space | Segment | Call | None = None
    epoch: int = 0
    calls: int = 0  # This many calls come before it in the fusion.
    # The work of these later groups could not be merged with it, for these reasons.
    refused: dict[object, str] = field(default_factory=dict)


def single_groups(anchors: Anchors, matmuls: Collection[Matmul]) -> dict[Op, Group]:
    """Make one group for each anchor and each call. Those `matmuls` that could be generated count as anchors.

    Besides the flow of data, three rules order the groups. Calls keep their order, a fence follows everything in its
    epoch, and a write keeps its place among the reads and writes of its target.
    """
    groups: dict[Op, Group] = {}
    writers: dict[Tensor, Group] = {}  # This is the latest group to write each tensor.
    readers: dict[Tensor, list[Group]] = {}  # These groups have read each tensor since then.
    epoch: list[Group] = []
    calls: list[Group] = []
    call_count = 0
    bodies = build_bodies(anchors, matmuls)
    for op in anchors.fusion.ops:
        if not isinstance(op, Call) and op not in bodies:
            continue
        group = groups[op] = Group(len(groups), epoch=anchors.epochs[op], calls=call_count)
        if isinstance(op, Call) and not isinstance(op, LayoutStorage):
            call_count += 1
        earlier: list[Group] = []
        if isinstance(op, LayoutStorage):
            group.work, needs = op, []
        elif isinstance(op, Call) and op not in bodies:
            group.work, needs = op, list(map(anchors.storage, op.inputs))
            earlier = calls[-1:]
            calls.append(group)
            if is_fence(op):
                earlier += epoch
                epoch = []
        else:
            body = bodies[op]
            group.work, needs = Space.of(body), [read.tensor for read in body.reads]
            epoch.append(group)
        for t in needs:
            readers.setdefault(t, []).append(group)
        changed = [anchors.storage(op.target)] if isinstance(op, Write) else []
        earlier += [writers[t] for t in (*needs, *changed) if t in writers]
        earlier += [reader for t in changed for reader in readers.pop(t, ())]
        for other in earlier:
            group.follow(other)
        writers.update(dict.fromkeys([*op.outputs, *changed], group))
    return groups
