"""What PyTorch's tracing turns into a graph with other results than eager's. What cannot be mended is left to eager.

Only Dynamo's graph still shows these things, and it shows them as the user spelled them.
"""

import inspect
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.frontend.graphs import same_sizes
from fusile.ir.ops import leaves, span
from fusile.torch_api import streams, tracing

_EXPANSIONS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid"}
_SCATTERS = {"slice_scatter", "select_scatter", "diagonal_scatter"}
_ASSIGNS = re.compile(r"(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?|.*[^_]_")
_RESHAPES_ITSELF = re.compile(r"((un)?squeeze|t|transpose|swapdims|swapaxes|as_strided|resize|resize_as|set)_")
_WRITE_NOTHING = {"and_", "or_", "requires_grad_", "detach_"}


def mend_expansions(gm: GraphModule) -> None:
    """An expansion that repeats nothing only adds axes, and a write through those is traced well."""
    nodes = _nodes(gm)
    if any(_RESHAPES_ITSELF.fullmatch(_name(node)) for node in nodes):
        return  # the examples have the shapes that they ended with
    for view in _written_through(nodes):
        if _name(view) in _EXPANSIONS and isinstance(new := tracing.example_of(view), torch.Tensor):
            old = tracing.example_of(source := view.all_input_nodes[0])
            if same_sizes(new.shape, (1,) * (added := new.dim() - old.dim()) + old.shape):
                view.op, view.target = "call_function", operator.getitem
                view.args, view.kwargs = (source, (None,) * added + (...,)), {}
                (view.graph.owning_module or gm).recompile()


def mistraced(gm: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    """What the function of Dynamo's graph does, for each such thing."""
    if streams.switches_streams(gm):
        yield "switches streams"
    nodes, written = _nodes(gm), set()
    yield from (f"writes through `{_name(view)}`" for view in _written_through(nodes) if _is_lossy(view))
    for node in nodes:
        name = _name(node)
        for target in _written(node):
            written |= _storages(target)
            if name.startswith("_foreach") and tracing.example_of(target)._is_view() and _is_tracked(node, target):
                yield f"applies `{name}` to a view, and needs its gradient"  # the view would keep its old history
        if name in _SCATTERS and _is_expanded(tracing.example_of(node)):  # only in PyTorch 2.11
            yield f"applies `{name}` to an expanded tensor"
    yield from _misplaced_views(gm, inputs, written)


def _misplaced_views(gm: GraphModule, inputs: Sequence[Any], written: set[torch.UntypedStorage]) -> Iterator[str]:
    """AOTAutograd makes some views of the inputs anew, from strides and offsets."""
    placeholders, results = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node().all_input_nodes
    is_dynamic = any(isinstance(tracing.example_of(x), torch.SymInt) for x in placeholders)
    returned = {storage for y in results for storage in _storages(y)}
    for x in _overlapping([(x, t) for x, t in zip(placeholders, inputs, strict=True) if _storages(x) & written]):
        if is_dynamic:
            yield "has dynamic sizes, and changes inputs that overlap"
        if _storages(x) & returned:
            yield "changes inputs that overlap, and returns a view of one"
    given = {storage: tracing.example_of(x) for x in placeholders for storage in _storages(x)} if is_dynamic else {}
    for view, base in ((tracing.example_of(y), given[s]) for y in results for s in _storages(y) & given.keys()):
        if isinstance(view, torch.Tensor) and view.itemsize != base.itemsize and view.is_complex() == base.is_complex():
            yield "has dynamic sizes, and returns an input viewed as a type of another size"


def _nodes(gm: GraphModule) -> list[Node]:
    return [node for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]


def _name(node: Node) -> str:
    """Of a function, a method or an ATen overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def _written(node: Node) -> list[Node]:
    """The arguments whose elements it changes."""
    name, named = _name(node), dict(node.kwargs)
    if inspect.isfunction(node.target):
        named |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
    in_place = _ASSIGNS.fullmatch(name) and not _RESHAPES_ITSELF.fullmatch(name) and name not in _WRITE_NOTHING
    targets = (node.args[:1] or named.get("input")) if in_place or named.get("inplace") else named.get("out")
    return [x for x in leaves(targets) if isinstance(x, Node) and _storages(x)]


def _written_through(nodes: Sequence[Node]) -> list[Node]:
    """The steps from the tensors that own memory to those that are written."""
    found: dict[tuple[Node, frozenset[torch.UntypedStorage]], None] = {}
    for step in (target for node in nodes for target in _written(node)):
        memory = frozenset(_storages(step))
        while (step, memory) not in found and (sources := [x for x in step.all_input_nodes if _storages(x) & memory]):
            found[step, memory], step = None, sources[0]
    return [step for step, _ in found]


def _is_lossy(view: Node) -> bool:
    """Functionalization clears what the windows of `unfold` do not cover.

    And it adds the change of an expanded view to its base, which rounds, and turns infinities into NaN.
    """
    if _name(view) != "unfold":
        return _name(view) in _EXPANSIONS
    counts = (tracing.example_of(x).numel() for x in (view, view.all_input_nodes[0]))
    return not (len(view.args) == 4 and view.args[2] == view.args[3] and tracing.known_equal(*counts))


def _is_tracked(node: Node, target: Node) -> bool:
    """Whether autograd may record a write to a view. It records none to that of a leaf, as an optimizer's."""
    operands = [t for t in map(tracing.example_of, node.all_input_nodes) if isinstance(t, torch.Tensor)]
    base = tracing.example_of(target)._base
    is_leaf = base.is_leaf and base.requires_grad
    return torch.is_grad_enabled() and not is_leaf and any(t.requires_grad for t in operands)


def _storages(node: Node) -> set[torch.UntypedStorage]:
    tensors = (t for t in leaves(tracing.example_of(node)) if isinstance(t, torch.Tensor))
    return {tracing.unwrapped(t).untyped_storage() for t in tensors if t.layout == torch.strided}


def _is_expanded(t: torch.Tensor) -> bool:
    axes = zip(t.shape, t.stride(), strict=True)
    return any(tracing.known_equal(stride, 0) and not tracing.known_equal(n, 1) for n, stride in axes)


def _overlapping(inputs: Sequence[tuple[Node, torch.Tensor]]) -> Iterator[Node]:
    """Some input of each storage in which the span of one reaches into that of the next."""
    spans: dict[torch.UntypedStorage, list[tuple[int, int, Node]]] = {}
    for x, t in inputs:
        start = int(t.storage_offset()) * t.itemsize
        spans.setdefault(_storages(x).pop(), []).append((start, start + span(t.shape, t.stride()) * t.itemsize, x))
    for found in spans.values():
        yield from (x for (_, end, x), (start, _, _) in itertools.pairwise(sorted(found)) if start < end)
