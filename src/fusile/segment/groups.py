"""The steps of a fusion before any is merged, and the order that they must keep."""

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
    work: Space | Segment | Call | None = None
    epoch: int = 0
    calls: int = 0  # that come before it in the fusion
    refused: dict[object, str] = field(default_factory=dict)  # the work of later groups, with the reasons


def single_groups(anchors: Anchors, matmuls: Collection[Matmul]) -> dict[Op, Group]:
    """One group for each anchor and each call. Those `matmuls` that could be generated count as anchors.

    Calls keep their order, a fence ends its epoch, and a write keeps its place among the uses of its target.
    """
    groups: dict[Op, Group] = {}
    writers: dict[Tensor, Group] = {}  # the latest
    readers: dict[Tensor, list[Group]] = {}  # since then
    epoch: list[Group] = []
    calls: list[Group] = []
    call_count = 0
    bodies = build_bodies(anchors, matmuls)
    for op in anchors.fusion.ops:
        if not isinstance(op, Call) and op not in bodies:
            continue
        group = groups[op] = Group(len(groups), epoch=anchors.epochs[op], calls=call_count)
        call_count += isinstance(op, Call) and not isinstance(op, LayoutStorage)
        earlier: list[Group] = []
        if isinstance(op, LayoutStorage):
            group.work, needs = op, []
        elif isinstance(op, Call) and op not in bodies:
            group.work, needs = op, list(map(anchors.storage, op.inputs))
            earlier = [*calls[-1:], *(epoch if is_fence(op) else [])]
            calls.append(group)
            epoch = [] if is_fence(op) else epoch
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
