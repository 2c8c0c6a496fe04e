"""Which GPU and which backend a process takes, from what its launcher says. No process group is really started."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from fusile.distributed.world import Communicator

NCCL, GLOO = "cpu:gloo,cuda:nccl", "gloo"
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


@pytest.mark.parametrize(
    ("environment", "gpus", "gpu", "backend", "local"),
    [
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=localhost", 4, 3, NCCL, (3, 4)),
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", 2, 1, GLOO, (3, 4)),
        ("RANK=11 WORLD_SIZE=16 MASTER_ADDR=head.invalid", 8, 3, NCCL, (3, 8)),
        ("RANK=11 WORLD_SIZE=16 MASTER_ADDR=head.invalid", 1, 0, NCCL, (0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", 8, 1, NCCL, (1, 4)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4", 4, 2, NCCL, (2, 4)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", 1, 0, GLOO, (1, 2)),
        ("RANK=1 WORLD_SIZE=2", 0, None, GLOO, (1, 2)),
        ("", 4, None, NCCL, (0, 1)),
    ],
)
def test_each_rank_takes_its_own_gpu(environment, gpus, gpu, backend, local, monkeypatch):
    given = dict(setting.split("=") for setting in environment.split())
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    chosen, start = [], Mock()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", start)
    monkeypatch.setattr(dist, "group", Mock())
    monkeypatch.setattr(dist, "get_rank", lambda: int(given.get("RANK", 0)))
    monkeypatch.setattr(dist, "get_world_size", lambda: int(given.get("WORLD_SIZE", 1)))
    monkeypatch.setattr(Communicator, "_latest", None)

    world = Communicator.instance()
    assert chosen == ([] if gpu is None else [gpu])
    assert start.call_args.args == (backend,)
    assert (world.local_rank(), world.local_size()) == local
