"""Collects the names that `fusile` exports in common with `nvfuser_direct`."""

from types import ModuleType

from fusile.distributed.mesh import DeviceMesh, Sharding
from fusile.distributed.world import Communicator
from fusile.frontends.nvfuser import enums
from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.api.dtensors import execute_with_dtensors, shard_tensor
from fusile.frontends.nvfuser.api.fusion import Fusion
from fusile.frontends.nvfuser.api.handles import IterDomain, Merge, Split, TensorView, Val
from fusile.frontends.nvfuser.api.idm import IdModel, ValGraph
from fusile.frontends.nvfuser.enums import CacheOp, DataType, IdMappingMode, LoadStoreOpType, MemoryType, ParallelType
from fusile.frontends.nvfuser.execute.caches import FusionExecutorCache, LRUCache, LruFusionCache
from fusile.frontends.nvfuser.record.declared import compute_tensor_descriptor

__all__ = [
    "CacheOp",
    "DataType",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "IdMappingMode",
    "IterDomain",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "Merge",
    "ParallelType",
    "Split",
    "TensorView",
    "Val",
    "compute_tensor_descriptor",
    "execute_with_dtensors",
    "idm",
    "multidevice",
    "pytorch_utils",
]


def _module(name: str, **members: object) -> ModuleType:
    module = ModuleType(f"fusile.{name}")
    vars(module).update(members)
    return module


idm = _module("idm", IdModel=IdModel, ValGraph=ValGraph)
multidevice = _module(
    "multidevice", Communicator=Communicator, DeviceMesh=DeviceMesh, Sharding=Sharding, shard_tensor=shard_tensor
)
pytorch_utils = _module(
    "pytorch_utils",
    torch_dtype_to_nvfuser_dtype=enums.torch_dtype_to_nvfuser_dtype,
    python_scalar_to_nvfuser_dtype=enums.python_scalar_to_nvfuser_dtype,
)
