"""Saves a copy for the backward pass, where the partitioner would save an input that the forward pass changes.

The partitioner takes an input to be free to save and to compute from again. If the function then changes it, the
backward pass would read the new values, and often without an error.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.frontend.graphs import calls_of, storages_of, traced
from fusile.torch_api import partitioning

aten = torch.ops.aten


def save_old_values(forward: Graph, backward: Graph, user_results: int) -> None:
    """The forward graph's results after the first `user_results` are saved. Both passes name a value alike."""
    output = forward.output_node()
    results: Any = output.args[0]
    changed = {*_written(forward), *partitioning.changed_after(forward)}
    kept = {node.name for node in _written(backward)}  # the backward pass must reach the input itself
    changed = {x for x in changed if x.name not in kept and storages_of(x)}
    memory = {storage for x in changed for storage in storages_of(x)}
    first_write = min(calls_of(forward, aten.copy_.default), default=output)
    old: dict[Node, Node] = {}

    def before_changes(node: Node) -> Node:
        if node in old or memory.isdisjoint(storages_of(node)):
            return old.get(node, node)
        if node in changed:
            with forward.inserting_before(first_write):
                old[node] = forward.call_function(aten.copy.default, (node, node))
            old[node].meta["val"] = traced(node).new_empty_strided(traced(node).shape, traced(node).stride())
        elif node.op != "placeholder":  # a view
            sources = {source: before_changes(source) for source in node.all_input_nodes}
            with forward.inserting_before(output):
                old[node] = forward.node_copy(node, sources.__getitem__)
        return old.get(node, node)

    output.update_arg(0, (*results[:user_results], *map(before_changes, results[user_results:])))


def _written(graph: Graph) -> list[Node]:
    return [copy.args[0] for copy in calls_of(graph, aten.copy_.default) if copy.args[0].op == "placeholder"]
