"""Decides which traced tensors kernels can handle, and words the reasons why an op runs as a call."""

from collections.abc import Sequence
from typing import Any

import torch

from fusile.ir.dtypes import C_NAMES, short_name
from fusile.options import Options
from fusile.torch_api import tracing

ON_THE_CPU = "on the CPU; set FUSILE_TARGET=emulator to run generated kernels there"
DATA_DEPENDENT = "a size depends on data"
EMPTY = "empty tensor"
NO_FORM = "no generated form"
LIBRARY_OP = "library op"
LIBRARY_BECAUSE = f"{LIBRARY_OP}:"  # What follows it says why an op with a rule was left to the library.
UPLOAD = "moves a scalar from the CPU"

_LIBRARY = ("mm", "mv", "dot", "attention", "sort", "topk", "histc", "linalg", "fft")


def storage_obstacle(t: torch.Tensor) -> str | None:
    """Return why the elements of `t` are not plain numbers at strided addresses, or None if they are."""
    if t.layout != torch.strided or t.is_nested:
        return "not a strided tensor"
    if t.dtype not in C_NAMES:
        return f"{short_name(t.dtype)} is not a kernel type"
    return "a lazily negated tensor" if t.is_neg() else None


def obstacle(tensors: Sequence[torch.Tensor], options: Options) -> str | None:
    """Return why no kernel can work on these tensors together, or None if one can."""
    for t in tensors:
        if problem := storage_obstacle(t):
            return problem
    return placement_obstacle(tensors, options)


def placement_obstacle(tensors: Sequence[torch.Tensor], options: Options) -> str | None:
    """Return why the devices or the sizes of these tensors rule out a kernel, or None if they do not."""
    devices = {t.device for t in tensors}
    if len(devices) > 1:
        return "mixes devices"
    for device in devices:
        if device.type == "cpu" and options.target != "emulator":
            return ON_THE_CPU
        if device.type not in ("cpu", "cuda"):
            return f"on the device {device.type}"
    layout = [n for t in tensors for n in (*t.shape, *t.stride())]
    if any(isinstance(n, torch.SymInt) and tracing.example_value(n) is None for n in layout):
        return DATA_DEPENDENT
    return None if all(map(tracing.is_never_empty, tensors)) else EMPTY


def without_scalars(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return a node's operands and results, without the CPU scalars that an op on a GPU may take."""
    if not tensors or not tensors[-1].is_cuda:
        return tensors
    return [t for t in tensors if t.dim() or not t.is_cpu or storage_obstacle(t)]


def kind_of_call(target: Any) -> str:
    """Return the reason to report for a target that has no rule."""
    name = tracing.aten_name(target)
    if name is None:
        return "higher-order op" if tracing.is_higher_order(target) else "runs on the host"
    namespace, op, _ = name.split(".")
    if namespace not in ("aten", "prims"):
        return "custom op"
    if mutates(target):
        return "writes to an argument"
    if "assert" in op or "constrain" in op:
        return "runtime assertion"
    library = any(word.endswith(_LIBRARY) or word.startswith("conv") for word in op.split("_"))
    return LIBRARY_OP if library else NO_FORM


def mutates(target: Any) -> bool:
    """Return whether calling the target may write to one of its arguments."""
    name = tracing.aten_name(target)
    if name is None:
        is_pure = tracing.is_higher_order(target) and target.__name__ == "associative_scan"  # Dynamo sees to that.
        return tracing.is_higher_order(target) and "functional" not in target.__name__ and not is_pure
    # These update running statistics, which their schemas do not say.
    return tracing.writes_argument(target) or name.endswith("_batch_norm.default")
