"""Emits the statements that each stage runs in its innermost loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusile.errors import ScheduleError
from fusile.ir.expr import Expr, Var, conjuncts, less, product
from fusile.ir.ops import (
    Elementwise,
    Reduce,
    Scan,
    Sort,
    Tensor,
    Write,
    binding,
    coordinates,
)
from fusile.kernel_ir.nodes import (
    Access,
    Accumulate,
    Assign,
    Atomic,
    Buffer,
    Declare,
    read,
)
from fusile.lower.cooperative.scans import scan
from fusile.lower.cooperative.sorts import sort
from fusile.lower.elements import Element
from fusile.lower.fragments import multiply
from fusile.lower.loops import Loop, Nest, variables
from fusile.lower.nesting import Item
from fusile.lower.storage import ChipStorage, accumulator, write_global
from fusile.lower.tma import copies
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import CLUSTER, CONCURRENT, FRAGMENT, THREAD_X, TMA, UNROLL, VECTOR, Memory, Parallel, Stage


class Emitter:
    """Turns stages into `Item`s: statements, with the loops that they sit in and the items that they must follow."""

    def __init__(
        self,
        model: IdModel,
        nests: Mapping[Stage, Nest],
        parameters: Mapping[Tensor, Buffer],
        places: dict[Parallel, Expr],
    ) -> None:
        self.model, self.nests, self.parameters, self.places = model, nests, parameters, places
        self.storage: dict[Stage, ChipStorage] = {}
        self.results: dict[Stage, Item] = {}

    def emit(self, nest: Nest) -> Iterator[Item]:
        """Yield the items of one stage. Its producers must have been emitted already."""
        stage, op = nest.stage, nest.stage.op
        if stage.is_tma or any(x.parallel is TMA for x in nest.loops):
            items = self._box_copy(nest)
            self.results[stage] = items[-1]
            yield from items
            return
        needs = [self.results[producer] for producer in self.model.state.producers(stage)]
        declarations = []
        if stage.memory is Memory.GLOBAL:
            targets = [write_global(nest, self.parameters[t], self.places) for t in op.outputs]
        else:
            storage = self.storage[stage] = ChipStorage(nest, self.model, self.places)
            targets = [storage.write(t) for t in op.outputs]
            declarations = [Item(nest.loops[: stage.position], tuple(map(Declare, storage.buffers.values())))]
        if isinstance(op, Reduce):
            items = self._reduction(nest, op, targets, needs, declarations)
        elif isinstance(op, Scan):
            values = tuple(map(self._element(nest).operand, op.operands))
            items = scan(nest, op, values, targets, (*needs, *declarations), self.places)
        elif isinstance(op, Sort):
            source = self.nests[self.model.state[op.inputs[0]]]
            keys = tuple(map(self._element(source).operand, op.operands))
            *items, results = sort(nest, op, source, keys, targets, tuple(needs), self.places)
            items.append(replace(results, needs=(*results.needs, *declarations)))
        elif isinstance(op, Write):
            items = [Item(nest.loops, (self._scatter(nest, op, targets[0]),), tuple(needs))]
        else:
            assign = Assign(targets[0], self._element(nest).value(op))
            items = [Item(nest.loops, (assign,), (*needs, *declarations), stage.is_urgent)]
        self.results[stage] = items[-1]
        yield from (*declarations, *items)

    def _box_copy(self, nest: Nest) -> list[Item]:
        stage, state = nest.stage, self.model.state
        copies.check_loops(nest)
        (t,) = stage.op.inputs
        copies.check_memories(stage, Memory.GLOBAL if t in self.parameters else state[t].memory)
        source = self._element(nest).operand(t)
        assert isinstance(source, Access)
        if stage.memory is Memory.SHARED:
            self.storage[stage] = ChipStorage(nest, self.model, self.places)
            return copies.load(nest, self.storage[stage], t, source)
        target = write_global(nest, self.parameters[stage.op.out], self.places)
        return copies.store(nest, target, source, self.results[state[t]], state[t].position)

    def _reduction(
        self, nest: Nest, op: Reduce, targets: list[Access], needs: list[Item], declarations: list[Item]
    ) -> list[Item]:
        """Return three items: one sets the accumulator to the identity, one updates it, and one writes the result.

        The accumulator is a tile, with a slot for each iteration of the kept loops inside the first reduced one.
        """
        if any(x.var in nest.element_vars for x in nest.reducing):
            raise ScheduleError(f"which element {nest.stage} accumulates changes as it reduces, because of a shift")
        loops = nest.loops[: len(nest.loops) - len(nest.stage.fragment())]
        depth = next((k for k, x in enumerate(loops) if x in nest.reducing), len(loops))
        outer, inner = nest.loops[:depth], [x for x in nest.loops[depth:] if x not in nest.reducing]
        state, declared = accumulator(op, "acc", inner)
        if nest.stage.instruction:
            (spare,), room = accumulator(op, "spare", inner)
            accumulate: Accumulate = multiply(nest, state[0], spare, self.places, self._read)
            if any(part.buffer is spare.buffer for part in read(accumulate)):
                declared += room
        else:
            values = tuple(self._element(nest).operand(x) for x in op.operands)
            accumulate = Accumulate(op.combiner, state, values, _of_terms(nest, inner), variables(nest.reducing))
            accumulate = self._sent_once(accumulate, nest)
        start = Item(outer, declared)
        update = Item(loops, (replace(accumulate, for_all=self._is_for_all(nest, accumulate)),), (*needs, start))

        unrolled = (FRAGMENT, VECTOR) if nest.stage.memory is Memory.REGISTER else (FRAGMENT,)
        own = [replace(x, parallel=UNROLL if x.parallel in unrolled else x.parallel) for x in inner]
        finish = Item((*outer, *own), tuple(map(Assign, targets, state)), (update, *declarations))
        return [start, update, finish]

    def _sent_once(self, update: Accumulate, nest: Nest) -> Accumulate:
        """Where all threads of a block repeat a reduction across the cluster, let only the first one contribute.

        The others then take part in an ordinary all-reduce, instead of each sending its own copy to every block.
        """
        thread = self.places[THREAD_X]
        if self.places[CLUSTER] not in update.over or not isinstance(thread, Var):
            return update
        if thread in update.over or thread in nest.element_vars:
            return update
        return replace(update, predicate=update.predicate & less(thread, 1), over=(*update.over, thread))

    def _scatter(self, nest: Nest, op: Write, element: Access) -> Assign | Atomic:
        offset = op.target.offset(op.index).substitute(binding(coordinates(op.domain), nest.position))
        target = replace(element, offset=offset, lookups=self._element(nest).lookups(op.lookups))
        value = self._element(nest).operand(op.value)
        return Atomic(op.combiner, target, value, variables(nest.loops)) if op.combiner else Assign(target, value)

    def _is_for_all(self, reduction: Nest, update: Accumulate) -> bool:
        """Return whether all the threads of a reduction need its result, because a later stage runs or
        asserts on them.
        """
        places = {var for var in self.places.values() if var in update.over}
        following = {reduction.stage}
        for stage, nest in self.nests.items():
            if not following.isdisjoint(self.model.state.producers(stage)):
                following.add(stage)
                asserts = isinstance(stage.op, Elementwise) and stage.op.function.asserts
                if asserts or not places.isdisjoint(x.var for x in nest.loops):
                    return True
        return False

    def _element(self, nest: Nest) -> Element:
        return Element(nest.position, nest.predicate, lambda t, at, predicate: self._read(t, at, nest, predicate))

    def _read(self, t: Tensor, at: Sequence[Expr], nest: Nest, predicate: Expr) -> Access:
        if t in self.parameters:
            return Access(self.parameters[t], t.offset(at), predicate)
        return self.storage[self.model.state[t]].read(t, at, nest, predicate)


def _of_terms(nest: Nest, inner: Sequence[Loop]) -> Expr:
    """Return a reduction's predicate without the conditions that only rule out slots of a thread's accumulator tile.

    Such a slot is never stored, so it may accumulate anything, and testing it would cost more than the update.
    """
    slots, terms = variables([x for x in inner if x.parallel not in CONCURRENT]), variables(nest.reducing)
    return product(c for c in conjuncts(nest.predicate) if c.vars.isdisjoint(slots) or not c.vars.isdisjoint(terms))
