"""Recognizes the same space in each layer of a model, for much less than dissolving it would cost."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from fusile.ir.ops import Op, Tensor
from fusile.space.body import Body, Term
from fusile.space.space import Space

_patterns: WeakKeyDictionary[Body, tuple[Hashable, list[Tensor]]] = WeakKeyDictionary()


def likeness(space: Space, needed: Collection[Tensor]) -> Hashable:
    """Return a value that is equal for two spaces only if they do the same with tensors of the same layouts."""
    numbers: dict[Tensor, int] = {}
    members = []
    for member in space.members:
        if member.body not in _patterns:
            _patterns[member.body] = _pattern(member.body)
        pattern, tensors = _patterns[member.body]
        members.append((pattern, member.position, *(numbers.setdefault(t, len(numbers)) for t in tensors)))
    return space.axes, tuple(members), frozenset(number for t, number in numbers.items() if t in needed)


def _pattern(body: Body) -> tuple[Hashable, list[Tensor]]:
    """Return a row for each op, term and tensor of a body, in which parts are named by their rows, and the tensors."""
    rows: list[tuple[Any, ...]] = []
    places: dict[object, tuple[str, int]] = {}

    def named(part: Any) -> Hashable:
        if isinstance(part, tuple | list | dict):
            return tuple(map(named, part.items() if isinstance(part, dict) else part))
        if not isinstance(part, Op | Term | Tensor):
            return repr(part) if isinstance(part, float) else part
        if part not in places:
            fields = (field.name for field in dataclasses.fields(part) if field.compare and field.name != "name")
            rows.append((type(part), *(named(getattr(part, name)) for name in fields)))
            places[part] = "row", len(rows) - 1
        return places[part]

    roots = named((body.anchor, body.results, body.lookups, body.offsets, body.target))
    return (roots, *rows), [part for part in places if isinstance(part, Tensor)]
