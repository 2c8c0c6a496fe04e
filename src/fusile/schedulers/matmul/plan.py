"""The kernel for a large matmul: a persistent grid, in which one warpgroup loads tiles and the others multiply them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, ceil_div, const, index, less, minimum, new_axis
from fusile.ir.functions import COPY, FUNCTIONS
from fusile.ir.matmul import PROLOGUE_TERMS, SCALE_BLOCK, Dot
from fusile.ir.ops import Tensor
from fusile.kernel_ir.nodes import Access, Apply, Assign, Buffer, loop
from fusile.lower.pairs import in_pairs
from fusile.schedule.stage import UNROLL
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.matmul.finishing import Division, with_partials, with_split_terms
from fusile.schedulers.matmul.problem import Pass, Problem, problem_of
from fusile.schedulers.scheduler import Generated, Plan
from fusile.tile.block_scales import ScaledTile
from fusile.tile.builder import MOST_COUNTED, Tiles
from fusile.tile.epilogue import BAND_ROWS, Epilogue, Sums, Work
from fusile.tile.fragments import BAND, Chunk
from fusile.tile.operands import LINE_BYTES, PANEL_BYTES, Corner, Load, Loader, Share, arrivals_of, fill_slot
from fusile.tile.prologue import Producer, Rows, crew_for
from fusile.tile.region import Layouts
from fusile.tile.ring import Ring, Slot, Turns
from fusile.tile.views import Side
from fusile.tile.walk import Tile, Walk

# In a block of so many warpgroups, these are the registers of one thread of each, together.
BLOCK_REGISTERS = {3: 504, 4: 512}


@dataclass(frozen=True)
class MatmulPlan(Plan):
    rows: int  # The tile has this much of M,
    columns: int  # and this much of N for each matmul.
    stages: int
    sms: int  # The grid has at most this many blocks.
    consumers: int = 2  # These warpgroups multiply, and run the epilogue.
    ping_pong: bool = False  # Each consumer takes whole tiles in turn. Otherwise they share the rows of each tile.
    cluster: tuple[int, int] = (1, 1)  # Blocks along M multicast B to each other, and blocks along N multicast A.
    splits: int = 1  # This many blocks share the terms of a tile (split-K).
    raster: int = 8  # See `Walk`.
    chunk: int = 64  # The epilogue takes this many columns at a time.
    load_depth: int = 1  # It loads this many chunks ahead,
    store_slots: int = 2  # and has this many stores in flight.
    hoists: bool = True  # It loads its small operands, such as a bias, before the main loop.
    producer_registers: int = 40
    producers: int = 1  # A prologue may be shared by two warpgroups,
    chunks_ahead: int = 0  # and each of their warps stages this many chunks of its sources.
    is_hopper: bool = True  # Otherwise it uses cp.async and mma.sync, which every supported GPU has.

    harmless_spill = 64  # Spills fall in the epilogue, which runs once for each tile.

    @property
    def bands(self) -> int:
        """Each consumer holds this many bands of 64 rows."""
        return self.rows // BAND_ROWS // (1 if self.ping_pong else self.consumers)

    @property
    def tiling(self) -> object:
        return self.rows, self.columns, self.ping_pong, self.splits > 1

    @property
    def consumer_registers(self) -> int:
        warpgroups = self.producers + self.consumers
        total = BLOCK_REGISTERS.get(warpgroups)
        if total is None:
            return 255
        if not self.moves_registers:
            return total // warpgroups // 8 * 8
        return (total - self.producer_registers * self.producers) // self.consumers // 8 * 8

    @property
    def moves_registers(self) -> bool:
        return self.is_hopper and self.consumers > 1

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        problem = problem_of(analysis)
        generated = _Kernel(problem, self).write()
        if verify:
            generated.kernel.verify()
        return generated

    def walk(self, problem: Problem) -> Walk:
        """With split-K, the split is one more batch axis."""
        axes = problem.axes
        if self.splits > 1:
            axes = replace(axes, batch=Side((*axes.batch.axes, new_axis("split", self.splits))))
        return Walk(axes, self.rows, self.columns, self.cluster, self.raster, problem.groups)

    def division(self, problem: Problem) -> Division:
        walk = self.walk(problem)
        if self.splits > 1:
            return with_split_terms(problem, walk.axes.batch.axes[-1])
        if problem.along_rows:  # Each warp leaves one part, for all its bands.
            return with_partials(problem, walk.down * self.cluster[0] * (self.rows // BAND // self.bands))
        return with_partials(problem, walk.across * self.cluster[1])

    def work(self, problem: Problem, division: Division) -> Work:
        ops = [op for op in division.ops if not isinstance(op, Dot)]
        layouts = Layouts(self.walk(problem).axes, self.chunk, problem.local, problem.group_columns)
        inputs = {t: problem.buffers[t] for t in problem.fusion.input_tensors}
        return Work(
            tuple(ops), division.stores, division.partials, inputs, layouts, self.is_hopper, problem.ragged_rows
        )

    def stage_bytes(self, problem: Problem) -> int:
        return max(p.a.tile_bytes(self.rows) + sum(b.tile_bytes(self.columns) for b in p.b) for p in problem.passes)


class _Kernel:
    def __init__(self, problem: Problem, plan: MatmulPlan) -> None:
        self.problem, self.plan = problem, plan
        self.walk, self.division = plan.walk(problem), plan.division(problem)
        blocks = plan.cluster[0] * plan.cluster[1]
        clusters = minimum(self.walk.places, const(plan.sms // blocks))
        self.t = t = Tiles(plan.consumers, clusters, blocks, plan.is_hopper, plan.producers)

        t.reserve(x.name for x in (*problem.buffers, *self.division.workspaces))
        self.ring = Ring(t, plan.stages, plan.stage_bytes(problem), feeds_wgmma=plan.is_hopper)
        prologues = problem.passes[0].prologues
        crew = crew_for(plan.columns, plan.producers) if prologues else None
        self.computer = Producer(t, prologues, crew, plan.chunks_ahead, self.ring) if crew else None
        work = plan.work(problem, self.division)
        self.epilogue = Epilogue(t, work, plan.bands, plan.columns, plan.load_depth, plan.store_slots, plan.hoists)
        consuming_warps = 4 if plan.ping_pong else 4 * plan.consumers
        by_prologue = self.computer.arrivals if self.computer else 0
        self.ring.add_barriers(arrivals_of(self.loaders, by_prologue), consuming_warps)
        self.turns = Turns(t) if plan.ping_pong else None

    @cached_property
    def loaders(self) -> set[Loader]:
        return {x.loader(self.plan.is_hopper) for p in self.problem.passes for x in (p.a, *p.b)}

    def write(self) -> Generated:
        t, plan, fusion = self.t, self.plan, self.problem.fusion
        with t.collected() as producer:
            if plan.moves_registers:
                t.call(f"lower_registers<{plan.producer_registers}>")
            if self.loaders == {Loader.TMA}:  # One thread is enough to start every copy.
                with t.when(less(t.warp, 1)), t.elected():
                    self._produce()
            elif self.computer:
                with t.when(less(self.computer.warp, self.computer.warps)):
                    self._produce_with_prologues(self.computer)
            else:
                self._produce()
        with t.collected() as consumer:
            if plan.moves_registers:
                t.call(f"raise_registers<{plan.consumer_registers}>")
            self._consume()

        division = self.division
        outputs = [store.buffer for store in division.stores] + [w for p in division.partials for w in p.workspaces]
        inputs = [self.problem.buffers[x] for x in fusion.input_tensors]
        kernel = t.kernel(producer, consumer, inputs, outputs, fusion.sizes)
        return Generated(kernel, plan, division.workspaces, division.finish)

    def _terms(self, tile: Tile, each: Pass) -> tuple[Expr, Expr]:
        """Return the first k of a tile's main loop, and how many K tiles it takes."""
        size, splits = each.a.tile_terms, self.plan.splits
        if tile.k_end is not None:
            return tile.k_start, self.t.let(
                "steps", ceil_div(tile.k_end - tile.k_start, size), ceil_div(each.a.length, size) + 1
            )
        steps, split = ceil_div(each.a.length, size), tile.batch % splits
        if splits == 1 or steps % splits is ZERO:
            return split * (steps // splits) * size, steps // splits * tile.has_terms
        first = self.t.let("first_step", steps * split // splits, steps)
        return first * size, self.t.let("steps", steps * (split + 1) // splits - first, steps + 1)

    # The producer

    def _produce(self) -> None:
        t, ring = self.t, self.ring
        count = t.counter("filled")
        with self.walk.tiles(t) as tile:
            for each in self.problem.passes:
                k_start, steps = self._terms(tile, each)
                with ring.uses(count, steps) as first, t.loop("k", steps) as k:
                    self._fill(ring.wait_until_empty(first + k), tile, each, k_start + k * each.a.tile_terms)
        if t.cluster > 1 or self.loaders != {Loader.TMA}:
            ring.drain(count)

    def _produce_with_prologues(self, computer: Producer) -> None:
        t, ring, (each,) = self.t, self.ring, self.problem.passes
        count, staged = t.counter("filled"), t.counter("staged")
        with self.walk.tiles(t) as tile:
            k_start, steps = self._terms(tile, each)
            first_tile, used = k_start // PROLOGUE_TERMS, staged.read("first_chunk")
            staged.set(used + computer.chunks(first_tile, steps))
            parts, place = [], each.a.tile_bytes(self.plan.rows)
            for b, prologue in zip(each.b, each.prologues, strict=True):
                for row in computer.first_rows():
                    start = b.offset.substitute(b.side.at(tile.column + row)) + tile.group * b.group_step
                    parts.append(
                        Rows(prologue, t.let("first_row", start // b.length, MOST_COUNTED), place + row * LINE_BYTES)
                    )
                place += b.tile_bytes(self.plan.columns)
            with ring.uses(count, steps) as first, computer.steps(parts, used, first_tile, steps, first) as step:
                slot = ring.wait_until_empty(t.let("use", first + step.tile - first_tile, MOST_COUNTED))
                if Loader.TMA in self.loaders:  # Starting a copy delays a warp, so the warps take that in turn.
                    with t.when(less((step.tile + computer.warp) % computer.warps, 1)), t.elected():
                        self._fill(slot, tile, each, step.tile * PROLOGUE_TERMS)
                else:
                    self._fill(slot, tile, each, step.tile * PROLOGUE_TERMS)
                computer.fill(parts, step, slot.address)
        ring.drain(count)

    def _fill(self, slot: Slot, tile: Tile, each: Pass, k: Expr) -> None:
        t, plan = self.t, self.plan
        tall, wide = plan.cluster
        batch, (down, across) = tile.batch // plan.splits, (t.rank % tall, t.rank // tall)
        share_of_a = Share(wide, across, (down + 1) * sum(1 << tall * j for j in range(wide)))
        share_of_b = Share(tall, down, (across * ((1 << tall) - 1) + 1) * ((1 << tall) - 1))
        tiles = [(each.a, Corner(batch, tile.row, k, ZERO, tile.row_end, tile.k_end), plan.rows, share_of_a)]
        tiles += [
            (b, Corner(batch, tile.column, k, tile.group, None, tile.k_end), plan.columns, share_of_b) for b in each.b
        ]

        loads, address = [], slot.address
        for operand, corner, rows, share in tiles:
            if not operand.prologue:
                loads.append(Load(operand, address, corner, rows, share))
            address += operand.tile_bytes(rows)
        fill_slot(t, slot.full, loads, self.loaders - {Loader.PROLOGUE})

    # The consumers

    def _consume(self) -> None:
        t, plan = self.t, self.plan
        consumer = t.warpgroup - 1
        count, tiles = t.counter("emptied"), t.counter("tiles")
        with self.walk.tiles(t) as tile:
            number = tiles.read("tile")
            tiles.set(number + 1)
            steps = [self._terms(tile, each)[1] for each in self.problem.passes]
            with self.ring.uses(count, sum(steps, ZERO)) as first:
                is_ours = less((number + consumer) % 2, 1) if plan.ping_pong else TRUE
                with t.when(is_ours):
                    self._consume_tile(tile, number, first, steps, ZERO if plan.ping_pong else consumer)
        self.epilogue.staging.finish()

    def _consume_tile(self, tile: Tile, number: Expr, first: Expr, steps: list[Expr], share: Expr) -> None:
        """`share` says which of the consumers that share the tile this is."""
        t, plan = self.t, self.plan
        first_row = tile.row + share * (plan.bands * BAND_ROWS) + t.warp * BAND
        origin = Chunk(self.walk.axes, tile.batch, first_row, tile.column, t.lane, tile.row_end)
        self.epilogue.start(origin)
        if self.turns:
            self.turns.wait(number)

        results: dict[Tensor, Sums] = {}
        for each, count in zip(self.problem.passes, steps, strict=True):
            is_last = each is self.problem.passes[-1]
            scaled = None
            if any(dot.scales for dot in each.dots):
                first_block = self._terms(tile, each)[0] // SCALE_BLOCK
                scaled = ScaledTile(t, each.dots, self.problem.buffers, origin, plan.bands, plan.columns, first_block)
            sums = self._multiply(each, first, count, share, number if is_last and self.turns else None, scaled)
            if each.rounding:
                sums = self._rounded(sums, each.rounding[0].out.dtype)
            for k, op in enumerate(each.rounding or each.dots):
                results[op.out] = Sums(sums, k * plan.columns // 2, sums.size // plan.bands)
            first += count

        warps = plan.rows // BAND // plan.bands
        parity = number // 2 % 2 if plan.ping_pong else number % 2
        self.epilogue.run(origin, results, parity, tile.down * warps + share * 4 + t.warp, tile.across)

    def _multiply(
        self, each: Pass, first: Expr, steps: Expr, share: Expr, turn: Expr | None, scaled: ScaledTile | None
    ) -> Buffer:
        """Write a main loop, and return its accumulator. If the tile's `turn` is given, it ends with this loop."""
        t, plan, ring = self.t, self.plan, self.ring
        width = plan.columns * len(each.b)
        size, overlaps = plan.bands * width // 2, plan.is_hopper and not each.is_promoted
        overwrites = overlaps and steps.lo > 0  # The first wgmma then starts the sums, and nothing has to zero them.
        sums = t.registers("sums", torch.float32, size, fill=None if overwrites else 0)
        recent = t.registers("recent", torch.float32, size, fill=0) if each.is_promoted else sums
        types = [C_NAMES[x.buffer.dtype] for x in (each.a, each.b[0])][: 2 if plan.is_hopper else 1]
        majors = (str(x.is_mn_major).lower() for x in (each.a, each.b[0]))
        form = f"<{', '.join([*types, str(width), str(plan.bands), *majors])}>"

        def step(k: Expr) -> None:
            slot = ring.wait_until_full(first + k)
            a, b = slot.address + share * (plan.bands * PANEL_BYTES), slot.address + each.a.tile_bytes(plan.rows)
            if plan.is_hopper and Loader.CP_ASYNC in self.loaders:
                t.call("fence_async_proxy")
            if overlaps:  # This K tile's instructions are still running when the last one's slot is released.
                t.call(f"start_multiplying_tiles{form}", sums, a, b, int(not overwrites or k is not ZERO))
                t.call("wgmma_wait<1>")
                with t.when(less(0, k)):
                    ring.release(first + k - 1)
            elif scaled:
                scales = scaled.load_early(k)
                t.call(f"start_multiplying_tiles{form}", recent, a, b, 0)
                self._wait_for(recent)
                ring.release(first + k)
                scaled.add(sums, recent, k, scales)
            elif plan.is_hopper:
                t.call(f"start_multiplying_tiles{form}", recent, a, b, 0)
                self._wait_for(recent)
                ring.release(first + k)
                v = index("v", size)
                total = Apply(FUNCTIONS["add"], (Access(sums, v), Access(recent, v)), torch.float32)
                t.emit(loop(v, [Assign(Access(sums, v), total)], UNROLL))
            else:
                t.call(f"multiply_tiles{form}", sums, a, b)
                ring.release(first + k)

        if overwrites:  # This step stands outside the loop, so that ptxas sees the last tile's sums end.
            step(ZERO)
        if not overwrites or steps is not ONE:
            with t.loop("k", steps, ONE if overwrites else ZERO) as k:
                step(k)
        if self.turns and turn is not None:
            self.turns.hand_over(turn)
        if overlaps:
            self._wait_for(sums)
            with t.when(less(0, steps)):
                ring.release(first + steps - 1)
        return sums

    def _wait_for(self, sums: Buffer) -> None:
        self.t.call("wgmma_wait<0>")
        self.t.call(f"pin_registers<{sums.size}>", sums)

    def _rounded(self, sums: Buffer, dtype: torch.dtype) -> Buffer:
        rounded, v = self.t.registers("rounded", dtype, sums.size), index("v", sums.size)
        self.t.emit(in_pairs(loop(v, [Assign(Access(rounded, v), Apply(COPY, (Access(sums, v),), dtype))], UNROLL)))
        return rounded
