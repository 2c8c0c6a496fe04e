"""Decides whether two groups of anchors become one kernel. Every fusion decision is made by `Merger.united`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence

from fusile.ir.device import Device
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Op, Reduce, Tensor
from fusile.ir.segments import Segment
from fusile.schedulers.registry import judge
from fusile.segment.groups import Group, single_groups
from fusile.segment.limits import is_manageable, writes_safely
from fusile.segment.order import can_merge, merge
from fusile.segment.second_opinion import SecondOpinion
from fusile.space.anchors import Anchors
from fusile.space.outline import Outline
from fusile.space.pieces import may_unroll, unite_in_pieces
from fusile.space.space import Space, unite

NEIGHBOURS = 3  # Each reader of a tensor is tried with this many later readers.
SMALL = 1 << 20  # Beside the work on this many elements, a launch takes long.
FARTHEST = 200  # Anchors further apart, with calls between them, would keep each other's results alive for too long.

Pair = tuple[Op, Op]
# It gives the microseconds that two spaces take if they stay apart, or None if this round does not try to merge them.
Baseline = Callable[[Space, Space], float | None]


class Merger:
    """It holds the group of each anchor and call, and merges groups pair by pair."""

    def __init__(self, anchors: Anchors, matmuls: Collection[Matmul], device: Device, is_invariant: bool) -> None:
        self.anchors, self.device, self.is_invariant = anchors, device, is_invariant
        self.groups = single_groups(anchors, matmuls)
        self.rank = {op: k for k, op in enumerate(self.groups)}
        self.users: dict[Tensor, list[Op]] = {}  # These are the anchors that touch each tensor, its writer first.
        for op, group in self.groups.items():
            if isinstance(group.work, Space):
                for t in dict.fromkeys(t for t, _ in group.work.accesses):
                    self.users.setdefault(t, []).append(op)
        self._times: dict[Space, float | str] = {}
        self._second_opinion = SecondOpinion(anchors.hints, device)

    def ordered(self) -> list[Group]:
        return sorted(set(self.groups.values()), key=lambda group: (group.epoch, group.place))

    def stored(self) -> set[Tensor]:
        """Return the tensors that must reach memory, as the groups are now."""
        spaces = (group.work for group in set(self.groups.values()) if isinstance(group.work, Space))
        return self.anchors.stored | {t for space in spaces for t, _ in space.accesses if t not in space.writes}

    def sharing(self) -> list[Pair]:
        """Return the pairs of anchors, other than matmuls, that touch one tensor, the largest tensors first.

        Among the readers of one tensor, a reduction over all axes comes last, since its kernel can reduce no rows. In
        `x.sum(), (x + y).softmax(1)`, the sum would otherwise take the softmax's result away from its reduction.
        """
        found = []
        for t, users in self.users.items():
            ops, count = [op for op in users if not isinstance(op, Matmul)], self.anchors.elements(t.shape)
            for k, op in enumerate(ops):
                writes = t in op.outputs
                saved = count * t.dtype.itemsize * (2 if writes and t not in self.anchors.stored else 1)
                neighbours = NEIGHBOURS if count > 1 else 0
                others = itertools.islice(ops, k + 1, None if writes else k + 1 + neighbours)
                found += [(saved, (op, other)) for other in others if self.are_near(op, other)]
        found.sort(key=lambda candidate: (-candidate[0], any(map(_is_total, candidate[1]))))
        return [pair for _, pair in found]

    def lookalikes(self) -> list[Pair]:
        """Return pairs of small anchors of one shape. They may share nothing, but merging them saves a launch."""
        found, latest = [], dict[object, Op]()
        for op, group in self.groups.items():
            if isinstance(group.work, Space) and not group.work.matmuls and self.anchors.elements(op.domain) <= SMALL:
                kind = op.domain, op.out.strides, op.axes if isinstance(op, Reduce) else (), op.out.device
                if kind in latest and self.are_near(latest[kind], op):
                    found.append((latest[kind], op))
                latest[kind] = op
        return found

    def are_near(self, first: Op, second: Op) -> bool:
        return self.rank[second] - self.rank[first] <= FARTHEST or self.groups[first].calls == self.groups[second].calls

    def cuts(self, group: Group, segment: Segment) -> dict[Tensor, str]:
        """Say why each input that another kernel computes goes through memory."""
        found = {}
        for t in segment.inputs:
            producer = self.groups.get(self.anchors.fusion.producers.get(t))  # type: ignore[arg-type]
            if producer and not isinstance(producer.work, Call):
                first, second = sorted((group, producer), key=lambda group: group.place)
                is_operand = any(t is self.anchors.storage(x) for op in _matmuls(group) for x in (op.a, op.b))
                otherwise = "a matmul reads its operands from memory" if is_operand else "they lie too far apart"
                found[t] = _obstacle(first, second) or first.refused.get(second.work, otherwise)
        return found

    def merge(self, pairs: Sequence[Pair], baseline: Baseline | None = None) -> None:
        """Try the pairs in order, and again as long as any of them merges.

        A merge can remove the cycle, or supply the reduction, for want of which another was refused.
        """
        while True:
            apart = [pair for pair in pairs if not self._try(*pair, baseline or self._without_matmuls)]
            if len(apart) == len(pairs):
                return
            pairs = apart

    def _without_matmuls(self, a: Space, b: Space) -> float | None:
        return None if a.matmuls or b.matmuls else self.microseconds(a) + self.microseconds(b)

    def _try(self, x: Op, y: Op, baseline: Baseline) -> bool:
        """Return whether the two anchors are now in one group."""
        first, second = sorted((self.groups[x], self.groups[y]), key=lambda group: group.place)
        a, b = first.work, second.work
        if first is second or not isinstance(a, Space) or not isinstance(b, Space):
            return first is second
        if b in first.refused or _obstacle(first, second) or (apart := baseline(a, b)) is None:
            return False
        if isinstance(space := self.united(a, b, apart), str):
            first.refused[b] = space
            return False
        merge(first, second)
        self.groups.update((member.body.anchor, first) for member in b.members)
        first.work, first.refused = space, {}
        return True

    def united(self, a: Space, b: Space, apart: float) -> Space | str:
        """Return one space for both if its kernel would take less than `apart` microseconds, or else say why not."""
        if not is_manageable(a, b):
            return "one kernel for both would be too long to compile quickly"
        if (both := (unite_in_pieces if may_unroll(a, b) else unite)(a, b, self.anchors.hints)) is None:
            return "one reads the other's result at positions that other threads compute"
        both = Space(both.axes, tuple(sorted(both.members, key=lambda member: self.rank[member.body.anchor])))
        if not writes_safely(both):
            return "one overwrites memory that another thread could still need"
        if self.is_invariant and any(member.rounds for member in both.members):
            if both.matmuls:
                return "for batch invariance, a sum stays out of a matmul's epilogue"
            if len({member.combined for member in both.members if member.reduced}) > 1:
                return "for batch invariance, all reductions of a kernel go along the same axes"
        if isinstance(together := self.judge(both), str):
            return together
        if together >= apart:
            return f"one kernel would take about {together:.1f} µs, and two {apart:.1f}"
        if math.isinf(apart):
            return both
        return self._second_opinion.objection(*map(self._outline, (both, a, b))) or both

    def microseconds(self, space: Space) -> float:
        time = self.judge(space)
        return math.inf if isinstance(time, str) else time

    def judge(self, space: Space) -> float | str:
        """Ask the schedulers how long a kernel for the space would take, or why there can be none."""
        if space not in self._times:
            self._times[space] = judge(self._outline(space), self.device)
        return self._times[space]

    def _outline(self, space: Space) -> Outline:
        inside = {member.body.anchor for member in space.members}
        needed = {t for t in space.writes if t in self.anchors.stored or not inside.issuperset(self.users[t])}
        return Outline(space, self.anchors.hints, frozenset(needed))


def _is_total(op: Op) -> bool:
    return isinstance(op, Reduce) and not op.out.shape


def _matmuls(group: Group) -> tuple[Matmul, ...]:
    return group.work.matmuls if isinstance(group.work, Space) else ()


def _obstacle(first: Group, second: Group) -> str | None:
    """Say what in the order of the steps keeps two groups apart, if anything does."""
    if not isinstance(first.work, Space) or not isinstance(second.work, Space):
        return "one of them is launched in a batch of similar work"
    if first.epoch != second.epoch:
        return "a call between them writes memory or reveals a size"
    return None if can_merge(first, second) else "another step needs the first, and must run before the second"
