"""Finds short kernels that do not depend on each other, so that they can share one launch (horizontal fusion).

In a decoding step, the projection to the queries and that to the keys read the same token, but have different
lengths, so no one iteration space holds both. Each kernel takes only a few microseconds, of which more than one goes
to its start and its end. As a *bundle*, they pay that once. The members stay segments of their own, and
`runtime/bundle.py` gives each a range of the blocks of one grid.
"""

from collections.abc import Mapping

from fusile.ir.ops import Call
from fusile.ir.segments import Segment
from fusile.segment.groups import Group
from fusile.segment.merging import Merger
from fusile.segment.order import can_merge, merge
from fusile.space.outline import Outline
from fusile.space.space import Space

LONGEST = 40  # Beside a kernel that moves bytes for more microseconds than this, a launch hardly counts.
MOST_MEMBERS = 4
REACH = 6  # A kernel may join one of this many earlier bundles.


def in_bundles(steps: Mapping[Group, Segment | Call], merger: Merger) -> list[list[Segment | Call]]:
    """Return the steps in a new order, as lists that each have one step or the members of one bundle.

    Each short kernel joins the earliest bundle that it can, which leaves the most room for those that depend on it.
    """
    members = {group: [step] for group, step in steps.items()}
    leaders: list[Group] = []
    for group, step in steps.items():
        if not _is_short(group, step, merger):
            continue
        open_ones = (leader for leader in leaders[-REACH:] if len(members[leader]) < MOST_MEMBERS)
        if leader := next((leader for leader in open_ones if _are_independent(leader, group)), None):
            merge(leader, group)
            members[leader] += members.pop(group)
        else:
            leaders.append(group)
    return [members[group] for group in sorted(members, key=lambda group: (group.epoch, group.place))]


def _is_short(group: Group, step: Segment | Call, merger: Merger) -> bool:
    """Return whether the step is a short kernel of constant sizes. A tile kernel needs each SM to itself."""
    if not isinstance(step, Segment) or not isinstance(group.work, Space) or step.sizes or step.matmuls:
        return False
    outline = Outline(group.work, merger.anchors.hints, frozenset(group.work.writes))
    return outline.loaded_bytes + outline.stored_bytes <= LONGEST * merger.device.bytes_per_microsecond


def _are_independent(first: Group, second: Group) -> bool:
    """Kernels are not moved past a call, which would keep their results alive for longer."""
    is_near = (first.epoch, first.calls) == (second.epoch, second.calls)
    return is_near and first not in second.before and can_merge(first, second)
