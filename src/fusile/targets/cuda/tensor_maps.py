"""Encodes tensor maps with the driver, and keeps them pointing at the tensors of each launch."""

import ctypes
import functools
import itertools
from ctypes import c_int, c_uint, c_uint64, c_void_p
from typing import Any

from fusile.target import TensorMap

_MAP_BYTES = 128  # the size of a map, and its alignment

# From cuda.h.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTIONS = {64: 1, 128: 2, 256: 3}
_ZERO_FILL = 0

# Drivers up to CUDA 13.1 set a bit in the map of a small tensor with which some GPUs read beyond it. CUTLASS and Triton
# clear it too.
_LAST_FAULTY_DRIVER = 13010
_SMALL_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 1 << 21  # of the second word

# Layers that share a kernel take turns with its maps, and PyTorch's allocator gives each layer much the same addresses
# in every step. So the bytes that the driver made are kept, by the map's number and the pointer, and copied back.
_MOST_REMEMBERED = 16384  # This is about 5 MB for the whole process.
_remembered: dict[tuple[int, int], bytes] = {}
_numbers = itertools.count()


class EncodedMap:
    """Holds the 128 bytes that a kernel takes for a tensor map. They are encoded at the first launch."""

    def __init__(self, description: TensorMap) -> None:
        self.description = description
        self.slot = description.pointer
        self.pointer: int | None = None  # the value of that parameter for which the bytes are right
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self._words = (c_uint64 * 16).from_buffer(self._memory, -ctypes.addressof(self._memory) % _MAP_BYTES)
        self.address = ctypes.addressof(self._words)
        self._bytes = memoryview(self._words).cast("B")
        self._number = next(_numbers)
        self._is_small = _span(description) < _SMALL_TENSOR_BYTES

    def point_at(self, pointer: int) -> int:
        """Follow a new value of the kernel's pointer, and return the driver's status. A context must be current."""
        if known := _remembered.get((self._number, pointer)):
            self._bytes[:], self.pointer = known, pointer
            return 0
        base = c_void_p(self.description.address(pointer))
        is_encoded, self.pointer = self.pointer is not None, None
        status: int = _driver().cuTensorMapReplaceAddress(self._words, base) if is_encoded else self._encode(base)
        if not status:
            self.pointer = pointer
            if self._is_small and _driver_version() <= _LAST_FAULTY_DRIVER:
                self._words[1] &= ~_LARGE_TENSOR_BIT
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[self._number, pointer] = bytes(self._bytes)
        return status

    def _encode(self, base: c_void_p) -> int:
        description = self.description
        rank = len(description.shape)
        status: int = _driver().cuTensorMapEncodeTiled(
            self._words,
            description.type_code,
            rank,
            base,
            (c_uint64 * rank)(*description.shape),
            (c_uint64 * rank)(*description.strides),
            (c_uint * rank)(*description.box),
            (c_uint * rank)(*[1] * rank),  # the box takes every element
            _NO_INTERLEAVE,
            _SWIZZLES[description.swizzle],
            _L2_PROMOTIONS[description.promotion],
            _ZERO_FILL,
        )
        return status


def _span(description: TensorMap) -> int:
    """Return the number of bytes from the start of the first element to the end of the last."""
    outer = zip(description.shape[1:], description.strides, strict=True)
    return description.shape[0] * description.dtype.itemsize + sum((size - 1) * stride for size, stride in outer)


@functools.cache
def _driver() -> Any:
    """Load the driver so that calls keep the GIL. The functions that this module calls do not block."""
    return ctypes.PyDLL("libcuda.so.1")


@functools.cache
def _driver_version() -> int:
    version = c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value
