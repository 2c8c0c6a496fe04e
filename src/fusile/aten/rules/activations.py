"""Translates activations and their gradients. The rules compare and round as PyTorch's CUDA kernels do."""

import torch

from fusile.aten.registry import Scalar, Site, rule
from fusile.aten.rules.elementwise import clamp, compare, direct, multiply, where
from fusile.ir.ops import Tensor


@rule("relu")
def _relu(s: Site, x: Tensor) -> Tensor:
    return clamp(s, x, 0)


@rule("hardtanh")
def _hardtanh(s: Site, x: Tensor, low: Scalar = -1, high: Scalar = 1) -> Tensor:
    return clamp(s, x, low, high)


@rule("hardtanh_backward")
def _hardtanh_backward(s: Site, grad: Tensor, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    wide = s.b.cast(x, s.wide)
    return where(s, compare("le", s, wide, low), 0, where(s, compare("ge", s, wide, high), 0, grad))


@rule("threshold")
def _threshold(s: Site, x: Tensor, threshold: Scalar, value: Scalar) -> Tensor:
    return where(s, s.apply("le", x, s.operand(threshold), dtype=torch.bool), value, x)


@rule("hardshrink_backward softshrink_backward")
def _outside(s: Site, value: Tensor, x: Tensor, width: Scalar) -> Tensor:
    return where(s, compare("le", s, direct("abs", s, x), width), 0, value)


@rule("hardshrink")
def _hardshrink(s: Site, x: Tensor, width: Scalar = 0.5) -> Tensor:
    return _outside(s, x, x, width)


@rule("softshrink")
def _softshrink(s: Site, x: Tensor, width: Scalar = 0.5) -> Tensor:
    return _outside(s, direct("sub", s, x, direct("copysign", s, width, x)), x, width)


@rule("logit_backward")
def _logit_backward(s: Site, grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    wide, one, low = s.b.cast(x, s.wide), s.operand(1, s.wide), s.operand(eps or 0, s.wide)
    spread = s.apply("mul", wide, s.apply("sub", one, wide, dtype=s.wide), dtype=s.wide)
    result = s.apply("div", s.operand(grad), s.fit(spread, s.shape))
    for name, bound in ("lt", low), ("gt", s.apply("sub", one, low, dtype=s.wide)):
        result = where(s, s.apply(name, wide, bound, dtype=torch.bool), torch.nan if eps is None else 0, result)
    return result


@rule("threshold_backward")
def _threshold_backward(s: Site, grad: Tensor, x: Tensor, threshold: Scalar) -> Tensor:
    return where(s, compare("le", s, x, threshold), 0, grad)


@rule("leaky_relu_backward")
def _leaky_relu_backward(s: Site, grad: Tensor, x: Tensor, slope: Scalar, from_result: bool) -> Tensor:
    return where(s, compare("gt", s, x, 0), grad, multiply(s, grad, slope))


@rule("leaky_relu")
def _leaky_relu(s: Site, x: Tensor, slope: Scalar = 0.01) -> Tensor:
    return _leaky_relu_backward(s, x, x, slope, False)


@rule("gelu")
def _gelu(s: Site, x: Tensor, approximate: str = "none") -> Tensor:
    return direct({"none": "gelu", "tanh": "gelu_tanh"}[approximate], s, x)


@rule("gelu_backward")
def _gelu_backward(s: Site, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return direct({"none": "gelu_backward", "tanh": "gelu_tanh_backward"}[approximate], s, grad, x)


@rule("tanh_backward")
def _tanh_backward(s: Site, grad: Tensor, y: Tensor) -> Tensor:
    if s.dtype == s.wide:
        return multiply(s, grad, direct("fma", s, direct("neg", s, y), y, 1))
    return multiply(s, grad, direct("sub", s, 1, direct("mul", s, y, y)))


@rule("sigmoid_backward")
def _sigmoid_backward(s: Site, grad: Tensor, y: Tensor) -> Tensor:
    return direct("mul", s, direct("mul", s, grad, direct("sub", s, 1, y)), y)


@rule("native_dropout_backward")
def _dropout_backward(s: Site, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return multiply(s, direct("mul", s, grad, mask), scale)
