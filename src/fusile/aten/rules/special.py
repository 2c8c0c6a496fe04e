"""Translates the special functions, and the ops that take a float apart."""

import functools
import math
from collections.abc import Iterator

import torch

from fusile.aten.registry import Argument, Site, Unsupported, rule
from fusile.aten.rules.elementwise import compare, direct, term, where
from fusile.ir.dtypes import short_name
from fusile.ir.ops import Tensor

_LARGEST_ORDER = 170  # the highest order of polygamma; the factorial of a larger one overflows a double

_SPECIAL = "erfcx ndtri i0e i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1"
for _name, _overloads in {
    **{name: name for name in ("lgamma", "digamma", "erfinv")},
    **{name: f"special_{name}" for name in _SPECIAL.split()},
    "i0": "i0 special_modified_bessel_i0",
    "i1": "special_i1 special_modified_bessel_i1",
    "zeta": "special_zeta special_zeta.self_scalar special_zeta.other_scalar",
}.items():
    rule(_overloads)(functools.partial(direct, _name))


@rule("polygamma")
def _polygamma(s: Site, order: int, x: Tensor) -> Tensor:
    if not 0 <= order <= _LARGEST_ORDER:
        raise Unsupported(f"for an order above {_LARGEST_ORDER}")
    if order < 2:
        return direct(("digamma", "trigamma")[order], s, x)
    zeta = s.apply("zeta", s.operand(order + 1, s.wide), s.operand(x), dtype=s.wide)
    return s.apply("mul", s.operand(math.factorial(order) * (-1.0) ** (order + 1), s.wide), zeta)


def _times_logarithm(logarithm: str, s: Site, a: Argument, b: Argument) -> Tensor:
    x, y = term(s, a), term(s, b)
    is_zero = s.apply("eq", x, s.operand(0, x.dtype), dtype=torch.bool)
    vanishes = s.apply("bitwise_and", is_zero, s.apply("eq", y, y, dtype=torch.bool), dtype=torch.bool)
    return s.apply("where", vanishes, s.operand(0), s.apply("mul", x, s.apply(logarithm, y, dtype=s.wide)))


rule("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")(functools.partial(_times_logarithm, "log"))
for _form in ("default", "self_scalar", "other_scalar"):
    rule(f"special_xlog1py.{_form}")(functools.partial(_times_logarithm, "log1p"))


@rule("special_spherical_bessel_j0")
def _spherical_bessel_j0(s: Site, x: Tensor) -> Tensor:
    size = direct("abs", s, x)
    ratio = where(s, compare("eq", s, size, 0), 1, s.apply("div", s.apply("sin", size), size))
    return where(s, compare("eq", s, size, math.inf), 0, ratio)


@rule("angle")
def _angle(s: Site, x: Tensor) -> Tensor:
    return where(s, compare("ne", s, x, x), x, where(s, compare("lt", s, x, 0), math.pi, 0))


@rule("nextafter")
def _nextafter(s: Site, x: Tensor, toward: Tensor) -> Tensor:
    return direct("nextafter" if s.dtype == s.wide else f"nextafter_{short_name(s.dtype)}", s, x, toward)


@rule("frexp.Tensor")
def _frexp(s: Site, x: Tensor) -> Iterator[Tensor]:
    yield s.apply("mantissa", x)
    yield s.apply("exponent", x, dtype=s.wide)


@rule("ldexp.Tensor")
def _ldexp(s: Site, x: Tensor, power: Tensor) -> Tensor:
    if x.dtype.is_floating_point and not power.dtype.is_floating_point:
        return s.apply("ldexp", s.operand(x), s.operand(power, s.wide))
    return s.apply("mul", s.operand(x), s.apply("exp2", s.operand(power, s.wide), dtype=s.wide))
