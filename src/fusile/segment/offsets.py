"""Lets segments that differ only in constant offsets share one kernel, which takes those offsets as arguments.

Step t of an unrolled RNN loads `in0[i0 + t * 1024]`, and each dropout layer loads its own element of the seeds.
Compiled as they are, T steps would take T kernels. Here they all become `in0[i0 + start0 * 16]`. The factor is the
offsets' common divisor, from which the lowering can still prove that vector accesses are aligned.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import LARGEST_SIZE, Expr, Negative, Var, conjuncts, const, less, product, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import IndexMap, Iota, Op, Write
from fusile.ir.segments import Segment, offset_argument

LEAST_VARIANTS = 3  # Fewer kernels than this are compiled each for its own constants.
MOST_ARGUMENTS = 32


def offsets_as_arguments(segments: Sequence[Segment]) -> list[Segment]:
    """Return the segments in their order, with arguments for offsets wherever that lets several share a kernel."""
    shared: dict[Segment, Segment] = {}
    # The first grouping is cheap, and spares most segments the second.
    for similar in _groups(segments, _outline):
        for alike in _groups(similar, _without_offsets):
            shared.update(_parameterized(alike))
    return [shared.get(segment, segment) for segment in segments]


def _groups(segments: Sequence[Segment], key: Callable[[Segment], object]) -> list[list[Segment]]:
    """Group the segments by `key`, and keep the groups that would compile too many distinct kernels."""
    groups: dict[object, list[Segment]] = {}
    for segment in segments:
        if segment.count == 1:
            groups.setdefault(key(segment), []).append(segment)
    return [group for group in groups.values() if len({s.structure for s in group}) >= LEAST_VARIANTS]


def _outline(segment: Segment) -> object:
    """Return a cheap key that is equal for segments that might differ only in offsets."""
    return tuple((type(op), op.domain, op.out.dtype) for op in segment.fusion.ops)


def _without_offsets(segment: Segment) -> object:
    """Return a key that is equal exactly for the segments that differ only in offsets."""
    unknowns = (symbol(f"offset{k}", -LARGEST_SIZE) for k in itertools.count())
    return replace(segment, fusion=_with_offsets(segment.fusion, lambda _: next(unknowns))).structure


def _offsets(fusion: Fusion) -> list[int]:
    found: list[int] = []

    def note(offset: int) -> Expr:
        found.append(offset)
        return const(offset)

    _with_offsets(fusion, note)
    return found


def _parameterized(segments: list[Segment]) -> dict[Segment, Segment]:
    """Give all the segments one fusion. An offset that is the same in all of them stays a constant."""
    arguments: dict[tuple[int, ...], Var] = {}  # The key is the argument's value in each segment.
    offsets: list[Expr] = []
    for values in zip(*(_offsets(segment.fusion) for segment in segments), strict=True):
        if len(set(values)) == 1:
            offsets.append(const(values[0]))
            continue
        least = min(values)
        step = math.gcd(VECTOR_BYTES, *(value - least for value in values))
        counts = tuple((value - least) // step for value in values)
        argument = arguments.setdefault(counts, offset_argument(len(arguments)))
        offsets.append(argument * step + least)
    if len(arguments) > MOST_ARGUMENTS:
        return {}

    remaining = iter(offsets)
    fusion = _with_offsets(segments[0].fusion, lambda _: next(remaining))
    fusion = replace(fusion, inputs=(*fusion.inputs, *arguments.values()))
    return {
        segment: replace(segment, fusion=fusion, sizes=(*segment.sizes, *(const(counts[k]) for counts in arguments)))
        for k, segment in enumerate(segments)
    }


def _with_offsets(fusion: Fusion, change: Callable[[int], Expr]) -> Fusion:
    """Apply `change` to the constant term of each address, each range of integers and each comparison, in order."""

    def number(e: Expr) -> Expr:
        offset = e.terms.get((), 0)
        return e - offset + change(offset)

    def condition(e: Expr) -> Expr:
        if list(e.terms.values()) != [1] or not all(isinstance(c, Negative) for c in conjuncts(e)):
            return e
        # The order of the comparisons must not depend on their constants, as their order in `e` does.
        sides = [c.operands[0] for c in conjuncts(e) if isinstance(c, Negative)]
        sides.sort(key=lambda side: (side - side.terms.get((), 0)).text)
        return product(less(number(side), 0) for side in sides)

    def visit(op: Op) -> Op:
        if isinstance(op, IndexMap) and op.source not in fusion.producers:
            return replace(op, index=(number(op.index[0]),), mask=condition(op.mask))
        if isinstance(op, Write):
            return replace(op, index=(number(op.index[0]),))
        if isinstance(op, Iota):
            return replace(op, value=condition(op.value) if op.out.dtype == torch.bool else number(op.value))
        return op

    return replace(fusion, ops=tuple(map(visit, fusion.ops)))
