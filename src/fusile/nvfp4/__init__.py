"""This package provides 4-bit weights and block quantization. All of it runs in eager, and is fast under Fusile."""

from fusile.nvfp4.conversion import quantize_model
from fusile.nvfp4.functions import dequantize, lay_out_scales, quantize, quantize_mxfp8
from fusile.nvfp4.modules import GroupedLinear, Linear

__all__ = ["GroupedLinear", "Linear", "dequantize", "lay_out_scales", "quantize", "quantize_model", "quantize_mxfp8"]
