"""Makes the launches of each bundle adjacent in the host program, and proves that they may run at the same time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from fusile.errors import VerifyError
from fusile.host.program import Deallocate, LaunchKernel, Memory, Node, Program, view_bases
from fusile.ir.segments import Segment


def gather_bundles(program: Program, bundles: Sequence[tuple[Segment, ...]]) -> Program:
    """Move what lies between the members' launches out of the way.

    Allocations and checks go before the first launch, and deallocations after the last, so that no member gets the
    memory which another is still using. A bundle with anything else between its members is dropped.
    """
    if not bundles:
        return program
    bases, starts = view_bases(program.nodes), {members[0]: members for members in bundles}
    pending, nodes, kept = iter(program.nodes), list[Node](), []
    for node in pending:
        if not isinstance(node, LaunchKernel) or not (members := starts.get(node.segment)):
            nodes.append(node)
            continue
        stretch = [node, *_up_to(members[-1], pending)]
        if sum(not isinstance(between, Memory) for between in stretch) == len(members):
            stretch.sort(key=lambda x: (isinstance(x, Deallocate), isinstance(x, LaunchKernel)))
            kept.append(members)
        nodes += stretch

    for members in kept:
        for writer, other in permutations(members, 2):
            written = {bases.get(t, t) for t in writer.outputs}
            if shared := written.intersection(bases.get(t, t) for t in (*other.inputs, *other.outputs)):
                raise VerifyError(f"one kernel of a bundle writes {list(shared)}, which another uses")
    return replace(program, nodes=tuple(nodes), bundles=tuple(kept))


def _up_to(last: Segment, nodes: Iterator[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, LaunchKernel) and node.segment is last:
            return
