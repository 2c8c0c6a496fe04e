"""Traces the gradient of `cumprod` with the formula that eager uses.

PyTorch 2.11 traces another one, with several ops for each element of the axis. Its graph grows with the tensor, and it
spreads a NaN to other elements than eager does.
"""

import torch
from torch import Tensor

from fusile.torch_api.patches.python_kernels import KernelTables


def cumprod_gradient() -> KernelTables:
    op = torch.ops.aten.cumprod_backward.default
    return {op: {**op.py_kernels, torch._C.DispatchKey.CompositeImplicitAutograd: _backward}}


def _backward(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    """Before a row's first zero, an element's gradient is the sum of the later weighted results, divided by it.

    The first zero cannot be divided by, so its gradient is computed with a one in its place. Every later element has
    that zero as a factor, and so has no gradient.
    """
    if x.dim() == 0 or x.numel() == 0 or x.shape[dim] == 1:
        return grad
    x, result = x.conj(), result.conj()
    is_zero = x == 0
    zeros = is_zero.cumsum(dim)
    before, between = zeros == 0, zeros == 1
    is_first = between & is_zero
    ordinary = torch.where(before, result * grad, 0).flip(dim).cumsum(dim).flip(dim) / x
    later = torch.where(between & ~is_zero, x, 1).cumprod(dim) * torch.where(between, grad, 0)
    at_first = later.sum(dim, keepdim=True) * torch.where(before, x, 1).prod(dim, keepdim=True)
    return torch.where(before, ordinary, torch.where(is_first, at_first, 0)).to(grad.dtype)
