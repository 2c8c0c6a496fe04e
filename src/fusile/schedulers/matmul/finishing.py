"""Divides a matmul's segment between its epilogue and the kernel that finishes what the epilogue leaves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusile.ir.combiners import SUM
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, Expr, Var, extent, product
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Dot
from fusile.ir.ops import Elementwise, IndexMap, Iota, Op, Reduce, Shape, Tensor, binding, coordinates, dense_strides
from fusile.ir.segments import SPAN
from fusile.schedulers.matmul.problem import Problem, following
from fusile.tile.builder import global_buffer
from fusile.tile.epilogue import Partial, Store


@dataclass(frozen=True)
class Division:
    """The epilogue computes `ops`, and then makes its `stores` and leaves its `partials`."""

    ops: tuple[Op, ...]
    stores: tuple[Store, ...]
    partials: tuple[Partial, ...] = ()
    workspaces: tuple[Tensor, ...] = ()
    finish: Fusion | None = None


def with_partials(problem: Problem, parts: Expr) -> Division:
    """Each reduction across tiles leaves `parts` partial results, and the finishing kernel does the rest."""
    fusion, late = problem.fusion, following(problem.fusion, problem.across_tiles)
    early = tuple(t for t in fusion.output_tensors if t not in late)
    roots = tuple(t for op in problem.across_tiles for t in op.outputs)
    ops = replace(fusion, outputs=early + roots).pruned().ops
    stores = tuple(Store(t, problem.buffers[t], t.offset(coordinates(t.shape))) for t in early)
    if not problem.across_tiles:
        return Division(ops, stores)

    side = problem.axes.rows if problem.along_rows else problem.axes.columns
    partials, workspaces = [], dict[Op, list[Tensor]]()
    for op in problem.across_tiles:
        shape = tuple(ONE if i in side.axes else n for i, n in zip(coordinates(op.extents), op.extents, strict=True))
        ours = workspaces[op] = [_workspace(t, parts, shape) for t in op.outputs]
        buffers = tuple(global_buffer(t, VECTOR_BYTES) for t in ours)
        offset = replace(ours[0], shape=shape, strides=dense_strides(shape)).offset(coordinates(shape))
        partials.append(Partial(op, problem.along_rows, buffers, shape, offset, product(shape)))
    finish = _finishing(fusion, workspaces, tuple(t for t in fusion.output_tensors if t in late))
    return Division(ops, stores, tuple(partials), tuple(t for ours in workspaces.values() for t in ours), finish)


def with_split_terms(problem: Problem, split: Var) -> Division:
    """Split-K: each block stores its fp32 sums, and the finishing kernel adds those up and runs the whole epilogue."""
    ops: list[Op] = []
    stores, workspaces = [], dict[Op, list[Tensor]]()
    for dot in problem.passes[0].dots:
        value = replace(dot.out, name=f"{dot.out}_part", strides=dense_strides(dot.domain))
        (workspace,) = workspaces[dot] = [_workspace(dot.out, extent(split), dot.domain)]
        ops += [dot, Elementwise(outputs=(value,), function=COPY, operands=(dot.out,))]
        offset = split * product(dot.domain) + value.offset(coordinates(dot.domain))
        stores.append(Store(value, global_buffer(workspace, VECTOR_BYTES), offset))
    finish = _finishing(problem.fusion, workspaces, problem.fusion.output_tensors)
    return Division(tuple(ops), tuple(stores), (), tuple(t for ours in workspaces.values() for t in ours), finish)


def _workspace(t: Tensor, parts: Expr, shape: Shape) -> Tensor:
    return replace(t, name=f"{t}_parts", shape=(parts, *shape), strides=dense_strides((parts, *shape)))


def _finishing(fusion: Fusion, workspaces: Mapping[Op, list[Tensor]], outputs: tuple[Tensor, ...]) -> Fusion:
    """Return the fusion with one more axis in front, the parts, in which each given op reduces its workspaces."""
    rank = len(next(iter(workspaces)).domain)
    reduced = {t for op in fusion.ops if isinstance(op, Reduce) for t in op.outputs}
    tensors = {t: t if t in reduced else _widened(t) for t in fusion.producers}
    flats: list[Tensor] = []
    ops: list[Op] = []
    whole: dict[Tensor, Tensor] = {}  # If one tile spans all that is reduced, its part is already the result.
    for op in fusion.ops:
        if isinstance(op, IndexMap) and op.source in whole:
            ops.append(Elementwise(outputs=(tensors[op.out],), function=COPY, operands=(whole[op.source],)))
            continue
        if op not in workspaces:
            ops.append(_shifted(op, tensors))
            continue
        loaded = [replace(t, name=f"{t}_loaded") for t in workspaces[op]]
        for workspace, value in zip(workspaces[op], loaded, strict=True):
            flats.append(replace(workspace, shape=(SPAN,), strides=(ONE,)))
            ops.append(IndexMap(outputs=(value,), source=flats[-1], index=(value.offset(coordinates(value.shape)),)))
        extents = loaded[0].shape
        if isinstance(op, Reduce) and extents[0] is ONE and all(extents[k + 1] is ONE for k in op.axes):
            whole.update(zip(op.outputs, loaded, strict=True))
        elif isinstance(op, Reduce):
            ops.append(replace(op, operands=tuple(loaded), extents=extents, axes=(0, *(k + 1 for k in op.axes))))
        else:
            assert isinstance(op, Dot)
            total = replace(op.out, name=f"{op.out}_total")
            ops.append(Reduce(outputs=(total,), combiner=SUM, operands=tuple(loaded), extents=extents, axes=(0,)))
            ops.append(IndexMap(outputs=(tensors[op.out],), source=total, index=coordinates((ONE, *op.domain))[-rank:]))
    return Fusion((*flats, *fusion.inputs), tuple(ops), tuple(tensors[t] for t in outputs)).pruned()


def _widened(t: Tensor) -> Tensor:
    return replace(t, shape=(ONE, *t.shape), strides=(ONE, *t.strides))


def _shifted(op: Op, tensors: Mapping[Tensor, Tensor]) -> Op:
    """Return the op on the widened tensors, where each coordinate is the next one."""
    moved = binding(coordinates(op.domain), coordinates((ONE, *op.domain))[1:])

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return tensors.get(leaf, leaf)
        return leaf.substitute(moved) if isinstance(leaf, Expr) and isinstance(op, IndexMap | Iota) else leaf

    return op.transform(change)
