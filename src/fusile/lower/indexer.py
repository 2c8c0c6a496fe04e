"""Computes the index of any axis from the indices of the loops."""

from collections.abc import Callable, Iterable, Sequence

from fusile.errors import ScheduleError
from fusile.ir.expr import ONE, ZERO, Expr, within
from fusile.schedule.domain import Flip, IterDomain, Merge, Transform


class Indexer:
    """Walks back from the given axes to their roots, and forward from there on demand.

    If a root axis was split by 4, and the loops have the indices `a` and `b`, the root's index is `a * 4 + b`. Another
    tensor that split the same root by 8 then has the indices `a // 2` and `a % 2 * 4 + b`.

    `find` says which axes share an index. It is a graph's, to reach other tensors, or the identity, to stay in one. The
    walk stops at a reshape, so to get past those between the loops and one stage's root, it also takes that stage's
    `own` transforms.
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
        self.checks: dict[IterDomain, Expr] = {}  # Each is false where a split or a pad runs past the end of the axis.
        scheduled = (a.definition for axis, _ in given for a in axis.descent if a.definition and a.parents)
        pending = [t for t in reversed([*own, *dict.fromkeys(scheduled)]) if not t.outputs[0].broadcast]
        while pending:  # A shift may have to wait for the indices of the axes that its offset depends on.
            waiting = [t for t in pending if not self._step_back(t)]
            if len(waiting) == len(pending):
                break
            pending = waiting

    def _step_back(self, t: Transform) -> bool:
        """Compute the indices of a transform's inputs, or return False if some that it needs are not known yet."""
        at = [i for axis in t.outputs + t.along if (i := self._lookup(axis)) is not None]
        if len(at) < len(t.outputs + t.along):
            return False
        for axis, i in zip(t.inputs, t.rule.backward(t, at), strict=True):
            if not isinstance(t.rule, Merge | Flip):
                self.checks[axis] = within(i, axis.extent)
            known = self._known.setdefault(self.find(axis), i)
            if known is not i and t in self.own and _is_plain(t):
                raise ScheduleError(f"reshapes tie {axis.title} to two different indices; inline less deeply")
        return True

    def _lookup(self, axis: IterDomain) -> Expr | None:
        return ZERO if axis.extent is ONE else self._known.get(self.find(axis))

    def get(self, axis: IterDomain) -> Expr | None:
        """Return the index of `axis`, or None if the given axes do not determine it."""
        known, t = self._lookup(axis), axis.definition
        if known is not None or t is None:
            return known
        at = [i for parent in t.inputs + t.along if (i := self.get(parent)) is not None]
        return t.rule.forward(t, at)[t.outputs.index(axis)] if len(at) == len(t.inputs + t.along) else None


def _is_plain(t: Transform) -> bool:
    """Return whether no axis of `t` has one element, which would let an index be written in two ways."""
    return all(axis.extent is not ONE for axis in t.inputs + t.outputs)
