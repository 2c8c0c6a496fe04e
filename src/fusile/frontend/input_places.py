"""Dynamo does not guard on where in memory its inputs lie. A call for which the traced graph is wrong runs in eager."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusile.frontend.graphs import storages_of, traced
from fusile.frontend.origins import origin_of
from fusile.host.overlap import overlapping, sharing
from fusile.ir.ops import leaves
from fusile.torch_api import tracing
from fusile.torch_api.partitioning import InputKey, input_keys
from fusile.torch_api.patches.aliased_inputs import Changes
from fusile.torch_api.untraced import run_untraced


@dataclass
class Places:
    """What the graphs of one function assume."""

    changes: Changes = field(default_factory=Changes)
    offsets: dict[InputKey, int] = field(default_factory=dict)

    def note_offsets(self, graph: Graph) -> None:
        """Tracing writes some views, such as those that a custom op changes, with their offsets in the storage."""
        if not (sources := {node for node in graph.nodes if _has_an_offset(node)}):
            return
        viewed = {storage for node in sources for x in node.all_input_nodes for storage in storages_of(x)}
        for node in reversed(graph.nodes):
            sources.update(node.all_input_nodes if node in sources else ())
        for x, key in input_keys(graph).items():
            is_renewed = key in self.changes.inputs and x in sources  # its new value may keep its offset
            is_viewed = not viewed.isdisjoint(storages_of(x))
            if (is_renewed or is_viewed) and isinstance(offset := traced(x).storage_offset(), int):
                self.offsets[key] = offset

    def guarded(self, run: Callable[..., Any], gm: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        held = dict((*gm.named_parameters(), *gm.named_buffers()))  # those at static addresses are no arguments
        values: dict[InputKey, Any] = dict((*held.items(), *enumerate(leaves(examples))))
        numbers = {key: k for k, (key, x) in enumerate(values.items()) if _has_a_storage(x)}
        written = [k for key, k in numbers.items() if key in self.changes.inputs]
        read = [k for key, k in numbers.items() if key not in self.changes.inputs]
        late = [k for key, k in numbers.items() if key in self.changes.late]
        others = [k for key, k in numbers.items() if key not in self.changes.late]
        offsets = [(k, self.offsets[key]) for key, k in numbers.items() if key in self.offsets]
        has_lists = any(isinstance(x, list) for x in examples)  # under compiled autograd

        def obstacle(inputs: Sequence[Any]) -> str | None:
            given = [*held.values(), *(leaves(inputs) if has_lists else inputs)]
            if overlapping([given[k] for k in written], [given[k] for k in read]):
                return "changes an input which overlaps another"
            # Views share one version counter, so a late write would spoil the other part, if that was saved.
            if late and sharing([given[k] for k in late], [given[k] for k in others]):
                return "changes a part of a tensor, needs its gradient, and takes another part"
            if any(given[k].storage_offset() != offset for k, offset in offsets):
                return "has an input at another offset in its storage than the traced one, on which the graph depends"
            return None

        def call(*inputs: Any) -> Any:
            if (what := obstacle(inputs)) is None:
                return run(*inputs)
            line = next(filter(None, (origin_of(node).line for node in gm.graph.nodes)), "")
            warnings.warn(f"Fusile does not compile a call that {what}. It runs in eager.\n  {line}", stacklevel=1)
            return run_untraced(gm, inputs)

        return call if offsets or (written and len(numbers) > 1) else run


def _has_a_storage(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def _has_an_offset(node: Node) -> bool:
    named = tracing.named_arguments(node) if "as_strided" in (tracing.aten_name(node.target) or "") else node.kwargs
    return any(name.endswith("storage_offset") and value is not None for name, value in named.items())
