"""Eliminates common subexpressions in an ATen graph.

The partitioner can then save such a value or not as a whole, and `f(x) == f(x).amax()` finds its tie.

The partitioner has such a pass too. But it imports much of Inductor, which takes a second, and it merges some nodes
that differ, such as `x * 0.0` and `x * -0.0`.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import replace, storages_of, tensors_of
from fusile.aten.support import mutates
from fusile.torch_api import recording, tracing

_PLAIN = int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format


def eliminate_common_subexpressions(graph: Graph) -> None:
    returned = {storage for node in graph.output_node().all_input_nodes for storage in storages_of(node)}
    first: dict[object, Node] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if mutates(node.target):
            first.clear()
        elif _is_pure(node) and returned.isdisjoint(storages_of(node)):  # results must not come to share memory
            earlier = first.setdefault((node.target, _key(node.args), _key(node.kwargs)), node)
            if earlier is not node:
                replace(node, earlier)


def _is_pure(node: Any) -> bool:
    is_strided = all(t.layout == torch.strided for t in tensors_of(node))
    if node.meta.get("val") is None or not is_strided or recording.reveals_a_size(node):
        return False
    if (name := tracing.aten_name(node.target)) is None:
        return node.target is operator.getitem or isinstance(node.meta["val"], torch.SymInt | torch.SymFloat)
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return name.startswith(("aten.", "prims.")) and not is_random and "empty" not in name


def _key(argument: Any) -> object:
    """Return a hashable key for an argument.

    It uses `repr`, since Python finds 1, 1.0 and True equal, and 0.0 and -0.0.
    """
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, dict):
        return tuple((name, _key(value)) for name, value in argument.items())
    is_plain = argument is None or isinstance(argument, _PLAIN)
    return repr(argument) if is_plain else id(argument)
