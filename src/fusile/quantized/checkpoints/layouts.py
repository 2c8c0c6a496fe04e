"""Converts a quantized matrix between the layouts of other libraries' checkpoints and the formats of Fusile's layers.

Reading only moves bits, so writing gives the same tensors back. A layout's `write` may return more fields than the
checkpoint had, and axes of length 1 that it lacked. `layers.py` remembers what was there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fusile.compose.block_scales import E4M3, FLOATS, NVFP4_BLOCK
from fusile.quantized.checkpoints.matrices import Matrix
from fusile.quantized.formats import (
    GLOBAL_FACTOR,
    GLOBAL_SCALE,
    ORDER,
    PACKED,
    SCALE,
    ZERO_POINT,
    Weights,
    pack,
    unpack,
)

_BYTES, _WORDS, _INDICES = (torch.uint8,), (torch.int32,), (torch.int32, torch.int64)
_WORD_BITS = 32
_MXFP4_BLOCK = 32
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # These are the columns that the codes of a word belong to, from its low bits up.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # This is the inverse.


class Layout(Protocol):
    def read(self, matrix: Matrix) -> Weights: ...

    def write(self, weights: Weights) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Block:
    """A `Block` is the part of a matrix that shares a scale. A side of None spans the whole matrix."""

    height: int | None
    width: int | None

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        return self.height or shape[-2], self.width or shape[-1]

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the scales. The last block along each axis may be cut short."""
        height, width = self.sides(shape)
        return (*shape[:-2], math.ceil(shape[-2] / height), math.ceil(shape[-1] / width))

    def spread(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """Repeat the scales so that each row has its own, for blocks of one length, as the formats need.

        With blocks of 128 x 128, a matrix [200, 320] has the scales [2, 3]. They become [200, 5], for blocks of 64.
        """
        height, width = self.sides(shape)
        unit = math.gcd(width, shape[-1])
        repeated = scales.repeat_interleave(height, -2).repeat_interleave(width // unit, -1)
        return repeated[..., : shape[-2], : shape[-1] // unit]

    def collect(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `spread`."""
        height, width = self.sides(shape)
        return scales[..., ::height, :: width // math.gcd(width, shape[-1])]


def _for_each_matrix(matrix: Matrix, field: str, dtypes: Sequence[torch.dtype], shape: Sequence[int]) -> Tensor:
    """Read one number for each matrix, as a vector. The experts of a batch may all share one."""
    count = math.prod(shape[:-2])
    is_shared = matrix.typed(field, dtypes).numel() == 1
    return matrix.shaped(field, dtypes, [1 if is_shared else count]).expand(count)


def _whole_blocks(matrix: Matrix, field: str, block: int) -> tuple[Tensor, tuple[int, ...]]:
    """Return FP4 codes, and the shape of their scales."""
    packed = matrix.codes(field, _BYTES, [3 if matrix.is_batched else 2])
    if packed.shape[-1] * 2 % block:
        raise matrix.error(field, f"has the shape {list(packed.shape)}, whose rows are not whole blocks of {block}")
    return packed, (*packed.shape[:-1], packed.shape[-1] * 2 // block)


@dataclass(frozen=True)
class Nvfp4:
    """This is NVFP4 as compressed-tensors stores it, or as ModelOpt does, whose global scale multiplies."""

    is_modelopt: bool = False

    @property
    def _fields(self) -> tuple[str, str, str]:
        return ("weight", SCALE, GLOBAL_FACTOR) if self.is_modelopt else (PACKED, SCALE, GLOBAL_SCALE)

    def read(self, matrix: Matrix) -> Weights:
        codes, _, overall = self._fields
        packed, grid = _whole_blocks(matrix, codes, NVFP4_BLOCK)
        tensors = {
            PACKED: packed,
            SCALE: matrix.shaped(SCALE, [E4M3], grid),
            overall: _for_each_matrix(matrix, overall, [torch.float32], grid),
        }
        matrix.allow_only(self._fields)
        return Weights("modelopt_nvfp4" if self.is_modelopt else "nvfp4", tensors)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        return dict(zip(self._fields, weights.operands, strict=True))


@dataclass(frozen=True)
class Mxfp4:
    """This is MXFP4 as compressed-tensors stores it, which is just as a layer holds it."""

    def read(self, matrix: Matrix) -> Weights:
        packed, grid = _whole_blocks(matrix, PACKED, _MXFP4_BLOCK)
        tensors = {PACKED: packed, SCALE: matrix.shaped(SCALE, _BYTES, grid)}
        matrix.allow_only(tensors)
        return Weights("mxfp4", tensors)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        return dict(weights.tensors)


@dataclass(frozen=True)
class GptOss:
    """gpt-oss stores the MXFP4 codes of all experts as [G, N, K / 32, 16]."""

    def read(self, matrix: Matrix) -> Weights:
        grid = matrix.codes("blocks", _BYTES, [4]).shape[:-1]
        packed = matrix.shaped("blocks", _BYTES, [*grid, _MXFP4_BLOCK // 2]).flatten(-2)
        scales = matrix.shaped("scales", _BYTES, grid)
        matrix.allow_only(["blocks", "scales"])
        return Weights("mxfp4", {PACKED: packed, SCALE: scales})

    def write(self, weights: Weights) -> dict[str, Tensor]:
        packed, scales = weights.operands
        return {"blocks": torch.unflatten(packed, -1, (-1, _MXFP4_BLOCK // 2)), "scales": scales}


@dataclass(frozen=True)
class EightBits:
    """The `weight` is e4m3 or int8, and each block has a scale that multiplies it, whatever its field is called."""

    format: str
    block: Block
    scale: str = SCALE

    def read(self, matrix: Matrix) -> Weights:
        values = matrix.codes("weight", [E4M3 if self.format == "fp8" else torch.int8], [3 if matrix.is_batched else 2])
        grid = self.block.grid(values.shape)
        if self.block == Block(None, None):
            scales = _for_each_matrix(matrix, self.scale, FLOATS, grid).reshape(grid)
        else:
            scales = matrix.shaped(self.scale, FLOATS, grid)
        matrix.allow_only(["weight", self.scale])
        return Weights(self.format, {PACKED: values, SCALE: self.block.spread(scales, values.shape)})

    def write(self, weights: Weights) -> dict[str, Tensor]:
        values, scales = weights.operands
        return {"weight": values, self.scale: self.block.collect(scales, values.shape)}


def _bytes(words: Tensor) -> Tensor:
    """Split the int32 words of each row into their bytes, from the low bits up."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _codes(words: Tensor, bits: int) -> Tensor:
    return unpack(_bytes(words), bits)


def _words(codes: Tensor, bits: int) -> Tensor:
    """Undo `_codes`. The last word of a row is filled up with zeros."""
    padded = F.pad(codes, (0, -codes.shape[-1] % (_WORD_BITS // bits)))
    return pack(padded, bits).flatten().view(torch.int32).view(len(codes), -1)


@dataclass(frozen=True)
class _Integers:
    """These layouts store unsigned codes in int32 words. Each group of a row has a scale and a zero point."""

    bits: int
    block: Block

    def _word_count(self, codes: int) -> int:
        return math.ceil(codes * self.bits / _WORD_BITS)

    def _shape(self, packed: Tensor) -> tuple[int, int]:
        return len(packed), packed.shape[1] * 8 // self.bits

    def _weights(self, packed: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None) -> Weights:
        """Take the bytes of a matrix [N, K], and its scales and zero points [N, groups]."""
        if order is not None and (order.diff() != 1).any():
            packed = pack(unpack(packed, self.bits)[:, order], self.bits)
        tensors = {PACKED: packed, SCALE: self.block.spread(scales, self._shape(packed))}
        if zeros is not None:
            tensors[ZERO_POINT] = self.block.spread(zeros, self._shape(packed))
        if order is not None:
            tensors[ORDER] = order
        return Weights(f"uint{self.bits}", tensors)

    def _parts(self, weights: Weights) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the codes, the scales, the zero points and the group of each column, as they were before sorting."""
        tensors, shape = weights.tensors, weights.shape
        codes = unpack(tensors[PACKED], self.bits)
        middle = torch.full_like(tensors[SCALE], 2 ** (self.bits - 1), dtype=torch.uint8)
        scales, zeros = (self.block.collect(t, shape) for t in (tensors[SCALE], tensors.get(ZERO_POINT, middle)))
        places = tensors[ORDER].argsort() if ORDER in tensors else torch.arange(shape[1], device=codes.device)
        return codes[:, places], scales, zeros, (places // self.block.sides(shape)[1]).int()

    def _order(self, matrix: Matrix, field: str, shape: Sequence[int]) -> Tensor:
        """Return the order of the columns that makes each group contiguous.

        With "activation order", the columns of a group lie scattered, and a tensor lists the group of each. If that is
        [1, 0, 0, 1], the order is [1, 2, 0, 3]. The layer then permutes its input in the same way.
        """
        groups, order = matrix.shaped(field, _INDICES, shape[1:]).sort(stable=True)
        width = self.block.sides(shape)[1]
        if (groups != torch.arange(shape[1], device=groups.device) // width).any():
            raise matrix.error(field, f"does not put {width} columns into each group")
        return order


@dataclass(frozen=True)
class PackedIntegers(_Integers):
    """This is compressed-tensors' "pack-quantized". The codes are packed along K, and the zero points along N."""

    has_zeros: bool
    has_order: bool

    def read(self, matrix: Matrix) -> Weights:
        n, k = shape = matrix.shaped("weight_shape", _INDICES, [2]).tolist()
        if min(shape) <= 0 or k * self.bits % 8:
            raise matrix.error("weight_shape", f"is {shape}, whose rows are not whole bytes")
        packed = _bytes(matrix.shaped(PACKED, _WORDS, [n, self._word_count(k)]))[:, : k * self.bits // 8]
        rows, groups = grid = self.block.grid(shape)
        scales, zeros, order = matrix.shaped(SCALE, FLOATS, grid), None, None
        fields = [PACKED, SCALE, "weight_shape"]
        if self.has_zeros:
            words = matrix.shaped(ZERO_POINT, _WORDS, [self._word_count(rows), groups])
            zeros = _codes(words.T, self.bits).T[:rows]
            fields.append(ZERO_POINT)
        if self.has_order:
            order = self._order(matrix, "weight_g_idx", shape)
            fields.append("weight_g_idx")
        matrix.allow_only(fields)
        return self._weights(packed, scales, zeros, order)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        codes, scales, zeros, groups = self._parts(weights)
        return {
            PACKED: _words(codes, self.bits),
            SCALE: scales,
            ZERO_POINT: _words(zeros.T, self.bits).T,
            "weight_g_idx": groups,
            "weight_shape": torch.tensor(weights.shape),
        }


@dataclass(frozen=True)
class Gptq(_Integers):
    """GPTQ stores the transpose. The codes are packed along K, and the zero points along N."""

    has_order: bool
    is_version_1: bool  # That version stores each zero point less one.

    @property
    def _offset(self) -> int:
        """Return what version 1 has subtracted from each word of zero points, such as 0x11111111.

        GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour. Adding to whole words
        gives both back.
        """
        return sum(1 << place for place in range(0, _WORD_BITS, self.bits)) if self.is_version_1 else 0

    def read(self, matrix: Matrix) -> Weights:
        packed = _bytes(matrix.codes("qweight", _WORDS).T)
        shape = self._shape(packed)
        n, groups = self.block.grid(shape)
        scales = matrix.shaped("scales", FLOATS, [groups, n]).T
        words = matrix.shaped("qzeros", _WORDS, [groups, self._word_count(n)])
        zeros = _codes(words + self._offset, self.bits).T[:n]
        order = self._order(matrix, "g_idx", shape) if self.has_order or "g_idx" in matrix.tensors else None
        matrix.allow_only(["qweight", "qzeros", "scales", "g_idx"])
        return self._weights(packed, scales, zeros, order)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        codes, scales, zeros, groups = self._parts(weights)
        words = _words(zeros.T, self.bits) - self._offset
        return {"qweight": _words(codes, self.bits).T, "qzeros": words, "scales": scales.T, "g_idx": groups}


@dataclass(frozen=True)
class Awq(_Integers):
    """AWQ stores the transpose too, but packs both the codes and the zero points along N, and interleaves them."""

    def read(self, matrix: Matrix) -> Weights:
        words = matrix.codes("qweight", _WORDS)
        if len(words) % 2:
            raise matrix.error("qweight", f"has the shape {list(words.shape)}, but needs an even number of rows")
        codes = self._unpacked(words)
        n, groups = self.block.grid(codes.shape)
        scales = matrix.shaped("scales", FLOATS, [groups, n]).T
        zeros = self._unpacked(matrix.shaped("qzeros", _WORDS, [groups, self._word_count(n)]))
        matrix.allow_only(["qweight", "qzeros", "scales"])
        return self._weights(pack(codes, self.bits), scales, zeros, None)

    def write(self, weights: Weights) -> dict[str, Tensor]:
        codes, scales, zeros, _ = self._parts(weights)
        return {"qweight": self._packed(codes), "qzeros": self._packed(zeros), "scales": scales.T}

    def _unpacked(self, words: Tensor) -> Tensor:
        return _codes(words, self.bits).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1).T

    def _packed(self, codes: Tensor) -> Tensor:
        return _words(torch.unflatten(codes.T, 1, (-1, 8))[..., _AWQ_ORDER].flatten(1), self.bits)
