"""Defines the functions that nvFuser has at the top of its package, which take a `Fusion` or use the active one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusile.frontends.nvfuser.api.definition import FusionDefinition
from fusile.frontends.nvfuser.api.fusion import Fusion, active_fusion
from fusile.frontends.nvfuser.api.handles import TensorView, Val
from fusile.frontends.nvfuser.execute.executor import Executor, flattened
from fusile.frontends.nvfuser.execute.validation import Reference
from fusile.options import Options


def _definition_of(fusion: Fusion) -> FusionDefinition:
    fd = FusionDefinition()
    fd._fusion = fusion
    return fd


def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    """Do what `fd.define_tensor` does in the active fusion, but leave it to the caller to call `add_input`."""
    fusion = active_fusion()
    fusion._not_added.append(tv := _definition_of(fusion).define_tensor(*args, **kwargs))
    return tv


def define_scalar(*args: Any, **kwargs: Any) -> Val:
    """Do what `fd.define_scalar` does in the active fusion, but leave it to the caller to call `add_input`."""
    fusion = active_fusion()
    scalar = _definition_of(fusion).define_scalar(*args, **kwargs)
    if scalar.is_symbolic():
        fusion._not_added.append(scalar)
    return scalar


def translate_fusion(fusion: Fusion) -> str:
    return repr(_definition_of(fusion))


def validate_with_auto_inferred_outputs(
    fusion: Fusion, fusion_outputs: Sequence[torch.Tensor], args: Iterable[Any]
) -> None:
    """Raise AssertionError unless the outputs are close to the reference's for these inputs."""
    reference = _reference(fusion, args)
    count = len(reference.results) - len(reference.written)
    reference.check(fusion_outputs, reference.results[:count], {})


def get_val_tolerances(fusion: Fusion, args: Iterable[Any]) -> list[tuple[float, float]]:
    """Return the absolute and the relative tolerance that `validate` gives each output."""
    reference = _reference(fusion, args)
    count = len(reference.results) - len(reference.written)
    return list(map(reference.tolerances, reference.results[:count]))


def _reference(fusion: Fusion, args: Iterable[Any]) -> Reference:
    inputs = flattened(args)
    return Reference(Executor(fusion._complete(), Options.parse()).translated(inputs), inputs)
