"""Turns vector loops into wide accesses, as wide as can be proven adjacent and aligned.

What cannot be proven stays scalar, so a vector binding is never a cause of a fault.
"""

from collections.abc import Iterator
from dataclasses import replace

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Negative, Var, coefficient, conjuncts, divides, index, new_axis
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Assign, Block, Copy, For, Statement, loop, rewrite
from fusile.schedule.stage import UNROLL, VECTOR, Memory


def vectorize(kernel: Kernel) -> Kernel:
    return replace(kernel, body=in_vectors(kernel.body))


def in_vectors(body: Block) -> Block:
    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and s.parallel is VECTOR and s.extent.value is not None:
                wide = [_widest(statement, s.var, s.extent.value) for statement in s.body]
                if all(wide):
                    yield from (statement for block in wide for statement in block)
                else:
                    yield replace(s, parallel=UNROLL)
            else:
                yield s

    return rewrite(body, visit)


def _widest(statement: Statement, var: Var, lanes: int) -> Block:
    if not (isinstance(statement, Assign) and isinstance(statement.value, Access)):
        return ()
    size = statement.target.dtype.itemsize
    width = min(VECTOR_BYTES, statement.target.buffer.alignment, statement.value.buffer.alignment) // size
    while width > 1:
        if lanes % width == 0:
            part, lane = index("part", lanes // width), new_axis("lane", width)
            move = {var: part * width + lane}
            target, source = statement.target.substitute(move), statement.value.substitute(move)
            if copy := _copy(target, source, lane, width):
                return loop(part, [copy], UNROLL)
        width //= 2
    return ()


def _copy(target: Access, source: Access, lane: Var, width: int) -> Copy | None:
    def start(e: Expr) -> Expr:
        return e.substitute({lane: ZERO})

    for access in (target, source):
        if coefficient(access.offset, lane) is not ONE or not divides(width, start(access.offset)):
            return None
        if any(lane in looked_up.vars for _, looked_up in access.lookups):
            return None
    fills = target.buffer.memory is Memory.REGISTER
    if not (target.predicate is TRUE if fills else target.predicate & source.predicate is target.predicate):
        return None

    predicate, begins, ends = TRUE, [], []
    for condition in conjuncts(target.predicate & source.predicate):
        step = coefficient(condition.operands[0], lane) if isinstance(condition, Negative) else None
        if lane not in condition.vars:
            predicate &= condition
        elif isinstance(condition, Negative) and step is ONE:
            ends.append(-start(condition.operands[0]))
        elif isinstance(condition, Negative) and step is -ONE:
            begins.append(start(condition.operands[0]) + 1)
        else:
            return None
    target, source = (replace(a, offset=start(a.offset), predicate=TRUE) for a in (target, source))
    return Copy(target, source, width, predicate, tuple(begins), tuple(ends))
