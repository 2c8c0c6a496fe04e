"""A function that changes an input: gradients use its old values, and returned views lie in it.

AOTAutograd alone gives a wrong result, or an error, for most of these.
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
    x[0].fill_(7)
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


def test_windows_that_count_from_the_start_of_the_storage():
    def fn(x, w):
        y = w * (x.as_strided((4, 6), (1, 1), 3) + 1)
        x[-1] = 0
        return y

    memory, w = torch.arange(20.0, device=DEVICE), integers(4, 6)
    ours, theirs = (observed(f, memory.clone()[2:14].detach(), w) for f in (Compilation(fn), fn))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_old_value_that_both_passes_change_is_refused():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, x):
            ctx.x = x
            return y * 2

        @staticmethod
        def backward(ctx, g):
            ctx.x.add_(1)
            return g * 2, None

    def fn(x, w):
        y = w * (x + 1)
        x.mul_(2)
        return Counted.apply(y, x)

    with pytest.raises(RuntimeError, match="both passes change an input"):
        observed(Compilation(fn), integers(4, 6), integers(4, 6))


def test_a_graph_can_be_retained_after_one_was_not():
    compiled, x, w = Compilation(read_then_add), integers(4, 6), integers(4, 6).requires_grad_()
    compiled(x.clone(), w).sum().backward()
    y = compiled(x.clone(), w).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, w, retain_graph=True), [(x * 2).abs()])


def add_then_split(x, w):
    x.add_(w)
    return x.split([1, x.shape[0] - 1])[1], x[None].expand(2, *x.shape)


def scatter_then_view(x, w):
    x.index_add_(1, torch.arange(x.shape[1], device=x.device) // 2, w)
    return x.unsqueeze(-1).expand(*x.shape, 3), x


def copy_then_return_the_source(x, w):
    y = w * 2
    x.copy_(y)
    return y, y[1 : x.shape[0]]


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("fn", [add_then_split, scatter_then_view, copy_then_return_the_source])
def test_a_returned_view_lies_in_the_changed_input_as_in_eager(fn, tracked):
    compiled = Compilation(fn, dynamic=True)
    for n in 6, 7:
        memory, w = integers(3 + 5 * n), integers(5, n).requires_grad_(tracked)
        seen = []
        for f in compiled, fn:
            x = memory.clone()[3:].view(n, 5).t().detach()
            results = f(x, w)
            places = [
                y.data_ptr() - x.data_ptr() if y.untyped_storage() is x.untyped_storage() else None for y in results
            ]
            seen.append((x, results, places))
        assert seen[0][2] == seen[1][2]
        torch.testing.assert_close(seen[0][:2], seen[1][:2], rtol=0, atol=0)


def keep_a_dense_copy_then_add(x, w):
    old = x.contiguous()
    x.add_(w)
    return old * w


def add_then_scale_a_flat_copy(x, w):
    x.add_(w)
    return x.reshape(-1).mul_(2) + 1


def assign_then_return_a_flat_copy(x, w):
    x[torch.arange(2, device=x.device)] = w[0]
    return x.reshape(-1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("fn", [keep_a_dense_copy_then_add, add_then_scale_a_flat_copy, assign_then_return_a_flat_copy])
def test_a_copy_of_a_changed_input_with_gaps_is_no_view(fn, tracked, dynamic):
    memory, w = integers(4, 14), integers(4, 6).requires_grad_()
    compiled, seen = Compilation(fn, dynamic=dynamic), []
    for f in compiled, fn:
        whole = memory * (w[0, 0] if tracked else 2)
        y = f(whole[:, 1:7], w)
        seen.append((y, whole, torch.autograd.grad(y.square().sum() + whole.square().sum(), w)))
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert compiled.launches
