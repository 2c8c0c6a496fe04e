"""Prints values and index expressions as CUDA C++."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import reduce

import torch

from fusile.codegen.divisors import Divisor
from fusile.ir.builder import constant
from fusile.ir.dtypes import C_NAMES, arithmetic_type
from fusile.ir.expr import (
    FALSE,
    TRUE,
    Atom,
    Expr,
    Extremum,
    Factor,
    Negative,
    Quotient,
    Var,
    conjuncts,
    nonnegative,
    render,
)
from fusile.ir.functions import COPY, WHERE, TypeRule
from fusile.ir.ops import Constant
from fusile.kernel_ir.nodes import Access, Address, Apply, Buffer, Index, Intrinsic, Scalar
from fusile.schedule.stage import Memory

Names = Mapping[Atom | Divisor, str]  # The kernel already has a variable for each of these.


def integer(e: Expr, names: Names) -> str:
    """Print an index expression.

    C's division rounds toward zero, so it is used only where the dividend is not negative.
    """

    def operand(e: Expr) -> str:
        return integer(e, names) if isinstance(e, Atom) or e.value is not None else f"({integer(e, names)})"

    def atom(a: Atom) -> str:
        if a in names or isinstance(a, Var):
            return names.get(a, a.text)
        if isinstance(a, Negative):
            return f"({condition(a, names)})"
        if isinstance(a, Extremum):
            return extremum("maximum" if a.sign > 0 else "minimum", a.operands, names)
        if isinstance(a, Factor):
            return operand(a.operands[0])
        x, divisor = a.operands
        prepared = names.get(Divisor(divisor))
        if nonnegative(x):
            return f"({operand(x)} {'/' if isinstance(a, Quotient) else '%'} {prepared or operand(divisor)})"
        function = "floor_div" if isinstance(a, Quotient) else "floor_mod"
        if prepared:
            return f"{function}({integer(x, names)}, {prepared})"
        return f"{function}<Index>({integer(x, names)}, {integer(divisor, names)})"

    return render(e, atom)


def extremum(function: str, operands: Sequence[Expr], names: Names) -> str:
    return reduce(lambda a, b: f"{function}<Index>({a}, {b})", (integer(e, names) for e in operands))


def condition(e: Expr, names: Names) -> str:
    if e is TRUE or e is FALSE:
        return str(e is TRUE).lower()
    parts = conjuncts(e)
    if list(e.terms.values()) != [1] or not all(isinstance(c, Negative) for c in parts):
        return f"({integer(e, names)}) != 0"
    sides = (c.sides() for c in parts if isinstance(c, Negative))
    return " && ".join(f"{integer(a, names)} < {integer(b, names)}" for a, b in sides)


def with_lookups(node: Access | Index, names: Names) -> Names:
    """Return `names`, with each of the node's lookup variables printed as the load that it stands for."""
    return {**names, **{var: f"Index({scalar(access, names)})" for var, access in node.lookups}}


def element(access: Access, names: Names) -> str:
    """Print an access without its predicate."""
    if access.buffer.memory is Memory.REGISTER and access.buffer.size == 1:
        return access.buffer.name
    return f"{access.buffer.name}[{integer(access.offset, with_lookups(access, names))}]"


def scalar(value: Scalar, names: Names, dtype: torch.dtype | None = None) -> str:
    """Print `value`, converted to `dtype`."""
    dtype = dtype or value.dtype
    match value:
        case Constant():
            return _literal(constant(value.value, dtype))
        case Access(predicate=predicate):
            text = element(value, names)
            if predicate is not TRUE:
                text = f"({condition(predicate, with_lookups(value, names))} ? {text} : {C_NAMES[value.dtype]}())"
        case Index(dtype=torch.bool):
            text = f"({condition(value.value, with_lookups(value, names))})"
        case Index():
            text = _convert(f"int64({integer(value.value, with_lookups(value, names))})", torch.int64, value.dtype)
        case Apply():
            text = _apply(value, names)
        case Intrinsic():
            text = f"{value.function}({', '.join(_argument(x, names) for x in value.arguments)})"
    return _convert(text, value.dtype, dtype)


def _argument(x: object, names: Names) -> str:
    match x:
        case Expr():
            return bare(integer(x, names))
        case Address():
            return f"&{element(x.of, names)}"
        case Buffer() | str():
            return str(x)
    assert isinstance(x, Scalar)
    return bare(scalar(x, names))


def _apply(value: Apply, names: Names) -> str:
    function = value.function
    types = function.operand_types([x.dtype for x in value.operands], value.dtype)
    operands = [scalar(x, names, dtype) for x, dtype in zip(value.operands, types, strict=True)]
    working = types[-1]
    if function.wraps and working in (torch.uint16, torch.int32, torch.int64):
        operands = [f"wrapping({x})" for x in operands]
    # An element of a packed array is a proxy object, which a template must not see.
    elif function.rule is TypeRule.MOVE and function not in (COPY, WHERE):
        operands = [_call(C_NAMES[working], x) for x in operands]
    text = function.cuda.format(*operands, f="f" if working == torch.float32 else "")
    if function.rule in (TypeRule.MOVE, TypeRule.PREDICATE, TypeRule.BITS):
        return text
    return _convert(text, working, value.dtype) if working.is_floating_point else _call(C_NAMES[working], text)


def _convert(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """Print a conversion.

    As in eager, narrow floats convert by way of float, and floats reach uint8 by way of int64.
    """
    if source == target:
        return text
    steps = [arithmetic_type(source), arithmetic_type(target), target]
    if source.is_floating_point and target == torch.uint8:
        steps.insert(1, torch.int64)
    for step in steps:
        if step != source:
            text, source = _call(C_NAMES[step], text), step
    return text


def bare(text: str) -> str:
    """Strip the parentheses that enclose all of `text`, if there are any."""
    depth = 0
    for character in text[:-1]:
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text
    return text[1:-1] if text.startswith("(") else text


def _call(function: str, text: str) -> str:
    return f"{function}({bare(text)})"


def _literal(c: Constant) -> str:
    value, name = c.value, C_NAMES[c.dtype]
    if c.dtype == torch.bool:
        return str(bool(value)).lower()
    if not c.dtype.is_floating_point:
        if value == -(2**63):
            return "int64(1ULL << 63)"  # C has no literal for it.
        return f"{name}({value}{'ULL' if value >= 2**63 else 'LL'})"
    if not math.isfinite(value):
        text = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "(-infinity())"
        return text if c.dtype == torch.float32 else _call(name, text)
    text = repr(float(value)) if c.dtype == torch.float64 else f"{_shortest(value)!r}f"
    text = f"({text})" if text.startswith("-") else text
    return text if c.dtype.itemsize > 2 else _call(name, text)


def _shortest(value: float) -> float:
    """Return the number with the fewest digits that rounds to `value` in fp32."""
    too_large = 3.4028235e38 + 1e31  # This lies just past the largest float, to which fewer digits may round up.
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(x for x in rounded if abs(x) < too_large and _as_float32(x) == value)


def _as_float32(x: float) -> float:
    return float(struct.unpack("f", struct.pack("f", x))[0])
