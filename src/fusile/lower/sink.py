"""Moves arithmetic on scalar tensors down to its first use. Their loads stay at the top of the kernel.

A warp issues its instructions in order, so a division by a scale at the top would hold back every other load until that
scale has come from memory.
"""

from collections import Counter
from dataclasses import replace

from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Apply, Assign, Block, Buffer, Declare, For, Statement, statements, written
from fusile.schedule.stage import CONCURRENT, Memory


def sink_scalars(kernel: Kernel) -> Kernel:
    body = kernel.body
    arithmetic = [s for s in body if isinstance(s, Assign) and _is_arithmetic(s)]
    if not arithmetic:
        return kernel
    writes = Counter(access.buffer for s in statements(body) for access in written(s))
    declarations = {s.buffer: s for s in body if isinstance(s, Declare)}
    for s in reversed(arithmetic):
        if all(b.memory is Memory.REGISTER and writes[b] == 1 for b in _buffers(s)):
            declare = declarations[s.target.buffer]
            body = _before_first_use(tuple(x for x in body if x not in (declare, s)), declare, s)
    return replace(kernel, body=body)


def _is_arithmetic(s: Assign) -> bool:
    """Return whether it only computes. An assertion does more, and must stay ahead of the access that it guards."""
    return isinstance(s.value, Apply) and not any(isinstance(n, Apply) and n.function.asserts for n in s.inside)


def _buffers(s: Statement) -> set[Buffer]:
    return {n.buffer for n in s.inside if isinstance(n, Access)}


def _before_first_use(block: Block, declare: Declare, assign: Assign) -> Block:
    """Insert the assignment before its first use. It may enter a loop over threads or blocks, which repeats nothing."""
    users = [k for k, s in enumerate(block) if declare.buffer in _buffers(s)]
    at = min(users, default=len(block))
    if len(users) == 1 and isinstance(user := block[at], For) and user.parallel in CONCURRENT:
        return (*block[:at], replace(user, body=_before_first_use(user.body, declare, assign)), *block[at + 1 :])
    return (*block[:at], declare, assign, *block[at:])
