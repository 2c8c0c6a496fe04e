"""Decomposes softmax, losses and norms during tracing, so that the partitioner can choose which parts to save.

Each decomposition computes in the arithmetic type and rounds once. It keeps the types and layouts of eager's results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusile.aten.registry import DECOMPOSITIONS, MEAN, NO_REDUCTION, decomposes
from fusile.frontends.torch.decompose import convolutions, upstream  # noqa: F401
from fusile.frontends.torch.passes.scatters import classes_along
from fusile.ir.dtypes import arithmetic_type
from fusile.options import Options
from fusile.torch_api import tracing

aten = torch.ops.aten

_VIEW_SCATTERS = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
)


def decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    """Return the decomposition table for AOTAutograd."""
    table = {op: functools.partial(entry.attempt, options, op) for op, entry in DECOMPOSITIONS.items()}
    return table | {op: functools.partial(_scatter_into_a_copy, op) for op in _VIEW_SCATTERS}


def _scatter_into_a_copy(op: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager gives each element of an expanded base its own address before it writes some of them.

    PyTorch 2.11 traces the result as still expanded, so a write to one element would reach all its repeats. Such a
    base is common in a backward pass, since the gradient of a sum is expanded. This applies on any device and type.
    """
    axes = zip(base.shape, base.stride(), strict=True)
    is_expanded = any(tracing.known_equal(stride, 0) and not tracing.known_equal(n, 1) for n, stride in axes)
    if not is_expanded or tracing.known_equal(base.numel(), 0):  # an empty clone may have a stride of 0
        return NotImplemented
    return op(base.clone(), *args, **kwargs)


def _wide(x: Tensor) -> Tensor:
    return x.to(arithmetic_type(x.dtype))


# Softmax


