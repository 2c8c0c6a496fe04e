"""Recognizes a mask that is causal, or that hides nothing, by computing it while the graph is compiled.

Under `torch.compile`, transformers always passes a tensor for the mask, even where it would pass `is_causal` in eager.
It makes that tensor from `arange`, by way of `cumsum` and indexing, which no analysis of index expressions would see
through. But nothing in it depends on an input, so its value is known.
"""

import operator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusile.aten.graphs import tensors_of
from fusile.torch_api import tracing, while_tracing

aten = torch.ops.aten

MAX_NODES = 256  # Transformers takes about 40.
MAX_BYTES = 2**30  # The tensors that lead to a mask take at most this much memory together.
_HIDDEN = -1e30  # Beside a visible key, one with a bias of this or less has a weight of exactly zero.


class Pattern(Enum):
    EVERYTHING = auto()
    CAUSAL = auto()
    OTHER = auto()


class ConstantMasks:
    """Finds the patterns of one graph's masks. A mask that each layer makes or slices anew is computed only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], Pattern] = {}

    def pattern_of(self, mask: Tensor, queries: int, keys: int) -> Pattern:
        """Return the pattern of a mask that is being traced, and that broadcasts to these lengths."""
        node = None if mask.requires_grad else while_tracing.node_of(mask)
        if node is None or (cone := _constant_cone(node)) is None:
            return Pattern.OTHER
        constants = {x: while_tracing.constant_of(x) for x in cone if x.op == "get_attr"}
        with while_tracing.on_real_tensors():
            if (recipe := _recipe(cone, constants)) not in self._known:
                self._known[recipe] = _pattern(_evaluate(cone, constants))
        pattern = self._known[recipe]
        is_whole = tracing.known_equal(mask.shape[-2], queries) and tracing.known_equal(mask.shape[-1], keys)
        return pattern if pattern is not Pattern.CAUSAL or is_whole else Pattern.OTHER


def _constant_cone(mask: Node) -> list[Node] | None:
    """Return the nodes that lead to the mask in order, unless one depends on an input or they pass the budgets."""
    found, pending = {mask}, [mask]
    while pending:
        node = pending.pop()
        if not _is_fixed(node) or len(found) > MAX_NODES:
            return None
        pending += (x for x in node.all_input_nodes if x not in found)
        found.update(node.all_input_nodes)
    made = (t for node in found if not tracing.may_alias(node.target) for t in tensors_of(node))
    sizes = [t.numel() * t.itemsize for t in made]
    return sorted(found) if all(isinstance(n, int) for n in sizes) and sum(sizes) <= MAX_BYTES else None


def _is_fixed(node: Any) -> bool:
    """Return whether the node gives the same value in every call if its operands do."""
    if (
        node.op == "get_attr"
    ):  # A literal, as in `torch.tensor(0.0)`, is copied before use. Any other tensor may change.
        return all(user.target is aten.lift_fresh_copy.default for user in node.users)
    if not tracing.is_aten(node.target):
        return node.target is operator.getitem
    return torch.Tag.nondeterministic_seeded not in node.target.tags and not tracing.writes_argument(node.target)


def _recipe(cone: list[Node], constants: dict[Node, Tensor]) -> tuple[str, ...]:
    """Return a key that is equal for two cones that compute the same."""
    numbers = {node: f"%{number}" for number, node in enumerate(cone)}
    return tuple(
        f"{constants[node].dtype} {constants[node].tolist()}"
        if node in constants
        else f"{node.target} {map_arg((node.args, node.kwargs), numbers.__getitem__)}"
        for node in cone
    )


def _evaluate(cone: list[Any], constants: dict[Node, Tensor]) -> Tensor:
    values: dict[Node, Tensor] = dict(constants)
    for node in cone:
        if node not in values:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return values[cone[-1]]


def _pattern(mask: Tensor) -> Pattern:
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-2])]  # One copy of repeats is enough.
    shown = mask if mask.dtype == torch.bool else mask == 0
    if shown.all():
        return Pattern.EVERYTHING
    hidden = ~mask if mask.dtype == torch.bool else mask.float() <= _HIDDEN
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return Pattern.CAUSAL if torch.where(causal, shown, hidden).all() else Pattern.OTHER
