"""Finds what PyTorch's tracing would turn into a graph with other results than eager's, and so is left to eager.

Only Dynamo's graph still shows these things, and it shows them as the user wrote them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.errors import FusileError
from fusile.frontends.torch.workarounds.aliases import Aliases
from fusile.frontends.torch.workarounds.dynamo_graph import (
    expands,
    is_list_op,
    name_of,
    names_strides,
    targets_of,
    unrecorded,
)
from fusile.frontends.torch.workarounds.eager_strides import stride_dependent
from fusile.frontends.torch.workarounds.elementwise_layouts import misplaced_axes, relying_on_traced_strides
from fusile.ir.ops import is_disjoint, span
from fusile.torch_api import tracing
from fusile.torch_api.read_only import ReadOnlyTensor, mark_read_only

_DETACHES = {"detach", "_get_data_attr"}
_UPDATES = "_foreach_add", "_foreach_sub", "_foreach_mul", "_foreach_div", "_foreach_lerp"

Fault = tuple[Node, str]


def find_unsupported_patterns(gm: GraphModule, inputs: Sequence[Any]) -> Iterator[Fault]:
    """Yield each node that has such a pattern, with words that complete "a function that"."""
    first = next((node for node in gm.graph.nodes if node.op != "placeholder"), gm.graph.output_node())
    if tracing.is_in_forward_mode():
        yield first, "is called in forward-mode autograd"
    if any(isinstance(x, torch.Tensor) and tracing.is_lazy_zero(x) for x in inputs):
        yield first, "takes zeros that have no memory"
    if tracing.has_lost_the_sign_of_a_zero():
        yield first, "is given -0.0 for a float that it needs as a constant"
    aliases = Aliases(gm, look_inside=True)
    for node in aliases.unseen:
        yield node, f"calls `{name_of(node)}`, whose writes and views could not be followed"
    for node in aliases.nodes:
        if tracing.is_on_another_stream(node):
            yield node, "switches streams"
    for view in filter(_is_lossy, aliases.written_views()):
        yield view, f"writes through `{name_of(view)}`"
    yield from _list_writes(aliases, unrecorded(gm))
    for node in dict.fromkeys(node for node, _ in aliases.writes):
        if tracing.is_taken_for_a_float(node):
            yield node, "changes a 0-dim float64 input on the CPU"
    given, results = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node().all_input_nodes
    yield from _strided_past_the_operand(aliases, given)
    if aliases.hidden:
        for node in filter(aliases.hidden.__contains__, stride_dependent(aliases)):
            yield node, f"depends on the strides that `{name_of(node)}` meets inside a function marked `allow_in_graph`"
    if (reliant := relying_on_traced_strides(aliases.nodes)) and any(map(misplaced_axes, aliases.nodes)):
        yield reliant, f"depends on the strides that `{name_of(reliant)}` meets"
    for node in _attached_again(aliases, given, results):
        yield node, "returns a detached tensor to which a write in place gave a gradient"
    yield from _views_made_anew(aliases, given, results)
    guarded = [node for node, x in zip(given, inputs, strict=True) if isinstance(x, ReadOnlyTensor)]
    yield from _unguarded_writes(aliases, guarded, results)


def _unguarded_writes(aliases: Aliases, read_only_inputs: list[Node], results: list[Node]) -> Iterator[Fault]:
    """Find writes to read-only tensors, and results that are read-only. Only eager can guard either of them."""
    made = {storage for node in aliases.nodes if node.target is mark_read_only for storage in aliases.memory_of(node)}
    read_only = made.union(*map(aliases.memory_of, read_only_inputs))
    for node, target in aliases.writes:
        if aliases.memory_of(target) & read_only:
            yield node, "writes to a read-only tensor, such as the weight of an NVFP4 layer"
    for y in results:
        if aliases.memory_of(y) & made:
            yield y, "returns a read-only tensor, such as the weight of an NVFP4 layer"


def refuse_racing_updates(gm: GraphModule) -> None:
    """Raise for `_foreach_add_([a, a], [g, h])` on a GPU, where eager runs both places at once and loses an update."""
    for node in filter(is_list_op, gm.graph.nodes):
        repeated = [target for target, count in Counter(targets_of(node)).items() if count > 1]
        if name_of(node).startswith(_UPDATES) and any(tracing.example_of(target).is_cuda for target in repeated):
            raise FusileError(
                f"`{name_of(node)}` is given the same tensor twice to write. On a GPU the two updates race, in eager "
                "too, and one is lost. List each tensor once, as `model.parameters()` does for tied weights."
            )


def _list_writes(aliases: Aliases, untracked: set[Node]) -> Iterator[Fault]:
    """Find the in-place `_foreach` ops that tracing gets wrong."""
    for node in filter(is_list_op, aliases.nodes):
        targets = targets_of(node)
        operands = map(tracing.example_of, node.all_input_nodes)
        is_tracked = node not in untracked and any(isinstance(t, torch.Tensor) and t.requires_grad for t in operands)
        if is_tracked and any(map(_is_recorded_view, targets)):  # it would keep its old history
            yield node, f"applies `{name_of(node)}` to a view, and needs its gradient"
        if aliases.has_dependent_places(node):
            yield node, f"applies `{name_of(node)}` to lists in which one place writes what another place uses"
        if targets and is_tracked and node in aliases.hidden:
            # Elsewhere a rewrite counts its writes, which cannot be done inside such a function.
            yield node, f"applies `{name_of(node)}` inside a function marked `allow_in_graph`"


def _strided_past_the_operand(aliases: Aliases, inputs: list[Node]) -> Iterator[Fault]:
    """Find each `as_strided` that reaches outside its operand, or outside an input, where a write is involved.

    Functionalization follows a write only into the elements of a view's operand. It also traces the new value of a
    changed input without its gaps, and without the memory around it.
    """
    written = {storage for _, target in aliases.writes for storage in aliases.memory_of(target)}
    changed = {storage: tracing.example_of(x) for x in inputs for storage in aliases.memory_of(x) & written}
    with_gaps = {
        s for x in inputs for s in aliases.memory_of(x) & written if not tracing.is_dense(tracing.example_of(x))
    }
    written_views = set(aliases.written_views())
    for node in filter(names_strides, aliases.nodes):
        operand = node.all_input_nodes[0]
        memory, view = aliases.memory_of(operand), tracing.example_of(node)
        if memory & with_gaps:
            yield node, f"changes an input that has gaps, and applies `{name_of(node)}` to it"
        if name_of(node) != "as_strided":
            continue
        if node in written_views and not _lies_within(view, tracing.example_of(operand)):
            yield node, "writes through an `as_strided` that may reach past its operand"
        if any(not _lies_within(view, changed[storage]) for storage in memory if storage in changed):
            yield node, "changes an input, and reaches past it with `as_strided`"


def _lies_within(view: torch.Tensor, whole: torch.Tensor) -> bool:
    """Return whether all of the view's elements are elements of `whole`. With dynamic sizes, this adds guards."""
    view, whole = tracing.unwrapped(view), tracing.unwrapped(whole)
    layout = (*view.shape, *view.stride(), view.storage_offset(), *whole.shape, whole.storage_offset())
    if None in map(tracing.example_size, layout) or not tracing.is_dense(whole) or view.itemsize != whole.itemsize:
        return False
    start = view.storage_offset() - whole.storage_offset()
    return bool(start >= 0 and start + span(view.shape, view.stride()) <= whole.numel())


