"""Propagation: replays the transforms of a reference stage on other stages, also across reshapes."""

from collections.abc import Callable, Iterator, Sequence

from fusile.schedule.domain import IterDomain, Merge, Split, Transform, history
from fusile.schedule.stage import CONCURRENT, ScheduleState, Stage

Twins = dict[IterDomain, IterDomain]  # This maps each axis of a reference to the axis of another stage that follows it.
Find = Callable[[IterDomain], IterDomain]
Crossing = tuple[Transform, bool]  # This is a step of a reshape, and whether to undo it.


def replay(reference: Stage, stage: Stage, ours: Twins) -> Twins:
    """Repeat the reference's transforms and loop order on `stage`.

    `ours` starts with the twins of the reference's roots, and gains a twin for each axis that is replayed.
    """
    for t in reference.transforms():
        present = [ours[axis] for axis in t.inputs if axis in ours]
        if len(present) == len(t.inputs) and len({axis in stage.reduced for axis in present}) == 1:
            extents = [axis.extent for axis in t.outputs] if t.reshapes else ()
            ours.update(zip(t.outputs, stage.apply(t.rule, *present, reshaped=extents), strict=True))
        elif len(present) == 1:
            ours[t.outputs[0]] = present[0]  # The reference merged it with an axis that this stage lacks.
    stage.reorder(*(ours[axis] for axis in reference.loop if axis in ours))
    return ours


def replay_with_places(reference: Stage, stage: Stage, ours: Twins) -> Twins:
    """Repeat the reference's transforms and loop order, and also its bindings to threads and blocks."""
    replay(reference, stage, ours)
    bind_like(reference, stage, ours)
    return ours


def bind_like(reference: Stage, stage: Stage, ours: Twins) -> None:
    """Bind the twins of the reference's axes to the same threads and blocks."""
    stage.bind({ours[axis]: how for axis, how in reference.bindings.items() if axis in ours and how in CONCURRENT})


def crossings(state: ScheduleState, reference: Stage, find: Find) -> Sequence[Crossing]:
    """Return the steps of all the reshapes that connect other axes to the reference's, the farthest first."""
    pending = [t for stage in state if stage.source for t in history(stage.root)]
    reached, found = set(map(find, reference.axes())), []

    def groups(t: Transform) -> set[IterDomain]:
        return set(map(find, t.inputs + t.outputs))

    while t := next((t for t in pending if groups(t) & reached), None):
        pending.remove(t)
        if not groups(t) <= reached:
            undo = reached.isdisjoint(map(find, t.outputs))
            found.append((t, undo))
            reached.update(groups(t))
    return found[::-1]


def cross(stage: Stage, steps: Sequence[Crossing], find: Find, ours: Twins) -> Iterator[tuple[IterDomain, IterDomain]]:
    """Apply or undo the steps of reshapes for which the stage has the axes, so that its loops match the reference's.

    Each new axis is yielded with the reshape's own axis that it equals. `ours` has the stage's loop for each group of
    axes, and is kept up to date.
    """
    for t, undo in steps:
        old, new = (t.outputs, t.inputs) if undo else (t.inputs, t.outputs)
        axes = [ours[find(axis)] for axis in old if find(axis) in ours]
        alike = len({axis in stage.reduced for axis in axes}) == 1
        if len(set(axes)) == len(old) and alike and not any(axis.broadcast for axis in axes):
            rule = Merge() if len(new) == 1 else Split(new[0].extent, outer=True)
            made = stage.apply(rule, *axes, reshaped=[axis.extent for axis in new])
            for axis in old:
                del ours[find(axis)]
            ours.update(zip(map(find, new), made, strict=True))
            yield from zip(new, made, strict=True)
