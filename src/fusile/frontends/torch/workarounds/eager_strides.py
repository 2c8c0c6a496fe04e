"""Compares the traced strides with eager's, in the few functions whose values depend on strides.

PyTorch traces some results with other strides than its kernels give them. Mostly that changes no value. But in

    z = x.t() // y
    z.reshape(-1)[0] = -1
    return z

the strides of `z` decide whether `reshape` gives a view, and so whether the write reaches `z`. They also decide which
elements `as_strided` reads. Such a function is run once in eager, on copies of its inputs, and is compiled only if the
strides that decide are the same in that run and in the trace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusile.frontends.torch.workarounds.aliases import Aliases, Storage
from fusile.frontends.torch.workarounds.dynamo_graph import name_of, targets_of, temporary_calls, views_or_copies
from fusile.torch_api import tracing
from fusile.torch_api.untraced import acts_beyond_its_tensors, run_on_copies

Probe = tuple[Node, Node]  # an op, and a tensor whose strides at that op decide what it does
Strides = dict[Probe, set[tuple[int | None, ...]]]


@contextmanager
def checked_strides(gm: GraphModule, inputs: Sequence[Any], refuse: Callable[[Node, str], None]) -> Iterator[None]:
    """Trace the graph inside this context. It calls `refuse` for an op whose strides may differ from eager's."""
    aliases = Aliases(gm, look_inside=True)
    probes = [(node, x) for node in stride_dependent(aliases) for x in _deciding(aliases, node)]
    if not probes:
        yield
        return
    eager: Strides = {}
    if not acts_beyond_its_tensors(aliases.nodes, inputs):
        with _probed(probes, eager):
            run_on_copies(gm, inputs)
    for node, x in probes:
        if (node, x) not in eager:
            refuse(node, f"depends on the strides that `{name_of(node)}` meets, and cannot be tried on copies")
    traced: Strides = {}
    with _probed(probes, traced):
        yield
    for (node, x), strides in traced.items():
        if strides != eager[node, x]:
            refuse(node, f"depends on the strides that `{name_of(node)}` meets")


def _deciding(aliases: Aliases, node: Node) -> list[Node]:
    """Return the tensors whose strides decide the op: its operand and, for `as_strided`, the owner of its storage."""
    operand = node.all_input_nodes[0]
    owners = [] if views_or_copies(node) else [aliases.owners[storage] for storage in aliases.memory_of(operand)]
    is_in_reach = [x for x in owners if x.graph is node.graph and isinstance(tracing.example_of(x), torch.Tensor)]
    return list(dict.fromkeys([operand, *is_in_reach]))


def _probed(probes: list[Probe], found: Strides) -> AbstractContextManager[None]:
    """Return a context in which each run of the graph notes the strides at the probes in `found`."""

    def note_strides(t: torch.Tensor, number: int) -> None:
        axes = [axis for axis, n in enumerate(tracing.unwrapped(t).shape) if tracing.example_size(n) != 1]
        shown, held = (tuple(tracing.example_size(part[axis]) for axis in axes) for part in tracing.traced_strides(t))
        # The choice between a view and a copy follows the strides that are shown, but `as_strided` reads what is held.
        found[probes[number]] = {shown} if views_or_copies(probes[number][0]) else {shown, held}

    return temporary_calls((node, note_strides, (x, number)) for number, (node, x) in enumerate(probes))


@dataclass(eq=False)
class _Family:
    """A `_Family` holds the values that may share memory, depending on whether its `choices` give views or copies."""

    choices: list[Node] = field(default_factory=list)
    writes: dict["_Group", int] = field(default_factory=dict)  # when the last two groups to be written were written
    depends_on_choices: bool = False


@dataclass(eq=False)
class _Group:
    """A `_Group` holds the values that share memory whatever the strides are. Each op like `reshape` starts one."""

    family: _Family
    born: int

    def write(self, time: int) -> None:
        others = [(group, when) for group, when in self.family.writes.items() if group is not self]
        self.family.writes = dict([*others[-1:], (self, time)])

    def read(self) -> None:
        """Note a read.

        If another group of the family was written since this one began, the strides decide its value.
        """
        if any(group is not self and when > self.born for group, when in self.family.writes.items()):
            self.family.depends_on_choices = True


def stride_dependent(aliases: Aliases) -> list[Node]:
    """Return the ops at which other strides would give the function other values.

    Those are `as_strided`, and each op such as `reshape` of which one side is written while the other is still to be
    read. So the common `y = x.contiguous(); y += 1` is none, unless `x` is used again. Dynamo guards on the strides of
    inputs, so those are right until an input is written.
    """
    if not aliases.writes and not any(name_of(node).startswith("as_strided") for node in aliases.nodes):
        return []
    groups: dict[tuple[Node, Storage], _Group] = {}
    latest: dict[Storage, _Group] = {}  # for values that enter or leave the body of a higher-order op
    # These are the storages of unchanged inputs, whose traced strides are guarded and so are right.
    exact: set[Storage] = set()
    visible: list[_Group] = []  # the caller may read these once the function has returned
    found: list[Node] = []

    def groups_of(node: Node) -> list[_Group]:
        return [groups[node, storage] for storage in aliases.memory_of(node)]

    for time, node in enumerate(aliases.nodes):
        operands = [x for x in node.all_input_nodes if isinstance(tracing.example_of(x), torch.Tensor)]
        for target in targets_of(node):
            exact -= aliases.memory_of(target)
            for group in groups_of(target):
                group.write(time)
        for x in operands:
            for group in groups_of(x):
                group.read()
                if node.op == "output":
                    visible.append(group)
        is_doubtful = bool(operands) and not aliases.memory_of(operands[0]) <= exact
        if is_doubtful and name_of(node).startswith("as_strided"):
            found.append(node)
        for storage in aliases.memory_of(node):
            if is_doubtful and views_or_copies(node):
                group = _Group(groups_of(operands[0])[0].family, time)
                group.family.choices.append(node)
            elif sources := aliases.sources(node, storage):
                group = groups[sources[0], storage]
            elif storage in latest:
                group = latest[storage]
            else:
                group = _Group(_Family(), time)
                if node.op in ("placeholder", "get_attr"):
                    visible.append(group)
                    if node.graph is aliases.nodes[-1].graph:
                        exact.add(storage)
            groups[node, storage] = latest[storage] = group
    for group in visible:
        group.read()
    families = dict.fromkeys(group.family for group in groups.values())
    return found + [choice for family in families if family.depends_on_choices for choice in family.choices]
