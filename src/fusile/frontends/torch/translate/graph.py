"""An ATen graph becomes a fusion: each node is written by its rule, or else as a call.

The tensor that stands for a node has the traced shape, type and strides. A view is one aliasing index map on
its source, and any other generated result is a new, dense tensor.
"""

import functools
import operator
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fusile.aten import argument_checks, support
from fusile.aten.registry import RULES, AtenRule, Site, Unsupported
from fusile.aten.rules import (  # noqa: F401
    activations,
    bit_casts,
    elementwise,
    factories,
    foreach,
    indexing,
    matmul,
    padding,
    pooling,
    quantized,
    reductions,
    resampling,
    scans,
    special,
    views,
    writes,
)
from fusile.aten.sizes import Sizes
from fusile.frontends.torch.origins import origin_of
from fusile.frontends.torch.passes import randoms  # noqa: F401
from fusile.frontends.torch.translate.runtime_values import UNKNOWN, layout, receive, wanted
from fusile.host.tensors import upload
from fusile.ir.builder import Builder
from fusile.ir.concurrent import COMMUNICATION, Collective
from fusile.ir.expr import ZERO, Expr, Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import (
    Call,
    Constant,
    IndexMap,
    Opaque,
    Operand,
    Shape,
    Tensor,
    Write,
    dense_strides,
    leaves,
    map_leaves,
)
from fusile.options import Options
from fusile.torch_api import distributed, tracing

aten = torch.ops.aten

# These only read the values of their second argument, so its layout is never seen.
_WRITES = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default, aten.copy_.default)
# PyTorch traces this op, which is in the gradient of index_fill, as if all its operand's values were equal.
_TRACED_WITH_WRONG_SIZES = "aten._unique.default"


