"""Looks behind the tensors that a function is given while AOTAutograd traces it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusile.torch_api.tracing import example_size


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Suspend the trace, so that ops run on real tensors and are not recorded."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def dry_run(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call a function at the example sizes without recording it, for its errors and the strides of its result."""
    from torch.utils._python_dispatch import _disable_current_modes

    def blank(x: Tensor) -> Tensor:
        shape, strides = ([example_size(n) for n in sizes] for sizes in (x.shape, x.stride()))
        like = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        return like.requires_grad_(x.requires_grad)

    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    save_nothing = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)  # A checkpoint counts saves.
    with _disable_current_modes(), fake_mode, torch._C.DisableTorchFunction(), save_nothing:
        return function(*(blank(x) if isinstance(x, Tensor) else x for x in args), **kwargs)


def node_of(x: Any) -> Node | None:
    """Return the node that computes the tensor's present value, or None in a pass that records no graph."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    slot: Any = None if mode is None else get_proxy_slot(x.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def constant_of(node: Node) -> Any:
    """Return the value of a `get_attr` node of the graph that is being recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return getattr(mode.tracer.root, str(node.target))
