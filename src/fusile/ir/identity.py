"""Tells whether two pieces of IR are the same program, and so can share a kernel.

The comparison walks the fields of the IR's dataclasses, so a field that is added to an op is part of its identity
from the start. Only a field that is declared with `compare=False`, such as an op's source line, is left out.
"""

import dataclasses
from collections.abc import Hashable
from functools import cache
from typing import Any, cast

from fusile.ir.combiners import Combiner
from fusile.ir.functions import Function
from fusile.ir.ops import Tensor


def flattened(parts: tuple[object, ...], ignored: str = "") -> tuple[Hashable, list[Tensor]]:
    """Return a value that is equal for IR of the same structure, and its tensors in order of appearance.

    No field with the name `ignored` counts. An object that is met again, as in a DAG, is named by its number.
    """
    numbers: dict[object, int] = {}

    def flatten(part: Any) -> Hashable:
        if isinstance(part, tuple | list | dict):
            return tuple(map(flatten, part.items() if isinstance(part, dict) else part))
        if isinstance(part, float):
            return repr(part)  # As text, the two zeros differ, and NaN equals itself.
        kind: Any = type(part)
        names = _compared_fields(kind, ignored)
        if names is None:  # Integer expressions and the rows of tables are interned, so they stand for themselves.
            return cast("Hashable", part)
        if kind.__eq__ is object.__eq__:
            if part in numbers:
                return "again", numbers[part]
            numbers[part] = len(numbers)
        return kind.__name__, *[flatten(getattr(part, name)) for name in names]

    return flatten(parts), [part for part in numbers if isinstance(part, Tensor)]


class Identity:
    """A hashable value that is equal for IR of the same structure. Its text can serve as a key on disk."""

    def __init__(self, *parts: object) -> None:
        self._key = flattened(parts)[0]
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Identity) and self._key == other._key)

    def __repr__(self) -> str:
        return repr(self._key)


@cache
def _compared_fields(kind: Any, ignored: str) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind) or kind in (Function, Combiner):
        return None
    return tuple(field.name for field in dataclasses.fields(kind) if field.compare and field.name != ignored)
