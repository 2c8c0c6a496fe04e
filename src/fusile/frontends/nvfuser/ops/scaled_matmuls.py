"""Defines matmuls of FP4 or FP8 operands with scales.

Both operands are converted exactly to bf16, so any GPU with tensor cores can run these. Block scales are read in the
layout of compose/scale_layout.py. Other scales are fp32, with one for the whole tensor or one for each row.
"""

from collections.abc import Callable
from functools import partial

import torch

from fusile.compose import block_scales, scale_layout
from fusile.compose.block_scales import E4M3, E8M0, FLOATS, FP4, MXFP8_BLOCK, NVFP4_BLOCK, OFFSETS
from fusile.compose.integers import Integers
from fusile.compose.scale_layout import TILE_ROWS
from fusile.compose.skinny_matmul import MOST_TOKENS, Groups, multiply
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DataType, torch_dtype
from fusile.frontends.nvfuser.ops import library
from fusile.frontends.nvfuser.ops.quantization import bits, demand, demand_pairs, example, group_count, number
from fusile.frontends.nvfuser.translate.context import OpContext, Value, op
from fusile.ir.builder import constant
from fusile.ir.combiners import SUM
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div
from fusile.ir.ops import Operand, Reduce, Tensor

_BF16, _F32 = torch.bfloat16, torch.float32
_MAKE_SCALES = ("nv_block_quantize", "nv_grouped_block_quantize", "preprocess_grouped_matmul_input_sf")

# Given the number of rows in a scale storage, this returns the storage row for each row of the matrix.
Rows = Callable[[Expr], Tensor]


