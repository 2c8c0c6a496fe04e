"""Builds sums of products that are too narrow for the tensor cores, such as those of a depthwise convolution.

Each is a sum of `dot_term`s, which a stencil kernel computes with one fma for each term.
"""

from collections.abc import Sequence

import torch

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import SUM
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import ONE, TRUE, Expr
from fusile.ir.ops import IndexMap, Operand, Shape, Tensor, coordinates, dense_strides

LONGEST_SIDE, TINY_SIDE = 32, 4
MOST_FMAS_PER_BYTE = 3  # An H100 has 10 for each byte of DRAM, of which loading and unpacking the operands takes most.


def read(b: Builder, x: Tensor, domain: Shape, position: Sequence[Expr], exists: Expr = TRUE) -> Tensor:
    """Return `x[position]`, or zero where that does not exist, as the smallest tensor that broadcasts to `domain`."""
    out = b.tensor(_spanned(domain, *position, exists), x.dtype)
    return b.add(IndexMap(outputs=(out,), source=x, index=tuple(position), mask=exists, origin=b.origin))


def truth(b: Builder, domain: Shape, condition: Expr) -> Operand:
    """Return a condition in the coordinates of `domain` as an operand."""
    if condition.value is not None:
        return constant(condition.value, torch.bool)
    return b.iota(_spanned(domain, condition), lambda *_: condition, torch.bool)


def dot_sum(
    b: Builder,
    x: Tensor,
    y: Operand,
    live: Operand,
    domain: Shape,
    axes: Sequence[int],
    order: Sequence[int] | None = None,
) -> Tensor:
    """Sum `x * y` over these axes of `domain`, in the arithmetic type of `x`.

    A term counts only where `live` is true, so an infinite factor beside a missing one gives no NaN. `order` lists the
    result's axes from slowest to fastest.
    """
    terms = b.apply("dot_term", x, y, live, dtype=arithmetic_type(x.dtype), shape=domain)
    (total,) = b.reduce(SUM, [terms], axes, domain)
    return b.lay_out(total, dense_strides(total.shape, order))


def rounded(b: Builder, total: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a sum in the kernel that computes it, so that another kernel never reads it in the wider type."""
    return total if total.dtype == dtype else b.apply("computed_once", total, dtype=dtype)


def are_small_matrices(m: Expr, k: Expr, n: Expr, dtype: torch.dtype) -> bool:
    """Return whether the product of [m, k] and [k, n] would leave the library's tiles mostly empty.

    That is so if only one side is long, as when a cloud of points is rotated. It is also so if all sides are short and
    fmas keep up with memory.
    """
    _, middle, longest = sorted(side.hi for side in (m, k, n))
    moved = (m * k + k * n + m * n).hi * dtype.itemsize
    return middle <= TINY_SIDE or (longest <= LONGEST_SIDE and (m * k * n).hi <= MOST_FMAS_PER_BYTE * moved)


def small_matmuls(b: Builder, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    """Multiply [..., M, K] by [..., K, N], which gives `shape` in the arithmetic type."""
    domain = (*shape, x.shape[-1])
    *batch, m, n, k = coordinates(domain)
    factors = read(b, x, domain, (*batch, m, k)), read(b, y, domain, (*batch, k, n))
    return dot_sum(b, *factors, truth(b, domain, TRUE), domain, [len(shape)])


def _spanned(domain: Shape, *expressions: Expr) -> Shape:
    used = frozenset().union(*(e.vars for e in expressions))
    return tuple(n if i in used else ONE for i, n in zip(coordinates(domain), domain, strict=True))
