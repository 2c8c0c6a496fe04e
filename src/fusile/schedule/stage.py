"""The state of a schedule: for each op, how it loops and where its results live."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusile.errors import ScheduleError
from fusile.ir.expr import ONE, Expr, expr
from fusile.ir.fusion import Fusion
from fusile.ir.mma import MMA, Instruction
from fusile.ir.ops import IndexMap, Op, Reduce, Scan, Sort, Tensor, Write, binding, coordinates, reshape_groups
from fusile.schedule.domain import (
    Flip,
    IterDomain,
    Merge,
    Pad,
    Shift,
    Split,
    Transform,
    TransformRule,
    history,
    refactored,
    transform,
)


class Parallel(enum.Enum):
    """What a loop can be bound to."""

    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    THREAD_Z = "threadIdx.z"
    BLOCK_X = "blockIdx.x"
    BLOCK_Y = "blockIdx.y"
    BLOCK_Z = "blockIdx.z"
    CLUSTER = "cluster.x"  # It runs over the blocks of one cluster. BLOCK_X then counts clusters.
    FRAGMENT = "fragment"  # All its iterations are one tensor core or dp4a instruction.
    TMA = "tma"  # The iterations of all such loops are the box of one TMA instruction.
    STREAM = "stream"
    MESH_Z = "mesh_z"
    MESH_Y = "mesh_y"
    MESH_X = "mesh_x"


SERIAL, UNROLL, VECTOR, THREAD_X, THREAD_Y, THREAD_Z, BLOCK_X, BLOCK_Y, BLOCK_Z, CLUSTER, *_OTHERS = Parallel
FRAGMENT, TMA, STREAM, *MESH = _OTHERS
THREADS = (THREAD_X, THREAD_Y, THREAD_Z)
GRID = (BLOCK_X, BLOCK_Y, BLOCK_Z)
BLOCKS = (*GRID, CLUSTER)
CONCURRENT = THREADS + BLOCKS
OUTSIDE_KERNELS = (*MESH, STREAM)  # They may cut one axis in this order.


class Memory(enum.Enum):
    REGISTER = "register"
    SHARED = "shared"
    GLOBAL = "global"


@dataclass(eq=False, repr=False)
class Stage:
    """The loops and the storage of one op. If the op has several outputs, they share these.

    A sum of [M, N] over N has the root domain (M, N) and the logical domain (M). After `split(N, 32)`, its loop domain
    is (M, ⌈N / 32⌉, 32).
    """

    op: Op
    root: tuple[IterDomain, ...]  # The op iterates over these axes, and its producers line up with them.
    logical: tuple[IterDomain, ...]  # Consumers see these axes.
    loop: tuple[IterDomain, ...]  # These are its loops, the outermost first.
    reduced: set[IterDomain]
    # It is stored along these axes. By default that is as it loops, or by its strides in global memory.
    allocation: tuple[IterDomain, ...] | None = None
    bindings: dict[IterDomain, Parallel] = field(default_factory=dict)
    memory: Memory = Memory.REGISTER
    position: int = 0  # This many outer loops are shared with the consumers.
    prefetch: bool = False  # The load is issued one iteration ahead, in the serial loop that it is inlined into.
    is_urgent: bool = False  # The load is issued as early as it can be, and not just before its first use.
    # This is set for a tensorized sum, whose operands are then those of the matmul.
    instruction: Instruction | None = None
    is_tma: bool = False  # The op is a copy between global and shared memory, which TMA does.
    # A TMA load may fill a circular buffer. These are its number of stages, and how many iterations it runs ahead.
    circular: tuple[int, int] | None = None
    # In shared memory, the index of each key is stored XORed with that of its value.
    swizzles: dict[IterDomain, IterDomain] = field(default_factory=dict)
    max_producer_position: int = 0  # This many outer loops are shared with some producer.
    # For a reshape, these are the operand's axes, from which the root is made.
    source: tuple[IterDomain, ...] | None = None
    start: tuple[IterDomain, ...] = ()  # Propagation resets the loops to these before it replays a reference.
    _made: dict[tuple[TransformRule | IterDomain | bool, ...], Transform] = field(default_factory=dict)

    @staticmethod
    def of(op: Op) -> Stage:
        """Return the stage of an op that is not yet scheduled: one serial loop for each axis."""

        def axes(shape: Sequence[Expr]) -> tuple[IterDomain, ...]:
            return tuple(IterDomain(f"i{k}", n, broadcast=n is ONE) for k, n in enumerate(shape))

        # A sort loops only over its results. It takes its keys all at once, from the loops that compute them.
        root, source = axes(op.out.shape if isinstance(op, Sort) else op.domain), None
        if isinstance(op, IndexMap) and op.reshapes:
            source, made = axes(op.source.shape), dict(enumerate(root))
            for old, new in reshape_groups(op.source.shape, op.domain):
                made.update(zip(new, refactored([source[k] for k in old], [op.domain[k] for k in new]), strict=True))
            root = tuple(made.values())
        reduced = {root[k] for k in op.axes} if isinstance(op, Reduce) else set()
        logical = tuple(axis for axis in root if axis not in reduced)
        stage = Stage(op, root, logical, root, reduced, source=source, start=root)
        for axis in (a for last in (*root, *(source or ())) for a in last.lineage):
            axis.owner = stage
        return stage

    def __repr__(self) -> str:
        return self.op.out.name

    def parallel(self, axis: IterDomain) -> Parallel:
        return self.bindings.get(axis, SERIAL)

    def scans(self, axis: IterDomain) -> bool:
        """Return whether the op is a scan along an axis that `axis` is made from."""
        return isinstance(self.op, Scan) and any(self.root[k] in axis.lineage for k in self.op.axes)

    def split(self, axis: IterDomain, factor: Expr | int, *, outer: bool = False) -> tuple[IterDomain, ...]:
        if expr(factor).lo < 1:
            raise ScheduleError(f"cannot split {axis} of {self} by {factor}: the factor must be positive")
        return self.apply(Split(expr(factor), outer), axis)

    def merge(self, *axes: IterDomain) -> IterDomain:
        """Merge `axes` into one, in which the last is the fastest."""
        merged = axes[0]
        for axis in axes[1:]:
            (merged,) = self.apply(Merge(), merged, axis)
        return merged

    def pad(self, axis: IterDomain, extent: int) -> IterDomain:
        """Give `axis` a constant extent. The runtime checks at each new size that the real extent is no larger."""
        return self.apply(Pad(expr(extent)), axis)[0]

    def flip(self, axis: IterDomain) -> IterDomain:
        return self.apply(Flip(), axis)[0]

    def shift(self, axis: IterDomain, offset: Expr) -> IterDomain:
        """Start `axis` early by `offset`, which is a small expression in the op's coordinates along its other axes."""
        roots = dict(zip(coordinates(self.op.domain), self.root, strict=True))
        variables = tuple(v for v in binding(list(roots), list(roots)) if v in offset.vars)
        if offset.lo < 0 or offset.hi > 2**20 or any(roots[v] in axis.lineage for v in variables):
            raise ScheduleError(f"cannot shift {axis} of {self} by {offset}: it must be small, and not depend on it")
        return self.apply(Shift(offset, variables, tuple(roots[v] for v in variables)), axis)[0]

    def swizzle(self, x: IterDomain, y: IterDomain) -> None:
        """Store the element (x, y) in the place of (x, x ^ y), which spreads a column over the banks.

        The loops stay as they are, since the order of their iterations does not matter.
        """
        size = x.extent.value
        if x is y or size is None or y.extent is not x.extent or size & (size - 1):
            raise ScheduleError(f"cannot swizzle {x} and {y} of {self}: it takes two axes of one constant power of two")
        if not {x, y}.isdisjoint([*self.swizzles, *self.swizzles.values(), *self.reduced]):
            raise ScheduleError(f"cannot swizzle {x} and {y} of {self}: one is reduced, or is swizzled already")
        self.swizzles[y] = x

    def apply(self, rule: TransformRule, *axes: IterDomain, reshaped: Sequence[Expr] = ()) -> tuple[IterDomain, ...]:
        """Transform loops, and put the results in the place of the first. The same call again gives the same axes."""
        for axis in axes:
            if axis not in self.loop[self.fixed :] or axis in self.bindings or axes.count(axis) > 1:
                raise ScheduleError(f"{axis} is not a loop of {self}, is given twice, or is bound or inlined already")
        if len({axis in self.reduced for axis in axes}) > 1:
            raise ScheduleError(f"cannot merge {axes} of {self}: only one of them is reduced")
        key = (rule, *axes, bool(reshaped))
        outputs = self._made.setdefault(key, transform(rule, *axes, reshaped=reshaped)).outputs
        if axes[0] in self.reduced:
            self.reduced.update(outputs)
        loop: list[IterDomain] = []
        for axis in self.loop:
            if axis is axes[0]:
                loop += outputs
            elif axis not in axes:
                loop.append(axis)
        self.loop = tuple(loop)
        return outputs

    def reorder(self, *axes: IterDomain) -> None:
        """Make `axes` the outermost loops. The others follow in the order that they had."""
        loop = (*axes, *(axis for axis in self.loop if axis not in axes))
        if len(loop) != len(self.loop) or loop[: self.fixed] != self.loop[: self.fixed]:
            raise ScheduleError(f"{axes} are not distinct loops of {self}, or would move an inlined loop")
        self.loop = loop

    def bind(self, bindings: Mapping[IterDomain, Parallel]) -> None:
        """Bind loops to threads, blocks, unrolling and so on. Binding a loop to SERIAL unbinds it."""
        merged = {axis: how for axis, how in (self.bindings | dict(bindings)).items() if how is not SERIAL}
        for axis, how in merged.items():
            if axis not in self.loop:
                raise ScheduleError(f"cannot bind {axis}: it is not a loop of {self}")
            rivals = [other for other in merged if merged[other] is how and other is not axis]
            if how in MESH:  # One axis of a mesh may shard both a sum's terms and its result, as in a reduce-scatter.
                rivals = [other for other in rivals if (other in self.reduced) == (axis in self.reduced)]
            if how not in (UNROLL, FRAGMENT, TMA) and rivals:
                raise ScheduleError(f"two axes of {self} would be bound to {how.value}")
        self.bindings = merged

    def fragment(self) -> tuple[IterDomain, ...]:
        """Return the loops that the stage's instruction stands for, and check that they have its shape.

        An mma with only one column needs no loop for the columns.
        """
        axes = tuple(axis for axis in self.loop if self.parallel(axis) is FRAGMENT)
        if self.instruction is None:
            return axes
        terms = f"reduce {self.instruction.terms(self.op.inputs[0].dtype)}"
        forms = [[terms]]
        if self.instruction is MMA:
            forms = [["2", *columns, f"reduce {MMA.lanes}", terms] for columns in (["2"], ["1"], [])]
        found = [f"reduce {axis.extent}" if axis in self.reduced else str(axis.extent) for axis in axes]
        if found not in forms or axes != self.loop[-len(axes) :]:
            raise ScheduleError(
                f"for {self.instruction}, the last loops of {self} must have the extents [{', '.join(forms[0])}], "
                f"but its loops are {self.describe_loops()}"
            )
        return axes

    @property
    def fixed(self) -> int:
        """Return how many outer loops are shared with other stages, and so can no longer change."""
        return max(self.position, self.max_producer_position)

    def transforms(self) -> list[Transform]:
        """Return the transforms that lead from the root to the loops."""
        earlier = history(self.root) if self.source else ()
        return [t for t in history(self.loop) if t not in earlier]

    def axes(self) -> list[IterDomain]:
        """Return every axis on the way from the root to the loops. Axes that only shape storage are left out."""
        made = [axis for t in self.transforms() for axis in (*t.inputs, *t.outputs)]
        return list(dict.fromkeys([*self.root, *made, *self.loop]))

    def describe(self) -> str:
        return f"{self} = {self.op}\n    {self.describe_loops()}"

    def describe_loops(self) -> str:
        def show(axis: IterDomain) -> str:
            how = "" if self.parallel(axis) is SERIAL else f":{self.parallel(axis).value}"
            role = "reduce " if axis in self.reduced else ""
            return f"{role}{axis}{how}"

        loops = list(map(show, self.loop))
        loops.insert(self.position, "|")
        stored = f" stored as {list(self.allocation)}" if self.allocation else ""
        return f"{self.memory.value} [{' '.join(loops)}]{stored}"


