"""Implements `fusile doctor`, which checks the installation. Each check does its own imports, since any may fail."""

import platform
import random
import shlex
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

from fusile import cache
from fusile.errors import FusileError, ToolchainError
from fusile.options import Options
from fusile.targets.emulator.build import load_runtime
from fusile.version import VERSION

_OLDEST_PYTHON = (3, 11)
_OLDEST_TORCH = (2, 11)
_LONGEST_MESSAGE = 600  # characters; a compiler's log may follow the advice

_REINSTALL = "Install Fusile again with pip, into the environment that holds PyTorch."


class _Report:
    def __init__(self) -> None:
        self.is_sound = True

    def say(self, verdict: str, subject: str, text: str) -> None:
        print(f"{verdict:<5}{subject}: {text}", flush=True)

    def check(self, subject: str, check: Callable[[], str], advice: str = _REINSTALL, needed: bool = True) -> None:
        """Run one check and print its verdict.

        `advice` follows any error but a ToolchainError, which brings its own.
        """
        try:
            self.say("ok", subject, check())
        except Exception as error:
            text = str(error) if isinstance(error, FusileError) else f"{type(error).__name__}: {error}"
            text = textwrap.shorten(text, _LONGEST_MESSAGE, break_on_hyphens=False)
            if not isinstance(error, ToolchainError):
                text = f"{text.rstrip('.')}. {advice}"
            self.say("FAIL" if needed else "note", subject, text)
            self.is_sound &= not needed


def run_doctor() -> bool:
    """Print a line for each check, and return whether everything that is needed works."""
    report, gpus = _Report(), _gpus()
    report.check("Python", _python)
    report.check("PyTorch", _torch, "Install it as https://pytorch.org/get-started describes.")
    report.check("Backend", _backend)
    report.check("Settings", _settings, "Change or unset the variable.")
    report.check("NVRTC", _nvrtc, needed=bool(gpus))
    report.check("Driver", _driver, needed=bool(gpus))
    for index in gpus:
        report.check(f"GPU {index}", partial(_gpu, index))
    if not gpus:
        report.say("note", "GPU", "PyTorch sees none, so kernels run only in the emulator (FUSILE_TARGET=emulator).")
    report.check("C++ compiler for the emulator", _compiler, needed=not gpus)
    advice = "Every process will compile anew. Set FUSILE_CACHE_DIR to a directory of your own that has room."
    report.check("Cache", _cache, advice, needed=False)
    if not report.is_sound:
        report.say("skip", "Test function", "fix the failures above first.")
        return False
    for device in [f"cuda:{index}" for index in gpus] or ["cpu"]:
        report.check("Test function", partial(_run, device), "If the cause is not plain, report it with these lines.")
    return report.is_sound


def _gpus() -> range:
    try:
        import torch

        return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    except Exception:  # the check of PyTorch reports it
        return range(0)


def _python() -> str:
    if sys.version_info < _OLDEST_PYTHON:
        raise ToolchainError(f"{platform.python_version()} is too old. Use {_dotted(_OLDEST_PYTHON)} or newer.")
    return f"{platform.python_version()} at {sys.executable}"


def _torch() -> str:
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        raise ToolchainError(f"{torch.__version__} is too old. Install {_dotted(_OLDEST_TORCH)} or newer.")
    return f"{torch.__version__}, built {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"


def _backend() -> str:
    found = metadata.entry_points(group="torch_dynamo_backends", name="fusile")
    if not found:
        raise FusileError('torch.compile will not find backend="fusile", whose entry point is missing')
    found["fusile"].load()
    return f'torch.compile finds Fusile {VERSION} as backend="fusile"'


def _settings() -> str:
    Options.parse()
    cache.bound()
    return "the FUSILE_ variables are valid"


def _nvrtc() -> str:
    from fusile.targets.cuda import nvrtc

    release, bindings = nvrtc.version(), metadata.version("cuda-bindings")
    if not bindings.startswith(f"{release[0]}."):
        raise ToolchainError(
            f"{_dotted(release)} does not go with cuda-bindings {bindings}. "
            f'Run `pip install "cuda-bindings=={release[0]}.*"`.'
        )
    return f"{_dotted(release)}, with cuda-bindings {bindings}"


def _driver() -> str:
    import torch
    from cuda.bindings import driver

    from fusile.targets.cuda.driver import Gpu

    if not torch.cuda.is_available():
        raise ToolchainError(
            f"it sees a GPU ({Gpu(0).device.name}), but PyTorch does not. "
            "Install a build of PyTorch for a CUDA release that `nvidia-smi` says the driver supports."
        )
    _, release = driver.cuDriverGetVersion()
    return f"for CUDA {release // 1000}.{release % 1000 // 10}"


def _gpu(index: int) -> str:
    from fusile.targets.cuda.driver import EMPTY_KERNEL, Gpu
    from fusile.targets.cuda.nvrtc import architecture

    gpu = Gpu(index)
    gpu.compile(EMPTY_KERNEL)
    return f"{gpu.device.name} ({gpu.device.arch}), for which NVRTC compiles {architecture(gpu.device)} code"


def _compiler() -> str:
    compiler = load_runtime().compiler
    versions = [line.strip() for line in compiler.identity.splitlines() if " version " in line]
    return ", ".join([shlex.join(compiler.command), *versions[:1]])


def _cache() -> str:
    cache.check_usable()
    return f"{cache.directory()} is private and writable"


def _run(device: str) -> str:
    import torch

    shift = random.random()  # a new kernel each time, so that the cache cannot hide a broken compiler

    def function(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
        return (x + shift).tanh().softmax(1), torch.compiler.is_compiling()

    x = torch.linspace(-2, 2, 400, device=device).view(4, 100)
    options: dict[str, Any] = {"strict": True, "target": "cuda" if x.is_cuda else "emulator"}
    torch.compiler.reset()  # Dynamo compiles one function at most eight times, and there may be more GPUs
    result, was_compiled = torch.compile(function, backend="fusile", dynamic=False, options=options)(x)
    if not was_compiled:
        raise ToolchainError("torch.compile did not compile it. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE.")
    torch.testing.assert_close(result, function(x)[0])
    return f"compiled, and agrees with eager {f'on {device}' if x.is_cuda else 'in the emulator'}"


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
