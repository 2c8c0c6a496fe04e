"""This module provides 4-bit weights and block quantization. All of it runs in eager, and is fast under Fusile."""

from fusile.quantized.conversion import quantize_model
from fusile.quantized.functions import dequantize, lay_out_scales, quantize, quantize_mxfp8
from fusile.quantized.modules import GroupedLinear, Linear

__all__ = ["GroupedLinear", "Linear", "dequantize", "lay_out_scales", "quantize", "quantize_model", "quantize_mxfp8"]
