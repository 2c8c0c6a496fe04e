"""Defines nvFuser's `LaunchParams` and `CompileParams`, and checks compiled kernels against what they demand."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from fusile.errors import ScheduleError
from fusile.frontends.nvfuser.enums import DataType
from fusile.runtime.variant import InUse

FREE = -1


@dataclass
class LaunchParams:
    """The dimensions that a kernel's grid and block must have. The schedule decides them, and -1 accepts any."""

    gdimx: int = FREE
    gdimy: int = FREE
    gdimz: int = FREE
    bdimx: int = FREE
    bdimy: int = FREE
    bdimz: int = FREE


@dataclass(kw_only=True)
class CompileParams:
    """`device` says where to run, and an `index_type` of Int32 refuses a kernel that needs wider indices.

    Fusile chooses the rest for each kernel itself, so the other fields change nothing.
    """

    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: torch.device | None = None
    include_paths: Sequence[str] = ()


def check_demands(kernels: Sequence[InUse], launch: LaunchParams | None, compile_params: CompileParams | None) -> None:
    """Raise ScheduleError if a kernel is not as the parameters demand."""
    index_type = compile_params.index_type if compile_params else None
    if index_type not in (None, DataType.Int32, DataType.Int):
        raise ScheduleError(f"the index type must be DataType.Int32 or DataType.Int, not {index_type}")
    for kernel in kernels:
        if index_type is DataType.Int32 and kernel.source.wide:
            raise ScheduleError(f"the index type is Int32, but {kernel.source.name} needs 64 bits at these sizes")
        actual = (*kernel.geometry.grid, *kernel.geometry.block)
        for (name, wanted), found in zip(asdict(launch or LaunchParams()).items(), actual, strict=True):
            if wanted not in (FREE, found):
                raise ScheduleError(
                    f"{name} is constrained to {wanted}, but the schedule gives {kernel.source.name} {found}; "
                    "change the schedule or the plan instead"
                )
