"""Lists the strategies for computing an op in parts, and builds the op for one part. Devices and streams share this.

For example, the matmul `[M, K] @ [K, N]` has three strategies. Cutting M cuts the first operand and the result, and
cutting N cuts the second operand and the result. Cutting K cuts both operands, and leaves each part a partial sum.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusile.ir.builder import Builder
from fusile.ir.concurrent import Collective
from fusile.ir.expr import ONE, Expr, Var, ceil_div, const, index, symbol
from fusile.ir.ops import (
    Call,
    IndexMap,
    Iota,
    Op,
    Opaque,
    Reduce,
    Scan,
    Shape,
    Sort,
    Tensor,
    Write,
    binding,
    coordinates,
    dense_strides,
    leaves,
    map_leaves,
    replaced,
)


@dataclass(frozen=True)
class Parts:
    """`Parts` cuts an axis of constant extent into `count` ranges, and stands for the range at the symbolic `index`."""

    count: int
    index: Expr
    uneven: bool = False  # the last range may be shorter

    def step(self, n: Expr) -> int:
        return ceil_div(n.hi, self.count)

    def fit(self, n: Expr) -> bool:
        """Return whether an axis of extent `n` can be cut so that no part is empty."""
        return n.hi > 0 and (n.hi % self.count == 0 or (self.uneven and self.step(n) * (self.count - 1) < n.hi))

    def start(self, n: Expr) -> Expr:
        return self.index * self.step(n)

    def length(self, n: Expr) -> Expr:
        """Return the extent of the current part. It is a symbol if the last part is shorter than the others."""
        return symbol(f"length{n}", 1, self.step(n)) if n.hi % self.count else const(self.step(n))

    def shape(self, shape: Shape, axis: int | None) -> Shape:
        return shape if axis is None else replaced(shape, axis, self.length(shape[axis]))


@dataclass(frozen=True)
class Strategy:
    """A `Strategy` gives the axis along which each of `operands(op)` and each result is cut. None means uncut."""

    key: int | str  # an axis of the op's domain, or a label of a call
    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]

    @property
    def reduces(self) -> bool:
        """Return whether each part gives a partial result, which must still be combined with the others."""
        return self.results[0] is None


def _given(op: Op) -> dict[str, Any]:
    return {name: getattr(op, name) for name in op.__dataclass_fields__ if name not in ("outputs", "result")}


def operands(op: Op) -> list[Tensor]:
    """Return the op's tensors, once for each use. An index map's source and a write's target come first."""
    return [x for x in leaves(_given(op)) if isinstance(x, Tensor)]


def strategies(op: Op, parts: Parts) -> list[Strategy]:
    """Return all strategies for computing `op` in these parts."""
    if isinstance(op, Call):
        return _labelled_strategies(op, parts)
    if isinstance(op, Sort) or (isinstance(op, Write) and op.scatters):
        return []
    found = []
    for k, n in enumerate(op.domain):
        if not parts.fit(n) or (isinstance(op, Scan) and k in op.axes):
            continue
        axes = [k if len(t.shape) > k and t.shape[k] is n else None for t in operands(op)]
        result: int | None = k
        if isinstance(op, IndexMap):
            axes[0] = _source_axis(op, k, parts)
        elif isinstance(op, Reduce):
            result = None if k in op.axes else k - sum(axis < k for axis in op.axes)
        found.append(Strategy(k, tuple(axes), (result,) * len(op.outputs)))
    return found


def _labelled_strategies(op: Call, parts: Parts) -> list[Strategy]:
    """Return one strategy for each of a call's einsum-like labels, such as those of "MK", "KN" -> "MN"."""
    tensors, found = [*operands(op), *op.outputs], []
    for label in dict.fromkeys("".join(op.labels).replace(".", "")):
        axes = [labels.find(label) if label in labels else None for labels in op.labels]
        if all(axis is None or parts.fit(t.shape[axis]) for t, axis in zip(tensors, axes, strict=True)):
            found.append(Strategy(label, tuple(axes[: -len(op.outputs)]), tuple(axes[-len(op.outputs) :])))
    return found


