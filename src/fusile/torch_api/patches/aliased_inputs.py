"""Works around what Dynamo and AOTAutograd get wrong about inputs that share memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusile.torch_api.partitioning import InputKey, input_key
from fusile.torch_api.patches.mechanism import Hook, Patch
from fusile.torch_api.tracing import example_of


@dataclass
class Changes:
    """`Changes` lists the inputs that a traced function writes."""

    inputs: set[InputKey | None] = field(default_factory=set)  # whose elements the function changes
    late: set[InputKey | None] = field(default_factory=set)  # those of them that are written only after the graph


def inputs_apart(changes: Changes) -> Patch:
    """Trace as if no inputs overlapped. AOTAutograd would assume their present offsets for every later call."""
    from torch._functorch._aot_autograd.runtime_wrappers import AOTSyntheticBaseWrapper

    def merge_nothing(
        _original: Any, wrapper: Any, fn: Any, inputs: Any, descriptors: Any, _: Any, *, fw_metadata: Any
    ) -> Any:
        wrapper.needs_post_compile = False
        changed = [
            (input_key(d), x) for d, x in zip(descriptors, fw_metadata.input_info, strict=True) if x.mutates_data
        ]
        changes.inputs.update(key for key, _ in changed)
        changes.late.update(key for key, x in changed if x.mutation_type.name == "MUTATED_OUT_GRAPH")
        return fn, inputs, descriptors, fw_metadata

    return Hook(AOTSyntheticBaseWrapper, "pre_compile", merge_nothing)


def restore_size_symbols(gm: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Keep the size symbols of an input that is also the base of a later input.

    Dynamo records such an input a second time, as that base. AOTAutograd would use the second record and make new
    symbols, for which Dynamo could write no guard.
    """
    context: Any = torch._guards.TracingContext.try_get()
    records = (context and context.fake_mode.shape_env.tracked_fakes) or ()
    first = {id(record.fake): record.symbolic_context for record in reversed(records)}
    bases = {id(x._base) for x in inputs if isinstance(x, torch.Tensor) and x._is_view()}
    for node, x in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if id(x) in bases and (symbols := first.get(id(example_of(node)))):
            context.tensor_to_context[x] = symbols
