"""The table of elementwise functions.

A function converts its operands to one working type, computes in it, and rounds once to its result's type.
The working type is the arithmetic type of the result; for a predicate, that of the operands.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from operator import methodcaller

import torch
import torch.nn.functional as F

from fusile.ir import e2m1
from fusile.ir.dtypes import C_NAMES, HALVES, arithmetic_type, short_name
from fusile.ir.philox import philox


class TypeRule(enum.Enum):
    """Which types a function takes and gives."""

    ANY = enum.auto()
    NUMBER = enum.auto()  # all but bool
    FLOAT = enum.auto()
    INTEGER = enum.auto()  # with bool
    PREDICATE = enum.auto()  # any operands, a bool result
    MOVE = enum.auto()  # no arithmetic: works in the result's own type; a condition stays bool
    BITS = enum.auto()  # the operand is not converted

    def admits(self, dtype: torch.dtype) -> bool:
        """Whether a result may have this type."""
        match self:
            case TypeRule.NUMBER:
                return dtype != torch.bool
            case TypeRule.FLOAT | TypeRule.INTEGER:
                return dtype.is_floating_point == (self is TypeRule.FLOAT)
            case TypeRule.PREDICATE:
                return dtype == torch.bool
        return True


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    rule: TypeRule
    cuda: str  # {0}, {1}, ... are the operands; {f} is the suffix of C's float functions, or nothing
    reference: Callable[..., torch.Tensor]
    cost: int = 1  # roughly, instructions for each element
    wraps: bool = False  # signed integers may overflow
    packed: bool = False  # pairs.cuh has it for two 16-bit values at once
    asserts: bool = False  # but only where its last operand holds
    divides: bool = False  # integers too; by zero, a kernel gives any value

    def __repr__(self) -> str:
        return self.name

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.cuda for i in range(3))

    def operand_types(self, given: Sequence[torch.dtype], result: torch.dtype) -> list[torch.dtype]:
        """The types to which operands of the `given` types are converted."""
        if self.rule is TypeRule.BITS:
            return list(given)
        if self.rule is TypeRule.MOVE:
            return [torch.bool if self.name == "where" and i == 0 else result for i in range(len(given))]
        return [arithmetic_type(given[0] if self.rule is TypeRule.PREDICATE else result)] * len(given)


def _check(name: str, message: str) -> Function:
    """Asserts, where {2} holds, that {0} is in [0, {1}); gives an index that is safe in any case."""

    def reference(position: torch.Tensor, extent: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
        valid = (position >= 0) & (position < extent)
        if (~valid & (live != 0)).any():
            raise IndexError(message)
        return position * valid

    return Function(name, TypeRule.INTEGER, f'checked({{0}}, {{1}}, {{2}}, "{message}")', reference, 3, asserts=True)


def _unscaled_e2m1(dtype: torch.dtype) -> Function:
    def reference(byte: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
        return e2m1.decode(byte >> 4 * which.byte() & 15) * torch.finfo(dtype).tiny

    name = f"e2m1_in_{C_NAMES[dtype]}"
    return Function(name, TypeRule.BITS, name + "({0}, {1})", reference, 3, packed=True)


def _libm(name: str, cost: int = 20) -> Function:
    return Function(name, TypeRule.FLOAT, name + "{f}({0})", getattr(torch, name), cost)


def _operator(name: str, rule: TypeRule, sign: str) -> Function:
    return Function(
        name, rule, f"({{0}} {sign} {{1}})", getattr(torch, name), wraps=sign in "+-*", packed=sign in "+-*"
    )


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _narrow_nextafter(dtype: torch.dtype) -> Function:
    cuda = f"next_after<{C_NAMES[dtype]}>({{0}}, {{1}})"
    return Function(
        f"nextafter_{short_name(dtype)}", TypeRule.FLOAT, cuda, lambda a, b: a.to(dtype).nextafter(b.to(dtype))
    )


def _ldexp(x: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    return torch.ldexp(x, power.clamp(-9999, 9999).int())


NOT_A_PROBABILITY = "a probability is not between 0 and 1"

_ATEN = torch.ops.aten
_TABLE = [
    Function("copy", TypeRule.MOVE, "{0}", torch.clone, 0),
    Function("where", TypeRule.MOVE, "({0} ? {1} : {2})", torch.where, packed=True),
    _check("checked_index", "index out of range"),
    _check("checked_probability", NOT_A_PROBABILITY),
    _check("checked_fill", "a fill value cannot be converted to the type of the tensor without overflow"),
    _check("checked_offset", "the offsets of the groups do not ascend, are not aligned, or leave their rows"),
    Function("round_e2m1", TypeRule.BITS, "round_e2m1({0})", e2m1.encode, 8),  # from fp32 to a uint8 code
    # The low or the high code of a byte. Its bits are only moved, so the value is times the least normal number.
    *map(_unscaled_e2m1, HALVES),
    # With the key {0} and the counter {1}, the {2}th of four random words of 32 bits.
    Function("philox", TypeRule.INTEGER, "philox({0}, {1}, {2})", philox, 12),
    _operator("add", TypeRule.ANY, "+"),
    _operator("sub", TypeRule.NUMBER, "-"),
    _operator("mul", TypeRule.ANY, "*"),
    Function("div", TypeRule.FLOAT, "({0} / {1})", torch.div, 10),
    # Within two units in the last place: for the inside of composite functions, and 16-bit quotients.
    Function("quick_div", TypeRule.FLOAT, "quick_div({0}, {1})", torch.div, 3),
    # A term of a softmax's sum: exp(-|x|), but 1 for the NaN between two equal infinities.
    Function("shrink", TypeRule.FLOAT, "MaxSum::shrink({0})", lambda x: (-x.abs()).exp().nan_to_num(1), 3),
    Function("fma", TypeRule.FLOAT, "fma{f}({0}, {1}, {2})", lambda a, b, c: torch.addcmul(c, a, b)),
    Function("floor_div", TypeRule.NUMBER, "floor_div({0}, {1})", torch.floor_divide, 30, divides=True),
    Function(
        "trunc_div", TypeRule.NUMBER, "trunc_div({0}, {1})", partial(torch.div, rounding_mode="trunc"), 20, divides=True
    ),
    Function("remainder", TypeRule.NUMBER, "floor_mod({0}, {1})", torch.remainder, 30, divides=True),
    Function("fmod", TypeRule.NUMBER, "trunc_mod({0}, {1})", torch.fmod, 30, divides=True),
    Function("pow", TypeRule.FLOAT, "pow{f}({0}, {1})", torch.pow, 60),
    Function("whole_power", TypeRule.INTEGER, "whole_power({0}, {1})", torch.pow, 30),
    Function("gcd", TypeRule.INTEGER, "gcd({0}, {1})", torch.gcd, 200),
    *(
        Function(name, TypeRule.FLOAT, name + "{f}({0}, {1})", getattr(torch, name), cost)
        for name, cost in {"atan2": 40, "hypot": 20, "nextafter": 10, "copysign": 1, "fmax": 1, "fmin": 1}.items()
    ),
    *map(_narrow_nextafter, (torch.float16, torch.bfloat16)),
    Function("signbit", TypeRule.PREDICATE, "sign_bit({0})", torch.signbit),
    Function("mantissa", TypeRule.FLOAT, "mantissa({0})", lambda x: x.frexp().mantissa, 8),
    Function("exponent", TypeRule.FLOAT, "exponent_of({0})", lambda x: x.frexp().exponent, 8),
    Function("ldexp", TypeRule.FLOAT, "scale_by_two({0}, {1})", _ldexp, 10),
    Function("maximum", TypeRule.ANY, "maximum({0}, {1})", torch.maximum, packed=True),
    Function("minimum", TypeRule.ANY, "minimum({0}, {1})", torch.minimum, packed=True),
    # Of two zeros, the first.
    Function(
        "first_max", TypeRule.FLOAT, "({0} >= {1} ? {0} : maximum({0}, {1}))", lambda a, b: a.where(a >= b, a.max(b))
    ),
    Function("neg", TypeRule.NUMBER, "(-{0})", torch.neg, wraps=True, packed=True),
    Function("abs", TypeRule.NUMBER, "absolute({0})", torch.abs),
    Function("sign", TypeRule.NUMBER, "sign({0})", torch.sign, 3),
    _operator("bitwise_and", TypeRule.INTEGER, "&"),
    _operator("bitwise_or", TypeRule.INTEGER, "|"),
    _operator("bitwise_xor", TypeRule.INTEGER, "^"),
    Function("bitwise_not", TypeRule.INTEGER, "bitwise_not({0})", torch.bitwise_not),
    Function("bitwise_left_shift", TypeRule.INTEGER, "shift_left({0}, {1})", torch.bitwise_left_shift, 2),
    Function("bitwise_right_shift", TypeRule.INTEGER, "shift_right({0}, {1})", torch.bitwise_right_shift, 2),
    _operator("eq", TypeRule.PREDICATE, "=="),
    _operator("ne", TypeRule.PREDICATE, "!="),
    _operator("lt", TypeRule.PREDICATE, "<"),
    _operator("le", TypeRule.PREDICATE, "<="),
    _operator("gt", TypeRule.PREDICATE, ">"),
    _operator("ge", TypeRule.PREDICATE, ">="),
    *(_libm(name, 1) for name in ("floor", "ceil", "trunc")),
    Function("round", TypeRule.FLOAT, "rint{f}({0})", torch.round),
    *(_libm(name, 8) for name in ("exp", "exp2", "sqrt", "rsqrt")),
    *map(_libm, ("expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "tanh", "sinh", "cosh")),
    *map(_libm, ("sin", "cos", "tan", "asin", "acos", "atan", "asinh", "acosh", "atanh")),
    _libm("lgamma", 80),
    _libm("erfinv", 30),
    Function(
        "erfcinv", TypeRule.FLOAT, "erfcinv{f}({0})", lambda x: torch.special.ndtri(x.double() / 2) * -(0.5**0.5), 30
    ),
    *(
        Function(name, TypeRule.FLOAT, cuda + "({0})", getattr(torch.special, name), 80)
        for name, cuda in {
            "erfcx": "erfcx{f}",
            "ndtri": "normcdfinv{f}",
            "digamma": "digamma",
            **{f"bessel_{kind}": kind + "{f}" for kind in ("j0", "j1", "y0", "y1")},
            **{f"i{order}": f"bessel_i<{order}>" for order in (0, 1)},
            **{f"i{order}e": f"scaled_bessel_i<{order}>" for order in (0, 1)},
        }.items()
    ),
    Function("trigamma", TypeRule.FLOAT, "trigamma({0})", lambda x: x.polygamma(1), 150),
    Function("zeta", TypeRule.FLOAT, "zeta({0}, {1})", torch.special.zeta, 800),
    Function("sigmoid", TypeRule.FLOAT, "precise::sigmoid({0})", torch.sigmoid, 10),
    Function("silu", TypeRule.FLOAT, "precise::silu({0})", F.silu, 10),
    Function("gelu", TypeRule.FLOAT, "precise::gelu({0})", lambda x: x * torch.special.ndtr(x), 25),
    Function("gelu_tanh", TypeRule.FLOAT, "precise::gelu_tanh({0})", _gelu_tanh, 12),
    # The gradient first, then the forward's input.
    Function("silu_backward", TypeRule.FLOAT, "precise::silu_backward({0}, {1})", _ATEN.silu_backward, 14),
    Function("gelu_backward", TypeRule.FLOAT, "precise::gelu_backward({0}, {1})", _ATEN.gelu_backward, 35),
    Function(
        "gelu_tanh_backward",
        TypeRule.FLOAT,
        "precise::gelu_tanh_backward({0}, {1})",
        lambda grad, x: _ATEN.gelu_backward(grad, x, approximate="tanh"),
        18,
    ),
]

# For results that are only ever seen rounded to 16 bits: the exponential inside is off by up to 2^-17.
_QUICK_COSTS = {"gelu": 11, "gelu_backward": 16}  # The others save three instructions.
QUICK = {
    f: replace(
        f,
        name=f"quick_{f.name}",
        cuda="quick::" + f.cuda.removeprefix("precise::"),
        cost=_QUICK_COSTS.get(f.name, f.cost - 3),
    )
    for f in _TABLE
    if f.name == "exp" or f.cuda.startswith("precise::")
}

BIT_CASTS = {
    (a, b): Function(f"{x}_as_{y}", TypeRule.BITS, f"bit_cast<{y}, {x}>({{0}})", methodcaller("view", b), 0)
    for (a, x), (b, y) in permutations(C_NAMES.items(), 2)
    if a.itemsize == b.itemsize and b != torch.bool
}

FUNCTIONS = {function.name: function for function in (*_TABLE, *QUICK.values(), *BIT_CASTS.values())}
COPY, WHERE = FUNCTIONS["copy"], FUNCTIONS["where"]
