"""Keeps compiled functions in the disk cache, so that a second process needs only Dynamo's trace.

An entry is written when one of the function's graphs has run for the first time: once after the forward pass, and again
after the backward pass. Each entry is complete by itself, so it does not matter which of several processes writes last.

The key is a hash of all that the compiled function depends on. A function for which that cannot be said, or which
cannot be pickled, is simply compiled in every process.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fusile import cache
from fusile.errors import FusileError, ToolchainError
from fusile.frontends.torch.origins import origin_of
from fusile.frontends.torch.saving import pickling
from fusile.frontends.torch.saving.function import SavedFunction
from fusile.frontends.torch.workarounds.dynamo_graph import all_nodes
from fusile.options import Options
from fusile.pipeline import planned_device
from fusile.targets.cuda import nvrtc
from fusile.targets.cuda.driver import Gpu
from fusile.torch_api import tracing
from fusile.torch_api.saving import fingerprints, floats, shipping
from fusile.torch_api.saving.guards import GuardWatch, SizeGuards, describe_sizes

_log = logging.getLogger("fusile.cache")


@dataclass(frozen=True)
class _Stored:
    guards: SizeGuards
    function: bytes  # This is unpickled only if the guards hold.


@dataclass(frozen=True)
class _Restart:
    """This entry says that tracing the graph would only find that these floats must be constants."""

    floats: list[str]


class CacheSlot:
    """A `CacheSlot` is the place of one of Dynamo's graphs in the cache. Make it before the graph is changed."""

    def __init__(self, gm: GraphModule, inputs: list[Any], options: Options) -> None:
        self._options = options
        common = _digest(_describe(gm, inputs, options))
        # Dynamic sizes of the same magnitude share an entry. If they fail its guards, they get an entry of their own.
        self._names = list(dict.fromkeys(_digest([common, *describe_sizes(exact)]) for exact in (False, True)))
        self._name = self._names[0]
        self._has_a_gpu = any(device.type == "cuda" for device in fingerprints.devices_of(gm))
        self._watch = GuardWatch()

    @staticmethod
    def find(gm: GraphModule, inputs: list[Any], options: Options) -> "CacheSlot | None":
        """Return the graph's slot, or None if it must not be cached."""
        if options.check or options.dump or options.pinned_plans:
            return None
        if not cache.keeps_graphs() or not fingerprints.is_caching_on():
            return None
        try:
            return CacheSlot(gm, inputs, options)
        except (fingerprints.UndescribableError, ToolchainError) as error:
            _log.info("A graph is not cached, because of %s", error)
            return None

    def load(self, gm: GraphModule) -> Callable[..., Any] | None:
        """Return the compiled function if the cache has it, and give Dynamo the guards that it relies on."""
        for name in self._names:
            self._name = name
            entry = cache.load("graph", [name]) or self._shipped()
            head = entry and _attempt(partial(pickling.loads, entry))
            if not entry or not head:
                break
            if isinstance(head, _Restart):
                self._ship(entry)
                floats.restart_with_constant_floats(head.floats)
            if not head.guards.hold():
                continue
            function = _attempt(partial(pickling.loads, head.function, self._options.reproduce))
            run: Callable[..., Any] | None = function and _attempt(partial(function.rebuilt, gm))
            if not run or not head.guards.install():
                break
            _log.info("A graph is loaded from the entry %s", name)
            self._ship(entry)
            function.compiler.after_first_run = partial(self._store_function, head.guards, function)
            return run
        _log.info("A graph is compiled, because the cache lacks the entry %s", self._name)
        return None

    @contextmanager
    def noting_restart(self) -> Iterator[None]:
        """Compile inside this context. If AOTAutograd sends the graph back to Dynamo, that is stored as its entry."""
        try:
            yield
        except Exception as error:
            if floats.asks_for_constant_floats(error):
                self._store(pickling.dumps(_Restart(floats.constant_floats())))
            raise

    def keep(self, function: SavedFunction) -> None:
        """Have a function that was just compiled stored whenever one of its graphs has first run."""
        try:
            function.compiler.after_first_run = partial(self._store_function, self._watch.added(), function)
        except FusileError as error:
            _log.info("A graph is not cached, because %s", error)

    def _store_function(self, guards: SizeGuards, function: SavedFunction) -> None:
        if self._has_a_gpu and torch.cuda.is_current_stream_capturing():
            return  # Pickling a constant would copy it from the GPU, which ends a CUDA graph's capture.
        try:
            entry = pickling.dumps(_Stored(guards, pickling.dumps(function)))
        except Exception as error:
            _log.info("A graph is not cached, because it could not be pickled: %r", error)
            return
        self._store(entry)

    def _store(self, entry: bytes) -> None:
        cache.store("graph", [self._name], entry)
        self._ship(entry)

    def _ship(self, entry: bytes) -> None:
        shipping.record_artifact(self._name, cache.sealed(self._name, entry))

    def _shipped(self) -> bytes | None:
        """Return the entry that `load_cache_artifacts` has brought, and copy it into the cache.

        If there are several, the longest has the most compiled graphs.
        """
        entry = max(cache.unsealed_files(shipping.artifact_folder(self._name), self._name), key=len, default=None)
        if entry is not None:
            cache.store("graph", [self._name], entry)
        return entry


def _attempt(step: Callable[[], Any]) -> Any:
    """Take a step of loading an entry. If it fails, return None, so that the graph is compiled instead."""
    try:
        return step()
    except (ToolchainError, Warning):
        raise
    except Exception as error:
        _log.info("An entry could not be loaded: %r", error)
        return None


def _describe(gm: GraphModule, inputs: list[Any], options: Options) -> Iterator[str]:
    """Yield all that the compiled function depends on, but for its dynamic sizes."""
    yield pickling.SOURCE_DIGEST
    yield repr([(field.name, getattr(options, field.name)) for field in fields(options) if field.compare])
    yield from fingerprints.describe_state()
    # These two also add guards to Dynamo's, as they do when the graph is compiled.
    yield repr((tracing.is_in_forward_mode(), tracing.has_lost_the_sign_of_a_zero()))
    yield repr(floats.constant_floats())
    yield from fingerprints.describe_graph(gm)
    yield from (origin_of(node).line for node in all_nodes(gm))  # Kernels and messages name their source lines.
    held = fingerprints.held_tensors(gm)
    examples = [tracing.example_of(node) for node in gm.graph.find_nodes(op="placeholder")]
    yield from held
    yield from fingerprints.describe_inputs([*held.values(), *inputs], [*held.values(), *examples])
    for device in sorted(fingerprints.devices_of(gm), key=str):
        toolchain = device.type == "cuda" and (Gpu(device.index).device, nvrtc.version())
        yield f"{device} {planned_device(device, options)} {toolchain}"


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(lines)).encode()).hexdigest()
