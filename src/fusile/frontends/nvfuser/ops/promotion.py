"""nvFuser's rules for the type in which an op computes."""

import functools

import torch

from fusile.frontends.nvfuser.translate.context import Scalar, Term
from fusile.ir.dtypes import arithmetic_type


def is_integral(dtype: torch.dtype) -> bool:
    """Bool is, too."""
    return not dtype.is_floating_point and not dtype.is_complex


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """PyTorch promotes neither fp8 nor uint64."""
    if a == b or _kind(a) != _kind(b):
        higher, lower = sorted((a, b), key=_kind, reverse=True)
        return torch.complex128 if higher.is_complex and lower == torch.float64 else higher
    if torch.uint64 in (a, b):
        return torch.uint64
    return torch.promote_types(
        *(arithmetic_type(dtype) if 1 in (a.itemsize, b.itemsize) else dtype for dtype in (a, b))
    )


def common(*terms: Term) -> torch.dtype:
    """A tensor with axes outranks one with none, and that a scalar. A lower rank counts only if its kind is higher."""
    if len({x.dtype for x in terms}) == 1:
        return terms[0].dtype
    ranks: dict[int, torch.dtype] = {}
    for x in terms:
        rank, dtype = (0, arithmetic_type(x.dtype)) if isinstance(x, Scalar) else (1 + bool(x.shape), x.dtype)
        ranks[rank] = promoted(ranks.get(rank, dtype), dtype)
    return functools.reduce(lambda lower, higher: outranked(higher, lower), (ranks[rank] for rank in sorted(ranks)))


def outranked(higher: torch.dtype, lower: torch.dtype) -> torch.dtype:
    if lower.is_complex and higher.is_floating_point:
        return arithmetic_type(higher).to_complex()
    return lower if _kind(lower) > _kind(higher) else higher


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def arithmetic(*terms: Term) -> torch.dtype:
    """Arithmetic on narrow floats yields fp32, and callers cast back."""
    return arithmetic_type(common(*terms))


def floating(*terms: Term) -> torch.dtype:
    return torch.float32 if is_integral(dtype := arithmetic(*terms)) else dtype
