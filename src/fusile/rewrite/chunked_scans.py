"""Spreads a long scan over the GPU, when it has too few rows to give each SM work.

Each chunk is scanned alone. The chunks' totals are scanned too, and each chunk is then combined with the total of all
before it. With chunks of two, `cumsum([1, 2, 3, 4])` is `[1, 3], [3, 7]` plus `[0], [3]`.
"""

from collections.abc import Mapping
from dataclasses import replace

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import PAIRWISE, PROD, SUM
from fusile.ir.expr import ONE, ZERO, Var, ceil_div, const, divides, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Op, Scan, Tensor, replaced

ENOUGH_BLOCKS = 96  # A scan whose rows or columns fill this many blocks is left whole.
ROW_CHUNK, COLUMN_CHUNK = 4096, 256  # A chunk has this many elements along the scan.
LEAST_CHUNKS = 8  # With fewer chunks, the extra launches take longer than they save.
COLUMNS_OF_A_BLOCK = 32


def scan_in_chunks(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    return replace(fusion, ops=tuple(new for op in fusion.ops for new in _chunked(op, hints)))


def _chunked(op: Op, hints: Mapping[Var, int]) -> list[Op]:
    """Return the ops that compute `op` in chunks, or `op` alone if it is not a scan that would gain from that."""
    if not isinstance(op, Scan) or op.combiner not in (SUM, PROD) or not op.inputs or op.inputs[0].shape != op.domain:
        return [op]
    (x,), (axis,), shape = op.inputs, op.axes, op.domain
    length, is_row = shape[axis], op.out.strides[axis] is ONE
    chunk = ROW_CHUNK if is_row else COLUMN_CHUNK
    blocks = product(replaced(shape, axis, ONE)).evaluate(hints) // (1 if is_row else COLUMNS_OF_A_BLOCK)
    if blocks >= ENOUGH_BLOCKS or length.evaluate(hints) < LEAST_CHUNKS * chunk:
        return [op]

    b = Builder(x.device, prefix=f"{op.out.name}c")
    b.origin = op.origin
    count, identity = ceil_div(length, chunk), constant(op.combiner.identity(x.dtype)[0], x.dtype)

    def moved(t: Tensor, extent: object, by: int) -> Tensor:
        """Shift `t` by `by` along the scanned axis, and pad it to `extent` with the identity."""
        zeros = (ZERO,) * len(shape)
        return b.embed(t, identity, replaced(shape, axis, extent), replaced(zeros, axis, const(by)), [1] * len(shape))

    split = (*shape[:axis], count, const(chunk), *shape[axis + 1 :])
    padded = moved(x, count * chunk, 0)
    parts = b.view(padded, split, lambda *at: (*at[:axis], at[axis] * chunk + at[axis + 1], *at[axis + 2 :]))
    (inside,) = b.scan(op.combiner, [parts], [axis + 1], split)
    if divides(chunk, length):
        # The scan inside the chunks then fuses with the final combination. That kernel runs after the totals are
        # scanned, so the totals cannot be read from its results.
        (totals,) = b.reduce(op.combiner, [parts], [axis + 1])
    else:
        last = const(chunk - 1)
        totals = b.view(inside, replaced(shape, axis, count), lambda *at: (*at[: axis + 1], last, *at[axis + 1 :]))
    (before,) = b.scan(op.combiner, [moved(totals, count, 1)], [axis], totals.shape)
    whole = b.apply(PAIRWISE[op.combiner], b.unsqueeze(before, [axis + 1]), inside)
    result = b.view(whole, shape, lambda *at: (*at[:axis], at[axis] // chunk, at[axis] % chunk, *at[axis + 1 :]))
    return [new.rewire({result: op.out}) for new in b.ops]
