"""Undoes functionalization where that spares a copy of a whole tensor, as for a KV cache.

A traced graph changes an input by computing all of its new value, and copying that over it at the very end.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusile.frontend.graphs import calls_of, replace, same_sizes, traced
from fusile.frontend.support import obstacle
from fusile.frontend.writes import IN_PLACE
from fusile.options import Options
from fusile.torch_api.tracing import may_alias

aten = torch.ops.aten

_VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


def write_in_place(graph: Graph, options: Options) -> None:
    for copy in list(calls_of(graph, aten.copy_.default)):
        target, new = copy.args[:2]
        if target.op != "placeholder" or not isinstance(new, Node) or obstacle([traced(target)], options):
            continue
        if updates := _updates(target, copy):
            for update in updates:
                base = update.args[0]
                with graph.inserting_before(update):
                    _assign(base, update)
                    replace(update, _add(update, aten.alias.default, base))
            replace(copy, target)
        elif (ready := max(new, _last_read(target, copy))) < copy and ready.op != "placeholder":
            ready.append(copy)  # there it joins the kernel that computes the value
    graph.eliminate_dead_code()


def _updates(target: Node, copy: Any) -> list[Any]:
    """The steps that each change a part of `target` to make what is copied, if all of them can be done in place."""
    steps, node = [], copy.args[1]
    while node.target in _VIEWS or (node.target in IN_PLACE and node.target is not aten.copy.default):
        base = node.args[0]
        layouts: list[Any] = [(*t.stride(), t.storage_offset()) for t in (traced(node), traced(base))]
        if _last_read(base, copy) is not node or not same_sizes(*layouts):
            return []
        steps.append(node)
        node = base
    escapes = any(user.op == "output" for step in steps for user in _readers(step))
    return steps[::-1] if node is target and not escapes else []


def _readers(node: Node) -> set[Node]:
    """The users of `node` and of its views."""
    found: set[Node] = set()
    pending = [node]
    while pending:
        new = pending.pop().users.keys() - found
        found |= new
        pending += (
            user
            for user in new
            if user.op != "output" and may_alias(user.target) and user.target is not aten.copy_.default
        )
    return found


def _last_read(node: Node, copy: Node) -> Node:
    """The caller sees an input, and its views, only once they have changed."""
    return max((user for user in _readers(node) if user is not copy and user.op != "output"), default=node)


def _assign(view: Node, new: Any) -> None:
    """Make `view` hold `new`, by writing only what differs."""
    if new.target in _VIEWS:
        _, part, *where = new.args
        inner = _add(new, _VIEWS[new.target], view, *where, **new.kwargs)
        updates_it = (part.target in _VIEWS or part.target in IN_PLACE) and _place(part.args[0]) == _place(inner)
        if updates_it and len(part.users) == 1:
            _assign(inner, part)
        else:
            _add(new, aten.copy_.default, inner, part)
    else:
        _add(new, IN_PLACE[new.target], view, *new.args[1:], **new.kwargs)


def _place(node: Any) -> Any:
    """Equal for views of the same elements."""
    return (node.target, _place(node.args[0]), node.args[1:]) if node.target in _VIEWS.values() else node


def _add(like: Node, target: Any, base: Node, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, (base, *args), kwargs)
    value = target(traced(base), *map_arg(args, traced), **kwargs) if target in _VIEWS.values() else traced(base)
    node.meta.update(val=value, stack_trace=like.meta.get("stack_trace"))
    return node
