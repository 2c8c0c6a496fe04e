"""How long one kernel for a space would take, and which spaces one kernel can compute at all.

The second is the segmenter's promise to the schedulers:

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

from fusile.ir.device import Device
from fusile.ir.expr import ONE, Var, coefficient, product
from fusile.ir.ops import Tensor
from fusile.segment.space import Space, extent

MAX_TERMS = 400  # NVRTC's time grows faster than a kernel's length
MAX_TENSORS = 128  # far inside the 4096 bytes of kernel parameters
LAUNCH = 2.0  # microseconds
LARGEST_BLOCK = 32  # elements, which one thread holds
NARROWEST_COLUMN = 64  # bytes that a block reads of each row, to use DRAM well


def microseconds(space: Space, needed: set[Tensor], hints: Mapping[Var, int], device: Device) -> float | str:
    """Or why no kernel can do it. `needed` are the results that something outside the space uses."""
    everything = frozenset(space.axes)
    kinds = list(dict.fromkeys(m.reduced for m in space.members if m.reduced))
    spans = [everything, *(everything - reduced for reduced in kinds)]
    blocks = [block for block in kinds if any(block < other for other in kinds)]
    kinds = [reduced for reduced in kinds if reduced not in blocks]
    if len(kinds) > 2 or any(m.axes not in (spans[:1] if m.reduced else spans) for m in space.members):
        return "no one grid of threads suits the axes that they reduce and keep"
    scans = {m.scanned for m in space.members if m.scanned}
    if bool(kinds) + len(scans) + any(m.scatters and not (kinds and m.lays_out) for m in space.members) > 1:
        return "reductions, scans and scatters do not share a kernel"
    types = {m.body.factors[0].dtype for m in space.members if m.body.factors}
    beside = kinds and any(m.axes == everything and not m.body.factors for m in space.members)
    if types and (len(types) > 1 or len(spans) > 2 or beside):
        return "a matrix product shares a kernel only with its own kind, and with what follows its sums"

    def count(axes: frozenset[Var]) -> int:
        return math.prod(int(extent(axis).evaluate(hints)) for axis in axes)

    loads = [access for access in space.accesses if access[0] not in space.writes]
    loaded = sum(space.bytes(access, hints) for access in loads)
    stored = sum(space.bytes(access, hints) for access in space.writes.items() if access[0] in needed)
    normalized = [reduced for reduced in kinds if _broadcasts_back(space, reduced)]
    lays_out = bool(kinds) and any(m.lays_out for m in space.members)
    if (blocks or lays_out) and (
        len(kinds) > 1 or (lays_out and not normalized) or not _ends_rows(space, kinds[0], blocks, hints)
    ):
        return "blocks are reduced, and scales laid out, only at the end of a row that is normalized"
    if len(kinds) < 2 and not normalized:
        return LAUNCH + (loaded + stored) / device.bytes_per_microsecond

    # From here on, whole rows or columns stay within a cluster.
    fastest = space.in_memory_order(hints).axes[-1]
    streams = [(t, offset) for t, offset in space.accesses if everything <= offset.vars]
    if any(coefficient(offset, axis) is ONE for _, offset in streams for axis in everything - {fastest}):
        return "a kernel that holds whole rows or columns cannot also transpose"
    held = sum(t.dtype.itemsize for t in {t for t, offset in loads if everything <= offset.vars})
    capacity = device.max_cluster * device.registers_per_sm * 2  # bytes, in half the registers
    reduced, *others = sorted(kinds, key=lambda axes: (axes not in normalized, fastest not in axes))
    side_by_side = 1 if fastest in reduced else min(NARROWEST_COLUMN // 2, count(frozenset([fastest])))
    overwritten = {m.body.target for m in space.members if m.axes == everything}
    if any(t in overwritten for t, _ in loads):
        is_short = all(extent(axis).value for axis in reduced) and count(reduced) * held <= device.registers_per_sm
        if others or fastest not in reduced or not is_short:
            return "memory that is read and overwritten must fit in registers"
    if others:
        partials = sum(t.dtype.itemsize for m in space.members if m.reduced == others[0] for t, _ in m.writes)
        kept = held if fastest in reduced else side_by_side * max(held, 4)  # a float, if it is computed, not loaded
        static = all(extent(axis).value for axis in reduced)  # what outgrew the registers could not loop
        fits = static and count(reduced) * (kept + partials) <= capacity
        is_promised = not reduced & others[0] and (fastest in reduced or reduced | others[0] == everything)
        if not fits or not is_promised or others[0] in normalized:
            return "one kernel cannot hold both its rows and its columns"
    passes = 1 if count(reduced) * side_by_side * held <= capacity else 2.5
    busy = min(
        count(everything - reduced) / side_by_side * device.max_cluster / device.sms * (2 if passes == 1 else 1), 1
    )
    return LAUNCH + (loaded * passes + stored) / (device.bytes_per_microsecond * busy)


def _ends_rows(space: Space, row: frozenset[Var], blocks: list[frozenset[Var]], hints: Mapping[Var, int]) -> bool:
    """Whether the row has the fastest axis, and each block is a few of the fastest elements."""
    axes = space.in_memory_order(hints).axes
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
