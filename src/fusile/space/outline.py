"""Which spaces one kernel can compute at all. This is the segmenter's promise to the schedulers:

- With no reduction, every anchor spans all axes.
- Every reduction spans all axes, and any other anchor spans them all or just those that some reduction keeps.
- Either all reductions are over the same axes, or some are over rows, which include the fastest axis, and
  the others over columns: one set of axes outside the rows. The results of only one kind are broadcast back,
  and if those are the columns', the rows take all the other axes.
- Where all are over the same rows, others may be nested in them: over a small block at the end of the row.
- Matrix products share a kernel only with others of their type, and with what follows their sums.
- Reductions, scans and scatters never meet, and all scans are along the same axes. A layout's scatter may follow the
  reduction of a row that is broadcast back.
- Memory that is both read and overwritten is read in one pass, or else in rows that fit in registers.
"""

import math
from collections.abc import Mapping
from functools import cached_property

from fusile.ir.device import Device
from fusile.ir.expr import ONE, Var, coefficient, extent, product
from fusile.ir.ops import Tensor
from fusile.space.space import Space

MAX_TERMS = 400  # NVRTC's time grows faster than a kernel's length
MAX_TENSORS = 128  # far inside the limit on a kernel's parameters
LARGEST_BLOCK = 32  # elements, which one thread holds
SIDE_BY_SIDE = 32  # elements that a block reads of each row, to use DRAM well: 64 bytes of a 16-bit type
HELD_PER_REGISTER = 2  # bytes: data may take half of the registers
COMPUTED_BYTES = 4  # of a held element that is not loaded: a float

Axes = frozenset[Var]


class Outline:
    """What a space reduces and holds, at the hinted sizes. The promise and the estimate of its time both rest on it."""

    def __init__(self, space: Space, hints: Mapping[Var, int]) -> None:
        self.space, self.hints, self.axes = space, hints, frozenset(space.axes)
        found = list(dict.fromkeys(m.reduced for m in space.members if m.reduced))
        self.blocks = [block for block in found if any(block < other for other in found)]  # nested in a row
        self.kinds = [reduced for reduced in found if reduced not in self.blocks]
        self.loads = [access for access in space.accesses if access[0] not in space.writes]

    def count(self, axes: Axes) -> int:
        return math.prod(int(extent(axis).evaluate(self.hints)) for axis in axes)

    @cached_property
    def normalized(self) -> list[Axes]:
        """The kinds whose results are broadcast back."""
        return [reduced for reduced in self.kinds if _broadcasts_back(self.space, reduced)]

    @property
    def holds(self) -> bool:
        """Whether whole rows or columns stay within a cluster."""
        return len(self.kinds) > 1 or bool(self.normalized)

    @cached_property
    def in_memory_order(self) -> tuple[Var, ...]:
        return self.space.in_memory_order(self.hints).axes

    @property
    def fastest(self) -> Var:
        return self.in_memory_order[-1]

    @cached_property
    def held_axes(self) -> Axes:
        """Of the kinds, the one that is broadcast back, or else the rows."""
        return min(self.kinds, key=lambda axes: (axes not in self.normalized, self.fastest not in axes))

    @cached_property
    def held_bytes(self) -> int:
        """That are loaded for each element of the space."""
        return sum(t.dtype.itemsize for t in {t for t, offset in self.loads if self.axes <= offset.vars})

    @cached_property
    def side_by_side(self) -> int:
        """How many rows or columns a cluster must hold at once."""
        return 1 if self.fastest in self.held_axes else min(SIDE_BY_SIDE, self.count(frozenset([self.fastest])))


def capacity(device: Device) -> int:
    """The bytes that a cluster can hold."""
    return device.max_cluster * device.registers_per_sm * HELD_PER_REGISTER


