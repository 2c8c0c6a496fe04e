"""Implements the GPU target, which loads cubins into PyTorch's context and launches them on PyTorch's streams."""

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cuda.bindings import driver

from fusile.errors import LaunchError, ToolchainError
from fusile.ir.device import MAX_BLOCK_THREADS, Device
from fusile.target import AddressedLaunch, Geometry, Launch, Source, TensorMap
from fusile.targets.cuda.launch_record import LaunchRecord, PerThread
from fusile.targets.cuda.nvrtc import Cubin, compile_cubin
from fusile.torch_api.launching import current_device, current_stream

_LIBRARY = "libcuda.so.1"
OLDEST_CAPABILITY = (8, 0)
_REACHABLE = 0.91  # the reachable fraction of peak bandwidth: an H100 copies 3.05 of its 3.35 TB/s
_FIRST_WITH_CONTEXT_EVENTS = 12050  # This is the driver's number for CUDA 12.5.
_SLOWEST_MEMORY = 100_000  # bytes a microsecond, for a GPU that reports no memory clock
_CLUSTER_SIZES = (1, 2, 4, 8)  # blocks; a larger cluster needs an opt-in for each kernel
_SHARED_WITHOUT_OPT_IN = 48 * 1024
_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

EMPTY_KERNEL = Source("empty", 'extern "C" __global__ void empty() {}', inputs=0, outputs=0)
# A saved function brings that kernel's cubin along, for its architecture, so that loading it needs no compiler.
supplied_empty_kernels: dict[str, Cubin] = {}


@dataclass(frozen=True)
class Gpu:
    """A `Gpu` is the device that PyTorch calls `cuda:index`."""

    index: int

    def __post_init__(self) -> None:
        _describe(self.index)  # fail here, and not later among the threads that compile

    @property
    def device(self) -> Device:
        return _describe(self.index)

    def compile(self, source: Source) -> "GpuBinary":
        return GpuBinary(self, source, compile_cubin(source, self.device))


@dataclass(frozen=True)
class GpuBinary:
    """A `GpuBinary` is a compiled kernel. The first `bind` loads it, so inspecting it costs the GPU nothing."""

    gpu: Gpu
    source: Source
    cubin: Cubin

    @property
    def spill_bytes(self) -> int:
        return self.cubin.spill_bytes

    def bind(self, geometry: Geometry, sizes: Sequence[int], maps: Sequence[TensorMap] = ()) -> Launch:
        self.source.check_sizes(sizes)
        self.source.check_maps(maps, self.gpu.device)
        if not self.gpu.device.has_dependent_launch:
            geometry = replace(geometry, dependent=False)
        try:
            function = _load(self.gpu.index, self.source.name, self.cubin.image)
            function.allow_shared(geometry.shared)
        except LaunchError as error:
            raise LaunchError(f"Could not load {self.source.name} on cuda:{self.gpu.index}: {error}") from None
        return _launcher(self.gpu.index, function.handle, self.source, geometry, tuple(sizes), tuple(maps))


def wait_for_all_streams(index: int) -> bool:
    """Make a device's current stream wait for all that its other streams have been given. The host does not wait.

    Return False if the driver cannot do that, as before CUDA 12.5.
    """
    if _call("cuDriverGetVersion") < _FIRST_WITH_CONTEXT_EVENTS:
        return False
    with _in_context(index):
        event = _call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            _call("cuCtxRecordEvent", _context(index), event)
            _call("cuStreamWaitEvent", driver.CUstream(current_stream(index)), event, 0)
        except LaunchError:
            return False
        finally:
            driver.cuEventDestroy(event)
    return True


@dataclass(frozen=True)
class _Function:
    index: int
    handle: Any
    static_shared: int

    def allow_shared(self, dynamic: int) -> None:
        """Opt in to all the shared memory there is, so that no later launch can lower the limit again."""
        if self.static_shared + dynamic > _SHARED_WITHOUT_OPT_IN:
            most = _describe(self.index).shared_per_block - self.static_shared
            with _in_context(self.index):
                _call("cuFuncSetAttribute", self.handle, _SHARED_LIMIT, most)


def _launcher(
    index: int, handle: Any, source: Source, geometry: Geometry, sizes: tuple[int, ...], maps: tuple[TensorMap, ...]
) -> Launch:
    """Return the function that launches a kernel.

    This is the hot path. It calls the driver through ctypes, which takes less time than cuda.bindings.
    """
    pointers = source.inputs + source.outputs
    local = PerThread(geometry, pointers, sizes, maps)
    store_pointers = struct.Struct(f"{pointers}Q").pack_into
    function, context = ctypes.c_void_p(int(handle)), int(_context(index))
    get_context, launch_kernel = _entry_points()

    def enqueue(addresses: Sequence[int]) -> None:
        record = local.record
        try:
            store_pointers(record.values, 0, *addresses)
        except struct.error:
            raise LaunchError(f"{source.name} takes {pointers} tensors, but got {len(addresses)}") from None
        record.config.stream = current_stream(index)
        get_context(record.context_address)
        if record.context.value == context:
            submit(record, addresses)
        else:
            with _in_context(index):
                submit(record, addresses)

    def submit(record: LaunchRecord, addresses: Sequence[int]) -> None:
        for encoded in record.maps:
            pointer = addresses[encoded.slot]
            if pointer != encoded.pointer and (status := encoded.point_at(pointer)):
                raise LaunchError(f"Could not encode {encoded.description} for {source.name}: {_explain(status)}")
        if status := launch_kernel(record.config_address, function, record.parameters, None):
            raise LaunchError(
                f"Could not launch {source.name} on cuda:{index} with {geometry}: {_explain(status)}. If an "
                "earlier kernel may be at fault, run with CUDA_LAUNCH_BLOCKING=1 to find it."
            )

    return AddressedLaunch(enqueue)


