"""Which spaces and segments a pairwise kernel takes, and its plans."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from fusile.ir.device import Device
from fusile.ir.expr import ONE, Var, ceil_div
from fusile.ir.ops import Scan, Shape, Write
from fusile.schedulers.analysis import Analysis, block_axes, reductions
from fusile.schedulers.common import cost_model, persistence
from fusile.schedulers.common.recompute import instructions, passes, varies
from fusile.schedulers.common.steps import power_of_two
from fusile.schedulers.pairwise.plan import Axes, PairwisePlan
from fusile.schedulers.scheduler import Scheduler
from fusile.space.outline import Outline

THREADS = 128
TILES = (8, 4), (4, 4)  # These are the results of a thread, with the best choice first.
MOST_ACROSS = 16  # At most this many threads lie along N.
LONGEST_STEP = 16
MOST_ACCUMULATORS = 64  # A thread's results take at most this many registers.
LEAST_SIDE = 8  # If M or N is shorter than this, too little is reused, and a row or column kernel is as fast.
LEAST_TERMS = 4  # With fewer terms, storing the results takes longer than computing them.
RESULTS_PER_SM = 4096  # An SM needs about this many results to keep its threads busy.
ROWS_PER_SM = 64  # Where blocks loop over N, it needs about this many rows of them.

_Axis = TypeVar("_Axis")


class PairwiseScheduler(Scheduler[PairwisePlan]):
    """Claims only the spaces whose results are reduced again. The row or the column scheduler judges the others."""

    plan_type = PairwisePlan

    def claims(self, outline: Outline) -> bool:
        if not persistence.reduces_twice(outline) or outline.normalized:
            return False
        whole = [member for member in outline.space.members if member.axes == outline.axes]
        return all(member.reduced and not member.body.lookups for member in whole) and bool(_m_of(outline))

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        k, n = outline.kinds
        if min(outline.count(_m_of(outline)), outline.count(n)) < LEAST_SIDE:
            return "too few results share each operand to reduce them twice in one kernel"
        if outline.count(outline.axes - k - n) < ROWS_PER_SM * device.sms:
            return persistence.TOO_FEW_BLOCKS
        return None

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[PairwisePlan]:
        axes = _axes(analysis, device)
        return list(_plans(analysis, axes, device, pressure)) if axes else []

    def timer(self, analysis: Analysis, device: Device) -> Callable[[PairwisePlan], float]:
        def microseconds(plan: PairwisePlan) -> float:
            """Count the instructions of whole tiles, of which a part may lie outside the space."""
            m, n, k = plan.axes
            sides = plan.threads[0] * plan.tile[0], plan.threads[1] * plan.tile[1], plan.step
            elements = analysis.count([axis for axis in analysis.axes if axis not in m + n + k])
            for axes, side in zip(plan.axes, sides, strict=True):
                elements *= ceil_div(analysis.count(axes), side) * side
            work = elements * instructions(analysis.fusion, k)
            return cost_model.LAUNCH + work / (device.sms * cost_model.SM_INSTRUCTIONS)

        return microseconds


def _reusing(kept: Iterable[_Axis], n: Collection[_Axis], operands: Iterable[frozenset[_Axis]]) -> tuple[_Axis, ...]:
    """Return M, given N: the kept axes that no operand has beside an axis of N. An operand is given by its axes."""
    along_n = [axes for axes in operands if not axes.isdisjoint(n)]
    return tuple(axis for axis in kept if axis not in n and not any(axis in axes for axes in along_n))


def _m_of(outline: Outline) -> frozenset[Var]:
    k, n = outline.kinds
    operands = [offset.vars for _, offset in outline.loads if offset.vars & k]
    return frozenset(_reusing(outline.axes - k, n, operands))


def _real(shape: Shape) -> frozenset[int]:
    return frozenset(axis for axis, n in enumerate(shape) if n is not ONE)


def _axes(analysis: Analysis, device: Device) -> tuple[Axes, Axes, Axes] | None:
    """Return M, N and K, if the segment is for this family."""
    fusion = analysis.fusion
    first = {op.axes for op in reductions(fusion) if op.domain == analysis.shape}
    if len(first) != 1 or block_axes(fusion) or any(isinstance(op, Scan | Write) for op in fusion.ops):
        return None
    (k,) = first
    kept = sorted(_real(analysis.shape) - set(k))
    along_k = [t for t in analysis.transfers if varies(t.op.domain, k)]
    operands = [_real(t.op.domain) for t in along_k]
    for n in (op.axes for op in reductions(fusion) if not varies(op.domain, k)):
        # No other family could run this, so it is taken whatever its sizes, and even if a mask spoils the reuse.
        m = _reusing(kept, n, operands) or _reusing(kept, n, [])
        return (m, n, k) if m else None

    if analysis.has_fixed_order or passes(fusion, k) > 1 or not all(t.is_plain_load for t in along_k):
        return None
    if analysis.count(k) < LEAST_TERMS or analysis.count(kept) < RESULTS_PER_SM * device.sms:
        return None
    for operand in operands:
        n = tuple(axis for axis in kept if axis not in operand)
        m = _reusing(kept, n, operands)
        if min(analysis.count(m), analysis.count(n)) >= LEAST_SIDE:
            is_stored_along_m = any(t.is_along(m[-1]) for t in analysis.transfers if not t.is_load)
            return (n, m, k) if is_stored_along_m else (m, n, k)
    return None


def _plans(analysis: Analysis, axes: tuple[Axes, Axes, Axes], device: Device, pressure: int) -> Iterator[PairwisePlan]:
    m, n, k = axes
    results = (t for op in reductions(analysis.fusion) if op.axes == k for t in op.outputs)
    words = sum(ceil_div(t.dtype.itemsize, 4) for t in results)
    threads = min(THREADS, device.threads_per_sm)
    for rows, columns in TILES:
        accumulators = rows * columns * words
        is_too_large = accumulators + pressure > MOST_ACCUMULATORS or analysis.count(m) < rows * threads // MOST_ACROSS
        if is_too_large and (rows, columns) != TILES[-1]:
            continue
        across = min(max(power_of_two(ceil_div(analysis.count(n), columns)), 2), MOST_ACROSS)
        down = threads // across
        # Each thread must have an element of each tile to copy.
        shortest_step = ceil_div(threads, min(down * rows, across * columns))
        step = max(min(power_of_two(analysis.count(k)), LONGEST_STEP), shortest_step)
        registers = cost_model.registers(2 * accumulators + pressure, loops=True)
        blocks_per_sm = max(cost_model.occupancy(device, threads, registers), 1)
        yield PairwisePlan(axes, (down, across), (rows, columns), step, blocks_per_sm)
