"""Traces Dynamo's graph to ATen graphs, and runs the ATen passes on them in order.

The result is one graph for inference, or else a forward and a backward graph. In the second case, AOTAutograd first
traces one *joint* graph with both passes, which its min-cut partitioner then splits by choosing the tensors to save.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule

from fusile.frontends.reproducer import reported
from fusile.frontends.torch.attention.constant_masks import ConstantMasks
from fusile.frontends.torch.attention.copies import remove_copies
from fusile.frontends.torch.attention.flex import write_flex
from fusile.frontends.torch.attention.saving import save_no_scores
from fusile.frontends.torch.attention.sdpa import write_sdpa
from fusile.frontends.torch.attention.written.rewriting import rewrite_written_attention
from fusile.frontends.torch.decompose.decompositions import decompositions
from fusile.frontends.torch.fallback import compile_or_run_through_aten
from fusile.frontends.torch.large_results import partition_without_large_results
from fusile.frontends.torch.passes.class_sums import use_known_class_sums
from fusile.frontends.torch.passes.cse import eliminate_common_subexpressions
from fusile.frontends.torch.passes.expansions import expand_custom_ops
from fusile.frontends.torch.passes.integer_guards import guard_integers
from fusile.frontends.torch.passes.randoms import draw_seeds
from fusile.frontends.torch.passes.reinplace import write_in_place
from fusile.frontends.torch.passes.rewrites import (
    drop_empty_parts,
    drop_unused_positions,
    ease_recomputation,
    fill_constant_scalars,
    make_ranges_on_the_device,
)
from fusile.frontends.torch.passes.scatters import compare_instead_of_scattering
from fusile.frontends.torch.passes.ties import compares_computed_values, preserve_ties
from fusile.frontends.torch.passes.window_saving import save_less_for_windows
from fusile.frontends.torch.unused_outputs import BackwardVersions, has_large_tangents
from fusile.frontends.torch.workarounds.changed_inputs import return_views_of_inputs, save_old_values
from fusile.frontends.torch.workarounds.hidden_randomness import find_repeatable_ops, save_unrepeatable_ops
from fusile.frontends.torch.workarounds.input_guards import InputAssumptions
from fusile.frontends.torch.workarounds.regions import inline_regions
from fusile.host.program import BoxedFunction
from fusile.options import Options
from fusile.torch_api.aot import aot_compile
from fusile.torch_api.patches.aliased_inputs import restore_size_symbols
from fusile.torch_api.patches.attention import AttentionCalls

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def capture(compiler: Callable[[str, GraphModule], BoxedFunction], options: Options, lazy_backward: bool) -> Backend:
    """Return a backend that hands each ATen graph, with its kind, to `compiler`."""

    def fusile(gm: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        table = decompositions(options)
        fix_partition = reported(options)(save_old_values)
        assumptions = InputAssumptions()
        with reported(options):
            inline_regions(gm)
            restore_size_symbols(gm, example_inputs)
            repeatable = find_repeatable_ops(gm, example_inputs)
        compile_one = partial(compile_kind, assumptions)
        prepare = partial(prepare_joint, assumptions, repeatable)
        run = aot_compile(
            gm,
            example_inputs,
            compile_one,
            table,
            prepare,
            reported(options)(partial(partition_without_large_results, options)),
            fix_partition,
            lazy_backward,
            assumptions.changes,
            has_large_tangents,
            AttentionCalls(partial(write_sdpa, options, ConstantMasks()), partial(write_flex, options)),
        )
        with reported(options):
            return assumptions.guarded(run, gm, example_inputs)

    def compile_kind(assumptions: InputAssumptions, kind: str, gm: GraphModule) -> BoxedFunction:
        """Compile a graph now, unless it is a backward graph that should wait to see which tangents it is given."""
        if kind != "backward":
            return compile_graph(assumptions, kind, gm)
        if not has_large_tangents(gm.graph):
            return compile_backward(assumptions, gm)
        versions = BackwardVersions(gm, partial(compile_backward, assumptions))
        if not lazy_backward:
            versions.version()
        return versions

    def compile_backward(assumptions: InputAssumptions, gm: GraphModule) -> BoxedFunction:
        """Compile a backward graph. It needs its own fallback, as this may run after the backend has returned."""
        return compile_or_run_through_aten(partial(compile_graph, assumptions, "backward", gm), gm, options)

    @reported(options)
    def prepare_joint(assumptions: InputAssumptions, repeatable: set[str], graph: Graph) -> None:
        """Run the passes that must precede the partitioner, because they change what it saves."""
        assumptions.note(graph)
        save_unrepeatable_ops(graph, repeatable)
        ease_recomputation(graph)
        save_less_for_windows(graph, options)
        _rewrite(graph, options)
        eliminate_common_subexpressions(graph)
        preserve_ties(graph)
        save_no_scores(graph)

    @reported(options)
    def compile_graph(assumptions: InputAssumptions, kind: str, gm: GraphModule) -> BoxedFunction:
        """Run the remaining passes and compile.

        An inference graph had no joint graph, so it gets those rewrites here.
        """
        if kind == "inference":
            assumptions.note(gm.graph)
            _rewrite(gm.graph, options)
            if compares_computed_values(gm.graph):
                eliminate_common_subexpressions(gm.graph)
        write_in_place(gm.graph, options)
        fill_constant_scalars(gm)
        expand_custom_ops(gm.graph)
        return compiler(kind, gm)

    return fusile


def _rewrite(graph: Graph, options: Options) -> None:
    """Turn ops that would run as calls into ones that fuse. Unlike a rule, these passes see several ops at once."""
    guard_integers(graph)
    return_views_of_inputs(graph)
    make_ranges_on_the_device(graph)
    draw_seeds(graph, options)
    compare_instead_of_scattering(graph, options)
    use_known_class_sums(graph)
    drop_unused_positions(graph, options)
    drop_empty_parts(graph)
    graph.eliminate_dead_code()
    rewrite_written_attention(graph, options)
    remove_copies(graph)
