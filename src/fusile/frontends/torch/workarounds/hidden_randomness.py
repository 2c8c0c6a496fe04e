"""Keeps a checkpoint from running a custom op again that draws random numbers without being tagged as random.

Eager's checkpoint restores the default generators before it computes again, so such an op draws the same numbers. A
compiled backward pass does not, and must save the op's result. To save the result of every custom op would defeat the
checkpoint. So the function runs once in eager, on copies, and an op is computed again only if it drew nothing there.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusile.frontends.torch.workarounds.aliases import Aliases
from fusile.frontends.torch.workarounds.dynamo_graph import all_nodes, temporary_calls
from fusile.torch_api import distributed, partitioning, tracing
from fusile.torch_api.untraced import acts_beyond_its_tensors, checkpointed_bodies, run_on_copies


def find_repeatable_ops(gm: GraphModule, inputs: Sequence[Any]) -> set[str]:
    """Return the names of the checkpointed custom ops that draw no random numbers in a trial run."""
    names = {node: name for body in checkpointed_bodies(gm) for node in all_nodes(body) if (name := _suspect(node))}
    if not names:
        return set()
    aliases = Aliases(gm)
    if acts_beyond_its_tensors(aliases.nodes, inputs):
        return set()
    before: list[bytes] = []
    quiet: set[str] = set()
    drawing: set[str] = set()

    def note_generators() -> None:
        before[:] = _generator_states()

    def compare_generators(name: str) -> None:
        (quiet if _generator_states() == before else drawing).add(name)

    written = (aliases.owners[storage] for _, target in aliases.writes for storage in aliases.memory_of(target))
    writes_parameters = any(isinstance(tracing.example_of(x), torch.nn.Parameter) for x in written)
    # Where two such ops are neighbours, the comparison for the first must precede the note for the second.
    comparisons = [(node.next, compare_generators, (name,)) for node, name in names.items()]
    notes = [(node, note_generators, ()) for node in names]
    with temporary_calls([*comparisons, *notes]):
        has_finished = run_on_copies(gm, inputs, copies_parameters=writes_parameters)
    return quiet - drawing if has_finished else set()


def save_unrepeatable_ops(joint: Graph, repeatable: Container[str]) -> None:
    """Mark the results of all other custom ops in checkpoints to be saved."""
    for node in filter(partitioning.is_checkpointed, joint.nodes):
        if (name := _suspect(node)) and name not in repeatable:
            partitioning.save_beside(node, node)


def _suspect(node: Node) -> str | None:
    name = tracing.custom_op_name(node)
    return None if name is None or distributed.communicates(name) else name


def _generator_states() -> list[bytes]:
    """Return the states of all default generators. An op on a GPU may take its seed from the CPU's generator."""
    generators = torch.default_generator, *torch.cuda.default_generators
    return [bytes(generator.get_state().tolist()) for generator in generators]
