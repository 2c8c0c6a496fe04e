"""Finds the launches that a GPU would refuse, so that the emulator refuses them too."""

import math
import re
from collections.abc import Iterator

from fusile.ir.device import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, MAX_PARAMETER_BYTES, Device
from fusile.target import Geometry, Source
from fusile.targets.emulator.build import parameter_bytes

MAX_CLUSTER = 16  # on any GPU; the runtime has room for no more
_MAP_BYTES = 128  # the size of a tensor map, and its alignment


def _all_parameter_bytes(source: Source) -> int:
    scalars = sum(parameter_bytes(source))
    return (math.ceil(scalars / _MAP_BYTES) + source.maps) * _MAP_BYTES if source.maps else scalars


def broken_limits(source: Source, geometry: Geometry, device: Device) -> Iterator[str]:
    grid, block, cluster = geometry.grid, geometry.block, geometry.cluster
    for name, sizes, limits in ("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK):
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            yield f"{name} {sizes} is not between (1, 1, 1) and {limits}"
    if any(size < 1 or blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        yield f"cluster {cluster} does not divide grid {grid}"
    if geometry.dependent and not device.has_dependent_launch:
        yield "a dependent launch needs sm_90"

    bounds = re.search(r"__launch_bounds__\(\s*(\d+)\s*[,)]", source.text)
    for what, amount, limit in (
        ("threads in a block", math.prod(block), MAX_BLOCK_THREADS),
        ("threads under __launch_bounds__", math.prod(block), int(bounds[1]) if bounds else math.inf),
        ("blocks in a cluster", math.prod(cluster), min(device.max_cluster, MAX_CLUSTER)),
        ("bytes of shared memory", geometry.shared, device.shared_per_block),
        ("bytes of parameters", _all_parameter_bytes(source), MAX_PARAMETER_BYTES),
    ):
        if not 0 <= amount <= limit:
            yield f"{amount} {what}, where the limit is {limit}"
