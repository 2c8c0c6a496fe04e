"""Specializes a segment for the divisibility of its sizes and the alignment of its pointers.

A dynamic size is a kernel argument, but wide loads need to know that it is divisible. For example, rows of n = 768 bf16
elements get the factor 8. The fusion is then rewritten with `8 * n` in place of `n`, the kernel's argument is 96, and
the kernel serves every multiple of 8.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import Expr, Quotient, Var, ceil_div, product, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.ir.segments import is_offset, runs
from fusile.schedulers.analysis import Analysis, transfers
from fusile.schedulers.halves import can_outgrow, halves_of
from fusile.schedulers.registry import rank_general_plans, rank_plans
from fusile.schedulers.scheduler import Plan

Sizes = tuple[int, ...]

LARGEST_DIVISOR = 1024  # A size that a segment divides by more than this gets no greater factor for that.

_T = TypeVar("_T")


@dataclass(frozen=True)
class Specialization:
    """A `Specialization` is a segment's analysis, together with the assumptions that its kernels may make.

    Such kernels serve all sizes that are multiples of `factors`. The kernels of a general specialization serve all
    sizes.
    """

    analysis: Analysis
    sizes: Sizes  # the kernel's arguments: each size divided by its factor
    factors: Sizes
    alignments: Sizes
    is_general: bool = False

    def plans(self, device: Device, pressure: int = 0) -> Sequence[Plan]:
        return (rank_general_plans if self.is_general else rank_plans)(self.analysis, device, pressure)


class Specializer:
    """Makes the specializations of one segment.

    A multi-tensor segment runs its fusion `count` times in one launch. It is planned as one run of the total size.
    """

    def __init__(self, fusion: Fusion, count: int, is_finish: bool, is_invariant: bool) -> None:
        self.fusion, self.count, self.is_finish, self.is_invariant = fusion, count, is_finish, is_invariant
        self._useful: dict[tuple[Sizes, Sizes], Sizes] = {}
        self._specialized: dict[Sizes, Fusion] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Specializer, (self.fusion, self.count, self.is_finish, self.is_invariant)

    @cached_property
    def halves(self) -> "tuple[Specializer, ...]":
        """Return the specializers of the segment's two halves if it can outgrow its kernels, and otherwise nothing."""
        if not can_outgrow(self.fusion):
            return ()
        halves = halves_of(self.fusion)
        return tuple(Specializer(half, 1, False, self.is_invariant) for half in (halves.first, halves.second))

    def extents_among(self, sizes: Sizes) -> list[int]:
        """Return the sizes but for the offsets of `segment/offsets.py`, which have no bearing on a kernel's speed."""
        return [n for n, size in zip(sizes, self.fusion.sizes * self.count, strict=True) if not is_offset(size)]

    def each_run(self, sizes: Sizes, tensors: Sequence[_T]) -> Iterator[tuple[Sequence[int], Sequence[_T]]]:
        """Yield the sizes and the tensors of each of the `count` runs."""
        return zip(runs(sizes, self.count), self.pointers(tensors), strict=True)

    def pointers(self, items: Sequence[_T]) -> list[Sequence[_T]]:
        """Regroup a list with one item for each tensor by run.

        With two runs, [in0, in1, out0, out1] becomes (in0, out0) and (in1, out1).
        """
        inputs = len(self.fusion.input_tensors) * self.count
        return [
            (*a, *b) for a, b in zip(runs(items[:inputs], self.count), runs(items[inputs:], self.count), strict=True)
        ]

    def at(self, sizes: Sizes, alignments: Sizes | None = None, factors: Sizes | None = None) -> Specialization:
        """Return the specialization for these sizes. By default its factors are the least that keep vectors wide."""
        aligned = (VECTOR_BYTES,) * (len(self.fusion.input_tensors) + len(self.fusion.output_tensors))
        alignments = tuple(map(min, zip(*self.pointers(alignments), strict=True))) if alignments else aligned
        total = tuple(map(sum, zip(*runs(sizes, self.count), strict=True)))
        if factors is None:
            factors = self._useful_factors(sizes, alignments) if self.count == 1 else (1,) * len(total)
        if factors not in self._specialized:
            self._specialized[factors] = _specialize(self.fusion, factors)
        analysis = _analysis_at(self._specialized[factors], total, factors, alignments)
        analysis = replace(analysis, is_finish=self.is_finish, is_invariant=self.is_invariant)
        return Specialization(
            analysis, tuple(analysis.sizes.values()) if self.count == 1 else sizes, factors, alignments
        )

    def general(self, sizes: Sizes, alignments: Sizes | None) -> Specialization:
        """Return the specialization that assumes no divisibility."""
        return replace(self.at(sizes, alignments, (1,) * len(self.fusion.sizes)), is_general=bool(sizes))

    def _useful_factors(self, sizes: Sizes, alignments: Sizes) -> Sizes:
        greatest = tuple(map(math.gcd, sizes, self._greatest_factors))
        if (greatest, alignments) not in self._useful:
            self._useful[greatest, alignments] = _least_factors(self.fusion, sizes, alignments, greatest)
        return self._useful[greatest, alignments]

    @cached_property
    def _greatest_factors(self) -> Sizes:
        """Return the greatest divisibility of each size that could widen a vector.

        That is the length of a vector of bytes, unless the segment divides the size: heads of `n // 32` elements hold
        whole vectors only if `n` is a multiple of 32 vectors.
        """
        divisors = dict.fromkeys(self.fusion.sizes, 1)
        accesses = transfers(self.fusion) if divisors else []
        for e in {e for t in accesses for e in (t.offset, *t.op.domain)}:
            for atom in e.atoms():
                if isinstance(atom, Quotient) and atom.is_size and (divisor := atom.operands[1].value):
                    divisors.update({n: math.lcm(divisors[n], divisor) for n in atom.vars if n in divisors})
        return tuple(
            VECTOR_BYTES * divisor if divisor <= LARGEST_DIVISOR else VECTOR_BYTES for divisor in divisors.values()
        )


