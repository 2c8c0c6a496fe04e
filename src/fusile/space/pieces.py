"""Unites spaces in which one element needs several columns of a matmul's result, or yields several of a `cat`.

In `gate, up = (x @ w).chunk(2, -1)`, the element (m, j) of `silu(gate) * up` reads the matmul at both (m, j) and
(m, j + H). No one position computes both, so the spaces do not unite as they are. But the matmul's N axis is (p, j)
with p < 2, and unrolling p leaves two copies of each anchor that has it. The two matmuls over (m, j) then share their
first operand, and each thread holds the gate and the up value of its elements. RoPE's two halves of a head are paired
in the same way, and so are the two halves of the gradient that is written for such a `chunk`. A skinny matmul is
cut into pieces alike.

The backward pass of an LSTM cell has no matmul, but computes the gradients of four gates at (m, j) from shared values,
and concatenates them. Unrolling the `cat` lets each thread store its four values straight into the result.
"""

from collections.abc import Iterator, Mapping

from fusile.ir.combiners import PAIRWISE
from fusile.ir.expr import FALSE, Expr, Var, coefficient, const, extent, new_axis
from fusile.ir.matmul import Grouping, Matmul
from fusile.ir.ops import Reduce, Scan, Write, binding, coordinates
from fusile.space.space import Member, Space, join, unite

MOST_PIECES = 3  # A matmul holds an accumulator for each piece.
MOST_PLAIN_PIECES = 8  # Without a matmul, a piece costs only its code.
LEAST_PIECE = 16  # The stores of pieces that lie fewer elements apart would not fill their sectors.


def may_unroll(first: Space, second: Space) -> bool:
    """Return whether a scheduler would take the spaces in pieces: they have a matmul, or are purely elementwise."""
    anchors = [member.body.anchor for member in first.members + second.members]
    return _multiplies(first) or _multiplies(second) or not any(isinstance(op, Reduce | Scan | Write) for op in anchors)


def unite_in_pieces(first: Space, second: Space, hints: Mapping[Var, int]) -> Space | None:
    """Like `unite`, but one short axis may be unrolled to make each read meet its write."""
    both = join(first, second, hints)
    if both is None:
        return None
    spans_all = all(member.axes == set(both.axes) for member in both.members if member.is_matmul)
    if both.is_consistent and spans_all:
        return both.renamed("a")
    for space, axis in _short_axes(both) if _multiplies(both) else _concatenated_axes(both):
        if (unrolled := _unrolled(space, axis)) and unrolled.is_consistent:
            return unrolled.renamed("a")
    is_skinny = _multiplies(both) and not both.matmuls
    return _with_a_like_space(first, second, hints) if is_skinny else None


def _multiplies(space: Space) -> bool:
    return any(member.is_matmul or member.body.matmul_operands for member in space.members)


def _with_a_like_space(first: Space, second: Space, hints: Mapping[Var, int]) -> Space | None:
    """Unite a skinny matmul that is in pieces already with a later space, which is unrolled by itself to match.

    Joining them first would pair the axis of the pieces with the matmul's K, the only one that is left over.
    """
    if len(first.stores) == len(first.writes):
        return None
    for space, axis in _short_axes(second):
        if (unrolled := _unrolled(space, axis)) and (both := unite(first, unrolled, hints)):
            return both
    return None


def _short_axes(space: Space) -> Iterator[tuple[Space, Var]]:
    """Yield the axes that are short already, and then the halves of the others, each with its space."""
    lengths = {axis: extent(axis).value or 0 for axis in reversed(space.axes)}
    yield from ((space, axis) for axis, length in lengths.items() if 0 < length <= MOST_PIECES)
    for axis, length in lengths.items():
        if length > MOST_PIECES and length % 2 == 0:
            yield space.split(axis, const(length // 2), "h"), new_axis(f"{axis}ho", 2)


def _concatenated_axes(space: Space) -> Iterator[tuple[Space, Var]]:
    """Yield the short axes that some anchor lacks, unless their pieces would be interleaved in memory."""
    for axis in space.axes:
        is_short = 0 < (extent(axis).value or 0) <= MOST_PLAIN_PIECES
        steps = [coefficient(offset, axis) for _, offset in space.stores if axis in offset.vars]
        is_apart = all(step is not None and (step.sizes or step.lo >= LEAST_PIECE) for step in steps)
        if is_short and is_apart and any(axis not in member.axes for member in space.members):
            yield space, axis


def _unrolled(space: Space, axis: Var) -> Space | None:
    members = []
    for member in space.members:
        op = member.body.anchor
        if axis in member.reduced and not (
            isinstance(op, Reduce) and op.combiner in PAIRWISE and len(member.reduced) > 1
        ):
            return None  # The pieces of a reduced axis are combined by an elementwise function, which this lacks.
        if axis in member.reduced and member.body.matmul_operands:
            return None  # A skinny matmul needs its terms side by side.
        if isinstance(op, Matmul) and op.grouping is Grouping.ROWS and axis in member.position[0].vars:
            return None  # The ends of the groups count the rows of the whole result, and not those of a piece.
        if member.scatters and axis in member.axes and not _writes_apart(member, axis):
            return None
        values = range(axis.hi + 1) if axis in member.axes else [0]
        members += [_piece(member, {axis: const(value)}) for value in values]
    return Space(tuple(other for other in space.axes if other is not axis), tuple(members))


def _writes_apart(scatter: Member, axis: Var) -> bool:
    """Return whether `axis` is a plain axis of a scatter's target, so that no two of its pieces write one element."""
    op = scatter.body.anchor
    assert isinstance(op, Write)
    at = binding(coordinates(op.domain), scatter.position)
    moving = [i for i in (i.substitute(at) for i in op.index) if axis in i.vars]
    return op.combiner is None and any(i.vars <= scatter.axes and coefficient(i, axis) is not None for i in moving)


def _piece(member: Member, mapping: Mapping[Var, Expr]) -> Member:
    """Fix the unrolled axis, and drop the reads that a mask then rules out, such as the other half of a `cat`."""
    moved = member.moved(mapping)
    at = binding(coordinates(member.body.anchor.domain), moved.position)
    live = (read for read in member.body.reads if read.mask.substitute(at) is not FALSE)
    reads = dict.fromkeys((read.tensor, read.offset.substitute(at)) for read in live)
    return Member(member.body, moved.position, tuple(reads), moved.writes)
