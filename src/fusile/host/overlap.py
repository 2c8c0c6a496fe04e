"""Which tensors share memory with one that is written."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from fusile.ir.ops import span

_STORAGE = Tensor.untyped_storage


class _Place(NamedTuple):
    start: int  # an address
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    number: int

    def width(self, pitch: int | None = None) -> int:
        """In bytes: of all of it, or of the columns that it takes when memory is cut into rows of `pitch`."""
        strides = [0 if pitch and stride * self.itemsize % pitch == 0 else stride for stride in self.strides]
        return span(self.shape, strides) * self.itemsize


def sharing_storage(written: Sequence[Tensor], read: Sequence[Tensor]) -> list[int]:
    """The numbers in `(*written, *read)` of the tensors whose storages may share memory with a written one's.

    This runs on every call, for the thousands of tensors of an optimizer's step, and mostly finds nothing.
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
    """The numbers in `(*written, *read)` of the tensors that may share a byte with another which is written."""
    if not (numbers := sharing_storage(written, read)):
        return frozenset()
    tensors = (*written, *read)
    suspects = ((number, tensors[number]) for number in numbers)
    places = tuple(_Place(t.data_ptr(), t.itemsize, t.shape, t.stride(), number) for number, t in suspects)
    return _overlapping(places, len(written))


@lru_cache(64)  # interleaved tensors are compared in pairs
def _overlapping(places: tuple[_Place, ...], written: int) -> frozenset[int]:
    found: set[int] = set()
    reaching: list[tuple[int, _Place]] = []  # the ends of those that go on past this start
    for b in sorted(place for place in places if all(place.shape)):
        reaching = [(end, a) for end, a in reaching if end > b.start]
        for _, a in reaching:
            if min(a.number, b.number) < written and not _interleave(a, b):
                found.update(one.number for one, other in ((a, b), (b, a)) if other.number < written)
        reaching.append((b.start + b.width(), b))
    return frozenset(found)


def _interleave(a: _Place, b: _Place) -> bool:
    """Whether each keeps to columns of its own, as the chunks of rows do."""
    pitches = (stride * a.itemsize for stride in a.strides if stride)
    return any(a.width(pitch) <= (b.start - a.start) % pitch <= pitch - b.width(pitch) for pitch in pitches)
