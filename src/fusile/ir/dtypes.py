"""The element types that kernels handle, and their names in CUDA."""

import torch

# A number that is too large for e4m3 becomes NaN in PyTorch 2.11, and the largest finite value in 2.13.
_E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()

C_NAMES: dict[torch.dtype, str] = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.uint16: "uint16",
    torch.uint32: "uint32",
    torch.uint64: "uint64",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int",
    torch.int64: "int64",
    torch.float8_e4m3fn: "e4m3_saturating" if _E4M3_SATURATES else "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "half",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}
HALVES = (torch.float16, torch.bfloat16)  # Values of these types are computed two to a register.
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
ADDED_IN_VECTORS = (torch.float32, *HALVES)  # These are the types for which vector atomics exist.


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which eager PyTorch computes with values of `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
