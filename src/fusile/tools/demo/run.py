"""Runs the steps of the demo in order."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from rich.console import Console

from fusile.errors import FusileError
from fusile.ir.device import H100
from fusile.options import Options
from fusile.targets.cuda import nvrtc
from fusile.targets.cuda.driver import Gpu
from fusile.tools.demo.model import LARGE, TINY, Transformer, counting_batch
from fusile.tools.demo.tables import call_table, kernel_table, training_table
from fusile.tools.demo.training import gpu_milliseconds, train
from fusile.tools.explanation.describe import describe
from fusile.tools.explanation.record import Recording, record
from fusile.tools.explanation.registers import compile_cubins
from fusile.version import VERSION

STEPS = 5


def run_demo() -> None:
    """Run the demo. Raise FusileError if a tool is missing, an option is invalid, or a result is wrong."""
    console = Console(highlight=False)
    nvrtc.version()  # fail now, and not after compiling
    try:
        on_gpu = Options.parse().target != "emulator" and torch.cuda.is_available()
    except ValueError as error:
        raise FusileError(error) from None
    size, device, gpu = (LARGE, torch.device("cuda", 0), Gpu(0).device) if on_gpu else (TINY, torch.device("cpu"), H100)
    options: dict[str, Any] = {"target": "cuda" if on_gpu else "emulator"}

    torch.manual_seed(0)
    model, batch = Transformer(size).to(device, torch.bfloat16), counting_batch(size, device)
    console.print(f"[bold]Fusile {VERSION}[/], PyTorch {torch.__version__}, {gpu.name if on_gpu else 'no GPU'}")
    console.print(
        f"A transformer of {size.layers} layers and {sum(p.numel() for p in model.parameters()):,} bf16 parameters, "
        f"on {size.batch} x {size.length} tokens."
    )
    if not on_gpu:
        console.print("Its CUDA kernels run in Fusile's emulator: the results are real, but there are no times.")
    console.print()

    with _progress(console, "Tracing, fusing and compiling"):
        recording = record(model, batch, {}, options)
    with _progress(console, f"Building the {gpu.arch} cubins with NVRTC"):
        registers = _registers(recording)
    with _progress(console, f'Training {STEPS} steps with torch.compile(model, backend="fusile")'):
        compiled = torch.compile(model, backend="fusile", options=options)
        steps = list(train(model, compiled, batch, STEPS))

    explanation = describe(recording)
    for table in (kernel_table(explanation, registers), call_table(explanation), training_table(steps)):
        console.print("", table)
    for step in steps:
        step.check()
    console.print(f"\n[bold green]The loss and all {len(steps[0].errors) - 1} gradients agree with eager at each step.")

    if on_gpu:
        with _progress(console, "Timing"):
            eager, ours = gpu_milliseconds(model, model, batch), gpu_milliseconds(model, compiled, batch)
        console.print(
            f"Forward and backward: eager {eager:.2f} ms, Fusile {ours:.2f} ms, [bold]{eager / ours:.2f} times as fast."
        )
    console.print("To see where the time goes in your own model: print(fusile.explain(model, x))")


def _registers(recording: Recording) -> dict[str, int]:
    """Map the source of each kernel to the number of registers that one thread uses."""
    runners = (runner for graph in recording.graphs for runner in graph.compiled.runners.values() if not runner.failure)
    return {text: cubin.result().registers for text, cubin in compile_cubins(runners).items()}


@contextmanager
def _progress(console: Console, task: str) -> Iterator[None]:
    start = perf_counter()
    with console.status(task):
        yield
    console.print(f"{task} [dim]({perf_counter() - start:.1f} s)")
