"""Hands each call of `associative_scan` to Fusile, before autograd sees it.

PyTorch's own gradient stores a T x T matrix for each scan of length T. It also differentiates each leaf of the state as
if the others did not depend on it, which is wrong for a linear recurrence.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fusile.torch_api.patches.mechanism import Hook, Patch

Combine = Callable[..., Sequence[torch.Tensor]]
Scanner = Callable[[Combine, Sequence[torch.Tensor], Sequence[Any]], Sequence[torch.Tensor]]


def scans_written_by(write: Scanner) -> Patch:
    """Return a patch that hands each scan to `write`, which may call `scan` for the higher-order op itself."""
    from torch._higher_order_ops.associative_scan import AssociativeScanOp

    is_writing = False  # The op calls itself again at each level of dispatch.

    def call(original: Callable[..., Any], op: Any, combine: Combine, xs: Any, additional_inputs: Any) -> Any:
        nonlocal is_writing
        if is_writing:
            return original(op, combine, xs, additional_inputs)
        is_writing = True
        try:
            with _outside_checkpoint_modes():
                return tuple(write(combine, xs, additional_inputs))
        finally:
            is_writing = False

    # Most graphs have no scan. If PyTorch went around this patch, a scan's gradient would be the one of eager.
    return Hook(AssociativeScanOp, "__call__", call, is_needed=lambda: False)


@contextmanager
def _outside_checkpoint_modes() -> Iterator[None]:
    """Suspend the dispatch modes by which a checkpoint marks its ops, since they refuse higher-order ones."""
    from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    with ExitStack() as stack:
        while isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode):
            stack.enter_context(_pop_mode_temporarily())
        yield


def scan(combine: Combine, xs: Sequence[torch.Tensor], captured: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Scan along the first axis, as one higher-order op."""
    from torch._higher_order_ops.associative_scan import associative_scan_op

    results: Sequence[torch.Tensor] = associative_scan_op(combine, list(xs), tuple(captured))
    return results


def scan_in_steps(combine: Combine, xs: Sequence[torch.Tensor], captured: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Scan along the first axis as eager does, in a logarithmic number of steps that are ordinary ATen ops."""
    from torch._higher_order_ops.associative_scan import generic_associative_scan

    results: Sequence[torch.Tensor] = generic_associative_scan(combine, list(xs), additional_inputs=tuple(captured))  # type: ignore[no-untyped-call]
    return results


def has_views(combine: Combine, xs: Sequence[torch.Tensor], captured: Sequence[Any]) -> bool:
    """Return whether `combine` rearranges elements. Apart from views, Dynamo allows it only elementwise ops."""
    from torch._higher_order_ops.utils import materialize_as_graph
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing(), torch.no_grad():
        slices = [x[0].clone() for x in (*xs, *xs)]
        graph = materialize_as_graph(combine, (*slices, *captured)).graph
    unmoved = torch.ops.aten.detach.default, torch.ops.aten.alias.default
    return any(getattr(node.target, "is_view", False) and node.target not in unmoved for node in graph.nodes)
