"""The table of elementwise functions. All that the compiler knows about a function is in its row here.

A function converts its operands to one working type, computes in it, and rounds once to its result's type. The working
type is the arithmetic type of the result, or for a predicate that of the operands.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F

from fusile.ir import e2m1
from fusile.ir.dtypes import C_NAMES, HALVES, arithmetic_type, short_name
from fusile.ir.philox import philox


class TypeRule(enum.Enum):
    """The types that a function takes and gives."""

    ANY = enum.auto()
    NUMBER = enum.auto()  # It takes every type but bool.
    FLOAT = enum.auto()
    INTEGER = enum.auto()  # It takes integers and bool.
    PREDICATE = enum.auto()  # It takes any operands, and gives a bool.
    MOVE = enum.auto()  # It does no arithmetic, and so works in the result's own type. A condition stays bool.
    BITS = enum.auto()  # It works on bits, so its operands are not converted.

    def admits(self, dtype: torch.dtype) -> bool:
        """Return whether a result may have this type."""
        match self:
            case TypeRule.NUMBER:
                return dtype != torch.bool
            case TypeRule.FLOAT | TypeRule.INTEGER:
                return dtype.is_floating_point == (self is TypeRule.FLOAT)
            case TypeRule.PREDICATE:
                return dtype == torch.bool
        return True


class Accuracy(enum.Enum):
    """How far a kernel's result may be from the reference's, for a function of the rule FLOAT."""

    EXACT = enum.auto()  # Both are correctly rounded.
    LIBRARY = enum.auto()  # It is as accurate as a math library's usual functions.
    QUICK = enum.auto()  # It uses the GPU's approximate instructions.
    ROUGH = enum.auto()  # It has about the precision of fp16.
    SERIES = enum.auto()  # It is a special function, for which implementations differ more.


class Curve(enum.Enum):
    """What a function does between two arguments, which interval arithmetic must know."""

    MONOTONIC = enum.auto()  # It is monotonic on each side of zero.
    WAVY = enum.auto()  # It turns back, or crosses zero, at other arguments too.
    GRADIENT = enum.auto()  # It is its first operand times a wavy function of its last.
    JUMPY = enum.auto()  # Its values at the ends of an interval say nothing about those inside.
    EQUALITY = enum.auto()  # It changes only where its operands are equal.


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    rule: TypeRule
    cuda: str  # {0}, {1} and {2} are the operands, and {f} is the suffix of C's float functions, as in `exp{f}({0})`.
    reference: Callable[..., torch.Tensor]
    cost: int = 1  # It takes roughly this many instructions for each element.

    # These are for code generation.
    wraps: bool = False  # Signed integers may overflow in it.
    packed: bool = False  # A device header has a form of it for two 16-bit values at once.
    asserts: bool = False  # It can fail a device-side assertion, but only where its last operand is true.
    unpacks_nibble: bool = False  # It decodes one of the two 4-bit codes of a byte.

    # These decide where quick forms are used. See `approximate_unseen_bits` in rewrite/simplify.py.
    quick_cost: int | None = None  # If it has a quick form, this is that form's cost.
    well_conditioned: bool = False  # A small error in an operand stays small, as it need not in a sine or a floor.

    # These are for the interval arithmetic of ir/interpret/function_bounds.py.
    accuracy: Accuracy = Accuracy.LIBRARY
    curve: Curve = Curve.MONOTONIC
    divides: bool = False  # It divides integers too, and a kernel gives any value where the divisor is zero.
    reads_sign: bool = False  # It sees the sign bit even of a NaN, which kernels do not preserve.

    def __repr__(self) -> str:
        return self.name

    @property
    def arity(self) -> int:
        return sum(f"{{{i}}}" in self.cuda for i in range(3))

    @cached_property
    def quick(self) -> "Function | None":
        """Return the form for results that are only seen rounded to 16 bits. Its exponential is off by up to 2^-17."""
        if self.quick_cost is None:
            return None
        cuda = "quick::" + self.cuda.removeprefix("precise::")
        name = f"quick_{self.name}"
        return replace(self, name=name, cuda=cuda, cost=self.quick_cost, quick_cost=None, accuracy=Accuracy.QUICK)

    def operand_types(self, given: Sequence[torch.dtype], result: torch.dtype) -> list[torch.dtype]:
        """Return the types to which operands of the `given` types are converted."""
        if self.rule is TypeRule.BITS:
            return list(given)
        if self.rule is TypeRule.MOVE:
            return [torch.bool if self is WHERE and i == 0 else result for i in range(len(given))]
        return [arithmetic_type(given[0] if self.rule is TypeRule.PREDICATE else result)] * len(given)


def _check(name: str, message: str) -> Function:
    """Make a function that asserts, where {2} is true, that {0} is in [0, {1}).

    Its result is a safe index in any case.
    """

    def reference(position: torch.Tensor, extent: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
        valid = (position >= 0) & (position < extent)
        if (~valid & (live != 0)).any():
            raise IndexError(message)
        return position * valid

    return Function(name, TypeRule.INTEGER, f'checked({{0}}, {{1}}, {{2}}, "{message}")', reference, 3, asserts=True)


def _unscaled_e2m1(dtype: torch.dtype) -> Function:
    """Make the function that decodes the low or the high FP4 code of a byte.

    It only moves bits, so its result is the code's value times the least normal number of `dtype`.
    """

    def reference(byte: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
        return e2m1.decode(byte >> 4 * which.byte() & 15) * torch.finfo(dtype).tiny

    name = f"e2m1_in_{C_NAMES[dtype]}"
    return Function(name, TypeRule.BITS, name + "({0}, {1})", reference, 3, packed=True, unpacks_nibble=True)


def _offset_uint4(dtype: torch.dtype) -> Function:
    """Make the function that gives the low or the high half of a byte, plus 128 in bf16 or plus 1024 in fp16."""

    def reference(byte: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
        return (byte >> 4 * which.byte() & 15).float() + 1 / torch.finfo(dtype).eps

    name = f"uint4_in_{C_NAMES[dtype]}"
    return Function(name, TypeRule.BITS, name + "({0}, {1})", reference, 2, packed=True, unpacks_nibble=True)


def _float(name: str, cuda: str, reference: Callable[..., torch.Tensor], cost: int = 1, **fields: Any) -> Function:
    return Function(name, TypeRule.FLOAT, cuda, reference, cost, **fields)


def _libm(name: str, cost: int = 20, arity: int = 1, **fields: Any) -> Function:
    """Make a function that has the same name in C and in PyTorch."""
    operands = "{0}" if arity == 1 else "{0}, {1}"
    return _float(name, f"{name}{{f}}({operands})", getattr(torch, name), cost, **fields)


def _special(name: str, cuda: str, cost: int = 80, reference: Callable[..., torch.Tensor] | None = None) -> Function:
    """Make a special function, which by default has this name in `torch.special`."""
    reference = reference or getattr(torch.special, name)
    return _float(name, cuda, reference, cost, accuracy=Accuracy.SERIES, curve=Curve.WAVY)


def _operator(name: str, rule: TypeRule, sign: str, **fields: Any) -> Function:
    return Function(name, rule, f"({{0}} {sign} {{1}})", getattr(torch, name), **fields)


def _activation(name: str, reference: Callable[..., torch.Tensor], cost: int, quick: int, curve: Curve) -> Function:
    """Make a function of `Activations` in functions.cuh. A gradient takes the output's gradient, then the input."""
    operands = "{0}, {1}" if curve is Curve.GRADIENT else "{0}"
    return _float(name, f"precise::{name}({operands})", reference, cost, quick_cost=quick, curve=curve)