def _specialize(fusion: Fusion, factors: Sizes) -> Fusion:
    """Rewrite the fusion for sizes that are multiples of `factors`. Its size arguments become the quotients."""
    pairs = zip(fusion.sizes, factors, strict=True)
    scaled: dict[Var, Expr] = {n: symbol(n.text, ceil_div(n.lo, k)) * k for n, k in pairs if k > 1}
    return fusion.with_sizes(scaled) if scaled else fusion


def _analysis_at(fusion: Fusion, sizes: Sizes, factors: Sizes, alignments: Sizes) -> Analysis:
    """Analyze `fusion`, which is specialized for `factors`. `alignments` has one entry for each pointer."""
    values = {n: size // k for n, size, k in zip(fusion.sizes, sizes, factors, strict=True)}
    pointers: Mapping[Tensor, int] = dict(zip(fusion.input_tensors + fusion.output_tensors, alignments, strict=True))
    return Analysis(fusion, values, pointers)


def _least_factors(fusion: Fusion, sizes: Sizes, alignments: Sizes, greatest: Sizes) -> Sizes:
    """Return the least divisibility of each size that keeps every vector as wide as it can be.

    The search starts from the `greatest` useful factors, and lowers one at a time while no vector gets narrower, and
    none begins to straddle two rows.
    """

    def widths(factors: Sizes) -> list[int]:
        analysis = _analysis_at(_specialize(fusion, factors), sizes, factors, alignments)
        merges = analysis.axes, analysis.axes[-1:], *(analysis.crossing or ())
        vectors = [analysis.width(t, axes) for axes in merges if axes for t in analysis.transfers]
        return vectors + analysis.operand_alignments + _unbroken_runs(analysis)

    factors = greatest
    best = widths(factors) if factors else []
    for k, most in enumerate(greatest):
        weaker = ((*factors[:k], factor, *factors[k + 1 :]) for factor in range(1, most) if most % factor == 0)
        factors = next((candidate for candidate in weaker if widths(candidate) == best), factors)
    return factors


def _unbroken_runs(analysis: Analysis) -> list[int]:
    """For each axis but the last, return the widest vector that provably stays at one position along it.

    In `x * scale[:, None]`, `x` moves in whole vectors at any length of its rows. But unless that length is known to be
    a multiple of the vector's, each element needs a division and a load of its own to find its scale.
    """
    widest = VECTOR_BYTES // min((t.itemsize for t in analysis.full_size), default=VECTOR_BYTES)
    tails = (product(analysis.shape[axis:]) for axis in analysis.axes[1:])
    return [math.gcd(widest, *tail.terms.values()) for tail in tails]
