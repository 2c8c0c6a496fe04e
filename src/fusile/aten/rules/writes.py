"""Translates the ops that write to a tensor: `copy_` and scatters. An out-of-place form first copies its operand."""

import functools
from collections.abc import Callable, Sequence

import torch

from fusile.aten.graphs import traced
from fusile.aten.registry import Argument, Scalar, Site, Unsupported, axis_of, rule
from fusile.aten.rules.assertions import as_fill_value
from fusile.aten.rules.indexing import advanced_positions, along
from fusile.aten.support import mutates
from fusile.ir.builder import Positions
from fusile.ir.combiners import MAX, MIN, PROD, SUM, Combiner
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, Expr, product
from fusile.ir.ops import Constant, Operand, Shape, Tensor, coordinates, is_disjoint, replaced

aten = torch.ops.aten

_COMBINERS = {"sum": SUM, "add": SUM, "prod": PROD, "multiply": PROD, "amax": MAX, "amin": MIN}
_LARGE_TARGET = 1 << 23  # An fp32 copy of more elements than this does not stay in the L2 cache.
_DENSE_SHARE = 2  # With terms for half of the rows, it pays to gather one term of each row instead of scattering it.
_LONG_ROW = 64  # With rows this long, CUDA eager's `index_put` rounds after each term, as its `index_add` always does.
_MANY_TERMS = 1 << 18  # Scattering fewer elements than this takes no longer than a launch.
_LEAST_SLICE = 16  # If a slice has fewer elements, a note for each slice is not much smaller than the target.

# For each op whose result is its first argument with some elements changed, the op that changes them in place.
IN_PLACE = {aten.copy.default: aten.copy_.default}


