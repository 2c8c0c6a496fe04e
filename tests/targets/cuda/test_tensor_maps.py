"""What a launch asks of the driver for its tensor maps. emulator/test_tile_twins.py has the real driver."""

import ctypes
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings import driver as cuda

from fusile.errors import LaunchError
from fusile.target import Geometry, Source, TensorMap
from fusile.targets.cuda import driver, tensor_maps

SMALL = TensorMap(1, 32, torch.bfloat16, (100, 7), (208,), (32, 4), 64)
LARGE = replace(SMALL, pointer=0, shape=(100, 700))


@pytest.fixture
def library(monkeypatch):
    """Stand in for the driver. `launches` gets the parameters of each launch: three integers, and then the maps."""

    def fill(words, base):
        words[:2] = base.value, 2**64 - 1
        return 0

    def launch(config, function, parameters, extra):
        numbers = [ctypes.c_int64.from_address(address).value for address in parameters[:3]]
        maps = [(ctypes.c_uint64 * 2).from_address(address)[:] for address in parameters[3:]]
        library.launches.append((*numbers, *maps))
        library.parameters = parameters
        return 0

    def get_context(address):
        ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))[0] = 7

    library = Mock(launches=[])
    library.cuTensorMapEncodeTiled.side_effect = lambda words, dtype, rank, base, *_: fill(words, base)
    library.cuTensorMapReplaceAddress.side_effect = fill
    monkeypatch.setattr(tensor_maps, "_driver", lambda: library)
    monkeypatch.setattr(tensor_maps, "_driver_version", lambda: 13000)
    monkeypatch.setattr(tensor_maps, "_remembered", {})
    monkeypatch.setattr(driver, "_entry_points", lambda: (get_context, launch))
    monkeypatch.setattr(driver, "_context", lambda index: 7)
    monkeypatch.setattr(driver, "current_stream", lambda index: 0)
    return library


def launcher(*maps):
    return driver._launcher(0, 1, Source("k", "", 1, 1), Geometry((1, 1, 1), (1, 1, 1)), (5,), maps).enqueue


def test_the_encoder_gets_the_drivers_codes(library):
    enqueue = launcher(SMALL)
    enqueue([1 << 41, 1 << 40])
    words, dtype, rank, base, shape, strides, box, steps, *codes = library.cuTensorMapEncodeTiled.call_args.args
    assert ctypes.addressof(words) == library.parameters[3]
    assert ctypes.addressof(words) % 128 == 0
    assert (dtype, rank, base.value) == (cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, (1 << 40) + 32)
    assert (shape[:], strides[0], box[:], steps[:]) == ([100, 7], 208, [32, 4], [1, 1])
    assert codes == [
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    ]


@pytest.mark.parametrize(("room", "replaced"), [(100, [4096 + 32, 512]), (1, [4096 + 32, 2048 + 32, 512, 4096 + 32])])
def test_the_driver_is_asked_once_for_each_address_while_there_is_room(library, monkeypatch, room, replaced):
    monkeypatch.setattr(tensor_maps, "_MOST_REMEMBERED", room)
    enqueue = launcher(SMALL, LARGE)
    pointers = (1024, 2048), (1024, 2048), (1024, 4096), (480, 2048), (480, 4096)
    for pair in pointers:
        enqueue(pair)
    assert library.cuTensorMapEncodeTiled.call_count == 2
    assert [call.args[1].value for call in library.cuTensorMapReplaceAddress.call_args_list] == replaced
    assert library.launches == [(a, b, 5, [b + 32, 2**64 - 1 - 2**21], [a + 32, 2**64 - 1]) for a, b in pointers]


def test_two_maps_of_one_tensor_keep_their_own_bytes(library):
    enqueue = launcher(SMALL, replace(SMALL, start=64))
    for pointer in 1024, 2048, 1024:
        enqueue([0, pointer])
        assert [words[0] for words in library.launches[-1][3:]] == [pointer + 32, pointer + 64]


def test_a_map_that_the_driver_refuses_is_an_error_and_is_tried_again(library, monkeypatch):
    monkeypatch.setattr(driver, "_explain", str)
    library.cuTensorMapEncodeTiled.side_effect = [1, 0]
    enqueue = launcher(SMALL)
    with pytest.raises(LaunchError, match=r"Could not encode TensorMap.* for k"):
        enqueue([0, 1024])
    enqueue([0, 1024])
    assert library.cuTensorMapEncodeTiled.call_count == 2
