"""Describes all that tracing can see of Dynamo's graph and of PyTorch's state, as text for the key of a cache.

Two graphs with the same description must be traced alike. That cannot be promised where tracing would run the user's
own code, such as the backward formula of a custom op, since no description covers all that Python code may read. So
only known kinds of functions and values are described, and any other raises `UndescribableError`.
"""

import enum
import operator
import os
import struct
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

import fusile.version

_OWN_FOLDERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, fusile.version))
_OWN_NAMESPACES = {"aten", "prims", "fusile", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}
_OWN_BUILTINS = {"torch", "_operator", "math", "builtins"}  # the modules of functions that are written in C
# The functions of these modules may look up a hook, a stream or a process group that the graph only refers to.
_REACH_USER_OBJECTS = ("torch._dynamo", "torch._higher_order_ops", "torch._library", "torch.distributed")
# All that these higher-order ops do is in their arguments and their subgraphs.
_PLAIN_HIGHER_ORDER_OPS = {
    *("tag_activation_checkpoint", "autograd_function_apply", "invoke_subgraph"),
    *("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention"),
}
_PLAIN_VALUES = (
    *(type(None), bool, int, str, bytes, complex, type(...), range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymInt, torch.SymFloat, torch.SymBool),
)
_NODE_METADATA = ("custom", "tensor_dict", "recompute", "ac_graph_id")  # what AOTAutograd reads of a node's metadata
_UNREAD_GRAPH_METADATA = {"dynamo_compile_id", "backend_id", "dynamo_flat_name_to_original_fqn"}


class UndescribableError(Exception):
    """A graph depends on something that its description would not cover."""


def describe_graph(gm: GraphModule) -> Iterator[str]:
    """Yield a line for each node of the graph and of its subgraphs, with the layout of its result."""
    for name, module in gm.named_modules():
        if not isinstance(module, GraphModule):
            raise UndescribableError(f"the module {name}")
        numbers = {node: number for number, node in enumerate(module.graph.nodes)}
        metadata = {key: x for key, x in module.meta.items() if key not in _UNREAD_GRAPH_METADATA}
        yield f"graph {name} {_describe(metadata, {})}"
        for node in module.graph.nodes:
            read = {key: node.meta[key] for key in _NODE_METADATA if key in node.meta}
            arguments = _describe((node.args, node.kwargs, read), numbers)
            yield f"{node.op} {_describe_target(module, node)} {arguments} {_describe_example(node)}"


def describe_inputs(inputs: Sequence[Any], examples: Sequence[Any]) -> Iterator[str]:
    """Yield a line for each real input, which includes the inputs that share its memory or its base.

    `examples` are the fake values that the inputs were traced as. A dynamic size is described only by its magnitude.
    """
    first: dict[object, int] = {}
    for position, (x, example) in enumerate(zip(inputs, examples, strict=True)):
        if type(x) is torch.SymInt:
            yield str(x)
            continue
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not _is_strided(x):
            raise UndescribableError(f"an input of the type {type(x).__name__}")
        layout = [*x.shape, *x.stride(), x.storage_offset()]
        if isinstance(example, torch.Tensor) and example._has_symbolic_sizes_strides:
            layout = [n.bit_length() for n in layout]
        base = x if x._base is None else x._base
        shared = [first.setdefault(part, position) for part in (("self", id(x)), id(base), x.untyped_storage())]
        flags = x.requires_grad, x.is_leaf, x.is_inference(), x.is_conj(), x.is_neg(), x._is_zerotensor()
        history = x._is_view() and (torch._C._autograd._get_creation_meta(x).name, base.requires_grad, base.is_leaf)
        yield repr((type(x), x.dtype, x.is_leaf and x.grad_dtype, x.device, layout, flags, shared, history))


