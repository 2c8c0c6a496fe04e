"""Runs Dynamo's graph as eager would run the function."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fusile.torch_api.tracing import example_size

_editing = threading.Lock()


def _graph_modules(gm: GraphModule) -> list[GraphModule]:
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def _restore_checkpoints(gm: GraphModule) -> None:
    """Replace Dynamo's checkpoint op by eager's, since Dynamo's would draw other random numbers when recomputing."""
    tagged = torch.ops.higher_order.tag_activation_checkpoint
    for module in _graph_modules(gm):
        for node in module.graph.find_nodes(op="call_function", target=tagged):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(checkpoint, node.args, {"use_reentrant": False}))
            module.graph.erase_node(node)
            module.recompile()


def run_untraced(gm: GraphModule, inputs: Sequence[Any]) -> Any:
    with _editing:
        _restore_checkpoints(gm)
    return _run(gm, inputs)


def _run(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    is_recording = torch.is_grad_enabled()
    autocasts = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    try:
        return function(*inputs)
    except BaseException:  # the graph leaves a `with` block by a call, which an error skips
        torch.set_grad_enabled(is_recording)
        for kind, was_enabled in autocasts.items():
            torch.set_autocast_enabled(kind, was_enabled)
        raise


def acts_beyond_its_tensors(nodes: Sequence[Node], inputs: Sequence[Any]) -> bool:
    """Return whether an extra run on copies could be noticed, because the graph communicates, prints or has hooks."""
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor | list)):
        return True
    modules = (str(getattr(node.target, "__module__", "")) for node in nodes)
    talks = any(word in module for module in modules for word in ("c10d", "distributed", "external_utils"))
    return talks or any(getattr(node.target, "__name__", "") == "print" for node in nodes)


def checkpointed_bodies(gm: GraphModule) -> Iterator[GraphModule]:
    """Yield the subgraphs of Dynamo's graph that a checkpoint wraps."""
    tagged = torch.ops.higher_order.tag_activation_checkpoint
    for module in _graph_modules(gm):
        for node in module.graph.find_nodes(op="call_function", target=tagged):
            yield getattr(module, node.args[0].target)


def run_on_copies(gm: GraphModule, inputs: Sequence[Any], copies_parameters: bool = True) -> bool:
    """Run a graph on copies of its inputs, and return whether it ran to its end without an error.

    Its tensors, the random generators and the grad mode stay as they were. A graph that writes no parameter needs no
    copies of those.
    """
    held = dict((*gm.named_parameters(), *gm.named_buffers()))
    originals = [*inputs, *held.values()]
    values = [x.detach() if isinstance(x, torch.Tensor) else example_size(x) for x in originals]
    pairs = zip(originals, values, strict=True)
    uncopied = {id(t): t for x, t in pairs if isinstance(x, torch.nn.Parameter) and not copies_parameters}
    gpus = {t.device for t in values if isinstance(t, torch.Tensor) and t.is_cuda}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gpus.add(torch.device("cuda", torch.cuda.current_device()))
    # An error is either the function's own, which its real call will raise, or a lack of memory for the copies.
    with suppress(Exception), torch.random.fork_rng(gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
        values = copy.deepcopy(values, uncopied)
        given, held = values[: len(inputs)], dict(zip(held, values[len(inputs) :], strict=True))
        _run(lambda *copies: torch.func.functional_call(gm, held, copies), given)
        return True
    return False
