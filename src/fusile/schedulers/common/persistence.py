"""The legality and the rough time that row and column kernels have in common.

A kernel is persistent if whole rows or columns must stay within one cluster of blocks. That is so where a
reduction's result is broadcast back, as in softmax, and where rows and columns are both reduced.
"""

from dataclasses import dataclass

from fusile.ir.device import Device
from fusile.ir.expr import ONE, Var, coefficient, extent
from fusile.ir.ops import Write
from fusile.schedulers.analysis import LEAST_SIDE
from fusile.schedulers.scheduler import MIXED_KINDS, NO_COMMON_GRID, SAVED_LAUNCH
from fusile.space.outline import Axes, Outline
from fusile.space.space import Access, Member

SECTOR_BYTES = 32  # The caches move no fewer bytes than this.
HELD_PER_REGISTER = 2  # Data may take half of the registers, so two bytes of each.
LOOPED_PASSES = 2.5  # The loads count this many times where a row or a column is too long to hold.
HELD_SHARE = 0.5  # This share of the SMs keeps DRAM busy if they hold their data. Looping takes them all.
FEW_STORES = 1 << 16  # A scatter of at most this many elements may share a kernel with reductions.

CANNOT_HOLD_BOTH = "one kernel cannot hold both its rows and its columns"
MUST_FIT_TO_OVERWRITE = "memory that is read and overwritten must fit in registers"
TOO_FEW_BLOCKS = "a kernel that reduces its own results would have too few blocks"
BLOCKS_END_ROWS = "blocks are reduced, and scales laid out, only at the end of a row that is normalized"


def is_persistent(outline: Outline) -> bool:
    return len(outline.kinds) > 1 or bool(outline.normalized)


def main_axes(outline: Outline) -> Axes:
    """Of the kinds of reduction, return the one that is broadcast back, or else the one along rows."""
    return min(outline.kinds, key=lambda axes: (axes not in outline.normalized, outline.fastest not in axes))


def has_blocks(outline: Outline) -> bool:
    """Return whether the space quantizes: it reduces small blocks of a row, or stores their scales in a layout."""
    return bool(outline.blocks) or any(member.lays_out for member in outline.space.members)


def reduces_twice(outline: Outline) -> bool:
    """Return whether the second of two kinds reduces the results of the first, as in `x.sum(2).amax(1)`."""
    if len(outline.kinds) != 2 or outline.blocks or outline.scans:
        return False
    first, second = outline.kinds
    kept, nothing = outline.axes - first, frozenset[Var]()
    shapes = (outline.axes, first), (outline.axes, nothing), (kept, second), (kept, nothing), (kept - second, nothing)
    return all((m.axes, m.reduced) in shapes and not isinstance(m.body.anchor, Write) for m in outline.space.members)


def element_bytes(outline: Outline) -> int:
    """Return the bytes that are loaded for each element of the space."""
    full_size = {t for t, offset in outline.loads if outline.axes <= offset.vars}
    return sum(t.dtype.itemsize for t in full_size)


def reduction_reject_reason(outline: Outline) -> str | None:
    """Return the reason, if there is one, why neither a row kernel nor a column kernel can compute the space."""
    if len(outline.kinds) > 2 or not outline.fits_one_grid:
        return NO_COMMON_GRID
    if any(member.scatters and not _may_follow_a_reduction(member, outline) for member in outline.space.members):
        return MIXED_KINDS
    return None


def _may_follow_a_reduction(scatter: Member, outline: Outline) -> bool:
    """A reduction's plans are not made for atomics or scattered stores. But for a few stores, as of a token's key into
    a cache, the launch counts for more than the plan.
    """
    op = scatter.body.anchor
    is_few = outline.count(scatter.axes) <= FEW_STORES and not any(extent(axis).sizes for axis in scatter.axes)
    return scatter.lays_out or (is_few and isinstance(op, Write) and op.combiner is None and _suits_rows(outline))


