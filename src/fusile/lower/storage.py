"""Allocates each tensor's registers or shared memory, and finds the slot that holds a given element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, const, index, less, product, total, within
from fusile.ir.ops import Reduce, Scan, Tensor, binding, flat
from fusile.kernel_ir.nodes import Access, Assign, Block, Buffer, Declare
from fusile.kernel_ir.nodes import loop as repeat
from fusile.lower.indexer import Indexer
from fusile.lower.loops import Loop, Nest
from fusile.lower.tma.boxes import BOX_ALIGNMENT, SWIZZLE_ALIGNMENT
from fusile.schedule.domain import IterDomain, Pad, history
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import BLOCKS, CONCURRENT, THREADS, UNROLL, Memory, Parallel


def dense_offset(axes: Sequence[IterDomain], at: Sequence[Expr]) -> Expr:
    return flat(at, [axis.extent for axis in axes])


def chip_buffer(t: Tensor, name: str, memory: Memory, axes: Sequence[IterDomain]) -> Buffer:
    size = product(axis.extent for axis in axes).value
    if size is None:
        raise ScheduleError(f"{t} would keep {list(axes)} in {memory.value} memory, but that size is not constant")
    return Buffer(name, t.dtype, memory, size)


def accumulator(op: Reduce | Scan, name: str, inner: Sequence[Loop]) -> tuple[tuple[Access, ...], Block]:
    """Return an accumulator with a state for each iteration of a thread's `inner` loops, and its initialization."""
    tile = [x for x in inner if x.parallel not in CONCURRENT]
    axes = [x.axis for x in tile]
    buffers = [chip_buffer(t, f"{t.name}_{name}", Memory.REGISTER, axes) for t in op.outputs]
    state = tuple(Access(buffer, dense_offset(axes, [x.var for x in tile])) for buffer in buffers)
    slot = index("k", buffers[0].size)
    identity = zip(buffers, op.combiner.identity(op.out.dtype), strict=True)
    fill = repeat(slot, (Assign(Access(b, slot), constant(value, b.dtype)) for b, value in identity), UNROLL)
    return state, (*map(Declare, buffers), *fill)


def first_of(places: Sequence[Expr], unless: frozenset[Var]) -> Expr:
    """Return the condition that picks the first of the threads or iterations that would all write the same element."""
    return product(less(var, 1) for var in places if var not in unless)


def layout_offset(
    allocation: Sequence[IterDomain],
    given: Sequence[tuple[IterDomain, Expr]],
    swizzles: Mapping[IterDomain, IterDomain] | None = None,
) -> Expr:
    """Return the offset in an allocation domain. An axis whose index `given` does not determine only adds padding."""
    indexer = Indexer(given, lambda axis: axis, [t for t in history(axis for axis, _ in given) if t.reshapes])
    at = {axis: ZERO if (i := indexer.get(axis)) is None else i for axis in allocation}
    for y, x in (swizzles or {}).items():
        at[y] = _xor(at[x], at[y], y.extent.hi)
    return dense_offset(allocation, [at[axis] for axis in allocation])


