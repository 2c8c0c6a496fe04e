"""Implements nvFuser's type promotion, which decides the type in which an op computes."""

import functools

import torch

from fusile.frontends.nvfuser.translate.context import Scalar, Term
from fusile.ir.dtypes import arithmetic_type


def is_integral(dtype: torch.dtype) -> bool:
    """Return whether the type is an integer type or bool."""
    return not dtype.is_floating_point and not dtype.is_complex


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Return the common type of two types. This extends PyTorch's rule to fp8 and uint64, which it refuses."""
    if a == b or _kind(a) != _kind(b):
        higher, lower = sorted((a, b), key=_kind, reverse=True)
        return torch.complex128 if higher.is_complex and lower == torch.float64 else higher
    if torch.uint64 in (a, b):
        return torch.uint64
    return torch.promote_types(
        *(arithmetic_type(dtype) if 1 in (a.itemsize, b.itemsize) else dtype for dtype in (a, b))
    )


def common(*terms: Term) -> torch.dtype:
    """Return the common type of an op's operands.

    A tensor with axes outranks a tensor without, which outranks a scalar. An operand of lower rank counts only if its
    kind is higher. So a Half tensor plus a Double scalar is Half, but an Int tensor plus a Double scalar is Double.
    """
    if len({x.dtype for x in terms}) == 1:
        return terms[0].dtype
    ranks: dict[int, torch.dtype] = {}
    for x in terms:
        if isinstance(x, Scalar):
            rank, dtype = 0, arithmetic_type(x.dtype)
        else:
            rank, dtype = (2 if x.shape else 1), x.dtype
        ranks[rank] = promoted(ranks.get(rank, dtype), dtype)
    return functools.reduce(lambda lower, higher: outranked(higher, lower), (ranks[rank] for rank in sorted(ranks)))


def outranked(higher: torch.dtype, lower: torch.dtype) -> torch.dtype:
    if lower.is_complex and higher.is_floating_point:
        return arithmetic_type(higher).to_complex()
    return lower if _kind(lower) > _kind(higher) else higher


def _kind(dtype: torch.dtype) -> int:
    """Rank the kinds of types: bool, then integers, then floats, then complex numbers."""
    if dtype.is_complex:
        return 3
    if dtype.is_floating_point:
        return 2
    return 0 if dtype == torch.bool else 1


def arithmetic(*terms: Term) -> torch.dtype:
    """Return the type of an arithmetic result. Narrow floats give fp32, and the user casts back."""
    return arithmetic_type(common(*terms))


def floating(*terms: Term) -> torch.dtype:
    return torch.float32 if is_integral(dtype := arithmetic(*terms)) else dtype
