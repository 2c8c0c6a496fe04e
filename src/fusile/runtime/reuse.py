"""Bounds how many kernels a segment with dynamic sizes compiles.

A new size takes a kernel that exists, unless another would be clearly faster. The last one that may be compiled is
general: it is right at all sizes, and is planned for larger ones too. Only sizes that all of these suit very badly
get more.
"""

import math
from dataclasses import dataclass, field

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.runtime.specialization import Sizes, Specialization, Specializer
from fusile.runtime.variant import Variant
from fusile.schedulers.common.recompute import may_leave_partials
from fusile.schedulers.registry import microseconds
from fusile.schedulers.row.batch_invariant import keeps_order

MOST_KERNELS = 4  # finishing kernels included
CLEARLY_SLOWER, FAR_SLOWER = (1.1, 2), (4, 50)  # each a ratio, and microseconds on top


@dataclass
class Reuse:
    """For one segment and one alignment of its pointers."""

    specializer: Specializer
    alignments: Sizes | None
    device: Device
    kept: dict[Variant, Sizes] = field(default_factory=dict)  # with their factors
    is_complete: bool = False
    _settled: dict[object, Variant] = field(default_factory=dict)

    def choose(self, sizes: Sizes) -> tuple[Specialization, Variant | None]:
        """A variant that exists with its specialization, or else the specialization to compile for."""
        nearby = tuple((round(4 * math.log2(abs(n) + 1)), math.gcd(n, VECTOR_BYTES)) for n in sizes)
        known = self._settled.get(nearby)
        if known and (specialization := self._served(known, sizes)):
            return specialization, known
        usable = {v: specialization for v in self.kept if (specialization := self._served(v, sizes))}
        times = {v: microseconds(v.plan, specialization.analysis, self.device) for v, specialization in usable.items()}
        best = min(times, key=times.__getitem__, default=None)
        if best is None:
            return self._next(sizes), None
        ratio, margin = FAR_SLOWER if self.is_complete else CLEARLY_SLOWER
        if times[best] > margin and times[best] > self._time(wanted := self._next(sizes)) * ratio + margin:
            return wanted, None
        self._settled[nearby] = best
        return usable[best], best

    def keep(self, specialization: Specialization, variant: Variant) -> None:
        self.kept[variant] = specialization.factors
        self.is_complete |= specialization.is_general

    def _served(self, variant: Variant, sizes: Sizes) -> Specialization | None:
        factors = self.kept[variant]
        if any(n % k for n, k in zip(sizes, factors * self.specializer.count, strict=True)):
            return None
        specialization = self.specializer.at(sizes, self.alignments, factors)
        serves = variant.admits(specialization.sizes) and keeps_order(
            variant.plan, specialization.analysis, self.device
        )
        return specialization if serves else None

    def _next(self, sizes: Sizes) -> Specialization:
        used = sum(1 + bool(variant.finish) for variant in self.kept)
        each = 1 + may_leave_partials(self.specializer.fusion)
        if not self.is_complete and (self.specializer.is_finish or used + 2 * each > MOST_KERNELS):
            return self.specializer.general(sizes, self.alignments)
        return self.specializer.at(sizes, self.alignments)

    def _time(self, specialization: Specialization) -> float:
        return microseconds(specialization.plans(self.device)[0], specialization.analysis, self.device)
