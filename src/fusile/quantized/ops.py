"""Defines the ops `torch.ops.fusile.*` as eager PyTorch runs them. aten/rules/quantized.py generates their kernels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from fusile.compose.block_scales import E4M3, FLOATS, LARGEST_E4M3, MXFP8_BLOCK, NVFP4_BLOCK
from fusile.compose.scale_layout import TILE_COLUMNS, TILE_ROWS, address
from fusile.ir import e2m1
from fusile.ir.expr import const, symbol
from fusile.quantized import checks
from fusile.torch_api.launching import assert_on_device

_PIECE = 1 << 25  # the elements that are processed at a time; each needs about 20 bytes of temporaries
_ROW_BYTES = 16  # the library's grouped matmul needs rows that start at multiples of this


def _blocks(x: Tensor, size: int) -> Tensor:
    return x.float().contiguous().view(*x.shape[:-1], x.shape[-1] // size, size)


def _two_to_the(power: Tensor) -> Tensor:
    """Return 2 ** power exactly, by building the bits of a double: a biased exponent above 52 bits of mantissa."""
    return ((power.long() + 1023) << 52).view(torch.float64)


def _pieces(global_scale: Tensor, whole: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the tensors into pieces of rows. Each tuple starts with a column that holds those rows' global scales."""
    overall = global_scale.reshape(-1, *[1] * (whole.dim() - 1)).expand(*whole.shape[:-1], 1)
    rows = max(_PIECE // max(whole.shape[-1], 1), 1)
    return zip(*(torch.split(t[None].flatten(0, -2), rows) for t in (overall, whole, *others)), strict=True)


def _true_divide(x: Tensor, divisor: float) -> Tensor:
    """Divide exactly. On a GPU, dividing by a Python number would multiply by its reciprocal instead."""
    return x / x.new_full((), divisor)


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(E4M3)


@custom_op("fusile::quantize_nvfp4", mutates_args=())
def quantize_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _empty_nvfp4(x, global_scale)
    for overall, rows, packed, scales in _pieces(global_scale, x, *results):
        blocks = _blocks(rows, NVFP4_BLOCK)
        scales.copy_(_to_e4m3(_true_divide(blocks.abs().amax(-1), e2m1.LARGEST) * overall))
        inverse = (scales.float() * overall.reciprocal()).reciprocal().clamp_max(torch.finfo(torch.float32).max)
        codes = e2m1.encode(blocks * inverse[..., None]).flatten(-2)
        packed.copy_(codes[..., ::2] | codes[..., 1::2] << 4)
    return results


@quantize_nvfp4.register_fake
def _empty_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    checks.in_blocks(x, NVFP4_BLOCK)
    checks.global_scale(global_scale, x)
    *rows, blocks = *x.shape[:-1], x.shape[-1] // NVFP4_BLOCK
    return x.new_empty(*rows, blocks * (NVFP4_BLOCK // 2), dtype=torch.uint8), x.new_empty(*rows, blocks, dtype=E4M3)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _scaled(packed: Tensor, steps: Tensor) -> Tensor:
    return (_blocks(e2m1.decode(_nibbles(packed)), NVFP4_BLOCK) * steps[..., None]).flatten(-2)


@custom_op("fusile::unpack_e2m1", mutates_args=())
def unpack_e2m1(packed: Tensor) -> Tensor:
    """Unpack bytes [..., K / 2] to the values [..., K] of their FP4 codes, in bf16."""
    result: Tensor = _empty_values(packed)
    for values, codes in zip(
        torch.split(result.view(-1), _PIECE), torch.split(packed.flatten(), _PIECE // 2), strict=True
    ):
        values.copy_(e2m1.decode(_nibbles(codes)))
    return result


@unpack_e2m1.register_fake
def _empty_values(packed: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    checks.typed("the packed values", packed, (torch.uint8,), packed)
    return packed.new_empty(*packed.shape[:-1], 2 * packed.shape[-1], dtype=dtype)


def uint4_offset(dtype: torch.dtype) -> int:
    """Return the power of two whose last place is 1, which is 128 in bf16 and 1024 in fp16."""
    return int(1 / torch.finfo(dtype).eps)


@custom_op("fusile::unpack_uint4", mutates_args=())
def unpack_uint4(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpack bytes [..., K / 2] to 16-bit floats [..., K], each of which is its code plus `uint4_offset`.

    A kernel gets those by moving bits alone. The offset then goes away for free, with the code's zero point.
    """
    result: Tensor = _empty_values(packed, dtype)
    return result.copy_(_nibbles(packed)).add_(uint4_offset(dtype))


unpack_uint4.register_fake(_empty_values)


@custom_op("fusile::dequantize_nvfp4", mutates_args=())
def dequantize_nvfp4(packed: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    result: Tensor = _empty_weights(packed, scales, global_scale, dtype)
    for overall, rows, codes, steps in _pieces(global_scale, result, packed, scales):
        rows.copy_(_scaled(codes, steps.float() / overall))
    return result


@dequantize_nvfp4.register_fake
def _empty_weights(packed: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    checks.quantized(packed, scales, global_scale)
    checks.require(dtype in FLOATS, f"the result must be {' or '.join(map(str, FLOATS))}, not {dtype}")
    return packed.new_empty(*scales.shape[:-1], scales.shape[-1] * NVFP4_BLOCK, dtype=dtype)


@custom_op("fusile::quantize_mxfp8", mutates_args=())
def quantize_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    values, exponents = _empty_mxfp8(x)
    blocks = _blocks(x, MXFP8_BLOCK)
    wanted = _true_divide(blocks.abs().amax(-1), LARGEST_E4M3).double()
    fraction, power = wanted.clamp(2.0**-127, 2.0**127).frexp()
    is_power_of_two = fraction == 0.5  # for which frexp gives an exponent one too high
    power = (power - is_power_of_two.int()).masked_fill(wanted.isnan(), 128)
    inverse = _two_to_the(-power).float()
    return values.copy_(_to_e4m3(blocks * inverse[..., None]).flatten(-2)), exponents.copy_(power + 127)


@quantize_mxfp8.register_fake
def _empty_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    checks.in_blocks(x, MXFP8_BLOCK)
    *rows, blocks = *x.shape[:-1], x.shape[-1] // MXFP8_BLOCK
    return x.new_empty(*rows, blocks * MXFP8_BLOCK, dtype=E4M3), x.new_empty(*rows, blocks, dtype=torch.uint8)


@custom_op("fusile::lay_out_scales", mutates_args=())
def lay_out_scales(scales: Tensor, starts: Tensor, padded_starts: Tensor) -> Tensor:
    """Store grouped block scales in the swizzled layout, after checking the offsets on the host."""
    storage: Tensor = _empty_storage(scales, starts, padded_starts).zero_()
    rows, columns = scales.shape
    firsts, places = starts.tolist(), padded_starts.tolist()
    sizes = [end - start for start, end in pairwise([*firsts, rows])]
    room = [end - start for start, end in pairwise([*places, len(storage) // TILE_ROWS * TILE_ROWS])]
    checks.require(
        firsts[0] == 0 and min(sizes) >= 0, f"the groups must start at 0 and ascend within {rows} rows: {firsts}"
    )
    checks.require(
        all(
            place >= 0 and place % TILE_ROWS == 0 and size <= n
            for place, size, n in zip(places, sizes, room, strict=True)
        ),
        f"the padded starts must be multiples of {TILE_ROWS}, "
        f"with room for groups of {sizes} rows in {len(storage)}: {places}",
    )
    m, row, column = torch.arange(rows, device=scales.device), symbol("row", 0), symbol("column", 0)
    group = torch.searchsorted(starts.long().contiguous(), m, right=True) - 1
    at = {row: (m + (padded_starts - starts)[group])[:, None], column: torch.arange(columns, device=scales.device)}
    if scales.numel():
        storage.view(torch.uint8).view(-1)[address(row, column, const(columns)).evaluate(at)] = scales.view(torch.uint8)
    return storage


@lay_out_scales.register_fake
def _empty_storage(scales: Tensor, starts: Tensor, padded_starts: Tensor) -> Tensor:
    checks.typed("the scales", scales, (E4M3, torch.uint8), scales)
    checks.require(scales.dim() == 2, f"the scales must be a matrix, but have the shape {list(scales.shape)}")
    checks.offsets("the starts", starts, scales)
    checks.offsets("the padded starts", padded_starts, scales, groups := int(starts.shape[0]))
    rows, columns = scales.shape
    return scales.new_empty(
        rows + (TILE_ROWS - 1) * groups, (columns + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    )


@custom_op("fusile::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its matrix, through the library. Rows past the last end give zeros."""
    result: Tensor = _empty_grouped_result(x, matrices, ends)
    wrong = f"the ends of the groups must ascend from 0 to at most {len(x)}"
    is_aligned = all(n * x.itemsize % _ROW_BYTES == 0 for n in matrices.shape[1:])
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == torch.bfloat16 and is_aligned and result.numel():  # the host need not wait
            assert_on_device((F.pad(ends, (0, 1), value=len(x)) >= F.pad(ends, (1, 0))).all(), wrong)
            if not x.is_contiguous() or x.data_ptr() % _ROW_BYTES:
                x = x.clone(memory_format=torch.contiguous_format)
            beyond = torch.arange(len(x), device=x.device)[:, None] >= ends[-1]
            return F.grouped_mm(x, matrices, offs=ends.int().contiguous()).masked_fill_(beyond, 0)
        bounds = [0, *ends.tolist()]
        checks.require(sorted([*bounds, len(x)]) == [*bounds, len(x)], f"{wrong}, but are {bounds[1:]}")
        result[bounds[-1] :] = 0
        for matrix, (start, end) in zip(matrices, pairwise(bounds), strict=True):
            result[start:end] = x[start:end] @ matrix
    return result


@grouped_matmul.register_fake
def _empty_grouped_result(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    checks.offsets("the ends", ends, x, matrices.shape[0])
    return x.new_empty(x.shape[0], matrices.shape[2])


def _save_matrices(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _rows_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    matrices, ends = ctx.saved_tensors
    return grouped_matmul(gradient, matrices.mT, ends), None, None


grouped_matmul.register_autograd(_rows_gradient, setup_context=_save_matrices)


def _groups(ends: Tensor, rows: int) -> Tensor:
    """Return each row's group. It is written as a sum, which fuses, whereas `searchsorted` would be a call."""
    return (ends[:, None] <= torch.arange(rows, device=ends.device)).sum(0)


def for_each_row(values: Tensor, ends: Tensor, rows: int) -> Tensor:
    """Give each row its group's entry of `values` [G, ...], or zeros if it lies past the last end."""
    return torch.cat((values, torch.zeros_like(values[:1])))[_groups(ends, rows)]


def sum_of_each_group(values: Tensor, ends: Tensor) -> Tensor:
    """Add up the rows of `values` [M, N] within each group, which gives [G, N] in fp32."""
    sums = values.new_zeros(ends.shape[0] + 1, values.shape[1], dtype=torch.float32)
    return sums.index_add(0, _groups(ends, values.shape[0]), values.float())[:-1]


@custom_op("fusile::linear_nvfp4", mutates_args=())
def linear_nvfp4(
    x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    """Apply a linear layer without rounding its weights: sum the exact products, then divide by the global scale."""
    result: Tensor = _empty_result(x, packed, scales, global_scale, bias, ends)
    weights = dequantize_nvfp4(packed, scales, global_scale.new_ones(()), torch.float32)
    if ends is None:
        with torch.autocast(x.device.type, enabled=False):
            sums = F.linear(x.float(), weights) / global_scale.reshape(())
        return result.copy_(sums if bias is None else sums + bias)
    sums = grouped_matmul(x.float(), weights.mT, ends)
    overall = for_each_row(global_scale.reshape(-1, 1).expand(len(ends), 1), ends, len(x))
    sums = torch.where(overall == 0, 0, sums / overall)
    return result.copy_(sums if bias is None else sums + for_each_row(bias, ends, len(x)))


@linear_nvfp4.register_fake
def _empty_result(
    x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    checks.quantized(packed, scales, global_scale)
    checks.tokens(x, packed, 2 * packed.shape[-1])
    is_matrix = x.dim() == 2 and x.itemsize == 2 and packed.dim() == 2 + (ends is not None)
    checks.require(is_matrix, "it takes a matrix of 16-bit tokens, and one of weights or else one for each group")
    if ends is not None:
        checks.offsets("the ends", ends, x, packed.shape[0])
    if bias is not None:
        checks.typed("the bias", bias, FLOATS, x)
        checks.require(bias.shape == packed.shape[:-1], f"the bias must have the shape {list(packed.shape[:-1])}")
    return x.new_empty(x.shape[0], packed.shape[-2])
