"""Builds skinny matmuls as a multiply and a sum: a few tokens times a large weight matrix, alone or in groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusile.compose.integers import Integers
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import MAX, SUM
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, ZERO, Expr, const, product
from fusile.ir.matmul import NARROW_BYTES
from fusile.ir.mma import SUM_TYPES
from fusile.ir.ops import Elementwise, IndexMap, Iota, Shape, Tensor

# With more tokens than this in an average group, a matmul is bound by arithmetic, and the skinny form is slower.
MOST_TOKENS = 32
LOOK_BACK = 256  # the number of latest ops that are searched for the weights' source
TILES = (8, 16, 32)  # the heights that a tile of tokens may have
TILE_ROOM = 1.5  # the first tile with room for this many times the rows of an average group is taken

Example = Callable[[Expr], int]  # the typical value of a size


def is_narrow(b: Builder, weights: Tensor, example: Example) -> bool:
    """Return whether the weights are int8, or are dequantized from narrower data, which a kernel can read directly."""
    if weights.dtype not in HALVES:
        return weights.dtype == torch.int8
    stored = {weights}
    for op in reversed(b.ops[-LOOK_BACK:]):
        if isinstance(op, Elementwise | IndexMap | Iota) and op.out in stored:
            stored = stored - {op.out} | set(op.inputs)
            if isinstance(op, Elementwise) and any(_is_transposed(t, op.out) for t in op.inputs):
                return False
    elements = example(product(weights.shape))
    size = sum(example(product(t.shape)) * t.dtype.itemsize for t in stored)
    return elements * NARROW_BYTES[0] <= size <= elements * NARROW_BYTES[1]


def _is_transposed(source: Tensor, t: Tensor) -> bool:
    """Return whether two tensors of one shape have different contiguous axes."""
    fastest = [{k for k, n in enumerate(x.shape) if n is not ONE and x.strides[k] is ONE} for x in (source, t)]
    return source.shape == t.shape and all(fastest) and fastest[0] != fastest[1]


def multiply(b: Builder, tokens: Tensor, weights: Tensor) -> Tensor:
    """Multiply [..., M, K] by [..., N, K], which gives [..., M, N] in the accumulator's type."""
    rank, k = len(tokens.shape), tokens.shape[-1]
    weights = b.view(weights, (*weights.shape[:-1], k), lambda *at: at)  # the two may name this size differently
    pair = b.unsqueeze(tokens, [rank - 1]), b.unsqueeze(weights, [rank - 2])
    return b.reduce(SUM, [b.apply("mul", *pair, dtype=SUM_TYPES[tokens.dtype])], [rank])[0]


@dataclass(frozen=True)
class Groups:
    """`Groups` describes consecutive ranges of rows, whose ends stay on the device.

    Invalid offsets fail a device-side assertion.
    """

    b: Builder
    starts: Tensor
    ends: Tensor
    of_rows: Tensor  # the group of each row; past the last end, some group

    @staticmethod
    def of(b: Builder, ends: Tensor, rows: Expr) -> "Groups":
        i, ends = Integers(b), b.cast(ends, torch.int64)
        starts = b.embed(ends, None, ends.shape, (ONE,), [1])
        ends = i("add", starts, i("checked_offset", i("sub", ends, starts), i("sub", rows + 1, starts), 1))
        return Groups(b, starts, ends, _latest(b, starts, i("lt", starts, ends), rows))

    def multiply(self, tokens: Tensor, weights: Tensor, example: Example) -> Tensor:
        """Multiply each row of [M, K] by its group's matrix in [G, N, K]. Rows past the last group hold any number."""
        b, i = self.b, Integers(self.b)
        (rows, _), (groups, n, _) = tokens.shape, weights.shape
        if example(rows) <= example(groups):
            sums = multiply(b, b.unsqueeze(tokens, [1]), self._matrices(weights, self.of_rows))
            return b.view(sums, (rows, n), lambda m, j: (m, ZERO, j))

        # Each group gets whole tiles of rows. It starts where it would if every earlier group wasted as many rows as is
        # possible, so no prefix sum is needed. With tiles of 8, groups that start at rows 0, 3 and 12 move to rows 0, 8
        # and 24.
        tile = next((size for size in TILES if example(rows) * TILE_ROOM <= example(groups) * size), TILES[-1])
        tiles, waste = (rows + groups * (tile - 1)) // tile, b.iota((groups,), lambda g: g * (tile - 1))
        firsts = i("bitwise_and", i("add", self.starts, waste), -tile)
        moved = i("sub", firsts, self.starts)
        # An idle tile repeats the one before it, and so finds its weights in the cache.
        group = _latest(b, firsts, i("lt", self.starts, self.ends), tiles, tile)
        slots, owner = b.iota((tiles, const(tile), ONE), lambda t, r, _: t * tile + r), b.unsqueeze(group, [1, 2])
        row = i("minimum", i("sub", slots, i.pick(moved, owner)), i("sub", i.pick(self.ends, owner), 1))
        row = i("maximum", row, 0)
        tiled = b.gather(tokens, (tiles, const(tile), tokens.shape[1]), lambda _, __, k: (row, k))
        sums = b.reshape(multiply(b, tiled, self._matrices(weights, group)), (tiles * tile, n))
        slot = i("minimum", i("add", i.up_to(rows), i.pick(moved, self.of_rows)), tiles * tile - 1)
        column = b.unsqueeze(slot, [1])
        return b.gather(sums, (rows, n), lambda _, j: (column, j))

    def spread(self, values: Tensor) -> Tensor:
        """Give each row its group's entry of `values`: [G] becomes [M, 1], and [G, N] becomes [M, N]."""
        group, shape = self.b.unsqueeze(self.of_rows, [1]), (*self.of_rows.shape, *(values.shape[1:] or [ONE]))
        return self.b.gather(values, shape, lambda _, j: (group, j)[: len(values.shape)])

    def has_rows(self) -> Tensor:
        """Return a mask [M, 1] of the rows that belong to a group."""
        i = Integers(self.b)
        return i("lt", self.b.unsqueeze(i.up_to(self.of_rows.shape[0]), [1]), self._end())

    def zero_the_rest(self, result: Tensor) -> Tensor:
        return self.b.apply("where", self.has_rows(), result, constant(0, result.dtype))

    def used_rows(self) -> Tensor:
        """Return the number of each row, or 0 for a row past the last group."""
        i = Integers(self.b)
        rows = i.up_to(self.of_rows.shape[0])
        return i("where", i("lt", rows, self._end()), rows, 0)

    def _end(self) -> Tensor:
        return self.b.view(self.ends, (), lambda: [self.ends.shape[0] - 1])

    def _matrices(self, weights: Tensor, group: Tensor) -> Tensor:
        shape: Shape = (*group.shape, *weights.shape[1:])
        which = self.b.unsqueeze(group, [1, 2])
        return self.b.gather(weights, shape, lambda _, *at: (which, *at))


def _latest(b: Builder, firsts: Tensor, has_rows: Tensor, count: Expr, step: int = 1) -> Tensor:
    """Return the last nonempty group that has begun at each of `count` positions, `step` apart, or else group 0."""
    i, (groups,) = Integers(b), firsts.shape
    begun = i("le", b.unsqueeze(firsts, [1]), b.iota((ONE, count), lambda _, k: k * step))
    wanted = i("bitwise_and", begun, b.unsqueeze(has_rows, [1]))
    return b.reduce(MAX, [i("where", wanted, b.iota((groups, ONE), lambda g, _: g), 0)], [0], (groups, count))[0]
