"""Runs a definition. New inputs are checked against it, and it is translated for their sizes.

There are three levels of caching. A call first tests its inputs against the previous call's, then looks them up by
shapes and strides, and only then translates the definition. Translations that print the same are compiled once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from fusile.distributed.mesh import Sharding
from fusile.errors import DefinitionError, ScheduleError
from fusile.frame_stack import in_one_chunk
from fusile.frontends.nvfuser.execute.profiler import ACTIVE, PythonProfiler
from fusile.frontends.nvfuser.record.declared import DeclaredScalar, DeclaredTensor
from fusile.frontends.nvfuser.record.script import input_text, script_text
from fusile.frontends.nvfuser.record.steps import Definition, Kind, Place, needed
from fusile.frontends.nvfuser.schedule.steps import ScheduleSession
from fusile.frontends.nvfuser.translate.context import OpContext
from fusile.frontends.nvfuser.translate.extents import Extents
from fusile.frontends.nvfuser.translate.fallback import leave_to_aten
from fusile.frontends.nvfuser.translate.translation import Fact, Given, Translation, translate
from fusile.frontends.reproducer import environment_text, reported, save
from fusile.gc_pause import gc_paused
from fusile.host.program import BoxedFunction, LaunchKernel, walk
from fusile.ir.expr import ZERO, Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import is_disjoint
from fusile.options import Options
from fusile.pipeline import Compiled, compile_fusion, compile_schedule
from fusile.runtime.variant import InUse
from fusile.torch_api.launching import same_kinds

DeviceLike = torch.device | int | str | None

REMEMBERED_INPUTS = 4096


@dataclass(frozen=True)
class Prepared:
    """A `Prepared` is one compiled translation, which may serve inputs of many sizes."""

    fusion: Fusion
    compiled: Compiled
    positions: tuple[int, ...] = ()  # this rank's mesh coordinates, which are passed after the user's inputs
    shardings: tuple[Sharding, ...] = ()  # one for each output
    aliased: tuple[int, ...] = ()  # the numbers of the inputs that outputs are written over


@dataclass(frozen=True)
class DispatchEntry:
    """A `DispatchEntry` says what to run for inputs of one set of shapes, strides and types."""

    prepared: Prepared
    run: BoxedFunction
    device: DeviceLike  # the caller's `device` argument
    fits: Callable[..., bool]  # a quick test of other inputs, which may say no to some that do fit
    hints: Mapping[Var, int]  # the values of the size symbols for these inputs

    @cached_property
    def kernels(self) -> list[InUse]:
        """Return the kernel of each segment in the order in which they run, as it is for aligned pointers."""
        compiled = self.prepared.compiled
        hints = {**compiled.hints, **self.hints}
        segments = [node.segment for node in walk(compiled.program.nodes) if isinstance(node, LaunchKernel)]
        found = (compiled.runners[s].in_use(tuple(size.evaluate(hints) for size in s.sizes)) for s in segments)
        return [kernel for kernel in found if kernel]


def flattened(inputs: Iterable[Any]) -> list[Any]:
    """Flatten the inputs, since the integers of a vector may be passed as one list."""
    return [x for given in inputs for x in (given if isinstance(given, (list, tuple)) else (given,))]


def _tensor_key(t: torch.Tensor) -> object:
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), type(t)


class Executor:
    """Like `torch.compile`, an executor treats a size, a stride or a scalar as a constant until a call changes it.

    With `by_hand`, sizes always stay constant, since they determine the numbers of threads and registers.
    """

    def __init__(self, definition: Definition, options: Options, by_hand: bool = False) -> None:
        self.definition, self.by_hand = definition, by_hand
        self.fusion_id = 0  # This names the definition in a profile.
        self._given: list[str] = []  # the latest new inputs, as a reproducer makes them
        steps, given, method = definition.steps, self._given, "manual_execute" if by_hand else "execute"
        script = partial(script_text, steps, given, method, environment_text(options))
        self.options = replace(options, reproduce=cache(partial(save, script)))
        ends = [step.args[0] for step in definition.steps if step.kind is Kind.OUTPUT]
        for name in (*ends, *(name for name, _ in definition.inputs)):
            if definition.orders.get(name, ()) is None:
                raise ScheduleError(f"the allocation domain of {name!r} must only reorder its axes, as strides can")
        self._steps = needed(definition.steps if by_hand else definition.math)
        kinds = [declared for _, declared in definition.inputs]
        self._keys: list[Callable[[Any], object]] = [
            repr if isinstance(d, DeclaredScalar) else _tensor_key for d in kinds
        ]
        self._listed: Callable[[Iterable[Any]], list[Any]] = flattened if repr in self._keys else list
        self._placed = [k for k, d in enumerate(kinds) if isinstance(d, DeclaredTensor) and not d.is_cpu]
        self._entries: dict[object, DispatchEntry] = {}
        self.latest: DispatchEntry | None = None
        self._compiled: dict[object, Prepared] = {}
        self._has_fixed_sizes = by_hand
        self._seen: dict[Fact, object] = {}
        self._varying: set[Fact] = set()
        self._lock = threading.Lock()

    def run(self, inputs: Iterable[Any], device: DeviceLike = None) -> list[torch.Tensor]:
        arguments = self._listed(inputs)
        if profiler := ACTIVE.get():
            return self._profile(profiler, arguments, device)
        entry = self.latest
        if not (entry and entry.device == device and len(arguments) == len(self._keys) and entry.fits(*arguments)):
            entry = self.latest = self.find(arguments, device) or self._enter(arguments, device)
        return entry.run(arguments)

    def _profile(self, profiler: PythonProfiler, inputs: list[Any], device: DeviceLike) -> list[torch.Tensor]:
        began, is_known = time.perf_counter(), self.find(inputs, device) is not None
        entry = self.latest = self.entry(inputs, device)
        _ = entry.kernels  # A new size may need a kernel, whose compilation must not count as its run.
        compile_time_ms = 0 if is_known else (time.perf_counter() - began) * 1e3
        compiled = entry.prepared.compiled
        timed = replace(compiled, run=profiler.timed(compiled, self.fusion_id, compile_time_ms))
        return self._wrapped(replace(entry.prepared, compiled=timed), inputs)(inputs)

    def compare_ranks(self, inputs: Sequence[Any], device: DeviceLike) -> None:
        """Raise if other processes are about to run on inputs that do not fit these.

        One process has nothing to check.
        """

    def entry(self, inputs: Iterable[Any], device: DeviceLike = None) -> DispatchEntry:
        arguments = self._listed(inputs)
        return self.find(arguments, device) or self._enter(arguments, device)

    def find(self, inputs: Sequence[Any], device: DeviceLike) -> DispatchEntry | None:
        try:
            return self._entries.get(self._key(inputs, device))
        except (AttributeError, RuntimeError, TypeError, ValueError):  # `_enter` says what is wrong with them
            return None

    def _key(self, inputs: Sequence[Any], device: DeviceLike) -> object:
        place = device if self._placed else self._device(inputs, device)
        return place, *[key(x) for key, x in zip(self._keys, inputs, strict=True)]

    @in_one_chunk
    def _enter(self, inputs: Sequence[Any], device: DeviceLike) -> DispatchEntry:
        """Check inputs that were not seen before, compile for them if necessary, and remember their entry."""
        place = self._admit(inputs, device)
        with self._lock, gc_paused():
            self._given[:] = map(input_text, inputs)
            translation = self._translate(inputs, place)
            prepared = self._compile(translation, inputs, place)
            fits = same_kinds(inputs) if self._placed and self._listed is list else lambda *_: False
            hints = translation.ctx.extents.hints or {}
            entry = DispatchEntry(prepared, self._wrapped(prepared, inputs), device, fits, hints)
            if len(self._entries) >= REMEMBERED_INPUTS:
                self._entries.clear()
            self._entries[self._key(inputs, device)] = entry
        return entry

    def _wrapped(self, prepared: Prepared, inputs: Sequence[Any]) -> BoxedFunction:
        """Return the function that runs a compiled translation, with what autograd needs for inputs like these."""
        run = self._runner(prepared)
        if prepared.aliased:
            run = _counting_writes(run, prepared.aliased)
        return _detaching(run) if any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs) else run

    def translated(self, inputs: Sequence[Any]) -> Fusion:
        """Check the inputs, and return the fusion that would be compiled for them."""
        return leave_to_aten(self._translate(inputs, self._admit(inputs, None)).fusion())

    def _translate(self, inputs: Sequence[Any], device: torch.device) -> Translation:
        definition, extents = self.definition, Extents({})
        given = Given(self._whole(inputs), self._varies, definition.keyed)

        def start(extents: Extents) -> Translation:
            is_scheduled = self.by_hand or bool(definition.placements)
            context = OpContext(device, extents, self.by_hand, None if is_scheduled else self.options)
            return Translation(context, definition.inputs, definition.orders, given, definition.placements)

        translation = translate(
            (step for step in self._steps if step.kind not in (Kind.SCHEDULE, Kind.QUERY)), start, extents
        )
        for number in translation.aliased:
            if not is_disjoint(inputs[number].shape, inputs[number].stride()):
                raise DefinitionError(f"{self._title(number)} is aliased, but some of its elements share their memory")
        return translation

    def _compile(self, translation: Translation, inputs: Sequence[Any], device: torch.device) -> Prepared:
        """Compile a translation, unless an equal one has been compiled."""
        translated = translation.fusion()
        if (key := (self._identity(translated, inputs), device)) not in self._compiled:
            with reported(self.options):
                self._compiled[key] = replace(
                    self._prepare(translation, translated, inputs), aliased=tuple(translation.aliased)
                )
        return self._compiled[key]

    def _whole(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return the inputs as the definition sees them. A subclass replaces shards by whole tensors."""
        return inputs

    def _identity(self, translated: Fusion, inputs: Sequence[Any]) -> object:
        return str(translated)

    def _prepare(self, translation: Translation, translated: Fusion, inputs: Sequence[Any]) -> Prepared:
        fusion = leave_to_aten(translated)
        if self.by_hand and not any(ZERO in t.shape for t in translated.consumers):
            return Prepared(
                fusion, compile_schedule(ScheduleSession(fusion, translation).replay(self._steps), self.options)
            )
        return Prepared(fusion, compile_fusion(fusion, translation.ctx.extents.hints or {}, self.options, checked=True))

    def _runner(self, prepared: Prepared) -> BoxedFunction:
        return prepared.compiled.run

    def _varies(self, fact: Fact, value: object) -> bool:
        """Note the current value of a size, a stride or a scalar, and return whether it must be a run-time argument."""
        number, kind, _ = fact
        is_uploaded = kind == "value" and number not in self.definition.keyed
        if self._seen.setdefault(fact, value) != value and (is_uploaded or not self._has_fixed_sizes):
            self._varying.add(fact)
            if is_uploaded:
                self._keys[number] = type
        return fact in self._varying

    # What the inputs must be

    def _title(self, number: int) -> str:
        return f"input {number} ({self.definition.inputs[number][0]!r})"

    def _contradictions(self, number: int, x: object) -> Iterator[str]:
        return self.definition.inputs[number][1].contradictions(x)

    def _admit(self, inputs: Sequence[Any], device: DeviceLike) -> torch.device:
        """Raise DefinitionError unless the inputs fit the definition, and return the device to run on."""
        if len(inputs) != len(self.definition.inputs):
            raise DefinitionError(f"the definition has {len(self.definition.inputs)} inputs, but got {len(inputs)}")
        for number, x in enumerate(inputs):
            if problem := next(self._contradictions(number, x), None):
                raise DefinitionError(f"{self._title(number)} {problem}")
        whole = self._whole(inputs)

        def sized(place: Place | int) -> tuple[int, str]:
            if isinstance(place, int):
                return place, str(place)
            size = whole[place[0]].size(place[1])
            return size, f"axis {place[1]} of {self._title(place[0])}, which has size {size}"

        for tie in self.definition.ties:
            (a, first), (b, second) = map(sized, tie)
            if a != b:
                raise DefinitionError(f"the ops of the definition need {first}, to be as long as {second}")
        return self._device(inputs, device)

    def _device(self, inputs: Sequence[Any], asked: DeviceLike) -> torch.device:
        emulated = self.options.target == "emulator"
        if isinstance(asked, int):
            asked = torch.device("cuda", asked)
        device = None if asked is None else torch.device(asked)
        owner = "the argument `device`"
        for number in self._placed:
            found = inputs[number].device
            if found.type != "cuda" and not (found.type == "cpu" and emulated):
                hint = "; FUSILE_TARGET=emulator runs kernels on the CPU" if found.type == "cpu" else ""
                raise DefinitionError(f"{self._title(number)} must be on a GPU, but is on the device {found}{hint}")
            if device is not None and (device.type != found.type or device.index not in (None, found.index)):
                raise DefinitionError(f"{self._title(number)} is on the device {found}, but {owner} is {device}")
            device, owner = found, f"that of {self._title(number)}"
        device = device or torch.device("cpu" if emulated else "cuda")
        if device.type == "cpu" and emulated:
            return device
        if device.type != "cuda" or not torch.cuda.is_available():
            raise DefinitionError(f"a definition cannot run on the device {device}; it needs a GPU or the emulator")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _counting_writes(run: BoxedFunction, aliased: Sequence[int]) -> BoxedFunction:
    """Wrap `run` to bump the version counters of overwritten inputs, so that autograd notices if it saved one."""

    def counted(inputs: list[Any]) -> list[Any]:
        torch.autograd.graph.increment_version([inputs[number] for number in aliased])
        return run(inputs)

    return counted


def _detaching(run: BoxedFunction) -> BoxedFunction:
    """Wrap `run` to detach its inputs.

    Otherwise autograd would record the part that library calls and views compute.
    """
    return lambda inputs: run([x.detach() if isinstance(x, torch.Tensor) else x for x in inputs])
