"""Groups of axes: union-find with congruence closure."""

from __future__ import annotations

from collections.abc import Iterable

from fusile.ir.domain import IterDomain, Rule, Transform


class Graph:
    def __init__(self, axes: Iterable[IterDomain]) -> None:
        self._parent = {axis: axis for axis in axes}
        self._transforms: dict[tuple[Rule | IterDomain, ...], Transform] = {}

    def __str__(self) -> str:
        return "\n".join(str(members) for members in self.groups().values())

    def copy(self) -> Graph:
        other = Graph(())
        other._parent = dict(self._parent)
        return other

    def find(self, axis: IterDomain) -> IterDomain:
        """The axis that stands for the group of `axis`."""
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
        """Put two axes in one group; whether that changed anything."""
        a, b = self.find(a), self.find(b)
        self._parent.setdefault(a, a)
        self._parent[b] = a
        return a is not b

    def close(self, transforms: list[Transform]) -> Graph:
        """Equal transforms of mapped axes give mapped axes."""
        changed = True
        while changed:
            changed, self._transforms = False, {}
            for t in transforms:
                if (first := self.canonical(t)) is not t:
                    for a, b in zip(first.outputs, t.outputs, strict=True):
                        changed |= self.unite(a, b)
        return self

    def canonical(self, t: Transform) -> Transform:
        """The first transform seen that does what `t` does, to the same groups."""
        return self._transforms.setdefault((t.rule, *map(self.find, t.inputs)), t)
