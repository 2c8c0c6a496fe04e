"""Inspects traced graphs, their operators and their symbolic sizes.

SymPy is slow to import, so it loads on first use.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch


def trace(function: Callable[..., torch.Tensor], tensors: list[torch.Tensor]) -> torch.fx.Graph:
    """Return the ATen graph of `function`, traced on the fake tensors of an earlier trace."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with tensors[0].fake_mode, enable_python_dispatcher():  # type: ignore[attr-defined]
        # Tracing tells tensors apart by identity, and two nodes may hold the same one.
        distinct = [t.detach() for t in tensors]
        graph: torch.fx.Graph = make_fx(lambda *given: function(*given))(*distinct).graph
    return graph


def on_fake_tensors(function: Callable[[], Any]) -> Any:
    """Call a function that makes its own tensors in fake mode, and return its result."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), enable_python_dispatcher():
        return function()


def new_fake_tensor(like: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return a tensor with the layout of `like`, in the fake mode in which a backend's graphs are traced."""
    context: Any = torch._guards.TracingContext.get()
    with context.fake_mode:
        t = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return t.requires_grad_(requires_grad)


def depends_on_data(value: object) -> bool:
    """Return whether a traced number, or a size of a traced tensor, is known only when the graph runs."""
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(n, torch.SymInt | torch.SymBool) and example_value(n) is None for n in sizes)  # type: ignore[arg-type]


def skip_frame(reason: str) -> NoReturn:
    """Make Dynamo run the current function in eager, and compile those that it calls. Call this from a backend."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)


def is_signal_to_dynamo(error: Exception) -> bool:
    """Return whether an exception is no failure, but asks Dynamo to skip the function or to trace it again."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, RestartAnalysis | SkipFrame)


def forget_real_inputs(graph: torch.fx.Graph) -> None:
    """Drop the references to the first call's arguments from a copy of Dynamo's graph, as Dynamo does for its own."""
    for node in graph.nodes:
        node.meta.pop("grapharg", None)


def aten_name(target: object) -> str | None:
    """Return a name such as "aten.add.Tensor", or None if the target is not an operator's overload."""
    return str(target) if isinstance(target, torch._ops.OpOverload) else None


def is_fused_attention(target: object) -> bool:
    """Return whether the target is one of the library's fused kernels for attention or its gradient."""
    return (aten_name(target) or "").startswith("aten._scaled_dot_product_")


def is_aten(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and str(target).startswith("aten.")


def is_pointwise(name: str) -> bool:
    """Return whether ATen has an elementwise op of this name that draws no random numbers."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    tags = {tag for overload in packet for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def writes_argument(overload: Any) -> bool:
    return bool(overload._schema.is_mutable)


def named_arguments(node: Any) -> dict[str, Any]:
    """Return the arguments that a node passes to its operator, by their names in the schema."""
    names = (formal.name for formal in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False), **node.kwargs)


def scalar_arguments(node: Any) -> dict[str, Any]:
    """Return the arguments that a node passes for the parameters of the type `Scalar`, by their names."""
    given = named_arguments(node)
    scalars = (formal.name for formal in node.target._schema.arguments if "number" in str(formal.type))
    return {name: given[name] for name in scalars if name in given}


def aliased_arguments(node: Any, written: bool) -> list[Any]:
    """Return the arguments that an operator writes or, without `written`, all that its results may alias."""
    given = named_arguments(node)
    marked = (formal for formal in node.target._schema.arguments if formal.alias_info)
    return [given.get(formal.name) for formal in marked if formal.alias_info.is_write or not written]


def written_by_custom_op(node: Any) -> list[Any] | None:
    """Return the arguments that a custom op in Dynamo's graph declares to write, or None for any other node."""
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket):
        target = getattr(target, next(iter(target)))
    if not isinstance(target, torch._ops.OpOverload) or target.namespace == "aten":
        return None
    return written_arguments(target, node.args, node.kwargs)


