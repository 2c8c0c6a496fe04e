"""Padding with a tensor's own elements, and patches, with their gradients against eager."""

import pytest
import torch
import torch.nn.functional as F
from cases.reference_backend import Reference
from cases.window_cases import by_reference, in_kernels, with_gradient
from support import check_against_eager, normal

PADS = [(3, 4), (0, 2), (-2, 3), (4, -3), (1, 2, 3, 0), (-1, 2, 2, -1), (1, 1, 2, 0, 1, 2)]


@pytest.mark.parametrize("amounts", PADS, ids=str)
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_pad(mode, amounts):
    x = torch.randn(2, 3, *[6, 4, 5][-len(amounts) // 2 :])
    by_reference(with_gradient(lambda x: F.pad(x, amounts, mode)), x, dynamic=amounts == (1, 2, 3, 0))


@pytest.mark.parametrize("amounts", [(2, 3), (-1, 3), (3, -1)])
def test_replicating_one_element(amounts):
    by_reference(with_gradient(lambda x: F.pad(x, amounts, "replicate")), torch.randn(2, 3, 1))


@pytest.mark.parametrize(("amount", "calls"), [(1, []), (9, ["aten.replication_pad2d_backward"])])
def test_the_gradient_of_padding_saves_nothing(amount, calls):
    def fn(x):
        return F.pad(x, [amount] * 4, "replicate")

    reference = Reference()
    check_against_eager(reference.compile(fn), fn, torch.randn(2, 3, 4, 5, requires_grad=True))
    assert (reference.saved, [name for name in reference.calls if "empty" not in name]) == ([], calls)


PATCHES = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (2, 3), "stride": (3, 2), "dilation": (2, 1), "padding": (0, 2)},
    {"kernel_size": (2, 3), "stride": (2, 1), "dilation": (4, 3)},
    {"kernel_size": 6, "padding": 2},
]


@pytest.mark.parametrize("patch", PATCHES, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 7, 8), (2, 9, 7)])
def test_patches(patch, shape):
    by_reference(with_gradient(lambda x: F.unfold(x, **patch)), torch.randn(shape))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
        lambda x: F.pad(x, (2, 1, -1, 3), "replicate"),
        lambda x: F.unfold(x, 3, 1, 1, 2),
    ],
)
def test_in_kernels(fn):
    in_kernels(with_gradient(fn), normal(2, 3, 7, 8))
