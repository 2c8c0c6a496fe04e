"""Follows views and aliases in an ATen graph. Every pass that needs to know what shares memory uses these walks.

They all rest on `alias_sources`, which reads one step from the op's schema. In this graph

    x = placeholder()
    a = aten.slice(x, 0, 0, 4)
    b = aten.t(a)
    y = aten.neg(b)

`readers(x)` is {a, b, y}, `view_chain(b, {x})` is [x, a, b], and `aliased_inputs` gives {x} for b and nothing for y.

Dynamo's graph has no schemas, since its ops are as the user wrote them. frontends/torch/workarounds/aliases.py answers
the same questions there, from the storages of the fake tensors.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import nodes_in, storages_of
from fusile.aten.support import mutates
from fusile.torch_api import tracing


def alias_sources(node: Any) -> list[Node]:
    """Return the operands whose memory the node's results may share.

    Where no schema says, as for `getitem` or for a higher-order op that is not functional, any operand may be one.
    """
    if node.op != "call_function" or not tracing.may_alias(node.target):
        return []
    if tracing.aten_name(node.target):
        # The schemas of `_unsafe_view` and its kin hide that they view their first argument.
        return nodes_in(tracing.aliased_arguments(node, written=False) or node.args[:1])
    if tracing.is_higher_order(node.target) and not mutates(node.target):
        return []
    return list(node.all_input_nodes)


def is_view(node: Node) -> bool:
    """Return whether the node is an ATen op that returns an alias, or a `getitem` of one of several results."""
    is_op = tracing.aten_name(node.target) is not None
    return node.target is operator.getitem or (is_op and bool(alias_sources(node)))


def views_of(node: Node) -> set[Node]:
    """Return `node` and the nodes that may be views of it, directly or through other views.

    The result of `copy_` does not count. Its users see the values that were written, and not those of `node`.
    """
    found, pending = {node}, [node]
    while pending:
        for user in pending.pop().users:
            if user not in found and user.target is not torch.ops.aten.copy_.default and alias_sources(user):
                found.add(user)
                pending.append(user)
    return found


def readers(node: Node) -> set[Node]:
    """Return the users of `node` and of its views."""
    return {user for view in views_of(node) for user in view.users}


def view_base(node: Node) -> Node:
    """Return the node whose memory `node` may be a view of, or `node` itself if it is no view."""
    while sources := alias_sources(node):
        node = sources[0]
    return node


def view_chain(node: object, bases: Container[Node]) -> list[Node]:
    """Return the path of views from one of `bases` to `node`, with both ends, or an empty list if there is none.

    Each step is certain to be a view, because the traced tensors confirm it by sharing their storage.
    """
    chain = []
    while isinstance(node, Node) and (storages := set(storages_of(node))):
        chain.append(node)
        if node in bases:
            return chain[::-1]
        node = next((source for source in alias_sources(node)[:1] if set(storages_of(source)) == storages), None)
    return []


def aliased_inputs(graph: Graph) -> dict[Node, set[Node]]:
    """Return, for each node, the inputs of the graph whose memory it may share."""
    inputs: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            inputs[node] = {node}
        else:
            inputs[node] = {x for source in alias_sources(node) for x in inputs[source]}
    return inputs
