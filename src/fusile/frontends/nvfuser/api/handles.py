"""Defines the handles that a user holds while defining and scheduling: scalars, tensors and axes.

A handle is only a name. Its methods record steps, and each translation of the definition gives it a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusile.distributed.mesh import DeviceMesh
from fusile.frontends.nvfuser.enums import DATA_TYPES, CacheOp, DataType, LoadStoreOpType, MemoryType, ParallelType
from fusile.frontends.nvfuser.record.declared import DeclaredTensor
from fusile.frontends.nvfuser.record.graph import Edge, Graph
from fusile.frontends.nvfuser.record.recorder import Recorder
from fusile.frontends.nvfuser.record.steps import DefinitionStep, Kind, Name
from fusile.frontends.nvfuser.schedule import steps
from fusile.frontends.nvfuser.translate.context import OPS, Scalar, Value
from fusile.schedule import domain
from fusile.schedule.stage import Stage


class Statement:
    """A `Statement` is a node of the graph: a value, or an `Expr` that computes values from others."""


class Val(Name, Statement):
    """A `Val` is a scalar. It is also the base class of tensors and axes."""

    def __init__(self, record: Recorder, name: str, value: Any) -> None:
        self._record, self._name, self._first = record, name, value

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_symbolic(self) -> bool:
        return not isinstance(self._first, Scalar) or self._first.value is None

    def definition(self) -> Expr | None:
        """Return the op that computes this value. An input, a constant and a size have none."""
        edge = _graph(self._record).definitions.get(self)
        return _expr(edge) if edge else None

    def uses(self) -> list[Expr]:
        """Return the ops that read this value, and that an output depends on."""
        return list(map(_expr, _graph(self._record).uses(self)))

    def _query(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._record.take(Kind.QUERY, "{}." + function.__name__, function, self, *args)

    def _schedule(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._record.take(Kind.SCHEDULE, "{}." + function.__name__, function, self, *args)


def wrap(record: Recorder, name: str, value: Any) -> Val:
    """Return the right kind of handle for a value."""
    if isinstance(value, Value):
        return TensorView(record, name, value)
    if isinstance(value, domain.IterDomain):
        return IterDomain(record, name, value)
    return Val(record, name, value)


@dataclass(frozen=True)
class Expr(Statement):
    """An `Expr` is an op, or a transform of axes. Its inputs are the handles among its arguments, in their order."""

    op: str
    inputs: tuple[Val, ...]
    outputs: tuple[Val, ...]

    def __str__(self) -> str:
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({', '.join(map(repr, self.inputs))})"

    def input(self, index: int) -> Any:
        return self.inputs[index]

    def output(self, index: int) -> Any:
        return self.outputs[index]


class Split(Expr):
    def outer(self) -> Any:
        return self.outputs[0]

    def inner(self) -> Any:
        return self.outputs[1]


class Merge(Expr):
    def outer(self) -> Any:
        return self.inputs[0]

    def inner(self) -> Any:
        return self.inputs[1]


class BroadcastOp(Expr):
    pass


class SqueezeOp(Expr):
    pass


class ReshapeOp(Expr):
    pass


_CLASSES = {"broadcast": BroadcastOp, "squeeze": SqueezeOp, "reshape": ReshapeOp}


def _expr(edge: Edge) -> Expr:
    inputs, outputs = (tuple(x for x in names if isinstance(x, Val)) for names in (edge.inputs, edge.outputs))
    return _CLASSES.get(edge.op, Expr)(edge.op, inputs, outputs)


def _graph(record: Recorder) -> Graph:
    def pieces(step: DefinitionStep) -> list[tuple[str, Name]]:
        if step.origin.op != "reshape" or not (ops := [op for op, _ in step.results._first.pieces]):
            return []
        return list(zip(ops, [*step.results._pieces(), step.results], strict=True))

    record.graph = record.graph or Graph(list(record.steps), pieces)
    return record.graph


@dataclass(frozen=True)
class TensorDomain(Statement):
    """The axes of a tensor, which print as its loops."""

    _of: TensorView

    def __str__(self) -> str:
        return self._of._stage.describe_loops().partition(" ")[2]


class IterDomain(Val):
    @property
    def _axis(self) -> domain.IterDomain:
        axis: domain.IterDomain = self._record.session.values[self]
        return axis

    def __str__(self) -> str:
        return str(self._axis)

    def extent(self) -> int | str:
        """Return the extent as a number, or as the text of a formula in the inputs' sizes."""
        extent = self._axis.extent
        return str(extent) if extent.value is None else extent.value

    def is_reduction(self) -> bool:
        return self._axis in steps.owner_of(self._axis).reduced

    def is_broadcast(self) -> bool:
        return self._axis.broadcast

    def parallelize(self, parallel_type: ParallelType) -> None:
        self._schedule(steps.parallelize, parallel_type)

    def definition(self) -> Expr | None:
        return next(iter(self._transforms(made_it=True)), None)

    def uses(self) -> list[Expr]:
        return self._transforms(made_it=False)

    def _transforms(self, made_it: bool) -> list[Expr]:
        found = self._query(steps._relatives, made_it)
        return [
            Split("split", (*inputs,), (*outputs,)) if len(inputs) == 1 else Merge("merge", (*inputs,), (*outputs,))
            for inputs, outputs in found
        ]

    def _relatives(self, made_it: bool) -> list[list[Sequence[Val]]]:
        """Return the transforms as plain lists. A reproducer script calls this, so that it can unpack their axes."""
        return [[t.inputs, t.outputs] for t in self._transforms(made_it)]


