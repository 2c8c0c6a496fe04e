"""Provides the fallback for a whole graph. Outside strict mode, one that cannot be compiled runs without Fusile."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.errors import ToolchainError
from fusile.frontends.torch.origins import origin_of
from fusile.host.program import BoxedFunction
from fusile.options import Options
from fusile.torch_api import tracing
from fusile.torch_api.untraced import run_untraced

Function = Callable[..., Any]


def compile_or_run_in_eager(build: Callable[[], Function], gm: GraphModule, options: Options) -> Function:
    """Compile Dynamo's graph with `build`, or else return a function that runs it as eager would.

    The failure may be the user's own error, which tracing has met early. Eager then raises it in its usual place.
    """
    compiled = _attempt(build, gm, options, "this function", "It runs in eager")
    return compiled or (lambda *inputs: run_untraced(gm, inputs))


def compile_or_run_through_aten(build: Callable[[], BoxedFunction], gm: GraphModule, options: Options) -> BoxedFunction:
    """Compile a backward graph with `build`, or else return a function that calls its ATen ops one by one.

    It cannot fall back to eager, because the compiled forward pass may have run already.
    """

    def through_aten(arguments: list[Any]) -> list[Any]:
        return list(torch.fx.Interpreter(gm).boxed_run(arguments))

    return _attempt(build, gm, options, "the backward pass of this function", "It runs through ATen") or through_aten


def _attempt(
    build: Callable[[], Function], gm: GraphModule, options: Options, what: str, outcome: str
) -> Function | None:
    """Call `build`. If it fails, warn, undo whatever it did to the graph, and return None."""
    if options.strict:
        return build()
    originals = {module: copy.deepcopy(module.graph) for module in gm.modules() if isinstance(module, GraphModule)}
    try:
        return build()
    except (ToolchainError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if tracing.is_signal_to_dynamo(error):
            raise
        reason = f"{type(error).__name__}: {error}".rstrip()
    for module, graph in originals.items():
        tracing.forget_real_inputs(graph)
        module.graph = graph
    line = next(filter(None, (origin_of(node).line for node in gm.graph.nodes)), "")
    warnings.warn(
        f"Fusile could not compile {what}:\n  {line}\n{reason}\n{outcome} instead, slowly. FUSILE_STRICT=1 raises.",
        stacklevel=1,
    )
    return None
