"""Looks into the functions that Dynamo puts in its graph as one node, such as those marked `allow_in_graph`.

Such a function is called once more on the fake tensors that Dynamo gave it, and each call that it makes to PyTorch
becomes a node like Dynamo's own. These nodes are only read. What is compiled is still the function itself.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fusile.torch_api.tracing import example_of, parts_of, unwrapped

# Dynamo calls a function marked `nonstrict_trace`, and an allowed `autograd.Function`, through these.
_TRAMPOLINES = ("flat_apply", "trampoline_autograd_apply")


@dataclass(frozen=True)
class OpaqueBody:
    nodes: list[Node]
    arguments: dict[Node, Node]  # for each placeholder among `nodes`, the node of Dynamo's graph that it stands for
    results: list[Node]  # the nodes of the tensors that the function returns


def bodies_of(nodes: Sequence[Node]) -> dict[Node, OpaqueBody | None]:
    """Return the body of each opaque call among `nodes`, which must be in order. It is None if the function raised."""
    bodies: dict[Node, OpaqueBody | None] = {}
    is_recording = torch.is_grad_enabled()
    autocasts: list[Any] = []
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        if name == "_set_grad_enabled":
            is_recording = bool(node.args[0])
        elif name == "_enter_autocast":
            autocasts.append(node.args)
        elif name == "_exit_autocast":
            del autocasts[-1:]
        elif _is_opaque(node):
            try:
                with ExitStack() as modes:
                    modes.enter_context(torch.set_grad_enabled(is_recording))
                    for arguments in autocasts:
                        modes.enter_context(torch.autocast(*arguments))
                    bodies[node] = _record(node)
            except Exception:  # the user's function may raise anything on tensors that later ops have changed
                bodies[node] = None
    return bodies


def _is_opaque(node: Node) -> bool:
    from torch._dynamo.trace_rules import is_callable_allowed

    if node.op != "call_function" or not any(isinstance(example_of(x), torch.Tensor) for x in node.all_input_nodes):
        return False
    is_pytorchs = (getattr(node.target, "__module__", None) or "").partition(".")[0] == "torch"
    is_allowed = is_callable_allowed(node.target) and not is_pytorchs
    return is_allowed or getattr(node.target, "__name__", "").startswith(_TRAMPOLINES)


def _record(call: Any) -> OpaqueBody:
    from torch._dispatch.python import enable_python_dispatcher

    def value_of(node: Any) -> Any:
        if node.op == "get_attr" and example_of(node) is None:
            return operator.attrgetter(node.target)(node.graph.owning_module)
        return example_of(node)

    recorder = _Recorder(call.meta.get("stack_trace"))
    given = [x for x in call.all_input_nodes if isinstance(example_of(x), torch.Tensor)]
    arguments = {recorder.node_of(example_of(x)): x for x in given}
    args, kwargs = torch.fx.map_arg((call.args, call.kwargs), value_of)
    mode = parts_of(unwrapped(example_of(given[0])))[0].fake_mode  # type: ignore[attr-defined]
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher(), recorder:
        returned = call.target(*args, **kwargs)
    results = [recorder.node_of(t) for t in pytree.tree_leaves(returned) if isinstance(t, torch.Tensor)]
    return OpaqueBody(list(recorder.graph.nodes), arguments, results)


class _Recorder(TorchFunctionMode):
    def __init__(self, stack_trace: str | None) -> None:
        super().__init__()
        self.graph, self.stack_trace = Graph(), stack_trace
        self.latest: dict[int, Node] = {}  # by a tensor's identity, which lasts because the node holds the tensor

    def node_of(self, t: torch.Tensor) -> Node:
        return self.latest.get(id(t)) or self._note(self.graph.placeholder("argument"), t)

    def _note(self, node: Node, value: Any) -> Node:
        node.meta.update(example_value=value, stack_trace=self.stack_trace)
        if isinstance(value, torch.Tensor):
            self.latest[id(value)] = node
        return node

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return str(x)
        return self.node_of(x) if isinstance(x, torch.Tensor) else x

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: Any = torch.fx.node.map_aggregate((tuple(args), kwargs or {}), self._argument)
        result = func(*args, **(kwargs or {}))
        is_data = func == torch.Tensor.data.__get__  # type: ignore[attr-defined]
        node = self._note(self.graph.call_function(torch.detach if is_data else func, *operands), result)
        if isinstance(result, list | tuple):
            for k, t in enumerate(result):
                if isinstance(t, torch.Tensor):
                    self._note(self.graph.call_function(operator.getitem, (node, k)), t)
        return result
