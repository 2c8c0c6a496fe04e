"""Defines reductions and scans. Narrow floats are accumulated in fp32 and rounded once."""

from collections.abc import Sequence
from functools import partial

import torch

from fusile.aten.registry import RULES
from fusile.aten.rules import reductions  # noqa: F401
from fusile.aten.rules.reductions import settled_squares
from fusile.aten.support import EMPTY
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.ops.pointwise import COMPLEX
from fusile.frontends.nvfuser.ops.promotion import is_integral
from fusile.frontends.nvfuser.translate.context import OPS, OpContext, Value, axes_of, axis_of, op
from fusile.ir.builder import constant
from fusile.ir.combiners import MAX, MIN, PAIRWISE, PROD, SUM, WELFORD, Combiner
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import ONE, ZERO, product
from fusile.ir.ops import Shape, Tensor

Dims = int | Sequence[int]


def _axes(arg: Value, dims: Dims) -> list[int]:
    if not (axes := sorted(axes_of(dims, arg.rank))):
        raise DefinitionError("no axis is given to reduce")
    return axes


def _left(shape: Shape, axes: Sequence[int], keepdim: bool) -> Shape:
    return tuple(ONE if k in axes else n for k, n in enumerate(shape) if keepdim or k not in axes)


def _widened(ctx: OpContext, combiner: Combiner, t: Tensor) -> tuple[Combiner, Tensor]:
    """Return the combiner and the operand to reduce with. On bool, a sum is a maximum and a product is a minimum."""
    if t.dtype.is_complex and combiner in (MAX, MIN):
        raise DefinitionError("complex numbers have no order")
    if t.dtype == torch.bool:
        return {SUM: MAX, PROD: MIN}.get(combiner, combiner), t
    return combiner, ctx.b.cast(t, arithmetic_type(t.dtype))


def _reduce(
    combiner: Combiner,
    ctx: OpContext,
    arg: Value,
    dims: Dims | DataType | None = None,
    keepdim: bool = False,
    dtype: DataType = DataType.Null,
    *,
    dim: Dims | None = None,
) -> Value:
    """Define `sum`, `prod`, `max` or `min`. As in nvFuser, the second argument may be a type in place of the axes."""
    if isinstance(dims, DataType):
        return _reduce(combiner, ctx, arg, dtype=dims)
    dims = dim if dims is None else dims
    if dtype is not DataType.Null:
        wanted = torch_dtype(dtype)
    else:
        wanted = torch.int64 if combiner in (SUM, PROD) and is_integral(arg.dtype) else arg.dtype
    if dims is None and not arg.shape:
        return Value.of(ctx.b.cast(arg.t, wanted))
    axes = _axes(arg, list(range(arg.rank)) if dims is None else dims)
    if combiner in (MAX, MIN) and (empty := [k for k in axes if arg.shape[k] is ZERO]):
        raise DefinitionError(f"axis {empty[0]} is empty, so it has no {combiner}")
    extents = tuple(arg.shape[k] if k in axes else n for k, n in enumerate(arg.t.shape))
    combiner, wide = _widened(ctx, combiner, ctx.b.cast(arg.t, wanted))
    (total,) = ctx.b.reduce(combiner, [wide], axes, extents)
    result, shape = ctx.b.cast(total, wanted), _left(arg.shape, axes, keepdim)
    if keepdim:
        return Value(ctx.b.unsqueeze(result, axes), shape)
    return Value(result, shape, None if result is total else total)


def _scan(combiner: Combiner, ctx: OpContext, arg: Value, dim: int, init: object = None) -> Value:
    axis = axis_of(dim, arg.rank)
    combiner, wide = _widened(ctx, combiner, ctx.whole(arg))
    (running,) = (
        [ctx.b.apply("copy", wide)] if arg.shape[axis] is ONE else ctx.b.scan(combiner, [wide], [axis], arg.shape)
    )
    result = running
    if init is not None:
        result = ctx.b.apply(PAIRWISE[combiner], running, ctx.operand(ctx.scalar(init), wide.dtype))
    return Value.of(ctx.b.cast(result, arg.dtype), running)


for _name, _combiner in {"sum": SUM, "prod": PROD, "max": MAX, "min": MIN}.items():
    OPS[_name], OPS[f"cum{_name}"] = partial(_reduce, _combiner), partial(_scan, _combiner)


@op("var_mean")
def _var_mean(ctx: OpContext, arg: Value, dims: Dims, correction: int = 1, keepdim: bool = False) -> tuple[Value, ...]:
    axes = _axes(arg, dims)
    shape, dtype = (
        _left(arg.shape, axes, keepdim),
        torch.float64 if is_integral(arg.dtype) else arithmetic_type(arg.dtype),
    )
    if correction < 0:
        raise DefinitionError(f"the correction must not be negative, but is {correction}")
    if dtype.is_complex or ZERO in arg.shape:
        results = ctx.b.tensor(shape, dtype.to_real()), ctx.b.tensor(shape, dtype)
        operand, reason = Value(ctx.b.cast(arg.t, dtype), arg.shape), COMPLEX if dtype.is_complex else EMPTY
        return tuple(ctx.call(torch.var_mean, (operand, axes), results, reason, correction=correction, keepdim=keepdim))
    write = RULES["aten.var_mean.correction"].write
    return tuple(map(Value.of, write(ctx.site(dtype, shape, shape), ctx.whole(arg), axes, correction, keepdim)))


@op("var")
def _var(ctx: OpContext, arg: Value, dims: Dims, correction: int = 1, keepdim: bool = False) -> Value:
    variance = _var_mean(ctx, arg, dims, correction, keepdim)[0]
    return Value.of(ctx.b.cast(variance.t, arg.dtype)) if arg.dtype.is_complex else variance


@op("welford")
def _welford(ctx: OpContext, arg: Value, dims: Dims) -> tuple[Value, ...]:
    """Return the mean, the sum of squared deviations, and the count."""
    axes, wide = _axes(arg, dims), arithmetic_type(arg.dtype)
    if not wide.is_floating_point:
        raise DefinitionError(f"it takes only floats, not {DATA_TYPES[arg.dtype]}")
    state = ctx.b.reduce(WELFORD, [ctx.b.cast(ctx.whole(arg), wide), constant(0, wide), constant(1, wide)], axes)
    count = ctx.b.iota(state[2].shape, lambda *_: product(arg.shape[k] for k in axes))
    moments = (ctx.b.cast(t, arg.dtype) for t in (state[0], settled_squares(ctx.b, *state[:2])))
    return tuple(map(Value.of, (*moments, count), state))
