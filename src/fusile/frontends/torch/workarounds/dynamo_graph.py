"""Reads Dynamo's graph, whose ops are still as the user wrote them, to find their names and what they write."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.ir.ops import leaves
from fusile.torch_api import tracing

_ASSIGNS = re.compile(r"(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?|.*[^_]_")
_RESHAPES_ITSELF = re.compile(r"((un)?squeeze|t|transpose|swapdims|swapaxes|as_strided|resize|resize_as|set)_")
_EXPANSIONS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid"}
_VIEWS_OR_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_CONVERSIONS = {"to", "type", "cpu", "cuda", "double", "float", "half", "bfloat16", "long", "int", "short", "bool"}
_WRITE_NOTHING = {"and_", "or_", "requires_grad_", "detach_"}


def all_nodes(gm: GraphModule) -> list[Node]:
    """Return the graph's nodes, with the body of each higher-order op placed before the first op that calls it."""
    nodes: list[Node] = []
    bodies = {name: module for name, module in gm.named_children() if isinstance(module, GraphModule)}
    for node in gm.graph.nodes:
        if node.op == "get_attr" and node.target in bodies:
            nodes += all_nodes(bodies.pop(node.target))
        nodes.append(node)
    return nodes


@contextmanager
def temporary_calls(calls: Iterable[tuple[Node, Callable[..., None], tuple[Any, ...]]]) -> Iterator[None]:
    """Insert calls into the graph for the length of a `with` block.

    Each is (before which node, function, arguments).
    """
    added = []
    for node, function, arguments in calls:
        with node.graph.inserting_before(node):
            added.append(node.graph.call_function(function, arguments))
    modules: set[Any] = {node.graph.owning_module for node in added}
    for module in modules:
        module.recompile()
    try:
        yield
    finally:
        for node in added:
            node.graph.erase_node(node)
        for module in modules:
            module.recompile()


def name_of(node: Node) -> str:
    """Return the bare name of the function, the method or the ATen overload that a node calls, such as "add_"."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def expands(node: Node) -> bool:
    return name_of(node) in _EXPANSIONS


def is_list_op(node: Node) -> bool:
    return name_of(node).startswith("_foreach")


def names_strides(node: Node) -> bool:
    return name_of(node).startswith("as_strided") or name_of(node) == "fill_diagonal_"


def views_or_copies(node: Node) -> bool:
    """Return whether the op gives a view if its operand's strides allow one, and a copy otherwise."""
    is_conversion = name_of(node) in _CONVERSIONS and "memory_format" in node.kwargs
    return is_conversion or name_of(node) in _VIEWS_OR_COPIES


def reshapes_itself(node: Node) -> bool:
    return bool(_RESHAPES_ITSELF.fullmatch(name_of(node)))


def unrecorded(gm: GraphModule) -> set[Node]:
    """Return the nodes at which autograd is known to be off.

    Nodes in the body of a higher-order op are included only if autograd is off throughout the graph.
    """
    nodes, is_on, found = all_nodes(gm), torch.is_grad_enabled(), set()
    if not (is_on or any(name_of(node) == "_set_grad_enabled" and node.args[0] for node in nodes)):
        return set(nodes)
    for node in gm.graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            is_on = node.args[0]
        elif not is_on:
            found.add(node)
    return found


def targets_of(node: Node) -> list[Node]:
    """Return the arguments whose elements the op changes."""
    return [x for x in leaves(_targets(node)) if isinstance(x, Node)]


def _targets(node: Node) -> object:
    if (written := tracing.written_by_custom_op(node)) is not None:
        return written
    name, named = name_of(node), dict(node.kwargs)
    if inspect.isfunction(node.target):
        named |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
    in_place = _ASSIGNS.fullmatch(name) and not reshapes_itself(node) and name not in _WRITE_NOTHING
    first = node.args[:1] or named.get("input", named.get("self"))
    return first if in_place or named.get("inplace") else named.get("out")
