"""Defines the ops that read or write at positions which a tensor or a scalar holds."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES
from fusile.frontends.nvfuser.translate.context import OpContext, Value, axis_of, op
from fusile.ir.builder import Positions
from fusile.ir.expr import ONE, ZERO, Expr
from fusile.ir.ops import Operand, Shape, Tensor, replaced


def _positions(index: Value, rank: int | None = None) -> Tensor:
    """Check an index tensor and return it. Floats are allowed and truncated, since Thunder's cross-entropy has them."""
    if index.dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
        raise DefinitionError(f"an index must be Int, Int32, Float or Double, not {DATA_TYPES[index.dtype]}")
    if rank not in (None, index.rank):
        raise DefinitionError(f"the index has rank {index.rank}, but the tensor has rank {rank}")
    return index.t


def _gathered(ctx: OpContext, arg: Value, axis: int, shape: Shape, position: Positions) -> Value:
    if ZERO in shape:
        return Value.of(ctx.b.full(shape, 0, arg.dtype))
    if arg.shape[axis] is ZERO:
        raise DefinitionError(f"axis {axis} is empty, so no index is in range")
    return Value.of(ctx.b.gather(ctx.whole(arg), shape, position))


def _check_inside(ctx: OpContext, index: Value, other: Value, but: int | None = None) -> None:
    for k, (n, limit) in enumerate(zip(index.shape, other.shape, strict=True)):
        if k != but and ctx.extents.is_less(limit, n):
            sizes = f"{ctx.extents.show(n)} against {ctx.extents.show(limit)}"
            raise DefinitionError(f"on axis {k} the index is larger than the tensor: {sizes}")


@op("index_select")
def _index_select(ctx: OpContext, arg: Value, index: Value, dim: int) -> Value:
    """Select slices along `dim`. The index may already have been broadcast along the tensor's other axes."""
    axis, positions = axis_of(dim, arg.rank), _positions(index)
    if len(real := [n for n in index.shape if n is not ONE]) > 1:
        raise DefinitionError(f"the index must have one axis, but has {len(real)}")
    count = real[0] if real else ONE
    positions = ctx.b.view(
        positions,
        replaced([ONE] * arg.rank, axis, count),
        lambda *at: [ZERO if n is ONE else at[axis] for n in positions.shape],
    )
    return _gathered(ctx, arg, axis, replaced(arg.shape, axis, count), lambda *at: replaced(at, axis, positions))


@op("select")
def _select(ctx: OpContext, arg: Value, index: object, dim: int) -> Value:
    axis, at = axis_of(dim, arg.rank), ctx.size(index)
    if ctx.extents.is_less(at, 0) or not ctx.extents.may_be_less(at, arg.shape[axis]):
        raise DefinitionError(
            f"axis {axis} has the size {ctx.extents.show(arg.shape[axis])}, and no {ctx.extents.show(at)}"
        )
    shape = arg.shape[:axis] + arg.shape[axis + 1 :]
    return Value.of(ctx.b.view(ctx.whole(arg), shape, lambda *i: (*i[:axis], at, *i[axis:])))


@op("gather")
def _gather(ctx: OpContext, arg: Value, index: Value, dim: int) -> Value:
    axis, positions = axis_of(dim, arg.rank), _positions(index, arg.rank)
    _check_inside(ctx, index, arg, but=axis)
    return _gathered(ctx, arg, axis, index.shape, lambda *at: replaced(at, axis, positions))


@op("take_along_axis")
def _take_along_axis(ctx: OpContext, arg: Value, index: Value, dim: int) -> Value:
    axis, positions = axis_of(dim, arg.rank), _positions(index, arg.rank)
    shape = ctx.broadcast(replaced(arg.shape, axis, ONE), index.shape)

    def position(*at: Expr) -> Sequence[Expr | Tensor]:
        return replaced(
            [ZERO if n is ONE else i for i, n in zip(at, arg.shape, strict=True)], axis, ctx.fit(positions, shape)
        )

    return _gathered(ctx, arg, axis, shape, position)


@op("scatter")
def _scatter(ctx: OpContext, arg: Value, index: Value, src: object, dim: int) -> Value:
    axis, positions, source = axis_of(dim, arg.rank), _positions(index, arg.rank), ctx.term(src)
    _check_inside(ctx, index, arg, but=axis)
    if isinstance(source, Value):
        _positions(index, source.rank)
        _check_inside(ctx, index, source)
        value: Operand = ctx.b.cast(ctx.b.view(ctx.whole(source), index.shape, lambda *at: at), arg.dtype)
    else:
        value = ctx.operand(source, arg.dtype)
    target = ctx.b.apply("copy", arg.t, shape=arg.shape)
    if ZERO not in index.shape:
        if arg.shape[axis] is ZERO:
            raise DefinitionError(f"axis {axis} is empty, so no index is in range")
        ctx.b.write(target, value, index.shape, lambda *at: replaced(at, axis, positions))
    return Value.of(target)


@op("embedding_fwd")
def _embedding(
    ctx: OpContext,
    input: Value,
    weight: Value,
    padding_idx: object = None,
    max_norm: object = None,
    norm_type: object = None,
    scale_grad_by_freq: object = None,
    sparse: object = None,
) -> Value:
    """Look up rows of the weight, which is never changed. Of the options, only `max_norm` and `norm_type` matter."""
    rows = _positions(input)
    if weight.rank != 2:
        raise DefinitionError(f"the weight must have two axes, but has {weight.rank}")
    shape = (*input.shape, weight.shape[1])
    if max_norm is None:
        return _gathered(ctx, weight, 0, shape, lambda *at: (ctx.b.unsqueeze(rows, [input.rank]), at[-1]))
    norms = {"max_norm": ctx.on_host(max_norm), "norm_type": ctx.on_host(norm_type, 2.0)}
    result: Value = ctx.call(_renormalized, (input, weight), ctx.b.tensor(shape, weight.dtype), **norms)
    return result


def _renormalized(rows: torch.Tensor, weight: torch.Tensor, **norms: Any) -> torch.Tensor:
    return F.embedding(rows, weight.clone(), **norms)
