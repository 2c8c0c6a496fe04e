"""Builds CUDA text, and the runtime that it calls, with the system's C++ compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fusile.cache import cached_file, scratch
from fusile.codegen.headers import headers
from fusile.errors import CompileError, ToolchainError
from fusile.ir.device import Device
from fusile.target import Source

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-ffp-contract=off")
_KERNEL_FLAGS = (
    *("-include", "builtins.h", "-I.", "-nostdinc", "-nostdlib", "-Wno-narrowing"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-threadsafe-statics"),
    *("-fno-asynchronous-unwind-tables", "-fsanitize=thread,alignment,bounds", "-fno-sanitize-recover=all"),
    "-Wl,-z,noseparate-code,-z,norelro",  # two mappings for each kernel, not five: a process may have 65,530
)
_FRAME_BYTES = 192 * 1024  # leaves room for the hooks on a stack of STACK_BYTES in fiber.h

# A higher level of optimization would move a bad load behind the branch that uses it, where no hook sees it.
_GCC_FLAGS = (
    *("-Og", "-fsanitize=bounds-strict", "--param=tsan-instrument-func-entry-exit=0"),
    f"-Werror=frame-larger-than={_FRAME_BYTES}",
)
_CLANG_FLAGS = (
    *("-O0", "-mllvm", "-tsan-instrument-func-entry-exit=0"),
    *(f"-Wframe-larger-than={_FRAME_BYTES}", "-Werror=frame-larger-than"),
)

_HOW_TO_GET = "Install g++ (for example with `apt install g++`), or set CXX to a C++ compiler."

_lock = threading.Lock()
_T = TypeVar("_T")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # its version and the machine it builds for

    def build(self, text: str, flags: Sequence[str], runtime: bytes | None = None) -> bytes:
        with scratch() as directory:
            for name, content in {**_includes(), "source.cpp": text}.items():
                Path(directory, name).write_text(content, encoding="utf-8")
            command = [*self.command, *_FLAGS, *flags, "source.cpp", "-o", "library.so"]
            if runtime:
                Path(directory, "runtime.so").write_bytes(runtime)
                command.append("runtime.so")
            env = os.environ | {"TMPDIR": directory}
            result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise CompileError(f"{shlex.join(self.command)} failed:\n{result.stderr}")
            return Path(directory, "library.so").read_bytes()


@dataclass(frozen=True)
class Runtime:
    compiler: Compiler
    digest: str  # of the compiler, the C library and every header
    content: bytes = field(repr=False)  # for kernels to link against, since its file may leave the cache
    library: ctypes.CDLL


@dataclass(frozen=True)
class Library:
    """A `Library` is the file that was built from one kernel. It works only with the runtime that it was linked to."""

    runtime_digest: str
    content: bytes = field(repr=False)


def load_runtime() -> Runtime:
    with _lock:
        return _load_runtime(_find_compiler(os.environ.get("CXX", "")))


def load_kernel(
    runtime: Runtime, source: Source, device: Device, earlier: Library | None = None
) -> tuple[Library, ctypes.CDLL]:
    """Load a kernel. It is built unless the cache has it, or `earlier` was built from it for the same runtime."""
    major, minor = device.capability
    dialect = _CLANG_FLAGS if "clang version" in runtime.compiler.identity else _GCC_FLAGS
    flags = [*_KERNEL_FLAGS, *dialect, f"-D__CUDA_ARCH__={major}{minor}0"]
    if source.architecture_specific:
        flags.append("-D__CUDA_ARCH_FEAT_SM90_ALL")
    text = f"{source.text}\n{_entry(source)}\n"
    key = [runtime.digest, *flags, text]

    def build() -> bytes:
        if earlier is not None and earlier.runtime_digest == runtime.digest:
            return earlier.content
        return runtime.compiler.build(text, flags, runtime.content)

    return _load(key, build, lambda path: (Library(runtime.digest, path.read_bytes()), _open(path)))


def parameter_bytes(source: Source) -> list[int]:
    """Return the size of each pointer parameter and of each integer parameter."""
    return [8] * (source.inputs + source.outputs) + [8 if source.wide or source.is_batch else 4] * source.sizes


def _entry(source: Source) -> str:
    """Return the entry point that unpacks a launch's array of arguments and calls the kernel."""
    if source.is_batch:
        fits = f"static_assert(sizeof(Batch) == {sum(parameter_bytes(source))});"
        return f"{fits} FUSILE_ENTRY(::{source.name}(*(const Batch*)arguments))"
    arguments = [f"FusileArgument<{size}>{{arguments[{i}]}}" for i, size in enumerate(parameter_bytes(source))]
    arguments += [f"fusile_tensor_map(arguments[{len(arguments) + i}])" for i in range(source.maps)]
    return f"FUSILE_ENTRY(::{source.name}({', '.join(arguments)}))"


@functools.cache
def _load_runtime(compiler: Compiler) -> Runtime:
    """Build and load the runtime library. It is loaded only once, since kernels would not see a second copy's state."""
    facts = compiler, platform.libc_ver(), _FLAGS, sorted(_includes().items())
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    # Kernels find the loaded runtime by its soname, wherever the cache is, and no hook is a global symbol.
    flags = ["-O2", f"-Wl,-soname,fusile-{digest}.so"]
    try:
        build = functools.partial(compiler.build, '#include "runtime.cpp"', flags)
        content, library = _load([digest, *flags], build, lambda path: (path.read_bytes(), _open(path)))
    except CompileError as error:
        raise ToolchainError(f"The emulator needs Linux and GCC 11 or Clang 16. {_HOW_TO_GET}\n{error}") from None
    return Runtime(compiler, digest, content, library)


@functools.cache
def _find_compiler(cxx: str) -> Compiler:
    name, *options = shlex.split(cxx) or [next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")]
    program = shutil.which(name)
    if program is None:
        raise ToolchainError(f"The emulator needs a C++ compiler, and `{name}` was not found. {_HOW_TO_GET}")
    command = (os.path.abspath(program), *options)
    about = subprocess.run([*command, "-v"], capture_output=True, text=True, errors="replace")
    return Compiler(command, about.stderr)


@functools.cache
def _includes() -> dict[str, str]:
    """Return NVRTC's headers and the emulator's own files.

    The emulator's C++ versions replace those with inline PTX.
    """
    own = Path(__file__).with_name("include").iterdir()
    return headers() | {path.name: path.read_text(encoding="utf-8") for path in own}


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _load(key: Sequence[str], build: Callable[[], bytes], use: Callable[[Path], _T]) -> _T:
    try:
        return cached_file("emulator", key, build, use)
    except OSError as error:
        raise CompileError(f"The emulator could not write or load its library: {error}") from None
