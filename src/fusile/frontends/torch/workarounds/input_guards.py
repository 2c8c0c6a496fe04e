"""Checks on each call where the inputs lie in memory, which Dynamo's guards do not.

A graph is traced as if its inputs did not overlap. A call such as `f(x, x[1:])`, in which `f` changes one of them,
would then be wrong, so it runs in eager.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusile.aten.graphs import calls_of, storages_of, tensors_of, traced
from fusile.errors import FusileError
from fusile.frontends.torch.origins import origin_of
from fusile.host.overlap import RepeatedOverlapTest, overlapping, sharing_storage
from fusile.ir.ops import leaves
from fusile.torch_api import recording, tracing
from fusile.torch_api.partitioning import InputKey, input_keys
from fusile.torch_api.patches.aliased_inputs import Changes
from fusile.torch_api.untraced import run_untraced

aten = torch.ops.aten


@dataclass
class InputAssumptions:
    """Collects what the graphs of one function assume about their inputs' memory."""

    changes: Changes = field(default_factory=Changes)
    offsets: dict[InputKey, int] = field(default_factory=dict)
    strided: set[InputKey] = field(default_factory=set)  # through these, `as_strided` may read all of their storage
    fixed: set[InputKey] = field(default_factory=set)  # these have the same sizes and strides in every call

    def note(self, graph: Graph) -> None:
        """Add the assumptions of a joint graph or an inference graph."""
        keys = input_keys(graph)
        # AOTAutograd's own list of changed inputs leaves out those that the backward pass writes.
        targets = (copy.args[0] for copy in calls_of(graph, aten.copy_.default))
        self.changes.inputs.update(keys[x] for x in targets if x in keys)
        views = calls_of(graph, aten.as_strided.default, aten.as_strided_copy.default)
        reached = {storage for view in views for storage in storages_of(view.args[0])}
        self.strided.update(key for x, key in keys.items() if not reached.isdisjoint(storages_of(x)))
        self.fixed.update(key for x, key in keys.items() if all(map(_has_fixed_layout, tensors_of(x))))
        self._note_offsets(graph)

    def _note_offsets(self, graph: Graph) -> None:
        """Note the inputs whose storage offsets the graph has built in, as in the views that a custom op changes."""
        if not (sources := {node for node in graph.nodes if _has_an_offset(node)}):
            return
        viewed = {storage for node in sources for x in node.all_input_nodes for storage in storages_of(x)}
        for node in reversed(graph.nodes):
            if node in sources:
                sources.update(node.all_input_nodes)
        for x, key in input_keys(graph).items():
            is_renewed = key in self.changes.inputs and x in sources  # its new value may keep its offset
            is_viewed = not viewed.isdisjoint(storages_of(x))
            if (is_renewed or is_viewed) and isinstance(offset := traced(x).storage_offset(), int):
                self.offsets[key] = offset

    def guard(self, gm: GraphModule, examples: Sequence[Any]) -> "InputGuard | None":
        """Return the test of these assumptions. Most functions need none."""
        values: dict[InputKey, Any] = dict((*_held(gm).items(), *enumerate(leaves(examples))))
        numbers = {key: k for k, (key, x) in enumerate(values.items()) if _has_memory(x)}
        has_subclasses = any(tracing.parts_of(values[key])[0] is not values[key] for key in numbers)
        written = {key for key in numbers if key in self.changes.inputs}
        resting = {key for key in (numbers.keys() & self.fixed) - written if recording.is_static(values[key])}
        if has_subclasses or len(resting) <= len(written) or not written <= self.fixed:
            resting.clear()
        guard = InputGuard(
            written=[k for key, k in numbers.items() if key in written],
            resting=[k for key, k in numbers.items() if key in resting],
            read=[k for key, k in numbers.items() if key not in written and key not in resting],
            late=[k for key, k in numbers.items() if key in self.changes.late],
            not_late=[k for key, k in numbers.items() if key not in self.changes.late],
            strided=[k for key, k in numbers.items() if key in self.strided and key not in self.changes.inputs],
            offsets=[(k, self.offsets[key]) for key, k in numbers.items() if key in self.offsets],
            has_lists=any(isinstance(x, list) for x in examples),
            has_subclasses=has_subclasses,
        )
        is_needed = guard.offsets or (guard.written and (len(numbers) > 1 or guard.has_subclasses))
        return guard if is_needed else None


@dataclass(frozen=True)
class InputGuard:
    """An `InputGuard` tests the inputs of a call. It numbers the tensors that the graph holds before the arguments."""

    written: list[int]
    resting: list[int]  # These are only read and seldom move, as a model's weights beside its written KV cache.
    read: list[int]  # These are the other inputs that are only read.
    late: list[int]
    not_late: list[int]
    strided: list[int]
    offsets: list[tuple[int, int]]
    has_lists: bool  # Under compiled autograd, an argument may be a list of tensors.
    has_subclasses: bool

    def wrap(self, run: Callable[..., Any], gm: GraphModule | None) -> Callable[..., Any]:
        """Wrap `run` so that a call which breaks the assumptions runs Dynamo's graph in eager.

        A function that was loaded from a file has no such graph, and so it refuses that call.
        """
        held = [] if gm is None else list(_held(gm).values())
        resting_test = RepeatedOverlapTest()

        def call(*inputs: Any) -> Any:
            if (what := self._obstacle([*held, *(leaves(inputs) if self.has_lists else inputs)], resting_test)) is None:
                return run(*inputs)
            if gm is None:
                raise FusileError(f"A function that was compiled ahead of time cannot run a call that {what}.")
            line = next(filter(None, (origin_of(node).line for node in gm.graph.nodes)), "")
            warnings.warn(f"Fusile does not compile a call that {what}. It runs in eager.\n  {line}", stacklevel=1)
            return run_untraced(gm, inputs)

        return call

    def _obstacle(self, given: Sequence[Any], resting_test: RepeatedOverlapTest) -> str | None:
        def tensors(chosen: list[int]) -> list[torch.Tensor]:
            if self.has_subclasses:
                return [part for k in chosen for part in tracing.parts_of(given[k])]
            return [given[k] for k in chosen]

        changed = tensors(self.written)
        if overlapping(changed, tensors(self.read)) or (self.resting and resting_test(changed, tensors(self.resting))):
            return "changes an input which overlaps another"
        if self.strided and max(sharing_storage(changed, tensors(self.strided)), default=-1) >= len(changed):
            return "changes a part of a tensor, and applies `as_strided` to another part"
        # Views share one version counter, so a late write would spoil the other part, if that was saved.
        if self.late and sharing_storage(tensors(self.late), tensors(self.not_late)):
            return "changes a part of a tensor, needs its gradient, and takes another part"
        if any(given[k].storage_offset() != offset for k, offset in self.offsets):
            return "has an input at another offset in its storage than the traced one, on which the graph depends"
        return None


def _held(gm: GraphModule) -> dict[str, torch.Tensor]:
    """Return the tensors at static addresses, which are not among the arguments."""
    return dict((*gm.named_parameters(), *gm.named_buffers()))


def _has_fixed_layout(t: torch.Tensor) -> bool:
    return t.layout == torch.strided and not t.is_nested and all(isinstance(n, int) for n in (*t.shape, *t.stride()))


def _has_memory(x: object) -> bool:
    return isinstance(x, torch.Tensor) and bool(tracing.parts_of(x))


def _has_an_offset(node: Node) -> bool:
    named = tracing.named_arguments(node) if "as_strided" in (tracing.aten_name(node.target) or "") else node.kwargs
    return any(name.endswith("storage_offset") and value is not None for name, value in named.items())
