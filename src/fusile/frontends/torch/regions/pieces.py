"""Cuts Dynamo's graph into pieces, so that each call of a repeated region is a piece by itself.

A model with an embedding, twelve marked blocks and a head gives fourteen pieces, of which twelve have the same
structure. The pieces then call one another as the graphs around a graph break do. A graph is not cut if its meaning
would then depend on more than the values that pass between the pieces.
"""

import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fusile.frontends.torch.regions.floats import is_constant_float
from fusile.frontends.torch.workarounds.aliases import Aliases
from fusile.frontends.torch.workarounds.dynamo_graph import all_nodes, name_of, names_strides, reshapes_itself
from fusile.frontends.torch.workarounds.eager_strides import stride_dependent
from fusile.ir.ops import leaves
from fusile.torch_api import tracing

LEAST_OPS = 5  # A smaller region is quick to trace, and gains more from fusing with its neighbours.
_WRITE_STATISTICS = ("batch_norm", "instance_norm")  # These write to their inputs, although no schema says so.
_HARMLESS_WITHOUT_A_RESULT = ("_enter_autocast", "_exit_autocast", "setitem", "_log_api_usage_once")


@dataclass(frozen=True)
class Piece:
    """A `Piece` computes the nodes `outputs` of the whole graph from its nodes `inputs`."""

    gm: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    structure: Hashable  # It is equal for pieces that have the same ops.


def cut_at_regions(gm: GraphModule, example_inputs: Sequence[Any]) -> list[Piece] | None:
    """Return the pieces in the order in which they run, or None if the graph should be compiled whole."""
    calls = {node: _piece(gm, _nodes_of_call(node), []) for node in gm.graph.nodes if _calls_a_region(gm, node)}
    counts = Counter(piece.structure for piece in calls.values())
    repeated = {node: piece for node, piece in calls.items() if counts[piece.structure] > 1 and _is_large(piece)}
    if not repeated or not _has_plain_values(gm, example_inputs) or not _keeps_state(gm, list(repeated)):
        return None

    # Every piece between the regions gets the size symbols, since its tensors may have only products of them as sizes.
    sizes = [x for x in gm.graph.find_nodes(op="placeholder") if isinstance(tracing.example_of(x), torch.SymInt)]
    taken = {node for call in repeated for node in _nodes_of_call(call)}
    pieces: list[Piece] = []
    between: list[Node] = []
    for node in gm.graph.nodes:
        if between and (node in repeated or node.op == "output"):
            pieces.append(_piece(gm, between, sizes))
            between = []
        if node in repeated:
            pieces.append(repeated[node])
        elif node.op.startswith("call") and node not in taken:
            between.append(node)
    distinct = {piece.structure: piece for piece in pieces}.values()
    return pieces if all(map(_passes_only_values, pieces)) and not any(map(_writes_an_input, distinct)) else None


def _calls_a_region(gm: GraphModule, node: Node) -> bool:
    """Return whether the node calls a region, or a subgraph with a region in it, as a checkpoint of a block does."""
    bodies = (operator.attrgetter(str(x.target))(gm) for x in node.all_input_nodes if x.op == "get_attr")
    inner = (x for body in bodies if isinstance(body, GraphModule) for x in all_nodes(body))
    is_region = (x.target is torch.ops.higher_order.invoke_subgraph for x in (node, *inner))
    return tracing.is_higher_order(node.target) and any(is_region)


def _is_large(piece: Piece) -> bool:
    calls = (node for node in all_nodes(piece.gm) if node.op.startswith("call") and node.target is not operator.getitem)
    return sum(not tracing.is_higher_order(node.target) for node in calls) >= LEAST_OPS


def _nodes_of_call(call: Node) -> list[Node]:
    """Return the nodes of a call's piece: its own constants, the call, and those that unpack its results."""
    return [
        *filter(is_constant_float, call.all_input_nodes),
        call,
        *(user for user in call.users if user.target is operator.getitem),
    ]


