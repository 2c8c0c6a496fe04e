"""Compiles each distinct piece of a graph once, and runs the pieces in turn."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.frontends.torch.capture import Captured
from fusile.frontends.torch.regions.pieces import Piece
from fusile.torch_api import tracing


@dataclass(frozen=True)
class Link:
    """A `Link` is one call in a chain. Values are named by their numbers, and the graph's inputs come first."""

    function: int
    inputs: list[int]
    outputs: list[int]
    dead: list[int]  # No later link needs these values.


@dataclass(frozen=True)
class Chain:
    links: list[Link]
    results: list[int]

    def bound(self, functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """Return the function that stands for the whole graph, given those of the distinct pieces."""

        def run(*inputs: Any) -> tuple[Any, ...]:
            values = dict(enumerate(inputs))
            for link in self.links:
                values.update(zip(link.outputs, functions[link.function](*map(values.get, link.inputs)), strict=True))
                for number in link.dead:
                    del values[number]
            return tuple(values[number] for number in self.results)

        return run


def compile_pieces(
    gm: GraphModule, pieces: list[Piece], capture: Callable[[GraphModule, list[Any]], Captured]
) -> tuple[Chain, list[Captured]]:
    """Return the chain, and the functions that its links call.

    Two pieces share a function if they have the same ops and their inputs look alike. So the first block of a model is
    compiled by itself if only its input needs no gradient.
    """
    inputs = gm.graph.find_nodes(op="placeholder")
    results: Any = gm.graph.output_node().args[0]
    values = [*inputs, *(node for piece in pieces for node in piece.outputs)]
    numbers = {node: number for number, node in enumerate(values)}
    last_users = {x: piece for piece in pieces for x in piece.inputs}
    # A result has the strides that its ATen graph says, which need not be those of Dynamo's example.
    layouts = {x: tracing.example_of(x) for x in inputs}

    functions: list[Captured] = []
    known: dict[Hashable, int] = {}
    links = []
    for piece in pieces:
        key = piece.structure, *(_describe(layouts[x], tracing.example_of(x)) for x in piece.inputs)
        if key not in known:
            arguments = [_argument(layouts[x], tracing.example_of(x)) for x in piece.inputs]
            known[key] = len(functions)
            functions.append(capture(piece.gm, arguments))
        function = known[key]
        layouts.update(zip(piece.outputs, functions[function].results, strict=True))
        dead = [x for x in piece.inputs if last_users[x] is piece and gm.graph.output_node() not in x.users]
        links.append(Link(function, *([numbers[x] for x in nodes] for nodes in (piece.inputs, piece.outputs, dead))))
    return Chain(links, [numbers[x] for x in results]), functions


def _argument(layout: Any, example: Any) -> Any:
    return tracing.new_fake_tensor(layout, example.requires_grad) if isinstance(example, torch.Tensor) else example


def _describe(layout: Any, example: Any) -> str:
    """Describe an input. The result is text, because symbolic sizes cannot be hashed."""
    if not isinstance(example, torch.Tensor):
        return str(example)
    return repr((layout.shape, layout.stride(), layout.dtype, layout.device, example.requires_grad))
