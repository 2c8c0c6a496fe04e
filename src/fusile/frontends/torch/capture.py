"""Traces Dynamo's graph to ATen graphs, and runs the ATen passes on them in order.

The result is one graph for inference, or else a forward and a backward graph. In the second case, AOTAutograd first
traces one *joint* graph with both passes, which its min-cut partitioner then splits by choosing the tensors to save.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import SymInt
from torch.fx import Graph, GraphModule

from fusile.frontends.reproducer import reported
from fusile.frontends.torch.associative_scan import write_scan
from fusile.frontends.torch.attention.constant_masks import ConstantMasks
from fusile.frontends.torch.attention.copies import remove_copies
from fusile.frontends.torch.attention.exact_delta import widen_results_for_bias_gradients
from fusile.frontends.torch.attention.flex import write_flex
from fusile.frontends.torch.attention.library_calls import remove_copies_around_library_calls
from fusile.frontends.torch.attention.ordering import scatter_after_mixing
from fusile.frontends.torch.attention.saving import save_no_scores
from fusile.frontends.torch.attention.scales import move_scales_to_scores
from fusile.frontends.torch.attention.sdpa import write_sdpa
from fusile.frontends.torch.attention.written.rewriting import rewrite_written_attention
from fusile.frontends.torch.control_flow import body_graphs
from fusile.frontends.torch.decompose.decompositions import decompositions
from fusile.frontends.torch.fallback import compile_or_run_through_aten
from fusile.frontends.torch.large_results import partition_without_large_results
from fusile.frontends.torch.passes.class_sums import use_known_class_sums
from fusile.frontends.torch.passes.complex_numbers import split_complex_numbers
from fusile.frontends.torch.passes.cse import eliminate_common_subexpressions
from fusile.frontends.torch.passes.expansions import expand_custom_ops
from fusile.frontends.torch.passes.flipped_scans import save_scans_unflipped
from fusile.frontends.torch.passes.integer_guards import guard_integers
from fusile.frontends.torch.passes.permutations import gather_instead_of_scattering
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
from fusile.frontends.torch.passes.window_saving import recompute_short_convolutions, save_less_for_windows
from fusile.frontends.torch.regions.inlining import inline_regions
from fusile.frontends.torch.unused_outputs import BackwardVersions, has_large_tangents
from fusile.frontends.torch.workarounds.changed_inputs import return_views_of_inputs, save_old_values
from fusile.frontends.torch.workarounds.hidden_randomness import find_repeatable_ops, save_unrepeatable_ops
from fusile.frontends.torch.workarounds.input_guards import InputAssumptions, InputGuard
from fusile.host.program import BoxedFunction
from fusile.options import Options
from fusile.torch_api.aot import aot_compile
from fusile.torch_api.partitioning import returned_values
from fusile.torch_api.patches.aliased_inputs import restore_size_symbols
from fusile.torch_api.patches.attention import AttentionCalls

if TYPE_CHECKING:
    from fusile.torch_api.saving.wrappers import Wrappers

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Compiler = Callable[[str, GraphModule], BoxedFunction]


@dataclass(frozen=True)
class Captured:
    """A `Captured` is a compiled function, with the two records from which `run` can be made again."""

    run: Callable[..., Any]
    wrappers: "Wrappers"
    guard: InputGuard | None
    results: list[Any]  # These are the traced values of its results.

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs)


def capture(compiler: Compiler, options: Options, lazy_backward: bool) -> Callable[[GraphModule, list[Any]], Captured]:
    """Return a backend that hands each ATen graph, with its kind, to `compiler`."""

    def fusile(gm: GraphModule, example_inputs: list[Any]) -> Captured:
        table = decompositions(options)
        fix_partition = reported(options)(save_old_values)
        assumptions = InputAssumptions()
        with reported(options):
            inline_regions(gm)
            restore_size_symbols(gm, example_inputs)
            repeatable = find_repeatable_ops(gm, example_inputs)
        results: list[Any] = []
        compile_one = partial(compile_kind, assumptions, results)
        prepare = partial(prepare_joint, assumptions, repeatable)
        run, wrappers = aot_compile(
            gm,
            example_inputs,
            compile_one,
            table,
            prepare,
            reported(options)(partial(partition_without_large_results, options)),
            fix_partition,
            assumptions.changes,
            has_large_tangents,
            AttentionCalls(partial(write_sdpa, options, ConstantMasks()), partial(write_flex, options)),
            write_scan,
        )
        with reported(options):
            guard = assumptions.guard(gm, example_inputs)
        return Captured(guard.wrap(run, gm) if guard else run, wrappers, guard, results)

    def compile_kind(assumptions: InputAssumptions, results: list[Any], kind: str, gm: GraphModule) -> BoxedFunction:
        """Compile a graph now, unless it is a backward graph, which waits for its first call if it can."""
        if kind != "backward":
            results[:] = returned_values(gm.graph)
        if kind == "inference":
            prepare_inference(assumptions, gm.graph)
        if kind != "backward":
            return _compile_graph(compiler, options, kind, gm)
        versions = BackwardVersions(gm, partial(_compile_backward, compiler, options))
        # A graph with dynamic sizes gets better kernels while guards can still be added.
        is_dynamic = any(isinstance(x.meta.get("val"), SymInt) for x in gm.graph.find_nodes(op="placeholder"))
        if not lazy_backward or (is_dynamic and not has_large_tangents(gm.graph)):
            versions.version()
        return versions

    @reported(options)
    def prepare_joint(assumptions: InputAssumptions, repeatable: set[str], graph: Graph) -> None:
        """Run the passes that must precede the partitioner, because they change what it saves."""
        assumptions.note(graph)
        save_unrepeatable_ops(graph, repeatable)
        ease_recomputation(graph, options)
        save_less_for_windows(graph, options)
        save_scans_unflipped(graph)
        _rewrite(graph, options)
        eliminate_common_subexpressions(graph)
        preserve_ties(graph)
        recompute_short_convolutions(graph, options)
        scatter_after_mixing(graph)
        save_no_scores(graph)

    @reported(options)
    def prepare_inference(assumptions: InputAssumptions, graph: Graph) -> None:
        """An inference graph had no joint graph, so it gets those rewrites here."""
        assumptions.note(graph)
        _rewrite(graph, options)
        if compares_computed_values(graph):
            eliminate_common_subexpressions(graph)

    return fusile


def _compile_backward(compiler: Compiler, options: Options, gm: GraphModule) -> BoxedFunction:
    """Compile a backward graph. It needs its own fallback, as this may run after the backend has returned."""
    return compile_or_run_through_aten(partial(_compile_graph, compiler, options, "backward", gm), gm, options)


def _compile_graph(compiler: Compiler, options: Options, kind: str, gm: GraphModule) -> BoxedFunction:
    """Run the remaining passes and compile."""
    with reported(options):
        write_in_place(gm.graph, options)
        fill_constant_scalars(gm)
        expand_custom_ops(gm.graph, options)
        return compiler(kind, gm)


def _rewrite(graph: Graph, options: Options) -> None:
    """Turn ops that would run as calls into ones that fuse. Unlike a rule, these passes see several ops at once."""
    for each in (graph, *body_graphs(graph)):
        guard_integers(each)
    return_views_of_inputs(graph)
    make_ranges_on_the_device(graph)
    draw_seeds(graph, options)
    split_complex_numbers(graph, options)
    compare_instead_of_scattering(graph, options)
    gather_instead_of_scattering(graph, options)
    use_known_class_sums(graph)
    drop_unused_positions(graph, options)
    drop_empty_parts(graph)
    graph.eliminate_dead_code()
    rewrite_written_attention(graph, options)
    move_scales_to_scores(graph)
    remove_copies(graph)
    widen_results_for_bias_gradients(graph)
    remove_copies_around_library_calls(graph)
