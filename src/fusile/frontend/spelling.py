"""Reading Dynamo's graph, whose ops are as the user spelled them: their names, their memory and what they write."""

import inspect
import re
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from fusile.ir.ops import leaves
from fusile.torch_api import tracing

_ASSIGNS = re.compile(r"(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?|.*[^_]_")
_RESHAPES_ITSELF = re.compile(r"((un)?squeeze|t|transpose|swapdims|swapaxes|as_strided|resize|resize_as|set)_")
_EXPANSIONS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid"}
_WRITE_NOTHING = {"and_", "or_", "requires_grad_", "detach_"}


def all_nodes(gm: GraphModule) -> list[Node]:
    """With those of the bodies of higher-order ops."""
    return [node for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]


def name_of(node: Node) -> str:
    """Of a function, a method or an ATen overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def memory_of(node: Node) -> set[torch.UntypedStorage]:
    tensors = (t for t in leaves(tracing.example_of(node)) if isinstance(t, torch.Tensor))
    return {tracing.unwrapped(t).untyped_storage() for t in tensors if t.layout == torch.strided}


def expands(node: Node) -> bool:
    return name_of(node) in _EXPANSIONS


def is_list_op(node: Node) -> bool:
    return name_of(node).startswith("_foreach")


def names_strides(node: Node) -> bool:
    return name_of(node).startswith("as_strided") or name_of(node) == "fill_diagonal_"


def reshapes_itself(node: Node) -> bool:
    return bool(_RESHAPES_ITSELF.fullmatch(name_of(node)))


def unrecorded(gm: GraphModule) -> set[Node]:
    """The nodes at which autograd is known to be off. In the body of a higher-order op, only if it is never on."""
    nodes, is_on, found = all_nodes(gm), torch.is_grad_enabled(), set()
    if not (is_on or any(name_of(node) == "_set_grad_enabled" and node.args[0] for node in nodes)):
        return set(nodes)
    for node in gm.graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            is_on = node.args[0]
        elif not is_on:
            found.add(node)
    return found


def writes(nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
    """Each op that changes the elements of an argument, and that argument."""
    return [(node, x) for node in nodes for x in leaves(_targets(node)) if isinstance(x, Node) and memory_of(x)]


def _targets(node: Node) -> object:
    name, named = name_of(node), dict(node.kwargs)
    if inspect.isfunction(node.target):
        named |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
    in_place = _ASSIGNS.fullmatch(name) and not reshapes_itself(node) and name not in _WRITE_NOTHING
    first = node.args[:1] or named.get("input", named.get("self"))
    return first if in_place or named.get("inplace") else named.get("out")


def views_to(targets: Iterable[Node]) -> list[Node]:
    """The steps to these from the tensors that own their memory."""
    found: dict[tuple[Node, frozenset[torch.UntypedStorage]], None] = {}
    for step in targets:
        memory = frozenset(memory_of(step))
        while (step, memory) not in found and (sources := [x for x in step.all_input_nodes if memory_of(x) & memory]):
            found[step, memory], step = None, sources[0]
    return [step for step, _ in found]
