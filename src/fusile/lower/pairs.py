"""Runs the innermost loops two iterations at a time, so that 16-bit values are computed and rounded in pairs.

Two bf16 additions become one `fma.bf16x2`, and two roundings from fp32 become one `cvt.bf16x2`.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from fusile.ir.builder import constant
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import TRUE, index
from fusile.ir.functions import COPY, WHERE, TypeRule
from fusile.ir.ops import Constant
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Accumulate,
    Apply,
    Assign,
    Block,
    Declare,
    For,
    Pair,
    Scalar,
    Statement,
    loop,
    read,
    rewrite,
    written,
)
from fusile.schedule.stage import UNROLL, Memory


def pair_up(kernel: Kernel) -> Kernel:
    return replace(kernel, body=in_pairs(kernel.body))


def in_pairs(body: Block) -> Block:
    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and _is_unrolled_evenly(s) and _may_interleave(s.body):
                yield from _paired(s) or [s]
            else:
                yield s

    return rewrite(body, visit)


def _is_unrolled_evenly(s: For) -> bool:
    return s.parallel is UNROLL and (s.extent.value or 1) % 2 == 0


def _may_interleave(body: Block) -> bool:
    """Return whether two iterations of the body may run statement by statement, instead of one after the other."""
    running = {access.buffer for s in body if isinstance(s, Accumulate) for access in s.state}
    return all(map(_is_private, body)) and not any(a.buffer in running for s in body for a in read(s))


def _is_private(s: Statement) -> bool:
    """Return whether the statement only declares or writes registers."""
    buffers = [s.buffer] if isinstance(s, Declare) else [access.buffer for access in written(s)]
    return isinstance(s, Declare | Assign | Accumulate) and all(b.memory is Memory.REGISTER for b in buffers)


def _paired(s: For) -> Block:
    """Return the loop over pairs, or nothing if no instruction would be saved."""
    packed = [statement for statement in s.body if _is_packed(statement)]
    wanted_packed = {access.buffer for statement in packed for access in read(statement)}
    rounded = []
    for statement in s.body:
        value = _rounding(statement)
        if value is None or statement in packed or value.function is WHERE:
            continue
        # A lone conversion also leaves a float for free, so a pair is better only where the result is used packed.
        target = written(statement)[0]
        if target.buffer in wanted_packed or s.var in target.offset.vars:
            rounded.append(statement)
    if not packed and not rounded:
        return ()

    pair = index(s.var.text, s.extent // 2)
    twins = {d.buffer: replace(d.buffer, name=f"{d.buffer.name}b") for d in s.body if isinstance(d, Declare)}
    body: list[Statement] = []
    for statement in s.body:
        a, b = statement.substitute({s.var: pair * 2}), statement.substitute({s.var: pair * 2 + 1}, twins)
        x, y = _rounding(a), _rounding(b)
        if x and y and statement in packed + rounded:
            targets = written(a)[0], written(b)[0]
            if statement in packed:
                operands = tuple(operand for both in zip(x.operands, y.operands, strict=True) for operand in both)
                body.append(Pair(targets, operands, x.function))
            else:
                body.append(Pair(targets, (replace(x, dtype=torch.float32), replace(y, dtype=torch.float32))))
        else:
            body += a, b
    return loop(pair, body, UNROLL)


def _rounding(s: Statement) -> Apply | None:
    """If the statement computes a 16-bit float and assigns it with no predicate, return that value."""
    if not (isinstance(s, Assign) and isinstance(s.value, Apply) and s.target.predicate is TRUE):
        return None
    function = s.value.function
    on_bits = function.rule in (TypeRule.MOVE, TypeRule.BITS) and function is not COPY and not function.packed
    return s.value if s.value.dtype in HALVES and not on_bits else None


def _is_packed(s: Statement) -> bool:
    """Return whether a packed instruction can do the statement, which needs operands of the result's own type."""

    def fits(x: Scalar, dtype: torch.dtype) -> bool:
        return x.dtype == dtype or (isinstance(x, Constant) and constant(x.value, dtype).value == x.value)

    value = _rounding(s)
    if value is None or not value.function.packed:
        return False
    if value.function.rule is TypeRule.BITS:
        return True
    numbers = value.operands[1:] if value.function is WHERE else value.operands
    return all(fits(x, value.dtype) for x in numbers)
