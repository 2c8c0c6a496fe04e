"""Cuts a segment that reduces both rows and columns in two, for the sizes at which no one kernel can compute it.

The backward pass of a layer norm reduces each row for the gradient of the input, and each column for that of the
weight. One kernel does both only while a row fits in registers. The segmenter decides that from the sizes of the first
call, but a dynamic length may grow later. The segment then runs as its two *halves*: the first has the reductions whose
axes the kernel would have held, and the second has the others. Each half is an ordinary segment, which can loop.
"""

from dataclasses import dataclass, replace

from fusile.ir.device import Device
from fusile.ir.expr import ONE
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.mma import sums_dot_terms
from fusile.ir.ops import Elementwise, IndexMap, Op, Reduce, Tensor, coordinates, dense_strides
from fusile.ir.segments import SPAN
from fusile.schedulers.analysis import Analysis, kinds, widest_op
from fusile.schedulers.column.search import ColumnSearch
from fusile.schedulers.common.recompute import passes
from fusile.schedulers.row.search import RowSearch


@dataclass(frozen=True)
class Halves:
    """The two fusions. The first stores in `workspaces` those results of its reductions that the second needs.

    The second takes the workspaces before the segment's own inputs, under the same names.
    """

    first: Fusion
    second: Fusion
    workspaces: tuple[Tensor, ...]


def can_outgrow(fusion: Fusion) -> bool:
    """Return whether the segment has two kinds of reduction, and the length that its kernels hold is dynamic."""
    if any(sums_dot_terms(op, fusion.producers) for op in fusion.ops):
        return False  # A stencil kernel holds only its tile.
    return len(kinds(fusion)) > 1 and any(widest_op(fusion).domain[axis].sizes for axis in _held_axes(fusion))


def fits_in_registers(analysis: Analysis, device: Device) -> bool:
    """Return whether one kernel can compute such a segment at these sizes, without spilling."""
    holds_columns = _held_axes(analysis.fusion) == kinds(analysis.fusion)[0]
    search = ColumnSearch if holds_columns else RowSearch
    return any(search.of(analysis, device).plans(pressure=0))


def halves_of(fusion: Fusion) -> Halves:
    """Cut a segment that `can_outgrow` its kernels. Both halves compute the elementwise ops that both need."""
    held = _held_axes(fusion)
    late: set[Tensor] = set()  # These depend on a reduction over the other axes.
    for op in fusion.ops:
        is_other = isinstance(op, Reduce) and op.axes != held and op.axes in kinds(fusion)
        if is_other or not late.isdisjoint(op.inputs):
            late.update(op.outputs)

    # The index map that follows a reduction gives its result the axes of the space. In the second half, it is a load.
    results = {t for op in fusion.ops if isinstance(op, Reduce) and op.axes == held for t in op.outputs}
    stores: dict[Tensor, Op] = {}  # The key is the flat input through which the second half reads the workspace.
    ops: list[Op] = []
    for op in fusion.ops:
        if isinstance(op, IndexMap) and op.source in results:
            workspace = replace(op.out, name=f"{op.out}_kept", strides=dense_strides(op.out.shape))
            flat = replace(workspace, shape=(SPAN,), strides=(ONE,))
            stores[flat] = Elementwise(outputs=(workspace,), function=COPY, operands=(op.out,))
            ops.append(replace(op, source=flat, index=(workspace.offset(coordinates(op.domain)),)))
        else:
            ops.append(op)
    second = replace(fusion, ops=tuple(ops)).part_for([t for t in fusion.output_tensors if t in late])
    needed = {flat: store for flat, store in stores.items() if any(flat in op.inputs for op in second.ops)}

    workspaces = tuple(store.out for store in needed.values())
    outputs = (*(t for t in fusion.output_tensors if t not in late), *workspaces)
    first = replace(fusion, ops=(*fusion.ops, *needed.values())).part_for(outputs)
    return Halves(first, replace(second, inputs=(*needed, *fusion.inputs)), workspaces)


def _held_axes(fusion: Fusion) -> tuple[int, ...]:
    """Return the axes of the columns if those are normalized, and otherwise those of the rows."""
    columns, rows = kinds(fusion)
    return columns if passes(fusion, columns) > 1 else rows
