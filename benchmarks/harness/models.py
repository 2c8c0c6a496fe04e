"""Compiles, checks and times a step of a whole model under each peer."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import profiling, timing
from benchmarks.harness.agreement import report_agreement
from benchmarks.harness.bench import Bench, Row, reported
from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import compile_with
from benchmarks.harness.step import Model, Step

COMPARED_ELEMENTS = 1 << 20  # of each gradient
SAVED_KERNELS = 12

Compiled = tuple[Step, dict[str, tuple[Callable, float]]]  # with each peer's model, the seconds of its first call


class ModelBench(Bench):
    """Takes `Model`s. Its times are the clock's, in milliseconds.

    A first call is a figure of its own only with one job and one peer. Otherwise it shares cores and imports.
    """

    def compile(self, case: Model) -> Compiled:
        step, forms = case.step(), {}
        for peer in self.peers:
            with reported(peer, case.name):
                forward = compile_with(peer, step.model)
                forms[peer] = forward, timing.seconds(partial(step, forward))
            step.model.zero_grad()
            torch.cuda.empty_cache()
        return step, forms

    def time(self, case: Model, compiled: Compiled) -> list[Row]:
        step, forms = compiled
        row: Row = {"name": case.name}
        for peer, (forward, first_call) in forms.items():
            with reported(peer, case.name):
                error = relative_error(_outcome(step, forward), _outcome(step, step.model))
                milliseconds, peak = timing.step_milliseconds_and_gib(partial(step, forward))
                row |= {peer: milliseconds, f"{peer} GiB": peak}
                row |= {f"{peer} error": error, f"{peer} first call s": first_call}
                launches = profiling.launches_in(partial(step, forward))
                longest = list(profiling.milliseconds_by(str, launches).items())[:SAVED_KERNELS]
                row[f"{peer} ms by kind"] = profiling.milliseconds_by(profiling.kind_of, launches)
                row[f"{peer} top"] = dict(longest)
                if self.profile:
                    print(f"{case.name} under {peer}:")
                    profiling.report_kernels(launches)
        for peer, (forward, _) in forms.items():  # last, since it turns dropout off
            if self.check and step.train and peer != "eager":
                print(f"{case.name} under {peer}:")
                report_agreement(step, forward)
        return [row]

    def heading(self) -> str:
        legend = "Milliseconds a step, peak GiB, seconds of the first call, and the error against eager (with dropout)"
        return f"{legend}\n{'':16}" + "".join(f"{peer:>12}{'GiB':>7}{'first':>7}{'error':>7}" for peer in self.peers)

    def line(self, row: Row) -> str:
        def cell(peer: str) -> str:
            if peer not in row:
                return f"{'failed':>12}{'':21}"
            peak, first_call, error = (row[f"{peer} {figure}"] for figure in ("GiB", "first call s", "error"))
            return f"{row[peer]:12.2f}{peak:7.2f}{first_call:7.1f}{error:7.0e}"

        kinds = ", ".join(f"{kind} {spent:.2f}" for kind, spent in row.get("fusile ms by kind", {}).items())
        return f"{row['name']:16}{''.join(map(cell, self.peers))}  {kinds}"

    def is_right(self, row: Row) -> bool:
        """Dropout and random weights leave no one bound for all models' errors, so only a NaN fails here."""
        return math.isfinite(row.get("fusile error", math.inf))


def _outcome(step: Step, forward: Callable) -> Tensor:
    result = step(forward)
    if not step.train:
        return result
    return torch.cat([gradient.flatten()[:COMPARED_ELEMENTS].float() for gradient in step.gradients().values()])
