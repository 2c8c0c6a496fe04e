"""Chooses the persistent buffers: the values that a kernel holds in registers across its reductions.

The reductions divide a kernel into *phases*, and every value that is not held is recomputed in each phase that needs
it. An RMS norm of a bf16 row needs `x.float()` both before and after its sum. Holding the bf16 load and converting it
twice takes half the registers of holding the floats.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from fusile.ir.expr import ONE
from fusile.ir.functions import COMPUTED_ONCE
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot
from fusile.ir.ops import Elementwise, Op, Reduce, Shape, Tensor
from fusile.schedulers.analysis import full_size_transfers, kinds, widest_op

AFFORDABLE = 6  # Up to this many instructions for each byte moved, a kernel stays bound by memory.
COSTLY = 5  # A function of this many instructions may be worth holding instead of recomputing.
WORTH_HOLDING = 0.8  # More is held only if that leaves less than this share of the instructions.


@lru_cache(64)
def phases(fusion: Fusion, axes: tuple[int, ...]) -> dict[Op, int]:
    """Give each op its phase, which is the number of reductions over `axes` that come before it.

    Those reductions and the outputs run as early as they can, and every other op runs when it is first needed.
    """
    ends = {op for op in fusion.ops if isinstance(op, Reduce) and op.axes == axes}
    phase: dict[Op, int] = {}
    for op in fusion.ops:
        producers = [fusion.producers[t] for t in op.inputs if t in fusion.producers]
        phase[op] = max((phase[p] + (p in ends) for p in producers), default=0)
    for op in reversed(fusion.ops):
        if not _ends_rows(op, axes):
            phase[op] = min((phase[c] for t in op.outputs for c in fusion.consumers[t]), default=phase[op])
    return phase


def passes(fusion: Fusion, axes: tuple[int, ...]) -> int:
    """Count the passes that a kernel which holds nothing makes over its data. Softmax takes two, and a sum one."""
    return 1 + max(phase for op, phase in phases(fusion, axes).items() if varies(op.domain, axes))


def may_leave_partials(fusion: Fusion) -> bool:
    """Return whether some plan of the segment could need a finishing kernel."""
    found = kinds(fusion)
    has_matmul = any(isinstance(op, Dot) for op in fusion.ops)
    return has_matmul or len(found) > 1 or any(passes(fusion, axes) == 1 for axes in found)


def _ends_rows(op: Op, axes: tuple[int, ...]) -> bool:
    """Return whether `op` is a reduction, other than one over a small block of the row."""
    return isinstance(op, Reduce) and bool(op.axes) and not set(op.axes) < set(axes)


def _spans_row(op: Op, axes: tuple[int, ...]) -> bool:
    return not _ends_rows(op, axes) and varies(op.domain, axes)


@lru_cache(64)
def cheapest_to_hold(fusion: Fusion, axes: tuple[int, ...]) -> frozenset[Tensor]:
    """Return the tensors with the fewest bytes from which the later phases can run without loading the row again.

    An operand that does not span the whole space, such as a weight, is in the cache and is simply loaded again. A
    kernel that is bound by instructions holds more, if that saves recomputing costly functions.
    """
    least = _fewest_bytes(fusion, axes, math.inf)
    affordable = AFFORDABLE * sum(t.itemsize for t in full_size_transfers(fusion))
    needed = instructions(recompute(fusion, axes, least), axes)
    if needed <= affordable:
        return least
    more = _fewest_bytes(fusion, axes, COSTLY)
    return more if instructions(recompute(fusion, axes, more), axes) < WORTH_HOLDING * needed else least


def instructions(fusion: Fusion, axes: tuple[int, ...]) -> float:
    """Estimate the instructions for each element of the space."""
    fastest = [k for k, n in enumerate(widest_op(fusion).domain) if n is not ONE][-1:]
    return sum(cost(op) for op in fusion.ops if all(varies(op.domain, along) for along in (axes, fastest)))


def cost(op: Op) -> float:
    """Estimate the instructions for each element of `op`. One packed instruction does two 16-bit elements."""
    if isinstance(op, Elementwise):
        return 0.5 if op.function.packed and op.out.dtype.itemsize == 2 else max(op.function.cost, 1)
    return op.combiner.cost if isinstance(op, Reduce) else 0


def varies(shape: Shape, axes: Sequence[int]) -> bool:
    """Return whether a tensor of this shape has more than one element along any of `axes`."""
    return any(n is not ONE for axis, n in enumerate(shape) if axis in axes)


def _fewest_bytes(fusion: Fusion, axes: tuple[int, ...], too_costly: float) -> frozenset[Tensor]:
    """Greedily choose the tensors to hold. Loads, and ops that cost `too_costly` or more, are never repeated.

    Each value can be had by holding the value itself, the cheapest set for each of its operands, or the loads that it
    comes from. The smallest of the three wins.
    """
    phase, whole = phases(fusion, axes), widest_op(fusion).domain

    def size(held: frozenset[Tensor]) -> int:
        return sum(t.dtype.itemsize for t in held)

    def union(sets: dict[Tensor, frozenset[Tensor]], tensors: Sequence[Tensor]) -> frozenset[Tensor]:
        return frozenset().union(*(sets.get(t, ()) for t in tensors))

    loads: dict[Tensor, frozenset[Tensor]] = {}
    cheapest: dict[Tensor, frozenset[Tensor]] = {}
    needed = []  # A later phase uses these values.
    for op in fusion.ops:
        if not _spans_row(op, axes):
            continue
        itself = frozenset(op.outputs)
        final = cost(op) >= too_costly or any(t not in fusion.producers for t in op.inputs)
        is_computed_once = isinstance(op, Elementwise) and op.function is COMPUTED_ONCE
        if isinstance(op, Reduce) or is_computed_once or (op.domain == whole and final):
            best = roots = itself
        else:
            roots = union(loads, op.inputs)
            best = min(itself, union(cheapest, op.inputs), roots, key=size)
        for t in op.outputs:
            cheapest[t], loads[t] = best, roots
            if any(phase[consumer] > phase[op] for consumer in fusion.consumers[t]):
                needed.append(t)
    return min(union(cheapest, needed), union(loads, needed), key=size)


def recompute(fusion: Fusion, axes: tuple[int, ...], held: frozenset[Tensor]) -> Fusion:
    """Give each phase its own copy of every value that spans the row, apart from those that are `held`."""
    phase = phases(fusion, axes)
    wanted: dict[Op, set[int]] = {op: set() for op in fusion.ops}  # These phases need a copy of each op.
    for op in reversed(fusion.ops):
        if not wanted[op] or not _spans_row(op, axes) or not held.isdisjoint(op.outputs):
            wanted[op] = {phase[op]}
        for t in op.inputs:
            if t in fusion.producers:
                wanted[fusion.producers[t]] |= wanted[op]

    ops = []
    copies: dict[int, dict[Tensor, Tensor]] = {}
    for op in fusion.ops:
        for number in sorted(wanted[op]):
            ours = copies.setdefault(number, {})
            if number > min(wanted[op]):
                ours.update({t: replace(t, name=f"{t.name}_{number}") for t in op.outputs})
            ops.append(op.rewire(ours))
    return replace(fusion, ops=tuple(ops))
