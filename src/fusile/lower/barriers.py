"""Puts a barrier between every two uses of a stage's shared memory that could race.

Predicates sit on single accesses, and no loop's extent depends on the thread, so all threads reach each barrier.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Barrier, Block, Buffer, Declare, For, Statement, read, statements, written
from fusile.lower.tma.copies import BoxWait
from fusile.schedule.stage import CONCURRENT, Memory


@dataclass(frozen=True)
class Uses:
    """The shared buffers that some statements read and write."""

    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(self.reads | other.reads, self.writes | other.writes)

    def races_with(self, later: "Uses") -> bool:
        # Two writes cannot race, since only one statement writes each buffer, and never twice without a read between.
        return bool(self.writes & later.reads or self.reads & later.writes)


def insert_barriers(kernel: Kernel) -> Kernel:
    if not kernel.shared_offsets:
        return kernel
    return replace(kernel, body=_insert(kernel.body, Uses())[0])


def _uses(statement: Statement) -> Uses:
    inside = [s for s in statements([statement]) if not isinstance(s, For | Declare)]

    def shared(accesses: Callable[[Statement], Iterable[Access]]) -> frozenset[Buffer]:
        return frozenset(a.buffer for s in inside for a in accesses(s) if a.buffer.memory is Memory.SHARED)

    return Uses(shared(read), shared(written))


def _insert(block: Block, pending: Uses) -> tuple[Block, Uses]:
    """Return the block with its barriers, and the uses since the last of them. `pending` has those before the block."""
    result: list[Statement] = []
    for s in block:
        uses = _uses(s)
        if isinstance(s, Barrier):
            pending = Uses()
        elif isinstance(s, BoxWait):
            pending = replace(pending, writes=pending.writes - {s.buffer})
        elif pending.races_with(uses):
            result.append(Barrier())
            pending = Uses()
        if isinstance(s, For) and uses.races_with(uses):
            # The second pass sees what one iteration of the loop leaves pending for the next.
            body, left = _insert(s.body, Uses())
            if s.parallel not in CONCURRENT:
                body, left = _insert(body, left)
            s, uses = replace(s, body=body), left
        result.append(s)
        pending |= uses
    return tuple(result), pending