def describe_state() -> Iterator[str]:
    """Yield the settings of PyTorch that decide what an op is traced as, or how a graph is partitioned."""
    from torch._dynamo import compiled_autograd
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.fx.experimental import _config as shapes_config

    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call or compiled_autograd.in_compiled_autograd_region:
        raise UndescribableError("a graph that does not come straight from Dynamo")
    if torch._C._functorch.peek_interpreter_stack() is not None or torch._C._len_torch_function_stack():
        raise UndescribableError("a transform such as vmap, or a torch function mode")
    if torch._C._len_torch_dispatch_stack():
        raise UndescribableError("a dispatch mode")
    if autograd_config._sync_decision_cross_ranks:
        raise UndescribableError("a partition that all ranks decide together")

    backends: Any = torch.backends
    cuda, cudnn = backends.cuda, backends.cudnn
    yield repr(
        (sys.version_info[:2], torch.__version__, torch.version.git_version, torch.compiler.config.cache_key_tag)
    )
    yield repr((torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()))
    yield repr((torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()))
    yield repr((torch._C._is_view_replay_enabled(), torch._C._is_torch_function_enabled()))
    yield repr([(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")])
    yield repr((torch.is_autocast_cache_enabled(), torch.get_default_dtype(), torch._C._get_default_device()))
    yield repr(torch.cuda.is_initialized() and torch.cuda.current_device())  # type: ignore[no-untyped-call]
    yield repr((torch.get_deterministic_debug_mode(), torch._C._get_deterministic_fill_uninitialized_memory()))
    yield repr((cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, backends.mkldnn.matmul.fp32_precision))
    yield repr((cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_bf16_reduced_precision_reduction))
    yield repr((cuda.matmul.allow_fp16_accumulation, cudnn.enabled, cudnn.deterministic, backends.mkldnn.enabled))
    yield repr((cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()))
    yield repr((cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()))
    yield repr((backends.opt_einsum.enabled, backends.opt_einsum.strategy, backends.mha.get_fastpath_enabled()))
    yield repr(torch._C._get_sdp_priority_order())
    for config in autograd_config, shapes_config:
        yield _describe(config.get_config_copy(), {})
    # These two have many settings that concern neither AOTAutograd nor Fusile, such as folders and passes.
    for config in dynamo_config, inductor_config:
        yield repr({name: x for name, x in config.save_config_portable().items() if isinstance(x, int | float)})


def _describe_target(gm: GraphModule, node: Node) -> str:
    if node.op == "call_function":
        return _describe_function(node.target)
    if node.op == "call_method":
        method = getattr(torch.Tensor, str(node.target), None)
        if isinstance(method, types.FunctionType) and not _is_own_python(method):
            raise UndescribableError(f"the method {node.target}, which is not PyTorch's")
    if node.op == "get_attr":
        owner, _, name = str(node.target).rpartition(".")
        module = operator.attrgetter(owner)(gm) if owner else gm
        # A parameter or a buffer is an input of the traced graph. Any other tensor would be built into it.
        if not any(name in table for table in (module._modules, module._parameters, module._buffers)):
            raise UndescribableError(f"the constant {node.target}")
    return "" if node.op == "placeholder" else str(node.target)


def _describe_function(function: Any) -> str:
    """Name a function, if it is part of PyTorch, of Python or of Fusile, whose versions are in the key."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if str(function).partition(".")[0] in _OWN_NAMESPACES:
            return f"op {function}"
    elif isinstance(function, torch._ops.HigherOrderOperator):
        if function.__name__ in _PLAIN_HIGHER_ORDER_OPS:
            return f"higher-order op {function.__name__}"
    elif isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        if function.__objclass__ is torch._C.TensorBase:
            return f"method {function.__name__}"
    elif isinstance(function, types.BuiltinFunctionType | types.FunctionType | type):
        module, name = function.__module__ or "", function.__name__
        if isinstance(function, types.FunctionType):
            is_own = _is_own_python(function) and not module.startswith(_REACH_USER_OBJECTS)
        else:
            is_own = module.partition(".")[0] in _OWN_BUILTINS
        # A function that its name does not lead to may be a closure around anything.
        homes = sys.modules.get(module), torch._C._VariableFunctions
        if is_own and any(getattr(home, name, None) is function for home in homes):
            return f"function {module}.{function.__qualname__}"
    raise UndescribableError(f"the function {function!r}")


def _is_own_python(function: Any) -> bool:
    """Return whether PyTorch or Fusile wrote the function. A decorator such as `no_grad` wraps anyone's in its own."""
    if not isinstance(function, types.FunctionType):
        return isinstance(
            function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
        )
    is_own = function.__code__.co_filename.startswith(_OWN_FOLDERS)
    return is_own and (not hasattr(function, "__wrapped__") or _is_own_python(function.__wrapped__))


def _describe(value: Any, numbers: Mapping[Node, int]) -> str:
    """Describe an argument. Values that compare equal, such as 1, 1.0 and True, or the two zeros, differ here."""
    if isinstance(value, Node):
        return f"%{numbers[value]}"
    if type(value) in _PLAIN_VALUES:
        return repr(value)
    if type(value) is float:
        return f"float {struct.pack('d', value).hex()}"
    if isinstance(value, enum.Enum) or hasattr(type(value), "__members__"):
        return f"{type(value).__qualname__}.{value.name}={_describe(value.value, numbers)}"
    if isinstance(value, slice):
        return f"slice{_describe((value.start, value.stop, value.step), numbers)}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(_describe(item, numbers) for item in value)})"
    if isinstance(value, dict):
        return f"dict{_describe(list(value.items()), numbers)}"
    if isinstance(value, set | frozenset):
        return f"set{sorted(_describe(item, numbers) for item in value)}"
    return _describe_function(value)


def _describe_example(node: Node) -> str:
    """Describe the fake tensors that a node was traced as. They show the effect of any setting that the key lacks."""
    from torch._subclasses.fake_tensor import FakeTensor

    example = node.meta.get("example_value")
    parts = []
    for x in example if isinstance(example, list | tuple) else [example]:
        if isinstance(x, torch.Tensor):
            x = torch.func.debug_unwrap(x)
            if type(x) is not FakeTensor or not _is_strided(x):
                raise UndescribableError(f"a tensor of the type {type(x).__name__}")
            parts.append(f"{x.dtype} {x.fake_device} {x.shape} {x.stride()} {x.storage_offset()} {x.requires_grad}")
        elif isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            parts.append(str(x))
    return repr(parts)


def _is_strided(t: torch.Tensor) -> bool:
    return t.layout == torch.strided and not t.is_nested and not t.is_quantized


def held_tensors(gm: GraphModule) -> dict[str, torch.Tensor]:
    """Return the tensors that Dynamo's graph holds, which AOTAutograd passes to the graphs before the arguments."""
    return dict((*gm.named_parameters(remove_duplicate=False), *gm.named_buffers(remove_duplicate=False)))


def devices_of(gm: GraphModule) -> set[torch.device]:
    """Return the devices of all tensors in Dynamo's graph."""
    modules = (module for module in gm.modules() if isinstance(module, GraphModule))
    examples = (node.meta.get("example_value") for module in modules for node in module.graph.nodes)
    return {getattr(x, "fake_device", None) or x.device for x in examples if isinstance(x, torch.Tensor)}


def is_caching_on() -> bool:
    """Return False if the user has switched off PyTorch's cache of traced graphs, or all of its caches."""
    from torch._functorch import config

    return bool(config.enable_autograd_cache and not torch.compiler.config.force_disable_caches)
