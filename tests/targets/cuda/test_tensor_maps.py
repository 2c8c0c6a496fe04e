"""What a launch asks of the driver for its tensor maps. emulator/test_tile_twins.py has the real driver."""

import ctypes
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings import driver as cuda

from fusile.errors import LaunchError
from fusile.target import Geometry, TensorMap
from fusile.targets.cuda import driver, tensor_maps
from fusile.targets.cuda.launch_record import PerThread

SMALL = TensorMap(1, 32, torch.bfloat16, (100, 7), (208,), (32, 4), 64)
LARGE = replace(SMALL, pointer=0, shape=(100, 700))


@pytest.fixture
def library(monkeypatch):
    def fill(words, *_):
        words[1] = 2**64 - 1
        return 0

    library = Mock(cuTensorMapEncodeTiled=Mock(side_effect=fill), cuTensorMapReplaceAddress=Mock(side_effect=fill))
    monkeypatch.setattr(tensor_maps, "_driver", lambda: library)
    monkeypatch.setattr(tensor_maps, "_driver_version", lambda: 13000)
    return library


def launch_with(local, *pointers):
    local.record.values[:2] = pointers
    assert driver._updating_maps(Mock(return_value=0), local, "k")(None, None, None, None) == 0


def records(*maps):
    return PerThread(Geometry((1, 1, 1), (1, 1, 1)), 2, (5,), maps)


def test_the_encoder_gets_the_drivers_codes(library):
    local = records(SMALL)
    launch_with(local, 1 << 41, 1 << 40)
    words, dtype, rank, base, shape, strides, box, steps, *codes = library.cuTensorMapEncodeTiled.call_args.args
    assert ctypes.addressof(words) == local.record.parameters[3]
    assert ctypes.addressof(words) % 128 == 0
    assert (dtype, rank, base.value) == (cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, (1 << 40) + 32)
    assert (shape[:], strides[0], box[:], steps[:]) == ([100, 7], 208, [32, 4], [1, 1])
    assert codes == [
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    ]


def test_a_map_is_encoded_once_and_moved_only_with_its_tensor(library):
    local = records(SMALL, LARGE)
    for pointers in (1024, 2048), (1024, 2048), (1024, 4096), (1024, 4096):
        launch_with(local, *pointers)
    assert library.cuTensorMapEncodeTiled.call_count == 2
    assert [call.args[1].value for call in library.cuTensorMapReplaceAddress.call_args_list] == [4096 + 32]
    second_words = [ctypes.c_uint64.from_address(encoded.address + 8).value for encoded in local.record.maps]
    assert second_words == [2**64 - 1 - 2**21, 2**64 - 1]


def test_a_map_that_the_driver_refuses_is_an_error_and_is_tried_again(library, monkeypatch):
    monkeypatch.setattr(driver, "_explain", str)
    library.cuTensorMapEncodeTiled.side_effect = [1, 0]
    local = records(SMALL)
    with pytest.raises(LaunchError, match=r"Could not encode TensorMap.* for k"):
        launch_with(local, 0, 1024)
    launch_with(local, 0, 1024)
    assert library.cuTensorMapEncodeTiled.call_count == 2
