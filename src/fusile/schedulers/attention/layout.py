"""The choices that shape an attention kernel, and the shared memory and the mbarriers that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusile.ir.attention import KEY, Mix
from fusile.ir.builder import Builder, constant
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ZERO, Expr, const, minimum
from fusile.ir.ops import Tensor, coordinates
from fusile.kernel_ir.nodes import Buffer
from fusile.schedulers.attention.notes import Notes
from fusile.schedulers.attention.problem import PANEL_WIDTH, Problem, Use, padded_width, panels, side_of
from fusile.schedulers.attention.splits import Splits
from fusile.schedulers.attention.sums import Adder
from fusile.schedulers.attention.walk import Walk
from fusile.tile.builder import WARPGROUP, Tiles, global_buffer
from fusile.tile.epilogue import BAND_ROWS, Epilogue, Store, Sums, Work
from fusile.tile.fragments import BAND, Axes, Chunk
from fusile.tile.operands import LINE_BYTES, Corner, Load, Operand, arrivals_of, fill_slot
from fusile.tile.region import Layouts
from fusile.tile.ring import Ring

REGISTERS_PER_SM = 65536


@dataclass(frozen=True)
class Tiling:
    consumers: int  # Each of these warpgroups holds 64 rows.
    columns: int  # It divides a cell of the mask, or is a multiple of one.
    blocks: int  # The grid has at most this many.
    # A tile's scores start together with the mixing of the tile before, which then hides the scores' function.
    overlaps: bool = True
    stages: int = 2  # This many tiles of columns are in flight,
    held_stages: int = 2  # and this many tiles of rows.
    store_columns: int = 64  # Results go out in chunks of at most this many 16-bit columns,
    store_slots: int = 2  # with this many in flight.
    section: int = 0  # See `Walk`.
    splits: int = 1  # This many blocks share the columns of a tile of rows.
    blocks_per_sm: int = 1
    producer_registers: int = 40
    is_hopper: bool = True  # Otherwise it uses cp.async and mma.sync.

    @property
    def rows(self) -> int:
        return self.consumers * BAND_ROWS

    @property
    def registers_at_start(self) -> int:
        return REGISTERS_PER_SM // ((1 + self.consumers) * WARPGROUP * self.blocks_per_sm) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        warpgroups, at_start = 1 + self.consumers, self.registers_at_start
        if not self.is_hopper or at_start > 248:
            return min(at_start, 255)
        return (at_start * warpgroups - self.producer_registers) // self.consumers // 8 * 8

    @property
    def moves_registers(self) -> bool:
        return self.is_hopper and self.consumer_registers < 255


class TileRing(Ring):
    """A ring whose slots each hold one tile of `rows` rows of every one of `operands`."""

    def __init__(self, t: Tiles, stages: int, operands: Sequence[Operand], rows: int) -> None:
        self.rows, self.offsets, end = rows, dict[Operand, int](), 0
        for operand in operands:
            self.offsets[operand] = end
            end += panels(operand) * rows * LINE_BYTES
        super().__init__(t, stages, end, feeds_wgmma=t.is_hopper)

    def loads(self, address: Expr, batch: Expr, row: Expr) -> list[Load]:
        return [
            Load(
                x,
                address + offset + panel * self.rows * LINE_BYTES,
                Corner(batch, row, const(panel * PANEL_WIDTH)),
                self.rows,
            )
            for x, offset in self.offsets.items()
            for panel in range(panels(x))
        ]


class Result:
    """Scales the sums of one `Mix`, and stores them to `out`, which is its result or a workspace."""

    def __init__(self, t: Tiles, problem: Problem, mix: Mix, out: Tensor, buffer: Buffer, tiling: Tiling) -> None:
        self.t, self.width, first = t, padded_width(problem.values(mix)), problem.first_row_axis
        self.axes = Axes(*(side_of(out.shape, axes) for axes in (range(first), range(first, KEY), [KEY])))
        b = Builder(out.device, prefix=f"{out.name}_")
        self.sums = b.tensor(out.shape, mix.weights.dtype)
        scale = [] if mix.scale == 1 else [constant(mix.scale, self.sums.dtype)]
        rounded = b.apply("mul" if scale else "copy", self.sums, *scale, dtype=out.dtype)
        store = Store(rounded, buffer, out.offset(coordinates(out.shape)))
        most = max(tiling.store_columns * 2 // out.dtype.itemsize, 16)
        chunk = next(n for n in (64, 32, 16) if n <= most and self.width % n == 0)
        work = Work(tuple(b.ops), (store,), (), {}, Layouts(self.axes, chunk), tiling.is_hopper, ragged_rows=False)
        self.epilogue = Epilogue(t, work, 1, self.width, 1, tiling.store_slots, hoists=False)

    def store(self, sums: Buffer, batch: Expr, row: Expr) -> None:
        """`row` is the first of the block's rows."""
        t = self.t
        origin = Chunk(self.axes, batch, row + first_row(t), ZERO, t.lane)
        self.epilogue.run(origin, {self.sums: Sums(sums, 0, sums.size)}, ZERO, ZERO, ZERO)


def first_row(t: Tiles) -> Expr:
    """Return where a consumer warp's rows start in the block's tile."""
    return (t.warpgroup - 1) * BAND_ROWS + t.warp * BAND


class Layout:
    """What the producer and the consumers share."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        self.walk = Walk(problem, tiling.rows, tiling.columns, tiling.section, tiling.splits)
        self.t = t = Tiles(tiling.consumers, minimum(self.walk.places, const(tiling.blocks)), 1, tiling.is_hopper)
        self.splits = Splits(problem, tiling.splits) if tiling.splits > 1 else None
        workspaces = self.splits.workspaces if self.splits else {}
        # This has the buffer to which each result goes.
        self.outputs = {x: global_buffer(workspace, VECTOR_BYTES) for x, workspace in workspaces.items()} or {
            x: problem.buffers[x] for x in problem.analysis.fusion.output_tensors
        }
        t.reserve(buffer.name for buffer in (*problem.buffers.values(), *self.outputs.values()))

        self.held = TileRing(t, tiling.held_stages, problem.held, tiling.rows)
        self.streams: dict[Use, TileRing] = {}
        for use, operands in problem.streamed.items():
            stays_longer = tiling.overlaps and use is Use.SCORES | Use.MIXING
            self.streams[use] = TileRing(t, tiling.stages + stays_longer, operands, tiling.columns)
        self.results = [
            Result(t, problem, mix, workspaces.get(mix.out, mix.out), self.outputs[mix.out], tiling)
            for mix in problem.mixes
        ]
        self.adder = None
        if problem.batch_sum:
            self.adder = Adder(t, problem, problem.batch_sum, tiling.columns, tiling.store_slots)
            self.outputs[problem.batch_sum.out] = self.adder.buffer
        self.notes = Notes(t, self.walk)

        rings = self.held, *self.streams.values()
        self.loaders = {x.loader(tiling.is_hopper) for ring in rings for x in ring.offsets}
        for ring in rings:
            ring.add_barriers(arrivals_of(self.loaders), consuming_warps=4 * tiling.consumers)

    def fill(self, ring: TileRing, use: Expr, batch: Expr, row: Expr) -> None:
        slot = ring.wait_until_empty(use)
        fill_slot(self.t, slot.full, ring.loads(slot.address, batch, row), self.loaders)
