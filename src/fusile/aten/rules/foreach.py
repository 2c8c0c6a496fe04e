"""Decomposes each `_foreach` op into its op on each tensor. The segmenter regroups those into multi-tensor launches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusile.aten.registry import decomposes

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma
    log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "zero": torch.zeros_like,
    "copy": aten.copy.default,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
}


def _each(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    return [op(*(x[k] if isinstance(x, list | tuple) else x for x in args), **kwargs) for k in range(count)]


for _name, _op in _OPS.items():
    _packet = getattr(aten, f"_foreach_{_name}")
    # The overload "Tensor" of addcmul and addcdiv takes a list of numbers in a tensor on the CPU.
    _kept = [name for name in _packet.overloads() if "out" not in name and (name, _name[:4]) != ("Tensor", "addc")]
    decomposes(*(getattr(_packet, name) for name in _kept), integers=True)(functools.partial(_each, _op))