def _writes(names: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register a rule for the named overloads and for their in-place forms."""
    both: list[str] = []
    for overload in names.split():
        name, _, form = overload.partition(".")
        pure, in_place = (getattr(getattr(aten, op), form or "default") for op in (name, f"{name}_"))
        IN_PLACE[pure] = in_place
        both += str(pure), str(in_place)
    return rule(" ".join(both), alias=True)


def _whole(s: Site, x: Tensor) -> Tensor:
    """Return a view of all of `x`, so that no later pass mistakes the changed tensor for its old value."""
    return s.b.view(x, s.shape, lambda *at: at)


def _new(s: Site, x: Operand, dtype: torch.dtype) -> Tensor:
    if (strides := s.sizes.find_all(traced(s.node).stride())) is None or not _is_disjoint(s, s.shape, strides):
        raise Unsupported("for a result that overlaps itself")
    return s.b.lay_out(s.b.apply("copy", x, dtype=dtype, shape=s.shape), strides)


def _is_disjoint(s: Site, shape: Shape, strides: Shape) -> bool:
    return is_disjoint(*(list(map(s.sizes.example, part)) for part in (shape, strides)))


def _value(s: Site, x: Argument, shape: Shape, dtype: torch.dtype) -> Operand:
    if not isinstance(x, Tensor):
        return s.operand(x, dtype)
    while len(x.shape) > len(shape):  # leading axes of one element
        x = s.b.reshape(x, x.shape[1:])
    return s.b.cast(s.fit(x, shape), dtype)


@rule("copy_", alias=True)
def _copy(s: Site, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not _is_disjoint(s, x.shape, x.strides):
        raise Unsupported("for a target that overlaps itself")
    s.b.write(x, _value(s, source, x.shape, x.dtype), x.shape, lambda *at: at)
    return _whole(s, x)


def _require_free_order() -> None:
    if torch.are_deterministic_algorithms_enabled():
        raise Unsupported(reason="deterministic algorithms are asked for")


def _dwarfs_its_terms(s: Site, shape: Shape) -> bool:
    """Return whether the result is a large tensor of 16-bit floats, with at least as many elements as `shape`.

    An fp32 copy of such a result would cause most of the traffic of a scatter-add of `shape` into it.
    """
    target, terms = (s.sizes.example(product(extents)) for extents in (s.shape, shape))
    return s.dtype in HALVES and target > _LARGE_TARGET and target >= terms


def _adds_in_16_bits(s: Site, shape: Shape, scatters_rows: bool) -> bool:
    """Return whether a scatter-add of `shape` should round after each term, as eager does, and need no fp32 copy."""
    if not (scatters_rows and _dwarfs_its_terms(s, shape) and traced(s.node).is_contiguous()):
        return False
    row = s.sizes.example(shape[-1])  # It must be even, since the atomic for one lone half is a compare-and-swap loop.
    return row >= _LONG_ROW and row % 2 == 0 and s.gpu is not None and s.gpu().has_vector_atomics


def _scatter(
    s: Site,
    x: Operand,
    value: Argument,
    shape: Shape,
    position: Positions,
    combiner: Combiner | None = None,
    scatters_rows: bool = False,
) -> Tensor:
    """Scatter `value` into `x`, in place if the op is. `scatters_rows` says that the last axis is not indexed.

    Values of under 32 bits are combined in a wide copy and rounded once, unless `_adds_in_16_bits`.
    """
    is_exact = combiner in (MAX, MIN) or (combiner and not s.dtype.is_floating_point)
    if not is_exact:
        _require_free_order()
    if not mutates(s.node.target) and (result := _without_scattering(s, x, value, shape, position, combiner)):
        return result
    dtype = s.dtype
    if combiner and dtype.itemsize < 4 and not (combiner is SUM and _adds_in_16_bits(s, shape, scatters_rows)):
        dtype = torch.float32 if dtype.is_floating_point else torch.int32
    if not mutates(s.node.target):
        if combiner is SUM and dtype in HALVES and (rows := _rows_of_a_dense_scatter(s, value, shape, position)):
            terms = s.b.apply("copy", _value(s, value, shape, dtype), shape=shape)
            return _gather_then_scatter(s, x, terms, rows)
        target = _new(s, x, dtype)
    elif isinstance(x, Tensor) and x.dtype == dtype and _is_disjoint(s, x.shape, x.strides):
        target = x
    else:
        raise Unsupported("in place, for a target that overlaps itself or combines values of under 32 bits")
    operand = _value(s, value, shape, s.dtype)
    operand = s.b.cast(operand, dtype) if isinstance(operand, Tensor) else s.constant(operand.value, dtype)
    s.b.write(target, operand, shape, position, combiner)
    if target is x:
        return _whole(s, target)
    return target if dtype == s.dtype else _new(s, target, s.dtype)


def _without_scattering(
    s: Site, x: Operand, value: Argument, shape: Shape, position: Positions, combiner: Combiner | None
) -> Tensor | None:
    """Compute a large scatter of whole slices elementwise, if one note for each slice says what becomes of it.

    For `x.index_fill(1, columns, 7)`, only the notes are scattered: a flag for each column. The result is then
    `where(flags, 7, x)`, which moves in whole vectors and fuses with its neighbours. If one value is added to all the
    chosen slices, the note is how often each is chosen. For a copy, it is the number of the term that the slice gets.
    """
    if combiner not in (None, SUM) or not (found := _scattered_axis(s, shape, position)):
        return None
    b, (axis, chosen) = s.b, found
    notes = replaced((ONE,) * len(shape), axis, s.shape[axis])
    terms = _value(s, value, shape, s.dtype)
    terms = b.with_rank(terms, len(shape)) if isinstance(terms, Tensor) else terms

    def scattered(initial: Constant, note: Operand) -> Tensor:
        table = b.apply("copy", initial, shape=notes)
        b.write(table, note, chosen.shape, lambda *at: replaced(at, axis, chosen), combiner)
        return table

    if isinstance(terms, Tensor) and terms.shape[axis] is not ONE:
        if combiner or s.sizes.example(shape[axis]) * _DENSE_SHARE < s.sizes.example(s.shape[axis]):
            return None
        nobody, first = s.constant(-1, torch.int64), s.constant(0, torch.int64)
        winners = scattered(nobody, b.iota(chosen.shape, lambda *at: at[axis]))
        some_term, terms = b.apply("maximum", winners, first), s.broadcast(terms, shape)
        is_chosen = b.apply("ne", winners, nobody)
        changed: Operand = b.gather(terms, s.shape, lambda *at: replaced(at, axis, some_term))
    elif combiner:
        never = s.constant(0, torch.int32)
        counts = scattered(never, s.constant(1, torch.int32))
        is_chosen = b.apply("ne", counts, never)
        if s.dtype.is_floating_point:
            changed = s.apply("fma", b.cast(counts, s.wide), terms, x)
        else:
            changed = s.apply("add", x, s.apply("mul", b.cast(counts, s.dtype), terms))
    else:
        is_chosen, changed = scattered(s.constant(False, torch.bool), s.constant(True, torch.bool)), terms
    return _new(s, s.apply("where", is_chosen, changed, x), s.dtype)


def _scattered_axis(s: Site, shape: Shape, position: Positions) -> tuple[int, Tensor] | None:
    """If a large scatter takes whole slices along one axis, return that axis and the positions of the slices."""
    if len(shape) != len(s.shape) or s.sizes.example(product(shape)) < _MANY_TERMS:
        return None
    at = coordinates(shape)
    moved = [(k, i) for k, i in enumerate(position(*at)) if i is not at[k] or shape[k] is not s.shape[k]]
    if len(moved) != 1 or not isinstance(positions := moved[0][1], Tensor):
        return None
    axis, positions = moved[0][0], s.b.with_rank(positions, len(shape))
    is_vector = positions.shape == replaced((ONE,) * len(shape), axis, shape[axis])
    is_thick = s.sizes.example(product(replaced(shape, axis, ONE))) >= _LEAST_SLICE
    return (axis, positions) if is_vector and is_thick else None


def _rows_of_a_dense_scatter(s: Site, value: Argument, shape: Shape, position: Positions) -> Tensor | None:
    """If a scatter into a matrix takes whole rows, and has terms for a good part of them, return its row numbers."""
    count = product(shape[:-1]).value
    if len(s.shape) != 2 or not count or not isinstance(value, Tensor) or shape[-1] is not s.shape[-1]:
        return None
    rows, column = position(*coordinates(shape))
    takes_rows = isinstance(rows, Tensor) and column is coordinates(shape)[-1] and rows.shape == (*shape[:-1], ONE)
    is_dense = count * _DENSE_SHARE >= s.sizes.example(s.shape[0])
    return rows if isinstance(rows, Tensor) and takes_rows and is_dense else None


def _gather_then_scatter(s: Site, x: Operand, terms: Tensor, rows: Tensor) -> Tensor:
    """Add the rows of `terms` to those of `x`, with atomics only where a row gets several terms.

    Each term writes its own number to its row, and any one of them wins. The copy of `x` gathers each row's winner as
    it is made, which saves reading and writing that row again. The scatter has -0 in the winners' place, and a vector
    atomic skips that.
    """
    b, (height, width) = s.b, s.shape
    count = product(terms.shape[:-1])
    terms, rows = b.reshape(terms, (count, width)), b.reshape(rows, (count, ONE))
    numbers, nobody = b.iota(rows.shape, lambda term, _: term), s.constant(-1, torch.int64)
    winners = b.apply("copy", nobody, shape=(height, ONE))
    b.write(winners, numbers, rows.shape, lambda _, zero: (rows, zero))

    some_term = b.apply("maximum", winners, s.constant(0, torch.int64))
    added = s.apply("add", x, b.gather(terms, s.shape, lambda _, column: (some_term, column)))
    target = _new(s, s.apply("where", b.apply("ne", winners, nobody), added, x), s.dtype)

    has_won = b.apply("eq", b.gather(winners, rows.shape, lambda _, zero: (rows, zero)), numbers)
    others = b.apply("where", has_won, s.constant(-0.0, s.dtype), terms)
    b.write(target, others, terms.shape, lambda _, column: (rows, column), SUM)
    return target


@_writes("index_put")
@rule("_unsafe_index_put", alias=True)
def _index_put(
    s: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    if mask and mask.dtype == torch.bool and all(n is ONE for n in values.shape):
        return _fill_where(s, x, s.b.unsqueeze(mask, range(len(mask.shape), len(x.shape))), values, accumulate)
    scatters_rows = len(indices) < len(x.shape) or indices[-1] is None
    return _scatter(s, x, values, *advanced_positions(s, x, indices), SUM if accumulate else None, scatters_rows)


def _fill_where(s: Site, x: Tensor, mask: Tensor, value: Tensor, accumulate: bool) -> Tensor:
    new = _value(s, value, s.shape, s.dtype)
    filled = s.apply("where", s.operand(mask, torch.bool), s.apply("add", x, new) if accumulate else new, x)
    return _copy(s, x, filled) if mutates(s.node.target) else _new(s, filled, s.dtype)


@_writes("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter_along(
    s: Site, x: Tensor, dim: int, positions: Tensor, source: Argument, reduce: str | None = None
) -> Tensor:
    shape, axis = positions.shape, axis_of(dim, min(len(x.shape), len(positions.shape)))
    if isinstance(source, Tensor) and source.shape != shape:
        rank = len(source.shape)
        source = s.b.view(source, shape, lambda *at: at[:rank])
    return _scatter(
        s, x, source, shape, lambda *at: replaced(at, axis, positions), (reduce and _COMBINERS[reduce]) or None
    )


_writes("scatter_add")(functools.partial(_scatter_along, reduce="sum"))


@_writes("scatter_reduce.two")
def _scatter_reduce(
    s: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce not in _COMBINERS or not include_self:
        raise Unsupported("for a mean, or without the operand's own values")
    return _scatter_along(s, x, dim, positions, source, reduce)


def _slices(s: Site, x: Tensor, dim: int, positions: Tensor, source: Argument, combiner: Combiner | None) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    shape = replaced(x.shape, axis, positions.shape[0] if positions.shape else ONE)
    if isinstance(source, Tensor) and 0 < len(source.shape) < len(shape):
        raise Unsupported("for a source with fewer axes")

    def position(*at: Expr) -> Sequence[Expr | Tensor]:
        return replaced(at, axis, along(s, positions, shape, axis + 1))

    return _scatter(s, x, source, shape, position, combiner, scatters_rows=axis < len(shape) - 1)


@_writes("index_add")
def _index_add(s: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    if isinstance(alpha, Expr) or alpha != 1:
        source = s.apply("mul", source, s.operand(alpha))
    return _slices(s, x, dim, positions, source, SUM)


@_writes("index_copy")
def _index_copy(s: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    return _slices(s, x, dim, positions, source, None)


@_writes("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(s: Site, x: Tensor, dim: int, positions: Tensor, value: Argument) -> Tensor:
    value = as_fill_value(s, value)
    return _scatter(s, x, value, *advanced_positions(s, x, [*[None] * axis_of(dim, len(x.shape)), positions]))


@rule("embedding_dense_backward", alias=True)
def _embedding_backward(s: Site, grad: Tensor, rows: Tensor, _: object, padding: int | Expr, by_count: bool) -> Tensor:
    if by_count:
        raise Unsupported("when scaled by frequency")
    shape = (*grad.shape[:-1], s.shape[1])
    rows = along(s, rows, shape, len(shape) - 1)
    if isinstance(padding, Expr) or padding >= 0:
        is_padding = s.apply("eq", rows, s.operand(padding, rows.dtype), dtype=torch.bool)
        grad = s.apply("where", is_padding, s.operand(0), grad)
    if _dwarfs_its_terms(s, shape):
        return _sum_in_slots(s, grad, rows)
    return _scatter(s, s.operand(0), grad, shape, lambda *at: (rows, at[-1]), SUM)


def _sum_in_slots(s: Site, terms: Tensor, rows: Tensor) -> Tensor:
    """Add up the rows of `terms` in a table of zeros, with fp32 sums for only those rows of the table that get a term.

    Each term writes its own number as its row's *slot*, and any one of them wins. For a table of five rows and the
    indices [3, 0, 3], the slots may be [1, 3, 3, 2, 3]. The first and last terms are then summed in slot 2, and the
    table is gathered from the slots. The extra slot 3 stays zero, and serves all the rows that get no term.
    """
    _require_free_order()
    b, (height, width) = s.b, s.shape
    count = product(terms.shape[:-1])
    terms = b.cast(b.reshape(terms, (count, width)), s.wide)
    rows = b.reshape(rows, (count, ONE))

    slots = b.iota((height, ONE), lambda *_: count)
    b.write(slots, b.iota(rows.shape, lambda term, _: term), rows.shape, lambda _, zero: (rows, zero))
    slot_of_term = b.gather(slots, rows.shape, lambda _, zero: (rows, zero))

    sums = b.apply("copy", s.constant(0, s.wide), shape=(count + 1, width))
    b.write(sums, terms, terms.shape, lambda _, column: (slot_of_term, column), SUM)
    return _new(s, b.gather(sums, s.shape, lambda _, column: (slots, column)), s.dtype)
