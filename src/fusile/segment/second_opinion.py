"""Checks a doubtful merge against the plans that its kernel, and those of its parts, would really get.

That means dissolving three spaces and ranking their plans, which takes some 20 ms for each. So it is done only for
large spaces of the kinds that `schedulers/close_estimate.py` names.
"""

import math
from collections.abc import Collection, Hashable, Mapping

from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import Expr, Var, ceil_div, symbol
from fusile.ir.ops import Tensor
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.close_estimate import close_microseconds, is_doubtful
from fusile.space.dissolve import dissolve
from fusile.space.likeness import likeness
from fusile.space.outline import Outline
from fusile.space.space import Space

LEAST_ELEMENTS = 1 << 20  # A smaller part changes little in the plan of the kernel that it joins.
CLEARLY_SLOWER = 1.15  # The cost model is fitted to rank the plans of one segment, and compares segments only roughly.


class SecondOpinion:
    """Estimates the times of spaces closely. The same space in each layer of a model is estimated once."""

    def __init__(self, hints: Mapping[Var, int], device: Device) -> None:
        self.hints, self.device = hints, device
        self._times: dict[Hashable, float] = {}

    def objection(self, both: Outline, first: Outline, second: Outline) -> str | None:
        """Say why one kernel for `both` would be clearly slower than one for each part, if it would."""
        if min(part.count(part.axes) for part in (first, second)) < LEAST_ELEMENTS or not is_doubtful(both):
            return None
        together = self._microseconds(both.space, both.needed)
        apart = sum(self._microseconds(part.space, part.needed) for part in (first, second))
        if together <= CLEARLY_SLOWER * apart:
            return None
        return f"the best plan of one kernel would take about {together:.1f} µs, and those of two {apart:.1f}"

    def _microseconds(self, space: Space, needed: Collection[Tensor]) -> float:
        if not needed:
            return 0
        if (key := likeness(space, needed)) not in self._times:
            self._times[key] = close_microseconds(self._analysis(space, needed), self.device)
        return self._times[key]

    def _analysis(self, space: Space, needed: Collection[Tensor]) -> Analysis:
        """Analyze the space's segment at the sizes of the first call, with all the divisibility that those have."""
        segment = dissolve(space.in_memory_order(self.hints), needed)
        scaled: dict[Var, Expr] = {}
        values: dict[Var, int] = {}
        for n, size in zip(segment.fusion.sizes, segment.sizes, strict=True):
            value = size.evaluate(self.hints)
            factor = math.gcd(value, VECTOR_BYTES)
            quotient = symbol(n.text, ceil_div(n.lo, factor))
            scaled[n], values[quotient] = quotient * factor, value // factor
        fusion = segment.fusion.with_sizes(scaled) if scaled else segment.fusion
        return Analysis(fusion, values, dict.fromkeys(fusion.input_tensors + fusion.output_tensors, VECTOR_BYTES))
