"""Compiles the bodies of `cond`, `while_loop` and `scan`.

The higher-order op itself stays a call, which reads its predicate or runs its loop on the host. It takes any callable
as a body, so it is handed a compiled graph in place of the traced module.
"""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fusile.aten.graphs import tensors_of
from fusile.aten.support import mutates, obstacle
from fusile.frontends.torch.passes.cse import eliminate_common_subexpressions
from fusile.frontends.torch.passes.ties import compares_computed_values
from fusile.host.program import BoxedFunction
from fusile.options import Options
from fusile.torch_api import tracing

# The backward pass of each of these computes its whole body again, so it compares no bits with the forward pass's.
_RECOMPUTED = ("cond", "while_loop", "while_loop_stack_output")
# PyTorch splits the body of a scan into a forward and a backward graph, where `passes/ties.py` cannot keep a value's
# bits the same in both. So it is compiled only for inference.
_ALL = (*_RECOMPUTED, "scan")


@dataclass(frozen=True, eq=False)
class Body:
    """A compiled graph that is called as its module was."""

    run: BoxedFunction
    returns_one: bool  # It returns a bare value and not a tuple, as the condition of a loop does.

    def __call__(self, *arguments: Any) -> Any:
        results = self.run(list(arguments))
        return results[0] if self.returns_one else tuple(results)

    def __repr__(self) -> str:
        return "<compiled body>"


def body_graphs(graph: Graph) -> Iterator[Graph]:
    """Yield the graphs of the bodies that may be compiled, including those inside other bodies."""
    for _, module in _bodies(graph, _ALL):
        yield module.graph
        yield from body_graphs(module.graph)


def compile_bodies(
    graph: Graph, is_training: bool, options: Options, compile_graph: Callable[[GraphModule], BoxedFunction]
) -> dict[Node, Body]:
    """Return the compiled body for each node of `graph` that refers to one, if compiling it is safe and useful."""
    bodies = {}
    for node, module in _bodies(graph, _RECOMPUTED if is_training else _ALL):
        if _is_compilable(module.graph, options):
            # The forward and the backward graph may share the module, so only a copy is changed.
            own = copy.deepcopy(module.graph)
            (results,) = own.output_node().args
            returns_one = not isinstance(results, list | tuple)
            own.output_node().args = ((results,) if returns_one else results,)
            if compares_computed_values(own):
                eliminate_common_subexpressions(own)
            bodies[node] = Body(compile_graph(GraphModule(module, own)), returns_one)
    return bodies


def _bodies(graph: Graph, names: tuple[str, ...]) -> Iterator[tuple[Node, GraphModule]]:
    for node in graph.find_nodes(op="get_attr"):
        if node.users and all(_name(user) in names for user in node.users):
            module = operator.attrgetter(str(node.target))(graph.owning_module)
            if isinstance(module, GraphModule):
                yield node, module


def _name(node: Any) -> str | None:
    return node.target.__name__ if tracing.is_higher_order(node.target) else None


def _is_compilable(graph: Graph, options: Options) -> bool:
    """Return whether a body has work for kernels, and does not care if an operand is copied to its traced strides."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if any(mutates(node.target) and _name(node) not in _ALL for node in calls):
        return False
    if any("as_strided" in str(node.target) for node in calls):
        return False
    return any(obstacle([t], options) is None for node in calls for t in tensors_of(node))
