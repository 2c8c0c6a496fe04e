"""Handles the functional form in which a custom op or a Triton kernel that writes its arguments is traced.

`write_row(cache[2], row)` becomes `auto_functionalized_v2(write_row, row=row, _all_bases=[cache], ...)`. That clones
each base, calls the op on views of the clones, and returns the op's results followed by the clones.

Likewise, `add[grid](x, y, out)` becomes `triton_kernel_wrapper_functional(kwargs={...}, tensors_to_clone=["out"],
...)`. That launches the kernel on clones of the arguments which it may write, and returns those by name.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from fusile.torch_api.tracing import aten_name


def is_functional_call(node: Node) -> bool:
    """Return whether the node is such a call, of an operator that returns only single tensors of known sizes."""
    if getattr(node.target, "__name__", "") != "auto_functionalized_v2" or aten_name(node.args[0]) is None:
        return False
    is_plain = all(x is None or isinstance(x, torch.Tensor) for x in node.meta["val"])
    return is_plain and not node.meta.get("unbacked_bindings")


def bases(call: Any) -> list[Node]:
    return list(call.kwargs["_all_bases"])


def base_of(node: Any) -> tuple[Node, int] | None:
    """If the node is the new value of a base, return the call that makes it and the number of that base."""
    if node.target is not operator.getitem or not is_functional_call(call := node.args[0]):
        return None
    number = node.args[1] - (len(call.meta["val"]) - len(call.kwargs["_all_bases"]))
    return (call, number) if number >= 0 else None


def trace_in_place(call: Any, in_place: Container[int]) -> Graph:
    """Return a graph from the call's input nodes to its results, in which the op writes the `in_place` bases."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
    from torch.fx.experimental.proxy_tensor import make_fx

    cloned = tuple(number for number in range(len(bases(call))) if number not in in_place)

    def run(*given: Any) -> Any:
        kwargs: Any = torch.fx.map_arg(call.kwargs, dict(zip(call.all_input_nodes, given, strict=True)).__getitem__)
        return auto_functionalized_v2_dense(call.args[0], cloned, **kwargs)

    values = [node.meta["val"] for node in call.all_input_nodes]
    mode = bases(call)[0].meta["val"].fake_mode
    with mode, enable_python_dispatcher():
        # Tracing tells tensors apart by identity, and two nodes may hold the same one.
        distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in values]
        graph: Graph = make_fx(run)(*distinct).graph
    return graph


def is_functional_launch(node: Node) -> bool:
    """Return whether the node launches a Triton kernel on clones, and its results are only taken out by name."""
    is_launch = getattr(node.target, "__name__", "") == "triton_kernel_wrapper_functional"
    return is_launch and all(user.target is operator.getitem for user in node.users)


def written_arguments(launch: Any) -> dict[str, Node]:
    return {name: launch.kwargs["kwargs"][name] for name in launch.kwargs["tensors_to_clone"]}


def drop_clones(launch: Node) -> None:
    """Turn a functional launch into one that writes to its own arguments, and returns nothing."""
    from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

    launch.target = triton_kernel_wrapper_mutation
    launch.kwargs = {name: value for name, value in launch.kwargs.items() if name != "tensors_to_clone"}
    launch.meta["val"] = None
