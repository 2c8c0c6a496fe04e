"""Defines the `torch.compile` backend, which takes a graph from Dynamo and returns the function that runs it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch

from fusile.frame_stack import in_one_chunk
from fusile.frontends.reproducer import GraphReproducer, reported
from fusile.frontends.torch.capture import Backend, capture
from fusile.frontends.torch.compiled_graphs import GraphCompiler
from fusile.frontends.torch.fallback import compile_or_run_in_eager
from fusile.frontends.torch.origins import origin_of
from fusile.frontends.torch.regions.chain import compile_pieces
from fusile.frontends.torch.regions.floats import make_floats_constant
from fusile.frontends.torch.regions.pieces import cut_at_regions
from fusile.frontends.torch.saving.ahead_of_time import AheadOfTime
from fusile.frontends.torch.saving.function import SavedFunction
from fusile.frontends.torch.saving.graph_cache import CacheSlot
from fusile.frontends.torch.workarounds.dynamo_rewrites import rewrite_dynamo_graph
from fusile.frontends.torch.workarounds.eager_strides import checked_strides
from fusile.frontends.torch.workarounds.unsupported_patterns import find_unsupported_patterns, refuse_racing_updates
from fusile.gc_pause import gc_paused
from fusile.options import Options
from fusile.pipeline import Compiled
from fusile.torch_api.patches.dynamo_trace import decorate_traces
from fusile.torch_api.patches.gradient_writes import UntraceableGradientWriteError
from fusile.torch_api.patches.mechanism import warn_of_untested_pytorch
from fusile.torch_api.saving.shipping import is_ahead_of_time
from fusile.torch_api.tracing import skip_frame


def backend(
    gm: torch.fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `torch.compile(..., backend="fusile")` finds this through an entry point."""
    return make_backend(Options.parse(options, mode))(gm, example_inputs)


def _as_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that runs deep and makes many lasting objects, which each full collection would walk."""
    return in_one_chunk(gc_paused()(function))


# Dynamo's trace is most of a second process's first call, and it gains as much from this as Fusile's own compiler.
decorate_traces(backend, _as_compiler)


def make_backend(options: Options, observe: Callable[[str, Compiled], Compiled | None] | None = None) -> Backend:
    """Return a backend with these options.

    `observe` is shown each graph that is compiled, with its kind: "forward", "backward" or "inference". With an
    observer, a backward graph is compiled together with its forward graph, and nothing is taken from the graph cache.
    If the observer returns a graph, that one runs instead.
    """

    def compile_function(
        gm: torch.fx.GraphModule, example_inputs: list[Any], keep: Callable[[SavedFunction], None], ours: Options
    ) -> Callable[..., Any]:
        """Compile Dynamo's whole graph, unless it has a pattern that must run in eager. `keep` gets the saved form."""
        with reported(ours):
            make_floats_constant(gm)
            rewrite_dynamo_graph(gm)
            fault = next(find_unsupported_patterns(gm, example_inputs), None)
        if fault:
            _leave_to_eager(*fault)
        compiler = GraphCompiler(ours, observe)
        trace = capture(compiler, ours, lazy_backward=observe is None and not is_ahead_of_time())
        with reported(ours):
            # A CUDA graph of the whole function is quicker than one for each piece.
            pieces = None if ours.cuda_graphs else cut_at_regions(gm, example_inputs)
        with checked_strides(gm, example_inputs, _leave_to_eager):
            try:
                chain, parts = compile_pieces(gm, pieces, trace) if pieces else (None, [trace(gm, example_inputs)])
            except UntraceableGradientWriteError:
                last = gm.graph.output_node().all_input_nodes[0]
                _leave_to_eager(last, "has a backward formula which writes to its incoming gradient")
        if chain is None:
            keep(SavedFunction([parts[0].wrappers], None, parts[0].guard, compiler))
            return parts[0].run
        if not any(part.guard for part in parts):  # A piece's guard falls back on its graph, which is not saved.
            keep(SavedFunction([part.wrappers for part in parts], chain, None, compiler))
        return chain.bound([part.run for part in parts])

    @_as_compiler
    def fusile(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        warn_of_untested_pytorch()
        refuse_racing_updates(gm)
        reproducer = GraphReproducer.of(gm, options)
        ours = replace(options, reproduce=cache(reproducer.write))
        slot = None if observe or is_ahead_of_time() else CacheSlot.find(gm, example_inputs, ours)
        if slot and (loaded := slot.load(gm)):
            return loaded

        compiled: list[SavedFunction] = []  # This stays empty if the function cannot be saved.
        build = partial(compile_function, gm, example_inputs, compiled.append, ours)
        with slot.noting_restart() if slot else nullcontext():
            run = compile_or_run_in_eager(build, gm, options)
        if slot and compiled:
            slot.keep(compiled[0])
        if options.check:
            run = reproducer.watches(run)
        return AheadOfTime.of(run, compiled[0] if compiled else None, gm) if is_ahead_of_time() else run

    return fusile


def _leave_to_eager(node: torch.fx.Node, what: str) -> NoReturn:
    """Warn, and make Dynamo run this function in eager. `what` completes the words "a function that"."""
    reason = f"Fusile does not compile a function that {what}: PyTorch would trace that wrongly"
    outcome = "It runs in eager, and the functions that it calls are compiled"
    warnings.warn(f"{reason}. {outcome}.\n  {origin_of(node).line}", stacklevel=1)
    skip_frame(reason)
