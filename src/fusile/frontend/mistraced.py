"""Finds what PyTorch's tracing would turn into a graph with other results than eager's, and so is left to eager.

Only Dynamo's graph still shows these things, and it shows them as the user spelled them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.frontend.spelling import (
    all_nodes,
    expands,
    is_list_op,
    memory_of,
    name_of,
    names_strides,
    unrecorded,
    views_to,
    writes,
)
from fusile.torch_api import tracing

_DETACHES = {"detach", "_get_data_attr"}
_SCATTERS = {"slice_scatter", "select_scatter", "diagonal_scatter"}


def mistraced(gm: GraphModule, inputs: Sequence[Any]) -> Iterator[tuple[Node, str]]:
    """Each such node, and what the function does there."""
    changes = writes(nodes := all_nodes(gm))
    first = next((node for node in nodes if node.op != "placeholder"), nodes[0])
    if tracing.is_in_forward_mode():
        yield first, "is called in forward-mode autograd"
    if any(isinstance(x, torch.Tensor) and tracing.is_lazy_zero(x) for x in inputs):
        yield first, "takes zeros that have no memory"
    for node in nodes:
        if tracing.is_on_another_stream(node):
            yield node, "switches streams"
        if name_of(node) in _SCATTERS and _is_expanded(tracing.example_of(node)):  # only in PyTorch 2.11
            yield node, f"applies `{name_of(node)}` to an expanded tensor"
    for view in filter(_is_lossy, views_to(target for _, target in changes)):
        yield view, f"writes through `{name_of(view)}`"
    untracked = unrecorded(gm)
    for node, target in changes:
        if is_list_op(node) and node not in untracked and _is_tracked_view(node, target):  # it keeps its old history
            yield node, f"applies `{name_of(node)}` to a view, and needs its gradient"
        if tracing.is_taken_for_a_float(node):
            yield node, "changes a 0-dim float64 input on the CPU"
    given, results = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node().all_input_nodes
    for node in _strided_into_gaps(nodes, given, changes):
        yield node, f"changes an input that has gaps, and applies `{name_of(node)}` to it"
    for node in _attached_again(nodes, given, results):
        yield node, "returns a detached tensor to which a write in place gave a gradient"
    for view in _resized_views(given, results):
        yield view, "has dynamic sizes, and returns an input viewed as a type of another size"


def _strided_into_gaps(nodes: list[Node], inputs: list[Node], changes: list[tuple[Node, Node]]) -> Iterator[Node]:
    """The new value of a changed input is traced without its gaps, so that its strides lead to other elements."""
    for node in nodes:
        if names_strides(node):
            memory = memory_of(node.all_input_nodes[0])
            has_gaps = any(memory_of(x) & memory and not tracing.is_dense(tracing.example_of(x)) for x in inputs)
            if has_gaps and any(memory_of(target) & memory for _, target in changes):
                yield node


def _attached_again(nodes: list[Node], inputs: list[Node], results: list[Node]) -> Iterator[Node]:
    """AOTAutograd makes returned aliases anew from one tensor of their memory, and so with that tensor's history."""
    holders = Counter(storage for t in (*inputs, *results) for storage in memory_of(t))
    shared = {storage for y in results for storage in memory_of(y) if holders[storage] > 1}
    detached = (node for node in nodes if _detaches(node) and memory_of(node) & shared)
    return (node for node in detached if not tracing.unwrapped(tracing.example_of(node)).is_leaf)


def _detaches(node: Node) -> bool:
    """A view as another type does, even as the same one."""
    names_a_type = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    return name_of(node) in _DETACHES or (name_of(node) == "view" and names_a_type)


def _resized_views(inputs: list[Node], results: list[Node]) -> Iterator[Node]:
    """With dynamic sizes, AOTAutograd makes the views of inputs anew, from strides and offsets."""
    if not any(isinstance(tracing.example_of(x), torch.SymInt) for x in inputs):
        return
    given = {storage: tracing.example_of(x) for x in inputs for storage in memory_of(x)}
    for y in results:
        if isinstance(view := tracing.example_of(y), torch.Tensor):
            bases = (given[storage] for storage in memory_of(y) & given.keys())
            yield from (y for x in bases if view.itemsize != x.itemsize and view.is_complex() == x.is_complex())


def _is_lossy(view: Node) -> bool:
    """Functionalization clears what the windows of `unfold` do not cover.

    And it adds the change of an expanded view to its base, which rounds, and turns infinities into NaN.
    """
    if name_of(view) != "unfold":
        return expands(view)
    counts = (tracing.example_of(x).numel() for x in (view, view.all_input_nodes[0]))
    return not (len(view.args) == 4 and view.args[2] == view.args[3] and tracing.known_equal(*counts))


def _is_tracked_view(node: Node, target: Node) -> bool:
    """Whether autograd would record this write to a view. It records none to that of a leaf, as an optimizer's."""
    base = tracing.example_of(target)._base
    if base is None or (base.is_leaf and base.requires_grad):
        return False
    return any(isinstance(t, torch.Tensor) and t.requires_grad for t in map(tracing.example_of, node.all_input_nodes))


def _is_expanded(t: torch.Tensor) -> bool:
    axes = zip(t.shape, t.stride(), strict=True)
    return any(tracing.known_equal(stride, 0) and not tracing.known_equal(n, 1) for n, stride in axes)
