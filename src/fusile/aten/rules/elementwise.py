"""Translates elementwise ops. The rules round wherever PyTorch's CUDA kernels round."""

import functools
import math
import sys
from dataclasses import replace
from typing import Any

import torch

from fusile.aten.graphs import traced
from fusile.aten.registry import Argument, Scalar, Site, Unsupported, rule
from fusile.aten.rules.assertions import as_fill_value
from fusile.ir.combiners import Number
from fusile.ir.expr import Expr
from fusile.ir.ops import Operand, Tensor


def direct(name: str, s: Site, *operands: Argument) -> Tensor:
    """Apply the IR function `name`, with every operand converted to the result's type."""
    return s.apply(name, *map(s.operand, operands))


# Each of these ops is the IR function of the same name, with scalars rounded to the result's type.
_SAME_NAME = """neg abs sign bitwise_not exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan
    asin acos atan sinh cosh tanh asinh acosh atanh sigmoid silu silu_backward atan2 maximum minimum
    hypot gcd"""
for _name in _SAME_NAME.split():
    rule(_name)(functools.partial(direct, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "remainder"):
    rule(f"{_name}.Tensor {_name}.Scalar {_name}.Scalar_Tensor")(functools.partial(direct, _name))
for _name, _operator in ("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__"):
    rule(f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor")(functools.partial(direct, _name))
    rule(f"{_operator}.Tensor {_operator}.Scalar")(functools.partial(direct, _name))
for _name, _overloads in {
    "copysign": "copysign.Tensor copysign.Scalar",
    "fmod": "fmod.Tensor fmod.Scalar",
    "sign": "sgn",
    "maximum": "clamp_min clamp_min.Tensor",
    "minimum": "clamp_max clamp_max.Tensor",
    "fma": "prims.fma.default",
}.items():
    rule(_overloads)(functools.partial(direct, _name))


@rule("clone _to_copy lift_fresh_copy prims.convert_element_type.default")
def _copy(s: Site, x: Tensor, *_: Any, **__: Any) -> Operand:
    return s.operand(x)


@rule("copy")
def _overwrite(s: Site, _: Tensor, source: Tensor, non_blocking: bool = False) -> Operand:
    return s.operand(source)


@rule("fill.Tensor")
def _fill(s: Site, _: Tensor, value: Tensor) -> Operand:
    """Eager copies a value that is on the tensor's own device, and checks only one that comes from the host."""
    is_uploaded = traced(s.node.args[1]).device != traced(s.node).device
    return s.operand(as_fill_value(s, value) if is_uploaded else value)


# Arithmetic


def _is_scalar(x: Argument) -> bool:
    """Return whether eager passes `x` as a kernel parameter, which keeps fp32's precision beside 16-bit tensors."""
    return not isinstance(x, Tensor) or x.is_scalar or (not x.shape and x.device.type == "cpu")


def term(s: Site, x: Argument) -> Operand:
    """Return an operand of arithmetic. A scalar keeps the arithmetic type, and a tensor gets the result's type."""
    return s.operand(x, s.wide if _is_scalar(x) and not _has_type(x, s.dtype) else s.dtype)


def _has_type(x: Argument, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and x.dtype == dtype


def _is_one(x: Scalar) -> bool:
    return not isinstance(x, Expr) and x == 1


def _multiply_add(s: Site, a: Operand, b: Operand, c: Operand) -> Tensor:
    return s.apply("fma", a, b, c) if s.dtype.is_floating_point else s.apply("add", s.apply("mul", a, b), c)


@rule("add.Tensor add.Scalar")
def _add(s: Site, a: Argument, b: Argument, alpha: Scalar = 1) -> Tensor:
    if _is_one(alpha):
        return s.apply("add", term(s, a), term(s, b))
    return _multiply_add(s, term(s, alpha), term(s, b), term(s, a))


@rule("sub.Tensor sub.Scalar")
def _sub(s: Site, a: Argument, b: Argument, alpha: Scalar = 1) -> Tensor:
    return s.apply("sub", term(s, a), term(s, b)) if _is_one(alpha) else _add(s, a, b, -alpha)


@rule("rsub.Tensor rsub.Scalar")
def _rsub(s: Site, a: Tensor, b: Argument, alpha: Scalar = 1) -> Tensor:
    return _sub(s, b, a, alpha)


@rule("mul.Tensor mul.Scalar")
def multiply(s: Site, a: Argument, b: Argument) -> Tensor:
    return s.apply("mul", term(s, a), term(s, b))


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor true_divide.Scalar")
def _div(s: Site, a: Argument, b: Argument, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc" and s.dtype.is_floating_point:
        # Only the quotient of two tensors is rounded to 16 bits first.
        return s.apply("trunc", _div(s if isinstance(b, Tensor) else replace(s, dtype=s.wide), a, b))
    if rounding_mode is not None:
        return s.apply(f"{rounding_mode}_div", s.operand(a), term(s, b))
    if isinstance(b, Tensor):
        return s.apply("div", term(s, a), term(s, b))
    return s.apply("mul", term(s, a), reciprocal_of(s, b))


def reciprocal_of(s: Site, x: Scalar) -> Operand:
    """Return 1 / x in the arithmetic type. CUDA eager divides by a scalar by multiplying by this."""
    if isinstance(x, Expr) and x.value is None:
        return s.apply("div", s.operand(1, s.wide), s.operand(x, s.wide), dtype=s.wide)
    value = x.lo if isinstance(x, Expr) else x
    return s.operand(1 / value if value else math.copysign(math.inf, value), s.wide)


@rule("floor_divide floor_divide.Scalar")
def _floor_divide(s: Site, a: Argument, b: Argument) -> Tensor:
    return _div(s, a, b, "floor")


@rule("reciprocal")
def _reciprocal(s: Site, x: Tensor) -> Tensor:
    return direct("div", s, 1, x)


@rule("pow.Tensor_Tensor pow.Scalar")
def _power(s: Site, base: Argument, exponent: Argument) -> Tensor:
    if s.dtype == torch.bool:
        raise Unsupported("for bool")
    return direct("pow" if s.dtype.is_floating_point else "whole_power", s, base, exponent)


@rule("pow.Tensor_Scalar")
def _pow(s: Site, base: Tensor, exponent: Scalar) -> Operand:
    if isinstance(exponent, Expr):
        raise Unsupported("for a symbolic exponent")
    if exponent < 0 and not s.dtype.is_floating_point:
        raise Unsupported("for a negative power of an integer")
    x = s.operand(base)
    if exponent in (0, 1):
        return x if exponent else s.operand(1)
    if abs(exponent) == 0.5:
        return s.apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent in (2, 3):
        square = s.apply("mul", x, x)
        return square if exponent == 2 else s.apply("mul", square, x)
    if exponent in (-1, -2):
        return s.apply("div", s.operand(1), x if exponent == -1 else s.apply("mul", x, x))
    return _power(s, base, exponent)


@rule("lcm")
def _lcm(s: Site, a: Tensor, b: Tensor) -> Tensor:
    """Eager multiplies narrow integers as 32-bit ones, and so takes the absolute value before they wrap."""
    divisor = direct("gcd", s, a, b)
    part = direct("trunc_div", s, a, where(s, compare("eq", s, divisor, 0), 1, divisor))
    wide = torch.promote_types(s.dtype, torch.int32)
    return s.apply("abs", s.apply("mul", part, s.operand(b), dtype=wide), dtype=wide)


def _extreme_number(name: str, s: Site, a: Tensor, b: Tensor) -> Tensor:
    return direct(f"f{name}" if s.dtype.is_floating_point else f"{name}imum", s, a, b)


for _name in ("max", "min"):
    rule(f"f{_name}")(functools.partial(_extreme_number, _name))


@rule("addcmul")
def _addcmul(s: Site, x: Tensor, a: Tensor, b: Tensor, value: Scalar = 1) -> Tensor:
    if _is_one(value):
        return _multiply_add(s, term(s, a), term(s, b), s.operand(x))
    product = s.apply("mul", term(s, a), term(s, b), dtype=s.wide)
    return _multiply_add(s, term(s, value), product, s.operand(x))


@rule("addcdiv")
def _addcdiv(s: Site, x: Tensor, a: Tensor, b: Tensor, value: Scalar = 1) -> Tensor:
    quotient = s.apply("div", s.operand(a), s.operand(b), dtype=s.wide)
    return s.apply("fma", term(s, value), quotient, s.operand(x))


@rule("lerp.Scalar lerp.Tensor")
def _lerp(s: Site, start: Tensor, end: Tensor, weight: Argument) -> Tensor:
    """Interpolate from the nearer end, so that the result is exact at both ends."""
    a, b, w = s.operand(start), s.operand(end), term(s, weight)
    span = s.apply("sub", b, a, dtype=s.wide)
    from_start = s.apply("fma", w, span, a)
    from_end = s.apply("fma", s.apply("sub", w, s.operand(1), dtype=s.wide), span, b)
    if isinstance(weight, Number):
        return from_start if abs(weight) < 0.5 else from_end
    near = s.apply("lt", s.apply("abs", w, dtype=s.wide), s.operand(0.5, s.wide), dtype=torch.bool)
    return s.apply("where", near, from_start, from_end)


def _to_whole(name: str, s: Site, x: Tensor) -> Tensor:
    return s.apply(name, x) if s.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    rule(_name)(functools.partial(_to_whole, _name))


@rule("round.decimals")
def _round_decimals(s: Site, x: Tensor, decimals: int) -> Tensor:
    if not s.dtype.is_floating_point or abs(decimals) > sys.float_info.max_10_exp:
        raise Unsupported("for integers, or for more than 308 decimals")
    scale, (there, back) = 10.0 ** abs(decimals), ("mul", "div") if decimals >= 0 else ("div", "mul")
    return direct(back, s, s.apply("round", direct(there, s, x, scale)), scale)


@rule("frac")
def _frac(s: Site, x: Tensor) -> Tensor:
    return s.apply("sub", x, s.apply("trunc", x))


# Conditions


def compare(name: str, s: Site, a: Tensor, b: Argument) -> Tensor:
    """Compare two values in their common type, which follows PyTorch's promotion."""

    def like(x: Argument) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([1] if x.shape else [], dtype=x.dtype, device="cpu")
        return 0 if isinstance(x, Expr) else x

    common = torch.result_type(like(a), like(b))
    return s.apply(name, s.operand(a, common), s.operand(b, common), dtype=torch.bool)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(compare, _name))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(functools.partial(direct, f"bitwise_{_name}"))


@rule("isnan")
def _isnan(s: Site, x: Tensor) -> Tensor:
    return s.apply("ne", x, x)


@rule("signbit")
def _signbit(s: Site, x: Tensor) -> Tensor:
    return s.apply("signbit", x)


def _is_infinity(sign: int, s: Site, x: Tensor) -> Operand:
    """Test for the infinity of the given sign, or for either one if `sign` is 0."""
    if not x.dtype.is_floating_point:
        return s.operand(False)
    return compare("eq", s, x if sign else s.apply("abs", x, dtype=x.dtype), math.copysign(math.inf, sign))


for _name, _sign in {"isinf": 0, "isposinf": 1, "isneginf": -1}.items():
    rule(_name)(functools.partial(_is_infinity, _sign))


@rule("where.self")
def where(s: Site, condition: Tensor, a: Argument, b: Argument) -> Tensor:
    return s.apply("where", s.operand(condition, torch.bool), s.operand(a), s.operand(b))


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(s: Site, x: Tensor, mask: Tensor, value: Argument) -> Tensor:
    return where(s, mask, as_fill_value(s, value), x)


@rule("clamp clamp.Tensor")
def clamp(s: Site, x: Tensor, low: Argument | None = None, high: Argument | None = None) -> Tensor:
    x = x if low is None else direct("maximum", s, x, low)
    return x if high is None else direct("minimum", s, x, high)
