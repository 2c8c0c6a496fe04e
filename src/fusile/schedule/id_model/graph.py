"""`Graph`, a partition of axes into groups: union-find with congruence closure."""

from __future__ import annotations

from collections.abc import Iterable

from fusile.schedule.domain import IterDomain, Transform, TransformRule


class Graph:
    def __init__(self, axes: Iterable[IterDomain]) -> None:
        self._parent = {axis: axis for axis in axes}
        self._transforms: dict[tuple[TransformRule | IterDomain, ...], Transform] = {}

    def __str__(self) -> str:
        return "\n".join(str(members) for members in self.groups().values())

    def copy(self) -> Graph:
        other = Graph(())
        other._parent, other._transforms = dict(self._parent), dict(self._transforms)
        return other

    def find(self, axis: IterDomain) -> IterDomain:
        """Return the axis that represents the group of `axis`."""
        parent = self._parent
        while (above := parent.get(axis, axis)) is not axis:
            parent[axis] = parent[above]
            axis = parent[above]
        return axis

    def same(self, a: IterDomain, b: IterDomain) -> bool:
        return self.find(a) is self.find(b)

    def groups(self) -> dict[IterDomain, list[IterDomain]]:
        found: dict[IterDomain, list[IterDomain]] = {}
        for axis in self._parent:
            found.setdefault(self.find(axis), []).append(axis)
        return found

    def unite(self, a: IterDomain, b: IterDomain) -> bool:
        """Put two axes in one group, and return whether they were apart before."""
        a, b = self.find(a), self.find(b)
        self._parent.setdefault(a, a)
        self._parent[b] = a
        return a is not b

    def close(self, transforms: list[Transform]) -> Graph:
        """Unite the outputs of equal transforms of the same groups, until nothing changes.

        If `a` and `b` are in one group and each is split by 4, then their outer parts join, and so do their inner
        parts.
        """
        is_stale = True
        while is_stale:  # Another pass is due if a group under which some transform was filed has joined another.
            is_stale, self._transforms = False, {}
            filed: set[IterDomain] = set()
            for t in transforms:
                first = self.canonical(t)
                if first is t:
                    filed.update(map(self.find, t.inputs))
                else:
                    for a, b in zip(first.outputs, t.outputs, strict=True):
                        joining = self.find(b)
                        is_stale |= self.unite(a, joining) and joining in filed
        return self

    def coarsened(self, pairs: Iterable[tuple[IterDomain, IterDomain]], transforms: list[Transform]) -> Graph:
        """Return a copy that also unites `pairs`, and is closed again. This graph must be closed over `transforms`."""
        other = self.copy()
        changes = [other.unite(a, b) for a, b in pairs]
        return other.close(transforms) if any(changes) else other

    def canonical(self, t: Transform) -> Transform:
        """Return the first known transform that applies the rule of `t` to the same groups."""
        return self._transforms.setdefault((t.rule, *map(self.find, t.inputs)), t)
