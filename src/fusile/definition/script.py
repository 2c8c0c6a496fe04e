"""Python that defines a fusion again, and runs it on inputs like the given ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusile.definition.record import spell_value
from fusile.definition.steps import Step
from fusile.ir.ops import span
from fusile.version import VERSION

_NAMES = "DataType, FusionDefinition, LoadStoreOpType, MemoryType, ParallelType, multidevice"


def function_text(steps: Iterable[Step]) -> str:
    body = [step.text for step in steps] or ["pass"]
    return "\n    ".join(["def nvfuser_fusion(fd: FusionDefinition) -> None:", *body]) + "\n"


def input_text(x: Any) -> str:
    """Integers are 0 or 1, which are positions along nearly any axis."""
    if not isinstance(x, torch.Tensor):
        return spell_value(x)
    count = span(x.shape, x.stride())
    if x.dtype == torch.float4_e2m1fn_x2:
        return f"{input_text(x.view(torch.uint8))}.view({x.dtype})"
    values = f"torch.randn({count})" if x.is_floating_point() or x.is_complex() else f"torch.randint(2, [{count}])"
    return f"{values}.to({str(x.device)!r}, {x.dtype}).as_strided({list(x.shape)}, {list(x.stride())})"


def script_text(steps: Iterable[Step], inputs: Sequence[str] | None, method: str) -> str:
    lines = [
        f"# Fusile {VERSION}, PyTorch {torch.__version__}",
        "import torch",
        "",
        f"from fusile import {_NAMES}",
        "",
        "",
    ]
    lines += [function_text(steps), "", "with FusionDefinition() as fd:", "    nvfuser_fusion(fd)"]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {x}," for x in inputs), "]", f"outputs = fd.{method}(inputs)"]
    return "\n".join(lines) + "\n"
