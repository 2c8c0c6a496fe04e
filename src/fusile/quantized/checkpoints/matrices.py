"""Groups a checkpoint's tensors into quantized matrices, and checks each tensor as it is read.

A matrix is known by its *key*, which is the name that its weight would have if it were not quantized. Its tensors are
known by their *fields*. So `mlp.up_proj.qweight` is the field "qweight" of `mlp.up_proj.weight`. Experts that are
stored in one tensor are a parameter and not a module, and an underscore precedes their fields:
`experts.down_proj_blocks` is the field "blocks" of `experts.down_proj`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusile.errors import CheckpointError

_BATCHED = re.compile(r"(.*\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
# Any one of these fields shows that a matrix is quantized, even if its other tensors are missing.
_QUANTIZED_FIELDS = {
    *("weight_packed", "weight_scale", "weight_global_scale", "weight_scale_2", "weight_scale_inv", "scale_inv"),
    *("qweight", "qzeros", "g_idx", "blocks"),
}


def key_of(matrix: str, field: str) -> str:
    """Return the name in the checkpoint of one of a matrix's tensors."""
    if matrix.endswith(".weight"):
        return matrix.removesuffix("weight") + field
    return matrix if field == "weight" else f"{matrix}_{field}"


def _split(key: str) -> tuple[str, str]:
    """Undo `key_of`."""
    if batched := _BATCHED.fullmatch(key):
        return batched[1], batched[2] or "weight"
    module, _, field = key.rpartition(".")
    return f"{module}.weight", field


@dataclass(frozen=True)
class Matrix:
    key: str
    tensors: dict[str, Tensor]  # These are keyed by their fields. A bias is not among them.

    @property
    def is_batched(self) -> bool:
        """Return whether the key is that of all experts' matrices."""
        return not self.key.endswith(".weight")

    def error(self, field: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{key_of(self.key, field)} {problem}")

    def typed(self, field: str, dtypes: Sequence[torch.dtype]) -> Tensor:
        if field not in self.tensors:
            others = ", ".join(f"{name} ({t.dtype})" for name, t in self.tensors.items())
            raise CheckpointError(f"the checkpoint lacks {key_of(self.key, field)}, which must come with its {others}")
        if (tensor := self.tensors[field]).dtype not in dtypes:
            raise self.error(field, f"must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        return tensor

    def codes(self, field: str, dtypes: Sequence[torch.dtype], ranks: Sequence[int] = (2,)) -> Tensor:
        """Return the tensor that holds the codes. The shapes of the others follow from its shape."""
        tensor = self.typed(field, dtypes)
        if tensor.dim() not in ranks or not tensor.numel():
            raise self.error(field, f"has the shape {list(tensor.shape)}, which is not that of a packed matrix")
        return tensor

    def shaped(self, field: str, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> Tensor:
        """Return a tensor with this shape. Libraries differ in whether they keep axes of length 1."""
        tensor = self.typed(field, dtypes)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            others = (f"{name} {list(t.shape)}" for name, t in self.tensors.items() if name != field)
            raise self.error(
                field,
                f"has the shape {list(tensor.shape)}, but must have {list(shape)} "
                f"to fit the quantization_config and {', '.join(others)}",
            )
        return tensor.reshape(shape)

    def allow_only(self, fields: Iterable[str]) -> None:
        """Refuse any other tensor. It would take part in dequantizing, in a way that is not known here."""
        if unknown := sorted(self.tensors.keys() - set(fields)):
            raise self.error(unknown[0], "is not a tensor of this layer's quantization scheme")

    def to(self, device: torch.device) -> "Matrix":
        """Copy the tensors, so that the model does not depend on files that it may later be saved over."""
        return replace(self, tensors={field: t.to(device, copy=True) for field, t in self.tensors.items()})


def transposed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Transpose each matrix of a batch of experts, and likewise its scales."""
    return {field: t.mT if t.dim() == 3 else t for field, t in tensors.items()}


def take_matrices(state: dict[str, Tensor]) -> dict[str, Matrix]:
    """Remove the tensors of the quantized matrices from `state`, and return those matrices by their keys."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        matrix, field = _split(key)
        if field != "bias":
            groups.setdefault(matrix, {})[field] = tensor
    matrices = {key: Matrix(key, tensors) for key, tensors in groups.items() if _is_quantized(key, tensors)}
    for key, found in matrices.items():
        for field in found.tensors:
            del state[key_of(key, field)]
    return matrices


def _is_quantized(key: str, tensors: dict[str, Tensor]) -> bool:
    """A narrow weight counts even if it has no scale, or else transformers would cast its codes and use them."""
    weight = tensors.get("weight")
    is_narrow = weight is not None and (weight.itemsize == 1 or not weight.is_floating_point())
    has_batched_scales = "scales" in tensors and not key.endswith(".weight")
    return is_narrow or has_batched_scales or not _QUANTIZED_FIELDS.isdisjoint(tensors)
