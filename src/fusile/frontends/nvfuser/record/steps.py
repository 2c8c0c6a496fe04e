"""Represents a definition as data: the list of the calls that the user made, in order."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fusile.distributed.mesh import DeviceMesh, Sharding
from fusile.frontends.nvfuser.record.declared import Declared
from fusile.frontends.nvfuser.schedule.placement import Placement
from fusile.ir.ops import Origin, leaves, map_leaves

Place = tuple[int, int]  # an input, and one of its axes
# For each tensor with an allocation domain, this gives its axes from slowest to fastest, or None if strides cannot
# express that domain.
Orders = Mapping["Name", tuple[int, ...] | None]


class Name:
    """A `Name` is the handle that a step returns and later steps take. Each translation gives it a new value."""

    _name: str

    def __repr__(self) -> str:
        return self._name


class Kind(enum.Enum):
    INPUT = enum.auto()
    MATH = enum.auto()
    OUTPUT = enum.auto()
    SCHEDULE = enum.auto()
    QUERY = enum.auto()  # reads the schedule without changing it


@dataclass(frozen=True, eq=False)
class DefinitionStep:
    kind: Kind
    text: str  # the line of Python that repeats the call
    function: Callable[..., Any]  # takes an OpContext, a Translation or a schedule, and then the arguments
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any  # names, nested as the function nests their values
    origin: Origin

    def take(self, context: object, values: Mapping[Name, Any]) -> Any:
        """Call the step's function, with the current value of each name among its arguments."""
        args, kwargs = map_leaves(lambda x: values[x] if isinstance(x, Name) else x, (self.args, dict(self.kwargs)))
        return self.function(context, *args, **kwargs)

    def pairs(self, result: Any) -> list[tuple[Name, Any]]:
        found = zip(leaves(self.results), leaves(result), strict=True)
        return [(name, value) for name, value in found if isinstance(name, Name)]


def needed(steps: Sequence[DefinitionStep]) -> list[DefinitionStep]:
    """Return the steps without the math and the queries whose results nothing uses."""
    wanted: set[Name] = set()
    kept = []
    for step in reversed(steps):
        results = set(names_in(step.results))
        if step.kind not in (Kind.MATH, Kind.QUERY) or not wanted.isdisjoint(results):
            wanted -= results
            wanted.update(names_in((step.args, dict(step.kwargs))))
            kept.append(step)
    return kept[::-1]


def names_in(tree: Any) -> Iterable[Name]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Name))


@dataclass(frozen=True, eq=False)
class Definition:
    steps: tuple[DefinitionStep, ...]
    inputs: tuple[tuple[Name, Declared], ...]
    orders: Orders
    ties: tuple[tuple[Place, Place | int], ...]  # sizes that an op needs to be equal
    keyed: frozenset[int]  # the scalar inputs whose values decide shapes, or go to a library
    placements: Mapping[Name, Placement] = field(default_factory=dict)
    binds_threads: bool = False  # known only if there are placements

    def sharding_of(self, name: Name) -> Sharding | None:
        return self.placements.get(name, Placement()).sharding

    @cached_property
    def meshes(self) -> tuple[DeviceMesh, ...]:
        return tuple(dict.fromkeys(p.sharding.mesh for p in self.placements.values() if p.sharding))

    @cached_property
    def math(self) -> tuple[DefinitionStep, ...]:
        return tuple(step for step in self.steps if step.kind not in (Kind.SCHEDULE, Kind.QUERY))

    @cached_property
    def structure(self) -> str:
        """Return a key that is equal for definitions with the same inputs and math, whatever their loops."""
        return f"{[step.text for step in self.math]} {self.inputs} {self.orders} {self.placements}"
