"""Peels the iterations that can meet a ragged edge off an unrolled loop, so that those in between need no predicate.

If a thread holds five vectors of a shifted row, only the first and the last can lie partly outside it.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from fusile.ir.expr import TRUE, Expr, Var, conjuncts, const, index, less
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Accumulate, Block, Copy, Declare, For, Statement, loop, rewrite, walk
from fusile.schedule.stage import UNROLL


def peel(kernel: Kernel) -> Kernel:
    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            yield from _peeled(s) if isinstance(s, For) and s.parallel is UNROLL else [s]

    return replace(kernel, body=rewrite(kernel.body, visit))


def _peeled(s: For) -> Block:
    edges = [edge for edge in _edges(s) if s.var in edge.vars and not edge.sizes]
    if not edges:
        return (s,)
    count = s.extent.value or 0
    inner = [k for k in range(count) if all(e.substitute({s.var: const(k)}) is TRUE for e in edges)]
    if not inner:
        return (s,)
    cuts = 0, inner[0], inner[-1] + 1, count
    return tuple(x for start, end in pairwise(cuts) if start < end for x in _part(s, start, end))


def _edges(s: For) -> Iterator[Expr]:
    """Yield the conditions that can differ between the elements of a vector."""
    inner_vars: set[Var] = set()
    for node in walk(s.body):
        if isinstance(node, For):
            inner_vars.add(node.var)
        elif isinstance(node, Copy):
            yield from (less(begin, 1) for begin in node.begins)
            yield from (less(node.width - 1, end) for end in node.ends)
        elif isinstance(node, Access | Accumulate):
            yield from (c for c in conjuncts(node.predicate) if not inner_vars.isdisjoint(c.vars))


def _part(s: For, start: int, end: int) -> Block:
    """Return the iterations from `start` up to `end` as a loop with registers of its own."""
    i = index(s.var.text, end - start)
    own = {d.buffer: replace(d.buffer, name=f"{d.buffer.name}_at{start}") for d in s.body if isinstance(d, Declare)}
    return loop(i, (x.substitute({s.var: i + start}, own) for x in s.body), UNROLL)
