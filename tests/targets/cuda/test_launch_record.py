import ctypes
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver

from fusile.target import Geometry
from fusile.targets.cuda.launch_record import LaunchRecord, PerThread


def test_the_layout_is_the_drivers():
    geometry = Geometry((8, 6, 4), (32, 2, 3), shared=70_000, cluster=(4, 2, 1), dependent=True)
    record = LaunchRecord(geometry, 0, ())
    record.config.stream = 1 << 40
    config = driver.CUlaunchConfig(ctypes.addressof(record.config))
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == geometry.grid
    assert (config.blockDimX, config.blockDimY, config.blockDimZ) == geometry.block
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (70_000, 1 << 40, 2)

    first = ctypes.addressof(record.config.attributes.contents)
    cluster, dependent = (driver.CUlaunchAttribute(first + 72 * i) for i in range(2))
    ids, shape = driver.CUlaunchAttributeID, cluster.value.clusterDim
    assert cluster.id == ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    assert (shape.x, shape.y, shape.z) == geometry.cluster
    assert dependent.id == ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert dependent.value.programmaticStreamSerializationAllowed == 1


def test_sizes_follow_the_pointers_at_either_width():
    record = LaunchRecord(Geometry((1, 1, 1), (1, 1, 1)), 2, (-7, 1 << 40))
    assert ctypes.c_int.from_address(record.parameters[2]).value == -7
    assert ctypes.c_int64.from_address(record.parameters[3]).value == 1 << 40


def test_threads_do_not_share_a_record():
    local = PerThread(Geometry((1, 1, 1), (1, 1, 1)), 1, (5,))
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(lambda: local.record).result()
    assert list(theirs.values) == list(local.record.values)
    assert set(theirs.parameters).isdisjoint(local.record.parameters)
