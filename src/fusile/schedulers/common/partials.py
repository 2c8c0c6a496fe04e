"""Grid reductions: each block stores a partial result in a workspace, and a second, small kernel finishes them.

That needs no atomics and no co-resident blocks, and gives the same bits on every run.
"""

from collections.abc import Mapping
from dataclasses import replace

from fusile.ir.expr import ONE
from fusile.ir.ops import IndexMap, Op, Reduce, Tensor, coordinates, dense_strides
from fusile.ir.segments import SPAN
from fusile.schedule.domain import IterDomain
from fusile.schedule.primitives import Schedule
from fusile.schedule.propagation import Twins
from fusile.schedule.stage import VECTOR, Stage
from fusile.schedulers.scheduler import Scheduled


def finish_later(s: Schedule, twins: Mapping[Stage, Twins], parts: IterDomain, vector: IterDomain) -> Scheduled:
    """Stop each reduction short of the loop `parts`, and move all that follows it to the finishing kernel.

    For `x.mean(0)` of [65536, 1024] with 8 parts, the schedule then stores sums of [8, 1024]. The finishing fusion
    loads those, adds them along the first axis, and divides by the count.
    """
    original = s.fusion
    stages = [stage for stage in s if twins[stage].get(parts) in stage.reduced]
    finishing: dict[Op, list[Op]] = {}
    workspaces = []
    for stage in stages:
        op, ours = stage.op, twins[stage]
        assert isinstance(op, Reduce)
        first, *others = op.axes
        extents = tuple(parts.extent if k == first else ONE if k in others else n for k, n in enumerate(op.extents))
        strides = dense_strides(extents)
        layout = (strides[first], *(stride for k, stride in enumerate(strides) if k not in op.axes))
        s.rfactor(stage, [axis for axis in stage.loop if axis in stage.reduced and axis is not ours[parts]])

        loads = []
        for partial in stage.op.outputs:
            store, like = s.export(partial, layout)
            if ours[vector] in like:
                store.bind({like[ours[vector]]: VECTOR})
            workspaces.append(replace(store.op.out, shape=(SPAN,), strides=(ONE,)))
            loaded = replace(partial, shape=extents, strides=strides)
            loads.append(
                IndexMap(outputs=(loaded,), source=workspaces[-1], index=(loaded.offset(coordinates(extents)),))
            )
        finishing[op] = [*loads, replace(op, operands=tuple(load.out for load in loads), extents=extents)]

    late: set[Tensor] = set()  # These are the results that only the finishing kernel can compute.
    for op in original.ops:
        if op in finishing or not late.isdisjoint(op.inputs):
            late.update(op.outputs)
    s.drop([t for t in original.output_tensors if t in late])
    ops = tuple(new for op in original.ops for new in finishing.get(op, [op]))
    outputs = tuple(t for t in original.output_tensors if t in late)
    return Scheduled(s, replace(original, inputs=(*workspaces, *original.inputs), ops=ops).part_for(outputs))
