"""Replaces parts of PyTorch for one thread, and notices when PyTorch no longer uses a replaced part.

PyTorch's modules and classes are shared by all threads, and before 2.13 so is its configuration. A patch therefore
installs a stand-in that looks at the calling thread. Inside `applied`, that thread gets the replacement, and every
other thread gets the original. The stand-in is removed when the last thread has left.

    with applied(Hook(partitioners, "choose_saved_values_set", choose)) as scope:
        partition(graph)
    scope.require_use()  # raises unless PyTorch called the hook
"""

import threading
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch

from fusile.errors import CompileError

NEWEST_TESTED_PYTORCH = (2, 14)

Site = tuple[Any, str]  # a module or a class, and the name of one of its attributes


def _always() -> bool:
    return True


@dataclass(frozen=True)
class Patch(ABC):
    owner: Any
    name: str
    replacement: Callable[..., Any]
    is_needed: Callable[[], bool] = _always  # asked afterwards: whether PyTorch should have used the patch

    @property
    def site(self) -> Site:
        return self.owner, self.name

    @abstractmethod
    def stand_in(self) -> Any:
        """Return what is installed at the site. It serves all threads, so it asks each for its own replacement."""


class Hook(Patch):
    """Replaces a function or a method. The replacement is called with the original, and then the arguments."""

    def stand_in(self) -> Any:
        site, original = self.site, getattr(self.owner, self.name)

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            replacement = _replacement_at(site)
            return replacement(original, *args, **kwargs) if replacement else original(*args, **kwargs)

        return call


class Attribute(Patch):
    """Replaces an attribute of a class's instances. The replacement is called with an instance and the true value."""

    def stand_in(self) -> Any:
        site, name = self.site, self.name

        def read(instance: Any) -> Any:
            stored = vars(instance)
            value = stored[name] if name in stored else instance.__getattr__(name)
            replacement = _replacement_at(site)
            return replacement(instance, value) if replacement else value

        def write(instance: Any, value: Any) -> None:
            vars(instance)[name] = value

        return property(read, write)


def setting(config: Any, name: str, value: Any, is_needed: Callable[[], bool] = _always) -> Patch:
    """Return a patch that sets an entry of a config module, each of which is the only instance of its class."""
    getattr(config, name)  # raises if PyTorch has dropped the entry
    return Attribute(type(config), name, lambda _config, _configured: value, is_needed)


@dataclass
class Scope:
    """A `Scope` holds the patches that one thread has applied, and the sites at which PyTorch has used them."""

    patches: dict[Site, Patch] = field(default_factory=dict)
    used: set[Site] = field(default_factory=set)

    def require_use(self) -> None:
        """Raise if PyTorch went around a patch, since the fault that the patch prevents may then be in the result."""
        for site, patch in self.patches.items():
            if site not in self.used and patch.is_needed():
                raise CompileError(
                    f"PyTorch {torch.__version__} no longer uses {patch.owner.__name__}.{patch.name}, which Fusile "
                    "patches to get right results. Use a version of PyTorch that this version of Fusile supports."
                )


class _Thread(threading.local):
    scope = Scope()


_thread = _Thread()
_lock = threading.Lock()
_users: Counter[Site] = Counter()
_originals: dict[Site, Any] = {}  # None where the owner itself had no such attribute


@contextmanager
def applied(*patches: Patch) -> Iterator[Scope]:
    """Apply exactly these patches to the calling thread. Those of an enclosing `applied` are suspended."""
    outer = _thread.scope
    with ExitStack() as stack:
        for patch in patches:
            _install(patch)
            stack.callback(_uninstall, patch)
        _thread.scope = Scope({patch.site: patch for patch in patches})
        try:
            yield _thread.scope
        finally:
            _thread.scope = outer


@cache
def warn_of_untested_pytorch() -> None:
    """Warn once in a process if PyTorch is newer than any that the patches were tested with."""
    major, minor = map(int, torch.__version__.split(".")[:2])
    if (major, minor) > NEWEST_TESTED_PYTORCH:
        newest = ".".join(map(str, NEWEST_TESTED_PYTORCH))
        warnings.warn(
            f"Fusile is tested with PyTorch up to {newest}, and this is {torch.__version__}. It relies on PyTorch's "
            "internals, so compare your results with eager's, or upgrade Fusile.",
            stacklevel=1,
        )


def _replacement_at(site: Site) -> Callable[..., Any] | None:
    scope = _thread.scope
    if (patch := scope.patches.get(site)) is None:
        return None
    scope.used.add(site)
    return patch.replacement


def _install(patch: Patch) -> None:
    with _lock:
        if not _users[patch.site]:
            stand_in = patch.stand_in()
            _originals[patch.site] = vars(patch.owner).get(patch.name)
            setattr(patch.owner, patch.name, stand_in)
        _users[patch.site] += 1


def _uninstall(patch: Patch) -> None:
    with _lock:
        _users[patch.site] -= 1
        if _users[patch.site]:
            return
        original = _originals.pop(patch.site)
        if original is None:
            delattr(patch.owner, patch.name)
        else:
            setattr(patch.owner, patch.name, original)
