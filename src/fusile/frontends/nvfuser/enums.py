"""Defines nvFuser's enumerations, and maps its data types to PyTorch's."""

import enum

import torch

from fusile.errors import DefinitionError


class DataType(enum.Enum):
    Double = enum.auto()
    Float = enum.auto()
    Half = enum.auto()
    BFloat16 = enum.auto()
    Int = enum.auto()
    Int32 = enum.auto()
    UInt64 = enum.auto()
    Index = enum.auto()
    Bool = enum.auto()
    Float8_e4m3fn = enum.auto()
    Float8_e5m2 = enum.auto()
    Float8_e8m0fnu = enum.auto()
    Float4_e2m1fn = enum.auto()
    Float4_e2m1fn_x2 = enum.auto()
    ComplexFloat = enum.auto()
    ComplexDouble = enum.auto()
    Null = enum.auto()
    Int8 = enum.auto()


class ParallelType(enum.Enum):
    serial = enum.auto()
    unroll = enum.auto()
    unswitch = enum.auto()
    vectorize = enum.auto()
    block_x = enum.auto()  # the threads of a block
    block_y = enum.auto()
    block_z = enum.auto()
    cluster_x = enum.auto()
    grid_x = enum.auto()
    grid_y = enum.auto()
    grid_z = enum.auto()
    mesh_x = enum.auto()
    mesh_y = enum.auto()
    mesh_z = enum.auto()
    stream = enum.auto()
    mma = enum.auto()
    tma = enum.auto()


# `global` is a keyword, so that member has a second name.
MemoryType = enum.Enum(
    "MemoryType", {"local": 0, "shared": 1, "global_": 2, "global": 2, "tensor": 3, "symmetric": 4}, module=__name__
)
CacheOp = enum.Enum(
    "CacheOp", {"unspecified": 0, "all_levels": 1, "streaming": 2, "global_": 3, "global": 3}, module=__name__
)


class LoadStoreOpType(enum.Enum):
    set = enum.auto()
    load_matrix = enum.auto()
    cp_async = enum.auto()
    tma = enum.auto()


class SchedulerType(enum.Enum):
    none = enum.auto()
    no_op = enum.auto()
    pointwise = enum.auto()
    matmul = enum.auto()
    reduction = enum.auto()
    inner_persistent = enum.auto()
    inner_outer_persistent = enum.auto()
    outer_persistent = enum.auto()
    transpose = enum.auto()
    expr_eval = enum.auto()
    resize = enum.auto()
    scan = enum.auto()


class IdMappingMode(enum.Enum):
    exact = enum.auto()
    almost_exact = enum.auto()
    broadcast = enum.auto()
    permissive = enum.auto()
    loop = enum.auto()


DATA_TYPES = {
    torch.float64: DataType.Double,
    torch.float32: DataType.Float,
    torch.float16: DataType.Half,
    torch.bfloat16: DataType.BFloat16,
    torch.int64: DataType.Int,
    torch.int32: DataType.Int32,
    torch.int8: DataType.Int8,
    torch.uint64: DataType.UInt64,
    torch.bool: DataType.Bool,
    torch.float8_e4m3fn: DataType.Float8_e4m3fn,
    torch.float8_e5m2: DataType.Float8_e5m2,
    torch.float8_e8m0fnu: DataType.Float8_e8m0fnu,
    torch.float4_e2m1fn_x2: DataType.Float4_e2m1fn_x2,
    torch.complex64: DataType.ComplexFloat,
    torch.complex128: DataType.ComplexDouble,
}
PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_DTYPES = {ours: theirs for theirs, ours in DATA_TYPES.items()}
_DTYPES |= {DataType.Index: torch.int64, DataType.Float4_e2m1fn: torch.float4_e2m1fn_x2}


def torch_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, DataType) or dtype not in _DTYPES:
        raise DefinitionError(f"expected a DataType that a tensor can have, but got {dtype!r}")
    return _DTYPES[dtype]


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    known = PYTHON_TYPES.get(dtype) if isinstance(dtype, type) else dtype
    if known is None or known not in DATA_TYPES:
        raise DefinitionError(f"no DataType stands for {dtype}")
    return DATA_TYPES[known]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))