@dataclass(eq=False)
class ScheduleState:
    """The stages of a kernel. Its inputs are only read and its outputs only written, and all else lives on the chip."""

    fusion: Fusion
    stages: dict[Tensor, Stage]
    registered: list[tuple[IterDomain, IterDomain]]  # These axes are declared to be exactly the same.

    def __iter__(self) -> Iterator[Stage]:
        """Iterate over the stages, producers first."""
        return (self.stages[op.out] for op in self.fusion.ops)

    def __getitem__(self, t: Tensor) -> Stage:
        return self.stages[t]

    def __str__(self) -> str:
        return "\n".join(stage.describe() for stage in self)

    def producers(self, stage: Stage) -> list[Stage]:
        return list(dict.fromkeys(self.stages[t] for t in stage.op.inputs if t in self.stages))

    def consumers(self, stage: Stage) -> list[Stage]:
        uses = self.fusion.consumers
        return list(dict.fromkeys(self.stages[op.out] for t in stage.op.outputs for op in uses[t]))


def axis_pairs(producer: Stage, consumer: Stage) -> Sequence[tuple[IterDomain, IterDomain]]:
    """Pair each logical axis of the producer with the consumer's root axis that reads it one to one, or broadcasts it.

    An axis that is sliced, padded or gathered has no pair.
    """
    op = consumer.op
    if isinstance(op, Write) and op.target in producer.op.outputs:
        return []
    if isinstance(op, Sort):
        pairs = list(zip(producer.logical, consumer.root, strict=True))
        return [pair for k, pair in enumerate(pairs) if k not in (*op.axes, op.result_axis)]
    if consumer.source is not None:
        return list(zip(producer.logical, consumer.source, strict=True))
    if not (isinstance(op, IndexMap) and op.source in producer.op.outputs):
        return list(zip(producer.logical, consumer.root, strict=True))
    at = coordinates(op.domain)
    used = {v for i in op.index for v in i.vars}
    pairs = []
    for k, (axis, i) in enumerate(zip(producer.logical, op.index, strict=True)):
        if axis.broadcast:
            if len(at) == len(op.index) and at[k] not in used:
                pairs.append((axis, consumer.root[k]))
        elif i in at and op.domain[at.index(i)] is axis.extent and not consumer.root[at.index(i)].broadcast:
            pairs.append((axis, consumer.root[at.index(i)]))
    # An axis of one element leaves no trace in the index, so those that are left pair up in order.
    if len(at) == len(op.index):
        paired = {axis for pair in pairs for axis in pair}
        left = ([a for a in axes if a.broadcast and a not in paired] for axes in (producer.logical, consumer.root))
        pairs += zip(*left, strict=False)
    return pairs
