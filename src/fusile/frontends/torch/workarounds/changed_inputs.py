"""Fixes two things that AOTAutograd silently gets wrong when a function changes an input."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.library import custom_op

from fusile.aten.aliases import view_chain
from fusile.aten.graphs import calls_of, traced
from fusile.errors import CompileError
from fusile.torch_api import partitioning, tracing

aten = torch.ops.aten


def save_old_values(forward: Graph, backward: Graph, user_results: int) -> None:
    """Make the forward graph save a copy of each input that it changes and that the backward pass needs.

    The partitioner assumes that saving an input is free. In `y = x.sin(); x.add_(1)`, the gradient would then read the
    new `x`. The forward graph's results after the first `user_results` are the saved ones, and both graphs give a value
    the same name.
    """
    changed = {x.name: x for x in (*_new_values(forward), *partitioning.changed_after(forward))}
    for both in _new_values(backward):  # the backward pass must write to the input itself
        if changed.pop(both.name, None) and any(user.target is not aten.copy_.default for user in both.users):
            raise CompileError("both passes change an input whose old value the gradient needs; clone it for that use")
    # `as_strided` counts from the start of the storage, and may reach any of it.
    keeps_storage = any(any(calls_of(graph, aten.as_strided.default)) for graph in (forward, backward))
    results: Any = (output := forward.output_node()).args[0]
    bases, copies = set(changed.values()), {}
    for x in dict.fromkeys(x for saved in results[user_results:] for x in view_chain(saved, bases)[:1]):
        with forward.inserting_before(min(calls_of(forward, aten.copy_.default), default=output)):
            call = (torch.ops.fusile.copy_with_storage.default, (x,)) if keeps_storage else (aten.copy.default, (x, x))
            copies[x] = forward.call_function(*call)
        copies[x].meta["val"] = traced(x).new_empty_strided(traced(x).shape, traced(x).stride())
    output.update_arg(0, (*results[:user_results], *(_rebased(saved, copies) for saved in results[user_results:])))


@custom_op("fusile::copy_with_storage", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])  # a replay drops the rest
def copy_with_storage(x: torch.Tensor) -> torch.Tensor:
    storage: Any = x.untyped_storage()
    return x.new_empty(0).set_(storage.clone(), x.storage_offset(), x.shape, x.stride())


def return_views_of_inputs(graph: Graph) -> None:
    """Make each result that views a changed input a view of the input itself.

    It is traced as a view of the input's new value, which may have another layout. With dynamic sizes, AOTAutograd
    would apply that result's strides and offset to the input.
    """
    inputs = {new: x for x, new in (_new_values(graph) | partitioning.changed_after(graph)).items()}
    output: Any = graph.output_node()
    results = list(output.args[0])
    if inputs:
        for k in partitioning.returned(graph):
            results[k] = _rebased(results[k], inputs)
    output.update_arg(0, tuple(results))


def _new_values(graph: Graph) -> dict[Node, Node]:
    """Map each input that the graph itself writes to its new value."""
    return {
        copy.args[0]: copy.args[1] for copy in calls_of(graph, aten.copy_.default) if copy.args[0].op == "placeholder"
    }


def _rebased(node: Any, bases: Mapping[Node, Node]) -> Any:
    """If `node` is a view of a key of `bases`, return the same view of that key's value. Otherwise return `node`."""
    if not (chain := view_chain(node, bases)):
        return node
    moved = bases[chain[0]]
    for source, view in pairwise(chain):
        with node.graph.inserting_before(node.graph.output_node()):
            copy = node.graph.node_copy(view)
        copy.replace_input_with(source, moved)
        copy.meta["val"], moved = tracing.traced_again(copy), copy
    return moved
