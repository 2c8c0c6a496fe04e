"""A dependency graph that stays in topological order as its nodes are merged (after Pearce and Kelly)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class OrderNode:
    """A step of the program.

    `place` is its position in the order, and `before` and `after` are its direct neighbours.
    """

    place: int
    before: set[OrderNode] = field(default_factory=set)
    after: set[OrderNode] = field(default_factory=set)

    def follow(self, other: OrderNode) -> None:
        if other is not self:
            self.before.add(other)
            other.after.add(self)


def _reach(start: OrderNode, neighbours: Callable[[OrderNode], set[OrderNode]], low: int, high: int) -> set[OrderNode]:
    """Return the steps that `start` leads to, strictly between two places. A merge can affect only these."""
    found: set[OrderNode] = set()
    pending = [start]
    while pending:
        new = {step for step in neighbours(pending.pop()) if low < step.place < high} - found
        found |= new
        pending += new
    return found


def can_merge(first: OrderNode, second: OrderNode) -> bool:
    """Return whether merging makes no cycle: no third step may lie on a path from `first` to the later `second`."""
    return _reach(first, lambda s: s.after, first.place, second.place).isdisjoint(second.before)


def merge(first: OrderNode, second: OrderNode) -> None:
    """Let `first` stand for both steps, and restore the order.

    Of the steps between them, those that `second` depends on move ahead of the merged step, and those that depend on
    `first` move behind it.
    """
    ahead = sorted(_reach(second, lambda s: s.before, first.place, second.place), key=lambda s: s.place)
    behind = sorted(_reach(first, lambda s: s.after, first.place, second.place), key=lambda s: s.place)
    places = sorted(step.place for step in (first, second, *ahead, *behind))
    del places[len(ahead) + 1]
    for step, place in zip((*ahead, first, *behind), places, strict=True):
        step.place = place
    for step in second.before:
        step.after.discard(second)
        first.follow(step)
    for step in second.after:
        step.before.discard(second)
        step.follow(first)
