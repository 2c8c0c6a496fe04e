"""Spreads a long scan over the GPU, when it has too few rows to give each SM work.

Each chunk is scanned alone. The chunks' totals are scanned too, and each chunk is then combined with the total of all
before it. With chunks of two, `cumsum([1, 2, 3, 4])` is `[1, 3], [3, 7]` plus `[0], [3]`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import PAIRWISE, Combiner
from fusile.ir.expr import ONE, ZERO, Expr, Var, ceil_div, const, divides, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Op, Scan, Tensor, replaced
from fusile.ir.user_combiners import UserCombiner

ENOUGH_BLOCKS = 96  # A scan whose rows or columns fill this many blocks is left whole.
ROW_CHUNK, COLUMN_CHUNK = 4096, 256  # A chunk has this many elements along the scan.
LEAST_CHUNKS = 8  # With fewer chunks, the extra launches take longer than they save.
COLUMNS_OF_A_BLOCK = 32


def scan_in_chunks(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    return replace(fusion, ops=tuple(new for op in fusion.ops for new in _chunked(op, hints)))


def _chunked(op: Op, hints: Mapping[Var, int]) -> list[Op]:
    """Return the ops that compute `op` in chunks, or `op` alone if it is not a scan that would gain from that."""
    if not isinstance(op, Scan):
        return [op]
    (axis,), shape, combiner = op.axes, op.domain, op.combiner
    length, is_row = shape[axis], op.out.strides[axis] is ONE
    chunk = ROW_CHUNK if is_row else COLUMN_CHUNK
    blocks = product(replaced(shape, axis, ONE)).evaluate(hints) // (1 if is_row else COLUMNS_OF_A_BLOCK)
    if blocks >= ENOUGH_BLOCKS or length.evaluate(hints) < LEAST_CHUNKS * chunk:
        return [op]

    b = Builder.in_place_of(op, "c")
    count, identity = ceil_div(length, chunk), combiner.identity(op.out.dtype)
    split = (*shape[:axis], count, const(chunk), *shape[axis + 1 :])

    def moved(state: Sequence[Tensor], extent: Expr, by: int) -> list[Tensor]:
        """Shift a state by `by` along the scanned axis, and pad it to `extent` with the identity."""
        padded, starts = replaced(shape, axis, extent), replaced((ZERO,) * len(shape), axis, const(by))
        pairs = zip(state, identity, strict=True)
        return [b.embed(t, constant(value, t.dtype), padded, starts, [1] * len(shape)) for t, value in pairs]

    def in_chunks(t: Tensor) -> Tensor:
        return b.view(t, split, lambda *at: (*at[:axis], at[axis] * chunk + at[axis + 1], *at[axis + 2 :]))

    def at_the_end(t: Tensor) -> Tensor:
        end = ZERO if op.reverse else const(chunk - 1)
        return b.view(t, replaced(shape, axis, count), lambda *at: (*at[: axis + 1], end, *at[axis + 1 :]))

    def joined(t: Tensor) -> Tensor:
        return b.view(t, shape, lambda *at: (*at[:axis], at[axis] // chunk, at[axis] % chunk, *at[axis + 1 :]))

    elements = [b.apply("copy", x, shape=shape) for x in op.operands]
    parts = list(map(in_chunks, moved(elements, count * chunk, 0)))
    inside = b.scan(combiner, parts, [axis + 1], split, op.reverse)
    if combiner in PAIRWISE and divides(chunk, length):
        # The scan inside the chunks then fuses with the final combination. That kernel runs after the totals are
        # scanned, so the totals cannot be read from its results. A user's combiner may not be used in a reduction.
        totals = list(b.reduce(combiner, parts, [axis + 1]))
    else:
        totals = list(map(at_the_end, inside))
    shifted = moved(totals, count, -1 if op.reverse else 1)
    before = [b.unsqueeze(t, [axis + 1]) for t in b.scan(combiner, shifted, [axis], totals[0].shape, op.reverse)]
    results = dict(zip(map(joined, _combined(b, combiner, before, inside)), op.outputs, strict=True))
    return [new.rewire(results) for new in b.ops]


def _combined(b: Builder, combiner: Combiner, earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
    """Combine two tensors of states, element by element. The earlier one broadcasts."""
    if isinstance(combiner, UserCombiner):
        return combiner.inlined(b, earlier, later)
    if combiner in PAIRWISE:
        return [b.apply(PAIRWISE[combiner], earlier[0], later[0])]
    # The other combiners have no elementwise form, so the two states are stacked and reduced.
    pairs = ([b.expand(x, y.shape), y] for x, y in zip(earlier, later, strict=True))
    return b.reduce(combiner, [b.cat([b.unsqueeze(t, [0]) for t in pair], 0) for pair in pairs], [0])
