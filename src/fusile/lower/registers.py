"""Keeps arrays in registers and their pressure low: loops that index them are unrolled, and 16-bit
values stay packed.
"""

from collections.abc import Iterator
from dataclasses import replace

from fusile.ir.expr import less, new_axis
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Access,
    Accumulate,
    Block,
    Buffer,
    Declare,
    For,
    If,
    Intrinsic,
    KeepPacked,
    Let,
    Statement,
    read,
    rewrite,
    statements,
    walk,
)
from fusile.schedule.stage import SERIAL, UNROLL, Memory

# An array that a longer loop indexes cannot stay in a thread's 255 registers anyway.
LONGEST_UNROLLED = 256
SMALL_INVARIANT = 8  # An array of at most this many elements may stay unpacked throughout a loop.


def unroll_register_loops(kernel: Kernel) -> Kernel:
    """Unroll each loop that indexes a register array, which would otherwise end up in local memory."""

    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and s.parallel is SERIAL and s.extent.hi <= LONGEST_UNROLLED:
                accesses = (node for node in walk(s.body) if isinstance(node, Access))
                if any(a.buffer.memory is Memory.REGISTER and s.var in a.offset.vars for a in accesses):
                    s = replace(s, parallel=UNROLL)
            yield s

    return replace(kernel, body=rewrite(kernel.body, visit))


def keep_packed(kernel: Kernel) -> Kernel:
    """Stop NVRTC from holding a 16-bit array unpacked between two loops that read it, or across iterations.

    It would otherwise reuse the floats from the first conversion, which doubles the registers of a persistent row.
    """

    def packed_reads(block: Block) -> list[Buffer]:
        reads = (a.buffer for s in statements(block) if not isinstance(s, For) for a in read(s))
        return [buffer for buffer in dict.fromkeys(reads) if buffer.is_packed]

    def visit(block: Block, repeated: frozenset[Buffer]) -> Iterator[Statement]:
        declared = {s.buffer for s in block if isinstance(s, Declare)}
        watched, seen = declared | repeated, set(repeated)
        for s in block:
            if isinstance(s, For):
                used = [buffer for buffer in packed_reads(s.body) if buffer in watched]
                serial = s.parallel is SERIAL
                yield from (KeepPacked(buffer) for buffer in used if buffer in seen and not serial)
                seen.update(used)
                large = frozenset(buffer for buffer in used if serial and buffer.size > SMALL_INVARIANT)
                s = replace(s, body=tuple(visit(s.body, large)))
            yield s

    return replace(kernel, body=tuple(visit(kernel.body, frozenset())))


def isolate_passes(kernel: Kernel) -> Kernel:
    """Make the later passes over a persistent row really recompute what the schedule says that they recompute.

    ptxas sees that they repeat the arithmetic of an earlier pass, and keeps its results instead, even if it must spill
    them. It cannot if the earlier pass might not have run, so each pass that reduces gets a branch,
    which is always taken.
    """
    zero = new_axis("zero", 2)

    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and s.parallel is SERIAL:
                yield replace(s, body=tuple(visit(s.body)))
            elif isinstance(s, For | If) and _reduces_a_row(s):
                yield If(less(zero, 1), (s,))
            else:
                yield s

    return replace(kernel, body=(Let(zero, Intrinsic("unknown_zero")), *visit(kernel.body)))


def _reduces_a_row(s: Statement) -> bool:
    return any(isinstance(x, Accumulate) and x.over for x in statements([s]))
