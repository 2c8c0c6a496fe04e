"""The frontend alone: graphs become fusions, which run by their reference meaning."""

import torch

from fusile.frontends.torch.capture import capture
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call
from fusile.options import Options

EMULATOR = Options(target="emulator", strict=True)


class Reference:
    """Compiles functions, and keeps the graphs and the fusions, by kind."""

    def __init__(self, options=EMULATOR):
        self.options = options
        self.graphs, self.fusions, self.count = {}, {}, 0

    def compile(self, fn, dynamic=False):
        torch.compiler.reset()
        backend = capture(self._compile_graph, self.options, lazy_backward=False)
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)

    def _compile_graph(self, kind, graph):
        fusion, _ = translate(graph, self.options)
        fusion.verify()
        self.graphs[kind], self.fusions[kind] = graph, fusion
        self.count += 1
        return lambda arguments: evaluate(fusion, arguments)

    @property
    def calls(self):
        return {name: reason for fusion in self.fusions.values() for name, reason in calls(fusion).items()}

    @property
    def saved(self):
        """The traced tensors that the backward graph gets from the forward graph."""
        inputs = self.graphs["backward"].graph.find_nodes(op="placeholder")
        traced = [node.meta["val"] for node in inputs if not node.name.startswith("tangents")]
        return [t for t in traced if isinstance(t, torch.Tensor)]


def calls(fusion):
    """The reason for each call, by name."""
    return {op.name: op.reason for op in fusion.ops if isinstance(op, Call)}