def _suits_rows(outline: Outline) -> bool:
    """Return whether the space is best as a row kernel or a skinny matmul, the only reductions that can scatter.

    A sum down columns, or over all pairs of rows, would lose far more than a launch in a row kernel.
    """
    if len(outline.kinds) > 1 or outline.fastest not in outline.kinds[0] or transposed_accesses(outline):
        return False
    return element_bytes(outline) > 0 or any(member.body.matmul_operands for member in outline.space.members)


def transposed_accesses(outline: Outline) -> list[tuple[Access, Var]]:
    """Return the full-size accesses that are contiguous along another axis than the fastest, each with that axis."""
    full_size = [access for access in outline.space.accesses if outline.axes <= access[1].vars]
    slower = [axis for axis in outline.space.axes if axis is not outline.fastest]
    return [(access, axis) for access in full_size for axis in slower if coefficient(access[1], axis) is ONE]


def one_pass_estimate(outline: Outline, device: Device) -> float:
    """Estimate the microseconds of a kernel that is not persistent.

    It can coalesce a transposed access if that is contiguous along a reduced axis, or the others are. Otherwise, as for
    `x.mT.contiguous()` beside `x.sum(0)` of a batch of matrices, each element takes a sector of its own.
    """
    moved = outline.loaded_bytes + outline.stored_bytes
    for (t, _), axis in transposed_accesses(outline):
        is_tiled = not has_blocks(outline) and not outline.kinds[0].isdisjoint([axis, outline.fastest])
        is_moved = t in outline.needed or t not in outline.space.writes
        faster = outline.in_memory_order[outline.in_memory_order.index(axis) + 1 :]
        is_long = min(outline.count(frozenset(side)) for side in ([axis], faster)) >= LEAST_SIDE
        if is_moved and is_long and not is_tiled:
            moved += outline.count(outline.axes) * (SECTOR_BYTES - t.dtype.itemsize)
    return SAVED_LAUNCH + moved / device.bytes_per_microsecond


@dataclass(frozen=True)
class Persistence:
    """What a cluster must hold of a persistent space. It holds `side_by_side` rows or columns at a time."""

    outline: Outline
    device: Device
    side_by_side: int

    @property
    def axes(self) -> Axes:
        return main_axes(self.outline)

    @property
    def other_axes(self) -> Axes | None:
        """Return the axes of the second kind of reduction, which leaves partial results."""
        return next((axes for axes in self.outline.kinds if axes != self.axes), None)

    @property
    def is_static(self) -> bool:
        return all(extent(axis).value for axis in self.axes)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.outline)

    @property
    def overwrites_a_load(self) -> bool:
        overwritten = {m.body.target for m in self.outline.space.members if m.axes == self.outline.axes}
        return any(t in overwritten for t, _ in self.outline.loads)

    def transpose_reject_reason(self) -> str | None:
        if transposed_accesses(self.outline):
            return "a kernel that holds whole rows or columns cannot also transpose"
        return None

    def can_hold_both(self, held_bytes: int) -> bool:
        """Return whether there is room for `held_bytes` and the second kind's partial results, at each held position.

        Such a kernel cannot loop. If a dynamic size outgrows the registers later, the segment runs in two halves.
        """
        other = self.other_axes
        if not other or self.axes & other or other in self.outline.normalized:
            return False
        partials = sum(t.dtype.itemsize for m in self.outline.space.members if m.reduced == other for t, _ in m.writes)
        return self._fits(held_bytes + partials)

    def estimate(self) -> float:
        """Estimate the microseconds from the traffic, allowing for too few rows to keep every SM busy."""
        outline, device = self.outline, self.device
        fits = self._fits(self.side_by_side * self.element_bytes)
        passes, enough = (1, HELD_SHARE) if fits else (LOOPED_PASSES, 1)
        clusters = outline.count(outline.axes - self.axes) / self.side_by_side
        busy = min(clusters * device.max_cluster / device.sms / enough, 1)
        moved = outline.loaded_bytes * passes + outline.stored_bytes
        return SAVED_LAUNCH + moved / (device.bytes_per_microsecond * busy)

    def _fits(self, position_bytes: int) -> bool:
        capacity = self.device.max_cluster * self.device.registers_per_sm * HELD_PER_REGISTER
        return self.outline.count(self.axes) * position_bytes <= capacity