def refusal(outline: Outline, device: Device) -> str | None:
    """Why no kernel can compute the space, if none can."""
    members, everything, kinds, blocks = outline.space.members, outline.axes, outline.kinds, outline.blocks
    spans = [everything, *(everything - reduced for reduced in kinds + blocks)]
    if len(kinds) > 2 or any(m.axes not in (spans[:1] if m.reduced else spans) for m in members):
        return "no one grid of threads suits the axes that they reduce and keep"
    scans = {m.scanned for m in members if m.scanned}
    if bool(kinds) + len(scans) + any(m.scatters and not (kinds and m.lays_out) for m in members) > 1:
        return "reductions, scans and scatters do not share a kernel"
    types = {m.body.factors[0].dtype for m in members if m.body.factors}
    beside = kinds and any(m.axes == everything and not m.body.factors for m in members)
    if types and (len(types) > 1 or len(spans) > 2 or beside):
        return "a matrix product shares a kernel only with its own kind, and with what follows its sums"
    lays_out = bool(kinds) and any(m.lays_out for m in members)
    if (blocks or lays_out) and (len(kinds) > 1 or (lays_out and not outline.normalized) or not _ends_rows(outline)):
        return "blocks are reduced, and scales laid out, only at the end of a row that is normalized"
    return _refusal_to_hold(outline, device) if outline.holds else None


def _refusal_to_hold(outline: Outline, device: Device) -> str | None:
    space, everything, reduced, held = outline.space, outline.axes, outline.held_axes, outline.held_bytes
    streams = [offset for _, offset in space.accesses if everything <= offset.vars]
    if any(coefficient(offset, axis) is ONE for offset in streams for axis in everything - {outline.fastest}):
        return "a kernel that holds whole rows or columns cannot also transpose"
    other = next((axes for axes in outline.kinds if axes != reduced), None)
    holds_rows, is_static = outline.fastest in reduced, all(extent(axis).value for axis in reduced)
    overwritten = {m.body.target for m in space.members if m.axes == everything}
    if any(t in overwritten for t, _ in outline.loads):
        is_short = is_static and outline.count(reduced) * held <= device.registers_per_sm
        if other or not holds_rows or not is_short:
            return "memory that is read and overwritten must fit in registers"
    if other:
        partials = sum(t.dtype.itemsize for m in space.members if m.reduced == other for t, _ in m.writes)
        kept = held if holds_rows else outline.side_by_side * max(held, COMPUTED_BYTES)
        # A dynamic size could outgrow the registers, and this kernel cannot loop.
        fits = is_static and outline.count(reduced) * (kept + partials) <= capacity(device)
        is_promised = not reduced & other and (holds_rows or reduced | other == everything)
        if not fits or not is_promised or other in outline.normalized:
            return "one kernel cannot hold both its rows and its columns"
    return None


def _ends_rows(outline: Outline) -> bool:
    """Whether the row has the fastest axis, and each block is a few of the fastest elements."""
    axes, (row,), blocks = outline.in_memory_order, outline.kinds, outline.blocks
    sizes = [product(map(extent, block)).value or math.inf for block in blocks]
    return axes[-1] in row and all(b == set(axes[-len(b) :]) for b in blocks) and max(sizes, default=0) <= LARGEST_BLOCK


def is_manageable(*spaces: Space) -> bool:
    terms = sum(member.body.size for space in spaces for member in space.members)
    return terms <= MAX_TERMS and len({t for space in spaces for t, _ in space.accesses}) <= MAX_TENSORS


def writes_safely(space: Space) -> bool:
    """Whether no thread could overwrite an element that some thread has yet to read, or has yet to write.

    The old value may be read only by what computes the new one, at the same position, and so in the same thread.
    """
    writes = [m for m in space.members if m.body.target]
    if len({m.body.target for m in writes} - space.writes.keys()) < len(writes):
        return False
    for write in writes:
        ((_, offset),), readers = write.writes, [m for m in space.members if write.body.target in dict(m.reads)]
        if not readers:
            continue
        (value, _), *siblings = readers[0].writes
        users = [m for m in space.members if value in dict(m.reads)]
        same = all(e is offset for t, e in readers[0].reads if t is write.body.target) and readers[0].axes == write.axes
        is_private = write.axes == frozenset(space.axes) or users == [write]  # else other threads compute it too
        if len(readers) > 1 or siblings or write.scatters or write not in users or not same or not is_private:
            return False
    return True


def _broadcasts_back(space: Space, reduced: frozenset[Var]) -> bool:
    after: set[Tensor] = set()
    for member in space.members:
        follows = any(t in after for t, _ in member.reads)
        if follows and member.axes & reduced:
            return True
        if follows or member.reduced == reduced:
            after.update(t for t, _ in member.writes)
    return False
