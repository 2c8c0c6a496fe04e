"""Changes the Python kernels of some ATen ops, which PyTorch prefers to their C++ kernels while it traces."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fusile.torch_api.patches.mechanism import Attribute, Patch

KernelTables = Mapping[Any, Mapping[Any, Callable[..., Any]]]  # This holds each op's kernels, by their dispatch keys.


def python_kernels(changed: KernelTables, is_needed: Callable[[], bool]) -> list[Patch]:
    """Give these ops these tables of Python kernels, and dispatch caches of their own."""
    # The tables go by identity, because hashing an op runs Python code, and every dispatch looks here.
    tables = {id(op): kernels for op, kernels in changed.items()}
    caches: dict[int, dict[Any, Any]] = {id(op): {} for op in changed}
    overload = torch._ops.OpOverload
    return [
        Attribute(overload, "py_kernels", lambda op, usual: tables.get(id(op), usual), is_needed),
        Attribute(overload, "_dispatch_cache", lambda op, usual: caches.get(id(op), usual), is_needed),
    ]
