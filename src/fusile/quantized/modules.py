"""Defines linear layers whose weights are stored as NVFP4."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusile.compose.block_scales import E4M3, NVFP4_BLOCK
from fusile.compose.skinny_matmul import MOST_TOKENS
from fusile.quantized import checks, ops, stored
from fusile.quantized.functions import dequantize, fitting_scale, quantize
from fusile.torch_api.read_only import ReadOnlyTensor, mark_read_only


class _DequantizedWeight(ReadOnlyTensor):
    refusal = (
        "the weight of an NVFP4 layer is a dequantized copy, so a write to it would be lost; "
        "make a new layer with from_weight, or work on weight.clone()"
    )


def _prepare_for_saving() -> None:
    """Teach transformers' `save_pretrained` about these layers, since any of them may be put into its models."""
    from fusile.quantized.pretrained import wrap_save_pretrained  # that module imports this one

    wrap_save_pretrained()


class QuantizedLayer(nn.Module):
    """This base class holds the quantized weights, and keeps them from being changed by accident."""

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
        self.weight_dtype = dtype or torch.get_default_dtype()  # the type of the dequantized weights
        self.bias = nn.Parameter(torch.zeros(rows, dtype=dtype, device=device)) if bias else None
        self.register_load_state_dict_pre_hook(type(self)._before_loading)  # type: ignore[no-untyped-call]
        _prepare_for_saving()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _prepare_for_saving()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError("the weight of an NVFP4 layer cannot be assigned; make a new layer with from_weight")
        super().__setattr__(name, value)

    def _before_loading(self, state: stored.State, prefix: str, *_: object) -> None:
        stored.refuse_unquantized(state, f"{prefix}weight")
        stored.restore_types(state, prefix)

    def _fill(self, weight: Tensor, bias: Tensor | None, global_scale: Tensor | float | None = None) -> Self:
        """Quantize `weight` into this layer. It takes one matrix at a time, to bound the temporary memory."""
        if bias is not None:
            checks.require(bias.shape == weight.shape[:-1], f"the bias must have the shape {list(weight.shape[:-1])}")
            self.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        matrices, packed, scales = (
            t.reshape(-1, *t.shape[-2:]) for t in (weight.detach(), self.weight_packed, self.weight_scale)
        )
        for k, matrix in enumerate(matrices):
            largest = matrix.abs().amax()
            checks.require(largest.is_meta or largest.isfinite(), "the weights must be finite")
            scale = fitting_scale(largest) if global_scale is None else global_scale
            packed[k], scales[k], self.weight_global_scale[k] = quantize(matrix, scale)
        return self

    @property
    def weight(self) -> Tensor:
        """Return the dequantized weights, as a new tensor that is read-only."""
        if torch.compiler.is_compiling():
            return mark_read_only(self._dequantized(self.weight_dtype))
        with torch.inference_mode(False):  # tensors made in that mode lack the version counter that shows a write
            return self._dequantized(self.weight_dtype).as_subclass(_DequantizedWeight)

    def _dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.weight_packed, self.weight_scale, self.weight_global_scale, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep `to(dtype)` and `type(dtype)` from converting the buffers, whose types the format fixes.

        They still move.
        """
        kept = [getattr(self, name) for name in stored.TYPES]

        def keeping_types(t: Tensor) -> Tensor:
            if any(t is buffer for buffer in kept) and (sample := fn(t.new_empty(0))).dtype != t.dtype:
                return t.to(sample.device)
            return fn(t)

        self.weight_dtype = fn(self.weight_packed.new_empty(0, dtype=self.weight_dtype)).dtype
        super()._apply(keeping_types, recurse)  # type: ignore[no-untyped-call]
        return self

    def _as_input(self, x: Tensor) -> Tensor:
        checks.tokens(x, self.weight_packed)
        kind = x.device.type
        return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x

    def _is_skinny(self, x: Tensor, groups: int) -> bool:
        """Return whether there are few enough rows for the skinny matmul, which reads the packed weights directly."""
        return x.itemsize == 2 and x.shape[0] <= MOST_TOKENS * groups

    def _skinny_linear(self, x: Tensor, ends: Tensor | None) -> Tensor:
        result: Tensor = ops.linear_nvfp4(
            x, self.weight_packed, self.weight_scale, self.weight_global_scale, self.bias, ends
        )
        return result

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Linear(QuantizedLayer):
    """This is `nn.Linear` with NVFP4 weights. They start as zeros, for `load_state_dict` to fill."""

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
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None = None, global_scale: Tensor | float | None = None
    ) -> Self:
        """Quantize `weight`, which is [out_features, in_features]. By default the global scale is fitted to it."""
        checks.require(weight.dim() == 2, f"the weights must be a matrix, but have the shape {list(weight.shape)}")
        return cls(weight.shape[1], weight.shape[0], False, weight.device, weight.dtype)._fill(
            weight, bias, global_scale
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = self._as_input(x).reshape(-1, self.in_features)
        if self._is_skinny(rows, 1):
            result = self._skinny_linear(rows, None)
        else:
            result = F.linear(
                rows, self._dequantized(rows.dtype), None if self.bias is None else self.bias.to(rows.dtype)
            )
        return result.view(*x.shape[:-1], self.out_features)


class Conv1D(Linear):
    """Takes the place of GPT-2's `Conv1D`, a linear layer whose weights transformers stores transposed."""

    def _before_loading(self, state: stored.State, prefix: str, *_: object) -> None:
        stored.quantize_matrices(state, prefix, f"{prefix}weight", is_transposed=True)
        super()._before_loading(state, prefix)


class GroupedLinear(QuantizedLayer):
    """Applies a separate linear layer to each of `groups` ranges of rows, such as the tokens of each expert."""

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
        """Quantize `weight`, which is [groups, out_features, in_features]. Each group has its own global scale."""
        checks.require(
            weight.dim() == 3, f"the weights must be a batch of matrices, but have the shape {list(weight.shape)}"
        )
        groups, rows, width = weight.shape
        return cls(groups, width, rows, False, weight.device, weight.dtype)._fill(weight, bias)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """Group e is the rows of `x` from `ends[e - 1]` up to `ends[e]`. Rows past the last end give zeros."""
        checks.require(x.dim() == 2, f"the input must be a matrix of tokens, but has the shape {list(x.shape)}")
        if self._is_skinny(x := self._as_input(x), self.groups):
            return self._skinny_linear(x, ends)
        result: Tensor = ops.grouped_matmul(x, self._dequantized(x.dtype).mT, ends)
        return result if self.bias is None else result + ops.for_each_row(self.bias.to(x.dtype), ends, x.shape[0])

    def extra_repr(self) -> str:
        return f"groups={self.groups}, {super().extra_repr()}"
