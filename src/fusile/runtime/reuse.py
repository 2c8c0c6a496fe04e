"""Limits the number of kernels that a segment with dynamic sizes compiles.

A new size takes an existing kernel, unless the cost model finds another clearly faster. The last kernel within the
limit is a general one: it is correct at all sizes, and is planned for larger ones too. After that, a size gets a new
kernel only if all existing ones would be far slower.

A segment that can outgrow its kernels (`schedulers/halves.py`) has no general kernel. Its two halves take that place.
"""

import math
from dataclasses import dataclass, field

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.runtime.specialization import Sizes, Specialization, Specializer
from fusile.runtime.variant import Variant
from fusile.schedulers.common.recompute import may_leave_partials
from fusile.schedulers.halves import fits_in_registers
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

    def choose(self, sizes: Sizes) -> tuple[Specialization, Variant | None] | None:
        """Return an existing variant with its specialization, or the specialization to compile for and None.

        There is no result if the segment should run as its two halves.
        """
        # Sizes within a quarter of an octave of each other, and with the same divisibility, share one decision.
        extents = self.specializer.extents_among(sizes)
        nearby = tuple((round(4 * math.log2(abs(n) + 1)), math.gcd(n, VECTOR_BYTES)) for n in extents)
        known = self._settled.get(nearby)
        if known and (specialization := self._served(known, sizes)):
            return specialization, known
        usable = {v: specialization for v in self.kept if (specialization := self._served(v, sizes))}
        times = {v: microseconds(v.plan, specialization.analysis, self.device) for v, specialization in usable.items()}
        best = min(times, key=times.__getitem__, default=None)
        wanted = self._next(sizes)
        if best is None:
            return (wanted, None) if wanted and not (self.specializer.halves and self._is_full) else None
        if wanted and self._is_slower(times[best], [wanted], FAR_SLOWER if self._is_full else CLEARLY_SLOWER):
            return wanted, None
        halves = [half.at(sizes) for half in self.specializer.halves] if self._is_full or not wanted else []
        if halves and self._is_slower(times[best], halves, CLEARLY_SLOWER):
            return None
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

    @property
    def _room(self) -> int:
        """Return how many more variants the limit allows, with their finishing kernels."""
        used = sum(2 if variant.finish else 1 for variant in self.kept)
        return (MOST_KERNELS - used) // (2 if may_leave_partials(self.specializer.fusion) else 1)

    @property
    def _is_full(self) -> bool:
        return self._room < 1 if self.specializer.halves else self.is_complete

    def _next(self, sizes: Sizes) -> Specialization | None:
        """Return the specialization for a new kernel, or None if the segment has outgrown all kernels.

        It is the general one if no further kernel would fit the limit.
        """
        if self.specializer.halves:
            specialization = self.specializer.at(sizes, self.alignments)
            return specialization if fits_in_registers(specialization.analysis, self.device) else None
        if not self.is_complete and (self.specializer.is_finish or self._room <= 1):
            return self.specializer.general(sizes, self.alignments)
        return self.specializer.at(sizes, self.alignments)

    def _is_slower(self, time: float, others: list[Specialization], limit: tuple[float, float]) -> bool:
        """Return whether `time` is past the limit, compared with the best kernels of `others` one after another."""
        ratio, margin = limit
        times = (microseconds(other.plans(self.device)[0], other.analysis, self.device) for other in others)
        return time > margin and time > sum(times) * ratio + margin
