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
from fusile.torch_api import partitioning, tracing
from fusile.torch_api.untraced import run_untraced


@dataclass
class Places:
    """What the graphs of one function assume. Inputs go by their numbers."""

    changed: dict[int, bool] = field(default_factory=dict)  # and whether only after the graph, and so after its saves
    offsets: dict[int, int] = field(default_factory=dict)

    def note_offsets(self, graph: Graph) -> None:
        """Tracing writes some views, such as those that a custom op changes, with their offsets in the storage."""
        if not (viewers := [node for node in graph.nodes if _has_an_offset(node)]):
            return
        viewed = {storage for node in viewers for x in node.all_input_nodes for storage in storages_of(x)}
        for x, k in partitioning.input_numbers(graph).items():
            is_reached = k in self.changed or not viewed.isdisjoint(storages_of(x))  # a new value may keep the offset
            if is_reached and isinstance(offset := traced(x).storage_offset(), int):
                self.offsets[k] = offset

    def guarded(self, run: Callable[..., Any], gm: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        tensors = (
            k for k, x in enumerate(leaves(examples)) if isinstance(x, torch.Tensor) and x.layout == torch.strided
        )
        groups: dict[bool | None, list[int]] = {True: [], False: [], None: []}
        for k in tensors:
            groups[self.changed.get(k)].append(k)
        (late, early, read), offsets = groups.values(), [*self.offsets.items()]
        has_lists = any(isinstance(x, list) for x in examples)  # under compiled autograd

        def obstacle(inputs: Sequence[Any]) -> str | None:
            inputs = [*leaves(inputs)] if has_lists else inputs
            written, others = [inputs[k] for k in late + early], [inputs[k] for k in read]
            if overlapping(written, others):
                return "changes an input which overlaps another"
            if late and sharing(written[: len(late)], written[len(late) :] + others):  # and so their version
                return "changes a part of a tensor, needs its gradient, and takes another part"
            if any(inputs[k].storage_offset() != offset for k, offset in offsets):
                return "has an input at another offset in its storage than the traced one, on which the graph depends"
            return None

        def call(*inputs: Any) -> Any:
            if (what := obstacle(inputs)) is None:
                return run(*inputs)
            line = next(filter(None, (origin_of(node).line for node in gm.graph.nodes)), "")
            warnings.warn(f"Fusile does not compile a call that {what}. It runs in eager.\n  {line}", stacklevel=1)
            return run_untraced(gm, inputs)

        return call if offsets or ((late or early) and len(late + early + read) > 1) else run


def _has_an_offset(node: Node) -> bool:
    named = tracing.named_arguments(node) if "as_strided" in (tracing.aten_name(node.target) or "") else node.kwargs
    return any(name.endswith("storage_offset") and value is not None for name, value in named.items())
