"""Collects the names that `fusile` exports in common with `nvfuser_direct`."""

from types import ModuleType

from fusile.distributed.mesh import DeviceMesh, Sharding
from fusile.distributed.world import Communicator
from fusile.frontends.nvfuser.api import pytorch_utils
from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.api.dtensors import execute_with_dtensors, shard_tensor
from fusile.frontends.nvfuser.api.functions import (
    define_scalar,
    define_tensor,
    get_val_tolerances,
    translate_fusion,
    validate_with_auto_inferred_outputs,
)
from fusile.frontends.nvfuser.api.fusion import Fusion, FusionGuard
from fusile.frontends.nvfuser.api.handles import (
    BroadcastOp,
    Expr,
    IterDomain,
    Merge,
    ReshapeOp,
    Split,
    SqueezeOp,
    Statement,
    TensorDomain,
    TensorView,
    Val,
)
from fusile.frontends.nvfuser.api.idm import IdModel, ValGraph
from fusile.frontends.nvfuser.api.kernel_executor import KernelExecutor
from fusile.frontends.nvfuser.enums import (
    CacheOp,
    DataType,
    IdMappingMode,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
)
from fusile.frontends.nvfuser.execute.caches import FusionExecutorCache, LRUCache, LruFusionCache
from fusile.frontends.nvfuser.execute.heuristics import HeuristicParams, MatmulParams, PointwiseParams, ReductionParams
from fusile.frontends.nvfuser.execute.launch_params import CompileParams, LaunchParams
from fusile.frontends.nvfuser.execute.profiler import (
    FusionProfile,
    KernelProfile,
    PythonProfiler,
    get_fusion_profile,
    reset_profiler,
)
from fusile.frontends.nvfuser.record.declared import compute_tensor_descriptor

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CompileParams",
    "DataType",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatmulParams",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "Statement",
    "TensorDomain",
    "TensorView",
    "Val",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "get_fusion_profile",
    "get_val_tolerances",
    "idm",
    "multidevice",
    "pytorch_utils",
    "reset_profiler",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
]


def _module(name: str, **members: object) -> ModuleType:
    module = ModuleType(f"fusile.{name}")
    vars(module).update(members)
    return module


idm = _module("idm", IdModel=IdModel, ValGraph=ValGraph)
multidevice = _module(
    "multidevice", Communicator=Communicator, DeviceMesh=DeviceMesh, Sharding=Sharding, shard_tensor=shard_tensor
)