class TensorView(Val):
    _inside: Sequence[TensorView] | None = None

    @property
    def _stage(self) -> Stage:
        session = self._record.session
        return steps.stage_of(session.schedule, session.values[self])

    def __str__(self) -> str:
        return f"{self._name}: {self._stage.describe_loops()}"

    # The tensor

    @property
    def ndim(self) -> int:
        return len(self._first.shape)

    def dtype(self) -> DataType:
        return DATA_TYPES[self._first.dtype]

    def size(self, dim: int) -> Val:
        size: Val = self._record.take(Kind.MATH, "fd.ops.size", OPS["size"], self, dim)
        return size

    def shape(self) -> list[Val]:
        return [self.size(dim) for dim in range(self.ndim)]

    def _pieces(self) -> list[TensorView]:
        """Return the tensors inside the reshape that makes this one. A reproducer script calls this too."""
        if self._inside is None:
            self._inside = self._query(steps._pieces)
        return list(self._inside)

    # Its domains

    def domain(self) -> TensorDomain:
        return TensorDomain(self)

    def axis(self, index: int) -> IterDomain:
        axis: IterDomain = self._query(steps.axis, index)
        return axis

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self._query(steps.get_loop_domain))

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._query(steps.get_logical_domain))

    def get_root_domain(self) -> list[IterDomain]:
        return list(self._query(steps.get_root_domain))

    def has_root(self) -> bool:
        return self.get_root_domain() != self.get_logical_domain()

    def get_compute_at_position(self) -> int:
        return self._stage.position

    def get_max_producer_position(self) -> int:
        return self._stage.max_producer_position

    # Scheduling

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        self._schedule(steps.split, axis, factor, inner_split)
        return self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> TensorView:
        self._schedule(steps.merge, axis_o, axis_o + 1 if axis_i is None else axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int] | Sequence[int] = ()) -> TensorView:
        self._schedule(steps.reorder, dict(old2new if isinstance(old2new, Mapping) else enumerate(old2new)))
        return self

    def swizzle(self, x: int, y: int) -> TensorView:
        """In shared memory, store the index of axis `y` XORed with that of axis `x`."""
        self._schedule(steps.swizzle, x, y)
        return self

    def circular_buffer(self, number_of_stages: int, prefetch_distance: int = -1) -> TensorView:
        """Give a TMA load several buffers, and start it this many iterations ahead of its consumers."""
        self._schedule(steps.circular_buffer, number_of_stages, prefetch_distance)
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        partial: TensorView = self._schedule(steps.rfactor, axes)
        return partial

    def tensorize(self, axis: int) -> TensorView:
        """Compute the loops from `axis` on with one matrix instruction: dp4a for a single loop, and mma otherwise."""
        self._schedule(steps.tensorize, axis)
        return self

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
    ) -> TensorView:
        cache: TensorView = self._schedule(steps.cache_after, op_type)
        return cache

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        cache: TensorView = self._schedule(steps.cache_before, op_type)
        return cache

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self._schedule(steps.set_memory_type, memory_type)

    def set_allocation_domain(self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool) -> None:
        """Set the order of the tensor's axes in memory.

        For an input or an output, strides must be able to express it.
        """
        self._schedule(steps.set_allocation_domain, new_allocation_domain, new_contiguity)
        record, order = self._record, steps.strided_order(self._stage)
        record.orders[self] = order
        for number, (name, declared) in enumerate(record.inputs):
            if name is self and isinstance(declared, DeclaredTensor) and order is not None:
                flags = tuple(None if declared.is_broadcast(k) else new_contiguity for k in order)
                record.inputs[number] = name, replace(declared, order=order, contiguity=flags)

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        """Place the tensor on a mesh. It is replicated, except along the axes that are bound to the mesh's axes."""
        self._schedule(steps.set_device_mesh, mesh)
        self._record.meshes[self] = mesh
