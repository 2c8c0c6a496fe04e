"""A fuzzer's worker whose compiler runs away. A new process must be able to import it, so it is in no test file."""

import time

import torch
from fuzzing import program_fuzzer
from fuzzing.forms import Kind
from fuzzing.programs import Input, Line, Program

from fusile import pipeline

X = Input("x0", 1, ((37, 129),), torch.float32, "padded", "normal", False)
SMALL = Program((X,), (Line("v0", "x0 * 3", Kind.EXACT),), ("v0",))


def spin(*_):
    while True:
        pass


def hoard(*_):
    """Takes a gigabyte and keeps it, which harms no machine if the limit should fail."""
    held = [b"x" * 10**7 for _ in range(100)]
    time.sleep(30)
    return held


def work_with_a_runaway(pipe):
    """Every seed means the same small program. For the seeds 1 and 2, a pass of the compiler runs away."""

    def planted(seed):
        pipeline.simplify = {1: spin, 2: hoard}.get(seed, pipeline.simplify)
        return SMALL

    program_fuzzer.generate = planted
    program_fuzzer.work(pipe)
