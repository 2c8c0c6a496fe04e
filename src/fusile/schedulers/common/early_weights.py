"""Streams the weights of a skinny matmul: they enter L2 early, and leave it first.

A decoding step reads gigabytes of weights once each. Loading them as *evict-first* keeps them from pushing out of L2
the small things that every layer needs, such as the kernels' code and the norms' scales.

A matrix-vector product also starts its weights on their way into L2 before it waits for the kernels before it. DRAM
would otherwise be idle during most of the attention, which is bound by latency. A prefetch changes nothing that a
program can see, so it is right even if an earlier kernel is still writing those weights, as an optimizer's step does.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from fusile.ir.device import H100, VECTOR_BYTES
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import const, less, minimum
from fusile.ir.ops import Tensor
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Address, Buffer, If, Intrinsic, Multiply, WaitForInputs, statements
from fusile.schedule.stage import BLOCK_X, CLUSTER
from fusile.schedulers.analysis import Analysis, has_matmul

MOST_BYTES = 16 << 20  # The blocks that an H100 holds at once prefetch this much, whichever GPU runs them.
LEAST_BYTES = 1 << 18


def with_weights_streamed(kernel: Kernel, analysis: Analysis, blocks_per_sm: int) -> Kernel:
    """Mark a skinny matmul's 16-bit weights as read once, and prefetch them if there is one token."""
    fusion = analysis.fusion
    if fusion.sizes or not has_matmul(fusion):
        return kernel
    ranges = {t.name: found for t in fusion.input_tensors if (found := _dense_range(t, analysis))}
    largest = max(map(len, ranges.values()), default=0)  # Any smaller input has the tokens.
    streamed = {b: replace(b, is_streamed=True) for b in kernel.inputs if len(ranges.get(b.name, ())) == largest > 0}
    # A norm's backward pass sums exact products too, but stores as much as it loads, and is slower with these hints.
    stored = max(analysis.count(analysis.axes, t.op.domain) for t in analysis.transfers if not t.is_load)
    if not streamed or stored >= largest:
        return kernel
    body = tuple(s.substitute({}, streamed) for s in kernel.body)
    kernel = replace(kernel, inputs=tuple(streamed.get(b, b) for b in kernel.inputs), body=body)
    if any(isinstance(s, Multiply) for s in statements(kernel.body)):
        return kernel  # With several tokens and tensor cores, a prefetch has not been found to pay.
    return _with_prefetches(kernel, {b: ranges[b.name] for b in streamed.values()}, blocks_per_sm)


def _with_prefetches(kernel: Kernel, weights: Mapping[Buffer, range], blocks_per_sm: int) -> Kernel:
    """Neighbouring blocks take neighbouring rows, so each block prefetches the start of its own share of the bytes."""
    blocks = math.prod(n.hi for n in kernel.grid)
    if blocks != kernel.grid[0].hi:
        return kernel
    resident = min(blocks, H100.sms * blocks_per_sm)
    total = sum(len(found) * buffer.dtype.itemsize for buffer, found in weights.items())
    fraction = min(MOST_BYTES * blocks / resident / total, 1)
    block = kernel.places[BLOCK_X] * kernel.cluster + kernel.places[CLUSTER]

    prefetches = []
    for buffer, found in weights.items():
        per_vector = VECTOR_BYTES // buffer.dtype.itemsize
        vectors = len(found) // per_vector
        share = math.ceil(vectors / blocks)
        count = minimum(const(math.ceil(share * fraction)), vectors - block * share)
        start = found.start + block * (share * per_vector)
        prefetch = Intrinsic("prefetch_to_l2", (Address(Access(buffer, start)), count * VECTOR_BYTES))
        prefetches.append(If(less(0, count), (prefetch,)))
    early = If(less(kernel.thread_block.thread, 1) & less(block, resident), tuple(prefetches))
    return replace(kernel, body=(early, WaitForInputs(), *kernel.body))


def _dense_range(memory: Tensor, analysis: Analysis) -> range | None:
    """Return the elements of a large 16-bit input that the kernel loads, if those lie together and are aligned.

    Several loads may share the range, as those for the two halves of each head do under RoPE.
    """
    loads = [t for t in analysis.transfers if t.memory is memory]
    if memory.dtype not in HALVES or not loads or not all(t.is_plain_load and not t.is_masked for t in loads):
        return None
    found = range(min(t.offset.lo for t in loads), max(t.offset.hi for t in loads) + 1)
    size, start = (n * memory.dtype.itemsize for n in (len(found), found.start))
    is_aligned = math.gcd(analysis.alignments.get(memory, VECTOR_BYTES), start) >= VECTOR_BYTES
    return found if is_aligned and LEAST_BYTES <= size == sum(map(analysis.bytes, loads)) else None