def _piece(gm: GraphModule, nodes: list[Node], sizes: list[Node]) -> Piece:
    members = set(nodes)
    operands = dict.fromkeys([*sizes, *(x for node in nodes for x in node.all_input_nodes if x not in members)])
    inputs = [x for x in operands if x.op != "get_attr"]
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    graph, attributes, copies = Graph(), dict[str, Any](), dict[Node, Node]()
    for x in inputs:
        copies[x] = graph.placeholder(x.name)
        copies[x].meta["example_value"] = tracing.example_of(x)
    for node in (*(x for x in operands if x.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            attributes[str(node.target)] = operator.attrgetter(str(node.target))(gm)
    graph.output(tuple(copies[node] for node in outputs))
    piece = GraphModule(attributes, graph)
    return Piece(piece, inputs, outputs, _structure(piece))


def _structure(gm: GraphModule) -> Hashable:
    """Return a key that ignores the names of values and subgraphs. Constants count by their text, so 1 is not 1.0."""
    numbers = {node: f"%{number}" for number, node in enumerate(gm.graph.nodes)}
    parts: list[Hashable] = [repr(gm.meta)]
    for node in gm.graph.nodes:
        target: Any = None if node.op == "placeholder" else node.target
        if node.op == "get_attr":
            held = operator.attrgetter(target)(gm)
            target = _structure(held) if isinstance(held, GraphModule) else id(held)
        args = node.args
        if target is torch.ops.higher_order.invoke_subgraph:
            args = args[:1] + args[2:]  # The second argument is only a name.
        arguments = map_arg((args, node.kwargs), lambda x: slice(numbers[x]))  # No constant prints like that slice.
        parts.append((node.op, target, repr((arguments, node.meta.get("custom")))))
    return tuple(parts)


def _has_plain_values(gm: GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Return whether a piece can be traced from the shapes and types of its inputs alone."""
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter, torch.SymInt) for x in example_inputs):
        return False
    # A tensor at a static address, and a hook for saved tensors, are attributes that only the whole graph has.
    used = {str(node.target) for node in gm.graph.find_nodes(op="get_attr")}
    subgraphs = {name for name, child in gm.named_children() if isinstance(child, GraphModule)}
    if not used <= subgraphs or any(name.startswith("saved_tensors_hooks") for name in subgraphs):
        return False
    aliases = Aliases(gm, look_inside=True)
    for node in aliases.nodes:
        if names_strides(node) or reshapes_itself(node) or name_of(node).endswith(_WRITE_STATISTICS):
            return False
        if any(map(tracing.depends_on_data, leaves(tracing.example_of(node)))):
            return False
    # A float that varies reaches the graph as a tensor, which only AOTAutograd's trace of the whole graph understands.
    if any(x.users and tracing.is_float_input(x) for x in gm.graph.find_nodes(op="placeholder")):
        return False
    return not stride_dependent(aliases)


def _keeps_state(gm: GraphModule, calls: list[Node]) -> bool:
    """Return whether each of the calls runs in the state, such as the grad mode, in which the graph is entered.

    An op that changes the state has no result. An autocast that is open across a call is found later, since the object
    that closes it would pass between two pieces.
    """
    is_recording, remaining = torch.is_grad_enabled(), set(calls)
    for node in gm.graph.nodes:
        if node in remaining:
            remaining.remove(node)
            if is_recording != torch.is_grad_enabled():
                return False
        elif name_of(node) == "_set_grad_enabled":
            is_recording = bool(node.args[0])
        elif remaining and _may_change_state(node):
            return False
    return True


def _may_change_state(node: Node) -> bool:
    has_no_result = node.op.startswith("call") and tracing.example_of(node) is None
    return has_no_result and name_of(node) not in _HARMLESS_WITHOUT_A_RESULT


def _passes_only_values(piece: Piece) -> bool:
    def is_value(x: Any) -> bool:
        if not tracing.is_plain_example(x):
            return isinstance(x, torch.SymInt)
        return x.layout == torch.strided and not (x.is_nested or x.is_quantized or tracing.is_lazy(x))

    return bool(piece.outputs) and all(is_value(tracing.example_of(x)) for x in (*piece.inputs, *piece.outputs))


def _writes_an_input(piece: Piece) -> bool:
    aliases = Aliases(piece.gm, look_inside=True)
    inputs = (node for node in aliases.nodes if node.op == "placeholder" and node not in aliases.hidden)
    given = {storage for x in inputs for storage in aliases.memory_of(x)}
    changes_history = any(name_of(node) in ("requires_grad_", "detach_") for node in aliases.nodes)
    return changes_history or any(not given.isdisjoint(aliases.memory_of(target)) for _, target in aliases.writes)
