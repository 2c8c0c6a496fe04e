"""Runs the ATen graphs that Fusile's passes leave, op by op. That tests those passes without compiling any kernel."""

from dataclasses import replace

import torch
from torch.fx import Interpreter

from fusile.frontends.torch.capture import capture
from fusile.options import Options


class _CheckingStrides(Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        traced = node.meta.get("val")
        if isinstance(result, torch.Tensor) and all(isinstance(n, int) for n in (*traced.shape, *traced.stride())):
            assert (result.shape, result.dtype) == (traced.shape, traced.dtype), node
            axes = zip(result.shape, result.stride(), traced.stride(), strict=True)
            assert all(size == 1 or real == stride for size, real, stride in axes), node
        return result


class AtenGraphs:
    """Calls `fn` through the passes, and checks that each node's traced shape and strides are true."""

    def __init__(self, fn, dynamic=False, **options):
        self.graphs = []
        backend = capture(self._compile, replace(Options.parse(), **options), lazy_backward=False)
        self.fn = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *args):
        return self.fn(*args)

    def _compile(self, kind, gm):
        gm.graph.lint()
        self.graphs.append((kind, gm.graph))
        return lambda arguments: list(_CheckingStrides(gm).run(*arguments))

    def nodes(self, *targets):
        return [node for _, graph in self.graphs for node in graph.nodes if node.target in targets]

    @property
    def saved(self):
        """The traced tensors that the backward graphs get from the forward graphs."""
        backward = [graph for kind, graph in self.graphs if kind == "backward"]
        inputs = [node for graph in backward for node in graph.find_nodes(op="placeholder")]
        values = [node.meta["val"] for node in inputs if not node.name.startswith("tangents")]
        return [value for value in values if isinstance(value, torch.Tensor)]
