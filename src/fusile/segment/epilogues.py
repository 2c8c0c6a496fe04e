"""Chooses which matmuls are generated, and what goes into their epilogues.

Each matmul starts as the library's. It is generated once a kernel with some neighbour fused in is estimated to beat
the library call and that neighbour's kernel together.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from fusile.ir.matmul import Matmul, NarrowMatmul
from fusile.ir.ops import Call, Op, Reduce, Scan, Sort
from fusile.schedulers.matmul.cost import library_microseconds
from fusile.segment.merging import Merger, Pair
from fusile.space.space import Space

CLEARLY_FASTER = 0.95  # The two estimates are each off by a few percent, and a generated kernel has to be compiled.


class Epilogues:
    """The rounds of merging that involve matmuls. If `is_forced`, the library is no candidate."""

    def __init__(self, merger: Merger, is_forced: bool) -> None:
        self.merger, self.is_forced = merger, is_forced
        self.readers: dict[Matmul, list[Op]] = {}  # These anchors read each matmul's result.
        for op, group in merger.groups.items():
            if isinstance(op, Matmul) and isinstance(group.work, Space):
                users = merger.users[op.out][1:]
                self.readers[op] = [x for x in users if not isinstance(x, Call) and merger.are_near(op, x)]

    def take_elementwise_readers(self) -> None:
        """Fuse the elementwise readers of each matmul, before a reduction that follows them takes them.

        In `norm(x + linear(h))`, the sum would otherwise join the norm's kernel, whose rows are too long for a tile.
        """
        across = Reduce | Scan | Sort
        readers = {op: [x for x in found if not isinstance(x, across)] for op, found in self.readers.items()}
        self.merger.merge([pair for found in readers.values() for pair in pairwise(found)])
        self.merger.merge([(op, x) for op, found in readers.items() for x in found], self._if_others_could_fuse)
        for op in self.readers:  # The next round weighs these pairs differently.
            self.merger.groups[op].refused.clear()

    def without_gathers(self, sharing: Sequence[Pair]) -> list[Pair]:
        """Leave out the anchors that read a matmul's result at positions that are data, which no epilogue can do.

        In `log_softmax(linear(x)).gather(...)`, the gather would otherwise join the log-sum-exp and keep that out too.
        """
        gathers = set()
        for op, readers in self.readers.items():
            for reader in readers:
                space = self.merger.groups[reader].work
                for member in space.members if isinstance(space, Space) else ():
                    offsets = (offset for t, offset in member.reads if t is op.out)
                    if any(not offset.vars.isdisjoint(member.body.lookups) for offset in offsets):
                        gathers.add(member.body.anchor)
        return [pair for pair in sharing if gathers.isdisjoint(pair)]

    def take_whole_spaces(self, sharing: Sequence[Pair]) -> None:
        """Fuse the kernels that the other anchors have formed, and let matmuls of one operand share a kernel."""
        by_operand: dict[object, list[Matmul]] = {}
        for op in self.readers:
            by_operand.setdefault((self.merger.anchors.storage(op.a), op.a.strides), []).append(op)
        siblings = [pair for ops in by_operand.values() for pair in pairwise(ops) if self.merger.are_near(*pair)]
        readers = [(op, x) for op, found in self.readers.items() for x in found]
        if readers or siblings:
            self.merger.merge([*readers, *sharing, *siblings], self._as_they_are)

    def leave_the_rest_to_the_library(self) -> None:
        """A matmul with nothing fused in is generated only where that is clearly faster, as for short K or groups."""
        for op in self.readers:
            group = self.merger.groups[op]
            if not isinstance(group.work, Space) or len(group.work.members) > 1:
                continue
            verdict = self.merger.judge(group.work)
            if not isinstance(verdict, str) and verdict > CLEARLY_FASTER * self._library_microseconds(op):
                refusal = next(iter(group.refused.values()), None)
                verdict = f"nothing is fused with it, because {refusal}" if refusal else "nothing pays to fuse with it"
            if isinstance(verdict, str):
                group.work = replace(op, reason=f"{op.reason}: {verdict}")

    def _as_they_are(self, a: Space, b: Space) -> float | None:
        return self._microseconds(a) + self._microseconds(b) if a.matmuls or b.matmuls else None

    def _if_others_could_fuse(self, a: Space, b: Space) -> float | None:
        """If a later kernel could take the elementwise work instead, it costs only the read of the matmul's result."""
        matmul, other = (a, b) if a.matmuls else (b, a)
        inside = {member.body.anchor for member in other.members}
        later = (x for t in other.writes for x in self.merger.users[t] if x not in inside)
        if other.matmuls or self.is_forced or all(isinstance(x, Call) for x in later):
            return self._as_they_are(a, b)
        hints = self.merger.anchors.hints
        read = sum(other.bytes(access, hints) for access in other.accesses if access[0] in matmul.writes)
        return self._microseconds(matmul) + read / self.merger.device.bytes_per_microsecond

    def _microseconds(self, space: Space) -> float:
        if space.matmuls and len(space.members) == 1 and self._has_a_rival(space.matmuls[0]):
            return self._library_microseconds(space.matmuls[0])
        return self.merger.microseconds(space)

    def _library_microseconds(self, op: Matmul) -> float:
        hints, device = self.merger.anchors.hints, self.merger.device
        return library_microseconds(op, hints, device) if self._has_a_rival(op) else math.inf

    def _has_a_rival(self, op: Matmul) -> bool:
        return not self.is_forced and not isinstance(op, NarrowMatmul)