def _softmax_parts(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x = _wide(x.contiguous())
    largest = x.amax(dim, keepdim=True)
    weights = (x - largest).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal(), largest


@decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax_parts(x, dim)[0].to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    y, largest = _softmax_parts(x, dim)
    return y.masked_fill(largest == -math.inf, 0).to(x.dtype)


@decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = _wide(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    y = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return y.to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._softmax_backward_data.default)
def _softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, y = _wide(grad.contiguous()), _wide(y.contiguous())
    return ((grad - (grad * y).sum(dim, keepdim=True)) * y).to(input_dtype)


@decomposes(aten._log_softmax_backward_data.default)
def _log_softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad = _wide(grad.contiguous())
    total = grad.sum(dim, keepdim=True)  # class_sums.py looks for this op
    return torch.addcmul(grad, _wide(y.contiguous()).exp(), -total).to(input_dtype)


# Negative log likelihood. The classes lie along axis 1, unless there is only one.


def _pick(weight: Tensor, label: Tensor) -> Tensor:
    return aten.index(weight, [label])  # type: ignore[no-any-return]  # weight[label] would read a lone label's value


@decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if target.dim() != x.dim() - 1 or target.dtype != torch.int64:
        return NotImplemented
    counted, axis = target != ignored, min(x.dim() - 1, 1)
    label = target.masked_fill(~counted, 0)
    losses = -_wide(x.gather(axis, label.unsqueeze(axis)).squeeze(axis))
    if weight is None:
        weights = counted.to(losses.dtype)
    else:
        weights = _pick(_wide(weight), label).masked_fill(~counted, 0)
        losses = losses * weights
    losses = losses.masked_fill(~counted, 0)
    if reduction == NO_REDUCTION:
        return losses.to(x.dtype).contiguous(), x.new_zeros(())
    loss, total_weight = losses.sum(), weights.sum()
    return (loss / total_weight if reduction == MEAN else loss).to(x.dtype), total_weight.to(x.dtype)


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Any:
    if target.dim() != x.dim() - 1 or target.dtype != torch.int64:
        return NotImplemented
    counted, axis = target != ignored, min(x.dim() - 1, 1)
    grad = -(grad / total_weight if reduction == MEAN else grad)
    if weight is not None:
        grad = grad * _pick(weight, target.masked_fill(~counted, 0))
    grad = torch.where(counted, grad, 0).unsqueeze(axis)
    classes = classes_along(x, axis)
    return torch.where(classes == target.to(classes.dtype).unsqueeze(axis), grad, 0).contiguous()


# Norms


@decomposes(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dtype)
@decomposes(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def _vector_norm(
    x: Tensor, order: Any = 2, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    order = 2 if order is None else order
    if not isinstance(order, int | float) or (dtype and not dtype.is_floating_point):
        return NotImplemented
    wide, axes = _wide(x.to(dtype or x.dtype)), dim or []
    if order != 0 and all(tracing.known_equal(x.shape[axis], 1) for axis in (axes or range(x.dim())) if x.dim()):
        order = 1  # as in eager, the norm of one element is exact
    if order == 0:
        norm = (wide != 0).sum(axes, keepdim)
    elif order == 2:
        norm = (wide * wide).sum(axes, keepdim).sqrt()
    elif math.isinf(order):
        norm = (torch.amax if order > 0 else torch.amin)(wide.abs(), axes, keepdim)
    else:
        norm = wide.abs().sum(axes, keepdim) if order == 1 else (wide.abs() ** order).sum(axes, keepdim) ** (1 / order)
    return norm.to(dtype or x.dtype)


@decomposes(aten.dist.default)
def _distance(a: Tensor, b: Tensor, order: float = 2) -> Any:
    return _vector_norm(a - b, order)


@decomposes(aten.mv.default)
def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Any:
    """As a sum, it reads the matrix once, as the library does, and also fuses with the ops that compute the matrix."""
    if matrix.dim() != 2 or vector.dim() != 1 or matrix.dtype != vector.dtype or matrix.shape[1] != vector.shape[0]:
        return NotImplemented
    return (_wide(matrix) * _wide(vector)).sum(1).to(matrix.dtype)


@decomposes(aten._weight_norm_interface.default)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not 0 <= dim < v.dim() == g.dim() > 1:
        return NotImplemented
    wide = _wide(v.contiguous())
    norm = _vector_norm(wide, 2, _other_axes(v, dim), keepdim=True)
    return (wide * (_wide(g) / norm)).to(v.dtype), norm


@decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> Any:
    if not 0 <= dim < v.dim() == g.dim() > 1:
        return NotImplemented
    grad, unit = _wide(grad.contiguous()), _wide(v) / norm
    slope = (grad * unit).sum(_other_axes(v, dim), keepdim=True)
    return (torch.addcmul(grad, unit, -slope) * (_wide(g) / norm)).to(v.dtype), slope.to(g.dtype)


def _other_axes(x: Tensor, axis: int) -> list[int]:
    return [k for k in range(x.dim()) if k != axis]


def _per_channel(values: Tensor, rank: int) -> Tensor:
    return values if rank <= 2 else values.reshape(values.numel(), *[1] * (rank - 2))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, per_channel: bool = False) -> Tensor:
    """Apply a norm's weight and bias to `x`, which has the arithmetic type.

    The parameters are widened by type promotion and not by casts, since each traced op adds compile time.
    """
    rank = x.dim() if per_channel else 0
    scale, shift = (None if t is None else _per_channel(t, rank) for t in (weight, bias))
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def _statistics_type(x: Tensor, parameter: Tensor | None, on_gpu: torch.dtype) -> torch.dtype:
    """Return the type in which eager returns a norm's mean and rstd, which differs between the CPU and CUDA."""
    if x.device.type != "cpu":
        return on_gpu
    return x.dtype if parameter is None else parameter.dtype


def _takes_parameters(x: Tensor, count: int, *parameters: Tensor | None) -> bool:
    """Return whether eager's layer and group norms accept this weight and bias. Their meta functions do not check."""
    given = [t for t in parameters if t is not None]
    mixes = x.device.type == "cpu"  # only there may a 16-bit input have fp32 parameters
    types = {t.dtype for t in given}
    has_type = types <= {x.dtype} or (mixes and types == {arithmetic_type(x.dtype)})
    return has_type and all(t.numel() == count for t in given)


def _last_axes(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.dim() - len(shape), x.dim()))


def _sum_rows(x: Tensor, parameter: Tensor | None, wanted: bool) -> Tensor | None:
    if parameter is None or not wanted:
        return None
    rows = list(range(x.dim() - parameter.dim()))
    return (x.sum(rows) if rows else x.clone()).to(parameter.dtype)


@decomposes(aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if not _takes_parameters(x, math.prod(shape), weight, bias):
        return NotImplemented
    wide = _wide(x.contiguous())
    variance, mean = torch.var_mean(wide, _last_axes(x, shape), correction=0, keepdim=True)
    centered, rstd = wide - mean, (variance + eps).rsqrt()
    kept = _statistics_type(x, weight, wide.dtype)
    return _affine(centered * rstd, weight, bias).to(x.dtype), mean.to(kept), rstd.to(kept)


@decomposes(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Any:
    grad, rstd, axes = _wide(grad.contiguous()), _wide(rstd), _last_axes(x, shape)
    normal = (_wide(x.contiguous()) - _wide(mean)) * rstd
    scaled = _affine(grad, weight, None)
    slope = (scaled * normal).mean(axes, keepdim=True)
    dx = (torch.addcmul(scaled - scaled.mean(axes, keepdim=True), normal, -slope) * rstd).to(x.dtype)
    return (
        dx if wanted[0] else None,
        _sum_rows(grad * normal, weight, wanted[1]),
        _sum_rows(grad, bias, wanted[2]),
    )


@decomposes(aten._fused_rms_norm.default)
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    wide = _wide(x.contiguous())
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = ((wide * wide).mean(_last_axes(x, shape), keepdim=True) + eps).rsqrt()
    return _affine(wide * rstd, weight, None).to(x.dtype), rstd


@decomposes(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> Any:
    grad, normal = _wide(grad.contiguous()), _wide(x.contiguous()) * rstd
    scaled = _affine(grad, weight, None)
    slope = (scaled * normal).mean(_last_axes(x, shape), keepdim=True)
    dx = (torch.addcmul(scaled, normal, -slope) * rstd).to(x.dtype)
    return dx if wanted[0] else None, _sum_rows(grad * normal, weight, wanted[1])


@decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, c: int, area: int, groups: int, eps: float
) -> Any:
    if not _takes_parameters(x, c, weight, bias):
        return NotImplemented
    grouped = _wide(x).reshape(n, groups, c // groups, area)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0)
    rstd = (variance + eps).rsqrt()
    normal = (grouped - mean[..., None, None]) * rstd[..., None, None]
    y = _affine(normal.reshape(x.shape), weight, bias, per_channel=True)
    kept = _statistics_type(x, weight, x.dtype)
    return y.to(x.dtype), mean.to(kept), rstd.to(kept)


@decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    n: int,
    c: int,
    area: int,
    groups: int,
    wanted: list[bool],
) -> Any:
    shape = (n, groups, c // groups, area)
    grad, rstd = _wide(grad).reshape(shape), _wide(rstd)[..., None, None]
    normal = (_wide(x).reshape(shape) - _wide(mean)[..., None, None]) * rstd
    # One pass gives two sums for each channel; those of the groups and of the parameters follow from them.
    sums = [t.sum(3, keepdim=True) for t in (grad * normal, grad)]
    scale = None if weight is None else weight.reshape(groups, c // groups, 1)
    slope, offset = (_affine(t, scale, None).mean(2, keepdim=True) / area for t in sums)
    dx = (normal * -slope + (_affine(grad, scale, None) - offset)) * rstd
    dweight, dbias = (t.sum(0).reshape(c).to((x if weight is None else weight).dtype) for t in sums)
    return _only(wanted, dx.reshape(x.shape).to(x.dtype), dweight, dbias)


def _only(wanted: Sequence[bool], *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(t if keep else None for t, keep in zip(gradients, wanted, strict=True))


def _normalize_channels(x: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    return (x - _per_channel(_wide(mean), x.dim())) * _per_channel(_wide(rstd), x.dim())


def _train_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    """Return the op's three results as a tuple, and then the unrounded mean and variance."""
    variance, mean = torch.var_mean(_wide(x), _other_axes(x, 1), correction=0)
    rstd = (variance + eps).rsqrt()
    y = _affine(_normalize_channels(x, mean, rstd), weight, bias, per_channel=True)
    kept = _statistics_type(x, weight, mean.dtype)
    return (y.to(x.dtype), mean.to(kept), rstd.to(kept)), mean, variance


@decomposes(aten._native_batch_norm_legit.no_stats)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Any:
    return _train_batch_norm(x, weight, bias, eps)[0] if training else NotImplemented


@decomposes(aten._native_batch_norm_legit_functional.default)
def _running_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return NotImplemented
    results, mean, variance = _train_batch_norm(x, weight, bias, eps)
    count = x.numel() // x.shape[1]
    pairs = (running_mean, mean), (running_variance, variance * count / (count - 1))
    return *results, *((new * momentum).add(old, alpha=1 - momentum).to(old.dtype) for old, new in pairs)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> Any:
    rstd = (_wide(variance) + eps).rsqrt()
    y = _affine(_normalize_channels(x, mean, rstd), weight, bias, per_channel=True).to(x.dtype)
    if x.device.type == "cpu":
        return y, x.new_zeros(0), x.new_zeros(0)
    return y, mean.to(rstd.dtype, copy=True), rstd


@decomposes(aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Decompose the op in inference mode. In any other mode, PyTorch has replaced it by the native op already."""
    if training or mean is None or variance is None:
        return NotImplemented
    y = _frozen_batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]
    return y, weight.new_zeros(0), weight.new_zeros(0), x.new_zeros(0, dtype=torch.uint8)


@decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    if not training:
        mean, rstd = running_mean, (_wide(running_variance) + eps).rsqrt()
    normal = _normalize_channels(x, mean, rstd)
    sums = [t.sum(_other_axes(x, 1), dtype=normal.dtype) for t in (grad * normal, grad)]
    if training:
        slope, offset = (_per_channel(t / (x.numel() // x.shape[1]), x.dim()) for t in sums)
        grad = grad - offset - normal * slope
    dx = grad * _per_channel(_affine(_wide(rstd), weight, None), x.dim())
    return _only(wanted, dx.to(x.dtype), *(t.to((x if weight is None else weight).dtype) for t in sums))
