"""Makes the `save_pretrained` of transformers write a model with quantized layers as a checkpoint that says so.

A model that `from_pretrained` loaded is written as its maker wrote it. One that Fusile quantized is written in the
format of compressed-tensors.

Left to itself, transformers would save our buffers under a configuration that says nothing of them, and would start
those layers at random when it loads them. It has no hook for saving, and a model cannot know that a part of it was
quantized. So the method is wrapped once, on the base class, and models without quantized layers pass through unchanged.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from fusile.compose.block_scales import NVFP4_BLOCK
from fusile.quantized import checks, stored
from fusile.quantized.checkpoints.layers import stored_tensors
from fusile.quantized.experts import Experts, Llama4Moe, SideBySide
from fusile.quantized.formats import Weights
from fusile.quantized.modules import Conv1D, GroupedLinear, Linear, QuantizedLayer

_FORMAT = "nvfp4-pack-quantized"
_WEIGHTS = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False, "group_size": NVFP4_BLOCK}


@dataclass(frozen=True)
class Source:
    """A model that `from_pretrained` loaded keeps this, as `fusile_source`, to be saved in the same form."""

    config: dict[str, Any]  # This is the checkpoint's `quantization_config`.
    calibration: stored.State  # These are its scales for activations, which other engines use.


def wrap_save_pretrained() -> None:
    """Wrap `save_pretrained` if the program has imported transformers' models. Fusile does not depend on them."""
    if library := sys.modules.get("transformers.modeling_utils"):
        _wrap(library.PreTrainedModel)


@functools.cache
def _wrap(base: Any) -> None:
    original: Callable[..., Any] = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if saves_only_adapters or not any(isinstance(module, QuantizedLayer) for module in model.modules()):
            return original(model, *args, **kwargs)
        checks.require(
            getattr(model, "hf_quantizer", None) is None,
            "a model with both Fusile's layers and another library's quantization cannot be saved by save_pretrained; "
            "save its state_dict instead",
        )
        call = inspect.signature(original).bind(model, *args, **kwargs)
        call.apply_defaults()
        state = dict(call.arguments["state_dict"] or model.state_dict())
        converters = _converters(model)
        config = _store_as_loaded(model, state) if _is_as_loaded(model) else _store(model, state, converters)
        call.arguments["state_dict"] = state
        # Renaming tensors for the original format is harmless, but splitting or permuting packed data is not, and the
        # reader of compressed checkpoints drops unquantized tensors that it has to merge. It also reads its own names.
        if call.arguments["save_original_format"] and _is_restructured(state, converters):
            call.arguments["save_original_format"] = False
        with _configured(model.config, config):
            return original(*call.args, **call.kwargs)

    base.save_pretrained = save_pretrained


