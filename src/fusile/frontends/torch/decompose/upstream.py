"""Registers those of PyTorch's own decompositions that give eager's numbers, including for NaN and infinities."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusile.aten.argument_checks import overflows
from fusile.aten.registry import MEAN, decomposes
from fusile.aten.rules.assertions import as_probabilities
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.ops import leaves
from fusile.torch_api import decompositions, tracing

aten = torch.ops.aten

_FOR_FLOATS = """celu elu elu_backward glu glu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    log_sigmoid_forward log_sigmoid_backward mish mish_backward softplus softplus_backward
    _prelu_kernel _prelu_kernel_backward logaddexp logaddexp2 dot vdot renorm
    binary_cross_entropy_backward binary_cross_entropy_with_logits
    huber_loss mse_loss smooth_l1_loss soft_margin_loss"""
_FOR_ALL = """deg2rad rad2deg heaviside logit mvlgamma nan_to_num sinc special_entr special_log_ndtr
    addr linalg_cross count_nonzero count_nonzero.dim_IntList nansum trace
    block_diag channel_shuffle pixel_shuffle rot90 _chunk_cat _unsafe_masked_index"""


def _upstream(overload: Any, *args: Any, **kwargs: Any) -> Any:
    given = list(leaves((args, kwargs)))
    dtype = next(x.dtype for x in given if isinstance(x, Tensor))
    if any(overflows(x, dtype) for x in given):  # the parts could refuse a scalar that the op takes, as nan_to_num does
        return NotImplemented
    results = decompositions.decomposition(overload)(*args, **kwargs)
    return _as_traced(results, overload, *args, **kwargs)


def _as_traced(results: Any, overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Return `results` as new tensors with the types and strides of the op's own results, which later views rely on."""

    def conform(x: Tensor, like: Tensor) -> Tensor:
        x = x.to(like.dtype)
        is_new = not any(isinstance(t, Tensor) and decompositions.share_storage(x, t) for t in leaves(args))
        if is_new and decompositions.untraced(_lie_alike, x, like):
            return x
        order = tracing.axis_order(like)
        ordered = x.permute(order).clone(memory_format=torch.contiguous_format)
        return ordered.permute(tracing.inverse_order(order))

    traced = decompositions.untraced(overload, *args, **kwargs)
    return conform(results, traced) if isinstance(traced, Tensor) else tuple(map(conform, results, traced))


def _lie_alike(x: Tensor, like: Tensor) -> bool:
    axes = [axis for axis, n in enumerate(like.shape) if not tracing.known_equal(n, 1)]
    return all(tracing.known_equal(x.stride(axis), like.stride(axis)) for axis in axes)


for _names, _integers in (_FOR_FLOATS, False), (_FOR_ALL, True):
    for _name in _names.split():
        _op, _, _form = _name.partition(".")
        _overload = getattr(getattr(aten, _op), _form or "default")
        decomposes(_overload, integers=_integers)(functools.partial(_upstream, _overload))


@decomposes(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Use PyTorch's decomposition, with the range checks that its kernels make and that the decomposition omits."""
    return _upstream(aten.binary_cross_entropy.default, as_probabilities(x), as_probabilities(target), *args, **kwargs)


@decomposes(aten.pixel_unshuffle.default, integers=True)
def _pixel_unshuffle(x: Tensor, factor: int) -> Any:
    """Use PyTorch's decomposition, after guarding what eager checks: that the factor divides the height and the width.

    Without that guard, PyTorch splits a dynamic height h into `h // 2` and `h // (h // 2)`. It cannot tell that the
    second is 2, or even that it is positive, and each later reshape of such sizes takes SymPy seconds.
    """
    if factor < 1 or any(size % factor != 0 for size in x.shape[-2:]):
        return NotImplemented
    return _upstream(aten.pixel_unshuffle.default, x, factor)


# PyTorch's decompositions of these gradients either turn a dynamic size into a float that no kernel can take, or lose a
# NaN or small values.
_SLOPES: dict[Any, Callable[..., Tensor]] = {
    aten.mse_loss_backward.default: lambda x, y: 2 * (x - y),
    aten.huber_loss_backward.default: lambda x, y, delta: (x - y).clamp(-delta, delta),
    aten.smooth_l1_loss_backward.default: lambda x, y, beta: ((x - y) / beta).clamp(-1, 1),
    aten.soft_margin_loss_backward.default: lambda x, y: -y * (-x * y).sigmoid(),
}


def _loss_backward(overload: Any, grad: Tensor, x: Tensor, target: Tensor, reduction: int, *width: float) -> Any:
    scale, wide, y = (t.to(arithmetic_type(torch.result_type(x, target))) for t in (grad, x, target))
    result = _SLOPES[overload](wide, y, *width) * (scale / x.numel() if reduction == MEAN else scale)
    return _as_traced(result, overload, grad, x, target, reduction, *width)


for _overload in _SLOPES:
    decomposes(_overload)(functools.partial(_loss_backward, _overload))
