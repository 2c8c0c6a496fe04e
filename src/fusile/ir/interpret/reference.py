"""The reference interpreter, which defines the meaning of every op in PyTorch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fusile.ir.attention import BatchSum, ByTile, Mix, Softmax
from fusile.ir.combiners import Combiner
from fusile.ir.concurrent import Chunk, Collective
from fusile.ir.expr import ZERO, Expr, Var, coefficient
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.attention import mix, softmax, values_of
from fusile.ir.interpret.dots import dot
from fusile.ir.matmul import Dot
from fusile.ir.ops import (
    Call,
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    Measure,
    Op,
    Opaque,
    Operand,
    Reduce,
    Scan,
    Sort,
    Tensor,
    Write,
    at_origin,
    coordinates,
    has_strides,
    map_leaves,
    replaced,
    span,
)

_SCATTERED = {"max": "amax", "min": "amin"}  # `scatter_reduce` has other names for these combiners.


class Environment(dict[Any, Any]):
    """Maps the IR's values to the tensors, numbers and objects that they stand for while a program runs."""

    def read(self, tree: Any) -> Any:
        """Replace each IR value and size in a nested structure by what it stands for."""

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Expr):
                return int(leaf.evaluate(self))
            return self[leaf] if isinstance(leaf, Tensor | Opaque) else leaf

        return map_leaves(value, tree)

    def bind(self, pattern: Any, result: Any, measures: Iterable[Measure] = ()) -> None:
        """Bind the values of `pattern` to the matching parts of `result`, as `Call.result` describes."""
        if isinstance(pattern, tuple):
            for part, item in zip(pattern, result, strict=True):
                self.bind(part, item)
        elif pattern is not None:
            self[pattern] = result
        for m in measures:
            self[m.symbol] = self[m.tensor].stride(m.axis) if m.stride else self[m.tensor].size(m.axis)

    def call(self, op: Call) -> None:
        self.bind(op.result, op.target(*self.read(op.args), **self.read(op.kwargs)), op.measures)

    def iterations(self, index: Var, count: int, lengths: Iterable[tuple[Var, Expr]]) -> Iterator[None]:
        """Yield once for each iteration of a loop, with its index and its chunks' lengths bound."""
        for number in range(count):
            self[index] = number
            self.update({length: self.read(e) for length, e in lengths})
            yield

    def take_chunk(self, c: Chunk) -> None:
        self[c.tensor] = self[c.whole].narrow(c.axis, *self.read((c.first, c.tensor.shape[c.axis])))


def evaluate(fusion: Fusion, arguments: Sequence[Any]) -> list[Any]:
    """Run a fusion op by op, and return its outputs."""
    values = Environment()
    values.bind(fusion.inputs, arguments, fusion.measures)
    for op in fusion.ops:
        if isinstance(op, Call):
            values.call(op)
            if isinstance(op, Collective):
                values[op.work]()
        elif isinstance(op, IndexMap) and op.alias:
            source = _as_traced(values[op.source], values.read(op.source.strides))
            start = at_origin(op.source.offset(op.index), op.domain).evaluate(values)
            shape, strides = values.read((op.out.shape, op.out.strides))
            values[op.out] = source.as_strided(shape, strides, source.storage_offset() + start)
        else:
            for t, result in zip(op.outputs, compute(op, values), strict=True):
                layout = values.read((t.shape, t.strides))
                values[t] = torch.empty_strided(*layout, dtype=t.dtype, device=result.device).copy_(result)
    return list(values.read(fusion.outputs))


