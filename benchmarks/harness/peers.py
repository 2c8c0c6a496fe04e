"""The compilers under comparison."""

import contextlib
import os
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch._dynamo.config
import torch._functorch.config

CACHES = ("FUSILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
MOST_VARIANTS = 4096  # of one function: models and peers share functions, and all stay compiled


class Untuned(Exception):
    """A function was compiled, and stopped before its first kernel."""


def prepare_process(rehearsal: bool = False) -> None:
    """Keep the output quiet and the figures honest. Without a GPU, exit, or rehearse in the emulator."""
    if not torch.cuda.is_available():
        if not rehearsal:
            raise SystemExit("The benchmarks need an NVIDIA GPU and a CUDA build of PyTorch.")
        os.environ["FUSILE_TARGET"] = "emulator"
    warnings.simplefilter("ignore")
    os.environ.setdefault("FUSILE_STRICT", "1")  # a fallback to ATen must not pass for one of Fusile's kernels
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = MOST_VARIANTS
    config.fail_on_recompile_limit_hit = True


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Give a process that has compiled nothing yet caches of its own, so that a first call includes all compilation."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(dict.fromkeys(CACHES, empty), CUDA_CACHE_DISABLE="1")
        yield


def compile_with(peer: str, function: Callable, dynamic: bool | None = False, **settings: object) -> Callable:
    """Put `function` under eager, nvfuser, inductor-tuned or any backend. `settings` are those of `torch.compile`."""
    if peer == "eager":
        return function
    if peer == "nvfuser":
        import thunder

        return thunder.jit(function, executors=[thunder.get_executor("nvfuser")])
    if peer == "inductor-tuned":
        peer, settings = "inductor", settings | {"options": {"coordinate_descent_tuning": True}}
    return torch.compile(_with_its_own_code(function), dynamic=dynamic, backend=peer, **settings)


def _with_its_own_code(function: Callable) -> Callable:
    """Dynamo keeps graphs by code object, so a case with dynamic sizes would otherwise reuse an earlier case's."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__.replace()
    return types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)


@contextlib.contextmanager
def without_tuning() -> Iterator[None]:
    """Inductor compiles both passes, and raises `Untuned` instead of launching.

    A kernel's first launch times its variants and keeps the best, which is fair only on a GPU that is not shared.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def stop(*_: object, **__: object) -> None:
        raise Untuned

    both_passes = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with both_passes, mock.patch.object(CachingAutotuner, "run", stop):
        yield


@contextlib.contextmanager
def without_compiling(peer: str, compiled: Callable) -> Iterator[None]:
    """Raise unless every call is served by what was compiled before. Eager may compile: FlexAttention does."""
    with torch.compiler.set_stance("default" if peer == "eager" else "fail_on_recompile"):
        yield
    if peer == "nvfuser":
        import thunder

        if (count := thunder.cache_misses(compiled)) > 1:
            raise RuntimeError(f"Thunder compiled {count} times")
