"""Connects to the two ways in which PyTorch ships compiled code to another machine.

`torch.compile(...).aot_compile` saves one function in a file, and demands a result that it can serialize.

`torch.compiler.save_cache_artifacts` collects the cache entries that a process has used, and `load_cache_artifacts`
writes them into PyTorch's cache folder. That is usually called before Fusile is imported, and it rejects the whole
collection if it meets a type of artifact that is not registered. So Fusile's entries travel as the type of
AOTAutograd's entries, under keys that PyTorch itself never looks up.
"""

import os
from pathlib import Path

from torch._dynamo.aot_compile_types import SerializableCallable

__all__ = ["SerializableCallable", "artifact_folder", "is_ahead_of_time", "record_artifact"]

_TYPE, _FOLDER = "aot_autograd", "aotautograd"


def is_ahead_of_time() -> bool:
    """Return whether `aot_compile` is calling the backend. Only these settings tell."""
    from torch._functorch import config

    return bool(config.bypass_autograd_cache_key and config.force_autograd_cache)


def record_artifact(name: str, content: bytes) -> None:
    """Make `content` part of what `save_cache_artifacts` returns."""
    from torch._functorch._aot_autograd import autograd_cache  # noqa: F401 (registers the type)
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(_TYPE, f"fusile-{name}", content)


def artifact_folder(name: str) -> Path:
    """Return the folder in which `load_cache_artifacts` puts a file for each content recorded under this name."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), _FOLDER, f"fusile-{name}")
