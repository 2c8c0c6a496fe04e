"""Finds the layers of a model that can have NVFP4 weights, and replaces them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusile.compose.block_scales import NVFP4_BLOCK
from fusile.quantized import checks
from fusile.quantized.functions import fitting_scale
from fusile.quantized.kinds import CONV1D, LINEAR, Kind, kind_of, put_in_place, tied
from fusile.torch_api.modules import has_call_hooks, has_state_hooks

ROUTERS = ("gate", "router", "shared_expert_gate")  # they are small, and a changed choice changes much
# Inference engines run each of these sets of sibling layers as one matmul, which has one global scale.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj"), ("w1", "w3"))
_LORA = re.compile(r"lora(_?(a|b|down|up))?", re.IGNORECASE)

_M = TypeVar("_M", bound=nn.Module)


def quantize_model(model: _M, skip: str | Iterable[str] = ()) -> _M:
    """Give the linear layers and the experts of `model` NVFP4 weights, in place, and return the model.

    It leaves the output head, the routers, adapters, layers that share or compute their weights, and all that is in a
    module whose name matches one of the patterns `skip`, such as "*.o_proj". The experts of a layer are one module.
    A converted layer keeps its forward and backward hooks.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        checks.require(any(fnmatchcase(name, pattern) for name in modules), f"no module's name matches {pattern!r}")
    checks.require(not kind_of(model), "a layer cannot replace itself; use Linear.from_weight, or pass what holds it")

    left = _left_alone(model, modules, patterns)
    found = {name: kind for name, module in modules.items() if module not in left and (kind := kind_of(module))}

    for name, kind in found.items():
        advice = f"; leave it out with skip=[{name!r}]"
        if obstacle := _obstacle(modules[name], kind):
            raise ValueError(f"the layer {name!r} has {obstacle}, which quantizing it would lose{advice}")
        for width in (weight.shape[-1] for weight in kind.weights(modules[name]).values()):
            checks.require(
                width % NVFP4_BLOCK == 0,
                f"the layer {name!r} has {width} input features, no multiple of {NVFP4_BLOCK}{advice}",
            )
    # Nothing changes until all is converted, so that a failure leaves the model whole.
    converted: dict[nn.Module, nn.Module] = {}
    scales = _shared_scales({name: modules[name] for name, kind in found.items() if kind is LINEAR})
    for name, kind in found.items():
        if (module := modules[name]) not in converted:
            try:
                converted[module] = _converted(module, kind, scales.get(name))
            except ValueError as error:
                raise ValueError(f"cannot quantize {name}: {error}") from None
    for name in found:
        put_in_place(model, name, modules[name], converted[modules[name]])
    return model


def _converted(module: nn.Module, kind: Kind, shared_scale: Tensor | None) -> nn.Module:
    options: dict[str, Any] = {} if shared_scale is None else {"global_scale": shared_scale}
    layers = {name: kind.layer.from_weight(weight, **options) for name, weight in kind.weights(module).items()}
    return kind.assemble(module, layers)


def _obstacle(module: nn.Module, kind: Kind) -> str | None:
    """Name what the user attached to the module that its replacement could not keep, if there is anything."""
    absorbed = [module.get_submodule(child) for child in kind.absorbs]
    if any(has_call_hooks(child) for child in absorbed):
        return f"hooks on its {' or '.join(kind.absorbs)}"
    for part in module, *absorbed:
        if part.forward != MethodType(type(part).forward, part):
            return "a replaced forward"
        if has_state_hooks(part):
            return "hooks on its state_dict"
    return None


def _shared_scales(layers: dict[str, Any]) -> dict[str, Tensor]:
    """Return the global scale of each linear layer that shares one with its siblings."""
    sets: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in layers:
        parent, _, own = name.rpartition(".")
        for siblings in _FUSED:
            if own in siblings:
                sets.setdefault((parent, siblings), []).append(name)
    scales = {}
    for names in sets.values():
        sizes = [layers[name].weight.detach().abs().amax().float() for name in names]
        scale = fitting_scale(torch.stack([size.to(sizes[0].device) for size in sizes]).amax())
        scales.update({name: scale.to(size.device) for name, size in zip(names, sizes, strict=True)})
    return scales


def _adapters(modules: dict[str, nn.Module], left: set[nn.Module]) -> set[nn.Module]:
    """Return the layers that are trained on top of others, and would stop learning if they were quantized.

    They are those that PEFT lists as adapters, those named like `lora_A`, and the trainable ones within a module
    that wraps a frozen layer. A frozen layer that is `left` anyway, such as a tied head, does not count.
    """
    adapters: set[nn.Module] = set()
    for module in modules.values():
        for name, child in module.named_children():
            if name in getattr(module, "adapter_layer_names", ()) or _LORA.fullmatch(name):
                adapters.update(child.modules())
        if any(child not in left and _is_linear(child, trainable=False) for child in module.children()):
            adapters.update(layer for layer in module.modules() if _is_linear(layer, trainable=True))
    return adapters


def _is_linear(module: Any, trainable: bool) -> bool:
    return kind_of(module) in (LINEAR, CONV1D) and module.weight.requires_grad == trainable


def _left_alone(model: nn.Module, modules: dict[str, nn.Module], patterns: list[str]) -> set[nn.Module]:
    """Return the modules that stay unquantized: tied ones, the head, skipped ones, routers and adapters."""
    left = tied(modules.values())
    if callable(head := getattr(model, "get_output_embeddings", None)):
        left.add(head())
    for name, module in modules.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns) or (
            name.rpartition(".")[2] in ROUTERS and any("expert" in sibling for sibling in _siblings(name, modules))
        ):
            left.update(module.modules())
    left |= _adapters(modules, left)
    holders = (m for m in modules.values() if any(c in left for name, c in m.named_children() if name == "experts"))
    return left | set(holders)


def _siblings(name: str, modules: dict[str, nn.Module]) -> list[str]:
    return [child for child, _ in modules[name.rpartition(".")[0]].named_children()]