def _converters(model: nn.Module) -> list[Any]:
    """Return the rules by which transformers merges, splits or permutes a checkpoint's tensors for this model."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [rule for rule in get_model_conversion_mapping(model) if hasattr(rule, "operations")]


def _is_restructured(state: stored.State, converters: list[Any]) -> bool:
    reversed_rules = [converter.reverse_transform() for converter in converters]
    return any(rule.rename_source_key(key)[1] for rule in reversed_rules for key in state)


def _is_as_loaded(model: nn.Module) -> bool:
    layers = (module for module in model.modules() if isinstance(module, QuantizedLayer))
    return hasattr(model, "fusile_source") and all(layer.stored_as for layer in layers)


def _store_as_loaded(model: Any, state: stored.State) -> dict[str, Any]:
    """Rewrite `state` to the layouts of the checkpoint that the model came from, and return its configuration."""
    source: Source = model.fusile_source
    for name, module in model.named_modules():
        if type(module).__name__ == "Llama4TextExperts" and source.config.get("quant_method") == "compressed-tensors":
            _split_unquantized_experts(state, name)
        if isinstance(module, GroupedLinear | SideBySide):
            stored.rename(state, f"{name}.bias", f"{name}_bias")
        if isinstance(module, QuantizedLayer):
            weights = Weights(module.format, {field: state.pop(f"{name}.{field}") for field in module.tensor_names})
            # The layers inside a `SideBySide` all belong to the parameter that it stands for.
            key = f"{name}.weight" if isinstance(module, Linear) else re.sub(r"\.parts\.\d+$", "", name)
            state.update(stored_tensors(key, weights, module.stored_as))
    state.update(source.calibration)
    return source.config


def _store(model: Any, state: stored.State, converters: list[Any]) -> dict[str, Any]:
    """Rewrite `state` to the forms that transformers reads correctly, and return its `quantization_config`."""
    for name, module in model.named_modules():
        if isinstance(module, SideBySide) or (isinstance(module, QuantizedLayer) and module.format != "nvfp4"):
            raise ValueError(
                f"save_pretrained cannot write {name}, which keeps the quantization of its checkpoint, "
                "apart from its model or beside layers that were quantized later; save the state_dict instead"
            )
    unquantized = []
    groups = {"linear": _scheme("Linear", strategy="tensor_group", scale_dtype="torch.float8_e4m3fn")}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and not isinstance(module, Linear):
            unquantized.append(name)
        elif isinstance(module, Conv1D):
            stored.dequantize_matrices(state, name, f"{name}.weight", module.weight_dtype, is_transposed=True)
        elif isinstance(module, Llama4Moe):
            for layer, parts in stored.EXPERT_NAMES[0].items():
                stored.split_experts(state, f"{name}.experts.{layer}", parts)
        elif type(module).__name__ == "Llama4TextExperts":
            unquantized += _split_unquantized_experts(state, name)
        elif isinstance(module, Experts) and _store_experts(state, name, module, converters):
            experts = _scheme(r"re:.*experts\.\d+\.\w+$", strategy="group", scale_dtype="torch.float32")
            groups["experts"] = experts

    if not isinstance(getattr(model, "lm_head", None), Linear):
        unquantized.append("lm_head")
    # The same folder can be loaded with and without the model's head, which adds or removes this prefix.
    prefix = f"{model.base_model_prefix}."
    ignored = (f"re:({re.escape(prefix)})?{re.escape(name.removeprefix(prefix))}$" for name in unquantized)
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(dict.fromkeys(ignored)),
    }


def _scheme(target: str, **scales: str) -> dict[str, Any]:
    return {"targets": [target], "format": _FORMAT, "weights": _WEIGHTS | scales}


def _store_experts(state: stored.State, name: str, experts: Experts, converters: list[Any]) -> bool:
    """Rewrite one experts module, and return whether it stays packed. It can if transformers loads experts singly."""

    def is_merged_into(layer: str, part: str) -> bool:
        return any(
            converter.rename_source_key(f"{name}.0.{part}.weight")[0] == f"{name}.{layer}"
            and {type(step).__name__ for step in converter.operations} <= {"MergeModulelist", "Concatenate"}
            for converter in converters
        )

    layers = (experts.first, "down_proj")
    for names in stored.EXPERT_NAMES:
        if names.keys() == set(layers) and all(is_merged_into(a, part) for a in layers for part in names[a]):
            for layer in layers:
                stored.fold_global_scale(state, f"{name}.{layer}")
                stored.split_experts(state, f"{name}.{layer}", names[layer])
            return True
    for layer in layers:
        key = f"{name}.{layer}"
        stored.dequantize_matrices(state, key, key, getattr(experts, layer).weight_dtype, experts.is_transposed)
        stored.rename(state, f"{key}.bias", f"{key}_bias")
    return False


def _split_unquantized_experts(state: stored.State, name: str) -> list[str]:
    """Store Llama 4's experts as linear layers, as any compressed checkpoint must, and return their names."""
    names = []
    for layer, parts in stored.EXPERT_NAMES[0].items():
        for expert, matrix in enumerate(state.pop(f"{name}.{layer}")):
            for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                names.append(f"{name}.{expert}.{part}")
                state[f"{names[-1]}.weight"] = rows.contiguous()
    return names


@contextmanager
def _configured(config: Any, quantization: dict[str, Any]) -> Iterator[None]:
    """Set `quantization_config` only while saving. It describes the files, and other models may share `config`."""
    before = vars(config).get("quantization_config")
    config.quantization_config = quantization
    try:
        yield
    finally:
        if before is None:
            del config.quantization_config
        else:
            config.quantization_config = before
