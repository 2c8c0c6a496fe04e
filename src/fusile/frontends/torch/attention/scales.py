"""Moves a constant factor of an operand or of a gradient onto the scores, where a kernel applies it for nothing.

`(q * scale) @ k.mT` becomes `(q @ k.mT) * scale`. The scaled queries would otherwise be stored, and their gradient
would take a kernel of its own.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.aten.aliases import view_base
from fusile.aten.graphs import calls_of, same_sizes, traced
from fusile.aten.support import mutates
from fusile.compose.attention import MIX, SCORES
from fusile.frontends.torch.attention.editing import Editor
from fusile.frontends.torch.attention.positions import moves_elements
from fusile.torch_api import tracing
from fusile.torch_api.size_nodes import SizeNodes

aten = torch.ops.aten

_LONGEST_CHAIN = 8  # Following no more views than this keeps the pass linear in the size of the graph.


def move_scales_to_scores(graph: Graph) -> None:
    if not any(calls_of(graph, SCORES)):
        return
    sizes = SizeNodes(graph)
    for node in list(calls_of(graph, SCORES, MIX)):
        for number in (0, 1) if node.target is SCORES else (1,):
            _unscale_operand(sizes, node, number)
    for node in calls_of(graph, MIX):
        _take_in_scale(sizes, node)
    graph.eliminate_dead_code()


def _factor(node: Any) -> float | None:
    """Return the factor if the node only makes a tensor smaller by a constant. A larger one might overflow in fp16."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not isinstance(node.args[1], int | float):
        return None
    factor: float = node.args[1] if node.target is aten.mul.Tensor or not node.args[1] else 1 / node.args[1]
    return factor if 1e-3 < factor < 1 and traced(node).dtype == traced(node.args[0]).dtype else None


def _unscale_operand(sizes: SizeNodes, op: Any, number: int) -> None:
    """If the argument `number` of a `scores` or a `mix` is a view of `x * factor`, have the op read x itself."""
    chain = [op.args[number]]
    while moves_elements(chain[0]) and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, chain[0].args[0])
    if (factor := _factor(chain[0])) is None:
        return
    operand: Node = chain[0].args[0]
    is_overwritten = any(mutates(user.target) for user in view_base(operand).users)
    if is_overwritten or not all(sizes.can_write(n) for node in chain for n in traced(node).shape):
        return
    editor = Editor(sizes, op)
    for move in chain[1:]:
        operand = editor.move_like(operand, move)
    op.update_arg(number, operand)
    if op.target is MIX:
        op.update_arg(0, editor.call(aten.mul.Tensor, op.args[0], factor))
    else:
        _scale_scores(sizes, op, factor)


def _scale_scores(sizes: SizeNodes, scores: Node, factor: float) -> None:
    """Multiply in fp32, since the unscaled products might overflow fp16 if no kernel takes them in."""
    users, dtype = list(scores.users), traced(scores).dtype
    scores.update_arg(2, torch.float32)
    scores.meta["val"] = tracing.traced_again(scores)
    editor = Editor(sizes, scores.next, scores)
    scaled = editor.cast(editor.call(aten.mul.Tensor, scores, factor), dtype)
    for user in users:
        user.replace_input_with(scores, scaled)


def _take_in_scale(sizes: SizeNodes, mix: Any) -> None:
    """If the result of a `mix` is only multiplied by a factor, multiply its weights instead."""
    node = mix
    for _ in range(_LONGEST_CHAIN):
        if len(node.users) != 1:
            return
        source, (node,) = node, node.users
        if (factor := _factor(node)) is not None and same_sizes(traced(node).stride(), traced(source).stride()):
            mix.update_arg(0, Editor(sizes, mix).call(aten.mul.Tensor, mix.args[0], factor))
            node.replace_all_uses_with(source)
        if not moves_elements(node):
            return
