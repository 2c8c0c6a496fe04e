"""The compilers under comparison."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch._dynamo.config
import torch._functorch.config

CACHES = ("FUSILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
MOST_VARIANTS = 4096  # of one function: workloads and peers share functions, and all stay compiled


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
    """For a process that has compiled nothing yet, so that its first call includes all compilation."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(dict.fromkeys(CACHES, empty), CUDA_CACHE_DISABLE="1")
        yield


def compile_with(peer: str, function: Callable) -> Callable:
    """`function` under eager, nvfuser, inductor-tuned or any backend of torch.compile, with static shapes."""
    match peer:
        case "eager":
            return function
        case "nvfuser":
            import thunder

            return thunder.jit(function, executors=[thunder.get_executor("nvfuser")])
        case "inductor-tuned":
            return torch.compile(function, dynamic=False, options={"coordinate_descent_tuning": True})
        case _:
            return torch.compile(function, dynamic=False, backend=peer)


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
    """Raises unless every call is served by what was compiled before."""
    with torch.compiler.set_stance("fail_on_recompile"):
        yield
    if peer == "nvfuser":
        import thunder

        if (count := thunder.cache_misses(compiled)) > 1:
            raise RuntimeError(f"Thunder compiled {count} times")
