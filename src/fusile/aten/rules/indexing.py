"""Translates the ops that read at positions which another tensor holds."""

from collections.abc import Sequence

import torch

from fusile.aten.registry import Site, Unsupported, axis_of, rule
from fusile.ir.builder import Positions, broadcast_shapes
from fusile.ir.expr import Expr, product
from fusile.ir.ops import Shape, Tensor, replaced


def along(s: Site, positions: Tensor, shape: Shape, end: int) -> Tensor:
    """Prepare `positions` to broadcast to `shape`, with its last axis just before axis `end`."""
    if positions.dtype not in (torch.int32, torch.int64):
        raise Unsupported("for a mask as an index")
    positions, rank = s.fit(positions, shape[:end]), len(positions.shape)
    return s.b.unsqueeze(positions, range(rank, rank + len(shape) - end)) if end < len(shape) else positions


@rule("embedding")
def _embedding(s: Site, table: Tensor, rows: Tensor, *_: object) -> Tensor:
    return s.b.gather(table, s.shape, lambda *at: (along(s, rows, s.shape, len(s.shape) - 1), at[-1]))


@rule("gather")
def _gather(s: Site, x: Tensor, dim: int, positions: Tensor, sparse_grad: bool = False) -> Tensor:
    x = s.b.with_rank(x, len(x.shape) or 1)
    axis = axis_of(dim, len(x.shape))
    return s.b.gather(x, s.shape, lambda *at: replaced(at, axis, along(s, positions, s.shape, len(s.shape))))


@rule("index_select")
def _index_select(s: Site, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    if not x.shape:
        return _gather(s, x, 0, s.b.reshape(positions, ()))
    axis = axis_of(dim, len(x.shape))
    return s.b.gather(x, s.shape, lambda *at: replaced(at, axis, along(s, positions, s.shape, axis + 1)))


@rule("index.Tensor _unsafe_index.Tensor")
def _index(s: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return s.b.gather(x, *advanced_positions(s, x, indices, s.shape))


def advanced_positions(
    s: Site, x: Tensor, indices: Sequence[Tensor | None], known: Shape | None = None
) -> tuple[Shape, Positions]:
    """Return the shape of `x[indices]`, and a function that gives the position in `x` of each of its elements.

    The indices broadcast together. Their common axes replace the indexed axes if those are adjacent, and otherwise come
    first. For `x` [A, B, C] and indices of shape [N], `x[:, i, j]` is [A, N], while `x[i, :, j]` is [N, B].
    """
    given = {axis: t for axis, t in enumerate(indices) if t is not None}
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    common = broadcast_shapes(*(t.shape for t in given.values()))
    kept = [n for k, n in enumerate(x.shape) if k not in given]
    shape, end = known or (*kept[:start], *common, *kept[start:]), start + len(common)

    def from_front(axis: int) -> Tensor:
        """Return one axis's indices, with the negative ones counted from the end."""
        i = s.b.cast(along(s, given[axis], shape, end), torch.int64)
        size = x.shape[axis]
        extent = s.operand(size if size.value is None else size.value, torch.int64)
        negative = s.b.apply("lt", i, s.operand(0, torch.int64))
        return s.b.apply("where", negative, s.b.apply("add", i, extent), i)

    def position(*at: Expr) -> list[Expr | Tensor]:
        others = iter((*at[:start], *at[end:]))
        return [from_front(axis) if axis in given else next(others) for axis in range(len(x.shape))]

    return shape, position


@rule("take")
def _take(s: Site, x: Tensor, positions: Tensor) -> Tensor:
    return _index(s, s.b.reshape(x, (product(x.shape),)), [positions])
