"""Runs a definition whose tensors are divided among streams or devices."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusile.distributed.chunking import Chunking, in_chunks
from fusile.distributed.mesh import Sharding, ranks_of
from fusile.distributed.sharding import shard
from fusile.distributed.transfers import with_one_draw
from fusile.distributed.world import Communicator, compare_notes
from fusile.errors import DefinitionError, ScheduleError
from fusile.frontends.nvfuser.execute.executor import DeviceLike, Executor, Prepared
from fusile.frontends.nvfuser.record.declared import DeclaredTensor
from fusile.frontends.nvfuser.record.steps import Definition, Kind
from fusile.frontends.nvfuser.schedule.placement import Placement
from fusile.frontends.nvfuser.translate.fallback import leave_to_aten
from fusile.frontends.nvfuser.translate.translation import Translation
from fusile.host.program import BoxedFunction
from fusile.ir.expr import const
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.options import Options
from fusile.pipeline import compile_fusion

_FAULT = "!"  # begins the note of a rank whose inputs are wrong


def executor_for(definition: Definition, options: Options, by_hand: bool = False) -> Executor:
    if not definition.placements:
        return Executor(definition, options, by_hand)
    if by_hand and definition.binds_threads:
        raise ScheduleError("kernels on streams or meshes are scheduled automatically; bind no threads, or use execute")
    return (ShardedExecutor if definition.meshes else ChunkedExecutor)(definition, options)


class ChunkedExecutor(Executor):
    """Runs a definition in which some axes are bound to streams."""

    def __init__(self, definition: Definition, options: Options) -> None:
        super().__init__(definition, options)
        self._has_fixed_sizes = True
        self._results = [step.args[0] for step in definition.steps if step.kind is Kind.OUTPUT and step.args[1] is None]

    def _prepare(self, translation: Translation, translated: Fusion, inputs: Sequence[Any]) -> Prepared:
        fusion = in_chunks(leave_to_aten(translated), dict(self._chunkings(translation, translated)))
        return Prepared(fusion, compile_fusion(fusion, {}, self.options, checked=True))

    def _placed_tensors(self, translation: Translation, translated: Fusion) -> Iterator[tuple[Tensor, Placement]]:
        """Yield each placed tensor with its placement.

        An intermediate tensor stores one element of an expanded axis, so only an input or an output can be cut along
        one.
        """
        definition = self.definition
        for name, placement in definition.placements.items():
            if value := translation.values.get(name):
                sharding, chunking = placement.sharding, placement.chunking
                real = [k for k, n in enumerate(value.t.shape) if n is value.shape[k]]
                sharding = sharding and replace(
                    sharding, _axes=tuple(pair for pair in sharding._axes if pair[1] in real)
                )
                yield value.t, Placement(sharding, chunking if chunking and chunking.axis in real else None)
        ends = zip((*self._results, *dict(definition.inputs)), (*translated.outputs, *translated.inputs), strict=True)
        for name, t in ends:
            if name in definition.placements and isinstance(t, Tensor):
                yield t, definition.placements[name]

    def _chunkings(self, translation: Translation, translated: Fusion) -> Iterator[tuple[Tensor, Chunking]]:
        return ((t, p.chunking) for t, p in self._placed_tensors(translation, translated) if p.chunking)


class ShardedExecutor(ChunkedExecutor):
    """Runs a definition on a mesh. Its inputs are shards, and the ranks check that these agree before each run."""

    def __init__(self, definition: Definition, options: Options) -> None:
        super().__init__(definition, options)
        self._world = Communicator.instance()
        ranks = {rank for mesh in definition.meshes for rank in ranks_of(mesh)}
        if ranks != set(range(size := self._world.size())):
            meshes = " and ".join(map(repr, definition.meshes))
            raise ScheduleError(f"the world has the ranks 0 to {size - 1}, but the definition has {meshes}")
        if len(definition.meshes) > 1 and any(placement.chunking for placement in definition.placements.values()):
            raise ScheduleError("a definition with streams can have only one mesh")
        self._shardings = [definition.sharding_of(name) for name, _ in definition.inputs]
        for number, sharding in enumerate(self._shardings):
            if sharding and isinstance(declared := definition.inputs[number][1], DeclaredTensor):
                _check_division(self._title(number), declared.shape, sharding)
        self._digest = hashlib.sha256(definition.structure.encode()).hexdigest()[:8]
        self._agreed: set[str] = set()
        sizes = (n for _, declared in definition.inputs if isinstance(declared, DeclaredTensor) for n in declared.shape)
        self._is_static = -1 not in sizes and not definition.keyed

    def run(self, inputs: Iterable[Any], device: DeviceLike = None) -> list[torch.Tensor]:
        self.compare_ranks(arguments := self._listed(inputs), device)
        return super().run(arguments, device)

    def compare_ranks(self, inputs: Sequence[Any], device: DeviceLike) -> None:
        """Compare the inputs' shapes among ranks, even if they ran before: another rank may have other known shapes."""
        if not self._is_settled:
            self._agree(self._note(inputs, device))

    @property
    def _is_settled(self) -> bool:
        """Return whether the ranks have agreed on the only shapes that the definition accepts."""
        return self._is_static and bool(self._agreed)

    def _admit(self, inputs: Sequence[Any], device: DeviceLike) -> torch.device:
        if not self._is_settled and (note := self._note(inputs, device)) not in self._agreed:
            self._agree(note)
        return super()._admit(inputs, device)

    def _note(self, inputs: Sequence[Any], device: DeviceLike) -> str:
        """Return what this rank tells the others: the shapes of its inputs, or the reason why they are wrong."""
        try:
            if not self.find(inputs, device):
                super()._admit(inputs, device)
        except DefinitionError as error:
            return f"{_FAULT}{error}"
        shapes = [list(inputs[k].shape) for k in self._placed]
        return f"{shapes + [inputs[k] for k in sorted(self.definition.keyed)]} for the definition {self._digest}"

    def _agree(self, note: str) -> None:
        notes = compare_notes(self._world, note)
        for rank, other in enumerate(notes):
            if other.startswith(_FAULT):
                raise DefinitionError(f"on rank {rank}, {other.removeprefix(_FAULT)}")
        if len(notes) > 1:
            rank = next((k for k, other in enumerate(notes) if other != notes[0]), -1)
            raise DefinitionError(
                f"all ranks need shards of one shape, but rank 0 has {notes[0]}, and rank {rank} {notes[rank]}"
            )
        self._agreed.add(note)

    def _contradictions(self, number: int, x: object) -> Iterator[str]:
        declared, sharding = self.definition.inputs[number][1], self._shardings[number]
        if not sharding or not sharding._axes or not isinstance(declared, DeclaredTensor):
            return declared.contradictions(x)
        shape = tuple(n if n < 0 else n // sharding._count(k) for k, n in enumerate(declared.shape))
        cuts = " and ".join(f"axis {k} in {sharding._count(k)}" for k in dict.fromkeys(k for _, k in sharding._axes))
        return (
            f"is a shard, with {cuts}; as such it {problem}"
            for problem in replace(declared, shape=shape).contradictions(x)
        )

    def _whole(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return meta tensors with the shapes of the whole inputs, which are the same on all ranks.

        An axis that is sharded never counts as expanded, since two expanded shards may still hold different values.
        """
        found = list(inputs)
        for number in self._placed:
            declared, sharding = self.definition.inputs[number][1], self._shardings[number]
            assert isinstance(declared, DeclaredTensor)
            shape = [n * sharding._count(k) if sharding else n for k, n in enumerate(inputs[number].shape)]
            cut = dict(sharding._axes).values() if sharding else ()
            flags = (True if k in cut else flag for k, flag in zip(declared.order, declared.contiguity, strict=True))
            found[number] = replace(declared, contiguity=tuple(flags)).example(shape, "meta")
        return found

    def _identity(self, translated: Fusion, inputs: Sequence[Any]) -> object:
        return str(translated), *(inputs[number].stride() for number in self._placed)

    def _prepare(self, translation: Translation, translated: Fusion, inputs: Sequence[Any]) -> Prepared:
        if translation.ctx.draws_in_a_library:
            raise DefinitionError("attention with dropout cannot run on a mesh: each rank would draw other numbers")
        given = {t: p.sharding for t, p in self._placed_tensors(translation, translated) if p.sharding}
        for t, sharding in given.items():
            _check_division(t, [n.hi for n in t.shape], sharding)
        self._check_aliases(translated)
        given = given or dict.fromkeys(translated.consumers, Sharding(self.definition.meshes[0]))
        strides = [tuple(map(const, x.stride())) for x in inputs if isinstance(x, torch.Tensor)]
        whole = with_one_draw(translated, translation.ctx.seed, self._world) if translation.ctx.seed else translated
        asked = dict(self._chunkings(translation, translated))
        sharded = shard(whole, given, {t: c.axis for t, c in asked.items()}, strides, self._world)
        chunkings = {new: c for t, c in asked.items() for new in sharded.versions.get(t, ())}
        fusion = in_chunks(leave_to_aten(sharded.fusion), chunkings)
        compiled = compile_fusion(fusion, sharded.positions, self.options, checked=True)
        return Prepared(fusion, compiled, tuple(sharded.positions.values()), sharded.shardings)

    def _runner(self, prepared: Prepared) -> BoxedFunction:
        return lambda inputs: prepared.compiled.run([*inputs, *prepared.positions])

    def _check_aliases(self, translated: Fusion) -> None:
        """Raise unless each output that is written over an input has that input's sharding."""
        for name, t in zip(self._results, translated.outputs, strict=True):
            if t in translated.inputs and (asked := self.definition.sharding_of(name)):
                actual = self._shardings[number := translated.inputs.index(t)] or Sharding(asked.mesh)
                if asked != actual:
                    raise ScheduleError(f"{name!r} is {asked}, but is written to {self._title(number)}: {actual}")


def _check_division(title: object, shape: Sequence[int], sharding: Sharding) -> None:
    for _, k in sharding._axes:
        if shape[k] > 0 and shape[k] % (count := sharding._count(k)):
            raise DefinitionError(
                f"axis {k} of {title} has size {shape[k]}, which {count} devices cannot share evenly; "
                "a definition has the shapes of whole tensors"
            )