def _operand(
    ctx: OpContext, side: int, matrix: Value, scale: Value, rows: Rows | None = None
) -> tuple[Tensor, Operand]:
    """Return an operand as bf16 [..., rows, K], and the scale that the epilogue must still apply to the sums.

    That scale is one number, or has the shape [..., rows]. `side` is 1 for the left operand and 2 for the right one.
    """
    b, name = ctx.b, f"scale{side}"
    demand(f"mat{side}", matrix, (FP4, E4M3, torch.float8_e5m2))
    demand(name, scale, (E4M3,) if matrix.dtype == FP4 else (E8M0, _F32))
    if matrix.dtype == FP4:
        demand_pairs(f"mat{side}", matrix, -side)
    *batch, i, j = range(matrix.rank)
    t = bits(ctx, matrix) if side == 1 else b.permute(bits(ctx, matrix), [*batch, j, i])
    if scale.dtype == _F32:
        return b.cast(t, _BF16), _for_rows(ctx, name, scale, t, 2 - side)

    each = NVFP4_BLOCK // 2 if matrix.dtype == FP4 else MXFP8_BLOCK
    if ctx.extents.value(t.shape[-1] % each):
        raise DefinitionError(
            f"the sum over mat{side} has {ctx.extents.show(t.shape[-1])} bytes, no multiple of a block's {each}"
        )
    scales = _block_scales(ctx, name, scale, (*t.shape[:-1], t.shape[-1] // each), rows)
    if matrix.dtype != FP4:
        return b.cast(block_scales.dequantize_mxfp8(b, t, scales), _BF16), constant(1, _F32)
    exact, lacking = block_scales.nvfp4_operand(b, t, scales, _BF16)
    return exact, constant(lacking, _F32)


def _for_rows(ctx: OpContext, name: str, scale: Value, matrix: Tensor, summed: int) -> Tensor:
    """Check an fp32 scale, and return it as one number or as [..., rows]. It may have a K axis of extent 1."""
    shape, wanted = list(scale.shape), matrix.shape[:-1]
    if all(n is ONE for n in shape):
        return number(ctx, name, scale)
    if len(shape) == len(matrix.shape):
        ctx.extents.match(shape.pop(summed - 2), ONE, f"the axis of {name} that is summed over")
    if len(shape) != len(wanted):
        raise DefinitionError(f"`{name}` must be one number, or have one for each row of the result or for each column")
    for n, m in zip(shape, wanted, strict=True):
        ctx.extents.match(n, m, f"an axis of {name}")
    return ctx.fit(ctx.b.reshape(ctx.whole(scale), tuple(shape)), wanted)


def _block_scales(ctx: OpContext, name: str, scale: Value, shape: tuple[Expr, ...], rows: Rows | None) -> Tensor:
    """Return the block scales as a plain tensor of `shape`, reading them from their swizzled storage if necessary."""
    if scale.rank != len(shape):
        raise DefinitionError(f"`{name}` must have {len(shape)} axes like its matrix, not {scale.rank}")
    if not scale.is_plain_scales and _comes_from_scales(ctx, scale.t):
        raise DefinitionError(f"`{name}` lost its layout in an op; give it as quantization or the layout's op made it")
    *batch, height, columns = shape
    laid_out = (*batch, scale.shape[-2], scale_layout.padded_width(columns))
    for n, m in zip(scale.shape, shape if scale.is_plain_scales else laid_out, strict=True):
        ctx.extents.match(n, m, f"an axis of {name}")
    if scale.is_plain_scales:
        return ctx.fit(bits(ctx, scale), shape)
    least = ceil_div(height, TILE_ROWS) * TILE_ROWS
    if ctx.extents.is_less(scale.shape[-2], least):
        wanted, given = map(ctx.extents.show, (least, scale.shape[-2]))
        raise DefinitionError(f"`{name}` must be its layout's whole storage, with {wanted} rows or more, not {given}")
    return scale_layout.read(
        ctx.b, ctx.fit(bits(ctx, scale), laid_out), rows(scale.shape[-2]) if rows else height, columns
    )


def _comes_from_scales(ctx: OpContext, t: Tensor) -> bool:
    """Return whether `t` was derived from the result of an op that makes block scales."""
    sources = {t}
    for made in reversed(ctx.b.ops):
        if sources.intersection(made.outputs):
            if made.origin.op in _MAKE_SCALES:
                return True
            if not isinstance(made, Reduce):
                sources.update(made.inputs)
    return False


def _finish(
    ctx: OpContext, sums: Tensor, scales: list[Operand], bias: Tensor | None, beta: Value | None, dtype: DataType
) -> Value:
    """Build the epilogue, which applies the scales, adds `beta * bias`, and rounds to `dtype`."""
    b = ctx.b
    if torch_dtype(dtype) not in FLOATS:
        raise DefinitionError(f"the result must be Float, BFloat16 or Half, not {dtype}")
    for scale in scales:
        sums = b.apply("mul", sums, ctx.fit(scale, sums.shape) if isinstance(scale, Tensor) else scale)
    if bias:
        term = b.apply("mul", bias, number(ctx, "beta", beta), dtype=_F32) if beta else bias
        sums = b.apply("add", sums, ctx.fit(term, sums.shape))
    return Value.of(b.cast(sums, torch_dtype(dtype)))


def _as_column(ctx: OpContext, scale: Operand) -> Operand:
    return ctx.b.unsqueeze(scale, [1]) if isinstance(scale, Tensor) and scale.shape else scale


def _check_pair(ctx: OpContext, mat1: Value, mat2: Value, rank: int, requantizes: object) -> None:
    if requantizes:
        raise DefinitionError("the matmul does not quantize its result; follow it with nv_block_quantize")
    if (mat1.rank, mat2.rank) != (2, rank) or (mat1.dtype == FP4) != (mat2.dtype == FP4):
        raise DefinitionError(f"it takes operands with 2 and {rank} axes, both FP4 or both FP8")
    ctx.extents.match(mat1.shape[-1], mat2.shape[-2], "the axis that is summed over")


@op("scaled_mm")
def _scaled_mm(
    ctx: OpContext,
    mat1: Value,
    mat2: Value,
    scale1: Value,
    scale2: Value,
    alpha: Value | None = None,
    bias: Value | None = None,
    beta: Value | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> tuple[Value, None, None]:
    """Define a scaled matmul. The two Nones stand for nvFuser's output scales, which are not supported."""
    _check_pair(ctx, mat1, mat2, 2, output_block_scale_size or output_gamma)
    (tokens, of_rows), (weights, of_columns) = _operand(ctx, 1, mat1, scale1), _operand(ctx, 2, mat2, scale2)
    if bias:
        demand("bias", bias, FLOATS, (1,))
        ctx.extents.match(bias.shape[0], weights.shape[0], "the axis of the bias")
    if example(ctx, tokens.shape[0]) <= MOST_TOKENS:
        sums = multiply(ctx.b, tokens, weights)
    else:
        out = ctx.b.tensor((tokens.shape[0], weights.shape[0]), _F32)
        sums = ctx.matmul(_wide_matmul, {"a": Value.of(tokens), "b": Value.of(weights)}, out, transposes_b=True).t
    scales = [_as_column(ctx, of_rows), of_columns, *([number(ctx, "alpha", alpha)] if alpha else [])]
    return _finish(ctx, sums, scales, ctx.whole(bias) if bias else None, beta, dtype), None, None


def _wide_matmul(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    with torch.autocast(tokens.device.type, enabled=False):
        return torch.mm(tokens, weights.T, _F32) if tokens.is_cuda else tokens.float() @ weights.float().T


def _grouped(
    ctx: OpContext,
    operands: tuple[Value, Value, Value, Value],
    groups: Groups,
    padded_starts: Tensor,
    alpha: Value | None,
    bias: Value | None,
    beta: Value | None,
    dtype: DataType,
) -> Value:
    """Build a grouped matmul with its epilogue. `padded_starts` says where each group's block scales begin."""
    mat1, mat2, scale1, scale2 = operands
    count = groups.ends.shape[0]
    ctx.extents.match(mat2.shape[0], count, "the axis of the groups")
    rows = partial(
        scale_layout.padded_rows, ctx.b, groups.used_rows(), groups.starts, padded_starts, example(ctx, count)
    )
    (tokens, of_rows), (weights, of_columns) = _operand(ctx, 1, mat1, scale1, rows), _operand(ctx, 2, mat2, scale2)
    scales = [
        _as_column(ctx, of_rows),
        groups.spread(of_columns) if isinstance(of_columns, Tensor) and of_columns.shape else of_columns,
    ]
    if alpha and alpha.shape not in ((), (ONE,)):
        demand("alpha", alpha, (_F32,), (1,))
        ctx.extents.match(alpha.shape[0], count, "the axis of alpha")
        scales.append(groups.spread(ctx.whole(alpha)))
    elif alpha:
        scales.append(number(ctx, "alpha", alpha))
    if bias:
        demand("bias", bias, FLOATS, (2,))
        for n, m in zip(bias.shape, weights.shape, strict=False):
            ctx.extents.match(n, m, "an axis of the bias")
    sums = groups.multiply(tokens, weights, partial(example, ctx))
    result = _finish(ctx, sums, scales, groups.spread(ctx.whole(bias)) if bias else None, beta, dtype)
    return Value.of(groups.zero_the_rest(result.t))


def _by_terms_or_columns(
    ctx: OpContext, mat1: Value, mat2: Value, offsets: Value, scale1: Value, scale2: Value
) -> tuple[Tensor, list[Operand]]:
    """Return the sums of a grouped matmul whose `mat2` is one matrix, and the scales that they still need.

    If `mat1` is [M, K], the groups are runs of K, and the result is [G, M, N]. If it is [G, M, K], they are runs of N,
    and the result is [M, N]. Both forms take FP8 with fp32 scales.
    """
    b, i = ctx.b, Integers(ctx.b)
    for side, matrix, scale in (1, mat1, scale1), (2, mat2, scale2):
        demand(f"mat{side}", matrix, (E4M3, torch.float8_e5m2))
        demand(f"scale{side}", scale, (_F32,))
    ctx.extents.match(mat1.shape[-1], mat2.shape[0], "the axis that is summed over")
    left, right = b.cast(bits(ctx, mat1), _BF16), b.cast(b.permute(bits(ctx, mat2), [1, 0]), _BF16)
    groups = Groups.of(b, ctx.whole(offsets), mat2.shape[0 if mat1.rank == 2 else 1])

    if mat1.rank == 3:  # Its transpose is the usual form, in which the groups are runs of rows.
        ctx.extents.match(mat1.shape[0], offsets.shape[0], "the axis of the groups")
        of_rows, of_columns = _for_rows(ctx, "scale1", scale1, left, 1), _for_rows(ctx, "scale2", scale2, right, 0)
        sums = groups.multiply(right, left, partial(example, ctx))
        for factor in groups.spread(of_rows) if of_rows.shape else of_rows, _as_column(ctx, of_columns):
            assert isinstance(factor, Tensor)
            sums = b.apply("mul", sums, ctx.fit(factor, sums.shape))
        return b.apply("copy", b.permute(groups.zero_the_rest(sums), [1, 0])), []

    # Each group sees both operands with zeros outside its run, so that a NaN in one run stays out of the others.
    term = b.iota((ONE, ONE, mat2.shape[0]), lambda _, __, k: k)
    starts, ends = (b.unsqueeze(t, [1, 2]) for t in (groups.starts, groups.ends))
    inside = i("bitwise_and", i("le", starts, term), i("lt", term, ends))
    left = ctx.fit(left, (left.shape[0], mat2.shape[0]))
    left, right = (b.apply("where", inside, b.unsqueeze(t, [0]), constant(0, _BF16)) for t in (left, right))
    of_rows, of_columns = _for_rows(ctx, "scale1", scale1, left, 1), _for_rows(ctx, "scale2", scale2, right, 0)
    scales = [b.unsqueeze(t, [axis]) if t.shape else t for t, axis in ((of_rows, 2), (of_columns, 1))]
    return multiply(b, left, right), [*scales]


@op("grouped_mm")
def _grouped_mm(
    ctx: OpContext,
    mat1: Value,
    mat2: Value,
    offsets: Value,
    scale1: Value | None = None,
    scale2: Value | None = None,
    alpha: Value | None = None,
    bias: Value | None = None,
    beta: Value | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Value | tuple[Value, None, None]:
    """Define a grouped matmul. With scales, each group's block scales start at the next multiple of 128 rows."""
    if not any((scale1, scale2, alpha, bias, beta)):
        return library.grouped_mm(ctx, mat1, mat2, offsets)
    if not (scale1 and scale2):
        raise DefinitionError("a scaled matmul needs both scales")
    group_count(ctx, offsets=offsets)
    if mat1.rank in (2, 3) and mat2.rank == 2:
        if any((alpha, bias, beta, output_block_scale_size, output_gamma)):
            raise DefinitionError("alpha, a bias and a quantized result need a `mat2` with a matrix for each group")
        sums, scales = _by_terms_or_columns(ctx, mat1, mat2, offsets, scale1, scale2)
        return _finish(ctx, sums, scales, None, None, dtype), None, None
    _check_pair(ctx, mat1, mat2, 3, output_block_scale_size or output_gamma)
    b, i, groups = ctx.b, Integers(ctx.b), Groups.of(ctx.b, ctx.whole(offsets), mat1.shape[0])
    room = i("bitwise_and", i("add", i("sub", groups.ends, groups.starts), TILE_ROWS - 1), -TILE_ROWS)
    through = room if room.shape[0] is ONE else b.scan(SUM, [room], [0], room.shape)[0]
    result = _grouped(ctx, (mat1, mat2, scale1, scale2), groups, i("sub", through, room), alpha, bias, beta, dtype)
    return result, None, None


@op("cutlass_nvfp4_grouped_mm")
def _by_starts(
    ctx: OpContext,
    mat1: Value,
    mat2: Value,
    scale1: Value,
    scale2: Value,
    alpha: Value,
    problem_sizes: Value,
    expert_offsets: Value,
    sf_offsets: Value,
    dtype: DataType = DataType.BFloat16,
) -> Value:
    """Define a grouped matmul in which group e has `problem_sizes[e, 0]` rows, from `expert_offsets[e]` on.

    Each group must start where the one before it ends.
    """
    _check_pair(ctx, mat1, mat2, 3, False)
    group_count(ctx, expert_offsets=expert_offsets, sf_offsets=sf_offsets)
    demand("problem_sizes", problem_sizes, OFFSETS, (2,))
    ctx.extents.match(problem_sizes.shape[0], expert_offsets.shape[0], "the axis of the groups")
    b, i = ctx.b, Integers(ctx.b)
    starts = b.cast(ctx.whole(expert_offsets), torch.int64)
    ends = i("add", starts, b.view(ctx.whole(problem_sizes), starts.shape, lambda e: (e, ZERO)))
    ends = i("where", i("eq", starts, b.embed(ends, None, ends.shape, (ONE,), [1])), ends, -1)
    groups = Groups.of(b, ends, mat1.shape[0])
    return _grouped(ctx, (mat1, mat2, scale1, scale2), groups, ctx.whole(sf_offsets), alpha, None, None, dtype)
