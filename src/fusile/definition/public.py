"""The names that `fusile` shares with `nvfuser_direct`."""

from types import ModuleType

from fusile.definition import enums
from fusile.definition.api import FusionDefinition
from fusile.definition.caches import FusionExecutorCache, LRUCache, LruFusionCache
from fusile.definition.declared import compute_tensor_descriptor
from fusile.definition.dtensors import execute_with_dtensors, shard_tensor
from fusile.definition.enums import CacheOp, DataType, IdMappingMode, LoadStoreOpType, MemoryType, ParallelType
from fusile.definition.fusion import Fusion
from fusile.definition.handles import IterDomain, Merge, Split, TensorView, Val
from fusile.definition.idm import IdModel, ValGraph
from fusile.distributed.mesh import DeviceMesh, Sharding
from fusile.distributed.world import Communicator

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
