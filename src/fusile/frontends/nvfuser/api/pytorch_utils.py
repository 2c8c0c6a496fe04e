"""Implements nvFuser's module `pytorch_utils`: conversions of types, and helpers for tests and benchmarks."""

import gc
import unittest
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from fusile.frontends.nvfuser.enums import python_scalar_to_nvfuser_dtype, torch_dtype_to_nvfuser_dtype
from fusile.frontends.nvfuser.execute.profiler import peak_bandwidth_gbs
from fusile.ir.device import MAX_BLOCK_THREADS
from fusile.targets.cuda.driver import Gpu

__all__ = [
    "NumberTypeType",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

NumberTypeType = type[bool] | type[int] | type[float] | type[complex]


def retry_on_oom_or_skip_test(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a test. If it runs out of GPU memory it is tried again with the caches emptied, and then skipped."""

    @wraps(func)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            try:
                return func(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest(f"the GPU has too little memory: {reason}")  # pytest understands this too

    return retrying


def get_device_properties() -> dict[str, Any]:
    """Describe the current GPU, under nvFuser's keys."""
    device = torch.device("cuda", torch.cuda.current_device())
    properties = torch.cuda.get_device_properties(device)
    return {
        "gpu_name": properties.name,
        "gpu_compute_capability_major": properties.major,
        "gpu_compute_capability_minor": properties.minor,
        "gpu_gmem_bytes": properties.total_memory,
        "gpu_sm_count": properties.multi_processor_count,
        "gpu_max_threads_per_block": MAX_BLOCK_THREADS,
        "gpu_smem_bytes_per_block": properties.shared_memory_per_block,
        "gpu_regs_per_block": Gpu(device.index).device.registers_per_sm,  # One block may take them all.
        "gpu_clock_rate_khz": properties.clock_rate,
        "gpu_l2_bytes": properties.L2_cache_size,
        "gpu_mem_clock_khz": properties.memory_clock_rate,
        "gpu_mem_bus_width": properties.memory_bus_width,
        "gpu_max_threads_per_sm": properties.max_threads_per_multi_processor,
        "gpu_peak_bandwidth_gbps": peak_bandwidth_gbs(device),
    }


@cache
def __getattr__(name: str) -> dict[str, Any] | None:
    """Compute `DEVICE_PROPERTIES` at its first use, so that an import does not start CUDA."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module 'pytorch_utils' has no attribute {name!r}")
    return get_device_properties() if torch.cuda.is_available() else None
