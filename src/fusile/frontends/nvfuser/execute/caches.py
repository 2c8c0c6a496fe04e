"""Defines nvFuser's cache classes, through which definitions of the same structure share their kernels."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import torch

from fusile.distributed.mesh import Sharding
from fusile.distributed.world import Communicator
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.api.fusion import Fusion, cuda_source
from fusile.frontends.nvfuser.execute.executor import DeviceLike, DispatchEntry, flattened
from fusile.frontends.nvfuser.execute.sharded import executor_for
from fusile.options import Options


class FusionExecutorCache:
    """Schedules a fusion automatically, and keeps its kernels."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        self._fusion, options = fusion, Options.parse()
        self._executor = executor_for(fusion._complete(), options) if auto_schedule else fusion._scheduled(options)
        self._executor.fusion_id = fusion_id

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: DeviceLike = None,
        _enable_options: Sequence[str] | None = (),
        _disable_options: Sequence[str] | None = (),
    ) -> list[torch.Tensor]:
        return self._executor.run(inputs, device)

    def fusion(self) -> Fusion:
        return self._fusion

    def get_output_shardings(self) -> list[Sharding]:
        """Return the output shardings of the latest call. The list is empty if the definition has no mesh."""
        if self._executor.latest is None:
            raise DefinitionError("the outputs have no shardings until the definition has run")
        return list(self._executor.latest.prepared.shardings)

    def is_compiled(self, inputs: Iterable[Any], device: DeviceLike = None) -> bool:
        return self._executor.find(flattened(inputs), device) is not None

    def get_cuda_kernel(self, inputs: Iterable[Any], intrinsic_code: bool = False, device: DeviceLike = None) -> str:
        return cuda_source(self._executor, inputs, device)

    def get_scheduled_ir(
        self, inputs: Iterable[Any], tensor_transforms: bool = False, device: DeviceLike = None
    ) -> str:
        """Return the plan and the loops of each kernel for these inputs. The loops' names show their transforms."""
        return _scheduled_ir(self._executor.entry(inputs, device))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        if self._executor.latest is None:
            raise DefinitionError("there is no scheduled IR until the definition has run")
        return _scheduled_ir(self._executor.latest)


def _scheduled_ir(entry: DispatchEntry) -> str:
    return "".join(f"// {kernel.launcher.title}\n{kernel.schedule()}\n" for kernel in entry.kernels)


class LRUCache:
    def __init__(self, max_fusions: int) -> None:
        self._most, self._lookups, self._hits = max_fusions, 0, 0
        self._entries: OrderedDict[object, FusionExecutorCache] = OrderedDict()
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        definition = fusion._complete()
        key = definition.structure, Options.parse(), definition.meshes and Communicator.instance()
        with self._lock:
            self._lookups += 1
            if key in self._entries:
                self._hits += 1
            else:
                self._entries[key] = FusionExecutorCache(fusion, fusion_id=self._lookups - self._hits - 1)
            found = self._entries[key]
            self._entries.move_to_end(key)
            if len(self._entries) > self._most:
                self._entries.popitem(last=False)
        return found

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return f"{len(self._entries)} of at most {self._most} fusions; {self._hits} hits in {self._lookups} lookups"


class LruFusionCache:
    """Decorates a function that returns a definition, so that a cache of this size serves it."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, create_fusion_definition: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(create_fusion_definition)
        def create(*args: Any, **kwargs: Any) -> Any:
            fd = create_fusion_definition(*args, **kwargs)
            fd.fec = self.cache.cache_compile(fd.fusion)
            return fd

        vars(create).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return create
