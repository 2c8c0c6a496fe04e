"""Translates reductions. The rules accumulate in the arithmetic type and round once."""

import functools
from collections.abc import Iterator, Sequence

import torch

from fusile.aten.registry import Site, Unsupported, axis_of, rule
from fusile.aten.rules.elementwise import reciprocal_of
from fusile.ir.builder import Builder
from fusile.ir.combiners import ARG_MAX, ARG_MIN, MAX, MAX_SUM, MIN, PROD, SUM, WELFORD, Combiner
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import ONE, Expr, product
from fusile.ir.ops import Tensor, flat

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """Return the axes to reduce. No `dims` at all, or an empty list, means every axis."""
    listed = [dims] if isinstance(dims, int) else dims
    if not listed or not x.shape:
        return list(range(len(x.shape)))
    return sorted(axis_of(dim, len(x.shape)) for dim in listed)


def _count(x: Tensor, axes: Sequence[int]) -> Expr:
    return product(x.shape[axis] for axis in axes)


def _drop(s: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Remove `axes`, which have one element each."""
    return s.b.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def _keep(s: Site, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return s.b.unsqueeze(x, axes) if keepdim and axes else x


def _reduce(s: Site, combiner: Combiner, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    if _count(x, axes) is not ONE:
        return _keep(s, s.b.reduce(combiner, [x], axes)[0], axes, keepdim)
    if combiner is SUM:
        x = s.apply("add", x, s.operand(0, x.dtype), dtype=x.dtype)  # the sum of -0.0 is 0.0
    return x if keepdim else _drop(s, x, axes)


def terms(s: Site, x: Tensor) -> Tensor:
    """Round `x` to the result's type, as eager does first, and then convert it to the accumulator's type."""
    return s.b.cast(s.b.cast(x, s.dtype), s.wide if s.dtype.is_floating_point else torch.int64)


@rule("sum sum.dim_IntList")
def _sum(s: Site, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    if s.dtype == torch.bool:
        return _truth(MAX, s, x, _axes(x, dims), keepdim)
    return _reduce(s, SUM, terms(s, x), _axes(x, dims), keepdim)


@rule("prod prod.dim_int")
def _prod(s: Site, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    if s.dtype == torch.bool:
        return _truth(MIN, s, x, _axes(x, dims), keepdim)
    return _reduce(s, PROD, terms(s, x), _axes(x, dims), keepdim)


@rule("mean mean.dim")
def _mean(s: Site, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    return s.apply("mul", _sum(s, x, dims, keepdim), reciprocal_of(s, _count(x, _axes(x, dims))))


def _extreme(combiner: Combiner, s: Site, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce(s, combiner, s.b.cast(x, s.wide), _axes(x, dims), keepdim)


def _truth(combiner: Combiner, s: Site, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dims == [] else _axes(x, dims)  # for these ops alone, an empty list means no axis
    return _reduce(s, combiner, s.b.cast(x, torch.bool), axes, keepdim)


rule("amax max")(functools.partial(_extreme, MAX))
rule("amin min")(functools.partial(_extreme, MIN))
rule("any any.dim any.dims")(functools.partial(_truth, MAX))
rule("all all.dim all.dims")(functools.partial(_truth, MIN))


@rule("aminmax")
def _aminmax(s: Site, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Iterator[Tensor]:
    return (_extreme(combiner, s, x, dim, keepdim) for combiner in (MIN, MAX))


def _find(combiner: Combiner, s: Site, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Iterator[Tensor]:
    """Yield the extreme value if the op returns it, and then its position among the reduced elements."""
    axes = _axes(x, dim)
    count, shape = _count(x, axes), tuple(n if axis in axes else ONE for axis, n in enumerate(x.shape))
    if count is ONE:
        value = x if keepdim else _drop(s, x, axes)
        results = [value, s.b.full(value.shape, 0, torch.int64)]
    else:
        dtype = torch.int32 if count.value is not None and count.value < 2**31 else torch.int64
        positions = s.b.iota(shape, lambda *at: flat(at, shape), dtype)
        found = s.b.reduce(combiner, [s.b.cast(x, arithmetic_type(x.dtype)), positions], axes)
        results = [_keep(s, t, axes, keepdim) for t in found]
    yield from results[-len(s.shapes) :]


rule("argmax max.dim")(functools.partial(_find, ARG_MAX))
rule("argmin min.dim")(functools.partial(_find, ARG_MIN))


def settled_squares(b: Builder, mean: Tensor, squares: Tensor) -> Tensor:
    """Return Welford's sum of squares, turned into NaN if the mean is not finite.

    The sum is infinite if an infinity is merged last, and NaN in any other order. Eager always gives NaN.
    """
    return b.apply("add", squares, b.apply("sub", mean, mean))


def _moments(
    root: bool, s: Site, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Iterator[Tensor]:
    """Yield the variance or, with `root`, the standard deviation. Then yield the mean if the op returns it."""
    axes, zero, one = _axes(x, dims), s.operand(0, s.wide), s.operand(1, s.wide)
    count, wide = _count(x, axes), s.b.cast(x, s.wide)
    correction = 1 if correction is None else correction
    if isinstance(correction, Expr):
        raise Unsupported("for a symbolic correction")
    mean, squares, _ = s.b.reduce(WELFORD, [wide, zero, one], axes)
    if count.value is not None:
        degrees = s.operand(max(count.value - correction, 0), s.wide)
    else:
        degrees = s.apply("sub", s.operand(count, s.wide), s.operand(correction, s.wide), dtype=s.wide)
        degrees = s.apply("maximum", degrees, zero, dtype=s.wide)
    variance = s.apply("div", settled_squares(s.b, mean, squares), degrees, dtype=s.wide)
    yield _keep(s, s.apply("sqrt", variance) if root else variance, axes, keepdim)
    if len(s.shapes) > 1:
        yield _keep(s, s.apply("copy", mean), axes, keepdim)


rule("var.correction var_mean.correction")(functools.partial(_moments, False))
rule("std.correction std_mean.correction")(functools.partial(_moments, True))


@rule("logsumexp")
def _logsumexp(s: Site, x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    x, axes = s.b.cast(s.b.cast(x, s.dtype), s.wide), _axes(x, dims)
    largest, weight = s.b.reduce(MAX_SUM, [x, s.operand(1, s.wide)], axes)
    return _keep(s, s.apply("add", s.apply("log", weight, dtype=s.wide), largest), axes, keepdim)
