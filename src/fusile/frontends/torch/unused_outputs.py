"""Compiles a backward graph on its first call, for the tangents that it is actually given.

A language model returns its loss and its logits, and training differentiates only the loss. The backward graph still
takes a tangent for the logits, and autograd would fill a gigabyte with zeros for it. At the first call it is known
which large tangents are missing, and their zeros are folded away.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusile.aten import graphs
from fusile.frame_stack import in_one_chunk
from fusile.frontends.torch.passes.zeros import drop_added_zeros
from fusile.gc_pause import gc_paused
from fusile.host.program import BoxedFunction
from fusile.torch_api import partitioning, tracing
from fusile.torch_api.patches.missing_tangents import MissingTangent
from fusile.torch_api.saving.pickling import StoredGraph

LARGE_BYTES = 1 << 20  # Fewer zeros than this cost about as much as a launch, and are not worth a compilation.
MOST_VERSIONS = 4  # After these, further sets of missing tangents get real zeros, and share the unchanged graph.


@dataclass(frozen=True)
class _Tangent:
    """A `_Tangent` holds what the trace says about one tangent, which is always dense."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # These are its axes in memory order, slowest first.
    is_large: bool

    def zeros(self, shape: Sequence[int]) -> torch.Tensor:
        """Return zeros in the traced layout."""
        dense = torch.zeros([shape[axis] for axis in self.order], dtype=self.dtype, device=self.device)
        return dense.permute(tracing.inverse_order(self.order))

    def without_data(self, shape: Sequence[int]) -> torch.Tensor:
        """Return a tensor that takes no memory to speak of. A dynamic graph may still read its sizes."""
        return torch.empty_strided(shape, [0] * len(shape), dtype=self.dtype, device=self.device)


def has_large_tangents(backward: Graph) -> bool:
    """Return whether this backward graph should be told which of its tangents are missing."""
    return any(tangent.is_large for tangent in _tangents(backward).values())


class BackwardVersions:
    """Call it like the compiled backward graph. If the graph has large tangents, any may be a `MissingTangent`.

    It can be pickled. The copy has the versions that were compiled so far, and can compile others.
    """

    def __init__(self, gm: GraphModule, compile_graph: Callable[[GraphModule], BoxedFunction]) -> None:
        self.graph, self._compile_graph = StoredGraph(gm), compile_graph
        self.most_versions = MOST_VERSIONS
        self._tangents = _tangents(gm.graph) if has_large_tangents(gm.graph) else {}
        self._versions: dict[frozenset[int], BoxedFunction] = {}  # The key has the positions of the folded tangents.
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_versions": dict(self._versions), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(self, arguments: list[Any]) -> list[Any]:
        missing = [k for k in self._tangents if isinstance(arguments[k], MissingTangent)]
        folded = frozenset(k for k in missing if self._tangents[k].is_large)
        if folded not in self._versions and len(self._versions) >= self.most_versions:
            folded = frozenset()
        for k in missing:
            make = self._tangents[k].without_data if k in folded else self._tangents[k].zeros
            arguments[k] = make(arguments[k].shape)
        return (self._versions.get(folded) or self.version(folded))(arguments)

    @in_one_chunk
    def version(self, folded: frozenset[int] = frozenset()) -> BoxedFunction:
        """Return the compiled graph in which the arguments at the positions `folded` are known to be zeros."""
        with self._lock:
            if folded not in self._versions:
                with gc_paused():
                    self._versions[folded] = self._compile_graph(self._folded_graph(folded))
            return self._versions[folded]

    def _folded_graph(self, folded: frozenset[int]) -> GraphModule:
        gm = self.graph.copy()
        if not folded:
            return gm
        inputs = gm.graph.find_nodes(op="placeholder")
        drop_added_zeros(gm.graph, [inputs[k] for k in folded])
        first = next(node for node in gm.graph.nodes if node.op != "placeholder")
        for k in sorted(folded):
            if users := list(inputs[k].users):
                zeros = graphs.insert(first, lambda t, k=k: self._tangents[k].zeros(t.shape), inputs[k])
                for user in users:
                    user.replace_input_with(inputs[k], zeros)
        gm.recompile()
        return gm


def _tangents(backward: Graph) -> dict[int, _Tangent]:
    """Return the tangents by their positions among the arguments, or nothing if the layout of one is unknown."""
    found = {}
    for position, node in enumerate(backward.find_nodes(op="placeholder")):
        if not partitioning.is_tangent(node):
            continue
        t = node.meta.get("val")
        if not isinstance(t, torch.Tensor) or t.layout != torch.strided or t.is_nested:
            return {}
        shape, strides = ([tracing.example_size(n) for n in sizes] for sizes in (t.shape, t.stride()))
        if None in shape or None in strides:
            return {}
        order = tuple(tracing.axis_order(t))
        is_large = math.prod(shape) * t.itemsize >= LARGE_BYTES and not _is_overwritten(node)
        found[position] = _Tangent(t.dtype, t.device, order, is_large)
    return found


def _is_overwritten(tangent: Node) -> bool:
    """Return whether a hand-written backward formula changes this tangent in place, so that it needs real memory."""
    return any(user.target is torch.ops.aten.copy_.default and user.args[0] is tangent for user in tangent.users)
