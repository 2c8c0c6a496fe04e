"""These modules replace a Hugging Face model's experts. Each token passes only through those it is routed to."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusile.quantized import ops, stored
from fusile.torch_api.modules import without_parameters


def _by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the order that sorts the choices by expert, its inverse, and the end of each expert's range.

    The choices [2, 0, 2, 1] give the order [1, 3, 0, 2], the inverse [2, 0, 3, 1] and the ends [1, 2, 4].
    """
    order = (chosen := chosen.flatten()).argsort(stable=True)
    back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return order, back, (chosen <= torch.arange(experts, device=chosen.device)[:, None]).sum(1)


def _join_experts(experts: nn.Module, state: stored.State, prefix: str, *_: object) -> None:
    """Before loading, stack the experts of a checkpoint that stores them one by one."""
    for names in stored.EXPERT_NAMES:
        if all(hasattr(experts, layer) for layer in names):
            for layer, parts in names.items():
                stored.join_experts(state, prefix + layer, parts, getattr(experts, layer).groups)
                stored.refuse_unquantized(state, prefix + layer)
                stored.refuse_unquantized(state, f"{prefix}0.{parts[0]}.weight")


class SideBySide(nn.Module):
    """Stands for one grouped layer whose parts, such as gate and up, are quantized too differently to be one matrix."""

    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__()
        self.parts, self.groups = nn.ModuleList(parts), parts[0].groups
        self.bias: nn.Parameter | None = None

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        result = torch.cat([part(x, ends) for part in self.parts], 1)
        return result if self.bias is None else result + ops.for_each_row(self.bias.to(result.dtype), ends, x.shape[0])


class Experts(nn.Module):
    """Replaces the experts module of most models, which takes the tokens, their chosen experts and the weights."""

    def __init__(self, original: Any, layers: Mapping[str, Any]) -> None:
        """`layers` has a grouped layer for each of the original's weights. They get the original's biases."""
        super().__init__()
        self.first = "gate_up_proj" if original.has_gate else "up_proj"
        for name, layer in layers.items():
            layer.bias = getattr(original, f"{name}_bias") if original.has_bias else None
            self.add_module(name, layer)
        # The model's own class knows its activation. A copy without the weights is kept for that.
        self.activation = without_parameters(original)
        self.is_transposed: bool = original.is_transposed
        self.register_load_state_dict_pre_hook(Experts._before_loading)  # type: ignore[no-untyped-call]

    def _before_loading(self, state: stored.State, prefix: str, *_: object) -> None:
        """Convert each form in which `save_pretrained` writes experts to that of the `state_dict`."""
        layers = prefix + self.first, prefix + "down_proj"
        for layer in layers:
            stored.restore_packed(state, f"{layer}.", layer)
            stored.rename(state, f"{layer}_bias", f"{layer}.bias")
        _join_experts(self, state, prefix)
        for layer in layers:
            stored.unfold_global_scale(state, layer)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, down, source = getattr(self, self.first), self.get_submodule("down_proj"), self.activation
        order, back, ends = _by_expert(top_k_index, first.groups)
        inner = first(hidden_states[order // top_k_index.shape[-1]], ends)
        results = down(source._apply_gate(inner) if source.has_gate else source.act_fn(inner), ends)
        weighted: Tensor = results[back].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


class Llama4Moe(nn.Module):
    """Replaces Llama 4's whole MoE block, which scales a token before its expert and runs every expert on it."""

    def __init__(self, original: Any, layers: Mapping[str, Any]) -> None:
        super().__init__()
        self.top_k, self.router, self.shared_expert = original.top_k, original.router, original.shared_expert
        self.act_fn = original.experts.act_fn
        self.experts = nn.ModuleDict({name.removeprefix("experts."): layer for name, layer in layers.items()})
        self.experts.register_load_state_dict_pre_hook(_join_experts)  # type: ignore[no-untyped-call]

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        scores, logits = self.router(tokens)
        chosen = logits.topk(self.top_k, dim=1).indices
        order, back, ends = _by_expert(chosen, logits.shape[1])
        routed = tokens[order // self.top_k] * scores.gather(1, chosen).flatten()[order, None]
        gate, up = self.experts["gate_up_proj"](routed, ends).chunk(2, -1)
        results = self.experts["down_proj"](up * self.act_fn(gate), ends)
        return self.shared_expert(tokens) + results[back].unflatten(0, chosen.shape).sum(1), logits
