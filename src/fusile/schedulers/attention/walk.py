"""Which tiles of rows a block takes, and which tiles of columns each of them must meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fusile.ir.attention import CELL, GROUP, QUERY
from fusile.ir.device import WARP
from fusile.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Negative,
    Var,
    ceil_div,
    coefficient,
    conjuncts,
    const,
    less,
    maximum,
    minimum,
    product,
    total,
    within,
)
from fusile.ir.ops import binding, coordinates
from fusile.kernel_ir.nodes import Access, Buffer, Index, Intrinsic
from fusile.schedulers.attention.problem import Problem
from fusile.tile.builder import MOST_COUNTED, Tiles

# The blocks move on by this many seats with each section. A mask that is data would otherwise give one block the long
# items of every section.
ROTATION = 47


@dataclass(frozen=True)
class Item:
    """One tile of rows, and one of `splits` parts of its columns. It is number `number` among its block's."""

    number: Expr
    place: Expr  # This counts the batches, and within each the splits.
    row: Expr
    splits: int

    @property
    def batch(self) -> Expr:
        return self.place // self.splits

    @property
    def split(self) -> Expr:
        return self.place % self.splits


@dataclass(frozen=True)
class Visit:
    """One of the `count` tiles of columns that an item meets. It is *partial* if the mask must be applied in it."""

    tile: Expr
    head: Expr
    is_partial: Expr
    count: Expr


