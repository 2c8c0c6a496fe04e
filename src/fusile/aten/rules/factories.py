"""Translates the ops that make a tensor from sizes and scalars."""

from dataclasses import replace

import torch

from fusile.aten.registry import RULES, Argument, Scalar, Site, Unsupported, rule
from fusile.ir.expr import ONE, Expr, less, maximum, within
from fusile.ir.ops import Operand, Tensor


@rule("zeros zeros_like new_zeros zero _efficientzerotensor")
def _zeros(s: Site, *_: object, **__: object) -> Operand:
    return s.operand(0)


@rule("ones ones_like new_ones")
def _ones(s: Site, *_: object, **__: object) -> Operand:
    return s.operand(1)


@rule("full full_like new_full scalar_tensor fill.Scalar")
def _full(s: Site, *args: Scalar, **_: object) -> Operand:
    return s.operand(args[-1])


@rule("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _empty(s: Site, *_: object, **__: object) -> Operand:
    """Generate zeros, which cost nothing inside a kernel. A buffer that goes to a call is only allocated."""
    if any(str(user.target) not in RULES for user in s.node.users):
        raise Unsupported(reason="only allocates")
    return s.operand(0)


@rule("eye eye.m")
def _eye(s: Site, *_: object, **__: object) -> Tensor:
    return s.b.iota(s.shape, lambda row, column: within(row - column, ONE), torch.bool)


def _spaced(s: Site, start: Argument, end: Argument) -> Operand:
    """Return evenly spaced values in the arithmetic type. Each counts from the nearer end, so both ends are exact."""
    if not s.dtype.is_floating_point:
        raise Unsupported("for integers")
    (count,), wide = s.shape, replace(s, dtype=s.wide)
    first, last = s.operand(start), s.operand(end)
    if count is ONE:
        return first
    step = wide.apply("div", wide.apply("sub", last, first), wide.operand(maximum(count - 1, ONE)))
    early = s.b.iota(s.shape, lambda i: less(i, maximum(count // 2, ONE)), torch.bool)
    from_first = wide.apply("fma", step, s.b.iota(s.shape, lambda i: i), first)
    from_last = wide.apply("fma", step, s.b.iota(s.shape, lambda i: i - (count - 1)), last)
    return wide.apply("where", early, from_first, from_last)


@rule("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def _linspace(s: Site, start: Argument, end: Argument, *_: object, **__: object) -> Operand:
    return _spaced(s, start, end)


@rule("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def _logspace(s: Site, start: Argument, end: Argument, _: object, base: float = 10.0, **__: object) -> Tensor:
    if s.dtype != s.wide:  # eager rounds each step of the exponent, which moves the result by several percent
        raise Unsupported("for 16-bit floats")
    if s.shape == (ONE,) and s.dtype.is_floating_point:  # eager computes a lone value on the host
        s = replace(s, dtype=torch.float64)
    return s.apply("pow", s.operand(base), _spaced(s, start, end))


@rule("arange")
def _arange(s: Site, end: Scalar, **_: object) -> Tensor:
    return _range(s, 0, end)


@rule("arange.start arange.start_step")
def _range(s: Site, start: Scalar, end: Scalar, step: Scalar = 1, **_: object) -> Tensor:
    if s.dtype.is_floating_point:
        return s.apply("fma", s.operand(step, s.wide), s.b.iota(s.shape, lambda i: i), s.operand(start, s.wide))
    if not isinstance(start, int | Expr) or not isinstance(step, int | Expr):
        raise Unsupported("for integers with fractional bounds")
    return s.b.iota(s.shape, lambda i: i * step + start, torch.int64)
