"""The host's time for one call of an add and RMSNorm so small that the GPU always keeps up.

    python -m benchmarks.studies.latency inductor fusile fd:nvfuser_direct

A peer is one that `benchmarks.run` knows, or fd:MODULE, where MODULE has nvFuser's FusionDefinition.
"""

import argparse
import importlib
from collections.abc import Callable
from types import ModuleType

import torch

from benchmarks.cases.suite import add_rms_norm
from benchmarks.harness.peers import compile_with, prepare_process
from benchmarks.harness.timing import host_microseconds, seconds
from benchmarks.harness.workload import normal


def define_fusion(api: ModuleType) -> object:
    bf16 = api.DataType.BFloat16
    with api.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=bf16)
        residual = fd.define_tensor([-1, -1], contiguity=True, dtype=bf16)
        total = fd.ops.add(x, residual)
        squares = fd.ops.sum(fd.ops.mul(total, total), [1], keepdim=True)
        fd.add_output(fd.ops.cast(fd.ops.mul(total, fd.ops.rsqrt(squares)), bf16))
    return fd


def make_call(peer: str, inputs: list[torch.Tensor]) -> Callable[[], object]:
    if peer.startswith("fd:"):
        fusion = define_fusion(importlib.import_module(peer.removeprefix("fd:")))
        return lambda: fusion.execute(inputs[:2])
    compiled = compile_with(peer, add_rms_norm)
    return lambda: compiled(*inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="*")
    peers = parser.parse_args().peers
    prepare_process()
    with torch.device("cuda"):
        inputs = normal((8, 1024), (8, 1024), 1024)
    print(f"one eager add: {host_microseconds(lambda: inputs[0] + inputs[1]):.1f} us")
    for peer in peers:
        call = make_call(peer, inputs)
        first = seconds(call)
        print(f"{peer}: {host_microseconds(call):.1f} us a call, first call {first:.2f} s")


if __name__ == "__main__":
    main()
