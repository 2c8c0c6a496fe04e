"""Device meshes and shardings say which ranks hold a tensor, and which part of it each one has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusile.distributed.world import Communicator
from fusile.errors import DefinitionError, ScheduleError

MESH_AXES = ("mesh_z", "mesh_y", "mesh_x")  # the names of a mesh's last three axes


class DeviceMesh:
    """A mesh is an array of ranks with one to three axes. `mesh_x` is the last axis, and ranks ascend along each."""

    def __init__(self, devices: torch.Tensor | Sequence[Any]) -> None:
        try:
            ranks = torch.as_tensor(list(devices) if isinstance(devices, range) else devices, device="cpu").clone()
        except (TypeError, ValueError, RuntimeError):
            ranks = torch.empty(0)
        if ranks.dtype not in (torch.int32, torch.int64) or not ranks.numel() or not 1 <= ranks.dim() <= 3:
            raise ScheduleError(f"a mesh is an array of ranks with one to three axes, not {devices!r}")
        self._array, self._ranks = ranks, tuple(ranks.flatten().tolist())
        if min(self._ranks) < 0 or len(set(self._ranks)) < self.size:
            raise ScheduleError(f"the ranks of a mesh must be distinct and not negative, but are {ranks.tolist()}")
        if any((ranks.diff(dim=axis) < 0).any() for axis in range(ranks.dim())):
            raise ScheduleError(f"the ranks of a mesh must ascend along each axis, but are {ranks.tolist()}")

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def size(self) -> int:
        return len(self._ranks)

    def shard_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """Return this rank's part of `tensor`, with `axis` sharded on `mesh_x`. If `axis` is -1, return all of it."""
        sharding = Sharding(self) if axis == -1 else Sharding(self, (("mesh_x", axis),))
        return sharding._part_of(tensor).contiguous()

    def __repr__(self) -> str:
        return f"multidevice.DeviceMesh({self._array.tolist()})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and (self._ranks, self.shape) == (other._ranks, other.shape)

    def __hash__(self) -> int:
        return hash(self._ranks)


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return mesh._ranks


def extent(mesh: DeviceMesh, name: str) -> int | None:
    """Return the length of the named mesh axis, or None if the mesh has no such axis."""
    return dict(zip(MESH_AXES[::-1], mesh.shape[::-1], strict=False)).get(name)


def rows(mesh: DeviceMesh, name: str) -> list[tuple[int, ...]]:
    """Return the groups of ranks that differ only along one axis: [[0, 1], [2, 3]] gives (0, 2), (1, 3) for mesh_y."""
    return list(map(tuple, mesh._array.movedim(MESH_AXES.index(name) - 3, -1)[None].flatten(0, -2).tolist()))


def position(mesh: DeviceMesh, name: str, rank: int) -> int:
    """Return a rank's coordinate along the named axis, or 0 if the rank is outside the mesh."""
    return next((row.index(rank) for row in rows(mesh, name) if rank in row), 0)


@dataclass(frozen=True)
class Sharding:
    """A `Sharding` maps mesh axes to the tensor axes that they divide. Along other mesh axes it is replicated."""

    mesh: DeviceMesh
    _axes: tuple[tuple[str, int], ...] = ()  # (mesh axis, tensor axis) pairs, in the order of MESH_AXES

    def __str__(self) -> str:
        cuts = " and ".join(f"axis {axis} on {name}" for name, axis in self._axes)
        return f"{cuts or 'replicated'} over {self.mesh}"

    def axis_sharded_on(self, parallel_type: Any) -> int:
        """Return the tensor axis that this mesh axis divides, or -1 if there is none."""
        return dict(self._axes).get(parallel_type.name, -1)

    def _count(self, axis: int) -> int:
        return math.prod(extent(self.mesh, name) or 1 for name, k in self._axes if k == axis)

    def _part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, rank = list(tensor.shape), Communicator.instance().rank()
        for name, axis in self._axes:
            if not 0 <= axis < len(shape) or shape[axis] % self._count(axis):
                raise DefinitionError(f"axis {axis} of the shape {shape} cannot be cut into {self._count(axis)} shards")
            tensor = tensor.tensor_split(extent(self.mesh, name) or 1, axis)[position(self.mesh, name, rank)]
        return tensor
