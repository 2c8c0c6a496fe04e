"""Defines the elementwise ops, on tensors and on scalars. Most reuse ATen's rules, with nvFuser's type promotion."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusile.aten.registry import RULES, Argument, Site
from fusile.aten.rules import activations  # noqa: F401
from fusile.aten.rules.elementwise import direct
from fusile.compose.block_scales import FP4
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.ops.promotion import arithmetic, common, floating, is_integral, promoted
from fusile.frontends.nvfuser.ops.quantization import cast_from_fp4, cast_to_fp4
from fusile.frontends.nvfuser.translate.context import OPS, Number, OpContext, Scalar, Term, Value, op, rounded
from fusile.frontends.nvfuser.translate.extents import Extents
from fusile.ir.builder import broadcast_shapes
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import Expr, expr
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Constant, Operand, Tensor

Compute = Callable[..., Operand]  # takes a site and the operands
TypeRule = Callable[..., torch.dtype]

COMPLEX = "complex numbers are not a kernel type"


def elementwise(
    ctx: OpContext,
    compute: Compute,
    terms: Sequence[Term],
    types: Sequence[torch.dtype],
    dtype: torch.dtype,
    eager: Callable[..., torch.Tensor] | None = None,
) -> Term:
    """Cast the terms to `types`, apply `compute`, and return the result as `dtype`.

    Constant scalars are folded. Kernels have no complex types, so with complex operands `eager` is called instead.
    """
    values = [x for x in terms if isinstance(x, Value)]
    scalars = [x for x in terms if isinstance(x, Scalar)]
    known, sources = None, frozenset[int]().union(*(x.sources for x in scalars))
    if not values and all(x.value is not None for x in scalars):
        known = _fold(lambda host, *tensors: elementwise(host, compute, tensors, types, dtype, eager), scalars)
        if all(isinstance(x.form, Number) for x in scalars):
            return Scalar(dtype, known, known, sources)

    shape = ctx.broadcast(*(x.shape for x in values))
    fitted = {x: ctx.fit(x.t, shape) for x in values}
    extents = broadcast_shapes(*(t.shape for t in fitted.values()))
    given = zip(terms, types, strict=True)
    operands = [ctx.b.cast(fitted[x], to) if isinstance(x, Value) else ctx.operand(x, to) for x, to in given]
    is_complex = any(t.is_complex for t in (*types, dtype))
    if is_complex or not values:
        operands = [x if isinstance(x, Tensor) else ctx.b.apply("copy", x) for x in operands]
    if eager and is_complex:
        result: Operand = ctx.call(eager, operands, ctx.b.tensor(extents, dtype), COMPLEX).t
    else:
        result = compute(ctx.site(dtype, extents), *(x if isinstance(x, Tensor) else x.value for x in operands))
    if isinstance(result, Constant) or result.shape != extents or result.dtype != dtype:
        result = ctx.b.apply("copy", result, dtype=dtype, shape=extents)
    if values:
        return Value(result, shape)
    return Scalar(dtype, result, known, sources)


def _fold(write: Callable[..., Term], scalars: Sequence[Scalar]) -> Number:
    """Evaluate an op on known scalars with the reference interpreter."""
    host = OpContext(torch.device("cpu"), Extents())
    result = write(host, *(Value.of(host.b.apply("copy", rounded(x.value, x.dtype))) for x in scalars))
    assert isinstance(result, Value)
    try:
        value: Number = evaluate(Fusion((), tuple(host.b.ops), (result.t,)), [])[0].item()
    except RuntimeError as error:
        raise DefinitionError(f"PyTorch cannot compute it of {[x.value for x in scalars]}: {error}") from None
    return value


def _on_sizes(ctx: OpContext, name: str, terms: Sequence[Term]) -> Scalar | None:
    """Return integer arithmetic on sizes as an expression, so that it can serve as a size. Otherwise return None."""
    scalars = [x for x in terms if isinstance(x, Scalar) and x.dtype == torch.int64]
    forms = [expr(x.form) for x in scalars if isinstance(x.form, int | Expr)]
    if len(forms) < len(terms) or all(e.value is not None for e in forms):
        return None
    divides = name in ("div", "mod", "remainder")
    if divides and (ctx.extents.is_less(forms[0], 0) or ctx.extents.is_less(forms[1], 1)):
        return None
    rules = {"div": operator.floordiv, "remainder": operator.mod, "minimum": ctx.extents.least}
    rules["maximum"] = lambda a, b: -ctx.extents.least(-a, -b)
    if name not in (*rules, "add", "sub", "mul", "neg", "mod"):
        return None
    return ctx.integer(
        (rules.get(name) or getattr(operator, name))(*forms), frozenset().union(*(x.sources for x in scalars))
    )


def _define(names: str, arity: int, rule: TypeRule, compute: Compute | None = None, predicate: bool = False) -> None:
    """Register elementwise ops under each of `names`.

    `rule` gives the type to compute in, and a `predicate` returns Bool. Without `compute`, an op is the function of the
    same name in ir/functions.py.
    """

    def write(name: str, ctx: OpContext, *given: object) -> Term:
        if len(given) != arity:
            raise DefinitionError(f"expected {arity} operands, but got {len(given)}")
        terms = list(map(ctx.term, given))
        if compute is _copy and isinstance(terms[0], Value) and terms[0].is_plain_scales:
            return terms[0]  # with its layout
        dtype = rule(*terms)
        function, eager = compute or partial(_function, name), _EAGER.get(name) or getattr(torch, name, None)
        if predicate:
            result = torch.bool
        elif name in ("abs", "real", "imag"):
            result = dtype.to_real()
        else:
            result = dtype
        if dtype.is_complex and name in _REAL_ONLY:
            raise DefinitionError("it does not take complex numbers")
        return _on_sizes(ctx, name, terms) or elementwise(ctx, function, terms, [dtype] * arity, result, eager)

    OPS.update({name: partial(write, name) for name in names.split()})


def _function(name: str, s: Site, *operands: Argument) -> Tensor:
    """Apply a function of the IR. Arithmetic on bool is done in int32."""
    wide = torch.int32 if s.dtype == torch.bool and not name.startswith("bitwise") else s.dtype
    return s.apply(name, *(s.operand(x, wide) for x in operands), dtype=wide)


def _aten(overload: str) -> Compute:
    return RULES[f"aten.{overload}"].write


def _demanding(what: str, admits: Callable[[torch.dtype], bool]) -> TypeRule:
    def rule(*terms: Term) -> torch.dtype:
        if not admits(dtype := common(*terms)):
            raise DefinitionError(f"it takes only {what}, not {DATA_TYPES[dtype]}")
        return dtype

    return rule


def _by_kind(for_floats: str, for_integers: str) -> Compute:
    return lambda s, *x: _function(for_floats if s.dtype.is_floating_point else for_integers, s, *x)


def _compare(name: str, s: Site, a: Argument, b: Argument) -> Tensor:
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Tensor))
    return s.apply(name, s.operand(a, dtype), s.operand(b, dtype))


def _logical_right_shift(s: Site, a: Argument, b: Argument) -> Tensor:
    """Shift right without sign extension: shift by one and clear the sign bit, and then shift by the rest."""
    half = _function("bitwise_and", s, _function("bitwise_right_shift", s, a, 1), torch.iinfo(s.dtype).max)
    shifted = _function("bitwise_right_shift", s, half, _function("sub", s, b, 1))
    return s.b.apply("where", s.b.apply("eq", s.operand(b), s.operand(0)), s.operand(a), shifted)


def _is_finite(s: Site, x: Tensor) -> Operand:
    if not x.dtype.is_floating_point:
        return s.operand(True)
    return _compare("lt", s, s.apply("abs", x, dtype=arithmetic_type(x.dtype)), math.inf)


def _copy(s: Site, x: Tensor) -> Tensor:
    return s.b.apply("copy", x)


_EAGER: dict[str, Callable[..., torch.Tensor]] = {
    "set": torch.clone,
    "segment_set": torch.clone,
    "truediv": torch.div,
    "silu": lambda x: x * x.sigmoid(),
}
_REAL_ONLY = """ceil floor round trunc frac relu sign signbit erf erfc erfinv erfcinv lgamma isneginf isposinf atan2
    fmod mod remainder maximum minimum ge gt le lt""".split()  # noqa: SIM905
_BITS = _demanding("integers and bool", is_integral)
_INTEGERS = _demanding("integers", lambda dtype: is_integral(dtype) and dtype != torch.bool)

_define("acos acosh asin asinh atan atanh cos cosh erf erfc erfcinv erfinv exp exp2 expm1 lgamma", 1, floating)
_define("log log10 log1p log2 rsqrt sigmoid sin sinh sqrt tan tanh", 1, floating)
_define("reciprocal", 1, floating, _aten("reciprocal.default"))
_define("neg", 1, arithmetic)
_define("abs sign", 1, common)
_define("set segment_set real", 1, common, _copy)
_define("imag", 1, _demanding("complex numbers", lambda dtype: dtype.is_complex))
_define("silu", 1, common, lambda s, x: s.apply("silu", x, dtype=torch.float32 if is_integral(s.dtype) else s.dtype))
_define("frac", 1, common, lambda s, x: s.operand(0) if is_integral(s.dtype) else _aten("frac.default")(s, x))
_define("bitwise_not", 1, _BITS)
for _name in ("ceil", "floor", "round", "trunc", "relu"):
    _define(_name, 1, common, _aten(f"{_name}.default"))
for _name in ("isinf", "isnan", "isneginf", "isposinf", "signbit"):
    _define(_name, 1, common, _aten(f"{_name}.default"), predicate=True)
_define("isfinite", 1, common, _is_finite, predicate=True)
_define("isreal", 1, common, lambda s, _: s.operand(True), predicate=True)
_define("logical_not", 1, common, _aten("logical_not.default"), predicate=True)

_define("add sub mul fmod remainder maximum minimum", 2, arithmetic)
_define("mod", 2, arithmetic, partial(_function, "fmod"))
_define("div", 2, arithmetic, _by_kind("div", "trunc_div"))
_define("pow", 2, arithmetic, _by_kind("pow", "whole_power"))
_define("atan2", 2, floating)
_define("truediv", 2, floating, partial(direct, "div"))
_define("nextafter", 2, _demanding("Float and Double", lambda dtype: dtype in (torch.float32, torch.float64)))
_define("bitwise_and bitwise_or bitwise_xor", 2, _BITS)
_define("bitwise_left_shift bitwise_right_shift gcd", 2, _INTEGERS)
_define("logical_right_shift", 2, _INTEGERS, _logical_right_shift)
for _name in ("eq", "ne", "ge", "gt", "le", "lt"):
    _define(_name, 2, arithmetic, partial(_compare, _name), predicate=True)
for _name in ("logical_and", "logical_or"):
    _define(_name, 2, common, _aten(f"{_name}.default"), predicate=True)


@op("cast")
def _cast(ctx: OpContext, arg: object, dtype: DataType) -> Term:
    x, wanted = ctx.term(arg), torch_dtype(dtype)
    if x.dtype == wanted and (isinstance(x, Scalar) or x.is_plain_scales or wanted == FP4):
        return x
    if isinstance(x, Value) and wanted == FP4:
        return cast_to_fp4(ctx, x)
    if isinstance(x, Value) and x.dtype == FP4:
        x = cast_from_fp4(ctx, x)
        if x.dtype == wanted:
            return x
    return elementwise(ctx, lambda _, converted: converted, [x], [wanted], wanted)


@op("complex")
def _complex(ctx: OpContext, real: object, imag: object) -> Term:
    terms = ctx.term(real), ctx.term(imag)
    dtype = _demanding("Float and Double", lambda dtype: dtype in (torch.float32, torch.float64))(*terms)
    return elementwise(ctx, _copy, terms, [dtype] * 2, dtype.to_complex(), torch.complex)


@op("where")
def _where(ctx: OpContext, condition: object, a: object, b: object) -> Term:
    terms = [ctx.term(x) for x in (condition, a, b)]
    if terms[0].dtype != torch.bool:
        raise DefinitionError(f"the condition must be Bool, not {DATA_TYPES[terms[0].dtype]}")
    dtype = common(*terms[1:])
    return elementwise(ctx, _aten("where.self"), terms, [torch.bool, dtype, dtype], dtype, torch.where)


@op("lerp")
def _lerp(ctx: OpContext, start: object, end: object, weight: object) -> Term:
    terms = [ctx.term(x) for x in (start, end, weight)]
    dtype = arithmetic(*terms)
    if isinstance(terms[1], Scalar) and not dtype.is_complex:  # unlike other scalars, it may widen the result
        dtype = promoted(dtype, terms[1].dtype)

    def whole(s: Site, a: Argument, b: Argument, share: Argument) -> Tensor:
        return _function("add", s, a, _function("mul", s, share, _function("sub", s, b, a)))

    return elementwise(
        ctx, whole if is_integral(dtype) else _aten("lerp.Tensor"), terms, [dtype] * 3, dtype, torch.lerp
    )


@op("addcmul")
def _addcmul(ctx: OpContext, x: object, a: object, b: object, value: object) -> Term:
    terms = [*map(ctx.term, (x, a, b)), ctx.scalar(value)]
    dtype = arithmetic(*terms[:3])

    def compute(s: Site, x: Argument, a: Argument, b: Argument, value: Argument) -> Tensor:
        return _function("add", s, x, _function("mul", s, a, _function("mul", s, b, value)))

    return elementwise(ctx, compute, terms, [dtype] * 4, dtype, lambda x, a, b, value: x + a * (b * value))


def _bounded(overload: str, ctx: OpContext, x: object, *bounds: object) -> Term:
    if len(bounds) != 2:
        raise DefinitionError(f"expected 3 operands, but got {1 + len(bounds)}")
    term = ctx.term(x)
    if term.dtype.is_complex:
        raise DefinitionError("it does not take complex numbers")
    given = [ctx.term(bound) for bound in bounds if bound is not None or overload != "clamp.default"]

    def compute(s: Site, x: Tensor, *present: Any) -> Operand:
        rest = iter(present)
        return _aten(overload)(s, x, *(None if bound is None else next(rest) for bound in bounds))

    return elementwise(ctx, compute, [term, *given], [term.dtype] * (1 + len(given)), term.dtype)


OPS.update({name: partial(_bounded, f"{name}.default") for name in ("clamp", "threshold")})
