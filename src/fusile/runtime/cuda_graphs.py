"""Implements the option `cuda_graphs`, which records a program's launches as a CUDA graph and replays them.

Results are copied out of a recording's memory, so they are ordinary tensors that no later call overwrites.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fusile.host.program import BoxedFunction
from fusile.host.tensors import allocator
from fusile.ir.dtypes import C_NAMES
from fusile.ir.ops import span
from fusile.targets.cuda.graphs import GraphRecorder
from fusile.torch_api.recording import copy_each, is_dense

# These limits apply to each program.
MOST_RECORDINGS = 64
MOST_BYTES = 2 << 30  # the inputs and results that its recordings keep allocated
REMEMBERED_KEYS = 512
PATIENCE = 8  # If there is no room, a key that comes this many times in a row replaces the oldest recordings.

# These estimates of the host's time decide whether a replay is faster than the launches.
LAUNCH_MICROSECONDS = 6
REPLAY_MICROSECONDS = 10
COPY_MICROSECONDS = 2

_LEAST_FOR_FOREACH = 4  # fewer copies than this are quicker one by one than as one multi-tensor launch
_DATA_PTR = Tensor.data_ptr

# Recordings share memory, so nothing may come between a replay and its copies.
_LOCK = threading.RLock()


@dataclass(frozen=True)
class Signature:
    """A `Signature` says how a recording treats each argument and result, by position. Other arguments are unused."""

    in_place: Sequence[int] = ()  # tensors that are used where they lie
    copied: Sequence[int] = ()  # tensors that are copied into the recording's buffers
    measured: Sequence[int] = ()  # tensors whose shape or strides may vary
    numbers: Sequence[int] = ()
    scalars: Sequence[int] = ()  # tensors on the host, whose one value becomes part of a launch
    fresh: Sequence[int] = ()  # the results that are no views of an argument


class Replayer:
    """Stands in for `run`, and may be called from any thread.

    A call's key consists of all that a CUDA graph has built in: the stream, the addresses that are used in place,
    shapes, strides and scalars. The first call with a key runs normally, the second is recorded, and later ones replay.
    """

    def __init__(self, run: BoxedFunction, launches: int, signature: Signature, recorder: GraphRecorder) -> None:
        self.run, self.launches, self.signature, self.recorder = run, launches, signature, recorder
        self.recordings: dict[object, Recording] = {}
        self._in_place = [i in signature.in_place for i in range(max(signature.in_place, default=-1) + 1)]
        self._copied_bytes: dict[object, list[int]] = {}  # for each key that a thread has run
        self._failed = False
        self._missed: object = None  # The last so many calls had this key, and found no recording.
        self._misses = 0

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if (stream := self.recorder.stream()) is None:
            return self.run(arguments)
        signature = self.signature
        key = (
            stream,
            *map(_DATA_PTR, compress(arguments, self._in_place)),
            *[(t := arguments[i]) is not None and (t.shape, t.stride()) for i in signature.measured],
            # As text, a NaN equals itself and the two zeros differ.
            *[repr(arguments[i]) for i in signature.numbers],
            *[repr(arguments[i].item()) for i in signature.scalars],
        )
        if recording := self.recordings.get(key):
            self._missed = None
            return recording(arguments)
        self._misses, self._missed = (self._misses + 1 if key == self._missed else 1), key
        if self._failed:
            return self.run(arguments)
        # Libraries make their handles on a thread's first use, which a capture does not allow.
        visit = key, threading.get_ident()
        if (sizes := self._copied_bytes.get(visit)) is None:
            return self._first_run(visit, arguments)
        recorded = self._record(key, sum(sizes), arguments) if self._pays(sizes) else None
        return (recorded or self.run)(arguments)

    def _first_run(self, visit: object, arguments: list[Any]) -> list[Any]:
        """Run the program, and note the sizes of the inputs and results that a replay would have to copy."""
        sizes = [_span(t) * t.itemsize for i in self.signature.copied if (t := arguments[i]) is not None]
        results = self.run(arguments)
        storages = {t.untyped_storage() for i in self.signature.fresh if (t := results[i]) is not None}
        if len(self._copied_bytes) >= REMEMBERED_KEYS:
            self._copied_bytes.clear()
        self._copied_bytes[visit] = sizes + [storage.nbytes() for storage in storages]
        return results

    def _pays(self, sizes: list[int]) -> bool:
        """Return whether a replay, with copies of these many bytes, is estimated to be faster than the launches."""
        copies = COPY_MICROSECONDS * len(sizes) + 2 * sum(sizes) / self.recorder.bytes_per_microsecond
        return REPLAY_MICROSECONDS + copies < LAUNCH_MICROSECONDS * self.launches

    def _has_room(self, size: int) -> bool:
        held = sum(recording.held for recording in self.recordings.values())
        return len(self.recordings) < MOST_RECORDINGS and held + size <= MOST_BYTES

    def _record(self, key: object, size: int, arguments: list[Any]) -> BoxedFunction | None:
        with _LOCK:
            # Each call of `generate()` has its cache at new addresses, so old recordings must give way.
            while self._misses >= PATIENCE and size <= MOST_BYTES and not self._has_room(size):
                del self.recordings[next(iter(self.recordings))]
            if self._has_room(size) and not self._failed and key not in self.recordings:
                try:
                    self.recordings[key] = Recording(self.run, arguments, self.signature.copied, self.recorder, size)
                except Exception as error:
                    self._failed = True
                    warn_unrecorded(f"its capture failed with {type(error).__name__}: {error}")
            return self.recordings.get(key)


def warn_unrecorded(reason: str) -> None:
    warnings.warn(f"Fusile runs a graph without CUDA graphs, because {reason}", stacklevel=1)


class Recording:
    """A `Recording` is one captured CUDA graph, with the buffers through which its inputs and results are copied.

    It keeps no argument alive. A call finds it only if that call's in-place tensors lie at the recorded addresses.
    """

    def __init__(
        self, run: BoxedFunction, arguments: list[Any], copied: Sequence[int], recorder: GraphRecorder, held: int
    ) -> None:
        self.held = held  # Its buffers take this many bytes.
        self._allocate = allocator(recorder.device)
        self._copied = [i for i in copied if arguments[i] is not None]
        # A tensor with gaps or overlaps is copied as the stretch of memory that it spans.
        self._spans = {i: _span(arguments[i]) for i in self._copied if not is_dense(arguments[i])}
        given = list(arguments)
        with torch.inference_mode(False):  # later calls may write these in any mode
            for i in self._copied:
                given[i] = self._allocate(tuple(given[i].shape), given[i].stride(), given[i].dtype)
            self._buffers = self._as_copied(given)
        self._replay, results = recorder.capture(run, list(given))

        self._sources = _covers(results, given)
        self._layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in self._sources]
        self._copy_in, self._copy_out = _copier(self._buffers), _copier(self._sources)
        known = [(k, t) for k, t in enumerate(given + self._sources) if isinstance(t, Tensor) and _is_strided(t)]
        places = {id(t): k for k, t in known}
        bases = {t.untyped_storage(): (k, t) for k, t in known}

        # A replay builds one list of values: its arguments, then its copies of the graph's result buffers, and then the
        # views and constants that `_makers` derive from those. `_results` picks the results from that list.
        self._makers: list[Callable[[list[Any]], Any]] = []
        for result in results:
            if id(result) not in places:
                places[id(result)] = len(given) + len(self._sources) + len(self._makers)
                is_tensor = isinstance(result, Tensor)
                self._makers.append(_view(result, *bases[result.untyped_storage()]) if is_tensor else _constant(result))
        self._results = [places[id(result)] for result in results]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        inputs = self._as_copied(arguments)
        with _LOCK:
            self._copy_in(self._buffers, inputs)
            self._replay()
            copies = [self._allocate(*layout) for layout in self._layouts]
            self._copy_out(copies, self._sources)
        values = arguments + copies
        arguments.clear()
        values += [make(values) for make in self._makers]
        return [values[k] for k in self._results]

    def _as_copied(self, arguments: list[Any]) -> list[Tensor]:
        """Return the copied arguments. One that is not dense is replaced by the flat range of memory that it spans."""
        spans = self._spans
        return [arguments[i].as_strided((spans[i],), (1,)) if i in spans else arguments[i] for i in self._copied]


def _is_strided(t: Tensor) -> bool:
    return t.layout == torch.strided


def _span(t: Tensor) -> int:
    return span(t.shape, t.stride())


def _covers(results: list[Any], arguments: list[Any]) -> list[Tensor]:
    """Return one dense tensor over each storage that holds results but no argument. It is a result if one fits."""
    given = {t.untyped_storage() for t in arguments if isinstance(t, Tensor) and _is_strided(t)}
    covers: dict[object, Tensor] = {}
    for t in results:
        if isinstance(t, Tensor) and (storage := t.untyped_storage()) not in given:
            if t.nbytes == storage.nbytes() and is_dense(t):
                covers[storage] = t
            elif storage not in covers:
                covers[storage] = t.new_empty(0).set_(storage)
    return list(covers.values())


def _constant(value: object) -> Callable[[list[Any]], object]:
    return lambda _: value


def _view(like: Tensor, place: int, base: Tensor) -> Callable[[list[Any]], Tensor]:
    """Return a function that rebuilds the view `like` of `base` on a replay's own tensor, which is `values[place]`."""
    shape, strides, dtype = like.shape, like.stride(), like.dtype
    start = int(like.storage_offset()) * dtype.itemsize - int(base.storage_offset()) * base.itemsize

    def make(values: list[Any]) -> Tensor:
        t: Tensor = values[place]
        offset = (t.storage_offset() * t.itemsize + start) // dtype.itemsize
        if t.dtype == dtype:
            return t.as_strided(shape, strides, offset)
        return t.new_empty(0, dtype=dtype).set_(t.untyped_storage(), offset, shape, strides)

    return make


def _copier(like: list[Tensor]) -> Callable[[list[Tensor], list[Tensor]], None]:
    """Return a function that copies between two lists of tensors like these, with one launch for many of one type."""
    by_type: dict[torch.dtype, list[int]] = {}
    for k, t in enumerate(like):
        by_type.setdefault(t.dtype, []).append(k)
    groups = [group for dtype, group in by_type.items() if len(group) >= _LEAST_FOR_FOREACH and dtype in C_NAMES]
    singles = sorted(set(range(len(like))).difference(*groups))

    def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in groups:
            copy_each([targets[k] for k in group], [sources[k] for k in group])
        for k in singles:
            targets[k].copy_(sources[k])

    return copy
