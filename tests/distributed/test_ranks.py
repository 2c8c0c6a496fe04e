"""Jobs of real processes, over loopback. With one GPU, one rank uses NCCL, and more share the GPU over gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusile import ScheduleError, multidevice

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "distributed" / "jobs.py"
PATHS = os.pathsep.join([str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
SECONDS = 600

DEFINITIONS = """each_resharding_takes_its_collective tensors_move_between_meshes products_overlap_with_collectives
    a_wait_sinks_to_the_first_use a_mesh_has_two_axes ranks_draw_the_same_numbers dtensors_go_in_and_out
    mistakes_are_errors_on_every_rank a_tensor_that_stays_on_its_rank_is_still_copied shards_have_any_layout_and_type
    expanded_shards_may_differ devices_share_a_sum_and_its_result marks_that_cannot_hold_are_refused
    an_aliased_output_bumps_the_version_counter the_manual_is_right random_definitions"""
TRAINING = "training_under_ddp training_by_the_recipe_for_ddp training_under_fsdp training_with_tensor_parallelism"
RANKS = [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(4, marks=pytest.mark.slow)]


def environment(**more):
    return os.environ | {"PYTHONPATH": PATHS, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | more


def torchrun(ranks, *arguments):
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *where, f"--nproc-per-node={ranks}", *arguments]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("ranks", RANKS)
def test_definitions_match_one_process(ranks):
    torchrun(ranks, JOBS, *DEFINITIONS.split())


@pytest.mark.slow
def test_meshes_that_need_four_ranks():
    """Two ranks cannot form a mesh with two real axes, or a smaller mesh of several ranks."""
    torchrun(4, JOBS, "a_mesh_has_two_axes", "tensors_move_between_meshes", "products_overlap_with_collectives")


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.slow
def test_training_matches_one_process(ranks):
    torchrun(ranks, JOBS, *TRAINING.split())


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.slow
def test_the_example_matches_one_process(ranks):
    printed = torchrun(ranks, ROOT / "examples" / "parallel_block.py")
    assert (
        printed.count("matches one process")
        == printed.count("2 all_gather, 6 linear, 2 matmul, 2 reduce_scatter")
        == ranks
    )


@pytest.mark.slow
def test_the_benchmark_for_several_gpus_runs():
    printed = torchrun(2, "-m", "benchmarks.studies.overlap", "--tokens=16", "--width=16", "--calls=1")
    assert all(name in printed for name in ("all-gather", "reduce-scatter", "all-reduce"))


@pytest.mark.parametrize("job", ["a_rank_dies", "a_rank_dies_before_the_first_call"])
@pytest.mark.slow
def test_a_rank_that_fails_ends_the_other(job):
    """With no torchrun, which would end it anyway."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, JOBS, job],
            env=environment(RANK=k, LOCAL_RANK=k, **where, **sizes),
            stderr=subprocess.PIPE,
            text=True,
        )
        for k in "01"
    ]
    try:
        errors = [rank.communicate(timeout=SECONDS / 4)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(rank.returncode for rank in ranks) and "RuntimeError" in errors[0], errors


@pytest.mark.parametrize("devices", [[], [0, 0], [1, 0], [-1], [0.5], "01", torch.zeros(1, 1, 1, 1).long()], ids=str)
def test_a_wrong_mesh_is_refused(devices):
    with pytest.raises(ScheduleError, match="mesh"):
        multidevice.DeviceMesh(devices)
