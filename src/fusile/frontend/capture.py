"""Dynamo's graph becomes ATen graphs: one for inference, or a forward and a backward one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule

from fusile.frontend.changed_inputs import return_views_of_inputs, save_old_values
from fusile.frontend.class_sums import use_known_class_sums
from fusile.frontend.decompositions import decompositions
from fusile.frontend.fallback import compile_or_run_through_aten
from fusile.frontend.input_places import Places
from fusile.frontend.integer_guards import guard_integers
from fusile.frontend.mutations import write_in_place
from fusile.frontend.randoms import draw_seeds
from fusile.frontend.regions import inline_regions
from fusile.frontend.reproducer import reported
from fusile.frontend.rewrites import (
    drop_empty_parts,
    drop_unused_positions,
    ease_recomputation,
    fill_constant_scalars,
    make_ranges_on_the_device,
)
from fusile.frontend.scatters import compare_instead_of_scattering
from fusile.frontend.sharing import share_equal_nodes
from fusile.frontend.ties import compares_computed_values, preserve_ties
from fusile.frontend.window_saving import save_less_for_windows
from fusile.host.program import Run
from fusile.options import Options
from fusile.torch_api.aot import aot_compile
from fusile.torch_api.patches.aliased_inputs import restore_size_symbols

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def capture(compiler: Callable[[str, GraphModule], Run], options: Options, lazy_backward: bool) -> Backend:
    """A backend that hands each ATen graph, with its kind, to `compiler`."""

    def fusile(gm: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        table = decompositions(options)
        mend_passes = reported(options)(save_old_values)
        places = Places()
        compile_one, prepare = partial(compile_or_fall_back, places), partial(prepare_joint, places)
        with reported(options):
            inline_regions(gm)
            restore_size_symbols(gm, example_inputs)
        run = aot_compile(gm, example_inputs, compile_one, table, prepare, mend_passes, lazy_backward, places.changes)
        with reported(options):
            return places.guarded(run, gm, example_inputs)

    def compile_or_fall_back(places: Places, kind: str, gm: GraphModule) -> Run:
        """A backward graph needs a safety net of its own, since it may be compiled after the backend has returned."""
        build = partial(compile_graph, places, kind, gm)
        return compile_or_run_through_aten(build, gm, options) if kind == "backward" else build()

    @reported(options)
    def prepare_joint(places: Places, graph: Graph) -> None:
        places.note(graph)
        ease_recomputation(graph)
        save_less_for_windows(graph, options)
        _rewrite(graph, options)
        share_equal_nodes(graph)
        preserve_ties(graph)

    @reported(options)
    def compile_graph(places: Places, kind: str, gm: GraphModule) -> Run:
        if kind == "inference":
            places.note(gm.graph)
            _rewrite(gm.graph, options)
            if compares_computed_values(gm.graph):
                share_equal_nodes(gm.graph)
        write_in_place(gm.graph, options)
        fill_constant_scalars(gm)
        return compiler(kind, gm)

    return fusile


def _rewrite(graph: Graph, options: Options) -> None:
    """Turn ops that would run as calls into ones that fuse. This needs more than one op in view."""
    guard_integers(graph)
    return_views_of_inputs(graph)
    make_ranges_on_the_device(graph)
    draw_seeds(graph, options)
    compare_instead_of_scattering(graph, options)
    use_known_class_sums(graph)
    drop_unused_positions(graph, options)
    drop_empty_parts(graph)
    graph.eliminate_dead_code()
