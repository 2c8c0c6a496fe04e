"""Finds, at run time, the tensors whose memory overlaps that of a tensor which is written.

A cheap test on storages comes first. Only tensors that share a storage are then compared by their addresses and
strides.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from fusile.ir.ops import span

_STORAGE = Tensor.untyped_storage
_ADDRESS = Tensor.data_ptr


class _Layout(NamedTuple):
    start: int  # the address of the first element
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    number: int

    def width(self, pitch: int | None = None) -> int:
        """Return the number of bytes that the tensor spans.

        With `pitch`, memory is viewed as rows of that many bytes, and the result is the width of the columns that the
        tensor occupies. For float32 `x[:, :3]` with 8 elements in a row of `x`, a pitch of 32 gives 12.
        """
        strides = [0 if pitch and stride * self.itemsize % pitch == 0 else stride for stride in self.strides]
        return span(self.shape, strides) * self.itemsize


def sharing_storage(written: Sequence[Tensor], read: Sequence[Tensor]) -> list[int]:
    """Return the positions in `(*written, *read)` of the tensors whose storage may overlap a written tensor's.

    This runs on every call, for up to thousands of tensors in an optimizer's step, and it usually finds nothing.
    """
    storages = [*map(_STORAGE, written), *map(_STORAGE, read)]
    # A storage that can be resized owns its memory. One from NumPy or DLPack cannot, and may lie inside any other.
    if all(map(UntypedStorage.resizable, storages)):
        changed = set(storages[: len(written)])
        if len(changed) == len(written) and changed.isdisjoint(storages[len(written) :]):
            return []
    starts, lengths = tuple(map(UntypedStorage.data_ptr, storages)), tuple(map(UntypedStorage.nbytes, storages))
    return _intersecting(starts, lengths, len(written))


@lru_cache(64)
def _intersecting(starts: tuple[int, ...], lengths: tuple[int, ...], written: int) -> list[int]:
    """Group the address ranges that overlap, and return the members of each group that holds a written one."""
    runs: list[list[int]] = []  # each holds storages whose addresses overlap one another's
    end = 0
    for start, length, number in sorted(zip(starts, lengths, range(len(starts)), strict=True)):
        if start == 0:  # it has no memory
            continue
        if start >= end:
            runs.append([])
        runs[-1].append(number)
        end = max(end, start + length)
    return [number for run in runs if len(run) > 1 and min(run) < written for number in run]


def overlapping(written: Sequence[Tensor], read: Sequence[Tensor]) -> frozenset[int]:
    """Return the positions in `(*written, *read)` of the tensors that may share a byte with another, written one."""
    if not (numbers := sharing_storage(written, read)):
        return frozenset()
    tensors = (*written, *read)
    suspects = ((number, tensors[number]) for number in numbers)
    layouts = tuple(_Layout(t.data_ptr(), t.itemsize, t.shape, t.stride(), number) for number, t in suspects)
    return _overlapping(layouts, len(written))


class RepeatedOverlapTest:
    """Says whether `overlapping` finds anything, for tensors that have the same sizes and strides in every call.

    Only their addresses can then change the answer, and those are quicker to read than their storages.
    """

    def __init__(self) -> None:
        self._apart: list[int] = []  # The last time that nothing overlapped, the tensors had these addresses.

    def __call__(self, written: Sequence[Tensor], read: Sequence[Tensor]) -> bool:
        addresses = [*map(_ADDRESS, written), *map(_ADDRESS, read)]
        if addresses != self._apart:
            if overlapping(written, read):
                return True
            self._apart = addresses
        return False


@lru_cache(64)  # cached, because interleaved tensors are compared pair by pair
def _overlapping(layouts: tuple[_Layout, ...], written: int) -> frozenset[int]:
    found: set[int] = set()
    reaching: list[tuple[int, _Layout]] = []  # the earlier tensors that extend past b's start, with their ends
    for b in sorted(layout for layout in layouts if all(layout.shape)):
        reaching = [(end, a) for end, a in reaching if end > b.start]
        for _, a in reaching:
            if min(a.number, b.number) < written and not _interleave(a, b):
                if b.number < written:
                    found.add(a.number)
                if a.number < written:
                    found.add(b.number)
        reaching.append((b.start + b.width(), b))
    return frozenset(found)


def _interleave(a: _Layout, b: _Layout) -> bool:
    """Return whether two tensors with overlapping spans use different columns, as `x[:, :4]` and `x[:, 4:]` do."""
    pitches = (stride * a.itemsize for stride in a.strides if stride)
    return any(a.width(pitch) <= (b.start - a.start) % pitch <= pitch - b.width(pitch) for pitch in pitches)
