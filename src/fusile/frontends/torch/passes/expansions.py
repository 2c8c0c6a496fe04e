"""Replaces some custom ops by their tensor code, after the partitioner has run.

A decomposition shows an op's parts to the partitioner, which may then save them. An *expansion* is for an op whose
parts must never be saved, such as the dequantized weights inside a quantized matmul.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusile.ir.ops import leaves
from fusile.options import Options
from fusile.torch_api import tensor_code

# An expansion takes the options and then the op's arguments. It returns a new, contiguous tensor, and writes to none.
EXPANSIONS: dict[Any, Callable[..., Tensor]] = {}


def expand_custom_ops(graph: Graph, options: Options) -> None:
    traced: dict[Any, Graph] = {}  # A model repeats its layers, so most calls can share a trace.
    for op, expansion in EXPANSIONS.items():
        for call in graph.find_nodes(op="call_function", target=op):
            arguments: Any = map_arg(call.args, lambda node: node.meta["val"])
            key = op, *map(_described, leaves(arguments))
            if key not in traced:
                traced[key] = tensor_code.trace(partial(expansion, options), arguments).graph
            _inline(graph, call, traced[key])


def _described(argument: Any) -> str:
    """Describe all that a trace depends on. The result is text, because symbolic sizes cannot be hashed."""
    if not isinstance(argument, Tensor):
        return repr(argument)
    return repr((argument.shape, argument.stride(), argument.storage_offset(), argument.dtype, argument.device))


def _inline(graph: Graph, call: Node, piece: Graph) -> None:
    inputs = [argument for argument in leaves(call.args) if isinstance(argument, Node)]
    copies = dict(zip(piece.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(piece, copies)
    for original, node in copies.items():
        if original.op != "placeholder":
            node.meta["stack_trace"] = call.meta.get("stack_trace")
    call.replace_all_uses_with(results[0])
    graph.erase_node(call)
