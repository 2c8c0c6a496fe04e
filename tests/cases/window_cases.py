"""What the tests of pooling, resampling and padding share."""

import torch
from cases.reference_backend import EMULATOR, calls
from support import DEVICE, compile_traced, many
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call


def ties(*shape, device=DEVICE):
    """Few distinct values, with NaNs. The first plane is all minus infinity."""
    values = torch.tensor([-torch.inf, -torch.inf, -1, 0, 0, 1, 1, 2, 2, 2, 3, torch.nan])
    x = values[torch.randint(len(values), shape)]
    x[(0,) * min(len(shape) - 2, 2)] = -torch.inf
    return x.to(device)


def with_gradient(fn):
    """`fn`'s results, and the gradient of its input for a fixed gradient of the first."""

    def both(x):
        x = x.clone().requires_grad_()
        results = many(fn(x))
        seed = (torch.arange(results[0].numel(), device=x.device) % 13 - 5).view(results[0].shape).to(x.dtype)
        return *(y.detach() for y in results), *torch.autograd.grad(results[0], x, seed)

    return both


def _compare(results, fn, x):
    for k, (got, want) in enumerate(zip(results, many(fn(x)), strict=True)):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, k=k: f"result {k}: {text}")
    return results


def by_reference(fn, x, dynamic=False):
    """Checks the reference meaning of `fn`, which must hold no call."""
    graph = make_fx(lambda x: many(fn(x)), tracing_mode="symbolic" if dynamic else "fake")(x)
    fusion, _ = translate(graph, EMULATOR)
    fusion.verify()
    assert not calls(fusion), calls(fusion)
    return _compare(evaluate(fusion, [x]), fn, x)


def in_kernels(fn, x, for_eager=None):
    compiled = compile_traced(fn, x)
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    return _compare(compiled.run([x]), fn, x if for_eager is None else for_eager)
