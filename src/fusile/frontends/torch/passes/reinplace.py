"""Undoes functionalization where that saves a copy of a whole tensor, as for a KV cache.

A traced graph changes an input by computing its whole new value, and copying that over it at the very end:

    new = slice_scatter(cache, row, 0, 5, 6)
    copy_(cache, new)

If nothing needs the old value afterwards, this pass writes only the part that changes:

    copy_(slice(cache, 0, 5, 6), row)
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusile.aten.aliases import alias_sources, readers, views_of
from fusile.aten.graphs import calls_of, nodes_in, replace, same_sizes, traced
from fusile.aten.rules.writes import IN_PLACE
from fusile.aten.support import obstacle
from fusile.options import Options
from fusile.torch_api import custom_ops

aten = torch.ops.aten

_VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


def write_in_place(graph: Graph, options: Options) -> None:
    """Turn each input's copy-back into partial writes where that is safe, or else move it as early as possible."""
    overwritten: set[tuple[Node, int]] = set()  # functional calls of custom ops, with bases that need no clone
    for copy in list(calls_of(graph, aten.copy_.default)):
        target, new = copy.args[:2]
        if target.op != "placeholder" or not isinstance(new, Node):
            continue
        is_generated = obstacle([traced(target)], options) is None
        updates = _updates(target, copy)
        if updates and (is_generated or all(map(custom_ops.base_of, updates))):
            for update in updates:
                if base := custom_ops.base_of(update):
                    overwritten.add(base)
                    continue
                with graph.inserting_before(update):
                    _assign(update.args[0], update)
                    replace(update, _add(update, aten.alias.default, update.args[0]))
            replace(copy, target)
        elif is_generated and (ready := max(new, _last_read(target, copy))) < copy and ready.op != "placeholder":
            ready.append(copy)  # there it joins the kernel that computes the value
    _call_in_place(graph, overwritten)
    graph.eliminate_dead_code()
    _launch_in_place(graph)  # This is last, since FX takes a launch that returns nothing for dead code.


def _updates(target: Node, copy: Any) -> list[Any]:
    """Return the chain of partial updates from `target` to the value that is copied, if all can be done in place."""
    steps, node = [], copy.args[1]
    while base := _old_value(node):
        writer = node.args[0] if custom_ops.base_of(node) else node
        layouts: list[Any] = [(*t.stride(), t.storage_offset()) for t in (traced(node), traced(base))]
        if not _may_overwrite(writer, base, copy) or not same_sizes(*layouts):
            return []
        steps.append(node)
        node = base
    escapes = any(user.op == "output" for step in steps for user in readers(step))
    return steps[::-1] if node is target and not escapes else []


def _old_value(node: Any) -> Any:
    """If `node` is a copy of a tensor with some elements changed, return that tensor."""
    if found := custom_ops.base_of(node):
        call, number = found
        return custom_ops.bases(call)[number]
    is_update = node.target in _VIEWS or (node.target in IN_PLACE and node.target is not aten.copy.default)
    return node.args[0] if is_update else None


def _may_overwrite(writer: Node, old: Node, copy: Node | None = None) -> bool:
    """Return whether nothing needs `old` once `writer` starts to change it.

    A generated kernel may also read what it overwrites, since lowering orders that. A user's kernel must not get it
    twice.
    """
    if _last_read(old, copy) is not writer:
        return False
    if not (custom_ops.is_functional_call(writer) or custom_ops.is_functional_launch(writer)):
        return True
    views = views_of(old)
    return sum(x in views for x in nodes_in(writer.kwargs)) == 1


def _is_dead(writer: Node, base: Node, owned: set[Node]) -> bool:
    """Return whether `base` is an intermediate tensor that nothing needs once `writer` starts to change it."""
    is_own = base in owned or (base.op == "call_function" and not alias_sources(base))
    return is_own and _may_overwrite(writer, base) and all(reader.op != "output" for reader in readers(base))


def _call_in_place(graph: Graph, overwritten: set[tuple[Node, int]]) -> None:
    """Let a custom op write to a tensor itself, and not to the clone that was traced, where the old value is dead.

    That holds for the inputs in `overwritten`, and for an intermediate tensor that nothing reads afterwards.
    """
    owned: set[Node] = set()  # the graph's own tensors, as earlier calls left them
    for call in list(filter(custom_ops.is_functional_call, graph.nodes)):
        bases = dict(enumerate(custom_ops.bases(call)))
        inputs = {number for number in bases if (call, number) in overwritten}
        in_place = inputs | {number for number, base in bases.items() if _is_dead(call, base, owned)}
        users = {user: custom_ops.base_of(user) for user in call.users}
        if not in_place:
            owned.update(users)
            continue
        piece = custom_ops.trace_in_place(call, in_place)
        copies = dict(zip(piece.find_nodes(op="placeholder"), call.all_input_nodes, strict=True))
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(piece, copies)
            for original, node in copies.items():
                if original.op != "placeholder":
                    node.meta["stack_trace"] = call.meta.get("stack_trace")
            for user, base in users.items():
                # A view stands for the new value, so that no pass takes the changed tensor for what it was before.
                result = _add(call, aten.alias.default, results[user.args[1]]) if base else results[user.args[1]]
                replace(user, result)
                if base and base[1] not in inputs:
                    owned.add(result)
        graph.erase_node(call)


def _launch_in_place(graph: Graph) -> None:
    """Let a user's Triton kernel write to intermediate tensors themselves, if nothing needs their old values."""
    owned: set[Node] = set()  # the graph's own tensors, as earlier launches left them
    for launch in list(filter(custom_ops.is_functional_launch, graph.nodes)):
        written = custom_ops.written_arguments(launch)
        if not all(_is_dead(launch, base, owned) for base in written.values()):
            owned.update(launch.users)
            continue
        for user in list(launch.users):
            with graph.inserting_after(launch):
                # A view stands for the new value, so that no pass takes the changed tensor for what it was before.
                result = _add(launch, aten.alias.default, written[str(user.args[1])])
            replace(user, result)
            owned.add(result)
        custom_ops.drop_clones(launch)


def _last_read(node: Node, copy: Node | None) -> Node:
    """Return the last op that reads `node` or a view of it. The output is no reader: it must see the new values."""
    return max((user for user in readers(node) if user is not copy and user.op != "output"), default=node)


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
    """Return a key that is equal for views of the same elements."""
    return (node.target, _place(node.args[0]), node.args[1:]) if node.target in _VIEWS.values() else node


def _add(like: Node, target: Any, base: Node, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, (base, *args), kwargs)
    value = target(traced(base), *map_arg(args, traced), **kwargs) if target in _VIEWS.values() else traced(base)
    node.meta.update(val=value, stack_trace=like.meta.get("stack_trace"))
    return node
