"""The scheduler for elementwise kernels, which have no reduction and need no transpose."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusile.ir.device import MAX_BLOCK_THREADS, VECTOR_BYTES, WARP, Device
from fusile.ir.expr import conjuncts, divides, less, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import IndexMap, Op, coordinates
from fusile.schedule.stage import BLOCK_X, THREAD_X
from fusile.schedulers.analysis import (
    LARGE_PART,
    Analysis,
    Transfer,
    Vectors,
    full_size_transfers,
    reductions,
    transfers,
    widest_op,
)
from fusile.schedulers.common import cache_reuse, cost_model
from fusile.schedulers.common.recompute import cost, varies
from fusile.schedulers.common.steps import (
    cut_runs,
    cut_vectors,
    hoisted,
    move_in_vectors,
    power_of_two,
    start,
)
from fusile.schedulers.scheduler import NO_COMMON_GRID, Scheduled, SchedulePlan, Scheduler
from fusile.space.outline import Outline

THREADS = 128
BYTES_IN_FLIGHT = 32  # Each thread loads this much at once. With a full SM, that is twice what DRAM's latency needs.
WORTH_SHARING = 4  # A thread's vectors share work only if that saves this many instructions for each element.
MAX_UNROLL = 4
MOST_WORDS = 96  # A thread's data takes at most this many registers, so that an SM still holds 512 threads.
FEW_WORDS = 32  # A thread that loads no more than this waits about once for memory.

Apart = tuple[int, int]  # This is an axis and a distance. A thread's vectors lie that far apart, along that axis alone.


@dataclass(frozen=True)
class ElementwisePlan(SchedulePlan):
    """Each thread computes `unroll` vectors of `vector_width` elements, and there is no loop."""

    vector_width: int
    threads: int
    unroll: int
    shifted: bool = False  # Each row starts its vectors from an aligned address.
    apart: Apart | None = None  # This places a thread's vectors so that they share loads or arithmetic.
    blocks_per_sm: int = 1  # This goes into the launch bounds. Without it, ptxas delays loads to save registers.

    def in_blocks_of(self, threads: int, cluster: int) -> "ElementwisePlan":
        """The launch bounds hold for all kernels of a launch, so this one leaves room for half a full SM."""
        return replace(self, threads=threads, blocks_per_sm=MAX_BLOCK_THREADS // threads)

    def schedule(self, fusion: Fusion) -> Scheduled:
        """Flatten the space, and give each thread a few vectors of it."""
        early = [t.op.out for t in full_size_transfers(fusion) if t.is_plain_load] if self.apart else []
        crossed = _crossed_loads(fusion, self.apart[0]) if self.apart and self.apart[1] == 1 else []
        s, reference = start(fusion, early)
        loops = list(reference.root)
        if not loops:
            return Scheduled(s)
        if self.apart:
            axis, distance = self.apart
            rest, loops[axis] = reference.split(loops[axis], distance)
            rest, unroll = reference.split(rest, self.unroll)
            # It becomes the slowest loop, as in a reduction over this axis, unless a load is contiguous there.
            loops.insert(axis if crossed else 0, rest)
        if not self.shifted and _unpacks(fusion, self.vector_width):
            vectors, run = cut_runs(reference, loops, self.vector_width)
        else:
            vectors, *run = cut_vectors(s, reference, loops, self.vector_width, self.shifted)
        blocks, threads = reference.split(vectors, self.threads)
        if not self.apart:
            blocks, unroll = reference.split(blocks, self.unroll)
        # Blocks walk from the end to the start, because the previous kernel left the end in the L2 cache.
        blocks = reference.flip(blocks)
        reference.reorder(blocks, threads, unroll, *run)
        reference.bind({blocks: BLOCK_X, threads: THREAD_X})

        twins = s.propagate(reference)
        move_in_vectors(s, twins, run, unroll, [t.op.out for t in crossed])
        s.inline_most(hoisted(twins, unroll))
        return Scheduled(s, blocks_per_sm=self.blocks_per_sm)


class ElementwiseScheduler(Scheduler[ElementwisePlan]):
    """Takes any space with no reduction or scan, if every anchor spans all axes. It may include scatters."""

    plan_type = ElementwisePlan

    def claims(self, outline: Outline) -> bool:
        return not outline.kinds

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        return None if outline.fits_one_grid else NO_COMMON_GRID

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[ElementwisePlan]:
        return [] if reductions(analysis.fusion) else plan_elementwise(analysis, device, spilled=pressure > 0)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[ElementwisePlan], float]:
        best = None if analysis.crossing else plan_elementwise(analysis, device, spilled=False)[0]
        return lambda plan: cost_model.streaming_time(analysis, device, plan.vector_width, plan == best)


def _unpacks(fusion: Fusion, vector_width: int) -> bool:
    """Return whether each loaded element yields several elements of a vector, as a byte of two FP4 codes does."""
    *outer, last = widest_op(fusion).domain
    if not outer or not last.value or last.value >= vector_width or vector_width % last.value:
        return False
    return any(t.is_load and t.is_along(len(outer) - 1) and not t.spans([len(outer)]) for t in transfers(fusion))


def plan_elementwise(analysis: Analysis, device: Device, spilled: bool) -> list[ElementwisePlan]:
    """Return the plans, best first by rules of thumb. Those after the first few are there for autotuning."""
    vectors = _vectors(analysis, device)
    vector_bytes = max(analysis.full_size_bytes(loads=True), 2) * vectors.width
    unroll = min(max(BYTES_IN_FLIGHT // vector_bytes, 1), MAX_UNROLL)
    loads = [t for t in analysis.transfers if t.is_load and t.spans(analysis.axes[-1:])]
    if vectors.shifted:
        unroll = MAX_UNROLL  # With less, finding the rows' edges measures 10% slower.
    elif any(t not in analysis.full_size or t.is_masked for t in loads):
        unroll = max(unroll, 2)  # This shares the loads of small operands, or makes up for masked ones.
    capacity = device.sms * device.threads_per_sm
    if vectors.count < unroll * capacity or spilled:
        unroll = 1
    flat = ElementwisePlan(vectors.width, min(THREADS, device.threads_per_sm), unroll, vectors.shifted)
    # Twice the threads measure 2% faster than two vectors for each.
    first = replace(flat, threads=2 * THREADS, unroll=1) if unroll == 2 else flat
    plans = [first, flat] if vectors.shifted else [_narrowed(analysis, first, vectors.count, device), first, flat]
    if vectors.count >= capacity and not vectors.shifted and not spilled:
        if slab := cache_reuse.slab(analysis, device, flat.vector_width):
            plans.insert(0, replace(flat, threads=2 * THREADS, unroll=1, apart=slab))
        plans = [*_sharing(analysis, flat, device), *plans]
    widths = {vectors.width} if vectors.share == 1 else {vectors.width, max(vectors.width // 4, 1)}
    for threads in (128, 256):
        for width in widths:
            plans += [replace(flat, vector_width=width, threads=threads, unroll=n) for n in (1, 2, 4, 8)]
    return list(dict.fromkeys(plans))


def _vectors(analysis: Analysis, device: Device) -> Vectors:
    """Return the widest vectors that a thread stores with one instruction each.

    A bool mask allows vectors of 16, but a bf16 result of 16 takes two stores, and each fills half of every sector
    that it touches. The L1 cache does not merge those, so the L2 cache gets twice the requests. The vectors stay
    wide only where their elements share loads, as those of a pooling do.
    """
    vectors = analysis.best_vectors(analysis.axes, wide_atomics=device.has_vector_atomics)
    widest_store = max((t.itemsize for t in analysis.full_size if not t.is_load), default=1)
    widest = VECTOR_BYTES // widest_store
    loads = [t.memory for t in analysis.full_size if t.is_load]
    if vectors.width <= widest or len(set(loads)) < len(loads) or _unpacks(analysis.fusion, vectors.width):
        return vectors
    return replace(vectors, width=widest, count=vectors.count * vectors.width // widest)


def _narrowed(analysis: Analysis, plan: ElementwisePlan, threads: int, device: Device) -> ElementwisePlan:
    """Where SMs would be idle while each thread makes dozens of loads, give the work to more threads.

    The kernel that merges the 16 splits of a decoding step's attention is the example.
    """
    words = sum(t.itemsize for t in analysis.full_size if t.is_load) // 4
    width = plan.vector_width
    while width > 1 and words * width > FEW_WORDS and threads * plan.vector_width // width < device.sms * THREADS:
        width //= 2
    return replace(plan, vector_width=width)


def _sharing(analysis: Analysis, flat: ElementwisePlan, device: Device) -> Iterator[ElementwisePlan]:
    """Yield the plans in which a thread's vectors have work in common, if their data fits in registers."""
    ways = _across_pieces, _along_a_crossed_load, _down_an_axis
    placements = [placement for way in ways for placement in way(analysis, flat.vector_width)]
    for unroll, (axis, distance) in placements:
        loads = (t for t in analysis.transfers if t.is_load)
        words = flat.vector_width * sum(t.itemsize * unroll if t.spans([axis]) else 4 for t in loads) // 4
        if words <= MOST_WORDS:
            blocks_per_sm = cost_model.occupancy(device, flat.threads, cost_model.registers(words, loops=False))
            yield replace(flat, unroll=unroll, apart=(axis, distance), blocks_per_sm=max(blocks_per_sm, 1))