def written_arguments(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return those of these arguments that the operator declares to write."""
    formals = overload._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False), **kwargs)
    return [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]


def custom_op_name(node: torch.fx.Node) -> str | None:
    """Return a name like "mylib.noise" if the node calls an operator that is neither PyTorch's nor Fusile's.

    Those two tag each of their random ops as one, while a custom op may be random without saying so.
    """
    for op in node.target, *node.args:  # a wrapper has its op among its arguments
        if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            namespace, name, *_ = str(op).split(".")
            if namespace not in ("aten", "prims", "fusile"):
                return f"{namespace}.{name}"
    return None


def may_alias(target: Any) -> bool:
    """Return whether a result may share memory with an argument."""
    if (name := aten_name(target)) is None or name.startswith(("aten._unsafe_view", "aten.unsafe_")):
        return True
    return any(result.alias_info is not None for result in target._schema.returns)


def formula(size: torch.SymInt) -> Any:
    """Return the SymPy expression of a size. Equalities that hold only after a run-time assertion are not applied."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    written = size.node._expr
    return written if has_free_unbacked_symbols(written) else size.node.expr


def example_value(size: torch.SymInt) -> int | None:
    """Return the value that a size has during tracing, without adding a guard, or None if it depends on data."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    unknown = size.node.hint is None or has_free_unbacked_symbols(size.node._expr)
    return None if unknown else int(size.node.hint)


def example_size(size: Any) -> Any:
    """Return a static size as it is, and the example value of a dynamic one."""
    return example_value(size) if isinstance(size, torch.SymInt) else size


def axis_order(t: torch.Tensor) -> list[int]:
    """Return a traced tensor's axes, the slowest first, without adding a guard. Channels-last gives [0, 2, 3, 1]."""
    return sorted(range(t.dim()), key=lambda axis: -(example_size(t.stride(axis)) or 0))


def inverse_order(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `permute(order)`."""
    return [order.index(axis) for axis in range(len(order))]


def example_of(node: torch.fx.Node) -> Any:
    """Return the fake tensor or the size that a node of Dynamo's graph was traced with."""
    return node.meta.get("example_value")


def is_plain_example(value: object) -> bool:
    """Return whether an example of Dynamo's graph stands for a plain tensor, and not a subclass such as DTensor."""
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(value, FakeTensor)


def is_on_another_stream(node: torch.fx.Node) -> bool:
    """Return whether the node runs on a side stream. Dynamo only tags such a node, and no op switches streams."""
    return "stream" in node.meta.get("custom", ())


def unwrapped(t: torch.Tensor) -> torch.Tensor:
    """Return the tensor without the wrappers that `vmap` and `grad` put around it."""
    return torch.func.debug_unwrap(t)


def traced_strides(t: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the strides that a tensor shows the function, and those of the value that functionalization holds.

    The two can differ after an in-place op, whose functional form may lay out its result in another way.
    """
    from torch._subclasses.functional_tensor import FunctionalTensor

    shown = unwrapped(t)
    held = shown.from_functional() if isinstance(shown, FunctionalTensor) else shown
    return shown.stride(), held.stride()


def parts_of(t: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors that hold the elements of a tensor subclass, or else the tensor itself."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    if not is_traceable_wrapper_subclass(t):
        return [t] if t.layout == torch.strided else []
    names = ["_values"] if t.is_nested else t.__tensor_flatten__()[0]  # nested tensors share offsets that none writes
    inner = (getattr(t, name) for name in names)
    return [part for x in inner if isinstance(x, torch.Tensor) for part in parts_of(x)]


def is_lazy(t: object) -> bool:
    """Return whether the tensor is lazily zero, negated or conjugated, so that its memory alone is not its value."""
    return isinstance(t, torch.Tensor) and (is_lazy_zero(t) or t.is_neg() or t.is_conj())


def is_lazy_zero(t: torch.Tensor) -> bool:
    return bool(t._is_zerotensor())


def is_taken_for_a_float(node: torch.fx.Node) -> bool:
    """Return whether Dynamo may mistake the node for a Python float that it passes as a tensor, and erase it.

    That can happen to a node whose result only `item` uses.
    """
    return is_float_input(node) and all(user.target == "item" for user in node.users)


def is_float_input(node: torch.fx.Node) -> bool:
    """Return whether the node is a 0-dim tensor in which Dynamo passes a Python float."""
    return isinstance(getattr(example_of(node), "item_memo", None), torch.SymFloat)


def is_in_forward_mode() -> bool:
    """Return whether the function is being compiled under forward-mode autograd. This adds a guard."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return torch.autograd.forward_ad._current_level >= 0


def has_lost_the_sign_of_a_zero() -> bool:
    """Return whether a varying float argument is `-0.0`, but has been made the constant `0.0`. This adds guards.

    AOTAutograd has Dynamo make such a float a constant if an op cannot take it as a tensor. That goes through SymPy,
    which has only one zero, and its guard takes the two zeros for equal.
    """
    from torch._dynamo.guards import install_guard

    context: Any = torch._guards.TracingContext.try_get()
    records = (context and context.fake_mode.shape_env.tracked_fakes) or ()
    zeros = [record for record in records if isinstance(record.fake, torch.SymFloat) and record.fake.node.expr.is_zero]
    for record in zeros:
        install_guard(record.source.make_guard(_is_not_the_other_zero))
    return any(math.copysign(1, record.fake.node.hint) < 0 for record in zeros)


def _is_not_the_other_zero(builder: Any, guard: Any) -> None:
    code = [f"float({builder.arg_ref(guard)}).hex() != {(-float(builder.get(guard))).hex()!r}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def is_ragged(value: object) -> bool:
    """Return whether this size stands for the many lengths in a nested tensor, and so is not a number."""
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


def least_value(size: torch.SymInt, other: Any = None) -> int | None:
    """Return the lower bound that the guards ensure for a size, or for an `other` formula of its trace, or None."""
    bound = size.node.shape_env.bound_sympy(size.node.expr if other is None else other).lower
    return int(bound) if bound.is_Integer else None


def guarded_equations(size: torch.SymInt) -> list[Any]:
    """Return the SymPy equations that the guards ensure, and that have the symbol which this size is."""
    conditions = dict.fromkeys(guard.expr for guard in size.node.shape_env.guards)
    equations = (size.node.shape_env.replace(condition) for condition in conditions if condition.is_Equality)
    return [equation for equation in equations if equation.is_Equality and size.node.expr in equation.free_symbols]


def is_positive(value: object) -> bool:
    """Return whether it is a symbolic integer that the existing guards make at least 1."""
    return isinstance(value, torch.SymInt) and (least_value(value) or 0) > 0


def known_equal(first: int, second: int) -> bool:
    """Return whether the existing guards make two sizes equal."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def is_contiguous(t: torch.Tensor) -> bool:
    """Return whether a traced tensor is contiguous. The answer is False if that depends on data."""
    from torch._prims_common import is_contiguous_or_false

    return t.layout == torch.strided and is_contiguous_or_false(t)


def is_dense(t: torch.Tensor) -> bool:
    """Return whether a traced tensor has neither gaps nor repeats. The answer is False if that depends on data."""
    from torch._prims_common import is_non_overlapping_and_dense_or_false

    return t.layout == torch.strided and is_non_overlapping_and_dense_or_false(t)


def is_at_most(size: int | torch.SymInt, limit: int) -> bool:
    """Compare a size with a limit. This adds a guard unless it is too late for one, so only speed may depend on it."""
    if isinstance(size, torch.SymInt) and size.node.shape_env.frozen:
        return bool(size.node.hint <= limit)
    return bool(size <= limit)


def is_never_empty(t: torch.Tensor) -> bool:
    """Return whether the existing guards ensure that a traced tensor has an element.

    PyTorch proves a condition only in the form in which it was guarded, so several forms are tried.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known

    return all(known(n > 0) or known(n != 0) for n in t.shape) or known(t.numel() >= 2)


def traced_again(node: Any) -> Any:
    """Run a node's op on the traced values of its arguments, and return the new traced result."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode

    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda argument: argument.meta["val"])
    mode: Any = detect_fake_mode(args)
    with mode, enable_python_dispatcher():
        return node.target(*args, **kwargs)
