"""Lays out the structures that cuLaunchKernelEx reads. They are built once, and a launch fills in what changes."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint, c_void_p

from fusile.target import Geometry, TensorMap
from fusile.targets.cuda.tensor_maps import EncodedMap

# From cuda.h. The driver's ABI fixes these numbers and the two structures below.
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class LaunchRecord:
    """Holds the arguments of one launch. The caller must still set the stream, the pointers and the tensor maps."""

    def __init__(self, geometry: Geometry, pointers: int, sizes: Sequence[int], maps: Sequence[TensorMap] = ()) -> None:
        attributes = _attributes(geometry)
        array = (_Attribute * len(attributes))(*attributes) if attributes else None
        self.config = _Config(geometry.grid, geometry.block, geometry.shared, None, array, len(attributes))
        self.config_address = ctypes.byref(self.config)

        # CUDA's hosts are little-endian, so a 64-bit slot serves an `int` parameter too. The one parameter of a
        # multi-tensor kernel is all the slots together.
        count = pointers + len(sizes)
        self.values = (c_int64 * count)(*[0] * pointers, *sizes)
        first = ctypes.addressof(self.values)
        self.maps = [EncodedMap(description) for description in maps]
        addresses = [*(first + 8 * slot for slot in range(count)), *(encoded.address for encoded in self.maps)]
        self.parameters = (c_void_p * len(addresses))(*addresses)

        self.context = c_void_p()  # receives the calling thread's current context
        self.context_address = ctypes.byref(self.context)


class PerThread(threading.local):
    """Gives each thread a record of its own, because the driver reads it with the GIL released."""

    def __init__(self, geometry: Geometry, pointers: int, sizes: Sequence[int], maps: Sequence[TensorMap] = ()) -> None:
        self.record = LaunchRecord(geometry, pointers, sizes, maps)


def _attributes(geometry: Geometry) -> list[_Attribute]:
    attributes = []
    if geometry.cluster != (1, 1, 1):
        attributes.append(_Attribute(id=_CLUSTER_DIMENSION, value=geometry.cluster))
    if geometry.dependent:
        attributes.append(_Attribute(id=_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,)))
    return attributes
