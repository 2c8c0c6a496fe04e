"""Matrix products with their collectives, in bf16, on several GPUs: PyTorch in sequence, and Fusile in chunks.

torchrun --standalone --nproc-per-node 8 -m benchmarks.studies.overlap
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.harness.errors import relative_error
from benchmarks.harness.timing import DEVICE, seconds
from fusile import DataType, FusionDefinition, ParallelType, multidevice

CHUNKS = (1, 2, 4, 8)
# The sharded axis of the input, the weight and the result. The weights are those of an MLP.
CASES = {"all-gather": (0, 0, 1), "reduce-scatter": (1, 1, 0), "all-reduce": (1, 1, None)}


def in_sequence(case: str, x: torch.Tensor, w: torch.Tensor) -> list[torch.Tensor]:
    if case == "all-gather":
        dist.all_gather_into_tensor(whole := x.new_empty(len(x) * dist.get_world_size(), x.size(1)), x)
        return [F.linear(whole, w)]
    result = terms = F.linear(x, w)
    if case == "all-reduce":
        dist.all_reduce(terms)
    else:
        dist.reduce_scatter_tensor(result := terms.new_empty(len(x) // dist.get_world_size(), len(w)), terms)
    return [result]


def define(case: str, x: torch.Tensor, w: torch.Tensor, chunks: int) -> FusionDefinition:
    ranks = dist.get_world_size()
    wholes = [
        [n * ranks if k == axis else n for k, n in enumerate(shard.shape)]
        for shard, axis in zip((x, w), CASES[case], strict=False)
    ]
    with FusionDefinition() as fd:
        given = [fd.define_tensor(shape, contiguity=True, dtype=DataType.BFloat16) for shape in wholes]
        fd.add_output(result := fd.ops.linear(*given))
    for tv, axis in zip([*given, result], CASES[case], strict=True):
        tv.set_device_mesh(multidevice.DeviceMesh(range(ranks)))
        if axis is not None:
            tv.outer_split(axis, ranks).axis(axis).parallelize(ParallelType.mesh_x)
    rows = int(CASES[case][2] == 0)
    result.outer_split(rows, chunks).axis(rows).parallelize(ParallelType.stream)
    return fd


def microseconds(call: Callable[[], object], calls: int) -> float:
    """The median of five rounds of calls back to back, on this rank's clock."""

    def one_round() -> float:
        dist.barrier()
        return seconds(lambda: [None for _ in range(calls) if call()])

    return statistics.median(one_round() for _ in range(5)) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--calls", type=int, default=20)
    options = parser.parse_args()
    world = multidevice.Communicator.instance()
    ranks, device = world.size(), DEVICE
    show = print if world.rank() == 0 else lambda *_: None
    show(f"{ranks} ranks on {dist.get_backend()}, microseconds a call")
    show(*(f"{title:>14}" for title in ("", "PyTorch", *(f"{n} chunks" for n in CHUNKS))))
    for case in CASES:
        narrow, wide = options.width, 4 * options.width // ranks
        shapes = (
            [(options.tokens // ranks, narrow), (wide, narrow)]
            if case == "all-gather"
            else [(options.tokens, wide), (narrow, wide)]
        )
        x, w = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
        calls = [partial(in_sequence, case, x, w), *(partial(define(case, x, w, n).execute, [x, w]) for n in CHUNKS)]
        expected, *results = (call()[0] for call in calls)
        if any(relative_error(result, expected) > 2**-7 for result in results):
            raise SystemExit(f"{case} gave a wrong result")
        show(f"{case:>14}", *[f"{microseconds(call, options.calls):14.0f}" for call in calls])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
