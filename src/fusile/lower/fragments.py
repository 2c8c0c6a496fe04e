"""Lowers a tensorized sum, by finding which elements of the matmul's operands each lane hands to one instruction.

The stage's loops describe how the result lies across a warp, but an operand lies differently. In an mma, lane 4g + t
holds columns 2t and 2t + 1 of the result, yet supplies column g of the second operand. So that operand is read at the
position of another lane, and the index expressions must prove that every lane which the instruction serves with an
element wants that very element.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.device import WARP
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, conjuncts, const, index, product, within
from fusile.ir.functions import WHERE
from fusile.ir.mma import DP4A, MMA, QUADS
from fusile.ir.ops import Reduce, Tensor, binding
from fusile.kernel_ir.kernel import ThreadBlock
from fusile.kernel_ir.nodes import Access, Apply, Index, Multiply, Scalar
from fusile.lower.indexer import Indexer
from fusile.lower.loops import Nest, variables
from fusile.schedule.stage import Parallel

Move = Mapping[Var, Expr]  # This substitution leads from a lane's own position to that of an element which it supplies.
Read = Callable[[Tensor, Sequence[Expr], Nest, Expr], Access]


def multiply(nest: Nest, state: Access, spare: Access, places: Mapping[Parallel, Expr], read: Read) -> Multiply:
    """Return the instruction's statement. `state` is the accumulator, indexed by the fragment's loops.

    An mma always gives a lane two columns. If the result has only one, the second goes to `spare`.
    """
    stage, op = nest.stage, nest.stage.op
    assert isinstance(op, Reduce)
    assert stage.instruction is not None
    *outer, term = (x.var for x in nest.loops[-len(stage.fragment()) :])
    along = set(variables(nest.reducing))
    # These conditions are the bounds along K.
    exists = [c for c in conjuncts(nest.predicate) if not along.isdisjoint(c.vars)]
    # These are the ones that can end inside one instruction.
    ragged = product(c for c in exists if not c.vars.isdisjoint([term, *outer[-1:]]))
    terms = [binding([term], [const(j)]) for j in range(term.hi + 1)]
    first, second = (t for t in op.operands if isinstance(t, Tensor))

    if stage.instruction is DP4A:
        moves = [(t, move) for t in (first, second) for move in terms]
        sums = [state]
    else:
        row, member = outer[0], outer[-1]
        column = outer[1] if len(outer) == 3 else ZERO
        block = ThreadBlock(places)
        if block.threads % WARP:
            raise ScheduleError(f"{stage} uses mma, which takes whole warps, but a block has {block.threads} threads")
        first, second = _sides(nest, block, first, second, exists, row, column)
        thread, quad = block.thread, block.thread // MMA.lanes % QUADS
        ours = binding([member], [thread % MMA.lanes])
        # The first operand is read as by the first lane of the quad, and the second as by the lane that holds column g.
        rows = block.become(thread // MMA.lanes * MMA.lanes) | ours | binding([column], [ZERO])
        columns = block.become(thread // WARP * WARP + quad // 2) | ours | binding([row, column], [ZERO, quad % 2])
        moves = [(first, rows | binding([row], [const(h)]) | move) for h in range(2) for move in terms]
        moves += [(second, columns | move) for move in terms]
        sums = [
            (spare if c and column is ZERO else state).substitute(binding([row, column], [const(h), const(c)]))
            for h, c in itertools.product(range(2), repeat=2)
        ]
    values = tuple(_element(t, nest, move, product(exists), ragged, read) for t, move in moves)
    whole = product(c for c in exists if c not in conjuncts(ragged))
    over = tuple(var for var in variables(nest.reducing) if var not in (term, *outer))
    return Multiply(op.combiner, (sums[0],), values, whole, over, sums=tuple(sums))


def _at(t: Tensor, position: Sequence[Expr]) -> list[Expr]:
    return [ZERO if n is ONE else i for n, i in zip(t.shape, position, strict=True)]


def _element(t: Tensor, nest: Nest, move: Move, exists: Expr, ragged: Expr, read: Read) -> Scalar:
    """Read an element of an operand. Past the end of K it must be zero.

    Past the end of another axis its value does not matter, since it reaches no result that is kept.
    """
    given = [(x.axis, x.var.substitute(move)) for x in nest.loops]
    reader = replace(nest, indexer=Indexer(given, nest.indexer.find, nest.indexer.own))
    at = _at(t, reader.position)
    value = read(t, at, reader, product([exists.substitute(move), *map(within, at, t.shape)]))
    if (inside := ragged.substitute(move)) is TRUE:
        return value
    return Apply(WHERE, (Index(inside, torch.bool), value, constant(0, t.dtype)), t.dtype)


def _sides(
    nest: Nest, block: ThreadBlock, a: Tensor, b: Tensor, exists: Sequence[Expr], row: Expr, column: Expr
) -> tuple[Tensor, Tensor]:
    """Return the operand that is the same in all columns of the result, and then the one that is the
    same in all rows.
    """
    quad, member = index("quad", QUADS), index("member", MMA.lanes)
    spread = block.become(index("warp", block.threads // WARP) * WARP + quad * MMA.lanes + member)

    def is_free(t: Tensor, *unwanted: Expr) -> bool:
        return all(e.substitute(spread).vars.isdisjoint(unwanted) for e in (*_at(t, nest.position), *exists))

    for first, second in (a, b), (b, a):
        if is_free(first, member, column) and is_free(second, quad, row):
            return first, second
    raise ScheduleError(
        f"the lanes of {nest.stage} do not fit mma. Lane 4g + t of a warp must hold two rows, which depend "
        f"on g and which only one of {a} and {b} has, and two columns, which depend on t and which only the "
        f"other has. But it holds {nest.stage}{[i.substitute(spread) for i in nest.position]}."
    )