def _as_traced(t: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return `t` with the strides that it was traced with, since a library call may have returned others."""
    return t if has_strides(t, strides) else t.new_empty_strided(t.shape, strides).copy_(t)


def compute(op: Op, values: Environment) -> Sequence[torch.Tensor]:
    """Compute the results of `op`, before they are broadcast, rounded and laid out."""
    extents, device = values.read(op.domain), op.out.device

    def operand(x: Operand) -> torch.Tensor:
        return torch.tensor(x.value, dtype=x.dtype, device=device) if isinstance(x, Constant) else values[x]

    def grid(e: Expr) -> torch.Tensor:
        """Evaluate `e` at every element of the result."""
        assert isinstance(op, IndexMap | Iota | Write)
        known = values | {v: values[t] for v, t in op.lookups}
        for axis, i in enumerate(coordinates(op.domain)):
            if i in e.vars:
                trailing = [1] * (len(extents) - axis - 1)
                known[i] = torch.arange(extents[axis], device=device).view(-1, *trailing)
        return torch.as_tensor(e.evaluate(known), device=device).long()

    match op:
        case Elementwise(function=function, operands=operands):
            types = function.operand_types([x.dtype for x in operands], op.out.dtype)
            converted = [operand(x).to(dtype) for x, dtype in zip(operands, types, strict=True)]
            return [function.reference(*(x.expand(extents) for x in converted))]
        case Dot(prologue=Fusion() as prologue):
            (weights,) = evaluate(prologue, [values[t] for t in op.sources])
            return [dot(op, values | {op.operands[1]: weights.flatten()}, torch.Tensor.float)]
        case Dot():
            return [dot(op, values, torch.Tensor.float)]
        case ByTile():
            return [operand(op.general)]
        case Softmax():
            return softmax(op, values[op.scores] * operand(op.factor), operand(op.sinks) if op.sinks else None)
        case BatchSum():
            return [values[op.value].sum(op.axes, keepdim=True)]
        case Mix():
            return [mix(op, values[op.weights].to(op.values.dtype).float(), values_of(op, values))]
        case Iota():
            return [grid(op.value)]
        case IndexMap():
            source = values[op.source]
            if (strided := _as_strided(op, source, values)) is not None:
                return [strided]
            mask = grid(op.mask) != 0
            background = operand(op.otherwise or Constant(0, op.out.dtype))
            return [torch.where(mask, source[tuple(grid(i) * mask for i in op.index)], background)]
        case Reduce() | Scan():
            return combine(op, op.combiner, [operand(x).expand(extents) for x in op.operands])
        case Sort():
            return _sorted(op, [operand(x).expand(replaced(extents, op.result_axis, 1)) for x in op.operands], extents)
        case Write():
            target, value = values[op.target], operand(op.value).expand(extents)
            offsets = grid(sum((i * step for i, step in zip(op.index, target.stride(), strict=True)), ZERO))
            scatter(flattened(target), offsets.expand(extents), value, op.combiner)
            return [value]
    raise TypeError(f"{op} has no reference meaning")


def combine(op: Reduce | Scan, combiner: Combiner, state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Reduce or scan `state`, which has the full shape of the op's domain, along the op's axes."""
    last = list(range(-len(op.axes), 0))
    moved = [x.movedim(op.axes, last) for x in state]
    rows = [x.flatten(last[0]) if last else x[..., None] for x in moved]
    if isinstance(op, Reduce):
        return combiner.reference(rows)
    if op.reverse:
        scanned = [x.flip(-1) for x in _running(combiner, [x.flip(-1) for x in rows])]
    else:
        scanned = list(_running(combiner, rows))
    return [x.reshape(moved[0].shape).movedim(last, op.axes) for x in scanned]


def scatter(flat: torch.Tensor, offsets: torch.Tensor, value: torch.Tensor, combiner: Combiner | None) -> torch.Tensor:
    """Write or accumulate `value` at `offsets` of `flat`, in place."""
    if combiner is None:
        return flat.index_put_((offsets.flatten(),), value.flatten())
    return flat.scatter_reduce_(0, offsets.flatten(), value.flatten(), _SCATTERED.get(combiner.name, combiner.name))


def flattened(t: torch.Tensor) -> torch.Tensor:
    """View the memory from the first element of `t` to its last as a vector."""
    return t.as_strided((span(t.shape, t.stride()),), (1,))


def _running(combiner: Combiner, state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Scan along the last axis, by doubling the distance between the states that are combined (Hillis-Steele)."""
    distance = 1
    while distance < state[0].shape[-1]:
        later = combiner.reference([torch.stack((x[..., :-distance], x[..., distance:]), -1) for x in state])
        state = [torch.cat((x[..., :distance], y), -1) for x, y in zip(state, later, strict=True)]
        distance *= 2
    return state


def _sorted(op: Sort, keys: Sequence[torch.Tensor], extents: Sequence[int]) -> Sequence[torch.Tensor]:
    """Sort by the last part of the keys, and then stably by each earlier part."""
    consumed = [*op.axes, op.result_axis]
    last = list(range(-len(consumed), 0))
    rows = [x.movedim(consumed, last).flatten(last[0]) for x in keys]
    for part in reversed(range(len(rows))):
        order = rows[part].argsort(dim=-1, descending=True, stable=True)
        rows = [x.gather(-1, order) for x in rows]
    count = extents[op.result_axis]
    shape = *rows[0].shape[:-1], *[1] * len(op.axes), count
    return [x[..., :count].reshape(shape).movedim(last, consumed) for x in rows]


def _as_strided(op: IndexMap, source: torch.Tensor, values: Environment) -> torch.Tensor | None:
    """Return the result as a strided view if it is one, which needs no tensor of indices. Otherwise return None."""
    offset = sum((i * stride for i, stride in zip(op.index, source.stride(), strict=True)), ZERO)
    at = coordinates(op.domain)
    steps = [coefficient(offset, i) if isinstance(i, Var) else ZERO for i in at]
    if not op.only_moves or any(step is None or step.lo < 0 for step in steps):
        return None
    start = source.storage_offset() + at_origin(offset, op.domain).evaluate(values)
    return source.as_strided(values.read(op.domain), values.read(steps), start)
