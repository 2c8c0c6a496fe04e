"""The summary of a space from which the schedulers judge whether one kernel can compute it, and how quickly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.expr import Var, extent
from fusile.ir.ops import Scan, Tensor
from fusile.space.space import Access, Space

Axes = frozenset[Var]


@dataclass(frozen=True, eq=False)
class Outline:
    """What a space reduces, loads and stores, at the sizes of the first call.

    Take the backward pass of a layer norm over the axes (m, n). It has two `kinds` of reduction: {n} for the
    gradient of the input, and {m} for that of the weight. The first is `normalized`, since its results are broadcast
    back along the row.
    """

    space: Space
    hints: Mapping[Var, int]
    needed: frozenset[Tensor]  # These are the results that something outside the space uses.

    @cached_property
    def axes(self) -> Axes:
        return frozenset(self.space.axes)

    @cached_property
    def _reduced(self) -> list[Axes]:
        return list(dict.fromkeys(member.reduced for member in self.space.members if member.reduced))

    @cached_property
    def blocks(self) -> list[Axes]:
        """Return the sets of reduced axes that are nested in another, as the blocks of a quantized row are."""
        return [block for block in self._reduced if any(block < other for other in self._reduced)]

    @cached_property
    def kinds(self) -> list[Axes]:
        """Return the distinct sets of reduced axes, apart from the `blocks`."""
        return [reduced for reduced in self._reduced if reduced not in self.blocks]

    @cached_property
    def normalized(self) -> list[Axes]:
        """Return the kinds whose results are broadcast back along the axes that they reduce."""
        return [reduced for reduced in self.kinds if self.broadcasts_back(reduced)]

    @cached_property
    def scans(self) -> set[tuple[tuple[Var, ...], bool]]:
        """Return the distinct kinds of scan, each as its axes and whether it runs backward."""
        anchors = ((member, member.body.anchor) for member in self.space.members)
        return {(member.scanned, op.reverse) for member, op in anchors if isinstance(op, Scan)}

    @cached_property
    def in_memory_order(self) -> tuple[Var, ...]:
        return self.space.in_memory_order(self.hints).axes

    @property
    def fastest(self) -> Var:
        return self.in_memory_order[-1]

    @cached_property
    def loads(self) -> list[Access]:
        return [access for access in self.space.accesses if access[0] not in self.space.writes]

    @property
    def loaded_bytes(self) -> int:
        return sum(self.space.bytes(access, self.hints) for access in self.loads)

    @property
    def stored_bytes(self) -> int:
        stores = (access for access in self.space.stores if access[0] in self.needed)
        return sum(self.space.bytes(access, self.hints) for access in stores)

    @property
    def fits_one_grid(self) -> bool:
        """Return whether one grid of threads suits all the anchors.

        Every reduction must span all axes. Every other anchor must span them all too, or exactly those that some
        reduction keeps.
        """
        kept = [self.axes - reduced for reduced in self._reduced]
        return all(m.axes == self.axes or (not m.reduced and m.axes in kept) for m in self.space.members)

    def count(self, axes: Axes) -> int:
        return math.prod(int(extent(axis).evaluate(self.hints)) for axis in axes)

    def broadcasts_back(self, reduced: Axes) -> bool:
        """Return whether some anchor that spans the `reduced` axes depends on the result of a reduction over them."""
        after: set[Tensor] = set()
        for member in self.space.members:
            follows = any(t in after for t, _ in member.reads)
            if follows and member.axes & reduced:
                return True
            if follows or member.reduced == reduced:
                after.update(t for t, _ in member.writes)
        return False
