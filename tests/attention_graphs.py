"""Traces attention as the backend does, and runs the ATen graphs op by op, which tests the frontend alone."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from support import ON_GPU, normal
from torch.nn.attention import flex_attention

from fusile.frontends.torch.capture import capture
from fusile.options import Options
from fusile.torch_api import tracing


def heads(batch, count, length, size, dtype=torch.bfloat16):
    """A [B, H, L, D] that lies in memory token by token, as in a model."""
    return normal(batch, length, count, size, dtype=dtype).transpose(1, 2)


@contextmanager
def allow_flex_on_the_cpu():
    """PyTorch refuses flex's gradients and largest scores on the CPU, though its eager form computes them."""
    lenient = mock.patch.multiple(flex_attention, _validate_device=_accept, _apply_kernel_options=_kernel_options)
    with nullcontext() if ON_GPU else lenient:
        yield


def _accept(*tensors):
    pass


def _kernel_options(query, key, value, return_lse, given, return_aux=None):
    return {"BACKEND": "AUTO", **(given or {})}


class Traced:
    """Calls `function` through its ATen graphs, and tells what those hold."""

    def __init__(self, function, dynamic=False, **options):
        self.graphs = []
        backend = capture(self._keep, Options.parse(options), lazy_backward=False)
        self.function = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *args):
        return self.function(*args)

    def _keep(self, kind, gm):
        self.graphs.append((kind, gm))
        return lambda arguments: list(torch.fx.Interpreter(gm).boxed_run(arguments))

    def _calls(self, prefix):
        modules = (module for _, gm in self.graphs for module in gm.modules())
        return [node for module in modules for node in module.graph.nodes if str(node.target).startswith(prefix)]

    def count(self, op):
        return len(self._calls(op))

    @property
    def library_calls(self):
        """The arguments of each call of the library's fused attention, by their names."""
        return [tracing.named_arguments(node) for node in self._calls("aten._scaled_dot_product")]

    @property
    def saved(self):
        graphs = (gm.graph for kind, gm in self.graphs if kind == "backward")
        values = (node.meta["val"] for graph in graphs for node in graph.find_nodes(op="placeholder"))
        return [value for value in values if isinstance(value, torch.Tensor)]

    def saves_shape(self, queries, keys, but=()):
        """Whether a saved tensor spans the queries and the keys, other than one that is the size of one of `but`."""
        allowed = {t.numel() for t in but}
        return any({queries, keys} <= set(t.shape) and t.numel() not in allowed for t in self.saved)
