"""Specializes a segment for the divisibility of its sizes and the alignment of its pointers.

A dynamic size is a kernel argument, but wide loads need to know that it is divisible. For example, rows of n = 768 bf16
elements get the factor 8. The fusion is then rewritten with `8 * n` in place of `n`, the kernel's argument is 96, and
the kernel serves every multiple of 8.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import Expr, Var, ceil_div, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.ir.segments import runs
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.registry import rank_general_plans, rank_plans
from fusile.schedulers.scheduler import Plan

Sizes = tuple[int, ...]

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
        residues = tuple(math.gcd(size, VECTOR_BYTES) for size in sizes), alignments
        if residues not in self._useful:
            self._useful[residues] = _least_factors(self.fusion, sizes, alignments)
        return self._useful[residues]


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


def _least_factors(fusion: Fusion, sizes: Sizes, alignments: Sizes) -> Sizes:
    """Return the least divisibility of each size that keeps every vector as wide as it can be.

    The search starts from the greatest useful factors, and lowers one at a time while no vector gets narrower.
    """

    def widths(factors: Sizes) -> list[int]:
        analysis = _analysis_at(_specialize(fusion, factors), sizes, factors, alignments)
        merges = analysis.axes, analysis.axes[-1:], *(analysis.crossing or ())
        vectors = [analysis.width(t, axes) for axes in merges if axes for t in analysis.transfers]
        return vectors + analysis.operand_alignments

    factors = tuple(math.gcd(size, VECTOR_BYTES) for size in sizes)
    best = widths(factors) if factors else []
    for k, most in enumerate(factors):
        weaker = ((*factors[:k], factor, *factors[k + 1 :]) for factor in (1, 2, 4, 8) if factor < most)
        factors = next((candidate for candidate in weaker if widths(candidate) == best), factors)
    return factors
