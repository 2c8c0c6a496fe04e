"""How many of its loops a tensor may share with its consumers."""

from collections.abc import Mapping

from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import FRAGMENT, SERIAL, THREADS, UNROLL, VECTOR, ScheduleState, Stage


class MaxPosCalculator:
    """Answers every question of inlining from one model of the whole fusion.

    A model of one op at a time would miss the exact mappings that were registered against other ops.
    """

    def __init__(self, state: ScheduleState) -> None:
        self.model = IdModel(state)
        self._consumers = {stage: state.consumers(stage) for stage in state}
        self._matching = {stage: self._matching_prefix(stage) for stage in state}

    def max_positions(self, limits: Mapping[Stage, int], *, most: bool = False) -> dict[Stage, int]:
        """The deepest legal position of every stage, up to its limit.

        With `most`, the deepest useful one: an unrolled loop batches its work, and a trailing broadcast
        would only repeat it.
        """
        positions = {}
        for stage, position in self._matching.items():
            position = min(position, limits.get(stage, position))
            if most:
                position = min([position, *(k for k, a in enumerate(stage.loop) if stage.parallel(a) is UNROLL)])
                while position and stage.loop[position - 1].broadcast:
                    position -= 1
            positions[stage] = position
        for depth in range(max(positions.values(), default=0)):
            loops = {stage: {stage} for stage in positions}  # the stages in each stage's loop at this depth
            for stage in (stage for stage in reversed(positions) if positions[stage] > depth):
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
        """How many of the consumer's loops hold the producer."""
        shared = zip(producer.loop[: producer.position], consumer.loop, strict=False)
        return max((k + 1 for k, pair in enumerate(shared) if self.model.lines_up(*pair)), default=0)

    def _matching_prefix(self, stage: Stage) -> int:
        """The loops that line up with every consumer's, up to the first that reduces, or is a vector or a fragment.

        A scan's results are final only once its threads have met, after the loops inside theirs.
        """
        consumers = self._consumers[stage]
        for position, ours in enumerate(stage.loop):
            if not consumers or ours in stage.reduced or any(position >= len(c.loop) for c in consumers):
                return position
            if position and stage.parallel(outer := stage.loop[position - 1]) in THREADS and stage.scans(outer):
                return position
            bindings = {stage.parallel(ours), *(c.parallel(c.loop[position]) for c in consumers)} - {SERIAL}
            if len(bindings) > 1 or bindings & {VECTOR, FRAGMENT}:
                return position
            if not all(self.model.lines_up(ours, c.loop[position]) for c in consumers):
                return position
        return len(stage.loop) if consumers else 0

    def _is_unmappable(self, inside: set[Stage], loops: Mapping[Stage, set[Stage]], depth: int) -> bool:
        """Whether one loop around all of `inside` would need a result that it yields only once it has ended.

        So it is for an axis that is needed both inside a reduction and after it, which makes a persistent buffer.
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
