"""Which tensors share memory with one that is written."""

from collections.abc import Sequence

from torch import Tensor

from fusile.ir.ops import span

_STORAGE = Tensor.untyped_storage


def overlapping(written: Sequence[Tensor], read: Sequence[Tensor | None]) -> set[int]:
    """The numbers, in `(*written, *read)`, of the tensors that may share a byte with another which is written."""
    storages, count = set(map(_STORAGE, written)), len(written)
    shared = [(k, t) for k, t in enumerate(read, count) if t is not None and _STORAGE(t) in storages]
    found: set[int] = set()
    if not shared and len(storages) == count:
        return found
    tensors = dict((*enumerate(written), *shared))
    reaching: list[tuple[tuple[int, int], int]] = []  # the ends of the tensors that go on past this start
    for storage, start, k in sorted((id(_STORAGE(t)), _start(t), k) for k, t in tensors.items() if t.numel()):
        t, reaching = tensors[k], [(end, j) for end, j in reaching if end > (storage, start)]
        for _, j in reaching:
            if min(j, k) < count and not _interleave(tensors[j], t):
                found.update(one for one, other in ((j, k), (k, j)) if other < count)
        reaching.append(((storage, start + _bytes(t)), k))
    return found


def _start(t: Tensor) -> int:
    return int(t.storage_offset()) * t.itemsize


def _bytes(t: Tensor) -> int:
    return t.nbytes if t.is_contiguous() else span(t.shape, t.stride()) * t.itemsize


def _interleave(a: Tensor, b: Tensor) -> bool:
    """Whether, with memory cut into rows of some pitch, each keeps to columns of its own, as the chunks of a row do."""

    def width(t: Tensor, pitch: int) -> int:
        return span(t.shape, [stride if stride * t.itemsize % pitch else 0 for stride in t.stride()]) * t.itemsize

    pitches = (stride * a.itemsize for stride in a.stride() if stride)
    return any(width(a, pitch) <= (_start(b) - _start(a)) % pitch <= pitch - width(b, pitch) for pitch in pitches)