def _attached_again(aliases: Aliases, inputs: list[Node], results: list[Node]) -> Iterator[Node]:
    """Yield each detached tensor that regained a gradient through a write, and whose memory is returned.

    AOTAutograd rebuilds returned aliases from one tensor that shares their memory, and so gives them that tensor's
    history.
    """
    holders = Counter(storage for t in (*inputs, *results) for storage in aliases.memory_of(t))
    shared = {storage for y in results for storage in aliases.memory_of(y) if holders[storage] > 1}
    detached = (node for node in aliases.nodes if _detaches(node) and aliases.memory_of(node) & shared)
    return (node for node in detached if not tracing.unwrapped(tracing.example_of(node)).is_leaf)


def _detaches(node: Node) -> bool:
    """Return whether the op detaches its operand. `view(dtype)` does, even to the same type."""
    names_a_type = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    return name_of(node) in _DETACHES or (name_of(node) == "view" and names_a_type)


def _views_made_anew(aliases: Aliases, inputs: list[Node], results: list[Node]) -> Iterator[Fault]:
    """Find the returned views of inputs that AOTAutograd cannot rebuild with `as_strided`, as it does for dynamic
    sizes.

    `as_strided` cannot change the size of the type, and its gradient cannot tell apart elements that share an address.
    """
    if not any(isinstance(tracing.example_of(x), torch.SymInt) for x in inputs):
        return
    itemsizes: dict[torch.UntypedStorage, set[tuple[int, bool]]] = {}
    repeating: set[torch.UntypedStorage] = set()
    for x in inputs:
        t = tracing.example_of(x)
        if not isinstance(t, torch.Tensor):
            continue
        for storage in aliases.memory_of(x):
            itemsizes.setdefault(storage, set()).add((t.itemsize, t.is_complex()))
            if t.requires_grad and _may_repeat(t):
                repeating.add(storage)
    for y in results:
        if not isinstance(view := tracing.example_of(y), torch.Tensor) or y.op == "placeholder":
            continue
        given = (kind for storage in aliases.memory_of(y) for kind in itemsizes.get(storage, ()))
        if any(view.itemsize != itemsize and view.is_complex() == is_complex for itemsize, is_complex in given):
            yield y, "has dynamic sizes, and returns an input viewed as a type of another size"
        if view.requires_grad and aliases.memory_of(y) & repeating:
            yield y, "has dynamic sizes, and returns a view of an expanded input that needs a gradient"


def _may_repeat(t: torch.Tensor) -> bool:
    shape, strides = ([*map(tracing.example_size, sizes)] for sizes in (t.shape, t.stride()))
    return not tracing.is_dense(t) if None in (*shape, *strides) else not is_disjoint(shape, strides)


def _is_lossy(view: Node) -> bool:
    """Return whether functionalization gets a write through this view wrong.

    It clears the elements that the windows of `unfold` do not cover. For an expanded view, it adds the change to the
    base, which rounds and turns infinities into NaN.
    """
    if name_of(view) != "unfold":
        return expands(view)
    counts = (tracing.example_of(x).numel() for x in (view, view.all_input_nodes[0]))
    return not (len(view.args) == 4 and view.args[2] == view.args[3] and tracing.known_equal(*counts))


def _is_recorded_view(target: Node) -> bool:
    """Return whether autograd may record a write to this view. It records none for a view of a parameter."""
    base = tracing.example_of(target)._base
    return base is not None and not (base.is_leaf and base.requires_grad)
