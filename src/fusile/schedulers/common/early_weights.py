"""Starts a matrix-vector product's weights on their way into L2, before its kernel waits for the ones before it.

In a decoding step, DRAM would be idle during each norm and most of the attention, which are bound by latency. The next
matmul's blocks are resident by then. A prefetch changes nothing that a program can see, so it is right even if an
earlier kernel is still writing those weights, as an optimizer's step does.
"""

import math
from dataclasses import replace

from fusile.ir.device import H100, VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import const, less, minimum
from fusile.ir.mma import matmul_operands
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Address, If, Intrinsic, Multiply, WaitForInputs, statements
from fusile.schedule.stage import BLOCK_X, CLUSTER
from fusile.schedulers.analysis import Analysis, Transfer, reductions

MOST_BYTES = 16 << 20  # The blocks that are resident together prefetch this much.
LEAST_BYTES = 1 << 18


def with_weights_prefetched(kernel: Kernel, analysis: Analysis, blocks_per_sm: int) -> Kernel:
    """Neighbouring blocks take neighbouring rows, so each block prefetches the start of its own share of the bytes."""
    fusion = analysis.fusion
    if fusion.sizes or not any(matmul_operands(op, fusion.producers, converted=True) for op in reductions(fusion)):
        return kernel
    if any(isinstance(s, Multiply) for s in statements(kernel.body)):
        return kernel  # With several tokens and tensor cores, it has not been found to pay.
    weights = [t for t in analysis.transfers if _is_large_and_dense(t, analysis)]
    blocks = math.prod(n.hi for n in kernel.grid)
    if not weights or blocks != kernel.grid[0].hi:
        return kernel
    resident = min(blocks, H100.sms * blocks_per_sm)
    fraction = min(MOST_BYTES * blocks / resident / sum(map(analysis.bytes, weights)), 1)
    block = kernel.places[BLOCK_X] * kernel.cluster + kernel.places[CLUSTER]
    buffers = {buffer.name: buffer for buffer in kernel.inputs}

    prefetches = []
    for t in weights:
        vectors = analysis.bytes(t) // VECTOR_BYTES
        share = math.ceil(vectors / blocks)
        count = minimum(const(math.ceil(share * fraction)), vectors - block * share)
        start = t.offset.lo + block * (share * VECTOR_BYTES // t.itemsize)
        prefetch = Intrinsic("prefetch_to_l2", (Address(Access(buffers[t.memory.name], start)), count * VECTOR_BYTES))
        prefetches.append(If(less(0, count), (prefetch,)))
    early = If(less(kernel.thread_block.thread, 1) & less(block, resident), tuple(prefetches))
    return replace(kernel, body=(early, WaitForInputs(), *kernel.body))


def _is_large_and_dense(t: Transfer, analysis: Analysis) -> bool:
    if t.memory.dtype not in HALVES or not t.is_plain_load or t.is_masked or analysis.bytes(t) < LEAST_BYTES:
        return False
    is_aligned = math.gcd(analysis.alignments.get(t.memory, VECTOR_BYTES), t.offset.lo * t.itemsize) >= VECTOR_BYTES
    return is_aligned and (t.offset.hi - t.offset.lo + 1) * t.itemsize == analysis.bytes(t)
