"""Reads from a schedule along which axes each tensor is divided among devices and streams."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusile.distributed.chunking import Chunking
from fusile.distributed.mesh import DeviceMesh, Sharding, extent
from fusile.errors import ScheduleError
from fusile.schedule.domain import IterDomain, Split
from fusile.schedule.stage import MESH, OUTSIDE_KERNELS, STREAM, Parallel, Stage


@dataclass(frozen=True)
class Placement:
    sharding: Sharding | None = None
    chunking: Chunking | None = None


def uncut(stage: Stage, axis: IterDomain) -> IterDomain:
    """Undo the splits for devices and streams: if `axis` is the part that one of them holds, return the whole axis."""
    while axis not in stage.logical and (t := axis.definition) and axis is t.outputs[-1]:
        if not isinstance(t.rule, Split) or stage.parallel(t.outputs[0]) not in OUTSIDE_KERNELS:
            break
        axis = t.inputs[0]
    return axis


def placement_of(
    name: str, stage: Stage, ones: Collection[int], own: DeviceMesh | None, only: DeviceMesh | None
) -> Placement:
    """Return the sharding and the chunking of one tensor.

    A tensor without its `own` mesh may use the definition's `only` mesh. The binding of a reduced axis is ignored,
    since that axis is sharded whenever the operands are. `ones` lists the broadcast axes, which every device holds.
    """
    mesh = own or (only if any(how in MESH for how in stage.bindings.values()) else None)
    bound = {how: axis for axis, how in stage.bindings.items() if how is STREAM or axis not in stage.reduced}
    axes, chunking = [], None
    for how in OUTSIDE_KERNELS:
        if how not in bound:
            continue
        axis, title = bound[how], f"{bound[how]} of {name} is bound to {how.value}"
        if axis in stage.reduced:
            raise ScheduleError(f"{title}, but it is reduced; chunks must not depend on each other")
        k, split = _origin(stage, axis, how, bound, title)
        if how is STREAM:
            chunking = Chunking(k, split.factor.hi, split.outer) if split else Chunking(k, 1, outer=False)
            continue
        if mesh is None or (count := extent(mesh, how.value)) is None:
            raise ScheduleError(
                f"{title}, but " + (f"{mesh} has no such axis" if mesh else "set_device_mesh is missing")
            )
        if k in ones and count > 1:
            continue
        parts = split.factor if split and split.outer else axis.extent
        if parts.value != count and (split or (parts.value is not None and not axis.broadcast)):
            raise ScheduleError(f"{title}, which has {count} devices; make it with outer_split({k}, {count})")
        axes.append((how.value, k))
    return Placement(Sharding(mesh, tuple(axes)) if mesh else None, chunking)


def _origin(
    stage: Stage, axis: IterDomain, how: Parallel, bound: Mapping[Parallel, IterDomain], title: str
) -> tuple[int, Split | None]:
    """Return the position of the logical axis that `axis` divides, and the split that made `axis`."""
    if axis in stage.logical:
        return stage.logical.index(axis), None
    t = axis.definition
    if (
        t
        and isinstance(t.rule, Split)
        and axis is t.outputs[0]
        and (whole := uncut(stage, t.inputs[0])) in stage.logical
    ):
        earlier = [
            bound[other].definition for other in OUTSIDE_KERNELS[OUTSIDE_KERNELS.index(how) + 1 :] if other in bound
        ]
        if not any(u and u.outputs[-1] in axis.descent for u in earlier):
            return stage.logical.index(whole), t.rule
    order = ", ".join(kind.value for kind in OUTSIDE_KERNELS)
    raise ScheduleError(
        f"{title}, so it must be the outer part of one of the tensor's axes; on one axis the order is {order}"
    )
