"""Runs AOTAutograd, which traces Dynamo's graphs to ATen graphs.

It takes seconds to import, so it loads on first use.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fusile.torch_api.patches.aliased_inputs import Changes, inputs_apart
from fusile.torch_api.patches.associative_scan import Scanner, scans_written_by
from fusile.torch_api.patches.attention import AttentionCalls
from fusile.torch_api.patches.backward_autocast import BackwardAutocast
from fusile.torch_api.patches.cumprod import cumprod_gradient
from fusile.torch_api.patches.fusible_ops import fusible_ops
from fusile.torch_api.patches.gradient_writes import GradientWrites
from fusile.torch_api.patches.input_copies import copies_with_gaps
from fusile.torch_api.patches.mechanism import Patch, applied, setting
from fusile.torch_api.patches.nested_compiles import only_the_outermost_compile
from fusile.torch_api.patches.python_kernels import python_kernels
from fusile.torch_api.patches.resampling import resamples, whole_resampling
from fusile.torch_api.patches.saved_randoms import saved_randoms
from fusile.torch_api.patches.tangent_strides import order_tangents_in_graph, permuted_tangents, tangents_like_results
from fusile.torch_api.tracing import example_of, is_dense, may_alias

if TYPE_CHECKING:
    from fusile.torch_api.saving.wrappers import Wrappers

Halves = tuple[torch.fx.GraphModule, torch.fx.GraphModule]  # These are the forward graph and the backward graph.


def aot_compile(
    gm: torch.fx.GraphModule,
    example_inputs: list[Any],
    compiler: Callable[[str, torch.fx.GraphModule], Callable[[list[Any]], list[Any]]],
    decompositions: Mapping[Any, Callable[..., Any]],
    prepare_joint: Callable[[torch.fx.Graph], None],
    choose_partition: Callable[[torch.fx.Graph, Callable[[], Halves]], Halves],
    fix_partition: Callable[[torch.fx.Graph, torch.fx.Graph, int], None],
    changes: Changes,
    accepts_missing_tangents: Callable[[torch.fx.Graph], bool],
    attention: AttentionCalls,
    write_scan: Scanner,
) -> tuple[Callable[..., Any], "Wrappers"]:
    """Trace `gm` to ATen graphs, and hand each to `compiler` with its kind, outside fake mode.

    Return the function to call, and a record from which that function can be made again without tracing.

    `prepare_joint` edits the joint graph before it is partitioned, and `fix_partition` edits the two graphs after.
    `choose_partition` is given the joint graph and the partitioner, which it may run more than once.
    The inputs that the function changes are noted in `changes`. If `accepts_missing_tangents` holds for the backward
    graph, it is called with a `MissingTangent` for each unused output, where it would otherwise get zeros.
    `attention` is given each call of PyTorch's attention, and `write_scan` each `associative_scan`.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    from fusile.torch_api.saving.wrappers import WrappedGraph, Wrappers

    user_results = 0  # these come first among a forward graph's results; the rest are saved for the backward
    has_gradients = False
    traced_backward: torch.fx.GraphModule | None = None  # AOTAutograd keeps this one, and `compiler` gets a copy
    backward_autocast, gradient_writes = BackwardAutocast(), GradientWrites()
    is_plain, count = _is_plain_call(example_inputs), len(example_inputs)  # the closures must not keep those alive
    wrappers = Wrappers(is_under_autocast=torch._C._is_any_autocast_enabled())

    def compiler_of(kind: str) -> Callable[..., Any]:
        def compile_graph(graph: torch.fx.GraphModule, _: Any) -> Callable[[list[Any]], list[Any]]:
            orders = permuted_tangents(graph) if kind == "backward" else {}
            with outside_fake_mode():
                run = compiler(kind, graph)
            _donate_nothing()
            results: Any = graph.graph.output_node().args[0]
            seen = results[: {"forward": user_results, "backward": 0}.get(kind)]
            exposed = [i for i, node in enumerate(seen) if isinstance(node, torch.fx.Node) and may_alias(node.target)]
            inputs = graph.graph.find_nodes(op="placeholder") if kind == "backward" else ()
            gradients = [i for i, node in enumerate(inputs) if node.name.startswith("tangents")]
            wrapped = WrappedGraph(run, kind == "backward", exposed, gradients, orders)
            if kind == "backward":
                assert traced_backward is not None
                order_tangents_in_graph(traced_backward, orders)
                wrappers.backward = wrapped
            else:
                wrappers.forward = wrapped
                wrappers.are_needless = kind == "inference" and is_plain and _needs_no_wrapper(graph, count)
            return wrapped

        return compile_graph

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal user_results, has_gradients, traced_backward
        user_results = kwargs["num_fwd_outputs"]
        results: Any = joint.graph.output_node().args[0]
        has_gradients = any(gradient is not None for gradient in results[user_results:])
        backward_autocast.check(joint.graph)
        gradient_writes.check(joint.graph)
        prepare_joint(joint.graph)
        min_cut = partial(min_cut_rematerialization_partition, joint, *args, **kwargs)
        forward, backward = choose_partition(joint.graph, min_cut)
        fix_partition(forward.graph, backward.graph, user_results)
        wrappers.tangents_may_be_missing = accepts_missing_tangents(backward.graph)
        traced_backward = backward
        return forward, backward

    trace = aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        inference_compiler=compiler_of("inference"),
        decompositions=dict(decompositions),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )

    def trace_with_patches() -> Callable[..., Any]:
        patches = _patches(gm, changes, attention, backward_autocast, gradient_writes, lambda: has_gradients)
        patches.append(scans_written_by(write_scan))
        with applied(*patches, *wrappers.recording()) as scope:
            traced: Callable[..., Any] = trace(gm, example_inputs)
        scope.require_use()
        return traced

    wrapped = backward_autocast.trace(trace_with_patches)
    return wrappers.rebuilt() if wrappers.are_needless else wrapped, wrappers


