"""Lowers ordinary ops on one chunk of a tile, where the accumulator's layout has already placed every element.

There is nothing left to schedule, so this needs no `Stage`. It writes the same kernel IR as a schedule's lowering does,
with the same code for each element and the same passes for vectors and packed pairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fusile.ir.combiners import MAX, MAX_SUM, SUM
from fusile.ir.expr import TRUE, ZERO, Expr, Var, index, less, product
from fusile.ir.functions import COPY, FUNCTIONS
from fusile.ir.ops import Elementwise, IndexMap, Op, Reduce, Shape, Tensor, coordinates
from fusile.kernel_ir.nodes import Access, Accumulate, Apply, Assign, Block, Buffer, Scalar, Shuffle, Statement, loop
from fusile.lower.elements import Element
from fusile.lower.pairs import in_pairs
from fusile.lower.vectorize import in_vectors
from fusile.schedule.stage import UNROLL, VECTOR
from fusile.tile.builder import Tiles
from fusile.tile.fragments import QUAD, Axes, Chunk, Fragment


@dataclass(frozen=True)
class Held:
    """A tensor's values for one chunk, from `start` on in a register array. With no fragment, it is a loop's scalar."""

    buffer: Buffer
    fragment: Fragment | None
    start: Expr = ZERO

    def at(self, half: Expr, column: Expr) -> Access:
        return Access(self.buffer, self.start + self.fragment.slot(half, column) if self.fragment else ZERO)


@dataclass(frozen=True)
class Layouts:
    """Gives each tensor its fragment. Reductions over the `local` axes, of `group` columns, stay in a quad."""

    axes: Axes
    width: int
    local: frozenset[Var] = frozenset()
    group: int = 0

    def of(self, shape: Shape) -> Fragment:
        spanned = set(coordinates(shape))
        columns = spanned.intersection(self.axes.columns.axes)
        step = 1
        if not columns:
            step = self.width
        elif self.local and columns.isdisjoint(self.local):
            step = self.group
        is_one_row = not self.axes.rows.axes  # The tensor cores still give each thread two.
        return Fragment(self.width, is_one_row or not spanned.isdisjoint(self.axes.rows.axes), step)


class Region:
    """It emits ops for one chunk. `held` has the tensors that are in registers, and `parameters` those in memory."""

    def __init__(
        self, t: Tiles, chunk: Chunk, layouts: Layouts, parameters: Mapping[Tensor, Buffer], held: dict[Tensor, Held]
    ) -> None:
        self.t, self.chunk, self.layouts, self.parameters, self.held = t, chunk, layouts, parameters, held

    def load(self, op: IndexMap, into: Held) -> None:
        """Load straight from global memory, two columns at a time where they are adjacent."""

        def move(half: Expr, column: Expr) -> Statement:
            return Assign(into.at(half, column), self._element(op.domain, half, column).value(op))

        self._transfer(self.layouts.of(op.domain), move)

    def store(self, value: Held, shape: Shape, buffer: Buffer, offset: Expr, only: Expr | None = None) -> None:
        """Store straight to global memory.

        Many threads have the value of a tensor that lacks some axes. The one at the start of those axes stores it,
        unless the condition `only` picks a thread.
        """
        axes, spanned = self.layouts.axes, set(coordinates(shape))
        lacking = [axis for side in (axes.batch, axes.rows, axes.columns) for axis in side.axes if axis not in spanned]

        def move(half: Expr, column: Expr) -> Statement:
            position = self.chunk.position(half, column)
            first = (
                product(less(position[axis], 1) for axis in lacking if axis not in offset.vars)
                if only is None
                else only
            )
            predicate = self._exists(shape, half, column) & first
            return Assign(Access(buffer, offset.substitute(position), predicate), value.at(half, column))

        assert value.fragment is not None
        self._transfer(value.fragment, move)

    def compute(
        self,
        ops: Sequence[Op],
        wanted: Collection[Tensor],
        running: Mapping[Op, Sequence[Held]],
        late: Collection[Tensor],
        fetch_late: Callable[[], None],
    ) -> None:
        """Emit `ops`, and leave the `wanted` results in arrays.

        A reduction that is `running` adds to the given states, and the caller finishes it. Any other is finished here.
        Ops of one fragment that have equally many reductions before them share a loop. The `late` tensors take no
        registers until the first loop that needs one: RoPE's tables are fetched after the head's norm.
        """
        readers: dict[Tensor, list[Op]] = {}
        for op in ops:
            for t in op.inputs:
                readers.setdefault(t, []).append(op)
        keys = self._loop_keys(ops)
        for op in reversed(ops):  # What is computed from late tensors alone waits for its first reader.
            is_late = isinstance(op, Elementwise) and op.inputs and set(op.inputs) <= set(late)
            if is_late and op.out in readers and op.out not in wanted:
                keys[op] = min(keys[reader] for reader in readers[op.out])

        # A store copies its value. If the value is computed into an array instead, it is rounded two at a time.
        kept = set(wanted)
        kept.update(op.inputs[0] for op in ops if op.out in wanted and self._is_renaming(op))
        kept.update(t for op in running if self._takes_two_passes(op, running) for t in op.inputs)
        is_fetched = False
        for key, group in itertools.groupby(sorted(ops, key=keys.__getitem__), keys.__getitem__):
            ours = list(group)
            if not is_fetched and any(t in late for op in ours for t in op.inputs):
                fetch_late()
                is_fetched = True
            outputs = (t for op in ours for t in op.outputs)
            lasting = {t for t in outputs if t in kept or any(keys[x] != key for x in readers.get(t, ()))}
            self._loop(ours, lasting, running)
        if not is_fetched:
            fetch_late()

    def new_state(self, op: Reduce, fragment: Fragment, copies: int = 1) -> list[Held]:
        identity = zip(op.outputs, op.combiner.identity(op.out.dtype), strict=True)
        return [Held(self.t.registers(t.name, t.dtype, fragment.size * copies, fill), fragment) for t, fill in identity]

    def combine_lanes(self, op: Reduce, state: Sequence[Held], stride: int, lanes: int) -> None:
        slot = index("v", state[0].buffer.size)
        accesses = tuple(Access(held.buffer, slot) for held in state)
        self.t.emit(loop(slot, [Shuffle(op.combiner, accesses, stride, lanes)], UNROLL))

    def _loop_keys(self, ops: Sequence[Op]) -> dict[Op, tuple[int, int, bool]]:
        """Return a key for each op. Ops with equal keys share a loop, and the loops run in the order of their keys."""
        reductions_before: dict[Tensor, int] = {}
        keys = {}
        for op in ops:
            before = max((reductions_before.get(t, 0) for t in op.inputs), default=0)
            reductions_before.update(dict.fromkeys(op.outputs, before + isinstance(op, Reduce)))
            fragment = self.layouts.of(op.domain)
            keys[op] = before, -fragment.step, fragment.has_rows  # Smaller fragments feed larger ones.
        return keys

    def _loop(self, ops: Sequence[Op], lasting: Collection[Tensor], running: Mapping[Op, Sequence[Held]]) -> None:
        t, fragment = self.t, self.layouts.of(ops[0].domain)
        slot = index("v", fragment.size)
        half, column = fragment.element(slot)
        states, local = dict(running), []
        in_two_passes = [op for op in ops if isinstance(op, Reduce) and self._takes_two_passes(op, running)]
        renamed = [op for op in ops if self._is_renaming(op) and op.inputs[0] in lasting]
        ops = [op for op in ops if op not in in_two_passes]
        for op in ops:
            if op in renamed:
                self.held[op.out] = self.held[op.inputs[0]]
            elif isinstance(op, Reduce) and op not in running:
                states[op] = self.new_state(op, Fragment(fragment.width, True, self.layouts.group))
                local.append(op)
            elif not isinstance(op, Reduce) and op.out in lasting:
                self.held[op.out] = Held(t.registers(op.out.name, op.out.dtype, fragment.size), fragment)

        with t.collected() as body:
            for op in ops:
                if op in renamed:
                    continue
                element = self._element(op.domain, half, column)
                if isinstance(op, Reduce):
                    state = tuple(held.at(half, column) for held in states[op])
                    exists = TRUE if op in local else self._counts(states[op][0], half, column)
                    t.emit([Accumulate(op.combiner, state, tuple(map(element.operand, op.operands)), exists)])
                    continue
                value = element.value(op)
                if op.out not in lasting:
                    self.held[op.out] = Held(t.registers(op.out.name, op.out.dtype, 1), None)
                t.emit([Assign(self.held[op.out].at(half, column), value)])
        t.emit(in_pairs(loop(slot, body, UNROLL)))
        for op in local:
            self.combine_lanes(op, states[op], stride=1, lanes=QUAD)
            self.held.update(zip(op.outputs, states[op], strict=True))
        for op in in_two_passes:
            self._add_exponentials(op, *running[op])

    def _is_renaming(self, op: Op) -> bool:
        if not isinstance(op, Elementwise) or op.function is not COPY or not op.inputs:
            return False
        (source,) = op.inputs
        return source.dtype == op.out.dtype and self.layouts.of(source.shape) == self.layouts.of(op.domain)

    def _takes_two_passes(self, op: Op, running: Mapping[Op, Sequence[Held]]) -> bool:
        if op not in running or not isinstance(op, Reduce) or op.combiner is not MAX_SUM:
            return False
        state = running[op][0].fragment
        return state is not None and state.has_rows

    def _add_exponentials(self, op: Reduce, largest: Held, total: Held) -> None:
        """Add a chunk to a running log-sum-exp. Its maximum comes first, so that the sum is rescaled only once."""
        t, dtype, fragment = self.t, op.out.dtype, self.layouts.of(op.domain)
        slot, row = index("v", fragment.size), index("h", 2)
        half, column = fragment.element(slot)
        value, weight = map(self._element(op.domain, half, column).operand, op.operands)
        exists, before = self._counts(largest, half, column), t.registers("before", dtype, 2)

        def shrunk(factor: Scalar, x: Scalar, by: Scalar) -> Scalar:
            gap = Apply(FUNCTIONS["sub"], (x, by), dtype)
            return Apply(FUNCTIONS["mul"], (factor, Apply(FUNCTIONS["shrink"], (gap,), dtype)), dtype)

        rescaled = shrunk(total.at(row, ZERO), Access(before, row), largest.at(row, ZERO))
        term = shrunk(weight, value, largest.at(half, column))
        t.emit(loop(row, [Assign(Access(before, row), largest.at(row, ZERO))], UNROLL))
        with t.when(exists if slot not in exists.vars else TRUE):
            exists = exists if slot in exists.vars else TRUE
            t.emit(loop(slot, [Accumulate(MAX, (largest.at(half, column),), (value,), exists)], UNROLL))
            t.emit(loop(row, [Assign(total.at(row, ZERO), rescaled)], UNROLL))
            t.emit(loop(slot, [Accumulate(SUM, (total.at(half, column),), (term,), exists)], UNROLL))

    def _counts(self, state: Held, half: Expr, column: Expr) -> Expr:
        """Elements past the edge of the reduced side must stay out of the result. The others are never stored."""
        assert state.fragment is not None
        return self.chunk.has_column(column) if state.fragment.has_rows else self.chunk.has_row(half)

    def _element(self, shape: Shape, half: Expr, column: Expr) -> Element:
        def read(t: Tensor, at: Sequence[Expr], predicate: Expr) -> Access:
            if t in self.parameters:
                return Access(self.parameters[t], t.offset(at), predicate)
            return self.held[t].at(half, column)

        position = self.chunk.position(half, column)
        return Element([i.substitute(position) for i in coordinates(shape)], self._exists(shape, half, column), read)

    def _exists(self, shape: Shape, half: Expr, column: Expr) -> Expr:
        axes, spanned = self.layouts.axes, set(coordinates(shape))
        row = self.chunk.has_row(half) if self.layouts.of(shape).has_rows else TRUE
        return row if spanned.isdisjoint(axes.columns.axes) else row & self.chunk.has_column(column)

    def _transfer(self, fragment: Fragment, move: Callable[[Expr, Expr], Statement]) -> None:
        width = 2 if fragment.step == 1 else 1
        pairs, pair = index("v", fragment.size // width), index("p", width)
        body: Block = loop(pair, [move(*fragment.element(pairs * width + pair))], VECTOR)
        self.t.emit(in_vectors(loop(pairs, body, UNROLL)))
