"""Compiles CUDA text to machine code with NVRTC, which needs no GPU."""

import itertools
import re
import struct
import threading
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import nvrtc

from fusile.cache import cached_bytes
from fusile.codegen.headers import headers
from fusile.errors import CompileError, ToolchainError
from fusile.ir.device import Device
from fusile.target import Source

_USAGE = struct.Struct("<III")  # precedes the image in a cache entry: registers, local bytes, spill bytes
# ptxas does not fail, but only prints a note, when it serializes wgmma instructions or ignores a setmaxnreg.
_IGNORED = re.compile(r"^.*setmaxnreg.*ignored.*$", re.MULTILINE)
# A serialized kernel is right but slow, and whether it happens depends on the release of ptxas. It counts as a spill of
# this many bytes, so that a smaller plan is tried.
_SERIALIZED, _SERIALIZED_SPILL = re.compile(r"wgmma.*serialized"), 1024
_LOADING = threading.Lock()  # older bindings load the library on first use, with no lock of their own


@dataclass(frozen=True)
class Cubin:
    """A `Cubin` is a compiled kernel, with the resources that each of its threads uses."""

    image: bytes = field(repr=False)
    registers: int
    local_bytes: int  # the stack frame: spills, arrays with computed indices, the slow path of sin and cos
    spill_bytes: int  # the stores to that frame that are register spills


def compile_cubin(source: Source, device: Device) -> Cubin:
    """Compile `source` for `device`, or find it in the disk cache. Threads compile in parallel."""
    source.check_device(device)
    options = _options(device, source.architecture_specific)
    key = [str(version()), *options, source.name, source.text, *itertools.chain(*headers().items())]
    entry = cached_bytes("cubin", key, lambda: _make_entry(source, options))
    return Cubin(entry[_USAGE.size :], *_USAGE.unpack_from(entry))


def version() -> tuple[int, int]:
    """Return NVRTC's version. Raise ToolchainError if there is no NVRTC."""
    try:
        with _LOADING:
            _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise ToolchainError(
            "Fusile compiles its kernels with NVRTC, which could not be loaded. PyTorch's CUDA builds "
            "include it; beside a CPU build, run `pip install nvidia-cuda-nvrtc`. Its major version must be "
            f"that of cuda-bindings. The loader said: {error}"
        ) from error
    return major, minor


def architecture(device: Device) -> str:
    """Return the device's own architecture, or the first of its family if NVRTC is older than the GPU.

    A cubin for sm_X0 runs on every later GPU of the same major version. So NVRTC 12.8 serves an sm_103 with sm_100,
    and an sm_121 with sm_120. The nearest older architecture would not do: sm_101 is a Tegra, a family of its own.
    """
    major, minor = version()
    supported = [f"sm_{number}" for number in _call("nvrtcGetSupportedArchs")]
    for arch in device.arch, f"sm_{device.capability[0]}0":
        if arch in supported:
            return arch
    raise ToolchainError(
        f"NVRTC {major}.{minor} cannot compile for the {device.name} ({device.arch}), only for "
        f"{', '.join(supported)}. Install a build of PyTorch for a CUDA release that knows this GPU."
    )


def _options(device: Device, architecture_specific: bool) -> list[str]:
    release = version()
    return [
        f"--gpu-architecture={architecture(device)}{'a' if architecture_specific else ''}",
        "--std=c++17",
        "--fmad=false",  # eager rounds between a multiply and an add
        "--minimal",  # skips declarations of textures and the device runtime
        "--ptxas-options=--verbose",
        # A hit in NVRTC's own cache would skip ptxas, and with it the report of registers and spills.
        *(["--no-cache"] if release >= (12, 9) else []),
    ]


def _make_entry(source: Source, options: list[str]) -> bytes:
    names = [name.encode() for name in headers()]
    texts = [text.encode() for text in headers().values()]
    program = _call("nvrtcCreateProgram", source.text.encode(), f"{source.name}.cu".encode(), len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise CompileError(f"NVRTC could not compile {source.name}:\n{log}")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise ToolchainError(f"NVRTC failed with {status.name}; reinstall nvidia-cuda-nvrtc.\n{log}")
        if notes := _IGNORED.findall(log):
            raise CompileError("\n".join([f"ptxas could not compile {source.name} as it is written:", *notes]))
        registers, local_bytes, spill_bytes = _usage(source.name, log)
        if _SERIALIZED.search(log):
            spill_bytes = max(spill_bytes, _SERIALIZED_SPILL)
        return _USAGE.pack(registers, local_bytes, spill_bytes) + _read(program, "nvrtcGetCUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _usage(name: str, log: str) -> tuple[int, int, int]:
    """Return the registers, the local bytes and the spill bytes that ptxas reports for the kernel `name`."""
    report = re.search(
        rf"Function properties for {re.escape(name)}\s.*?(\d+) bytes stack frame, "
        r"(\d+) bytes spill stores.*?Used (\d+) registers",
        log,
        re.DOTALL,
    )
    if report is None:
        raise CompileError(f'Expected an `extern "C" __global__` function {name}, but ptxas reports:\n{log}')
    local_bytes, spill_bytes, registers = map(int, report.groups())
    return registers, local_bytes, spill_bytes


def _read(program: object, getter: str) -> bytes:
    buffer = bytearray(_call(f"{getter}Size", program))
    _call(getter, program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> Any:
    """Call an NVRTC function by name, raise if it fails, and return its result if it has one."""
    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ToolchainError(f"{function} failed with {status.name}; reinstall nvidia-cuda-nvrtc.")
    return results[0] if results else None
