"""Cuts a fusion into segments and calls, by merging anchors wherever that saves time, the most first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusile.ir.device import Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Op, Reduce, Tensor
from fusile.ir.segments import Segment, Segmented
from fusile.schedulers.registry import judge
from fusile.segment.groups import Group, single_groups
from fusile.segment.limits import is_manageable, writes_safely
from fusile.segment.multi_tensor import gather_batches
from fusile.segment.offsets import offsets_as_arguments
from fusile.segment.order import can_merge, merge
from fusile.space.anchors import Anchors
from fusile.space.dissolve import dissolve
from fusile.space.outline import Outline
from fusile.space.space import Space, unite

NEIGHBOURS = 3  # each reader of a tensor is tried with this many later readers
SMALL = 1 << 20  # elements, beside which a launch takes long
FARTHEST = 200  # anchors further apart, with calls between them, would keep each other's results alive for too long

Pair = tuple[Op, Op]


def cut(fusion: Fusion, hints: Mapping[Var, int], device: Device, is_invariant: bool) -> Segmented:
    anchors = Anchors(fusion, hints)
    cutter = _Cutter(anchors, device, is_invariant)
    sharing = [pair for _, pair in sorted(cutter.sharing(), key=lambda candidate: -candidate[0])]
    cutter.merge(sharing)
    stored = cutter.stored()
    gather_batches(cutter.ordered(), stored, anchors)
    batched = {t for group in cutter.ordered() if isinstance(group.work, Segment) for t in group.work.inputs}
    cutter.merge([*cutter.lookalikes(), *sharing])
    stored = cutter.stored() | batched
    steps: list[Segment | Call] = []
    for group in cutter.ordered():
        if isinstance(work := group.work, Space):
            space = work.in_memory_order(hints)
            space = space.in_program_order() if is_invariant else space
            work = None if stored.isdisjoint(space.writes) else dissolve(space, stored)
        if work:
            steps.append(replace(work, cuts=cutter.cuts(group, work)) if isinstance(work, Segment) else work)
    segments = iter(offsets_as_arguments([step for step in steps if isinstance(step, Segment)]))
    steps = [next(segments) if isinstance(step, Segment) else step for step in steps]
    return Segmented(fusion, tuple(steps), anchors.views)


class _Cutter:
    def __init__(self, anchors: Anchors, device: Device, is_invariant: bool) -> None:
        self.anchors, self.device, self.is_invariant = anchors, device, is_invariant
        self.groups = single_groups(anchors)
        self.rank = {op: k for k, op in enumerate(self.groups)}
        self.users: dict[Tensor, list[Op]] = {}  # the anchors that touch each tensor, its writer first
        for op, group in self.groups.items():
            for t in dict.fromkeys(t for t, _ in group.work.accesses) if isinstance(group.work, Space) else ():
                self.users.setdefault(t, []).append(op)
        self._times: dict[Space, float | str] = {}

    def ordered(self) -> list[Group]:
        return sorted(set(self.groups.values()), key=lambda group: (group.epoch, group.place))

    def stored(self) -> set[Tensor]:
        spaces = (group.work for group in set(self.groups.values()) if isinstance(group.work, Space))
        return self.anchors.stored | {t for space in spaces for t, _ in space.accesses if t not in space.writes}

    def sharing(self) -> Iterator[tuple[int, Pair]]:
        """Pairs of anchors that touch the same tensor, with the bytes that merging them may save."""
        for t, ops in self.users.items():
            count = self.anchors.elements(t.shape)
            for k, op in enumerate(ops):
                writes = t in op.outputs
                saved = count * t.dtype.itemsize * (2 if writes and t not in self.anchors.stored else 1)
                others = itertools.islice(ops, k + 1, None if writes else k + 1 + NEIGHBOURS * (count > 1))
                yield from ((saved, (op, other)) for other in others if self._are_near(op, other))

    def lookalikes(self) -> Iterator[Pair]:
        """Pairs of small anchors of one shape. They may share nothing, but merging them saves a launch."""
        latest: dict[object, Op] = {}
        for op, group in self.groups.items():
            if isinstance(group.work, Space) and self.anchors.elements(op.domain) <= SMALL:
                kind = op.domain, op.out.strides, op.axes if isinstance(op, Reduce) else (), op.out.device
                if kind in latest and self._are_near(latest[kind], op):
                    yield latest[kind], op
                latest[kind] = op

    def cuts(self, group: Group, segment: Segment) -> dict[Tensor, str]:
        """Why each input that another kernel computes goes through memory."""
        found = {}
        for t in segment.inputs:
            if (op := self.anchors.fusion.producers.get(t)) in self.groups and not isinstance(op, Call):
                first, second = sorted((group, self.groups[op]), key=lambda group: group.place)
                found[t] = _obstacle(first, second) or first.refused.get(second.work, "they lie too far apart")
        return found

    def _are_near(self, first: Op, second: Op) -> bool:
        return self.rank[second] - self.rank[first] <= FARTHEST or self.groups[first].calls == self.groups[second].calls

    def merge(self, pairs: list[Pair]) -> None:
        """A merge can remove the cycle, or supply the reduction, for want of which another was refused."""
        while True:
            apart = [pair for pair in pairs if not self._try(*pair)]
            if len(apart) == len(pairs):
                return
            pairs = apart

    def _try(self, x: Op, y: Op) -> bool:
        """Whether the two are now in one group."""
        first, second = sorted((self.groups[x], self.groups[y]), key=lambda group: group.place)
        a, b = first.work, second.work
        if first is second or not isinstance(a, Space) or not isinstance(b, Space):
            return first is second
        if b in first.refused or _obstacle(first, second):
            return False
        if isinstance(space := self._united(a, b), str):
            first.refused[b] = space
            return False
        merge(first, second)
        self.groups.update((member.body.anchor, first) for member in b.members)
        first.work, first.refused = space, {}
        return True

    def _united(self, a: Space, b: Space) -> Space | str:
        """Or why they stay apart."""
        if not is_manageable(a, b):
            return "one kernel for both would be too long to compile quickly"
        if (both := unite(a, b, self.anchors.hints)) is None:
            return "one reads the other's result at positions that other threads compute"
        both = Space(both.axes, tuple(sorted(both.members, key=lambda member: self.rank[member.body.anchor])))
        if not writes_safely(both):
            return "one overwrites memory that another thread could still need"
        rounds = self.is_invariant and any(member.rounds for member in both.members)
        if rounds and len({member.combined for member in both.members if member.reduced}) > 1:
            return "for batch invariance, all reductions of a kernel go along the same axes"
        if isinstance(together := self._time(both), str):
            return together
        apart = sum(math.inf if isinstance(time, str) else time for time in map(self._time, (a, b)))
        return both if together < apart else f"one kernel would take about {together:.1f} µs, and two {apart:.1f}"

    def _time(self, space: Space) -> float | str:
        """Or why no kernel can compute it."""
        if space not in self._times:
            inside = {member.body.anchor for member in space.members}
            needed = {t for t in space.writes if t in self.anchors.stored or not inside.issuperset(self.users[t])}
            self._times[space] = judge(Outline(space, self.anchors.hints, frozenset(needed)), self.device)
        return self._times[space]


def _obstacle(first: Group, second: Group) -> str | None:
    """What in the order of the steps keeps two groups apart."""
    if not isinstance(first.work, Space) or not isinstance(second.work, Space):
        return "one of them is launched in a batch of similar work"
    if first.epoch != second.epoch:
        return "a call between them writes memory or reveals a size"
    return None if can_merge(first, second) else "another step needs the first, and must run before the second"