def _across_pieces(analysis: Analysis, vector_width: int) -> Iterator[tuple[int, Apart]]:
    """Where equal pieces of a concatenation read the same tensor, let a thread compute one vector of each.

    RoPE is the example: both halves of a head read both halves of the input, and so can share their loads.
    """
    masked = [t for t in analysis.full_size if t.is_masked]
    if len({t.memory for t in masked}) == len(masked):
        return
    tests = {c for t in masked if isinstance(t.op, IndexMap) for c in conjuncts(t.op.mask)}
    for axis, i in enumerate(coordinates(analysis.shape)):
        for pieces in range(2, MAX_UNROLL + 1):
            length, rest = divmod(analysis.shape[axis].value or 1, pieces)
            seams = {test for k in range(1, pieces) for test in (less(i, k * length), less(k * length - 1, i))}
            run = product(analysis.shape[axis + 1 :]) * length
            if not rest and tests <= seams and run.lo >= WARP * vector_width and divides(vector_width, run):
                yield pieces, (axis, length)


def _crossed_loads(fusion: Fusion, axis: int) -> list[Transfer]:
    """Return the loads that are contiguous along `axis`, although they also vary along a faster axis of the space."""
    loads = (t for t in transfers(fusion) if t.is_plain_load and t.is_along(axis))
    return [t for t in loads if varies(t.op.domain, range(axis + 1, len(t.op.domain)))]


