"""Builds the tables that the demo prints."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Column, Table

from fusile.tools.demo.training import TrainingStep
from fusile.tools.explanation.report import Explanation


def kernel_table(explanation: Explanation, registers: Mapping[str, int]) -> Table:
    """Build the table of generated kernels. `registers` is keyed by a kernel's source."""
    table = _table("Generated kernels", "Pass", _numbers("Runs"), "Ops fused", _numbers("Registers"))
    for graph in explanation.graphs:
        for k, segment in enumerate(graph.segments):
            used = " + ".join(str(registers[kernel.source]) for kernel in segment.kernels if not segment.failure)
            ops = " ".join(map(_short, segment.ops))
            table.add_row("" if k else graph.kind, str(segment.count), ops, used or "[red]not compiled")
    return table


def call_table(explanation: Explanation) -> Table:
    table = _table("Library calls", "Pass", _numbers("Runs"), Column("Op", overflow="fold"), "Reason")
    for graph in explanation.graphs:
        for k, call in enumerate(graph.calls):
            table.add_row("" if k else graph.kind, str(call.count), _short(call.op), call.reason)
    return table


def training_table(steps: Sequence[TrainingStep]) -> Table:
    headers = "Step", "Loss", "Eager's", "Worst error against fp32", "Eager's"
    table = _table("Training", *map(_numbers, headers))
    for number, step in enumerate(steps, 1):
        worst = (f"{max(errors):.2%}" for errors in zip(*step.errors.values(), strict=True))
        table.add_row(str(number), f"{step.loss:.4f}", f"{step.eager_loss:.4f}", *worst)
    return table


def _table(title: str, *columns: Column | str) -> Table:
    return Table(*columns, title=title, title_justify="left", title_style="bold", box=box.ROUNDED)


def _numbers(header: str) -> Column:
    return Column(header, justify="right")


def _short(op: str) -> str:
    return op.rpartition(".")[2].lstrip("_")
