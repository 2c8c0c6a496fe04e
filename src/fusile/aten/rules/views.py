"""Translates the ops that only move elements: views, and the copies that pad, join or repeat."""

from collections.abc import Callable, Iterator, Sequence

import torch

from fusile.aten.registry import RULES, Scalar, Site, Unsupported, axis_of, rule
from fusile.ir.combiners import SUM
from fusile.ir.expr import FALSE, ONE, ZERO, Expr, expr, less, maximum, product, total, within
from fusile.ir.ops import IndexMap, Operand, Shape, Tensor, coordinates, replaced

Position = int | Expr

_MOST_PARTS = 32  # every element of a generated cat tests the bounds of every part


def _from_front(position: Position | None, extent: Expr) -> Expr:
    """Return a position, or the start of a nonempty slice, with a negative one counted from the end."""
    at = expr(0 if position is None else position)
    return at if at.lo >= 0 else maximum(at + extent * less(at, 0), ZERO)


@rule("view _unsafe_view alias detach unsqueeze squeeze squeeze.dim squeeze.dims lift_fresh", alias=True)
@rule("view_copy alias_copy detach_copy unsqueeze_copy squeeze_copy squeeze_copy.dim squeeze_copy.dims")
def _reshape(s: Site, x: Tensor, *_: object) -> Tensor:
    if [n for n in x.shape if n is not ONE] != [n for n in s.shape if n is not ONE]:
        return s.b.reshape(x, s.shape)

    def position(*at: Expr) -> list[Expr]:
        moving = (i for i, n in zip(at, s.shape, strict=True) if n is not ONE)
        return [ZERO if n is ONE else next(moving) for n in x.shape]

    return s.b.view(x, s.shape, position)


@rule("permute", alias=True)
@rule("permute_copy")
def _permute(s: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis_of(dim, len(dims)) for dim in dims]
    return s.b.view(x, s.shape, lambda *at: [at[order.index(axis)] for axis in range(len(at))])


