"""The plans that a matmul's segment could take."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.device import Device
from fusile.ir.expr import ZERO, Expr, ceil_div, coefficient
from fusile.ir.matmul import Grouping
from fusile.ir.ops import IndexMap, Reduce, Tensor
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.common.recompute import cost
from fusile.schedulers.matmul.cost import MainLoop, PrologueCost, TileCost
from fusile.schedulers.matmul.plan import MatmulPlan
from fusile.schedulers.matmul.problem import problem_of
from fusile.tile.epilogue import Work
from fusile.tile.fragments import BAND, QUAD
from fusile.tile.operands import LINE_BYTES, PANEL, SWIZZLE_LINES, Loader, Operand
from fusile.tile.prologue import crew_for, staging_bytes

WIDEST = 256  # This is the most columns of one wgmma.
WIDEST_OF_THREE = 192  # One wgmma must fit in the 128 registers with which the threads of three consumers start.
# Each has the rows of a tile, the consumers, and whether they take turns.
ARRANGEMENTS = (128, 2, False), (256, 2, False), (192, 3, False), (64, 1, False), (128, 2, True), (64, 2, True)
CLUSTERS = (1, 1), (2, 1), (1, 2)
SPLITS = (2, 3, 4, 5, 6, 8, 11, 16, 22, 32)
LEAST_SPLIT_STEPS = 4
DEEP, MOST_STAGES = 5, 8
NARROWEST_PROLOGUE = 64
BARRIER_BYTES = 1024
SPARE_REGISTERS = 22  # A consumer needs about this many for addresses, counters and temporaries.


@dataclass(frozen=True)
class _Epilogue:
    """What the epilogue asks for, with chunks of one width. The counts are for one thread and one chunk."""

    instructions: float
    direct_values: int
    staged_loads: int
    staged_stores: int
    load_bytes: int  # These two are of one warp's slot.
    store_bytes: int
    registers: int
    row_registers: float  # The small loads take this many for each band,
    column_registers: float  # and this many for each chunk across.


class Search:
    """A segment at given sizes."""

    def __init__(self, analysis: Analysis, device: Device) -> None:
        self.analysis, self.device, self.problem = analysis, device, problem_of(analysis)
        self.is_hopper = device.has_wgmma
        axes, passes = self.problem.axes, self.problem.passes
        self.batch, self.rows, self.columns = (self._value(s.extent) for s in (axes.batch, axes.rows, axes.columns))
        self.loaders = {x.loader(self.is_hopper) for each in passes for x in (each.a, *each.b)}
        self.siblings = max(len(each.b) for each in passes)
        self.prologues = passes[0].prologues
        self._epilogues: dict[tuple[int, bool], _Epilogue] = {}

    def ranked(self, pressure: int) -> list[MatmulPlan]:
        return sorted(self.plans(pressure), key=self.microseconds)

    def microseconds(self, plan: MatmulPlan) -> float:
        return self.cost(plan).microseconds(self.device)

    def plans(self, pressure: int = 0) -> Iterator[MatmulPlan]:
        """Yield the plans that fit the device, and leave each consumer thread `pressure` spare registers."""
        # Groups of rows leave many blocks of a cluster without a tile, and measure up to 14% slower with clusters.
        multicasts = self._copies_by_tma and self.device.max_cluster > 1 and not self.problem.ragged_rows
        clusters = CLUSTERS if multicasts else CLUSTERS[:1]
        for (rows, consumers, ping_pong), columns in itertools.product(ARRANGEMENTS, self._widths):
            if (ping_pong and not self.is_hopper) or (consumers == 3 and columns * self.siblings > WIDEST_OF_THREE):
                continue
            chunk = next(width for width in self._chunks if columns % width == 0)
            base = MatmulPlan(
                rows, columns, 0, self.device.sms, consumers, ping_pong, chunk=chunk, is_hopper=self.is_hopper
            )
            for splits, producers in itertools.product(self._splits(base), self._producers(base)):
                if not (fitted := self._with_registers(replace(base, splits=splits, producers=producers), pressure)):
                    continue
                for plan, cluster in itertools.product(self._with_stages(fitted), clusters):
                    if cluster == (1, 1) or self._may_multicast(plan, cluster):
                        yield replace(plan, cluster=cluster)

    def cost(self, plan: MatmulPlan) -> TileCost:
        problem, groups, epilogue = self.problem, self.problem.groups, self._epilogue(plan)
        count = self._value(groups.count) if groups else 1
        down = ceil_div(self.rows, plan.rows * plan.cluster[0]) + (count / 2 if problem.ragged_rows else 0)
        across = ceil_div(self.columns, plan.columns * plan.cluster[1])
        loops = []
        for each, length in zip(problem.passes, self._lengths, strict=True):
            steps: float = ceil_div(ceil_div(length, each.a.tile_terms), plan.splits)
            if groups and groups.grouping is Grouping.TERMS:
                steps = steps / count + 0.5
            sizes = {each.a: each.a.tile_bytes(plan.rows)} | {b: b.tile_bytes(plan.columns) for b in each.b}
            a_bytes, total = sizes[each.a], sum(sizes.values())
            unaligned = sum(size for x, size in sizes.items() if x in self._unaligned) / total
            width = plan.columns * len(each.b)
            main_loop = MainLoop(steps, width, a_bytes, total - a_bytes, each.is_promoted, unaligned)
            if self.prologues:
                sources = plan.columns * sum(p.tile_bytes(op) for p in self.prologues for op in p.loads)
                main_loop = replace(
                    main_loop, prologue=PrologueCost(self.prologues[0].instructions, sources, plan.producers)
                )
            loops.append(main_loop)

        chunks = plan.bands * plan.columns // plan.chunk
        late_loads = max(chunks - plan.load_depth, 0) / plan.load_depth if epilogue.staged_loads else 0
        if not plan.hoists and epilogue.column_registers:
            late_loads += chunks / plan.bands
        if plan.splits > 1:
            workspace = 4 * self.siblings * plan.splits * self.batch * self.rows * self.columns
        else:
            parts = self.rows // (BAND * plan.bands) * self.columns if problem.along_rows else across * self.rows
            workspace = self.batch * parts * sum(t.dtype.itemsize for op in problem.across_tiles for t in op.outputs)
        return TileCost(
            rows=plan.rows,
            consumers=plan.consumers,
            ping_pong=plan.ping_pong,
            cluster=plan.cluster,
            stages=plan.stages,
            places=self.batch * plan.splits * down * across,
            loops=tuple(loops),
            loader=max(map(list(Loader).index, self.loaders - {Loader.PROLOGUE})),
            instructions=chunks * epilogue.instructions,
            direct_values=chunks * epilogue.direct_values,
            exposed_stores=chunks * (epilogue.staged_stores > 0 and plan.store_slots == 1),
            staged_chunks=chunks * (min(epilogue.staged_loads, 1) + ceil_div(epilogue.staged_stores, plan.store_slots)),
            exposed_loads=late_loads,
            operand_bytes=self._operand_bytes,
            epilogue_bytes=self._epilogue_bytes,
            workspace_bytes=workspace,
        )

    def _value(self, e: Expr) -> int:
        return int(e.evaluate(self.analysis.sizes))

    @cached_property
    def _lengths(self) -> list[int]:
        return [self._value(each.a.length) for each in self.problem.passes]

    @cached_property
    def _epilogue_bytes(self) -> int:
        return sum(map(self.analysis.bytes, self.analysis.transfers))

    @cached_property
    def _unaligned(self) -> set[Operand]:
        """The operands whose lines of 128 bytes do not all start where a line of the cache does."""
        found = set()
        for x in (x for each in self.problem.passes for x in (each.a, *each.b)):
            pitch = x.step if x.is_mn_major else coefficient(x.offset, x.side.axes[-1])
            if pitch is None or self._value(pitch) * x.buffer.dtype.itemsize % LINE_BYTES:
                found.add(x)
        return found

    @cached_property
    def _operand_bytes(self) -> int:
        moved = 0
        for each, length in zip(self.problem.passes, self._lengths, strict=True):
            narrow = (
                sum(map(each.prologues[0].tile_bytes, each.prologues[0].loads)) / LINE_BYTES if each.prologues else 1
            )
            rows = self.rows + int(narrow * sum(self.columns * self._value(b.groups) for b in each.b))
            batch = 1 if each.a.ragged_terms else self.batch
            moved += batch * rows * length * each.a.buffer.dtype.itemsize
        return moved

    @cached_property
    def _chunks(self) -> list[int]:
        """The widths of chunks, the widest first. A chunk holds whole runs of a local reduction."""
        group = self.problem.group_columns or 1
        # A prologue's time grows with a tile's width, so finer widths pay: they leave fewer SMs without a tile.
        widths = (64, 32, 16) if self.prologues else (64, 32)
        return [width for width in widths if width % group == 0] or [group]

    @cached_property
    def _widths(self) -> list[int]:
        """The columns that a tile may have. One width may overhang N, and no wider one is any use."""
        operands = [b for each in self.problem.passes for b in each.b]
        in_panels = any(b.is_mn_major for each in self.problem.passes for b in each.b if len(each.b) > 1)
        unit = PANEL if in_panels else 1
        chunk = self._chunks[-1]
        found = [n for n in range(chunk, WIDEST // self.siblings + 1, chunk) if n % unit == 0]
        # A panel of a tensor map must not straddle two of its dimensions.
        found = [
            n for n in found if n % PANEL == 0 or all(not b.is_mn_major or len(b.side.axes) == 1 for b in operands)
        ]
        if self.prologues:
            found = [n for n in found if n >= NARROWEST_PROLOGUE]
        enough = next((k for k, n in enumerate(found) if n >= self.columns), len(found))
        return found[: enough + 1]

    @property
    def _copies_by_tma(self) -> bool:
        return self.loaders - {Loader.PROLOGUE} == {Loader.TMA}

    def _producers(self, plan: MatmulPlan) -> list[int]:
        """Return the numbers of warpgroups that could share a prologue. Each warp's rows must be adjacent weights."""
        if not self.prologues:
            return [1]
        width = plan.columns * self.siblings
        has_room = plan.consumers == 1 or width <= WIDEST_OF_THREE
        counts = [] if plan.consumers == 3 else [1, 2] if self._copies_by_tma and has_room else [1]

        def fits(producers: int) -> bool:
            crew = crew_for(plan.columns, producers)
            if not crew or (crew.warps < 4 and not self._copies_by_tma):  # Other copies take a whole warpgroup.
                return False
            found = ((b, b.side.dimensions(b.offset, ZERO, crew.height)) for b in self.problem.passes[0].b)
            return all(runs and runs[0].stride is b.length for b, runs in found)

        return list(filter(fits, counts))

    def _splits(self, plan: MatmulPlan) -> list[int]:
        tiles = self.batch * ceil_div(self.rows, plan.rows) * ceil_div(self.columns, plan.columns)
        if not self.problem.may_split or plan.ping_pong:
            return [1]
        steps = ceil_div(self._lengths[0], self.problem.passes[0].a.tile_terms)
        return [1, *(n for n in SPLITS if n * LEAST_SPLIT_STEPS <= steps and n * tiles <= 4 * self.device.sms)]

    def _may_multicast(self, plan: MatmulPlan, cluster: tuple[int, int]) -> bool:
        """Each block of a cluster must have a tile to work on, and a share of the common operand that TMA can load."""
        tall, wide = cluster
        if (
            tall * wide > self.device.sms
            or (tall - 1) * plan.rows >= self.rows
            or (wide - 1) * plan.columns >= self.columns
        ):
            return False
        if self.prologues and tall > 1:
            return False
        shares = [(each.a, plan.rows, wide) for each in self.problem.passes]
        shares += [(b, plan.columns, tall) for each in self.problem.passes for b in each.b]
        return all(x.is_mn_major or x.box_rows(rows, count) % SWIZZLE_LINES == 0 for x, rows, count in shares)

    def _with_registers(self, plan: MatmulPlan, pressure: int) -> MatmulPlan | None:
        """Return the plan if its consumers have registers enough, with narrower chunks or later loads if need be."""
        each_matmul = plan.bands * plan.columns // 2
        *waiting, last = self.problem.passes
        held = sum(each_matmul * len(each.b) // (2 if each.rounding else 1) for each in waiting)
        sums = held + each_matmul * len(last.b)
        in_loop = max(
            sums + each_matmul * len(last.b) * last.is_promoted,
            *(2 * each_matmul * len(e.b) * e.is_promoted for e in waiting),
            0,
        )
        producers = [32] if plan.consumers == 3 else [40, 24] if self.loaders == {Loader.TMA} else [56]
        if self.prologues:
            producers = [72 if plan.producers == 1 else 64]
        for chunk, hoists, producer in itertools.product(self._chunks, (True, False), producers):
            if plan.columns % chunk:
                continue
            tried = replace(plan, chunk=chunk, hoists=hoists, producer_registers=producer)
            epilogue = self._epilogue(tried)
            hoisted = hoists * (epilogue.row_registers * plan.bands + epilogue.column_registers * plan.columns // chunk)
            needed = max(in_loop, sums + epilogue.registers) + hoisted + SPARE_REGISTERS + pressure
            if needed <= tried.consumer_registers:
                return tried
        return None

    def _with_stages(self, plan: MatmulPlan) -> Iterator[MatmulPlan]:
        """Divide shared memory between the ring and the epilogue's slots, favoring first one and then the other."""
        epilogue, stage = self._epilogue(plan), plan.stage_bytes(self.problem)
        warps, chunks = 4 * plan.consumers, plan.bands * plan.columns // plan.chunk
        depths = range(min(chunks, 4), 0, -1) if epilogue.staged_loads else [1]
        best: dict[int, MatmulPlan] = {}
        for depth, slots in itertools.product(depths, range(max(epilogue.staged_stores, 2), 0, -1)):
            staging = warps * (depth * epilogue.load_bytes + slots * epilogue.store_bytes)
            room, ahead = self.device.shared_per_block - BARRIER_BYTES - staging, 0
            if self.prologues:  # A third chunk is staged if the ring stays deep.
                chunk = staging_bytes(self.prologues, plan.columns, 1) * self.is_hopper
                ahead = 3 if room - 3 * chunk >= DEEP * stage else 2
                room -= ahead * chunk + BARRIER_BYTES * len(self.prologues)
            stages = min(room // stage, MOST_STAGES)
            if stages >= 2 and stages not in best:
                best[stages] = replace(plan, stages=stages, load_depth=depth, store_slots=slots, chunks_ahead=ahead)
        # The shortest ring of five stages or more leaves the epilogue the most room. Two stages are a last resort.
        deep = min((stages for stages in best if stages >= DEEP), default=None)
        preferred = [stages for stages in (deep, 4, 3) if stages is not None and stages in best]
        for stages in preferred[:2] or list(best):
            yield best[stages]

    def _epilogue(self, plan: MatmulPlan) -> _Epilogue:
        key = plan.chunk, plan.splits > 1
        if key not in self._epilogues:
            self._epilogues[key] = _demands(plan.work(self.problem, plan.division(self.problem)))
        return self._epilogues[key]


def _demands(work: Work) -> _Epilogue:
    layouts = work.layouts

    def words(t: Tensor) -> float:
        return layouts.of(t.shape).size * t.dtype.itemsize / 4

    def is_full(t: Tensor) -> bool:
        return layouts.of(t.shape).is_full

    loads = [op for op in work.ops if isinstance(op, IndexMap) and is_full(op.out)]
    stores = [store for store in work.stores if is_full(store.value)]
    direct = len(loads) + len(stores) - len(work.staged_loads) - len(work.staged_stores)
    instructions = sum(cost(op) * layouts.of(op.domain).size for op in work.ops)
    reductions = [op for op in work.ops if isinstance(op, Reduce)]
    of_columns = sum(len(p.workspaces) for p in work.partials if p.along_rows) * layouts.width // QUAD
    # The values that a store takes replace some of the accumulator's, so only the first store needs new registers.
    moving = sum(words(op.out) for op in loads) + max((words(store.value) for store in stores), default=0) / 2
    small = [(layouts.of(op.domain).has_rows, words(op.out)) for op in work.small_loads]
    return _Epilogue(
        instructions=instructions + 4 * of_columns + 8 * len(reductions),
        direct_values=direct * layouts.width // 2,
        staged_loads=len(work.staged_loads),
        staged_stores=len(work.staged_stores),
        load_bytes=sum(staged.slot_bytes for staged in work.staged_loads.values()),
        store_bytes=max((staged.slot_bytes for staged in work.staged_stores.values()), default=0),
        registers=int(moving) + of_columns + 4 * len(reductions),
        row_registers=sum(count for has_rows, count in small if has_rows),
        column_registers=sum(count for has_rows, count in small if not has_rows),
    )
