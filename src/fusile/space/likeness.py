"""Recognizes the same space in each layer of a model, for much less than dissolving it would cost."""

from collections.abc import Collection, Hashable
from weakref import WeakKeyDictionary

from fusile.ir.identity import flattened
from fusile.ir.ops import Tensor
from fusile.space.body import Body
from fusile.space.space import Space

_patterns: WeakKeyDictionary[Body, tuple[Hashable, list[Tensor]]] = WeakKeyDictionary()


def likeness(space: Space, needed: Collection[Tensor]) -> Hashable:
    """Return a value that is equal for two spaces only if they do the same with tensors of the same layouts."""
    numbers: dict[Tensor, int] = {}
    members = []
    for member in space.members:
        if (body := member.body) not in _patterns:
            parts = body.anchor, body.results, body.lookups, body.offsets, body.target
            _patterns[body] = flattened(parts, ignored="name")
        pattern, tensors = _patterns[body]
        members.append((pattern, member.position, *(numbers.setdefault(t, len(numbers)) for t in tensors)))
    return space.axes, tuple(members), frozenset(number for t, number in numbers.items() if t in needed)