def _along_a_crossed_load(analysis: Analysis, vector_width: int) -> Iterator[tuple[int, Apart]]:
    """Where a large load is transposed but gets no tile, let a thread take several vectors along its contiguous axis.

    A channels-last tensor that is repeated along a new last axis is the example. A thread then loads a few channels of
    each of its pixels in one access, and transposes them in its registers.
    """
    large = sum(map(analysis.bytes, analysis.transfers)) / LARGE_PART
    for axis in analysis.axes[:-1]:
        run = product(analysis.shape[axis + 1 :])  # A warp's stores must still be contiguous.
        if run.lo < WARP * vector_width or not divides(vector_width, run):
            continue
        crossed = _crossed_loads(analysis.fusion, axis)
        if divides(MAX_UNROLL, analysis.shape[axis]) and any(analysis.bytes(t) >= large for t in crossed):
            yield MAX_UNROLL, (axis, 1)


def _down_an_axis(analysis: Analysis, vector_width: int) -> Iterator[tuple[int, Apart]]:
    """Where much work is the same all along an axis, let a thread take several vectors along it and do that work once.

    A batch norm is the example: a channel's scale and shift are the same for every pixel.
    """
    moved = {t.op: t for t in analysis.transfers}
    each = {op: _instructions(op, moved.get(op), analysis, vector_width) for op in analysis.fusion.ops}
    work = {
        axis: sum(count for op, count in each.items() if not varies(op.domain, [axis]))
        for axis in reversed(analysis.axes[:-1])
        if divides(vector_width, product(analysis.shape[axis + 1 :]))
    }
    for axis in sorted(work, key=work.__getitem__, reverse=True):
        # At this distance, the threads of a warp still move one contiguous run.
        distance = power_of_two(WARP * vector_width // analysis.count(analysis.axes[axis + 1 :]))
        for unroll in (MAX_UNROLL, 2):
            idle = -analysis.count([axis]) % (distance * unroll)
            if work[axis] >= WORTH_SHARING * vector_width and idle <= analysis.count([axis]) / 4:
                yield unroll, (axis, distance)


def _instructions(op: Op, transfer: Transfer | None, analysis: Analysis, vector_width: int) -> float:
    """Estimate the instructions that `op` takes for one vector."""
    real = [axis for axis in analysis.axes if varies(op.domain, [axis])]
    values = 1 if not real or divides(vector_width, product(analysis.shape[real[-1] + 1 :])) else vector_width
    if transfer:
        return cost_model.ACCESS_INSTRUCTIONS * max(values // analysis.width(transfer, analysis.axes), 1)
    return cost(op) * values
