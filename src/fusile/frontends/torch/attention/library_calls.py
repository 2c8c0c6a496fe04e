"""Removes the copies around the library's attention that eager would not make.

- Transformers repeats the KV heads whenever it passes a mask, which under `torch.compile` is always. The library gets
  each head once, as with `enable_gqa=True`.
- Where a call has lost its mask, the result is copied to the strides that it was traced with. Most models then copy it
  back, and neither copy is needed.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import calls_of, traced
from fusile.frontends.torch.attention.copies import group_sum, unrepeated, view_instead_of_copying
from fusile.frontends.torch.attention.editing import Editor
from fusile.torch_api import tracing
from fusile.torch_api.size_nodes import SizeNodes

aten = torch.ops.aten

# The memory-efficient kernel is not among these, because it needs as many heads of keys as of queries.
_KERNELS = [f"_scaled_dot_product_{name}" for name in ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")]
_FORWARDS = [getattr(aten, name).default for name in _KERNELS]
_BACKWARDS = [getattr(aten, f"{name}_backward").default for name in _KERNELS]
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_ALIGNMENT = 16  # The kernels need rows that start at multiples of this many bytes.


def remove_copies_around_library_calls(graph: Graph) -> None:
    calls = list(calls_of(graph, *_FORWARDS, *_BACKWARDS))
    if not calls and not any(calls_of(graph, _EFFICIENT)):
        return
    sizes = SizeNodes(graph)
    for call in calls:
        first = 1 if call.target in _FORWARDS else 2  # This is the place of the keys, which the values follow.
        k, v = (unrepeated(sizes, x) for x in call.args[first : first + 2])
        if k is None or v is None or not _are_usable(traced(k), traced(v)):
            continue
        if call.target in _FORWARDS:
            call.args = (call.args[0], k, v, *call.args[3:])
        else:
            _group_gradients(sizes, call, k, v)
    for call in calls_of(graph, *_FORWARDS, _EFFICIENT):
        for result in [user for user in call.users if user.target is operator.getitem and user.args[1] == 0]:
            view_instead_of_copying(sizes, result)
    graph.eliminate_dead_code()


def _are_usable(k: torch.Tensor, v: torch.Tensor) -> bool:
    return tracing.known_equal(k.shape[1], v.shape[1]) and _has_aligned_rows(k) and _has_aligned_rows(v)


def _has_aligned_rows(x: torch.Tensor) -> bool:
    *steps, last = map(tracing.example_size, (x.storage_offset(), *x.stride()))
    return last == 1 and all(step is not None and step * x.itemsize % _ALIGNMENT == 0 for step in steps)


def _group_gradients(sizes: SizeNodes, call: Any, k: Node, v: Node) -> None:
    """Have the library sum the gradients of the keys and the values, if those sums are all that is made of them."""
    gradients = [user for user in call.users if user.target is not operator.getitem or user.args[1] in (1, 2)]
    sums = {x: found for x in gradients if x.target is operator.getitem and (found := group_sum(sizes, x))}
    if len(sums) < len(gradients) or not all(tracing.known_equal(x.groups, traced(k).shape[1]) for x in sums.values()):
        return
    call.args = (*call.args[:2], k, v, *call.args[4:])
    for node in (call, *sums):
        node.meta["val"] = tracing.traced_again(node)
        node.meta.pop("tensor_meta", None)
    for gradient, found in sums.items():
        found.replace_by(Editor(sizes, found.total), gradient)
