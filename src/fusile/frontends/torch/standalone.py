"""Runs a function of tensors in generated kernels, outside `torch.compile`.

This is for the inside of a custom op, where autograd has already done its work. It needs neither Dynamo nor
AOTAutograd, so it has no recompile limit, and it works within a graph that another backend compiled. The rows of the
first argument are dynamic, and all other sizes are static.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusile.frame_stack import in_one_chunk
from fusile.frontends.torch.fallback import compile_or_run_in_eager
from fusile.frontends.torch.translate.graph import translate
from fusile.gc_pause import gc_paused
from fusile.ir.ops import leaves
from fusile.options import Options
from fusile.pipeline import compile_fusion
from fusile.targets.cuda.driver import OLDEST_CAPABILITY
from fusile.torch_api import tensor_code

Program = Callable[..., Sequence[Tensor]]

# For each kind of call, these are its programs, each with the test of the row counts that it was compiled for.
_compiled: dict[Hashable, list[tuple[Callable[[int], bool], Program]]] = {}


def has_kernels(x: Tensor) -> bool:
    """Return whether `x` is a tensor with elements, on a GPU that Fusile generates kernels for."""
    return x.is_cuda and x.numel() > 0 and _is_supported(x.device)


@cache
def _is_supported(device: torch.device) -> bool:
    return torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= OLDEST_CAPABILITY


def run(fn: Callable[..., Tensor], arguments: Sequence[Any], size_class: Hashable) -> Tensor:
    """Return `fn(options, *arguments)`. Calls share a program only if their `size_class` is the same."""
    first, *others = leaves(arguments)
    described = ((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in others)
    programs = _compiled.setdefault((fn, size_class, first.shape[1:], first.dtype, first.device, *described), [])
    program = next((program for admits, program in programs if admits(first.shape[0])), None)
    if program is None:
        admits, program = _compile(fn, arguments)
        programs.append((cache(admits), program))
    return program(*(x.contiguous() for x in (first, *others) if isinstance(x, Tensor)))[0]


@in_one_chunk
def _compile(fn: Callable[..., Tensor], arguments: Sequence[Any]) -> tuple[Callable[[int], bool], Program]:
    with tensor_code.compile_lock(), gc_paused():
        options, fakes = Options.parse(), tensor_code.DynamicRows(arguments)
        graph = tensor_code.trace(partial(fn, options), fakes.arguments)
        program = compile_or_run_in_eager(partial(_generate, graph, options), graph, options)
        return fakes.guard(), program


def _generate(graph: torch.fx.GraphModule, options: Options) -> Program:
    options.show("aten", graph.graph)
    compiled = compile_fusion(*translate(graph, options), options)
    return lambda *tensors: compiled.run(list(tensors))
