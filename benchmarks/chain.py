"""How compile time grows along one long chain of ops, with no repeated layers to share.

    python benchmarks/chain.py

Without a GPU it runs in the emulator. Each figure comes from a new process with empty caches.
"""

import argparse
import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from measure import seconds
from peers import compile_with, empty_caches, prepare_process
from scaling import watch_fusile

STEPS = (torch.sin, torch.tanh, torch.t, torch.neg, lambda x: x * 1.5, lambda x: x + 0.25, lambda x: x.softmax(1))


def first_call(count: int) -> Counter:
    steps = random.Random(0).choices(STEPS, k=count)

    def chain(x: torch.Tensor) -> torch.Tensor:
        for step in steps:
            x = step(x)
        return x

    with empty_caches():
        prepare_process(rehearsal=True)
        watch_fusile(totals := Counter())
        x = torch.randn(64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
        compile_with("fusile", torch.cos)(x)  # imports and the toolchain's start would flatter the ratio
        totals.clear()
        totals["first"] = seconds(lambda: compile_with("fusile", chain)(x))
        return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=int, nargs="*", default=[1000, 10_000], help="of ops (default: 1000 10000)")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in parser.parse_args().counts:
            times = pool.submit(first_call, count).result()
            print(f"{count:6} ops: first call {times['first']:.1f} s, of which Fusile's own {times['own']:.1f} s")


if __name__ == "__main__":
    main()
