"""Finds the loops that each stage runs in, the element that it computes there, and the predicate that guards it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

from fusile.errors import ScheduleError
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, conjuncts, index, less, maximum, product, within
from fusile.ir.ops import Reduce
from fusile.kernel_ir.kernel import place
from fusile.lower.indexer import Indexer
from fusile.schedule.domain import IterDomain
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import CONCURRENT, GRID, SERIAL, Parallel, Stage


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop of the kernel, which is one group of the IdModel's LOOP graph."""

    axis: IterDomain  # This is the promoted axis, which gives the extent.
    parallel: Parallel
    var: Expr  # This is zero if there is nothing to loop over.


@dataclass(frozen=True, eq=False)
class Nest:
    """The loops around one stage, the outermost first."""

    stage: Stage
    loops: tuple[Loop, ...]
    indexer: Indexer

    def at(self, axes: tuple[IterDomain, ...]) -> tuple[Expr, ...]:
        found = tuple(i for axis in axes if (i := self.indexer.get(axis)) is not None)
        if len(found) < len(axes):
            raise ScheduleError(f"the loops of {self.stage} do not reach all of its axes {list(axes)}")
        return found

    @cached_property
    def position(self) -> tuple[Expr, ...]:
        """Return the op's position in its root domain."""
        return self.at(self.stage.root)

    @cached_property
    def element(self) -> tuple[Expr, ...]:
        """Return the element of the result that the position belongs to."""
        return self.at(self.stage.logical)

    @cached_property
    def reducing(self) -> tuple[Loop, ...]:
        return tuple(loop for loop, axis in zip(self.loops, self.stage.loop, strict=True) if axis in self.stage.reduced)

    @cached_property
    def element_vars(self) -> frozenset[Var]:
        return frozenset(v for i in self.element for v in i.vars)

    @cached_property
    def predicate(self) -> Expr:
        """Return the condition that the position is in bounds."""
        used = {v for i in self.position + self.element for v in i.vars}
        return self._exists(self.stage.root, used | {loop.var for loop in self.reducing})

    @cached_property
    def element_predicate(self) -> Expr:
        """Return the condition that the element is in bounds.

        A partial result exists even if it has nothing to combine.
        """
        reduces = isinstance(self.stage.op, Reduce)
        return self._exists(self.stage.logical, set(self.element_vars)) if reduces else self.predicate

    def _exists(self, domain: tuple[IterDomain, ...], needed: set[Expr]) -> Expr:
        """Return the condition that the loops, and the axes made from `domain`, are in bounds.

        A loop that is not `needed` only repeats the same work for a consumer, and any of its iterations may be the one
        that counts. So a bound that depends on such a loop is replaced by the bounds of `domain` itself.
        """
        find = self.indexer.find
        ours = set(map(find, domain))
        for t in self.indexer.own:
            if not ours.isdisjoint(map(find, t.inputs)):
                ours.update(map(find, t.outputs))
        checks = [c for a, c in self.indexer.checks.items() if c is not TRUE and ours & set(map(find, a.lineage))]
        kept = [c for check in checks for c in conjuncts(check) if c.vars - c.sizes <= needed]
        if product(kept) is not product(checks):
            kept += (within(i, axis.extent) for axis, i in zip(domain, self.at(domain), strict=True))
        return product([*kept, *(less(loop.var, loop.axis.extent) for loop in self.loops if loop.var in needed)])


def variables(loops: Iterable[Loop]) -> tuple[Var, ...]:
    return tuple(x.var for x in loops if isinstance(x.var, Var))


def plan_loops(model: IdModel) -> tuple[dict[Stage, Nest], dict[Parallel, Expr]]:
    """Return the nest of every stage, and the extents of the grid and the block."""
    bindings = _bindings(model)
    extents = {}
    for parallel in CONCURRENT:
        bound = [model.promoted(group).extent for group, how in bindings.items() if how is parallel]
        # Duplicates are dropped, since each could double the expression.
        extents[parallel] = reduce(maximum, dict.fromkeys(bound), ONE)
        if parallel not in GRID and extents[parallel].value is None:
            raise ScheduleError(f"an axis bound to {parallel.value} needs a constant extent, not {extents[parallel]}")

    loops: dict[IterDomain, Loop] = {}
    indexers: dict[object, Indexer] = {}  # Stages with equivalent loops share an indexer, to save compile time.
    find, reshapes = model.almost_exact.find, any(t.reshapes for t in model.transforms)
    nests = {}
    for stage in model.state:
        for depth, group in enumerate(map(model.loop.find, stage.loop)):
            if group not in loops:
                axis, how = model.promoted(group), bindings.get(group, SERIAL)
                var = place(how, extents[how]) if how in CONCURRENT else index(f"i{depth}", axis.extent)
                loops[group] = Loop(axis, how, ZERO if axis.broadcast else var)
        ours = tuple(loops[model.loop.find(axis)] for axis in stage.loop)
        _check(stage, ours, model)
        own = stage.transforms() if reshapes else []
        key = *((model.exact.find(loop.axis), loop.var) for loop in ours), *own
        if key not in indexers:
            indexers[key] = Indexer([(loop.axis, loop.var) for loop in ours], find, own)
        nests[stage] = Nest(stage, ours, indexers[key])
    return nests, extents


def _bindings(model: IdModel) -> dict[IterDomain, Parallel]:
    """Return the binding of each loop, which all the stages that share it must agree on."""
    found: dict[IterDomain, Parallel] = {}
    for stage in model.state:
        for axis, how in stage.bindings.items():
            if (other := found.setdefault(model.loop.find(axis), how)) is not how:
                raise ScheduleError(f"{axis} of {stage} is bound to {how.value}, but shares a loop with {other.value}")
    return found


def _check(stage: Stage, loops: tuple[Loop, ...], model: IdModel) -> None:
    real = [loop for loop in loops if isinstance(loop.var, Var)]
    if len({loop.var for loop in real}) < len(real) or len({model.exact.find(x.axis) for x in real}) < len(real):
        raise ScheduleError(f"inlining leaves two loops of {stage} on the same axis, threads or blocks")
    for axis, loop in zip(stage.loop, loops, strict=True):
        if axis in stage.reduced and not model.almost_exact.same(axis, loop.axis):
            raise ScheduleError(f"{stage} reduces over {axis}, but shares that loop with the larger {loop.axis}")