@dataclass(frozen=True)
class Walk:
    """The blocks take the items in rounds. Where all are equally long, they come batch by batch.

    A causal mask makes them unequal. They then come in sections of about `section` rounds, whose keys and values fit in
    the L2 cache together. Within a section the longest come first, and every other round goes backwards, so that a
    block which had a long item next gets a short one.
    """

    problem: Problem
    rows: int
    columns: int
    section: int
    splits: int

    @property
    def down(self) -> Expr:
        return ceil_div(self.problem.axes.rows.extent, self.rows)

    @property
    def across(self) -> Expr:
        return ceil_div(self.problem.axes.columns.extent, self.columns)

    @property
    def batches(self) -> Expr:
        return self.problem.batches * self.splits

    @property
    def places(self) -> Expr:
        return self.batches * self.down

    @property
    def tiles(self) -> Expr:
        """A split that gets no tile takes the one past the last, in which no column exists."""
        return self.across + int(self.splits > 1)

    @contextmanager
    def items(self, t: Tiles) -> Iterator[Item]:
        batches, down = self.batches, self.down
        if not self.section:
            with t.loop("place", self.places, t.block, t.clusters) as place:
                yield Item(place // t.clusters, place // down, place % down * self.rows, self.splits)
            return
        size = minimum(maximum(t.clusters * self.section // down, ONE), batches)  # A section has this many batches.
        taken = t.counter("taken")
        with t.loop("first_batch", batches, step=size) as first:
            count = t.let("last_batch", minimum(batches - first, size) - 1, size) + 1
            seat = t.let("seat", (t.block + first // size * ROTATION) % t.clusters, t.clusters)
            with t.loop("round", ceil_div(count * down, t.clusters)) as round_:
                place = round_ * t.clusters + seat + round_ % 2 * (t.clusters - 1 - seat * 2)
                with t.when(less(place, count * down)):
                    place, number = t.let("place", place, self.places), taken.read("item")
                    taken.set(number + 1)
                    rank = t.let("rank", place // count, down)
                    tile = rank if self.problem.is_transposed else down - 1 - rank
                    yield Item(number, t.let("batch", first + place % count, batches), tile * self.rows, self.splits)

    def visit(self, t: Tiles, item: Item, body: Callable[[Visit], None]) -> None:
        """Write the loop over an item's tiles of columns, which a whole warp runs. There is always at least one.

        It goes from the last to the first, so that blocks which share a causal head read the same tiles at one time.
        """
        first, last = self._bounds(t, item)
        heads = self.problem.heads
        steps = t.let("last_step", (last - first + 1) * heads - 1, self.across * heads) + 1

        def at(step: Expr) -> tuple[Expr, Expr]:
            return t.let("tile", last - step // heads, self.across), step % heads

        def share(count: Expr) -> tuple[Expr, Expr]:
            """Return where this split's part of `count` steps starts, and how long it is."""
            start, end = (count * (item.split + k) // self.splits for k in (0, 1))
            return t.let("start", start, MOST_COUNTED), t.let("length", end - start, MOST_COUNTED)

        def marked(first_step: Expr, which: int) -> Buffer:
            """Each lane reads the classes of one step."""
            step, lanes = first_step + t.lane, t.registers("lanes", torch.uint32, 1)
            is_set = less(0, self._any_cell(t, item, *at(minimum(step, steps - 1)), which)) & less(step, steps)
            t.call("mark_lanes", lanes, Index(is_set, torch.bool))
            return lanes

        def count_of(lanes: Buffer) -> Expr:
            return t.let("marked", Intrinsic("count_lanes", (lanes,)), WARP + 1)

        if self.problem.mixes[0].classes:
            needed_steps = t.counter("needed_steps")
            with t.loop("first_step", steps, step=const(WARP)) as first_step:
                needed_steps.set(needed_steps.read("earlier") + count_of(marked(first_step, 0)))
            start, count = share(needed_steps.read("needed"))
            needed_steps.set(0)
            with t.loop("first_step", steps, step=const(WARP)) as first_step:
                needed, special = marked(first_step, 0), marked(first_step, 1)
                with t.loop("visit", count_of(needed)):
                    lane = t.let("lane", Intrinsic("take_first_lane", (needed,)), WARP)
                    needed_steps.set((number := needed_steps.read("number")) + 1)
                    with t.when(within(number - start, count) if self.splits > 1 else TRUE):
                        tile, head = at(first_step + lane)
                        is_special = t.let("is_special", Intrinsic("has_lane", (special, lane)), 2)
                        body(Visit(tile, head, is_special + self._leaves_band(item, tile), count))
        else:
            start, count = share(steps) if self.splits > 1 else (ZERO, steps)
            with t.loop("step", count) as step:
                tile, head = at(start + step)
                body(Visit(tile, head, self._leaves_band(item, tile), count))
        if self.splits > 1 or self.problem.mixes[0].classes:  # Without splits, any tile is then hidden altogether.
            with t.when(less(count, 1)):
                body(Visit(self.tiles - 1, ZERO, ONE, ONE))

    def _sides(self, item: Item) -> Iterator[tuple[Expr, int, int]]:
        """Yield each comparison of the band as `start + x + across * column < 0`, where x runs from 0 to `down`."""
        problem, domain = self.problem, self.problem.mixes[0].domain
        row, column = coordinates(domain)[QUERY:][:: -1 if problem.is_transposed else 1]
        is_packed = problem.first_row_axis == GROUP
        origin = problem.axes.batch.at(item.batch * problem.heads) | binding((row, column), (item.row, ZERO))
        for comparison in conjuncts(problem.mixes[0].band):
            assert isinstance(comparison, Negative)
            side = comparison.operands[0]
            down, across = (coefficient(side, i) if isinstance(i, Var) else ZERO for i in (row, column))
            assert down is not None and across is not None
            yield side.substitute(origin), down.hi * (row.hi if is_packed else self.rows - 1), across.hi

    def _bounds(self, t: Tiles, item: Item) -> tuple[Expr, Expr]:
        """Return the first and the last tile in which some row of the item lies inside the band."""
        first, last = ZERO, self.across - 1
        for start, down, across in self._sides(item):
            least = start + min(down, 0)
            if across > 0:
                last = minimum(last, (-least - 1) // (across * self.columns))
            elif across < 0:
                first = maximum(first, (least // -across + 1) // self.columns)
        last = t.let("last_tile", maximum(last, ZERO), self.across)
        return t.let("first_tile", minimum(first, last), self.across), last

    def _leaves_band(self, item: Item, tile: Expr) -> Expr:
        most = (
            start + max(down, 0) + across * tile * self.columns + max(across * (self.columns - 1), 0)
            for start, down, across in self._sides(item)
        )
        return TRUE - product(less(side, 0) for side in most)

    def _any_cell(self, t: Tiles, item: Item, tile: Expr, head: Expr, which: int) -> Expr:
        """Count the cells of one of the two `classes` that are set, among those that the tile touches."""
        problem, mix = self.problem, self.problem.mixes[0]
        axes, buffer = problem.axes, problem.buffers[mix.classes[which]]
        loads: dict[Expr, Expr] = {}
        for row in (item.row + k for k in range(0, self.rows, CELL)):
            for column in (tile * self.columns + k for k in range(0, self.columns, CELL)):
                position = (
                    axes.batch.at(item.batch * problem.heads + head) | axes.rows.at(row) | axes.columns.at(column)
                )
                exists = less(row, axes.rows.extent) & less(column, axes.columns.extent)
                loads.setdefault(mix.class_offset.substitute(position), exists)
        return total(t.let("cell", Access(buffer, offset, exists), 2) for offset, exists in loads.items())
