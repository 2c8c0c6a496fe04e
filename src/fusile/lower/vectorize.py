"""Turns loops that are bound to VECTOR into wide loads, stores and atomic adds.

Each is as wide as can be proven contiguous and aligned. What cannot be proven stays scalar, so a vector binding can
never cause a fault.
"""

from collections.abc import Iterator
from dataclasses import replace

from fusile.ir.combiners import SUM
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.dtypes import ADDED_IN_VECTORS
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Negative, Var, coefficient, conjuncts, divides, index, new_axis
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Access,
    Assign,
    Atomic,
    AtomicAddVector,
    Block,
    Buffer,
    Copy,
    Declare,
    For,
    Statement,
    loop,
    rewrite,
)
from fusile.schedule.stage import UNROLL, VECTOR, Memory


def vectorize(kernel: Kernel) -> Kernel:
    return replace(kernel, body=in_vectors(kernel.body))


def in_vectors(body: Block) -> Block:
    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and s.parallel is VECTOR and s.extent.value is not None:
                wide = [_widest(x, s.var, s.extent.value) or _staged(x, s.var, s.extent.value) for x in s.body]
                if all(wide):
                    yield from (statement for block in wide for statement in block)
                else:
                    yield replace(s, parallel=UNROLL)
            else:
                yield s

    return rewrite(body, visit)


def is_vectorizable(s: For) -> bool:
    """Return whether each statement of a loop over a vector can become wide accesses as it stands."""
    return all(_widest(statement, s.var, s.extent.hi) for statement in s.body)


def _staged(statement: Statement, var: Var, count: int) -> Block:
    """Widen a store whose values do not lie in adjacent registers, such as a fill, by putting them there first."""
    if not (isinstance(statement, Assign | Atomic) and statement.target.buffer.memory is Memory.GLOBAL):
        return ()
    target = statement.target.buffer
    lanes = Access(Buffer(f"{target}_lanes", target.dtype, Memory.REGISTER, count), var)
    if not (store := _widest(replace(statement, value=lanes), var, count)):
        return ()
    return Declare(lanes.buffer), *loop(var, [Assign(lanes, statement.value)], UNROLL), *store


def _widest(statement: Statement, var: Var, count: int) -> Block:
    """Return the widest accesses that do the `count` iterations of a statement, or nothing if none is legal."""
    if not (isinstance(statement, Assign | Atomic) and isinstance(statement.value, Access)):
        return ()
    kind = Copy
    if isinstance(statement, Atomic):
        if statement.combiner is not SUM or statement.target.dtype not in ADDED_IN_VECTORS:
            return ()
        kind = AtomicAddVector
    size = statement.target.dtype.itemsize
    width = min(VECTOR_BYTES, statement.target.buffer.alignment, statement.value.buffer.alignment) // size
    while width > 1:
        if count % width == 0:
            part, element = index("part", count // width), new_axis("element", width)
            move = {var: part * width + element}
            target, source = statement.target.substitute(move), statement.value.substitute(move)
            if copy := _copy(kind, target, source, element, width):
                return loop(part, [copy], UNROLL)
        width //= 2
    return ()


def _copy(kind: type[Copy], target: Access, source: Access, element: Var, width: int) -> Copy | None:
    """Return one vector access for all values of `element`, or None if that cannot be proven correct."""

    def start(e: Expr) -> Expr:
        return e.substitute({element: ZERO})

    for access in (target, source):
        if coefficient(access.offset, element) is not ONE or not divides(width, start(access.offset)):
            return None
        if any(element in looked_up.vars for _, looked_up in access.lookups):
            return None
    # A load writes all of its registers, with zeros where it is masked. A store cannot make such zeros.
    if target.buffer.memory is Memory.REGISTER:
        if target.predicate is not TRUE:
            return None
    elif target.predicate & source.predicate is not target.predicate:
        return None

    # Each condition must hold for the whole vector alike, or else say where its elements begin or end.
    predicate, begins, ends = TRUE, [], []
    for condition in conjuncts(target.predicate & source.predicate):
        step = coefficient(condition.operands[0], element) if isinstance(condition, Negative) else None
        if element not in condition.vars:
            predicate &= condition
        elif isinstance(condition, Negative) and step is ONE:
            ends.append(-start(condition.operands[0]))
        elif isinstance(condition, Negative) and step is -ONE:
            begins.append(start(condition.operands[0]) + 1)
        else:
            return None
    target, source = (replace(a, offset=start(a.offset), predicate=TRUE) for a in (target, source))
    return kind(target, source, width, predicate, tuple(begins), tuple(ends))
