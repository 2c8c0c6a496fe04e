"""Converts a layer's weights between the form of its `state_dict` and the forms that they take in checkpoints.

Each function rewrites a dictionary of tensors in place. `layer` is the full name of a quantized layer, such as
"mlp.experts.down_proj". docs/quantization.md says which models are saved in which form, and why.
"""

import torch
from torch import Tensor

from fusile.compose.block_scales import E4M3
from fusile.quantized.functions import dequantize

State = dict[str, Tensor]

TYPES = {"weight_packed": torch.uint8, "weight_scale": E4M3, "weight_global_scale": torch.float32}
# For each grouped layer of the experts, the linear layers of one expert whose rows it stacks. Families differ in these.
EXPERT_NAMES = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    {"up_proj": ("up_proj",), "down_proj": ("down_proj",)},
)


def private_key(weight: str, field: str) -> str:
    """Return the key of one of a layer's own tensors, in a checkpoint that has the weight in another form.

    Only Fusile reads this key. It does not start with the weight's own name, because transformers would then take it
    for a part of the weight.
    """
    holder, dot, name = weight.rpartition(".")
    return f"{holder}{dot}nvfp4_{field.removeprefix('weight_')}_of_{name}"


def is_private(key: str) -> bool:
    return key.rpartition(".")[2].startswith("nvfp4_")


def rename(state: State, old: str, new: str) -> None:
    if old in state:
        state[new] = state.pop(old)


def split_experts(state: State, layer: str, parts: tuple[str, ...]) -> None:
    """Store a grouped layer as one linear layer for each expert and each of `parts`.

    For example, `experts.gate_up_proj` [G, 2 N, K] becomes `experts.0.gate_proj` [N, K], `experts.0.up_proj`, and so
    on.
    """
    holder = layer.rpartition(".")[0]
    for field in TYPES:
        for expert, t in enumerate(state.pop(f"{layer}.{field}")):
            pieces = t.chunk(len(parts)) if t.dim() else [t[None].clone() for _ in parts]
            for part, piece in zip(parts, pieces, strict=True):
                state[f"{holder}.{expert}.{part}.{field}"] = piece


def join_experts(state: State, layer: str, parts: tuple[str, ...], groups: int) -> None:
    """Undo `split_experts`, if the state has all of these experts."""
    holder = layer.rpartition(".")[0]
    experts = [[f"{holder}.{expert}.{part}" for part in parts] for expert in range(groups)]
    if not all(f"{name}.{field}" in state for names in experts for name in names for field in TYPES):
        return
    for field in TYPES:
        joined = torch.stack([torch.cat([state.pop(f"{name}.{field}") for name in names]) for names in experts])
        if field == "weight_global_scale":
            if (joined != joined[:, :1]).any():
                raise RuntimeError(f"cannot load {layer}: {' and '.join(parts)} must share an expert's global scale")
            joined = joined[:, 0]
        state[f"{layer}.{field}"] = joined


def fold_global_scale(state: State, layer: str) -> None:
    """Divide the block scales of a grouped layer by their global scales, in fp32, and leave global scales of 1."""
    overall = state[private_key(layer, "weight_global_scale")] = state[f"{layer}.weight_global_scale"].cpu()
    state[f"{layer}.weight_scale"] = state[f"{layer}.weight_scale"].cpu().float() / overall[:, None, None]
    state[f"{layer}.weight_global_scale"] = torch.ones_like(overall)


def unfolded(scales: Tensor, global_scale: Tensor) -> Tensor:
    """Undo the division of `fold_global_scale`. Rounding to e4m3 removes its error, so the same bits return."""
    return (scales * global_scale).to(E4M3)


def unfold_global_scale(state: State, layer: str) -> None:
    """Undo `fold_global_scale`."""
    if (key := private_key(layer, "weight_global_scale")) in state and f"{layer}.weight_scale" in state:
        overall = state[f"{layer}.weight_global_scale"] = state.pop(key)
        state[f"{layer}.weight_scale"] = unfolded(state[f"{layer}.weight_scale"], overall[:, None, None])


def dequantize_matrices(state: State, layer: str, key: str, dtype: torch.dtype, is_transposed: bool) -> None:
    """Store the layer's weights under `key` as plain numbers. They go to the CPU, as the GPU may have no room.

    The packed tensors are kept too, since quantizing again would change the blocks whose scales are subnormal or zero.
    """
    packed, scales, overall = tensors = [state.pop(f"{layer}.{field}") for field in TYPES]
    weight = dequantize(packed, scales, overall, dtype)
    state[key] = (weight.mT if is_transposed else weight).contiguous().cpu()
    state.update({private_key(key, field): t for field, t in zip(TYPES, tensors, strict=True)})


def restore_packed(state: State, prefix: str, key: str) -> None:
    """Undo `dequantize_matrices`. `prefix` starts the names of the layer's tensors."""
    if key in state and all(private_key(key, field) in state for field in TYPES):
        del state[key]
        state.update({f"{prefix}{field}": state.pop(private_key(key, field)) for field in TYPES})


def refuse_unquantized(state: State, key: str) -> None:
    """Raise if the state holds unquantized weights, which `load_state_dict(strict=False)` would silently ignore."""
    if key in state:
        raise RuntimeError(
            f"cannot load {key} into a layer with quantized weights; load the checkpoint first, and then quantize"
        )


def restore_types(state: State, prefix: str, types: dict[str, torch.dtype]) -> None:
    """Cast a layer's tensors back to their proper types. Raise if that would lose data."""
    for field, dtype in types.items():
        given = state.get(key := prefix + field)
        if given is None or given.dtype == dtype:
            continue
        # A cast to a wider float can be undone. After a cast to a narrower one, nothing shows what was lost.
        is_wider = dtype.is_floating_point and given.is_floating_point() and given.itemsize > dtype.itemsize
        if not (is_wider and torch.equal(given.to(dtype).to(given.dtype), given)):
            raise RuntimeError(
                f"{key} must be {dtype}, but the checkpoint has {given.dtype}, which does not convert exactly; "
                "do not cast the tensors of quantized layers when saving or loading them"
            )
        state[key] = given.to(dtype)
