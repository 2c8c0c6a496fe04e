"""Finds how deeply each tensor can be inlined: how many of its outer loops it may share with its consumers.

The loops that a tensor shares need no storage, so a fully inlined tensor takes one register. Take softmax:

    e = exp(x)                for each row:
    s = sum(e, axis=1)            for each column:  e[column] = exp(x);  s += e[column]
    y = e / s                     for each column:  y = e[column] / s

`e` is read both before and after the row's reduction. To inline it along the row, the sum and the division would have
to share one loop over the columns, but the division needs the finished sum. So the column axis is *unmappable*, and `e`
is inlined only into the loop over rows. It becomes a persistent buffer that holds a whole row.
"""

from collections.abc import Mapping

from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import FRAGMENT, SERIAL, THREADS, TMA, UNROLL, VECTOR, ScheduleState, Stage


class MaxPosCalculator:
    """Answers every question of inlining from one model of the whole fusion.

    A model of one op at a time would miss the exact mappings that were registered against other ops.
    """

    def __init__(self, state: ScheduleState) -> None:
        self.model = IdModel(state)
        self._consumers = {stage: state.consumers(stage) for stage in state}
        self._matching = {stage: self._matching_prefix(stage) for stage in state}

    def max_positions(self, limits: Mapping[Stage, int], *, most: bool = False) -> dict[Stage, int]:
        """Return the deepest legal position of every stage, up to its limit.

        With `most`, return the deepest useful position instead. That stops outside an unrolled loop, so that its loads
        are issued together, and outside trailing broadcasts, which would only repeat the work.
        """
        positions = {}
        for stage, position in self._matching.items():
            position = min(position, limits.get(stage, position))
            if most:
                position = min([position, *(k for k, a in enumerate(stage.loop) if stage.parallel(a) is UNROLL)])
                while position and stage.loop[position - 1].broadcast:
                    position -= 1
            positions[stage] = position
        # A stage that is inlined at some depth joins the loops of all its consumers there into one. Going from the last
        # stage to the first, this stops each stage for which that one loop could not be ordered.
        for depth in range(max(positions.values(), default=0)):
            # For each stage, these stages share its loop at this depth.
            loops = {stage: {stage} for stage in positions}
            for stage in reversed(positions):
                if positions[stage] <= depth:
                    continue
                sharing = {id(loops[c]): loops[c] for c in self._consumers[stage]}.values()
                if len(sharing) > 1 and self._is_unmappable(set().union(*sharing), loops, depth):
                    positions[stage] = depth
                else:
                    joined, *others = (*sharing, {stage})
                    for other in others:
                        joined |= other
                        loops.update(dict.fromkeys(other, joined))
        return positions

    def consumer_position(self, producer: Stage, consumer: Stage) -> int:
        """Return how many of the consumer's loops enclose the producer."""
        shared = zip(producer.loop[: producer.position], consumer.loop, strict=False)
        return max((k + 1 for k, pair in enumerate(shared) if self.model.lines_up(*pair)), default=0)

    def _matching_prefix(self, stage: Stage) -> int:
        """Count the outer loops that line up with every consumer's, up to a reduction, vector, fragment or box.

        A scan also stops just inside its thread-bound loop, because its results are final only after the threads have
        exchanged their totals.
        """
        consumers = self._consumers[stage]
        for position, ours in enumerate(stage.loop):
            if not consumers or ours in stage.reduced or any(position >= len(c.loop) for c in consumers):
                return position
            if position:
                outer = stage.loop[position - 1]
                if stage.parallel(outer) in THREADS and stage.scans(outer):
                    return position
            bindings = {stage.parallel(ours), *(c.parallel(c.loop[position]) for c in consumers)} - {SERIAL}
            if len(bindings) > 1 or bindings & {VECTOR, FRAGMENT, TMA}:
                return position
            if not all(self.model.lines_up(ours, c.loop[position]) for c in consumers):
                return position
        return len(stage.loop) if consumers else 0

    def _is_unmappable(self, inside: set[Stage], loops: Mapping[Stage, set[Stage]], depth: int) -> bool:
        """Return whether the stages `inside` cannot share one loop, because one of them needs that loop to have ended.

        The search starts from the consumers that must wait for the loop's end, such as those of a reduction, and
        follows the data. In softmax it goes from the sum to the division, which is itself inside.
        """
        pending = [c for s in inside for c in self._consumers[s] if c not in inside or self._matching[s] <= depth]
        after: set[Stage] = set()
        while pending:
            if (stage := pending.pop()) in inside:
                return True
            if stage not in after:
                after |= loops[stage]
                pending += (c for member in loops[stage] for c in self._consumers[member])
        return False
