"""Takes a consumer warp through the epilogue of a tile, one chunk after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.device import WARP
from fusile.ir.expr import TRUE, ZERO, Expr, less
from fusile.ir.ops import IndexMap, Op, Reduce, Shape, Tensor
from fusile.kernel_ir.nodes import Buffer
from fusile.tile.builder import Tiles
from fusile.tile.fragments import QUAD, Chunk, Fragment
from fusile.tile.region import Held, Layouts, Region
from fusile.tile.staging import Staged, Staging

BAND_ROWS = 64  # A warp's bands lie this far apart.


@dataclass(frozen=True)
class Store:
    value: Tensor
    buffer: Buffer
    offset: Expr


@dataclass(frozen=True)
class Partial:
    """A reduction across tiles. Part number p of each result goes to `offset + p * part_stride` in its workspace."""

    op: Reduce
    along_rows: bool  # It reduces M, as a bias's gradient does. Otherwise it reduces N, as a log-sum-exp does.
    workspaces: tuple[Buffer, ...]
    shape: Shape
    offset: Expr
    part_stride: Expr


@dataclass(frozen=True)
class Work:
    """What an epilogue does, and how each of its tensors travels."""

    ops: tuple[Op, ...]
    stores: tuple[Store, ...]
    partials: tuple[Partial, ...]
    parameters: Mapping[Tensor, Buffer]
    layouts: Layouts
    uses_tma: bool
    ragged_rows: bool

    @cached_property
    def loads(self) -> list[IndexMap]:
        """The loads whose addresses depend on no data, and so can be issued early."""
        return [op for op in self.ops if isinstance(op, IndexMap) and op.source in self.parameters and not op.lookups]

    @cached_property
    def small_loads(self) -> list[IndexMap]:
        return [op for op in self.loads if not self.layouts.of(op.domain).is_full]

    @cached_property
    def staged_loads(self) -> dict[IndexMap, Staged]:
        found = {op: self._staged(op.domain, self.parameters[op.source], op.index[0], False) for op in self.loads}
        return {op: staged for op, staged in found.items() if staged and op.mask is TRUE}

    @cached_property
    def staged_stores(self) -> dict[Store, Staged]:
        found = {store: self._staged(store.value.shape, store.buffer, store.offset, True) for store in self.stores}
        return {store: staged for store, staged in found.items() if staged}

    def _staged(self, shape: Shape, buffer: Buffer, offset: Expr, is_stored: bool) -> Staged | None:
        if not self.uses_tma or not self.layouts.of(shape).is_full:
            return None
        return Staged.of(buffer, offset, self.layouts.axes, self.layouts.width, self.ragged_rows, is_stored)


@dataclass(frozen=True)
class Sums:
    """The registers that hold a tensor for a whole tile. Each band's values start `band_step` after the last's."""

    buffer: Buffer
    start: int
    band_step: int


class Epilogue:
    """Each consumer warp has `bands` bands of `columns` columns. With `hoists`, small loads precede the main loop."""

    def __init__(
        self, t: Tiles, work: Work, bands: int, columns: int, depth: int, store_slots: int, hoists: bool
    ) -> None:
        self.t, self.work, self.bands, self.hoists = t, work, bands, hoists
        self.width = work.layouts.width
        self.across = columns // self.width
        loads, stores = list(work.staged_loads.values()), list(work.staged_stores.values())
        self.staging = Staging(t, loads, stores, bands * self.across, depth, store_slots)
        self._hoisted: dict[IndexMap, Buffer] = {}

    def start(self, origin: Chunk) -> None:
        """Issue the loads that the main loop can hide. `origin` is the warp's first chunk."""
        self.staging.start_tile(lambda number: self._numbered(origin, number))
        for op in self.work.small_loads if self.hoists else ():
            fragment, (bands, across) = self.work.layouts.of(op.domain), self._copies(op)
            self._hoisted[op] = self.t.registers(op.out.name, op.out.dtype, fragment.size * bands * across)
            with self.t.unrolled("j", across) as j, self.t.unrolled("band", bands) as band:
                self._region(self._chunk(origin, band, j), {}).load(op, self._hoisted_at(op, band, j))

    def run(self, origin: Chunk, sums: Mapping[Tensor, Sums], parity: Expr, row_part: Expr, column_part: Expr) -> None:
        """`parity` is that of the warp's count of tiles. The parts number this warp's rows, and this tile's columns."""
        t, width = self.t, self.width
        region = self._region(origin, {})
        of_rows = [partial for partial in self.work.partials if not partial.along_rows]
        of_columns = [partial for partial in self.work.partials if partial.along_rows]
        self.staging.start_epilogue()

        row_states = {p.op: region.new_state(p.op, Fragment(width, True, width), self.bands) for p in of_rows}
        with t.unrolled("j", self.across) as j:
            column_states: dict[Op, list[Held]] = {
                p.op: region.new_state(p.op, Fragment(width, False, 1)) for p in of_columns
            }
            with t.unrolled("band", self.bands) as band:
                running: dict[Op, Sequence[Held]] = {op: _in_band(state, band) for op, state in row_states.items()}
                self._run_chunk(origin, band, j, sums, parity, {**running, **column_states})
            for partial in of_columns:
                region.combine_lanes(partial.op, column_states[partial.op], stride=QUAD, lanes=WARP // QUAD)
                self._leave(
                    partial, column_states[partial.op], self._chunk(origin, ZERO, j), row_part, less(t.lane, QUAD)
                )
        for partial in of_rows:
            region.combine_lanes(partial.op, row_states[partial.op], stride=1, lanes=QUAD)
            with t.unrolled("band", self.bands) as band:
                state, first = _in_band(row_states[partial.op], band), less(t.lane % QUAD, 1)
                self._leave(partial, state, self._chunk(origin, band, ZERO), column_part, first)

    def _run_chunk(
        self,
        origin: Chunk,
        band: Expr,
        j: Expr,
        sums: Mapping[Tensor, Sums],
        parity: Expr,
        running: Mapping[Op, Sequence[Held]],
    ) -> None:
        t, work, full = self.t, self.work, Fragment(self.width, True, 1)
        chunk, number = self._chunk(origin, band, j), j * self.bands + band
        held = {x: Held(s.buffer, full, s.start + band * s.band_step + j * full.size) for x, s in sums.items()}
        region = self._region(chunk, held)
        for op in work.loads:
            if op in self._hoisted:
                held[op.out] = self._hoisted_at(op, band, j)
                continue
            fragment = work.layouts.of(op.domain)
            held[op.out] = Held(t.registers(op.out.name, op.out.dtype, fragment.size), fragment)
            if op not in work.staged_loads:
                region.load(op, held[op.out])

        def chunk_at(other: Expr) -> Chunk:
            return self._numbered(origin, other)

        def read_staged_loads() -> None:
            self.staging.read(number, chunk_at, parity, [held[op.out].buffer for op in work.staged_loads])

        ops, stored = [op for op in work.ops if op.out not in held], {store.value for store in work.stores}
        region.compute(ops, stored, running, {op.out for op in work.staged_loads}, read_staged_loads)
        self.staging.write(number, chunk_at, [held[store.value].buffer for store in work.staged_stores])
        for store in work.stores:
            if store not in work.staged_stores:
                region.store(held[store.value], store.value.shape, store.buffer, store.offset)

    def _leave(self, partial: Partial, state: Sequence[Held], chunk: Chunk, part: Expr, only: Expr) -> None:
        offset = partial.offset + part * partial.part_stride
        for held, workspace in zip(state, partial.workspaces, strict=True):
            self._region(chunk, {}).store(held, partial.shape, workspace, offset, only)

    def _region(self, chunk: Chunk, held: dict[Tensor, Held]) -> Region:
        return Region(self.t, chunk, self.work.layouts, self.work.parameters, held)

    def _chunk(self, origin: Chunk, band: Expr, j: Expr) -> Chunk:
        return replace(origin, row=origin.row + band * BAND_ROWS, column=origin.column + j * self.width)

    def _numbered(self, origin: Chunk, number: Expr) -> Chunk:
        return self._chunk(origin, number % self.bands, number // self.bands)

    def _copies(self, op: IndexMap) -> tuple[int, int]:
        """Return how many of the tile's bands, and of its chunks across, have different values of a small load."""
        layouts = self.work.layouts
        has_columns = any(axis in op.index[0].vars | op.mask.vars for axis in layouts.axes.columns.axes)
        return self.bands if layouts.of(op.domain).has_rows else 1, self.across if has_columns else 1

    def _hoisted_at(self, op: IndexMap, band: Expr, j: Expr) -> Held:
        fragment, (bands, across) = self.work.layouts.of(op.domain), self._copies(op)
        number = (j if across > 1 else ZERO) * bands + (band if bands > 1 else ZERO)
        return Held(self._hoisted[op], fragment, number * fragment.size)


def _in_band(state: Sequence[Held], band: Expr) -> list[Held]:
    return [replace(held, start=band * 2) for held in state]
