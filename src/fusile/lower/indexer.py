"""From the indices of some axes to the indices of all that they determine."""

from collections.abc import Callable, Iterable, Sequence

from fusile.errors import ScheduleError
from fusile.ir.expr import ONE, ZERO, Expr, within
from fusile.schedule.domain import Flip, IterDomain, Merge, Transform


class Indexer:
    """Walks back from the given axes to their roots, and forward from there on demand.

    `find` says which axes share an index: a graph's, to reach other tensors, or the identity, to stay in one.
    The walk stops at a reshape. To get past those that lie between the loops and one stage's root, it takes that
    stage's `own` transforms too.
    """

    def __init__(
        self,
        given: Iterable[tuple[IterDomain, Expr]],
        find: Callable[[IterDomain], IterDomain],
        own: Sequence[Transform] = (),
    ) -> None:
        given = list(given)
        self.find, self.own = find, own
        self._known = {find(axis): i for axis, i in given if axis.extent is not ONE}
        self.checks: dict[IterDomain, Expr] = {}  # false where a split or a pad runs past the end of an axis
        scheduled = (a.definition for axis, _ in given for a in axis.descent if a.definition and a.parents)
        pending = [t for t in reversed([*own, *dict.fromkeys(scheduled)]) if not t.outputs[0].broadcast]
        while pending:  # a shift may have to wait for the axes that it is along
            waiting = [t for t in pending if not self._step_back(t)]
            if len(waiting) == len(pending):
                break
            pending = waiting

    def _step_back(self, t: Transform) -> bool:
        at = [i for axis in t.outputs + t.along if (i := self._lookup(axis)) is not None]
        if len(at) < len(t.outputs + t.along):
            return False
        for axis, i in zip(t.inputs, t.rule.backward(t, at), strict=True):
            if not isinstance(t.rule, Merge | Flip):
                self.checks[axis] = within(i, axis.extent)
            if self._known.setdefault(self.find(axis), i) is not i and t in self.own and _is_plain(t):
                raise ScheduleError(f"reshapes tie {axis.title} to two different indices; inline less deeply")
        return True

    def _lookup(self, axis: IterDomain) -> Expr | None:
        return ZERO if axis.extent is ONE else self._known.get(self.find(axis))

    def get(self, axis: IterDomain) -> Expr | None:
        if (known := self._lookup(axis)) is not None or (t := axis.definition) is None:
            return known
        at = [i for parent in t.inputs + t.along if (i := self.get(parent)) is not None]
        return t.rule.forward(t, at)[t.outputs.index(axis)] if len(at) == len(t.inputs + t.along) else None


def _is_plain(t: Transform) -> bool:
    """An axis of one element lets an index be written in two ways."""
    return all(axis.extent is not ONE for axis in t.inputs + t.outputs)
