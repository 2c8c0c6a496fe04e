"""PyTorch's decompositions, where OpInfo's samples do not reach: special values, layouts and dynamic sizes."""

import pytest
import torch
import torch.nn.functional as F
from cases.op_cases import SPECIAL
from cases.reference_backend import Reference

from fusile.aten.registry import DECOMPOSITIONS, RULES
from fusile.frontends.torch.decompose.upstream import _upstream
from fusile.torch_api.decompositions import decomposition

ACTIVATIONS = F.elu, F.celu, F.selu, F.softplus, F.hardsigmoid, F.hardswish, F.logsigmoid, F.mish
LOSSES = F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy_with_logits


def with_gradients(fn, *args):
    results = fn(*args)
    return results, torch.autograd.grad(results, args, [torch.ones_like(y) for y in results], allow_unused=True)


def check(fn, *args, dynamic=False):
    reference = Reference()
    got, want = with_gradients(reference.compile(fn, dynamic), *args), with_gradients(fn, *args)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert [y.stride() for y in got[0]] == [y.stride() for y in want[0]]
    assert reference.calls == {}
    return reference


def test_each_exists_and_none_shadows_a_rule():
    # A convolution gives up only its bias, and the op that is left reaches its rule.
    both = {str(op) for op in DECOMPOSITIONS} & RULES.keys()
    assert both == {"aten.convolution.default", "aten.convolution_backward.default"}
    borrowed = [op for op, entry in DECOMPOSITIONS.items() if getattr(entry.parts, "func", None) is _upstream]
    assert borrowed and all(callable(decomposition(op)) for op in borrowed)


def test_special_values():
    def fn(x, y):
        unary = [f(x) for f in (*ACTIVATIONS, torch.logit, torch.sinc, torch.special.entr, torch.special.log_ndtr)]
        return [*unary, x.nan_to_num(), x.logaddexp(y), x.logaddexp2(y), x.heaviside(y), x.nansum(1)]

    x = torch.tensor(SPECIAL)
    torch.testing.assert_close(Reference().compile(fn)(x[:, None], x), fn(x[:, None], x), equal_nan=True)


def test_gradients_of_losses_keep_a_nan():
    args = [torch.tensor([torch.nan, -30.0, 0.3, 2.0], requires_grad=True) for _ in LOSSES]
    check(lambda *xs: [f(x, torch.ones(4), reduction="none") for f, x in zip(LOSSES, xs, strict=True)], *args)


def test_results_lie_as_in_eager():
    """The parts of an op would follow their own first operand."""

    def fn(x, y, w):
        losses = [f(x, y, reduction="none") for f in LOSSES[:3]]
        return [*losses, F.prelu(x, w), F.glu(x, 1), x.logaddexp(y), F.pixel_shuffle(x, 2), x.rot90(1, (2, 3))]

    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    check(fn, *(t.requires_grad_() for t in (x, torch.randn(2, 4, 3, 5), torch.randn(4))))


def test_dynamic_sizes_need_no_call_and_no_second_graph():
    def fn(x, y):
        losses = (f(x, y) for f in LOSSES if f is not F.soft_margin_loss)  # PyTorch cannot trace that with sizes
        return [*losses, F.binary_cross_entropy(F.hardsigmoid(x), y.detach().sigmoid())]

    reference = Reference()
    compiled = reference.compile(fn, dynamic=True)
    for shape in (3, 5), (7, 4):
        args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(fn, *args))
    assert (reference.calls, reference.count) == ({}, 2)


@pytest.mark.parametrize("fn", [lambda x: F.pixel_shuffle(x, 1), lambda x: F.channel_shuffle(x, 1), torch.nan_to_num])
def test_a_copy_is_never_its_input(fn):
    x = torch.ones(1, 2, 3, 3, dtype=torch.int64)
    Reference().compile(fn)(x).zero_()
    assert x.all()


def test_the_norm_of_one_element_is_exact():
    x = torch.tensor([[-1e30], [0.3], [1e-30]])
    for norm in Reference().compile(lambda x: [x.norm(order, 1) for order in (0.5, 2, 3)])(x):
        assert torch.equal(norm, x[:, 0].abs())


def test_cat_ignores_empty_parts():
    x = torch.randn(3, 4, requires_grad=True)
    check(lambda x: [torch.cat([torch.zeros(0), x, x.new_zeros(0, 4), -x])], x)


def test_strides_that_only_the_untraced_result_has():
    def fn(x, y):
        return x.logaddexp(x), F.binary_cross_entropy_with_logits(x, x), F.elu(y.reshape(2, -1).reshape(-1, 4).abs())

    x, y = torch.rand(3, 2, 2), torch.randn(16, 1, 13, 3).expand(16, 12, 13, 3)
    reference = Reference()
    torch.testing.assert_close(reference.compile(fn, dynamic=True)(x, y), fn(x, y))
    assert not reference.calls
