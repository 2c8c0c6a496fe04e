"""Finds the layers of a model that can have NVFP4 weights, and replaces them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from fusile.frontend.block_scales import NVFP4_BLOCK
from fusile.nvfp4 import checks
from fusile.nvfp4.experts import Experts, Llama4Moe
from fusile.nvfp4.modules import Linear

ROUTERS = ("gate", "router", "shared_expert_gate")  # they are small, and a changed choice changes much
_EXPERTS_WEIGHTS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})

_M = TypeVar("_M", bound=nn.Module)


@dataclass(frozen=True)
class _Kind:
    widths: Callable[[Any], list[int]]  # the input features of each of its products
    convert: Callable[[Any], nn.Module]


_LINEAR = _Kind(lambda m: [m.in_features], lambda m: Linear.from_weight(m.weight, m.bias))
_BY_CLASS_NAME = {
    "Conv1D": _Kind(lambda m: [m.weight.shape[0]], lambda m: Linear.from_weight(m.weight.T, m.bias)),
    "Llama4TextMoe": _Kind(Llama4Moe.widths, Llama4Moe),
}


def _kind(module: nn.Module) -> _Kind | None:
    """A subclass of a linear layer may compute something else, and is left as it is."""
    if type(module) is nn.Linear:
        return _LINEAR
    if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
        own = {name.removesuffix("_bias") for name in module.state_dict()} in _EXPERTS_WEIGHTS
        return _Kind(Experts.widths, Experts) if own and not getattr(module, "has_post_expert_norm", False) else None
    return _BY_CLASS_NAME.get(type(module).__name__) if type(module).__module__.startswith("transformers.") else None


def quantize_model(model: _M, skip: str | Iterable[str] = ()) -> _M:
    """Give the linear layers and the experts of `model` NVFP4 weights, in place. Returns the model.

    It leaves the output head, the routers, layers that share their weights, and all that is in a module whose name
    matches one of the patterns `skip`, such as "*.o_proj". The experts of a layer are one module.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        checks.require(any(fnmatchcase(name, pattern) for name in modules), f"no module's name matches {pattern!r}")
    checks.require(not _kind(model), "a layer cannot replace itself; use Linear.from_weight, or pass what holds it")

    left = _left_alone(model, modules, patterns)
    found = {name: kind for name, module in modules.items() if module not in left and (kind := _kind(module))}

    for name, kind in found.items():
        advice = f"; leave it out with skip=[{name!r}]"
        for width in kind.widths(modules[name]):
            checks.require(
                width % NVFP4_BLOCK == 0,
                f"the layer {name!r} has {width} input features, no multiple of {NVFP4_BLOCK}{advice}",
            )
    # Nothing changes until all is converted, so that a failure leaves the model whole.
    converted: dict[nn.Module, nn.Module] = {}
    for name, kind in found.items():
        try:
            converted[modules[name]] = converted.get(modules[name]) or kind.convert(modules[name])
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from None
    for name in found:
        model.set_submodule(name, converted[modules[name]].train(modules[name].training))
    return model


def _left_alone(model: nn.Module, modules: dict[str, nn.Module], patterns: list[str]) -> set[nn.Module]:
    owners: dict[nn.Parameter, set[nn.Module]] = {}
    for module in modules.values():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    left = {module for sharing in owners.values() if len(sharing) > 1 for module in sharing}
    if callable(head := getattr(model, "get_output_embeddings", None)):
        left.add(head())
    for name, module in modules.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns) or (
            name.rpartition(".")[2] in ROUTERS and any("expert" in sibling for sibling in _siblings(name, modules))
        ):
            left.update(module.modules())
    holders = (m for m in modules.values() if any(c in left for name, c in m.named_children() if name == "experts"))
    return left | set(holders)


def _siblings(name: str, modules: dict[str, nn.Module]) -> list[str]:
    return [child for child, _ in modules[name.rpartition(".")[0]].named_children()]
