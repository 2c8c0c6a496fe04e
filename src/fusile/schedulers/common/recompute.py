"""Chooses what a kernel keeps across its reductions. Everything else is computed again in each phase."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from fusile.ir.expr import ONE
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot
from fusile.ir.ops import Elementwise, Op, Reduce, Shape, Tensor
from fusile.schedulers.analysis import full_size_transfers, kinds, widest_op

AFFORDABLE = 6  # instructions for each byte moved, that do not slow a kernel down
COSTLY = 5  # instructions
WORTH_HOLDING = 0.8  # more is held only if that leaves less than this share of the instructions


@lru_cache(64)
def phases(fusion: Fusion, axes: tuple[int, ...]) -> dict[Op, int]:
    """How many reductions over `axes` come before each op.

    Those reductions and the outputs run as early as they can, and the rest when it is first needed.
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
    """Over data that is not held: more than one where a result is broadcast back along `axes`."""
    return 1 + max(phase for op, phase in phases(fusion, axes).items() if varies(op.domain, axes))


def may_leave_partials(fusion: Fusion) -> bool:
    """Whether some plan of the segment could need a finishing kernel."""
    found = kinds(fusion)
    has_matmul = any(isinstance(op, Dot) for op in fusion.ops)
    return has_matmul or len(found) > 1 or any(passes(fusion, axes) == 1 for axes in found)


def _ends_rows(op: Op, axes: tuple[int, ...]) -> bool:
    """A reduction over a block of the row is like any other op."""
    return isinstance(op, Reduce) and bool(op.axes) and not set(op.axes) < set(axes)


def _spans_row(op: Op, axes: tuple[int, ...]) -> bool:
    return not _ends_rows(op, axes) and varies(op.domain, axes)


@lru_cache(64)
def cheapest_to_hold(fusion: Fusion, axes: tuple[int, ...]) -> frozenset[Tensor]:
    """The fewest bytes from which the later phases can be computed without loading a row again.

    What does not span the whole space, such as a weight, is in the cache and is simply loaded again.
    A kernel that is short of instructions holds more, if that spares it costly functions.
    """
    least = _fewest_bytes(fusion, axes, math.inf)
    affordable = AFFORDABLE * sum(t.itemsize for t in full_size_transfers(fusion))
    if (needed := instructions(recompute(fusion, axes, least), axes)) <= affordable:
        return least
    more = _fewest_bytes(fusion, axes, COSTLY)
    return more if instructions(recompute(fusion, axes, more), axes) < WORTH_HOLDING * needed else least


def instructions(fusion: Fusion, axes: tuple[int, ...]) -> float:
    """Roughly, for each element of the space."""
    fastest = [k for k, n in enumerate(widest_op(fusion).domain) if n is not ONE][-1:]
    return sum(cost(op) for op in fusion.ops if all(varies(op.domain, along) for along in (axes, fastest)))


def cost(op: Op) -> float:
    if isinstance(op, Elementwise):
        return 0.5 if op.function.packed and op.out.dtype.itemsize == 2 else max(op.function.cost, 1)
    return op.combiner.cost if isinstance(op, Reduce) else 0


def varies(shape: Shape, axes: Sequence[int]) -> bool:
    """Along any of `axes`."""
    return any(n is not ONE for axis, n in enumerate(shape) if axis in axes)


def _fewest_bytes(fusion: Fusion, axes: tuple[int, ...], too_costly: float) -> frozenset[Tensor]:
    phase, whole = phases(fusion, axes), widest_op(fusion).domain

    def size(held: frozenset[Tensor]) -> int:
        return sum(t.dtype.itemsize for t in held)

    loads: dict[Tensor, frozenset[Tensor]] = {}
    cheapest: dict[Tensor, frozenset[Tensor]] = {}
    needed = []
    for op in fusion.ops:
        if not _spans_row(op, axes):
            continue
        itself = frozenset(op.outputs)
        final = cost(op) >= too_costly or any(t not in fusion.producers for t in op.inputs)
        if isinstance(op, Reduce) or (op.domain == whole and final):
            best = roots = itself
        else:
            best, roots = (frozenset().union(*(of.get(t, ()) for t in op.inputs)) for of in (cheapest, loads))
            best = min(itself, best, roots, key=size)
        for t in op.outputs:
            cheapest[t], loads[t] = best, roots
            if any(phase[consumer] > phase[op] for consumer in fusion.consumers[t]):
                needed.append(t)
    return min((frozenset().union(*(of[t] for t in needed)) for of in (cheapest, loads)), key=size)


def recompute(fusion: Fusion, axes: tuple[int, ...], held: frozenset[Tensor]) -> Fusion:
    """Give each phase its own copy of every value that spans the row, apart from those `held`."""
    phase = phases(fusion, axes)
    wanted: dict[Op, set[int]] = {op: set() for op in fusion.ops}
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
