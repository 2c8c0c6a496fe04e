"""Converts between a definition's shards and PyTorch's tensors, which may be whole tensors or DTensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fusile.distributed.mesh import MESH_AXES, DeviceMesh, Sharding
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.api.handles import TensorView
from fusile.frontends.nvfuser.execute.executor import Executor, flattened
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.frontends.nvfuser.schedule.placement import Placement
from fusile.host.tensors import unexpanded
from fusile.options import Options
from fusile.torch_api.distributed import arrived

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """Return this rank's part of a whole tensor, as the schedule shards `tv`.

    The part keeps the tensor's axis order in memory and its expanded axes.
    """
    sharding = tv._record.placed_definition().sharding_of(tv)
    if not sharding or not sharding._axes:
        return tensor
    part = sharding._part_of(tensor)
    return part[unexpanded(part.stride())].clone().expand_as(part)


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Iterable[Any]) -> list[DTensor]:
    """Run a definition on DTensors, and return DTensors.

    An input that has no mesh in the schedule is sharded like its DTensor. A plain tensor counts as replicated.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    given = flattened(in_dtensors)
    found = {number: x for number, x in enumerate(given) if isinstance(x, DTensor)}
    if not found:
        raise DefinitionError("no input is a DTensor; use execute")
    key = tuple((number, x.device_mesh, x.placements) for number, x in found.items())
    if key not in fd._by_placements:
        actual = {number: _sharding(number, x) for number, x in found.items()}
        meshes = {actual[number].mesh: x.device_mesh for number, x in found.items()}
        fd._by_placements[key] = _executor(fd, actual), meshes
    executor, meshes = fd._by_placements[key]
    inputs = [arrived(x.to_local() if isinstance(x, DTensor) else x) for x in given]
    prepared = executor.entry(inputs).prepared
    shardings = prepared.shardings
    if stranger := next((s.mesh for s in shardings if s.mesh not in meshes), None):
        raise DefinitionError(f"an output lies on {stranger}, which no input DTensor has; use execute")
    # A DTensor has a version counter of its own. The executor bumps only that of its shard.
    torch.autograd.graph.increment_version([found[number] for number in prepared.aliased if number in found])
    results = []
    for local, sharding in zip(executor.run(inputs), shardings, strict=True):
        axes = map(dict(sharding._axes).get, MESH_AXES[-len(sharding.mesh.shape) :])
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        results.append(DTensor.from_local(local, meshes[sharding.mesh], placements))
    return results


def _sharding(number: int, x: DTensor) -> Sharding:
    from torch.distributed.tensor import Replicate, Shard

    if others := [p for p in x.placements if type(p) not in (Replicate, Shard)]:
        raise DefinitionError(f"input {number} is {others[0]!r}; redistribute it to Shard or Replicate first")
    named = zip(MESH_AXES[-x.device_mesh.ndim :], x.placements, strict=True)
    axes = tuple((name, p.dim % x.ndim) for name, p in named if isinstance(p, Shard))
    return Sharding(DeviceMesh(x.device_mesh.mesh), axes)


def _executor(fd: FusionDefinition, shardings: dict[int, Sharding]) -> Executor:
    definition = fd.fusion._complete()
    placements = dict(definition.placements)
    for number, (name, _) in enumerate(definition.inputs):
        placement, actual = placements.get(name, Placement()), shardings.get(number)
        if placement.sharding and placement.sharding != (actual or Sharding(placement.sharding.mesh)):
            raise DefinitionError(
                f"input {number} ({name!r}) is scheduled as {placement.sharding}, but is {actual or 'whole'}"
            )
        if actual:
            placements[name] = replace(placement, sharding=actual)
    return executor_for(replace(definition, placements=placements), Options.parse())