@rule("t transpose.int", alias=True)
@rule("t_copy transpose_copy.int")
def _transpose(s: Site, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(s, x, order)


@rule("expand", alias=True)
@rule("expand_copy")
def _expand(s: Site, x: Tensor, *_: object, **__: object) -> Tensor:
    return s.expand(x, s.shape)


@rule("slice.Tensor", alias=True)
@rule("slice_copy.Tensor narrow_copy")
def _slice(
    s: Site, x: Tensor, dim: int = 0, start: Position | None = None, _: object = None, step: Position = 1
) -> Tensor:
    first = _from_front(start, x.shape[dim])
    axis = axis_of(dim, len(x.shape))
    return s.b.view(x, s.shape, lambda *at: replaced(at, axis, first + at[axis] * step))


@rule("select.int", alias=True)
@rule("select_copy.int")
def _select(s: Site, x: Tensor, dim: int, position: Position) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    return s.b.view(x, s.shape, lambda *at: (*at[:axis], _from_front(position, x.shape[axis]), *at[axis:]))


@rule("unbind.int", alias=True)
@rule("unbind_copy.int")
def _unbind(s: Site, x: Tensor, dim: int = 0) -> Iterator[Tensor]:
    return (_select(s, x, dim, position) for position in range(len(s.shapes)))


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", alias=True)
@rule("split_copy.Tensor split_with_sizes_copy")
def _split(s: Site, x: Tensor, _: object, dim: int = 0) -> Iterator[Tensor]:
    axis, start = axis_of(dim, len(x.shape)), ZERO
    for shape in s.shapes:
        yield s.b.view(x, shape, lambda *at, start=start: replaced(at, axis, start + at[axis]))
        start += shape[axis]


@rule("unfold", alias=True)
@rule("unfold_copy")
def _unfold(s: Site, x: Tensor, dim: int, _: object, step: int) -> Tensor:
    if not x.shape:
        return _reshape(s, x)
    axis = axis_of(dim, len(x.shape))
    return s.b.view(x, s.shape, lambda *at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


def _corner(offset: Position) -> tuple[Expr, Expr]:
    """Return the row and the column at which a diagonal starts."""
    return maximum(-expr(offset), ZERO), maximum(expr(offset), ZERO)


@rule("diagonal", alias=True)
@rule("diagonal_copy")
def _diagonal(s: Site, x: Tensor, offset: Position = 0, first: int = 0, second: int = 1) -> Tensor:
    starts = dict(zip((axis_of(dim, len(x.shape)) for dim in (first, second)), _corner(offset), strict=True))

    def position(*at: Expr) -> list[Expr]:
        others = iter(at)
        return [starts[axis] + at[-1] if axis in starts else next(others) for axis in range(len(x.shape))]

    return s.b.view(x, s.shape, position)


@rule("as_strided", alias=True)
@rule("as_strided_copy")
def _as_strided(s: Site, x: Tensor, _: object, strides: Sequence[Position], offset: Position | None = None) -> Tensor:
    """Translate an `as_strided` that stays within a dense tensor.

    An explicit offset counts from the start of the storage. No guard fixes that for an input, so an offset is accepted
    only for a tensor that a kernel of this graph makes.
    """
    source = s.node.all_input_nodes[0]
    made = RULES.get(str(source.target))
    made_here = made and not made.alias and s.sizes.find(source.meta["val"].storage_offset()) is ZERO
    start, steps = expr(0 if offset is None else offset), list(map(expr, strides))
    last = start + total((n - 1) * step for n, step in zip(s.shape, steps, strict=True))
    if (
        not s.sizes.is_dense(x.shape, x.strides)
        or less(last, product(x.shape)).value != 1
        or not (offset is None or made_here)
    ):
        raise Unsupported("for memory that may lie outside the tensor")

    def position(*at: Expr) -> list[Expr]:
        return _position(start + total(i * step for i, step in zip(at, steps, strict=True)), x.shape, x.strides)

    return s.b.view(x, s.shape, position)


def _position(address: Expr, shape: Sequence[Expr], strides: Sequence[Expr]) -> list[Expr]:
    """Return the coordinates of the element at `address` in a dense tensor."""
    return [ZERO if n is ONE else address // step % n for n, step in zip(shape, strides, strict=True)]


# Copies


@rule("as_strided_scatter")
def _restrided(
    s: Site, base: Tensor, x: Tensor, _: object, strides: Sequence[Position], offset: Position | None = None
) -> Tensor:
    """Translate the case in which `x` replaces one run of a flat tensor, as in the gradient of a dense `as_strided`."""
    steps, start, count = list(map(expr, strides)), expr(0 if offset is None else offset), product(x.shape)
    is_flat = base.strides == (ONE,) and s.sizes.find(s.node.meta["val"].storage_offset()) is ZERO
    is_inside = is_flat and start.lo >= 0 and less(s.shape[0], start + count) is FALSE
    if not is_inside or not s.sizes.is_dense(x.shape, steps):
        raise Unsupported("for anything but one run of a flat tensor")
    run = s.b.view(s.b.cast(x, s.dtype), (count,), lambda address: _position(address, x.shape, steps))
    return run if count is s.shape[0] else s.b.embed(run, s.operand(base), s.shape, (start,), [1])


@rule("flip")
def _flip(s: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [axis_of(dim, len(x.shape) or 1) for dim in dims]
    return s.b.view(x, s.shape, lambda *at: [x.shape[k] - 1 - i if k in axes else i for k, i in enumerate(at)])


@rule("roll")
def _roll(s: Site, x: Tensor, shifts: Sequence[Position], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        count = product(x.shape)
        return s.b.reshape(_rolled(s, s.b.reshape(x, (count,)), shifts, [0]), s.shape)
    return _rolled(s, x, shifts, dims)


def _rolled(s: Site, x: Tensor, shifts: Sequence[Position], dims: Sequence[int]) -> Tensor:
    moves = [ZERO] * len(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        moves[axis_of(dim, len(x.shape))] -= shift
    return s.b.view(x, x.shape, lambda *at: [(i + m % n) % n for i, m, n in zip(at, moves, x.shape, strict=True)])


@rule("repeat")
def _repeat(s: Site, x: Tensor, _: object) -> Tensor:
    added = len(s.shape) - len(x.shape)
    return s.b.view(x, s.shape, lambda *at: [i % n for i, n in zip(at[added:], x.shape, strict=True)])


@rule("cat")
def _cat(s: Site, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(parts) > _MOST_PARTS:
        raise Unsupported(f"for more than {_MOST_PARTS} parts")
    axis = axis_of(dim, len(s.shape))
    fitted = [s.broadcast(part, replaced(s.shape, axis, part.shape[axis])) for part in parts]
    return s.b.cat([s.b.cast(part, s.dtype) for part in fitted], axis)


@rule("stack")
def _stack(s: Site, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(s, [s.b.unsqueeze(part, [axis_of(dim, len(s.shape))]) for part in parts], dim)


@rule("constant_pad_nd")
def _pad(s: Site, x: Tensor, amounts: Sequence[Position], value: Scalar = 0) -> Tensor:
    if isinstance(value, Expr):
        raise Unsupported("for a symbolic value")
    starts = [ZERO] * (len(x.shape) - len(amounts) // 2) + [expr(n) for n in reversed(amounts[::2])]
    return s.b.embed(x, s.operand(value), s.shape, tuple(starts), [1] * len(starts))


def _insert(s: Site, background: Operand | None, x: Tensor, dim: int, start: Position | None, step: Position) -> Tensor:
    axis, rank, stride = axis_of(dim, len(s.shape)), len(s.shape), expr(step).value
    if stride is None:
        raise Unsupported("for a symbolic step")
    x = s.b.cast(s.broadcast(x, replaced(s.shape, axis, x.shape[axis])), s.dtype)
    starts = replaced([ZERO] * rank, axis, _from_front(start, s.shape[axis]))
    return s.b.embed(x, background, s.shape, starts, replaced([1] * rank, axis, stride))


@rule("slice_scatter")
def _slice_scatter(
    s: Site,
    base: Tensor,
    x: Tensor,
    dim: int = 0,
    start: Position | None = None,
    _: object = None,
    step: Position = 1,
) -> Tensor:
    return _insert(s, s.operand(base), x, dim, start, step)


@rule("slice_backward")
def _slice_backward(s: Site, grad: Tensor, _: object, dim: int, start: Position, __: object, step: Position) -> Tensor:
    return _insert(s, None, grad, dim, start, step)


@rule("select_scatter")
def _select_scatter(s: Site, base: Tensor, x: Tensor, dim: int, position: Position) -> Tensor:
    return _insert(s, s.operand(base), s.b.unsqueeze(x, [axis_of(dim, len(s.shape))]), dim, position, 1)


@rule("select_backward")
def _select_backward(s: Site, grad: Tensor, _: object, dim: int, position: Position) -> Tensor:
    return _insert(s, None, s.b.unsqueeze(grad, [axis_of(dim, len(s.shape))]), dim, position, 1)


def _masked(
    s: Site, x: Tensor, shape: Shape, place: Callable[..., tuple[Sequence[Expr], Expr]], otherwise: Operand | None
) -> Tensor:
    """Build a masked index map. `place` returns the position in `x`, and the condition under which it is read."""
    at, mask = place(*coordinates(shape))
    index = tuple(ZERO if n is ONE else i for i, n in zip(at, x.shape, strict=True))
    out = s.b.tensor(shape, x.dtype)
    return s.b.add(IndexMap(outputs=(out,), source=x, index=index, mask=mask, otherwise=otherwise, origin=s.b.origin))


def _on_diagonal(s: Site, background: Operand | None, x: Tensor, offset: Position, first: int, second: int) -> Tensor:
    rows, columns = (axis_of(dim, len(s.shape)) for dim in (first, second))

    def place(*at: Expr) -> tuple[list[Expr], Expr]:
        along = at[rows] - _corner(offset)[0]
        others = [i for axis, i in enumerate(at) if axis not in (rows, columns)]
        return [*others, along], within(at[columns] - at[rows] - offset, ONE) & within(along, x.shape[-1])

    return _masked(s, s.b.cast(x, s.dtype), s.shape, place, background)


@rule("diag_embed")
def _diag_embed(s: Site, x: Tensor, offset: Position = 0, first: int = -2, second: int = -1) -> Tensor:
    return _on_diagonal(s, None, x, offset, first, second)


@rule("diagonal_scatter")
def _diagonal_scatter(
    s: Site, base: Tensor, x: Tensor, offset: Position = 0, first: int = 0, second: int = 1
) -> Tensor:
    return _on_diagonal(s, s.operand(base), x, offset, first, second)


@rule("diagonal_backward")
def _diagonal_backward(s: Site, grad: Tensor, _: object, offset: Position, first: int, second: int) -> Tensor:
    return _on_diagonal(s, None, grad, offset, first, second)


@rule("unfold_backward")
def _unfold_backward(s: Site, grad: Tensor, _: object, dim: int, size: int, step: int) -> Tensor:
    """Sum, for each element, the gradients of the windows that hold it. Those windows form a new last axis."""
    if not s.shape:
        return _reshape(s, grad)
    axis, overlaps = axis_of(dim, len(s.shape)), expr(-(-size // step))

    def place(*at: Expr) -> tuple[Sequence[Expr], Expr]:
        window, inside = at[axis] // step - at[-1], at[axis] % step + at[-1] * step
        return (*replaced(at[:-1], axis, window), inside), within(window, grad.shape[axis]) & less(inside, size)

    terms = _masked(s, grad, (*s.shape, overlaps), place, None)
    if overlaps is ONE:
        return _reshape(s, terms)
    return s.b.reduce(SUM, [s.b.cast(terms, s.wide)], [len(s.shape)])[0]


@rule("tril")
def _tril(s: Site, x: Tensor, diagonal: Position = 0) -> Tensor:
    kept = s.b.iota(s.shape[-2:], lambda row, column: less(column - row - 1, diagonal), torch.bool)
    return s.apply("where", kept, s.operand(x), s.operand(0))


@rule("triu")
def _triu(s: Site, x: Tensor, diagonal: Position = 0) -> Tensor:
    kept = s.b.iota(s.shape[-2:], lambda row, column: less(diagonal, column - row + 1), torch.bool)
    return s.apply("where", kept, s.operand(x), s.operand(0))
