"""Finds which values of Dynamo's graph share memory, and which of them are written.

The fake tensors that Dynamo traced with share storages as the real ones would, and so a storage stands for memory.
A node may take or give hundreds of tensors, as in an optimizer's step, so no query searches a node's lists twice.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fusile.frontends.torch.workarounds.dynamo_graph import all_nodes, is_list_op, targets_of
from fusile.ir.ops import leaves, span
from fusile.torch_api import tracing
from fusile.torch_api.opaque_calls import OpaqueBody, bodies_of

Storage = torch.UntypedStorage


class Aliases:
    """Answers questions about the views and the writes in one of Dynamo's graphs.

    With `look_inside`, the ops inside a function marked `allow_in_graph` are listed too, just before the node that
    calls it.
    """

    def __init__(self, gm: GraphModule, look_inside: bool = False) -> None:
        self.nodes: list[Node] = []  # in the order in which they run
        self.hidden: set[Node] = set()  # the nodes that are inside such functions, and in no graph that is compiled
        self.unseen: list[Node] = []  # the calls of such functions that could not be looked into
        self._links: dict[Node, list[Node]] = {}  # the values that cross the boundary of such a function
        self._renamed: dict[Storage, Storage] = {}  # the memory of its results, as the rest of the graph knows it
        self._memory: dict[Node, frozenset[Storage]] = {}
        self._operands_by_storage: dict[Node, dict[Storage, Node]] = {}
        nodes = all_nodes(gm)
        bodies = bodies_of(nodes) if look_inside else {}
        for node in nodes:
            if body := bodies.get(node):
                self._include(node, body)
            elif node in bodies:
                self.unseen.append(node)
            self.nodes.append(node)

    def _include(self, call: Node, body: OpaqueBody) -> None:
        self.nodes += body.nodes
        self.hidden.update(body.nodes)
        self._links.update({inner: [outer] for inner, outer in body.arguments.items()})
        self._links[call] = body.results
        traced = [t for t in leaves(tracing.example_of(call)) if isinstance(t, torch.Tensor)]
        for inner, outer in zip(body.results, traced, strict=False):
            self._renamed.update(zip(_storages(tracing.example_of(inner)), _storages(outer), strict=False))

    def memory_of(self, node: Node) -> frozenset[Storage]:
        if node not in self._memory:
            self._memory[node] = frozenset(self._renamed.get(s, s) for s in _storages(tracing.example_of(node)))
        return self._memory[node]

    @cached_property
    def owners(self) -> dict[Storage, Node]:
        """Map each storage to the first value that lies in it."""
        return {storage: node for node in reversed(self.nodes) for storage in self.memory_of(node)}

    @cached_property
    def writes(self) -> list[tuple[Node, Node]]:
        """List each op that changes the elements of an argument, together with that argument."""
        return [(node, x) for node in self.nodes for x in targets_of(node) if self.memory_of(x)]

    def sources(self, view: Node, storage: Storage) -> list[Node]:
        """Return the values in `storage` from which `view` was taken. The list is empty if `view` owns that storage."""
        if view in self._links:
            return [x for x in self._links[view] if storage in self.memory_of(x)]
        if view not in self._operands_by_storage:
            operands = view.all_input_nodes
            if len(operands) == 1:  # this may be a long list, from which each of many nodes takes one tensor
                return operands if storage in self.memory_of(operands[0]) else []
            self._operands_by_storage[view] = {s: x for x in reversed(operands) for s in self.memory_of(x)}
        source = self._operands_by_storage[view].get(storage)
        return [source] if source else []

    def views_to(self, targets: Iterable[Node]) -> list[Node]:
        """Return the view ops that lead from the owners of their memory to these values."""
        found: dict[tuple[Node, Storage], None] = {}
        pending = [(target, storage) for target in targets for storage in self.memory_of(target)][::-1]
        while pending:
            step, storage = pending.pop()
            if (step, storage) not in found and (sources := self.sources(step, storage)):
                found[step, storage] = None
                pending += ((source, storage) for source in sources)
        return list(dict.fromkeys(step for step, _ in found))

    def written_views(self) -> list[Node]:
        return self.views_to(target for _, target in self.writes)

    def has_dependent_places(self, node: Node) -> bool:
        """Return whether this is an in-place `_foreach` op that writes at one place what another place reads or writes.

        `_foreach_add_([a, b], [b, a])` is one. It is traced as if it read all its lists first, while eager takes one
        place at a time on the CPU, and lets the places race on a GPU. The chunks of one tensor are independent.
        Two inputs of the graph count as apart, since each call checks that they are.
        """
        if not is_list_op(node) or not (targets := set(targets_of(node))):
            return False
        uses = [(x, place) for argument in (*node.args, *node.kwargs.values()) for x, place in _places(argument)]
        viewed = {s for x, _ in uses if x.op != "placeholder" or x in self.hidden for s in self.memory_of(x)}
        sharers: dict[Node | Storage, list[_Use]] = {}
        for x, place in uses:
            for storage in self.memory_of(x):
                use = _Use(tracing.unwrapped(tracing.example_of(x)), place, x in targets)
                sharers.setdefault(storage if storage in viewed else x, []).append(use)
        return any(map(_may_conflict, sharers.values()))


class _Use(NamedTuple):
    tensor: torch.Tensor
    place: int | None
    is_written: bool


def _may_conflict(uses: list[_Use]) -> bool:
    """Return whether two places use overlapping address ranges of one storage, and one of these tensors is written.

    With dynamic sizes, the comparisons add guards.
    """
    if len({use.place for use in uses}) < 2 or not any(use.is_written for use in uses):
        return False
    layouts = (n for t, _, _ in uses for n in (*t.shape, *t.stride(), t.storage_offset()))
    if None in map(tracing.example_size, layouts):
        return True
    runs: list[list[_Use]] = []  # each holds tensors whose address ranges overlap
    end = 0
    for use in sorted(uses, key=lambda use: tracing.example_size(_start(use.tensor))):
        t = use.tensor
        if not runs or _start(t) >= end:
            runs.append([])
        runs[-1].append(use)
        if (reach := _start(t) + span(t.shape, t.stride()) * t.itemsize) > end:
            end = reach
    return any(len({use.place for use in run}) > 1 and any(use.is_written for use in run) for run in runs)


def _start(t: torch.Tensor) -> Any:
    """Return the position of the first element in its storage, in bytes."""
    return t.storage_offset() * t.itemsize


def _places(argument: object) -> list[tuple[Node, int | None]]:
    """Return the values in an argument of a `_foreach` op, each with its list position, or None if all use it."""
    if isinstance(argument, list | tuple):
        return [(x, place) for place, x in enumerate(argument) if isinstance(x, Node)]
    return [(argument, None)] if isinstance(argument, Node) else []


def _storages(value: object) -> list[Storage]:
    tensors = (t for t in leaves(value) if isinstance(t, torch.Tensor))
    return [tracing.unwrapped(t).untyped_storage() for t in tensors if t.layout == torch.strided]
