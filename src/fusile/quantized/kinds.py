"""Lists the kinds of module whose weights can be quantized, and builds the replacement of each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fusile.quantized.experts import Experts, Llama4Moe
from fusile.quantized.modules import Conv1D, GroupedLinear, Linear
from fusile.torch_api.modules import take_over

_EXPERTS_WEIGHTS = (("gate_up_proj", "down_proj"), ("up_proj", "down_proj"))


@dataclass(frozen=True)
class Kind:
    layer: type[Linear | GroupedLinear]  # One such layer takes the place of each weight.
    names: Callable[[Any], Iterable[str]]  # It gives the names of a module's weights.
    is_transposed: Callable[[Any], bool]  # It tells whether a module holds those as [..., K, N].
    assemble: Callable[[Any, Mapping[str, Any]], nn.Module]  # It takes a module, and the layers for its weights.
    absorbs: tuple[str, ...] = ()  # The replacement does the work of these children itself.

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the module's weights by their names, as [..., N, K]."""
        found: dict[str, Tensor] = {name: module.get_parameter(name) for name in self.names(module)}
        return {name: weight.mT for name, weight in found.items()} if self.is_transposed(module) else found


def _with_bias(original: Any, layers: Mapping[str, Any]) -> nn.Module:
    """Give the layer the original's own bias parameter, which an optimizer may already hold."""
    layer: Linear = layers["weight"]
    layer.bias = original.bias
    return layer


LINEAR = Kind(Linear, lambda _: ["weight"], lambda _: False, _with_bias)
CONV1D = Kind(Conv1D, lambda _: ["weight"], lambda _: True, _with_bias)
_EXPERTS = Kind(GroupedLinear, lambda m: _EXPERTS_WEIGHTS[0 if m.has_gate else 1], lambda m: m.is_transposed, Experts)
_LLAMA4 = Kind(
    GroupedLinear, lambda _: ["experts.gate_up_proj", "experts.down_proj"], lambda _: True, Llama4Moe, ("experts",)
)


def _owns_only(module: nn.Module, names: Iterable[str]) -> bool:
    """Return whether the module holds no tensor but these parameters and their biases.

    Under `weight_norm` or pruning, for example, a layer holds other tensors, from which a hook computes its weight.
    """
    own = {name.removesuffix("_bias") for name, _ in module.named_parameters()} - {"bias"}
    return own == set(names) and not list(module.buffers())


def kind_of(module: nn.Module) -> Kind | None:
    """Return how to convert the module, or None. A subclass of a linear layer may compute anything, and gets None."""
    name = type(module).__name__ if type(module).__module__.startswith("transformers.") else None
    if type(module) is nn.Linear or name == "Conv1D":
        return (CONV1D if name else LINEAR) if _owns_only(module, ["weight"]) else None
    if name == "Llama4TextMoe":
        return _LLAMA4 if _owns_only(module.get_submodule("experts"), _EXPERTS_WEIGHTS[0]) else None
    if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
        is_plain = any(_owns_only(module, names) for names in _EXPERTS_WEIGHTS)
        return _EXPERTS if is_plain and not getattr(module, "has_post_expert_norm", False) else None
    return None


def tied(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return the modules that share a parameter or its memory. Meta parameters are compared by identity."""
    owners: dict[int, set[nn.Module]] = {}
    for module in modules:
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter.data_ptr() or id(parameter), set()).add(module)
    return {module for group in owners.values() if len(group) > 1 for module in group}


def put_in_place(model: nn.Module, name: str, original: nn.Module, replacement: nn.Module) -> None:
    """Replace a module of the model. The replacement takes over its hooks and its mode."""
    take_over(replacement.train(original.training), original)
    model.set_submodule(name, replacement)
