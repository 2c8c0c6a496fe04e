"""How compile time grows along one long chain of ops, with no repeated layers to share.

    python -m benchmarks.studies.chain

Without a GPU it runs in the emulator. Each figure comes from a new process with empty caches.
"""

import argparse
import random
from collections import Counter

import torch

from benchmarks.harness.peers import compile_with, prepare_process
from benchmarks.harness.timing import DEVICE, seconds
from benchmarks.harness.workers import in_new_process
from benchmarks.studies.scaling import watch_fusile

STEPS = (torch.sin, torch.tanh, torch.t, torch.neg, lambda x: x * 1.5, lambda x: x + 0.25, lambda x: x.softmax(1))


def first_call(count: int) -> Counter:
    steps = random.Random(0).choices(STEPS, k=count)

    def chain(x: torch.Tensor) -> torch.Tensor:
        for step in steps:
            x = step(x)
        return x

    prepare_process(rehearsal=True)
    watch_fusile(totals := Counter())
    x = torch.randn(64, 64, device=DEVICE)
    compile_with("fusile", torch.cos)(x)  # imports and the toolchain's start would flatter the ratio
    totals.clear()
    totals["first"] = seconds(lambda: compile_with("fusile", chain)(x))
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=int, nargs="*", default=[1000, 10_000], help="of ops (default: 1000 10000)")
    for count in parser.parse_args().counts:
        times = in_new_process(first_call, count)
        print(f"{count:6} ops: first call {times['first']:.1f} s, of which Fusile's own {times['own']:.1f} s")


if __name__ == "__main__":
    main()
