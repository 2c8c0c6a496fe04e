"""Where each tensor lives, and which place holds a given element."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, index, less, product, within
from fusile.ir.ops import Reduce, Scan, Tensor, binding, flat
from fusile.kernel_ir.nodes import Access, Assign, Block, Buffer, Declare
from fusile.kernel_ir.nodes import loop as repeat
from fusile.lower.indexer import Indexer
from fusile.lower.loops import Loop, Nest
from fusile.schedule.domain import IterDomain, history
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import BLOCKS, CONCURRENT, THREADS, UNROLL, Memory, Parallel


def dense_offset(axes: Sequence[IterDomain], at: Sequence[Expr]) -> Expr:
    return flat(at, [axis.extent for axis in axes])


def chip_buffer(t: Tensor, name: str, memory: Memory, axes: Sequence[IterDomain]) -> Buffer:
    if (size := product(axis.extent for axis in axes).value) is None:
        raise ScheduleError(f"{t} would keep {list(axes)} in {memory.value} memory, but that size is not constant")
    return Buffer(name, t.dtype, memory, size)


def accumulator(op: Reduce | Scan, name: str, inner: Sequence[Loop]) -> tuple[tuple[Access, ...], Block]:
    """A state for each turn of the `inner` loops of a thread, and the statements that set them to the identity."""
    tile = [x for x in inner if x.parallel not in CONCURRENT]
    axes = [x.axis for x in tile]
    buffers = [chip_buffer(t, f"{t.name}_{name}", Memory.REGISTER, axes) for t in op.outputs]
    state = tuple(Access(buffer, dense_offset(axes, [x.var for x in tile])) for buffer in buffers)
    slot = index("k", buffers[0].size)
    identity = zip(buffers, op.combiner.identity(op.out.dtype), strict=True)
    fill = repeat(slot, (Assign(Access(b, slot), constant(value, b.dtype)) for b, value in identity), UNROLL)
    return state, (*map(Declare, buffers), *fill)


def _first(places: Sequence[Expr], unless: frozenset[Var]) -> Expr:
    """Picks one of the threads or iterations that would write the same element."""
    return product(less(var, 1) for var in places if var not in unless)


def layout_offset(allocation: Sequence[IterDomain], given: Sequence[tuple[IterDomain, Expr]]) -> Expr:
    """The offset in an allocation domain. An axis that nothing leads to only adds room."""
    indexer = Indexer(given, lambda axis: axis, [t for t in history(axis for axis, _ in given) if t.reshapes])
    return dense_offset(allocation, [ZERO if (i := indexer.get(axis)) is None else i for axis in allocation])


def write_global(nest: Nest, buffer: Buffer, places: dict[Parallel, Expr]) -> Access:
    stage = nest.stage
    if stage.allocation is None:
        offset = stage.op.out.offset(nest.element)
    else:
        offset = layout_offset(stage.allocation, list(zip(stage.logical, nest.element, strict=True)))
    repeats = [*places.values(), *(loop.var for loop in nest.loops if loop not in nest.reducing)]
    return Access(buffer, offset, nest.element_predicate & _first(repeats, nest.element_vars))


class ChipStorage:
    """The registers or shared memory of one stage: a slot for each turn of the loops that consumers do not share."""

    def __init__(self, nest: Nest, model: IdModel, places: dict[Parallel, Expr]) -> None:
        self.nest, self.stage, self.model, self.places = nest, nest.stage, model, places
        self.shared = self.stage.memory is Memory.SHARED
        self.slots = [loop for depth, loop in enumerate(nest.loops) if self._is_stored(depth, loop)]
        axes = self._allocation or [loop.axis for loop in self.slots]
        self.buffers = {t: chip_buffer(t, t.name, self.stage.memory, axes) for t in self.stage.op.outputs}

    def _is_stored(self, depth: int, loop: Loop) -> bool:
        if loop.var not in self.nest.element_vars or loop.parallel in BLOCKS:
            return False
        return self.shared if loop.parallel in THREADS else depth >= self.stage.position

    @cached_property
    def _allocation(self) -> list[IterDomain] | None:
        if self.stage.allocation is None:
            return None
        loops = dict(zip(self.stage.loop, self.nest.loops, strict=True))
        if not all(self.model.almost_exact.same(axis, loop.axis) for axis, loop in loops.items()):
            raise ScheduleError(f"{self.stage} has an allocation domain, and is inlined into a larger loop")
        return [axis for axis in self.stage.allocation if axis not in loops or loops[axis] in self.slots]

    def _access(self, t: Tensor, at: Sequence[Expr], predicate: Expr) -> Access:
        if self._allocation is None:
            offset = dense_offset([loop.axis for loop in self.slots], at)
        else:
            moved = dict(zip(self.slots, at, strict=True))
            loops = zip(self.stage.loop, self.nest.loops, strict=True)
            offset = layout_offset(self._allocation, [(axis, moved.get(x, x.var)) for axis, x in loops])
        buffer = self.buffers[t]
        inside = within(offset, ONE * buffer.size) is TRUE
        return Access(buffer, offset, TRUE if inside and not self.shared else predicate)

    def write(self, t: Tensor) -> Access:
        first = _first([self.places[p] for p in THREADS] if self.shared else [], self.nest.element_vars)
        return self._access(t, [loop.var for loop in self.slots], self.nest.element_predicate & first)

    def read(self, t: Tensor, element: Sequence[Expr], reader: Nest, predicate: Expr) -> Access:
        """The place that holds `element` when `reader` runs.

        The graphs suggest a slot, and the expressions must then prove that this very element was written to
        it, by this thread or this block. So no mistake in a schedule, or in inlining, reads a wrong value.
        """
        for indexer in (reader.indexer, None):
            indexer = indexer or Indexer(zip(self.stage.logical, element, strict=True), self.model.almost_exact.find)
            at = [i for loop in self.slots if (i := indexer.get(loop.axis)) is not None]
            if len(at) == len(self.slots) and self._holds(at, element, reader):
                return self._access(t, at, predicate)
        raise ScheduleError(
            f"{reader.stage} reads {t}{list(element)}, but its thread or block has only {t}{list(self.nest.element)}. "
            f"Bind the axes of both alike, inline {t} less deeply, or keep it in shared memory."
        )

    def _holds(self, at: Sequence[Expr], element: Sequence[Expr], reader: Nest) -> bool:
        for loop, i in zip(self.slots, at, strict=True):
            if loop in reader.loops and loop.parallel not in CONCURRENT and i is not loop.var:
                return False  # another turn of a loop that is still running
        if any(loop in reader.loops for loop in self.nest.reducing):
            return False
        written: Sequence[Expr | None] = self.nest.element
        if any(i is not loop.var for loop, i in zip(self.slots, at, strict=True)):
            moved, ours = dict(zip(self.slots, at, strict=True)), self.nest.indexer
            writer = Indexer([(x.axis, moved.get(x, x.var)) for x in self.nest.loops], ours.find, ours.own)
            written = [writer.get(axis) for axis in self.stage.logical]
        return list(written) == list(element) or (reader.stage.source is not None and self._is_reshaped(at, reader))

    def _is_reshaped(self, at: Sequence[Expr], reader: Nest) -> bool:
        """A reshape's indices wrap past the end of a split. Elements that exist are the same if their numbers are."""
        moved = binding([loop.var for loop in self.slots], at)
        number = dense_offset(self.stage.logical, self.nest.element).substitute(moved)
        exists = self.nest.element_predicate.substitute(moved)
        return number is flat(reader.position, reader.stage.op.domain) and reader.predicate & exists is reader.predicate
