"""Manages the process groups of a job, and checks that its ranks agree on what to run."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fusile.errors import DefinitionError

MESSAGE_BYTES = 2048
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class RankGroup:
    """A `RankGroup` lists the ranks that take part in a collective. `place` is this rank's position among them."""

    ranks: tuple[int, ...]
    place: int
    _group: weakref.ref[Any] = field(repr=False)

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise DefinitionError("the process group that this definition was compiled for has been destroyed")
        return group


class Communicator:
    """Wraps PyTorch's default process group. `instance` starts one from `torchrun`'s environment if needed.

    Groups are held weakly. One that outlived `destroy_process_group` would keep threads that can abort Python's exit.
    """

    _latest: ClassVar[Communicator | None] = None

    def __init__(self) -> None:
        self._world: weakref.ref[Any] = weakref.ref(dist.group.WORLD)
        self._groups = {tuple(range(self.size())): self._world}
        self._side: weakref.ref[Any] | None = None  # a group on the CPU, whose messages never mix with data

    @staticmethod
    def instance() -> Communicator:
        if not dist.is_initialized():
            _start()
        if Communicator._latest is None or Communicator._latest._world() is not dist.group.WORLD:
            Communicator._latest = Communicator()
        return Communicator._latest

    def rank(self) -> int:
        return dist.get_rank()

    def size(self) -> int:
        return dist.get_world_size()

    def local_rank(self) -> int:
        return _local_rank(self.rank(), self.size())

    def local_size(self) -> int:
        return _local_size(self.size())

    def barrier(self) -> None:
        dist.barrier()


def _local_size(size: int) -> int:
    """Return how many of the job's `size` ranks run on this machine.

    `torchrun` says so, but other launchers may not. In that case a job that meets at the loopback address is all on one
    machine, and any other job is taken to have one rank for each GPU.
    """
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    if not gpus or os.environ.get("MASTER_ADDR") in _LOOPBACK:
        return size
    return min(size, gpus)


def _local_rank(rank: int, size: int) -> int:
    """Unless the launcher says otherwise, the ranks of a machine are consecutive: with 8 on each, rank 11 gives 3."""
    return int(os.environ.get("LOCAL_RANK", rank % _local_size(size)))


def _start() -> None:
    """Give this process its GPU and start the default group, with NCCL only if no two ranks share a GPU."""
    gpus = torch.cuda.device_count()
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if gpus and ("LOCAL_RANK" in os.environ or size > 1):  # a process on its own keeps its current device
        torch.cuda.set_device(_local_rank(rank, size) % gpus)
    backend = "cpu:gloo,cuda:nccl" if gpus >= _local_size(size) else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]


def _new_group(ranks: Sequence[int], backend: str | None = None) -> weakref.ref[Any]:
    """Create a process group. Ranks outside it get the default group.

    The barrier fails at once if a rank has died, whereas `new_group` would wait for it.
    """
    dist.barrier()
    group = dist.new_group(list(ranks), backend=backend)
    return weakref.ref(group if dist.get_rank() in ranks else dist.group.WORLD)


def rank_group(world: Communicator, rows: list[tuple[int, ...]]) -> RankGroup:
    """Return the group among `rows` that holds this rank, or else the first one.

    All the groups are created, so every rank must ask for the same rows in the same order.
    """
    for ranks in rows:
        if ranks not in world._groups:
            world._groups[ranks] = _new_group(ranks)
    ranks = next((ranks for ranks in rows if world.rank() in ranks), rows[0])
    return RankGroup(ranks, ranks.index(world.rank()) if world.rank() in ranks else 0, world._groups[ranks])


def compare_notes(world: Communicator, note: str) -> list[str]:
    """Return every rank's `note`, or only this rank's if all are equal. This raises if a rank has died.

    Equal notes cost one all-reduce of a hash, on the CPU.
    """
    if world.size() == 1:
        return [note]
    world._side = world._side or _new_group(range(world.size()), "gloo")
    digest = int.from_bytes(hashlib.blake2b(note.encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, world._side())
    if extremes.tolist() == [digest, -digest]:
        return [note]
    ours = torch.tensor(list(note.encode()[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)), dtype=torch.uint8, device="cpu")
    dist.all_gather(notes := [torch.empty_like(ours) for _ in range(world.size())], ours, world._side())
    return [bytes(t.tolist()).decode(errors="replace").rstrip() for t in notes]
