"""Fusile, a fusion compiler for PyTorch on NVIDIA GPUs.

`torch.compile(model, backend="fusile")` needs no import. This module has `explain`, `from_pretrained`, the errors,
`nvfp4` and nvFuser's API, and loads no part of PyTorch until one of them needs it.
"""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fusile.errors import (
    CheckpointError,
    CompileError,
    DefinitionError,
    FusileError,
    LaunchError,
    MismatchError,
    ScheduleError,
    ToolchainError,
)
from fusile.tools.explanation.report import Explanation, Graph, Kernel, LibraryCall, Segment
from fusile.version import VERSION

if TYPE_CHECKING:
    from fusile import nvfp4
    from fusile.frontends.nvfuser.api.public import *  # noqa: F403

_NVFUSER_NAMES = """BroadcastOp CacheOp CompileParams DataType Expr Fusion FusionDefinition FusionExecutorCache
    FusionGuard FusionProfile HeuristicParams IdMappingMode IterDomain KernelExecutor KernelProfile LRUCache
    LaunchParams LoadStoreOpType LruFusionCache MatmulParams MemoryType Merge ParallelType PointwiseParams
    PythonProfiler ReductionParams ReshapeOp SchedulerType Split SqueezeOp Statement TensorDomain TensorView Val
    compute_tensor_descriptor define_scalar define_tensor execute_with_dtensors get_fusion_profile get_val_tolerances
    idm multidevice pytorch_utils reset_profiler translate_fusion validate_with_auto_inferred_outputs"""

__all__ = [
    "CheckpointError",
    "CompileError",
    "DefinitionError",
    "Explanation",
    "FusileError",
    "Graph",
    "Kernel",
    "LaunchError",
    "LibraryCall",
    "MismatchError",
    "ScheduleError",
    "Segment",
    "ToolchainError",
    "__version__",
    "explain",
    "from_pretrained",
    "install_as_nvfuser",
    "nvfp4",
]
__all__ += _NVFUSER_NAMES.split()

__version__ = VERSION


def __getattr__(name: str) -> Any:
    if name == "nvfp4":
        return importlib.import_module("fusile.nvfp4")
    if name not in _NVFUSER_NAMES.split():
        raise AttributeError(f"module 'fusile' has no attribute {name!r}")
    from fusile.frontends.nvfuser.api import public

    return globals().setdefault(name, getattr(public, name))


def install_as_nvfuser() -> None:
    """Make `import nvfuser_direct` give Fusile in this process. Call it before anything imports nvFuser."""
    from fusile.frontends.nvfuser.api.import_alias import install

    install()


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a quantized checkpoint as a model of transformers, whose weights stay packed.

    It takes transformers' arguments `dtype`, `device_map` and `attn_implementation`, those for downloading, and
    attributes of the model's configuration. A checkpoint that cannot be read whole raises `CheckpointError`.
    """
    from fusile.quantized.checkpoints import loading

    return loading.from_pretrained(name_or_folder, **kwargs)


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Compile a function, a module or a `FusionDefinition`, run it once, and tell what Fusile made of it.

    `options` are those of `torch.compile(..., backend="fusile", options=...)`. Sizes are static unless they are
    marked dynamic. On a GPU each graph is also timed, in extra runs whose effects are undone. No gradient changes.
    """
    from fusile.tools.explanation.describe import describe
    from fusile.tools.explanation.record import record

    return describe(record(fn, args, kwargs, options))
