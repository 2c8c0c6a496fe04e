"""Rewrites the ops of Dynamo's graph that PyTorch would trace wrongly, where another spelling is traced well."""

import operator

import torch
from torch.fx import GraphModule, Node

from fusile.frontend.graphs import same_sizes
from fusile.frontend.spelling import all_nodes, expands, is_list_op, reshapes_itself, views_to, writes
from fusile.torch_api import tracing


def respell(gm: GraphModule) -> None:
    _index_for_expansions(gm)
    _count_list_writes(gm)


def _count_list_writes(gm: GraphModule) -> None:
    """A `_foreach` op counts its writes only in its kernel. Uncounted, they leave earlier views their old history.

    The count comes first, since the op may save its result.
    """
    changes: dict[Node, list[Node]] = {}
    for node, target in writes(filter(is_list_op, all_nodes(gm))):
        changes.setdefault(node, []).append(target)
    for node, targets in changes.items():
        with node.graph.inserting_before(node):
            node.graph.call_function(torch.autograd.graph.increment_version, (targets,))
    for module in {node.graph.owning_module or gm for node in changes}:
        module.recompile()


def _index_for_expansions(gm: GraphModule) -> None:
    """An expansion that repeats nothing only adds axes, and a write through those is traced well."""
    nodes = all_nodes(gm)
    if any(map(reshapes_itself, nodes)):
        return  # the examples have the shapes that they ended with
    for view in views_to(target for _, target in writes(nodes)):
        if expands(view) and isinstance(new := tracing.example_of(view), torch.Tensor):
            old = tracing.example_of(source := view.all_input_nodes[0])
            if same_sizes(new.shape, (1,) * (added := new.dim() - old.dim()) + old.shape):
                view.op, view.target = "call_function", operator.getitem
                view.args, view.kwargs = (source, (None,) * added + (...,)), {}
                (view.graph.owning_module or gm).recompile()