def translate(gm: GraphModule, options: Options) -> tuple[Fusion, dict[Var, int]]:
    """The fusion that computes `gm`, and an example value for each of its size symbols."""
    translator = _Translator(gm, options)
    fusion = translator.run()
    reasons = {op.reason for op in fusion.ops if isinstance(op, Call)}
    if support.ON_THE_CPU in reasons and not any(t.device.type == "cuda" for t in fusion.consumers):
        _warn_once(f"Fusile runs this graph as ATen calls, at eager speed, because it is {support.ON_THE_CPU}")
    return fusion, translator.sizes.hints


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class _Translator:
    def __init__(self, gm: GraphModule, options: Options) -> None:
        self.gm, self.options = gm, options
        self.b = Builder(torch.device("cpu"))
        self.sizes = Sizes()
        self.values: dict[Node, Any] = {}
        self.shared: dict[Any, Any] = {}
        self.uploads: dict[tuple[Tensor, torch.device], Tensor] = {}
        self.wrongly_sized: set[Node] = set()  # whose traced sizes may be wrong
        self.started: set[Any] = set()  # the results of collectives
        self.exposed: set[Tensor] = set()  # storages that may have views which only a call knows of

    def run(self) -> Fusion:
        placeholders = self.gm.graph.find_nodes(op="placeholder")
        values, inputs, measures = receive([node.meta.get("val", UNKNOWN) for node in placeholders], self.b, self.sizes)
        self.values.update(zip(placeholders, values, strict=True))
        for node in self.gm.graph.nodes:
            self.b.origin = origin_of(node)
            if node.op == "get_attr":
                self.values[node] = self._attribute(node)
            elif node.op not in ("placeholder", "output"):
                self.values[node] = self._operation(node)
        outputs = self._read(self.gm.graph.output_node().args[0])
        return Fusion(inputs, tuple(self.b.ops), tuple(outputs), measures).pruned()

    def _read(self, arguments: Any) -> Any:
        values = map_arg(arguments, self.values.__getitem__)
        return map_leaves(lambda leaf: leaf, values)  # turns FX's immutable lists and dicts into plain ones

    def _attribute(self, node: Node) -> Any:
        found = operator.attrgetter(str(node.target))(self.gm)
        if not isinstance(found, torch.Tensor):
            return found
        return self._call(lambda: found, (), {}, found, "constant")

    def _operation(self, node: Node) -> Any:
        if node.op != "call_function":
            raise ValueError(f"expected a graph of ATen ops, but found the {node.op} node {node.name}")
        if node.target is operator.getitem and self.wrongly_sized.isdisjoint(node.all_input_nodes):
            source, position = node.args  # `_read` would walk all of a long list for each of its items
            if isinstance(source, Node) and isinstance(self.values[source], tuple) and isinstance(position, int):
                return self.values[source][position]
        args, kwargs, traced = self._read(node.args), self._read(node.kwargs), node.meta.get("val")
        name = tracing.aten_name(node.target)
        if name == distributed.WAIT and args[0] in self.started:  # the host program waits where it must
            return args[0]
        if name == _TRACED_WITH_WRONG_SIZES or not self.wrongly_sized.isdisjoint(node.all_input_nodes):
            if not (is_scalar := isinstance(traced, torch.Tensor) and not traced.dim()):
                self.wrongly_sized.add(node)
            return self._call(node.target, args, kwargs, traced if is_scalar else UNKNOWN, support.DATA_DEPENDENT)
        if node.target is operator.getitem and isinstance(args[0], tuple) and isinstance(args[1], int):
            return args[0][args[1]]
        arithmetic = name.startswith("aten.sym_") if name else not tracing.is_higher_order(node.target)
        if arithmetic and isinstance(traced, torch.SymInt) and (size := self.sizes.find(traced)) is not None:
            return size if size.value is None else size.value
        reason = self._obstacle(node, (args, kwargs))
        if name in RULES and reason is None and argument_checks.is_suspect(node):
            reason = argument_checks.REFUSED
        if name in RULES and reason is None:
            start = len(self.b.ops)
            try:
                return self._generate(node, RULES[name], args, kwargs)
            except Unsupported as unsupported:
                reason = str(unsupported)
            except Exception as error:
                if self.options.strict:
                    raise
                reason = f"internal error: {error!r}"
                script = self.options.reproduce()
                _warn_once(f"Fusile could not translate {name}, and runs it through ATen: {error!r}\n{script}")
            if len(self.b.ops) > start:
                del self.b.ops[start:]
                self.shared, self.uploads = {}, {}
        elif name not in RULES and reason != support.ON_THE_CPU:
            reason = support.kind_of_call(node.target)
        assert reason is not None
        return self._call(node.target, args, kwargs, wanted(node), reason)

    # Generated ops

    def _obstacle(self, node: Node, arguments: Any) -> str | None:
        traced = leaves([n.meta.get("val") for n in (*node.all_input_nodes, node)])
        tensors = [t for t in traced if isinstance(t, torch.Tensor)]
        if problem := support.obstacle(support.without_scalars(tensors), self.options):
            return problem
        for leaf in leaves(arguments):
            if isinstance(leaf, Expr) and not self.sizes.data_dependent.isdisjoint(leaf.vars):
                return support.DATA_DEPENDENT
            if isinstance(leaf, Opaque | complex | torch.Tensor):
                return "an argument, such as a float that varies, cannot be passed to a kernel"
        return "pinned memory" if node.kwargs.get("pin_memory") else None

    def _generate(self, node: Node, rule: AtenRule, args: Any, kwargs: Any) -> Any:
        traced = list(leaves(node.meta["val"]))
        shapes = [layout(self.sizes, t.shape) for t in traced]
        self.b.device = traced[0].device
        site = Site(self.b, self.sizes, node, shapes, traced[0].dtype, self.values, self.shared)
        args, kwargs = map_leaves(self._on_the_device, (args, kwargs))
        start = len(self.b.ops)
        written = rule.write(site, *args, **kwargs)
        results = []
        for x, t, shape in zip(written if isinstance(written, Iterator) else [written], traced, shapes, strict=True):
            strides = layout(self.sizes, t.stride())
            if rule.alias:
                results.append(self.b.lay_out(x, strides, alias=True) if isinstance(self.b.ops[-1], IndexMap) else x)
                continue
            if not self.sizes.is_dense(shape, strides) or self.sizes.find(t.storage_offset()) is not ZERO:
                if any(user.target not in _WRITES or user.args[0] is node for user in node.users):
                    raise Unsupported("for a result with gaps in memory")
                strides = dense_strides(shape)
            results.append(self._new_tensor(site, x, shape, t.dtype, strides, start))
        self._track_memory(start)
        return results[0] if isinstance(node.meta["val"], torch.Tensor) else tuple(results)

    def _on_the_device(self, leaf: Any) -> Any:
        """A scalar on the CPU reaches the GPU as the argument of a fill, which waits for nothing."""
        if not isinstance(leaf, Tensor) or leaf.device == self.b.device:
            return leaf
        if (key := (leaf, self.b.device)) not in self.uploads:
            out = self.uploads[key] = replace(self.b.tensor((), leaf.dtype), is_scalar=True)
            origin = replace(self.b.origin, op="aten.full")
            arguments = leaf, self.b.device
            self.b.add(
                Call(
                    outputs=(out,),
                    target=upload,
                    args=arguments,
                    kwargs={},
                    result=out,
                    reason=support.UPLOAD,
                    origin=origin,
                )
            )
        return self.uploads[key]

    def _track_memory(self, start: int) -> None:
        """Writes are ordered by what they share memory with, so all of that must be known."""
        for op in (op for op in self.b.ops[start:] if isinstance(op, Write)):
            if self.b.storage(op.target) in self.exposed:
                raise Unsupported(reason="writes to memory that a call has made a view of")
            self.shared.clear()

    def _new_tensor(
        self, site: Site, x: Operand, shape: Shape, dtype: torch.dtype, strides: Shape, start: int
    ) -> Tensor:
        """`x` as the result of the latest op, which is one of those from `start` on."""
        if isinstance(x, Constant):
            x = self.b.full(shape, x.value, dtype)
        x = site.broadcast(self.b.cast(x, dtype), shape)
        if len(self.b.ops) == start or x not in self.b.ops[-1].outputs:
            x = self.b.apply("copy", x)
        return x if x.strides == strides else self.b.lay_out(x, strides)

    # Calls

    def _call(self, target: Any, args: Any, kwargs: Any, traced: Any, reason: str) -> Any:
        value, pattern, measures = receive(traced, self.b, self.sizes)
        mutates = support.mutates(target)
        if mutates:
            self.shared, self.uploads = {}, {}
        call = Call(
            outputs=tuple(t for t in leaves(pattern) if isinstance(t, Tensor)),
            target=target,
            args=args,
            kwargs=kwargs,
            result=pattern,
            reason=reason,
            measures=measures,
            mutates=mutates,
            aliases=tracing.may_alias(target),
            origin=self.b.origin,
        )
        if tracing.aten_name(target) in distributed.COLLECTIVES:
            call = _as_collective(call, Opaque(self.b.name("work")))
            self.started.update(leaves(value))
        self.b.ops.append(call)
        if call.aliases:
            self.exposed.update(map(self.b.storage, (*call.inputs, *call.outputs)))
        return value


def _as_collective(call: Call, work: Opaque) -> Collective:
    target = functools.partial(distributed.started, call.target)
    return Collective(
        outputs=call.outputs,
        target=target,
        args=call.args,
        kwargs=call.kwargs,
        result=(call.result, work),
        reason=COMMUNICATION,
        measures=call.measures,
        aliases=False,
        origin=call.origin,
    )
