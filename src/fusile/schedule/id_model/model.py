"""`IdModel`, which has six graphs over the axes of a whole fusion. Each is a different sense of "the same axis".

Propagation uses BROADCAST, inlining uses PERMISSIVE, and indexing uses ALMOST_EXACT. All three extend EXACT. LOOP says
which axes have become one loop, and IEL serves loop promotion.
"""

from collections.abc import Iterator
from functools import cache, cached_property

from fusile.errors import ScheduleError
from fusile.ir.expr import ONE
from fusile.schedule.domain import IterDomain, Merge, history
from fusile.schedule.id_model.graph import Graph
from fusile.schedule.id_model.promotion import promote_loops
from fusile.schedule.stage import ScheduleState, Stage, axis_pairs


class IdModel:
    """Describes one state of a schedule. Each graph is built when it is first asked for.

    Only LOOP, IEL and the promotions depend on inline positions.
    """

    def __init__(self, state: ScheduleState) -> None:
        self.state = state
        self._loop_axes = [axis for stage in state for axis in stage.axes()]
        self._ends = [axis for stage in state for axis in (*stage.loop, *(stage.allocation or ()))]
        self._known_roots: dict[IterDomain, list[IterDomain]] = {}
        self.transforms = history(self._ends)
        self._pairs = [pair for producer, consumer in self._edges() for pair in axis_pairs(producer, consumer)]

    def _edges(self) -> Iterator[tuple[Stage, Stage]]:
        return ((producer, consumer) for consumer in self.state for producer in self.state.producers(consumer))

    @cached_property
    def exact(self) -> Graph:
        """Group the axes that have the same extent and the same index. A broadcast never maps to a real axis."""
        graph = Graph([*self._loop_axes, *self._ends, *(a for t in self.transforms for a in t.inputs + t.outputs)])
        for a, b in [*self._pairs, *self.state.registered]:
            if a.broadcast == b.broadcast:
                graph.unite(a, b)
        graph.close(self.transforms)
        for stage in self.state:
            for axes in stage.root, {a for axis in stage.loop for a in axis.descent}:
                real = [axis for axis in axes if not axis.broadcast]
                if len(set(map(graph.find, real))) < len(real):
                    twins = sorted({str(a) for a in real for b in real if a is not b and graph.same(a, b)})
                    raise ScheduleError(f"the axes {' and '.join(twins)} of {stage} map to each other, as in x + x.T")
        return graph

    @cached_property
    def almost_exact(self) -> Graph:
        """Extend EXACT through splits and merges whose other axis has one element. The promoted axes are included."""
        graph, transforms = self.exact.copy(), history([*self._ends, *self.promotions.values()])
        for t in transforms:
            real = [axis for axis in (*t.inputs, *t.outputs) if axis.extent is not ONE]
            if len(real) == 2 and len(t.inputs + t.outputs) == 3 and real[0].extent is real[1].extent:
                graph.unite(*real)
        return graph.close(transforms)

    @cached_property
    def broadcast(self) -> Graph:
        """Extend EXACT by mapping each broadcast to the real axis that resolves it."""
        return self.exact.coarsened((p for p in self._pairs if p[0].broadcast != p[1].broadcast), self.transforms)

    @cached_property
    def permissive(self) -> Graph:
        """Extend BROADCAST by mapping the merge of a broadcast and a real axis to that real axis."""
        merges = [t for t in self.transforms if isinstance(t.rule, Merge)]
        mixed = [t for t in merges if t.inputs[0].broadcast != t.inputs[1].broadcast]
        pairs = ((axis, t.outputs[0]) for t in mixed for axis in t.inputs if not axis.broadcast)
        return self.broadcast.coarsened(pairs, self.transforms)

    def lines_up(self, producer: IterDomain, consumer: IterDomain) -> bool:
        """Return whether a loop over the consumer's axis can serve as the loop over the producer's.

        PERMISSIVE alone maps too much: a row and a column that each merged with a broadcast end up in one group. So the
        producer's axis must also be made of the consumer's roots, in the same order.
        """
        if self.exact.same(producer, consumer):
            return True
        # Each `in` below consumes this iterator, which makes the test one for a subsequence.
        remaining = iter(self._roots(consumer))
        return self.permissive.same(producer, consumer) and all(root in remaining for root in self._roots(producer))

    def correspond(self, a: IterDomain, b: IterDomain) -> bool:
        return self.lines_up(a, b) or self.lines_up(b, a)

    def _roots(self, axis: IterDomain) -> list[IterDomain]:
        if axis not in self._known_roots:
            self._known_roots[axis] = [self.broadcast.find(a) for a in axis.descent if not a.parents]
        return self._known_roots[axis]

    @cached_property
    def loop(self) -> Graph:
        """Group each inlined axis with the consumer's axis whose loop it shares.

        A group is a loop, so there is no closure.
        """
        graph, group = Graph(self._loop_axes), {axis: self.permissive.find(axis) for axis in self._loop_axes}

        @cache
        def lineage_by_group(axis: IterDomain) -> dict[IterDomain, list[IterDomain]]:
            found: dict[IterDomain, list[IterDomain]] = {}
            for a in axis.descent:
                found.setdefault(group[a], []).append(a)
            return found

        for producer, consumer in self._edges():
            tried = set()
            for ours, theirs in zip(producer.loop[: producer.position], consumer.loop, strict=False):
                graph.unite(theirs, ours)
                candidates = lineage_by_group(theirs)
                for a in ours.descent:
                    for b in candidates.get(group[a], ()):
                        if (a, b) not in tried and not graph.same(a, b) and self.lines_up(a, b):
                            graph.unite(b, a)
                        tried.add((a, b))
        return graph

    @cached_property
    def iel(self) -> Graph:
        """Return the intersection of EXACT and LOOP."""
        graph = Graph(self._loop_axes)
        first: dict[tuple[IterDomain, IterDomain], IterDomain] = {}
        for axis in self._loop_axes:
            graph.unite(first.setdefault((self.exact.find(axis), self.loop.find(axis)), axis), axis)
        return graph

    @cached_property
    def promotions(self) -> dict[IterDomain, IterDomain]:
        """Map the LOOP group of each loop axis to the axis that gives the loop its extent."""
        return promote_loops([a for stage in self.state for a in stage.loop], self.exact, self.loop, self.iel)

    def promoted(self, axis: IterDomain) -> IterDomain:
        return self.promotions[self.loop.find(axis)]