def outside_fake_mode() -> AbstractContextManager[Any]:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def _patches(
    gm: torch.fx.GraphModule,
    changes: Changes,
    attention: AttentionCalls,
    backward_autocast: BackwardAutocast,
    gradient_writes: GradientWrites,
    has_backward: Callable[[], bool],
) -> list[Patch]:
    """List all that is changed in PyTorch while it traces `gm`. `has_backward` can be asked only afterwards."""
    from torch._functorch import config

    patches = [
        only_the_outermost_compile(),
        inputs_apart(changes),
        copies_with_gaps(has_backward),
        backward_autocast.patch(has_backward),
        gradient_writes.patch(has_backward),
        *saved_randoms(has_backward),
        fusible_ops(),
        *python_kernels({**whole_resampling(), **cumprod_gradient(), **attention.kernels()}, partial(resamples, gm)),
        *attention.patches(),
        # AOTAutogradCache's key ignores the backend. It skips plain functions like ours unless it is forced.
        setting(config, "force_autograd_cache", False),
        # The compiler is handed the backward graph at once, and decides for itself when to compile it.
        setting(config, "force_non_lazy_backward_lowering", True),
        setting(config, "cse", False, has_backward),  # `prepare_joint` sees to that
    ]
    # Without this, the gradient of a transposed result is copied to make it contiguous. With it, PyTorch 2.11
    # expects the gradient of an expanded result to overlap too. Only speed depends on whether PyTorch reads it.
    if _results_are_dense(gm):
        patches.append(setting(config, "guess_tangent_strides_as_outputs", True, is_needed=lambda: False))
        patches.append(tangents_like_results())
    return patches


def _donate_nothing() -> None:
    """Tell AOTAutograd that no kernel overwrites a saved tensor. Otherwise it may refuse `retain_graph`."""
    context = torch._guards.TracingContext.try_get()
    if context and context.fw_metadata and (donated := context.fw_metadata.bw_donated_idxs):
        donated.clear()


def _is_plain_call(inputs: list[Any]) -> bool:
    """Return whether ATen ops on these inputs need neither autograd nor autocast turned off."""
    tracked = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    ordinary = all(type(x) in (torch.Tensor, torch.nn.Parameter, int, torch.SymInt) for x in inputs)
    return ordinary and not tracked and not torch._C._is_any_autocast_enabled()


def _needs_no_wrapper(gm: torch.fx.GraphModule, inputs: int) -> bool:
    """Return whether AOTAutograd's wrappers would only pass everything on. They take much of a small call's time."""
    context = torch._guards.TracingContext.try_get()
    if context is None or (about := context.fw_metadata) is None or context.params_flat:
        return False
    results: Any = gm.graph.output_node().args[0]
    return (
        (len(gm.graph.find_nodes(op="placeholder")), len(results)) == (inputs, len(about.output_info))
        and not any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in about.input_info)
        and all(x.output_type.name == "non_alias" and not x.dynamic_dims for x in about.output_info)
        and all(type(x).__name__ == "PlainTensorMeta" for x in about.subclass_fw_graph_out_meta)
        and about.grad_enabled_mutation is None
        and not about.tokens
    )


def _results_are_dense(gm: torch.fx.GraphModule) -> bool:
    results = (example_of(node) for node in gm.graph.output_node().all_input_nodes)
    return all(is_dense(t) for t in results if isinstance(t, torch.Tensor))
