"""Defines the ops that run as calls of PyTorch's libraries: matmuls and sorts."""

from collections.abc import Callable
from functools import partial
from string import ascii_lowercase
from typing import Any

import torch
import torch.nn.functional as F

from fusile.compose.matmul import checked_ends, grouped_length, has_long_groups
from fusile.compose.skinny_matmul import Groups
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES
from fusile.frontends.nvfuser.ops.quantization import example
from fusile.frontends.nvfuser.translate.context import OpContext, Value, axis_of, op
from fusile.ir.dtypes import HALVES
from fusile.ir.ops import Shape, Tensor, replaced

_FLOATS = (*HALVES, torch.float32, torch.float64)


def as_typed(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `target` with autocast off, since a definition states its own types."""
    kind = args[0].device.type
    if not torch.is_autocast_enabled(kind):
        return target(*args, **kwargs)
    with torch.autocast(kind, enabled=False):
        return target(*args, **kwargs)


def letters(count: int) -> str:
    """Return `count` distinct axis labels. Axes beyond the alphabet get a dot, and so cannot be cut."""
    return ascii_lowercase[:count].rjust(count, ".")


def _result(ctx: OpContext, shape: Shape, *operands: Value) -> Tensor:
    """Return a new, contiguous tensor for the result of a matmul, whose operands must all have one type."""
    if len({x.dtype for x in operands}) > 1:
        raise DefinitionError(
            f"the operands differ in dtype: {' and '.join(str(DATA_TYPES[x.dtype]) for x in operands)}"
        )
    return ctx.b.tensor(shape, operands[0].dtype)


def _plain_matmul(
    ctx: OpContext, target: Callable[..., Any], operands: dict[str, Value], shape: Shape, transposes_b: bool = False
) -> Value:
    """Append a `Matmul`, or an ordinary call if an operand is a vector or is not of an ordinary float type."""
    out, target = _result(ctx, shape, *operands.values()), partial(as_typed, target)
    if min(operands["a"].rank, operands["b"].rank) >= 2 and out.dtype in _FLOATS:
        return ctx.matmul(target, operands, out, transposes_b)
    result: Value = ctx.call(target, list(operands.values()), out)
    return result


@op("matmul")
def _matmul(ctx: OpContext, arg1: Value, arg2: Value) -> Value:
    if not arg1.rank or not arg2.rank:
        raise DefinitionError("each operand needs an axis")
    ctx.extents.match(arg1.shape[-1], arg2.shape[-min(arg2.rank, 2)], "the axis that is summed over")
    shape = (*ctx.broadcast(arg1.shape[:-2], arg2.shape[:-2]), *arg1.shape[-2:-1], *arg2.shape[1:][-1:])
    result = _plain_matmul(ctx, _multiply, {"a": arg1, "b": arg2}, shape)
    batch = letters(max(arg1.rank, arg2.rank, 2) - 2)
    m = "M" if arg1.rank > 1 else ""
    n = "N" if arg2.rank > 1 else ""
    ctx.label(f"{batch}{m}K", f"{batch}K{n}", batch + m + n, fills=bool(m and n))
    return result


@op("linear")
def _linear(ctx: OpContext, arg1: Value, arg2: Value, bias: Value | None = None) -> Value:
    if not arg1.rank or arg2.rank not in (1, 2) or (bias and (bias.rank, arg2.rank) != (1, 2)):
        raise DefinitionError("it takes an input with an axis, a weight with one or two, and with two a bias with one")
    ctx.extents.match(arg1.shape[-1], arg2.shape[-1], "the axis that is summed over")
    operands = {"a": arg1, "b": arg2}
    if bias:
        ctx.extents.match(arg2.shape[0], bias.shape[0], "the axis of the bias")
        operands["bias"] = bias
    result = _plain_matmul(ctx, _affine, operands, (*arg1.shape[:-1], *arg2.shape[:-1]), transposes_b=True)
    rows = letters(arg1.rank - 1)
    n = "N" if arg2.rank > 1 else ""
    operand_labels = [f"{rows}K", f"{n}K", n][: len(operands)]
    ctx.label(*operand_labels, rows + n, window="K", fills=bool(rows and n))
    return result


def _affine(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    window: tuple[int, int] = (0, 0),
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute a linear layer. If K is cut into parts, only the part whose `window` starts at 0 adds the bias."""
    bias = None if window[0] else bias
    return F.linear(x, weight, bias) if out is None else _multiply(x, weight.t(), bias, out=out)


def _multiply(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute a matmul, into `out` if it is given. `torch.matmul` itself mistakes the shape of an `out` with gaps."""
    if out is None:
        return torch.matmul(a, b)
    if out.dim() > 3 and not out.is_contiguous():
        return out.copy_(_multiply(a, b, bias, out=out.new_empty(out.shape)))
    plain: Callable[..., Any]
    biased: Callable[..., Any]
    if b.dim() == 2 and (out.dim() == 2 or out.is_contiguous()):
        plain, biased, a, flat = torch.mm, torch.addmm, a.flatten(0, -2), out.flatten(0, -2)
    else:
        plain, biased = torch.bmm, torch.baddbmm
        a, b, flat = (x.expand(*out.shape[:-2], -1, -1).flatten(0, -3) for x in (a, b, out))
    if bias is None:
        plain(a, b, out=flat)
    else:
        biased(bias, a, b, out=flat)
    return out


def grouped_mm(ctx: OpContext, mat1: Value, mat2: Value, offsets: Value) -> Value:
    """Call the library's grouped matmul. `offsets` holds the end of each group.

    The ranks of the operands decide which axis is grouped: M for (2, 3), K for (2, 2), and N for (3, 2).
    """
    ranks = mat1.rank, mat2.rank
    if ranks not in ((2, 2), (2, 3), (3, 2)) or (offsets.rank, offsets.dtype) != (1, torch.int32):
        raise DefinitionError("it takes a matrix, a matrix or a batch of them, and a vector of Int32 offsets")
    ctx.extents.match(mat1.shape[-1], mat2.shape[-2], "the axis that is summed over")
    for operand in mat1, mat2:
        if operand.rank == 3:
            ctx.extents.match(operand.shape[0], offsets.shape[0], "the axis of the groups")
    shape = (*(offsets.shape if ranks == (2, 2) else ()), mat1.shape[-2], mat2.shape[-1])
    out, target = _result(ctx, shape, mat1, mat2), partial(as_typed, _grouped)
    length = grouped_length(mat1.shape, mat2.shape)
    may_generate = mat1.rank == 2 and out.dtype in HALVES and not ctx.by_hand
    if may_generate and has_long_groups(length, offsets.shape[0], partial(example, ctx)):
        ends = ctx.whole(offsets)
        checked = Value.of(checked_ends(Groups.of(ctx.b, ends, length), ends))
        result = ctx.matmul(target, {"a": mat1, "b": mat2, "ends": checked}, out)
    else:
        result = ctx.call(target, (mat1, mat2, offsets), out)
    m, k, n = (
        "." if ranks == grouped else letter for letter, grouped in zip("MKN", [(2, 3), (2, 2), (3, 2)], strict=True)
    )
    ctx.label(f".{m}{k}", f".{k}{n}", ".", f".{m}{n}")
    return result


def _grouped(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return F.grouped_mm(_aligned(a), _aligned(b), offs=offsets)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Return `x`, or a padded copy if its rows or columns do not start at multiples of 16 bytes, as in some chunks."""
    *outer, least = sorted(x.stride(), reverse=True)
    unit = 16 // x.itemsize
    if least == 1 and 1 in x.stride()[-2:] and not x.data_ptr() % 16 and not any(step % unit for step in outer):
        return x
    return x.new_empty(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % unit)[..., : x.shape[-1]].copy_(x)


@op("topk")
def _topk(ctx: OpContext, arg: Value, k: object, dim: int = -1, largest: bool = True, sorted: bool = False) -> Any:
    axis, count = axis_of(dim, arg.rank), ctx.extents.extent(ctx.size(k))
    if ctx.extents.is_less(arg.shape[axis], count):
        raise DefinitionError(
            f"axis {axis} has {ctx.extents.show(arg.shape[axis])} elements, not {ctx.extents.show(count)}"
        )
    results = tuple(ctx.b.tensor(replaced(arg.shape, axis, count), dtype) for dtype in (arg.dtype, torch.int64))
    values = ctx.call(torch.topk, (arg, count, axis, bool(largest), bool(sorted)), results)
    ctx.label(*["".join(replaced(letters(arg.rank), axis, "."))] * 3)
    return values


@op("argsort")
def _argsort(ctx: OpContext, arg: Value, dim: int, descending: bool = False, stable: bool = False) -> Any:
    if not arg.rank:  # As in PyTorch, a tensor with no axes is sorted like a vector of one element.
        axis_of(dim, 1)
        return Value.of(ctx.b.full((), 0, torch.int64))
    options: dict[str, Any] = {"dim": axis_of(dim, arg.rank), "descending": bool(descending), "stable": bool(stable)}
    order = ctx.call(torch.argsort, [arg], ctx.b.tensor(arg.shape, torch.int64), **options)
    ctx.label(*["".join(replaced(letters(arg.rank), options["dim"], "."))] * 2)
    return order
