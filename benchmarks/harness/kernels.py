"""Compiles, checks and times the forward and the backward pass of a workload under each peer."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import report
from benchmarks.harness import timing
from benchmarks.harness.bench import Bench, Row, reported
from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import Untuned, compile_with, without_compiling, without_tuning
from benchmarks.harness.workload import Workload, as_tuple

WIDENED = (torch.bfloat16, torch.float16)  # for the reference; fp8 operands stay as they are
BACKWARD_FLOPS = 2.5  # over the forward pass's, as attention is usually counted

Compiled = dict[str, tuple[Callable, float]]  # each peer's function, and the seconds of its first call


class Data:
    """A workload's inputs and the gradients of its outputs, the same every time."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        torch.manual_seed(0)
        with torch.device(timing.DEVICE):
            self.inputs = workload.make_inputs()
        outputs = as_tuple(workload.function(*self.inputs))
        self.moved_bytes = workload.moved_bytes(self.inputs, outputs)
        self.leaves = [x.requires_grad_() for x in self.inputs[: workload.trained]]
        self.upstream = []
        if self.leaves:
            self.upstream = [torch.randn_like(y) * (1 if y.dim() else workload.loss_scale) for y in outputs]

    def run(self, function: Callable) -> list[Sequence[Tensor]]:
        """Return what each pass gives: the outputs, then any gradients."""
        outputs = as_tuple(function(*self.inputs))
        return [outputs, torch.autograd.grad(outputs, self.leaves, self.upstream)] if self.leaves else [outputs]

    def run_in_fp32(self) -> list[Sequence[Tensor]]:
        wide = [x.detach().float() if isinstance(x, Tensor) and x.dtype in WIDENED else x for x in self.inputs]
        leaves = [x.requires_grad_() for x in wide[: self.workload.trained]]
        outputs = as_tuple(self.workload.function(*wide))
        if not leaves:
            return [outputs]
        upstream = [gradient.to(y.dtype) for gradient, y in zip(self.upstream, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, leaves, upstream)
        return [[y.detach() for y in outputs], gradients]

    def passes(self, peer: str, compiled: Callable) -> Iterator[Callable[[], Sequence[Tensor]]]:
        """Yield a call for each pass, good for one check and one timing."""
        yield lambda: as_tuple(compiled(*self.inputs))
        if self.leaves and peer == "nvfuser":
            # Thunder cannot retain a graph, so every backward pass uses up a forward pass made in advance.
            forwards = [as_tuple(compiled(*self.inputs)) for _ in range(1 + timing.GPU_CALLS)]
            yield lambda: torch.autograd.grad(forwards.pop(), self.leaves, self.upstream)
        elif self.leaves:
            outputs = as_tuple(compiled(*self.inputs))
            yield lambda: torch.autograd.grad(outputs, self.leaves, self.upstream, retain_graph=True)


class Matmuls(TorchDispatchMode):
    """Keeps the matmuls that eager runs, with their operands, so that they can run again with nothing between them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        if op.overloadpacket.__name__.endswith("mm"):  # mm, addmm, bmm, _grouped_mm and _scaled_mm
            self.calls.append(call)
        return call()

    def run_again(self) -> list[Tensor]:
        return [call() for call in self.calls]


class KernelBench(Bench):
    """Takes `Workload`s. Its times are the GPU's, in microseconds."""

    def compile(self, case: Workload) -> Compiled:
        data, compiled = Data(case), {}
        for peer in self.peers:
            with reported(peer, case.name), without_tuning(), reusable_backward():
                start = time.perf_counter()
                function = compile_with(peer, case.function, dynamic=case.dynamic)
                if peer != "eager":
                    with contextlib.suppress(Untuned):
                        data.run(function)
                compiled[peer] = function, time.perf_counter() - start
        return compiled

    def time(self, case: Workload, compiled: Compiled) -> list[Row]:
        data, rows = Data(case), self.empty_rows(case)
        exact = data.run_in_fp32()
        for peer, (function, seconds) in compiled.items():
            with reported(peer, case.name), reusable_backward():
                with without_compiling(peer, function):
                    passes = zip(data.passes(peer, function), exact, strict=True)
                    measured = [_figures(peer, call, expected) for call, expected in passes]
                rows[0][f"{peer} first call s"] = seconds
                for row, figures in zip(rows, measured, strict=True):
                    row.update(figures)
        for row, moved, eager_pass in zip(rows, data.moved_bytes, data.passes("eager", case.function), strict=True):
            row.update(bytes=moved, copy=timing.copy_microseconds(moved))
            if case.flops:
                row["flops"] = case.flops if row is rows[0] else BACKWARD_FLOPS * case.flops
            if case.bare_matmuls:
                with Matmuls() as matmuls:
                    eager_pass()
                row["bare"] = timing.gpu_microseconds(matmuls.run_again)
        return rows

    def empty_rows(self, case: Workload) -> list[Row]:
        return [{"name": f"{case.name} {way}", "tolerance": case.tolerance} for way in case.passes]

    def heading(self) -> str:
        legend = "Microseconds, and the relative error against eager in fp32 (! where it is too large)"
        return f"{legend}\n{report.heading(self.peers)}"

    def line(self, row: Row) -> str:
        return report.line(row, self.peers)

    def summary(self, rows: Sequence[Row]) -> list[str]:
        return [*(report.summary(rows, peer) for peer in self.peers), *report.losses(rows)]

    def is_right(self, row: Row) -> bool:
        return report.is_right(row, "fusile")


def reusable_backward() -> contextlib.AbstractContextManager:
    """Inductor's backward passes run many times on one graph, so they must not overwrite what was saved."""
    return torch._functorch.config.patch(donated_buffer=False)


def _figures(peer: str, call: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> Row:
    error = max(relative_error(*pair) for pair in zip(call(), expected, strict=True))
    return {f"{peer} error": error, peer: timing.gpu_microseconds(call)}
