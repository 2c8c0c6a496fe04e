"""Writes an attention kernel: a producer that loads tiles and writes notes, and consumers that multiply.

With `overlaps`, a consumer's loop is rotated. Each iteration starts the scores of one tile and the mixing of the tile
before, even where that belongs to the item before. So the pipeline never drains between items, which matters where they
are only a few tiles long.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from fusile.ir.attention import Softmax
from fusile.ir.builder import constant
from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, index, less, maximum
from fusile.ir.functions import COPY, WHERE
from fusile.ir.ops import Tensor, coordinates
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Apply, Assign, Break, Buffer, Index, Intrinsic, loop
from fusile.lower.pairs import in_pairs
from fusile.schedule.stage import UNROLL
from fusile.schedulers.attention.function import TileFunction
from fusile.schedulers.attention.layout import Layout, Tiling, first_row
from fusile.schedulers.attention.problem import Problem, Use, padded_width
from fusile.schedulers.attention.walk import Item, Visit
from fusile.tile.builder import SHARED_ADDRESSES, WARPGROUP
from fusile.tile.epilogue import BAND_ROWS
from fusile.tile.fragments import QUAD, Chunk, Fragment
from fusile.tile.operands import LINE_BYTES, Loader, Operand
from fusile.tile.region import Held


def write_kernel(problem: Problem, tiling: Tiling) -> Kernel:
    layout = Layout(problem, tiling)
    t, fusion = layout.t, problem.analysis.fusion
    with t.collected() as producer:
        if tiling.moves_registers:
            t.call(f"lower_registers<{tiling.producer_registers}>")
        if layout.loaders == {Loader.TMA}:
            with t.when(less(t.warp, 1)):
                _produce(layout, loads=True, writes=False)
            with t.when(layout.notes.is_writer):
                _produce(layout, loads=False, writes=True)
        else:
            _produce(layout, loads=True, writes=True)
    with t.collected() as consumer:
        if tiling.moves_registers:
            t.call(f"raise_registers<{tiling.consumer_registers}>")
        _Consumer(layout).run()
    inputs = [problem.buffers[x] for x in fusion.input_tensors]
    outputs = list(layout.outputs.values())
    return t.kernel(producer, consumer, inputs, outputs, fusion.sizes, header="attention.cuh")


def _produce(layout: Layout, loads: bool, writes: bool) -> None:
    """With TMA, one warp `loads` and two others write the notes. Otherwise all four load."""
    t, heads, filled = layout.t, layout.problem.heads, layout.t.counter("filled")
    loading = nullcontext if writes else t.elected
    with layout.walk.items(t) as item:
        first = filled.read("first_use")
        if loads:
            with loading():
                layout.fill(layout.held, item.number, item.batch * heads, item.row)

        def step(visit: Visit) -> None:
            use = filled.read("use")
            filled.set(use + 1)
            if writes:
                with t.when(layout.notes.is_writer if loads else TRUE):
                    layout.notes.write(use, item, visit, is_first=less(use, first + 1))
            if loads:
                with loading():
                    for ring in layout.streams.values():
                        layout.fill(ring, use, item.batch * heads + visit.head, visit.tile * layout.tiling.columns)

        layout.walk.visit(t, item, step)
    if writes:
        with t.when(layout.notes.is_writer if loads else TRUE):
            layout.notes.write_the_end(filled.read("uses"))
    if loads and writes:  # A thread must not end before its copies have.
        uses = filled.read("uses")
        for ring in layout.streams.values():
            filled.set(uses)
            ring.drain(filled)


class _Consumer:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.problem, self.tiling, self.t = layout, layout.problem, layout.tiling, layout.t
        t, problem, self.size = self.t, self.problem, layout.tiling.columns // 2
        self.sums = [t.registers("sums", torch.float32, result.width // 2, fill=0) for result in layout.results]
        self.weights = [t.registers("weights", mix.values.dtype, self.size) for mix in problem.mixes]
        if problem.softmax:
            names = "peak", "total", "shrink", "inverse"
            self.peak, self.total, self.shrink, self.inverse = (
                t.registers(name, torch.float32, 2, 0) for name in names
            )
        self.takes_turns = t.consumers > 1

    def run(self) -> None:
        t, layout = self.t, self.layout
        emptied, adds, earlier_batch, earlier_row = map(t.counter, ("emptied", "adds", "earlier_batch", "earlier_row"))

        def store_earlier_item() -> None:
            batch = earlier_batch.read("batch", layout.walk.batches)
            self._store(batch, earlier_row.read("tile", layout.walk.down) * self.tiling.rows)

        if self.takes_turns:
            with t.when(less(t.consumers - 1, t.warpgroup)):
                self._pass_turn()
        with t.loop("item", layout.walk.places + 1) as number:
            first = emptied.read("first_use")
            note = layout.notes.ring.wait_until_full(first).address
            count = layout.notes.count(note)
            with t.when(less(count, 1)):
                t.emit([Break()])
            item = layout.notes.item(note, number)
            emptied.set(first + count)
            rows = self._start_item(item, note)
            held = layout.held.wait_until_full(item.number).address
            with t.loop("j", count) as j:
                if self.tiling.overlaps:
                    self._take_tile(item, held, rows, first + j, less(count - 2, j), adds.read("adds", 2))
                    adds.set(less(0, j))
                    self._scale_sums(by_inverse=less(j, 1))
                    with t.when(less(j, 1) & less(0, item.number)):
                        store_earlier_item()
                else:
                    self._take_tile(item, held, rows, first + j, less(count - 2, j), less(0, j))
            self._finish_softmax(item)
            if self.tiling.overlaps:
                earlier_batch.set(item.place)
                earlier_row.set(item.row // self.tiling.rows)
            else:
                self._scale_sums(by_inverse=TRUE)
                self._store(item.place, item.row)
        if self.tiling.overlaps:
            with t.when(less(0, uses := emptied.read("uses"))):
                self._start_mixing(uses - 1, adds.read("adds", 2))
                self._wait_for(self.sums, pending=0)
                self._release(Use.MIXING, uses - 1)
                self._scale_sums(by_inverse=TRUE)
                store_earlier_item()
        if self.tiling.is_hopper:  # Shared memory must outlive the stores that read it.
            with t.elected():
                t.call("tma_wait<0>")

    def _take_tile(
        self, item: Item, held: Expr, rows: dict[Tensor, Held], use: Expr, is_last: Expr, adds: Expr
    ) -> None:
        """The mixing that this starts `adds` to the sums, or else overwrites them."""
        t, layout, problem, overlaps = self.t, self.layout, self.problem, self.tiling.overlaps
        scores = [t.registers(dot.out.name, torch.float32, self.size) for dot in problem.dots]
        tiles = self._tiles(Use.SCORES, use)
        held = t.let("held", Intrinsic("in_this_iteration", (held, use)), SHARED_ADDRESSES)
        with self._turn():
            self._start_scores(scores, held, tiles)
            if overlaps:  # A block's first iteration mixes its own tile by weights of zero, and drops the result.
                self._start_mixing(maximum(use - 1, ZERO), adds)

        note = layout.notes.ring.wait_until_full(use).address
        function = self._function(item, layout.notes.visit(note), note, rows)
        function.compute(op.out for op in problem.early_loads)
        for k, (dot, buffer) in enumerate(zip(problem.dots, scores, strict=True)):
            self._wait_for([buffer], pending=len(scores) - 1 - k + overlaps)
            function.held[dot.out] = Held(buffer, function.layouts.of(dot.domain))
            if dot is not problem.dots[-1]:
                function.compute(problem.ready_without(problem.dots[-1]))
        self._release(Use.SCORES, use)
        with t.when(is_last):
            layout.held.release(item.number)
        self._compute_weights(function)
        layout.notes.ring.release(use)

        if overlaps:
            self._wait_for(self.sums, pending=0)
            with t.when(less(0, use)):
                self._release(Use.MIXING, use - 1)
        for mix, weights in zip(problem.mixes, self.weights, strict=True):
            v = index("v", self.size)
            rounded = Apply(COPY, (Access(function.held[mix.weights].buffer, v),), weights.dtype)
            t.emit(in_pairs(loop(v, [Assign(Access(weights, v), rounded)], UNROLL)))
        if not overlaps:
            self._scale_sums(by_inverse=FALSE)
            self._start_mixing(use, adds)
            self._wait_for(self.sums, pending=0)
            self._release(Use.MIXING, use)

    # The products

    def _tiles(self, wanted: Use, use: Expr) -> dict[Operand, Expr]:
        """Wait for the streamed tiles that have this use, and return their addresses."""
        found: dict[Operand, Expr] = {}
        for uses, ring in self.layout.streams.items():
            if wanted in uses:
                has_arrived = wanted is Use.MIXING and Use.SCORES in uses
                address = ring.address(use) if has_arrived else ring.wait_until_full(use).address
                found |= {operand: address + offset for operand, offset in ring.offsets.items()}
        if self.tiling.is_hopper and Loader.CP_ASYNC in self.layout.loaders:
            self.t.call("fence_async_proxy")
        return found

    def _release(self, last: Use, use: Expr) -> None:
        """Release the streamed tiles whose last use this was."""
        for uses, ring in self.layout.streams.items():
            if last is (Use.MIXING if Use.MIXING in uses else Use.SCORES):
                ring.release(use)

    def _start_scores(self, scores: list[Buffer], held: Expr, tiles: dict[Operand, Expr]) -> None:
        t, tiling = self.t, self.tiling
        for dot, buffer in zip(self.problem.dots, scores, strict=True):
            rows, columns = self.problem.factors(dot)
            ours = held + self.layout.held.offsets[rows] + (t.warpgroup - 1) * (BAND_ROWS * LINE_BYTES)
            form = f"<{C_NAMES[rows.buffer.dtype]}, {tiling.columns}, {padded_width(rows)}, {tiling.rows}>"
            with self._group() as prefix:
                t.call(f"{prefix}score_tiles{form}", buffer, ours, tiles[columns])

    def _start_mixing(self, use: Expr, adds: Expr) -> None:
        t, tiles = self.t, self._tiles(Use.MIXING, use)
        for sums in self.sums if self.tiling.is_hopper else ():
            t.call(f"pin_registers<{sums.size}>", sums)
        with self._group() as prefix:
            for mix, sums, weights in zip(self.problem.mixes, self.sums, self.weights, strict=True):
                t.call(f"{prefix}mix_tiles<{sums.size * 2}>", sums, weights, tiles[self.problem.values(mix)], adds)

    @contextmanager
    def _group(self) -> Iterator[str]:
        """Make one group of the wgmmas in the block. It gives the prefix of the names of their device functions."""
        if self.tiling.is_hopper:
            self.t.call("wgmma_fence")
        yield "start_" if self.tiling.is_hopper else ""
        if self.tiling.is_hopper:
            self.t.call("wgmma_commit")

    def _wait_for(self, buffers: list[Buffer], pending: int) -> None:
        if self.tiling.is_hopper:
            self.t.call(f"wgmma_wait<{pending}>")
            for buffer in buffers:
                self.t.call(f"pin_registers<{buffer.size}>", buffer)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The consumers start their products in turn, so that one's function hides behind the other's products.

        Consumer number k waits on the named barrier k, at which the one before it arrives.
        """
        if self.takes_turns:
            self.t.call("named_barrier_sync", self.t.warpgroup, 2 * WARPGROUP)
        yield
        if self.takes_turns:
            self._pass_turn()

    def _pass_turn(self) -> None:
        self.t.call("named_barrier_arrive", self.t.warpgroup % self.t.consumers + 1, 2 * WARPGROUP)

    # The function of the scores

    def _function(self, item: Item, visit: Visit, note: Expr, held: dict[Tensor, Held]) -> TileFunction:
        t, problem, columns = self.t, self.problem, self.tiling.columns
        batch = item.batch * problem.heads + visit.head
        chunk = Chunk(problem.axes, batch, item.row + first_row(t), visit.tile * columns, t.lane)
        noted = partial(self.layout.notes.read, note, first_row=first_row(t))
        return TileFunction(t, problem, chunk, columns, visit.is_partial, dict(held), noted)

    def _start_item(self, item: Item, note: Expr) -> dict[Tensor, Held]:
        """Start the running softmax, and return the rows' vectors."""
        softmax, function = self.problem.softmax, self._function(item, Visit(ZERO, ZERO, ZERO, ONE), note, {})
        function.compute(x for x in self.problem.vectors if not self.problem.varies_by_tile(x))
        if softmax:
            function.compute([softmax.sinks])
            half, nothing = index("h", 2), constant(-math.inf, torch.float32)
            has_sink = less(item.split, 1) if softmax.sinks else FALSE
            choice = Index(has_sink, torch.bool), function.value(softmax.sinks or nothing, half, ZERO), nothing
            peak = Apply(WHERE, choice, torch.float32) if softmax.sinks else nothing
            total = Index(has_sink & less(self.t.lane % QUAD, 1), torch.float32)
            starts = Assign(Access(self.peak, half), peak), Assign(Access(self.total, half), total)
            self.t.emit(loop(half, starts, UNROLL))
        return function.held

    def _compute_weights(self, function: TileFunction) -> None:
        problem = self.problem
        if problem.softmax:
            self._step_softmax(problem.softmax, function)
        function.compute([*(mix.weights for mix in problem.mixes), *problem.stored])
        for x in problem.stored:
            function.region.store(function.held[x], x.shape, problem.buffers[x], x.offset(coordinates(x.shape)))
        if self.layout.adder and problem.batch_sum:
            function.compute([problem.batch_sum.value])
            self.layout.adder.add(function.held[problem.batch_sum.value], function.chunk)
        for mix in () if problem.softmax else problem.mixes:
            function.fill_past_the_edge(mix.weights, 0)

    def _step_softmax(self, op: Softmax, function: TileFunction) -> None:
        function.compute([op.scores, op.factor])
        function.fill_past_the_edge(op.scores)
        scores, weights = function.held[op.scores], self.t.registers(op.out.name, torch.float32, self.size)
        factor, state = function.value(op.factor, ZERO, ZERO), (self.peak, self.total, self.shrink)
        self.t.call(f"softmax_step<{self.size}>", weights, scores.buffer, factor, *state)
        function.held[op.out] = Held(weights, scores.fragment)

    def _finish_softmax(self, item: Item) -> None:
        if (op := self.problem.softmax) is None:
            return
        splits = self.layout.splits
        zeroes = str(op.zeroes_hidden_rows or splits is not None).lower()
        self.t.call(f"finish_softmax<{zeroes}>", self.peak, self.total, self.inverse)
        region, width = self._function(item, Visit(ZERO, ZERO, ZERO, ONE), ZERO, {}).region, self.tiling.columns
        for x, buffer in zip(op.outputs[1:], (self.peak, self.total), strict=True):
            if x in self.layout.outputs:
                offset = splits.offset(x, item.split) if splits else x.offset(coordinates(x.shape))
                region.store(Held(buffer, Fragment(width, True, width)), x.shape, self.layout.outputs[x], offset)

    # The sums

    def _scale_sums(self, by_inverse: Expr) -> None:
        """Follow a new peak, or normalize an item's finished sums. A select is used, since a branch would copy them."""
        if self.problem.softmax is None:
            return
        factors, half = self.t.registers("factors", torch.float32, 2), index("h", 2)
        choice = Index(by_inverse, torch.bool), Access(self.inverse, half), Access(self.shrink, half)
        self.t.emit(loop(half, [Assign(Access(factors, half), Apply(WHERE, choice, torch.float32))], UNROLL))
        self.t.call(f"scale_rows<{self.sums[0].size}>", self.sums[0], factors)

    def _store(self, batch: Expr, row: Expr) -> None:
        for result, sums in zip(self.layout.results, self.sums, strict=True):
            result.store(sums, batch, row)
