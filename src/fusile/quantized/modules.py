"""Defines linear layers whose weights stay quantized, in any of the formats of formats.py."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusile.compose.block_scales import E4M3, FLOATS, NVFP4_BLOCK
from fusile.quantized import checks, ops, stored
from fusile.quantized.formats import GLOBAL_SCALE, ORDER, PACKED, SCALE, Weights
from fusile.quantized.functions import fitting_scale, quantize
from fusile.quantized.matmul import multiply
from fusile.torch_api.read_only import ReadOnlyTensor, mark_read_only


class _DequantizedWeight(ReadOnlyTensor):
    refusal = (
        "the weight of a quantized layer is a dequantized copy, so a write to it would be lost; "
        "make a new layer with from_weight, or work on weight.clone()"
    )


def _prepare_for_saving() -> None:
    """Teach transformers' `save_pretrained` about these layers, since any of them may be put into its models."""
    from fusile.quantized.checkpoints.saving import wrap_save_pretrained  # that module imports this one

    wrap_save_pretrained()


def _zeros(
    shape: tuple[int, ...], bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
) -> tuple[Weights, nn.Parameter | None]:
    """Return the NVFP4 weights and the bias of an empty layer."""
    *rows, width = shape
    checks.require(
        min(shape) > 0 and width % NVFP4_BLOCK == 0,
        f"NVFP4 weights need input features that are a multiple of {NVFP4_BLOCK}, and no size of 0: {list(shape)}",
    )
    tensors = {
        PACKED: torch.zeros(*rows, width // 2, dtype=torch.uint8, device=device),
        SCALE: torch.zeros(*rows, width // NVFP4_BLOCK, dtype=E4M3, device=device),
        GLOBAL_SCALE: torch.ones(rows[:-1] or [1], dtype=torch.float32, device=device),
    }
    return Weights("nvfp4", tensors), nn.Parameter(torch.zeros(rows, dtype=dtype, device=device)) if bias else None


class QuantizedLayer(nn.Module):
    """This base class holds the quantized weights, and keeps them from being changed by accident."""

    weight_packed: Tensor
    weight_scale: Tensor
    weight_global_scale: Tensor
    stored_as: Any = None  # If `from_pretrained` made the layer, this says how its checkpoint stores it.

    def __init__(self, weights: Weights, bias: nn.Parameter | None, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # The next base class may be `nn.Linear`, which would allocate a weight.
        self.format, self.tensor_names = weights.format, tuple(weights.tensors)
        self.out_features, self.in_features = weights.shape[-2:]
        for name, tensor in weights.tensors.items():
            self.register_buffer(name, tensor)
        self.weight_dtype = dtype or torch.get_default_dtype()  # the type of the dequantized weights
        self.bias = bias
        self.register_load_state_dict_pre_hook(type(self)._before_loading)  # type: ignore[no-untyped-call]
        _prepare_for_saving()

    @classmethod
    def _holding(cls, weights: Weights, bias: nn.Parameter | None, dtype: torch.dtype) -> Self:
        """Make a layer around weights of any format. The public constructors make NVFP4 ones."""
        layer = cls.__new__(cls)
        QuantizedLayer.__init__(layer, weights, bias, dtype)
        return layer

    def packed(self) -> Weights:
        """Return the stored weights.

        This is no property, because Dynamo guards a property through the class's `__mro__`. That would keep it from
        checking a whole unchanged layer by the versions of its dictionaries, which is several times as fast.
        """
        return Weights(self.format, {name: getattr(self, name) for name in self.tensor_names})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _prepare_for_saving()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError("the weight of a quantized layer cannot be assigned; make a new layer with from_weight")
        super().__setattr__(name, value)

    def _before_loading(self, state: stored.State, prefix: str, *_: object) -> None:
        stored.refuse_unquantized(state, f"{prefix}weight")
        stored.restore_types(state, prefix, {name: t.dtype for name, t in self.packed().tensors.items()})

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
            return mark_read_only(self.packed().dequantized(self.weight_dtype))
        with torch.inference_mode(False):  # tensors made in that mode lack the version counter that shows a write
            return self.packed().dequantized(self.weight_dtype).as_subclass(_DequantizedWeight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep `to(dtype)` and `type(dtype)` from converting the buffers, whose types the format fixes.

        They still move.
        """
        kept = list(self.packed().tensors.values())

        def keeping_types(t: Tensor) -> Tensor:
            if any(t is buffer for buffer in kept) and (sample := fn(t.new_empty(0))).dtype != t.dtype:
                return t.to(sample.device)
            return fn(t)

        self.weight_dtype = fn(self.weight_packed.new_empty(0, dtype=self.weight_dtype)).dtype
        super()._apply(keeping_types, recurse)  # type: ignore[no-untyped-call]
        return self

    def _as_input(self, x: Tensor) -> Tensor:
        checks.tokens(x, self.weight_packed, self.in_features)
        kind = x.device.type
        return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x

    def _multiply(self, x: Tensor, ends: Tensor | None) -> Tensor:
        weights = self.packed()
        if ORDER in weights.tensors:
            order = weights.tensors[ORDER]
            x = x[:, order] if ends is None else x.gather(1, ops.for_each_row(order, ends, x.shape[0]))
        if self.bias is not None:
            checks.typed("the bias", self.bias, FLOATS, x)
        return multiply(x, weights.operands, self.format, self.bias, ends)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"


class Linear(QuantizedLayer, nn.Linear):  # type: ignore[misc, override]
    """This is `nn.Linear` with quantized weights. They start as NVFP4 zeros, for `load_state_dict` to fill.

    It derives from `nn.Linear` because that is how libraries such as PEFT recognize a layer that they can adapt.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(*_zeros((out_features, in_features), bias, device, dtype), dtype)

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
        result = self._multiply(self._as_input(x).reshape(-1, self.in_features), None)
        return result.view(*x.shape[:-1], self.out_features)


class Conv1D(Linear):
    """Takes the place of GPT-2's `Conv1D`, a linear layer whose weights transformers stores transposed."""

    def _before_loading(self, state: stored.State, prefix: str, *_: object) -> None:
        stored.restore_packed(state, prefix, f"{prefix}weight")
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
        super().__init__(*_zeros((groups, out_features, in_features), bias, device, dtype), dtype)

    @property
    def groups(self) -> int:
        return self.weight_packed.shape[0]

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
        checks.offsets("the ends", ends, self.weight_packed, self.groups)
        return self._multiply(self._as_input(x), ends)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, {super().extra_repr()}"
