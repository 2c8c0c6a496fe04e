"""Pickles the objects of PyTorch that do not pickle themselves: operators, traced graphs and their fake tensors."""

import copy
import io
import operator
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from fusile.errors import FusileError
from fusile.gc_pause import gc_paused

# These parts of a node's metadata only tell where it came from, or repeat what "val" says. No pass reads them.
_UNSAVED_METADATA = {
    *("nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "fwd_source_fn_stack", "from_node", "torch_fn"),
    *("tensor_meta", "eager_input_vals"),
}
# These parts of a shape environment refer to Dynamo's frames and tensors. Only new guards would need them.
_UNSAVED_SHAPE_STATE = {"tracked_fakes", "fake_tensor_cache", "dim_constraints", "specialization_stacks"}


class StoredGraph:
    """A `StoredGraph` hands out copies of an ATen graph. After unpickling, it stays bytes until a copy is needed."""

    def __init__(self, gm: GraphModule) -> None:
        self._gm: GraphModule | None = gm
        self._pickled: bytes | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled is None:
            file = io.BytesIO()
            TorchPickler(file).dump(self._gm)
            self._pickled = file.getvalue()
        return {"_gm": None, "_pickled": self._pickled}

    def copy(self) -> GraphModule:
        if self._gm is None:
            assert self._pickled is not None
            with gc_paused(), _disable_current_modes():  # Compiled autograd asks for a copy while it traces.
                self._gm = pickle.loads(self._pickled)
        return copy.deepcopy(self._gm)


class TorchPickler(pickle.Pickler):
    """Fake tensors keep their symbolic sizes, and those that shared a storage still do."""

    def __init__(self, file: io.BytesIO) -> None:
        from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._storages: dict[torch.UntypedStorage, _FakeStorage] = {}
        self._reducers: dict[type, Any] = {
            FakeTensor: self._reduce_fake_tensor,
            FakeTensorMode: lambda mode: (_fake_mode, (mode.shape_env, mode.allow_non_fake_inputs)),
            ShapeEnv: _reduce_shape_environment,
            **dict.fromkeys((torch.SymInt, torch.SymFloat, torch.SymBool), _reduce_symbolic_number),
        }

    def reducer_override(self, obj: Any) -> Any:
        if reducer := self._reducers.get(type(obj)):
            return reducer(obj)
        if isinstance(obj, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(obj),)
        if isinstance(obj, torch._ops.HigherOrderOperator):
            return _operator, (f"higher_order.{obj.__name__}",)
        if isinstance(obj, GraphModule):
            return _reduce_graph(obj)
        return NotImplemented

    def _reduce_fake_tensor(self, t: Any) -> Any:
        if t.layout != torch.strided or t.is_nested or t.is_quantized:
            raise FusileError("it has a sparse, nested or quantized tensor")
        storage = t.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = _FakeStorage(storage.nbytes())
        view = t.storage_offset(), tuple(t.shape), t.stride()
        return _fake_tensor, (t.fake_mode, self._storages[storage], view, t.dtype, t.device, t.is_conj(), t.is_neg())


def _operator(name: str) -> Any:
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise FusileError(f"it calls the op {name}, which is not defined. Import the module that defines it") from None


# Graphs


@dataclass(frozen=True)
class _Reference:
    """A `_Reference` stands for a node among the arguments of another. Pickling a chain of nodes would recurse."""

    name: str


def _reference(node: Node) -> Any:
    return _Reference(node.name)


def _reduce_graph(gm: GraphModule) -> Any:
    nodes = []
    for node in gm.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), _reference)
        metadata = {key: value for key, value in node.meta.items() if key not in _UNSAVED_METADATA}
        nodes.append((node.op, node.target, node.name, args, kwargs, metadata))
    names = (str(node.target) for node in gm.graph.find_nodes(op="get_attr"))
    return _graph, (nodes, {name: operator.attrgetter(name)(gm) for name in names})


def _graph(nodes: list[Any], attributes: dict[str, Any]) -> GraphModule:
    graph, made = Graph(), dict[str, Any]()
    for op, target, name, args, kwargs, metadata in nodes:
        given: Any = map_aggregate((args, kwargs), lambda x: made[x.name] if isinstance(x, _Reference) else x)
        made[name] = graph.create_node(op, target, given[0], given[1], name)
        made[name].meta = metadata
    return GraphModule(attributes, graph)


# Fake tensors and symbolic sizes


@dataclass(eq=False)
class _FakeStorage:
    nbytes: int | torch.SymInt
    made: torch.UntypedStorage | None = None


def _fake_tensor(
    mode: Any, storage: _FakeStorage, view: Any, dtype: torch.dtype, device: torch.device, is_conj: bool, is_neg: bool
) -> torch.Tensor:
    from torch._subclasses.fake_tensor import FakeTensor

    with mode.shape_env.suppress_guards(), torch.inference_mode(False):
        if storage.made is None:
            storage.made = torch.empty(storage.nbytes, dtype=torch.uint8, device="meta").untyped_storage()
        t = torch.empty(0, dtype=dtype, device="meta").set_(storage.made, *view)
    torch._C._set_conj(t, is_conj)
    torch._C._set_neg(t, is_neg)
    return FakeTensor(mode, t, device)


def _fake_mode(shape_env: Any, allow_non_fake_inputs: bool) -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=allow_non_fake_inputs)


def _reduce_shape_environment(shape_env: Any) -> Any:
    return _shape_environment, ({name: x for name, x in vars(shape_env).items() if name not in _UNSAVED_SHAPE_STATE},)


def _shape_environment(state: dict[str, Any]) -> Any:
    """Return a shape environment that knows what the saved one knew, and that takes no more guards."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shape_env = ShapeEnv()
    vars(shape_env).update(state)
    shape_env.freeze()
    return shape_env


def _reduce_symbolic_number(number: Any) -> Any:
    node = number.node
    if node.is_nested_int():
        raise FusileError("it has a nested tensor")
    return _symbolic_number, (type(number), node._expr, node.shape_env, node.pytype, node._hint)


def _symbolic_number(kind: Any, *fields: Any) -> Any:
    from torch.fx.experimental.sym_node import SymNode

    return kind(SymNode(*fields))
