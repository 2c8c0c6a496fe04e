"""Steps of a schedule that several schedulers use.

Each scheduler transforms one *reference* stage, which has all the axes of the space, and then propagates its loops to
the other stages. A *run* is the loops over the adjacent elements that one thread handles together.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusile.ir.expr import ONE, ZERO, divides
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.schedule.domain import IterDomain
from fusile.schedule.primitives import Schedule
from fusile.schedule.propagation import Twins
from fusile.schedule.stage import UNROLL, VECTOR, Stage
from fusile.schedulers.analysis import row_start, transfers, widest_op


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def start(fusion: Fusion, early: Collection[Tensor] = ()) -> tuple[Schedule, Stage]:
    """Return a new schedule of a segment, in which the loads `early` come first, and its reference stage."""
    s = Schedule(replace(fusion, ops=tuple(sorted(fusion.ops, key=lambda op: op.out not in early))))
    reference = s[widest_op(s.fusion).out]
    for stage in s:
        if len(stage.root) == len(reference.root):
            for ours, theirs in zip(stage.root, reference.root, strict=True):
                if ours.extent is not ONE:
                    s.register(theirs, ours)
    return s, reference


def merged(reference: Stage, axes: Sequence[int]) -> IterDomain:
    """Merge the given axes of the space into one loop."""
    return reference.merge(*(reference.root[axis] for axis in axes))


def cut_vectors(
    s: Schedule, reference: Stage, loops: Sequence[IterDomain], vector_width: int, shifted: bool
) -> tuple[IterDomain, ...]:
    """Turn `loops` into one loop over all their vectors, and one over the elements of a vector."""
    if not shifted:
        return reference.split(reference.merge(*loops), vector_width)
    offset = row_start(s.fusion) % vector_width
    vectors, inner = reference.split(loops[-1] if offset is ZERO else reference.shift(loops[-1], offset), vector_width)
    return reference.merge(*loops[:-1], vectors), inner


def cut_runs(reference: Stage, axes: Sequence[IterDomain], length: int) -> tuple[IterDomain, list[IterDomain]]:
    """Turn `axes` into one loop over runs of `length` elements, and the loops within a run.

    The axes that fit in a run are not merged. With axes of (rows, 64, 16) and a length of 32, the run's loops are (2,
    16), so a scale that lacks the last axis is computed twice for each run, and not 32 times.
    """
    *outer, last = axes
    run: list[IterDomain] = []
    while outer and last.extent.value and length % last.extent.value == 0:
        run.insert(0, last)
        length //= last.extent.value
        last = outer.pop()
    if not divides(length, last.extent):
        outer, last = [], reference.merge(*outer, last)
    rest, first = reference.split(last, length)
    return reference.merge(*outer, rest), [first, *run]


def move_run(stage: Stage, run: Sequence[IterDomain]) -> None:
    """Vectorize a load or a store over all the loops of the run that it really has."""
    real = [axis for axis in run if not axis.broadcast]
    stage.bind({stage.merge(*(real or run[-1:])): VECTOR})


def move_in_vectors(
    s: Schedule,
    twins: Mapping[Stage, Twins],
    run: Sequence[IterDomain],
    unroll: IterDomain,
    early: Collection[Tensor] = (),
) -> None:
    """Vectorize every load and store over the `run`, and unroll the full-size loads and those in `early`.

    An unrolled load is not inlined into the loop `unroll`, so all its vectors are in flight before the first is used.
    """
    shape = widest_op(s.fusion).domain
    for transfer in transfers(s.fusion):
        stage = s[transfer.op.out]
        ours = twins.get(stage, {})
        if own := [ours[axis] for axis in run if axis in ours]:
            move_run(stage, own)
        if unroll in ours and transfer.is_load and (transfer.op.domain == shape or transfer.op.out in early):
            stage.bind({ours[unroll]: UNROLL})


def hoisted(twins: Mapping[Stage, Twins], axis: IterDomain) -> dict[Stage, int]:
    """Return limits to inlining that hoist out of the loop `axis` every stage that does not vary along it."""
    return {s: s.loop.index(ours[axis]) for s, ours in twins.items() if axis in ours and ours[axis].broadcast}
