"""Limits the number of kernels that a segment with dynamic sizes compiles.

A new size takes an existing kernel, unless the cost model finds another clearly faster. The last kernel within the
limit is a general one: it is correct at all sizes, and is planned for larger ones too. After that, a size gets a new
kernel only if all existing ones would be far slower.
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
# A time counts as slower than another if it exceeds `other * ratio + microseconds`. Each pair holds those two numbers.
CLEARLY_SLOWER, FAR_SLOWER = (1.1, 2), (4, 50)


@dataclass
class Reuse:
    """A `Reuse` tracks the kernels of one segment, for one set of pointer alignments."""

    specializer: Specializer
    alignments: Sizes | None
    device: Device
    # each kernel, with the divisors that it assumes of the sizes
    kept: dict[Variant, Sizes] = field(default_factory=dict)
    # This becomes true once the general kernel has been compiled.
    is_complete: bool = False
    _settled: dict[object, Variant] = field(default_factory=dict, init=False)

    def choose(self, sizes: Sizes) -> tuple[Specialization, Variant | None]:
        """Return an existing variant with its specialization, or the specialization to compile for and None."""
        # Sizes within a quarter of an octave of each other, and with the same divisibility, share one decision.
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
        """Return the specialization under which `variant` can run at these sizes, or None if it cannot."""
        factors = self.kept[variant]
        if any(n % k for n, k in zip(sizes, factors * self.specializer.count, strict=True)):
            return None
        specialization = self.specializer.at(sizes, self.alignments, factors)
        serves = variant.admits(specialization.sizes) and keeps_order(
            variant.plan, specialization.analysis, self.device
        )
        return specialization if serves else None

    def _next(self, sizes: Sizes) -> Specialization:
        """Return the specialization for a new kernel.

        It is the general one if no further kernel would fit the limit.
        """
        used = sum(2 if variant.finish else 1 for variant in self.kept)
        each = 2 if may_leave_partials(self.specializer.fusion) else 1
        if not self.is_complete and (self.specializer.is_finish or used + 2 * each > MOST_KERNELS):
            return self.specializer.general(sizes, self.alignments)
        return self.specializer.at(sizes, self.alignments)

    def _time(self, specialization: Specialization) -> float:
        return microseconds(specialization.plans(self.device)[0], specialization.analysis, self.device)
