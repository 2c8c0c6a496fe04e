"""On one GPU: loops on streams beside the same loops on one, and an estimate of overlap between GPUs.

python -m benchmarks.studies.streams
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import prepare_process
from benchmarks.harness.timing import gpu_microseconds
from fusile import FusionDefinition, FusionExecutorCache, ParallelType, TensorView
from fusile.host.passes import build_program

CHUNKS = 8
# Assumed, not measured: four fifths of an H100's NVLink in one direction, and the time to start a collective.
LINK_BYTES_PER_MICROSECOND, LINK_MICROSECONDS = 360_000, 15
RANKS, TOKENS, WIDTH = 8, 16384, 8192


def mlp(o: object, x: TensorView, up: TensorView, down: TensorView) -> TensorView:
    return o.linear(o.silu(o.linear(x, up)), down)


WORKLOADS = {
    "running maxima, 8 x 4M": (lambda o, x: o.cummax(x, 1), [(8, 1 << 22)]),
    "MLP, 512 x 512": (mlp, [(512, 512), (2048, 512), (512, 2048)]),
    "MLP, 16384 x 4096": (mlp, [(16384, 4096), (16384, 4096), (4096, 16384)]),
}


def prepared(body: Callable[..., TensorView], inputs: list[torch.Tensor], chunks: int) -> partial:
    with FusionDefinition() as fd:
        fd.add_output(result := body(fd.ops, *map(fd.from_pytorch, inputs)))
    result.outer_split(0, chunks).axis(0).parallelize(ParallelType.stream)
    call = partial(FusionExecutorCache(fd.fusion).execute, inputs)
    call()
    return call


def compare_loops() -> None:
    print(f"{'microseconds':>24}", *(f"{title:>12}" for title in ("no loop", "one stream", f"{CHUNKS} streams")))
    for name, (body, shapes) in WORKLOADS.items():
        inputs = [torch.randn(shape, device="cuda").bfloat16() / 8 for shape in shapes]
        with mock.patch(f"{build_program.__module__}.assign_streams", lambda program: program):
            serial = prepared(body, inputs, CHUNKS)
        calls = [prepared(body, inputs, 1), serial, prepared(body, inputs, CHUNKS)]
        if any(relative_error(call()[0], calls[0]()[0]) > 2**-7 for call in calls):
            raise SystemExit(f"{name} gave a wrong result")
        print(f"{name:>24}", *(f"{gpu_microseconds(call):12.1f}" for call in calls))


def estimate_overlap() -> None:
    """An all-gather and an MLP's first product. In a pipeline, the slower stage sets the pace."""
    print(f"\nEstimated for {RANKS} GPUs:", *(f"{title:>12}" for title in ("product", "collective", "total")))
    x, w = (torch.randn(rows, WIDTH, device="cuda").bfloat16() for rows in (TOKENS, 4 * WIDTH // RANKS))
    for chunks in (1, 2, 4, 8):
        product = gpu_microseconds(partial(F.linear, x[: TOKENS // chunks], w))
        share = (RANKS - 1) / RANKS if chunks == 1 else 1 / chunks  # a chunk is broadcast by each of its owners
        collective = (
            LINK_MICROSECONDS * (RANKS // chunks if chunks > 1 else 1) + x.nbytes * share / LINK_BYTES_PER_MICROSECOND
        )
        total = product + collective + (chunks - 1) * max(product, collective)
        print(f"{chunks:>14} chunks", *(f"{t:12.0f}" for t in (product, collective, total)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    prepare_process()
    compare_loops()
    estimate_overlap()


if __name__ == "__main__":
    main()
