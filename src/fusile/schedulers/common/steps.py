"""Steps that all the automatic schedulers share."""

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
    """A schedule of a segment that issues the loads `early` first, and a reference that has all its axes."""
    s = Schedule(replace(fusion, ops=tuple(sorted(fusion.ops, key=lambda op: op.out not in early))))
    reference = s[widest_op(s.fusion).out]
    for stage in s:
        if len(stage.root) == len(reference.root):
            for ours, theirs in zip(stage.root, reference.root, strict=True):
                if ours.extent is not ONE:
                    s.register(theirs, ours)
    return s, reference


def merged(reference: Stage, axes: Sequence[int]) -> IterDomain:
    """One loop for the given axes of the space."""
    return reference.merge(*(reference.root[axis] for axis in axes))


def cut_vectors(
    s: Schedule, reference: Stage, loops: Sequence[IterDomain], vector_width: int, shifted: bool
) -> tuple[IterDomain, ...]:
    """One loop over all the vectors of `loops`, and one over the lanes of a vector."""
    if not shifted:
        return reference.split(reference.merge(*loops), vector_width)
    offset = row_start(s.fusion) % vector_width
    vectors, inner = reference.split(loops[-1] if offset is ZERO else reference.shift(loops[-1], offset), vector_width)
    return reference.merge(*loops[:-1], vectors), inner


def cut_runs(reference: Stage, axes: Sequence[IterDomain], length: int) -> tuple[IterDomain, list[IterDomain]]:
    """One loop over runs of `length` elements of `axes`, and the loops of a run.

    The axes that fit in a run stay apart, so that what lacks some, as a block's scale does, is computed once.
    """
    *outer, last = axes
    run: list[IterDomain] = []
    while outer and last.extent.value and length % last.extent.value == 0:
        run, length, last = [last, *run], length // last.extent.value, outer.pop()
    if not divides(length, last.extent):
        outer, last = [], reference.merge(*outer, last)
    rest, first = reference.split(last, length)
    return reference.merge(*outer, rest), [first, *run]


def move_run(stage: Stage, run: Sequence[IterDomain]) -> None:
    """A transfer moves all that it has of a run as vectors."""
    stage.bind({stage.merge(*[axis for axis in run if not axis.broadcast] or run[-1:]): VECTOR})


def move_in_vectors(
    s: Schedule,
    twins: Mapping[Stage, Twins],
    run: Sequence[IterDomain],
    unroll: IterDomain,
    early: Collection[Tensor] = (),
) -> None:
    """Memory moves in vectors of the `run`. Streams, and the loads `early`, are loaded a whole `batch` at a time."""
    shape = widest_op(s.fusion).domain
    for transfer in transfers(s.fusion):
        stage = s[transfer.op.out]
        ours = twins.get(stage, {})
        if own := [ours[axis] for axis in run if axis in ours]:
            move_run(stage, own)
        if unroll in ours and transfer.is_load and (transfer.op.domain == shape or transfer.op.out in early):
            stage.bind({ours[unroll]: UNROLL})


def hoisted(twins: Mapping[Stage, Twins], axis: IterDomain) -> dict[Stage, int]:
    """Limits to inlining that keep out of the loop `axis` what is the same in each of its turns."""
    return {s: s.loop.index(ours[axis]) for s, ours in twins.items() if axis in ours and ours[axis].broadcast}
