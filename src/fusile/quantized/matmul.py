"""Defines `fusile::quantized_matmul`, the one op through which every quantized layer multiplies.

The op stays whole while autograd sees it. Its backward pass therefore holds only the packed weights, and dequantizes
them again, where tensor code would save every layer's weights in 16 bits. Fusile's backend then expands it into its
tensor code, which fuses with the ops around it. Anywhere else on a GPU, as in eager or under Inductor, that same
tensor code is compiled by itself on first use.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from fusile.compose.skinny_matmul import MOST_TOKENS
from fusile.frontends.torch import standalone
from fusile.frontends.torch.passes.expansions import EXPANSIONS
from fusile.ir.matmul import MOST_PROLOGUE_TOKENS, can_take_a_prologue
from fusile.options import Options
from fusile.pipeline import planned_device
from fusile.quantized import checks, ops
from fusile.quantized.formats import FORMATS
from fusile.torch_api import tensor_code, tracing

# Outside `torch.compile`, a matmul is compiled anew when the tokens of an average group pass one of these counts,
# because the choice among the kinds of kernel is made for the size that is seen first.
_TOKEN_COUNTS = (1, 8, MOST_TOKENS, 128, MOST_PROLOGUE_TOKENS)


def multiply(x: Tensor, stored: list[Tensor], format: str, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """Return `x @ weights.T + bias` for tokens [M, K]. With `ends`, each group of rows has its own weights and bias."""
    if tensor_code.is_transformed():  # `vmap` and forward-mode AD have no rule for the op.
        return _dequantize_and_multiply(x, stored, format, bias, ends, False)
    result: Tensor = quantized_matmul(x, stored, format, bias, ends, False)
    return result


def _dequantize_and_multiply(
    x: Tensor, stored: list[Tensor], format: str, bias: Tensor | None, ends: Tensor | None, is_gradient: bool
) -> Tensor:
    weights = FORMATS[format].dequantize(x.dtype, *stored)
    weights = weights.mT if is_gradient else weights
    bias = None if bias is None else bias.to(x.dtype)
    if ends is None:
        return F.linear(x, weights, bias)
    result: Tensor = ops.grouped_matmul(x, weights.mT, ends)
    return result if bias is None else result + ops.for_each_row(bias, ends, x.shape[0])


def _expansion(
    options: Options | None,
    x: Tensor,
    stored: list[Tensor],
    format: str,
    bias: Tensor | None,
    ends: Tensor | None,
    is_gradient: bool,
) -> Tensor:
    """This is the op's tensor code. Without `options`, it runs in eager.

    NVFP4 has a form for kernels that dequantize it themselves, which takes fewer instructions for each weight.
    """
    divisor = FORMATS[format].divisor
    if divisor and not is_gradient and x.itemsize == 2 and _is_fused(options, x, stored[0], _groups(ends)):
        packed, scales, global_scale = stored
        result: Tensor = ops.linear_nvfp4(x, packed, scales, divisor(global_scale), bias, ends)
        return result
    return _dequantize_and_multiply(x, stored, format, bias, ends, is_gradient)


def _is_fused(options: Options | None, x: Tensor, packed: Tensor, groups: int) -> bool:
    """Return whether the tokens are few enough for a skinny matmul, or else for a GEMM with a prologue."""
    if tracing.is_at_most(x.shape[0], MOST_TOKENS * groups):
        return True
    n, k = packed.shape[-2], 2 * packed.shape[-1]
    if options is None or not isinstance(n, int) or not isinstance(k, int):
        return False
    has_prologues = can_take_a_prologue(n, k, planned_device(x.device, options), options.matmul)
    return has_prologues and tracing.is_at_most(x.shape[0], MOST_PROLOGUE_TOKENS * groups)


def _groups(ends: Tensor | None) -> int:
    return 1 if ends is None else int(ends.shape[0])


@custom_op("fusile::quantized_matmul", mutates_args=())
def quantized_matmul(
    x: Tensor, stored: list[Tensor], format: str, bias: Tensor | None, ends: Tensor | None, is_gradient: bool
) -> Tensor:
    """If `is_gradient` is set, `x` is [M, N], and it is multiplied by the weights and not by their transpose."""
    arguments = x, stored, format, bias, ends, is_gradient
    with tensor_code.without_autocast():
        if standalone.has_kernels(x):
            size_class = sum(len(x) > count * _groups(ends) for count in _TOKEN_COUNTS)
            return standalone.run(_expansion, arguments, size_class)
        return _expansion(None, *arguments)


@quantized_matmul.register_fake
def _empty_result(
    x: Tensor, stored: list[Tensor], format: str, bias: Tensor | None, ends: Tensor | None, is_gradient: bool
) -> Tensor:
    rows, width = stored[0].shape[-2:]
    checks.require(x.dim() == 2, f"the input must be a matrix of tokens, but has the shape {list(x.shape)}")
    return x.new_empty(x.shape[0], width * 8 // FORMATS[format].bits if is_gradient else rows)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, stored, ctx.format, _, ends, ctx.is_gradient = inputs
    ctx.save_for_backward(ends, *stored)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    ends, *stored = ctx.saved_tensors
    of_tokens = of_bias = None
    if ctx.needs_input_grad[0]:
        of_tokens = quantized_matmul(gradient, stored, ctx.format, None, ends, not ctx.is_gradient)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.sum(0) if ends is None else ops.sum_of_each_group(gradient, ends)
    return of_tokens, [None] * len(stored), None, of_bias, None, None


quantized_matmul.register_autograd(_gradients, setup_context=_save_weights)
EXPANSIONS[torch.ops.fusile.quantized_matmul.default] = _expansion
