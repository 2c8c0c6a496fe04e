"""Times Fusile beside a rival that computes the same in another way, such as cuBLAS on dequantized weights."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Row
from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import Untuned, compile_with, without_tuning
from benchmarks.harness.workload import Workload

LARGEST_ERROR = 2**-7  # the rival rounds its weights to bf16, and both round the result


@dataclass(frozen=True)
class Rivalry:
    workload: Workload
    rival: str
    make_call: Callable[..., Callable]  # given the inputs, the rival's call
    error: Callable[..., float] = relative_error

    @property
    def name(self) -> str:
        return self.workload.name

    def inputs(self) -> list[Any]:
        torch.manual_seed(0)
        with torch.device(timing.DEVICE):
            return self.workload.make_inputs()


class RivalBench(Bench):
    """Takes `Rivalry`s, and prints a Markdown table of the GPU's times. Each result is checked against the rival's."""

    @torch.no_grad()
    def compile(self, case: Rivalry) -> Callable:
        inputs, ours = case.inputs(), compile_with("fusile", case.workload.function)
        ours(*inputs)
        if case.rival == "Inductor":  # this fills its cache; the other rivals have nothing to compile
            with without_tuning(), contextlib.suppress(Untuned):
                case.make_call(*inputs)()
        return ours

    @torch.no_grad()
    def time(self, case: Rivalry, compiled: Callable) -> list[Row]:
        inputs = case.inputs()
        ours, theirs = partial(compiled, *inputs), case.make_call(*inputs)
        row = self.empty_rows(case)[0] | {"fusile error": case.error(ours(), theirs())}
        return [row | {"fusile": timing.gpu_microseconds(ours), "rival": timing.gpu_microseconds(theirs)}]

    def empty_rows(self, case: Rivalry) -> list[Row]:
        return [{"name": case.name, "rival name": case.rival}]

    def heading(self) -> str:
        return "| Case, tokens | Fusile, µs | Peer | µs | Ratio |\n|---|--:|---|--:|--:|"

    def line(self, row: Row) -> str:
        if "fusile" not in row:
            return f"| {row['name']} | failed | {row['rival name']} | | |"
        ours, theirs = row["fusile"], row["rival"]
        remark = "" if self.is_right(row) else f" (wrong by {row['fusile error']:.1e})"
        return f"| {row['name']} | {ours:.1f}{remark} | {row['rival name']} | {theirs:.1f} | {theirs / ours:.2f} |"

    def is_right(self, row: Row) -> bool:
        return row.get("fusile error", math.inf) <= LARGEST_ERROR
