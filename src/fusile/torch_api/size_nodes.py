"""Divides dynamic sizes, and writes them into a traced graph, where an op must take them as nodes."""

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fusile.torch_api.partitioning import put_beside
from fusile.torch_api.tracing import example_value, formula


def divided(dividend: Any, divisor: Any) -> Any:
    """Return `dividend // divisor`. PyTorch's own division of dynamic sizes does not cancel `s * s // s`."""
    import sympy

    if isinstance(dividend, torch.SymInt) and isinstance(divisor, torch.SymInt):
        hints = example_value(dividend), example_value(divisor)
        quotient = formula(dividend) / formula(divisor)
        quotient = sympy.cancel(quotient) if quotient.has(sympy.Add) else quotient
        if hints[0] is not None and hints[1] and quotient.as_numer_denom()[1] == 1:
            return dividend.node.shape_env.create_symintnode(quotient, hint=hints[0] // hints[1])
    return dividend // divisor


class SizeNodes:
    """Computes sizes from the symbols that are among a graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.SymInt)]
        self._symbols = {formula(node.meta["val"]): node for node in inputs}

    def can_write(self, size: Any) -> bool:
        return isinstance(size, int) or self._symbols.keys() >= formula(size).free_symbols

    def write(self, size: Any, before: Node) -> Node | int:
        """Return a static size as it is, and insert the nodes that compute a dynamic one."""
        from torch.utils._sympy.interp import sympy_interp
        from torch.utils._sympy.reference import PythonReferenceAnalysis

        if isinstance(size, int) or not formula(size).free_symbols:
            return int(size)
        tracer, previous = GraphAppendingTracer(self._graph), before.prev
        symbols = {symbol: Proxy(self._symbols[symbol], tracer) for symbol in formula(size).free_symbols}
        with self._graph.inserting_before(before):
            result: Node = sympy_interp(PythonReferenceAnalysis, symbols, formula(size)).node
        node: Any = previous.next
        while node is not before:
            node.meta["val"] = node.target(*torch.fx.map_arg(node.args, lambda operand: operand.meta["val"]))
            put_beside(node, before)
            node = node.next
        return result
