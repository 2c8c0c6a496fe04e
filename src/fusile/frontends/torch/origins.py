"""Finds the op and the line of the user's code that a node came from."""

import functools
import os
import re

import torch

from fusile.ir.ops import Origin
from fusile.torch_api import tracing

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n(?! *File ")(.*))?')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def origin_of(node: torch.fx.Node) -> Origin:
    overload = tracing.aten_name(node.target)
    name = overload.rpartition(".")[0] if overload else getattr(node.target, "__name__", str(node.target))
    return Origin(name, _source_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(1024)
def _source_line(stack_trace: str) -> str:
    """Return the innermost frame outside PyTorch, as "file:line: code"."""
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_PYTORCH)] or frames
    if not frames:
        return ""
    path, number, code = frames[-1]
    return f"{os.path.basename(path)}:{number}: {code.strip()}"
