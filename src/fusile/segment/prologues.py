"""Moves the norm of a single token into the matmuls that read it, as their prologue.

A norm of one row is a kernel of one block, which is all latency. Each block of a matrix-vector product reads that whole
row anyway, and can normalize it again while its weights are on their way. Unlike a merge, this copies the norm's
anchors, since the projections to the queries and to the keys each need it.
"""

from fusile.ir.dtypes import HALVES
from fusile.ir.ops import Write
from fusile.segment.groups import Group
from fusile.segment.limits import is_manageable
from fusile.segment.merging import Merger
from fusile.space.space import Space, unite

LONGEST = 40  # A matmul of more microseconds than this loses more by repeating the norm than it saves.


def copy_norms_into_matmuls(merger: Merger) -> None:
    """A norm is copied only if all its readers can take it. Its results are then never stored."""
    written = {merger.anchors.storage(op.target) for op in merger.groups if isinstance(op, Write)}
    for group in merger.ordered():
        norm = group.work
        if not isinstance(norm, Space) or not _is_one_row(norm):
            continue
        if not merger.anchors.stored.isdisjoint(norm.writes) or not written.isdisjoint(t for t, _ in norm.accesses):
            continue
        readers = {merger.groups[op] for t in norm.writes for op in merger.users[t]} - {group}
        united = {reader: _with_prologue(norm, reader, merger) for reader in readers if reader.epoch == group.epoch}
        if len(united) == len(readers) and all(united.values()):
            for reader, space in united.items():
                reader.work = space
            group.work = None


def _is_one_row(space: Space) -> bool:
    """Return whether every reduction of the space covers all of it, and its other anchors are elementwise."""
    is_plain = not any(m.scanned or m.is_matmul or m.body.matmul_operands for m in space.members)
    return is_plain and {member.reduced for member in space.members if member.reduced} == {frozenset(space.axes)}


def _with_prologue(norm: Space, reader: Group, merger: Merger) -> Space | None:
    """Return the space of both, if `reader` multiplies the one row by plain weights and does nothing else with it."""
    space = reader.work
    if not isinstance(space, Space) or not any(member.body.matmul_operands for member in space.members):
        return None
    if merger.microseconds(space) > LONGEST or not is_manageable(norm, space):
        return None
    if (both := unite(norm, space, merger.anchors.hints)) is None:
        return None
    own, others = both.members[: len(norm.members)], both.members[len(norm.members) :]
    row = frozenset().union(*(member.axes for member in own))
    for member in others:
        if not member.reduced and member.axes.isdisjoint(row):
            continue  # This is the epilogue.
        weights = [(t, offset) for t, offset in member.reads if offset.vars >= member.axes]
        is_plain = len(weights) == 1 and weights[0][0].dtype in HALVES and len(member.reads) == 2
        if not member.body.matmul_operands or member.reduced != row or not is_plain:
            return None
    return both
