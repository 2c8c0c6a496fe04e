"""Linear layers whose weights are stored as NVFP4."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusile.frontend.block_scales import E4M3, NVFP4_BLOCK
from fusile.frontend.products import MOST_TOKENS
from fusile.nvfp4 import checks, ops
from fusile.nvfp4.functions import dequantize, fitting_scale, quantize

_KEPT_TYPES = {"weight_scale": torch.uint8, "weight_global_scale": torch.int32}  # and the integers that hold their bits


class _Quantized(nn.Module):
    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor

    def __init__(
        self, shape: tuple[int, ...], bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        *rows, width = shape
        checks.require(
            min(shape) > 0 and width % NVFP4_BLOCK == 0,
            f"NVFP4 weights need input features that are a multiple of {NVFP4_BLOCK}, and no size of 0: {list(shape)}",
        )
        self.out_features, self.in_features = shape[-2:]
        self.register_buffer("weight_packed", torch.zeros(*rows, width // 2, dtype=torch.uint8, device=device))
        self.register_buffer("weight_scale", torch.zeros(*rows, width // NVFP4_BLOCK, dtype=E4M3, device=device))
        self.register_buffer("weight_global_scale", torch.ones(rows[:-1] or [1], dtype=torch.float32, device=device))
        self._dtype = dtype or torch.get_default_dtype()  # that the weights would have
        self.bias = nn.Parameter(torch.zeros(rows, dtype=dtype, device=device)) if bias else None

    def _fill(self, weight: Tensor, bias: Tensor | None) -> Self:
        """One matrix at a time, which bounds the memory that it takes."""
        if bias is not None:
            checks.require(bias.shape == weight.shape[:-1], f"the bias must have the shape {list(weight.shape[:-1])}")
            self.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        matrices, packed, scales = (
            t.reshape(-1, *t.shape[-2:]) for t in (weight.detach(), self.weight_packed, self.weight_scale)
        )
        for k, matrix in enumerate(matrices):
            largest = matrix.abs().amax()
            checks.require(largest.is_meta or largest.isfinite(), "the weights must be finite")
            packed[k], scales[k], self.weight_global_scale[k] = quantize(matrix, fitting_scale(largest))
        return self

    @property
    def weight(self) -> Tensor:
        """The dequantized weights, as a new tensor."""
        return self._dequantized(self._dtype)

    def _dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.weight_packed, self.weight_scale, self.weight_global_scale, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(dtype)` converts every floating buffer. The scales are part of the format, and only move."""
        self._dtype = fn(self.weight_packed.new_empty(0, dtype=self._dtype)).dtype
        dtypes = {name: getattr(self, name).dtype for name in _KEPT_TYPES}
        for name, bits in _KEPT_TYPES.items():
            setattr(self, name, getattr(self, name).view(bits))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, dtype in dtypes.items():
                setattr(self, name, getattr(self, name).view(dtype))
        return self

    def _as_input(self, x: Tensor) -> Tensor:
        checks.tokens(x, self.weight_packed)
        kind = x.device.type
        return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x

    def _streams(self, x: Tensor, groups: int) -> bool:
        """Whether these rows take the kernel that reads the packed weights."""
        return x.itemsize == 2 and x.shape[0] <= MOST_TOKENS * groups

    def _streamed(self, x: Tensor, ends: Tensor | None) -> Tensor:
        result: Tensor = ops.linear_nvfp4(
            x, self.weight_packed, self.weight_scale, self.weight_global_scale, self.bias, ends
        )
        return result

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Linear(_Quantized):
    """`nn.Linear` with NVFP4 weights. It starts with zeros, for `load_state_dict` to fill."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        """Quantizes `weight`, which is [out_features, in_features]."""
        checks.require(weight.dim() == 2, f"the weights must be a matrix, but have the shape {list(weight.shape)}")
        return cls(weight.shape[1], weight.shape[0], False, weight.device, weight.dtype)._fill(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        rows = self._as_input(x).reshape(-1, self.in_features)
        if self._streams(rows, 1):
            result = self._streamed(rows, None)
        else:
            result = F.linear(
                rows, self._dequantized(rows.dtype), None if self.bias is None else self.bias.to(rows.dtype)
            )
        return result.view(*x.shape[:-1], self.out_features)


class GroupedLinear(_Quantized):
    """One linear layer for each of `groups` runs of rows, such as the tokens of each expert."""

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((groups, out_features, in_features), bias, device, dtype)
        self.groups = groups

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        """Quantizes `weight`, which is [groups, out_features, in_features]. Each group has its own global scale."""
        checks.require(
            weight.dim() == 3, f"the weights must be a batch of matrices, but have the shape {list(weight.shape)}"
        )
        groups, rows, width = weight.shape
        return cls(groups, width, rows, False, weight.device, weight.dtype)._fill(weight, bias)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """Group e is the rows of `x` from `ends[e - 1]` up to `ends[e]`. Rows past the last end give zeros."""
        checks.require(x.dim() == 2, f"the input must be a matrix of tokens, but has the shape {list(x.shape)}")
        if self._streams(x := self._as_input(x), self.groups):
            return self._streamed(x, ends)
        result: Tensor = ops.grouped_matmul(x, self._dequantized(x.dtype).mT, ends)
        return result if self.bias is None else result + ops.for_each_row(self.bias.to(x.dtype), ends, x.shape[0])

    def extra_repr(self) -> str:
        return f"groups={self.groups}, {super().extra_repr()}"
