"""Defines the ops that only move elements, such as reshape and pad, and the ops that return sizes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES
from fusile.frontends.nvfuser.ops.promotion import is_integral
from fusile.frontends.nvfuser.record.declared import slowest_first
from fusile.frontends.nvfuser.translate.context import OPS, OpContext, Scalar, Value, axes_of, axis_of, op
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, less, product
from fusile.ir.ops import Shape, dense_strides, replaced


@op("size")
def _size(ctx: OpContext, arg: Value, dim: int) -> Scalar:
    return ctx.integer(arg.shape[axis_of(dim, arg.rank)])


@op("shape")
def _shape(ctx: OpContext, arg: Value) -> list[Scalar]:
    return list(map(ctx.integer, arg.shape))


@op("broadcast")
def _broadcast(ctx: OpContext, arg: Value, is_broadcast_dim: Sequence[bool]) -> Value:
    added = [k for k, flag in enumerate(is_broadcast_dim) if flag]
    if len(is_broadcast_dim) - len(added) != arg.rank:
        raise DefinitionError(f"{list(is_broadcast_dim)} must have one False for each of the tensor's {arg.rank} axes")
    old = iter(arg.shape)
    return Value(
        ctx.as_view(ctx.b.unsqueeze(arg.t, added)), tuple(ONE if flag else next(old) for flag in is_broadcast_dim)
    )


@op("expand")
def _expand(ctx: OpContext, arg: Value, shape: Sequence[object]) -> Value:
    wanted = ctx.sizes(shape)
    if len(wanted) < arg.rank:
        raise DefinitionError(f"the shape has {len(wanted)} sizes, but the tensor has {arg.rank} axes")
    if len(wanted) > arg.rank:
        arg = _broadcast(ctx, arg, [k < len(wanted) - arg.rank for k in range(len(wanted))])
    extents = list(arg.shape)
    for axis, (n, new) in enumerate(zip(arg.shape, wanted, strict=True)):
        if ctx.extents.value(new) != -1 and n is ONE:
            extents[axis] = ctx.extents.extent(new)
        elif ctx.extents.value(new) != -1:
            ctx.extents.match(n, new, f"axis {axis}")
    return Value.of(ctx.b.expand(arg.t, tuple(extents))) if ZERO in extents else Value(arg.t, tuple(extents))


@op("broadcast_in_dim")
def _broadcast_in_dim(ctx: OpContext, arg: Value, shape: Sequence[object], broadcast_dims: Sequence[int]) -> Value:
    kept = axes_of(broadcast_dims, rank := len(ctx.sizes(shape)))
    if kept != sorted(kept) or len(kept) != arg.rank:
        raise DefinitionError(f"{list(broadcast_dims)} must give the places of the tensor's {arg.rank} axes, in order")
    return _expand(ctx, _broadcast(ctx, arg, [k not in kept for k in range(rank)]), shape)


@op("squeeze")
def _squeeze(ctx: OpContext, arg: Value, dims: Sequence[int], squeeze_expanded: bool = False) -> Value:
    axes = axes_of(dims, arg.rank)
    for k in axes:
        if (arg.t if squeeze_expanded else arg).shape[k] is not ONE:
            ctx.extents.match(arg.shape[k], ONE, f"axis {k}, to be squeezed,")
    kept = [k for k in range(arg.rank) if k not in axes]
    shape = tuple(arg.t.shape[k] for k in kept)
    t = ctx.b.view(arg.t, shape, lambda *at: [at[kept.index(k)] if k in kept else ZERO for k in range(arg.rank)])
    return Value(ctx.as_view(t), tuple(arg.shape[k] for k in kept))


@op("permute")
def _permute(ctx: OpContext, arg: Value, dims: Sequence[int]) -> Value:
    if len(order := axes_of(dims, arg.rank)) != arg.rank:
        raise DefinitionError(f"{list(dims)} is no permutation of {arg.rank} axes")
    return Value(ctx.as_view(ctx.b.permute(arg.t, order)), tuple(arg.shape[k] for k in order))


@op("stride_order")
def _stride_order(ctx: OpContext, arg: Value, stride_order: Sequence[int]) -> Value:
    strides = dense_strides(arg.t.shape, slowest_first(stride_order, arg.rank))
    return Value(ctx.b.lay_out(ctx.b.apply("copy", arg.t), strides), arg.shape)


def _reshaped(ctx: OpContext, arg: Value, new_shape: Sequence[object]) -> Shape:
    sizes, count = ctx.sizes(new_shape), product(arg.shape)
    free = [k for k, n in enumerate(sizes) if ctx.extents.value(n) == -1]
    shape = tuple(ONE if k in free else ctx.extents.extent(n) for k, n in enumerate(sizes))
    if len(free) > 1 or (free and ZERO in shape):
        raise DefinitionError("only one size may be -1, and then none may be 0")
    if free:
        shape = replaced(shape, free[0], ctx.extents.extent(count // product(shape)))
    if ctx.extents.value(count - product(shape)):
        old, new = (", ".join(map(ctx.extents.show, part)) for part in (arg.shape, sizes))
        raise DefinitionError(f"the shapes [{old}] and [{new}] differ in their number of elements")
    return shape


@op("reshape")
def _reshape(ctx: OpContext, arg: Value, new_shape: Sequence[object]) -> Value:
    if ZERO in (shape := _reshaped(ctx, arg, new_shape)):
        return Value.of(ctx.b.full(shape, 0, arg.dtype))
    return Value.of(ctx.as_view(ctx.b.reshape(ctx.whole(arg), shape)))


def static_reshape(ctx: OpContext, arg: Value, new_shape: Sequence[object]) -> Value:
    """Reshape between shapes that the definition fixes. A user who walks or schedules the graph sees up to three ops.

    As in nvFuser, [1, 2, 3] becomes [3, 2, 1] by a squeeze to [2, 3], a reshape to [3, 2], and a broadcast.
    """
    shape = _reshaped(ctx, arg, new_shape)
    dropped, added = _unmatched_ones(arg.shape, shape), _unmatched_ones(shape, arg.shape)
    is_visible = ctx.by_hand or ctx.extents.hints is None
    if not is_visible or ZERO in shape or not (dropped or added):
        return _reshape(ctx, arg, new_shape)
    x, pieces = Value.of(ctx.whole(arg)), []
    if dropped:
        x = _squeeze(ctx, x, dropped)
        pieces.append(("squeeze", x.t))
    if x.shape != (core := tuple(n for k, n in enumerate(shape) if k not in added)):
        x = _reshape(ctx, x, [n.value for n in core])
        pieces.append(("reshape", x.t))
    if added:
        x = _broadcast(ctx, x, [k in added for k in range(len(shape))])
        pieces.append(("broadcast", x.t))
    return replace(x, pieces=tuple(pieces))


def _unmatched_ones(shape: Shape, other: Shape) -> list[int]:
    """Return the axes of one element, apart from those with which both shapes begin."""
    common = len(list(takewhile(lambda pair: pair == (ONE, ONE), zip(shape, other, strict=False))))
    return [k for k, n in enumerate(shape) if n is ONE and k >= common]


@op("slice")
def _slice(
    ctx: OpContext,
    arg: Value,
    start_indices: Sequence[object],
    end_indices: Sequence[object],
    strides: Sequence[object] | None = None,
    manual_normalization: bool = False,
) -> Value:
    """Slice every axis. As in Python, a negative bound counts from the end, and bounds are clamped."""
    starts, ends, steps = ctx.sizes(start_indices), ctx.sizes(end_indices), ctx.sizes(strides or [1] * arg.rank)
    if not len(starts) == len(ends) == len(steps) == arg.rank:
        raise DefinitionError(f"it needs a start, an end and a stride for each of the tensor's {arg.rank} axes")
    if any(ctx.extents.is_less(step, 1) for step in steps):
        raise DefinitionError("each stride must be positive")
    for axis in range(arg.rank):
        first, last = ctx.literal(start_indices[axis]), ctx.literal(end_indices[axis])
        if first is not None and last is not None and last < first and (last < 0) == (first < 0):
            raise DefinitionError(f"the slice of axis {axis} ends at {last}, which is before its start at {first}")

    def clamped(at: Expr, n: Expr, least: Expr) -> Expr:
        return -ctx.extents.least(-least, -ctx.extents.least(at + n if ctx.extents.is_less(at, 0) else at, n))

    starts = [clamped(at, n, ZERO) for at, n in zip(starts, arg.shape, strict=True)]
    bounds = list(zip(starts, map(clamped, ends, arg.shape, starts), steps, strict=True))
    shape = tuple(ctx.extents.extent(ceil_div(end - start, step)) for start, end, step in bounds)
    source = ctx.whole(arg)
    t = ctx.b.view(
        source, shape, lambda *at: [start + i * step for i, (start, _, step) in zip(at, bounds, strict=True)]
    )
    # A slice is an alias only of a tensor that is in memory anyway. Otherwise all of its source would be stored.
    is_in_memory = ctx.b.storage(source) in ctx.in_memory
    return Value.of(ctx.as_view(t) if is_in_memory else t)


@op("pad")
def _pad(ctx: OpContext, arg: Value, pad_widths: Sequence[object], value: object = None) -> Value:
    """Pad with a constant. The widths come in (before, after) pairs, starting with the last axis."""
    widths = ctx.sizes(pad_widths)
    if len(widths) % 2 or len(widths) > 2 * arg.rank:
        raise DefinitionError(f"it takes two widths for each of at most {arg.rank} axes, but got {len(widths)}")
    widths += [ZERO] * (2 * arg.rank - len(widths))
    before, after = tuple(widths[::2][::-1]), widths[1::2][::-1]
    shape = tuple(ctx.extents.extent(a + n + b) for a, n, b in zip(before, arg.shape, after, strict=True))
    scalar = ctx.scalar(0 if value is None else value)
    if not is_integral(scalar.dtype) and not torch.can_cast(scalar.dtype, arg.dtype):
        raise DefinitionError(f"a tensor of {DATA_TYPES[arg.dtype]} cannot hold a value of {DATA_TYPES[scalar.dtype]}")
    filling = ctx.operand(scalar, arg.dtype, arg.rank)
    return Value(ctx.b.embed(ctx.whole(arg), filling, shape, before, [1] * arg.rank), shape, unpadded=arg)


@op("cat")
def _cat(ctx: OpContext, tensors: Sequence[Value], dim: int = 0, manual_padding: bool = False) -> Value:
    """Concatenate tensors. With `manual_padding`, each part has already been padded to the result's shape."""
    if not tensors or not all(isinstance(x, Value) for x in tensors):
        raise DefinitionError("it takes a list of one or more tensors")
    if manual_padding:
        tensors = [x.unpadded or x for x in tensors]
    first, axis = tensors[0], axis_of(dim, tensors[0].rank)
    parts = []
    for x in tensors:
        if (x.dtype, x.rank) != (first.dtype, first.rank):
            kinds = " and ".join(f"{DATA_TYPES[y.dtype]} of rank {y.rank}" for y in (first, x))
            raise DefinitionError(f"the parts must agree in dtype and rank, but there are {kinds}")
        shape: Shape = replaced(first.shape, axis, x.shape[axis])
        for k, (a, b) in enumerate(zip(shape, x.shape, strict=True)):
            ctx.extents.match(a, b, f"axis {k}")
        parts.append(ctx.fit(ctx.whole(x), shape))
    return Value.of(ctx.b.cat([t for t in parts if t.shape[axis] is not ZERO] or parts[:1], axis))


@op("triu")
def _triu(ctx: OpContext, arg: Value, diagonal: int = 0) -> Value:
    if arg.rank < 2:
        raise DefinitionError(f"it takes a tensor of two or more axes, not of {arg.rank}")
    first = ctx.size(diagonal)
    kept = ctx.b.iota(arg.shape[-2:], lambda row, column: less(first, column - row + 1), torch.bool)
    result: Value = OPS["where"](ctx, Value.of(kept), Value.of(ctx.whole(arg)), Scalar.of(0, arg.dtype))
    return result
