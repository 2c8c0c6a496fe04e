"""Prints a Python script that defines a fusion again, and runs it on inputs like the given ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusile.frontends.nvfuser.record.recorder import value_text
from fusile.frontends.nvfuser.record.steps import DefinitionStep
from fusile.frontends.reproducer import HEADING, tensor_text

_NAMES = "DataType, FusionDefinition, LoadStoreOpType, MemoryType, ParallelType, multidevice"


def function_text(steps: Iterable[DefinitionStep]) -> str:
    body = [step.text for step in steps] or ["pass"]
    return "\n    ".join(["def nvfuser_fusion(fd: FusionDefinition) -> None:", *body]) + "\n"


def input_text(x: Any) -> str:
    return tensor_text(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else value_text(x)


def script_text(
    steps: Iterable[DefinitionStep], inputs: Sequence[str] | None, method: str, setup: Sequence[str] = ()
) -> str:
    lines = [HEADING, *setup, "import torch", "", f"from fusile import {_NAMES}", "", ""]
    lines += [function_text(steps), "", "with FusionDefinition() as fd:", "    nvfuser_fusion(fd)"]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {x}," for x in inputs), "]", f"outputs = fd.{method}(inputs)"]
    return "\n".join(lines) + "\n"
