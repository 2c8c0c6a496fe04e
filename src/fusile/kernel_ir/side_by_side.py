"""Joins independent kernels into one, in which each has a range of the blocks.

With 512 blocks for the first kernel and 128 for the second, the result is:

    if block < 512:
        bx = block          # and the first kernel's body
    if 512 <= block:
        bx = block - 512    # and the second kernel's body
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from fusile.ir.expr import ONE, TRUE, Expr, Var, ceil_div, const, index, less
from fusile.kernel_ir.kernel import Kernel, place
from fusile.kernel_ir.nodes import (
    Block,
    Buffer,
    If,
    Let,
    Multiply,
    Shuffle,
    Statement,
    Synchronization,
    WaitForInputs,
    statements,
)
from fusile.schedule.stage import BLOCK_X, CLUSTER, CONCURRENT, THREAD_X


def can_share_a_grid(kernel: Kernel, threads: int, cluster: int) -> bool:
    """Return whether the kernel has a constant grid of one dimension, and fits such blocks and such clusters.

    Smaller blocks will do if their threads never meet, since the spare threads can then stay idle. A kernel without
    clusters simply ignores them.
    """
    if kernel.sizes or kernel.tiles or kernel.grid[1:] != (ONE, ONE) or not kernel.grid[0].value:
        return False
    meets = any(
        isinstance(s, Synchronization | Shuffle | Multiply) for s in statements(_around_the_wait(kernel.body)[1])
    )
    return kernel.cluster in (1, cluster) and (kernel.threads == threads or (kernel.threads < threads and not meets))


def side_by_side(kernels: Sequence[Kernel], threads: int) -> Kernel:
    """Return one kernel that takes the inputs of all the kernels, in order, and then their outputs."""
    cluster = max(kernel.cluster for kernel in kernels)
    *starts, blocks = accumulate((ceil_div(kernel.grid[0].hi, cluster) * cluster for kernel in kernels), initial=0)
    counts = {BLOCK_X: blocks // cluster, CLUSTER: cluster, THREAD_X: threads}
    extents = {parallel: const(counts.get(parallel, 1)) for parallel in CONCURRENT}
    bx, rank, tx = (place(parallel, extents[parallel]) for parallel in counts)
    block, thread = index("block", blocks), index("thread", threads)  # Each kernel's own bx and tx will hide ours.

    inputs: list[Buffer] = []
    outputs: list[Buffer] = []
    early: list[Statement] = []
    late: list[Statement] = []
    for k, (kernel, start) in enumerate(zip(kernels, starts, strict=True)):
        renamed = {buffer: replace(buffer, name=f"{buffer}_of{k}") for buffer in (*kernel.inputs, *kernel.outputs)}
        inputs += (renamed[buffer] for buffer in kernel.inputs)
        outputs += (renamed[buffer] for buffer in kernel.outputs)
        own = [(kernel.places[BLOCK_X], (block - start) // kernel.cluster), *kernel.thread_block.become(thread).items()]
        is_ours = less(start - 1, block) & less(block, start + kernel.grid[0].hi) & less(thread, kernel.threads)
        for part, given in zip((early, late), _around_the_wait(kernel.body), strict=True):
            if given:
                part.append(If(is_ours, _with_names(own, tuple(s.substitute({}, renamed) for s in given))))
    body = _with_names([(block, bx * cluster + rank), (thread, tx)], (*early, WaitForInputs(), *late))
    return Kernel(tuple(inputs), tuple(outputs), (), extents, TRUE, body)


def _with_names(values: Sequence[tuple[Expr, Expr]], body: Block) -> Block:
    """Give those of the variables that the body uses their values."""
    used = frozenset().union(*(s.vars for s in body))
    return (*(Let(var, value) for var, value in values if isinstance(var, Var) and var in used), *body)


def _around_the_wait(body: Block) -> tuple[Block, Block]:
    """Return what a kernel does before it waits for its inputs, and what it does afterwards."""
    at = next((k for k, s in enumerate(body) if isinstance(s, WaitForInputs)), None)
    return ((), body) if at is None else (body[:at], body[at + 1 :])