def _division(name: str, cuda: str, reference: Callable[..., torch.Tensor], cost: int, **fields: Any) -> Function:
    return Function(name, TypeRule.NUMBER, cuda + "({0}, {1})", reference, cost, divides=True, **fields)


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _narrow_nextafter(dtype: torch.dtype) -> Function:
    cuda = f"next_after<{C_NAMES[dtype]}>({{0}}, {{1}})"
    name = f"nextafter_{short_name(dtype)}"
    return _float(name, cuda, lambda a, b: a.to(dtype).nextafter(b.to(dtype)), accuracy=Accuracy.EXACT)


def _first_max(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.where(a >= b, a.max(b))


def _dot_term(a: torch.Tensor, b: torch.Tensor, is_live: torch.Tensor) -> torch.Tensor:
    return (a * b).where(is_live != 0, 0)


def _ldexp(x: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    return torch.ldexp(x, power.clamp(-9999, 9999).int())


NOT_A_PROBABILITY = "a probability is not between 0 and 1"
NOT_A_DISTRIBUTION = "the weights of a multinomial are negative, infinite, NaN, or all zero"

_ATEN = torch.ops.aten
_TABLE = [
    # Moves, checks and bits
    Function("copy", TypeRule.MOVE, "{0}", torch.clone, 0, well_conditioned=True),
    Function("where", TypeRule.MOVE, "({0} ? {1} : {2})", torch.where, packed=True, well_conditioned=True),
    # It is a copy whose result is always an anchor and is held in registers, for a value with very many uses.
    Function("computed_once", TypeRule.MOVE, "{0}", torch.clone, 0),
    # It is {0} where the flag {1}, which is 0 or 1, is set. Elsewhere nothing may use it, and a kernel may skip it.
    Function("only_if", TypeRule.BITS, "({1} ? {0} : {0})", lambda x, _: x.clone(), 0),
    _check("checked_index", "index out of range"),
    _check("checked_probability", NOT_A_PROBABILITY),
    _check("checked_distribution", NOT_A_DISTRIBUTION),
    _check("checked_fill", "a fill value cannot be converted to the type of the tensor without overflow"),
    _check("checked_offset", "the offsets of the groups do not ascend, are not aligned, or leave their rows"),
    Function("round_e2m1", TypeRule.BITS, "round_e2m1({0})", e2m1.encode, 8),  # It turns fp32 into a uint8 code.
    *map(_unscaled_e2m1, HALVES),
    *map(_offset_uint4, HALVES),
    # It gives word number {2} of the four random words for the key {0} and the counter {1}.
    Function("philox", TypeRule.INTEGER, "philox({0}, {1}, {2})", philox, 12),
    # Arithmetic
    _operator("add", TypeRule.ANY, "+", wraps=True, packed=True, well_conditioned=True),
    _operator("sub", TypeRule.NUMBER, "-", wraps=True, packed=True, well_conditioned=True),
    _operator("mul", TypeRule.ANY, "*", wraps=True, packed=True, well_conditioned=True),
    _operator("div", TypeRule.FLOAT, "/", cost=10, accuracy=Accuracy.EXACT, well_conditioned=True),
    # It is within two units in the last place, and serves inside composite functions and for 16-bit quotients.
    _float("quick_div", "quick_div({0}, {1})", torch.div, 3, accuracy=Accuracy.QUICK, well_conditioned=True),
    # It takes these few instructions if many elements share the divisor, and nearly always rounds correctly.
    _float("shared_div", "shared_div({0}, {1})", torch.div, 3, accuracy=Accuracy.LIBRARY, well_conditioned=True),
    # It is a term of a softmax's sum: exp(-|x|), but 1 for the NaN that is the difference of two equal infinities.
    _float("shrink", "MaxSum::shrink({0})", lambda x: (-x.abs()).exp().nan_to_num(1), 3, accuracy=Accuracy.QUICK),
    # It is one instruction, which flushes subnormal results to zero.
    _float("quick_exp2", "exp2_flushed({0})", torch.exp2, 2, accuracy=Accuracy.QUICK),
    # It is one instruction, with a relative error of up to 2^-11. It stands for a tanh that eager rounds to 16 bits.
    _float("rough_tanh", "tanh_approx({0})", torch.tanh, 2, accuracy=Accuracy.ROUGH),
    _float("fma", "fma{f}({0}, {1}, {2})", lambda a, b, c: torch.addcmul(c, a, b), well_conditioned=True),
    # It is a term of a sum that a library would compute in its own way: the product {0} * {1} where {2} is true, and
    # zero elsewhere. Unlike a user's multiply, it may be contracted with that sum into an fma.
    _float("dot_term", "({2} != 0 ? {0} * {1} : 0)", _dot_term, accuracy=Accuracy.EXACT, well_conditioned=True),
    _division("floor_div", "floor_div", torch.floor_divide, 30),
    _division("trunc_div", "trunc_div", partial(torch.div, rounding_mode="trunc"), 20),
    _division("remainder", "floor_mod", torch.remainder, 30, curve=Curve.JUMPY),
    _division("fmod", "trunc_mod", torch.fmod, 30, curve=Curve.JUMPY),
    _libm("pow", 60, arity=2),
    Function("whole_power", TypeRule.INTEGER, "whole_power({0}, {1})", torch.pow, 30),
    Function("gcd", TypeRule.INTEGER, "gcd({0}, {1})", torch.gcd, 200),
    _libm("atan2", 40, arity=2),
    _libm("hypot", 20, arity=2),
    # The parts of a float
    _libm("nextafter", 10, arity=2, accuracy=Accuracy.EXACT),
    *map(_narrow_nextafter, HALVES),
    _libm("copysign", 1, arity=2, accuracy=Accuracy.EXACT, reads_sign=True),
    Function("signbit", TypeRule.PREDICATE, "sign_bit({0})", torch.signbit, reads_sign=True),
    _float("mantissa", "mantissa({0})", lambda x: x.frexp().mantissa, 8, accuracy=Accuracy.EXACT, curve=Curve.JUMPY),
    _float("exponent", "exponent_of({0})", lambda x: x.frexp().exponent, 8, accuracy=Accuracy.EXACT),
    _float("ldexp", "scale_by_two({0}, {1})", _ldexp, 10, accuracy=Accuracy.EXACT),
    # Extrema and signs
    *(_libm(name, 1, arity=2, accuracy=Accuracy.EXACT) for name in ("fmax", "fmin")),
    Function("maximum", TypeRule.ANY, "maximum({0}, {1})", torch.maximum, packed=True, well_conditioned=True),
    Function("minimum", TypeRule.ANY, "minimum({0}, {1})", torch.minimum, packed=True, well_conditioned=True),
    # It is a maximum that gives the first of two zeros, whatever their signs.
    _float("first_max", "({0} >= {1} ? {0} : maximum({0}, {1}))", _first_max, accuracy=Accuracy.EXACT),
    Function("neg", TypeRule.NUMBER, "(-{0})", torch.neg, wraps=True, packed=True, well_conditioned=True),
    Function("abs", TypeRule.NUMBER, "absolute({0})", torch.abs, packed=True, well_conditioned=True),
    Function("sign", TypeRule.NUMBER, "sign({0})", torch.sign, 3),
    # Logic and comparisons
    _operator("bitwise_and", TypeRule.INTEGER, "&"),
    _operator("bitwise_or", TypeRule.INTEGER, "|"),
    _operator("bitwise_xor", TypeRule.INTEGER, "^"),
    Function("bitwise_not", TypeRule.INTEGER, "bitwise_not({0})", torch.bitwise_not),
    Function("bitwise_left_shift", TypeRule.INTEGER, "shift_left({0}, {1})", torch.bitwise_left_shift, 2),
    Function("bitwise_right_shift", TypeRule.INTEGER, "shift_right({0}, {1})", torch.bitwise_right_shift, 2),
    _operator("eq", TypeRule.PREDICATE, "==", curve=Curve.EQUALITY),
    _operator("ne", TypeRule.PREDICATE, "!=", curve=Curve.EQUALITY),
    _operator("lt", TypeRule.PREDICATE, "<"),
    _operator("le", TypeRule.PREDICATE, "<="),
    _operator("gt", TypeRule.PREDICATE, ">"),
    _operator("ge", TypeRule.PREDICATE, ">="),
    # The math library
    *(_libm(name, 1, accuracy=Accuracy.EXACT) for name in ("floor", "ceil", "trunc")),
    _float("round", "rint{f}({0})", torch.round, accuracy=Accuracy.EXACT),
    _libm("exp", 8, quick_cost=5),
    _libm("tanh", quick_cost=10),
    *(_libm(name, 8) for name in ("exp2", "sqrt", "rsqrt")),
    *map(_libm, ("expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "sinh", "cosh")),
    *(_libm(name, curve=Curve.WAVY) for name in ("sin", "cos", "tan")),
    *map(_libm, ("asin", "acos", "atan", "asinh", "acosh", "atanh")),
    _libm("erfinv", 30),
    _float("erfcinv", "erfcinv{f}({0})", lambda x: torch.special.ndtri(x.double() / 2) * -(0.5**0.5), 30),
    # Special functions
    _special("lgamma", "lgamma{f}({0})", reference=torch.lgamma),
    _special("erfcx", "erfcx{f}({0})"),
    _special("ndtri", "normcdfinv{f}({0})"),
    _special("digamma", "digamma({0})"),
    _special("trigamma", "trigamma({0})", 150, lambda x: x.polygamma(1)),
    _special("zeta", "zeta({0}, {1})", 800),
    *(_special(f"bessel_{kind}", kind + "{f}({0})") for kind in ("j0", "j1", "y0", "y1")),
    _special("i0", "bessel_i<0>({0})"),
    _special("i1", "bessel_i<1>({0})"),
    _special("i0e", "scaled_bessel_i<0>({0})"),
    _special("i1e", "scaled_bessel_i<1>({0})"),
    # Activations
    _activation("sigmoid", torch.sigmoid, 10, quick=7, curve=Curve.MONOTONIC),
    _activation("silu", F.silu, 10, quick=7, curve=Curve.WAVY),
    _activation("gelu", lambda x: x * torch.special.ndtr(x), 25, quick=11, curve=Curve.WAVY),
    _activation("gelu_tanh", _gelu_tanh, 12, quick=9, curve=Curve.WAVY),
    _activation("silu_backward", _ATEN.silu_backward, 14, quick=11, curve=Curve.GRADIENT),
    _activation("gelu_backward", _ATEN.gelu_backward, 35, quick=16, curve=Curve.GRADIENT),
    _activation("gelu_tanh_backward", partial(_ATEN.gelu_backward, approximate="tanh"), 18, 15, Curve.GRADIENT),
]

BIT_CASTS = {
    (a, b): Function(f"{x}_as_{y}", TypeRule.BITS, f"bit_cast<{y}, {x}>({{0}})", methodcaller("view", b), 0)
    for (a, x), (b, y) in permutations(C_NAMES.items(), 2)
    if a.itemsize == b.itemsize and b != torch.bool
}

_QUICK_FORMS = [function.quick for function in _TABLE if function.quick]
FUNCTIONS = {function.name: function for function in (*_TABLE, *_QUICK_FORMS, *BIT_CASTS.values())}
COPY, WHERE = FUNCTIONS["copy"], FUNCTIONS["where"]
ONLY_IF = FUNCTIONS["only_if"]
COMPUTED_ONCE, DOT_TERM = FUNCTIONS["computed_once"], FUNCTIONS["dot_term"]
