"""Parts the turns of an unrolled loop that meet a ragged edge from those between, which then test nothing."""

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
    turns = s.extent.value or 0
    inner = [k for k in range(turns if edges else 0) if all(e.substitute({s.var: const(k)}) is TRUE for e in edges)]
    if not inner:
        return (s,)
    cuts = 0, inner[0], inner[-1] + 1, turns
    return tuple(x for start, end in pairwise(cuts) if start < end for x in _part(s, start, end))


def _edges(s: For) -> Iterator[Expr]:
    """The conditions that differ between the elements of a vector."""
    lanes: set[Var] = set()
    for node in walk(s.body):
        if isinstance(node, For):
            lanes.add(node.var)
        elif isinstance(node, Copy):
            yield from (*(less(b, 1) for b in node.begins), *(less(node.width - 1, end) for end in node.ends))
        elif isinstance(node, Access | Accumulate):
            yield from (c for c in conjuncts(node.predicate) if not lanes.isdisjoint(c.vars))


def _part(s: For, start: int, end: int) -> Block:
    turn = index(s.var.text, end - start)
    own = {d.buffer: replace(d.buffer, name=f"{d.buffer.name}_at{start}") for d in s.body if isinstance(d, Declare)}
    return loop(turn, (x.substitute({s.var: turn + start}, own) for x in s.body), UNROLL)