@functools.cache
def _entry_points() -> tuple[Any, Any]:
    """Return cuCtxGetCurrent and cuLaunchKernelEx. Only the launch releases the GIL, as it blocks on a full queue."""
    return ctypes.PyDLL(_LIBRARY).cuCtxGetCurrent, ctypes.CDLL(_LIBRARY).cuLaunchKernelEx


@functools.cache
def _load(index: int, name: str, image: bytes) -> _Function:
    """Load a kernel. It is never unloaded, since a captured CUDA graph may outlive every other use of it."""
    with _in_context(index):
        module = _call("cuModuleLoadData", image)
        handle = _call("cuModuleGetFunction", module, name.encode())
        static = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return _Function(index, handle, _call("cuFuncGetAttribute", static, handle))


@functools.cache
def _context(index: int) -> Any:
    """Return the device's primary context, which is the one that PyTorch uses."""
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _in_context(index: int) -> Iterator[None]:
    """Make the device's context current for a while, without changing PyTorch's current device."""
    context = _context(index)
    if not int(_call("cuCtxGetCurrent")) and current_device() == index:
        # A new thread has no context. Keep this one, as the CUDA runtime would, for faster launches.
        _call("cuCtxSetCurrent", context)
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def _describe(index: int) -> Device:
    """Ask the driver for the properties of a GPU that the schedulers need."""
    handle = _open(index)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", which, handle))

    peak = attribute("MEMORY_CLOCK_RATE") / 1000 * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8  # two transfers a clock
    device = Device(
        name=_call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        registers_per_sm=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_cluster=1,
        bytes_per_microsecond=max(int(peak * _REACHABLE), _SLOWEST_MEMORY),
        blocks_per_sm=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
    )
    if device.capability < OLDEST_CAPABILITY:
        raise ToolchainError(
            f"cuda:{index} is a {device.name} ({device.arch}), but Fusile needs sm_80 or newer, such as an "
            "A100 or an RTX 3060. Use another torch.compile backend on this GPU."
        )
    if attribute("CLUSTER_LAUNCH"):
        return replace(device, max_cluster=_largest_cluster(index, device))
    return device


def empty_kernel(device: Device) -> Cubin:
    return supplied_empty_kernels.get(device.arch) or compile_cubin(EMPTY_KERNEL, device)


def _largest_cluster(index: int, device: Device) -> int:
    """Return the cluster size that every kernel can have: 8 on a whole H100, but maybe fewer on a MIG slice.

    The driver answers only for a given kernel and launch. So it is asked about an empty kernel whose block takes all
    the shared memory of an SM. Each such block needs an SM to itself, and no kernel's block needs more.
    """
    function = _load(index, EMPTY_KERNEL.name, empty_kernel(device).image)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = max(_CLUSTER_SIZES), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = MAX_BLOCK_THREADS, 1, 1
    config.sharedMemBytes = device.shared_per_block - function.static_shared
    with _in_context(index):
        _call("cuFuncSetAttribute", function.handle, _SHARED_LIMIT, config.sharedMemBytes)
        most = _call("cuOccupancyMaxPotentialClusterSize", function.handle, config)
    return max((size for size in _CLUSTER_SIZES if size <= most), default=1)


def _open(index: int) -> Any:
    try:
        _call("cuInit", 0)
    except (RuntimeError, OSError) as error:
        raise ToolchainError(
            "Fusile needs an NVIDIA GPU and its driver (https://www.nvidia.com/drivers); check that "
            "`nvidia-smi` lists one. Without a GPU, FUSILE_TARGET=emulator runs the kernels on CPU tensors. "
            f"Starting the driver failed: {error}"
        ) from error
    if not 0 <= index < (count := _call("cuDeviceGetCount")):
        raise ToolchainError(f"There is no cuda:{index}: the driver sees {count}. Check CUDA_VISIBLE_DEVICES.")
    return _call("cuDeviceGet", index)


def _call(function: str, *arguments: object) -> Any:
    """Call a driver function by name, raise LaunchError if it fails, and return its result if it has one."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise LaunchError(f"{function} failed with {_explain(int(status))}")
    return results[0] if results else None


def _explain(status: int) -> str:
    try:
        code = driver.CUresult(status)
    except ValueError:  # the driver is newer than the bindings
        return f"CUDA error {status}"
    _, text = driver.cuGetErrorString(code)
    return f"{code.name} ({text.decode()})" if text else str(code.name)
