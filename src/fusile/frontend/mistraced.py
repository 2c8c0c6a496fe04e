"""What PyTorch's tracing turns into a graph with other results than eager's. What cannot be mended is left to eager."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.frontend.graphs import same_sizes
from fusile.ir.ops import leaves
from fusile.torch_api import streams, tracing

# Functionalization adds the change of an expanded view to its base, which rounds and turns infinities into NaN,
# and it clears what the windows of `unfold` do not cover.
_EXPANSIONS = {"expand", "expand_as", "broadcast_to"}
_LOSSY_VIEWS = {*_EXPANSIONS, "unfold"}
_SCATTERS = {"slice_scatter", "select_scatter", "diagonal_scatter"}
_WRITE_NOTHING = {"and_", "or_", "requires_grad_", "detach_", "squeeze_", "unsqueeze_", "transpose_", "t_"}
_ASSIGNS = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)|.*[^_]_")


def mend_expansions(gm: GraphModule) -> None:
    """An expansion that repeats nothing only adds axes, and a write through those is traced well."""
    views = {view for node in gm.graph.nodes for target in _written(node) for view in _views(target)}
    for view in (view for view in views if _name(view) in _EXPANSIONS):
        new, old = tracing.example_of(view), tracing.example_of(source := view.all_input_nodes[0])
        added = new.dim() - old.dim()
        if same_sizes(new.shape, (1,) * added + old.shape):
            view.op, view.target = "call_function", operator.getitem
            view.args, view.kwargs = (source, (None,) * added + (...,)), {}
            gm.recompile()


def mistraced(gm: GraphModule) -> Iterator[str]:
    """What the function of Dynamo's graph does, for each such thing."""
    if streams.switches_streams(gm):
        yield "switches streams"
    for node in gm.graph.nodes:
        name = _name(node)
        for target in _written(node):
            yield from (f"writes through `{_name(view)}`" for view in _views(target) if _name(view) in _LOSSY_VIEWS)
            t = tracing.example_of(target)
            if name.startswith("_foreach") and t._is_view() and t.grad_fn and torch.is_grad_enabled():
                yield f"applies `{name}` to a view that has a gradient"  # the view would keep its old history
        if name in _SCATTERS and _is_expanded(tracing.example_of(node)):  # only in PyTorch 2.11
            yield f"applies `{name}` to an expanded tensor"


def _name(node: Node) -> str:
    """Of a function, a method or an ATen overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def _written(node: Node) -> list[Node]:
    in_place = _ASSIGNS.fullmatch(name := _name(node)) and name not in _WRITE_NOTHING
    targets = node.args[:1] if in_place or node.kwargs.get("inplace") else node.kwargs.get("out")
    return [x for x in leaves(targets) if isinstance(x, Node) and _storage(x) is not None]


def _views(node: Any) -> Iterator[Node]:
    """The steps from the tensor that owns the memory to `node`."""
    while node.args and isinstance(source := node.args[0], Node) and _storage(source) is _storage(node):
        yield node
        node = source


def _storage(node: Node) -> torch.UntypedStorage | None:
    """A call such as `chunk` gives several views of one."""
    t = next(leaves(tracing.example_of(node)), None)
    return t.untyped_storage() if isinstance(t, torch.Tensor) and tracing.has_storage(t) else None


def _is_expanded(t: torch.Tensor) -> bool:
    axes = zip(t.shape, t.stride(), strict=True)
    return any(tracing.known_equal(stride, 0) and not tracing.known_equal(n, 1) for n, stride in axes)
