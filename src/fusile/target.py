"""Defines the interface between the compiler and a target, which is either a GPU or the emulator.

A `Target` compiles a `Source` to a `Binary`. Binding that to a `Geometry` and to sizes gives a `Launch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from fusile.errors import CompileError, LaunchError
from fusile.ir.device import Device

if TYPE_CHECKING:  # `fusile cache` and `fusile doctor` load this module, and must work without PyTorch
    import torch

Dim3 = tuple[int, int, int]

# A `Launch` takes one tensor for each pointer parameter, in order, and enqueues the kernel.
Launch = Callable[..., None]
# An `Enqueue` does the same, but takes the tensors' addresses.
Enqueue = Callable[[Sequence[int]], None]


@dataclass(frozen=True, slots=True)
class AddressedLaunch:
    """This `Launch` needs nothing of its tensors but their addresses, so a caller who has those can call `enqueue`.

    A GPU's launches are of this kind. The emulator's are not, because it checks each access against its tensor's span.
    """

    enqueue: Enqueue

    def __call__(self, *tensors: torch.Tensor) -> None:
        self.enqueue([t.data_ptr() for t in tensors])


# The driver's codes for the element types of a tensor map. Any other type is moved as unsigned integers of its size.
_MAP_TYPES = {"torch.int32": 3, "torch.float16": 6, "torch.float32": 7, "torch.float64": 8, "torch.bfloat16": 9}
_UNSIGNED_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class TensorMap:
    """Describes a tensor to TMA, with the box that one copy moves. A load gives zeros outside the tensor.

    Axes are innermost first. So 128 rows by 64 columns of a contiguous bf16 matrix of 1000 by 512, which is the
    kernel's first parameter, are `TensorMap(0, 0, torch.bfloat16, (512, 1000), (1024,), (64, 128), 128)`.
    Addresses wrap around in 64 bits, and only the elements that a copy touches need to exist.
    """

    pointer: int  # the number of the kernel's pointer parameter
    start: int  # bytes from that pointer to the first element
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; axis 0 is dense and has none
    box: tuple[int, ...]
    swizzle: int  # the bytes in a row of the box, or 0 for no swizzle
    promotion: int = 256  # the aligned bytes that a miss in L2 fetches: 64, 128 or 256

    @property
    def type_code(self) -> int:
        return _MAP_TYPES.get(str(self.dtype), _UNSIGNED_MAP_TYPES[self.dtype.itemsize])

    def address(self, pointer: int) -> int:
        """Return the address of the first element, given the value of the kernel's pointer parameter."""
        address = (pointer + self.start) % 2**64
        if address % _MAP_ALIGNMENT:
            raise LaunchError(f"{self} starts at {address:#x}, which is not a multiple of {_MAP_ALIGNMENT} bytes")
        return address

    def broken_limits(self, device: Device) -> Iterator[str]:
        """Yield a message for each property that the driver's encoder would refuse, or that a copy cannot handle."""
        rank = len(self.shape)
        if not 1 <= rank <= 5 or len(self.box) != rank or len(self.strides) != rank - 1:
            yield "it needs 1 to 5 axes, a side of the box for each, and a stride for each but the first"
            return
        if self.dtype.itemsize not in _UNSIGNED_MAP_TYPES:
            yield "an element must have 1, 2, 4 or 8 bytes"
        if not all(1 <= size <= 2**32 for size in self.shape):
            yield "each size must be from 1 to 2**32"
        if not all(0 <= stride < 2**40 and stride % _MAP_ALIGNMENT == 0 for stride in self.strides):
            yield f"each stride must be a multiple of {_MAP_ALIGNMENT} bytes below 2**40"
        if not all(1 <= side <= 256 for side in self.box):
            yield "each side of the box must be from 1 to 256"
        if math.prod(self.box) * self.dtype.itemsize > device.shared_per_block:
            yield f"the box must fit in {device.shared_per_block} bytes of shared memory"
        row_bytes = self.box[0] * self.dtype.itemsize
        if row_bytes % _MAP_ALIGNMENT:
            yield f"a row of the box must be a multiple of {_MAP_ALIGNMENT} bytes"
        if self.swizzle not in (0, 32, 64, 128):
            yield "the swizzle must be 0, 32, 64 or 128 bytes"
        elif self.swizzle not in (0, row_bytes):  # the encoder takes narrower rows, but their layout is not documented
            yield "a row of the box must be as wide as the swizzle"


@dataclass(frozen=True)
class Source:
    """A `Source` is the text of one `extern "C" __global__` function, with a description of its parameters.

    The parameters are, in order: `inputs` pointers that it only reads, `outputs` pointers that it writes, `sizes`
    integers (`long long` if `wide`, and otherwise `int`), and `maps` values of type `const __grid_constant__
    TensorMap`. The text may include the headers in `codegen/include`.

    A multi-tensor kernel (`is_batch`) has no maps. It takes its other parameters as one structure, `Batch`, in which
    each has 8 bytes.
    """

    name: str
    text: str
    inputs: int
    outputs: int
    sizes: int = 0
    wide: bool = False
    is_batch: bool = False
    maps: int = 0
    architecture_specific: bool = False  # uses wgmma or setmaxnreg, and so is compiled for sm_90a

    def check_device(self, device: Device) -> None:
        if self.architecture_specific and device.capability != (9, 0):
            raise CompileError(f"{self.name} runs only on sm_90, but the {device.name} is {device.arch}")

    def check_maps(self, maps: Sequence[TensorMap], device: Device) -> None:
        if len(maps) != self.maps:
            raise LaunchError(f"{self.name} takes {self.maps} tensor maps, but got {len(maps)}")
        if maps and (self.is_batch or device.capability < (9, 0)):
            raise LaunchError(f"{self.name} cannot take tensor maps: they need sm_90, and a kernel that is no batch")
        for tensor_map in maps:
            broken = list(tensor_map.broken_limits(device))
            if not 0 <= tensor_map.pointer < self.inputs + self.outputs:
                broken.append(f"the kernel has {self.inputs + self.outputs} pointers")
            if broken:
                raise LaunchError(f"{self.name} cannot take {tensor_map}: {'; '.join(broken)}")

    def check_sizes(self, sizes: Sequence[int]) -> None:
        bits = 64 if self.wide else 32
        if len(sizes) != self.sizes or not all(-(1 << bits - 1) <= size < 1 << bits - 1 for size in sizes):
            raise LaunchError(f"{self.name} takes {self.sizes} sizes of {bits} bits, but got {list(sizes)}")


@dataclass(frozen=True)
class Geometry:
    """A `Geometry` is the launch configuration of a kernel."""

    grid: Dim3
    block: Dim3
    shared: int = 0  # bytes of dynamic shared memory
    cluster: Dim3 = (1, 1, 1)
    dependent: bool = False  # may start before the stream's previous kernel ends; see wait_for_inputs()


class Binary(Protocol):
    @property
    def spill_bytes(self) -> int:
        """Return the bytes that each thread spills from registers to local memory."""

    def bind(self, geometry: Geometry, sizes: Sequence[int], maps: Sequence[TensorMap] = ()) -> Launch:
        """Fix everything about a launch but its tensors. The result may be called from any thread."""


class Target(Protocol):
    @property
    def device(self) -> Device: ...

    def compile(self, source: Source) -> Binary:
        """Compile `source`, or find it in the disk cache. May be called from several threads at once."""
