"""Rewrites elementwise work on complex numbers as work on their real and imaginary parts, which kernels can do.

In `view_as_real(view_as_complex(x) * turn)`, as RoPE is often written, the product becomes four real multiplies of
`x[..., 0]`, `x[..., 1]` and the parts of `turn`. No complex tensor is left, and all of it fuses with its neighbours.

An op is split into parts only if all its users are. So a complex tensor that the caller or a library call needs is
still made by ATen, as in eager. Kernels read such a tensor, or a complex input, through `view_as_real`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusile.aten import graphs
from fusile.aten.graphs import same_sizes, traced
from fusile.aten.support import placement_obstacle, storage_obstacle
from fusile.ir.builder import constant
from fusile.options import Options
from fusile.torch_api import partitioning, tracing

aten = torch.ops.aten

_TYPES = (torch.complex64, torch.complex128)
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
# These views apply to each part with the same arguments, and so do the ops after them.
_VIEWS = {
    *(aten.alias.default, aten.detach.default, aten.expand.default, aten.unsqueeze.default, aten.squeeze.dim),
    *(aten.permute.default, aten.t.default, aten.transpose.int, aten.slice.Tensor, aten.select.int),
}
_LINEAR = {
    *(aten.neg.default, aten.sum.dim_IntList, aten.sum.default, aten.index.Tensor, aten.index_select.default),
    *(aten.slice_backward.default, aten.select_backward.default),
}
_CONJUGATES = {aten._conj.default, aten._conj_physical.default, aten.conj_physical.default}
_COPIES = {aten.clone.default, aten._to_copy.default}
_PRODUCTS = {aten.mul.Tensor, aten.mul.Scalar}
_SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}
_BINARY = {*_PRODUCTS, *_SIGNS, aten.polar.default, aten.complex.default}

_ALIASING = {*_RESHAPES, *_VIEWS, aten._conj.default, aten.view_as_complex.default}
_GIVE_COMPLEX = {*_ALIASING, *_LINEAR, *_CONJUGATES, *_COPIES, *_BINARY}
_GIVE_REAL = {aten.view_as_real.default, aten.abs.default, aten.angle.default}


class Parts(NamedTuple):
    real: Node
    imaginary: Node


def split_complex_numbers(graph: Graph, options: Options) -> None:
    split: set[Node] = set()
    for node in reversed(graph.nodes):
        if _can_split(node, options) and (node.target in _GIVE_REAL or split.issuperset(node.users)):
            split.add(node)
    splitter = _Splitter(graph)
    for node in sorted(split):
        splitter.split(node)


def _is_complex(x: object) -> bool:
    return isinstance(x, Node) and isinstance(value := x.meta.get("val"), Tensor) and value.dtype in _TYPES


def _can_split(node: Any, options: Options) -> bool:
    if node.target in _GIVE_REAL:
        source = node.args[0]
        # A real view of another view must go on sharing the memory of its base.
        if not _is_complex(source) or (node.target is aten.view_as_real.default and source.target in _ALIASING):
            return False
    elif node.target not in _GIVE_COMPLEX or not _is_complex(node):
        return False
    values = [n.meta.get("val") for n in (*node.all_input_nodes, node)]
    tensors = [t for t in values if isinstance(t, Tensor)]
    if node.target in _BINARY and len(tensors) < len(values):  # a scalar is dynamic
        return False
    if node.target in _LINEAR and node.kwargs:  # a sum converts its terms
        return False
    if node.target is aten.complex.default and not same_sizes(*(traced(part).shape for part in node.args)):
        return False
    return all(map(_has_readable_parts, tensors)) and placement_obstacle(tensors, options) is None


def _has_readable_parts(t: Tensor) -> bool:
    if t.dtype in _TYPES:
        return t.layout == torch.strided and not t.is_nested and not t.is_neg()
    return storage_obstacle(t) is None


class _Splitter:
    """Emits the real ops for one node after another, each just before the node that they replace."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.computed: dict[Node, Parts] = {}  # These are the parts of the nodes that were split.
        self.interleaved: dict[Node, Node] = {}  # All the real views of one complex tensor must share their memory.
        self.viewed: dict[Node, Node] = {}  # These are the real views of the tensors that stay complex.
        self.node: Any = None

    def split(self, node: Any) -> None:
        self.node, source = node, node.args[0]
        if node.target not in _GIVE_REAL:
            self.computed[node] = self._complex_result(node)
        elif node.target is aten.abs.default:
            graphs.replace(node, self._laid_out(self._call(aten.hypot.default, *self._parts(source))))
        elif node.target is aten.angle.default:
            graphs.replace(node, self._laid_out(self._call(aten.atan2.default, *reversed(self._parts(source)))))
        elif source in self.computed:
            if source not in self.interleaved:
                columns = [self._call(aten.unsqueeze.default, part, -1) for part in self.computed[source]]
                self.interleaved[source] = self._laid_out(self._call(aten.cat.default, columns, -1))
            graphs.replace(node, self.interleaved[source])

    def _complex_result(self, node: Any) -> Parts:
        op, (first, *rest), dtype = node.target, node.args, traced(node).dtype.to_real()
        if op is aten.view_as_complex.default:
            return self._columns(first)
        if op is aten.complex.default:
            return Parts(first, rest[0])
        if op is aten.polar.default:
            turn = (self._call(function, rest[0]) for function in (aten.cos.default, aten.sin.default))
            return Parts(*(self._call(aten.mul.Tensor, first, part) for part in turn))
        x = self._operand(first, dtype)
        if op in _COPIES:
            return x
        if op in _CONJUGATES:
            return self._conjugate(x)
        if op in _PRODUCTS:
            return self._product(x, self._operand(rest[0], dtype))
        if op in _SIGNS:
            # Eager multiplies by alpha even if that is 1, which makes NaN of the partner of an infinite part.
            alpha = _SIGNS[op] * (rest[1] if rest[1:] else node.kwargs.get("alpha", 1))
            y = self._product(self._operand(alpha, dtype), self._operand(rest[0], dtype))
            return Parts(*(self._call(aten.add.Tensor, a, b) for a, b in zip(x, y, strict=True)))
        if op in _RESHAPES:
            x = Parts(*map(self._contiguous, x))
        return Parts(*(self._call(op, part, *rest, **node.kwargs) for part in x))

    def _product(self, x: Parts, y: Parts) -> Parts:
        """Each part is one multiply and one fma, as the CUDA compiler makes them for eager."""
        minus = self._call(aten.neg.default, self._call(aten.mul.Tensor, x.imaginary, y.imaginary))
        plus = self._call(aten.mul.Tensor, x.imaginary, y.real)
        real = self._call(aten.addcmul.default, minus, x.real, y.real)
        return Parts(real, self._call(aten.addcmul.default, plus, x.real, y.imaginary))

    def _conjugate(self, x: Parts) -> Parts:
        return Parts(x.real, self._call(aten.neg.default, x.imaginary))

    def _operand(self, x: Any, dtype: torch.dtype) -> Parts:
        """Return the parts of a complex tensor, a real tensor or a Python number, in the type `dtype`."""
        if not isinstance(x, Node):
            like = self.node.all_input_nodes[0]
            like = self._parts(like).real if _is_complex(like) else like
            # Eager rounds a number that is too large for the type to infinity, but `new_full` would refuse it.
            numbers = (constant(part, dtype).value for part in (complex(x).real, complex(x).imag))
            return Parts(*(self._call(aten.new_full.default, like, [], number, dtype=dtype) for number in numbers))
        if _is_complex(x):
            return Parts(*(self._cast(part, dtype) for part in self._parts(x)))
        real = self._cast(x, dtype)
        return Parts(real, self._call(aten.zeros_like.default, real))

    def _parts(self, z: Node) -> Parts:
        if z in self.computed:
            return self.computed[z]
        if z.target is aten.view_as_complex.default:
            return self._columns(z.all_input_nodes[0])
        if traced(z).is_conj():  # Only the tensor without the lazy conjugation has a real view.
            return self._conjugate(self._parts(self._call(aten._conj.default, z)))
        if z not in self.viewed:
            self.viewed[z] = self._call(aten.view_as_real.default, z)
        return self._columns(self.viewed[z])

    def _columns(self, pairs: Node) -> Parts:
        return Parts(*(self._call(aten.select.int, pairs, -1, k) for k in range(2)))

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if traced(x).dtype == dtype else self._call(aten._to_copy.default, x, dtype=dtype)

    def _contiguous(self, x: Node) -> Node:
        return self._call(aten.clone.default, x, memory_format=torch.contiguous_format)

    def _laid_out(self, x: Node) -> Node:
        """Give `x` the dense strides of the node that it replaces, which later views rely on."""
        order = tracing.axis_order(traced(self.node))
        if order == sorted(order):
            return self._contiguous(x)
        ordered = self._contiguous(self._call(aten.permute.default, x, order))
        return self._call(aten.permute.default, ordered, tracing.inverse_order(order))

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self.node):
            new = self.graph.call_function(op, args, kwargs)
        new.meta["val"] = tracing.traced_again(new)
        partitioning.treat_like(new, self.node)
        return new
