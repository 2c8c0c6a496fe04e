"""Rewrites the ops of Dynamo's graph that PyTorch would trace wrongly into equivalent ones that it traces correctly."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.aten.graphs import same_sizes
from fusile.frontends.torch.workarounds.aliases import Aliases
from fusile.frontends.torch.workarounds.dynamo_graph import (
    expands,
    is_list_op,
    name_of,
    reshapes_itself,
    targets_of,
)
from fusile.frontends.torch.workarounds.elementwise_layouts import misplaced_axes, relying_on_traced_strides
from fusile.torch_api import tracing

# The functional forms of these in-place ops give contiguous results, whatever the layout of the tensor that they
# change.
_FORGET_LAYOUTS = re.compile(
    r"(scatter(_add|_reduce)?|index_(add|copy|reduce)|masked_(fill|scatter)|cum(sum|prod)|tri[lu]"
    r"|add(mm|bmm)|baddbmm|bernoulli|mvlgamma|renorm)_"
)


def rewrite_dynamo_graph(gm: GraphModule) -> None:
    """Apply each rewrite in order. A rewrite yields the nodes that it changed, whose modules must be recompiled."""
    rewrites = (
        _return_results_once,
        _index_for_expansions,
        _count_list_writes,
        _keep_layouts,
        _lay_out_as_eager,
        _check_classes,
    )
    for rewrite in rewrites:
        for module in {node.graph.owning_module or gm for node in rewrite(Aliases(gm))}:
            module.recompile()


def _return_results_once(aliases: Aliases) -> Iterator[Node]:
    """Keep the forward pass of an `autograd.Function` from returning one tensor under two names.

    PyTorch 2.11 has it return its intermediate values after its results, and ignores their gradients. In `y = x * x;
    return y.contiguous()`, the result is the very tensor `y`. Autograd sends the gradient to the last place where that
    tensor is returned, so the backward pass would get zeros.
    """
    calls: list[Any] = [node for node in aliases.nodes if name_of(node) == "autograd_function_apply"]
    for call in calls:
        forward, backward = (getattr(call.graph.owning_module, body.target).graph for body in call.args[:2])
        output = forward.output_node()
        returned, saved = output.args[0]
        if not isinstance(returned, tuple | list) or any(user.target is not operator.getitem for user in call.users):
            continue
        gradients = backward.find_nodes(op="placeholder")[: len(returned)]
        extra = {
            k for k, gradient in enumerate(gradients) if gradient.name.startswith("unused_") and not gradient.users
        }
        extra -= {*call.kwargs["non_differentiable_idx"], *call.kwargs.get("dirty_idx", ())}  # These must stay tensors.
        examples = [tracing.example_of(x) if isinstance(x, Node) else None for x in returned]
        for user in call.users:
            if (k := user.args[1]) in extra and examples[k] is not None:
                user.update_arg(1, next(first for first, example in enumerate(examples) if example is examples[k]))
        if unread := extra - {user.args[1] for user in call.users}:
            output.args = ((tuple(None if k in unread else x for k, x in enumerate(returned)), saved),)
            yield from (output, call)


def _index_for_expansions(aliases: Aliases) -> Iterator[Node]:
    """Replace a written `expand` that only adds axes by `x[None, ...]`, through which writes are traced correctly."""
    if any(map(reshapes_itself, aliases.nodes)):
        return  # the examples have the shapes that they ended with
    for view in aliases.written_views():
        if expands(view) and isinstance(new := tracing.example_of(view), torch.Tensor):
            old = tracing.example_of(source := view.all_input_nodes[0])
            if same_sizes(new.shape, (1,) * (added := new.dim() - old.dim()) + old.shape):
                view.op, view.target = "call_function", operator.getitem
                view.args, view.kwargs = (source, (None,) * added + (...,)), {}
                yield view


def _count_list_writes(aliases: Aliases) -> Iterator[Node]:
    """Bump the version counters of the tensors that an in-place `_foreach` op writes.

    Such an op bumps them only in its kernel, which tracing does not run, so earlier views would keep their old autograd
    history. The bump comes first, since the op may save its result.
    """
    for node in filter(is_list_op, aliases.nodes):
        if targets := targets_of(node):
            with node.graph.inserting_before(node):
                yield node.graph.call_function(torch.autograd.graph.increment_version, (targets,))


def _keep_layouts(aliases: Aliases) -> Iterator[Node]:
    """Rewrite `x.cumsum_(0)` as `x.copy_(x.clone().cumsum_(0))`, if tracing would otherwise forget the layout of x.

    A slice of a tensor needs no such rewrite, since functionalization puts it back in its place.
    """
    for node in aliases.nodes:
        if _FORGET_LAYOUTS.fullmatch(name_of(node)) and node.args and aliases.memory_of(node):
            target: Any = node.args[0]
            if not tracing.is_contiguous(tracing.example_of(target)) and _is_whole(aliases, node):
                with node.graph.inserting_before(node):
                    node.update_arg(0, node.graph.call_method("clone", (target,)))
                yield _follow(node, "copy_", target, node)


def _is_whole(aliases: Aliases, view: Node) -> bool:
    owners = (tracing.example_of(aliases.owners[storage]) for storage in aliases.memory_of(view))
    count = tracing.example_of(view).numel()
    return all(tracing.known_equal(t.numel(), count) for t in owners if isinstance(t, torch.Tensor))


def _lay_out_as_eager(aliases: Aliases) -> Iterator[Node]:
    """Give eager's layout to each elementwise result that is traced with another one, as `x.t() // y` is."""
    if relying_on_traced_strides(aliases.nodes):
        return
    for node in aliases.nodes:
        if (order := misplaced_axes(node)) is None:
            continue
        if order == sorted(order):
            yield _follow(node, "contiguous", node)
            continue
        ordered = _follow(node, "permute", node, order)
        dense = _follow(ordered, "contiguous", ordered)
        yield _follow(dense, "permute", dense, [order.index(axis) for axis in range(len(order))])


def _check_classes(aliases: Aliases) -> Iterator[Node]:
    """Rewrite `one_hot` as a comparison with labels that a gather has checked, so that the check fuses.

    PyTorch 2.11 traces it with no check of the labels, and 2.13 with two reductions and two separate assertions.
    """
    for node in aliases.nodes:
        if node.target is not torch.nn.functional.one_hot or not node.args:
            continue
        labels: Any = node.args[0]
        count, example = (*node.args, node.kwargs.get("num_classes", -1))[1], tracing.example_of(labels)
        is_counted = isinstance(count, int) and count > 0
        is_counted |= isinstance(count, Node) and tracing.is_positive(tracing.example_of(count))
        if is_counted and tracing.is_plain_example(example) and example.dtype == torch.int64:
            with node.graph.inserting_before(node):
                classes = node.graph.call_function(torch.arange, (count,), {"device": example.device})
                checked = node.graph.call_method("gather", (classes, 0, node.graph.call_method("flatten", (labels,))))
                column = node.graph.call_method("unsqueeze", (node.graph.call_method("view_as", (checked, labels)), -1))
                hits = node.graph.call_function(operator.eq, (column, classes))
            node.op, node.target, node.args, node.kwargs = "call_method", "long", (hits,), {}
            yield node


def _follow(node: Node, method: str, *args: Any) -> Node:
    """Insert a call of `method` after `node`, and give its result to the users of `node`."""
    with node.graph.inserting_after(node):
        new = node.graph.call_method(method, args)
    node.replace_all_uses_with(new, lambda user: user is not new, propagate_meta=True)
    return new