def _source_axis(op: IndexMap, k: int, parts: Parts) -> int | None:
    """Return the source axis whose part i is all that part i of the result's axis `k` reads, if there is one.

    For a transpose, that is the axis which `k` came from. For a reshape of [8, 4] to [32] in two parts, it is axis 0,
    since each half of the result reads four whole rows. For a flip there is none.
    """
    i, n = coordinates(op.domain)[k], op.domain[k]
    moving = [axis for axis, e in enumerate(op.index) if i in e.vars]
    if len(moving) == 1 and op.index[moving[0]] is i and op.source.shape[moving[0]] is n:
        return moving[0]
    if not isinstance(i, Var) or n.hi % parts.count:
        return None
    if parts.count == 1:
        return next(iter(moving), None)
    part = index("part", parts.count)
    read = [e.substitute({i: part * parts.step(n) + index("within", parts.step(n))}) for e in op.index]
    moving = [axis for axis, e in enumerate(read) if part in e.vars]
    if len(moving) != 1 or (extent := op.source.shape[moving[0]]).hi % parts.count:
        return None
    rest = read[moving[0]] - part * parts.step(extent)
    return moving[0] if part not in rest.vars and rest.lo >= 0 and rest.hi < parts.step(extent) else None


def write_part(
    b: Builder,
    op: Op,
    strategy: Strategy | None,
    parts: Parts,
    given: Sequence[Tensor],
    strides: Mapping[Tensor, Shape] | None = None,
) -> tuple[Tensor, ...]:
    """Append one part of `op` to `b`, on the operands `given`, and return its results.

    Without a strategy, the whole op is appended. Results keep their axis order in memory, unless `strides` has an entry
    for them. A view stays a view if it can.
    """

    def resized(t: Tensor, axis: int | None) -> Tensor:
        shape = parts.shape(t.shape, axis)
        layout = (strides or {}).get(t) or dense_strides(shape, t.slowest_first())
        return replace(t, name=b.name(f"{t.name}_{b.prefix}"), shape=shape, strides=layout)

    results = tuple(map(resized, op.outputs, strategy.results if strategy else [None] * len(op.outputs)))
    remaining = iter(given)
    fields = map_leaves(lambda x: next(remaining) if isinstance(x, Tensor) else x, _given(op))
    if isinstance(op, Call):
        renamed: dict[Any, Any] = dict(zip(op.outputs, results, strict=True))
        if isinstance(op, Collective):
            renamed[op.work] = Opaque(b.name(f"{op.work}_{b.prefix}"))
        fields["result"] = map_leaves(lambda x: renamed.get(x, x), op.result)
    if strategy:
        fields |= _window(op, strategy, parts) if isinstance(op, Call) else _indices(op, strategy, parts)
    if isinstance(op, IndexMap):
        fields |= {"alias": False, "reshapes": False}
    b.ops.append(replace(op, **fields, outputs=results))
    return (b.as_view(results[0]),) if isinstance(op, IndexMap) and op.alias else results


def _window(op: Call, strategy: Strategy, parts: Parts) -> dict[str, Any]:
    """Return the changed fields of a call that must be told which range of an axis it works on."""
    if strategy.key != op.window:
        return {}
    cut = zip([*operands(op), *op.outputs], [*strategy.operands, *strategy.results], strict=True)
    n = next(t.shape[axis] for t, axis in cut if axis is not None)
    start, _ = op.kwargs.get("window", (0, n))
    return {"kwargs": {**op.kwargs, "window": (parts.start(n) + start, parts.length(n))}}


def _indices(op: Op, strategy: Strategy, parts: Parts) -> dict[str, Any]:
    """Return the index expressions of one part. An uncut source is read at the position in the whole axis."""
    k = int(strategy.key)
    domain = parts.shape(op.domain, k)
    old, new = coordinates(op.domain)[k], coordinates(domain)[k]
    inside, overall = binding([old], [new]), binding([old], [parts.start(op.domain[k]) + new])
    match op:
        case IndexMap():
            moved = overall if strategy.operands[0] is None else inside
            return {"index": tuple(e.substitute(moved) for e in op.index), "mask": op.mask.substitute(overall)}
        case Write():
            return {"index": coordinates(domain)}
        case Iota():
            return {"value": op.value.substitute(overall)}
        case Reduce():
            return {"extents": domain}
    return {}


def slice_of(b: Builder, t: Tensor, axis: int, parts: Parts) -> Tensor:
    n = t.shape[axis]
    return t if n is ONE else b.as_view(b.slice(t, axis, parts.start(n), parts.length(n)))
