"""The order in which the blocks of a persistent kernel take the tiles of a matmul's result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, const, less, minimum
from fusile.ir.functions import WHERE
from fusile.ir.matmul import Grouping
from fusile.kernel_ir.nodes import Access, Apply, Buffer, Index, Intrinsic, Scalar
from fusile.tile.builder import Tiles
from fusile.tile.fragments import Axes


@dataclass(frozen=True)
class Groups:
    """The end of group g lies at `start + g * step` in `ends`. For groups of terms, `coordinate` is a batch axis."""

    grouping: Grouping
    ends: Buffer
    start: Expr
    step: Expr
    count: Expr
    length: Expr  # This is the extent of the axis that is cut.
    coordinate: Expr

    def end(self, g: Expr) -> Access:
        """For g = -1 this reads zero."""
        return Access(self.ends, self.start + g * self.step, less(-1, g) & less(g, self.count))


@dataclass(frozen=True)
class Tile:
    """One block's tile. `down` and `across` number it among the tiles, and `row` and `column` are its first element."""

    batch: Expr
    down: Expr
    across: Expr
    row: Expr
    column: Expr
    group: Expr = ZERO
    has_terms: Expr = ONE  # The rows past the last group have none, and so come out as zeros.
    row_end: Expr | None = None
    k_start: Expr = ZERO
    k_end: Expr | None = None


@dataclass(frozen=True)
class Walk:
    """A cluster of `cluster[0]` by `cluster[1]` blocks takes as many adjacent tiles of `rows` by `columns`.

    Cluster c takes the places c, c + the number of clusters, and so on. The places go down `raster` rows of tiles
    before they move on to the next column. The blocks that run at one time then cover a rectangle, and so find most of
    their operands in the L2 cache.
    """

    axes: Axes
    rows: int
    columns: int
    cluster: tuple[int, int]
    raster: int
    groups: Groups | None = None

    @property
    def down(self) -> Expr:
        return ceil_div(self.axes.rows.extent, self.rows * self.cluster[0])

    @property
    def across(self) -> Expr:
        return ceil_div(self.axes.columns.extent, self.columns * self.cluster[1])

    @property
    def places(self) -> Expr:
        """Each group of rows may add one row of ragged tiles, so for those this is only a bound."""
        ragged = self.groups.count if self.groups and self.groups.grouping is Grouping.ROWS else ZERO
        return self.axes.batch.extent * (self.down + ragged) * self.across

    @contextmanager
    def tiles(self, t: Tiles) -> Iterator[Tile]:
        """Run the `with` block for each of this block's tiles."""
        groups = self.groups
        if groups and groups.grouping is Grouping.ROWS:
            with self._tiles_by_group(t, groups) as tile:
                yield tile
            return
        with t.loop("place", self.places, t.block, t.clusters) as place:
            batch = t.let("batch", place // (self.down * self.across), self.axes.batch.extent)
            down, across = self._coordinates(t, place % (self.down * self.across), self.down)
            k_start, k_end = ZERO, None
            if groups:
                g = groups.coordinate.substitute(self.axes.batch.at(batch))
                k_start = _end(t, "k_start", groups.end(g - 1), ZERO, groups.length)
                k_end = _end(t, "k_end", groups.end(g), k_start, groups.length)
            yield Tile(batch, down, across, down * self.rows, across * self.columns, k_start=k_start, k_end=k_end)

    @contextmanager
    def _tiles_by_group(self, t: Tiles, groups: Groups) -> Iterator[Tile]:
        """The places run on from one group into the next. The rows past the last end are one more group."""
        next_place, last_end = t.counter("next_place", t.block), t.counter("last_end")
        with t.loop("group", groups.count + 1) as g:
            is_real, start = less(g, groups.count), last_end.read("start", groups.length + 1)
            given = Apply(
                WHERE, (Index(is_real, torch.bool), groups.end(g), Index(groups.length, torch.int32)), torch.int32
            )
            end = _end(t, "end", given, start, groups.length)
            height = t.let("height", ceil_div(end - start, self.rows * self.cluster[0]), self.down + 1)
            first = next_place.read("first_place", t.clusters)
            with t.loop("place", height * self.across, first, t.clusters) as place:
                down, across = self._coordinates(t, place, height)
                yield Tile(ZERO, down, across, start + down * self.rows, across * self.columns, g, is_real, end)
            next_place.set((first - height * self.across) % t.clusters)
            last_end.set(end)

    def _coordinates(self, t: Tiles, place: Expr, height: Expr) -> tuple[Expr, Expr]:
        """Return this block's tile, at a `place` of a matrix that is `height` clusters high."""
        raster = min(self.raster, self.down.hi)
        strip, within = place // (raster * self.across), place % (raster * self.across)
        tall = const(raster)
        if (height % raster) is not ZERO:  # The last strip is shorter.
            tall = t.let("last_row", minimum(height - strip * raster, tall) - 1, raster) + 1
        down, across = (
            t.let("down", strip * raster + within % tall, self.down),
            t.let("across", within // tall, self.across),
        )
        tall_cluster, wide_cluster = self.cluster
        return down * tall_cluster + t.rank % tall_cluster, across * wide_cluster + t.rank // tall_cluster


def _end(t: Tiles, name: str, end: Scalar, start: Expr, limit: Expr) -> Expr:
    return t.let(name, Intrinsic("group_end<Index>", (end, start, limit)), limit + 1)
