"""Where Blackwell's products want block scales: in tiles of 128 rows and 4 columns, each group in tiles of its own.

A layout is an index function and a storage size. It adds no loop, so the kernel that computes the scales stores them.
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
    tile = row // TILE_ROWS * ceil_div(columns, TILE_COLUMNS) + column // TILE_COLUMNS
    line = row % _INTERLEAVED * (TILE_ROWS // _INTERLEAVED) + row % TILE_ROWS // _INTERLEAVED
    return (tile * TILE_ROWS + line) * TILE_COLUMNS + column % TILE_COLUMNS


def lay_out(b: Builder, scales: Tensor) -> Tensor:
    """The storage of [m, k] scales as one group. Its padding holds zeros, as cuBLAS requires."""
    rows = scales.shape[0]
    return _store(b, scales, ceil_div(rows, TILE_ROWS) * TILE_ROWS, coordinates(scales.shape)[0], ())


def lay_out_groups(b: Builder, scales: Tensor, starts: Tensor, padded_starts: Tensor, groups: int) -> Tensor:
    """The storage has room for any groups, so the host needs no offsets."""
    rows = scales.shape[0] + (TILE_ROWS - 1) * groups
    row = new_axis("row", rows // TILE_ROWS * TILE_ROWS)
    found = padded_rows(b, Integers(b).up_to(scales.shape[0]), starts, padded_starts, groups, rows)
    return _store(b, scales, rows, row, ((row, b.unsqueeze(found, [1])),))


def padded_rows(b: Builder, m: Tensor, starts: Tensor, padded_starts: Tensor, groups: int, room: Expr) -> Tensor:
    """Where each of the rows `m` lies among those of the storage. A bisection finds its group with no reduction."""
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
    for test in [*tests, _ascend(b, (starts, padded_starts), last, count)] if last else tests:
        row = i("where", test, row, -1)
    return i("checked_offset", row, limit, 1)


def _ascend(b: Builder, tables: tuple[Tensor, Tensor], pairs: int, rows: Expr) -> Tensor:
    """If there are rows enough, each tests one pair of neighbours, which spares a kernel."""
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
    """The scales [..., m, k] out of storages [..., rows, width]. `rows` is m, or says where each row lies."""
    *batch, height, width = storage.shape
    flat = b.reshape(storage, (*batch, height * width))
    if isinstance(rows, Expr):
        return b.view(flat, (*batch, rows, columns), lambda *at: (*at[:-2], address(at[-2], at[-1], columns)))
    whole = read(b, storage, height // TILE_ROWS * TILE_ROWS, columns)
    where = b.unsqueeze(rows, [1])
    return b.gather(whole, (*rows.shape, columns), lambda _, c: (where, c))
