"""Gradients use the values that an input had when it was read, though the function changes it later.

PyTorch's partitioner alone gives a wrong gradient, or an error, for most of these.
"""

import pytest
import torch
from support import DEVICE, Compilation, integers
from torch.testing._internal.two_tensor import TwoTensor


def read_then_add(x, w):
    y = (x * 2).abs() * w
    x.add_(1)
    return y


def read_views_then_clear(x, w):
    y = (x.t()[1:] + 1) * w.t()[1:] + (x[:1].expand_as(x) * 2 * w).t()[1:]
    with torch.no_grad():
        x.zero_()
    return y


def read_parts_then_write_a_row(x, w):
    a, b = x.chunk(2)
    y = (a * 2 + b) * w[:2]
    x[0] = 7
    return y


def add_then_read(x, w):
    x.add_(1)
    return x * 2 * w * (x - 3)


def scale_by_a_weight(x, w):
    x.mul_(w)
    return x * 2


def scale_a_list_by_weights(x, w):
    torch._foreach_mul_([x], [w])
    return x * 2


def gate_then_negate(x, w):
    y = (w + 0).relu() * (x > 0)
    x.neg_()
    return y


FUNCTIONS = (
    *(read_then_add, read_views_then_clear, read_parts_then_write_a_row, add_then_read),
    *(scale_by_a_weight, scale_a_list_by_weights, gate_then_negate),
)
LAYOUTS = {"dense": lambda t: t[:, :6].contiguous(), "gaps": lambda t: t[:, 1:13:2]}


def observed(fn, x, w):
    w = w.clone().requires_grad_()
    y = fn(x, w)
    return y.detach(), x.detach(), *torch.autograd.grad(y, w, torch.ones_like(y))


@pytest.mark.parametrize(("layout", "dynamic"), [("dense", False), ("gaps", False), ("gaps", True)])
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_a_changed_input(fn, layout, dynamic):
    memory, w = integers(4, 14), integers(4, 6)
    compiled = Compilation(fn, dynamic=dynamic)
    ours, theirs = (observed(f, LAYOUTS[layout](memory.clone()).detach(), w) for f in (compiled, fn))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert compiled.launches and compiled.calls <= ({"aten.copy"} if layout == "gaps" else set())


@pytest.mark.parametrize("fn", [read_then_add, scale_by_a_weight])
def test_a_changed_subclass(fn):
    a, b, w = (integers(4, 6) for _ in range(3))
    ours, theirs = (observed(f, TwoTensor(a.clone(), b.clone()), TwoTensor(w, w + 1)) for f in (Compilation(fn), fn))
    torch.testing.assert_close([(t.a, t.b) for t in ours], [(t.a, t.b) for t in theirs], rtol=0, atol=0)


def test_a_buffer_that_each_step_updates():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.peak = torch.nn.Parameter(torch.ones(8)), torch.nn.Buffer(torch.ones(8))

        def forward(self, x):
            y = x / (self.peak + 1) * self.weight
            self.peak.copy_(x.detach().abs().amax(0))
            return y

    ours, theirs = Scaled().to(DEVICE), Scaled().to(DEVICE)
    compiled = torch.compile(ours, backend="fusile")
    for _ in range(3):
        x = integers(5, 8)
        compiled(x).sum().backward()
        theirs(x).sum().backward()
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
