"""Runs CUDA kernels on CPU tensors, and reports what they do that is undefined on a GPU."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusile.errors import LaunchError, SanitizerError
from fusile.ir.device import H100, Device
from fusile.ir.interpret.reference import flattened
from fusile.ir.ops import span
from fusile.target import Binary, Geometry, Launch, Source, TensorMap
from fusile.targets.emulator.build import Library, Runtime, load_kernel, load_runtime
from fusile.targets.emulator.limits import broken_limits

_ERRORS = {1: LaunchError, 2: SanitizerError}  # by Status in state.h

_running = threading.Lock()  # the runtime keeps the state of a launch in globals


@dataclass(frozen=True)
class Emulator:
    """An `Emulator` is a `Target` that behaves like `device`.

    `seed` picks the order in which blocks and threads run.
    """

    device: Device = H100
    seed: int = 0

    def compile(self, source: Source, earlier: Library | None = None) -> Binary:
        source.check_device(self.device)
        runtime = load_runtime()
        return _EmulatedKernel(self, source, runtime, *load_kernel(runtime, source, self.device, earlier))


class _Launch(ctypes.Structure):
    """Mirrors Launch in state.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "image")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("arguments", "spans")),
        ("seed", ctypes.c_uint64),
        *((name, ctypes.c_uint) for name in ("inputs", "outputs", "shared_bytes", "dependent")),
        *((name, ctypes.c_uint * 3) for name in ("grid", "block", "cluster")),
        ("message", ctypes.c_char * 2048),
    )


class _TensorMap(ctypes.Structure):
    """Mirrors TensorMap in runtime.h."""

    _fields_ = (
        ("base", ctypes.c_uint64),
        *((name, ctypes.c_uint64 * 5) for name in ("shape", "strides")),
        ("box", ctypes.c_uint * 5),
        *((name, ctypes.c_uint) for name in ("rank", "swizzle", "type")),
        ("padding", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class _EmulatedKernel:
    emulator: Emulator
    source: Source
    runtime: Runtime
    file: Library
    library: ctypes.CDLL
    spill_bytes: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return self.emulator.compile, (self.source, self.file)

    def bind(self, geometry: Geometry, sizes: Sequence[int], maps: Sequence[TensorMap] = ()) -> Launch:
        source, device = self.source, self.emulator.device
        if broken := "; ".join(broken_limits(source, geometry, device)):
            raise SanitizerError(f"{source.name}: launch past the limits of {device.name}: {broken}")
        source.check_sizes(sizes)
        source.check_maps(maps, device)
        return functools.partial(self._launch, geometry, tuple(sizes), tuple(maps))

    def _launch(
        self, geometry: Geometry, sizes: Sequence[int], maps: Sequence[TensorMap], *tensors: torch.Tensor
    ) -> None:
        source = self.source
        pointers = source.inputs + source.outputs
        if len(tensors) != pointers or not all(tensor.is_cpu for tensor in tensors):
            given = [str(tensor.device) for tensor in tensors]
            raise LaunchError(f"{source.name} takes {pointers} CPU tensors, but got tensors on {given}")
        tensors = (*map(_on_whole_elements, tensors[: source.inputs]), *tensors[source.inputs :])
        encoded = [_encode(tensor_map, tensors[tensor_map.pointer]) for tensor_map in maps]
        launch = _Launch(
            entry=ctypes.cast(self.library.fusile_entry, ctypes.c_void_p),
            image=ctypes.cast(self.library.fusile_image, ctypes.c_void_p),
            arguments=_array([*(tensor.data_ptr() for tensor in tensors), *sizes, *map(ctypes.addressof, encoded)]),
            spans=_array([span(t.shape, t.stride()) * t.element_size() for t in tensors]),
            seed=self.emulator.seed,
            inputs=source.inputs,
            outputs=source.outputs,
            shared_bytes=geometry.shared,
            dependent=geometry.dependent,
            grid=geometry.grid,
            block=geometry.block,
            cluster=geometry.cluster,
        )
        with _running:
            status = self.runtime.library.fusile_launch(ctypes.byref(launch))
        if status:
            raise _ERRORS[status](f"{source.name}: {launch.message.decode(errors='replace')}")


def _encode(tensor_map: TensorMap, tensor: torch.Tensor) -> _TensorMap:
    return _TensorMap(
        base=tensor_map.address(tensor.data_ptr()),
        shape=tuple(tensor_map.shape),
        strides=(tensor_map.dtype.itemsize, *tensor_map.strides),
        box=tuple(tensor_map.box),
        rank=len(tensor_map.shape),
        swizzle=tensor_map.swizzle,
        type=tensor_map.type_code,
    )


def _on_whole_elements(t: torch.Tensor) -> torch.Tensor:
    """Copy a tensor that is not aligned to its element size. Weights mapped from a file may not be, unlike on a GPU."""
    return flattened(t).clone() if t.data_ptr() % t.itemsize else t


def _array(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)
