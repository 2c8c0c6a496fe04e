"""The reference meaning of a `Dot`: a GEMM, which may be batched or grouped."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fusile.ir.expr import ZERO, Expr, Var, coefficient
from fusile.ir.matmul import SCALE_BLOCK, Dot, Grouping
from fusile.ir.ops import Shape, at_origin, coordinates

BAD_ENDS = "the ends of the groups do not ascend, or leave their axis"


def dot(op: Dot, values: Mapping[Any, Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Multiply the operands once `convert` has made floats of them. The result broadcasts to the op's shape."""
    a = convert(_operand(op, 0, values))
    if op.scales:
        of_a, of_b = (convert(_scales(op, side, values)) for side in (0, 1))
        return _contract(a * of_a, convert(_operand(op, 1, values)) * of_b)
    if op.ends is None:
        return _contract(a, convert(_operand(op, 1, values)))

    count, start, step = (int(e.evaluate(values)) for e in (op.groups, op.ends_offset, op.ends_step))
    bounds = [0, *(int(values[op.ends][start + g * step]) for g in range(count))]
    at = coordinates(op.domain)
    result = a.new_zeros([int(n.evaluate(values)) for n in op.domain])
    by_rows = op.grouping is Grouping.ROWS
    axis = next((k for k, i in enumerate(at) if i in (op.offsets[0] if by_rows else op.group).vars), None)
    if bounds != sorted(bounds) or bounds[-1] > a.shape[axis if by_rows and axis is not None else -1]:
        raise IndexError(BAD_ENDS)

    b = None if by_rows else convert(_operand(op, 1, values))
    for g, (first, end) in enumerate(itertools.pairwise(bounds)):
        if b is None:
            assert axis is not None
            matrix = convert(_operand(op, 1, values, g * int(op.group.evaluate(values))))
            result.narrow(axis, first, end - first).copy_(_contract(a.narrow(axis, first, end - first), matrix))
        else:
            target = result if axis is None else result.narrow(axis, g, 1)
            target.copy_(_contract(a[..., first:end], b[..., first:end]))
    return result


def sum_error(length: int) -> float:
    """Bound the error of a sum on the tensor cores, relative to the sum of the sizes of its terms.

    They truncate at each instruction, so that part of the error grows with the length and not with its root.
    """
    return torch.finfo(torch.float32).eps * (8 + 4 * math.sqrt(length) + length / 8)


def relative_error(op: Dot, length: int) -> float:
    error = sum_error(length)
    if op.operands[0].dtype.itemsize == 1:  # Their fp8 sums keep about 14 bits, until they are moved out.
        error += 2**-12 * (max(length / 32, 4) if op.accumulates_fast else 4)
    return error


def _operand(op: Dot, side: int, values: Mapping[Any, Any], shift: int = 0) -> torch.Tensor:
    """View one operand with the result's axes and then K. Each axis that the operand lacks has one element."""
    length, step = (int(e.evaluate(values)) for e in (op.length, op.steps[side]))
    return rows_at(values[op.operands[side]], op.offsets[side] + shift, op.domain, length, step, values)


def rows_at(
    flat: torch.Tensor, offset: Expr, domain: Shape, length: int, step: int, values: Mapping[Any, Any]
) -> torch.Tensor:
    """View `length` elements that lie `step` apart, from an `offset` on that is linear in the domain's coordinates."""
    shape, strides = [], []
    for i, n in zip(coordinates(domain), domain, strict=True):
        stride = coefficient(offset, i) if isinstance(i, Var) else ZERO
        assert stride is not None
        shape.append(1 if stride is ZERO else int(n.evaluate(values)))
        strides.append(int(stride.evaluate(values)))
    start = flat.storage_offset() + at_origin(offset, domain).evaluate(values)
    return flat.as_strided([*shape, length], [*strides, step], start)


def _scales(op: Dot, side: int, values: Mapping[Any, Any]) -> torch.Tensor:
    """Return the block scale of each element of one operand, in a shape that broadcasts to that of `_operand`."""
    flat: torch.Tensor = values[op.scales[side]]
    at = dict(values)
    for axis, (i, n) in enumerate(zip(coordinates(op.domain), op.domain, strict=True)):
        if isinstance(i, Var):  # Each coordinate is a range along its own axis, and K comes last.
            at[i] = torch.arange(n.evaluate(values), device=flat.device).view(-1, *[1] * (len(op.domain) - axis))
    block = torch.arange(op.length.evaluate(values), device=flat.device) // SCALE_BLOCK
    return flat[op.scale_offsets[side].evaluate(at) + block * op.scale_steps[side].evaluate(values)]


def _contract(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum("...k,...k->...", a, b)
