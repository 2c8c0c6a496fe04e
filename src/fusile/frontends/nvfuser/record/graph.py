"""Reads a definition's graph of ops off its steps, so that a user can walk from a value to its producer or its uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fusile.frontends.nvfuser.record.steps import DefinitionStep, Kind, Name, names_in

_NO_OPS = ("define_scalar", "size", "shape")  # As in nvFuser, a constant and an extent have no definition.

# For a step that stands for a chain of ops, this returns the name and the result of each. Otherwise it returns nothing.
Pieces = Callable[[DefinitionStep], Sequence[tuple[str, Name]]]


@dataclass(eq=False)
class Edge:
    op: str
    inputs: list[Name]
    outputs: list[Name]


class Graph:
    """The ops that the user wrote, and the copies and partial reductions that scheduling has put between them."""

    def __init__(self, steps: Sequence[DefinitionStep], pieces: Pieces) -> None:
        self.definitions: dict[Name, Edge] = {}
        self._readers: dict[Name, list[Edge]] = {}
        for step in steps:
            if step.kind is Kind.MATH and step.origin.op not in _NO_OPS:
                self._add_math(step, pieces(step))
        for step in steps:
            if step.kind is Kind.SCHEDULE and step.results is not None:
                self._add_stage(step.origin.op, step.args[0], step.results)
        self._live = self._leading_to(step.args[0] for step in steps if step.kind is Kind.OUTPUT)

    def uses(self, value: Name) -> list[Edge]:
        """Return the ops that read a value. As in nvFuser, only those count that an output depends on."""
        return [edge for edge in self._readers.get(value, ()) if edge in self._live]

    def _add(self, edge: Edge) -> None:
        self.definitions.update(dict.fromkeys(edge.outputs, edge))
        for value in dict.fromkeys(edge.inputs):
            self._readers.setdefault(value, []).append(edge)

    def _add_math(self, step: DefinitionStep, pieces: Sequence[tuple[str, Name]]) -> None:
        inputs = list(names_in((step.args, dict(step.kwargs))))
        if not pieces:
            self._add(Edge(step.origin.op, inputs, list(names_in(step.results))))
        for op, result in pieces:
            self._add(Edge(op, inputs, [result]))
            inputs = [result]

    def _add_stage(self, op: str, old: Name, new: Name) -> None:
        """Put `new` after `old` for `cache_after`, and before it for `cache_before` and `rfactor`."""
        if op == "cache_after":
            self._readers[new] = self._readers.pop(old, [])
            for edge in self._readers[new]:
                edge.inputs = [new if value is old else value for value in edge.inputs]
            self._add(Edge("set", [old], [new]))
        else:
            edge = self.definitions[new] = self.definitions[old]
            edge.outputs = [new if value is old else value for value in edge.outputs]
            self._add(Edge(edge.op if op == "rfactor" else "set", [new], [old]))

    def _leading_to(self, outputs: Iterable[Name]) -> set[Edge]:
        live: set[Edge] = set()
        pending = list(outputs)
        while pending:
            if (edge := self.definitions.get(pending.pop())) and edge not in live:
                live.add(edge)
                pending += edge.inputs
        return live
