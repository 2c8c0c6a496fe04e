"""Tells whether two pieces of IR are the same program, and so can share a kernel.

The comparison walks the fields of the IR's dataclasses, so a field that is added to an op is part of its identity
from the start. Only a field that is declared with `compare=False`, such as an op's source line, is left out.
"""

import dataclasses
from functools import cache
from typing import Any

from fusile.ir.combiners import Combiner
from fusile.ir.functions import Function
from fusile.ir.ops import Tensor


class Identity:
    """A hashable value that is equal for IR of the same structure. Its text can serve as a key on disk."""

    def __init__(self, *parts: object) -> None:
        self._tensors: dict[Tensor, int] = {}
        self._key = self._flatten(parts)
        self._hash = hash(self._key)
        self._tensors.clear()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Identity) and self._key == other._key)

    def __repr__(self) -> str:
        return repr(self._key)

    def _flatten(self, part: Any) -> object:
        if isinstance(part, tuple):
            return tuple(map(self._flatten, part))
        if isinstance(part, float):
            return repr(part)  # As text, the two zeros differ, and NaN equals itself.
        if isinstance(part, Tensor):
            if part in self._tensors:
                return "tensor", self._tensors[part]
            self._tensors[part] = len(self._tensors)
        kind: Any = type(part)
        names = _compared_fields(kind)
        if names is None:  # Integer expressions and the rows of tables are interned, so they stand for themselves.
            return part
        return kind.__name__, *[self._flatten(getattr(part, name)) for name in names]


@cache
def _compared_fields(kind: Any) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind) or kind in (Function, Combiner):
        return None
    return tuple(field.name for field in dataclasses.fields(kind) if field.compare)
