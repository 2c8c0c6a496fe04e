"""Bounds how many kernels a segment with dynamic sizes compiles.

A new size takes a kernel that exists, unless another would be clearly faster. The last one that may be compiled is
general: it is right at all sizes, and is planned for larger ones too. Only sizes that all of these suit very badly
get more.
"""

import math
from dataclasses import dataclass, field

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.kernels.situation import Situation, Situations, Sizes
from fusile.kernels.variant import Variant
from fusile.schedule.fixed_order import keeps_order
from fusile.schedule.plans import may_leave_partials, microseconds

MOST_KERNELS = 4  # finishing kernels included
CLEARLY_SLOWER, FAR_SLOWER = (1.1, 2), (4, 50)  # each a ratio, and microseconds on top


@dataclass
class Reuse:
    """For one segment and one alignment of its pointers."""

    situations: Situations
    alignments: Sizes | None
    device: Device
    kept: dict[Variant, Sizes] = field(default_factory=dict)  # with their factors
    is_complete: bool = False
    _settled: dict[object, Variant] = field(default_factory=dict)

    def choose(self, sizes: Sizes) -> tuple[Situation, Variant | None]:
        """A variant that exists with its situation, or else the situation to compile for."""
        nearby = tuple((round(4 * math.log2(abs(n) + 1)), math.gcd(n, VECTOR_BYTES)) for n in sizes)
        known = self._settled.get(nearby)
        if known and (situation := self._served(known, sizes)):
            return situation, known
        usable = {v: situation for v in self.kept if (situation := self._served(v, sizes))}
        times = {v: microseconds(v.plan, situation.survey, self.device) for v, situation in usable.items()}
        best = min(times, key=times.__getitem__, default=None)
        if best is None:
            return self._next(sizes), None
        ratio, margin = FAR_SLOWER if self.is_complete else CLEARLY_SLOWER
        if times[best] > margin and times[best] > self._time(wanted := self._next(sizes)) * ratio + margin:
            return wanted, None
        self._settled[nearby] = best
        return usable[best], best

    def keep(self, situation: Situation, variant: Variant) -> None:
        self.kept[variant] = situation.factors
        self.is_complete |= situation.is_general

    def _served(self, variant: Variant, sizes: Sizes) -> Situation | None:
        factors = self.kept[variant]
        if any(n % k for n, k in zip(sizes, factors * self.situations.count, strict=True)):
            return None
        situation = self.situations.at(sizes, self.alignments, factors)
        serves = variant.admits(situation.sizes) and keeps_order(variant.plan, situation.survey, self.device)
        return situation if serves else None

    def _next(self, sizes: Sizes) -> Situation:
        used = sum(1 + bool(variant.finish) for variant in self.kept)
        each = 1 + may_leave_partials(self.situations.fusion)
        if not self.is_complete and (self.situations.is_finish or used + 2 * each > MOST_KERNELS):
            return self.situations.general(sizes, self.alignments)
        return self.situations.at(sizes, self.alignments)

    def _time(self, situation: Situation) -> float:
        return microseconds(situation.plans(self.device)[0], situation.survey, self.device)
