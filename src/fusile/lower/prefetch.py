"""Software pipelining: issues a load one iteration early, so that it is in flight while the current one computes.

for i:                      next = load(0)
    x = load(i)       ->    for i:
    use(x)                      x = next;  next = load(i + 1);  use(x)
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from fusile.errors import ScheduleError
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ZERO, Expr, index, less
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Access,
    Assign,
    Block,
    Buffer,
    Copy,
    Declare,
    For,
    Statement,
    loop,
    read,
    rewrite,
    statements,
    written,
)
from fusile.schedule.stage import SERIAL, UNROLL, Memory


def prefetch(kernel: Kernel, loads: Collection[str]) -> Kernel:
    """Prefetch the register buffers whose names are in `loads`."""

    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, For) and s.parallel is SERIAL:
                buffers = [d.buffer for d in s.body if isinstance(d, Declare) and d.buffer.name in loads]
                for buffer in reversed(buffers):
                    before, s = _pipelined(s, buffer)
                    yield from before
            yield s

    return replace(kernel, body=rewrite(kernel.body, visit)) if loads else kernel


def _pipelined(s: For, buffer: Buffer) -> tuple[Block, For]:
    """Return the first load, which goes before the loop, and the loop that loads `buffer` one iteration ahead."""
    (load,) = (x for x in s.body if any(a.buffer is buffer for y in statements([x]) for a in written(y)))
    waiting = replace(buffer, name=f"{buffer.name}_next")
    # The second term is the largest power of two that divides the size.
    width = min(VECTOR_BYTES // buffer.dtype.itemsize, buffer.size & -buffer.size)
    k = index("k", buffer.size // width)
    target, source = Access(buffer, k * width), Access(waiting, k * width)
    take = loop(k, [Copy(target, source, width) if width > 1 else Assign(target, source)], UNROLL)
    rest = [x for x in s.body if x is not load and not (isinstance(x, Declare) and x.buffer is buffer)]
    declared = {x.buffer for x in rest if isinstance(x, Declare)}
    if any(a.buffer in declared for x in statements([load]) if not isinstance(x, For) for a in read(x)):
        raise ScheduleError(f"{buffer} cannot be prefetched: its address is computed in the same iteration")
    early = load.substitute({}, {buffer: waiting})
    following = _guarded(early.substitute({s.var: s.var + 1}), less(s.var + 1, s.extent))
    body = Declare(buffer), *take, following, *rest
    return (Declare(waiting), early.substitute({s.var: ZERO})), replace(s, body=body)


def _guarded(load: Statement, condition: Expr) -> Statement:
    match load:
        case For(body=(inner,)):
            return replace(load, body=(_guarded(inner, condition),))
        case Copy(source=source) if source.buffer.memory is Memory.GLOBAL:
            return replace(load, predicate=load.predicate & condition)
        case Assign(value=Access() as source) if source.buffer.memory is Memory.GLOBAL:
            return replace(load, value=replace(source, predicate=source.predicate & condition))
    raise ScheduleError("only a load from global memory, in loops of its own, can be prefetched")
