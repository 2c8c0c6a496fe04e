"""Loop promotion: which axis gives a loop its extent when broadcasts are inlined into what resolves them.

With a[N] broadcast into b[M, N], both axes merged and all inlined, one loop stands for N, 1*N and M*N, and
must run M*N times. If that loop is split and only its outer part is inlined, the private inner loops must
come from the split of M*N as well.
"""

from functools import cache

from fusile.errors import ScheduleError
from fusile.schedule.domain import IterDomain, Merge, transform
from fusile.schedule.id_model.graph import Graph


def promote_loops(loops: list[IterDomain], exact: Graph, loop: Graph, iel: Graph) -> dict[IterDomain, IterDomain]:
    """Return the promoted axis of each group of `loops`. Transforms that had to be replayed are added to `exact`."""
    members: dict[IterDomain, list[IterDomain]] = {}
    for alike in iel.groups().values():
        # The axes of one IEL group promote alike, so one represents them all. It should be one that has a history.
        members.setdefault(loop.find(alike[0]), []).append(next((a for a in alike if a.parents), alike[0]))
    factors = {exact.find(a): a.parents for group in members.values() for a in group if _is_merged(a)}

    @cache
    def covered(axis: IterDomain) -> frozenset[IterDomain]:
        """Return the real axes, not themselves merged from others, that `axis` iterates over."""
        parents = axis.parents if _is_merged(axis) else factors.get(exact.find(axis))
        if parents:
            return frozenset().union(*map(covered, parents))
        return frozenset() if axis.broadcast else frozenset([exact.find(axis)])

    @cache
    def resolved(axis: IterDomain) -> IterDomain:
        """Rebuild `axis` from the promotions of the axes that it was made from."""
        t = axis.definition
        if t is None or t.reshapes:
            return axis
        inputs = [resolved(a) if loop.same(a, axis) else promoted(loop.find(a)) for a in t.inputs]
        if all(map(exact.same, inputs, t.inputs)):
            return axis
        return exact.canonical(transform(t.rule, *inputs)).outputs[t.outputs.index(axis)]

    pending: set[IterDomain] = set()

    @cache
    def promoted(group: IterDomain) -> IterDomain:
        if group in pending:
            raise ScheduleError(f"the loop over {group.title} is made from itself; inline less deeply")
        pending.add(group)
        candidates = [resolved(axis) for axis in members[group]]
        # Among axes that cover as much, take the one whose history gives the indices of the most other axes.
        best = max(candidates, key=lambda axis: (len(covered(axis)), len(axis.descent)))
        if not all(covered(axis) <= covered(best) for axis in candidates):
            axes = ", ".join(axis.title for axis in members[group])
            raise ScheduleError(f"no one loop can serve all of {axes}; inline less deeply")
        return best

    return {group: promoted(group) for group in map(loop.find, loops)}


def _is_merged(axis: IterDomain) -> bool:
    return axis.definition is not None and isinstance(axis.definition.rule, Merge) and not axis.definition.reshapes
