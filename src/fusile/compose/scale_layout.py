"""Stores block scales in the swizzled layout that Blackwell's matmuls read: tiles of 128 rows and 4 columns.

In a grouped matmul, each group starts a new tile. A layout is only an index function and a storage size. It adds no
loop, so the kernel that computes the scales also stores them.
"""

import torch

from fusile.compose.integers import Integers
from fusile.ir.builder import Builder
from fusile.ir.combiners import MIN
from fusile.ir.expr import ZERO, Expr, ceil_div, const, new_axis
from fusile.ir.ops import Lookup, Tensor, coordinates

TILE_ROWS, TILE_COLUMNS = 128, 4
_INTERLEAVED = 32  # the rows that are this far apart share 16 bytes


def padded_width(columns: Expr) -> Expr:
    return ceil_div(columns, TILE_COLUMNS) * TILE_COLUMNS


def address(row: Expr, column: Expr, columns: Expr) -> Expr:
    """Return the offset of one scale.

    Within a tile, rows are stored in the order 0, 32, 64, 96, 1, 33 and so on, with 4 bytes each. So the scale in row
    32 and column 1 lies at offset 5, and that in row 1 and column 0 at offset 16.
    """
    tile = row // TILE_ROWS * ceil_div(columns, TILE_COLUMNS) + column // TILE_COLUMNS
    line = row % _INTERLEAVED * (TILE_ROWS // _INTERLEAVED) + row % TILE_ROWS // _INTERLEAVED
    return (tile * TILE_ROWS + line) * TILE_COLUMNS + column % TILE_COLUMNS


def lay_out(b: Builder, scales: Tensor) -> Tensor:
    """Return the storage of [m, k] scales as one group. Its padding holds zeros, as cuBLAS requires."""
    rows = scales.shape[0]
    return _store(b, scales, ceil_div(rows, TILE_ROWS) * TILE_ROWS, coordinates(scales.shape)[0], ())


def lay_out_groups(b: Builder, scales: Tensor, starts: Tensor, padded_starts: Tensor, groups: int) -> Tensor:
    """Return the storage of grouped scales. It has room for any group sizes, so the host need not read the offsets."""
    rows = scales.shape[0] + (TILE_ROWS - 1) * groups
    row = new_axis("row", rows // TILE_ROWS * TILE_ROWS)
    found = padded_rows(b, Integers(b).up_to(scales.shape[0]), starts, padded_starts, groups, rows)
    return _store(b, scales, rows, row, ((row, b.unsqueeze(found, [1])),))


def padded_rows(b: Builder, m: Tensor, starts: Tensor, padded_starts: Tensor, groups: int, room: Expr) -> Tensor:
    """Return the row of the storage for each of the rows `m`.

    With `starts` [0, 5] and `padded_starts` [0, 128], row 4 stays row 4, and row 6 becomes row 129. An unrolled binary
    search finds each row's group, so no reduction is needed. Invalid offsets turn the row into -1, which fails a
    device-side assertion.
    """
    i, last, limit = Integers(b), groups - 1, room // TILE_ROWS * TILE_ROWS
    starts, padded_starts, (count,) = b.cast(starts, torch.int64), b.cast(padded_starts, torch.int64), m.shape
    group = b.full((count,), 0, torch.int64)
    for power in reversed(range(last.bit_length())):
        tried = i("minimum", i("add", group, 2**power), last)
        group = i("where", i("le", i.pick(starts, tried), m), tried, group)
    first, within = i.pick(padded_starts, group), i("sub", m, i.pick(starts, group))
    row, following = i("add", first, within), i.pick(padded_starts, i("minimum", i("add", group, 1), last))

    row = i("where", i("bitwise_or", i("lt", row, following), i("eq", group, last)), row, -1)
    tests = [i("ge", within, 0), i("eq", i("bitwise_and", first, TILE_ROWS - 1), 0)]
    tests += i("eq", b.view(starts, (), lambda: [ZERO]), 0), i("le", b.view(starts, (), lambda: [const(last)]), count)
    if last:
        tests.append(_ascend(b, (starts, padded_starts), last, count))
    for test in tests:
        row = i("where", test, row, -1)
    return i("checked_offset", row, limit, 1)


def _ascend(b: Builder, tables: tuple[Tensor, Tensor], pairs: int, rows: Expr) -> Tensor:
    """Test that both tables ascend. If there are enough rows, each row tests one pair, which saves a reduction."""
    shape = (rows if rows.lo >= pairs else const(pairs),)
    each = (b.apply("le", *(b.view(t, shape, lambda k, d=d: [k % pairs + d]) for d in (0, 1))) for t in tables)
    both = b.apply("bitwise_and", *each)
    return both if rows.lo >= pairs else b.reduce(MIN, [both], [0])[0]


def _store(b: Builder, scales: Tensor, rows: Expr, row: Expr, lookups: tuple[Lookup, ...]) -> Tensor:
    columns = scales.shape[1]
    storage = b.place(
        scales, rows * padded_width(columns), address(row, coordinates(scales.shape)[1], columns), lookups
    )
    return b.as_view(b.reshape(storage, (rows, padded_width(columns))))


def read(b: Builder, storage: Tensor, rows: Tensor | Expr, columns: Expr) -> Tensor:
    """Read the scales [..., m, k] from storages [..., rows, width]. `rows` is m, or holds each row's storage row."""
    *batch, height, width = storage.shape
    flat = b.reshape(storage, (*batch, height * width))
    if isinstance(rows, Expr):
        return b.view(flat, (*batch, rows, columns), lambda *at: (*at[:-2], address(at[-2], at[-1], columns)))
    whole = read(b, storage, height // TILE_ROWS * TILE_ROWS, columns)
    where = b.unsqueeze(rows, [1])
    return b.gather(whole, (*rows.shape, columns), lambda _, c: (where, c))
