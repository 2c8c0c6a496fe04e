"""Asks eager how it lays out an elementwise result, by running the op on tiny tensors that lie as its operands do.

PyTorch traces some ops through a formula of several others, and so the result may follow another operand's layout
than in eager. A caller could tell, since the layout decides whether `reshape` gives it a view.
"""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from fusile.frontends.torch.workarounds.dynamo_graph import name_of, names_strides, targets_of
from fusile.torch_api import tracing

_UNTAGGED = {"floordiv", "floor_divide", "mod", "truediv"}  # ATen does not tag an op of these names as pointwise
# These keep their operand's shape too, but each device's kernel chooses the layout, and so must be asked itself.
_LAID_OUT_BY_KERNELS = (F.logsigmoid, F.rrelu, torch.rrelu, F.batch_norm, torch.batch_norm, F.binary_cross_entropy)
# AOTAutograd traces the bodies of these higher-order ops anew, with whatever strides they then meet.
_TRACED_ANEW = {"tag_activation_checkpoint", "autograd_function_apply", "invoke_subgraph"}


def relying_on_traced_strides(nodes: Sequence[Node]) -> Node | None:
    """Return an op for which Dynamo may have relied on the traced strides.

    If there is one, no layout can be changed.
    """
    for node in nodes:
        if names_strides(node) or (tracing.is_higher_order(node.target) and name_of(node) not in _TRACED_ANEW):
            return node
    return None


def misplaced_axes(node: Any) -> list[int] | None:
    """Return eager's order of the result's axes, slowest first, if the node was traced with another. Else None."""
    result = tracing.example_of(node)
    operands = [t for t in map(tracing.example_of, node.all_input_nodes) if isinstance(t, torch.Tensor)]
    tensors = (result, *operands)
    if not all(map(tracing.is_plain_example, tensors)) or all(map(tracing.is_contiguous, operands)):
        return None
    is_up_to_the_kernel = any(node.target is function for function in _LAID_OUT_BY_KERNELS)
    is_known = all(tracing.example_size(n) is not None for t in tensors for n in (*t.shape, *t.stride()))
    if not (is_up_to_the_kernel or _is_elementwise(node)) or not is_known or targets_of(node):
        return None
    function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
    device = result.device if is_up_to_the_kernel and result.is_cuda else torch.device("cpu")

    def on_tiny_operands() -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), partial(_tiny, device))
        return function(*args, **kwargs)

    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # `rrelu` may draw
            eager = on_tiny_operands()
    except (RuntimeError, TypeError, ValueError):  # the op lacks this type, or takes more than tensors and numbers
        return None
    # Axes of one element can tip the layout, and their strides are not kept. So the tiny op must be traced wrongly too.
    if _order(result) == _order(eager) or _order(tracing.on_fake_tensors(on_tiny_operands)) == _order(eager):
        return None
    return _slowest_first(eager.stride())


def _order(t: torch.Tensor) -> list[int]:
    return [axis for axis in _slowest_first(t.stride()) if tracing.example_size(t.shape[axis]) > 1]


def _is_elementwise(node: Node) -> bool:
    """Return whether the node is one of PyTorch's elementwise ops. A user's function of the same name is not."""
    name = re.sub(r"^__r?(?!shift)(.*)__$", r"\1", name_of(node))  # as in `x.__rfloordiv__(y)`
    is_pytorchs = node.op == "call_method" or inspect.isbuiltin(node.target) or tracing.is_aten(node.target)
    return is_pytorchs and (name in _UNTAGGED or tracing.is_pointwise(name))


def _slowest_first(strides: Sequence[Any]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -tracing.example_size(strides[axis]))


def _tiny(device: torch.device, node: Node) -> Any:
    """Return a tensor of ones with at most two elements along each axis, and the example's order and expansions."""
    example = tracing.example_of(node)
    if not isinstance(example, torch.Tensor):
        return 1.0 if isinstance(example, float | torch.SymFloat) else 1
    shape = [min(tracing.example_size(n), 2) for n in example.shape]
    stored = [n if tracing.example_size(stride) else 1 for n, stride in zip(shape, example.stride(), strict=True)]
    ones = torch.empty_permuted(stored, _slowest_first(example.stride()), dtype=example.dtype, device=device).fill_(1)
    return ones.expand(shape)
