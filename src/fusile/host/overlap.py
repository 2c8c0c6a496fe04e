"""Which tensors share memory with one that is written."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from fusile.ir.ops import span

_STORAGE = Tensor.untyped_storage


class _Place(NamedTuple):
    storage: int
    start: int  # in bytes
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    number: int

    def width(self, pitch: int | None = None) -> int:
        """In bytes: of all of it, or of the columns that it takes when memory is cut into rows of `pitch`."""
        strides = [0 if pitch and stride * self.itemsize % pitch == 0 else stride for stride in self.strides]
        return span(self.shape, strides) * self.itemsize


def sharing(written: Sequence[Tensor], read: Sequence[Tensor | None]) -> list[tuple[int, Tensor]]:
    """The tensors in written storages, with their numbers in `(*written, *read)`; none if each has its own."""
    storages = set(map(_STORAGE, written))
    shared = [(k, t) for k, t in enumerate(read, len(written)) if t is not None and _STORAGE(t) in storages]
    return [*enumerate(written), *shared] if shared or len(storages) < len(written) else []


def overlapping(written: Sequence[Tensor], read: Sequence[Tensor | None]) -> frozenset[int]:
    """The numbers of the tensors that may share a byte with another which is written."""
    places = (
        _Place(id(_STORAGE(t)), int(t.storage_offset()) * t.itemsize, t.itemsize, t.shape, t.stride(), k)
        for k, t in sharing(written, read)
    )
    return _overlapping(tuple(places), len(written))


@lru_cache(64)  # interleaved tensors are compared in pairs
def _overlapping(places: tuple[_Place, ...], written: int) -> frozenset[int]:
    found: set[int] = set()
    reaching: list[tuple[tuple[int, int], _Place]] = []  # the ends of those that go on past this start
    for b in sorted(place for place in places if all(place.shape)):
        reaching = [(end, a) for end, a in reaching if end > (b.storage, b.start)]
        for _, a in reaching:
            if min(a.number, b.number) < written and not _interleave(a, b):
                found.update(one.number for one, other in ((a, b), (b, a)) if other.number < written)
        reaching.append(((b.storage, b.start + b.width()), b))
    return frozenset(found)


def _interleave(a: _Place, b: _Place) -> bool:
    """Whether each keeps to columns of its own, as the chunks of rows do."""
    pitches = (stride * a.itemsize for stride in a.strides if stride)
    return any(a.width(pitch) <= (b.start - a.start) % pitch <= pitch - b.width(pitch) for pitch in pitches)