def _xor(a: Expr, b: Expr, extent: int) -> Expr:
    """Return the XOR of two indices below a power of two. Each of its bits is the sum of theirs, modulo two."""
    return total((a // 2**bit + b // 2**bit) % 2 * 2**bit for bit in range(extent.bit_length() - 1))


def _ancestors(axes: Sequence[IterDomain]) -> set[IterDomain]:
    """Return the axes, and all those that they were made from."""
    return {ancestor for axis in axes for ancestor in axis.lineage}


def _unpadded(axis: IterDomain) -> IterDomain:
    return axis.definition.inputs[0] if axis.definition and isinstance(axis.definition.rule, Pad) else axis


def write_global(nest: Nest, buffer: Buffer, places: dict[Parallel, Expr]) -> Access:
    """Return the guarded access by which a stage stores its element, so that exactly one thread writes it."""
    stage = nest.stage
    if stage.allocation is None:
        offset = stage.op.out.offset(nest.element)
    else:
        offset = layout_offset(stage.allocation, list(zip(stage.logical, nest.element, strict=True)))
    repeats = [*places.values(), *(loop.var for loop in nest.loops if loop not in nest.reducing)]
    return Access(buffer, offset, nest.element_predicate & first_of(repeats, nest.element_vars))


class ChipStorage:
    """The registers or shared memory of one stage, with a slot for each iteration of the loops that it does not share.

    Take the loops [blockIdx.x, threadIdx.x{128} | i{4}], inlined at the bar. In registers, each thread has 4 slots. In
    shared memory, the block has 128 * 4.
    """

    def __init__(self, nest: Nest, model: IdModel, places: dict[Parallel, Expr]) -> None:
        self.nest, self.stage, self.model, self.places = nest, nest.stage, model, places
        self.shared = self.stage.memory is Memory.SHARED
        self._swizzles = self.stage.swizzles if self.shared else {}
        self.slots = [loop for depth, loop in enumerate(nest.loops) if self._is_stored(depth, loop)]
        axes = self._allocation or [loop.axis for loop in self.slots]
        self.buffers = {t: chip_buffer(t, t.name, self.stage.memory, axes) for t in self.stage.op.outputs}
        if self.shared and any(stage.is_tma for stage in (self.stage, *model.state.consumers(self.stage))):
            alignment = SWIZZLE_ALIGNMENT if self._swizzles else BOX_ALIGNMENT
            self.buffers = {
                t: replace(b, size=b.size * self._stages, alignment=alignment) for t, b in self.buffers.items()
            }

    @property
    def _stages(self) -> int:
        return self.stage.circular[0] if self.stage.circular else 1

    @cached_property
    def iteration(self) -> Expr:
        """Return how often the stage has run before in this block. It selects the stage of a circular buffer."""
        serial = [x.var for x in self.nest.loops[: self.stage.position] if x.parallel not in CONCURRENT]
        return flat(serial, [const(var.hi + 1) for var in serial])

    def _is_stored(self, depth: int, loop: Loop) -> bool:
        """Return whether the loop's iterations need slots of their own."""
        if loop.var not in self.nest.element_vars or loop.parallel in BLOCKS:
            return False
        return self.shared if loop.parallel in THREADS else depth >= self.stage.position

    @cached_property
    def _allocation(self) -> list[IterDomain] | None:
        if self.stage.allocation is None and not self._swizzles:
            return None
        loops = dict(zip(self.stage.loop, self.nest.loops, strict=True))
        allocation = self.stage.loop if self.stage.allocation is None else self.stage.allocation
        # The index of a promoted loop is not the stage's own, so the layout must follow from the other loops alone.
        promoted = [axis for axis, loop in loops.items() if not self.model.almost_exact.same(axis, loop.axis)]
        inner = _ancestors(self.stage.loop[self.stage.position :]) - _ancestors(promoted)
        if promoted and not inner.issuperset(map(_unpadded, allocation)):
            raise ScheduleError(f"{self.stage} has an allocation domain, and is inlined into a larger loop")
        stored = [axis for axis in allocation if axis not in loops or loops[axis] in self.slots]
        if missing := [axis for pair in self._swizzles.items() for axis in pair if axis not in stored]:
            raise ScheduleError(
                f"{missing[0]} of {self.stage} is swizzled, so it must be in the allocation domain, "
                "and be neither inlined nor bound to blocks"
            )
        return stored

    def _access(self, t: Tensor, at: Sequence[Expr], predicate: Expr) -> Access:
        """Return the access to the slot that is written when the loops in `slots` have the indices `at`."""
        if self._allocation is None:
            offset = dense_offset([loop.axis for loop in self.slots], at)
        else:
            moved = dict(zip(self.slots, at, strict=True))
            loops = zip(self.stage.loop, self.nest.loops, strict=True)
            offset = layout_offset(self._allocation, [(axis, moved.get(x, x.var)) for axis, x in loops], self._swizzles)
        buffer = self.buffers[t]
        if self.stage.circular:
            offset += self.iteration % self._stages * (buffer.size // self._stages)
        inside = within(offset, ONE * buffer.size) is TRUE
        return Access(buffer, offset, TRUE if inside and not self.shared else predicate)

    def write(self, t: Tensor) -> Access:
        first = first_of([self.places[p] for p in THREADS] if self.shared else [], self.nest.element_vars)
        return self._access(t, [loop.var for loop in self.slots], self.nest.element_predicate & first)

    def read(self, t: Tensor, element: Sequence[Expr], reader: Nest, predicate: Expr) -> Access:
        """Return the slot that holds `element` when `reader` runs.

        The IdModel only suggests a slot. The index expressions must then prove that this very element was written to
        it, by this thread or this block. So no mistake in a schedule, or in inlining, can read a wrong value.
        """

        def suggestions() -> Iterator[Indexer]:
            yield reader.indexer
            yield Indexer(zip(self.stage.logical, element, strict=True), self.model.almost_exact.find)

        for indexer in suggestions():
            at = [i for i in (indexer.get(loop.axis) for loop in self.slots) if i is not None]
            if len(at) == len(self.slots) and self._holds(at, element, reader):
                return self._access(t, at, predicate)
        raise ScheduleError(
            f"{reader.stage} reads {t}{list(element)}, but its thread or block has only {t}{list(self.nest.element)}. "
            f"Bind the axes of both alike, inline {t} less deeply, or keep it in shared memory."
        )

    def _holds(self, at: Sequence[Expr], element: Sequence[Expr], reader: Nest) -> bool:
        """Prove that the slot `at` holds `element` at the time when `reader` reads it.

        Say that thread tx wrote the element `tx * 4 + i` to its slot i. A reader that wants `tx * 4 + j` suggests the
        slot j. Putting j in place of i gives the wanted expression, so the proof succeeds. A reader that splits the
        axis the other way wants `j * 128 + tx`. Whichever slot it suggests, the writer's element there is `tx * 4 +
        slot`, which is a different expression, so the proof fails: another thread has that element.
        """
        for loop, i in zip(self.slots, at, strict=True):
            if loop in reader.loops and loop.parallel not in CONCURRENT and i is not loop.var:
                return False  # That is another iteration of a loop that is still running.
        if any(loop in reader.loops for loop in self.nest.reducing):
            return False  # The reduction has not ended yet.
        written: Sequence[Expr | None] = self.nest.element
        if any(i is not loop.var for loop, i in zip(self.slots, at, strict=True)):
            moved, ours = dict(zip(self.slots, at, strict=True)), self.nest.indexer
            writer = Indexer([(x.axis, moved.get(x, x.var)) for x in self.nest.loops], ours.find, ours.own)
            written = [writer.get(axis) for axis in self.stage.logical]
        return list(written) == list(element) or (reader.stage.source is not None and self._is_reshaped(at, reader))

    def _is_reshaped(self, at: Sequence[Expr], reader: Nest) -> bool:
        """Prove the same for a reader that is a reshape, by comparing row-major numbers instead of indices.

        A reshape's indices wrap around past the end of a split, so they may differ as expressions even though they
        agree on every element that exists.
        """
        moved = binding([loop.var for loop in self.slots], at)
        number = dense_offset(self.stage.logical, self.nest.element).substitute(moved)
        exists = self.nest.element_predicate.substitute(moved)
        return number is flat(reader.position, reader.stage.op.domain) and reader.predicate & exists is reader.predicate
