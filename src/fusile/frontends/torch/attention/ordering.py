"""Moves the scatters that take a gradient of the scores after the `mix` ops of the same attention.

If flex's score function reads `table[h, i - j]`, autograd scatters dS into the table's gradient before it gets to the
gradient of the queries. But the kernel of that later `mix` is the one that stores dS, and no kernel moves past a write.
"""

import torch
from torch.fx import Graph, Node

from fusile.aten.graphs import calls_of
from fusile.aten.support import mutates
from fusile.compose.attention import MIX, WEIGHTS

aten = torch.ops.aten

_SCATTERS = (aten.index_put.default, aten.index_add.default, aten.scatter_add.default)
_MOST_FOLLOWERS = 256  # This keeps the pass linear where the weights have other uses, which lead everywhere.


def scatter_after_mixing(joint: Graph) -> None:
    for weights in list(calls_of(joint, WEIGHTS)):
        followers = _followers(weights)
        mixes = [node for node in followers if node.target is MIX]
        if mixes:
            _move_scatters(followers, weights, max(mixes))


def _followers(weights: Node) -> set[Node]:
    """Return what is computed from the weights, up to each `mix` and each scatter."""
    found, pending = {weights}, [weights]
    while pending and len(found) < _MOST_FOLLOWERS:
        new = [user for user in pending.pop().users if user not in found]
        found.update(new)
        pending += (node for node in new if node.target is not MIX and node.target not in _SCATTERS)
    return found


def _move_scatters(followers: set[Node], first: Node, last: Node) -> None:
    """Move the scatters between `first` and `last`, with all that needs them there, to just after `last`."""
    late: dict[Node, None] = {}
    node = first
    while node is not last:
        node = node.next
        if (node.target in _SCATTERS and node in followers) or any(x in late for x in node.all_input_nodes):
            late[node] = None
        if node.op == "call_function" and mutates(node.target):
            return
    if last not in late:
        for node in reversed(late):
            last.append(node)
