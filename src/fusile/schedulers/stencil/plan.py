"""`StencilPlan`, and the kernel that it writes.

The scheduling primitives give each op its own loop, so they cannot say that two iterations read the same element. This
kernel is therefore written directly in kernel IR. One thread does this:

    find the tile's origin along the kept axes
    for each of its tiles along the spread axes:        (only with a spread sum)
        for each tile along the inner axes:             (only if they are not unrolled whole)
            load, and add to the inner sums
        load, compute and store the outputs, and add to the spread sums
    add up the block's spread sums, and store them in a workspace for the finishing kernel
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fusile.ir.builder import constant
from fusile.ir.combiners import SUM
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Var, ceil_div, conjuncts, const, index, less, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Elementwise, IndexMap, Op, Reduce, Shape, Tensor, coordinates, dense_strides, replaced
from fusile.ir.segments import SPAN
from fusile.kernel_ir.kernel import Kernel, place
from fusile.kernel_ir.nodes import Access, Accumulate, Assign, Block, Buffer, Declare, If, Let, Range, Statement, loop
from fusile.lower.cross_thread import reduce_across_threads
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, CONCURRENT, THREAD_X, THREAD_Y, UNROLL, Memory
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.scheduler import Generated, Plan
from fusile.schedulers.stencil.problem import Stencil
from fusile.schedulers.stencil.values import Place, Term, Tile, Value, as_condition, given

Origin = dict[int, Expr]  # This is the position at which a tile starts, along some of the axes.


@dataclass(frozen=True)
class StencilPlan(Plan):
    """Each thread computes a tile of the space in registers."""

    tile: tuple[int, ...]  # The tile has this many elements along each axis.
    threads: int  # A block takes this many tiles along the kept axes.
    # If this is set, only so many of those lie side by side along the last kept axis, and the others lie along the
    # slower axes. In a channels-last convolution, a block then takes a few channels of many neighbouring pixels.
    across: int = 0
    threads_per_sum: int = 1  # This many threads of a block share each spread sum.
    parts: int = 1  # This many blocks leave partial results of each spread sum.
    blocks_per_sm: int = 1

    @property
    def tiling(self) -> object:
        return self.tile

    def generate(self, analysis: Analysis, verify: bool) -> Generated:
        writer = _Writer(Stencil(analysis.fusion), self, analysis)
        kernel = writer.kernel()
        if verify:
            kernel.verify()
        return Generated(kernel, self, tuple(writer.workspaces.values()), writer.finish(), self.blocks_per_sm)

    def tiles(self, stencil: Stencil, axes: Iterable[int]) -> dict[int, Expr]:
        """Count the tiles along each of these axes that has more than one."""
        counts = {axis: _count_tiles(stencil.shape[axis], self.tile[axis]) for axis in axes}
        return {axis: count for axis, count in counts.items() if count is not ONE}

    def sums_along_lanes(self, stencil: Stencil) -> bool:
        """Return whether neighbouring threads share a spread sum, as they do if the fastest axis is spread."""
        return max(self.tiles(stencil, stencil.kept + stencil.spread), default=None) in stencil.spread


class _Writer:
    def __init__(self, stencil: Stencil, plan: StencilPlan, analysis: Analysis) -> None:
        self.stencil, self.plan, self.fusion = stencil, plan, stencil.fusion
        self._numbers = itertools.count()
        self.workspaces = {op: self._workspace(op) for op in stencil.spread_sums}
        aliased = self.fusion.aliased
        self.parameters = {
            t: Buffer(t.name, t.dtype, Memory.GLOBAL, 0, analysis.alignments.get(t, VECTOR_BYTES), t in aliased)
            for t in (*self.fusion.input_tensors, *stencil.early_outputs, *self.workspaces.values())
        }
        self.sums: dict[tuple[Op, Place], Access] = {}
        self.accumulators: dict[Op, Buffer] = {}

        self.kept_threads, self.sum_threads = THREAD_X, THREAD_Y
        if plan.sums_along_lanes(stencil):
            self.kept_threads, self.sum_threads = THREAD_Y, THREAD_X
        self.extents = dict.fromkeys(CONCURRENT, ONE)
        self.extents[self.kept_threads] = const(plan.threads)
        self.extents[self.sum_threads] = const(plan.threads_per_sum)
        self.extents[BLOCK_X], self.extents[BLOCK_Y] = self._blocks(), const(plan.parts)
        self.places = {parallel: place(parallel, extent) for parallel, extent in self.extents.items()}

    def name(self, wanted: str) -> str:
        return f"{wanted}_{next(self._numbers)}"

    def kernel(self) -> Kernel:
        stencil = self.stencil
        exists, lets, origin = self._kept_origin()
        if not stencil.spread:
            body = _when(exists, [*lets, *self._tile(origin)])
        else:
            start = self._zeroed(stencil.spread_sums)
            adding = _when(exists, self._spread_loop(origin))
            totals = self._block_totals()
            is_first = less(self.places[self.sum_threads], 1)
            body = *lets, *start, *adding, *totals, *_when(exists & is_first, self._store_partials(origin))
        inputs = tuple(self.parameters[t] for t in self.fusion.input_tensors)
        outputs = tuple(self.parameters[t] for t in (*stencil.early_outputs, *self.workspaces.values()))
        return reduce_across_threads(Kernel(inputs, outputs, self.fusion.sizes, self.extents, TRUE, body))

    # Which tiles a thread takes

    def _blocks(self) -> Expr:
        plan, counts = self.plan, list(self.plan.tiles(self.stencil, self.stencil.kept).values())
        if not (plan.across and counts):
            return ceil_div(product(counts), plan.threads)
        return ceil_div(product(counts[:-1]), plan.threads // plan.across) * ceil_div(counts[-1], plan.across)

    def _kept_origin(self) -> tuple[Expr, list[Statement], Origin]:
        """Return whether this thread has a tile, the statements that find it, and its origin along the kept axes."""
        plan, axes, thread = self.plan, self.stencil.kept, self.places[self.kept_threads]
        # Blocks walk from the end to the start, because the previous kernel left the end in the L2 cache.
        block = self.extents[BLOCK_X] - 1 - self.places[BLOCK_X]
        counts = plan.tiles(self.stencil, axes)
        if not (plan.across and counts):
            return self._origin(block * plan.threads + thread, axes)
        last = max(counts)
        columns = ceil_div(counts[last], plan.across)
        row = block // columns * (plan.threads // plan.across) + thread // plan.across
        has_row, row_lets, row_origin = self._origin(row, [axis for axis in axes if axis != last])
        has_column, lets, origin = self._origin(block % columns * plan.across + thread % plan.across, [last])
        return has_row & has_column, row_lets + lets, row_origin | origin

    def _origin(self, number: Expr, axes: Sequence[int]) -> tuple[Expr, list[Statement], Origin]:
        """Find the tile with this number, counting in row-major order over `axes`.

        Each digit of the number gets a variable of a known range, from which most masks are proven constant.
        """
        counts = self.plan.tiles(self.stencil, axes)
        exists, origin = less(number, product(counts.values())), dict.fromkeys(axes, ZERO)
        lets: list[Statement] = []
        for axis, count in reversed(counts.items()):
            digit = index(f"i{axis}", count)
            if isinstance(digit, Var):
                lets.append(Let(digit, number if axis == min(counts) else number % count))
            number, origin[axis] = number // count, digit * self.plan.tile[axis]
        return exists, lets, origin

    def _spread_loop(self, kept: Origin) -> Block:
        """Give each block a contiguous range of the tiles along the spread axes, which its threads take in turn."""
        plan, axes = self.plan, self.stencil.spread
        count = ceil_div(product(plan.tiles(self.stencil, axes).values()), plan.parts * plan.threads_per_sum)
        iteration = index("iteration", count)
        number = (self.places[BLOCK_Y] * count + iteration) * plan.threads_per_sum + self.places[self.sum_threads]
        exists, lets, origin = self._origin(number, axes)
        return _serial(iteration, count, _when(exists, [*lets, *self._tile(kept | origin)]))

    # One tile

    def _tile(self, outer: Origin) -> Block:
        """Return the statements of the tile that starts at `outer`, for all of the inner axes."""
        stencil = self.stencil
        body, unrolled = self._zeroed(stencil.inner_sums), stencil.inner_sums
        steps = product(self.plan.tiles(stencil, stencil.inner).values())
        if steps is not ONE:
            step = index("step", steps)
            _, lets, origin = self._origin(step, stencil.inner)
            body += _serial(step, steps, [*lets, *self._straight_code(outer | origin, stencil.inner_sums, ())])
            unrolled = []
        origin = outer | dict.fromkeys(stencil.inner, ZERO)
        return *body, *self._straight_code(origin, unrolled + stencil.spread_sums, stencil.early_outputs)

    def _straight_code(self, origin: Origin, sums: Sequence[Reduce], outputs: Sequence[Tensor]) -> Block:
        """Return the statements that add one tile's terms to `sums`, and then store the tile's `outputs`."""
        tile = self._new_tile(origin)
        terms = [term for op in sums for term in self._terms(tile, op)]
        stored = {t: {at: tile.value(t, at) for at in tile.places(t.shape)} for t in outputs}
        if terms and not outputs:  # A whole row of taps may lie in the padding, and one branch then skips it.
            first, *others = (conjuncts(live) if isinstance(live, Expr) else () for *_, live in terms)
            tile.assumed = product(c for c in first if all(c in other for other in others))
            tile.assumed = TRUE if tile.has_lookups(tile.assumed) else tile.assumed
        tile.load_early()
        tile.add_products(terms)
        # Every value is computed before the first store, which may overwrite an input.
        stores = [store for t, values in stored.items() for store in self._stores(tile, t, values)]
        return _when(tile.assumed, [*tile.statements, *stores])

    def _stores(self, tile: Tile, t: Tensor, values: Mapping[Place, Value]) -> list[Statement]:
        offset = t.offset(coordinates(t.shape))
        elements = ((tile.at(offset, t.shape, at), tile.exists(t.shape, at), x) for at, x in values.items())
        return tile.stores(self.parameters[t], elements)

    def _terms(self, tile: Tile, op: Reduce) -> Iterable[Term]:
        """Yield the accumulator, the two factors and the condition of each term that may exist."""
        term = self.fusion.producers[op.inputs[0]]
        assert isinstance(term, Elementwise)
        a, b, is_live = term.operands
        # Neighbouring statements then add to different accumulators, and so do not wait for each other.
        for at in sorted(tile.places(op.domain), key=lambda at: [at[axis] for axis in op.axes]):
            result = tuple(0 if axis in op.axes else k for axis, k in enumerate(at))
            exists = tile.exists(op.domain, tuple(k - kept for k, kept in zip(at, result, strict=True)))
            live = tile.value(is_live, at)
            if (condition := as_condition(live)) is None:
                yield self.sums[op, result], tile.value(a, at), tile.value(b, at), tile.both(exists, live)
            elif (condition := condition & exists) is not FALSE:
                factors = given(condition, tile.value(a, at)), given(condition, tile.value(b, at))
                yield self.sums[op, result], *factors, condition

    def _new_tile(self, origin: Origin) -> Tile:
        start = [origin.get(axis, ZERO) for axis in range(len(self.plan.tile))]
        return Tile(self.fusion, self.parameters, start, self.plan.tile, self.sums, self.name)

    def _results(self, op: Reduce) -> list[Place]:
        """Return the places of a sum's results."""
        return list(itertools.product(*(range(1 if k in op.axes else n) for k, n in enumerate(self.plan.tile))))

    def _zeroed(self, sums: Sequence[Reduce]) -> list[Statement]:
        """Give each result of these sums a register, which starts at zero."""
        body: list[Statement] = []
        for op in sums:
            results = self._results(op)
            buffer = Buffer(self.name(f"{op.out}_sums"), op.out.dtype, Memory.REGISTER, len(results))
            self.accumulators[op] = buffer
            self.sums.update(((op, at), Access(buffer, const(k))) for k, at in enumerate(results))
            k = index("k", buffer.size)
            body += Declare(buffer), *loop(k, [Assign(Access(buffer, k), constant(0, buffer.dtype))], UNROLL)
        return body

    # The end of a spread sum

    def _block_totals(self) -> Block:
        """Add up the accumulators of the threads that share them. `reduce_across_threads` writes the all-reduce."""
        thread, own = self.places[self.sum_threads], dict(self.accumulators)
        if not isinstance(thread, Var):
            return ()
        start = self._zeroed(self.stencil.spread_sums)
        updates: list[Statement] = []
        for op in self.stencil.spread_sums:
            k = index("k", own[op].size)
            state, value = Access(self.accumulators[op], k), Access(own[op], k)
            updates += loop(k, [Accumulate(SUM, (state,), (value,), over=(thread,), for_all=False)], UNROLL)
        return *start, *loop(thread, updates, self.sum_threads)

    def _workspace(self, op: Reduce) -> Tensor:
        """Return the tensor of a sum's partial results, in which the parts take the place of the first spread axis."""
        shape = replaced(_without(op.extents, op.axes), op.axes[0], const(self.plan.parts))
        return replace(op.out, name=f"{op.out}_partials", shape=shape, strides=dense_strides(shape))

    def _store_partials(self, kept: Origin) -> Block:
        tile = self._new_tile(kept | {self.stencil.spread[0]: self.places[BLOCK_Y]})
        stores: list[Statement] = []
        for op, t in self.workspaces.items():
            stores += self._stores(tile, t, {at: self.sums[op, at] for at in self._results(op)})
        return *tile.statements, *stores

    def finish(self) -> Fusion | None:
        """Return the fusion that adds up the partial results, and computes all that follows from the spread sums."""
        if not self.workspaces:
            return None
        flat = {op: replace(t, shape=(SPAN,), strides=(ONE,)) for op, t in self.workspaces.items()}
        ops: list[Op] = []
        for op in self.fusion.ops:
            # In a segment, a reduction's only reader is the index map that puts its axes back.
            summed = self.fusion.producers.get(op.source) if isinstance(op, IndexMap) else None
            if not isinstance(summed, Reduce) or summed not in flat:
                ops += [] if op in flat else [op]
                continue
            partials = self.workspaces[summed]
            loaded = op.out if self.plan.parts == 1 else replace(partials, name=f"{op.out}_loaded")
            offset = partials.offset(coordinates(partials.shape))
            ops.append(IndexMap(outputs=(loaded,), source=flat[summed], index=(offset,)))
            if self.plan.parts > 1:
                ops += replace(summed, operands=(loaded,), extents=partials.shape), op
        return Fusion((*flat.values(), *self.fusion.inputs), tuple(ops), self.stencil.late_outputs).pruned()


@lru_cache(1024)
def _count_tiles(extent: Expr, side: int) -> Expr:
    return ceil_div(extent, side)


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(ONE if axis in axes else n for axis, n in enumerate(shape))


def _when(condition: Expr, body: Iterable[Statement]) -> Block:
    return tuple(body) if condition is TRUE else (If(condition, tuple(body)),)


def _serial(var: Expr, count: Expr, body: Iterable[Statement]) -> Block:
    return (Range(var, tuple(body), stop=count),) if isinstance(var, Var) else tuple(body)
