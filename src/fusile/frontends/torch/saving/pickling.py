"""Pickles Fusile's IR. A new op, plan or table of the IR needs no code here.

Objects that are compared by identity keep that meaning. A constant of a module, such as the combiner `SUM` or a row of
the table `FUNCTIONS`, is saved as its name. Integer expressions intern themselves as they are loaded.
"""

import copyreg
import hashlib
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import fusile.version
from fusile.gc_pause import gc_paused
from fusile.options import Options
from fusile.torch_api.saving.pickling import TorchPickler


def hash_source(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".cuh", ".h", ".cpp"):
            digest.update(f"{path.relative_to(root)} {hashlib.sha256(path.read_bytes()).hexdigest()}".encode())
    return digest.hexdigest()


# Only the same source can load a pickle. It is read on import, so that a later edit does not pass for the running code.
SOURCE_DIGEST = hash_source(Path(fusile.version.__file__).parent)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    with gc_paused():
        _Pickler(file).dump(value)
    return file.getvalue()


def loads(content: bytes, reproduce: Callable[[], str] = str) -> Any:
    """Unpickle trusted bytes. Each `Options` among them gets `reproduce`, which belongs to the process."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return partial(found, reproduce) if found is _options else found

    with gc_paused():
        return Unpickler(io.BytesIO(content)).load()


class _Pickler(TorchPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._constants = _constants()

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        derived = _derived_attributes(kind)
        if derived is None:
            return NotImplemented if kind.__module__.startswith("fusile.") else super().reducer_override(obj)
        if name := self._constants.get(id(obj)):
            return _constant, name
        if kind is Options:
            return _options, ({f.name: getattr(obj, f.name) for f in fields(obj) if f.name != "reproduce"},)
        if not derived:
            return NotImplemented
        state = {name: value for name, value in list(vars(obj).items()) if name not in derived}
        return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]


@cache
def _derived_attributes(kind: Any) -> frozenset[str] | None:
    """Return the cached properties of one of Fusile's dataclasses, or None for any other type.

    They are not saved, since some are large, and a fusion's identity holds a hash that is valid in one process only.
    """
    if not is_dataclass(kind) or not kind.__module__.startswith("fusile."):
        return None
    members = (item for base in kind.__mro__ for item in vars(base).items())  # type: ignore[union-attr]
    return frozenset(name for name, member in members if isinstance(member, cached_property))


def _constants() -> dict[int, tuple[Any, ...]]:
    """Map the identity of each constant of the IR to its module, its name, and its key if it is a row of a table."""
    found: dict[int, tuple[Any, ...]] = {}
    for module in [name for name in list(sys.modules) if name.startswith("fusile.")]:
        for name, value in vars(sys.modules[module]).items():
            if not name.isupper():
                continue
            found.setdefault(id(value), (module, name))
            if isinstance(value, dict):
                for key in (key for key in value if isinstance(key, str)):
                    found.setdefault(id(value[key]), (module, name, key))
    return found


def _constant(module: str, name: str, key: str | None = None) -> Any:
    value = getattr(importlib.import_module(module), name)
    return value if key is None else value[key]


def _options(reproduce: Callable[[], str], values: dict[str, Any]) -> Options:
    return Options(**values, reproduce=reproduce)
